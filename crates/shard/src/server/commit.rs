//! Serves the requests that write to the log.

use std::borrow::Cow;
use std::sync::Arc;

use albireo_raft::MAX_COMMAND_BYTES;
use albireo_storage::{Bounds, KeyRange, failpoint};
use albireo_types::{CommitTs, DataspaceId, Error, SqlState};

use super::{Shard, covers, covers_sorted, run_blocking};
use crate::leader::{Flight, Tenure, applied};
use crate::protocol::{
    Answer, Attempt, Commit, Decision, DropKeyspace, Inquire, OldestPrepared, Rejection, Reserve,
    Resolve, StageChunk, Status, TransactionId,
};
use crate::state::{Command, Part};

/// Leaves room in a log entry for the rest of a commit.
const MAX_CHANGES_BYTES: usize = MAX_COMMAND_BYTES - (1 << 20);

/// Gives a hold back if its commit fails or is dropped before it is admitted.
struct Unadmitted<'a> {
    tenure: &'a Tenure,
    transaction: TransactionId,
    keeps_hold: bool,
}

impl Drop for Unadmitted<'_> {
    fn drop(&mut self) {
        let loads = self
            .tenure
            .locks
            .end_commit(self.transaction, self.keeps_hold);
        self.tenure.discard(loads);
    }
}

impl Commit {
    /// After a merge two participants may be one shard, whose one prepare would pass for both.
    fn fits(&self, bounds: &Bounds) -> bool {
        let inside = self.participants.iter().filter(|other| other.is_in(bounds));
        covers(bounds, &self.changes.bounds)
            && inside.count() == usize::from(!self.participants.is_empty())
    }
}

impl Shard {
    /// Once it is admitted, the commit goes on even if the future is dropped.
    pub(crate) async fn commit(&self, request: &Commit) -> Answer<CommitTs> {
        let (attempt, changes) = (request.attempt, &request.changes);
        let tenure = self.serving(|bounds| request.fits(bounds))?;
        end_earlier_attempt(&tenure, attempt).await?;
        let hold = request
            .hold
            .map(|hold| tenure.holding(attempt.transaction, hold));
        let serial = hold.transpose()?.map(|who| who.serial);
        let locks = tenure
            .locks
            .begin_commit(attempt.transaction, serial, changes)?;
        tenure.enlist();
        let mut unadmitted = Unadmitted {
            tenure: &tenure,
            transaction: attempt.transaction,
            keeps_hold: true,
        };
        let part = Part {
            attempt,
            participants: request.participants.clone(),
            changes: changes.clone(),
            locks,
        };
        let flight = Flight::new(part, request.changes_catalog, request.is_large);
        if let Err(rejection) = self.admit(&tenure, &flight, request).await {
            unadmitted.keeps_hold = !matches!(rejection, Rejection::Failed(_));
            return Err(rejection);
        }
        std::mem::forget(unadmitted);
        flight.answer().await
    }

    async fn admit(&self, tenure: &Tenure, flight: &Arc<Flight>, request: &Commit) -> Answer<()> {
        let part = &*flight.part;
        let changes = &*part.changes;
        check_size(changes.bytes())?;
        let mut writes = changes.writes.iter();
        if !writes.all(|(space, keys)| covers_sorted(&changes.bounds, *space, keys)) {
            return Err(Error::internal("a commit has keys outside its shard").into());
        }
        // A hold ends with its commit, so only a commit that has none can come again.
        if request.hold.is_none() {
            let outcome = tenure
                .machine
                .records
                .outcome(part.attempt, &changes.bounds.range.start);
            if outcome.map_err(|error| tenure.fault(error))?.is_some() {
                return Err(already_running());
            }
        }
        if let Some(load) = part.load() {
            let staged = self.store().staged_chunk_count(load);
            if staged.map_err(|error| tenure.fault(error))? == 0 {
                return Err(Rejection::HoldLost);
            }
            if !part.is_two_phase() {
                // Apply has to flush, and holds up the whole shard meanwhile, so leave it little to do.
                let store = self.store().clone();
                let flushed = run_blocking(move || store.flush()).await;
                flushed.map_err(|error| tenure.fault(error))?;
            }
        }
        let watch = match changes.reads {
            Some(_) => Box::pin(tenure.validate(part)).await?,
            None => None,
        };
        failpoint::pass("commit.after_validation");
        while let Some(rival) = tenure.flights.admit(flight, watch.as_deref())? {
            tenure.give_way(part, &rival);
            tenure.flights.decided(&rival).await?;
        }
        Ok(())
    }

    pub(crate) async fn resolve(&self, request: &Resolve) -> Answer<()> {
        let tenure = self.serving(|_| true)?;
        match tenure.decide(request.attempt, request.decision) {
            Some(flight) => tenure.flights.ended(&flight).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn inquire(&self, request: &Inquire) -> Answer<Status> {
        let (attempt, anchor) = (request.attempt, &request.anchor);
        let tenure = self.serving(|bounds| anchor.is_in(bounds))?;
        while let Some(flight) = tenure.flights.find_or_refuse(attempt)? {
            match flight.answer().await {
                Ok(at) if flight.part.is_two_phase() => {
                    return Ok(flight
                        .decided_at()
                        .map_or(Status::Prepared(at), Status::Committed));
                }
                Ok(at) => return Ok(Status::Committed(at)),
                Err(_) => {}
            }
        }
        let outcome = || tenure.machine.records.outcome(attempt, &anchor.key);
        if let Some((number, at)) = tenure.vouch_for(outcome()).await? {
            return Ok(match number == attempt.number {
                true => Status::Committed(at),
                false => Status::Refused,
            });
        }
        // Read after the outcome, which goes only once the mark has risen.
        if attempt.floor < tenure.machine.ledger().marks.forgotten {
            return Ok(Status::Forgotten);
        }
        failpoint::pass("inquire.before_refusal");
        tenure.log(Command::Refuse(attempt)).await?;
        failpoint::pass("inquire.after_refusal");
        Ok(Status::Refused)
    }

    pub(crate) async fn oldest_prepared(
        &self,
        request: &OldestPrepared,
    ) -> Answer<Option<CommitTs>> {
        let tenure = self.serving(|bounds| covers(bounds, &request.bounds))?;
        tenure.vouch_for(Ok(tenure.oldest_floor())).await
    }

    pub(crate) async fn stage_chunk(&self, request: &StageChunk) -> Answer<()> {
        let (space, writes) = (request.space, &*request.writes);
        let tenure = self.serving(|bounds| covers_sorted(bounds, space, writes))?;
        let who = tenure.holding(request.transaction, request.hold)?;
        let Some((first, last)) = writes.bounds() else {
            return Ok(());
        };
        check_size(writes.bytes())?;
        // Staging copies the versions that the chunk will supersede, and an index entry has no lock to keep them still.
        let range = KeyRange::inclusive(first, last);
        let is_earlier_writer = |flight: &Flight| {
            flight.part.attempt.transaction != request.transaction
                && flight.part.changes.may_write_range(space, &range)
        };
        for flight in tenure.flights.select(is_earlier_writer) {
            tenure.flights.ended(&flight).await?;
        }
        let command = Command::StageChunk {
            load: request.load,
            sequence: request.sequence,
            space,
            writes: Cow::Borrowed(writes),
        };
        let entry = command.encode()?;
        applied(
            tenure
                .locks
                .stage(who, request.load, || tenure.propose(entry))?,
        )
        .await?;
        failpoint::pass("stage.after_chunk");
        Ok(())
    }

    pub(crate) async fn reserve(&self, &Reserve { counter, count }: &Reserve) -> Answer<u64> {
        let tenure = self.serving(|bounds| {
            bounds.dataspace == DataspaceId::DEFAULT && bounds.range.start.is_empty()
        })?;
        let (first, until) = {
            let mut counters = tenure.counters.lock();
            let first = match counters.get(&counter) {
                Some(&next) => next,
                None => tenure
                    .machine
                    .records
                    .counter(counter)
                    .map_err(|error| tenure.fault(error))?,
            };
            let until = first.checked_add(count).ok_or_else(|| {
                let state = SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED;
                Error::new(state, "counter has no values left")
            })?;
            counters.insert(counter, until);
            (first, until)
        };
        tenure.log(Command::Reserve { counter, until }).await?;
        Ok(first)
    }

    pub(crate) async fn drop_keyspace(&self, request: &DropKeyspace) -> Answer<()> {
        let tenure = self.serving(|bounds| covers(bounds, &request.bounds))?;
        let space = request.space;
        let is_writer =
            |flight: &Flight| flight.part.changes.may_write_range(space, &KeyRange::ALL);
        for flight in tenure.flights.select(is_writer) {
            tenure.flights.ended(&flight).await?;
        }
        tenure.log(Command::DropKeyspace(space)).await
    }
}

/// A later attempt proves that the earlier ones are aborted, even if their resolution has yet to arrive.
async fn end_earlier_attempt(tenure: &Tenure, attempt: Attempt) -> Answer<()> {
    let is_own = |flight: &Flight| flight.part.attempt.transaction == attempt.transaction;
    for flight in tenure.flights.select(is_own) {
        let known = flight.part.attempt;
        if known.number >= attempt.number {
            return Err(already_running());
        }
        tenure.decide(known, Decision::Retry);
        tenure.flights.ended(&flight).await?;
    }
    Ok(())
}

fn already_running() -> Rejection {
    Rejection::Unanswered(Error::new(
        SqlState::STATEMENT_COMPLETION_UNKNOWN,
        "the transaction has already been sent to this shard",
    ))
}

fn check_size(bytes: usize) -> Answer<()> {
    if bytes > MAX_CHANGES_BYTES {
        let message = format!("write of {bytes} bytes exceeds the maximum of {MAX_CHANGES_BYTES}");
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message).into());
    }
    Ok(())
}
