//! Numbers the distinct values of one column from 0, in the order in which they first appear.

use std::hash::BuildHasher;

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use foldhash::quality::RandomState;
use hashbrown::HashTable;

use crate::data::Column;
use crate::kernel::Reuse;

const UNSEEN: u32 = u32::MAX;

/// Keys below a limit index an array, and the others are hashed.
pub struct IntegerInterner {
    /// Grows up to `direct_limit`.
    direct: Vec<u32>,
    direct_limit: u64,
    hashed: HashedIds,
    count: u32,
    /// Whether the last chunk had no new keys.
    is_settled: bool,
}

impl IntegerInterner {
    pub fn new(direct_limit: u64) -> Self {
        Self {
            direct: Vec::new(),
            direct_limit,
            hashed: HashedIds::default(),
            count: 0,
            is_settled: false,
        }
    }

    pub fn intern(&mut self, keys: &[u64]) -> Vec<u32> {
        if self.is_settled {
            let known = |&key: &u64| self.direct.get(key as usize).copied().unwrap_or(UNSEEN);
            let ids: Vec<u32> = keys.iter().map(known).collect();
            if ids.iter().fold(true, |all, &id| all & (id != UNSEEN)) {
                return ids;
            }
        }
        let highest = keys.iter().copied().fold(0, u64::max);
        let needed = highest.saturating_add(1).min(self.direct_limit) as usize;
        if needed > self.direct.len() {
            self.direct.resize(needed, UNSEEN);
        }
        let (direct, mut count) = (self.direct.as_mut_slice(), self.count);
        // Whether a key is new is hard to predict, so this has no branch.
        let mut number = |id: &mut u32| {
            *id = count.min(*id);
            count += u32::from(*id == count);
            *id
        };
        let mut ids = vec![0; keys.len()];
        if highest < self.direct_limit {
            ids.iter_mut()
                .zip(keys)
                .for_each(|(id, &key)| *id = number(&mut direct[key as usize]));
        } else {
            for (ids, keys) in ids
                .chunks_mut(HashedIds::BATCH)
                .zip(keys.chunks(HashedIds::BATCH))
            {
                self.hashed.prepare(keys);
                for (id, &key) in ids.iter_mut().zip(keys) {
                    *id = number(
                        direct
                            .get_mut(key as usize)
                            .unwrap_or_else(|| self.hashed.id(key)),
                    );
                }
            }
        }
        self.is_settled = count == self.count && highest < self.direct_limit;
        self.count = count;
        ids
    }

    pub fn count(&self) -> usize {
        self.count as usize
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.direct.as_slice()) + size_of_val(self.hashed.slots.as_slice())
    }
}

/// A table with linear probing, whose slots a batch of keys can load all at once before it uses them.
#[derive(Default)]
struct HashedIds {
    /// A power of two of them, at most half in use.
    slots: Vec<(u64, u32)>,
    used: usize,
    hasher: RandomState,
}

impl HashedIds {
    const BATCH: usize = 256;
    const SLOTS_IN_CACHE: usize = 1 << 15;

    /// By the high bits of the hash, so that growing moves the slots in order.
    #[inline(always)]
    fn home(&self, key: u64) -> usize {
        (self.hasher.hash_one(key) >> (self.slots.len().leading_zeros() + 1)) as usize
    }

    /// Makes room for the keys, and overlaps their cache misses.
    fn prepare(&mut self, keys: &[u64]) {
        let needed = 2 * (self.used + Self::BATCH);
        if needed > self.slots.len() {
            let old = std::mem::replace(
                &mut self.slots,
                vec![(0, UNSEEN); needed.next_power_of_two()],
            );
            self.used = 0;
            for (key, id) in old.into_iter().filter(|(_, id)| *id != UNSEEN) {
                *self.id(key) = id;
            }
        }
        if self.slots.len() > Self::SLOTS_IN_CACHE {
            std::hint::black_box(
                keys.iter()
                    .fold(0, |seen, &key| seen ^ self.slots[self.home(key)].1),
            );
        }
    }

    /// The caller must set the id of a new key.
    #[inline(always)]
    fn id(&mut self, key: u64) -> &mut u32 {
        let mut position = self.home(key);
        while (self.slots[position].0 != key) & (self.slots[position].1 != UNSEEN) {
            position = (position + 1) & (self.slots.len() - 1);
        }
        let (stored, id) = &mut self.slots[position];
        *stored = key;
        self.used += usize::from(*id == UNSEEN);
        id
    }
}

/// Takes strings, and any other value as its bytes.
#[derive(Default)]
pub struct BytesInterner {
    table: HashTable<Entry>,
    hasher: RandomState,
    /// The values, end to end.
    arena: Vec<u8>,
    /// By id, where each value ends.
    ends: Vec<usize>,
    null: Option<u32>,
    reuse: Reuse,
    /// The ids of the entries that the latest columns pick from. Empty until that pays.
    known: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Entry {
    hash: u32,
    id: u32,
}

impl Entry {
    /// The table reads both ends of a hash.
    fn spread(hash: u32) -> u64 {
        u64::from(hash) * 0x1_0000_0001
    }
}

impl BytesInterner {
    pub fn intern(&mut self, column: &Column) -> Vec<u32> {
        let entries = &column.entries;
        match entries.data_type() {
            DataType::Utf8View => {
                let strings = entries.as_string_view();
                self.intern_with(column, |entry| strings.value(entry).as_bytes())
            }
            DataType::BinaryView => {
                let strings = entries.as_binary_view();
                self.intern_with(column, |entry| strings.value(entry))
            }
            fixed => {
                let (width, data) = (fixed.primitive_width().unwrap_or(0), entries.to_data());
                let bytes = &data.buffers()[0][data.offset() * width..];
                self.intern_with(column, |entry| &bytes[entry * width..][..width])
            }
        }
    }

    fn intern_with<'a>(&mut self, column: &Column, bytes: impl Fn(usize) -> &'a [u8]) -> Vec<u32> {
        let nulls = column.entries.nulls();
        let value = |entry: usize| {
            nulls
                .is_none_or(|nulls| nulls.is_valid(entry))
                .then(|| bytes(entry))
        };
        let Some(picks) = &column.picks else {
            return (0..column.len())
                .map(|entry| self.id(value(entry)))
                .collect();
        };
        if !self.reuse.count(column) {
            self.known.clear();
        }
        if self.reuse.rows() * 32 < column.entries.len() {
            return picks
                .iter()
                .map(|&entry| self.id(value(entry as usize)))
                .collect();
        }
        let mut known = std::mem::take(&mut self.known);
        known.resize(column.entries.len(), UNSEEN);
        let mut ids: Vec<u32> = picks.iter().map(|&entry| known[entry as usize]).collect();
        if ids.iter().copied().max() == Some(UNSEEN) {
            for (id, &entry) in ids
                .iter_mut()
                .zip(picks.iter())
                .filter(|(id, _)| **id == UNSEEN)
            {
                let known = &mut known[entry as usize];
                if *known == UNSEEN {
                    *known = self.id(value(entry as usize));
                }
                *id = *known;
            }
        }
        self.known = known;
        ids
    }

    fn id(&mut self, value: Option<&[u8]>) -> u32 {
        let (arena, ends) = (&mut self.arena, &mut self.ends);
        let Some(value) = value else {
            return *self.null.get_or_insert_with(|| {
                ends.push(arena.len());
                ends.len() as u32 - 1
            });
        };
        let hash = self.hasher.hash_one(value) as u32;
        let stored =
            |id: usize| &arena[id.checked_sub(1).map_or(0, |before| ends[before])..ends[id]];
        let is_equal = |entry: &Entry| entry.hash == hash && stored(entry.id as usize) == value;
        if let Some(entry) = self.table.find(Entry::spread(hash), is_equal) {
            return entry.id;
        }
        let id = ends.len() as u32;
        arena.extend_from_slice(value);
        ends.push(arena.len());
        self.table
            .insert_unique(Entry::spread(hash), Entry { hash, id }, |entry| {
                Entry::spread(entry.hash)
            });
        id
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self) -> usize {
        self.table.allocation_size()
            + self.arena.capacity()
            + 8 * self.ends.capacity()
            + 4 * self.known.capacity()
    }
}
