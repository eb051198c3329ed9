//! The select list: its columns' names, and how `ORDER BY`, `GROUP BY` and `DISTINCT ON` refer to it.

use albireo_expr::Expr;
use albireo_types::{Result, Type, Value};

use super::scope::Clause;
use super::{Binder, Column};
use crate::limits::MAX_TARGETS;
use crate::parser::literal;
use crate::parser::syntax::{self, ExprKind, Target};
use crate::position::bail;

pub(super) struct Targets<'s> {
    /// The result's columns, and then the keys that are not among them.
    pub columns: Vec<Column>,
    /// How each was written. Two subqueries are the same only by their syntax.
    written: Vec<Option<&'s syntax::Expr>>,
    pub visible: usize,
}

impl<'s> Targets<'s> {
    pub fn of(columns: Vec<Column>) -> Self {
        Self {
            written: vec![None; columns.len()],
            visible: columns.len(),
            columns,
        }
    }

    fn push(&mut self, column: Column, written: Option<&'s syntax::Expr>) -> Result<usize> {
        if self.columns.len() == MAX_TARGETS {
            bail!(
                TOO_MANY_COLUMNS,
                "target lists can have at most {MAX_TARGETS} entries"
            );
        }
        self.columns.push(column);
        self.written.push(written);
        Ok(self.columns.len() - 1)
    }

    fn named(&self, name: &str, key: &syntax::Expr, clause: Clause) -> Result<Option<usize>> {
        let mut found = (0..self.visible).filter(|&index| self.columns[index].name == name);
        let first = found.next();
        if let Some(first) = first
            && found.any(|other| self.columns[other].expr != self.columns[first].expr)
        {
            bail!(
                AMBIGUOUS_COLUMN,
                key.at,
                "{} \"{name}\" is ambiguous",
                clause.name()
            );
        }
        Ok(first)
    }

    fn numbered(&self, key: &syntax::Expr, clause: Clause) -> Result<usize> {
        let number = match &key.kind {
            ExprKind::Number { digits, negative } => literal::number(digits, *negative).ok(),
            _ => None,
        };
        let Some((Value::Int(number), Type::INT4)) = number else {
            bail!(
                SYNTAX_ERROR,
                key.at,
                "non-integer constant in {}",
                clause.name()
            );
        };
        match usize::try_from(number - 1) {
            Ok(index) if index < self.visible => Ok(index),
            _ => bail!(
                INVALID_COLUMN_REFERENCE,
                key.at,
                "{} position {number} is not in select list",
                clause.name()
            ),
        }
    }
}

impl Binder<'_> {
    pub(super) fn targets<'s>(
        &mut self,
        list: &'s [Target],
        clause: Clause,
    ) -> Result<Targets<'s>> {
        let mut targets = Targets::of(Vec::new());
        self.in_clause(clause, |binder| {
            for Target { expr, label } in list {
                if let ExprKind::Star(table) = &expr.kind {
                    for column in binder.star(table.as_ref(), expr.at)? {
                        targets.push(column, None)?;
                    }
                    continue;
                }
                let mut column = binder.target(expr)?;
                if let Some(label) = label {
                    column.name.clone_from(label);
                }
                targets.push(column, Some(expr))?;
            }
            Ok(())
        })?;
        targets.visible = targets.columns.len();
        Ok(targets)
    }

    fn target(&mut self, expr: &syntax::Expr) -> Result<Column> {
        if let ExprKind::Column(name) = &expr.kind {
            return self.column(name);
        }
        let bound = self.expr(expr)?;
        let name = self.column_name(expr).map_or("?column?", |(name, _)| name);
        Ok(Column::new(name, bound, expr.start()))
    }

    /// With whether the name outranks that of a cast or `CASE` around it.
    fn column_name<'e>(&'e self, expr: &'e syntax::Expr) -> Option<(&'e str, bool)> {
        let strong = |inner| self.column_name(inner).filter(|(_, strong)| *strong);
        let name = match &expr.kind {
            ExprKind::Column(name) | ExprKind::Star(Some(name)) => &name.name,
            ExprKind::Call(call) => &call.name.name,
            ExprKind::Subquery(_) => self.subquery_names.get(&expr.at.0)?,
            ExprKind::Array(_) | ExprKind::ArrayQuery(_) => "array",
            ExprKind::Row(_) => "row",
            ExprKind::Exists(_) => "exists",
            ExprKind::Collate(input, _) | ExprKind::Subscript(input, _) => {
                return self.column_name(input);
            }
            ExprKind::Cast(input, ty) => return strong(input).or(Some((&ty.name.name, false))),
            ExprKind::Case(case) => {
                return case
                    .otherwise
                    .as_ref()
                    .and_then(strong)
                    .or(Some(("case", false)));
            }
            _ => return None,
        };
        Some((name, true))
    }

    /// Finds or adds the target that a key means: by name, by position, or as an expression.
    pub(super) fn key<'s>(
        &mut self,
        targets: &mut Targets<'s>,
        key: &'s syntax::Expr,
        clause: Clause,
    ) -> Result<usize> {
        let referred = match &key.kind {
            ExprKind::Column(name) if name.qualifiers.is_empty() => {
                // Only GROUP BY prefers an input column to a result column.
                let is_input = clause == Clause::GroupBy
                    && self.level().columns_named(&name.name).next().is_some();
                if is_input {
                    None
                } else {
                    targets.named(&name.name, key, clause)?
                }
            }
            ExprKind::Number { .. } | ExprKind::String(_) | ExprKind::Bool(_) | ExprKind::Null => {
                Some(targets.numbered(key, clause)?)
            }
            _ => None,
        };
        let index = match referred.or_else(|| {
            targets
                .written
                .iter()
                .position(|written| *written == Some(key))
        }) {
            Some(index) => index,
            None => {
                let expr = self.in_clause(clause, |binder| binder.settled(key))?;
                match targets
                    .columns
                    .iter()
                    .position(|column| column.expr == expr)
                {
                    Some(index) => index,
                    None => targets.push(Column::new("key", expr, key.start()), Some(key))?,
                }
            }
        };
        let column = &mut targets.columns[index];
        let expr = std::mem::replace(&mut column.expr, Expr::bool(false));
        column.expr = self.settle((expr, column.at))?;
        Ok(index)
    }
}
