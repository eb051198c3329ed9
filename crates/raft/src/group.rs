//! The handle to one replica of a Raft group.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use albireo_types::{Error, Result, SqlState, StoreId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};

use crate::Members;
use crate::replica::{Change, Replica};

/// A command is held in memory whole; anything larger must be split by whoever proposes it.
pub const MAX_COMMAND_BYTES: usize = 128 << 20;

/// The index at which a founded group starts. Its commands have higher ones.
pub const FOUNDING_INDEX: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId(pub u64);

impl GroupId {
    pub const MASTER: GroupId = GroupId(0);
}

impl fmt::Display for GroupId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Raft group {}", self.0)
    }
}

/// How a replica comes to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    /// Every founder starts alike, with the same state in its machine. If the log already knows
    /// the group, this is the same as `Existing`.
    Founding {
        voters: Vec<StoreId>,
        learners: Vec<StoreId>,
        /// Stands for election first.
        first_leader: StoreId,
    },
    /// The machine holds nothing, whatever the log says. The replica waits for a snapshot.
    Blank,
    Existing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    pub term: u64,
    pub leader: Option<StoreId>,
    /// This replica leads, and has applied all that earlier leaders committed. Once that ends, it
    /// never resumes in the same term.
    pub is_serving: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProposeError {
    /// The command will never be applied.
    NotLogged(Error),
    /// The command may have been applied, or may yet be.
    Unknown(Error),
}

impl ProposeError {
    pub(crate) fn unknown() -> Self {
        let error = Error::new(
            SqlState::STATEMENT_COMPLETION_UNKNOWN,
            "the outcome of the commit is unknown",
        );
        let detail = "The replica stopped or lost its leadership before the commit was confirmed.";
        ProposeError::Unknown(error.with_detail(detail))
    }
}

impl From<ProposeError> for Error {
    fn from(error: ProposeError) -> Self {
        match error {
            ProposeError::NotLogged(error) | ProposeError::Unknown(error) => error,
        }
    }
}

/// A handle to one store's replica of a group. Any thread or runtime may use it.
#[derive(Clone)]
pub struct Group(pub(crate) Arc<Replica>);

impl Group {
    pub fn id(&self) -> GroupId {
        self.0.id
    }

    pub fn store(&self) -> StoreId {
        self.0.store
    }

    pub fn leadership(&self) -> watch::Receiver<Leadership> {
        self.0.leadership.subscribe()
    }

    pub fn current_leadership(&self) -> Leadership {
        *self.0.leadership.borrow()
    }

    /// Proposes a command without blocking, if this replica serves in `term`. Commands enter the
    /// log in the order of the calls, and within a term none commits after an earlier one was lost.
    pub fn propose(&self, term: u64, command: Bytes) -> Proposal {
        let (sender, receiver) = oneshot::channel();
        self.propose_with(term, command, move |outcome| {
            // The proposer may have stopped waiting.
            let _ = sender.send(outcome);
        });
        Proposal(receiver)
    }

    /// Like [`Group::propose`], but calls `on_done` exactly once with the outcome. That happens within
    /// this call if the command is refused, and otherwise on the host's runtime, in order, right
    /// after the command is applied. It must not block.
    pub fn propose_with(
        &self,
        term: u64,
        command: Bytes,
        on_done: impl FnOnce(Result<u64, ProposeError>) + Send + 'static,
    ) {
        self.0.propose(term, command, Box::new(on_done));
    }

    /// Whether this replica serves in `term`, and no other can have been elected yet.
    #[inline]
    pub fn has_lease(&self, term: u64) -> bool {
        self.0.has_lease(term)
    }

    /// Returns once it is certain that this replica still led at some moment after the call began.
    pub async fn confirm_lease(&self, term: u64) -> Result<()> {
        self.0.confirm_lease(term).await
    }

    /// Rises after a command is applied, and before its proposer hears of it.
    pub fn applied_index(&self) -> u64 {
        self.0.applied_index()
    }

    /// Fails only if the replica stops.
    pub async fn wait_applied(&self, index: u64) -> Result<()> {
        self.0.wait_applied(index).await
    }

    /// As applied here, and so committed.
    pub fn members(&self) -> Members {
        self.0.members.borrow().clone()
    }

    pub fn watch_members(&self) -> watch::Receiver<Members> {
        self.0.members.subscribe()
    }

    /// Returns once the change is committed. [`Group::lag`] tells when the learner has caught up.
    pub async fn add_learner(&self, store: StoreId) -> Result<()> {
        self.change_members(Change::AddLearner(store)).await
    }

    /// Changes the voters through a joint configuration. New ones must be learners, a majority must
    /// be answering, and former ones leave the group. A leader that leaves then hands over.
    pub async fn set_voters(&self, voters: &[StoreId]) -> Result<()> {
        self.change_members(Change::SetVoters(voters.to_vec()))
            .await
    }

    pub async fn remove_learner(&self, store: StoreId) -> Result<()> {
        self.change_members(Change::RemoveLearner(store)).await
    }

    async fn change_members(&self, change: Change) -> Result<()> {
        self.0.host.run(self.0.clone().change_members(change)).await
    }

    /// Finishes the commands in flight and returns once `to` leads. A voter that cannot catch up
    /// within a second is refused, and this replica goes on serving.
    pub async fn transfer_leader(&self, to: StoreId) -> Result<()> {
        self.0.host.run(self.0.clone().transfer_leader(to)).await
    }

    /// How many entries a member lacks. `None` unless this replica leads and that member has
    /// acknowledged an entry to it.
    pub fn lag(&self, member: StoreId) -> Option<u64> {
        self.0.lag(member)
    }
}

/// The outcome of [`Group::propose`]: the command's index, once it is committed and applied.
/// Dropping it cancels nothing.
pub struct Proposal(oneshot::Receiver<Result<u64, ProposeError>>);

impl Future for Proposal {
    type Output = Result<u64, ProposeError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(context)
            .map(|received| received.unwrap_or_else(|_| Err(ProposeError::unknown())))
    }
}
