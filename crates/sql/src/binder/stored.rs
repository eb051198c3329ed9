//! Defaults, checks and views, which the catalog keeps as text.
//!
//! Such text is bound once when it is written, to validate it and to record what its names mean, and
//! again in every statement that uses it.

use std::mem::{replace, take};

use albireo_expr::{Expr, VarId};
use albireo_schema::{self as schema, ColumnDefault, Definition, Table, View};
use albireo_types::{ColumnId, Error, Result, TimeZone, Type, Value};

use super::scope::{Clause, Item, Level};
use super::{Binder, Column, Rows};
use crate::parser::syntax::{self, Locking, Stored};
use crate::parser::{parse_expr, parse_query};
use crate::plan::NewRow;
use crate::position::{Position, unlocated};

impl Binder<'_> {
    /// Binds in the setting of the definition, and out of sight of the statement that uses it.
    fn recall<T>(
        &mut self,
        definition: &Definition,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.spend(definition.sql.len() / 4)?;
        let mut zone = self.format.zone.clone();
        if definition.time_zone != zone.name() {
            zone = replace(
                &mut self.format.zone,
                TimeZone::parse(&definition.time_zone)?,
            );
        }
        let remembered = self.remembered.replace(definition.relations.clone());
        let (recorded, levels) = (self.recorded.take(), take(&mut self.levels));
        let result = bind(self);
        (self.remembered, self.recorded, self.levels) = (remembered, recorded, levels);
        self.format.zone = zone;
        result.map_err(unlocated)
    }

    pub(super) fn define<T>(
        &mut self,
        text: &str,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Definition, T)> {
        self.recorded = Some(Vec::new());
        let bound = bind(self)?;
        let definition = Definition {
            sql: text.to_owned(),
            time_zone: self.format.zone.name().to_owned(),
            relations: self.recorded.take().unwrap_or_default(),
            columns: Vec::new(),
        };
        Ok((definition, bound))
    }

    pub(super) fn view(&mut self, view: &View, lock: Option<Locking>) -> Result<Rows> {
        let mut rows = self.recall(&view.query, |binder| {
            binder.locked_query(&parse_query(&view.query.sql)?, lock)
        })?;
        if rows.columns.len() != view.columns.len() {
            return Err(Error::internal(format!(
                "view \"{}\" no longer fits its query",
                view.name
            )));
        }
        for (column, declared) in rows.columns.iter_mut().zip(&view.columns) {
            column.name.clone_from(&declared.name);
        }
        Ok(rows)
    }

    fn bind_default(&mut self, value: &syntax::Expr, column: &schema::Column) -> Result<Expr> {
        let expr = self.scoped(Level::new(Vec::new(), Clause::Default), |binder| {
            binder.expr(value)
        })?;
        self.assign_as("default expression", expr, column, value.start())
    }

    pub(super) fn define_default(
        &mut self,
        value: &Stored<syntax::Expr>,
        column: &schema::Column,
    ) -> Result<Definition> {
        Ok(self
            .define(&value.text, |binder| {
                binder.bind_default(&value.syntax, column)
            })?
            .0)
    }

    pub(super) fn default_value(&mut self, column: &schema::Column) -> Result<Expr> {
        match &column.default {
            None => Ok(Expr::null(column.ty)),
            Some(ColumnDefault::Expression(definition)) => self.recall(definition, |binder| {
                binder.bind_default(&parse_expr(&definition.sql)?, column)
            }),
            Some(ColumnDefault::Serial { sequence } | ColumnDefault::Identity { sequence, .. }) => {
                self.uses.entry(*sequence).or_default();
                let sequence = Expr::constant(Value::Int((*sequence).into()), Type::REGCLASS);
                let next =
                    self.scalar_call(None, "nextval", vec![(sequence, Position::default())])?;
                Ok(next.cast(column.ty, false))
            }
        }
    }

    /// Also gives the variables that the check reads.
    fn bind_check(
        &mut self,
        condition: &syntax::Expr,
        table: &str,
        columns: Vec<Column>,
    ) -> Result<(Expr, Vec<VarId>)> {
        let level = Level::new(
            vec![Item::new(Some(table.to_owned()), columns)],
            Clause::Check,
        );
        self.scoped(level, |binder| {
            let condition = binder.condition(condition, "CHECK")?;
            Ok((
                condition,
                binder.level().reads.iter().map(|(var, _)| *var).collect(),
            ))
        })
    }

    pub(super) fn define_check(
        &mut self,
        condition: &Stored<syntax::Expr>,
        table: &str,
        columns: &[schema::Column],
    ) -> Result<Definition> {
        let vars: Vec<_> = columns
            .iter()
            .map(|column| self.new_var(&column.name, column.ty))
            .collect();
        let visible = columns.iter().zip(&vars);
        let visible = visible
            .map(|(column, var)| Column::new(&column.name, self.read(*var), Position::default()));
        let visible = visible.collect();
        let (mut definition, (_, read)) = self.define(&condition.text, |binder| {
            binder.bind_check(&condition.syntax, table, visible)
        })?;
        let read = columns
            .iter()
            .zip(&vars)
            .filter(|(_, var)| read.contains(var));
        definition.columns = read
            .map(|(column, _)| (column.name.clone(), column.id))
            .collect();
        Ok(definition)
    }

    pub(super) fn row_vars(&mut self, table: &Table, alias: &str) -> Vec<VarId> {
        let columns = table.columns.iter();
        columns
            .map(|column| self.new_var(format!("{alias}.{}", column.name), column.ty))
            .collect()
    }

    /// The columns under the names that stored text knows them by.
    pub(super) fn recalled_columns(
        &self,
        table: &Table,
        vars: &[VarId],
        names: &[(String, ColumnId)],
    ) -> Vec<Column> {
        let columns = names.iter().filter_map(|(name, id)| {
            let position = table
                .columns
                .binary_search_by_key(id, |column| column.id)
                .ok()?;
            let column = Column::new(name, self.read(vars[position]), Position::default());
            Some(Column {
                origin: Some((table.oid, *id)),
                ..column
            })
        });
        columns.collect()
    }

    pub(super) fn new_row(&mut self, table: &Table) -> Result<NewRow> {
        let vars = self.row_vars(table, &table.name);
        let mut checks = self.each(&table.checks, |binder, check| {
            let definition = &check.condition;
            let columns = binder.recalled_columns(table, &vars, &definition.columns);
            let (condition, _) = binder.recall(definition, |binder| {
                binder.bind_check(&parse_expr(&definition.sql)?, &table.name, columns)
            })?;
            Ok((check.name.clone(), condition))
        })?;
        // PostgreSQL reports the first violated check in this order.
        checks.sort_by(|(left, _), (right, _)| left.cmp(right));
        Ok(NewRow { vars, checks })
    }
}
