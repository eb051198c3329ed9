//! `UPDATE`, `DELETE`, and the `SET` and `RETURNING` clauses that `INSERT` shares with them.

use std::sync::Arc;

use albireo_expr::{Expr, VarId};
use albireo_schema::{self as schema, ColumnDefault, Table};
use albireo_types::{ColumnId, Error, Result};

use super::catalog::named_column;
use super::coerce::Operand;
use super::scope::{Clause, Item, Level, is_system_column};
use super::{Binder, Column, Rows, filter};
use crate::parser::syntax::{self, Assignment, ExprKind, FromItem, Name, TargetTable};
use crate::plan::{Delete, Op, Plan, Target, Update};
use crate::position::{Position, bail, error};

pub(super) fn always_generated(column: &schema::Column) -> bool {
    matches!(
        column.default,
        Some(ColumnDefault::Identity { always: true, .. })
    )
}

pub(super) fn generated_always(message: String, column: &schema::Column) -> Error {
    let detail = format!(
        "Column \"{}\" is an identity column defined as GENERATED ALWAYS.",
        column.name
    );
    error!(GENERATED_ALWAYS, "{message}").with_detail(detail)
}

impl TargetTable {
    pub(super) fn label(&self) -> &str {
        self.alias
            .as_ref()
            .map_or(&self.name.name, |alias| &alias.text)
    }
}

impl Binder<'_> {
    /// The rows to change, with the table as the level's first item.
    fn changed_rows(
        &mut self,
        table: &TargetTable,
        from: &[FromItem],
        condition: Option<&syntax::Expr>,
    ) -> Result<(Plan, Target)> {
        let (label, table) = (table.label(), self.changed_table(&table.name)?);
        let (scan, columns, key) = self.scan(table, label, true);
        let key = key.ok_or_else(|| Error::internal("a keyed scan has no key"))?;
        let item = Item {
            is_target: true,
            ..self.table_item(table, label, &columns)
        };
        self.level().items.push(item);
        let plan = self.join_list(Some(scan), from)?;
        Ok((
            filter(plan, self.where_clause(condition)?),
            Target {
                table: table.clone(),
                key,
                columns,
            },
        ))
    }

    pub(super) fn update(&mut self, update: &syntax::Update) -> Result<Rows> {
        self.scoped(Level::default(), |binder| {
            let (input, target) =
                binder.changed_rows(&update.table, &update.from, update.filter.as_ref())?;
            let assignments = binder.assignments(&target.table, &update.assignments)?;
            let new = binder.new_row(&target.table)?;
            binder.level().items[0] =
                binder.table_item(&target.table, update.table.label(), &new.vars);
            binder.offer_version("old", &target.table, Some(&target.columns));
            binder.offer_version("new", &target.table, Some(&new.vars));
            let plan = Plan::new(Op::Update(Box::new(Update {
                input,
                target,
                assignments,
                new,
            })));
            binder.returning(plan, update.returning.as_deref())
        })
    }

    pub(super) fn delete(&mut self, delete: &syntax::Delete) -> Result<Rows> {
        self.scoped(Level::default(), |binder| {
            let (input, target) =
                binder.changed_rows(&delete.table, &delete.using, delete.filter.as_ref())?;
            binder.offer_version("old", &target.table, Some(&target.columns));
            binder.offer_version("new", &target.table, None);
            let plan = Plan::new(Op::Delete(Box::new(Delete { input, target })));
            binder.returning(plan, delete.returning.as_deref())
        })
    }

    /// Lets `RETURNING` read `old.x` or `new.x`, unless a table has that name. No variables mean nulls.
    pub(super) fn offer_version(&mut self, name: &str, table: &Arc<Table>, vars: Option<&[VarId]>) {
        let mut items = self.levels.iter().flat_map(|level| &level.items);
        if items.any(|item| item.name.as_deref() == Some(name)) {
            return;
        }
        let columns = table.columns.iter().enumerate().map(|(position, column)| {
            let value = vars.map_or(Expr::null(column.ty), |vars| self.read(vars[position]));
            Column::new(&column.name, value, Position::default())
        });
        let item = Item::qualified_only(name, columns.collect());
        self.level().items.push(item);
    }

    /// No columns stand for no `RETURNING`.
    pub(super) fn returning(
        &mut self,
        plan: Plan,
        list: Option<&[syntax::Target]>,
    ) -> Result<Rows> {
        let Some(list) = list else {
            return Ok(Rows {
                plan,
                columns: Vec::new(),
            });
        };
        let columns = self.targets(list, Clause::Returning)?.columns;
        if columns.is_empty() {
            bail!(SYNTAX_ERROR, "RETURNING must have at least one column");
        }
        let (plan, columns) = self.materialize(Rows { plan, columns })?;
        Ok(Rows {
            plan,
            columns: columns.into_iter().map(|(_, column)| column).collect(),
        })
    }

    /// A list of values in which `None` is `DEFAULT`.
    pub(super) fn values_or_defaults(
        &mut self,
        items: &[syntax::Expr],
    ) -> Result<Vec<Option<Operand>>> {
        let mut values = Vec::with_capacity(items.len());
        for item in items {
            match item.kind {
                ExprKind::Default => values.push(None),
                ExprKind::Star(_) => values.extend(
                    self.fields(std::slice::from_ref(item))?
                        .into_iter()
                        .map(Some),
                ),
                _ => values.push(Some(self.operand(item)?)),
            }
        }
        Ok(values)
    }

    pub(super) fn assignments(
        &mut self,
        table: &Table,
        list: &[Assignment],
    ) -> Result<Vec<(ColumnId, Expr)>> {
        let mut assignments: Vec<(ColumnId, Expr)> = Vec::new();
        for assignment in list {
            let (names, values) =
                self.in_clause(Clause::Update, |binder| binder.assigned_values(assignment))?;
            for (name, value) in names.iter().zip(values) {
                if is_system_column(&name.text) {
                    bail!(
                        FEATURE_NOT_SUPPORTED,
                        name.at,
                        "cannot assign to system column \"{}\"",
                        name.text
                    );
                }
                let column = named_column(table, name)?;
                let value = match value {
                    None => self.default_value(column)?,
                    Some(_) if always_generated(column) => {
                        return Err(generated_always(
                            format!("column \"{}\" can only be updated to DEFAULT", column.name),
                            column,
                        ));
                    }
                    Some(value) => self.assign(value, column)?,
                };
                if assignments
                    .iter()
                    .any(|(assigned, _)| *assigned == column.id)
                {
                    bail!(
                        SYNTAX_ERROR,
                        "multiple assignments to same column \"{}\"",
                        column.name
                    );
                }
                assignments.push((column.id, value));
            }
        }
        Ok(assignments)
    }

    fn assigned_values<'s>(
        &mut self,
        assignment: &'s Assignment,
    ) -> Result<(&'s [Name], Vec<Option<Operand>>)> {
        let (names, value) = match assignment {
            Assignment::Column(name, value) => {
                let value = (value.kind != ExprKind::Default)
                    .then(|| self.operand(value))
                    .transpose()?;
                return Ok((std::slice::from_ref(name), vec![value]));
            }
            Assignment::Columns(names, value) => (names, value),
        };
        let values = match &value.kind {
            ExprKind::Row(items) => self.values_or_defaults(items)?,
            ExprKind::Subquery(query) => self
                .row_subquery(query, names.len(), value.at)?
                .into_iter()
                .map(Some)
                .collect(),
            _ => bail!(
                FEATURE_NOT_SUPPORTED,
                value.start(),
                "source for a multiple-column UPDATE item must be a sub-SELECT or ROW() expression"
            ),
        };
        if values.len() != names.len() {
            bail!(
                SYNTAX_ERROR,
                value.at,
                "number of columns does not match number of values"
            );
        }
        Ok((names, values))
    }
}
