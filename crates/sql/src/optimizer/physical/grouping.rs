//! What grouping costs, and which keys it can do without.

use albireo_expr::{Expr, VarId};

use super::{Chosen, cost};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::properties::column_var;
use crate::optimizer::rewrite::aggregate_call;
use crate::plan::{Aggregation, Op, Plan, VarSet};

/// A string column with fewer values than this comes as a dictionary, and groups like an integer.
const MAX_DICTIONARY_VALUES: f64 = 2_000.0;

impl Optimizer<'_> {
    pub(super) fn choose_aggregation(&mut self, plan: &mut Plan) -> Chosen {
        if let Some(chosen) = self.read_extremes_from_indexes(plan) {
            return chosen;
        }
        let mut chosen = self.choose_inputs(plan, None);
        self.estimate(plan);
        if let Op::Aggregate(aggregation) = &plan.op {
            chosen.cost += self.grouping_cost(aggregation, plan.rows, chosen.vectorized);
        }
        if chosen.vectorized {
            self.aggregate_early(plan);
        }
        if let Op::Aggregate(aggregation) = &mut plan.op {
            self.drop_determined_keys(aggregation);
        }
        chosen
    }

    pub(super) fn grouping_cost(
        &self,
        aggregation: &Aggregation,
        groups: f64,
        vectorized: bool,
    ) -> f64 {
        let keys = aggregation.groups.iter();
        let work: f64 = keys
            .map(|(_, key)| {
                if self.is_long_key(key) {
                    cost::LONG_KEY
                } else {
                    1.0
                }
            })
            .sum();
        let sets = aggregation
            .grouping_sets
            .as_ref()
            .map_or(1, |sets| sets.sets.len());
        cost::grouping(aggregation.input.rows, groups, vectorized)
            * work.max(0.5)
            * (sets as f64).sqrt()
    }

    fn is_long_key(&self, key: &Expr) -> bool {
        key.ty().kind.is_string() && self.estimates.domain(key) > MAX_DICTIONARY_VALUES
    }

    /// Grouping by a table's primary key fixes its other columns, so long ones need not be hashed.
    fn drop_determined_keys(&self, aggregation: &mut Aggregation) {
        let is_long = |(_, key): &(VarId, Expr)| self.is_long_key(key);
        if aggregation.grouping_sets.is_some() || !aggregation.groups.iter().any(is_long) {
            return;
        }
        let grouped = aggregation
            .groups
            .iter()
            .filter_map(|(_, key)| key.as_var())
            .collect();
        let mut determined = VarSet::new();
        add_determined(&aggregation.input, &grouped, &mut determined);
        aggregation.groups.retain(|group| {
            let is_determined =
                is_long(group) && group.1.as_var().is_some_and(|var| determined.contains(var));
            let call = is_determined
                .then(|| aggregate_call("any_value", vec![group.1.clone()]))
                .flatten();
            let is_kept = call.is_none();
            aggregation
                .aggregates
                .extend(call.map(|call| (group.0, call)));
            is_kept
        });
    }
}

fn add_determined(plan: &Plan, grouped: &VarSet, determined: &mut VarSet) {
    if let Op::Scan(scan) = &plan.op
        && let Some(primary) = scan.table.primary_key()
        && primary
            .keys
            .iter()
            .all(|key| column_var(scan, key.column).is_some_and(|var| grouped.contains(var)))
    {
        let others = scan
            .columns
            .iter()
            .filter(|(id, _)| primary.keys.iter().all(|key| key.column != *id));
        determined.extend(others.map(|(_, var)| *var));
    }
    for input in plan.transparent_inputs() {
        add_determined(input, grouped, determined);
    }
}
