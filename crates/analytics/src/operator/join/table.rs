//! The stored side of a join, indexed by a 64-bit key.
//!
//! The index is a concise hash table (Barber et al., "Memory-Efficient Hash Joins"): a bitmap with a bit
//! for each bucket, and buckets stored densely in the order of their bits, so that counting the set bits
//! before a key's bit finds its bucket. Most rows with no match never get past the bitmap, which is small
//! enough for the cache, and which scans use as their filter. Dense keys are their own bit numbers.

use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};

use crate::data::{CHUNK_ROWS, Column, Picks, bits};
use crate::key_set::KeySet;

pub struct JoinTable {
    pub key_set: Arc<KeySet>,
    /// For each word of the bitmap, the number of set bits before it.
    ranks: Vec<u32>,
    /// Where each bucket starts in `rows`. Empty when each holds one row.
    starts: Vec<u32>,
    rows: Vec<u32>,
    /// The key of each of `rows`. Empty when the bitmap is exact.
    keys: Vec<i64>,
}

/// Rows of the probing chunk and of the table whose keys are equal.
#[derive(Default)]
pub struct Pairs {
    pub probe: Vec<u32>,
    pub build: Vec<u32>,
}

/// Which of a probing row's pairs the join needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    All,
    First,
    /// Only until one meets the conditions, so a long bucket is given out in pieces that double.
    FirstToPass,
}

const FIRST_PIECE_PAIRS: u32 = 128;

/// How far the probing of one chunk has come.
pub struct Probe {
    /// The rows that passed the bitmap, and their keys.
    rows: Picks,
    keys: ScalarBuffer<i64>,
    /// Where each row's bucket lies.
    slots: Vec<Range<u32>>,
    next: usize,
    /// The entries of the next row's bucket that are done.
    done: u32,
}

impl Probe {
    pub fn is_done(&self) -> bool {
        self.next == self.rows.len()
    }

    /// Gives up on the row that the last pairs stopped in the middle of, if `settled` says so.
    pub fn skip_if(&mut self, settled: impl Fn(u32) -> bool) {
        if self.done > 0 && settled(self.rows[self.next]) {
            (self.next, self.done) = (self.next + 1, 0);
        }
    }
}

impl JoinTable {
    pub const MOST_BYTES_PER_ROW: usize = KeySet::MOST_BYTES_PER_KEY + 32;

    pub fn new(column: &Column) -> Self {
        let valid = column.nulls().map(|nulls| bits::positions(nulls.inner()));
        let keys = valid
            .as_ref()
            .map_or(column.clone(), |valid| column.select(valid))
            .integers::<i64>();
        let key_set = Arc::new(KeySet::new(&keys));
        let mut buckets = 0;
        let ranks = key_set.words().iter().map(|word| {
            buckets += word.count_ones();
            buckets - word.count_ones()
        });
        let mut table = Self {
            ranks: ranks.collect(),
            starts: Vec::new(),
            rows: vec![0; keys.len()],
            keys: vec![0; if key_set.is_exact() { 0 } else { keys.len() }],
            key_set,
        };
        let mut slots: Vec<u32> = keys.iter().map(|&key| table.bucket(key) as u32).collect();
        if (buckets as usize) < keys.len() {
            table.starts = sort_into_buckets(&mut slots, buckets as usize);
        }
        for (index, &slot) in slots.iter().enumerate() {
            table.rows[slot as usize] = valid.as_ref().map_or(index as u32, |valid| valid[index]);
            if let Some(key) = table.keys.get_mut(slot as usize) {
                *key = keys[index];
            }
        }
        table
    }

    pub fn bytes(&self) -> usize {
        12 * self.ranks.len() + 4 * (self.starts.len() + self.rows.len()) + 8 * self.keys.len()
    }

    /// The key's bit must be set.
    #[inline(always)]
    fn bucket(&self, key: i64) -> usize {
        let bit = self.key_set.bit(key);
        let before = self.key_set.words()[bit / 64] & ((1 << (bit % 64)) - 1);
        (self.ranks[bit / 64] + before.count_ones()) as usize
    }

    /// The rows that pass the bitmap. If that is exact, all of them have a match.
    pub fn candidates(&self, keys: &Column) -> BooleanBuffer {
        let mask = self.key_set.test(keys);
        keys.nulls()
            .as_ref()
            .map(NullBuffer::inner)
            .map_or(mask.clone(), |valid| &mask & valid)
    }

    /// Each step has a loop of its own with no branches, so that the cache misses of many rows overlap.
    pub fn start_probe(&self, keys: &Column) -> Probe {
        let rows = bits::positions(&self.candidates(keys));
        let keys = if rows.len() == keys.len() {
            keys.integers()
        } else {
            keys.select(&rows).integers()
        };
        let buckets = keys.iter().map(|&key| self.bucket(key) as u32);
        let mut slots: Vec<Range<u32>> = buckets.map(|bucket| bucket..bucket + 1).collect();
        if !self.starts.is_empty() {
            for slots in &mut slots {
                *slots = self.starts[slots.start as usize]..self.starts[slots.end as usize];
            }
        }
        if self.keys.len() > CHUNK_ROWS {
            let first = |slots: &Range<u32>| {
                self.keys[slots.start as usize] ^ i64::from(self.rows[slots.start as usize])
            };
            std::hint::black_box(slots.iter().map(first).fold(0, |seen, first| seen ^ first));
        }
        Probe {
            rows,
            keys,
            slots,
            next: 0,
            done: 0,
        }
    }

    #[inline(always)]
    fn holds(&self, slot: u32, key: i64) -> bool {
        self.keys
            .get(slot as usize)
            .is_none_or(|stored| *stored == key)
    }

    /// About a chunk of pairs, at most.
    pub fn next_pairs(&self, probe: &mut Probe, wanted: Wanted) -> Pairs {
        if self.starts.is_empty() && self.keys.is_empty() {
            probe.next = probe.rows.len();
            return Pairs {
                probe: probe.rows.to_vec(),
                build: probe
                    .slots
                    .iter()
                    .map(|slots| self.rows[slots.start as usize])
                    .collect(),
            };
        }
        let mut pairs = Pairs {
            probe: Vec::with_capacity(probe.rows.len()),
            build: Vec::with_capacity(probe.rows.len()),
        };
        for index in probe.next..probe.rows.len() {
            let (row, key, slots) = (probe.rows[index], probe.keys[index], &probe.slots[index]);
            let done = std::mem::take(&mut probe.done);
            let most_pairs = match wanted {
                Wanted::FirstToPass => {
                    CHUNK_ROWS.min(pairs.probe.len() + done.max(FIRST_PIECE_PAIRS) as usize)
                }
                Wanted::All | Wanted::First => CHUNK_ROWS,
            };
            for slot in slots.start + done..slots.end {
                if pairs.probe.len() >= most_pairs {
                    (probe.next, probe.done) = (index, slot - slots.start);
                    return pairs;
                }
                if self.holds(slot, key) {
                    pairs.probe.push(row);
                    pairs.build.push(self.rows[slot as usize]);
                    if wanted == Wanted::First {
                        break;
                    }
                }
            }
        }
        probe.next = probe.rows.len();
        pairs
    }

    /// Calls `mark` with the stored rows that have each of the probe's keys, until it returns false.
    pub fn mark_matches(&self, probe: &Probe, mark: impl Fn(u32) -> bool) {
        for (&key, slots) in probe.keys.iter().zip(&probe.slots) {
            let matches = slots.clone().filter(|&slot| self.holds(slot, key));
            matches.map(|slot| self.rows[slot as usize]).all(&mark);
        }
    }
}

/// A counting sort: turns each bucket number into a slot, and gives the start of each bucket.
fn sort_into_buckets(slots: &mut [u32], buckets: usize) -> Vec<u32> {
    let mut starts = vec![0u32; buckets + 1];
    for &bucket in slots.iter() {
        starts[bucket as usize] += 1;
    }
    let mut total = 0;
    for start in &mut starts {
        total += *start;
        *start = total;
    }
    for slot in slots.iter_mut().rev() {
        let end = &mut starts[*slot as usize];
        *end -= 1;
        *slot = *end;
    }
    starts
}
