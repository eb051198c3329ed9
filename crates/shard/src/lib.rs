//! The shard server: one slice of a dataspace, replicated by one Raft group.
//!
//! A transaction reads at a timestamp, locks the keys that it will write, and sends all its writes with its commit:
//!
//! ```text
//! Get, Scan ───► wait for commits in flight ───► storage
//! Lock, Claim ─► lock table ───────────────────► storage (newest version)
//! Commit ──────► validate ─► queue ─► mark in flight ─► timestamp ─► one Raft entry for the whole queue
//!                                        replies ◄─ unlock ◄─ unmark ◄─ apply: storage and column copy
//! ```
//!
//! | Module | Job |
//! | --- | --- |
//! | `protocol` | The requests, and why they are safe. Start here. |
//! | `client` | Sending them to this node or another |
//! | `server` | Serving them |
//! | `leader`, `locks` | What a leader keeps in memory, and loses with its tenure |
//! | `state` | What every replica keeps: the log's commands, and applying them |
//! | [`host`] | A node's disks, and the life of the replicas on them |

mod client;
pub mod host;
mod leader;
mod locks;
mod protocol;
mod server;
mod spans;
mod state;
#[cfg(test)]
mod tests;

pub use client::{Notice, ShardClient};
pub use host::Descriptor;
pub use leader::{Sweep, Tenure, Timestamps, Unresolved, Watchlist};
pub use locks::{Remedy, Wait};
pub use protocol::*;
pub use server::{Paused, Shard, run_blocking};
pub use spans::Spans;
