//! A transaction as code on a fiber uses it: every call waits, and a cancel or timeout ends the wait.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use albireo_schema::Table;
use albireo_txn::{
    Database, Entries, Isolation, KeyRange, Keyspace, LockMode, Locked, ReadView, TableLock,
    Transaction, WaitPolicy,
};
use albireo_types::{ColumnId, Error, Oid, Result, SqlState};
use bytes::Bytes;

use super::row_space;
use crate::catalog::{Key, SPACE};
use crate::fiber;
use crate::interrupt::Watchdog;

/// Batches start small, for a LIMIT, and double from there.
const FIRST_BATCH_ROWS: usize = 32;
const LARGEST_BATCH_ROWS: usize = 1024;

pub(crate) struct Access {
    /// Never borrowed while rows are handed on, so their consumer can read and write too.
    transaction: RefCell<Transaction>,
    watchdog: Rc<Watchdog>,
    pub lock_timeout: Cell<Option<Duration>>,
}

impl Access {
    pub fn begin(database: &Database, isolation: Isolation, watchdog: Rc<Watchdog>) -> Self {
        Self {
            transaction: RefCell::new(database.begin(isolation)),
            watchdog,
            lock_timeout: Cell::new(None),
        }
    }

    /// For the engine's own bookkeeping, which no client can cancel.
    pub fn internal(database: &Database) -> Self {
        Self::begin(database, Isolation::ReadCommitted, Rc::default())
    }

    /// For the calls that never wait.
    pub fn transaction(&self) -> RefMut<'_, Transaction> {
        self.transaction.borrow_mut()
    }

    /// Not interruptible: a client must learn the outcome.
    pub fn commit(self) -> Result<()> {
        let mut transaction = self.transaction.into_inner();
        transaction.track_drops(SPACE, |space| Key::Dropped(space.storage).bytes());
        fiber::wait(transaction.commit())
    }

    pub fn start_statement(&self) -> Result<ReadView> {
        self.watchdog.wait(self.transaction().start_statement())
    }

    pub fn latest_view(&self) -> Result<ReadView> {
        self.watchdog.wait(self.transaction().latest_view())
    }

    pub fn get(&self, view: &ReadView, space: Keyspace, key: &[u8]) -> Result<Option<Bytes>> {
        self.watchdog.wait(self.transaction().get(view, space, key))
    }

    pub fn get_many(
        &self,
        view: &ReadView,
        space: Keyspace,
        keys: &[&[u8]],
    ) -> Result<Vec<Option<Bytes>>> {
        self.watchdog
            .wait(self.transaction().get_many(view, space, keys))
    }

    pub fn scan_batches<E: From<Error>>(
        &self,
        view: &ReadView,
        space: Keyspace,
        range: KeyRange,
        reverse: bool,
        mut visit: impl FnMut(&Entries) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut cursor = self.transaction().scan(view, space, range, reverse);
        let mut rows = FIRST_BATCH_ROWS;
        loop {
            let batch = self
                .watchdog
                .wait(self.transaction().next_batch(&mut cursor, rows))?;
            if batch.is_empty() {
                return Ok(());
            }
            visit(&batch)?;
            rows = (rows * 2).min(LARGEST_BATCH_ROWS);
        }
    }

    /// Visits each key and value of a range, in order.
    pub fn scan(
        &self,
        view: &ReadView,
        space: Keyspace,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.scan_batches(view, space, range, false, |batch| {
            batch.iter().try_for_each(|(key, value)| {
                self.watchdog.tick()?;
                visit(key, value)
            })
        })
    }

    pub fn column_scan(
        &self,
        view: &ReadView,
        table: &Table,
        columns: &[ColumnId],
    ) -> Result<albireo_columnar::Scan> {
        let space = row_space(table);
        self.watchdog
            .wait(self.transaction().column_scan(view, space, table, columns))
    }

    /// `None` if the policy is to skip a locked key, and it is locked.
    pub fn try_lock(
        &self,
        view: &ReadView,
        space: Keyspace,
        key: &[u8],
        mode: LockMode,
        policy: WaitPolicy,
    ) -> Result<Option<Locked>> {
        self.wait_for_lock(self.transaction().lock(view, space, key, mode, policy))
    }

    pub fn lock(&self, view: &ReadView, space: Keyspace, key: &[u8]) -> Result<Locked> {
        self.try_lock(view, space, key, LockMode::Update, WaitPolicy::Block)?
            .ok_or_else(|| Error::internal("a blocking lock was skipped"))
    }

    pub fn lock_object(&self, oid: Oid, mode: TableLock) -> Result<()> {
        self.wait_for_lock(self.transaction().lock_table(oid.into(), mode))
    }

    pub fn put(&self, space: Keyspace, key: &[u8], value: &[u8]) -> Result<()> {
        self.transaction().put(space, key, value)
    }

    pub fn delete(&self, space: Keyspace, key: &[u8]) -> Result<()> {
        self.transaction().delete(space, key)
    }

    /// Gives the position of an entry whose key exists already.
    pub fn insert(
        &self,
        space: Keyspace,
        entries: &Entries,
        unique: bool,
    ) -> Result<Option<usize>> {
        self.wait_for_lock(self.transaction().insert_many(space, entries, unique))
    }

    fn wait_for_lock<T>(&self, locking: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(limit) = self.lock_timeout.get() else {
            return self.watchdog.wait(locking);
        };
        self.watchdog.wait(async {
            tokio::time::timeout(limit, locking).await.map_err(|_| {
                Error::new(
                    SqlState::LOCK_NOT_AVAILABLE,
                    "canceling statement due to lock timeout",
                )
            })?
        })
    }
}
