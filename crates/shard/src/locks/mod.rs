//! The lock table: row, range and table locks, held in the leader's memory until their transaction ends.
//!
//! A lock is named by a 64-bit hash of its key, so taking one allocates nothing. Two keys with one hash would share a
//! lock, which costs a needless wait and never a missed one.
//!
//! Waiters are served in arrival order, except that a holder who wants a stronger mode goes first. A transaction that
//! is about to wait looks for a deadlock within the shard at once (see `deadlock`).
//!
//! A bulk insert keeps its locks in a private set of hashes, at a quarter of the size and freed in one step. Unlike
//! a lock on the range of its keys (see `ranges`), this never blocks a writer of some other key in between. When
//! another request meets such a lock, it moves to the common table, so queues exist in one place only.

mod deadlock;
mod ranges;
mod record;
mod state;
#[cfg(test)]
mod tests;

use std::time::Duration;

use albireo_storage::{Entries, KeyRange, Keyspace, LoadId};
use albireo_types::CommitTs;
use parking_lot::Mutex;

pub use deadlock::{Remedy, Wait};
pub(crate) use record::{LockRecord, Trace};

use crate::leader::Watchlist;
use crate::protocol::{
    Answer, Changes, LockMode, LockOwner, Lockable, Redirect, Rejection, Rollback, TableLock,
    TransactionId,
};
use state::{Door, LockId, Obstacle, State};

/// Inserts of at least this many rows use the private set.
const BULK_KEYS: usize = 256;

/// How many keys a bulk request locks before it lets other requests at the table.
const KEYS_PER_TURN: usize = 512;

/// A hold, as its own lock table names it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Holding {
    pub transaction: TransactionId,
    pub serial: u64,
}

/// A request whose hold or lock table ends under it gets `Busy`, and finds out more when it is sent again.
pub(crate) struct Locks {
    state: Mutex<State>,
    watchlist: Watchlist,
}

impl Locks {
    /// `trace` is what earlier leaders' commits left.
    pub fn new(trace: Trace, watchlist: Watchlist) -> Locks {
        Locks {
            state: Mutex::new(State::new(trace)),
            watchlist,
        }
    }

    /// Runs `change`, and then wakes those whose wait it ended.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let (woken, freed) = state.take_aftermath();
        drop(state);
        for (sender, answer) in woken {
            // A waiter that was cancelled meanwhile keeps the lock until it rolls back.
            let _ = sender.send(answer);
        }
        drop(freed);
        result
    }

    /// Finds or makes the owner's hold, and brings it to the owner's step.
    pub fn enter(&self, owner: LockOwner) -> Answer<Holding> {
        self.update(|state| state.enter(owner))
    }

    /// Fails if the hold has ended.
    pub fn confirm(&self, who: Holding) -> Answer<()> {
        self.state.lock().holder(who).map(drop)
    }

    /// Tells whether it took the lock, which it always does if it `waits`.
    pub async fn lock_row(
        &self,
        who: Holding,
        (space, key): (Keyspace, &[u8]),
        mode: LockMode,
        waits: bool,
    ) -> Answer<bool> {
        let id = LockId::row(space, key);
        self.acquire(who, waits, |state| {
            state.try_row(who.transaction, (space.storage, key), id, mode)
        })
        .await
    }

    /// The other transactions whose locks keep one from locking a row.
    pub fn blockers(
        &self,
        transaction: TransactionId,
        (space, key): (Keyspace, &[u8]),
        mode: LockMode,
    ) -> Vec<TransactionId> {
        let state = self.state.lock();
        let lock = state.locks.get(&LockId::row(space, key));
        let ranges = state
            .ranges
            .iter()
            .filter(|range| range.transaction != transaction && range.contains(space.storage, key));
        lock.into_iter()
            .flat_map(|lock| lock.blockers(transaction, mode))
            .chain(ranges.map(|range| range.transaction))
            .collect()
    }

    pub async fn lock_table(&self, who: Holding, table: Lockable, lock: TableLock) -> Answer<()> {
        self.acquire(who, true, |state| {
            state.try_table(who.transaction, table, lock)
        })
        .await
        .map(drop)
    }

    pub async fn lock_range(
        &self,
        who: Holding,
        space: Keyspace,
        range: &KeyRange,
        waits: bool,
    ) -> Answer<bool> {
        self.acquire(who, waits, |state| {
            state.try_range(who.transaction, space.storage, range, waits)
        })
        .await
    }

    /// Locks keys for an insert, in order.
    pub async fn claim(&self, who: Holding, space: Keyspace, keys: &Entries) -> Answer<()> {
        let mut next = 0;
        while next < keys.len() {
            if keys.len() >= BULK_KEYS {
                let end = keys.len().min(next + KEYS_PER_TURN);
                let turn = (next..end).map(|index| keys.key(index));
                next += self.state.lock().take_unused(who, space, turn)?;
                if next == end {
                    continue;
                }
            }
            self.lock_row(who, (space, keys.key(next)), LockMode::Update, true)
                .await?;
            next += 1;
        }
        Ok(())
    }

    /// Repeats `try_lock` until nothing is in its way. If the future is dropped, the request leaves its queue.
    async fn acquire(
        &self,
        who: Holding,
        waits: bool,
        try_lock: impl Fn(&mut State) -> Result<(), Obstacle>,
    ) -> Answer<bool> {
        loop {
            let (wait, woken) = {
                let mut state = self.state.lock();
                state.holder(who)?;
                match try_lock(&mut state) {
                    Ok(()) => return Ok(true),
                    Err(_) if !waits => return Ok(false),
                    Err(obstacle) => state.enqueue(who.transaction, obstacle),
                }
            };
            let waiting = Waiting {
                locks: self,
                transaction: who.transaction,
                wait,
            };
            self.update(|state| deadlock::resolve(state, who.transaction, wait));
            self.watchlist.note_contention();
            woken.await.map_err(|_| Redirect::Busy)??;
            std::mem::forget(waiting);
        }
    }

    pub fn roll_back(&self, transaction: TransactionId, rollback: Rollback) {
        self.update(|state| state.roll_back(transaction, rollback));
    }

    /// Ends a hold, or has the commit that owns it do so. Returns the loads that nothing will commit now.
    #[must_use]
    pub fn release(&self, transaction: TransactionId) -> Vec<LoadId> {
        self.update(|state| match state.holders.get_mut(&transaction) {
            Some(holder) if holder.is_committing => {
                holder.is_released = true;
                Vec::new()
            }
            _ => state.remove_holder(transaction),
        })
    }

    /// Ties a load to a hold, and runs `propose` before the hold can end.
    pub fn stage<T>(
        &self,
        who: Holding,
        load: LoadId,
        propose: impl FnOnce() -> Answer<T>,
    ) -> Answer<T> {
        let mut state = self.state.lock();
        let is_sealed = state.door == Door::Sealed;
        let holder = state.holder(who).map_err(|_| Rejection::HoldLost)?;
        if holder.is_committing || is_sealed {
            return Err(Redirect::Busy.into());
        }
        if !holder.loads.contains(&load) {
            holder.loads.push(load);
        }
        propose()
    }

    /// Gives a hold to a commit, which must call [`Locks::end_commit`]. One without a hold gets a new one.
    pub fn begin_commit(
        &self,
        transaction: TransactionId,
        serial: Option<u64>,
        changes: &Changes,
    ) -> Answer<LockRecord> {
        let written = record::written_ids(changes);
        let mut state = self.state.lock();
        let holder = match serial {
            Some(serial) => state
                .holder(Holding {
                    transaction,
                    serial,
                })
                .map_err(|_| Rejection::HoldLost)?,
            None => state.holder_or_new(transaction),
        };
        if changes
            .load
            .as_ref()
            .is_some_and(|load| !holder.loads.contains(&load.id))
        {
            return Err(Rejection::HoldLost);
        }
        if holder.is_committing {
            return Err(Redirect::Busy.into());
        }
        holder.is_committing = true;
        holder.is_released = serial.is_none() && holder.is_empty();
        Ok(state.record(transaction, &written, changes.load.is_some()))
    }

    /// Takes a hold back from its commit, and ends it unless it is `kept` for another attempt. Returns its loads then.
    #[must_use]
    pub fn end_commit(&self, transaction: TransactionId, kept: bool) -> Vec<LoadId> {
        self.update(|state| match state.holders.get_mut(&transaction) {
            Some(holder) if kept && !holder.is_released => {
                holder.is_committing = false;
                Vec::new()
            }
            _ => state.remove_holder(transaction),
        })
    }

    /// Takes over the locks of an attempt that an earlier leader prepared.
    pub fn restore(&self, transaction: TransactionId, record: &LockRecord, changes: &Changes) {
        self.state.lock().restore(transaction, record, changes);
    }

    /// Notes that the holder of `record` commits. Call it before its locks are freed.
    pub fn leave_trace(&self, record: &LockRecord, at: CommitTs) {
        if record.trace().is_some() {
            self.state.lock().traces.leave(record, at);
        }
    }

    /// Whether a commit above `since` may have held a lock that conflicts with `mode` on `row`, or on any row, without
    /// writing it.
    pub fn is_traced(
        &self,
        row: Option<(Keyspace, &[u8])>,
        mode: LockMode,
        since: CommitTs,
    ) -> bool {
        let id = row.map(|(space, key)| LockId::row(space, key));
        self.state.lock().traces.of(id).last_conflict(mode) > since
    }

    /// The transactions that have had a hold for at least `age`.
    pub fn holders(&self, age: Duration) -> Vec<TransactionId> {
        let state = self.state.lock();
        state
            .holders
            .iter()
            .filter(|(_, holder)| holder.began.elapsed() >= age)
            .map(|(transaction, _)| *transaction)
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().holders.is_empty()
    }

    /// How many transactions wait for a lock.
    pub fn waiters(&self) -> usize {
        let state = self.state.lock();
        let holders = state.holders.values();
        holders.filter(|holder| !holder.waits.is_empty()).count()
    }

    pub fn waits(&self) -> Vec<Wait> {
        deadlock::waits(&self.state.lock())
    }

    pub fn apply_remedy(&self, transaction: TransactionId, wait: u64, remedy: Remedy) {
        self.update(|state| deadlock::apply(state, transaction, wait, remedy));
    }

    /// Starts no new holds. Returns false if the table was not open.
    pub fn stop_admitting(&self) -> bool {
        self.state.lock().move_door(Door::Open, Door::Closing)
    }

    /// Whether the loss of its holds would undo much work: a load, or DDL, whose locks can seldom be taken again.
    pub fn has_costly_hold(&self) -> bool {
        self.state.lock().has_costly_hold()
    }

    /// Stages no more chunks. Returns false if it has a costly hold.
    pub fn seal(&self) -> bool {
        let mut state = self.state.lock();
        !state.has_costly_hold() && state.move_door(Door::Closing, Door::Sealed)
    }

    pub fn reopen(&self) {
        let mut state = self.state.lock();
        state.move_door(Door::Closing, Door::Open);
        state.move_door(Door::Sealed, Door::Open);
    }

    /// Ends every hold and every wait, for good.
    pub fn close(&self) {
        let mut closed = State::new(Trace::default());
        closed.door = Door::Shut;
        std::mem::swap(&mut *self.state.lock(), &mut closed);
    }
}

struct Waiting<'a> {
    locks: &'a Locks,
    transaction: TransactionId,
    wait: u64,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.locks
            .update(|state| state.end_wait(self.transaction, self.wait, Redirect::Busy.into()));
    }
}
