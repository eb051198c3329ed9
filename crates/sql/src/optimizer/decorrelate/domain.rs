//! Decorrelates a plan of any shape, after Neumann and Kemper's "Unnesting Arbitrary Queries".
//!
//! The domain is the set of values that the subquery's inputs take. It is joined in below whatever reads
//! them, and each operator above is made to work for each value apart. The paper shares the outer rows
//! between both uses; here the outer plan runs again, which keeps the plan a tree.

use albireo_expr::{AggregateCall, AggregateKind, Expr, VarId};

use super::Outer;
use super::correlation::Opened;
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::not_distinct;
use crate::optimizer::analysis::may_raise;
use crate::optimizer::analysis::properties::{equal_means_identical, never_null};
use crate::optimizer::rewrite::{add_filter, add_join, add_projection, aggregate, substitute};
use crate::plan::{JoinKind, Op, Plan, VarSet};

/// The most operators that repeating the outer plan may add for one subquery. It doubles with each, so a
/// query with many subqueries soon stops.
const MAX_REPEATED_OPERATORS: usize = 64;

/// For each input, the variable that holds its value in a plan's rows.
pub type Keys = Vec<(VarId, Expr)>;

struct Domain<'a> {
    outer: &'a Plan,
    bindings: Keys,
    inputs: &'a VarSet,
    has_nulls: Vec<bool>,
    room: usize,
}

impl Domain<'_> {
    fn is_read_by(&self, plan: &Plan) -> bool {
        plan.free_vars().intersects(self.inputs)
    }

    fn same(&self, left: &Keys, right: &Keys) -> Vec<Expr> {
        let pairs = left.iter().zip(right).zip(&self.has_nulls);
        pairs
            .map(|(((_, a), (_, b)), has_nulls)| not_distinct(a.clone(), b.clone(), *has_nulls))
            .collect()
    }
}

impl Optimizer<'_> {
    /// Makes the plan give its rows for all outer rows at once. Gives the conditions that pick those for
    /// one outer row. `grouped` asks that an aggregation on top give no row where its input has none.
    pub(super) fn join_domain(
        &mut self,
        plan: &mut Plan,
        subquery: &Opened,
        outer: &Outer,
        grouped: bool,
    ) -> Option<Vec<Expr>> {
        let mut bindings = subquery.bindings.clone();
        bindings.retain(|(input, _)| subquery.inputs.contains(*input));
        let is_exact =
            |(_, value): &(VarId, Expr)| equal_means_identical(value.ty()) && !may_raise(value);
        if bindings.is_empty() || !bindings.iter().all(is_exact) || outer.plan.any(&mut may_vary) {
            return None;
        }
        let mut domain = Domain {
            outer: outer.plan,
            has_nulls: bindings
                .iter()
                .map(|(_, value)| !never_null(value, outer.plan))
                .collect(),
            bindings,
            inputs: &subquery.inputs,
            room: MAX_REPEATED_OPERATORS,
        };
        let keys = if grouped {
            self.group_by_domain(plan, &mut domain)?
        } else {
            self.unnest(plan, &mut domain)?
        };
        self.push_down(plan, Vec::new());
        Some(domain.same(&keys, &domain.bindings))
    }

    fn domain_rows(&mut self, domain: &mut Domain) -> Option<(Plan, Keys)> {
        domain.room = domain.room.checked_sub(domain.outer.operator_count())?;
        let (outer, renaming) = self.duplicate(domain.outer)?;
        let mut keys: Keys = domain
            .bindings
            .iter()
            .map(|(input, value)| (*input, renaming.applied(value)))
            .collect();
        let groups = self.redefine(&mut keys);
        Some((aggregate(outer, groups, Vec::new()), keys))
    }

    /// Moves the keys to new variables, and gives the definitions of those.
    fn redefine(&mut self, keys: &mut Keys) -> Vec<(VarId, Expr)> {
        let definitions = keys.iter_mut().map(|(_, key)| {
            let var = self.var_for(key);
            (var, std::mem::replace(key, self.var_expr(var)))
        });
        definitions.collect()
    }

    fn unnest(&mut self, plan: &mut Plan, domain: &mut Domain) -> Option<Keys> {
        let is_correlated = domain.is_read_by(plan);
        let columns = |keys: &Keys| keys.iter().map(|(_, key)| key.clone()).collect::<Vec<_>>();
        let keys = match &mut plan.op {
            _ if !is_correlated => {
                let (rows, keys) = self.domain_rows(domain)?;
                add_join(plan, JoinKind::Inner, rows, Vec::new());
                return Some(keys);
            }
            Op::Scan(scan) => {
                let conditions = scan
                    .filter
                    .extract_if(.., |condition| domain.inputs.is_read_by(condition))
                    .collect();
                let keys = self.unnest(plan, domain)?;
                add_filter(plan, conditions);
                keys
            }
            Op::Filter { input, .. } | Op::Project { input, .. } | Op::Expand { input, .. } => {
                self.unnest(input, domain)?
            }
            Op::Join(join) => match (
                join.kind,
                domain.is_read_by(&join.left),
                domain.is_read_by(&join.right),
            ) {
                (JoinKind::Full, ..) => return None,
                (_, _, reads_right) if !reads_right || join.lateral => {
                    self.unnest(&mut join.left, domain)?
                }
                (JoinKind::Inner, false, _) => self.unnest(&mut join.right, domain)?,
                _ => {
                    let keys = self.unnest(&mut join.left, domain)?;
                    let right = self.unnest(&mut join.right, domain)?;
                    join.conditions.extend(domain.same(&keys, &right));
                    keys
                }
            },
            Op::Aggregate(aggregation) if aggregation.groups.is_empty() => {
                self.unnest_single_group(plan, domain)?
            }
            Op::Aggregate(_) => self.group_by_domain(plan, domain)?,
            Op::Window(window) => {
                let keys = self.unnest(&mut window.input, domain)?;
                window.partition_by.extend(columns(&keys));
                keys
            }
            Op::Limit { .. } => self.first_rows_for_each_key(plan, |optimizer, input| {
                let keys = optimizer.unnest(input, domain)?;
                Some((columns(&keys), keys))
            })?,
            Op::Append { inputs, vars } => {
                let mut keys = domain.bindings.clone();
                vars.extend(self.redefine(&mut keys).into_iter().map(|(var, _)| var));
                for input in inputs {
                    let own = self.unnest(&mut input.plan, domain)?;
                    input
                        .vars
                        .extend(own.iter().filter_map(|(_, key)| key.as_var()));
                }
                keys
            }
            _ => return None,
        };
        read_keys(plan, &keys);
        Some(keys)
    }

    fn group_by_domain(&mut self, plan: &mut Plan, domain: &mut Domain) -> Option<Keys> {
        let Op::Aggregate(aggregation) = &mut plan.op else {
            return None;
        };
        // The likes of `array_agg` would show that a sort below has lost its order.
        if aggregation.grouping_sets.is_some() || super::is_ordered(&aggregation.input) {
            return None;
        }
        let below = self.unnest(&mut aggregation.input, domain)?;
        let mut keys = below.clone();
        aggregation.groups.extend(self.redefine(&mut keys));
        read_keys(plan, &below);
        Some(keys)
    }

    /// An aggregation without GROUP BY has a row for each value of the domain, even one with no input.
    fn unnest_single_group(&mut self, plan: &mut Plan, domain: &mut Domain) -> Option<Keys> {
        let originals = plan.defined_vars();
        let (mut grouped, _) = self.duplicate(plan)?;
        let group_keys = self.group_by_domain(&mut grouped, domain)?;
        let values = self.values_after_left_join(&mut grouped)?;
        let (mut rows, keys) = self.domain_rows(domain)?;
        add_join(
            &mut rows,
            JoinKind::Left,
            grouped,
            domain.same(&keys, &group_keys),
        );
        add_projection(
            &mut rows,
            originals
                .into_iter()
                .zip(values)
                .map(|(var, (_, value))| (var, value))
                .collect(),
        );
        *plan = rows;
        Some(keys)
    }
}

fn read_keys(plan: &mut Plan, keys: &Keys) {
    plan.walk_mut(&mut |plan| plan.for_each_expr_mut(|expr| substitute(expr, keys)));
}

/// Whether two runs of the operator could give different rows.
fn may_vary(plan: &Plan) -> bool {
    let is_exact = |call: &AggregateCall| match call.function.kind {
        AggregateKind::Sum | AggregateKind::Avg => !call.ty.kind.is_float(),
        kind => {
            !matches!(kind, AggregateKind::AnyValue | AggregateKind::Other)
                && equal_means_identical(call.ty)
        }
    };
    match &plan.op {
        Op::Limit { .. } | Op::DistinctOn { .. } | Op::Window(_) | Op::SystemScan { .. } => true,
        Op::Aggregate(aggregation) => !aggregation
            .aggregates
            .iter()
            .all(|(_, call)| is_exact(call)),
        _ => false,
    }
}
