//! Who holds each lock and who waits for it. Everything here runs under the table's mutex.

use std::time::Instant;

use albireo_storage::{Keyspace, LoadId};
use albireo_types::StorageId;
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tokio::sync::oneshot;
use twox_hash::XxHash64;

use super::Holding;
use super::ranges::{Footprints, RangeLock};
use super::record::{Trace, Traces};
use crate::protocol::{
    Answer, LockMode, LockOwner, Lockable, Redirect, Rejection, Rollback, TableLock, TransactionId,
};

/// After a large transaction the table gives back its memory, down to this many locks.
const RETAINED_CAPACITY: usize = 1 << 8;

/// The same on every node and in every release, since prepares log it. The two low bits tell what is locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct LockId(pub u64);

impl LockId {
    pub fn row(space: Keyspace, key: &[u8]) -> LockId {
        LockId(XxHash64::oneshot(space.storage.0, key) << 2)
    }

    fn table(table: Lockable) -> LockId {
        let (seed, number) = match table {
            Lockable::Rows(storage) => (0, storage.0),
            Lockable::Object(number) => (1, number),
        };
        LockId(XxHash64::oneshot(seed, &number.to_le_bytes()) << 2 | 1)
    }

    /// A lock that stands for a range or a whole hold, so that others can wait for its end.
    pub fn gate(serial: u64) -> LockId {
        LockId(serial << 2 | 2)
    }

    pub fn is_row(self) -> bool {
        self.0 & 3 == 0
    }

    pub fn is_gate(self) -> bool {
        self.0 & 3 == 2
    }
}

/// A lock that a request has to wait for.
pub(super) struct Obstacle(pub LockId, pub LockMode);

#[derive(Default)]
pub(super) struct Lock {
    /// A transaction appears once for each mode that it took, so that a rollback can return to the weaker one.
    pub holders: SmallVec<[(TransactionId, LockMode); 1]>,
    pub queue: Vec<Waiter>,
}

type Waker = oneshot::Sender<Answer<()>>;

pub(super) struct Waiter {
    pub id: u64,
    pub transaction: TransactionId,
    pub mode: LockMode,
    pub began: Instant,
    waker: Waker,
}

pub(super) struct Grant {
    pub id: LockId,
    pub mode: LockMode,
    pub step: u64,
}

/// One transaction's hold.
pub(super) struct Holder {
    pub serial: u64,
    pub began: Instant,
    /// The highest step that it is known to have reached.
    pub step: u64,
    /// Requests of earlier steps come from before a rollback.
    undone_until: u64,
    /// In order of step.
    pub grants: Vec<Grant>,
    /// Locks that other requests made for it, in no order.
    pub moved: Vec<Grant>,
    /// Its exclusive table locks, with their steps.
    pub exclusive: Vec<(Lockable, u64)>,
    pub footprints: Footprints,
    /// More than one only if a request was repeated, or cancelled from afar.
    pub waits: SmallVec<[(u64, LockId); 1]>,
    pub loads: Vec<LoadId>,
    pub is_committing: bool,
    /// Ends with its commit, whatever the outcome.
    pub is_released: bool,
}

/// One transaction's uncontended `Update` locks from bulk inserts, each with its step.
pub(super) struct BulkSet {
    transaction: TransactionId,
    steps: HashMap<LockId, u64>,
    last_step: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Door {
    Open,
    /// Starts no holds.
    Closing,
    /// Starts no holds and stages no chunks.
    Sealed,
    Shut,
}

pub(super) struct State {
    pub door: Door,
    pub locks: HashMap<LockId, Lock>,
    pub holders: HashMap<TransactionId, Holder>,
    pub ranges: Vec<RangeLock>,
    pub traces: Traces,
    bulk_sets: Vec<BulkSet>,
    last_serial: u64,
    /// To wake and to drop once the mutex is free.
    woken: Vec<(Waker, Answer<()>)>,
    freed: Option<BulkSet>,
}

impl Lock {
    /// The other transactions whose locks conflict with `mode`.
    pub fn blockers(
        &self,
        transaction: TransactionId,
        mode: LockMode,
    ) -> impl Iterator<Item = TransactionId> {
        let holders = self.holders.iter();
        holders
            .filter(move |(holder, held)| *holder != transaction && held.conflicts_with(mode))
            .map(|held| held.0)
    }

    /// The other transactions' waiters before `position` that conflict with `mode`, nearest first.
    pub fn rivals(
        &self,
        transaction: TransactionId,
        mode: LockMode,
        position: usize,
    ) -> impl Iterator<Item = &Waiter> {
        self.queue[..position].iter().rev().filter(move |waiter| {
            waiter.transaction != transaction && waiter.mode.conflicts_with(mode)
        })
    }

    fn held_by(&self, transaction: TransactionId) -> Option<LockMode> {
        self.holders
            .iter()
            .filter(|(holder, _)| *holder == transaction)
            .map(|(_, mode)| *mode)
            .max()
    }

    /// A holder passes the queue, since those in it may be waiting for that very holder.
    fn is_free_for(&self, transaction: TransactionId, mode: LockMode, position: usize) -> bool {
        self.blockers(transaction, mode).next().is_none()
            && (self.rivals(transaction, mode, position).next().is_none()
                || self.held_by(transaction).is_some())
    }
}

impl Holder {
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty() && self.footprints.is_empty() && self.loads.is_empty()
    }

    /// Makes it a holder of `lock`, unless it has as much already.
    fn grant(&mut self, transaction: TransactionId, id: LockId, lock: &mut Lock, mode: LockMode) {
        if lock.held_by(transaction).is_none_or(|held| held < mode) {
            lock.holders.push((transaction, mode));
            let step = self.step;
            self.grants.push(Grant { id, mode, step });
        }
    }
}

impl State {
    pub fn new(trace: Trace) -> State {
        State {
            door: Door::Open,
            locks: HashMap::new(),
            holders: HashMap::new(),
            ranges: Vec::new(),
            traces: Traces::new(trace),
            bulk_sets: Vec::new(),
            last_serial: 0,
            woken: Vec::new(),
            freed: None,
        }
    }

    pub fn take_aftermath(&mut self) -> (Vec<(Waker, Answer<()>)>, Option<BulkSet>) {
        (std::mem::take(&mut self.woken), self.freed.take())
    }

    pub fn move_door(&mut self, from: Door, to: Door) -> bool {
        let moves = self.door == from;
        if moves {
            self.door = to;
        }
        moves
    }

    pub fn has_costly_hold(&self) -> bool {
        self.holders
            .values()
            .any(|holder| !holder.loads.is_empty() || !holder.exclusive.is_empty())
    }

    pub fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn holder(&mut self, who: Holding) -> Answer<&mut Holder> {
        let holder = self.holders.get_mut(&who.transaction);
        holder
            .filter(|holder| holder.serial == who.serial)
            .ok_or(Redirect::Busy.into())
    }

    pub fn holder_or_new(&mut self, transaction: TransactionId) -> &mut Holder {
        self.holders.entry(transaction).or_insert_with(|| {
            self.last_serial += 1;
            Holder {
                serial: self.last_serial,
                began: Instant::now(),
                step: 0,
                undone_until: 0,
                grants: Vec::new(),
                moved: Vec::new(),
                exclusive: Vec::new(),
                footprints: Footprints::default(),
                waits: SmallVec::new(),
                loads: Vec::new(),
                is_committing: false,
                is_released: false,
            }
        })
    }

    pub fn enter(&mut self, owner: LockOwner) -> Answer<Holding> {
        let transaction = owner.transaction;
        if self.door != Door::Open && !self.holders.contains_key(&transaction) {
            return Err(Redirect::Busy.into());
        }
        if owner.rollback != Rollback::default() {
            self.roll_back(transaction, owner.rollback);
        }
        let holder = self.holder_or_new(transaction);
        if owner.step < holder.undone_until || holder.is_committing {
            return Err(Redirect::Busy.into());
        }
        holder.step = holder.step.max(owner.step);
        Ok(Holding {
            transaction,
            serial: holder.serial,
        })
    }

    pub fn try_row(
        &mut self,
        transaction: TransactionId,
        (storage, key): (StorageId, &[u8]),
        id: LockId,
        mode: LockMode,
    ) -> Result<(), Obstacle> {
        if !self.ranges.is_empty() && self.is_in_own_range(transaction, storage, key)? {
            return Ok(());
        }
        if !self.bulk_sets.is_empty() {
            self.move_from_bulk_set(id);
        }
        self.try_lock(transaction, id, mode, |holder| {
            holder.footprints.add_key(storage, key);
        })
    }

    pub fn try_table(
        &mut self,
        transaction: TransactionId,
        table: Lockable,
        lock: TableLock,
    ) -> Result<(), Obstacle> {
        let id = LockId::table(table);
        if lock == TableLock::Shared {
            return self.try_lock(transaction, id, LockMode::Share, |_| {});
        }
        self.try_lock(transaction, id, LockMode::Update, |_| {})?;
        let holder = self.holder_or_new(transaction);
        if holder.exclusive.iter().all(|(held, _)| *held != table) {
            holder.exclusive.push((table, holder.step));
        }
        Ok(())
    }

    fn try_lock(
        &mut self,
        transaction: TransactionId,
        id: LockId,
        mode: LockMode,
        note: impl FnOnce(&mut Holder),
    ) -> Result<(), Obstacle> {
        let holder = self.holders.get_mut(&transaction);
        let holder = holder.ok_or(Obstacle(id, mode))?;
        note(holder);
        let lock = self.locks.entry(id).or_default();
        let is_held = lock.held_by(transaction).is_some_and(|held| held >= mode);
        if !is_held && !lock.is_free_for(transaction, mode, lock.queue.len()) {
            return Err(Obstacle(id, mode));
        }
        holder.grant(transaction, id, lock, mode);
        Ok(())
    }

    /// Gives a transaction a lock as of an earlier step, whoever else has it.
    pub fn impose(&mut self, transaction: TransactionId, grant: Grant) {
        let lock = self.locks.entry(grant.id).or_default();
        if lock.held_by(transaction) < Some(grant.mode) {
            lock.holders.push((transaction, grant.mode));
            self.holder_or_new(transaction).moved.push(grant);
        }
    }

    fn move_from_bulk_set(&mut self, id: LockId) {
        let mut sets = self.bulk_sets.iter_mut();
        let found = sets.find_map(|set| Some((set.transaction, set.steps.remove(&id)?)));
        if let Some((transaction, step)) = found {
            let mode = LockMode::Update;
            self.impose(transaction, Grant { id, mode, step });
        }
    }

    /// Adds keys to a bulk set, up to the first that is in use elsewhere. Returns how many it passed.
    pub fn take_unused<'a>(
        &mut self,
        who: Holding,
        space: Keyspace,
        keys: impl Iterator<Item = &'a [u8]>,
    ) -> Answer<usize> {
        let holder = self.holder(who)?;
        let (step, mut footprints) = (holder.step, std::mem::take(&mut holder.footprints));
        let mut own = self
            .take_bulk_set(who.transaction)
            .unwrap_or_else(|| BulkSet {
                transaction: who.transaction,
                steps: HashMap::new(),
                last_step: step,
            });
        let mut taken = 0;
        for key in keys {
            let id = LockId::row(space, key);
            if self.locks.contains_key(&id)
                || self.bulk_sets.iter().any(|set| set.steps.contains_key(&id))
                || self
                    .ranges
                    .iter()
                    .any(|lock| lock.contains(space.storage, key))
            {
                break;
            }
            own.steps.entry(id).or_insert(step);
            footprints.add_key(space.storage, key);
            taken += 1;
        }
        own.last_step = step;
        self.bulk_sets.push(own);
        self.holder(who)?.footprints = footprints;
        Ok(taken)
    }

    fn take_bulk_set(&mut self, transaction: TransactionId) -> Option<BulkSet> {
        let position = self
            .bulk_sets
            .iter()
            .position(|set| set.transaction == transaction)?;
        Some(self.bulk_sets.swap_remove(position))
    }

    pub fn enqueue(
        &mut self,
        transaction: TransactionId,
        Obstacle(id, mode): Obstacle,
    ) -> (u64, oneshot::Receiver<Answer<()>>) {
        let wait = self.next_serial();
        let waits = &mut self.holder_or_new(transaction).waits;
        let has_other_waits = !waits.is_empty();
        waits.push((wait, id));
        let lock = self.locks.entry(id).or_default();
        // A request joins its own copy, or it would wait for those who wait for that.
        let copy = || {
            lock.queue
                .iter()
                .position(|waiter| waiter.transaction == transaction)
        };
        let position = match lock.held_by(transaction) {
            Some(_) => 0,
            None if has_other_waits => copy().unwrap_or(lock.queue.len()),
            None => lock.queue.len(),
        };
        let (waker, woken) = oneshot::channel();
        let waiter = Waiter {
            id: wait,
            transaction,
            mode,
            began: Instant::now(),
            waker,
        };
        lock.queue.insert(position, waiter);
        (wait, woken)
    }

    /// The lock that a wait is for, and its place in the queue.
    pub fn place(&self, transaction: TransactionId, wait: u64) -> Option<(LockId, &Lock, usize)> {
        let waits = &self.holders.get(&transaction)?.waits;
        let &(_, id) = waits.iter().find(|(other, _)| *other == wait)?;
        let lock = self.locks.get(&id)?;
        let position = lock.queue.iter().position(|waiter| waiter.id == wait)?;
        Some((id, lock, position))
    }

    pub fn end_wait(&mut self, transaction: TransactionId, wait: u64, answer: Rejection) {
        let Some((id, _, position)) = self.place(transaction, wait) else {
            return;
        };
        let waits = &mut self.holder_or_new(transaction).waits;
        waits.retain(|(other, _)| *other != wait);
        let mut removed = None;
        self.change(id, |lock| removed = Some(lock.queue.remove(position)));
        self.woken
            .extend(removed.map(|waiter| (waiter.waker, Err(answer))));
    }

    fn end_waits(&mut self, transaction: TransactionId) {
        while let Some(holder) = self.holders.get(&transaction)
            && let Some(&(wait, _)) = holder.waits.last()
        {
            self.end_wait(transaction, wait, Redirect::Busy.into());
        }
    }

    /// Moves a waiter to the front of its queue, and so grants its lock if no holder conflicts.
    pub fn promote(&mut self, id: LockId, position: usize) {
        self.change(id, |lock| lock.queue[..=position].rotate_right(1));
    }

    /// Changes a lock, and then grants it to every waiter that no holder and no earlier waiter conflicts with.
    fn change(&mut self, id: LockId, change: impl FnOnce(&mut Lock)) {
        let Entry::Occupied(mut entry) = self.locks.entry(id) else {
            return;
        };
        let lock = entry.get_mut();
        change(lock);
        let mut position = 0;
        while let Some(waiter) = lock.queue.get(position) {
            if !lock.is_free_for(waiter.transaction, waiter.mode, position) {
                position += 1;
                continue;
            }
            let waiter = lock.queue.remove(position);
            if let Some(holder) = self.holders.get_mut(&waiter.transaction) {
                holder.waits.retain(|(wait, _)| *wait != waiter.id);
                if !id.is_gate() {
                    holder.grant(waiter.transaction, id, lock, waiter.mode);
                }
            }
            self.woken.push((waiter.waker, Ok(())));
        }
        if lock.holders.is_empty() {
            entry.remove();
        }
    }

    fn free(&mut self, transaction: TransactionId, grants: Vec<Grant>) {
        for Grant { id, mode, .. } in grants {
            self.change(id, |lock| {
                lock.holders.retain(|holder| *holder != (transaction, mode));
            });
        }
        if self.locks.capacity() > RETAINED_CAPACITY.max(self.locks.len()) * 8 {
            self.locks.shrink_to(RETAINED_CAPACITY);
        }
    }

    /// Does nothing if the hold has reached `until`, for then it has heard of the rollback or began after it.
    pub fn roll_back(&mut self, transaction: TransactionId, Rollback { from, until }: Rollback) {
        let holder = self.holders.get(&transaction);
        if holder.is_none_or(|holder| holder.step >= until || holder.is_committing) {
            return;
        }
        self.end_waits(transaction);
        let mut sets = self.bulk_sets.iter_mut();
        if let Some(set) = sets.find(|set| set.transaction == transaction)
            && set.last_step >= from
        {
            set.steps.retain(|_, taken| *taken < from);
            set.last_step = from.saturating_sub(1);
        }
        self.ranges
            .retain(|lock| lock.transaction != transaction || lock.step < from);

        let holder = self.holder_or_new(transaction);
        (holder.step, holder.undone_until) = (until, until);
        holder.exclusive.retain(|(_, step)| *step < from);
        let kept = holder.grants.partition_point(|grant| grant.step < from);
        let mut freed = holder.grants.split_off(kept);
        freed.extend(holder.moved.extract_if(.., |grant| grant.step >= from));
        self.free(transaction, freed);
    }

    /// Returns the hold's loads.
    pub fn remove_holder(&mut self, transaction: TransactionId) -> Vec<LoadId> {
        self.end_waits(transaction);
        let Some(holder) = self.holders.remove(&transaction) else {
            return Vec::new();
        };
        self.ranges.retain(|lock| lock.transaction != transaction);
        self.freed = self.take_bulk_set(transaction);
        self.free(transaction, holder.grants);
        self.free(transaction, holder.moved);
        holder.loads
    }
}
