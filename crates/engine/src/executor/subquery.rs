//! Subqueries that stay inside expressions.

use std::rc::Rc;

use albireo_expr::{CompareOp, Expr, Scope, SubqueryId, VarId};
use albireo_sql::plan::{CteId, Op, Plan, Query, Subquery, SubqueryKind};
use albireo_types::{Error, Result, SqlState, Value};
use smallvec::SmallVec;

use super::buffer::{KeyTable, Meter, RowBuffer};
use super::{Executor, settle};

/// What is remembered of a subquery that reads nothing from outside.
pub(super) enum SubqueryResult {
    Value(Value),
    /// The rows of an `Any`, to test one by one.
    Rows(RowBuffer),
    /// The right-hand values of an `Any` whose test is made of equalities.
    Set(Box<RowSet>),
}

pub(super) struct RowSet {
    complete: KeyTable,
    /// These equal nothing, but can make a miss unknown.
    with_nulls: KeyTable,
}

type Sides<'e> = SmallVec<[(&'e Expr, &'e Expr); 2]>;

impl<'a> Executor<'a> {
    pub(super) fn run_subquery(&mut self, id: SubqueryId, arguments: &[Value]) -> Result<Value> {
        let position = id.0 as usize;
        let subquery = self.query.subquery(id);
        let subquery =
            subquery.ok_or_else(|| Error::internal("a removed subquery is still used"))?;
        let (inputs, operands) = arguments.split_at(subquery.inputs.len());
        if let SubqueryKind::Any { operands: vars, .. } = &subquery.kind {
            self.set_all(vars, operands);
        }

        if inputs.is_empty() {
            self.subqueries.resize(self.query.subqueries.len(), None);
            let result = match self.subqueries[position].clone() {
                Some(result) => result,
                None => Rc::new(self.remember(subquery)?),
            };
            self.subqueries[position] = Some(result.clone());
            return self.recall(subquery, &result);
        }

        // The inputs' slots may belong to an operator that is in the middle of a row.
        let outer: SmallVec<[Value; 4]> = self.copies(&subquery.inputs).collect();
        self.set_all(&subquery.inputs, inputs);
        let result = self.compute(subquery);
        self.set_all(&subquery.inputs, &outer);
        result
    }

    /// A CTE inside a correlated subquery, or a recursive one, has other rows each time it is entered.
    pub(super) fn forget_results_from(&mut self, cte: CteId) {
        for (result, subquery) in self.subqueries.iter_mut().zip(&self.query.subqueries) {
            result.take_if(|_| reads_cte(self.query, subquery.as_ref(), cte));
        }
    }

    fn compute(&mut self, subquery: &'a Subquery) -> Result<Value> {
        let plan = &subquery.plan;
        match &subquery.kind {
            SubqueryKind::Scalar(var) => self.only_value(plan, *var),
            SubqueryKind::Array(var) => self.all_values(plan, *var),
            SubqueryKind::Exists => {
                let mut exists = false;
                settle(self.run_while(plan, &mut |_| {
                    exists = true;
                    Ok(false)
                }))?;
                Ok(Value::Bool(exists))
            }
            SubqueryKind::Any { test, .. } => {
                let mut verdict = Value::Bool(false);
                settle(self.run_while(plan, &mut |this| Ok(!this.decides(test, &mut verdict)?)))?;
                Ok(verdict)
            }
        }
    }

    fn remember(&mut self, subquery: &'a Subquery) -> Result<SubqueryResult> {
        let plan = &subquery.plan;
        let SubqueryKind::Any { operands, test } = &subquery.kind else {
            return Ok(SubqueryResult::Value(self.compute(subquery)?));
        };
        if let Some(sides) = equalities(test, operands) {
            let mut set = RowSet {
                complete: KeyTable::new(self.buffer(sides.len())),
                with_nulls: KeyTable::new(self.buffer(sides.len())),
            };
            let mut row = Vec::new();
            settle(self.run(plan, &mut |this| {
                this.eval_into(sides.iter().map(|(_, inner)| *inner), &mut row)?;
                match row.iter().any(Value::is_null) {
                    true => set.with_nulls.insert(&row)?,
                    false => set.complete.insert(&row)?,
                };
                Ok(())
            }))?;
            return Ok(SubqueryResult::Set(Box::new(set)));
        }
        let mut rows = self.buffer(plan.output.len());
        settle(self.run(plan, &mut |this| Ok(rows.push(this.copies(&plan.output))?)))?;
        Ok(SubqueryResult::Rows(rows))
    }

    fn recall(&mut self, subquery: &Subquery, result: &SubqueryResult) -> Result<Value> {
        match (result, &subquery.kind) {
            (SubqueryResult::Value(value), _) => return Ok(value.clone()),
            (SubqueryResult::Rows(rows), SubqueryKind::Any { test, .. }) => {
                let mut verdict = Value::Bool(false);
                for row in rows.rows() {
                    self.context.tick()?;
                    self.set_all(&subquery.plan.output, row);
                    if self.decides(test, &mut verdict)? {
                        break;
                    }
                }
                return Ok(verdict);
            }
            (SubqueryResult::Set(set), SubqueryKind::Any { operands, test }) => {
                if let Some(sides) = equalities(test, operands) {
                    let row = sides.iter().map(|(outer, _)| outer.eval(self));
                    let row = row.collect::<Result<SmallVec<[Value; 2]>>>()?;
                    return self.is_member(&row, set);
                }
            }
            _ => {}
        }
        Err(Error::internal(
            "a subquery's result does not suit its kind",
        ))
    }

    fn is_member(&self, row: &[Value], set: &RowSet) -> Result<Value> {
        if set.complete.find(row).is_some() {
            return Ok(Value::Bool(true));
        }
        // A miss is unknown if some row differs only where one of the two is null.
        let complete = row.iter().any(Value::is_null).then_some(&set.complete);
        let tables = complete.into_iter().chain([&set.with_nulls]);
        for other in tables.flat_map(|table| table.keys().rows()) {
            self.context.tick()?;
            if std::iter::zip(row, other).all(|(a, b)| a.is_null() || b.is_null() || a == b) {
                return Ok(Value::Null);
            }
        }
        Ok(Value::Bool(false))
    }

    /// Folds one row's test into the verdict of an `Any`, and tells whether that is final.
    fn decides(&mut self, test: &Expr, verdict: &mut Value) -> Result<bool> {
        let outcome = test.eval(self)?;
        if outcome != Value::Bool(false) {
            *verdict = outcome;
        }
        Ok(*verdict == Value::Bool(true))
    }

    fn only_value(&mut self, plan: &'a Plan, var: VarId) -> Result<Value> {
        let mut only = None;
        settle(self.run(plan, &mut |this| {
            if only.replace(this.var(var).clone()).is_some() {
                let message = "more than one row returned by a subquery used as an expression";
                return Err(Error::new(SqlState::CARDINALITY_VIOLATION, message).into());
            }
            Ok(())
        }))?;
        Ok(only.unwrap_or_default())
    }

    fn all_values(&mut self, plan: &'a Plan, var: VarId) -> Result<Value> {
        let mut meter = Meter::new(self.context.engine().database.memory());
        let mut values = Vec::new();
        settle(self.run(plan, &mut |this| {
            meter.add(size_of::<Value>() + this.var(var).heap_size())?;
            values.push(this.var(var).clone());
            Ok(())
        }))?;
        if self.query.var_type(var).array {
            return albireo_expr::stack_arrays(&values).map(|array| Value::Array(array.into()));
        }
        Ok(Value::array(values))
    }
}

fn reads_cte(query: &Query, subquery: Option<&Subquery>, id: CteId) -> bool {
    subquery.is_some_and(|subquery| {
        subquery.plan.any(&mut |plan| {
            let mut found = matches!(plan.op, Op::CteScan { cte, .. } if cte == id);
            plan.for_each_expr(|expr| {
                found |= expr.any(&mut |part| {
                    matches!(part, Expr::Subquery { id: inner, .. } if reads_cte(query, query.subquery(*inner), id))
                });
            });
            found
        })
    })
}

/// The outer and inner side of each part of a test, if all parts are such equalities.
fn equalities<'e>(test: &'e Expr, operands: &[VarId]) -> Option<Sides<'e>> {
    let parts = match test {
        Expr::And(parts) => parts,
        single => std::slice::from_ref(single),
    };
    parts
        .iter()
        .map(|part| equality_sides(part, operands))
        .collect()
}

/// Splits a test of the form `outer = inner`, where only `outer` reads the operands and nothing else.
fn equality_sides<'e>(test: &'e Expr, operands: &[VarId]) -> Option<(&'e Expr, &'e Expr)> {
    let Expr::Compare(CompareOp::Eq, left, right) = test else {
        return None;
    };
    let reads_only = |expr: &Expr, of_operands: bool| {
        !expr.any(&mut |part| {
            part.as_var()
                .is_some_and(|var| operands.contains(&var) != of_operands)
        })
    };
    [(left, right), (right, left)]
        .into_iter()
        .find(|(outer, inner)| reads_only(outer, true) && reads_only(inner, false))
        .map(|(outer, inner)| (outer.as_ref(), inner.as_ref()))
}
