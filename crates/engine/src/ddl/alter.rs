//! ALTER TABLE and TRUNCATE.

use std::sync::Arc;

use albireo_expr::{Expr, Volatility};
use albireo_schema::{Column, ColumnDefault, Definition, Relation, Sequence, Table};
use albireo_sql::{AlterAction, NewCheck, NewColumn, NewIndex, table_rules};
use albireo_txn::TableLock;
use albireo_types::{ColumnId, Error, Result, SqlState, Value};

use super::Definer;
use super::rewrite::RowScope;
use crate::catalog::{Change, Object};
use crate::store::index_space;

/// The column copy repeats a default for each row that lacks it, and sizes its work by the stored rows.
/// So a larger one is stored in the rows, where it is counted.
const MAX_UNSTORED_DEFAULT_BYTES: usize = 256;

impl Definer<'_> {
    pub(super) fn alter_table(&mut self, table: &Table, actions: &[AlterAction]) -> Result<()> {
        self.lock(table.oid, TableLock::Exclusive)?;
        self.require_rows_unchanged(table)?;
        let mut table = table.clone();
        for action in actions {
            match action {
                AlterAction::AddColumn(column) => self.add_column(&mut table, column)?,
                AlterAction::AddIndex(index) => self.add_index(&mut table, index)?,
                AlterAction::AddCheck(check) => self.add_check(&mut table, check)?,
                AlterAction::DropConstraint { name, if_exists } => {
                    self.drop_constraint(&mut table, name, *if_exists)?
                }
                AlterAction::SetNotNull(column, true) => self.set_not_null(&mut table, *column)?,
                AlterAction::SetNotNull(column, false) => drop_not_null(&mut table, *column)?,
                AlterAction::SetDefault(column, default) => {
                    self.set_default(&mut table, *column, default.as_ref())?
                }
                AlterAction::SetOptions(options) => self.set_options(&mut table, options)?,
                AlterAction::Skip(notice) => self.notice(notice),
            }
        }
        self.put_table(&table);
        Ok(())
    }

    /// Stored rows are left alone unless each needs a value of its own, or the value is large.
    fn add_column(&mut self, table: &mut Table, new: &NewColumn) -> Result<()> {
        self.attach_column(table, new)?;
        self.put_table(table);
        let context = self.context_so_far();
        let default = table_rules(table, &context.binding(&[]))?.defaults.pop();
        let default = default.unwrap_or_else(|| Expr::null(new.column.ty));
        let id = new.column.id;
        if default.volatility() == Volatility::Volatile {
            let old = table.clone();
            return self.rewrite(&old, table, |row| {
                row[usize::from(id.0)] = default.eval_constant(&context, &[])?;
                Ok(())
            });
        }
        let value = default.eval_constant(&context, &[])?;
        if value.heap_size() > MAX_UNSTORED_DEFAULT_BYTES {
            let old = table.clone();
            return self.rewrite(&old, table, |row| {
                row[usize::from(id.0)] = value.clone();
                Ok(())
            });
        }
        let column = column_mut(table, id)?;
        column.missing = value;
        if column.not_null && column.missing.is_null() {
            self.set_not_null(table, id)?;
        }
        Ok(())
    }

    pub(super) fn add_index(&mut self, table: &mut Table, new: &NewIndex) -> Result<()> {
        let old = table.clone();
        let position = self.attach_index(table, new)?;
        if table.indexes[position].is_primary() {
            // Rows are stored under their primary key.
            self.rewrite(&old, table, |_| Ok(()))?;
            self.put_table(table);
            return Ok(());
        }
        self.build_index(table, &table.indexes[position])
    }

    fn add_check(&mut self, table: &mut Table, new: &NewCheck) -> Result<()> {
        self.attach_check(table, new)?;
        let context = self.context_so_far();
        let added = table.checks.last().map(|check| &check.name);
        let mut checks = table_rules(table, &context.binding(&[]))?.checks;
        checks.retain(|(name, _)| Some(name) == added);
        self.for_each_row(table, |row| {
            for (name, condition) in &checks {
                if condition.eval(&mut RowScope::new(&context, table, row))? == Value::Bool(false) {
                    let message = format!(
                        "check constraint \"{name}\" of relation \"{}\" is violated by some row",
                        table.name
                    );
                    let error =
                        Error::new(SqlState::CHECK_VIOLATION, message).with_constraint(name);
                    return Err(context.about_table(error, table));
                }
            }
            Ok(())
        })
    }

    fn drop_constraint(&mut self, table: &mut Table, name: &str, if_exists: bool) -> Result<()> {
        if let Some(position) = table.checks.iter().position(|check| check.name == name) {
            table.checks.remove(position);
            return Ok(());
        }
        let position = table
            .indexes
            .iter()
            .position(|index| index.is_constraint() && index.name == name);
        let Some(position) = position else {
            let message = format!(
                "constraint \"{name}\" of relation \"{}\" does not exist",
                table.name
            );
            return self.skip_or_fail(SqlState::UNDEFINED_OBJECT, message, if_exists);
        };
        let old = table.clone();
        let index = table.indexes.remove(position);
        if index.is_primary() {
            self.rewrite(&old, table, |_| Ok(()))?;
        } else {
            self.discard(index_space(table, &index))?;
        }
        self.put_table(table);
        Ok(())
    }

    fn set_not_null(&mut self, table: &mut Table, id: ColumnId) -> Result<()> {
        let column = column_mut(table, id)?;
        column.not_null = true;
        let column = column.clone();
        self.for_each_row(table, |row| match row[usize::from(id.0)] {
            Value::Null => Err(self.contains_nulls(table, &column)),
            _ => Ok(()),
        })
    }

    pub(super) fn contains_nulls(&self, table: &Table, column: &Column) -> Error {
        let message = format!(
            "column \"{}\" of relation \"{}\" contains null values",
            column.name, table.name
        );
        let error = Error::new(SqlState::NOT_NULL_VIOLATION, message).with_column(&column.name);
        self.context.about_table(error, table)
    }

    fn set_default(
        &mut self,
        table: &mut Table,
        id: ColumnId,
        default: Option<&Definition>,
    ) -> Result<()> {
        default
            .map(|definition| self.depend_on(definition))
            .transpose()?;
        require_no_identity(table, id)?;
        column_mut(table, id)?.default = default.cloned().map(ColumnDefault::Expression);
        Ok(())
    }

    pub(super) fn truncate(&mut self, tables: &[Arc<Table>], restart_identity: bool) -> Result<()> {
        for table in tables {
            self.lock(table.oid, TableLock::Exclusive)?;
            // A table that is named twice has changed since it was bound.
            let mut table = Table::clone(self.catalog.table(table.oid).unwrap_or(table));
            self.replace_storage(&table.clone(), &mut table)?;
            self.put_table(&table);
            if restart_identity {
                self.restart_sequences(&table)?;
            }
        }
        Ok(())
    }

    fn restart_sequences(&mut self, table: &Table) -> Result<()> {
        for relation in self.catalog.clone().relations() {
            if let Relation::Sequence(sequence) = relation
                && sequence
                    .owned_by
                    .is_some_and(|(owner, _)| owner == table.oid)
            {
                self.change(Change::Put(Object::Sequence(Arc::new(Sequence {
                    version: sequence.version + 1,
                    // Unique, since a restart that is rolled back may have stored a position.
                    generation: self.new_storage()?.0,
                    ..Sequence::clone(sequence)
                }))));
            }
        }
        Ok(())
    }
}

fn drop_not_null(table: &mut Table, id: ColumnId) -> Result<()> {
    require_no_identity(table, id)?;
    let in_key = table
        .primary_key()
        .is_some_and(|key| key.keys.iter().any(|part| part.column == id));
    let column = column_mut(table, id)?;
    if in_key {
        let message = format!("column \"{}\" is in a primary key", column.name);
        return Err(Error::new(SqlState::INVALID_TABLE_DEFINITION, message));
    }
    column.not_null = false;
    Ok(())
}

fn require_no_identity(table: &Table, id: ColumnId) -> Result<()> {
    match table.column(id) {
        Some(column) if matches!(column.default, Some(ColumnDefault::Identity { .. })) => {
            let message = format!(
                "column \"{}\" of relation \"{}\" is an identity column",
                column.name, table.name
            );
            Err(Error::new(SqlState::SYNTAX_ERROR, message))
        }
        _ => Ok(()),
    }
}

fn column_mut(table: &mut Table, id: ColumnId) -> Result<&mut Column> {
    let column = table.columns.iter_mut().find(|column| column.id == id);
    column.ok_or_else(|| Error::internal("ALTER TABLE names a column that the table lacks"))
}
