//! A transaction as code on a fiber uses it: every call waits, and a cancel or timeout ends the wait.

use std::cell::{Cell, RefCell, RefMut};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use albireo_schema::Table;
use albireo_txn::{
    Cursor, Database, Entries, Isolation, KeyRange, Keyspace, LockMode, Locked, ReadView,
    Savepoint, TableLock, Transaction, WaitPolicy,
};
use albireo_types::{ColumnId, Error, Oid, Result, SqlState};
use bytes::Bytes;
use futures::FutureExt;

use super::row_space;
use crate::catalog::{Key, SPACE};
use crate::fiber;
use crate::interrupt::Watchdog;

/// Batches start small, for a LIMIT, and double from there.
pub(crate) const FIRST_BATCH_ROWS: usize = 32;
pub(crate) const LARGEST_BATCH_ROWS: usize = 1024;
/// Longer than a shard takes to replace its leader.
const COMMIT_GRACE: Duration = Duration::from_secs(3);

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

    /// Another transaction, for the engine's own bookkeeping. What stops this one's waits stops its too.
    pub fn aside(&self, database: &Database) -> Self {
        Self::begin(database, Isolation::ReadCommitted, self.watchdog.clone())
    }

    /// For bookkeeping that no client can cancel, and that is given up after `limit`.
    pub fn brief(database: &Database, limit: Duration) -> Self {
        let watchdog = Rc::<Watchdog>::default();
        watchdog.start_statement(Some(limit));
        Self::begin(database, Isolation::ReadCommitted, watchdog)
    }

    /// For the calls that never wait.
    pub fn transaction(&self) -> RefMut<'_, Transaction> {
        self.transaction.borrow_mut()
    }

    pub fn wait<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        self.watchdog.wait(future)
    }

    /// A client should learn the outcome, so an interrupted commit still gets time to finish.
    pub fn commit(self) -> Result<()> {
        let mut transaction = self.transaction.into_inner();
        transaction.track_drops(SPACE, |space| Key::Dropped(space.storage).bytes());
        let mut commit = pin!(transaction.commit());
        self.watchdog
            .wait(commit.as_mut().map(Ok))
            .unwrap_or_else(|cause| {
                fiber::wait(tokio::time::timeout(COMMIT_GRACE, commit)).unwrap_or_else(|_| {
                    let error = Error::new(
                        SqlState::STATEMENT_COMPLETION_UNKNOWN,
                        "the outcome of the commit is unknown",
                    );
                    Err(error.with_detail(format!("The wait for it ended by {}.", cause.message)))
                })
            })
    }

    pub fn roll_back(&self) {
        fiber::wait(self.transaction().roll_back());
    }

    pub fn roll_back_to(&self, savepoint: Savepoint) {
        self.transaction().rollback_to(savepoint);
        fiber::wait(self.transaction().await_releases());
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

    /// Reads a row like `get`, and locks it in the same request if it exists.
    pub fn get_to_lock(
        &self,
        view: &ReadView,
        space: Keyspace,
        key: &[u8],
        mode: LockMode,
    ) -> Result<Option<Bytes>> {
        self.wait_for_lock(self.transaction().get_to_lock(view, space, key, mode))
    }

    pub fn cursor(
        &self,
        view: &ReadView,
        space: Keyspace,
        range: KeyRange,
        reverse: bool,
    ) -> Cursor {
        self.transaction().scan(view, space, range, reverse)
    }

    pub fn read_batches<E: From<Error>>(
        &self,
        mut cursor: Cursor,
        mut visit: impl FnMut(&Entries) -> Result<(), E>,
    ) -> Result<(), E> {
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
        self.read_batches(self.cursor(view, space, range, false), |batch| {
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
        ranges: &[KeyRange],
        columns: &[ColumnId],
    ) -> Result<albireo_columnar::Scan> {
        let space = row_space(table);
        self.watchdog.wait(
            self.transaction()
                .column_scan(view, space, ranges, table, columns),
        )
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

    /// Takes row locks that the caller is about to ask for, in that order.
    pub fn lock_ahead(
        &self,
        view: &ReadView,
        space: Keyspace,
        keys: &[&[u8]],
        mode: LockMode,
    ) -> Result<()> {
        self.wait_for_lock(self.transaction().lock_ahead(view, space, keys, mode))
    }

    pub fn lock_all(&self, view: &ReadView, space: Keyspace, keys: &[&[u8]]) -> Result<()> {
        let mode = LockMode::Update;
        self.wait_for_lock(self.transaction().lock_all(view, space, keys, mode))
    }

    pub fn lock_object(&self, oid: Oid, mode: TableLock) -> Result<()> {
        self.wait_for_lock(self.transaction().lock_table(oid.into(), mode))
    }

    /// Has the first lock on a row of each table take the table's shared lock too. That fails if the
    /// table's definition is no longer the one at `view`.
    pub fn write_to(&self, view: &ReadView, tables: &[Arc<Table>]) {
        for table in tables {
            self.transaction().write_to_table(row_space(table), view);
        }
    }

    /// Takes at once the lock that `write_to` leaves for later.
    pub fn share_table(&self, view: &ReadView, table: &Table) -> Result<()> {
        self.wait_for_lock(self.transaction().share_keyspace(row_space(table), view))
    }

    /// Waits for the table's writers on every shard, and keeps new ones out.
    pub fn exclude_writers(&self, table: &Table) -> Result<()> {
        self.wait_for_lock(self.transaction().lock_keyspace(row_space(table)))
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

/// Whether a transaction that failed so may succeed if it is run again.
pub(crate) fn is_transient(error: &Error) -> bool {
    error.state.as_str().starts_with("40")
}
