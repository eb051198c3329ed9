//! A session's transaction: its beginning and end, savepoints, snapshots and table locks.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use albireo_schema::{Catalog, Table};
use albireo_sql::IsolationLevel;
use albireo_txn::{Isolation, Savepoint, TableLock};
use albireo_types::{Error, FormatSettings, Oid, Result, SqlState, Timestamp};
use smallvec::SmallVec;

use super::{Context, Session, SettingsState};
use crate::catalog::PendingCatalog;
use crate::client::TransactionStatus;
use crate::store::Access;

/// Every statement runs in one: either begun by BEGIN, or ending with the client's message or Sync.
pub(super) struct Block {
    pub explicit: bool,
    /// After an error, until ROLLBACK. Its work since the last savepoint is already undone.
    pub failed: bool,
    /// Whether the statement that is running is not the only one in the block.
    pub shared: bool,
    access: Rc<Access>,
    isolation: Isolation,
    has_snapshot: bool,
    pub started: Timestamp,
    pub catalog: PendingCatalog,
    locked_tables: SmallVec<[Oid; 4]>,
    start: Mark,
    savepoints: Vec<(String, Mark)>,
}

/// A state of the transaction that it can return to.
struct Mark {
    writes: Savepoint,
    settings: SettingsState,
    catalog_changes: usize,
    locked_tables: usize,
    sampled_tables: usize,
}

impl Block {
    pub fn status(&self) -> TransactionStatus {
        match (self.explicit, self.failed) {
            (false, _) => TransactionStatus::Idle,
            (true, false) => TransactionStatus::InBlock,
            (true, true) => TransactionStatus::Failed,
        }
    }

    pub fn savepoint_depth(&self) -> usize {
        self.savepoints.len()
    }

    pub fn has_locked(&self, tables: &[Arc<Table>]) -> bool {
        tables
            .iter()
            .all(|table| self.locked_tables.contains(&table.oid))
    }

    fn savepoint_named(&self, name: &str) -> Result<usize> {
        let position = self.savepoints.iter().rposition(|(known, _)| known == name);
        position.ok_or_else(|| {
            Error::new(
                SqlState::INVALID_SAVEPOINT_SPECIFICATION,
                format!("savepoint \"{name}\" does not exist"),
            )
        })
    }
}

impl Session {
    /// Ends the implicit transaction, if there is one.
    pub fn sync(&mut self) -> Result<()> {
        match &self.block {
            Some(block) if !block.explicit => self.commit(),
            _ => Ok(()),
        }
    }

    /// Aborts the transaction after an error, which frees its locks at once.
    pub fn fail(&mut self) {
        match &mut self.block {
            Some(block) if block.explicit => {
                block.failed = true;
                let depth = block.savepoints.len();
                self.undo_to(depth);
            }
            _ => self.rollback(),
        }
    }

    /// The open transaction, begun now if there was none.
    pub(super) fn block(&mut self) -> &mut Block {
        let state = &self.state;
        self.block.get_or_insert_with(|| {
            let isolation = Isolation::ReadCommitted;
            let access = Access::begin(&state.engine.database, isolation, state.watchdog.clone());
            let start = Mark {
                writes: access.transaction().savepoint(),
                settings: state.settings.borrow().clone(),
                catalog_changes: 0,
                locked_tables: 0,
                sampled_tables: 0,
            };
            Block {
                explicit: false,
                failed: false,
                shared: false,
                access: Rc::new(access),
                isolation,
                has_snapshot: false,
                started: now(),
                catalog: PendingCatalog::new(state.engine.catalogs.newest()),
                locked_tables: SmallVec::new(),
                start,
                savepoints: Vec::new(),
            }
        })
    }

    pub(super) fn require_not_failed(&self) -> Result<()> {
        if self.status() != TransactionStatus::Failed {
            return Ok(());
        }
        Err(Error::new(
            SqlState::IN_FAILED_SQL_TRANSACTION,
            "current transaction is aborted, commands ignored until end of transaction block",
        ))
    }

    pub(super) fn commit(&mut self) -> Result<()> {
        self.portals.clear();
        let Some(block) = self.block.take() else {
            return Ok(());
        };
        let result = match Rc::into_inner(block.access) {
            None => Err(Error::internal("a statement outlived its transaction")),
            Some(access) if block.catalog.changes().is_empty() => access.commit(),
            Some(access) => self
                .state
                .engine
                .catalogs
                .commit(access, block.catalog.changes()),
        };
        if result.is_err() {
            self.undo_session_changes(&block.start);
        }
        self.state.sampled.borrow_mut().clear();
        self.state.settings.borrow_mut().commit();
        result
    }

    pub(super) fn rollback(&mut self) {
        self.portals.clear();
        if let Some(block) = self.block.take() {
            self.undo_session_changes(&block.start);
            self.state.settings.borrow_mut().commit();
        }
    }

    pub(super) fn savepoint(&mut self, name: &str) {
        let settings = self.state.settings.borrow().clone();
        let sampled_tables = self.state.sampled.borrow().len();
        let block = self.block();
        let mark = Mark {
            writes: block.access.transaction().savepoint(),
            settings,
            catalog_changes: block.catalog.changes().len(),
            locked_tables: block.locked_tables.len(),
            sampled_tables,
        };
        block.savepoints.push((name.to_owned(), mark));
    }

    pub(super) fn release_savepoint(&mut self, name: &str) -> Result<()> {
        let block = self.block();
        let depth = block.savepoint_named(name)?;
        block.savepoints.truncate(depth);
        for portal in self.portals.values_mut() {
            portal.savepoint_depth = portal.savepoint_depth.min(depth);
        }
        Ok(())
    }

    pub(super) fn rollback_to_savepoint(&mut self, name: &str) -> Result<()> {
        let block = self.block();
        let depth = block.savepoint_named(name)? + 1;
        block.savepoints.truncate(depth);
        block.failed = false;
        self.undo_to(depth);
        Ok(())
    }

    /// Returns to the last of `depth` savepoints, or with none to the start.
    fn undo_to(&mut self, depth: usize) {
        self.portals
            .retain(|_, portal| portal.savepoint_depth < depth);
        let Some(mut block) = self.block.take() else {
            return;
        };
        let mark = block
            .savepoints
            .last()
            .map_or(&block.start, |(_, mark)| mark);
        block.access.transaction().rollback_to(mark.writes);
        block.catalog.truncate(mark.catalog_changes);
        block.locked_tables.truncate(mark.locked_tables);
        self.undo_session_changes(mark);
        self.block = Some(block);
    }

    fn undo_session_changes(&self, mark: &Mark) {
        self.state.settings.borrow_mut().restore(&mark.settings);
        for storage in self.state.sampled.borrow_mut().drain(mark.sampled_tables..) {
            self.state.engine.statistics.forget(storage);
        }
    }

    /// Takes a statement's snapshot, and finds the catalog that goes with it.
    pub(super) fn snapshot(&mut self) -> Result<Context> {
        let (session, settings) = (self.state.clone(), self.settings());
        let block = self.block();
        let first = !block.has_snapshot;
        if first {
            block.isolation = match settings.transaction.isolation {
                IsolationLevel::ReadUncommitted | IsolationLevel::ReadCommitted => {
                    Isolation::ReadCommitted
                }
                IsolationLevel::RepeatableRead => Isolation::RepeatableRead,
                IsolationLevel::Serializable => Isolation::Serializable,
            };
            block.access.transaction().set_isolation(block.isolation)?;
            session.settings.borrow_mut().note_snapshot();
        }
        block.access.lock_timeout.set(settings.lock_timeout);
        let view = block.access.start_statement()?;
        if first || block.isolation == Isolation::ReadCommitted {
            block
                .catalog
                .rebase(session.engine.catalogs.at(&block.access, &view)?);
        }
        block.has_snapshot = true;
        Ok(Context {
            access: block.access.clone(),
            view,
            catalog: block.catalog.current().clone(),
            format: FormatSettings {
                now: block.started,
                ..settings.format.clone()
            },
            isolation: block.isolation,
            started: if first { block.started } else { now() },
            session,
            settings,
        })
    }

    /// Keeps DDL away from tables that the transaction is about to change. The caller takes its snapshot
    /// afterwards, and so sees any DDL that it waited for; an older snapshot must not have missed any.
    pub(super) fn lock_tables(&mut self, tables: &[Arc<Table>]) -> Result<()> {
        let state = self.state.clone();
        let block = self.block();
        for table in tables {
            if block.locked_tables.contains(&table.oid) {
                continue;
            }
            block
                .access
                .lock_timeout
                .set(state.settings.borrow().current().lock_timeout);
            block.access.lock_object(table.oid, TableLock::Shared)?;
            if block.has_snapshot && block.isolation != Isolation::ReadCommitted {
                let latest = state
                    .engine
                    .catalogs
                    .at(&block.access, &block.access.latest_view()?)?;
                require_same_definition(
                    block.catalog.current(),
                    &block.catalog.over(&latest),
                    table.oid,
                )?;
            }
            block.locked_tables.push(table.oid);
        }
        Ok(())
    }
}

pub(crate) fn require_same_definition(seen: &Catalog, latest: &Catalog, oid: Oid) -> Result<()> {
    let version = |catalog: &Catalog| catalog.relation(oid).map(|relation| relation.version());
    if version(seen) == version(latest)
        && seen.namespace(oid).is_some() == latest.namespace(oid).is_some()
    {
        return Ok(());
    }
    Err(Error::new(
        SqlState::SERIALIZATION_FAILURE,
        "could not serialize access due to a concurrent change of a definition",
    ))
}

pub(super) fn now() -> Timestamp {
    let since_epoch = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    Timestamp(Timestamp::UNIX_EPOCH.0 + since_epoch.as_micros() as i64)
}
