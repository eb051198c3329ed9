//! Lateral joins as plain ones.

use super::Outer;
use super::correlation::Opened;
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::properties::gives_exactly_one_row;
use crate::optimizer::rewrite::{add_filter, add_projection, take};
use crate::plan::{Join, JoinKind, Op, Plan, SubqueryKind, VarSet};

impl Optimizer<'_> {
    pub(super) fn unnest_lateral(&mut self, plan: &mut Plan, limit: Option<f64>) {
        let Op::Join(join) = &mut plan.op else {
            return;
        };
        // A set-returning function of the left row gains nothing from a join.
        let reads_table = &mut |plan: &Plan| {
            matches!(
                plan.op,
                Op::Scan(_) | Op::CteScan { .. } | Op::SystemScan { .. }
            )
        };
        if self.plan_is_volatile(&join.right) || !join.right.any(reads_table) {
            return;
        }
        if join.kind == JoinKind::Inner && gives_exactly_one_row(&join.right) {
            if let Some(unnested) = self.unnest_aggregate(join, limit) {
                *plan = unnested;
            }
            return;
        }
        let subquery = self.as_subquery(join.right.clone(), &join.left);
        let outer = Outer::regardless_of_order(&mut join.left, limit);
        if let Some((right, mut conditions)) = self.detach(&subquery, true, &outer)
            && (is_plain_join(&right, &subquery.plan)
                || self.join_pays(&subquery.plan, false, &right, &conditions, &outer))
        {
            conditions.append(&mut join.conditions);
            join.conditions = conditions;
            join.right = right;
            join.lateral = false;
        }
    }

    fn as_subquery(&self, right: Plan, left: &Plan) -> Opened {
        let left = left.available_vars();
        let inputs: VarSet = right
            .free_vars()
            .iter()
            .filter(|var| left.contains(*var))
            .collect();
        Opened {
            plan: right,
            kind: SubqueryKind::Exists,
            bindings: inputs.iter().map(|var| (var, self.var_expr(var))).collect(),
            inputs,
        }
    }

    /// Treats the right side as a scalar subquery with several results.
    fn unnest_aggregate(&mut self, join: &mut Join, limit: Option<f64>) -> Option<Plan> {
        let (right, _) = self.duplicate(&join.right)?;
        let subquery = self.as_subquery(right, &join.left);
        let values = self.join_aggregate(
            subquery,
            &mut Outer::regardless_of_order(&mut join.left, limit),
        )?;
        let originals = join.right.defined_vars().into_iter();
        let mut plan = take(&mut join.left);
        add_projection(
            &mut plan,
            originals
                .zip(values)
                .map(|(var, (_, value))| (var, value))
                .collect(),
        );
        add_filter(&mut plan, std::mem::take(&mut join.conditions));
        Some(plan)
    }
}

/// Whether only conditions have moved, so that join ordering can still choose to look each row up.
fn is_plain_join(detached: &Plan, original: &Plan) -> bool {
    detached.operator_count() <= original.operator_count()
        && !super::correlation::works_for_all_keys(detached)
}
