//! What a shard is.

use albireo_storage::{Bounds, KeyRange};
use albireo_types::ShardId;
use serde::{Deserialize, Serialize};

/// Names a shard and its keys. The copy in the shard's replicated state is the truth, and routes follow it.
///
/// A shard keeps its first key for life: a split leaves the id with the left half, and a merge keeps the left id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptor {
    pub id: ShardId,
    pub bounds: Bounds,
    /// Of two descriptors that overlap, the one with the higher epoch is newer.
    pub epoch: u64,
    /// Whether the dataspace has a directory of its own on each disk.
    pub is_exclusive: bool,
}

impl Descriptor {
    /// The halves that a split at `key` leaves, unless one would be empty.
    pub fn split(&self, key: &[u8], child: ShardId) -> Option<(Descriptor, Descriptor)> {
        let KeyRange { start, end } = &self.bounds.range;
        if key <= start.as_slice() || !self.bounds.range.ends_after(key) {
            return None;
        }
        let epoch = self.epoch + 1;
        Some((
            self.with(self.id, start, Some(key), epoch),
            self.with(child, key, end.as_deref(), epoch),
        ))
    }

    /// The shard that a merge leaves, if `right` begins where this one ends.
    pub fn merge(&self, right: &Descriptor) -> Option<Descriptor> {
        let epoch = self.epoch.max(right.epoch) + 1;
        let end = right.bounds.range.end.as_deref();
        self.precedes(right)
            .then(|| self.with(self.id, &self.bounds.range.start, end, epoch))
    }

    /// Whether `right` begins where this one ends.
    pub fn precedes(&self, right: &Descriptor) -> bool {
        self.bounds.dataspace == right.bounds.dataspace
            && self.bounds.range.end.as_ref() == Some(&right.bounds.range.start)
    }

    /// Whether the first key of `other` is inside. Two shards for which this holds never exist at one time.
    pub fn covers_start_of(&self, other: &Descriptor) -> bool {
        self.bounds.dataspace == other.bounds.dataspace
            && self.bounds.range.contains(&other.bounds.range.start)
    }

    fn with(&self, id: ShardId, start: &[u8], end: Option<&[u8]>, epoch: u64) -> Descriptor {
        Descriptor {
            id,
            bounds: Bounds {
                dataspace: self.bounds.dataspace,
                range: KeyRange {
                    start: start.to_vec(),
                    end: end.map(<[u8]>::to_vec),
                },
            },
            epoch,
            is_exclusive: self.is_exclusive,
        }
    }
}
