//! Aggregates one side of a join before the join, where that leaves less to join and to group.
//!
//! `SELECT name, sum(total) FROM customers JOIN orders ... GROUP BY name` sums the orders of each customer
//! by an integer key first. The aggregation above then merges those sums, or disappears if it would get
//! one row for each group.

use albireo_expr::{AggregateCall, AggregateKind, Expr, VarId, resolve};
use albireo_types::{Kind, Type, Value};

use super::cost;
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::becomes_null;
use crate::optimizer::analysis::may_raise;
use crate::optimizer::analysis::properties::{equal_means_identical, is_unique_on, never_null};
use crate::optimizer::rewrite::{add_projection, aggregate, aggregate_call, replace, substitute};
use crate::plan::{Aggregation, JoinKind, Op, Plan, VarSet};

/// The rewrite must promise to save this much of the work that it touches.
const MIN_SAVING: f64 = 0.25;
const MAX_JOINS_PASSED: usize = 8;

/// A side of a join, below which everything that the aggregates read is known.
#[derive(Clone, Default)]
struct Site {
    /// The input to take at each join on the way down.
    path: Vec<usize>,
    /// Whether one of those joins fills it with nulls.
    padded: bool,
    /// What those joins read.
    read: VarSet,
    /// The rows that they give.
    joined_rows: f64,
}

impl Optimizer<'_> {
    /// `plan` is an aggregation whose input is chosen and vectorized.
    pub(super) fn aggregate_early(&mut self, plan: &mut Plan) {
        let Op::Aggregate(aggregation) = &plan.op else {
            return;
        };
        let mut is_repeatable = aggregation
            .groups
            .iter()
            .all(|(_, group)| self.is_movable(group));
        aggregation.input.walk(&mut |plan| {
            if matches!(plan.op, Op::Join(_)) {
                plan.for_each_expr(|expr| is_repeatable &= self.is_movable(expr));
            }
        });
        if !is_repeatable
            || aggregation.aggregates.is_empty()
            || !aggregation
                .aggregates
                .iter()
                .all(|(_, call)| self.can_split(call))
        {
            return;
        }
        let mut best: Option<(f64, Plan)> = None;
        let whole = self.grouping_cost(aggregation, plan.rows, true);
        for site in sites(aggregation) {
            let before = whole + cost::joined(site.joined_rows);
            if let Some((after, split)) =
                self.split_at(aggregation.as_ref().clone(), &site, plan.rows)
                && after < before * (1.0 - MIN_SAVING)
                && best
                    .as_ref()
                    .is_none_or(|(saving, _)| before - after > *saving)
            {
                best = Some((before - after, split));
            }
        }
        if let Some((_, split)) = best {
            *plan = Plan {
                rows: plan.rows,
                ..split
            };
        }
    }

    fn can_split(&self, call: &AggregateCall) -> bool {
        let merges = match call.function.kind {
            AggregateKind::CountStar
            | AggregateKind::Count
            | AggregateKind::Min
            | AggregateKind::Max => true,
            AggregateKind::Sum | AggregateKind::Avg => {
                call.ty.is(Kind::Int8) || call.ty.is(Kind::Numeric)
            }
            _ => false,
        };
        // The join may be what keeps an expression from failing.
        let is_harmless = |expr: &Expr| self.is_movable(expr) && !may_raise(expr);
        merges
            && !call.distinct
            && call.order_by.is_empty()
            && call.arguments.iter().chain(&call.filter).all(is_harmless)
    }

    /// With the cost of both aggregations and of the joins between them.
    fn split_at(
        &mut self,
        mut upper: Aggregation,
        site: &Site,
        groups: f64,
    ) -> Option<(f64, Plan)> {
        let side = site
            .path
            .iter()
            .fold(&upper.input, |plan, input| plan.inputs()[*input]);
        let (own, side_rows) = (side.available_vars(), side.rows);
        let mut keys: Vec<(VarId, Expr)> = Vec::new();
        let mut read = site.read.clone();
        for (_, group) in &mut upper.groups {
            let is_computed_here =
                group.as_var().is_none() && own.is_read_by(group) && own.covers(group);
            if is_computed_here && !site.padded && !may_raise(group) {
                let key = self.var_for(group);
                keys.push((key, std::mem::replace(group, self.var_expr(key))));
            } else {
                read.add_reads(group);
            }
        }
        let mut renamed = Vec::new();
        for var in read.iter().filter(|var| own.contains(*var)) {
            let key = self.copy_var(var);
            keys.push((key, self.var_expr(var)));
            renamed.push((var, self.var_expr(key)));
        }
        if keys.is_empty() || !keys.iter().all(|(_, key)| equal_means_identical(key.ty())) {
            return None;
        }
        let mut parts = Parts {
            optimizer: self,
            padded: site.padded,
            own: &own,
            partial: Vec::new(),
            merged: Vec::new(),
        };
        let results = upper
            .aggregates
            .iter()
            .map(|(var, call)| Some((*var, parts.result(call)?)));
        let mut results: Vec<_> = results.collect::<Option<_>>()?;
        let Parts {
            partial, merged, ..
        } = parts;

        // Rows that a join drops are mostly dropped in the scan already, by the filter that it sends down.
        let surviving = (upper.input.rows / side_rows).clamp(0.5, 1.0);
        let side = site.path.iter().fold(&mut upper.input, |plan, input| {
            plan.inputs_mut().swap_remove(*input)
        });
        replace(side, |side| aggregate(side, keys, partial));
        self.estimate(side);
        let Op::Aggregate(lower) = &side.op else {
            return None;
        };
        let kept = (side.rows / side_rows).min(1.0);
        let mut cost = self.grouping_cost(lower, side.rows, true) * surviving
            + cost::joined(site.joined_rows * kept);
        let mut join = &mut upper.input;
        for input in &site.path {
            join.for_each_expr_mut(|expr| substitute(expr, &renamed));
            join.rows = (join.rows * kept).max(1.0);
            join = join.inputs_mut().swap_remove(*input);
        }
        upper
            .groups
            .iter_mut()
            .for_each(|(_, group)| substitute(group, &renamed));
        upper.input.rows = upper.input.rows.max(groups);

        let mut plan = if has_one_row_for_each_group(&upper) {
            let only = merged
                .into_iter()
                .map(|(var, mut call)| (var, call.arguments.swap_remove(0).cast(call.ty, false)));
            let only: Vec<_> = only.collect();
            for (_, result) in &mut results {
                substitute(result, &only);
                drop_round_trips(result);
            }
            results.extend(upper.groups);
            upper.input
        } else {
            upper.aggregates = merged;
            cost += self.grouping_cost(&upper, groups, true);
            Plan {
                rows: groups,
                ..Plan::new(Op::Aggregate(Box::new(upper)))
            }
        };
        add_projection(&mut plan, results);
        Some((cost, plan))
    }
}

/// The sum of `bigint`s is `numeric`, but one `bigint` needs no cast there and back.
fn drop_round_trips(expr: &mut Expr) {
    if let Expr::Cast { input, to, .. } = expr
        && let Expr::Cast {
            input: original, ..
        } = &**input
        && original.ty() == *to
        && to.is(Kind::Int8)
    {
        *expr = (**original).clone();
    }
    expr.children_mut().into_iter().for_each(drop_round_trips);
}

fn sites(aggregation: &Aggregation) -> Vec<Site> {
    let mut needed = VarSet::new();
    for (_, call) in &aggregation.aggregates {
        call.arguments
            .iter()
            .chain(&call.filter)
            .for_each(|expr| needed.add_reads(expr));
    }
    let mut found = Vec::new();
    let mut pending = vec![(&aggregation.input, Site::default())];
    while let Some((plan, mut site)) = pending.pop() {
        let Op::Join(join) = &plan.op else {
            continue;
        };
        plan.for_each_read(|var| site.read.insert(var));
        site.joined_rows += plan.rows;
        let padded = match join.kind {
            _ if join.lateral || site.path.len() == MAX_JOINS_PASSED => continue,
            JoinKind::Inner => [false, false],
            JoinKind::Left => [false, true],
            JoinKind::Right => [true, false],
            _ => continue,
        };
        // With only `count(*)` either side would do, but just the larger one is worth trying.
        let sides = [&join.left, &join.right].into_iter().enumerate();
        let fitting = sides.filter(|(_, side)| needed.is_subset(&side.available_vars()));
        if let Some((input, side)) = fitting.max_by(|(_, a), (_, b)| a.rows.total_cmp(&b.rows)) {
            site.path.push(input);
            site.padded |= padded[input];
            found.push(site.clone());
            pending.push((side, site));
        }
    }
    found
}

fn has_one_row_for_each_group(aggregation: &Aggregation) -> bool {
    let groups = aggregation.groups.iter().map(|(_, group)| group);
    let fixed = groups
        .filter(|group| never_null(group, &aggregation.input))
        .filter_map(Expr::as_var)
        .collect();
    aggregation.grouping_sets.is_none()
        && !aggregation.groups.is_empty()
        && is_unique_on(&aggregation.input, &fixed)
}

/// The calls of the lower aggregation, and those of the upper one that merge them.
struct Parts<'a, 'o> {
    optimizer: &'a mut Optimizer<'o>,
    padded: bool,
    own: &'a VarSet,
    partial: Vec<(VarId, AggregateCall)>,
    merged: Vec<(VarId, AggregateCall)>,
}

impl Parts<'_, '_> {
    /// The call's value, over the merged variables.
    fn result(&mut self, call: &AggregateCall) -> Option<Expr> {
        // A row of nulls must count for nothing, except in `count(*)`.
        let ignores_padding = call
            .arguments
            .iter()
            .all(|argument| becomes_null(argument, &|var| self.own.contains(var)));
        if self.padded && (!ignores_padding || call.filter.is_some()) {
            return None;
        }
        let part = |name| {
            Some(AggregateCall {
                filter: call.filter.clone(),
                ..aggregate_call(name, call.arguments.clone())?
            })
        };
        let result = match call.function.kind {
            AggregateKind::CountStar | AggregateKind::Count => self.count(call.clone())?,
            AggregateKind::Avg => {
                let sum = self
                    .merge("sum", part("sum")?, None)?
                    .cast(Type::NUMERIC, false);
                let count = self.count(part("count")?)?.cast(Type::NUMERIC, false);
                let divide = resolve::operator("/", &[Type::NUMERIC; 2]).ok()?.function;
                // The sum is null where the count is zero.
                Expr::Call(divide, vec![sum, count], Type::NUMERIC)
            }
            _ => self.merge(call.function.name, call.clone(), None)?,
        };
        Some(result.cast(call.ty, false))
    }

    fn count(&mut self, call: AggregateCall) -> Option<Expr> {
        let number = |number| Expr::constant(Value::Int(number), Type::INT8);
        let of_padding = (self.padded && call.arguments.is_empty()).then(|| number(1));
        let sum = self.merge("sum", call, of_padding)?.cast(Type::INT8, false);
        Some(Expr::Coalesce(vec![sum, number(0)], Type::INT8))
    }

    fn merge(&mut self, name: &str, call: AggregateCall, of_padding: Option<Expr>) -> Option<Expr> {
        if let Some(known) = self.partial.iter().position(|(_, other)| *other == call) {
            return Some(self.optimizer.var_expr(self.merged[known].0));
        }
        let partial = self.optimizer.new_var(call.function.name, call.ty);
        let mut argument = self.optimizer.var_expr(partial);
        if let Some(value) = of_padding {
            argument = Expr::Coalesce(vec![argument, value], call.ty);
        }
        let merging = aggregate_call(name, vec![argument])?;
        let merged = self.optimizer.new_var(name, merging.ty);
        self.partial.push((partial, call));
        self.merged.push((merged, merging));
        Some(self.optimizer.var_expr(merged))
    }
}
