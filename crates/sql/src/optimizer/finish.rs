//! The last pass: which engine runs each operator, and the operators' ids.

use super::Optimizer;
use super::physical::route_scan;
use super::rewrite::add_filter;
use crate::plan::{Access, Op, Plan, Query, VarSet};

impl Optimizer<'_> {
    /// Columns stay columns for as far up as the analytic engine can take them.
    pub(super) fn mark_vectorized(&self, plan: &mut Plan) {
        if matches!(&plan.op, Op::Scan(scan) if matches!(scan.access, Access::Columns)) {
            return self.mark_column_scan(plan);
        }
        let mut reads_columns = false;
        for input in plan.inputs_mut() {
            self.mark_vectorized(input);
            reads_columns |= input.vectorized;
        }
        plan.vectorized = reads_columns && self.is_vectorizable(plan);
    }

    fn is_vectorizable(&self, plan: &Plan) -> bool {
        (self.context.vectorizable)(plan, &self.query)
    }

    /// Conditions that the analytic engine cannot test move to a filter above the scan.
    fn mark_column_scan(&self, plan: &mut Plan) {
        plan.vectorized = true;
        if self.is_vectorizable(plan) {
            return;
        }
        let mut probe = plan.clone();
        let Op::Scan(scan) = &mut plan.op else {
            return;
        };
        let mut refused = Vec::new();
        for condition in std::mem::take(&mut scan.filter) {
            if let Op::Scan(probe) = &mut probe.op {
                probe.filter = vec![condition.clone()];
            }
            // An earlier condition may be what keeps this one from failing.
            let is_guarded = !refused.is_empty() && condition.can_fail();
            if !is_guarded && self.is_vectorizable(&probe) {
                scan.filter.push(condition);
            } else {
                refused.push(condition);
            }
        }
        let (needed, rows): (VarSet, _) = (plan.output.iter().copied().collect(), plan.rows);
        add_filter(plan, refused);
        plan.rows = rows;
        self.prune(plan, &needed);
    }
}

/// Numbers the operators, and tells each scan which shards it needs.
pub fn complete_operators(query: &mut Query) {
    let mut count = 0;
    let mut number = |plan: &mut Plan| {
        route_scan(plan);
        plan.id = count;
        count += 1;
    };
    query.root.walk_mut(&mut number);
    for subquery in query.subqueries.iter_mut().flatten() {
        subquery.plan.walk_mut(&mut number);
    }
    query.node_count = count;
}
