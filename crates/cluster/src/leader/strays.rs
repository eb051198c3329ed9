//! Removes the replicas that no group counts on, and creates those that one counts on in vain.
//!
//! The census may be behind, and an order may arrive late. So each removal names its reason, which
//! the host checks against what the replica knows before it deletes anything.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use albireo_raft::FOUNDING_INDEX;
use albireo_shard::host::{
    CreateReplicas, NewReplica, Outcome, Removal, RemoveReplica, ReplicaReport, ReplicaStart,
};
use albireo_types::StoreId;
use futures::{StreamExt, stream};
use tokio::time::sleep;

use super::Leader;
use super::census::ShardCensus;
use crate::group::State;
use crate::messages::{AddMasterReplica, RemoveMasterReplica};
use crate::placement::MASTER;
use crate::routes::Route;

/// How long a store is left to report what was done on it.
const PAUSE: Duration = Duration::from_millis(250);

const REMOVALS_AT_ONCE: usize = 16;

#[derive(Default)]
struct Chores {
    missing: Vec<NewReplica>,
    strays: Vec<RemoveReplica>,
    lacks_master: bool,
    stray_master: Option<RemoveMasterReplica>,
}

/// How a member of `route` starts that has no replica.
pub(super) fn new_replica(route: &Route) -> NewReplica {
    let is_as_founded = route.descriptor.epoch == 1 && route.members_index == FOUNDING_INDEX;
    let start = match is_as_founded {
        true => ReplicaStart::Founding {
            voters: route.replicas.clone(),
            first_leader: route.leader(),
        },
        false => ReplicaStart::Blank,
    };
    let descriptor = route.descriptor.clone();
    NewReplica { descriptor, start }
}

fn reason_to_remove(
    state: &State,
    shard: &ShardCensus,
    replica: &ReplicaReport,
) -> Option<Removal> {
    let (descriptor, bounds) = (&replica.descriptor, &replica.descriptor.bounds);
    let Some(route) = state.routes.get(descriptor.id) else {
        return match state.routes.locate(bounds.dataspace, &bounds.range.start) {
            Some(owner) => (owner.descriptor.epoch > descriptor.epoch).then_some(Removal::Merged),
            None => (bounds.dataspace <= state.issued.last_dataspace).then_some(Removal::Dropped),
        };
    };
    let members_index = route.members_index;
    // One that is being added is not in the route yet.
    let may_be_joining = || {
        let leader = shard.leader();
        leader.is_none_or(|leader| {
            leader.is_changing_members || leader.members.index != members_index
        })
    };
    let is_stray = route.members().all(|store| store != replica.store)
        && replica.members.index <= members_index
        && !may_be_joining();
    is_stray.then_some(Removal::NotMember { members_index })
}

impl Leader {
    pub(super) fn tidy_up(self: &Arc<Self>) {
        for (store, chores) in self.find_chores() {
            if self.node.is_live(store.node()) && self.work.lock().tidying.insert(store) {
                self.spawn(|leader| async move {
                    leader.do_chores(store, chores).await;
                    sleep(PAUSE).await;
                    leader.work.lock().tidying.remove(&store);
                    leader.changed.notify_waiters();
                });
            }
        }
    }

    fn find_chores(&self) -> BTreeMap<StoreId, Chores> {
        let (census, work, state) = (self.census.lock(), self.work.lock(), self.state());
        let mut chores = BTreeMap::<StoreId, Chores>::new();
        let is_watched = |store: &StoreId| {
            let record = state.roster.nodes.get(&store.node());
            census.nodes.contains_key(&store.node())
                && record.is_some_and(|record| record.stores.contains(store))
        };

        for (&id, shard) in census
            .shards
            .iter()
            .filter(|(id, _)| !work.is_claimed(**id))
        {
            for replica in &shard.replicas {
                if let Some(reason) = reason_to_remove(&state, shard, replica) {
                    let (store, shard) = (replica.store, id);
                    let order = RemoveReplica {
                        store,
                        shard,
                        reason,
                    };
                    chores.entry(store).or_default().strays.push(order);
                }
            }
        }
        for route in state.routes.shards() {
            let known = census.shards.get(&route.id());
            let replicas = known.map_or(&[][..], |known| &known.replicas);
            for store in route.members() {
                if replicas.iter().all(|replica| replica.store != store)
                    && is_watched(&store)
                    && !route.is_partial
                    && !work.is_claimed(route.id())
                    && replicas.iter().all(|replica| !replica.is_merging)
                {
                    chores
                        .entry(store)
                        .or_default()
                        .missing
                        .push(new_replica(route));
                }
            }
        }

        if !work.is_claimed(MASTER) {
            let members = self.group.members();
            let held = || census.nodes.values().flat_map(|node| &node.master_replicas);
            for &store in held().filter(|&&store| !members.contains(store)) {
                let members_index = members.index;
                let order = RemoveMasterReplica {
                    store,
                    members_index,
                };
                chores.entry(store).or_default().stray_master = Some(order);
            }
            let all = members.voters.iter().chain(&members.learners);
            for &store in all.filter(|store| is_watched(store) && held().all(|held| held != *store))
            {
                chores.entry(store).or_default().lacks_master = true;
            }
        }
        chores
    }

    /// What fails is found again by a later round.
    async fn do_chores(&self, store: StoreId, chores: Chores) {
        let (network, node) = (self.network(), store.node());
        if let Some(order) = chores.stray_master {
            let _ = network.call(node, &order).await;
        }
        if chores.lacks_master {
            let _ = network.call(node, &AddMasterReplica(store)).await;
        }
        let removals = stream::iter(chores.strays).map(|order| network.call(node, &order));
        removals.buffer_unordered(REMOVALS_AT_ONCE).count().await;

        let mut order = CreateReplicas {
            store,
            replicas: chores.missing,
        };
        // A store that once held a shard cannot found it again.
        if !order.replicas.is_empty() && network.call(node, &order).await == Ok(Outcome::Stale) {
            for replica in &mut order.replicas {
                replica.start = ReplicaStart::Blank;
            }
            let _ = network.call(node, &order).await;
        }
    }
}
