//! Turns subqueries into joins, where that means the same and is not estimated to cost more.
//!
//! | Subquery | Becomes |
//! | --- | --- |
//! | `[NOT] EXISTS`, `[NOT] IN` as a whole condition | a semi or anti join |
//! | the same inside an expression | a mark join |
//! | `ANY` or `ALL` with an inequality | a comparison with a minimum or maximum |
//! | a scalar aggregate | a left join with the aggregate, grouped by what correlates it |
//! | any other scalar subquery | a left join with at most one row for each key |
//! | a lateral join | a plain join |
//!
//! Where the subquery reads the outer row only in conditions, `correlation` makes those the join's.
//! Otherwise `domain` joins the outer values into it. Each attempt works on a copy, so whatever does not
//! fit stays a subplan.

mod correlation;
mod domain;
mod lateral;
mod membership;
mod quantified;
mod scalar;

use albireo_expr::{Expr, SortKey};

use super::Optimizer;
use super::analysis::conditions::{has_row_subquery, hashable};
use super::physical::cost;
use super::rewrite::{add_filter, remove_operator, take};
use crate::plan::{Op, Plan, SubqueryKind};

/// A subplan's cost grows with an estimate that may be far too low, and a join's hardly does.
const SUBPLAN_RISK: f64 = 3.0;
/// Each level of nesting may be attempted in several ways, so trying all levels again is exponential.
const MAX_NESTED_ATTEMPTS: usize = 2;

/// The rows for which a subquery is evaluated. Joins are added on top of `plan`.
struct Outer<'a> {
    plan: &'a mut Plan,
    /// How many rows a `LIMIT` above lets reach the subquery.
    limit: Option<f64>,
    /// False where a `CASE`, an `OR` or another condition may spare some rows the subquery.
    evaluates_every_row: bool,
    /// Subqueries that already have a join, with what stands for them.
    replaced: Vec<(Expr, Expr)>,
}

impl<'a> Outer<'a> {
    /// `None` if a join there would disturb the order of rows, or come between a lock and its use.
    fn new(mut plan: &'a mut Plan, limit: Option<f64>) -> Option<Self> {
        if matches!(plan.op, Op::Sort { .. }) {
            plan = plan.inputs_mut().swap_remove(0);
        }
        (!is_ordered(plan)).then(|| Self::regardless_of_order(plan, limit))
    }

    fn regardless_of_order(plan: &'a mut Plan, limit: Option<f64>) -> Self {
        Self {
            plan,
            limit,
            evaluates_every_row: limit.is_none(),
            replaced: Vec::new(),
        }
    }

    /// Whether these are the rows that a single-table change or lock works on. While they are only
    /// filtered, one that changes meanwhile is checked again; under a join the statement starts over.
    fn is_target(&self) -> bool {
        matches!(&self.plan.op, Op::Scan(scan) if scan.key.is_some())
    }
}

fn is_ordered(plan: &Plan) -> bool {
    match &plan.op {
        Op::Sort { .. } | Op::Lock(_) | Op::Insert(_) | Op::Update(_) | Op::Delete(_) => true,
        Op::Filter { input, .. }
        | Op::Project { input, .. }
        | Op::Expand { input, .. }
        | Op::Limit { input, .. }
        | Op::DistinctOn { input, .. }
        | Op::With { body: input, .. } => is_ordered(input),
        _ => false,
    }
}

impl Optimizer<'_> {
    pub(super) fn decorrelate(&mut self, plan: &mut Plan, limit: Option<f64>) {
        let limit_below = match &plan.op {
            Op::Limit { count, offset, .. } => super::estimate::rows_read(count, offset),
            Op::Project { .. } => limit,
            _ => None,
        };
        for input in plan.inputs_mut() {
            self.decorrelate(input, limit_below);
        }
        let mut has_subquery = false;
        plan.for_each_expr(|expr| has_subquery |= has_row_subquery(expr));
        match &mut plan.op {
            Op::Join(join) if join.lateral => self.unnest_lateral(plan, limit),
            _ if !has_subquery => {}
            Op::Filter { input, conditions } => {
                let Some(mut outer) = Outer::new(input, None) else {
                    return;
                };
                // Whole conditions go first, since each of them thins out the rows for the others.
                conditions.retain(|condition| !self.join_condition(condition, &mut outer));
                for condition in conditions.iter_mut() {
                    self.replace_subqueries(condition, true, &mut outer);
                    outer.evaluates_every_row = false;
                }
                let remaining = std::mem::take(conditions);
                remove_operator(plan);
                add_filter(plan, remaining);
            }
            Op::Project { .. } | Op::Aggregate(_) | Op::Sort { .. } | Op::Window(_) => {
                self.decorrelate_values(plan, limit_below);
            }
            _ => {}
        }
    }

    /// A detached plan's own subqueries meet more rows than before, and may have become worth a join.
    fn decorrelate_again(&mut self, plan: &mut Plan) {
        if self.nested_attempts < MAX_NESTED_ATTEMPTS {
            self.nested_attempts += 1;
            self.decorrelate(plan, None);
            self.nested_attempts -= 1;
        }
    }

    /// For the subqueries of an operator that computes values from its one input.
    fn decorrelate_values(&mut self, plan: &mut Plan, limit: Option<f64>) {
        let mut input = take(plan.inputs_mut()[0]);
        let order = self.order_of_top_rows(&input);
        let outer = match order {
            Some(_) => Some(Outer::regardless_of_order(&mut input, limit)),
            None => Outer::new(&mut input, limit),
        };
        if let Some(mut outer) = outer {
            if let Op::Aggregate(aggregation) = &plan.op {
                let mut calls = aggregation.aggregates.iter();
                outer.evaluates_every_row &= calls.all(|(_, call)| call.filter.is_none());
            }
            plan.for_each_expr_mut(|expr| self.replace_subqueries(expr, false, &mut outer));
        }
        if let Some(keys) = order.filter(|_| matches!(input.op, Op::Join(_))) {
            input = Plan::new(Op::Sort {
                input: Box::new(input),
                keys,
                keep: None,
            });
        }
        *plan.inputs_mut()[0] = input;
    }

    /// The keys of `ORDER BY ... LIMIT`, if sorting by them again would restore that order.
    fn order_of_top_rows(&self, plan: &Plan) -> Option<Vec<SortKey>> {
        let Op::Limit { input, .. } = &plan.op else {
            return None;
        };
        match &input.op {
            Op::Sort { keys, .. } if keys.iter().all(|key| self.is_movable(&key.expr)) => {
                Some(keys.clone())
            }
            _ => None,
        }
    }

    /// `null_is_false` tells that only whether the expression is true matters.
    fn replace_subqueries(&mut self, expr: &mut Expr, null_is_false: bool, outer: &mut Outer) {
        let evaluates_every_row = outer.evaluates_every_row;
        let is_lazy = matches!(expr, Expr::Case { .. } | Expr::And(_) | Expr::Or(_));
        outer.evaluates_every_row &= !is_lazy;
        match expr {
            Expr::Subquery { arguments, .. } if !arguments.is_empty() => {
                if let Some(value) = self.subquery_value(expr, null_is_false, outer) {
                    *expr = value;
                }
            }
            Expr::Case {
                operand: None,
                branches,
                otherwise,
                ..
            } => {
                for (when, then) in branches {
                    self.replace_subqueries(when, true, outer);
                    self.replace_subqueries(then, null_is_false, outer);
                }
                self.replace_subqueries(otherwise, null_is_false, outer);
            }
            _ => {
                let null_is_false = null_is_false && matches!(expr, Expr::And(_) | Expr::Or(_));
                let stops_early = matches!(expr, Expr::Coalesce(..) | Expr::InList(..));
                for child in expr.children_mut() {
                    self.replace_subqueries(child, null_is_false, outer);
                    outer.evaluates_every_row &= !stops_early;
                }
            }
        }
        outer.evaluates_every_row = evaluates_every_row;
    }

    fn subquery_value(
        &mut self,
        call: &Expr,
        null_is_false: bool,
        outer: &mut Outer,
    ) -> Option<Expr> {
        if let Some((_, value)) = outer.replaced.iter().find(|(earlier, _)| earlier == call) {
            return Some(value.clone());
        }
        let subquery = self.open(call)?;
        match subquery.kind {
            SubqueryKind::Scalar(result) => {
                let value = self
                    .join_scalar(call, subquery, result, outer)?
                    .cast(call.ty(), false);
                outer.replaced.push((call.clone(), value.clone()));
                Some(value)
            }
            SubqueryKind::Any { .. } if quantified::inequality(&subquery).is_some() => {
                let extreme = self.join_extreme(subquery, outer);
                extreme.or_else(|| {
                    let subquery = self.open(call)?;
                    self.join_mark(call, subquery, null_is_false, outer)
                })
            }
            SubqueryKind::Exists | SubqueryKind::Any { .. } => {
                self.join_mark(call, subquery, null_is_false, outer)
            }
            SubqueryKind::Array(_) => None,
        }
    }

    /// Whether reading `joined` once beats running `correlated` for each outer row.
    fn join_pays(
        &mut self,
        correlated: &Plan,
        first_row: bool,
        joined: &Plan,
        conditions: &[Expr],
        outer: &Outer,
    ) -> bool {
        let mut outer_plan = outer.plan.clone();
        self.estimate_tree(&mut outer_plan);
        let runs = outer_plan.rows.min(outer.limit.unwrap_or(f64::MAX));
        let (_, each) = self.trial(correlated.clone(), first_row.then_some(1.0));
        let (rows, once) = self.trial(joined.clone(), None);
        let (larger, smaller) = (rows.max(outer_plan.rows), rows.min(outer_plan.rows));
        let join = match conditions
            .iter()
            .any(|condition| hashable(condition).is_some())
        {
            true => cost::hash_join(larger, smaller, once.vectorized),
            false => cost::nested_loop(larger, smaller, once.vectorized),
        };
        runs * (each.cost + cost::SUBPLAN_CALL) * SUBPLAN_RISK > once.cost + join
    }
}
