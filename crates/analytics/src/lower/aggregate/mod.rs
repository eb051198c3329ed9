//! Chooses how to aggregate: from the morsels' summaries, by hashing, or by a sort that can spill.

mod measures;
mod summary;

use albireo_sql::plan::Aggregation;
use albireo_types::{KeyOrder, Result};

use super::relation::UNNAMED;
use super::{KeyFilter, Lowering, Relation};
use crate::kernel::Compiled;
use crate::operator::aggregate::{AggregateSpec, aggregate, aggregate_sorted};
use measures::{is_repeatable, plan_measures};
pub use summary::has_summary;

/// A guess at what each key and measure of a group takes, in all the tables that hold it.
const BYTES_PER_COLUMN: f64 = 64.0;

impl<'a> Lowering<'a, '_> {
    /// `groups` is an estimate.
    pub(super) fn aggregate(
        &mut self,
        plan: &'a Aggregation,
        groups: f64,
        filters: &[KeyFilter],
    ) -> Result<Relation> {
        if let Some(summary) = self.summarize(plan)? {
            return Ok(summary);
        }
        let keys = plan.groups.iter().filter(|_| plan.grouping_sets.is_none());
        let filters = KeyFilter::through(filters, keys.map(|(var, key)| (*var, key)));
        let input = self.lower(&plan.input, &filters)?;
        let planned = plan_measures(
            plan,
            self.compiler(&input, &plan.input),
            groups,
            input.most_rows,
        )?;
        let spec = AggregateSpec {
            kernels: planned.kernels,
            key_shapes: planned.key_shapes,
            sets: match &plan.grouping_sets {
                Some(grouping) => grouping.sets.clone(),
                None => vec![(0..plan.groups.len()).collect()],
            },
            numbered: plan.grouping_sets.is_some(),
            can_merge: planned.can_merge,
            rows: plan.input.rows.min(input.most_rows as f64),
            memory: self.host.memory().clone(),
        };
        let shapes = spec.output_shapes();
        let most_groups = spec
            .sets
            .iter()
            .map(|set| if set.is_empty() { 1 } else { input.most_rows });
        let most_rows = most_groups.fold(0, u64::saturating_add);

        let streams = if must_sort(plan, &spec, &input, groups) {
            let keys = plan.groups.iter().map(|(_, key)| key);
            let (input, columns) = self.add_sortable(input, &plan.input, keys)?;
            let keys = columns
                .iter()
                .map(|&column| (column, KeyOrder::ASCENDING))
                .collect();
            let sorted = self.sort_into_streams(input, keys, columns.len(), spec.rows)?;
            aggregate_sorted(spec, columns, sorted.streams)
        } else {
            let input = if spec.can_merge {
                input
            } else {
                input.in_one_stream(self.runtime)?
            };
            // An idle stream costs little, and the estimate may be far too low.
            let outputs = self.streams_for((8.0 * groups).min(most_rows as f64));
            aggregate(spec, input.streams, outputs)
        };

        let stored = |position: usize| Compiled::input(position, shapes[position]);
        let keys = plan
            .groups
            .iter()
            .enumerate()
            .map(|(position, (var, _))| (*var, stored(position)));
        let set_number = plan
            .grouping_sets
            .iter()
            .map(|grouping| (grouping.set_number, stored(shapes.len() - 1)));
        let results = plan
            .aggregates
            .iter()
            .map(|(var, _)| *var)
            .zip(planned.results);
        let relation = Relation {
            streams,
            columns: shapes.iter().map(|shape| (UNNAMED, *shape)).collect(),
            most_rows,
        };
        Ok(relation.project(keys.chain(set_number).chain(results)))
    }
}

/// Whether the groups are expected not to fit in memory, and sorting the rows is allowed.
fn must_sort(plan: &Aggregation, spec: &AggregateSpec, input: &Relation, groups: f64) -> bool {
    let columns = plan.groups.len() + spec.kernels.measures.len();
    let bytes = groups.min(spec.rows) * columns as f64 * BYTES_PER_COLUMN;
    // An input in one stream may have an order, which the likes of `array_agg` would show.
    let can_reorder = spec.can_merge || input.streams.len() > 1;
    bytes > spec.memory.limit().saturating_sub(spec.memory.used()) as f64
        && can_reorder
        && plan.grouping_sets.is_none()
        && !plan.groups.is_empty()
        && plan.groups.iter().all(|(_, key)| is_repeatable(key))
}
