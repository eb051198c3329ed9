//! The DDL that reads every row: index builds, table rewrites and the checking of new constraints.
//!
//! The table is locked, so the newest snapshot holds every row that will ever commit without the change.

use std::hash::{DefaultHasher, Hash, Hasher};

use albireo_expr::{Environment, Scope, SubqueryId, VarId};
use albireo_schema::{Index, Table};
use albireo_txn::{Isolation, KeyRange, ReadView};
use albireo_types::{Error, Result, SqlState, Value};

use super::Definer;
use crate::session::Context;
use crate::store::{TableWriter, decode_row, describe_key, index_space, row_space, table_spaces};

impl Definer<'_> {
    /// What is built from the newest rows must also be right for the transaction's older snapshot.
    pub(super) fn require_rows_unchanged(&self, table: &Table) -> Result<()> {
        let Context {
            access,
            view,
            isolation,
            ..
        } = self.context;
        let digest = |view: &ReadView| {
            let mut hasher = DefaultHasher::new();
            access.scan(view, row_space(table), KeyRange::ALL, |key, stored| {
                (key, stored).hash(&mut hasher);
                Ok(())
            })?;
            Ok::<_, Error>(hasher.finish())
        };
        if *isolation == Isolation::ReadCommitted
            || digest(&view.untracked())? == digest(&access.latest_view()?)?
        {
            return Ok(());
        }
        Err(Error::new(
            SqlState::SERIALIZATION_FAILURE,
            format!(
                "could not serialize access due to concurrent changes to \"{}\"",
                table.name
            ),
        ))
    }

    pub(super) fn for_each_row(
        &self,
        table: &Table,
        mut visit: impl FnMut(&mut Vec<Value>) -> Result<()>,
    ) -> Result<()> {
        let access = &self.context.access;
        let mut row = Vec::new();
        access.scan(
            &access.latest_view()?,
            row_space(table),
            KeyRange::ALL,
            |_, stored| {
                decode_row(table, stored, &mut row)?;
                visit(&mut row)
            },
        )
    }

    pub(super) fn build_index(&self, table: &Table, index: &Index) -> Result<()> {
        let access = &self.context.access;
        access
            .transaction()
            .adopt_new_keyspace(index_space(table, index));
        let mut writer = TableWriter::new(self.context, table);
        let cursor = access.cursor(
            &access.latest_view()?,
            row_space(table),
            KeyRange::ALL,
            false,
        );
        access.read_batches(cursor, |rows| {
            let Some(duplicate) = writer.fill_index(index, rows)? else {
                return Ok(());
            };
            let key = describe_key(table, index, &duplicate, &self.context.format);
            Err(self.not_unique(table, &index.name, &key))
        })
    }

    /// Moves the rows of `old` into new storage for `table`, passing each through `adjust`.
    pub(super) fn rewrite(
        &self,
        old: &Table,
        table: &mut Table,
        mut adjust: impl FnMut(&mut [Value]) -> Result<()>,
    ) -> Result<()> {
        self.replace_storage(old, table)?;
        let table = &*table;
        let mut writer = TableWriter::new(self.context, table);
        let copied = self.for_each_row(old, |row| {
            adjust(row)?;
            match writer.null_in_required_column(row) {
                Some(column) => Err(self.contains_nulls(table, column)),
                None => writer.insert(row),
            }
        });
        copied
            .and_then(|()| writer.finish())
            .map_err(|error| match &writer.duplicate {
                Some(duplicate) => self.not_unique(table, &duplicate.index.name, &duplicate.key),
                None => error,
            })
    }

    /// Gives `table` and its indexes empty storage, and discards that of `old`.
    pub(super) fn replace_storage(&self, old: &Table, table: &mut Table) -> Result<()> {
        table_spaces(old).try_for_each(|space| self.discard(space))?;
        table.storage = self.new_storage()?;
        let stores_rows = table.row_index().map(|index| index.oid);
        for index in &mut table.indexes {
            index.storage = if Some(index.oid) == stores_rows {
                table.storage
            } else {
                self.new_storage()?
            };
        }
        self.adopt(table);
        Ok(())
    }

    fn not_unique(&self, table: &Table, index: &str, key: &str) -> Error {
        let message = format!("could not create unique index \"{index}\"");
        let error = Error::new(SqlState::UNIQUE_VIOLATION, message)
            .with_detail(format!("Key {key} is duplicated."))
            .with_constraint(index);
        self.context.about_table(error, table)
    }
}

/// One stored row, for a table's checks. They have no parameters and no subqueries.
pub(super) struct RowScope<'a> {
    context: &'a Context,
    table: &'a Table,
    row: &'a [Value],
}

impl<'a> RowScope<'a> {
    pub fn new(context: &'a Context, table: &'a Table, row: &'a [Value]) -> Self {
        Self {
            context,
            table,
            row,
        }
    }
}

impl Scope for RowScope<'_> {
    fn var(&self, var: VarId) -> &Value {
        &self.row[usize::from(self.table.columns[var.0 as usize].id.0)]
    }

    fn parameter(&self, _: usize) -> &Value {
        &Value::Null
    }

    fn environment(&self) -> &dyn Environment {
        self.context
    }

    fn subquery(&mut self, _: SubqueryId, _: &[Value]) -> Result<Value> {
        Err(Error::internal("a check has a subquery"))
    }
}
