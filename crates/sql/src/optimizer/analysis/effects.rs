//! What limits how often, and on which rows, an expression may be evaluated.

use albireo_expr::{Builtin, Expr, SubqueryId, Volatility};
use albireo_types::{Kind, Value};

use super::conditions::has_row_subquery;
use super::properties::gives_exactly_one_row;
use crate::optimizer::Optimizer;
use crate::plan::{Op, Plan, Subquery, SubqueryKind};

impl Optimizer<'_> {
    /// Whether two evaluations for one row could differ, or be noticed. A subquery without arguments
    /// runs once however often it is evaluated.
    pub(in crate::optimizer) fn is_volatile(&self, expr: &Expr) -> bool {
        expr.volatility() == Volatility::Volatile
            || (self.has_subqueries()
                && expr.any(&mut |expr| match expr {
                    Expr::Subquery { id, arguments, .. } if !arguments.is_empty() => {
                        let subquery = self.query.subquery(*id);
                        subquery.is_none_or(|subquery| self.subquery_is_volatile(subquery))
                    }
                    _ => false,
                }))
    }

    pub(in crate::optimizer) fn subquery_is_volatile(&self, subquery: &Subquery) -> bool {
        self.plan_is_volatile(&subquery.plan)
            || matches!(&subquery.kind, SubqueryKind::Any { test, .. } if self.is_volatile(test))
    }

    /// Whether running the plan twice, or not at all, could be noticed.
    pub(in crate::optimizer) fn plan_is_volatile(&self, plan: &Plan) -> bool {
        plan.any(&mut |plan| {
            let mut volatile = match &plan.op {
                Op::Lock(_) | Op::Insert(_) | Op::Update(_) | Op::Delete(_) => true,
                Op::Expand { calls, .. } => calls
                    .iter()
                    .any(|call| call.function.volatility == Volatility::Volatile),
                _ => false,
            };
            plan.for_each_expr(|expr| volatile |= self.is_volatile(expr));
            volatile
        })
    }

    /// Looks into the plan's subqueries too.
    pub(in crate::optimizer) fn plan_may_raise(&self, plan: &Plan) -> bool {
        plan.any(&mut |plan| self.operator_may_raise(plan))
    }

    pub(in crate::optimizer) fn operator_may_raise(&self, plan: &Plan) -> bool {
        let is_harmless = |id| {
            self.query.subquery(id).is_some_and(|subquery| {
                let fits = match &subquery.kind {
                    SubqueryKind::Exists => true,
                    SubqueryKind::Any { test, .. } => !may_raise(test),
                    SubqueryKind::Scalar(_) => gives_exactly_one_row(&subquery.plan),
                    SubqueryKind::Array(_) => false,
                };
                fits && !self.plan_may_raise(&subquery.plan)
            })
        };
        let mut raises = false;
        plan.for_each_expr(|expr| raises |= may_raise_unless(expr, &is_harmless));
        raises
    }

    /// Whether a condition may be tested anywhere that its variables are known. One that runs a subquery
    /// for each row stays put, where it sees the fewest rows and can become a join.
    pub(in crate::optimizer) fn is_movable(&self, condition: &Expr) -> bool {
        condition.volatility() != Volatility::Volatile
            && !(self.has_subqueries() && has_row_subquery(condition))
    }
}

/// Like `Expr::can_fail`, but leaves out the errors that need a number of a hundred thousand digits or a
/// date after the year 290000. PostgreSQL makes no promise about those, as it reorders freely too.
pub fn may_raise(expr: &Expr) -> bool {
    may_raise_unless(expr, &|_| false)
}

fn may_raise_unless(expr: &Expr, is_harmless: &dyn Fn(SubqueryId) -> bool) -> bool {
    if !expr.can_fail() {
        return false;
    }
    let harmless = match expr {
        Expr::Call(function, arguments, ty) => {
            let constant = arguments.get(1).and_then(Expr::as_constant);
            let exact = ty.is(Kind::Numeric);
            match function.op {
                Some(Builtin::Multiply | Builtin::Negate | Builtin::Abs) => exact,
                Some(Builtin::Add | Builtin::Subtract) => {
                    let moment =
                        matches!(ty.kind, Kind::Date | Kind::Timestamp | Kind::TimestampTz);
                    exact || (moment && constant.is_some())
                }
                Some(Builtin::Divide | Builtin::Modulo) => match constant {
                    Some(Value::Int(divisor)) => *divisor > 0,
                    Some(Value::Numeric(divisor)) => !divisor.is_zero(),
                    _ => false,
                },
                _ => !function.can_fail,
            }
        }
        Expr::Cast { input, to, .. } => {
            (input.ty().is(Kind::Date) && to.is(Kind::Timestamp))
                || !albireo_expr::cast::can_fail(input.ty(), *to)
        }
        Expr::Subquery { id, arguments, .. } => arguments.is_empty() || is_harmless(*id),
        Expr::Array(..) | Expr::Quantified { .. } => false,
        _ => true,
    };
    !harmless
        || expr
            .children()
            .into_iter()
            .any(|child| may_raise_unless(child, is_harmless))
}
