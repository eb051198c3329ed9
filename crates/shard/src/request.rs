//! What a transaction asks of a shard. Repeating a read, a lock or a staged chunk changes nothing.

use albireo_storage::{Entries, KeyRange, Keyspace, LoadId};
use albireo_types::{CommitTs, NodeId};
use serde::{Deserialize, Serialize};

use crate::spans::Spans;

/// Names a transaction throughout the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TransactionId {
    pub node: NodeId,
    pub number: u64,
}

/// Who takes a lock, and at which step of its work. Rolling back to a savepoint frees the locks of later steps.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LockOwner {
    pub transaction: TransactionId,
    pub step: u64,
}

/// PostgreSQL's row lock modes. Each conflicts with everything that a weaker one conflicts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LockMode {
    KeyShare,
    Share,
    NoKeyUpdate,
    Update,
}

impl LockMode {
    pub(crate) fn conflicts_with(self, other: LockMode) -> bool {
        match self.min(other) {
            LockMode::KeyShare => self.max(other) == LockMode::Update,
            LockMode::Share => self.max(other) > LockMode::Share,
            LockMode::NoKeyUpdate | LockMode::Update => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TableLock {
    Shared,
    Exclusive,
}

/// What to do about a row that another transaction has locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WaitPolicy {
    Block,
    Skip,
    Error,
}

/// Reads one key at a timestamp.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Get<'a> {
    pub space: Keyspace,
    pub key: &'a [u8],
    pub at: CommitTs,
}

/// Reads many keys at a timestamp.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetMany {
    pub space: Keyspace,
    /// Values are ignored.
    pub keys: Entries,
    pub at: CommitTs,
}

/// Reads the first or last rows of a range at a timestamp.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    pub space: Keyspace,
    pub range: KeyRange,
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

/// Locks one key, whether or not it has a value, and reads its newest version.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lock<'a> {
    pub owner: LockOwner,
    pub space: Keyspace,
    pub key: &'a [u8],
    pub mode: LockMode,
    pub wait: WaitPolicy,
    /// The owner's snapshot. The version read is at least this recent.
    pub at: CommitTs,
}

/// Locks keys that are about to be inserted, and tells which of them already have a value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub owner: LockOwner,
    pub space: Keyspace,
    /// Sorted. Values are ignored.
    pub keys: Entries,
}

/// Commits a transaction, and frees its locks whatever the outcome.
#[derive(Debug, Serialize, Deserialize)]
pub struct Commit {
    pub transaction: TransactionId,
    /// For each keyspace, in order, its sorted and distinct writes.
    pub writes: Vec<(Keyspace, Entries)>,
    /// Writes that were too large for one log entry, in other keyspaces.
    pub load: Option<StagedLoad>,
    /// Under SERIALIZABLE, the snapshot and what was read at it, none of which may have changed since.
    pub reads: Option<(CommitTs, Spans)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StagedLoad {
    pub id: LoadId,
    /// Covers every key of the load.
    pub spans: Spans,
}

impl Commit {
    fn writes_to(&self, space: Keyspace) -> Option<&Entries> {
        let index = self
            .writes
            .binary_search_by_key(&space, |(space, _)| *space)
            .ok()?;
        Some(&self.writes[index].1)
    }

    pub(crate) fn may_write_key(&self, space: Keyspace, key: &[u8]) -> bool {
        self.writes_to(space)
            .is_some_and(|writes| writes.find(key).is_some())
            || self
                .load
                .as_ref()
                .is_some_and(|load| load.spans.contains(space, key))
    }

    pub(crate) fn may_write_range(&self, space: Keyspace, range: &KeyRange) -> bool {
        let is_written = |writes: &Entries| {
            let index = writes.lower_bound(&range.start);
            index < writes.len() && range.ends_after(writes.key(index))
        };
        self.writes_to(space).is_some_and(is_written)
            || self
                .load
                .as_ref()
                .is_some_and(|load| load.spans.overlaps(space, range))
    }

    pub(crate) fn may_write_spans(&self, spans: &Spans) -> bool {
        let mut loaded = self.load.iter().flat_map(|load| load.spans.iter());
        self.writes
            .iter()
            .any(|(space, writes)| writes.keys().any(|key| spans.contains(*space, key)))
            || loaded.any(|(space, range)| spans.overlaps(*space, range))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.writes.iter().map(|(_, writes)| writes.bytes()).sum()
    }
}
