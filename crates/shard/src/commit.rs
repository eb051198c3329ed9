//! Group commit: every transaction that arrived while one log entry was in flight goes into the next.

use std::borrow::Cow;
use std::sync::Arc;

use albireo_raft::Group;
use albireo_types::{CommitTs, Error, Result, SqlState};
use futures::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use crate::command::{Command, Committed};
use crate::in_flight::{Flight, InFlight};
use crate::locks::LockTable;
use crate::request::Commit;
use crate::validation::{Watch, Watches, serialization_failure};

/// An entry takes no more transactions once it holds this much, so that small ones do not wait long behind others.
const ENTRY_BYTES: usize = 4 << 20;

/// The cluster's source of time.
pub trait Timestamps: Send + Sync + 'static {
    /// A timestamp above every one, snapshots included, that was given out before the call.
    fn next(&self) -> BoxFuture<'_, Result<CommitTs>>;
}

/// What the requests of a shard's leader and its committer share. It lives only in memory.
pub(crate) struct Concurrency {
    pub locks: LockTable,
    pub in_flight: InFlight,
    pub watches: Watches,
}

type Reply = oneshot::Sender<Result<()>>;

pub(crate) struct Submission {
    pub commit: Commit,
    pub watch: Option<Arc<Watch>>,
    pub reply: Reply,
}

pub(crate) struct Committer {
    pub concurrency: Arc<Concurrency>,
    pub group: Group,
    pub timestamps: Arc<dyn Timestamps>,
}

impl Committer {
    /// Runs until the shard is dropped. The queue holds at most one submission for each open transaction.
    pub async fn run(self, mut queue: mpsc::UnboundedReceiver<Submission>) {
        let mut failure: Option<Error> = None;
        let mut held_over = None;
        loop {
            let first = match held_over.take() {
                Some(submission) => Some(submission),
                None => queue.recv().await,
            };
            let Some(first) = first else {
                return;
            };
            if let Some(error) = &failure {
                self.refuse(first, error.clone());
                continue;
            }
            // A bulk load commits alone, because the column copy tells its rows from others by their timestamp.
            let is_load = first.commit.load.is_some();
            let mut bytes = first.commit.bytes();
            let mut submissions = vec![first];
            while !is_load
                && bytes < ENTRY_BYTES
                && let Ok(next) = queue.try_recv()
            {
                if next.commit.load.is_some() {
                    held_over = Some(next);
                    break;
                }
                bytes += next.commit.bytes();
                submissions.push(next);
            }
            failure = self.commit_together(submissions).await;
        }
    }

    /// Returns the error that all later requests must get, if the shard cannot go on.
    async fn commit_together(&self, submissions: Vec<Submission>) -> Option<Error> {
        let (flight, replies) = self.admit(submissions)?;
        let outcome = self.replicate(&flight).await;
        let is_unknown =
            matches!(&outcome, Err(error) if error.state == SqlState::STATEMENT_COMPLETION_UNKNOWN);
        let failure = is_unknown.then(shard_stopped);

        let Concurrency {
            locks, in_flight, ..
        } = &*self.concurrency;
        in_flight.unmark(&flight, failure.clone());
        locks.release_all(flight.commits.iter().map(|commit| commit.transaction));
        for (commit, reply) in flight.commits.iter().zip(replies) {
            if outcome.is_err() && !is_unknown {
                self.discard_load(commit);
            }
            // The client may have stopped waiting.
            let _ = reply.send(outcome.clone());
        }
        failure
    }

    /// Refuses the submissions whose reads have changed, and marks the rest in flight.
    fn admit(&self, submissions: Vec<Submission>) -> Option<(Arc<Flight>, Vec<Reply>)> {
        let mut commits = Vec::with_capacity(submissions.len());
        let mut replies = Vec::with_capacity(submissions.len());
        let mut admission = self.concurrency.watches.begin_admission();
        for submission in submissions {
            if admission.admit(&submission.commit, submission.watch.as_deref()) {
                commits.push(submission.commit);
                replies.push(submission.reply);
            } else {
                self.refuse(submission, serialization_failure());
            }
        }
        (!commits.is_empty()).then(|| (self.concurrency.in_flight.mark(commits), replies))
    }

    async fn replicate(&self, flight: &Flight) -> Result<()> {
        let at = self.timestamps.next().await?;
        self.concurrency.in_flight.set_timestamp(at);
        let transactions = flight.commits.iter().map(|commit| Committed {
            transaction: commit.transaction,
            writes: Cow::Borrowed(&commit.writes),
            load: commit.load.as_ref().map(|load| load.id),
        });
        let entry = Command::Commit {
            at,
            transactions: transactions.collect(),
        }
        .encode()?;
        self.group.propose(entry).await.map(drop)
    }

    fn refuse(&self, submission: Submission, error: Error) {
        self.discard_load(&submission.commit);
        self.concurrency
            .locks
            .release_all([submission.commit.transaction]);
        let _ = submission.reply.send(Err(error));
    }

    fn discard_load(&self, commit: &Commit) {
        if let Some(load) = &commit.load {
            propose_discard(&self.group, load.id);
        }
    }
}

/// Nobody waits for the outcome: a load that is left over is discarded when the shard next opens.
pub(crate) fn propose_discard(group: &Group, load: albireo_storage::LoadId) {
    if let Ok(entry) = Command::DiscardLoad(load).encode() {
        group.propose_with(entry, drop);
    }
}

pub(crate) fn shard_stopped() -> Error {
    Error::new(SqlState::ADMIN_SHUTDOWN, "the shard has stopped")
}
