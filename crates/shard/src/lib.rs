//! The shard server: one slice of a dataspace, replicated by one Raft group.
//!
//! A transaction reads at a timestamp, locks the keys that it will write, and sends all its writes with its commit:
//!
//! ```text
//! Get, Scan ───► wait for commits in flight ───► storage
//! Lock, Claim ─► lock table ───────────────────► storage (newest version)
//! Commit ──────► queue ─► validate ─► mark in flight ─► timestamp ─► one Raft entry for the whole queue
//!                                        replies ◄─ unlock ◄─ unmark ◄─ apply: storage and column copy
//! ```
//!
//! Requests are plain serializable values that borrow their keys, so a local call copies nothing.

mod command;
mod commit;
mod in_flight;
mod locks;
mod machine;
mod request;
mod server;
mod spans;
mod validation;

pub use commit::Timestamps;
pub use machine::ChangeCounts;
pub use request::{
    Claim, Commit, Get, GetMany, Lock, LockMode, LockOwner, Scan, ScanReply, StagedLoad, TableLock,
    TransactionId, WaitPolicy,
};
pub use server::{Shard, ShardParts, run_blocking};
pub use spans::Spans;
