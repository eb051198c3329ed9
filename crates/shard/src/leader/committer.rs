//! Group commit: everything that arrived while the log was busy goes into its next entry.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_raft::ProposeError;
use albireo_storage::failpoint;
use albireo_types::{CommitTs, Result};
use futures::future::BoxFuture;
use parking_lot::MutexGuard;

use super::Tenure;
use super::flights::{Board, Flight, Flights, Stage, Work};
use crate::protocol::{Answer, Attempt, Decision, Redirect, Rejection};
use crate::state::{Command, Part};

/// An entry takes no transaction that would make it larger than this, so that small ones do not wait long.
const ENTRY_BYTES: usize = 4 << 20;

/// While one entry is on its way to the followers, the next gets its timestamp and is written. More would only make
/// the entries smaller, and each has a fixed cost on every replica.
const ENTRIES_IN_FLIGHT: usize = 2;

/// The cluster's source of time.
pub trait Timestamps: Send + Sync + 'static {
    /// A timestamp above every one, snapshots included, that was given out before the call.
    fn next(&self, changes_catalog: bool) -> BoxFuture<'_, Result<CommitTs>>;
}

/// The work of one log entry.
#[derive(Default)]
struct Entry {
    decided: Vec<(Arc<Flight>, Decision)>,
    admitted: Vec<Arc<Flight>>,
    at: CommitTs,
}

impl Entry {
    fn command(&self) -> Command<'_> {
        let resolution = |(flight, decision): &(Arc<Flight>, Decision)| {
            (flight.part.attempt, decision.committed_at())
        };
        let parts = || self.admitted.iter().map(|flight| &flight.part);
        Command::Transactions {
            resolutions: self.decided.iter().map(resolution).collect(),
            at: self.at,
            has_load: parts()
                .chain(self.decided.iter().map(|(flight, _)| &flight.part))
                .any(|part| part.load().is_some()),
            commits: parts()
                .filter(|part| !part.is_two_phase())
                .map(|part| part.as_committed())
                .collect(),
            prepares: parts()
                .filter(|part| part.is_two_phase())
                .cloned()
                .collect(),
        }
    }

    fn pass_failpoints(&self, [commit, prepare, resolve]: [&'static str; 3]) {
        for flight in &self.admitted {
            failpoint::pass(match flight.part.is_two_phase() {
                true => prepare,
                false => commit,
            });
        }
        if !self.decided.is_empty() {
            failpoint::pass(resolve);
        }
    }
}

impl Flights {
    pub(super) fn call_committer(&self, board: MutexGuard<'_, Board>) {
        let has_work = board.is_urgent && board.entries_in_flight < ENTRIES_IN_FLIGHT;
        drop(board);
        if has_work {
            self.has_work.notify_one();
        }
    }

    /// Has the resolutions that wait for a ride logged now.
    pub(super) fn hurry(&self) {
        if let Ok(mut board) = self.board() {
            board.is_urgent = !board.queue.is_empty();
            self.call_committer(board);
        }
    }

    /// Takes the next entry's work off the queue, and marks its flights.
    fn next_entry(&self) -> Option<Entry> {
        let mut board = self.board().ok()?;
        if !board.is_urgent || board.entries_in_flight >= ENTRIES_IN_FLIGHT {
            return None;
        }
        board.entries_in_flight += 1;
        // A load goes alone, because the column copy tells its rows from others by their timestamp.
        let size = |work: &Work| match work {
            Work::Admitted(flight) | Work::Decided(flight, _) if flight.is_large => ENTRY_BYTES,
            Work::Decided(flight, _) if flight.part.load().is_some() => ENTRY_BYTES,
            Work::Admitted(flight) => size_of::<Part>() + flight.part.changes.bytes(),
            Work::Decided(..) => size_of::<Attempt>(),
        };
        let (mut entry, mut bytes) = (Entry::default(), 0);
        while let Some(work) = board
            .queue
            .pop_front_if(|work| bytes == 0 || bytes + size(work) <= ENTRY_BYTES)
        {
            bytes += size(&work);
            match work {
                Work::Decided(flight, decision) => entry.decided.push((flight, decision)),
                Work::Admitted(flight) => {
                    flight.progress.lock().stage = Stage::Stamping;
                    flight.set_visible_from(CommitTs::MIN);
                    entry.admitted.push(flight);
                }
            }
        }
        board.is_urgent = !board.queue.is_empty();
        Some(entry)
    }
}

impl Tenure {
    /// Feeds the log until an entry fails. Whoever drops the future must end the tenure.
    pub(crate) async fn commit_all(self: &Arc<Self>, timestamps: &dyn Timestamps) {
        loop {
            match self.flights.next_entry() {
                Some(entry) => {
                    if self.send(entry, timestamps).await.is_err() {
                        return;
                    }
                }
                None => self.flights.has_work.notified().await,
            }
        }
    }

    async fn send(self: &Arc<Self>, mut entry: Entry, timestamps: &dyn Timestamps) -> Answer<()> {
        if !entry.admitted.is_empty() {
            failpoint::pass("commit.before_timestamp");
            let changes_catalog = entry.admitted.iter().any(|flight| flight.changes_catalog);
            match timestamps.next(changes_catalog).await {
                Ok(at) => entry.at = at,
                Err(error) => self.fail(&std::mem::take(&mut entry.admitted), error.into()),
            }
        }
        let command = entry.command().encode()?;
        entry.pass_failpoints([
            "commit.before_log",
            "prepare.before_log",
            "resolve.before_log",
        ]);
        let board = self.flights.board()?;
        for flight in &entry.admitted {
            flight.progress.lock().stage = Stage::Logging;
            flight.set_visible_from(entry.at);
        }
        drop(board);
        entry.admitted.iter().for_each(|flight| flight.wake());

        let tenure = self.clone();
        self.group
            .propose_with(self.term, command, move |outcome| match outcome {
                Ok(_) => tenure.land(&entry),
                Err(error) => {
                    if let ProposeError::NotLogged(_) = error {
                        tenure.fail(&entry.admitted, Redirect::NotLeader(None).into());
                    }
                    tenure.end();
                }
            });
        Ok(())
    }

    /// Ends flights that are certainly not in the log.
    fn fail(&self, flights: &[Arc<Flight>], rejection: Rejection) {
        let Ok(mut board) = self.flights.board() else {
            return;
        };
        for flight in flights {
            flight.progress.lock().stage = Stage::Ended(Err(rejection.clone()));
        }
        self.flights.clear_ended(&mut board);
        drop(board);
        for flight in flights {
            self.discard(
                self.locks
                    .end_commit(flight.part.attempt.transaction, false),
            );
            flight.wake();
        }
    }

    /// Finishes an entry that is applied.
    fn land(&self, entry: &Entry) {
        entry.pass_failpoints(["commit.after_log", "prepare.after_log", "resolve.after_log"]);
        // Locks go first, so that whoever hears of a flight's end finds them free. The store has the rows already.
        for (flight, decision) in &entry.decided {
            let transaction = flight.part.attempt.transaction;
            match *decision {
                Decision::Commit(_) if flight.releases_early() => {}
                Decision::Commit(at) => self.release_committed(&flight.part, at),
                Decision::Abort => self.discard(self.locks.end_commit(transaction, false)),
                Decision::Retry => self.discard(self.locks.end_commit(transaction, true)),
            }
        }
        self.unmark_decided(&entry.decided);
        let admitted = entry.admitted.iter();
        for flight in admitted.filter(|flight| !flight.part.is_two_phase()) {
            self.release_committed(&flight.part, entry.at);
        }

        let Ok(mut board) = self.flights.board() else {
            return;
        };
        for flight in &entry.admitted {
            let mut progress = flight.progress.lock();
            if !flight.part.is_two_phase() {
                progress.stage = Stage::Ended(Ok(entry.at));
                continue;
            }
            (progress.stage, progress.prepared_at) = (Stage::Prepared, Some(entry.at));
            if let Some(decision) = progress.early_decision {
                drop(progress);
                self.queue_resolution(&mut board, flight, decision);
            }
        }
        self.flights.clear_ended(&mut board);
        board.entries_in_flight -= 1;
        self.flights.call_committer(board);
        entry.admitted.iter().for_each(|flight| flight.wake());
    }

    /// This comes before later commits free their locks, or their successors would read these rows and not theirs.
    fn unmark_decided(&self, decided: &[(Arc<Flight>, Decision)]) {
        if decided.is_empty() {
            return;
        }
        let Ok(mut board) = self.flights.board() else {
            return;
        };
        for (flight, decision) in decided {
            flight.progress.lock().stage =
                Stage::Ended(decision.committed_at().ok_or(Rejection::Refused));
        }
        self.flights.clear_ended(&mut board);
        self.flights
            .resolving
            .fetch_sub(decided.len(), Ordering::SeqCst);
        drop(board);
        decided.iter().for_each(|(flight, _)| flight.wake());
    }

    fn release_committed(&self, part: &Part, at: CommitTs) {
        self.last_commit.fetch_max(at.0, Ordering::SeqCst);
        self.locks.leave_trace(&part.locks, at);
        let mut loads = self.locks.end_commit(part.attempt.transaction, false);
        loads.retain(|&load| Some(load) != part.load());
        self.discard(loads);
    }

    fn queue_resolution(&self, board: &mut Board, flight: &Arc<Flight>, decision: Decision) {
        self.flights.resolving.fetch_add(1, Ordering::SeqCst);
        flight.progress.lock().stage = Stage::Resolving(decision);
        flight.set_visible_from(decision.committed_at().unwrap_or(CommitTs::MAX));
        board
            .queue
            .push_back(Work::Decided(flight.clone(), decision));
        board.is_urgent |= flight.decided_at().is_none();
    }

    /// Starts to resolve an attempt, and returns its flight if it has one here.
    pub(crate) fn decide(&self, attempt: Attempt, decision: Decision) -> Option<Arc<Flight>> {
        if decision == Decision::Abort {
            self.release(attempt.transaction);
        }
        let mut board = self.flights.board().ok()?;
        let flight = board.find(attempt.transaction)?.clone();
        if flight.part.attempt != attempt || !flight.part.is_two_phase() {
            return None;
        }
        match flight.stage() {
            Stage::Prepared => self.queue_resolution(&mut board, &flight, decision),
            Stage::Queued | Stage::Stamping | Stage::Logging => {
                flight.progress.lock().early_decision = Some(decision);
                return Some(flight);
            }
            Stage::Resolving(known) if known.committed_at() != decision.committed_at() => {
                tracing::error!("{attempt:?} was decided as {known:?} and then as {decision:?}");
                return Some(flight);
            }
            Stage::Resolving(_) | Stage::Ended(_) | Stage::Abandoned => return Some(flight),
        }
        self.flights.call_committer(board);
        if let Decision::Commit(at) = decision
            && flight.releases_early()
        {
            self.release_committed(&flight.part, at);
        }
        flight.wake();
        Some(flight)
    }
}
