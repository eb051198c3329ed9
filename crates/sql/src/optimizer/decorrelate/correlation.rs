//! Separates what a subquery reads from outside from the rest of its plan.

use albireo_expr::{CompareOp, Expr, Frame, SortKey, VarId, WindowCall, WindowFunction};
use albireo_types::Type;
use albireo_types::key::KeyOrder;

use super::Outer;
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::{equality_both_ways, equals, has_row_subquery};
use crate::optimizer::analysis::may_raise;
use crate::optimizer::rewrite::{add_filter, add_projection, remove_operator, substitute, take};
use crate::plan::{Aggregation, Join, JoinKind, Op, Plan, SubqueryKind, VarSet, Window};

/// A private copy of a subquery, to be taken apart.
pub struct Opened {
    pub plan: Plan,
    pub kind: SubqueryKind,
    /// The variables that it reads from outside.
    pub inputs: VarSet,
    /// What those, and the operands of an `Any`, are set to.
    pub bindings: Vec<(VarId, Expr)>,
}

impl Opened {
    pub fn is_correlated(&self) -> bool {
        self.plan.free_vars().intersects(&self.inputs)
    }

    /// The expression as the outer query must write it.
    pub fn bound(&self, mut expr: Expr) -> Expr {
        substitute(&mut expr, &self.bindings);
        expr
    }

    pub fn all_bound(&self, exprs: Vec<Expr>) -> Vec<Expr> {
        exprs.into_iter().map(|expr| self.bound(expr)).collect()
    }
}

impl Optimizer<'_> {
    pub(super) fn open(&mut self, call: &Expr) -> Option<Opened> {
        let Expr::Subquery { id, arguments, .. } = call else {
            return None;
        };
        if self.is_volatile(call) || arguments.iter().any(has_row_subquery) {
            return None;
        }
        let subquery = self.query.subquery(*id)?.clone();
        let (plan, renaming) = self.duplicate(&subquery.plan)?;
        let mut bound = subquery.inputs.clone();
        let mut kind = subquery.kind;
        match &mut kind {
            SubqueryKind::Scalar(var) | SubqueryKind::Array(var) => *var = renaming.var(*var),
            SubqueryKind::Exists => {}
            SubqueryKind::Any { operands, test } => {
                bound.extend(&*operands);
                renaming.apply(test);
            }
        }
        Some(Opened {
            plan,
            kind,
            inputs: subquery.inputs.into_iter().collect(),
            bindings: bound.into_iter().zip(arguments.iter().cloned()).collect(),
        })
    }

    /// The subquery's rows for all outer rows, and the conditions that pick those for one. `may_reorder`
    /// tells that PostgreSQL would make a join of it too, and so might raise the same errors.
    pub(super) fn detach(
        &mut self,
        subquery: &Opened,
        may_reorder: bool,
        outer: &Outer,
    ) -> Option<(Plan, Vec<Expr>)> {
        if let Some(detached) = self.detach_conditions(subquery, may_reorder) {
            return Some(detached);
        }
        let mut plan = subquery.plan.clone();
        if self.plan_may_raise(&plan) {
            return None;
        }
        let conditions = self.join_domain(&mut plan, subquery, outer, false)?;
        self.decorrelate_again(&mut plan);
        Some((plan, conditions))
    }

    pub(super) fn detach_conditions(
        &mut self,
        subquery: &Opened,
        may_reorder: bool,
    ) -> Option<(Plan, Vec<Expr>)> {
        let mut plan = subquery.plan.clone();
        let conditions = subquery.all_bound(self.pull_conditions(&mut plan, &subquery.inputs)?);
        let is_guarded = !may_reorder || works_for_all_keys(&plan);
        if conditions.iter().any(has_row_subquery)
            || (is_guarded && (conditions.iter().any(may_raise) || self.plan_may_raise(&plan)))
        {
            return None;
        }

        self.decorrelate_again(&mut plan);
        Some((plan, conditions))
    }

    /// Takes out the conditions that read `outer`, so that they can be tested on the plan's rows
    /// instead. `None`, with the plan spoilt, if something else reads `outer` too.
    pub(super) fn pull_conditions(&mut self, plan: &mut Plan, outer: &VarSet) -> Option<Vec<Expr>> {
        let pulled = self.pull(plan, outer)?;
        (!plan.free_vars().intersects(outer)).then_some(pulled)
    }

    fn pull(&mut self, plan: &mut Plan, outer: &VarSet) -> Option<Vec<Expr>> {
        let mut pulled = Vec::new();
        let own = match &mut plan.op {
            Op::Scan(scan) => Some(&mut scan.filter),
            Op::Filter { input, conditions } => {
                pulled = self.pull(input, outer)?;
                Some(conditions)
            }
            Op::Project { input, .. } | Op::Sort { input, .. } | Op::Expand { input, .. } => {
                pulled = self.pull(input, outer)?;
                None
            }
            Op::Join(join) if join.kind == JoinKind::Inner => {
                pulled = self.pull(&mut join.left, outer)?;
                let right = self.pull(&mut join.right, outer)?;
                let implied = implied_equalities(join, &pulled, &right, outer);
                join.conditions.extend(implied);
                pulled.extend(right);
                Some(&mut join.conditions)
            }
            Op::Join(join) if join.kind != JoinKind::Full => {
                pulled = self.pull(&mut join.left, outer)?;
                None
            }
            Op::Aggregate(aggregation) if !aggregation.groups.is_empty() => {
                let below = self.pull(&mut aggregation.input, outer)?;
                pulled = self.group_by_correlation(aggregation, below, outer)?;
                None
            }
            Op::Window(window) => {
                pulled = self.pull(&mut window.input, outer)?;
                window
                    .partition_by
                    .extend(inner_keys(&pulled, &window.input, outer)?);
                None
            }
            Op::Limit { input, .. } if input.free_vars().intersects(outer) => {
                return self.first_rows_for_each_key(plan, |optimizer, input| {
                    let pulled = optimizer.pull(input, outer)?;
                    Some((inner_keys(&pulled, input, outer)?, pulled))
                });
            }
            _ => None,
        };
        if let Some(own) = own {
            pulled.extend(own.extract_if(.., |condition| outer.is_read_by(condition)));
        }
        Some(pulled)
    }

    /// Makes a `Limit` give the first rows for each value of some keys. `detach` makes its input give the
    /// rows for all of them, and returns the keys.
    pub(super) fn first_rows_for_each_key<T>(
        &mut self,
        plan: &mut Plan,
        detach: impl FnOnce(&mut Self, &mut Plan) -> Option<(Vec<Expr>, T)>,
    ) -> Option<T> {
        let Op::Limit {
            input,
            count: Some(count),
            offset: None,
            ties,
        } = &mut plan.op
        else {
            return None;
        };
        let rows = count
            .as_constant()?
            .as_int()
            .filter(|rows| *rows > 0 && ties.is_empty())?;
        let mut input = take(input);
        let mut projections = Vec::new();
        while let Op::Project { exprs, .. } = &mut input.op {
            projections.push(std::mem::take(exprs));
            remove_operator(&mut input);
        }
        let mut order_by = Vec::new();
        if let Op::Sort { keys, .. } = &mut input.op {
            order_by = std::mem::take(keys);
            remove_operator(&mut input);
        }
        if super::is_ordered(&input) {
            return None;
        }
        let (keys, result) = detach(self, &mut input).filter(|(keys, _)| !keys.is_empty())?;
        if rows == 1 {
            let by_key = keys.iter().map(|key| SortKey {
                expr: key.clone(),
                order: KeyOrder::ASCENDING,
            });
            let sort = Op::Sort {
                input: Box::new(input),
                keys: by_key.chain(order_by).collect(),
                keep: None,
            };
            *plan = Plan::new(Op::DistinctOn {
                input: Box::new(Plan::new(sort)),
                keys,
            });
        } else {
            let number = self.new_var("row_number", Type::INT8);
            let is_early = Expr::compare(CompareOp::LtEq, self.var_expr(number), count.clone());
            let call = WindowCall {
                function: WindowFunction::RowNumber,
                arguments: Vec::new(),
                filter: None,
                frame: Frame::default(),
                ty: Type::INT8,
            };
            let window = Window {
                input,
                partition_by: keys,
                order_by,
                calls: vec![(number, call)],
            };
            *plan = Plan::new(Op::Window(Box::new(window)));
            add_filter(plan, vec![is_early]);
        }
        for exprs in projections.into_iter().rev() {
            add_projection(plan, exprs);
        }
        Some(result)
    }

    /// Lifts conditions over an aggregation by grouping on the inner side of each equality.
    pub(super) fn group_by_correlation(
        &mut self,
        aggregation: &mut Aggregation,
        mut conditions: Vec<Expr>,
        outer: &VarSet,
    ) -> Option<Vec<Expr>> {
        if aggregation.grouping_sets.is_some() && !conditions.is_empty() {
            return None;
        }
        let inner = aggregation.input.available_vars();
        for condition in conditions
            .iter_mut()
            .filter(|condition| inner.is_read_by(condition))
        {
            let (key, value) = key_and_value(condition, &inner, outer)?;
            let group = self.var_for(key);
            aggregation.groups.push((group, key.clone()));
            *condition = equals(self.var_expr(group), value.clone());
        }
        Some(conditions)
    }
}

fn key_and_value<'a>(
    condition: &'a Expr,
    inner: &VarSet,
    outer: &VarSet,
) -> Option<(&'a Expr, &'a Expr)> {
    equality_both_ways(condition)
        .find(|(key, value)| !outer.is_read_by(key) && !inner.is_read_by(value))
}

/// Columns of the two sides that equal the same outer value equal each other. Without that, the join
/// would lose its key along with its correlation.
fn implied_equalities(join: &Join, left: &[Expr], right: &[Expr], outer: &VarSet) -> Vec<Expr> {
    let mut inner = join.left.available_vars();
    inner.add_all(&join.right.available_vars());
    let key = |condition| {
        key_and_value(condition, &inner, outer).filter(|(key, _)| key.as_var().is_some())
    };
    let implied = right.iter().filter_map(key).filter_map(|(right, value)| {
        let (left, _) = left
            .iter()
            .filter_map(key)
            .find(|(_, other)| *other == value)?;
        Some(equals(left.clone(), right.clone()))
    });
    implied.collect()
}

/// What the conditions fix for one outer row. `None` unless they keep or drop all rows with equal keys.
fn inner_keys(conditions: &[Expr], plan: &Plan, outer: &VarSet) -> Option<Vec<Expr>> {
    let inner = plan.available_vars();
    let on_inner = conditions
        .iter()
        .filter(|condition| inner.is_read_by(condition));
    on_inner
        .map(|condition| Some(key_and_value(condition, &inner, outer)?.0.clone()))
        .collect()
}

/// Whether a plan without its correlation does work for keys that no outer row may ask for.
pub fn works_for_all_keys(plan: &Plan) -> bool {
    plan.any(&mut |plan| {
        matches!(
            plan.op,
            Op::Aggregate(_) | Op::Window(_) | Op::DistinctOn { .. }
        )
    })
}

/// Moves the select list out of the plan and into an expression over it.
pub fn peel_projections(plan: &mut Plan, reader: &mut Expr) {
    while let Op::Project { exprs, .. } = &plan.op {
        substitute(reader, exprs);
        remove_operator(plan);
    }
}
