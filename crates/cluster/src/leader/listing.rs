//! The nodes and shards, for the system views.

use albireo_shard::host::DiskHealth;
use albireo_types::{Result, StoreId};

use super::Leader;
use super::census::Census;
use crate::group::State;
use crate::info::{DiskInfo, NodeInfo, NodeState, ShardInfo};
use crate::placement::{Activity, Condition, Fleet, Picture, ShardPicture};

/// Whether a replica on `store` counts. Listing one on a failed disk would tell an operator that a node can be spared.
fn is_working(state: &State, census: &Census, store: StoreId) -> bool {
    let record = state.roster.nodes.get(&store.node());
    let mut disks = census
        .nodes
        .get(&store.node())
        .into_iter()
        .flat_map(|known| &known.disks);
    record.is_some_and(|record| record.stores.contains(&store))
        && !disks.any(|disk| disk.store == store && matches!(disk.health, DiskHealth::Failed(_)))
}

impl Leader {
    async fn settled_picture(&self) -> Result<Picture> {
        self.confirm().await?;
        self.until_informed().await;
        let mut picture = self.picture();
        // A listing shows where replicas are, not where they are going.
        for shard in &mut picture.shards {
            shard.activity = Activity::Idle;
        }
        Ok(picture)
    }

    pub(super) async fn list_shards(&self) -> Result<Vec<ShardInfo>> {
        let picture = self.settled_picture().await?;
        let (state, census) = (self.state(), self.census.lock());
        let describe = |shard: &ShardPicture| {
            let (id, route) = (shard.id(), &shard.route);
            let has_data = |store: &&StoreId| {
                let replicas = census
                    .shards
                    .get(&id)
                    .map_or(&[][..], |known| &known.replicas);
                let report = replicas.iter().find(|replica| replica.store == **store);
                report.map_or(!census.nodes.contains_key(&store.node()), |it| !it.is_blank)
            };
            let is_working = |store: &&StoreId| is_working(&state, &census, **store);
            let mut stores: Vec<_> = route.replicas.iter().filter(is_working).copied().collect();
            if let [voter] = route.replicas[..] {
                let mut standbys = route.learners.iter().filter(has_data);
                stores.extend(standbys.find(|standby| standby.node() != voter.node()));
                stores.sort();
            }
            ShardInfo {
                id,
                bounds: route.descriptor.bounds.clone(),
                leader: shard.leader.map(StoreId::node),
                replicas: stores.iter().map(|store| store.node()).collect(),
                stores,
                bytes: shard.bytes,
                load: shard.load,
            }
        };
        Ok(picture.shards.iter().map(describe).collect())
    }

    pub(super) async fn list_nodes(&self) -> Result<Vec<NodeInfo>> {
        let picture = self.settled_picture().await?;
        let fleet = Fleet::of(&picture);
        let (state, census) = (self.state(), self.census.lock());
        let nodes = fleet.nodes.iter().filter_map(|node| {
            let record = state.roster.nodes.get(&node.id)?;
            let disks = census.nodes.get(&node.id).into_iter().flat_map(|known| {
                known.disks.iter().map(|disk| {
                    let directory = known.directories.iter().find(|(id, _)| *id == disk.store);
                    DiskInfo {
                        store: disk.store,
                        path: directory.map(|(_, path)| path.clone()).unwrap_or_default(),
                        is_healthy: !matches!(disk.health, DiskHealth::Failed(_)),
                        capacity: disk.capacity_bytes,
                        available: disk.free_bytes,
                        bytes: disk.bytes,
                    }
                })
            });
            Some(NodeInfo {
                id: node.id,
                peer_address: record.address.text.clone(),
                zone: record.zone.clone(),
                state: match node.condition {
                    _ if node.is_draining => NodeState::Draining,
                    Condition::Steady | Condition::Returned => NodeState::Live,
                    Condition::Down => NodeState::Unreachable,
                    Condition::Dead => NodeState::Dead,
                },
                is_master: (picture.master.route.replicas.iter())
                    .any(|&store| store.node() == node.id && is_working(&state, &census, store)),
                leads_master: node.id == self.node.id(),
                replicas: node.holding.replicas,
                leaders: node.leaders,
                bytes: node.holding.bytes,
                disks: disks.collect(),
            })
        });
        Ok(nodes.collect())
    }
}
