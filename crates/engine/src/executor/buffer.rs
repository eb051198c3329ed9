//! Rows and hash tables that operators keep, charged to the node's memory budget.

use std::hash::BuildHasher;

use albireo_types::memory::{MemoryBudget, Reservation};
use albireo_types::{Result, Value};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// The budget is shared by all threads, so it is charged in steps, and small results never touch it.
const CHARGE_STEP_BYTES: usize = 256 << 10;

pub(super) struct Meter {
    reservation: Reservation,
    uncharged: usize,
}

impl Meter {
    pub fn new(memory: &MemoryBudget) -> Self {
        Self {
            reservation: memory.reservation(),
            uncharged: 0,
        }
    }

    pub fn add(&mut self, bytes: usize) -> Result<()> {
        self.uncharged += bytes;
        if self.uncharged >= CHARGE_STEP_BYTES {
            self.reservation.grow(std::mem::take(&mut self.uncharged))?;
        }
        Ok(())
    }
}

/// Rows of one width, end to end.
pub(super) struct RowBuffer {
    width: usize,
    len: usize,
    values: Vec<Value>,
    meter: Meter,
}

impl RowBuffer {
    pub fn new(width: usize, memory: &MemoryBudget) -> Self {
        Self {
            width,
            len: 0,
            values: Vec::new(),
            meter: Meter::new(memory),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = Value>) -> Result<()> {
        self.values.extend(row);
        self.len += 1;
        let heap: usize = self.row(self.len - 1).iter().map(Value::heap_size).sum();
        // Every operator that keeps a row also keeps a word or two about it.
        let bookkeeping = 2 * size_of::<usize>();
        self.meter
            .add(self.width * size_of::<Value>() + heap + bookkeeping)
    }

    pub fn row(&self, position: usize) -> &[Value] {
        &self.values[position * self.width..][..self.width]
    }

    pub fn rows(&self) -> impl Iterator<Item = &[Value]> {
        (0..self.len).map(|position| self.row(position))
    }
}

/// Numbers distinct keys in the order of their first arrival. Null equals null here.
pub(super) struct KeyTable {
    keys: RowBuffer,
    numbers: HashTable<usize>,
    hasher: RandomState,
}

impl KeyTable {
    pub fn new(keys: RowBuffer) -> Self {
        Self {
            keys,
            numbers: HashTable::new(),
            hasher: RandomState::default(),
        }
    }

    pub fn keys(&self) -> &RowBuffer {
        &self.keys
    }

    pub fn find(&self, key: &[Value]) -> Option<usize> {
        let hash = self.hasher.hash_one(key);
        let found = self
            .numbers
            .find(hash, |number| self.keys.row(*number) == key);
        found.copied()
    }

    /// Gives the key's number, and whether it is new.
    pub fn insert(&mut self, key: &[Value]) -> Result<(usize, bool)> {
        let entry = self.numbers.entry(
            self.hasher.hash_one(key),
            |number| self.keys.row(*number) == key,
            |number| self.hasher.hash_one(self.keys.row(*number)),
        );
        match entry {
            Entry::Occupied(entry) => Ok((*entry.get(), false)),
            Entry::Vacant(entry) => {
                let number = self.keys.len();
                entry.insert(number);
                self.keys.push(key.iter().cloned())?;
                Ok((number, true))
            }
        }
    }
}
