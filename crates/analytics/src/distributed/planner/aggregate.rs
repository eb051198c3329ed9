//! Aggregations: whole, where each group's rows are in one task, or else in two parts.

use std::rc::Rc;
use std::sync::Arc;

use albireo_expr::{Expr, VarId};
use albireo_sql::plan::{Aggregation, Op, Plan};

use super::{Choices, Planner, Step, split, spread};
use crate::distributed::settle::{Operator, placeholder};

impl Planner<'_> {
    pub(super) fn aggregate(
        &mut self,
        operator: &Operator,
        whole: &Aggregation,
        input: &Choices,
    ) -> Choices {
        // Only the keys that every grouping set has can say which task a group belongs to.
        let sets = whole
            .grouping_sets
            .iter()
            .flat_map(|grouping| &grouping.sets);
        let in_all_sets = |position: &usize| sets.clone().all(|set| set.contains(position));
        let common: Vec<usize> = (0..whole.groups.len()).filter(in_all_sets).collect();
        let keys_of = |aggregation: &Aggregation| -> Vec<(VarId, Expr)> {
            let positions = common.iter();
            positions
                .map(|&position| aggregation.groups[position].clone())
                .collect()
        };
        let keys = keys_of(whole);
        let exprs = || keys.iter().map(|(_, key)| key);

        let mut choices = Choices::new();
        for step in self.grouped(input, exprs().cloned().collect()) {
            let site = step.site.clone().with_copies(&keys);
            choices.push(self.over(operator, vec![step], site));
        }
        for step in spread(input).filter(|step| !step.site.keeps_together(exprs())) {
            let Some(split) = split::split(whole, &step.site, &mut self.types) else {
                continue;
            };
            let rows = self.estimates[&operator.plan.id].rows;
            let partial_rows = match split.partial.groups.len() > whole.groups.len() {
                true => step.rows / 2.0,
                false => self.partial_groups(rows, step.rows),
            };
            let keys = keys_of(&split.merge);
            let partial = self.aggregation(operator, split.partial, step.clone(), partial_rows);
            let exprs = keys.iter().map(|(_, key)| key.clone()).collect();
            for input in self.grouped(&vec![partial], exprs) {
                let site = input.site.clone().with_copies(&keys);
                let merged = self.aggregation(operator, split.merge.clone(), input, rows);
                let op = Op::Project {
                    input: Box::default(),
                    exprs: split.results.clone(),
                };
                let plan = Arc::new(Plan {
                    op,
                    ..placeholder(&operator.plan, operator.plan.id)
                });
                choices.push(self.added(operator, plan, merged, site, rows));
            }
        }
        choices
    }

    /// Each task meets most of the groups, unless they have few rows each.
    fn partial_groups(&self, groups: f64, input_rows: f64) -> f64 {
        let tasks = self.team.nodes.len() as f64;
        let missed = (1.0 - 1.0 / tasks).powf((input_rows / groups).max(1.0));
        groups * tasks * (1.0 - missed)
    }

    fn aggregation(
        &mut self,
        operator: &Operator,
        aggregation: Aggregation,
        input: Rc<Step>,
        rows: f64,
    ) -> Rc<Step> {
        let mut plan = Plan::new(Op::Aggregate(Box::new(aggregation)));
        (plan.output, plan.id) = (plan.defined_vars(), self.new_id());
        plan.rows = operator.plan.rows.max(rows);
        let site = input.site.clone().without_partitioning();
        self.added(operator, Arc::new(plan), input, site, rows)
    }
}
