//! What the nodes have reported to this leader.

use std::collections::VecDeque;
use std::sync::Arc;

use albireo_shard::host::{DiskHealth, DiskReport, ReplicaReport};
use albireo_types::{NodeId, Result, ShardId, StoreId};
use hashbrown::HashMap;
use itertools::Itertools;
use tokio::time::Instant;

use super::Leader;
use crate::group::{Change, State};
use crate::messages::{Heartbeat, HeartbeatReply, Hint};
use crate::routes::Route;
use crate::settings::PlacementSettings;

/// A node that has missed more hints than this finds the leaders by redirects.
const HINTS_KEPT: usize = 4096;

#[derive(Default)]
pub(super) struct Census {
    /// Those whose every replica is known.
    pub nodes: HashMap<NodeId, NodeCensus>,
    pub shards: HashMap<ShardId, ShardCensus>,
    hints: VecDeque<Hint>,
    /// In the whole term.
    hint_count: usize,
}

pub(super) struct NodeCensus {
    /// The run and the sequence of the last heartbeat that was taken in.
    position: (u64, u64),
    /// The count of hints when it was last sent them.
    hints_sent: usize,
    clock: u64,
    /// Since when it has been in touch without a break.
    pub steady_since: Instant,
    pub disks: Vec<DiskReport>,
    pub directories: Vec<(StoreId, String)>,
    pub master_replicas: Vec<StoreId>,
}

pub(super) struct ShardCensus {
    pub replicas: Vec<ReplicaReport>,
    pub hot_since: Option<Instant>,
    pub quiet_since: Option<Instant>,
}

impl ShardCensus {
    /// The replica that says that it leads, unless another knows the leader of a later term.
    pub fn leader(&self) -> Option<&ReplicaReport> {
        let informed = self
            .replicas
            .iter()
            .filter(|replica| replica.leader.is_some());
        let latest = informed.max_by_key(|replica| (replica.term, replica.is_leader))?;
        latest.is_leader.then_some(latest)
    }

    /// By its leader, or else by the replica that knows most.
    pub fn bytes(&self) -> u64 {
        let replicas = self.replicas.iter();
        let best = || replicas.max_by_key(|replica| (replica.descriptor.epoch, replica.bytes));
        self.leader()
            .or_else(best)
            .map_or(0, |replica| replica.bytes)
    }

    fn note(&mut self, report: ReplicaReport, settings: &PlacementSettings, now: Instant) {
        if report.is_leader {
            let is_same_shard = (self.replicas.iter())
                .any(|known| known.descriptor.epoch == report.descriptor.epoch);
            let since = |holds: bool, before: Option<Instant>| {
                holds.then(|| before.filter(|_| is_same_shard).unwrap_or(now))
            };
            self.hot_since = since(report.load > settings.split_load, self.hot_since);
            self.quiet_since = since(settings.is_quiet(report.load), self.quiet_since);
        }
        self.replicas.retain(|known| known.store != report.store);
        self.replicas.push(report);
    }
}

enum Verdict {
    Taken,
    /// It was seen before, or is older than one that was.
    Old,
    /// It says what changed since a report that this leader does not have.
    Gap,
}

impl Census {
    fn judge(&self, node: NodeId, heartbeat: &Heartbeat) -> Verdict {
        let (run, sequence) = (heartbeat.address.run, heartbeat.sequence);
        match self.nodes.get(&node).map(|known| known.position) {
            Some(last) if (run, sequence) <= last => Verdict::Old,
            Some(last) if (run, sequence - 1) == last => Verdict::Taken,
            _ if heartbeat.report.is_complete => Verdict::Taken,
            _ => Verdict::Gap,
        }
    }

    /// Returns whether anything changed that placement should look at now.
    fn take(&mut self, node: NodeId, heartbeat: Heartbeat, settings: &PlacementSettings) -> bool {
        let (report, now) = (heartbeat.report, Instant::now());
        let health =
            |disks: &[DiskReport]| disks.iter().map(|disk| disk.health.clone()).collect_vec();
        let known = self.nodes.get(&node);
        let is_same_run = known.is_some_and(|known| known.position.0 == heartbeat.address.run);
        let is_news = report.is_complete
            || !report.replicas.is_empty()
            || !report.removed.is_empty()
            || known.is_none_or(|known| health(&known.disks) != health(&report.disks));
        let entry = NodeCensus {
            position: (heartbeat.address.run, heartbeat.sequence),
            steady_since: known
                .filter(|_| is_same_run)
                .map_or(now, |known| known.steady_since),
            hints_sent: known.map_or(0, |known| known.hints_sent),
            clock: heartbeat.clock,
            disks: report.disks,
            directories: heartbeat.directories,
            master_replicas: heartbeat.master_replicas,
        };
        if self.nodes.insert(node, entry).is_some() && report.is_complete {
            self.forget_replicas(node);
        }
        for (store, id) in report.removed {
            if let Some(shard) = self.shards.get_mut(&id) {
                shard.replicas.retain(|replica| replica.store != store);
                if shard.replicas.is_empty() {
                    self.shards.remove(&id);
                }
            }
        }
        for replica in report.replicas {
            let entry = self.shards.entry(replica.descriptor.id);
            let shard = entry.or_insert_with(|| ShardCensus {
                replicas: Vec::with_capacity(3),
                hot_since: None,
                quiet_since: None,
            });
            let hint = hint_of(&replica).filter(|hint| {
                shard
                    .leader()
                    .is_none_or(|known| known.store != hint.leader || known.bytes != hint.bytes)
            });
            self.hints.extend(hint);
            self.hint_count += usize::from(hint.is_some());
            shard.note(replica, settings, now);
        }
        self.hints
            .drain(..self.hints.len().saturating_sub(HINTS_KEPT));
        is_news
    }

    fn unsent_hints(&mut self, node: NodeId) -> Vec<Hint> {
        let Some(known) = self.nodes.get_mut(&node) else {
            return Vec::new();
        };
        let unsent = self.hint_count - std::mem::replace(&mut known.hints_sent, self.hint_count);
        let first = self.hints.len().saturating_sub(unsent);
        self.hints.range(first..).copied().collect()
    }

    pub fn forget_replicas(&mut self, node: NodeId) {
        self.shards.retain(|_, shard| {
            shard
                .replicas
                .retain(|replica| replica.store.node() != node);
            !shard.replicas.is_empty()
        });
    }

    pub fn leader(&self, shard: ShardId) -> Option<&ReplicaReport> {
        self.shards.get(&shard)?.leader()
    }
}

fn hint_of(replica: &ReplicaReport) -> Option<Hint> {
    replica.is_leader.then_some(Hint {
        shard: replica.descriptor.id,
        leader: replica.store,
        bytes: replica.bytes,
    })
}

/// The routes that are newer than the state's. What a replica has applied is committed, so a
/// follower's word is as good as the leader's.
fn new_routes(state: &State, replicas: &[ReplicaReport]) -> Vec<Arc<Route>> {
    let mut routes = Vec::new();
    for replica in replicas.iter().filter(|replica| !replica.is_blank) {
        let (descriptor, members) = (&replica.descriptor, &replica.members);
        // Until a joint change ends, the group cannot do without its old voters.
        let is_settled = !members.is_joint() && !members.voters.is_empty();
        let new_route =
            (is_settled && state.routes.is_news(descriptor, members.index)).then(|| {
                let (voters, learners) = (members.voters.clone(), members.learners.clone());
                let route = Route::new(descriptor.clone(), voters, learners, members.index);
                replica.leader.inspect(|&leader| route.set_leader(leader));
                Arc::new(route)
            });
        if let Some(hint) = hint_of(replica) {
            let known = state.routes.get(descriptor.id);
            for route in new_route.iter().chain(known) {
                route.take_hint(hint);
            }
        }
        routes.extend(new_route);
    }
    routes
}

impl Leader {
    /// Until another node has reported, no time is borne out, and timestamps only count up.
    pub(super) fn check_clock(&self) {
        let census = self.census.lock();
        let others = census
            .nodes
            .iter()
            .filter(|&(&node, _)| node != self.node.id() && self.node.is_live(node));
        let latest = others.map(|(_, known)| known.clock).max().unwrap_or(0);
        let has_followers = self.group.members().voters.len() > 1;
        self.timestamps.corroborate(has_followers.then_some(latest));
    }

    pub(super) async fn hear(&self, node: NodeId, heartbeat: Heartbeat) -> Result<HeartbeatReply> {
        self.floors.lock().note(node, heartbeat.floor);
        let (state, known_index) = (self.state(), heartbeat.known_index);
        let mut changes = Vec::new();
        let verdict = {
            let mut census = self.census.lock();
            let verdict = census.judge(node, &heartbeat);
            if matches!(verdict, Verdict::Taken) && state.roster.nodes.contains_key(&node) {
                changes.extend(node_update(&state, node, &heartbeat));
                let routes = new_routes(&state, &heartbeat.report.replicas);
                changes.extend((!routes.is_empty()).then_some(Change::LearnRoutes(routes)));
                if census.take(node, heartbeat, &self.node.settings.placement) {
                    self.changed.notify_waiters();
                }
            }
            verdict
        };
        for change in &changes {
            self.commit(change).await?;
        }
        self.check_clock();
        let hints = self.census.lock().unsent_hints(node);
        Ok(HeartbeatReply {
            hints,
            horizon: self.horizon(),
            next: self.timestamps.next(),
            wants_complete_report: matches!(verdict, Verdict::Gap),
            news: self.state().news_since(known_index),
        })
    }
}

fn node_update(state: &State, node: NodeId, heartbeat: &Heartbeat) -> Option<Change> {
    let record = state.roster.nodes.get(&node)?;
    let disks = heartbeat.report.disks.iter();
    let working = disks.filter(|disk| !matches!(disk.health, DiskHealth::Failed(_)));
    let stores = working.map(|disk| disk.store).sorted().collect_vec();
    let is_known = (&record.address, &record.zone, &record.stores)
        == (&heartbeat.address, &heartbeat.zone, &stores);
    (!is_known && record.address.run <= heartbeat.address.run).then(|| Change::UpdateNode {
        node,
        address: heartbeat.address.clone(),
        zone: heartbeat.zone.clone(),
        stores,
    })
}
