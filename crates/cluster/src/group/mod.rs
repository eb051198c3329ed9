//! The master's Raft group: its state, and the replicas of it that this node holds.

mod machine;
mod replicas;
mod state;

pub(crate) use machine::{Checkpoint, MasterMachine};
pub(crate) use replicas::{Replica, Replicas};
pub(crate) use state::{Address, Change, Issued, News, NodeRecord, Roster, State};
