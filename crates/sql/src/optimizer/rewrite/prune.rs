//! Drops the columns, expressions and joins that nothing reads, and sets each operator's `output`.

use albireo_expr::{Expr, VarId};

use super::{remove_operator, take};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::rejects_nulls;
use crate::optimizer::analysis::properties::{gives_exactly_one_row, matches_at_most_once};
use crate::plan::{Join, JoinKind, Op, Plan, VarSet};

impl Optimizer<'_> {
    /// `needed` may hold variables that the plan knows nothing of.
    pub(in crate::optimizer) fn prune(&self, plan: &mut Plan, needed: &VarSet) {
        while self.drop_unused(plan, needed) {}

        let mut below = needed.clone();
        // What a change or a lock defines, it takes from the locked row and not from its input.
        if !matches!(plan.op, Op::Scan(_)) {
            plan.for_each_read(|var| below.insert(var));
            plan.for_each_defined(|var| below.remove(var));
        }
        match &mut plan.op {
            Op::Scan(scan) => {
                scan.filter
                    .iter()
                    .for_each(|condition| below.add_reads(condition));
                scan.columns.retain(|(_, var)| below.contains(*var));
            }
            Op::Join(join) => {
                self.prune(&mut join.right, &below);
                if join.lateral {
                    below.add_all(&join.right.free_vars());
                }
                self.prune(&mut join.left, &below);
            }
            _ => plan
                .inputs_mut()
                .into_iter()
                .for_each(|input| self.prune(input, &below)),
        }

        let mut output = std::mem::take(&mut plan.output);
        output.clear();
        let mut offer = |var| {
            if needed.contains(var) {
                output.push(var);
            }
        };
        plan.for_each_defined(&mut offer);
        for input in plan.transparent_inputs() {
            input.output.iter().copied().for_each(&mut offer);
        }
        output.sort_unstable();
        output.dedup();
        plan.output = output;
    }

    /// Tells whether another operator has taken this one's place.
    fn drop_unused(&self, plan: &mut Plan, needed: &VarSet) -> bool {
        let is_needed = |var: &VarId| needed.contains(*var);
        let is_idle = match &mut plan.op {
            Op::Project { exprs, .. } => {
                exprs.retain(|(var, expr)| is_needed(var) || self.is_volatile(expr));
                exprs.is_empty()
            }
            Op::Window(window) => {
                window.calls.retain(|(var, _)| is_needed(var));
                window.calls.is_empty()
            }
            Op::Aggregate(aggregation) => {
                aggregation.aggregates.retain(|(var, call)| {
                    is_needed(var) || call.arguments.iter().any(|expr| self.is_volatile(expr))
                });
                if aggregation.aggregates.is_empty() && gives_exactly_one_row(plan) {
                    *plan = Plan::default();
                }
                false
            }
            Op::SystemScan { columns, .. } | Op::CteScan { columns, .. } => {
                columns.retain(|(_, var)| is_needed(var));
                false
            }
            Op::Append { inputs, vars } => {
                for input in inputs {
                    let mut results = vars.iter();
                    input.vars.retain(|_| results.next().is_some_and(is_needed));
                }
                vars.retain(is_needed);
                false
            }
            Op::Join(join) => self.join_is_idle(join, needed),
            Op::Filter { input, conditions } => {
                if let Op::Join(join) = &mut input.op {
                    find_anti_join(join, conditions, needed);
                }
                if conditions.is_empty() {
                    *plan = take(input);
                    return true;
                }
                false
            }
            _ => false,
        };
        if is_idle {
            remove_operator(plan);
        }
        is_idle
    }

    /// Whether the join gives each left row once, and nothing that is needed besides.
    fn join_is_idle(&self, join: &Join, needed: &VarSet) -> bool {
        let is_idle = match join.kind {
            JoinKind::Mark(mark) => !needed.contains(mark),
            JoinKind::Left => {
                !needed.intersects(&join.right.available_vars())
                    && matches_at_most_once(&join.right, &join.conditions)
            }
            _ => false,
        };
        is_idle && !self.plan_is_volatile(&join.right)
    }
}

/// `a LEFT JOIN b ON a.k = b.k WHERE b.k IS NULL` keeps the rows that have no match.
fn find_anti_join(join: &mut Join, conditions: &mut Vec<Expr>, needed: &VarSet) {
    if join.kind != JoinKind::Left {
        return;
    }
    let right = join.right.available_vars();
    let mut on_right = conditions
        .iter()
        .enumerate()
        .filter(|(_, condition)| right.is_read_by(condition));
    let (Some((position, Expr::IsNull(tested))), None) = (on_right.next(), on_right.next()) else {
        return;
    };
    let is_tested = |var| tested.as_var() == Some(var);
    if !needed.intersects(&right)
        && join
            .conditions
            .iter()
            .any(|on| rejects_nulls(on, &is_tested))
    {
        join.kind = JoinKind::Anti;
        conditions.remove(position);
    }
}
