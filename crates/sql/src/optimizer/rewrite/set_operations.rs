//! INTERSECT and EXCEPT as semi and anti joins, which can be reordered and vectorized.

use albireo_expr::Expr;

use super::{add_join, take};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::not_distinct;
use crate::optimizer::analysis::properties::never_null;
use crate::plan::{JoinKind, Op, Plan, SetKind};

impl Optimizer<'_> {
    /// With `ALL` they count duplicates, which no join does.
    pub(in crate::optimizer) fn join_set_operations(&self, plan: &mut Plan) {
        for input in plan.inputs_mut() {
            self.join_set_operations(input);
        }
        let Op::SetOperation {
            kind,
            all: false,
            inputs,
            vars,
        } = &mut plan.op
        else {
            return;
        };
        let [left, right] = &mut **inputs;
        // A join may skip its right side.
        if vars.is_empty()
            || self.plan_is_volatile(&left.plan)
            || self.plan_is_volatile(&right.plan)
        {
            return;
        }
        let columns: Vec<Expr> = left.vars.iter().map(|var| self.var_expr(*var)).collect();
        let conditions = columns.iter().zip(&right.vars).map(|(column, other)| {
            let other = self.var_expr(*other);
            let has_nulls = !never_null(column, &left.plan) && !never_null(&other, &right.plan);
            not_distinct(column.clone(), other, has_nulls)
        });
        let conditions = conditions.collect();
        let kind = if *kind == SetKind::Intersect {
            JoinKind::Semi
        } else {
            JoinKind::Anti
        };
        let mut joined = take(&mut left.plan);
        add_join(&mut joined, kind, take(&mut right.plan), conditions);
        *plan = super::aggregate(
            joined,
            vars.iter().copied().zip(columns).collect(),
            Vec::new(),
        );
    }
}
