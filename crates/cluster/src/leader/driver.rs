//! The loop that asks placement what to do, and sets it going.

use std::sync::Arc;
use std::time::Duration;

use albireo_shard::run_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::Leader;
use crate::group::Change;
use crate::placement::{self, Condition, Fleet, MASTER, Order};

/// Time is counted in ticks, and a long gap between two counts as one: this node was paused.
const TICK: Duration = Duration::from_millis(500);

/// A round is run at least this often, for what becomes due by time alone.
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// After a round, the driver pauses for this many times as long as the round took.
const REST_FACTOR: u32 = 10;

const CENSUS_PATIENCE: Duration = Duration::from_secs(1);

impl Leader {
    pub(super) async fn drive(self: &Arc<Self>) {
        // What was left of a change of members when the last leader fell.
        let members = self.group.members();
        if members.is_joint() {
            let (voters, standbys) = (members.voters.into(), Default::default());
            self.begin(Order::ChangeMembers {
                shard: MASTER,
                voters,
                standbys,
            });
        }
        let mut conditions = Vec::new();
        let (mut last_tick, mut last_round) = (Instant::now(), Instant::now());
        let mut changed = Box::pin(self.changed.notified());
        loop {
            let has_changed = timeout(TICK, &mut changed).await.is_ok();
            let now = Instant::now();
            let conditions_before = std::mem::take(&mut conditions);
            conditions = self.let_pass((now - last_tick).min(2 * TICK));
            last_tick = now;
            let has_delays = self.work.lock().prune(now);
            if has_changed
                || has_delays
                || conditions != conditions_before
                || now > last_round + LONGEST_INTERVAL
            {
                changed = Box::pin(self.changed.notified());
                self.run_round().await;
                last_round = Instant::now();
                let rest = ((last_round - now) * REST_FACTOR).min(TICK);
                sleep(rest.max(SHORTEST_INTERVAL)).await;
            }
        }
    }

    fn let_pass(&self, time: Duration) -> Vec<Condition> {
        let state = self.state();
        let nodes = || state.roster.nodes.keys().copied();
        self.floors.lock().let_pass(nodes(), time);
        let mut census = self.census.lock();
        let conditions: Vec<_> =
            (nodes().map(|node| self.condition(&state, &census, node))).collect();
        for (node, condition) in nodes().zip(&conditions) {
            if let Some(known) = census.nodes.get_mut(&node).filter(|_| !condition.is_live()) {
                known.steady_since = Instant::now();
            }
        }
        conditions
    }

    /// Whether every node that answers has reported, so that the census can be trusted.
    fn is_informed(&self) -> bool {
        let (state, census) = (self.state(), self.census.lock());
        state.roster.nodes.keys().all(|&node| {
            census.nodes.contains_key(&node) || !self.condition(&state, &census, node).is_live()
        })
    }

    /// Early in the term, waits for the first reports.
    pub(super) async fn until_informed(&self) {
        let patience = CENSUS_PATIENCE.saturating_sub(self.began.elapsed());
        if !patience.is_zero() {
            self.until(patience, || self.is_informed().then_some(()))
                .await;
        }
    }

    async fn run_round(self: &Arc<Self>) {
        if !self.is_informed() {
            return;
        }
        let leader = self.clone();
        let planning = run_blocking(move || {
            let picture = leader.picture();
            leader.work.lock().fleet = Some(Fleet::of(&picture));
            leader.tidy_up();
            let orders = placement::plan(&picture, &leader.node.settings.placement);
            Ok((orders, leader.drained_node(&picture)))
        });
        let Ok((orders, drained)) = planning.await else {
            return;
        };
        orders.into_iter().for_each(|order| self.begin(order));
        if let Some(node) = drained
            && self.commit(&Change::RemoveNode(node)).await.is_ok()
        {
            tracing::info!("node {node} is drained, and has been removed");
            let mut census = self.census.lock();
            census.nodes.remove(&node);
            census.forget_replicas(node);
        }
    }
}
