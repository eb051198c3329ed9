//! Copies of plans, with variables of their own.

use albireo_expr::{Expr, VarId};

use crate::optimizer::Optimizer;
use crate::plan::{JoinKind, Op, Plan};

/// Copying at each level of deeply nested subqueries would take quadratic time.
const MAX_OPERATORS: usize = 64;

/// From the variables that a plan defines to those of its copy.
#[derive(Default)]
pub struct Renaming(foldhash::HashMap<VarId, VarId>);

impl Renaming {
    pub fn var(&self, var: VarId) -> VarId {
        self.0.get(&var).copied().unwrap_or(var)
    }

    pub fn apply(&self, expr: &mut Expr) {
        if let Expr::Var(var, _) = expr {
            *var = self.var(*var);
        }
        for child in expr.children_mut() {
            self.apply(child);
        }
    }

    pub fn applied(&self, expr: &Expr) -> Expr {
        let mut copy = expr.clone();
        self.apply(&mut copy);
        copy
    }
}

impl Optimizer<'_> {
    /// `None` if the plan is huge, is volatile, or defines a CTE, which a query may do only once.
    pub(in crate::optimizer) fn duplicate(&mut self, plan: &Plan) -> Option<(Plan, Renaming)> {
        let defines_cte =
            &mut |plan: &Plan| matches!(plan.op, Op::With { .. } | Op::Recursive { .. });
        if plan.operator_count() > MAX_OPERATORS
            || plan.any(defines_cte)
            || self.plan_is_volatile(plan)
        {
            return None;
        }
        let mut renaming = Renaming::default();
        plan.walk(&mut |plan| {
            plan.for_each_defined(|var| {
                renaming.0.insert(var, self.copy_var(var));
            });
        });
        let mut copy = plan.clone();
        copy.walk_mut(&mut |plan| {
            plan.for_each_expr_mut(|expr| renaming.apply(expr));
            for_each_named_var(plan, |var| *var = renaming.var(*var));
        });
        Some((copy, renaming))
    }
}

/// Visits the variables that an operator mentions outside expressions.
fn for_each_named_var(plan: &mut Plan, mut visit: impl FnMut(&mut VarId)) {
    plan.output.iter_mut().for_each(&mut visit);
    match &mut plan.op {
        Op::Values { vars, .. } => vars.iter_mut().for_each(visit),
        Op::Scan(scan) => {
            let columns = scan.columns.iter_mut().map(|(_, var)| var);
            columns.chain(&mut scan.key).for_each(visit);
        }
        Op::SystemScan { columns, .. } | Op::CteScan { columns, .. } => {
            columns.iter_mut().for_each(|(_, var)| visit(var));
        }
        Op::Project { exprs, .. } => exprs.iter_mut().for_each(|(var, _)| visit(var)),
        Op::Expand {
            calls, ordinality, ..
        } => {
            let columns = calls.iter_mut().flat_map(|call| &mut call.vars);
            columns.chain(ordinality).for_each(visit);
        }
        Op::Join(join) => {
            if let JoinKind::Mark(var) = &mut join.kind {
                visit(var);
            }
        }
        Op::Aggregate(aggregation) => {
            let groups = aggregation.groups.iter_mut().map(|(var, _)| var);
            let calls = aggregation.aggregates.iter_mut().map(|(var, _)| var);
            let sets = aggregation
                .grouping_sets
                .iter_mut()
                .map(|sets| &mut sets.set_number);
            groups.chain(calls).chain(sets).for_each(visit);
        }
        Op::Window(window) => window.calls.iter_mut().for_each(|(var, _)| visit(var)),
        Op::Append { inputs, vars } => {
            let read = inputs.iter_mut().flat_map(|input| &mut input.vars);
            read.chain(vars).for_each(visit);
        }
        Op::SetOperation { inputs, vars, .. } => {
            let read = inputs.iter_mut().flat_map(|input| &mut input.vars);
            read.chain(vars).for_each(visit);
        }
        _ => {}
    }
}
