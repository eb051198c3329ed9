//! Joins: each pair of sites of the two sides that gives the right rows.

use std::rc::Rc;

use albireo_sql::plan::{Join, JoinKind, Op};

use super::{Choices, Planner, Site, Step, cost};
use crate::distributed::settle::Operator;

impl Planner<'_> {
    pub(super) fn join(
        &mut self,
        operator: &Operator,
        join: &Join,
        left: &Choices,
        right: &Choices,
    ) -> Choices {
        // The left side's order shows in the result, so rows that have one stay on the coordinator.
        let left_may_move = !may_have_order(&operator.inputs[0]);
        let (mut lefts, mut rights) = (left.clone(), right.clone());
        lefts.extend(self.gathered(left));
        rights.extend(self.gathered(right));
        rights.extend(self.broadcast(right));
        if left_may_move {
            lefts.extend(self.broadcast(left));
        }
        let mut pairs = Vec::new();
        for (left, right) in lefts
            .iter()
            .flat_map(|l| rights.iter().map(move |r| (l, r)))
        {
            let site = Site::of_join(join, &left.site, &right.site);
            pairs.extend(site.map(|site| (left.clone(), right.clone(), site)));
        }
        if left_may_move {
            for (left, right) in self.shuffled_pairs(join, left, right) {
                // The hashes of equal keys agree, even where the keys are not plain variables.
                let site = Site::of_join(join, &left.site, &right.site);
                let site = site.unwrap_or_else(|| left.site.clone().without_partitioning());
                pairs.push((left, right, site));
            }
        }
        let rows = self.estimates[&operator.plan.id].rows;
        let step = |(left, right, site): (Rc<Step>, Rc<Step>, Site)| {
            let (storing, rest) = cost::join_work(join, left.rows, right.rows, rows);
            // Each task that has all the left rows probes with them, but few of its probes find anything.
            let probing = match (&left.site, join.kind) {
                (Site::Everywhere, JoinKind::Inner) => self.cost_of(left.rows, &left.site),
                (Site::Everywhere, _) => self.cost_of(rest / 2.0, &left.site),
                _ => 0.0,
            };
            let cost = self.cost_of(storing, &right.site) + self.cost_of(rest, &site) + probing;
            self.step(operator, vec![left, right], site, cost)
        };
        pairs.into_iter().map(step).collect()
    }

    /// Both sides shuffled by all keys, or one of them to meet the other where it is.
    fn shuffled_pairs(
        &mut self,
        join: &Join,
        left: &Choices,
        right: &Choices,
    ) -> Vec<(Rc<Step>, Rc<Step>)> {
        let keys = join.keys.iter();
        let (left_keys, right_keys) = keys
            .map(|key| (key.left.clone(), key.right.clone()))
            .unzip();
        let both = self
            .shuffled(left, left_keys)
            .zip(self.shuffled(right, right_keys));
        let mut pairs = Vec::from_iter(both);
        for step in left {
            let by = step.site.partitioning();
            let keys = by.and_then(|by| by.counterpart(join, |key| (&key.left, &key.right)));
            let other = keys.and_then(|keys| self.shuffled(right, keys));
            pairs.extend(other.map(|other| (step.clone(), other)));
        }
        for step in right {
            let by = step.site.partitioning();
            let keys = by.and_then(|by| by.counterpart(join, |key| (&key.right, &key.left)));
            let other = keys.and_then(|keys| self.shuffled(left, keys));
            pairs.extend(other.map(|other| (other, step.clone())));
        }
        pairs
    }
}

fn may_have_order(operator: &Operator) -> bool {
    match &operator.plan.op {
        _ if !operator.plan.vectorized => true,
        Op::Sort { .. } | Op::Window(_) => true,
        Op::Scan(_) | Op::Aggregate(_) => false,
        Op::Join(_) => may_have_order(&operator.inputs[0]),
        _ => operator.inputs.iter().any(may_have_order),
    }
}
