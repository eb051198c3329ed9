//! Chooses by cost how a normalized plan runs: the store and index of each scan, and the order and
//! method of joins.

mod access;
pub mod cost;
mod early_aggregation;
mod extremes;
mod grouping;
mod index_match;
mod join_build;
mod join_costs;
mod join_graph;
mod join_order;
mod routing;

use albireo_expr::{Expr, SortKey};
use albireo_types::{Type, Value};

pub(crate) use self::index_match::index_conditions;
pub(super) use self::routing::route_scan;
use super::estimate::{defined_cte, rows_read};
use super::rewrite::{add_filter, remove_operator};
use super::{EngineChoice, Optimizer};
use crate::plan::{Access, JoinKind, Op, Plan};

const MIXED_PLAN_RISK: f64 = 2.5;

/// What the operators above would gain from.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a> {
    /// An order that would save them a sort.
    order: &'a [SortKey],
    /// How many rows they read, in that order, before they stop.
    rows: Option<f64>,
}

impl Wanted<'_> {
    pub fn rows(rows: Option<f64>) -> Self {
        Self { order: &[], rows }
    }

    /// The part of `rows` that is read, if they come in the wanted order.
    fn fraction_of(self, rows: f64) -> f64 {
        self.rows
            .map_or(1.0, |read| (read.max(1.0) / rows).min(1.0))
    }

    /// What is left to do for rows that come in no order.
    fn sort_cost(self, rows: f64, vectorized: bool) -> f64 {
        if self.order.is_empty() {
            0.0
        } else {
            cost::sort(rows, self.rows, vectorized)
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Chosen {
    pub cost: f64,
    /// Whether the analytic engine is expected to give the rows.
    pub vectorized: bool,
    /// Whether they come in the wanted order.
    ordered: bool,
}

impl Optimizer<'_> {
    /// A plan that mixes the stores has more to lose from a wrong estimate, so a report reads columns
    /// throughout unless that is clearly dearer.
    pub(super) fn choose_whole(&mut self, plan: &mut Plan, limit: Option<f64>) {
        let may_mix =
            self.engine == EngineChoice::Auto && plan.any(&mut |plan| plan.inputs().len() > 1);
        let unchosen = may_mix.then(|| plan.clone());
        let mixed = self.choose(plan, Wanted::rows(limit));
        let reads = |columns: bool| {
            plan.any(&mut |plan| matches!(&plan.op, Op::Scan(scan) if matches!(scan.access, Access::Columns) == columns))
        };
        if let Some(mut columns) = unchosen.filter(|_| reads(true) && reads(false)) {
            self.engine = EngineChoice::Column;
            let cost = self.choose(&mut columns, Wanted::rows(limit)).cost;
            self.engine = EngineChoice::Auto;
            if cost < mixed.cost * MIXED_PLAN_RISK {
                *plan = columns;
            }
        }
    }

    /// The rows and cost that a plan would have.
    pub(super) fn trial(&mut self, mut plan: Plan, limit: Option<f64>) -> (f64, Chosen) {
        let chosen = self.choose(&mut plan, Wanted::rows(limit));
        (plan.rows, chosen)
    }

    pub(super) fn choose(&mut self, plan: &mut Plan, wanted: Wanted) -> Chosen {
        let mut chosen = match &mut plan.op {
            Op::Scan(_) => return self.choose_scan(plan, wanted),
            Op::Join(join) if join.kind == JoinKind::Full => return self.choose_full_join(plan),
            Op::Join(_) => return self.order_joins(plan, wanted),
            Op::Filter { .. } => return self.choose_filter(plan, wanted),
            Op::Sort { .. } => return self.choose_sort(plan, wanted),
            Op::Project { input, .. } => self.choose(input, wanted),
            Op::Lock(lock) => self.choose(&mut lock.input, Wanted::rows(wanted.rows)),
            Op::Limit {
                input,
                count,
                offset,
                ties,
            } => {
                let chosen = self.choose(input, Wanted::rows(rows_read(count, offset)));
                if ties.is_empty() {
                    keep_leading_rows(input, count, offset);
                }
                chosen
            }
            Op::Aggregate(_) => return self.choose_aggregation(plan),
            Op::Append { .. } if wanted.order.is_empty() => self.choose_inputs(plan, wanted.rows),
            _ => self.choose_inputs(plan, None),
        };
        self.estimate(plan);
        let read: f64 = plan.inputs().iter().map(|input| input.rows).sum();
        chosen.cost += match &plan.op {
            Op::DistinctOn { .. } | Op::SetOperation { .. } => {
                cost::grouping(read, plan.rows, chosen.vectorized)
            }
            Op::Window(_) => cost::sort(read, None, chosen.vectorized),
            _ => cost::pass(plan.rows * wanted.fraction_of(plan.rows), chosen.vectorized),
        };
        chosen.ordered &= matches!(plan.op, Op::Project { .. });
        chosen
    }

    fn choose_inputs(&mut self, plan: &mut Plan, limit: Option<f64>) -> Chosen {
        let mut all = Chosen::default();
        let mut cte = defined_cte(plan);
        for input in plan.inputs_mut() {
            let chosen = self.choose(input, Wanted::rows(limit));
            self.cte_rows
                .extend(cte.take().map(|cte| (cte, input.rows)));
            all.cost += chosen.cost;
            all.vectorized |= chosen.vectorized;
        }
        all
    }

    fn choose_filter(&mut self, plan: &mut Plan, wanted: Wanted) -> Chosen {
        let Op::Filter { input, conditions } = &mut plan.op else {
            return Chosen::default();
        };
        // How many rows it takes to find the wanted ones is not known yet; this errs towards more.
        let below = Wanted {
            rows: wanted.rows.map(|rows| rows * 10.0),
            ..wanted
        };
        let mut chosen = if join_graph::is_reorderable(input) {
            let movable = conditions
                .extract_if(.., |condition| self.is_movable(condition))
                .collect();
            add_filter(input, movable);
            if conditions.is_empty() {
                remove_operator(plan);
                return self.order_joins(plan, wanted);
            }
            self.order_joins(input, below)
        } else {
            self.choose(input, below)
        };
        chosen.cost += cost::pass(
            input.rows * below.fraction_of(input.rows),
            chosen.vectorized,
        );
        self.estimate(plan);
        chosen
    }

    fn choose_sort(&mut self, plan: &mut Plan, wanted: Wanted) -> Chosen {
        let Op::Sort { input, keys, .. } = &mut plan.op else {
            return Chosen::default();
        };
        let below = Wanted {
            order: keys,
            rows: wanted.rows.filter(|_| wanted.order.is_empty()),
        };
        let mut chosen = self.choose(input, below);
        if std::mem::take(&mut chosen.ordered) {
            remove_operator(plan);
        } else {
            chosen.cost += below.sort_cost(input.rows, chosen.vectorized);
            self.estimate(plan);
        }
        chosen
    }
}

/// Tells a sort below a `Limit` how many rows it has to keep.
fn keep_leading_rows(plan: &mut Plan, count: &Option<Expr>, offset: &Option<Expr>) {
    let number = |expr: &Expr| expr.as_constant()?.as_int().filter(|number| *number >= 0);
    match (&mut plan.op, count, offset) {
        (Op::Project { input, .. }, ..) => keep_leading_rows(input, count, offset),
        (Op::Sort { keep, .. }, Some(count), None)
            if count.volatility() != albireo_expr::Volatility::Volatile =>
        {
            *keep = Some(count.clone());
        }
        (Op::Sort { keep, .. }, Some(count), Some(offset)) => {
            let total = number(count)
                .zip(number(offset))
                .and_then(|(a, b)| a.checked_add(b));
            *keep = total.map(|total| Expr::constant(Value::Int(total), Type::INT8));
        }
        _ => {}
    }
}
