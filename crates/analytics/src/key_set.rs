//! A bitmap over integer keys: exact where they are dense, a one-hash bloom filter where they are not.

use std::sync::Arc;

use arrow::buffer::BooleanBuffer;
use serde::{Deserialize, Serialize};

use crate::data::{Column, Range, bits};

#[derive(PartialEq, Serialize, Deserialize)]
pub struct KeySet {
    words: Vec<u64>,
    low: i64,
    high: i64,
    placement: Placement,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Placement {
    /// A key's bit is its distance from the lowest. Keys outside get the clear bit `beyond`.
    Exact {
        beyond: u64,
    },
    Hashed {
        shift: u32,
    },
}

impl KeySet {
    /// What a set and its ranks take at most, beyond a small minimum.
    pub const MOST_BYTES_PER_KEY: usize = 48;

    pub fn new(keys: &[i64]) -> Self {
        let low = keys.iter().copied().min().unwrap_or(0);
        let high = keys.iter().copied().max().unwrap_or(0);
        let (count, span) = (keys.len() as u64, high.abs_diff(low));
        let (placement, bits) = if span < (256 * count).max(1 << 18) {
            (Placement::Exact { beyond: span + 1 }, span + 2)
        } else {
            let bits = (16 * count).max(1 << 16).next_power_of_two();
            let shift = 64 - bits.trailing_zeros();
            (Placement::Hashed { shift }, bits)
        };
        let mut set = Self {
            words: vec![0; bits.div_ceil(64) as usize],
            low,
            high,
            placement,
        };
        keys.iter().for_each(|&key| set.set(set.bit(key)));
        set
    }

    /// A set that may contain whatever any of these may.
    pub fn union(mut sets: Vec<Arc<Self>>) -> Arc<Self> {
        sets.dedup();
        if let [only] = sets.as_slice() {
            return only.clone();
        }
        let exact = sets.iter().filter(|set| set.is_exact());
        let keys = exact.flat_map(|set| set.set_bits().map(|bit| set.low.wrapping_add(bit as i64)));
        let hashed = sets.iter().filter_map(|set| match set.placement {
            Placement::Hashed { shift } => Some((set, shift)),
            Placement::Exact { .. } => None,
        });
        let Some(shift) = hashed.clone().map(|(_, shift)| shift).min() else {
            return Arc::new(Self::new(&keys.collect::<Vec<_>>()));
        };
        // The keys of the exact sets need room too.
        let count: u64 = sets.iter().map(|set| u64::from(set.count())).sum();
        let shift: u32 = shift.min(64 - (16 * count).next_power_of_two().trailing_zeros());
        let mut union = Self {
            words: vec![0; 1 << (64 - shift - u64::BITS.ilog2())],
            low: sets.iter().map(|set| set.low).min().unwrap_or(0),
            high: sets.iter().map(|set| set.high).max().unwrap_or(0),
            placement: Placement::Hashed { shift },
        };
        keys.for_each(|key| union.set(union.bit(key)));
        // A bit's number is the top of a hash, so a bit of a smaller set stands for a run of bits here.
        for (set, own_shift) in hashed {
            let widening = own_shift - shift;
            let runs = set
                .set_bits()
                .map(|bit| bit << widening..(bit + 1) << widening);
            runs.flatten().for_each(|bit| union.set(bit));
        }
        Arc::new(union)
    }

    fn set(&mut self, bit: usize) {
        self.words[bit / 64] |= 1 << (bit % 64);
    }

    fn set_bits(&self) -> impl Iterator<Item = usize> {
        self.words.iter().enumerate().flat_map(|(position, &word)| {
            let without_lowest = |rest: &u64| Some(rest & rest.wrapping_sub(1));
            std::iter::successors(Some(word), without_lowest)
                .take_while(|rest| *rest != 0)
                .map(move |rest| position * 64 + rest.trailing_zeros() as usize)
        })
    }

    /// Roughly the number of distinct keys.
    pub fn count(&self) -> u32 {
        self.words.iter().map(|word| word.count_ones()).sum()
    }

    /// Whether no two keys share a bit.
    pub fn is_exact(&self) -> bool {
        matches!(self.placement, Placement::Exact { .. })
    }

    pub fn range(&self) -> Range {
        Range::new(self.low.into(), self.high.into())
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    #[inline(always)]
    pub fn bit(&self, key: i64) -> usize {
        match self.placement {
            Placement::Exact { beyond } => exact_bit(key, self.low, beyond),
            Placement::Hashed { shift } => hashed_bit(key, shift),
        }
    }

    #[inline(always)]
    fn is_set(&self, bit: usize) -> bool {
        self.words[bit / 64] >> (bit % 64) & 1 == 1
    }

    #[inline(always)]
    pub fn may_contain(&self, key: i64) -> bool {
        self.is_set(self.bit(key))
    }

    /// The rows that may be in the set. The bits of null rows mean nothing.
    pub fn test(&self, column: &Column) -> BooleanBuffer {
        let numbers: Vec<usize> = match self.placement {
            Placement::Exact { beyond } => {
                column.map_integers(|key: i64| exact_bit(key, self.low, beyond))
            }
            Placement::Hashed { shift } => column.map_integers(|key: i64| hashed_bit(key, shift)),
        };
        bits::look_up(&self.words, &numbers)
    }
}

#[inline(always)]
fn exact_bit(key: i64, low: i64, beyond: u64) -> usize {
    (key.wrapping_sub(low) as u64).min(beyond) as usize
}

/// Fibonacci hashing.
#[inline(always)]
fn hashed_bit(key: i64, shift: u32) -> usize {
    ((key as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> shift) as usize
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_union_has_all_keys_of_its_parts_and_few_others() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..60 {
            let mut part = || {
                let count = [0, 1, 50, 9000][random.random_range(0..4)];
                let span = [100_000, i64::MAX][random.random_range(0..2)];
                Vec::from_iter((0..count).map(|_| random.random_range(-span..span)))
            };
            let parts = [part(), part(), part()];
            let union = KeySet::union(parts.iter().map(|keys| KeySet::new(keys).into()).collect());
            for &key in parts.iter().flatten() {
                assert!(union.may_contain(key));
                assert!(union.range().covers(Range::point(key.into())));
            }
            let strangers = (0..1000).filter(|_| union.may_contain(random.random()));
            assert!(strangers.count() < 200);
        }
    }
}
