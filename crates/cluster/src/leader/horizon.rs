//! The horizon: the least of the members' floors, each of which lies below its node's snapshots.

use std::time::Duration;

use albireo_types::{CommitTs, NodeId};
use futures::future::join_all;
use hashbrown::HashMap;

use super::Leader;
use crate::messages::ReportFloor;

/// A node that has been silent for this long holds back the horizon no more. If it returns, reads
/// at the snapshots that it had open fail.
const IGNORE_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Floors {
    floors: HashMap<NodeId, Floor>,
}

#[derive(Default)]
struct Floor {
    /// `CommitTs::MIN` until the node has reported to this leader.
    timestamp: CommitTs,
    /// Counted by the driver, so that it does not grow while this node is paused.
    age: Duration,
}

impl Floors {
    /// Whatever a node has once reported stays true, so a late report does no harm.
    pub fn note(&mut self, node: NodeId, timestamp: CommitTs) {
        let floor = self.floors.entry(node).or_default();
        floor.timestamp = floor.timestamp.max(timestamp);
        floor.age = Duration::ZERO;
    }

    pub fn let_pass(&mut self, nodes: impl Iterator<Item = NodeId>, time: Duration) {
        for node in nodes {
            self.floors.entry(node).or_default().age += time;
        }
    }

    /// How long this leader has waited for the node's next report.
    pub fn age(&self, node: NodeId) -> Duration {
        self.floors
            .get(&node)
            .map_or(Duration::ZERO, |floor| floor.age)
    }

    fn least(&self, nodes: impl Iterator<Item = NodeId>) -> CommitTs {
        let floors = nodes.filter_map(|node| match self.floors.get(&node) {
            Some(floor) => (floor.age < IGNORE_AFTER).then_some(floor.timestamp),
            None => Some(CommitTs::MIN),
        });
        floors.min().unwrap_or(CommitTs::MAX)
    }
}

impl Leader {
    pub fn horizon(&self) -> CommitTs {
        // This comes first: a node that is not yet in the roster below gets only later timestamps.
        self.node.snapshots.advance(self.timestamps.next());
        let own = self.node.snapshots.floor();
        let state = self.state();
        let nodes = state.roster.nodes.keys().copied();
        let others = nodes.filter(|&node| node != self.node.id());
        own.min(self.floors.lock().least(others))
    }

    pub(super) async fn gather_floors(&self) -> CommitTs {
        let request = ReportFloor {
            next: self.timestamps.next(),
        };
        let nodes: Vec<_> = self.state().roster.nodes.keys().copied().collect();
        let calls = nodes
            .iter()
            .map(|&node| self.network().call(node, &request));
        for (answer, &node) in join_all(calls).await.into_iter().zip(&nodes) {
            if let Ok(floor) = answer {
                self.floors.lock().note(node, floor);
            }
        }
        self.horizon()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_holds_back_the_horizon_until_it_reports_or_is_long_silent() {
        let nodes = || [2, 3].map(NodeId).into_iter();
        let mut floors = Floors::default();
        floors.note(NodeId(2), CommitTs(70));
        assert_eq!(floors.least(nodes()), CommitTs::MIN);
        floors.note(NodeId(3), CommitTs(50));
        floors.note(NodeId(3), CommitTs(40));
        floors.let_pass(nodes(), IGNORE_AFTER / 2);
        floors.note(NodeId(2), CommitTs(90));
        assert_eq!(floors.least(nodes()), CommitTs(50));
        floors.let_pass(nodes(), IGNORE_AFTER / 2);
        assert_eq!(floors.least(nodes()), CommitTs(90));
    }
}
