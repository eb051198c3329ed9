//! CREATE SCHEMA, TABLE, INDEX, VIEW and SEQUENCE, and the parts that ALTER TABLE adds too.

use std::sync::Arc;

use albireo_schema::{
    Check, ColumnDefault, Definition, Index, IndexPlacement, IndexRole, Namespace, OutputColumn,
    Relation, Sequence, Table, View,
};
use albireo_sql::plan::Query;
use albireo_sql::{CreateTable, NewCheck, NewColumn, NewIndex, NewName, SequenceOptions};
use albireo_txn::TableLock;
use albireo_types::{ColumnId, Error, Oid, Result, SqlState, Value};
use itertools::Itertools;

use super::Definer;
use super::names::has_constraint;
use crate::catalog::{Change, Object};
use crate::executor::{Executor, Outcome};
use crate::session::optimize;
use crate::store::{TableWriter, table_spaces};

impl Definer<'_> {
    pub(super) fn create_schema(&mut self, name: &str, if_not_exists: bool) -> Result<()> {
        if name.starts_with("pg_") {
            let error = Error::new(
                SqlState::RESERVED_NAME,
                format!("unacceptable schema name \"{name}\""),
            );
            return Err(error.with_detail("The prefix \"pg_\" is reserved for system schemas."));
        }
        if self.catalog.namespace_named(name).is_none() {
            self.lock(self.catalog.database.oid, TableLock::Shared)?;
            self.lock_name(0, name)?;
        }
        if self.catalog.namespace_named(name).is_some() {
            let message = format!("schema \"{name}\" already exists");
            return self.skip_or_fail(SqlState::DUPLICATE_SCHEMA, message, if_not_exists);
        }
        self.change(Change::Put(Object::Namespace(Namespace {
            oid: self.new_oid()?,
            name: name.to_owned(),
            owner: self.context.session.role,
        })));
        Ok(())
    }

    pub(super) fn create_table(
        &mut self,
        statement: &CreateTable,
        parameters: &[Value],
    ) -> Result<Option<u64>> {
        let NewName { namespace, name } = &statement.name;
        if !self.claim_name(*namespace, name, statement.if_not_exists)? {
            return Ok(None);
        }
        let mut table = Table {
            oid: self.new_oid()?,
            namespace: *namespace,
            name: name.clone(),
            owner: self.context.session.role,
            version: 0,
            dataspace: self.catalog.database.dataspace,
            storage: self.new_storage()?,
            columns: Vec::new(),
            width: 0,
            indexes: Vec::new(),
            checks: Vec::new(),
            options: statement.options.clone(),
        };
        for column in &statement.columns {
            self.attach_column(&mut table, column)?;
        }
        self.put_table(&table);
        for check in &statement.checks {
            self.attach_check(&mut table, check)?;
        }
        for index in &statement.indexes {
            self.attach_index(&mut table, index)?;
        }
        // Last, so that a mistake in the statement costs no shards.
        table.dataspace = self.dataspace_for(&table)?;
        self.put_table(&table);
        self.adopt(&table);
        let query = statement.query.as_ref();
        query
            .map(|query| self.fill_table(&table, query, parameters))
            .transpose()
    }

    /// Tells the transaction that nobody else can see the table's storage yet.
    pub(super) fn adopt(&self, table: &Table) {
        let mut transaction = self.context.access.transaction();
        table_spaces(table).for_each(|space| transaction.adopt_new_keyspace(space));
    }

    fn fill_table(&mut self, table: &Table, query: &Query, parameters: &[Value]) -> Result<u64> {
        for locked in &query.locked_tables {
            self.lock(locked.oid, TableLock::Shared)?;
        }
        let query = optimize(query, self.context, Some(parameters))?;
        let mut writer = TableWriter::new(self.context, table);
        let executor = Executor::new(self.context, &query, parameters);
        match executor.execute(&mut |row| writer.insert(row))? {
            Outcome::Done(rows) => writer.finish().map(|()| rows),
            Outcome::Restart => {
                self.outdated = true;
                Err(Error::new(
                    SqlState::SERIALIZATION_FAILURE,
                    "could not serialize access due to concurrent update",
                ))
            }
        }
    }

    pub(super) fn attach_column(&mut self, table: &mut Table, new: &NewColumn) -> Result<()> {
        let mut column = new.column.clone();
        if let Some(ColumnDefault::Expression(definition)) = &column.default {
            self.depend_on(definition)?;
        }
        if let Some(generator) = &new.sequence {
            let name = self.choose_name(table, &column.name, "seq")?;
            let owner = Some((table.oid, column.id));
            let sequence =
                self.create_sequence(table.namespace, name, &generator.options, owner)?;
            column.default = Some(match generator.identity_always {
                Some(always) => ColumnDefault::Identity { sequence, always },
                None => ColumnDefault::Serial { sequence },
            });
        }
        table.width = column.id.0 + 1;
        table.columns.push(column);
        Ok(())
    }

    pub(super) fn attach_check(&mut self, table: &mut Table, new: &NewCheck) -> Result<()> {
        self.depend_on(&new.condition)?;
        let name = match &new.name {
            Some(name) => require_new_constraint(table, name)?,
            None => {
                let only_column = new
                    .condition
                    .columns
                    .iter()
                    .map(|(name, _)| name.as_str())
                    .unique()
                    .exactly_one();
                self.choose_name(table, only_column.unwrap_or(""), "check")?
            }
        };
        table.checks.push(Check {
            oid: self.new_oid()?,
            name,
            condition: new.condition.clone(),
        });
        Ok(())
    }

    /// Describes the index; it has no entries yet. Gives its position.
    pub(super) fn attach_index(&mut self, table: &mut Table, new: &NewIndex) -> Result<usize> {
        let primary = new.role == IndexRole::PrimaryKey;
        if primary && table.primary_key().is_some() {
            let message = format!(
                "multiple primary keys for table \"{}\" are not allowed",
                table.name
            );
            return Err(Error::new(SqlState::INVALID_TABLE_DEFINITION, message));
        }
        let index = Index {
            name: self.index_name(table, new)?,
            oid: self.new_oid()?,
            storage: table.storage,
            keys: new.keys.clone(),
            role: new.role,
            nulls_distinct: new.nulls_distinct,
            global: new.global,
        };
        for column in &mut table.columns {
            column.not_null |= primary && new.keys.iter().any(|key| key.column == column.id);
        }
        let position = if primary { 0 } else { table.indexes.len() };
        table.indexes.insert(position, index);
        if table.placement(&table.indexes[position]) != IndexPlacement::Rows {
            table.indexes[position].storage = self.new_storage()?;
        }
        // The name is now taken, for the rest of this statement too.
        self.put_table(table);
        Ok(position)
    }

    fn index_name(&mut self, table: &Table, new: &NewIndex) -> Result<String> {
        if let Some(name) = &new.name {
            self.claim_name(table.namespace, name, false)?;
            return match new.role {
                IndexRole::PrimaryKey | IndexRole::UniqueConstraint => {
                    require_new_constraint(table, name)
                }
                IndexRole::UniqueIndex | IndexRole::Plain => Ok(name.clone()),
            };
        }
        let columns = new.keys.iter().filter_map(|key| table.column(key.column));
        let columns = columns.map(|column| &column.name).join("_");
        match new.role {
            IndexRole::PrimaryKey => self.choose_name(table, "", "pkey"),
            IndexRole::UniqueConstraint => self.choose_name(table, &columns, "key"),
            IndexRole::UniqueIndex | IndexRole::Plain => self.choose_name(table, &columns, "idx"),
        }
    }

    pub(super) fn create_index(
        &mut self,
        table: &Table,
        new: &NewIndex,
        if_not_exists: bool,
    ) -> Result<()> {
        if let Some(name) = &new.name
            && !self.claim_name(table.namespace, name, if_not_exists)?
        {
            return Ok(());
        }
        self.lock(table.oid, TableLock::Exclusive)?;
        self.require_rows_unchanged(table)?;
        self.add_index(&mut table.clone(), new)
    }

    pub(super) fn create_sequence(
        &mut self,
        namespace: Oid,
        name: String,
        options: &SequenceOptions,
        owned_by: Option<(Oid, ColumnId)>,
    ) -> Result<Oid> {
        let oid = self.new_oid()?;
        self.change(Change::Put(Object::Sequence(Arc::new(Sequence {
            oid,
            namespace,
            name,
            owner: self.context.session.role,
            version: 1,
            ty: options.ty,
            start: options.start,
            increment: options.increment,
            min: options.min,
            max: options.max,
            cycle: options.cycle,
            generation: 0,
            owned_by,
        }))));
        Ok(oid)
    }

    pub(super) fn create_view(
        &mut self,
        name: &NewName,
        columns: &[OutputColumn],
        query: &Definition,
        or_replace: bool,
    ) -> Result<()> {
        self.depend_on(query)?;
        let (oid, version) = if or_replace && !self.is_free(name.namespace, &name.name)? {
            let replaced = self.replaced_view(name, columns, query)?;
            (replaced.oid, replaced.version + 1)
        } else {
            self.claim_name(name.namespace, &name.name, false)?;
            (self.new_oid()?, 1)
        };
        self.change(Change::Put(Object::View(Arc::new(View {
            oid,
            namespace: name.namespace,
            name: name.name.clone(),
            owner: self.context.session.role,
            version,
            columns: columns.to_vec(),
            query: query.clone(),
        }))));
        Ok(())
    }

    /// What depends on a view relies on its columns, so a replacement may only add more.
    fn replaced_view(
        &mut self,
        name: &NewName,
        columns: &[OutputColumn],
        query: &Definition,
    ) -> Result<Arc<View>> {
        let Some(Relation::View(view)) = self
            .catalog
            .relation_in(name.namespace, &name.name)
            .cloned()
        else {
            return Err(Error::new(
                SqlState::WRONG_OBJECT_TYPE,
                format!("\"{}\" is not a view", name.name),
            ));
        };
        self.lock(view.oid, TableLock::Exclusive)?;
        let changed = view
            .columns
            .iter()
            .zip(columns)
            .find(|(old, new)| old != new);
        let message = match changed {
            _ if columns.len() < view.columns.len() => "cannot drop columns from view".to_owned(),
            Some((old, new)) if old.name != new.name => {
                format!(
                    "cannot change name of view column \"{}\" to \"{}\"",
                    old.name, new.name
                )
            }
            Some((old, new)) => {
                format!(
                    "cannot change data type of view column \"{}\" from {} to {}",
                    old.name, old.ty, new.ty
                )
            }
            None if self.reaches(query, view.oid) => {
                let message = format!(
                    "infinite recursion detected in rules for relation \"{}\"",
                    view.name
                );
                return Err(Error::new(SqlState::INVALID_OBJECT_DEFINITION, message));
            }
            None => return Ok(view),
        };
        Err(Error::new(SqlState::INVALID_TABLE_DEFINITION, message))
    }

    /// Whether a query reads a view, directly or through others.
    fn reaches(&self, query: &Definition, view: Oid) -> bool {
        let mut seen = hashbrown::HashSet::new();
        let mut unvisited = vec![query];
        while let Some(query) = unvisited.pop() {
            for used in &query.relations {
                if let Some(Relation::View(inner)) = self.catalog.relation(used.oid)
                    && seen.insert(used.oid)
                {
                    unvisited.push(&inner.query);
                }
            }
        }
        seen.contains(&view)
    }
}

fn require_new_constraint(table: &Table, name: &str) -> Result<String> {
    if has_constraint(table, name) {
        let message = format!(
            "constraint \"{name}\" for relation \"{}\" already exists",
            table.name
        );
        return Err(Error::new(SqlState::DUPLICATE_OBJECT, message));
    }
    Ok(name.to_owned())
}
