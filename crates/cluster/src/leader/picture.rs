//! Puts the state, the census and the work together as placement wants them.

use std::sync::Arc;
use std::time::Duration;

use albireo_shard::host::{Descriptor, DiskHealth};
use albireo_storage::Bounds;
use albireo_types::{DataspaceId, NodeId};
use tokio::time::Instant;

use super::Leader;
use super::census::Census;
use crate::group::State;
use crate::node::DOWN_AFTER;
use crate::placement::{
    Activity, Condition, MASTER, MASTER_REPLICAS, NodePicture, Picture, ShardPicture, StorePicture,
};
use crate::routes::Route;

/// How late a heartbeat may be from a node that still answers pings.
const HEARTBEAT_GRACE: Duration = Duration::from_secs(5);

/// How long a node must be back before leaders are moved to it.
const STEADY_AFTER: Duration = Duration::from_secs(2);

/// How long a load must last to split a shard.
const HOT_AFTER: Duration = Duration::from_secs(10);

impl Leader {
    pub(super) fn condition(&self, state: &State, census: &Census, node: NodeId) -> Condition {
        let overdue = self.floors.lock().age(node).saturating_sub(HEARTBEAT_GRACE);
        let absence = self.network().silence(node).max(overdue);
        if absence < DOWN_AFTER {
            let since = census.nodes.get(&node).map(|known| known.steady_since);
            return match since.is_some_and(|since| since.elapsed() > STEADY_AFTER) {
                true => Condition::Steady,
                false => Condition::Returned,
            };
        }
        // A node that was emptied and started again has joined under a new id.
        let address = |node| {
            state
                .roster
                .nodes
                .get(node)
                .map(|record| &record.address.text)
        };
        let mut later = state.roster.nodes.keys().filter(|&&other| other > node);
        let is_replaced = later.any(|other| address(other) == address(&node));
        match is_replaced || absence >= self.node.settings.placement.dead_after {
            true => Condition::Dead,
            false => Condition::Down,
        }
    }

    pub(super) fn node_pictures(&self, state: &State, census: &Census) -> Vec<NodePicture> {
        let pictures = state.roster.nodes.iter().map(|(&id, record)| {
            let disks = census.nodes.get(&id).map_or(&[][..], |known| &known.disks);
            let stores = record.stores.iter().map(|&store| StorePicture {
                id: store,
                is_nearly_full: (disks.iter())
                    .any(|disk| disk.store == store && disk.health == DiskHealth::NearlyFull),
            });
            NodePicture {
                id,
                zone: record.zone.clone(),
                condition: self.condition(state, census, id),
                is_draining: record.is_draining,
                stores: stores.collect(),
            }
        });
        pictures.collect()
    }

    /// It takes time in proportion to the number of shards.
    pub(super) fn picture(&self) -> Picture {
        let census = self.census.lock();
        let work = self.work.lock();
        // Read last, so that it holds the result of every order that is no longer under way.
        let state = self.state();
        let (now, settings) = (Instant::now(), &self.node.settings.placement);
        let nodes = self.node_pictures(&state, &census);
        let live = nodes.iter().filter(|node| node.condition.is_live());
        let live: hashbrown::HashSet<_> = live.map(|node| node.id).collect();

        let mut shards = Vec::with_capacity(state.routes.len());
        let mut dataspace = state.dataspaces.get(&DataspaceId::DEFAULT);
        for route in state.routes.iter() {
            if dataspace.is_none_or(|info| info.id != route.dataspace()) {
                dataspace = state.dataspaces.get(&route.dataspace());
            }
            let id = route.id();
            // The rest of a shard whose split is half known is not a shard.
            if route.is_partial
                && state
                    .routes
                    .get(id)
                    .is_none_or(|first| !Arc::ptr_eq(first, route))
            {
                continue;
            }
            let known = census.shards.get(&id);
            let leader = known.and_then(|known| known.leader());
            let leader = leader.filter(|leader| live.contains(&leader.store.node()));
            let is_settled = !route.is_partial
                && leader.is_none_or(|leader| {
                    !leader.is_changing_members
                        && !leader.is_merging
                        && leader.descriptor.epoch == route.descriptor.epoch
                        && leader.members.index == route.members_index
                });
            let has_lasted =
                |since: Option<Instant>, time| since.is_some_and(|at| now >= at + time);
            shards.push(ShardPicture {
                route: route.clone(),
                wanted_replicas: dataspace.map_or(MASTER_REPLICAS, |info| info.replicas),
                leader: leader.map(|leader| leader.store),
                bytes: known.map_or(route.bytes(), |known| known.bytes()),
                load: leader.map_or(0, |leader| leader.load),
                activity: match work.activity(id, now) {
                    Activity::Idle | Activity::Resting if !is_settled => Activity::Busy,
                    activity => activity,
                },
                is_hot: has_lasted(known.and_then(|known| known.hot_since), HOT_AFTER),
                is_calm: has_lasted(
                    known.and_then(|known| known.quiet_since),
                    settings.merge_after,
                ),
                is_mergeable: state.mergeable.get(&id).is_some(),
                is_indivisible: work.is_indivisible(id, now),
            });
        }
        Picture {
            nodes,
            master: self.master_picture(work.activity(MASTER, now)),
            shards,
        }
    }

    fn master_picture(&self, activity: Activity) -> ShardPicture {
        let members = self.group.members();
        let descriptor = Descriptor {
            id: MASTER,
            bounds: Bounds::whole(DataspaceId::MAX),
            epoch: 0,
            is_exclusive: false,
        };
        let (voters, activity) = match members.is_joint() {
            true => (members.outgoing, Activity::Busy),
            false => (members.voters, activity),
        };
        ShardPicture {
            route: Arc::new(Route::new(
                descriptor,
                voters,
                members.learners,
                members.index,
            )),
            wanted_replicas: MASTER_REPLICAS,
            leader: Some(self.group.store()),
            bytes: 0,
            load: 0,
            activity,
            is_hot: false,
            is_calm: false,
            is_mergeable: false,
            is_indivisible: true,
        }
    }
}
