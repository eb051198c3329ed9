//! `EXISTS`, `IN`, `ANY` and `ALL` as semi, anti and mark joins.

use albireo_expr::{CompareOp, ElementTest, Expr, SubqueryId};
use albireo_types::Type;

use super::Outer;
use super::correlation::{Opened, peel_projections};
use super::quantified::inequality;
use crate::optimizer::analysis::conditions::{
    conjuncts, equality, equality_both_ways, is_not_null, is_null, join_key,
};
use crate::optimizer::analysis::may_raise;
use crate::optimizer::analysis::properties::{column_var, never_null};
use crate::optimizer::rewrite::{
    add_join, add_projection, aggregate, aggregate_call, remove_operator, substitute, take,
};
use crate::optimizer::{EngineChoice, Optimizer};
use crate::plan::{JoinKind, Op, Plan, Subquery, SubqueryKind};

/// Up to this many keys from a subquery are looked up as an array.
const MAX_KEY_ARRAY_ROWS: f64 = 500.0;
/// A change joins with an uncorrelated subquery only if its table is this many times larger.
const TARGET_JOIN_RATIO: f64 = 20.0;
/// Below this many outer rows, the row executor's hashed subplan is the cheaper way to treat nulls.
const MIN_ROWS_FOR_NULL_CHECK: f64 = 2000.0;

/// A subquery as the right side of a join.
struct Membership {
    plan: Plan,
    /// Which rows belong to the subquery for one outer row.
    correlation: Vec<Expr>,
    /// What `ANY` asks of such a row; `true` for `EXISTS`.
    test: Expr,
}

impl Membership {
    fn join(mut self, kind: JoinKind, outer: &mut Outer) {
        self.correlation.extend(self.test.conjuncts());
        add_join(outer.plan, kind, self.plan, self.correlation);
    }

    fn test_can_be_null(&self, outer: &Outer) -> bool {
        let known = |side: &Expr| never_null(side, &self.plan) || never_null(side, outer.plan);
        conjuncts(&self.test).iter().any(|part| match part {
            Expr::Compare(_, left, right) => !known(left) || !known(right),
            other => !known(other),
        })
    }

    fn correlation_has_key(&self, outer: &Outer) -> bool {
        let (left, right) = (outer.plan.available_vars(), self.plan.available_vars());
        self.correlation
            .iter()
            .any(|condition| join_key(condition, &left, &right).is_some())
    }
}

impl Optimizer<'_> {
    /// Enforces a whole condition of a filter below it, if it is a subquery or the negation of one.
    pub(super) fn join_condition(&mut self, condition: &Expr, outer: &mut Outer) -> bool {
        let (call, negated) = match condition {
            Expr::Not(inner) => (&**inner, true),
            other => (other, false),
        };
        if !matches!(call, Expr::Subquery { arguments, .. } if !arguments.is_empty()) {
            return false;
        }
        if !negated && outer.is_target() && self.look_up_key_array(call, outer).is_some() {
            return true;
        }
        let Some(subquery) = self
            .open(call)
            .filter(|subquery| inequality(subquery).is_none())
        else {
            return false;
        };
        // PostgreSQL makes a join of these too, so their conditions may meet the same rows there.
        let is_join_in_postgres = !negated || matches!(subquery.kind, SubqueryKind::Exists);
        let Some(mut membership) = self.membership(subquery, is_join_in_postgres, outer) else {
            return false;
        };
        if negated && membership.test_can_be_null(outer) {
            if membership.correlation_has_key(outer) {
                let unknown = is_null(membership.test.clone());
                membership.test = Expr::or(vec![membership.test, unknown]);
            } else {
                let Some(unknown) = self.unknown_unless_matched(&membership, outer) else {
                    return false;
                };
                self.push_down(outer.plan, vec![unknown.negated()]);
            }
        }
        membership.join(
            if negated {
                JoinKind::Anti
            } else {
                JoinKind::Semi
            },
            outer,
        );
        true
    }

    pub(super) fn join_mark(
        &mut self,
        call: &Expr,
        subquery: Opened,
        null_is_false: bool,
        outer: &mut Outer,
    ) -> Option<Expr> {
        let membership = self.membership(subquery, false, outer)?;
        let unknown = if null_is_false || !membership.test_can_be_null(outer) {
            Expr::bool(false)
        } else if membership.correlation_has_key(outer) {
            let again = self.open(call)?;
            let mut again = self.membership(again, false, outer)?;
            again.test = is_null(again.test);
            self.mark(again, outer)
        } else {
            self.unknown_unless_matched(&membership, outer)?
        };
        let unknown = Expr::and(vec![unknown, Expr::null(Type::BOOL)]);
        Some(Expr::or(vec![self.mark(membership, outer), unknown]))
    }

    fn mark(&mut self, membership: Membership, outer: &mut Outer) -> Expr {
        let mark = self.new_var("matched", Type::BOOL);
        membership.join(JoinKind::Mark(mark), outer);
        self.var_expr(mark)
    }

    fn membership(
        &mut self,
        mut subquery: Opened,
        may_reorder: bool,
        outer: &Outer,
    ) -> Option<Membership> {
        let mut test = match &subquery.kind {
            SubqueryKind::Exists => Expr::bool(true),
            SubqueryKind::Any { test, .. } => test.clone(),
            _ => return None,
        };
        let is_exists = matches!(subquery.kind, SubqueryKind::Exists);
        let is_correlated = subquery.is_correlated();
        strip_to_set(&mut subquery.plan, &mut test, is_exists, is_correlated);
        let test = subquery.bound(test);
        if !may_reorder && may_raise(&test) {
            return None;
        }
        let (plan, correlation) = match is_correlated {
            true => self.detach(&subquery, may_reorder, outer)?,
            false => (take(&mut subquery.plan), Vec::new()),
        };
        let membership = Membership {
            plan,
            correlation,
            test,
        };
        let pays = match is_correlated.then_some(&subquery.plan) {
            // Join ordering can still choose to look each row up.
            Some(_) if matches!(membership.plan.op, Op::Scan(_)) && !outer.is_target() => true,
            Some(original) => {
                let conditions =
                    [&membership.correlation[..], conjuncts(&membership.test)].concat();
                self.join_pays(original, true, &membership.plan, &conditions, outer)
            }
            None if outer.is_target() => {
                let (keys, _) = self.trial(membership.plan.clone(), None);
                let (rows, _) = self.trial(outer.plan.clone(), None);
                keys * TARGET_JOIN_RATIO < rows
            }
            None => true,
        };
        pays.then_some(membership)
    }

    /// For `x IN (SELECT y ...)` without correlation: whether finding no match makes it null rather than
    /// false. That is so if there is any `y`, and `x` or one of them is null.
    fn unknown_unless_matched(&mut self, membership: &Membership, outer: &Outer) -> Option<Expr> {
        let inner = membership.plan.available_vars();
        let outer_vars = outer.plan.available_vars();
        let (x, y) = equality_both_ways(&membership.test)
            .find(|(x, y)| !inner.is_read_by(x) && !outer_vars.is_read_by(y))?;
        let is_large = match self.context.engine {
            EngineChoice::Row => false,
            EngineChoice::Column => true,
            EngineChoice::Auto => self.trial(outer.plan.clone(), None).0 > MIN_ROWS_FOR_NULL_CHECK,
        };
        let reads_cte = membership
            .plan
            .any(&mut |plan| matches!(plan.op, Op::CteScan { .. }));
        let is_closed = !reads_cte && membership.plan.free_vars().is_empty() && inner.covers(y);
        if !is_large || !is_closed || !membership.correlation.is_empty() {
            return None;
        }
        let (input, renaming) = self.duplicate(&membership.plan)?;
        let has_null = self.new_var("has_null", Type::BOOL);
        let call = aggregate_call("bool_or", vec![is_null(renaming.applied(y))])?;
        let plan = aggregate(input, Vec::new(), vec![(has_null, call)]);
        let has_null = self.add_subquery(plan, SubqueryKind::Scalar(has_null), Type::BOOL);
        let either_null = Expr::or(vec![has_null.clone(), is_null(x.clone())]);
        Some(Expr::and(vec![is_not_null(has_null), either_null]))
    }

    /// Makes `key IN (SELECT ...)` into `key = ANY (ARRAY(SELECT ...))`, which an index scan can answer
    /// without a join. The subquery still runs once, so it may lock rows.
    fn look_up_key_array(&mut self, call: &Expr, outer: &mut Outer) -> Option<()> {
        let (Expr::Subquery { id, arguments, .. }, Op::Scan(scan)) = (call, &mut outer.plan.op)
        else {
            return None;
        };
        let subquery = self.query.subquery(*id)?;
        let (SubqueryKind::Any { operands, test }, [key]) = (&subquery.kind, &arguments[..]) else {
            return None;
        };
        let (operand, element) = equality(test)?;
        let is_indexed = scan.table.indexes.iter().any(|index| {
            index.keys.iter().any(|part| {
                key.as_var()
                    .is_some_and(|key| column_var(scan, part.column) == Some(key))
            })
        });
        if !is_indexed || operand.as_var() != operands.first().copied() || element.ty().array {
            return None;
        }
        let (mut plan, element) = (subquery.plan.clone(), element.clone());
        if self.trial(plan.clone(), None).0 > MAX_KEY_ARRAY_ROWS {
            return None;
        }
        let (var, ty) = (self.var_for(&element), element.ty().array_of());
        add_projection(&mut plan, vec![(var, element)]);
        scan.filter.push(Expr::Quantified {
            test: ElementTest::Compare(CompareOp::Eq),
            all: false,
            left: Box::new(key.clone()),
            array: Box::new(self.add_subquery(plan, SubqueryKind::Array(var), ty)),
        });
        Some(())
    }

    fn add_subquery(&mut self, plan: Plan, kind: SubqueryKind, ty: Type) -> Expr {
        let id = SubqueryId(self.query.subqueries.len() as u32);
        let inputs = Vec::new();
        self.query
            .subqueries
            .push(Some(Subquery { plan, kind, inputs }));
        Expr::Subquery {
            id,
            arguments: Vec::new(),
            ty,
        }
    }
}

/// Removes the operators on top that make no difference to which rows there are.
fn strip_to_set(plan: &mut Plan, test: &mut Expr, is_exists: bool, is_correlated: bool) {
    loop {
        if is_correlated {
            peel_projections(plan, test);
        }
        match &plan.op {
            Op::Sort { .. } => {}
            Op::Limit {
                count: Some(count),
                offset: None,
                ..
            } if is_exists && count.as_constant().and_then(|count| count.as_int()) > Some(0) => {}
            Op::Aggregate(aggregation)
                if aggregation.aggregates.is_empty()
                    && aggregation.grouping_sets.is_none()
                    && !aggregation.groups.is_empty() =>
            {
                substitute(test, &aggregation.groups);
            }
            _ => return,
        }
        remove_operator(plan);
    }
}
