//! `x < ANY (SELECT y ...)` as a comparison with the greatest `y`, and likewise for `ALL` and the other
//! inequalities. As a join it would compare every pair.

use albireo_expr::{CompareOp, Expr};
use albireo_types::Type;

use super::Outer;
use super::correlation::Opened;
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::{is_not_null, is_null};
use crate::optimizer::analysis::may_raise;
use crate::optimizer::rewrite::{add_join, aggregate, aggregate_call, replace, substitute};
use crate::plan::{JoinKind, SubqueryKind};

/// The test as `x op y`, where only `y` reads the subquery's rows.
pub fn inequality(subquery: &Opened) -> Option<(&Expr, CompareOp, &Expr)> {
    let SubqueryKind::Any {
        test: Expr::Compare(op, x, y),
        operands,
    } = &subquery.kind
    else {
        return None;
    };
    let reads_operand = operands
        .iter()
        .any(|operand| y.any(&mut |part| part.as_var() == Some(*operand)));
    let fits = !matches!(op, CompareOp::Eq | CompareOp::NotEq)
        && !reads_operand
        && !subquery.plan.available_vars().is_read_by(x)
        && !may_raise(y);
    fits.then_some((x, *op, y))
}

impl Optimizer<'_> {
    pub(super) fn join_extreme(&mut self, mut subquery: Opened, outer: &mut Outer) -> Option<Expr> {
        let (x, op, y) = inequality(&subquery)?;
        let name = if matches!(op, CompareOp::Lt | CompareOp::LtEq) {
            "max"
        } else {
            "min"
        };
        let extreme_call = aggregate_call(name, vec![y.clone()])?;
        let (extreme, has_null) = (
            self.new_var(name, extreme_call.ty),
            self.new_var("has_null", Type::BOOL),
        );
        let calls = vec![
            (extreme, extreme_call),
            (
                has_null,
                aggregate_call("bool_or", vec![is_null(y.clone())])?,
            ),
        ];
        // `has_null` is itself null if there are no rows, and then no `x` passes.
        let passes = Expr::compare(op, subquery.bound(x.clone()), self.var_expr(extreme));
        let unknown = Expr::and(vec![self.var_expr(has_null), Expr::null(Type::BOOL)]);
        let mut value = Expr::and(vec![
            is_not_null(self.var_expr(has_null)),
            Expr::or(vec![passes, unknown]),
        ]);
        replace(&mut subquery.plan, |rows| {
            aggregate(rows, Vec::new(), calls)
        });
        if subquery.is_correlated() {
            substitute(&mut value, &self.join_aggregate(subquery, outer)?);
        } else if outer.is_target() || self.plan_may_raise(&subquery.plan) {
            return None;
        } else {
            add_join(outer.plan, JoinKind::Inner, subquery.plan, Vec::new());
        }
        Some(value)
    }
}
