//! The column copy: what a replica derives from the rows it applies, so that reports read columns.
//!
//! ```text
//! apply ─► change log ──resolve──► tail ──seal──► segments ◄─┐
//!          keys, times             rows in memory  Parquet   └─ merge
//! ```
//!
//! Apply only logs which keys changed and when ([`Recorder`]). The next scan, or the upkeep thread,
//! *resolves* the log: it finds each key's old row through the key indexes, gives it a delete mark,
//! and copies the new row from the row store into the tail. A tail that has grown is *sealed* into
//! an immutable segment, and small or mostly deleted segments are *merged*.
//!
//! Every row knows when it was created and every mark when it was made, so one copy serves all
//! snapshots. It does not keep every version, though. Where it skips one (a hot row changes a
//! thousand times between two scans) or drops one in a merge, it notes a *gap*, and a snapshot
//! inside the gap reads that one key from the row store:
//!
//! ```text
//! key k changes at 10, 20, 30     old row: marked at 10     gap: 10..30     new row: created at 30
//! ```
//!
//! A [`Scan`] is thus segments and tail, minus marks, plus gaps, plus the transaction's own writes.
//! A snapshot from before a restart or a rebuild, or one that has outlived too many gaps, is read
//! from the row store altogether.
//!
//! A table has one copy for each store, whatever shards of it the store holds, so a split changes
//! nothing here. A scan names key ranges, and hides the rows outside them. When a shard leaves, its
//! rows are marked; when one arrives, its range is read from the row store. Both go through the log.
//!
//! The log, the list of segments and the marks live in the row store's RocksDB, which survives a
//! crash as a prefix of what was written. A file is synced before that list names it, and removed
//! only once its removal is flushed.

mod cache;
mod changes;
mod column;
mod copy;
mod digest;
mod manifest;
mod part;
mod scan;
mod segment;
mod settings;
mod store;
#[cfg(test)]
mod tests;
mod upkeep;

pub use cache::ColumnCache;
pub use changes::Recorder;
pub use digest::CopyDigests;
pub use scan::{Morsel, Predicate, Scan, ScanColumn, ScanRows, Test};
pub use settings::ColumnSettings;
pub use store::{ColumnStore, SegmentInfo};
pub use upkeep::lower_thread_priority;
