//! What replicas and their nodes say to each other. Each message may be lost, late or repeated.

use albireo_rpc::Request;
use albireo_types::StoreId;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, VoteRequest, VoteResponse,
};
use serde::{Deserialize, Serialize};

use super::peers::{Epoch, Status};
use crate::config::{LogId, Types, Vote};
use crate::{GroupId, LogPosition};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Address {
    pub group: GroupId,
    pub to: StoreId,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Append {
    pub address: Address,
    pub request: AppendEntriesRequest<Types>,
    /// Every member holds the log up to this index.
    pub replicated: u64,
}

impl Request for Append {
    const NAME: &'static str = "raft.append";
    type Reply = Appended;
}

/// An [`AppendResult`], which openraft does not serialize.
#[derive(Serialize, Deserialize)]
pub(super) enum Appended {
    Matched(Option<LogId>),
    Conflict(LogId, Option<Vec<LogId>>),
    HigherVote(Vote),
}

impl From<AppendResult<Types>> for Appended {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(matched) => Appended::Matched(matched),
            Err(AppendError::Conflict { log_id, hint }) => {
                Appended::Conflict(log_id, hint.map(|hint| hint.log_ids))
            }
            Err(AppendError::HigherVote(vote)) => Appended::HigherVote(vote),
        }
    }
}

impl From<Appended> for AppendResult<Types> {
    fn from(appended: Appended) -> Self {
        match appended {
            Appended::Matched(matched) => Ok(matched),
            Appended::Conflict(log_id, hint) => Err(AppendError::Conflict {
                log_id,
                hint: hint.map(ConflictHint::new),
            }),
            Appended::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        }
    }
}

/// Asks whether the receiver would vote for the candidate.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Canvass {
    pub address: Address,
    pub candidate: StoreId,
    pub last: Option<LogPosition>,
    /// The leader of this term is known to have resigned.
    pub ended_term: u64,
}

impl Request for Canvass {
    const NAME: &'static str = "raft.canvass";
    type Reply = bool;
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub address: Address,
    pub request: VoteRequest<Types>,
    /// The leader of this term is known to have resigned.
    pub ended_term: u64,
}

impl Request for Ballot {
    const NAME: &'static str = "raft.ballot";
    type Reply = VoteResponse<Types>;
}

/// The leader of `term` has resigned in the receiver's favour. The reply comes once that serves.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TakeOver {
    pub address: Address,
    pub term: u64,
}

impl Request for TakeOver {
    const NAME: &'static str = "raft.take_over";
    type Reply = ();
}

/// Asks for a pledge in each of the groups that the sender leads, given with their terms.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AskPledges {
    pub from: StoreId,
    pub to: StoreId,
    pub groups: Vec<(GroupId, u64)>,
}

impl Request for AskPledges {
    const NAME: &'static str = "raft.ask_pledges";
    type Reply = Vec<Option<Epoch>>;
}

/// Asks, for each group in which the sender follows the receiver, whether that still leads.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AskLeaders {
    pub from: StoreId,
    pub to: StoreId,
    pub groups: Vec<Following>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Following {
    pub group: GroupId,
    pub term: u64,
    /// The follower may have forgotten how far the log is committed.
    pub has_restarted: bool,
}

impl Request for AskLeaders {
    const NAME: &'static str = "raft.ask_leaders";
    type Reply = Vec<bool>;
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Pulse {
    pub status: Status,
    /// False if the sender misses the receiver's answers, and so is of no use as a leader.
    pub wants_support: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PulseReply {
    /// What the receiver's own pulse would say.
    pub own: Pulse,
    /// The epoch in which support is promised.
    pub support: Option<Epoch>,
}

impl Request for Pulse {
    const NAME: &'static str = "raft.pulse";
    type Reply = PulseReply;
}
