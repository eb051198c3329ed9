//! One Raft group: proposing commands and hearing their outcome.

use std::collections::BTreeSet;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use albireo_types::{Error, NodeId, Result, SqlState};
use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, Fatal};
use openraft::raft::ClientWriteResult;
use openraft::raft::responder::Responder;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::config::{CommandBytes, Types, openraft_config};
use crate::log::GroupLog;
use crate::machine::{Checkpointer, MachineAdapter, StateMachine, run_blocking};
use crate::network::NoPeers;

/// A command is held in memory whole; anything larger must be split by whoever proposes it.
pub const MAX_COMMAND_BYTES: usize = 1 << 30;

type Raft = openraft::Raft<Types, MachineAdapter>;
type Submission = (CommandBytes, Reply<ClientWriteResult<Types>>);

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

/// A handle to this node's replica of a group.
#[derive(Clone)]
pub struct Group(Arc<Replica>);

struct Replica {
    raft: Raft,
    log: GroupLog,
    checkpointer: Checkpointer,
    submissions: mpsc::UnboundedSender<Submission>,
}

impl Group {
    /// Returns once this node leads and has applied the whole log. Runs on the host's runtime.
    pub(crate) async fn open(
        log: GroupLog,
        node: NodeId,
        machine: Arc<dyn StateMachine>,
    ) -> Result<Group> {
        let id = log.group();
        let failed = |error: &dyn fmt::Display| {
            Error::new(SqlState::IO_ERROR, format!("could not start {id}: {error}"))
        };
        let voters = log.voters();
        if voters.iter().any(|&voter| voter != node.0) {
            return Err(Error::unsupported(format!(
                "{id} with replicas on other nodes"
            )));
        }

        let replayed_log = log.clone();
        let adapter = run_blocking(move || MachineAdapter::recover(machine, replayed_log)).await?;
        let checkpointer = adapter.checkpointer();
        let config = Arc::new(openraft_config(id.to_string()));
        let raft = Raft::new(node.0, config, NoPeers, log.clone(), adapter)
            .await
            .map_err(|error| failed(&error))?;
        if voters.is_empty() {
            let founded = raft.initialize(BTreeSet::from([node.0])).await;
            founded.map_err(|error| failed(&error))?;
        } else {
            let asked = raft.trigger().elect(false).await;
            asked.map_err(|error| failed(&error))?;
        }
        let metrics = raft
            .wait(None)
            .metrics(
                |metrics| {
                    let applied_term = metrics.last_applied.map(|id| id.leader_id.term);
                    metrics.running_state.is_err()
                        || metrics.state.is_leader() && applied_term == Some(metrics.current_term)
                },
                "leading",
            )
            .await
            .map_err(|error| failed(&error))?;
        metrics.running_state.map_err(|error| failed(&error))?;

        let (submissions, queue) = mpsc::unbounded_channel();
        tokio::spawn(submit_in_order(raft.clone(), metrics.vote, queue));
        Ok(Group(Arc::new(Replica {
            raft,
            log,
            checkpointer,
            submissions,
        })))
    }

    /// Proposes a command without blocking. Commands enter the log in the order of the calls, all
    /// in one term, so none commits after an earlier one was lost.
    pub fn propose(&self, command: Bytes) -> Proposal {
        let (sender, receiver) = oneshot::channel();
        self.propose_with(command, move |outcome| {
            // The proposer may have stopped waiting.
            let _ = sender.send(outcome);
        });
        Proposal(receiver)
    }

    /// Like [`Group::propose`], but calls `on_done` exactly once with the outcome. On success that
    /// happens on the host's runtime right after the command is applied, so it must not block.
    ///
    /// A command above [`MAX_COMMAND_BYTES`] is refused at once and takes no place in the log.
    pub fn propose_with(&self, command: Bytes, on_done: impl FnOnce(Result<u64>) + Send + 'static) {
        if command.len() > MAX_COMMAND_BYTES {
            return on_done(Err(Error::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                format!(
                    "log entry of {} bytes exceeds the maximum of {MAX_COMMAND_BYTES}",
                    command.len()
                ),
            )));
        }
        let reply = Reply(Some(Box::new(move |result| on_done(outcome(result)))));
        // If the group has stopped, dropping the reply reports the failure.
        let _ = self.0.submissions.send((CommandBytes(command), reply));
    }

    pub fn id(&self) -> GroupId {
        self.0.log.group()
    }

    pub fn term(&self) -> u64 {
        self.0.raft.metrics().borrow_watched().current_term
    }

    pub fn leader(&self) -> Option<NodeId> {
        let leader = self.0.raft.metrics().borrow_watched().current_leader;
        leader.map(NodeId)
    }

    pub fn replicas(&self) -> Vec<NodeId> {
        self.0.raft.voter_ids().map(NodeId).collect()
    }

    /// Starts a checkpoint, after which openraft purges the log.
    pub(crate) async fn request_checkpoint(&self) {
        // A group with nothing to purge would otherwise pin the segment that holds its last vote.
        self.0.log.rewrite_state();
        // A group that has stopped is reported by `stopped`.
        let _ = self.0.raft.trigger().snapshot().await;
    }

    /// Waits until the group stops, and returns the cause unless it was asked to.
    pub(crate) async fn stopped(&self) -> Option<Error> {
        // These metrics change only with the leader or the membership, not with every commit.
        let mut changes = self.0.raft.server_metrics();
        while changes.changed().await.is_ok() {}
        let state = self.0.raft.metrics().borrow_watched().running_state.clone();
        // A core that ends without reporting a cause has panicked.
        match state.err().unwrap_or(Fatal::Panicked) {
            Fatal::Stopped => None,
            fatal => Some(Error::new(
                SqlState::IO_ERROR,
                format!("{} stopped: {fatal}", self.id()),
            )),
        }
    }

    /// Stops the group and purges its log, so that the next start has nothing to replay.
    pub(crate) async fn close(&self) -> Result<()> {
        let Replica {
            raft,
            log,
            checkpointer,
            ..
        } = &*self.0;
        let stopped = raft.shutdown().await;
        stopped.map_err(|error| Error::internal(error.to_string()))?;
        if let Some(error) = self.stopped().await {
            return Err(error);
        }
        if let Some(log_id) = checkpointer.checkpoint().await?.last_log_id {
            log.purge_through(log_id);
        }
        Ok(())
    }
}

/// Feeds openraft's bounded, asynchronous queue from the synchronous one.
async fn submit_in_order(
    raft: Raft,
    vote: crate::config::Vote,
    mut queue: mpsc::UnboundedReceiver<Submission>,
) {
    while let Some((command, reply)) = queue.recv().await {
        let request = raft.write(command).with_leader(vote.leader_id);
        if request.responder(reply).await.is_err() {
            return;
        }
    }
}

fn outcome(result: Option<ClientWriteResult<Types>>) -> Result<u64> {
    match result {
        Some(Ok(response)) => Ok(response.log_id.index),
        Some(Err(ClientWriteError::ForwardToLeader(_))) => Err(Error::new(
            SqlState::SERIALIZATION_FAILURE,
            "could not commit because this node no longer leads the shard",
        )),
        Some(Err(_)) | None => Err(outcome_unknown()),
    }
}

fn outcome_unknown() -> Error {
    Error::new(
        SqlState::STATEMENT_COMPLETION_UNKNOWN,
        "the outcome of the commit is unknown",
    )
    .with_detail("The replica stopped or lost its leadership before the commit was confirmed.")
}

/// The outcome of [`Group::propose`]: the command's index, once it is durable and applied.
/// Dropping it cancels nothing.
pub struct Proposal(oneshot::Receiver<Result<u64>>);

impl Future for Proposal {
    type Output = Result<u64>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<u64>> {
        Pin::new(&mut self.0)
            .poll(context)
            .map(|received| received.unwrap_or_else(|_| Err(outcome_unknown())))
    }
}

type Callback<T> = Box<dyn FnOnce(Option<T>) + Send>;

/// Calls back with openraft's answer, or with `None` if it is dropped unanswered.
pub(crate) struct Reply<T>(Option<Callback<T>>);

impl<T: Send + 'static> Responder<Types, T> for Reply<T> {
    fn on_complete(mut self, result: T) {
        if let Some(callback) = self.0.take() {
            callback(Some(result));
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        if let Some(callback) = self.0.take() {
            callback(None);
        }
    }
}
