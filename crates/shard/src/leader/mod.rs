//! A *tenure*: one unbroken stretch in which a replica serves a shard with the same bounds, and all that it keeps in
//! memory meanwhile.
//!
//! A tenure starts from the replicated state alone, once everything that was logged before it is applied. It ends with
//! the Raft term, with a split or merge, or with any doubt about an entry. Nothing is repaired then: holds are lost,
//! waiters are redirected, and commits that reached the log are unanswered. An idle tenure is one sleeping task.

mod committer;
mod flights;
mod upkeep;
mod validation;
mod watchlist;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use albireo_raft::{Group, Proposal};
use albireo_storage::LoadId;
use albireo_types::{CommitTs, Error, Result, SqlState};
use hashbrown::HashMap;
use parking_lot::Mutex;

pub use committer::Timestamps;
pub(crate) use flights::{Flight, Flights};
pub use upkeep::{Sweep, Unresolved};
pub(crate) use validation::any_changed;
pub use watchlist::Watchlist;

use crate::host::Descriptor;
use crate::locks::{Holding, Locks};
use crate::protocol::{Answer, Held, Hold, LockOwner, Redirect, Rejection, TransactionId};
use crate::state::{Command, Machine};

pub struct Tenure {
    /// Random, so that no hold of another tenure passes for one of this.
    id: u64,
    pub(crate) term: u64,
    pub(crate) descriptor: Descriptor,
    pub(crate) machine: Arc<Machine>,
    pub(crate) locks: Locks,
    pub(crate) flights: Flights,
    group: Group,
    reloads: u64,
    /// The highest timestamp of a commit that has freed its locks.
    last_commit: AtomicU64,
    /// The next value of each counter that was used.
    pub(crate) counters: Mutex<HashMap<u64, u64>>,
    watchlist: Watchlist,
    is_listed: AtomicBool,
}

impl Tenure {
    pub(crate) fn begin(
        term: u64,
        reloads: u64,
        machine: Arc<Machine>,
        group: Group,
        watchlist: Watchlist,
    ) -> Result<Arc<Tenure>> {
        let ledger = machine.ledger();
        let locks = Locks::new(ledger.marks.trace, watchlist.clone());
        let mut unowned = machine.store.staged_loads(machine.standing.id())?;
        for (&transaction, (part, _)) in &ledger.prepared {
            locks.restore(transaction, &part.locks, &part.changes);
            unowned.retain(|&load| part.load() != Some(load));
        }
        let tenure = Arc::new(Tenure {
            id: rand::random(),
            term,
            descriptor: machine.standing.load().descriptor.clone(),
            machine: machine.clone(),
            locks,
            flights: Flights::new(&ledger),
            group,
            reloads,
            last_commit: AtomicU64::new(ledger.marks.last_commit.0),
            counters: Mutex::default(),
            watchlist,
            is_listed: AtomicBool::new(false),
        });
        drop(ledger);
        tenure.discard(unowned);
        // Their resolutions may have gone to the last leader.
        for flight in tenure.flights.select(|_| true) {
            tenure.enlist();
            tenure.contest(&flight);
        }
        Ok(tenure)
    }

    pub(crate) fn end(&self) {
        self.flights.close();
        self.locks.close();
        self.machine.changed.notify_one();
    }

    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        self.flights.is_closed() || self.machine.reloads() != self.reloads
    }

    /// Succeeds if no other tenure, of this shard or of an heir, had begun when it was called. So whatever was read
    /// before the call was current.
    #[inline]
    pub(crate) async fn confirm(&self) -> Answer<()> {
        if !self.group.has_lease(self.term) {
            // Boxed, so that the future of every request need not have room for it.
            let renewed = Box::pin(self.group.confirm_lease(self.term)).await;
            renewed.map_err(|_| Redirect::NotLeader(None))?;
        }
        match self.is_over() {
            true => Err(Redirect::Busy.into()),
            false => Ok(()),
        }
    }

    /// Gives what was read from the store, if the tenure outlasted the reading.
    #[inline]
    pub(crate) async fn vouch_for<T>(&self, read: Result<T>) -> Answer<T> {
        self.confirm().await?;
        read.map_err(|error| self.fault(error))
    }

    /// A fault of the disk soon takes it out, and then another replica can answer.
    pub(crate) fn fault(&self, error: Error) -> Rejection {
        let is_local = [SqlState::IO_ERROR, SqlState::DATA_CORRUPTED].contains(&error.state);
        match is_local && self.group.members().voters.len() > 1 {
            true => Redirect::NotLeader(None).into(),
            false => error.into(),
        }
    }

    pub(crate) fn enter(self: &Arc<Self>, owner: LockOwner) -> Answer<Holding> {
        let who = self.locks.enter(owner)?;
        self.enlist();
        Ok(who)
    }

    pub(crate) fn holding(&self, transaction: TransactionId, hold: Hold) -> Answer<Holding> {
        match hold.tenure == self.id {
            true => Ok(Holding {
                transaction,
                serial: hold.serial,
            }),
            false => Err(Rejection::HoldLost),
        }
    }

    /// Ends a request for locks. `seen` is the highest timestamp that it carried or read.
    pub(crate) async fn held(&self, who: Holding, seen: CommitTs) -> Answer<Held> {
        // Both were issued before the checks below, and whoever follows this hold asks for a timestamp after them.
        let since = seen.max(self.last_commit());
        self.confirm().await?;
        self.locks.confirm(who)?;
        let hold = Hold {
            tenure: self.id,
            serial: who.serial,
        };
        Ok(Held { hold, since })
    }

    pub(crate) fn last_commit(&self) -> CommitTs {
        CommitTs(self.last_commit.load(Ordering::SeqCst))
    }

    /// Frees a transaction's locks and staged chunks. This is safe even if it is alive, since it can lock again.
    pub fn release(&self, transaction: TransactionId) {
        self.discard(self.locks.release(transaction));
    }

    /// Nobody waits for the outcome: a load that is left over is discarded by the next tenure.
    pub(crate) fn discard(&self, loads: Vec<LoadId>) {
        for load in loads {
            if let Ok(entry) = Command::DiscardLoad(load).encode() {
                drop(self.propose(entry));
            }
        }
    }

    /// Puts an entry in the log ahead of whatever follows the tenure.
    pub(crate) fn propose(&self, entry: bytes::Bytes) -> Answer<Proposal> {
        self.flights
            .while_open(|| self.group.propose(self.term, entry))
    }

    /// Logs a command that does no harm if it is repeated, and waits until it is applied.
    pub(crate) async fn log(&self, command: Command<'_>) -> Answer<()> {
        applied(self.propose(command.encode()?)?).await
    }
}

pub(crate) async fn applied(proposal: Proposal) -> Answer<()> {
    match proposal.await.map_err(Error::from) {
        Ok(_) => Ok(()),
        Err(error) if error.state == SqlState::PROGRAM_LIMIT_EXCEEDED => Err(error.into()),
        Err(_) => Err(Redirect::NotLeader(None).into()),
    }
}
