//! What a tenure shows to recovery, which can reach other shards and nodes, and what it lets recovery do.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use albireo_storage::failpoint;
use albireo_types::CommitTs;

use super::flights::Stage;
use super::{Flight, Tenure};
use crate::locks::{Remedy, Wait};
use crate::protocol::{Anchor, Answer, Attempt, Partner, Resolve, TransactionId};
use crate::state::Command;

/// An attempt that is prepared and not decided.
#[derive(Clone, Debug)]
pub struct Unresolved {
    pub attempt: Attempt,
    pub participants: Arc<[Anchor]>,
    /// Since this tenure first knew it.
    pub age: Duration,
    /// An older transaction's prepare, or a split, waits for it.
    pub is_contested: bool,
}

/// A step in forgetting outcomes. Each forgets only floors that an earlier one closed, so that no outcome below
/// `forgotten` can appear while the partners are being asked.
#[derive(Clone, Debug)]
pub struct Sweep {
    closed: CommitTs,
    /// Must be lowered to the oldest floor that is still prepared at any of `partners`.
    pub forgotten: CommitTs,
    pub partners: Vec<Partner>,
}

impl Tenure {
    /// Differs from that of every other tenure.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The transactions that have had a hold for at least `age`.
    pub fn holders(&self, age: Duration) -> Vec<TransactionId> {
        self.locks.holders(age)
    }

    pub fn waits(&self) -> Vec<Wait> {
        self.locks.waits()
    }

    /// Does nothing if the wait has ended.
    pub fn apply_remedy(&self, transaction: TransactionId, wait: u64, remedy: Remedy) {
        self.locks.apply_remedy(transaction, wait, remedy);
    }

    /// Those that are still on their way to the log are included, since an inquiry waits for them.
    pub fn unresolved(&self) -> Vec<Unresolved> {
        let is_undecided = |flight: &Flight| {
            flight.part.is_two_phase() && !matches!(flight.stage(), Stage::Resolving(_))
        };
        self.flights
            .select(is_undecided)
            .iter()
            .map(|flight| Unresolved {
                attempt: flight.part.attempt,
                participants: flight.part.participants.clone(),
                age: flight.began.elapsed(),
                is_contested: flight.is_contested.load(Ordering::Relaxed),
            })
            .collect()
    }

    /// Does not wait for the log.
    pub fn resolve(&self, request: &Resolve) {
        self.decide(request.attempt, request.decision);
    }

    /// Logs the resolutions that found no commit to ride with.
    pub fn log_resolutions(&self) {
        self.flights.hurry();
    }

    pub(crate) fn contest(&self, flight: &Flight) {
        if flight.part.is_two_phase() {
            flight.is_contested.store(true, Ordering::Relaxed);
            self.watchlist.note_contention();
        }
    }

    pub(crate) fn oldest_floor(&self) -> Option<CommitTs> {
        let flights = self.flights.select(|_| true);
        flights.iter().map(|flight| flight.part.attempt.floor).min()
    }

    /// `None` if there is nothing to forget.
    pub fn plan_sweep(&self, horizon: CommitTs) -> Option<Sweep> {
        let marks = self.machine.ledger().marks;
        if marks.last_floor == CommitTs::MIN || marks.last_floor < marks.forgotten {
            return None;
        }
        // In this order: a flight that is gone has put its partners in the ledger.
        let forgotten = marks
            .closed
            .min(self.oldest_floor().unwrap_or(CommitTs::MAX));
        let partners = self.machine.ledger().partners.keys().cloned().collect();
        (horizon > marks.closed || forgotten > marks.forgotten).then_some(Sweep {
            closed: horizon,
            forgotten,
            partners,
        })
    }

    pub async fn sweep(&self, sweep: Sweep) -> Answer<()> {
        let Sweep {
            closed, forgotten, ..
        } = sweep;
        {
            let mut board = self.flights.board()?;
            board.closed_below = board.closed_below.max(closed);
            board
                .refusals
                .retain(|_, refused| refused.floor >= forgotten);
        }
        failpoint::pass("sweep.before_forget");
        self.log(Command::Forget { closed, forgotten }).await
    }
}
