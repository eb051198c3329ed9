//! Puts copies of a CTE's definition in place of its scans, where that is cheaper than storing its rows.

use albireo_expr::{Expr, VarId};

use super::{add_projection, take};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::has_row_subquery;
use crate::optimizer::analysis::may_raise;
use crate::optimizer::physical::cost;
use crate::plan::{CteId, Op, Plan, SetInput};

/// The most operators that copies of one definition may add, which keeps a chain of CTEs from doubling
/// at each link.
const MAX_COPIED_OPERATORS: usize = 64;

impl Optimizer<'_> {
    pub(in crate::optimizer) fn inline_ctes(&mut self, plan: &mut Plan) {
        for input in plan.inputs_mut() {
            self.inline_ctes(input);
        }
        let Op::With {
            cte,
            definition,
            modifies: false,
            materialized: false,
            body,
            ..
        } = &mut plan.op
        else {
            return;
        };
        let is_scan =
            &mut |plan: &Plan| matches!(plan.op, Op::CteScan { cte: id, .. } if id == *cte);
        let mut subqueries = self.query.subqueries.iter().flatten();
        if self.plan_is_volatile(&definition.plan)
            || subqueries.any(|subquery| subquery.plan.any(is_scan))
        {
            return;
        }
        // A condition that can fail relies on seeing only the CTE's finished rows.
        let tests_may_raise = body.any(&mut |plan| match &plan.op {
            Op::Filter { conditions, .. } => conditions.iter().any(raises_by_itself),
            Op::Join(join) => join.conditions.iter().any(raises_by_itself),
            _ => false,
        });
        let mut scans = Vec::new();
        if tests_may_raise || !collect_scans(body, *cte, false, &mut scans) {
            return;
        }
        if scans.len() > 1 && !self.is_cheaper_to_repeat(definition, scans.len()) {
            return;
        }
        let last = scans.pop();
        for scan in scans {
            // Whether it can be copied is the same each time, so none has been replaced yet.
            let Some((copy, renaming)) = self.duplicate(&definition.plan) else {
                return;
            };
            let vars: Vec<_> = definition
                .vars
                .iter()
                .map(|var| renaming.var(*var))
                .collect();
            self.replace_scan(scan, copy, &vars);
        }
        if let Some(scan) = last {
            self.replace_scan(scan, take(&mut definition.plan), &definition.vars);
        }
        *plan = take(body);
    }

    /// Stored rows are read by the row executor, which can cost more than computing them from columns.
    fn is_cheaper_to_repeat(&mut self, definition: &SetInput, scans: usize) -> bool {
        if definition.plan.operator_count() * scans > MAX_COPIED_OPERATORS {
            return false;
        }
        let mut trial = definition.plan.clone();
        self.tidy(&mut trial, &mut definition.vars.clone());
        let (rows, once) = self.trial(trial, None);
        let scans = scans as f64;
        once.vectorized && once.cost * (scans - 1.0) < rows * cost::STORED_ROW * (scans + 1.0)
    }

    fn replace_scan(&self, scan: &mut Plan, definition: Plan, vars: &[VarId]) {
        if let Op::CteScan { columns, .. } = std::mem::replace(scan, definition).op {
            let names = columns
                .into_iter()
                .map(|(position, var)| (var, self.var_expr(vars[position])));
            add_projection(scan, names.collect());
        }
    }
}

/// A condition with a subquery for each row is never moved.
fn raises_by_itself(condition: &Expr) -> bool {
    may_raise(condition) && !has_row_subquery(condition)
}

/// Fails if one of the scans runs many times.
fn collect_scans<'a>(
    plan: &'a mut Plan,
    cte: CteId,
    repeats: bool,
    scans: &mut Vec<&'a mut Plan>,
) -> bool {
    let second_repeats = match &plan.op {
        Op::CteScan { cte: id, .. } if *id == cte => {
            scans.push(plan);
            return !repeats;
        }
        Op::Recursive { .. } => true,
        Op::Join(join) => join.lateral,
        _ => false,
    };
    let mut inputs = plan.inputs_mut().into_iter().enumerate();
    inputs.all(|(position, input)| {
        collect_scans(
            input,
            cte,
            repeats || (second_repeats && position == 1),
            scans,
        )
    })
}
