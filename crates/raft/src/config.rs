//! The types and settings with which openraft is instantiated.

use std::fmt;

use bytes::Bytes;
use openraft::type_config::alias;
use openraft::vote::leader_id_std::CommittedLeaderId;
use openraft::{Config, EmptyNode, SnapshotPolicy, StepDownPolicy};
use serde::{Deserialize, Serialize};

use crate::replica::{Applier, Reply};

openraft::declare_raft_types!(
    pub(crate) Types:
        D = CommandBytes,
        R = (),
        Node = EmptyNode,
        // One leader in a term, so that a term names a leadership.
        LeaderId = openraft::impls::leader_id_std::LeaderId<u64, u64>,
        Responder<T> = Reply<T>,
);

pub(crate) type Raft = openraft::Raft<Types, Applier>;
pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type LogId = openraft::LogId<CommittedLeaderId<u64>>;
pub(crate) type Membership = openraft::Membership<u64, EmptyNode>;
pub(crate) type StoredMembership = openraft::StoredMembership<CommittedLeaderId<u64>, Membership>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;

/// The candidate of a vote that only marks a term as spent. No store has this id.
pub(crate) const NOBODY: u64 = u64::MAX;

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

pub(crate) fn openraft_config() -> Config {
    const CENTURY_MILLIS: u64 = 100 * 365 * 24 * 3600 * 1000;
    // Channels allocate as they fill. What fills them is bounded by the callers and the windows.
    const UNBOUNDED: u64 = 1 << 28;
    Config {
        enable_tick: false,
        enable_heartbeat: false,
        enable_elect: false,
        enable_leader_restore: Some(false),
        removed_leader_step_down: StepDownPolicy::Never,
        // This is also the length of openraft's own lease, which therefore never lapses: an idle
        // leader takes writes, and a follower votes only when `replica::election` lets it.
        election_timeout_max: CENTURY_MILLIS,
        // These two only decide when a slow call is complained of.
        election_timeout_min: 20_000,
        heartbeat_interval: 10_000,
        // The host asks for checkpoints by the size of the shared log, not by a count of entries.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        max_payload_entries: 4096,
        api_channel_size: Some(UNBOUNDED),
        notification_channel_size: Some(UNBOUNDED),
        // A replica that lost its state starts over. It keeps Raft safe by `GroupState::forgotten`.
        allow_log_reversion: Some(true),
        backoff: Some("5ms 10ms 20ms ...500ms".into()),
        ..Config::default()
    }
}
