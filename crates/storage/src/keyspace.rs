//! Keyspaces, key ranges, and how a key is stored.

use albireo_types::{DataspaceId, StorageId};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// One table's rows or one index's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Keyspace {
    pub dataspace: DataspaceId,
    pub storage: StorageId,
    pub kind: KeyspaceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum KeyspaceKind {
    Rows,
    /// Rows whose changes are also told to the column copy.
    RowsWithColumns,
    /// Entries of a secondary index, which has its own column family. Each is routed by its own key.
    Index,
    /// Like `Index`, but each entry lies in its row's shard. Only outside the default dataspace.
    LocalIndex,
}

impl KeyspaceKind {
    pub fn is_index(self) -> bool {
        matches!(self, Self::Index | Self::LocalIndex)
    }
}

/// A stored key is the dataspace, the storage id and the key. No shard id appears, so a split moves no rows.
pub(crate) const PREFIX_LENGTH: usize = 12;

pub(crate) type StoredKey = SmallVec<[u8; 96]>;

impl Keyspace {
    /// The bytes that start every stored key of this keyspace.
    pub fn prefix(self) -> [u8; PREFIX_LENGTH] {
        let mut prefix = [0; PREFIX_LENGTH];
        prefix[..4].copy_from_slice(&self.dataspace.0.to_be_bytes());
        prefix[4..].copy_from_slice(&self.storage.0.to_be_bytes());
        prefix
    }

    pub(crate) fn stored_key(self, key: &[u8]) -> StoredKey {
        let mut stored = StoredKey::with_capacity(PREFIX_LENGTH + key.len());
        stored.extend_from_slice(&self.prefix());
        stored.extend_from_slice(key);
        stored
    }

    pub(crate) fn stored_range(self, range: &KeyRange) -> KeyRange {
        KeyRange {
            start: self.stored_key(&range.start).into_vec(),
            end: match &range.end {
                Some(end) => Some(self.stored_key(end).into_vec()),
                None => KeyRange::prefix(&self.prefix()).end,
            },
        }
    }
}

/// Keys from `start` up to, but not including, `end`. The default is every key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRange {
    pub start: Vec<u8>,
    pub end: Option<Vec<u8>>,
}

impl KeyRange {
    pub const ALL: KeyRange = KeyRange {
        start: Vec::new(),
        end: None,
    };

    /// The keys that start with `prefix`.
    pub fn prefix(prefix: &[u8]) -> KeyRange {
        KeyRange {
            start: prefix.to_vec(),
            end: albireo_types::key::prefix_end(prefix),
        }
    }

    /// The keys from `first` to `last`, both included.
    pub fn inclusive(first: &[u8], last: &[u8]) -> KeyRange {
        KeyRange {
            start: first.to_vec(),
            end: Some(KeyRange::key_after(last)),
        }
    }

    /// The smallest key above `key`.
    pub fn key_after(key: &[u8]) -> Vec<u8> {
        [key, &[0]].concat()
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.start.as_slice() <= key && self.ends_after(key)
    }

    pub fn ends_after(&self, key: &[u8]) -> bool {
        self.end.as_deref().is_none_or(|end| key < end)
    }

    pub fn is_empty(&self) -> bool {
        !self.ends_after(&self.start)
    }

    /// The keys that are in both, if any are.
    pub fn intersection(&self, other: &KeyRange) -> Option<KeyRange> {
        self.overlaps(other).then(|| KeyRange {
            start: self.start.as_slice().max(&other.start).to_vec(),
            end: self.end.iter().chain(&other.end).min().cloned(),
        })
    }

    pub fn overlaps(&self, other: &KeyRange) -> bool {
        let start = self.start.as_slice().max(&other.start);
        self.ends_after(start) && other.ends_after(start)
    }
}
