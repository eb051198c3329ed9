//! Who holds each lock and who waits for it. Everything here runs under the table's mutex.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::MutexGuard;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::request::{LockMode, LockOwner, TransactionId};

/// After a large transaction the table gives back its memory, down to this many locks.
const RETAINED_CAPACITY: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LockId(pub u64);

#[derive(Default)]
pub(super) struct Lock {
    /// A transaction appears once for each mode that it took, so that a rollback can return to the weaker one.
    pub holders: SmallVec<[(TransactionId, LockMode); 1]>,
    pub queue: Vec<Waiter>,
}

pub(super) struct Waiter {
    pub owner: LockOwner,
    pub mode: LockMode,
    granted: oneshot::Sender<()>,
}

pub(super) struct Grant {
    pub id: LockId,
    mode: LockMode,
    step: u64,
}

#[derive(Default)]
pub(super) struct Holdings {
    /// In order of step.
    pub grants: Vec<Grant>,
    /// Locks that other requests moved out of the bulk set, in no order.
    pub moved: Vec<Grant>,
    pub waits_for: Option<LockId>,
}

/// One transaction's uncontended `Update` locks from bulk inserts, each with its step.
pub(super) struct BulkSet {
    transaction: TransactionId,
    steps: HashMap<LockId, u64>,
    last_step: u64,
}

#[derive(Default)]
pub(super) struct State {
    pub locks: HashMap<LockId, Lock>,
    pub holdings: HashMap<TransactionId, Holdings>,
    bulk_sets: Vec<BulkSet>,
    /// Waiters to wake once the mutex is free.
    granted: Vec<oneshot::Sender<()>>,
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

    fn held_by(&self, transaction: TransactionId) -> Option<LockMode> {
        self.holders
            .iter()
            .filter(|(holder, _)| *holder == transaction)
            .map(|(_, mode)| *mode)
            .max()
    }

    fn is_free_for(
        &self,
        transaction: TransactionId,
        mode: LockMode,
        waiters_ahead: usize,
    ) -> bool {
        self.blockers(transaction, mode).next().is_none()
            && !self.queue[..waiters_ahead]
                .iter()
                .any(|waiter| waiter.mode.conflicts_with(mode))
    }
}

impl State {
    pub fn wake(mut state: MutexGuard<'_, State>) {
        let granted = std::mem::take(&mut state.granted);
        drop(state);
        for sender in granted {
            // A waiter that was cancelled meanwhile keeps the lock until it rolls back.
            let _ = sender.send(());
        }
    }

    pub fn waiters(&self) -> usize {
        self.holdings
            .values()
            .filter(|holdings| holdings.waits_for.is_some())
            .count()
    }

    pub fn try_acquire(&mut self, owner: LockOwner, id: LockId, mode: LockMode) -> bool {
        let LockOwner { transaction, step } = owner;
        let lock = self.locks.entry(id).or_default();
        if lock.holders.is_empty()
            && let Some((holder, step)) = self
                .bulk_sets
                .iter_mut()
                .find_map(|set| Some((set.transaction, set.steps.remove(&id)?)))
        {
            lock.holders.push((holder, LockMode::Update));
            self.holdings.entry(holder).or_default().moved.push(Grant {
                id,
                mode: LockMode::Update,
                step,
            });
        }
        let waiters_ahead = match lock.held_by(transaction) {
            Some(held) if held >= mode => return true,
            Some(_) => 0,
            None => lock.queue.len(),
        };
        let is_free = lock.is_free_for(transaction, mode, waiters_ahead);
        if is_free {
            lock.holders.push((transaction, mode));
            self.holdings
                .entry(transaction)
                .or_default()
                .grants
                .push(Grant { id, mode, step });
        }
        is_free
    }

    /// Adds locks to the owner's bulk set, up to the first that is in use elsewhere. Returns how many it passed.
    pub fn acquire_unused(&mut self, owner: LockOwner, ids: &[LockId]) -> usize {
        let LockOwner { transaction, step } = owner;
        let mut own = self.take_bulk_set(transaction).unwrap_or_else(|| BulkSet {
            transaction,
            steps: HashMap::new(),
            last_step: step,
        });
        let is_used = |id| {
            self.locks.contains_key(id)
                || self.bulk_sets.iter().any(|set| set.steps.contains_key(id))
        };
        let unused = ids.iter().position(is_used).unwrap_or(ids.len());
        for &id in &ids[..unused] {
            own.steps.entry(id).or_insert(step);
        }
        own.last_step = step;
        self.bulk_sets.push(own);
        unused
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
        owner: LockOwner,
        id: LockId,
        mode: LockMode,
        granted: oneshot::Sender<()>,
    ) {
        let lock = self.locks.entry(id).or_default();
        let position = if lock.held_by(owner.transaction).is_some() {
            0
        } else {
            lock.queue.len()
        };
        lock.queue.insert(
            position,
            Waiter {
                owner,
                mode,
                granted,
            },
        );
        self.holdings
            .entry(owner.transaction)
            .or_default()
            .waits_for = Some(id);
    }

    pub fn stop_waiting(&mut self, transaction: TransactionId) {
        let waits_for = self
            .holdings
            .get_mut(&transaction)
            .and_then(|holdings| holdings.waits_for.take());
        if let Some(id) = waits_for {
            self.change(id, |lock| {
                lock.queue
                    .retain(|waiter| waiter.owner.transaction != transaction)
            });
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
        while let Some(&Waiter { owner, mode, .. }) = lock.queue.get(position) {
            if !lock.is_free_for(owner.transaction, mode, position) {
                position += 1;
                continue;
            }
            self.granted.push(lock.queue.remove(position).granted);
            lock.holders.push((owner.transaction, mode));
            let holdings = self.holdings.entry(owner.transaction).or_default();
            holdings.waits_for = None;
            holdings.grants.push(Grant {
                id,
                mode,
                step: owner.step,
            });
        }
        if lock.holders.is_empty() {
            entry.remove();
        }
    }

    fn release(&mut self, transaction: TransactionId, grants: Vec<Grant>) {
        for Grant { id, mode, .. } in grants {
            self.change(id, |lock| {
                if let Some(position) = lock
                    .holders
                    .iter()
                    .position(|&holder| holder == (transaction, mode))
                {
                    lock.holders.swap_remove(position);
                }
            });
        }
        if self.locks.capacity() > RETAINED_CAPACITY.max(self.locks.len()) * 8 {
            self.locks.shrink_to(RETAINED_CAPACITY);
        }
    }

    pub fn release_from(&mut self, LockOwner { transaction, step }: LockOwner) {
        if let Some(set) = self
            .bulk_sets
            .iter_mut()
            .find(|set| set.transaction == transaction)
            && set.last_step >= step
        {
            set.steps.retain(|_, taken| *taken < step);
            set.last_step = step.saturating_sub(1);
        }
        if let Some(holdings) = self.holdings.get_mut(&transaction) {
            let kept = holdings.grants.partition_point(|grant| grant.step < step);
            let mut freed = holdings.grants.split_off(kept);
            freed.extend(holdings.moved.extract_if(.., |grant| grant.step >= step));
            self.release(transaction, freed);
        }
    }

    /// Returns the transaction's bulk set, for the caller to drop once the mutex is free.
    pub fn release_all(&mut self, transaction: TransactionId) -> Option<BulkSet> {
        self.stop_waiting(transaction);
        if let Some(holdings) = self.holdings.remove(&transaction) {
            self.release(transaction, holdings.grants);
            self.release(transaction, holdings.moved);
        }
        self.take_bulk_set(transaction)
    }
}
