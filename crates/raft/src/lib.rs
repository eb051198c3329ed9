//! Many Raft groups over one shared log.
//!
//! A [`RaftHost`] owns one disk store's log and the thread on which its replicas run, and the node's
//! [`RaftTransport`] connects its hosts to those of other nodes. A [`Group`] orders opaque commands
//! and hands them to a [`StateMachine`] once they are committed:
//!
//! ```text
//! propose ─► openraft core ─► log writer: one write and one fdatasync for all that wait
//!              ▲   │    └───► transport ─► the followers' cores and log writers
//!              └───┼──────────────┘
//!                  └─► StateMachine::apply ─► the proposer hears the outcome
//! ```
//!
//! The log is the only write-ahead log. A state machine may keep its changes in memory; after a
//! crash the group replays what follows [`StateMachine::durable_index`], and the log is purged only
//! up to that index.
//!
//! openraft counts votes, matches logs, commits and changes members. Its timers are all off, for
//! they would cost each group its own heartbeats. Instead, nodes exchange pulses
//! (`transport::peers`), on which leases (`replica::lease`) and the decision to hold an election
//! (`replica::election`) rest. An idle group sends nothing, and its leader can still serve reads.

mod checkpoint;
mod config;
mod group;
mod host;
mod log;
mod machine;
mod members;
mod patrol;
mod replica;
#[cfg(test)]
mod tests;
mod transport;
mod watchdog;

pub use group::{
    FOUNDING_INDEX, Group, GroupId, Leadership, MAX_COMMAND_BYTES, Proposal, ProposeError, Start,
};
pub use host::{HostCounters, RaftHost};
pub use log::{LogPosition, LogSettings};
pub use machine::{Command, SnapshotSink, SnapshotSource, StateMachine};
pub use members::Members;
pub use transport::RaftTransport;
