//! Rewrites that are always right, and need no statistics.

mod duplicate;
mod flatten;
mod inline_ctes;
mod outer_joins;
mod prune;
mod pushdown;
mod set_operations;
mod simplify;

pub use outer_joins::reduce_outer_joins;

use albireo_expr::{AggregateCall, AggregateKind, Expr, VarId, resolve};

use crate::plan::{Aggregation, Join, JoinKind, Op, Plan};

/// Replaces a plan by one that is built from it.
pub fn replace(plan: &mut Plan, build: impl FnOnce(Plan) -> Plan) {
    let old = take(plan);
    *plan = build(old);
}

/// Leaves a placeholder that needs no allocation.
pub fn take(plan: &mut Plan) -> Plan {
    std::mem::replace(plan, no_rows(Vec::new()))
}

pub fn no_rows(vars: Vec<VarId>) -> Plan {
    Plan::new(Op::Values {
        vars,
        rows: Vec::new(),
    })
}

/// Replaces an operator by its first input.
pub fn remove_operator(plan: &mut Plan) {
    let input = take(plan.inputs_mut().swap_remove(0));
    *plan = input;
}

/// Tests the conditions after any that the plan already ends with.
pub fn add_filter(plan: &mut Plan, added: Vec<Expr>) {
    match &mut plan.op {
        _ if added.is_empty() => {}
        Op::Filter { conditions, .. } => conditions.extend(added),
        _ => replace(plan, |input| {
            Plan::new(Op::Filter {
                input: Box::new(input),
                conditions: added,
            })
        }),
    }
}

pub fn add_projection(plan: &mut Plan, exprs: Vec<(VarId, Expr)>) {
    if !exprs.is_empty() {
        replace(plan, |input| {
            Plan::new(Op::Project {
                input: Box::new(input),
                exprs,
            })
        });
    }
}

pub fn add_join(plan: &mut Plan, kind: JoinKind, right: Plan, conditions: Vec<Expr>) {
    replace(plan, |left| {
        Plan::new(Op::Join(Box::new(Join {
            kind,
            left,
            right,
            keys: Vec::new(),
            conditions,
            lateral: false,
        })))
    });
}

pub fn aggregate(
    input: Plan,
    groups: Vec<(VarId, Expr)>,
    aggregates: Vec<(VarId, AggregateCall)>,
) -> Plan {
    Plan::new(Op::Aggregate(Box::new(Aggregation {
        input,
        groups,
        aggregates,
        grouping_sets: None,
    })))
}

/// `None` if the aggregate does not take these arguments as they are.
pub fn aggregate_call(name: &str, arguments: Vec<Expr>) -> Option<AggregateCall> {
    let types: Vec<_> = arguments.iter().map(Expr::ty).collect();
    let resolved = resolve::aggregate(name, &types)
        .ok()
        .filter(|resolved| resolved.arguments == types)?;
    Some(AggregateCall {
        function: resolved.function,
        arguments,
        distinct: false,
        filter: None,
        order_by: Vec::new(),
        ty: if resolved.function.kind == AggregateKind::AnyValue {
            types[0]
        } else {
            resolved.result
        },
    })
}

/// Puts each definition in place of its variable.
pub fn substitute(expr: &mut Expr, definitions: &[(VarId, Expr)]) {
    expr.substitute(&mut |var| {
        let found = definitions.iter().find(|(defined, _)| *defined == var);
        found.map(|(_, definition)| definition.clone())
    });
}
