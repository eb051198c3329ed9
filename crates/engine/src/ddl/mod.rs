//! Statements that change the catalog.
//!
//! Each locks what it changes exclusively, and what it comes to depend on in shared mode. A writer locks
//! its table only at one of the table's shards, so a change to a table also locks all of those. After
//! every wait a statement looks at the newest catalog: if a locked object is no longer what it was bound
//! against, it starts over.

mod alter;
mod create;
mod drop;
mod names;
mod placement;
mod rewrite;

use std::sync::Arc;

use albireo_schema::{Catalog, Definition, Table};
use albireo_sql::Ddl;
use albireo_txn::{Isolation, Keyspace, Locking, TableLock};
use albireo_types::{Error, Oid, Result, SqlState, StorageId, Value};

use crate::catalog::{Change, Key, Object, PendingCatalog, SPACE, encode};
use crate::client::CommandTag;
use crate::session::{Context, require_same_definition};

pub(crate) struct Done {
    pub tag: CommandTag,
    pub changes: Vec<Change>,
    pub notices: Vec<Error>,
}

struct Definer<'a> {
    context: &'a Context,
    pending: &'a PendingCatalog,
    committed: Arc<Catalog>,
    /// The newest committed catalog, with the transaction's changes and this statement's on top.
    catalog: Arc<Catalog>,
    changes: Vec<Change>,
    notices: Vec<Error>,
    /// Whether the error being returned only means that the statement must start over.
    outdated: bool,
}

/// `None` if the statement must be undone and bound again.
pub(crate) fn run(
    context: &Context,
    pending: &PendingCatalog,
    statement: &Ddl,
    parameters: &[Value],
) -> Result<Option<Done>> {
    let name = command_name(statement);
    context.require_writable(name)?;
    context
        .access
        .transaction()
        .set_lock_mode(Locking::Pessimistic);
    let committed = context.engine().latest_catalog(&context.access)?;
    let mut definer = Definer {
        context,
        pending,
        catalog: pending.over(&committed),
        committed,
        changes: Vec::new(),
        notices: Vec::new(),
        outdated: false,
    };
    match definer.execute(statement, parameters) {
        Ok(rows) => Ok(Some(Done {
            tag: rows.map_or(CommandTag::Plain(name), |rows| {
                CommandTag::Counted("SELECT", rows)
            }),
            changes: definer.changes,
            notices: definer.notices,
        })),
        Err(_) if definer.outdated && context.isolation == Isolation::ReadCommitted => Ok(None),
        Err(error) => Err(error),
    }
}

fn command_name(statement: &Ddl) -> &'static str {
    match statement {
        Ddl::CreateSchema { .. } => "CREATE SCHEMA",
        Ddl::CreateTable(table) if table.with_no_data => "CREATE TABLE AS",
        Ddl::CreateTable(_) => "CREATE TABLE",
        Ddl::CreateIndex { .. } => "CREATE INDEX",
        Ddl::CreateView { .. } => "CREATE VIEW",
        Ddl::CreateSequence { .. } => "CREATE SEQUENCE",
        Ddl::AlterTable { .. } => "ALTER TABLE",
        Ddl::DropSchemas { .. } => "DROP SCHEMA",
        Ddl::Truncate { .. } => "TRUNCATE TABLE",
        Ddl::DropRelations { tag, .. } | Ddl::Skip { tag, .. } => tag,
    }
}

impl Definer<'_> {
    /// Gives the number of rows that CREATE TABLE AS stored.
    fn execute(&mut self, statement: &Ddl, parameters: &[Value]) -> Result<Option<u64>> {
        match statement {
            Ddl::CreateTable(table) => return self.create_table(table, parameters),
            Ddl::CreateSchema {
                name,
                if_not_exists,
            } => self.create_schema(name, *if_not_exists)?,
            Ddl::CreateIndex {
                table,
                index,
                if_not_exists,
            } => self.create_index(table, index, *if_not_exists)?,
            Ddl::CreateView {
                name,
                columns,
                query,
                or_replace,
            } => self.create_view(name, columns, query, *or_replace)?,
            Ddl::CreateSequence {
                name,
                options,
                if_not_exists,
            } => {
                if self.claim_name(name.namespace, &name.name, *if_not_exists)? {
                    self.create_sequence(name.namespace, name.name.clone(), options, None)?;
                }
            }
            Ddl::AlterTable { table, actions } => self.alter_table(table, actions)?,
            Ddl::DropRelations {
                relations,
                cascade,
                skipped,
                ..
            } => {
                skipped.iter().for_each(|notice| self.notice(notice));
                self.drop_relations(relations, *cascade)?;
            }
            Ddl::DropSchemas {
                namespaces,
                cascade,
                skipped,
            } => {
                skipped.iter().for_each(|notice| self.notice(notice));
                self.drop_schemas(namespaces, *cascade)?;
            }
            Ddl::Truncate {
                tables,
                restart_identity,
            } => self.truncate(tables, *restart_identity)?,
            Ddl::Skip { notice, .. } => self.notice(notice),
        }
        Ok(None)
    }

    /// Locks a relation or schema, and checks that it is still as the statement's snapshot has it.
    fn lock(&mut self, oid: Oid, mode: TableLock) -> Result<()> {
        // Writers first, since one of them may be about to change the table too.
        if mode == TableLock::Exclusive
            && let Some(table) = self.committed.table(oid)
        {
            self.context.access.exclude_writers(table)?;
        }
        self.context.access.lock_object(oid, mode)?;
        self.refresh()?;
        let latest = self.pending.over(&self.committed);
        require_same_definition(&self.context.catalog, &latest, oid)
            .inspect_err(|_| self.outdated = true)
    }

    /// Keeps the relations that a stored definition names from being dropped meanwhile.
    fn depend_on(&mut self, definition: &Definition) -> Result<()> {
        let mut relations = definition.relations.iter();
        relations.try_for_each(|relation| self.lock(relation.oid, TableLock::Shared))
    }

    fn refresh(&mut self) -> Result<()> {
        let committed = self.context.engine().latest_catalog(&self.context.access)?;
        if !Arc::ptr_eq(&committed, &self.committed) {
            self.catalog = self.pending.over(&committed);
            self.committed = committed;
            for change in &self.changes {
                change.apply(Arc::make_mut(&mut self.catalog));
            }
        }
        Ok(())
    }

    fn change(&mut self, change: Change) {
        change.apply(Arc::make_mut(&mut self.catalog));
        self.changes.push(change);
    }

    fn put_table(&mut self, table: &Table) {
        let table = Table {
            version: table.version + 1,
            ..table.clone()
        };
        self.change(Change::Put(Object::Table(Arc::new(table))));
    }

    /// The statement's context, seeing the definitions that it has made so far.
    fn context_so_far(&self) -> Context {
        Context {
            catalog: self.catalog.clone(),
            ..self.context.clone()
        }
    }

    fn notice(&mut self, message: &str) {
        self.notices
            .push(Error::new(SqlState::SUCCESSFUL_COMPLETION, message));
    }

    fn new_oid(&self) -> Result<Oid> {
        let oid = self
            .context
            .engine()
            .oids
            .next(&self.context.access)?
            .try_into();
        oid.map_err(|_| {
            Error::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                "all object identifiers are used up",
            )
        })
    }

    fn new_storage(&self) -> Result<StorageId> {
        self.context
            .engine()
            .storage_ids
            .next(&self.context.access)
            .map(StorageId)
    }

    /// Older snapshots may still read it, so it is freed in the background.
    fn discard(&self, space: Keyspace) -> Result<()> {
        let key = Key::Dropped(space.storage).bytes();
        self.context.access.put(SPACE, &key, &encode(&space)?)
    }
}
