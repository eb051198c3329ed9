//! Turns an outer join into an inner one where a condition above throws its null rows away. Right joins
//! become left joins, so that later passes need know only those.

use albireo_expr::Expr;

use crate::optimizer::analysis::conditions::rejects_nulls;
use crate::plan::{JoinKind, Op, Plan};

pub fn reduce_outer_joins(plan: &mut Plan) {
    let is_outer = |kind| matches!(kind, JoinKind::Left | JoinKind::Right | JoinKind::Full);
    if plan.any(&mut |plan| matches!(&plan.op, Op::Join(join) if is_outer(join.kind))) {
        reduce(plan, &[]);
    }
}

/// A row that fails one of `above` makes no difference to the result.
fn reduce(plan: &mut Plan, above: &[&Expr]) {
    match &mut plan.op {
        Op::Filter { input, conditions } => reduce(input, &both(above, conditions)),
        Op::Project { input, .. } | Op::Sort { input, .. } => reduce(input, above),
        Op::Join(join) => {
            let is_required = |side: &Plan| {
                let vars = side.available_vars();
                let is_null = |var| vars.contains(var);
                above
                    .iter()
                    .any(|condition| rejects_nulls(condition, &is_null))
            };
            if join.kind == JoinKind::Full && is_required(&join.left) {
                join.kind = JoinKind::Left;
            } else if join.kind == JoinKind::Full && is_required(&join.right) {
                join.kind = JoinKind::Right;
            }
            if join.kind == JoinKind::Right {
                std::mem::swap(&mut join.left, &mut join.right);
                join.kind = JoinKind::Left;
            }
            if join.kind == JoinKind::Left && is_required(&join.right) {
                join.kind = JoinKind::Inner;
            }
            let own = both(&[], &join.conditions);
            let all = both(above, &join.conditions);
            let (left, right): (&[&Expr], &[&Expr]) = match join.kind {
                JoinKind::Inner => (&all, &all),
                JoinKind::Semi => (&all, &own),
                JoinKind::Left | JoinKind::Anti | JoinKind::Mark(_) => (above, &own),
                _ => (&[], &[]),
            };
            reduce(&mut join.left, left);
            reduce(&mut join.right, right);
        }
        _ => plan
            .inputs_mut()
            .into_iter()
            .for_each(|input| reduce(input, &[])),
    }
}

fn both<'a>(above: &[&'a Expr], own: &'a [Expr]) -> Vec<&'a Expr> {
    above.iter().copied().chain(own).collect()
}
