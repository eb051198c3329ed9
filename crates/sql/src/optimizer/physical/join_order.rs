//! Searches for the cheapest order of a graph's joins.
//!
//! Dynamic programming tries every bushy tree without a needless cross product. Where there would be too
//! many of those, a greedy search joins whichever two parts give the fewest rows.

use albireo_expr::Expr;

use super::access::Stores;
use super::join_costs::{Model, Step, StepId};
use super::join_graph::{JoinGraph, Set, members};
use super::{Chosen, Wanted};
use crate::optimizer::Optimizer;
use crate::optimizer::rewrite::take;
use crate::plan::{Op, Plan};

const MAX_EXHAUSTIVE_RELATIONS: usize = 12;
/// Bounds the pairs of sets that the exhaustive search looks at, which a dense graph has many of.
const MAX_EXHAUSTIVE_PAIRS: usize = 40_000;
/// A pipeline that stops early is cheap only if the wanted rows really come early.
const EARLY_STOP_RISK: f64 = 2.0;

impl Optimizer<'_> {
    /// `plan` is a reorderable join, or a movable filter over one.
    pub(super) fn order_joins(&mut self, plan: &mut Plan, wanted: Wanted) -> Chosen {
        let mut graph = self.join_graph(take(plan));
        for relation in &mut graph.relations {
            relation.chosen = self.choose(&mut relation.plan, Wanted::default());
        }
        let mut model = self.join_model(&graph);
        let parts = exhaustive(&mut model);
        let mut best = greedy(&mut model, parts);
        let step = model.steps[best];
        let mut chosen = Chosen {
            cost: step.cost,
            vectorized: step.vectorized,
            ordered: false,
        };
        if wanted.rows.is_some()
            && let Some((pipeline, driver, scan)) =
                self.best_pipeline(&graph, &mut model, step, wanted)
        {
            graph.relations[driver].plan = scan;
            best = pipeline;
            chosen = Chosen {
                cost: model.steps[best].cost,
                vectorized: false,
                ordered: !wanted.order.is_empty(),
            };
        }
        *plan = self.build_joins(&mut graph, &model.steps, best);
        plan.rows = step.rows;
        chosen
    }

    /// Under a `LIMIT`, looks for a scan in the wanted order from which the other relations are joined row
    /// by row, and which beats computing all of `whole`.
    fn best_pipeline(
        &mut self,
        graph: &JoinGraph,
        model: &mut Model,
        whole: Step,
        wanted: Wanted,
    ) -> Option<(StepId, usize, Plan)> {
        let fraction = wanted.fraction_of(whole.rows) * EARLY_STOP_RISK;
        let mut lowest = whole.cost + wanted.sort_cost(whole.rows, whole.vectorized);
        let mut best = None;
        let drivers = graph
            .relations
            .iter()
            .enumerate()
            .take(MAX_EXHAUSTIVE_RELATIONS);
        for (driver, relation) in drivers.filter(|(_, relation)| relation.attachment.is_none()) {
            let is_key = |key: &Expr| key.as_var().is_some_and(|var| relation.vars.contains(var));
            if fraction >= 1.0
                || !matches!(&relation.plan.op, Op::Scan(scan) if self.stores_for(scan) != Stores::Columns)
                || !wanted.order.iter().all(|key| is_key(&key.expr))
            {
                continue;
            }
            let mut scan = relation.plan.clone();
            let rows = (scan.rows * fraction).max(1.0);
            let chosen = self.choose_scan_from(
                Stores::Rows,
                &mut scan,
                Wanted {
                    rows: Some(rows),
                    ..wanted
                },
            );
            if !chosen.ordered && !wanted.order.is_empty() {
                continue;
            }
            let first = model.add(Step {
                rows,
                cost: chosen.cost,
                vectorized: false,
                ..model.steps[driver]
            });
            if let Some(last) =
                pipeline(model, first).filter(|last| model.steps[*last].cost < lowest)
            {
                lowest = model.steps[last].cost;
                best = Some((last, driver, scan));
            }
        }
        best
    }
}

/// Gives the best plan for each connected part of the graph, or else its single relations.
fn exhaustive(model: &mut Model) -> Vec<StepId> {
    let count = model.relation_count();
    let singles = (0..count).collect();
    if count > MAX_EXHAUSTIVE_RELATIONS {
        return singles;
    }
    let connected: Vec<usize> = (1..1usize << count)
        .filter(|set| set.count_ones() > 1 && model.component(*set as Set) == *set as Set)
        .collect();
    if connected
        .iter()
        .map(|set| 1usize << set.count_ones())
        .sum::<usize>()
        > MAX_EXHAUSTIVE_PAIRS * 2
    {
        return singles;
    }
    let mut best: Vec<Option<StepId>> = vec![None; 1 << count];
    (0..count).for_each(|relation| best[1 << relation] = Some(relation));
    for set in connected {
        let mut cheapest: Option<Step> = None;
        let mut left = set;
        loop {
            left = (left - 1) & set;
            let right = set ^ left;
            if left < right {
                break;
            }
            if let (Some(left), Some(right)) = (best[left], best[right])
                && let Some(step) = model.join_either_way(left, right)
                && cheapest.is_none_or(|cheapest| step.cost < cheapest.cost)
            {
                cheapest = Some(step);
            }
        }
        best[set] = cheapest.map(|step| model.add(step));
    }
    let mut parts = Vec::new();
    let mut rest: Set = (1 << count) - 1;
    while rest != 0 {
        let component = model.component(rest);
        match best[component as usize] {
            Some(step) => parts.push(step),
            None => parts.extend(members(component)),
        }
        rest &= !component;
    }
    parts
}

fn greedy(model: &mut Model, mut parts: Vec<StepId>) -> StepId {
    let pairs_with =
        |model: &Model, part: StepId, others: &[StepId], connected: bool| -> Vec<Step> {
            let neighbors = model.neighbors(model.steps[part].set);
            let others = others
                .iter()
                .filter(|other| !connected || neighbors & model.steps[**other].set != 0);
            others
                .filter_map(|other| model.join_either_way(*other, part))
                .collect()
        };
    let all_pairs = |model: &Model, parts: &[StepId], connected: bool| -> Vec<Step> {
        (0..parts.len())
            .flat_map(|end| pairs_with(model, parts[end], &parts[..end], connected))
            .collect()
    };
    let smallest = |steps: &[Step]| {
        steps
            .iter()
            .copied()
            .min_by(|a, b| a.rows.total_cmp(&b.rows).then(a.cost.total_cmp(&b.cost)))
    };
    let mut candidates = all_pairs(model, &parts, true);
    // An attached relation requires only earlier ones, so some pair can be joined until one part is left.
    while let Some(step) =
        smallest(&candidates).or_else(|| smallest(&all_pairs(model, &parts, false)))
    {
        parts.retain(|part| model.steps[*part].set & step.set == 0);
        candidates.retain(|candidate| candidate.set & step.set == 0);
        let joined = model.add(step);
        candidates.extend(pairs_with(model, joined, &parts, true));
        parts.push(joined);
    }
    parts[0]
}

/// Joins every other relation to `first` in a way that keeps the order of its rows.
fn pipeline(model: &mut Model, first: StepId) -> Option<StepId> {
    let mut last = first;
    for _ in 1..model.relation_count() {
        let set = model.steps[last].set;
        let next = members(model.neighbors(set) & !set)
            .filter_map(|relation| model.join_in_order(last, relation));
        let step = next.min_by(|a, b| a.rows.total_cmp(&b.rows))?;
        last = model.add(step);
    }
    Some(last)
}
