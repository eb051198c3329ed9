//! A session's transaction: its beginning and end, savepoints and snapshots.

use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use albireo_schema::{Catalog, Relation};
use albireo_sql::IsolationLevel;
use albireo_txn::{Isolation, Locking, ReadView, Savepoint};
use albireo_types::{Error, FormatSettings, Oid, Result, SqlState, Timestamp};

use super::{Context, Session, SettingsState};
use crate::catalog::{Change, Object, PendingCatalog};
use crate::client::TransactionStatus;
use crate::fiber;
use crate::statistics::Observations;
use crate::store::Access;

/// How long a committed transaction waits to tell other nodes of the statistics that it changed.
const SHARING_LIMIT: Duration = Duration::from_secs(1);

/// A kept view also stands for the catalog, in which a name may come to mean another table. The commit that could
/// cause that outwaits every kept view.
const KEPT_VIEW_LIFE: Duration = Duration::from_millis(50);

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
    /// The view of a statement that wrote.
    pub kept_view: Option<ReadView>,
    /// No later than the latest snapshot, if that may be kept.
    snapshot_asked: Option<Instant>,
    pub started: Timestamp,
    pub catalog: PendingCatalog,
    start: Mark,
    savepoints: Vec<(String, Mark)>,
}

/// A state of the transaction that it can return to.
struct Mark {
    writes: Savepoint,
    settings: SettingsState,
    catalog_changes: usize,
    observations: Observations,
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
                observations: Observations::default(),
            };
            Block {
                explicit: false,
                failed: false,
                shared: false,
                access: Rc::new(access),
                isolation,
                has_snapshot: false,
                kept_view: None,
                snapshot_asked: None,
                started: now(),
                catalog: PendingCatalog::new(state.engine.catalogs.newest()),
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
                .commit_with_catalog(access, block.catalog.changes()),
        };
        if result.is_err() {
            self.undo_session_changes(&block.start);
        } else if self.may_hide_a_table(block.catalog.changes()) {
            fiber::wait(tokio::time::sleep(2 * KEPT_VIEW_LIFE));
        }
        self.state.settings.borrow_mut().commit();
        self.record_observations();
        result
    }

    /// Whether a committed relation has the name of a table in another schema, which may follow it in a search path.
    fn may_hide_a_table(&self, changes: &[Change]) -> bool {
        let engine = &self.state.engine;
        if changes.is_empty() || engine.database.master().members().len() == 1 {
            return false;
        }
        let catalog = engine.catalogs.newest();
        changes.iter().any(|change| {
            let (own, name) = match change {
                Change::Put(Object::Table(table)) => (table.namespace, &table.name),
                Change::Put(Object::View(view)) => (view.namespace, &view.name),
                Change::Put(Object::Sequence(sequence)) => (sequence.namespace, &sequence.name),
                _ => return false,
            };
            let mut others = catalog.namespaces().filter(|other| other.oid != own);
            others.any(|other| {
                matches!(
                    catalog.relation_in(other.oid, name),
                    Some(Relation::Table(_))
                )
            })
        })
    }

    /// A report that follows a load should not be planned for an empty table, whichever node it goes to.
    fn record_observations(&self) {
        let engine = &self.state.engine;
        if engine.statistics.record(self.state.observations.take()) {
            let access = Access::brief(&engine.database, SHARING_LIMIT);
            if let Err(error) = engine.statistics.share(access, &engine.catalogs) {
                tracing::debug!(%error, "statistics will be shared in the background");
            }
        }
    }

    /// Returns once its locks are free.
    pub(super) fn rollback(&mut self) {
        self.portals.clear();
        if let Some(block) = &self.block {
            block.access.roll_back();
        }
        self.abandon();
    }

    /// Rolls back without waiting, and so needs no fiber.
    pub(super) fn abandon(&mut self) {
        self.portals.clear();
        if let Some(block) = self.block.take() {
            self.undo_session_changes(&block.start);
            self.state.settings.borrow_mut().commit();
        }
    }

    pub(super) fn savepoint(&mut self, name: &str) {
        let settings = self.state.settings.borrow().clone();
        let observations = self.state.observations.borrow().clone();
        let block = self.block();
        let mark = Mark {
            writes: block.access.transaction().savepoint(),
            settings,
            catalog_changes: block.catalog.changes().len(),
            observations,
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
        block.access.roll_back_to(mark.writes);
        block.catalog.truncate(mark.catalog_changes);
        self.undo_session_changes(mark);
        self.block = Some(block);
    }

    fn undo_session_changes(&self, mark: &Mark) {
        self.state.settings.borrow_mut().restore(&mark.settings);
        self.state.observations.replace(mark.observations.clone());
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
        let may_keep = block.isolation == Isolation::ReadCommitted
            && !session.engine.database.master().is_leader();
        (block.kept_view, block.snapshot_asked) = (None, may_keep.then(Instant::now));
        let view = block.access.start_statement()?;
        if first || block.isolation == Isolation::ReadCommitted {
            block
                .catalog
                .rebase(session.engine.catalog_at(&block.access, &view)?);
        }
        block.has_snapshot = true;
        let started = if first { block.started } else { now() };
        Ok(self.context(view, false, started))
    }

    /// Under READ COMMITTED each statement asks the master for a snapshot, which on most nodes is a round
    /// trip. One that depends only on rows that it locks, or has written, can do without.
    pub(super) fn keep_view(&mut self, context: &Context) {
        let block = self.block();
        if block.snapshot_asked.is_some() && !context.has_old_view {
            block.kept_view = Some(context.view.clone());
        }
    }

    /// Starts a statement at the snapshot that was kept, if that is recent.
    pub(super) fn kept_snapshot(&mut self) -> Option<Context> {
        let is_pessimistic = self.settings().locking == Locking::Pessimistic;
        let block = self.block();
        let is_recent = block.snapshot_asked?.elapsed() < KEPT_VIEW_LIFE;
        let view = block
            .kept_view
            .as_ref()
            .filter(|_| is_pessimistic && is_recent)?;
        let view = block.access.transaction().start_step(view);
        Some(self.context(view, true, now()))
    }

    fn context(&mut self, view: ReadView, has_old_view: bool, started: Timestamp) -> Context {
        let (session, settings) = (self.state.clone(), self.settings());
        let block = self.block();
        block.access.lock_timeout.set(settings.lock_timeout);
        block.access.transaction().set_lock_mode(settings.locking);
        Context {
            access: block.access.clone(),
            view,
            has_old_view,
            catalog: block.catalog.current().clone(),
            format: FormatSettings {
                now: block.started,
                ..settings.format.clone()
            },
            isolation: block.isolation,
            started,
            session,
            settings,
        }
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
