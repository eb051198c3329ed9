//! The client side of a transaction: snapshots, the write buffer, routing and commit.
//!
//! A [`Transaction`] reads at a snapshot and takes no locks to do so. It locks what it changes, and keeps its writes
//! in its own memory, where its later statements see them laid over the snapshot. Nothing reaches a shard's log before
//! the commit, so a rollback only frees memory and locks.
//!
//! Time within a transaction is counted in *steps*. Each [`ReadView`] and [`Savepoint`] starts a new step, and every
//! write and lock belongs to the step in which it was made. A view sees the writes of earlier steps, so a statement
//! does not meet its own output. Rolling back to a savepoint undoes its step and the later ones.
//!
//! Callers name keys, never shards. Leader changes, splits and lost messages are dealt with here, and show only as a
//! delay, as 40001 if a lost lock was used by another, or as 40003 if a commit's outcome cannot be learned in time.

mod buffer;
mod columns;
mod commit;
mod cursor;
mod database;
mod locks;
mod maintenance;
mod reads;
mod recovery;
mod routing;
mod settings;
pub mod test_support;
#[cfg(test)]
mod tests;
mod transaction;

pub use albireo_cluster as cluster;
pub use albireo_shard::{LockMode, TableLock, WaitPolicy};
pub use albireo_storage::{
    CommittedChange, Entries, KeyRange, Keyspace, KeyspaceKind, append_routing,
};
pub use buffer::SpillSettings;
pub use columns::Placement;
pub use cursor::Cursor;
pub use database::{DEFAULT_DATASPACE, Database};
pub use locks::{Change, Locked, Locking};
pub use maintenance::NodeUsage;
pub use routing::is_schema_changed;
pub use settings::{BulkSettings, DatabaseSettings};
pub use transaction::{Isolation, ReadView, Savepoint, Transaction};
