//! Locks on tables and other objects.
//!
//! A table lock is read-one, write-all. A writer shares it on the first shard that it touches, in the message that
//! locks its first row. DDL takes it on every shard, and so meets each writer somewhere.

use albireo_shard::{Key, LockTable, Lockable, TableIntent, TableLock};
use albireo_storage::{Bounds, KeyRange, Keyspace};
use albireo_types::{CommitTs, DataspaceId, Result};
use smallvec::SmallVec;

use super::{Basis, Locking, Locks, Subject};
use crate::routing::{Search, bounds_of};
use crate::transaction::{ReadView, Transaction};

/// The shard knows which object locks a transaction holds. Remembering the latest ones only saves asking it.
const REMEMBERED_LOCKS: usize = 16;

/// A table that the transaction means to write.
struct Declared {
    space: Keyspace,
    /// The snapshot whose catalog the statement was planned on.
    planned_at: CommitTs,
    /// The step at which its shared lock entered the journal.
    taken: Option<u64>,
}

#[derive(Default)]
pub(super) struct TableLocks {
    /// Sorted by keyspace.
    declared: SmallVec<[Declared; 4]>,
    /// Each with the step that took it.
    remembered: Vec<(Lockable, TableLock, u64)>,
}

impl TableLocks {
    fn find(&self, space: Keyspace) -> Result<usize, usize> {
        self.declared
            .binary_search_by_key(&space, |declared| declared.space)
    }

    /// The shared lock that the next request in `space` must carry.
    #[inline]
    pub fn declared(&self, space: Keyspace) -> Option<TableIntent> {
        let declared = &self.declared[self.find(space).ok()?];
        declared.taken.is_none().then_some(TableIntent {
            table: space.storage,
            planned_at: declared.planned_at,
        })
    }

    pub fn release_from(&mut self, step: u64) {
        for declared in &mut self.declared {
            declared.taken.take_if(|taken| *taken >= step);
        }
        self.remembered.retain(|&(_, _, taken)| taken < step);
    }
}

impl Locks {
    /// Notes that the declared lock of `space` is now on the shard that has `key`.
    pub(super) fn record_declared(&mut self, step: u64, space: Keyspace, key: &[u8], basis: Basis) {
        if let Ok(index) = self.tables.find(space) {
            self.tables.declared[index].taken = Some(step);
            self.record(step, Subject::TableAt(space, Key::from_slice(key)), basis);
        }
    }

    /// Leaves the declared lock of `space`, if it is still to be taken, to the commit.
    pub(super) fn defer_declared(&mut self, step: u64, space: Keyspace, key: &[u8]) {
        if let Some(intent) = self.tables.declared(space) {
            self.record_declared(step, space, key, Basis::Unheld(intent.planned_at));
        }
    }
}

impl Transaction {
    /// Declares that a statement, planned on the catalog of `view`, writes or locks rows of a table. Its first lock or
    /// insert there takes the shared table lock too, and fails if the [schema changed](crate::is_schema_changed).
    pub fn write_to_table(&mut self, space: Keyspace, view: &ReadView) {
        self.register_with(view);
        let (tables, planned_at) = (&mut self.locks.tables, view.timestamp());
        match tables.find(space) {
            Ok(index) => tables.declared[index].planned_at = planned_at,
            Err(index) => tables.declared.insert(
                index,
                Declared {
                    space,
                    planned_at,
                    taken: None,
                },
            ),
        }
    }

    /// Like [`Transaction::write_to_table`], but takes the lock now.
    pub async fn share_keyspace(&mut self, space: Keyspace, view: &ReadView) -> Result<()> {
        self.write_to_table(space, view);
        match self.locks.tables.declared(space) {
            Some(intent) if !self.buffer.is_new(space) => self.share_at(space, &[], intent).await,
            _ => Ok(()),
        }
    }

    /// For an insert that locks no key.
    pub(crate) async fn take_declared_lock(&mut self, space: Keyspace, key: &[u8]) -> Result<()> {
        if self.locks.locking == Locking::Optimistic {
            self.locks.defer_declared(self.step, space, key);
        }
        match self.locks.tables.declared(space) {
            Some(intent) => self.share_at(space, key, intent).await,
            None => Ok(()),
        }
    }

    async fn share_at(&mut self, space: Keyspace, key: &[u8], intent: TableIntent) -> Result<()> {
        let mut search = Search::default();
        loop {
            let target = self.database.locate_key(space, key).await?;
            let request = LockTable {
                owner: self.locks.owner_at(&target, self.step),
                bounds: target.bounds().clone(),
                table: Lockable::Rows(intent.table),
                lock: TableLock::Shared,
                planned_at: Some(intent.planned_at),
            };
            match self.database.ask(&target, &request).await {
                Ok(held) => {
                    let basis = Basis::Held(self.locks.granted(target, held));
                    self.locks.record_declared(self.step, space, key, basis);
                    return Ok(());
                }
                Err(rejection) => {
                    search
                        .wait(&self.database, target.shard(), rejection)
                        .await?
                }
            }
        }
    }

    /// Waits for every writer of a table, and keeps new ones out. After the commit, those that were planned before it
    /// are told that the schema changed.
    pub async fn lock_keyspace(&mut self, space: Keyspace) -> Result<()> {
        if self.buffer.is_new(space) {
            return Ok(());
        }
        self.lock_throughout(
            Lockable::Rows(space.storage),
            TableLock::Exclusive,
            bounds_of(space),
        )
        .await
    }

    /// Locks an object that has a number.
    pub async fn lock_table(&mut self, object: u64, lock: TableLock) -> Result<()> {
        let first_shard = Bounds {
            dataspace: DataspaceId::DEFAULT,
            range: KeyRange::inclusive(&[], &[]),
        };
        self.lock_throughout(Lockable::Object(object), lock, first_shard)
            .await
    }

    /// Goes in key order, so that two who want the same lock do not deadlock.
    async fn lock_throughout(
        &mut self,
        table: Lockable,
        lock: TableLock,
        mut rest: Bounds,
    ) -> Result<()> {
        let mut remembered = self.locks.tables.remembered.iter();
        if remembered.any(|&(held, mode, _)| held == table && mode >= lock) {
            return Ok(());
        }
        self.register().await?;
        let mut search = Search::default();
        while !rest.range.is_empty() {
            let target = self
                .database
                .locate(rest.dataspace, &rest.range.start)
                .await?;
            let shard_end = target.bounds().range.end.clone();
            let mut bounds = rest.clone();
            bounds.range.end = bounds.range.end.into_iter().chain(shard_end.clone()).min();
            let request = LockTable {
                owner: self.locks.owner_at(&target, self.step),
                bounds,
                table,
                lock,
                planned_at: None,
            };
            let held = match self.database.ask(&target, &request).await {
                Ok(held) => held,
                Err(rejection) => {
                    search
                        .wait(&self.database, target.shard(), rejection)
                        .await?;
                    continue;
                }
            };
            let basis = Basis::Held(self.locks.granted(target, held));
            self.locks.record(
                self.step,
                Subject::Table(table, lock, request.bounds.into()),
                basis,
            );
            let Some(next) = shard_end else {
                break;
            };
            (rest.range.start, search) = (next, Search::default());
        }
        let remembered = &mut self.locks.tables.remembered;
        if remembered.len() == REMEMBERED_LOCKS {
            remembered.remove(0);
        }
        remembered.push((table, lock, self.step));
        Ok(())
    }
}
