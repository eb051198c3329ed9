//! Reads. Each waits for the commits at or below its timestamp that are not applied yet, and takes no locks.

use albireo_storage::{Bounds, Entries, KeyRange, Keyspace};
use albireo_types::CommitTs;
use serde::{Deserialize, Serialize};

use super::Key;

/// Reads one key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Get {
    pub space: Keyspace,
    pub key: Key,
    pub at: CommitTs,
}

/// Reads many keys, in any order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetMany {
    pub space: Keyspace,
    /// Values are ignored.
    pub keys: Entries,
    pub at: CommitTs,
}

/// Reads the first or last rows of a range.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    pub space: Keyspace,
    /// Must lie in the shard, unless `space` is a local index.
    pub range: KeyRange,
    /// For a local index, the routing keys whose entries are wanted, which must lie in the shard. Otherwise ignored.
    pub routing: KeyRange,
    pub reverse: bool,
    pub at: CommitTs,
    pub max_rows: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ScanReply {
    pub entries: Entries,
    /// The range holds no further rows.
    pub is_complete: bool,
}

/// Gives the log index that a replica must have applied to read `space` within `bounds` at a timestamp. See
/// [`Shard::catch_up`](crate::Shard::catch_up).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadBarrier {
    pub bounds: Bounds,
    /// `None` for every keyspace.
    pub space: Option<Keyspace>,
    pub at: CommitTs,
}

/// The changes to `space` within `bounds` that committed after `after` and up to `until`, in timestamp order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replay {
    pub bounds: Bounds,
    pub space: Keyspace,
    pub after: CommitTs,
    pub until: CommitTs,
}
