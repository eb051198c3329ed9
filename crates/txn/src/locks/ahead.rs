//! Row locks that are taken ahead of the calls that ask for them, to save round trips.

use albireo_shard::{LockMany, LockMode, WaitPolicy};
use albireo_storage::{Entries, Keyspace};
use albireo_types::Result;
use bytes::Bytes;

use super::rows::{Change, Granted, Locked, ROW_LOCK_BYTES, RowLock};
use super::{Basis, Locking, Locks, Subject};
use crate::routing::Search;
use crate::transaction::{ReadView, Transaction};

/// No more rows are locked ahead once their values take this much.
const MAX_BYTES: usize = 4 << 20;

/// An answer that waits for its [`Transaction::lock`].
pub(super) struct Prelocked {
    lock: RowLock,
    stored: Locked,
}

impl Locks {
    /// Drops the answers before it, which were passed over. Locks in other keyspaces may come in between.
    #[inline]
    pub(super) fn take_prelocked(&mut self, lock: &RowLock) -> Option<Locked> {
        self.prelocked
            .front()
            .filter(|next| next.lock.space() == lock.space())?;
        let position = self
            .prelocked
            .iter()
            .position(|prelocked| prelocked.lock == *lock)?;
        self.prelocked
            .drain(..=position)
            .next_back()
            .map(|prelocked| prelocked.stored)
    }

    fn keep(&mut self, lock: RowLock, stored: Locked) {
        self.prelocked.push_back(Prelocked { lock, stored });
    }
}

impl Transaction {
    /// Gives what [`Transaction::get`] would. A row that exists is locked by the same message, so that a
    /// [`Transaction::lock`] of it straight afterwards sends none.
    pub async fn get_to_lock(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        key: &[u8],
        mode: LockMode,
    ) -> Result<Option<Bytes>> {
        if let Some(own) = self.read_own(view, space, key)? {
            return Ok(own);
        }
        let lock = RowLock::new(view, space, key, mode);
        let Some(Granted { newest, seen }) = self
            .lock_stored(view, &lock, WaitPolicy::Block, true)
            .await?
        else {
            return Ok(None);
        };
        self.locks.prelocked.clear();
        self.locks.keep(lock, newest);
        Ok(seen)
    }

    /// Whether this node is believed to lead the key's shard, so that [`Transaction::lock_ahead`] would save nothing.
    pub fn is_near(&self, space: Keyspace, key: &[u8]) -> bool {
        self.database.master().with_routes(|routes| {
            let route = routes.locate(space.dataspace, &space.routing_key(key));
            route.is_some_and(|route| route.leader().node() == self.database.node_id())
        })
    }

    /// Locks keys in the order given, with one message for each run of them in one shard, so that a blocking
    /// [`Transaction::lock`] of each in that order sends none. It may leave the last ones to those calls.
    pub async fn lock_ahead(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        keys: &[impl AsRef<[u8]>],
        mode: LockMode,
    ) -> Result<()> {
        self.locks.prelocked.clear();
        if self.buffer.is_new(space) {
            return Ok(());
        }
        let (mut rest, mut bytes) = (keys, 0);
        while !rest.is_empty() && bytes < MAX_BYTES {
            let rows = self.lock_some(view, space, rest, mode).await?;
            let run;
            (run, rest) = rest.split_at(rows.len());
            for (key, stored) in run.iter().zip(rows) {
                bytes += stored.value.as_ref().map_or(0, Bytes::len);
                self.locks
                    .keep(RowLock::new(view, space, key.as_ref(), mode), stored);
            }
        }
        Ok(())
    }

    /// Locks keys whose values the caller has no use for, and which SERIALIZABLE does not count as read.
    pub async fn lock_all(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        mut keys: &[impl AsRef<[u8]>],
        mode: LockMode,
    ) -> Result<()> {
        while !keys.is_empty() && !self.buffer.is_new(space) {
            keys = &keys[self.lock_some(view, space, keys, mode).await?.len()..];
        }
        Ok(())
    }

    /// Locks at least the first key.
    async fn lock_some(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        keys: &[impl AsRef<[u8]>],
        mode: LockMode,
    ) -> Result<Vec<Locked>> {
        self.register_with(view);
        let is_large = self.is_large_writer(space);
        let rows = match self.locks.locking {
            Locking::Optimistic if !is_large => self.defer_run(view, space, keys, mode).await?,
            _ => self.lock_run(view, space, keys, mode, is_large).await?,
        };
        self.count_locks(space, rows.len());
        Ok(rows)
    }

    /// Locks the first key, and those after it that lie in the same shard.
    async fn lock_run(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        keys: &[impl AsRef<[u8]>],
        mode: LockMode,
        is_large: bool,
    ) -> Result<Vec<Locked>> {
        let (first, at) = (keys[0].as_ref(), view.timestamp());
        if is_large && mode >= LockMode::NoKeyUpdate {
            self.escalate(space, first).await?;
        }
        let covering = self.locks.escalation.covering(space, first);
        let (table, mut search) = (self.locks.tables.declared(space), Search::default());
        loop {
            let target = self.database.locate_key(space, first).await?;
            let mut run = Entries::new();
            let is_alike = |key: &&[u8]| {
                target.bounds().contains(space, key)
                    && self.locks.escalation.covering(space, key) == covering
            };
            keys.iter()
                .map(AsRef::as_ref)
                .take_while(is_alike)
                .for_each(|key| run.push(key, &[]));
            let mut request = LockMany {
                owner: self.locks.owner_at(&target, self.step),
                table,
                space,
                keys: run,
                mode,
                at,
            };
            let (held, rows) = match self.database.ask(&target, &request).await {
                Ok(reply) => reply,
                Err(rejection) => {
                    search
                        .wait(&self.database, target.shard(), rejection)
                        .await?;
                    continue;
                }
            };
            let basis = Basis::Held(self.locks.granted(target, held));
            if table.is_some() {
                self.locks.record_declared(self.step, space, first, basis);
            }
            if covering != Some(basis) {
                request.keys.truncate(rows.len());
                self.locks
                    .record(self.step, Subject::Rows(space, mode, request.keys), basis);
                self.buffer.charge_locks(rows.len() * ROW_LOCK_BYTES)?;
            }
            return Ok(rows
                .into_iter()
                .map(|newest| Locked::stored(newest, at))
                .collect());
        }
    }

    /// Reads the keys, and leaves their locks to the commit.
    async fn defer_run(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        keys: &[impl AsRef<[u8]>],
        mode: LockMode,
    ) -> Result<Vec<Locked>> {
        let mut run = Entries::new();
        keys.iter().for_each(|key| run.push(key.as_ref(), &[]));
        self.buffer.charge_locks(run.len() * ROW_LOCK_BYTES)?;
        let values = self
            .database
            .get_many(space, &run, view.timestamp())
            .await?;
        self.locks.defer_declared(self.step, space, run.key(0));
        self.locks.record(
            self.step,
            Subject::Rows(space, mode, run),
            Basis::Unheld(view.timestamp()),
        );
        let unchanged = |value| Locked {
            value,
            change: Change::None,
        };
        Ok(values.into_iter().map(unchanged).collect())
    }
}
