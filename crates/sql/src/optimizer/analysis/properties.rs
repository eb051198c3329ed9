//! What holds for every row that a plan gives.

use albireo_expr::{AggregateKind, Expr, VarId};
use albireo_types::{ColumnId, Kind, Type};

use super::conditions::{equality_both_ways, rejects_nulls};
use crate::plan::{JoinKind, Op, Plan, Scan, VarSet};

pub fn column_var(scan: &Scan, column: ColumnId) -> Option<VarId> {
    let position = scan.columns.binary_search_by_key(&column, |(id, _)| *id);
    position.ok().map(|position| scan.columns[position].1)
}

/// Whether equal values of this type cannot be told apart, as 1.0 can from 1.00.
pub fn equal_means_identical(ty: Type) -> bool {
    match ty.kind {
        Kind::Float4 | Kind::Float8 | Kind::Interval | Kind::Record => false,
        Kind::Numeric | Kind::Bpchar => ty.modifier >= 0,
        _ => true,
    }
}

/// Visits conditions that every row of the plan has passed.
pub fn for_each_fact<'a>(plan: &'a Plan, visit: &mut impl FnMut(&'a Expr)) {
    match &plan.op {
        Op::Scan(scan) => scan.filter.iter().for_each(&mut *visit),
        Op::Filter { conditions, .. } => conditions.iter().for_each(&mut *visit),
        Op::Join(join) if join.kind == JoinKind::Inner => {
            join.conditions.iter().for_each(&mut *visit);
        }
        _ => {}
    }
    for input in whole_inputs(plan) {
        for_each_fact(input, visit);
    }
}

/// The inputs whose values come through as they are, and are never replaced by nulls.
fn whole_inputs(plan: &Plan) -> smallvec::SmallVec<[&Plan; 2]> {
    let mut inputs = plan.transparent_inputs();
    if let Op::Join(join) = &plan.op {
        match join.kind {
            JoinKind::Left => inputs.truncate(1),
            JoinKind::Right => drop(inputs.remove(0)),
            JoinKind::Full => inputs.clear(),
            _ => {}
        }
    }
    inputs
}

pub fn never_null(expr: &Expr, plan: &Plan) -> bool {
    match expr {
        Expr::Const(constant) => !constant.value.is_null(),
        Expr::Var(var, _) => {
            let mut tested = false;
            for_each_fact(plan, &mut |fact| {
                tested |= rejects_nulls(fact, &|other| other == *var);
            });
            tested || defined_not_null(*var, plan)
        }
        Expr::Cast { input, .. } => never_null(input, plan),
        Expr::Coalesce(items, _) => items.iter().any(|item| never_null(item, plan)),
        Expr::IsNull(_) | Expr::Same(..) => true,
        _ => false,
    }
}

fn defined_not_null(var: VarId, plan: &Plan) -> bool {
    let defines = |defined: &VarId| *defined == var;
    let here = match &plan.op {
        Op::Scan(scan) => scan.columns.iter().any(|(id, defined)| {
            defines(defined) && scan.table.column(*id).is_some_and(|column| column.not_null)
        }),
        Op::Project { input, exprs } => exprs
            .iter()
            .any(|(defined, expr)| defines(defined) && never_null(expr, input)),
        Op::Aggregate(aggregation) => {
            let is_count = |kind| matches!(kind, AggregateKind::Count | AggregateKind::CountStar);
            let mut calls = aggregation.aggregates.iter();
            let mut groups = aggregation.groups.iter();
            calls.any(|(defined, call)| defines(defined) && is_count(call.function.kind))
                || (aggregation.grouping_sets.is_none()
                    && groups.any(|(defined, expr)| {
                        defines(defined) && never_null(expr, &aggregation.input)
                    }))
        }
        _ => false,
    };
    here || whole_inputs(plan)
        .into_iter()
        .any(|input| defined_not_null(var, input))
}

/// Whether, for one row of the other side, at most one row of the plan can pass a join's conditions.
pub fn matches_at_most_once(plan: &Plan, conditions: &[Expr]) -> bool {
    let own = plan.available_vars();
    let mut fixed = VarSet::new();
    conditions
        .iter()
        .for_each(|condition| fix_equated(condition, &own, &mut fixed));
    for_each_fact(plan, &mut |fact| fix_equated(fact, &own, &mut fixed));
    is_unique_on(plan, &fixed)
}

/// Adds the variable that the condition equates with something from outside `own`.
fn fix_equated(condition: &Expr, own: &VarSet, fixed: &mut VarSet) {
    for (side, other) in equality_both_ways(condition) {
        if let Some(var) = side.as_var()
            && own.contains(var)
            && !own.is_read_by(other)
            && other.volatility() != albireo_expr::Volatility::Volatile
        {
            fixed.insert(var);
        }
    }
}

/// Whether at most one row has any given values, other than null, in `fixed`.
pub fn is_unique_on(plan: &Plan, fixed: &VarSet) -> bool {
    match &plan.op {
        Op::Values { rows, .. } => rows.len() <= 1,
        Op::Scan(scan) => scan.table.indexes.iter().any(|index| {
            let is_fixed = |column| column_var(scan, column).is_some_and(|var| fixed.contains(var));
            index.is_unique() && index.keys.iter().all(|key| is_fixed(key.column))
        }),
        Op::Aggregate(aggregation) => {
            aggregation.grouping_sets.is_none()
                && aggregation
                    .groups
                    .iter()
                    .all(|(var, _)| fixed.contains(*var))
        }
        Op::Join(join) => {
            let leads = |first: &Plan, second: &Plan| {
                let own = second.available_vars();
                let mut known = fixed.clone();
                for condition in &join.conditions {
                    fix_equated(condition, &own, &mut known);
                }
                let keys = join
                    .keys
                    .iter()
                    .filter(|key| !key.nulls_equal)
                    .flat_map(|key| [&key.left, &key.right]);
                known.extend(
                    keys.filter_map(Expr::as_var)
                        .filter(|var| own.contains(*var)),
                );
                is_unique_on(first, fixed) && is_unique_on(second, &known)
            };
            // Trying both orders only beside a plain source keeps this from taking exponential time.
            let is_source = |side: &Plan| matches!(side.op, Op::Scan(_) | Op::Aggregate(_));
            match join.kind {
                JoinKind::Semi | JoinKind::Anti | JoinKind::Mark(_) => {
                    is_unique_on(&join.left, fixed)
                }
                JoinKind::RightSemi | JoinKind::RightAnti => is_unique_on(&join.right, fixed),
                JoinKind::Left => leads(&join.left, &join.right),
                JoinKind::Right => leads(&join.right, &join.left),
                JoinKind::Inner => {
                    leads(&join.left, &join.right)
                        || (is_source(&join.left)
                            && !join.lateral
                            && !is_unique_on(&join.left, fixed)
                            && leads(&join.right, &join.left))
                }
                JoinKind::Full => false,
            }
        }
        Op::DistinctOn { keys, .. } => keys
            .iter()
            .all(|key| key.as_var().is_some_and(|var| fixed.contains(var))),
        Op::Filter { input, .. }
        | Op::Project { input, .. }
        | Op::Sort { input, .. }
        | Op::Limit { input, .. } => is_unique_on(input, fixed),
        _ => false,
    }
}

pub fn gives_exactly_one_row(plan: &Plan) -> bool {
    match &plan.op {
        Op::Values { rows, .. } => rows.len() == 1,
        Op::Aggregate(aggregation) => {
            aggregation.groups.is_empty() && aggregation.grouping_sets.is_none()
        }
        Op::Project { input, .. } => gives_exactly_one_row(input),
        _ => false,
    }
}

/// Whether this is the row of no columns that a SELECT without FROM reads.
pub fn is_unit(plan: &Plan) -> bool {
    matches!(&plan.op, Op::Values { vars, rows } if vars.is_empty() && rows.len() == 1)
}
