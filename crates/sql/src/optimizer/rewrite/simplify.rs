//! Folds constants, and brings conditions into lists of simple conjuncts.

use albireo_expr::{Expr, VarId};

use super::{no_rows, remove_operator};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::{conjuncts, equality_both_ways};
use crate::plan::{JoinKind, Op, Plan};

/// Looking for what all arms of an `OR` share is quadratic in the size of one arm.
const MAX_FACTORED_CONJUNCTS: usize = 64;

impl Optimizer<'_> {
    pub(in crate::optimizer) fn simplify(&self, plan: &mut Plan) {
        for input in plan.inputs_mut() {
            self.simplify(input);
        }
        plan.for_each_expr_mut(|expr| self.fold(expr));
        match &mut plan.op {
            Op::Filter { conditions, .. } => {
                self.simplify_conditions(conditions);
                if conditions.is_empty() {
                    remove_operator(plan);
                } else if conditions.iter().any(never_holds) {
                    self.make_empty(plan);
                }
            }
            Op::Join(join) => {
                self.simplify_conditions(&mut join.conditions);
                let filters = matches!(join.kind, JoinKind::Inner | JoinKind::Semi);
                if filters && join.conditions.iter().any(never_holds) {
                    self.make_empty(plan);
                }
            }
            Op::Sort { keys, .. } => {
                keys.retain(|key| key.expr.as_constant().is_none());
                if keys.is_empty() {
                    remove_operator(plan);
                }
            }
            _ => {}
        }
    }

    pub(in crate::optimizer) fn fold(&self, expr: &mut Expr) {
        match self.context.parameters {
            Some(parameters) => {
                expr.bind_parameters(parameters);
                expr.fold_stable(self.context.env);
            }
            None => expr.fold(self.context.env),
        }
    }

    fn make_empty(&self, plan: &mut Plan) {
        let changes_rows = &mut |plan: &Plan| matches!(plan.op, Op::With { modifies: true, .. });
        if !plan.any(changes_rows) {
            *plan = no_rows(plan.available_vars().iter().collect());
        }
    }

    pub(in crate::optimizer) fn simplify_conditions(&self, conditions: &mut Vec<Expr>) {
        let is_compound = |condition: &Expr| {
            matches!(
                condition,
                Expr::And(_) | Expr::Or(_) | Expr::Not(_) | Expr::Const(_)
            )
        };
        if conditions.iter().any(is_compound) {
            let normal = conditions
                .drain(..)
                .flat_map(|condition| self.normal_form(condition).conjuncts());
            *conditions = normal
                .filter(|condition| *condition != Expr::bool(true))
                .collect();
        }
    }

    /// Moves `NOT` inwards, and takes out of each `OR` what all of its arms require.
    fn normal_form(&self, condition: Expr) -> Expr {
        let all = |items: Vec<Expr>| {
            items
                .into_iter()
                .map(|item| self.normal_form(item))
                .collect()
        };
        let negated = |items: Vec<Expr>| items.into_iter().map(Expr::negated).collect();
        match condition {
            Expr::And(items) => Expr::and(all(items)),
            Expr::Or(items) => match Expr::or(all(items)) {
                condition if self.is_volatile(&condition) => condition,
                condition => self.factor(condition.disjuncts()),
            },
            Expr::Not(inner) => match *inner {
                Expr::And(items) => self.normal_form(Expr::Or(negated(items))),
                Expr::Or(items) => self.normal_form(Expr::And(negated(items))),
                Expr::Not(twice) => self.normal_form(*twice),
                Expr::Compare(op, left, right) => Expr::Compare(op.negated(), left, right),
                other => other.negated(),
            },
            other => other,
        }
    }

    fn factor(&self, arms: Vec<Expr>) -> Expr {
        let candidates = arms.first().map_or(&[][..], conjuncts);
        let in_every_arm =
            |candidate: &&Expr| arms.iter().all(|arm| conjuncts(arm).contains(candidate));
        let candidates = candidates.iter().take(MAX_FACTORED_CONJUNCTS);
        let mut common: Vec<Expr> = candidates.filter(in_every_arm).cloned().collect();
        let rest: Vec<Expr> = arms
            .into_iter()
            .map(|arm| {
                let mut own = arm.conjuncts();
                own.retain(|conjunct| !common.contains(conjunct));
                Expr::and(own)
            })
            .collect();
        if !rest.contains(&Expr::bool(true)) {
            common.push(self.as_in_list(&rest).unwrap_or_else(|| Expr::or(rest)));
        }
        Expr::and(common)
    }

    /// `a = 1 OR a = 2` as `a IN (1, 2)`, which an index can answer.
    fn as_in_list(&self, arms: &[Expr]) -> Option<Expr> {
        fn compared(arm: &Expr) -> Option<(VarId, &Expr, &Expr)> {
            equality_both_ways(arm).find_map(|(column, value)| {
                let is_value = matches!(value, Expr::Const(_) | Expr::Param(..));
                Some((column.as_var().filter(|_| is_value)?, column, value))
            })
        }
        let (var, column, _) = compared(arms.first()?)?;
        let values = arms.iter().map(|arm| {
            let (other, _, value) = compared(arm)?;
            (other == var).then(|| value.clone())
        });
        let mut list = Expr::InList(Box::new(column.clone()), values.collect::<Option<_>>()?);
        self.fold(&mut list);
        Some(list)
    }
}

fn never_holds(condition: &Expr) -> bool {
    condition
        .as_constant()
        .is_some_and(|value| value.as_bool() != Some(true))
}
