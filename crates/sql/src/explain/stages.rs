//! What the stages of a distributed query did.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::{Mutex, PoisonError};

use albireo_types::NodeId;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// One node's share of a stage.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TaskActuals {
    /// In the parts of tables that its scans covered.
    pub scanned_rows: u64,
    pub sent_rows: u64,
    /// What it sent to other nodes.
    pub network_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StageLabel {
    pub number: usize,
    /// How its rows reach the next stage.
    pub exchange: &'static str,
    /// Whether those are the operator's partial results, and not its output.
    pub is_partial: bool,
}

#[derive(Debug, Default)]
pub struct Stages(Mutex<BTreeMap<StageLabel, BTreeMap<NodeId, TaskActuals>>>);

impl TaskActuals {
    /// What has been done since `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            scanned_rows: self.scanned_rows.saturating_sub(earlier.scanned_rows),
            sent_rows: self.sent_rows.saturating_sub(earlier.sent_rows),
            network_bytes: self.network_bytes.saturating_sub(earlier.network_bytes),
        }
    }
}

impl AddAssign for TaskActuals {
    fn add_assign(&mut self, more: Self) {
        self.scanned_rows += more.scanned_rows;
        self.sent_rows += more.sent_rows;
        self.network_bytes += more.network_bytes;
    }
}

impl Stages {
    pub fn add(&self, stage: &StageLabel, node: NodeId, more: TaskActuals) {
        let mut stages = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let tasks = stages.entry(stage.clone()).or_default();
        *tasks.entry(node).or_default() += more;
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let stages = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let line = |(stage, tasks): (&StageLabel, &BTreeMap<NodeId, TaskActuals>)| {
            format!(
                "Stage {}: {}{} (nodes={} scanned={} rows={} network bytes={})",
                stage.number,
                if stage.is_partial { "Partial " } else { "" },
                stage.exchange,
                tasks.keys().map(|node| node.0).join(","),
                tasks.values().map(|task| task.scanned_rows).join(","),
                tasks.values().map(|task| task.sent_rows).join(","),
                tasks.values().map(|task| task.network_bytes).sum::<u64>(),
            )
        };
        stages.iter().map(line).collect()
    }
}
