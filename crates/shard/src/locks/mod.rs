//! The lock table: row and table locks, held in the leader's memory until their transaction ends.
//!
//! A lock is named by a seeded 64-bit hash of its key, so taking one allocates nothing. Two keys with one hash would
//! share a lock, which costs a needless wait and never a missed one.
//!
//! Waiters are served in arrival order, except that a holder who wants a stronger mode goes first. A transaction that
//! is about to wait looks for a deadlock at once (see `deadlock`).
//!
//! A bulk insert keeps its locks in a private set of hashes, at a quarter of the size and freed in one step. Unlike
//! a lock on the range of its keys, this never blocks a writer of some other key in between. When another request
//! meets such a lock, it moves to the common table, so queues exist in one place only.

mod deadlock;
mod state;
#[cfg(test)]
mod tests;

use std::hash::BuildHasher;

use albireo_storage::{Entries, Keyspace};
use albireo_types::{Error, Result, SqlState};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::request::{LockMode, LockOwner, TableLock, TransactionId};
use state::{LockId, State};

/// Inserts of at least this many rows use the private set.
const BULK_KEYS: usize = 256;

/// How many keys a bulk request locks before it lets other requests at the table.
const KEYS_PER_TURN: usize = 512;

#[derive(Default)]
pub(crate) struct LockTable {
    hasher: foldhash::quality::RandomState,
    state: Mutex<State>,
}

impl LockTable {
    fn row(&self, space: Keyspace, key: &[u8]) -> LockId {
        LockId(self.hasher.hash_one((space.storage, key)))
    }

    /// Takes a row lock if that needs no wait.
    pub fn try_lock_row(
        &self,
        owner: LockOwner,
        space: Keyspace,
        key: &[u8],
        mode: LockMode,
    ) -> bool {
        let id = self.row(space, key);
        self.state.lock().try_acquire(owner, id, mode)
    }

    pub async fn lock_row(
        &self,
        owner: LockOwner,
        space: Keyspace,
        key: &[u8],
        mode: LockMode,
    ) -> Result<()> {
        self.acquire(owner, self.row(space, key), mode).await
    }

    pub async fn lock_table(&self, owner: LockOwner, table: u64, lock: TableLock) -> Result<()> {
        let mode = match lock {
            TableLock::Shared => LockMode::Share,
            TableLock::Exclusive => LockMode::Update,
        };
        self.acquire(owner, LockId(self.hasher.hash_one(table)), mode)
            .await
    }

    /// Locks every key in `Update` mode, in order.
    pub async fn lock_rows(&self, owner: LockOwner, space: Keyspace, keys: &Entries) -> Result<()> {
        if keys.len() < BULK_KEYS {
            for key in keys.keys() {
                self.lock_row(owner, space, key, LockMode::Update).await?;
            }
            return Ok(());
        }
        let ids: Vec<_> = keys.keys().map(|key| self.row(space, key)).collect();
        for turn in ids.chunks(KEYS_PER_TURN) {
            let mut rest = turn;
            loop {
                let taken = self.state.lock().acquire_unused(owner, rest);
                let Some((&used, after)) = rest[taken..].split_first() else {
                    break;
                };
                self.acquire(owner, used, LockMode::Update).await?;
                rest = after;
            }
        }
        Ok(())
    }

    /// If the future is dropped, the request leaves the queue. A lock that was granted just before stays held.
    async fn acquire(&self, owner: LockOwner, id: LockId, mode: LockMode) -> Result<()> {
        let granted = {
            let mut state = self.state.lock();
            if state.try_acquire(owner, id, mode) {
                return Ok(());
            }
            let (sender, granted) = oneshot::channel();
            state.enqueue(owner, id, mode, sender);
            let is_deadlocked = deadlock::is_victim(&mut state, owner.transaction);
            if is_deadlocked {
                state.stop_waiting(owner.transaction);
            }
            State::wake(state);
            if is_deadlocked {
                return Err(Error::new(SqlState::DEADLOCK_DETECTED, "deadlock detected").with_detail(
                    "This transaction asked for a lock whose holder waits, directly or through others, for one of its own.",
                ));
            }
            granted
        };
        let waiting = Waiting {
            table: self,
            transaction: owner.transaction,
        };
        granted
            .await
            .map_err(|_| Error::internal("a transaction ended while it waited for a lock"))?;
        std::mem::forget(waiting);
        Ok(())
    }

    /// Frees the locks that were taken at the owner's step or later.
    pub fn release_from(&self, owner: LockOwner) {
        let mut state = self.state.lock();
        state.release_from(owner);
        State::wake(state);
    }

    pub fn release_all(&self, transactions: impl IntoIterator<Item = TransactionId>) {
        let mut state = self.state.lock();
        let bulk_sets: Vec<_> = transactions
            .into_iter()
            .filter_map(|id| state.release_all(id))
            .collect();
        State::wake(state);
        drop(bulk_sets);
    }

    /// How many transactions wait for a lock.
    pub fn waiters(&self) -> usize {
        self.state.lock().waiters()
    }
}

struct Waiting<'a> {
    table: &'a LockTable,
    transaction: TransactionId,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut state = self.table.state.lock();
        state.stop_waiting(self.transaction);
        State::wake(state);
    }
}
