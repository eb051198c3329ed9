//! Correlated scalar subqueries as left joins.

use albireo_expr::{CompareOp, Expr, VarId};
use albireo_types::{Type, Value};

use super::Outer;
use super::correlation::{Opened, peel_projections};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::{equality_both_ways, is_not_null};
use crate::optimizer::analysis::may_raise;
use crate::optimizer::analysis::properties::{
    gives_exactly_one_row, is_unit, matches_at_most_once, never_null,
};
use crate::optimizer::rewrite::{
    add_join, add_projection, aggregate, aggregate_call, remove_operator, replace, substitute,
};
use crate::plan::{JoinKind, Op, Plan, VarSet};

impl Optimizer<'_> {
    /// Gives what stands for the subquery once the join is added.
    pub(super) fn join_scalar(
        &mut self,
        call: &Expr,
        mut subquery: Opened,
        result: VarId,
        outer: &mut Outer,
    ) -> Option<Expr> {
        let mut value = self.var_expr(result);
        peel_projections(&mut subquery.plan, &mut value);
        if let Op::Filter { input, conditions } = &mut subquery.plan.op
            && gives_exactly_one_row(input)
        {
            // HAVING without GROUP BY.
            value = if_matched(
                Expr::and(std::mem::take(conditions)),
                Expr::null(value.ty()),
                value,
            );
            remove_operator(&mut subquery.plan);
            peel_projections(&mut subquery.plan, &mut value);
        }
        let mut value = subquery.bound(value);
        if is_unit(&subquery.plan) {
            return Some(value);
        }
        if gives_exactly_one_row(&subquery.plan) {
            substitute(&mut value, &self.join_aggregate(subquery, outer)?);
            return Some(value);
        }
        let unique = self.detach_conditions(&subquery, false);
        let Some((plan, conditions)) =
            unique.filter(|(plan, conditions)| matches_at_most_once(plan, conditions))
        else {
            return self.join_counted(call, subquery, value, outer);
        };
        let inner = plan.available_vars();
        let is_inner_var = |expr: &&Expr| expr.as_var().is_some_and(|var| inner.contains(var));
        let keys = conditions.iter().flat_map(equality_both_ways);
        let key = keys.map(|(key, _)| key).find(is_inner_var)?.clone();
        if !self.join_pays(&subquery.plan, false, &plan, &conditions, outer) {
            return None;
        }
        add_join(outer.plan, JoinKind::Left, plan, conditions);
        if is_inner_var(&&value) {
            return Some(value);
        }
        Some(if_matched(is_not_null(key), Expr::null(value.ty()), value))
    }

    /// A second row is an error. So this counts the rows for each key, and where there are several leaves
    /// it to the subquery itself to raise that.
    fn join_counted(
        &mut self,
        call: &Expr,
        mut subquery: Opened,
        mut value: Expr,
        outer: &mut Outer,
    ) -> Option<Expr> {
        let count = self.new_var("count", Type::INT8);
        let mut calls = vec![(count, aggregate_call("count", Vec::new())?)];
        let mut only_values = Vec::new();
        for var in VarSet::of(&value)
            .iter()
            .filter(|var| subquery.plan.available_vars().contains(*var))
        {
            let only = self.copy_var(var);
            calls.push((only, aggregate_call("any_value", vec![self.var_expr(var)])?));
            only_values.push((var, self.var_expr(only)));
        }
        substitute(&mut value, &only_values);
        let compared = |op| {
            Expr::compare(
                op,
                self.var_expr(count),
                Expr::constant(Value::Int(1), Type::INT8),
            )
        };
        let mut value = Expr::Case {
            operand: None,
            branches: vec![
                (compared(CompareOp::Eq), value),
                (compared(CompareOp::Gt), call.clone()),
            ],
            otherwise: Box::new(Expr::null(call.ty())),
            ty: call.ty(),
        };
        replace(&mut subquery.plan, |rows| {
            aggregate(rows, Vec::new(), calls)
        });
        substitute(&mut value, &self.join_aggregate(subquery, outer)?);
        Some(value)
    }

    /// Joins with an aggregation without GROUP BY, and gives what stands for each of its variables.
    pub(super) fn join_aggregate(
        &mut self,
        subquery: Opened,
        outer: &mut Outer,
    ) -> Option<Vec<(VarId, Expr)>> {
        let (mut plan, conditions) = self
            .group_all_keys(&subquery)
            .or_else(|| self.group_by_outer_values(&subquery, outer))?;
        self.decorrelate_again(&mut plan);
        if !self.join_pays(&subquery.plan, false, &plan, &conditions, outer) {
            return None;
        }
        let values = self.values_after_left_join(&mut plan)?;
        add_join(outer.plan, JoinKind::Left, plan, conditions);
        Some(values)
    }

    /// Aggregates for every inner key, whether an outer row asks for it or not.
    fn group_all_keys(&mut self, subquery: &Opened) -> Option<(Plan, Vec<Expr>)> {
        let mut plan = subquery.plan.clone();
        let Op::Aggregate(aggregation) = &mut plan.op else {
            return None;
        };
        let correlation = self.pull_conditions(&mut aggregation.input, &subquery.inputs)?;
        let conditions = subquery.all_bound(self.group_by_correlation(
            aggregation,
            correlation,
            &subquery.inputs,
        )?);
        let fits = !aggregation.groups.is_empty()
            && !plan.free_vars().intersects(&subquery.inputs)
            && !self.plan_may_raise(&plan)
            && !conditions.iter().any(may_raise);
        fits.then_some((plan, conditions))
    }

    /// This serves any correlation, and feeds the aggregates only rows that a subplan would.
    fn group_by_outer_values(
        &mut self,
        subquery: &Opened,
        outer: &Outer,
    ) -> Option<(Plan, Vec<Expr>)> {
        let mut plan = subquery.plan.clone();
        if plan
            .inputs()
            .into_iter()
            .any(|input| self.plan_may_raise(input))
            || (self.operator_may_raise(&plan) && !outer.evaluates_every_row)
        {
            return None;
        }
        let conditions = self.join_domain(&mut plan, subquery, outer, true)?;
        Some((plan, conditions))
    }

    /// An outer row without a match gets nulls, but the count of no rows is zero.
    pub(super) fn values_after_left_join(&mut self, plan: &mut Plan) -> Option<Vec<(VarId, Expr)>> {
        let Op::Aggregate(aggregation) = &plan.op else {
            return None;
        };
        let mut values = Vec::new();
        let mut matched = None;
        for (var, call) in &aggregation.aggregates {
            let result = self.var_expr(*var);
            let of_no_rows = call.accumulator().finish(self.context.env).ok()?;
            let value = if of_no_rows.is_null() {
                result
            } else if never_null(&result, plan) {
                Expr::Coalesce(vec![result, Expr::constant(of_no_rows, call.ty)], call.ty)
            } else {
                let flag = *matched.get_or_insert_with(|| self.new_var("matched", Type::BOOL));
                if_matched(
                    self.var_expr(flag),
                    Expr::constant(of_no_rows, call.ty),
                    result,
                )
            };
            values.push((*var, value));
        }
        add_projection(
            plan,
            matched
                .map(|flag| (flag, Expr::bool(true)))
                .into_iter()
                .collect(),
        );
        Some(values)
    }
}

fn if_matched(matched: Expr, otherwise: Expr, value: Expr) -> Expr {
    Expr::Case {
        operand: None,
        ty: value.ty(),
        branches: vec![(matched, value)],
        otherwise: Box::new(otherwise),
    }
}
