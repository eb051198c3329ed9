//! Counts for EXPLAIN ANALYZE, which each node keeps and the coordinator collects.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_sql::explain::{NodeActuals, StageLabel, TaskActuals};
use albireo_types::NodeId;
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What one node's tasks are doing.
#[derive(Default)]
pub struct Tally {
    /// By `Plan::id`.
    operators: Mutex<HashMap<usize, Arc<NodeActuals>>>,
    /// By stage.
    tasks: Mutex<HashMap<usize, TaskActuals>>,
}

/// A tally at one moment.
#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    operators: HashMap<usize, [u64; 3]>,
    tasks: HashMap<usize, TaskActuals>,
}

impl Tally {
    pub fn operator(&self, id: usize) -> Arc<NodeActuals> {
        self.operators.lock().entry(id).or_default().clone()
    }

    pub fn count(&self, stage: usize, more: TaskActuals) {
        *self.tasks.lock().entry(stage).or_default() += more;
    }

    pub fn figures(&self) -> Figures {
        let read = |(id, actuals): (&usize, &Arc<NodeActuals>)| {
            (
                *id,
                counters(actuals).map(|counter| counter.load(Ordering::Relaxed)),
            )
        };
        Figures {
            operators: self.operators.lock().iter().map(read).collect(),
            tasks: self.tasks.lock().clone(),
        }
    }
}

impl Figures {
    /// Adds what `node` has done since its `earlier` figures to the statement's `actuals`.
    pub fn publish(
        &self,
        earlier: &Self,
        node: NodeId,
        labels: &[(usize, StageLabel)],
        actuals: &HashMap<usize, Arc<NodeActuals>>,
    ) {
        for (id, now) in &self.operators {
            let before = earlier.operators.get(id).copied().unwrap_or_default();
            let totals = actuals
                .get(id)
                .into_iter()
                .flat_map(|totals| counters(totals));
            for ((total, now), before) in totals.zip(now).zip(before) {
                total.fetch_add(now.saturating_sub(before), Ordering::Relaxed);
            }
        }
        for (id, label) in labels {
            if let Some((now, totals)) = self.tasks.get(&label.number).zip(actuals.get(id)) {
                let before = earlier.tasks.get(&label.number).copied();
                totals
                    .stages
                    .add(label, node, now.since(before.unwrap_or_default()));
            }
        }
    }
}

fn counters(actuals: &NodeActuals) -> [&AtomicU64; 3] {
    [&actuals.rows, &actuals.loops, &actuals.nanos]
}
