//! Numbers the distinct values of one column from 0, in the order in which they first appear.

use std::hash::BuildHasher;

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use foldhash::fast::RandomState;
use hashbrown::{HashMap, HashTable};

use crate::data::Column;
use crate::kernel::Reuse;

const UNSEEN: u32 = u32::MAX;

/// Keys below a limit index an array, and the others are hashed.
pub struct IntegerInterner {
    /// Grows up to `direct_limit`.
    direct: Vec<u32>,
    direct_limit: u64,
    hashed: HashMap<u64, u32>,
    count: u32,
}

impl IntegerInterner {
    pub fn new(direct_limit: u64) -> Self {
        Self {
            direct: Vec::new(),
            direct_limit,
            hashed: HashMap::new(),
            count: 0,
        }
    }

    pub fn intern(&mut self, keys: &[u64]) -> Vec<u32> {
        let highest = keys.iter().copied().max().unwrap_or(0);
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
        let ids = if highest < self.direct_limit {
            keys.iter()
                .map(|&key| number(&mut direct[key as usize]))
                .collect()
        } else {
            let ids = keys.iter().map(|&key| match direct.get_mut(key as usize) {
                Some(id) => number(id),
                None => number(self.hashed.entry(key).or_insert(UNSEEN)),
            });
            ids.collect()
        };
        self.count = count;
        ids
    }

    pub fn count(&self) -> usize {
        self.count as usize
    }

    pub fn bytes(&self) -> usize {
        4 * self.direct.len() + self.hashed.allocation_size()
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
