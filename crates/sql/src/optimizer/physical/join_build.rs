//! Builds the operators for a chosen order of joins.

use albireo_expr::Expr;

use super::access::Stores;
use super::join_costs::{Method, Step, StepId, becomes_known};
use super::join_graph::{JoinGraph, Set, single};
use super::{Chosen, Wanted, cost};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::{equals, join_key};
use crate::optimizer::rewrite::{add_filter, aggregate, take};
use crate::plan::{Join, JoinKind, Op, Plan};

impl Optimizer<'_> {
    pub(super) fn build_joins(
        &mut self,
        graph: &mut JoinGraph,
        steps: &[Step],
        id: StepId,
    ) -> Plan {
        let step = steps[id];
        let Some((first, second, method)) = step.join else {
            return take(&mut graph.relations[step.set.trailing_zeros() as usize].plan);
        };
        let (a, b) = (steps[first], steps[second]);
        let attachment = graph
            .relations
            .get_mut(second)
            .and_then(|relation| relation.attachment.take());
        let mut conditions = class_equalities(graph, a.set, b.set);
        let known = graph.predicates.extract_if(.., |predicate| {
            becomes_known(predicate.reads, a.set, b.set, attachment.is_some())
        });
        conditions.extend(known.map(|predicate| predicate.condition));
        let (kind, conditions, afterwards) = match attachment {
            Some(attachment) => (attachment.kind, attachment.conditions, conditions),
            None => (JoinKind::Inner, conditions, Vec::new()),
        };
        let mut join = Join {
            kind,
            left: self.build_joins(graph, steps, first),
            right: self.build_joins(graph, steps, second),
            keys: Vec::new(),
            conditions,
            lateral: !matches!(method, Method::StoreFirst | Method::StoreSecond),
        };
        if step.vectorized {
            if !a.vectorized {
                self.prefer_columns(&mut join.left);
            }
            if !b.vectorized {
                self.prefer_columns(&mut join.right);
            }
        }
        match method {
            Method::StoreSecond => self.find_keys(&mut join),
            Method::StoreFirst => {
                swap_sides(&mut join);
                self.find_keys(&mut join);
            }
            Method::Repeat => {}
            Method::LookUpSecond => self.look_up(&mut join),
            Method::LookUpFirst => {
                self.reverse_semi_join(&mut join);
                self.look_up(&mut join);
            }
        }
        let mut plan = Plan {
            rows: step.rows,
            ..Plan::new(Op::Join(Box::new(join)))
        };
        add_filter(&mut plan, afterwards);
        plan.rows = step.rows;
        plan
    }

    pub(super) fn choose_full_join(&mut self, plan: &mut Plan) -> Chosen {
        let mut chosen = self.choose_inputs(plan, None);
        self.estimate(plan);
        if let Op::Join(join) = &mut plan.op {
            if join.left.rows < join.right.rows {
                swap_sides(join);
            }
            self.find_keys(join);
            chosen.cost += cost::hash_join(join.left.rows, join.right.rows, chosen.vectorized);
        }
        chosen
    }

    fn find_keys(&self, join: &mut Join) {
        let (mut left, right) = (join.left.available_vars(), join.right.available_vars());
        join.conditions.retain(|condition| {
            let key = join_key(condition, &left, &right).filter(|_| !self.is_volatile(condition));
            let is_residual = key.is_none();
            join.keys.extend(key);
            is_residual
        });
        if join
            .conditions
            .iter()
            .all(|condition| self.is_movable(condition))
        {
            left.add_all(&right);
            self.order_conditions(&mut join.conditions, &left);
        }
    }

    /// Moves the conditions into the scan on the right, where an index can enforce them.
    fn look_up(&mut self, join: &mut Join) {
        let movable = join
            .conditions
            .extract_if(.., |condition| self.is_movable(condition))
            .collect();
        self.push_down(&mut join.right, movable);
        self.choose_scan_from(Stores::Rows, &mut join.right, Wanted::default());
    }

    /// A semi join on equalities is an inner join with the distinct keys of its right side.
    fn reverse_semi_join(&mut self, join: &mut Join) {
        let (left, right) = (join.left.available_vars(), join.right.available_vars());
        let mut groups = Vec::new();
        for condition in &mut join.conditions {
            if let Some(key) = join_key(condition, &left, &right) {
                let group = self.var_for(&key.right);
                groups.push((group, key.right));
                *condition = equals(key.left, self.var_expr(group));
            }
        }
        let mut distinct = aggregate(take(&mut join.right), groups, Vec::new());
        self.estimate(&mut distinct);
        join.right = std::mem::replace(&mut join.left, distinct);
        join.kind = JoinKind::Inner;
    }
}

/// One equality for each class that has members on both sides.
fn class_equalities(graph: &JoinGraph, a: Set, b: Set) -> Vec<Expr> {
    let equalities = graph.classes.iter().filter_map(|class| {
        let member = |side: Set| {
            class
                .iter()
                .find(|member| single(member.relation) & side != 0)
        };
        Some(equals(member(a)?.var.clone(), member(b)?.var.clone()))
    });
    equalities.collect()
}

fn swap_sides(join: &mut Join) {
    std::mem::swap(&mut join.left, &mut join.right);
    join.kind = match join.kind {
        JoinKind::Left => JoinKind::Right,
        JoinKind::Semi => JoinKind::RightSemi,
        JoinKind::Anti => JoinKind::RightAnti,
        symmetric => symmetric,
    };
}
