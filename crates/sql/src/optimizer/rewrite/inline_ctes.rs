//! Puts a CTE's definition in place of its scans, so that filters and joins can reach into it.
//!
//! As in PostgreSQL, that is done for a CTE that is read once. One that is read more often is copied only
//! where computing it again from columns is cheaper than storing its rows.

use albireo_expr::Expr;

use super::{add_projection, take};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::has_row_subquery;
use crate::optimizer::analysis::may_raise;
use crate::optimizer::physical::cost;
use crate::plan::{CteId, Op, Plan, SetInput};

/// The most operators that copies of one definition may add, which keeps a chain of CTEs from doubling
/// at each link.
const MAX_COPIED_OPERATORS: usize = 96;

impl Optimizer<'_> {
    pub(in crate::optimizer) fn inline_ctes(&mut self, plan: &mut Plan) {
        let Op::With {
            cte,
            definition,
            modifies: false,
            materialized: false,
            body,
            ..
        } = &mut plan.op
        else {
            return plan
                .inputs_mut()
                .into_iter()
                .for_each(|input| self.inline_ctes(input));
        };
        self.inline_ctes(&mut definition.plan);
        let Some(mut copies) = self.copies_for_scans(*cte, definition, body) else {
            return self.inline_ctes(body);
        };
        let mut subqueries = std::mem::take(&mut self.query.subqueries);
        let readers = subqueries
            .iter_mut()
            .flatten()
            .map(|subquery| &mut subquery.plan);
        for reader in readers.chain([&mut **body]) {
            reader.walk_mut(&mut |plan| {
                if is_scan_of(plan, *cte)
                    && let Some(copy) = copies.pop()
                {
                    self.replace_scan(plan, copy);
                }
            });
        }
        self.query.subqueries = subqueries;
        *plan = take(body);
        self.inline_ctes(plan);
    }

    /// One for each scan, or `None` if the CTE is to be stored.
    fn copies_for_scans(
        &mut self,
        cte: CteId,
        definition: &mut SetInput,
        body: &Plan,
    ) -> Option<Vec<SetInput>> {
        let subqueries = || {
            self.query
                .subqueries
                .iter()
                .flatten()
                .map(|subquery| &subquery.plan)
        };
        let in_subqueries: usize = subqueries().map(|plan| count_scans(plan, cte)).sum();
        let scans = in_subqueries + count_scans(body, cte);
        let in_recursive_step = &mut |plan: &Plan| matches!(&plan.op, Op::Recursive { inputs, .. } if count_scans(&inputs[1].plan, cte) > 0);
        if self.plan_is_volatile(&definition.plan)
            || body.any(in_recursive_step)
            || (in_subqueries > 0 && !definition.plan.free_vars().is_empty())
        {
            return None;
        }
        // A condition that can fail may rely on seeing only the finished rows of a CTE that is read twice.
        if scans > 1
            && (subqueries().chain([body]).any(tests_may_raise)
                || !self.is_cheaper_to_repeat(definition, scans))
        {
            return None;
        }
        let mut copies = Vec::new();
        for _ in 1..scans {
            let (plan, renaming) = self.duplicate(&definition.plan)?;
            let vars = definition
                .vars
                .iter()
                .map(|var| renaming.var(*var))
                .collect();
            copies.push(SetInput { plan, vars });
        }
        copies.push(SetInput {
            plan: take(&mut definition.plan),
            vars: std::mem::take(&mut definition.vars),
        });
        Some(copies)
    }

    fn is_cheaper_to_repeat(&mut self, definition: &SetInput, scans: usize) -> bool {
        if definition.plan.operator_count() * scans > MAX_COPIED_OPERATORS {
            return false;
        }
        let mut trial = definition.plan.clone();
        self.tidy(&mut trial, &mut definition.vars.clone());
        let (rows, once) = self.trial(trial, None);
        let scans = scans as f64;
        once.vectorized && once.cost * (scans - 1.0) < rows * cost::CTE_ROW * (scans + 1.0)
    }

    fn replace_scan(&self, scan: &mut Plan, copy: SetInput) {
        if let Op::CteScan { columns, .. } = std::mem::replace(scan, copy.plan).op {
            let names = columns
                .into_iter()
                .map(|(position, var)| (var, self.var_expr(copy.vars[position])));
            add_projection(scan, names.collect());
        }
    }
}

fn is_scan_of(plan: &Plan, cte: CteId) -> bool {
    matches!(plan.op, Op::CteScan { cte: id, .. } if id == cte)
}

fn count_scans(plan: &Plan, cte: CteId) -> usize {
    let mut count = 0;
    plan.walk(&mut |plan| count += usize::from(is_scan_of(plan, cte)));
    count
}

fn tests_may_raise(plan: &Plan) -> bool {
    // A condition with a subquery for each row is never moved.
    let raises = |condition: &Expr| may_raise(condition) && !has_row_subquery(condition);
    plan.any(&mut |plan| match &plan.op {
        Op::Filter { conditions, .. } => conditions.iter().any(raises),
        Op::Join(join) => join.conditions.iter().any(raises),
        _ => false,
    })
}
