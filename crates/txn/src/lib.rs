//! The client side of a transaction: snapshots, the write buffer, routing and commit.
//!
//! A [`Transaction`] reads at a snapshot and takes no locks to do so. It locks what it changes, and keeps its writes
//! in its own memory, where its later statements see them laid over the snapshot. Nothing reaches a shard's log before
//! the commit, so a rollback only frees memory and locks.
//!
//! Time within a transaction is counted in *steps*. Each [`ReadView`] and [`Savepoint`] starts a new step, and every
//! write and lock belongs to the step in which it was made. A view sees the writes of earlier steps, so a statement
//! does not meet its own output. Rolling back to a savepoint undoes its step and the later ones.

mod buffer;
mod commit;
mod cursor;
mod database;
mod reads;
mod settings;
pub mod test_support;
#[cfg(test)]
mod tests;
mod transaction;

pub use albireo_cluster::NodeInfo;
pub use albireo_shard::{ChangeCounts, LockMode, TableLock, WaitPolicy};
pub use albireo_storage::{CommittedChange, Entries, KeyRange, Keyspace, KeyspaceKind};
pub use cursor::Cursor;
pub use database::{DEFAULT_DATASPACE, Database, ShardInfo};
pub use settings::{BulkSettings, DatabaseSettings};
pub use transaction::{Change, Isolation, Locked, ReadView, Savepoint, Transaction};
