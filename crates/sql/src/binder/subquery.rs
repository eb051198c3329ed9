//! Subqueries inside expressions.

use albireo_expr::{Expr, SubqueryId, VarId};
use albireo_types::{Error, Result, Type};

use super::catalog::array_type;
use super::coerce::Operand;
use super::compare::boolean_operator;
use super::expr::negate_if;
use super::scope::{Capture, Clause, Level};
use super::{Binder, Column};
use crate::parser::syntax::{self, ExprKind, Quantified};
use crate::plan::{Plan, Subquery, SubqueryKind};
use crate::position::{Locate, Position, bail};

struct Enclosed {
    plan: Plan,
    columns: Vec<(VarId, Column)>,
    captures: Vec<Capture>,
}

impl Enclosed {
    fn expect_width(&self, width: usize, at: Position) -> Result<()> {
        if self.columns.len() != width {
            let amount = if self.columns.len() > width {
                "many"
            } else {
                "few"
            };
            bail!(SYNTAX_ERROR, at, "subquery has too {amount} columns");
        }
        Ok(())
    }

    fn only_column(&self, at: Position) -> Result<(VarId, &Column)> {
        match self.columns.as_slice() {
            [(var, column)] => Ok((*var, column)),
            _ => bail!(SYNTAX_ERROR, at, "subquery must return only one column"),
        }
    }
}

impl Binder<'_> {
    fn enclosed(&mut self, query: &syntax::Query, at: Position) -> Result<Enclosed> {
        match self.level().clause {
            Clause::Check => bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "cannot use subquery in check constraint"
            ),
            Clause::Default => bail!(
                FEATURE_NOT_SUPPORTED,
                at,
                "cannot use subquery in DEFAULT expression"
            ),
            _ => {}
        }
        self.scoped(
            Level {
                captures: Some(Vec::new()),
                ..Level::default()
            },
            |binder| {
                let rows = binder.query(query)?;
                let (plan, columns) = binder.materialize(rows)?;
                Ok(Enclosed {
                    plan,
                    columns,
                    captures: binder.level().captures.take().unwrap_or_default(),
                })
            },
        )
    }

    fn add_subquery(
        &mut self,
        enclosed: Enclosed,
        kind: SubqueryKind,
        operands: Vec<Expr>,
        ty: Type,
    ) -> Expr {
        let Enclosed { plan, captures, .. } = enclosed;
        let arguments = captures
            .iter()
            .map(|capture| self.read(capture.outer))
            .chain(operands)
            .collect();
        let inputs = captures.iter().map(|capture| capture.inner).collect();
        self.subqueries.push(Some(Subquery { plan, kind, inputs }));
        Expr::Subquery {
            id: SubqueryId(self.subqueries.len() as u32 - 1),
            arguments,
            ty,
        }
    }

    pub(super) fn scalar_subquery(&mut self, query: &syntax::Query, at: Position) -> Result<Expr> {
        let enclosed = self.enclosed(query, at)?;
        let (var, column) = enclosed.only_column(at)?;
        self.subquery_names.insert(at.0, column.name.clone());
        let ty = column.expr.ty();
        Ok(self.add_subquery(enclosed, SubqueryKind::Scalar(var), Vec::new(), ty))
    }

    pub(super) fn exists(&mut self, query: &syntax::Query, at: Position) -> Result<Expr> {
        let enclosed = self.enclosed(query, at)?;
        Ok(self.add_subquery(enclosed, SubqueryKind::Exists, Vec::new(), Type::BOOL))
    }

    pub(super) fn array_subquery(&mut self, query: &syntax::Query, at: Position) -> Result<Expr> {
        let enclosed = self.enclosed(query, at)?;
        let (var, column) = enclosed.only_column(at)?;
        let ty = array_type(column.expr.ty()).at(at)?;
        Ok(self.add_subquery(enclosed, SubqueryKind::Array(var), Vec::new(), ty))
    }

    /// The fields of a subquery's only row. It runs once for each, so it must give the same row each time.
    pub(super) fn row_subquery(
        &mut self,
        query: &syntax::Query,
        width: usize,
        at: Position,
    ) -> Result<Vec<Operand>> {
        let volatile_calls = self.volatile_calls;
        self.each(0..width, |binder, position| {
            let enclosed = binder.enclosed(query, at)?;
            enclosed.expect_width(width, at)?;
            if width > 1 && binder.volatile_calls > volatile_calls {
                return Err(Error::unsupported(
                    "a volatile subquery that gives a row of several columns",
                )
                .at(at));
            }
            let (var, ty) = (
                enclosed.columns[position].0,
                enclosed.columns[position].1.expr.ty(),
            );
            Ok((
                binder.add_subquery(enclosed, SubqueryKind::Scalar(var), Vec::new(), ty),
                at,
            ))
        })
    }

    pub(super) fn quantified_query(
        &mut self,
        quantified: &Quantified<syntax::Query>,
        at: Position,
    ) -> Result<Expr> {
        let Quantified {
            left,
            symbol,
            all,
            right,
        } = quantified;
        let enclosed = self.enclosed(right, at)?;
        let left = match &left.kind {
            ExprKind::Row(fields) => self.fields(fields)?,
            _ => vec![self.operand(left)?],
        };
        enclosed.expect_width(left.len(), at)?;
        let right: Vec<_> = enclosed
            .columns
            .iter()
            .map(|(var, _)| (self.read(*var), at))
            .collect();
        let arguments = self.each(
            left.into_iter().zip(&right),
            |binder, (left, (right, _))| {
                let (_, ty, _) = boolean_operator(symbol, left.0.ty(), right.ty()).at(at)?;
                binder.convert(left, ty)
            },
        )?;
        let operands: Vec<_> = arguments
            .iter()
            .map(|argument| self.new_var("operand", argument.ty()))
            .collect();
        let left = operands.iter().map(|var| (self.read(*var), at)).collect();
        let test = negate_if(*all, self.compare_rows(symbol, left, right, at)?);
        let any = self.add_subquery(
            enclosed,
            SubqueryKind::Any { operands, test },
            arguments,
            Type::BOOL,
        );
        Ok(negate_if(*all, any))
    }
}
