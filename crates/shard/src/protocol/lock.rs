//! Taking and freeing locks. Repeating any of these requests changes nothing.

use albireo_storage::{Bounds, Entries, KeyRange, Keyspace, Newest};
use albireo_types::{CommitTs, StorageId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Key, TransactionId};

/// One unbroken stretch in which a leader kept a transaction's locks. No two are ever equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hold {
    pub(crate) tenure: u64,
    pub(crate) serial: u64,
}

/// Comes with every lock. If `hold` differs from that of an earlier reply, the earlier locks were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub hold: Hold,
    /// Whoever gets any of the hold's locks after it is lost commits above this.
    pub since: CommitTs,
}

/// Who takes a lock, and at which step of its work.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LockOwner {
    pub transaction: TransactionId,
    pub step: u64,
    /// What was rolled back since this shard last answered a request for a lock. [`ReleaseFrom`] says the same, but
    /// may be lost or overtaken.
    pub rollback: Rollback,
}

/// Undoes the steps from `from` on. The transaction goes on at step `until` or later. The default undoes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rollback {
    pub from: u64,
    /// Higher for each rollback.
    pub until: u64,
}

impl Rollback {
    /// Both rollbacks as one, for a shard that granted no lock between them.
    pub fn then(self, later: Rollback) -> Rollback {
        match self == Rollback::default() {
            true => later,
            false => Rollback {
                from: self.from.min(later.from),
                until: later.until,
            },
        }
    }
}

/// PostgreSQL's row lock modes. Each conflicts with everything that a weaker one conflicts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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

/// A commit leaves a *fence* with its timestamp on each table that it holds exclusively.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TableLock {
    Shared,
    Exclusive,
}

/// What a table lock is taken on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lockable {
    /// The rows of a table. Writers lock it on one of its shards, and DDL on all.
    Rows(StorageId),
    /// Anything else that has a number, on the first shard of the default dataspace.
    Object(u64),
}

/// A shared table lock that is taken ahead of the request that it rides on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TableIntent {
    pub table: StorageId,
    /// The snapshot whose catalog the statement was planned on. A later fence gives `SchemaChanged`.
    pub planned_at: CommitTs,
}

/// What to do about a row that another transaction has locked. Table locks are always waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WaitPolicy {
    Block,
    Skip,
    Error,
}

/// Locks one key, and reads its newest version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lock {
    pub owner: LockOwner,
    pub table: Option<TableIntent>,
    pub space: Keyspace,
    pub key: Key,
    pub mode: LockMode,
    pub wait: WaitPolicy,
    /// The owner's snapshot. The version read is at least this recent.
    pub at: CommitTs,
    /// Locks the key only if it has a value at `at`.
    pub if_visible: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LockReply {
    pub held: Held,
    pub row: LockedRow,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum LockedRow {
    Skipped,
    /// Only with `if_visible`. The key is not locked.
    Absent,
    Locked {
        /// The last commit that wrote the key, if any did.
        newest: Option<Newest>,
        /// With `if_visible`, the value at `at` if that is not the newest.
        superseded: Option<Bytes>,
    },
}

/// Locks keys in the order given, as one [`Lock`] each would, and gives their newest versions. It stops early, after at
/// least one, if the reply grows large.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LockMany {
    pub owner: LockOwner,
    pub table: Option<TableIntent>,
    pub space: Keyspace,
    /// Values are ignored.
    pub keys: Entries,
    pub mode: LockMode,
    pub at: CommitTs,
}

/// Locks keys that are about to be inserted, and gives the indexes of those that already have a value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub owner: LockOwner,
    pub table: Option<TableIntent>,
    pub space: Keyspace,
    /// Sorted. Values are ignored.
    pub keys: Entries,
    /// Locks all keys from the first to the last, as [`LockRange`] does.
    pub as_range: bool,
}

/// Locks every key of a range in `Update` mode, and tells whether it did. Its owner's later locks in the range take no
/// memory. It waits for each transaction whose lowest and highest locks in `space` enclose part of the range.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LockRange {
    pub owner: LockOwner,
    pub space: Keyspace,
    /// Must lie in the shard, unless `space` is a local index.
    pub range: KeyRange,
    pub wait: WaitPolicy,
}

/// Takes a table lock on the shard that covers `bounds`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LockTable {
    pub owner: LockOwner,
    pub bounds: Bounds,
    pub table: Lockable,
    pub lock: TableLock,
    /// As in [`TableIntent`]. `None` accepts any fence.
    pub planned_at: Option<CommitTs>,
}

/// Takes locks that were lost, or that an optimistic transaction never took, and fails with 40001 if they would have
/// stopped a transaction that has committed since. With no locks it only gives a hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Relock {
    pub owner: LockOwner,
    /// Covers all the locks.
    pub bounds: Bounds,
    /// Each with [`Held::since`] of the lost hold, or the snapshot at which the keys were read or the table planned on.
    pub locks: Vec<(Relocked, CommitTs)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Relocked {
    Table(Lockable, TableLock),
    /// Values are ignored.
    Rows(Keyspace, LockMode, Entries),
    Range(Keyspace, KeyRange),
}

/// Frees the locks that a rollback to a savepoint gives up.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReleaseFrom {
    pub transaction: TransactionId,
    pub rollback: Rollback,
}

/// Frees a transaction's locks and staged chunks. If a commit has them, that happens when it ends.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Release {
    pub transaction: TransactionId,
}
