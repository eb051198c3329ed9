//! The writes of a log that are held in memory. Their positions count from the first of them.
//!
//! Indexes are built only when someone reads:
//!
//! - As long as the keys arrive in ascending order, as those of most loads do, they are their own index.
//! - After that, a hash table finds the newest write of a key, and each write points to the one before.
//! - For scans and the commit, `order` keeps the positions in sorted runs.

use std::hash::BuildHasher;

use albireo_storage::{Entries, KeyRange};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use smallvec::SmallVec;

use super::log::Position;
use super::order::{self, Merge, SortedRuns};

/// A page is never moved once it is full, so a large log does not need twice its size in order to grow.
const PAGE_WRITES: usize = 4096;

/// This many unordered writes are searched without a hash table.
const UNHASHED_WRITES: Position = 8;

#[derive(Default)]
pub(crate) struct Pages {
    pages: SmallVec<[Entries; 1]>,
    length: Position,
}

impl Pages {
    #[inline]
    pub fn key(&self, position: Position) -> &[u8] {
        self.pages[position as usize / PAGE_WRITES].key(position as usize % PAGE_WRITES)
    }

    #[inline]
    pub fn value(&self, position: Position) -> Option<&[u8]> {
        self.pages[position as usize / PAGE_WRITES].value(position as usize % PAGE_WRITES)
    }

    /// Among the first `ascending` writes, the position of the first whose key is not below `key`.
    pub fn lower_bound(&self, ascending: Position, key: &[u8]) -> Position {
        if ascending == 0 || self.key(ascending - 1) < key {
            return ascending;
        }
        let (mut low, mut high) = (0, ascending);
        while low < high {
            let middle = low + (high - low) / 2;
            match self.key(middle) < key {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        low
    }

    fn push(&mut self, key: &[u8], value: Option<&[u8]>) {
        let page = self.length as usize / PAGE_WRITES;
        if page == self.pages.len() {
            let next = match self.pages.last_mut() {
                None => Entries::new(),
                Some(full) => {
                    full.shrink_to_fit();
                    Entries::with_capacity(
                        PAGE_WRITES,
                        (full.bytes() + full.bytes() / 16).min(4 << 20),
                    )
                }
            };
            self.pages.push(next);
        }
        self.pages[page].push_write(key, value);
        self.length += 1;
    }

    fn truncate(&mut self, length: Position) {
        self.pages.truncate(length as usize / PAGE_WRITES + 1);
        if let Some(page) = self.pages.get_mut(length as usize / PAGE_WRITES) {
            page.truncate(length as usize % PAGE_WRITES);
        }
        self.length = length;
    }
}

/// Finds keys among the writes that follow the ascending ones.
#[derive(Default)]
struct KeyIndex {
    hasher: RandomState,
    /// Part of the key's hash, so that growing reads no keys, and the key's newest position.
    newest: HashTable<(u32, Position)>,
    /// For each indexed write, the previous indexed write of its key, or itself.
    previous: Vec<Position>,
}

/// The table takes its bucket from the low bits and its tag from the high ones.
fn widen(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl KeyIndex {
    fn entry(&mut self, pages: &Pages, key: &[u8]) -> (u32, Entry<'_, (u32, Position)>) {
        let hash = self.hasher.hash_one(key) as u32;
        let is_key =
            |&(other, position): &(u32, Position)| other == hash && pages.key(position) == key;
        (
            hash,
            self.newest
                .entry(widen(hash), is_key, |&(hash, _)| widen(hash)),
        )
    }

    fn add(&mut self, pages: &Pages, position: Position) {
        let (hash, entry) = self.entry(pages, pages.key(position));
        let newest = &mut entry.or_insert((hash, position)).into_mut().1;
        let previous = std::mem::replace(newest, position);
        self.previous.push(previous);
    }

    fn remove_last(&mut self, pages: &Pages, position: Position) {
        let previous = self.previous.pop().unwrap_or(position);
        if let (_, Entry::Occupied(mut entry)) = self.entry(pages, pages.key(position)) {
            match previous == position {
                true => drop(entry.remove()),
                false => entry.get_mut().1 = previous,
            }
        }
    }
}

#[derive(Default)]
pub(super) struct HeldWrites {
    pages: Pages,
    /// How many writes at the start have strictly ascending keys.
    ascending: Position,
    index: KeyIndex,
    runs: SortedRuns,
}

/// All held writes, overwritten ones included, by key and then by position.
pub(super) struct ByKey<'a> {
    pages: &'a Pages,
    positions: Vec<Position>,
}

impl ByKey<'_> {
    pub fn iter(&self) -> impl Iterator<Item = (Position, &[u8], Option<&[u8]>)> {
        let write = |&position| {
            (
                position,
                self.pages.key(position),
                self.pages.value(position),
            )
        };
        self.positions.iter().map(write)
    }
}

impl HeldWrites {
    pub fn len(&self) -> Position {
        self.pages.length
    }

    /// The bytes of all keys and values, overwritten ones included.
    pub fn bytes(&self) -> usize {
        self.pages.pages.iter().map(Entries::bytes).sum()
    }

    /// The value written, or `None` for a deletion.
    pub fn value(&self, position: Position) -> Option<&[u8]> {
        self.pages.value(position)
    }

    pub fn push(&mut self, key: &[u8], value: Option<&[u8]>) {
        let position = self.len();
        if self.ascending == position && (position == 0 || self.pages.key(position - 1) < key) {
            self.ascending += 1;
        }
        self.pages.push(key, value);
    }

    pub fn truncate(&mut self, length: Position) {
        if length >= self.len() {
            return;
        }
        if length <= self.ascending {
            self.ascending = length;
            self.index = KeyIndex::default();
        }
        for position in (length..self.indexed_length()).rev() {
            self.index.remove_last(&self.pages, position);
        }
        self.runs.truncate(length);
        self.pages.truncate(length);
    }

    fn indexed_length(&self) -> Position {
        self.ascending + self.index.previous.len() as Position
    }

    /// The newest write of `key` among the first `length`.
    pub fn find(&mut self, key: &[u8], length: Position) -> Option<Position> {
        if length > self.ascending
            && let Some(position) = self.find_unordered(key, length)
        {
            return Some(position);
        }
        let ascending = self.ascending.min(length);
        let position = self.pages.lower_bound(ascending, key);
        (position < ascending && self.pages.key(position) == key).then_some(position)
    }

    fn find_unordered(&mut self, key: &[u8], length: Position) -> Option<Position> {
        if length - self.ascending <= UNHASHED_WRITES {
            return (self.ascending..length)
                .rev()
                .find(|&position| self.pages.key(position) == key);
        }
        for position in self.indexed_length()..length {
            self.index.add(&self.pages, position);
        }
        let (_, Entry::Occupied(entry)) = self.index.entry(&self.pages, key) else {
            return None;
        };
        let mut position = entry.get().1;
        while position >= length {
            let previous = self.index.previous[(position - self.ascending) as usize];
            position = (previous != position).then_some(previous)?;
        }
        Some(position)
    }

    /// In key order, the newest write of each key of `range` among the first `length`.
    pub fn sorted(&mut self, length: Position, range: &KeyRange, reverse: bool) -> Merge<'_> {
        self.runs.cover(&self.pages, self.ascending, length);
        self.runs
            .merge(&self.pages, self.ascending, length, range, reverse)
    }

    /// Takes the writes without copying them, if they are one list of ascending keys.
    pub fn take_if_sorted(&mut self) -> Option<Entries> {
        (self.ascending == self.len() && self.pages.pages.len() == 1)
            .then(|| std::mem::take(self).pages.pages.swap_remove(0))
    }

    pub fn all_by_key(&self) -> ByKey<'_> {
        let positions = match self.ascending == self.len() {
            true => (0..self.len()).collect(),
            false => order::sort(&self.pages, 0..self.len()),
        };
        ByKey {
            pages: &self.pages,
            positions,
        }
    }
}
