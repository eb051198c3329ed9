//! Splits, merges and moves that a user asks for. Each names its goal, so asking again is harmless.

use std::sync::Arc;
use std::time::Duration;

use albireo_shard::host::Halving;
use albireo_types::{DataspaceId, Error, NodeId, Result, ShardId, SqlState, StoreId};
use tokio::time::{Instant, sleep};

use super::Leader;
use super::orders::not_now;
use super::work::Claim;
use crate::group::Change;
use crate::placement::{Fleet, Stores};
use crate::routes::Route;

/// How long obstacles that should pass, such as an election, are waited out.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(50);

/// How long balancing leaves a shard where a user has put it.
const RESPECT: Duration = Duration::from_secs(600);

/// A boundary is copied into every route and descriptor beside it.
const MAX_BOUNDARY_BYTES: usize = 8 << 10;

pub(crate) fn no_such_shard(shard: ShardId) -> Error {
    Error::new(
        SqlState::UNDEFINED_OBJECT,
        format!("shard {shard} does not exist"),
    )
}

pub(crate) fn no_such_node(node: NodeId) -> Error {
    Error::new(
        SqlState::UNDEFINED_OBJECT,
        format!("node {node} does not exist"),
    )
}

pub(crate) fn not_neighbours(first: ShardId, second: ShardId) -> Error {
    let message = format!("shards {first} and {second} are not neighbours in one dataspace");
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

pub(super) fn cannot(message: String) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

async fn insist<T, F: Future<Output = Result<T>>>(
    what: &str,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut deadline = None;
    loop {
        match attempt().await {
            Err(error) if error.state == SqlState::OBJECT_IN_USE => {
                if Instant::now() > *deadline.get_or_insert_with(|| Instant::now() + PATIENCE) {
                    return Err(not_now(format!("could not {what}: {}", error.message)));
                }
                sleep(PAUSE).await;
            }
            result => return result,
        }
    }
}

impl Leader {
    async fn claim(self: &Arc<Self>, shards: &[ShardId]) -> Result<Claim> {
        let claim = self.until(PATIENCE / 2, || self.try_claim(shards)).await;
        claim.ok_or_else(|| not_now("another change of the shard is under way"))
    }

    pub(super) async fn find_middle(&self, shard: ShardId) -> Result<(DataspaceId, Vec<u8>)> {
        insist("split the shard", || async {
            let route = self.route(shard)?;
            let by_data = self.find_split_key(&route, Halving::Bytes).await?;
            let state = self.state();
            let info = state.dataspaces.get(&route.dataspace());
            match by_data.or_else(|| info?.prefix.midpoint(route.range())) {
                Some(key) => Ok((route.dataspace(), key)),
                None => Err(cannot(format!(
                    "shard {shard} has too few keys to be halved"
                ))),
            }
        })
        .await
    }

    pub(super) async fn split_on_request(
        self: &Arc<Self>,
        dataspace: DataspaceId,
        key: &[u8],
    ) -> Result<ShardId> {
        if key.len() > MAX_BOUNDARY_BYTES {
            let message =
                format!("a shard cannot begin at a key of over {MAX_BOUNDARY_BYTES} bytes");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        insist("split the shard", || async {
            let state = self.state();
            let found = state.dataspaces.get(&dataspace).and_then(|info| {
                let key = info.prefix.cut(key);
                Some((key, state.routes.locate(dataspace, key)?.id()))
            });
            let Some((key, shard)) = found else {
                let message = format!("dataspace {dataspace} does not exist");
                return Err(Error::new(SqlState::UNDEFINED_OBJECT, message));
            };
            let _claim = self.claim(&[shard]).await?;
            let route = self
                .route(shard)
                .ok()
                .filter(|route| route.range().contains(key));
            let route = route.ok_or_else(|| not_now(format!("shard {shard} is changing")))?;
            if route.range().start != key {
                return self.split(&route, key.to_vec()).await;
            }
            self.commit(&Change::SetMergeable(shard, false)).await?;
            Ok(shard)
        })
        .await
    }

    pub(super) async fn merge_on_request(
        self: &Arc<Self>,
        left: ShardId,
        right: ShardId,
    ) -> Result<()> {
        insist("merge the shards", || async {
            let claim = self.claim(&[left, right]).await?;
            if self.state().routes.get(right).is_none() {
                return Ok(());
            }
            if !self
                .route(left)?
                .descriptor
                .precedes(&self.route(right)?.descriptor)
            {
                return Err(not_neighbours(left, right));
            }
            self.merge(&claim, left, right).await
        })
        .await
    }

    pub(super) async fn move_on_request(
        self: &Arc<Self>,
        shard: ShardId,
        from: Option<NodeId>,
        to: NodeId,
    ) -> Result<()> {
        let had_replica = self
            .state()
            .routes
            .get(shard)
            .and_then(|route| route.voter_on(to));
        insist("move the shard", || async {
            let claim = self.claim(&[shard]).await?;
            let route = self.route(shard)?;
            let fleet = Fleet::of(&self.picture());
            let store = home_on(&fleet, &route, to)?;
            if route.voter_on(to).is_none() {
                let leaving = match from {
                    Some(from) => route.voter_on(from),
                    None => most_dispensable(&fleet, &route, store),
                };
                let leaving =
                    leaving.ok_or_else(|| cannot(format!("shard {shard} moved meanwhile")))?;
                let staying = route
                    .replicas
                    .iter()
                    .copied()
                    .filter(|&voter| voter != leaving);
                let voters: Stores = staying.chain([store]).collect();
                claim.set_goal(shard, voters.clone());
                self.change_members(&route, &voters, &[]).await?;
            } else if from.is_none() && had_replica.is_some() {
                self.transfer_leader(shard, store).await?;
            }
            self.work.lock().rest(shard, RESPECT);
            Ok(())
        })
        .await
    }
}

/// The store of `node` that has the shard, or should get it.
fn home_on(fleet: &Fleet, route: &Route, node: NodeId) -> Result<StoreId> {
    let target = fleet.node(node).ok_or_else(|| no_such_node(node))?;
    let refuse = |reason| {
        cannot(format!(
            "cannot move a shard to node {node}, which {reason}"
        ))
    };
    if target.is_draining {
        return Err(refuse("is being drained"));
    }
    if !target.condition.is_live() {
        return Err(refuse("is down"));
    }
    let present = route.members().find(|store| store.node() == node);
    let with_room = target.best_store().filter(|store| !store.is_nearly_full);
    (present.or(with_room.map(|store| store.id))).ok_or_else(|| refuse("has no room"))
}

/// A voter that is down, or else in the zone that `arriving` will crowd most, or else on the fullest node.
fn most_dispensable(fleet: &Fleet, route: &Route, arriving: StoreId) -> Option<StoreId> {
    let stores: Stores = route.replicas.iter().copied().chain([arriving]).collect();
    route
        .replicas
        .iter()
        .copied()
        .max_by_key(|&store| match fleet.holder(store) {
            Some(node) if node.takes_replicas() => {
                let crowding = fleet.count_in_zone(node.zone, &stores);
                (crowding, store != route.leader(), node.holding.bytes)
            }
            _ => (usize::MAX, true, 0),
        })
}
