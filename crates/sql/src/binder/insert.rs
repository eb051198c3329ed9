//! `INSERT`, with `ON CONFLICT`.

use std::sync::Arc;

use albireo_expr::{Expr, VarId};
use albireo_schema::{self as schema, ColumnDefault, Index, Table};
use albireo_types::{ColumnId, Result};
use hashbrown::{HashMap, HashSet};

use super::catalog::named_columns;
use super::coerce::Operand;
use super::modify::{always_generated, generated_always};
use super::scope::{Clause, Level};
use super::{Binder, Rows};
use crate::parser::syntax::{self, Arbiter, Body, Overriding, Query};
use crate::plan::{ConflictUpdate, Insert, OnConflict, Op, Plan};
use crate::position::{Locate, bail, error};

/// The columns that a statement lists, or else all, with what it says about them.
struct Destination<'a> {
    columns: Vec<&'a schema::Column>,
    insert: &'a syntax::Insert,
    /// Each default is bound once, however many rows ask for it.
    defaults: HashMap<ColumnId, Operand>,
}

impl Binder<'_> {
    pub(super) fn insert(&mut self, insert: &syntax::Insert) -> Result<Rows> {
        let table = self.changed_table(&insert.table.name)?;
        let columns = named_columns(table, &insert.columns)?;
        let mut destination = Destination {
            columns,
            insert,
            defaults: HashMap::new(),
        };
        let (input, given) = match &insert.source {
            Some(source) => self.scoped(Level::default(), |binder| {
                binder.inserted_rows(source, &mut destination)
            })?,
            None => (Plan::default(), Vec::new()),
        };
        let given = destination
            .columns
            .iter()
            .map(|column| column.id)
            .zip(given);
        let mut node = self.insert_node(table, input, given.collect())?;
        let label = insert.table.label();
        if let Some(on_conflict) = &insert.on_conflict {
            node.on_conflict = Some(self.on_conflict(on_conflict, table, label)?);
        }
        let level = Level::new(
            vec![self.table_item(table, label, &node.new.vars)],
            Clause::Returning,
        );
        self.scoped(level, |binder| {
            if node
                .on_conflict
                .as_ref()
                .is_none_or(|conflict| conflict.update.is_none())
            {
                binder.offer_version("old", table, None);
            }
            binder.offer_version("new", table, Some(&node.new.vars));
            binder.returning(
                Plan::new(Op::Insert(Box::new(node))),
                insert.returning.as_deref(),
            )
        })
    }

    /// Columns without a given value take their defaults.
    pub(super) fn insert_node(
        &mut self,
        table: &Arc<Table>,
        input: Plan,
        mut given: HashMap<ColumnId, Expr>,
    ) -> Result<Insert> {
        let values = self.each(&table.columns, |binder, column| {
            given
                .remove(&column.id)
                .map_or_else(|| binder.default_value(column), Ok)
        })?;
        Ok(Insert {
            table: table.clone(),
            input,
            values,
            new: self.new_row(table)?,
            on_conflict: None,
        })
    }

    /// The input, and over it a value for each of the leading destination columns.
    fn inserted_rows(
        &mut self,
        source: &Query,
        destination: &mut Destination,
    ) -> Result<(Plan, Vec<Expr>)> {
        let rows = match &source.body {
            Body::Values(rows) if source.with.is_none() && !source.has_trailing_clauses() => rows,
            _ => {
                let Rows { plan, columns } = self.query(source)?;
                let values = columns
                    .into_iter()
                    .map(|column| Some((column.expr, column.at)))
                    .collect();
                return Ok((plan, self.inserted_row(values, destination)?));
            }
        };
        // Here each value is converted to its column's type, and not to one that its rows have in common.
        self.level().clause = if rows.len() == 1 {
            Clause::InsertRow
        } else {
            Clause::Values
        };
        let mut rows = self.value_rows(rows, |binder, row| {
            let values = binder.values_or_defaults(row)?;
            binder.inserted_row(values, destination)
        })?;
        if !self.level().set_calls.is_empty() {
            return Ok((self.expand_all(Plan::default()), rows.remove(0)));
        }
        let columns = destination.columns.iter().take(rows[0].len());
        let vars: Vec<VarId> = columns
            .map(|column| self.new_var(&column.name, column.ty))
            .collect();
        let values = vars.iter().map(|var| self.read(*var)).collect();
        Ok((Plan::new(Op::Values { vars, rows }), values))
    }

    fn inserted_row(
        &mut self,
        values: Vec<Option<Operand>>,
        destination: &mut Destination,
    ) -> Result<Vec<Expr>> {
        let Destination {
            columns,
            insert,
            defaults,
        } = destination;
        if let Some(extra) = values.get(columns.len()) {
            let at = extra.as_ref().map_or(insert.table.name.at, |(_, at)| *at);
            bail!(
                SYNTAX_ERROR,
                at,
                "INSERT has more expressions than target columns"
            );
        }
        if let Some(name) = insert.columns.get(values.len()) {
            bail!(
                SYNTAX_ERROR,
                name.at,
                "INSERT has more target columns than expressions"
            );
        }
        self.each(
            values.into_iter().zip(columns.iter()),
            |binder, (value, column)| {
                let is_identity = matches!(column.default, Some(ColumnDefault::Identity { .. }));
                if let Some(value) = value {
                    let value = binder.assign(value, column)?;
                    match insert.overriding {
                        None if always_generated(column) => {
                            let message = format!(
                                "cannot insert a non-DEFAULT value into column \"{}\"",
                                column.name
                            );
                            return Err(generated_always(message, column)
                                .with_hint("Use OVERRIDING SYSTEM VALUE to override."));
                        }
                        Some(Overriding::User) if is_identity => {}
                        _ => return Ok(value),
                    }
                }
                if !defaults.contains_key(&column.id) {
                    defaults.insert(
                        column.id,
                        (binder.default_value(column)?, insert.table.name.at),
                    );
                }
                Ok(binder.duplicate(&defaults[&column.id])?.0)
            },
        )
    }

    fn on_conflict(
        &mut self,
        syntax: &syntax::OnConflict,
        table: &Arc<Table>,
        label: &str,
    ) -> Result<OnConflict> {
        if syntax.arbiter.is_none() && syntax.update.is_some() {
            return Err(error!(
                SYNTAX_ERROR,
                "ON CONFLICT DO UPDATE requires inference specification or constraint name"
            )
            .with_hint("For example, ON CONFLICT (column_name)."));
        }
        let arbiters = arbiters(syntax.arbiter.as_ref(), table)?;
        let existing = self.row_vars(table, label);
        let level = Level::new(
            vec![self.table_item(table, label, &existing)],
            Clause::Where,
        );
        self.scoped(level, |binder| {
            // No index is partial, so any predicate is implied. It must only be valid.
            if let Some(Arbiter::Columns { predicate, .. }) = &syntax.arbiter {
                binder.where_clause(predicate.as_ref())?;
            }
            let Some((assignments, condition)) = &syntax.update else {
                return Ok(OnConflict {
                    arbiters,
                    update: None,
                });
            };
            let excluded = binder.row_vars(table, "excluded");
            let item = binder.table_item(table, "excluded", &excluded);
            binder.level().items.push(item);
            let assignments = binder.assignments(table, assignments)?;
            let condition = binder.where_clause(condition.as_ref())?;
            Ok(OnConflict {
                arbiters,
                update: Some(ConflictUpdate {
                    existing,
                    excluded,
                    assignments,
                    condition,
                }),
            })
        })
    }
}

fn arbiters(arbiter: Option<&Arbiter>, table: &Table) -> Result<Vec<usize>> {
    let matching = |test: &dyn Fn(&Index) -> bool| -> Vec<usize> {
        let indexes = table.indexes.iter().enumerate();
        indexes
            .filter(|(_, index)| index.is_unique() && test(index))
            .map(|(position, _)| position)
            .collect()
    };
    let found = match arbiter {
        None => return Ok(matching(&|_| true)),
        Some(Arbiter::Constraint(name)) => {
            let found = matching(&|index| index.is_constraint() && index.name == name.text);
            if table.checks.iter().any(|check| check.name == name.text) {
                bail!(
                    WRONG_OBJECT_TYPE,
                    "constraint in ON CONFLICT clause has no associated index"
                );
            }
            if found.is_empty() {
                bail!(
                    UNDEFINED_OBJECT,
                    "constraint \"{}\" for table \"{}\" does not exist",
                    name.text,
                    table.name
                );
            }
            found
        }
        Some(Arbiter::Columns { columns, .. }) => {
            let ids = columns.iter().map(|name| {
                let column = table.column_named(&name.text).map(|column| column.id);
                column.ok_or_else(|| {
                    error!(UNDEFINED_COLUMN, "column \"{}\" does not exist", name.text).at(name.at)
                })
            });
            let ids: HashSet<_> = ids.collect::<Result<_>>()?;
            matching(&|index| {
                index
                    .keys
                    .iter()
                    .map(|key| key.column)
                    .collect::<HashSet<_>>()
                    == ids
            })
        }
    };
    if found.is_empty() {
        bail!(
            INVALID_COLUMN_REFERENCE,
            "there is no unique or exclusion constraint matching the ON CONFLICT specification"
        );
    }
    Ok(found)
}
