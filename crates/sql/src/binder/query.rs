//! Queries as a whole, `VALUES` and set operations.

use albireo_expr::{Expr, VarId};
use albireo_types::{Result, Type};

use super::coerce::{Operand, common_type, is_unknown};
use super::scope::{Clause, Level};
use super::select::{deduplicate, lock_name};
use super::{Binder, Column, Rows, project};
use crate::limits::QUERY_DEPTH;
use crate::parser::syntax::{self, Body, Locking, Query, SetOperator};
use crate::plan::{Op, Plan, SetInput, SetKind};
use crate::position::{Position, bail};

impl Binder<'_> {
    pub(super) fn query(&mut self, query: &Query) -> Result<Rows> {
        self.locked_query(query, None)
    }

    /// `lock` comes from the query that has this one in its `FROM`.
    pub(super) fn locked_query(&mut self, query: &Query, lock: Option<Locking>) -> Result<Rows> {
        let locks = query.locks.iter().cloned().chain(lock).collect();
        self.nested(QUERY_DEPTH, |binder| {
            binder.with_ctes(query, |binder| binder.body(query, locks))
        })
    }

    fn body(&mut self, query: &Query, locks: Vec<Locking>) -> Result<Rows> {
        let rows = match (&query.body, locks.first()) {
            (Body::Select(select), _) => return self.select(select, query, locks),
            (Body::Insert(insert), _) => return self.insert(insert),
            (Body::Update(update), _) => return self.update(update),
            (Body::Delete(delete), _) => return self.delete(delete),
            (Body::Values(_), Some(lock)) if !query.locks.is_empty() => {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    "{} cannot be applied to VALUES",
                    lock_name(lock)
                )
            }
            (Body::Set { .. }, Some(lock)) => {
                bail!(
                    FEATURE_NOT_SUPPORTED,
                    "{} is not allowed with UNION/INTERSECT/EXCEPT",
                    lock_name(lock)
                )
            }
            (Body::Values(rows), _) => self.values(rows)?,
            (
                Body::Set {
                    operator,
                    all,
                    inputs,
                },
                None,
            ) => {
                let inputs = self.each(inputs, Self::set_input)?;
                self.combine(*operator, *all, inputs)?
            }
        };
        self.trailing_clauses(rows, query)
    }

    /// Gives the type `text` to the columns that still have none.
    pub(super) fn settle_rows(&mut self, Rows { plan, mut columns }: Rows) -> Result<Rows> {
        let mut exprs = Vec::new();
        for column in columns.iter_mut().filter(|column| is_unknown(&column.expr)) {
            column.expr = self.settle((column.expr.clone(), column.at))?;
            exprs.push(self.define_column(column));
        }
        Ok(Rows {
            plan: project(plan, exprs),
            columns,
        })
    }

    /// Rows whose every column is a variable.
    pub(super) fn materialize(&mut self, rows: Rows) -> Result<(Plan, Vec<(VarId, Column)>)> {
        let Rows { plan, columns } = self.settle_rows(rows)?;
        let mut exprs = Vec::new();
        let columns = columns.into_iter().map(|mut column| {
            let var = column.expr.as_var().unwrap_or_else(|| {
                exprs.push(self.define_column(&mut column));
                exprs[exprs.len() - 1].0
            });
            (var, column)
        });
        let columns = columns.collect();
        Ok((project(plan, exprs), columns))
    }

    /// Rows of one length, each made by `bind_row`.
    pub(super) fn value_rows<T>(
        &mut self,
        rows: &[Vec<syntax::Expr>],
        mut bind_row: impl FnMut(&mut Self, &[syntax::Expr]) -> Result<Vec<T>>,
    ) -> Result<Vec<Vec<T>>> {
        let mut width = None;
        self.each(rows, |binder, row| {
            let bound = bind_row(binder, row)?;
            if *width.get_or_insert(bound.len()) != bound.len() {
                bail!(
                    SYNTAX_ERROR,
                    row[0].start(),
                    "VALUES lists must all be the same length"
                );
            }
            Ok(bound)
        })
    }

    fn values(&mut self, rows: &[Vec<syntax::Expr>]) -> Result<Rows> {
        let level = Level::new(Vec::new(), Clause::Values);
        let rows: Vec<Vec<Operand>> =
            self.scoped(level, |binder| binder.value_rows(rows, Self::fields))?;
        let headers = rows[0].iter().enumerate().map(|(index, (_, at))| {
            let ty = common_type(
                rows.iter().map(|row| (row[index].0.ty(), row[index].1)),
                "VALUES",
            )?;
            Ok((format!("column{}", index + 1), ty, *at))
        });
        let headers = headers.collect::<Result<Vec<_>>>()?;
        let rows = self.each(rows, |binder, row| {
            binder.each(
                row.into_iter().zip(&headers),
                |binder, (value, (_, ty, _))| binder.convert_to_common(value, *ty, "VALUES"),
            )
        })?;
        let (vars, columns) = self.fresh_columns(headers);
        Ok(Rows {
            plan: Plan::new(Op::Values { vars, rows }),
            columns,
        })
    }

    pub(super) fn fresh_columns(
        &mut self,
        headers: impl IntoIterator<Item = (String, Type, Position)>,
    ) -> (Vec<VarId>, Vec<Column>) {
        let columns = headers.into_iter().map(|(name, ty, at)| {
            let var = self.new_var(&name, ty);
            (var, Column::new(name, Expr::Var(var, ty), at))
        });
        columns.unzip()
    }

    pub(super) fn set_input(&mut self, query: &Query) -> Result<Rows> {
        if let Some(lock) = query.locks.first() {
            bail!(
                FEATURE_NOT_SUPPORTED,
                "{} is not allowed with UNION/INTERSECT/EXCEPT",
                lock_name(lock)
            );
        }
        self.query(query)
    }

    /// The result's names and types. Inputs are matched two at a time, from the left.
    pub(super) fn set_headers<'r>(
        keyword: &str,
        mut inputs: impl Iterator<Item = &'r Rows>,
    ) -> Result<Vec<(String, Type, Position)>> {
        let first = inputs.next().into_iter().flat_map(|rows| &rows.columns);
        let mut headers: Vec<_> = first
            .map(|column| (column.name.clone(), column.expr.ty(), column.at))
            .collect();
        for input in inputs {
            if input.columns.len() != headers.len() {
                let at = input
                    .columns
                    .first()
                    .map(|column| column.at)
                    .unwrap_or_default();
                bail!(
                    SYNTAX_ERROR,
                    at,
                    "each {keyword} query must have the same number of columns"
                );
            }
            for ((_, ty, at), column) in headers.iter_mut().zip(&input.columns) {
                *ty = common_type([(*ty, *at), (column.expr.ty(), column.at)], keyword)?;
            }
        }
        Ok(headers)
    }

    pub(super) fn convert_input(
        &mut self,
        mut rows: Rows,
        headers: &[(String, Type, Position)],
        keyword: &str,
    ) -> Result<SetInput> {
        for (column, (_, ty, _)) in rows.columns.iter_mut().zip(headers) {
            column.expr = self.convert_to_common((column.expr.clone(), column.at), *ty, keyword)?;
        }
        let (plan, columns) = self.materialize(rows)?;
        Ok(SetInput {
            plan,
            vars: columns.into_iter().map(|(var, _)| var).collect(),
        })
    }

    pub(super) fn combine(
        &mut self,
        operator: SetOperator,
        all: bool,
        inputs: Vec<Rows>,
    ) -> Result<Rows> {
        let keyword = operator.keyword();
        let headers = Self::set_headers(keyword, inputs.iter())?;
        let mut inputs = self.each(inputs, |binder, rows| {
            binder.convert_input(rows, &headers, keyword)
        })?;
        let (vars, mut columns) = self.fresh_columns(headers);
        let kind = match operator {
            SetOperator::Intersect => SetKind::Intersect,
            SetOperator::Except => SetKind::Except,
            SetOperator::Union => {
                let mut plan = Plan::new(Op::Append { inputs, vars });
                if !all {
                    plan = deduplicate(
                        plan,
                        columns
                            .iter_mut()
                            .map(|column| self.define_column(column))
                            .collect(),
                    );
                }
                return Ok(Rows { plan, columns });
            }
        };
        let inputs = Box::new([inputs.remove(0), inputs.remove(0)]);
        Ok(Rows {
            plan: Plan::new(Op::SetOperation {
                kind,
                all,
                inputs,
                vars,
            }),
            columns,
        })
    }
}
