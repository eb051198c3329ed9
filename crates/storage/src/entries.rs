//! Many keys and values in one allocation.

use std::fmt;

use albireo_types::{Error, Result, SqlState};
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A list of keys, each with a value or marked as deleted.
#[derive(Clone, Default)]
pub struct Entries {
    arena: Vec<u8>,
    slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
struct Slot {
    offset: usize,
    key_length: u32,
    value_length: u32,
}

const DELETED: u32 = u32::MAX;

impl Slot {
    #[inline]
    fn key(self, arena: &[u8]) -> &[u8] {
        &arena[self.offset..][..self.key_length as usize]
    }
}

impl Entries {
    /// The most bytes in one key and its value.
    pub const MAX_ENTRY_BYTES: usize = 1 << 30;

    pub fn new() -> Entries {
        Entries::default()
    }

    pub fn with_capacity(entries: usize, bytes: usize) -> Entries {
        Entries {
            arena: Vec::with_capacity(bytes),
            slots: Vec::with_capacity(entries),
        }
    }

    /// Refuses an entry that is too large to store.
    pub fn check_size(key: &[u8], value: &[u8]) -> Result<()> {
        let size = key.len() + value.len();
        if size > Entries::MAX_ENTRY_BYTES {
            let message = format!(
                "row is too big: size {size}, maximum size {}",
                Entries::MAX_ENTRY_BYTES
            );
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        Ok(())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The bytes of all keys and values.
    pub fn bytes(&self) -> usize {
        self.arena.len()
    }

    pub fn heap_size(&self) -> usize {
        self.arena.capacity() + self.slots.capacity() * size_of::<Slot>()
    }

    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        self.push_write(key, Some(value));
    }

    /// Appends a value, or with `None` a deletion.
    #[inline]
    pub fn push_write(&mut self, key: &[u8], value: Option<&[u8]>) {
        // An oversized part is cut just past the limit, which `check_size` then refuses.
        let key = &key[..key.len().min(Entries::MAX_ENTRY_BYTES + 1)];
        let value = value.map(|value| &value[..value.len().min(Entries::MAX_ENTRY_BYTES + 1)]);
        self.slots.push(Slot {
            offset: self.arena.len(),
            key_length: key.len() as u32,
            value_length: value.map_or(DELETED, |value| value.len() as u32),
        });
        self.arena.extend_from_slice(key);
        self.arena.extend_from_slice(value.unwrap_or_default());
    }

    #[inline]
    pub fn key(&self, index: usize) -> &[u8] {
        self.slots[index].key(&self.arena)
    }

    /// The value, or `None` for a deletion.
    #[inline]
    pub fn value(&self, index: usize) -> Option<&[u8]> {
        let slot = self.slots[index];
        (slot.value_length != DELETED).then(|| {
            &self.arena[slot.offset + slot.key_length as usize..][..slot.value_length as usize]
        })
    }

    /// The key and value of an entry that is not a deletion.
    #[inline]
    pub fn get(&self, index: usize) -> (&[u8], &[u8]) {
        (self.key(index), self.value(index).unwrap_or_default())
    }

    /// The keys and values of a list that holds no deletions.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&[u8], &[u8])> + ExactSizeIterator {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &[u8]> + ExactSizeIterator {
        self.slots.iter().map(|slot| slot.key(&self.arena))
    }

    /// Each key with its value, or with `None` for a deletion.
    pub fn writes(
        &self,
    ) -> impl DoubleEndedIterator<Item = (&[u8], Option<&[u8]>)> + ExactSizeIterator {
        (0..self.len()).map(|index| (self.key(index), self.value(index)))
    }

    /// The lowest and highest keys of a sorted list.
    pub fn bounds(&self) -> Option<(&[u8], &[u8])> {
        Some((self.keys().next()?, self.keys().next_back()?))
    }

    /// In a sorted list, the index of the first key that is not below `key`.
    pub fn lower_bound(&self, key: &[u8]) -> usize {
        self.slots
            .partition_point(|slot| slot.key(&self.arena) < key)
    }

    /// In a sorted list, the index of `key`.
    pub fn find(&self, key: &[u8]) -> Option<usize> {
        let index = self.lower_bound(key);
        (index < self.len() && self.key(index) == key).then_some(index)
    }

    /// Keeps the first `length` entries.
    pub fn truncate(&mut self, length: usize) {
        if let Some(slot) = self.slots.get(length) {
            self.arena.truncate(slot.offset);
            self.slots.truncate(length);
        }
    }

    pub fn clear(&mut self) {
        self.truncate(0);
    }

    pub fn shrink_to_fit(&mut self) {
        self.arena.shrink_to_fit();
        self.slots.shrink_to_fit();
    }
}

impl PartialEq for Entries {
    fn eq(&self, other: &Entries) -> bool {
        self.writes().eq(other.writes())
    }
}

impl fmt::Debug for Entries {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.writes()).finish()
    }
}

/// Serde would otherwise write a slice one byte at a time.
struct Blob<'a>(&'a [u8]);

impl Serialize for Blob<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl Serialize for Entries {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(
            self.writes()
                .map(|(key, value)| (Blob(key), value.map(Blob))),
        )
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Entries, D::Error> {
        struct EntriesVisitor;

        impl<'de> Visitor<'de> for EntriesVisitor {
            type Value = Entries;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a list of keys and values")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Entries, A::Error> {
                let mut entries = Entries::new();
                while let Some((key, value)) = sequence.next_element::<(&[u8], Option<&[u8]>)>()? {
                    entries.push_write(key, value);
                }
                Ok(entries)
            }
        }

        deserializer.deserialize_seq(EntriesVisitor)
    }
}
