//! The types and settings with which openraft is instantiated.

use std::fmt;

use bytes::Bytes;
use openraft::type_config::alias;
use openraft::{Config, EmptyNode, SnapshotPolicy};
use serde::{Deserialize, Serialize};

use crate::group::Reply;

openraft::declare_raft_types!(
    pub(crate) Types:
        D = CommandBytes,
        R = (),
        Node = EmptyNode,
        Responder<T> = Reply<T>,
);

pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Membership = alias::MembershipOf<Types>;
pub(crate) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;

/// A command. It prints as its size, so that users' data stays out of the server's messages.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CommandBytes(pub Bytes);

impl fmt::Display for CommandBytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "command of {} bytes", self.0.len())
    }
}

impl fmt::Debug for CommandBytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

pub(crate) fn openraft_config(name: String) -> Config {
    Config {
        cluster_name: name,
        // The host asks for checkpoints by the size of the shared log, not by a count of entries.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        // A sole replica has nobody to send heartbeats to, so an idle group needs no timer.
        enable_tick: false,
        ..Config::default()
    }
}
