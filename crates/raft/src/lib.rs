//! Many Raft groups over one shared log.
//!
//! A [`RaftHost`] owns one disk store's log and the thread on which its groups run. A [`Group`]
//! orders opaque commands and hands them to a [`StateMachine`] once they are committed:
//!
//! ```text
//! propose ─► openraft core ─► log writer: one write and one fdatasync for all that wait
//!                  ▲                │
//!                  └────────────────┘
//!                  └─► StateMachine::apply ─► the proposer hears the outcome
//! ```
//!
//! The log is the only write-ahead log. A state machine may keep its changes in memory; after a
//! crash the group replays what follows [`StateMachine::durable_index`], and the log is purged only
//! up to that index.

mod config;
mod group;
mod host;
mod log;
mod machine;
mod network;
#[cfg(test)]
mod tests;

pub use group::{Group, GroupId, MAX_COMMAND_BYTES, Proposal};
pub use host::RaftHost;
pub use log::LogSettings;
pub use machine::{Command, StateMachine};
