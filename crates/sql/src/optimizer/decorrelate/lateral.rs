//! Lateral joins as plain ones.

use super::Outer;
use super::correlation::{Opened, works_for_all_keys};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::plan_may_raise;
use crate::optimizer::analysis::properties::gives_exactly_one_row;
use crate::optimizer::rewrite::{add_filter, add_projection, take};
use crate::plan::{Join, JoinKind, Op, Plan, SubqueryKind};

impl Optimizer<'_> {
    pub(super) fn unnest_lateral(&mut self, plan: &mut Plan, limit: Option<f64>) {
        let Op::Join(join) = &mut plan.op else {
            return;
        };
        if self.plan_is_volatile(&join.right) {
            return;
        }
        if join.kind == JoinKind::Inner && gives_exactly_one_row(&join.right) {
            if let Some(unnested) = self.unnest_aggregate(join, limit) {
                *plan = unnested;
            }
            return;
        }
        let mut right = join.right.clone();
        let Some(mut conditions) = self.pull_conditions(&mut right, &join.left.available_vars())
        else {
            return;
        };
        if works_for_all_keys(&right) {
            let pays = Outer::new(&mut join.left, limit)
                .is_some_and(|outer| self.join_pays(&join.right, false, &right, &outer));
            if !pays || plan_may_raise(&right) {
                return;
            }
        }
        conditions.append(&mut join.conditions);
        join.conditions = conditions;
        join.right = right;
        join.lateral = false;
    }

    /// Treats the right side as a scalar subquery with several results.
    fn unnest_aggregate(&mut self, join: &mut Join, limit: Option<f64>) -> Option<Plan> {
        let mut inputs = join.right.free_vars();
        let left = join.left.available_vars();
        inputs = inputs.iter().filter(|var| left.contains(*var)).collect();
        let (plan, renaming) = self.duplicate(&join.right)?;
        let subquery = Opened {
            plan,
            kind: SubqueryKind::Exists,
            bindings: inputs.iter().map(|var| (var, self.var_expr(var))).collect(),
            inputs,
        };
        let mut values = self.join_aggregate(subquery, &mut Outer::new(&mut join.left, limit)?)?;
        let originals = join.right.defined_vars();
        for (var, _) in &mut values {
            *var = originals
                .iter()
                .copied()
                .find(|original| renaming.var(*original) == *var)
                .unwrap_or(*var);
        }
        let mut plan = take(&mut join.left);
        add_projection(&mut plan, values);
        add_filter(&mut plan, std::mem::take(&mut join.conditions));
        Some(plan)
    }
}
