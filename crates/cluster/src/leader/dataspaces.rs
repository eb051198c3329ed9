//! Creating and dropping dataspaces.

use std::sync::Arc;
use std::time::Duration;

use albireo_raft::FOUNDING_INDEX;
use albireo_shard::host::{CreateReplicas, Descriptor};
use albireo_storage::{Bounds, KeyRange, failpoint};
use albireo_types::{DataspaceId, Error, Result, ShardId, SqlState};
use itertools::Itertools;

use super::Leader;
use super::strays::new_replica;
use crate::dataspace::{DataspaceInfo, DataspaceSpec, check_replicas};
use crate::group::Change;
use crate::placement::{Condition, Fleet, Stores};
use crate::routes::Route;
use crate::timestamps::Demand;

/// How long the caller is kept waiting for the first leaders. The shards get them in any case.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);

/// How long the first orders may take before the search for missing replicas repeats them.
const FOUNDING_PATIENCE: Duration = Duration::from_millis(250);

/// A node that has been silent for this long is not counted on to lead a new shard.
const DOUBTFUL_AFTER: Duration = Duration::from_millis(300);

impl Leader {
    pub(super) async fn create_dataspace(
        self: &Arc<Self>,
        token: u128,
        spec: DataspaceSpec,
    ) -> Result<DataspaceId> {
        let created = || self.state().dataspace_with(token);
        if let Some(id) = created() {
            return Ok(id);
        }
        let ranges = spec.ranges()?;
        let default = self.state().dataspaces.get(&DataspaceId::DEFAULT).cloned();
        let replicas = match (spec.replicas, default) {
            (0, Some(default)) => default.replicas,
            (replicas, _) => replicas,
        };
        check_replicas(replicas)?;
        self.until_informed().await;
        let groups = self.choose_founders(ranges.len(), replicas)?;
        let info = DataspaceInfo {
            created: self.issue(Demand::one(false)).await?.first,
            id: self.take_dataspace_id()?,
            is_exclusive: spec.is_exclusive,
            replicas,
            prefix: spec.prefix,
        };
        let routes = self.first_routes(&info, ranges, groups);
        let shards = routes.iter().map(|route| route.id()).collect_vec();
        let claim = self.try_claim(&shards);

        let id = info.id;
        let change = Change::CreateDataspace {
            token,
            info,
            routes: routes.clone(),
        };
        self.commit(&change).await?;
        failpoint::pass("master.after_logging_dataspace");
        // A repeat of the request may have come first.
        if created() == Some(id) {
            self.found_replicas(&routes);
            let have_leaders = || {
                let census = self.census.lock();
                (shards.iter().all(|&shard| census.leader(shard).is_some())).then_some(())
            };
            self.until(FOUNDING_PATIENCE, &have_leaders).await;
            drop(claim);
            self.until(LEADER_PATIENCE, &have_leaders).await;
        }
        Ok(created().unwrap_or(id))
    }

    fn take_dataspace_id(&self) -> Result<DataspaceId> {
        let mut issued = self.issued.lock();
        if issued.last_dataspace.0 >= DataspaceId::MAX.0 - 1 {
            let message = "the cluster has used up its dataspace ids";
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        issued.last_dataspace.0 += 1;
        Ok(issued.last_dataspace)
    }

    /// What the nodes hold is taken from the last round, so the time does not grow with the cluster's shards.
    fn choose_founders(&self, shards: usize, replicas: u8) -> Result<Vec<Stores>> {
        let census = self.census.lock();
        let mut nodes = self.node_pictures(&self.state(), &census);
        for node in nodes.iter_mut().filter(|node| node.condition.is_live()) {
            let is_ready = census.nodes.contains_key(&node.id)
                && self.network().silence(node.id) < DOUBTFUL_AFTER;
            node.condition = if is_ready {
                Condition::Steady
            } else {
                Condition::Returned
            };
        }
        drop(census);
        // Until the master has its votes, more of them would only make a shard less available.
        let replicas = match self.group.members().voters.len() {
            1 => 1,
            _ => replicas,
        };
        let mut work = self.work.lock();
        let fleet = Fleet::renewed(&nodes, work.fleet.take());
        let groups = work
            .fleet
            .insert(fleet)
            .found(shards, replicas, self.node.id());
        groups.ok_or_else(|| {
            let message = "too few nodes are up to hold a majority of the new shards' replicas";
            Error::new(SqlState::INSUFFICIENT_RESOURCES, message)
        })
    }

    fn first_routes(
        &self,
        info: &DataspaceInfo,
        ranges: Vec<KeyRange>,
        groups: Vec<Stores>,
    ) -> Vec<Arc<Route>> {
        let ids = (self.take_shard_ids(ranges.len()).0..).map(ShardId);
        let routes = ranges
            .into_iter()
            .zip(groups)
            .zip(ids)
            .map(|((range, voters), id)| {
                let descriptor = Descriptor {
                    id,
                    bounds: Bounds {
                        dataspace: info.id,
                        range,
                    },
                    epoch: 1,
                    is_exclusive: info.is_exclusive,
                };
                let sorted = voters.iter().copied().sorted().collect();
                let route = Route::new(descriptor, sorted, Vec::new(), FOUNDING_INDEX);
                route.set_leader(voters[0]);
                Arc::new(route)
            });
        routes.collect()
    }

    /// A store that misses this is found to lack its replicas later.
    fn found_replicas(&self, routes: &[Arc<Route>]) {
        let replicas = (routes.iter())
            .flat_map(|route| route.members().map(|store| (store, new_replica(route))));
        for (store, replicas) in replicas.into_group_map() {
            self.network()
                .send(store.node(), &CreateReplicas { store, replicas });
        }
    }

    pub(super) async fn drop_dataspace(&self, id: DataspaceId) -> Result<()> {
        if id == DataspaceId::DEFAULT {
            let message = "the default dataspace cannot be dropped";
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        }
        self.commit(&Change::DropDataspace(id)).await
    }
}
