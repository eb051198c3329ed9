//! Carries out orders, by asking the shards' leaders and waiting until the routes show the result.

use std::sync::Arc;
use std::time::Duration;

use albireo_rpc::Request;
use albireo_shard::host::{
    ChangeMembers, FindSplitKey, Halving, Merge, Outcome, Split, TransferLeader,
};
use albireo_storage::failpoint;
use albireo_types::{Error, Result, ShardId, SqlState, StoreId};
use tokio::time::{Instant, sleep};

use super::work::Claim;
use super::{Leader, no_such_shard};
use crate::group::Change;
use crate::messages::AddMasterReplica;
use crate::placement::{MASTER, Order, is_same};
use crate::routes::Route;

/// How long the result of an order may take to be reported.
const REPORT_PATIENCE: Duration = Duration::from_secs(3);

/// How long a shard is left alone after a change, while its size and load are measured anew.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// How long it is believed that a shard cannot be split.
const INDIVISIBLE_TIME: Duration = Duration::from_secs(20);

const CATCH_UP_PATIENCE: Duration = Duration::from_secs(30);
const CAUGHT_UP_ENTRIES: u64 = 16;

/// An order that may succeed if it is tried again.
pub(super) fn not_now(reason: impl Into<String>) -> Error {
    Error::new(SqlState::OBJECT_IN_USE, reason)
}

impl Leader {
    /// Carries out one of placement's orders in the background. If it fails, a later round decides anew.
    pub(super) fn begin(self: &Arc<Self>, order: Order) {
        let shards = order.shards();
        let Some(claim) = self.try_claim(&shards) else {
            return;
        };
        if let Order::ChangeMembers {
            shard,
            voters,
            standbys,
        } = &order
        {
            claim.set_goal(*shard, voters.iter().chain(standbys).copied().collect());
        }
        self.spawn(|leader| async move {
            let result = leader.carry_out(&claim, &order).await;
            let mut work = leader.work.lock();
            match result {
                Ok(()) => {
                    tracing::debug!("done: {order}");
                    work.rest(shards[0], SETTLING_TIME);
                }
                Err(error) => match work.note_failure(shards[0]) {
                    failures if failures % 8 == 0 => {
                        tracing::warn!("could not {order}, {failures} times now: {error}");
                    }
                    _ => tracing::debug!("could not {order}: {error}"),
                },
            }
            drop(work);
            drop(claim);
        });
    }

    async fn carry_out(&self, claim: &Claim, order: &Order) -> Result<()> {
        match *order {
            Order::ChangeMembers {
                shard,
                ref voters,
                ref standbys,
            } => match shard {
                MASTER => self.change_own_members(voters, standbys).await,
                _ => {
                    self.change_members(&*self.route(shard)?, voters, standbys)
                        .await
                }
            },
            Order::TransferLeader { shard: MASTER, to } => self.group.transfer_leader(to).await,
            Order::TransferLeader { shard, to } => self.transfer_leader(shard, to).await,
            Order::Split { shard, halving } => {
                let route = self.route(shard)?;
                let Some(key) = self.find_split_key(&route, halving).await? else {
                    let until = Instant::now() + INDIVISIBLE_TIME;
                    self.work.lock().delays(shard).indivisible_until = Some(until);
                    return Ok(());
                };
                let child = self.split(&route, key).await?;
                self.work.lock().rest(child, SETTLING_TIME);
                self.commit(&Change::SetMergeable(child, true)).await
            }
            // A user may have asked for this very boundary since the round began.
            Order::Merge { right, .. } if self.state().mergeable.get(&right).is_none() => Ok(()),
            Order::Merge { left, right } => self.merge(claim, left, right).await,
        }
    }

    pub(super) fn route(&self, shard: ShardId) -> Result<Arc<Route>> {
        match self.state().routes.get(shard) {
            None => Err(no_such_shard(shard)),
            Some(route) if route.is_partial => Err(not_now(format!("shard {shard} is splitting"))),
            Some(route) => Ok(route.clone()),
        }
    }

    fn leader_of(&self, shard: ShardId) -> Result<StoreId> {
        let leader = self.census.lock().leader(shard).map(|leader| leader.store);
        leader.ok_or_else(|| not_now(format!("shard {shard} has no leader")))
    }

    async fn order(&self, shard: ShardId, order: &impl Request<Reply = Outcome>) -> Result<()> {
        let node = self.leader_of(shard)?.node();
        match self.network().call(node, order).await {
            Ok(Outcome::Done) => Ok(()),
            Ok(Outcome::NotLeader(_)) => Err(not_now(format!("shard {shard} changed its leader"))),
            Ok(Outcome::Stale) => Err(not_now(format!("shard {shard} changed meanwhile"))),
            Ok(Outcome::Busy(reason)) => Err(not_now(reason)),
            Err(error) => Err(not_now(Error::from(error).message.clone())),
        }
    }

    async fn until_reported(&self, is_shown: impl Fn() -> bool) -> Result<()> {
        let shown = self
            .until(REPORT_PATIENCE, || is_shown().then_some(()))
            .await;
        shown.ok_or_else(|| not_now("the result has not been reported"))
    }

    pub(super) async fn change_members(
        &self,
        route: &Route,
        voters: &[StoreId],
        standbys: &[StoreId],
    ) -> Result<()> {
        let shard = route.id();
        let order = ChangeMembers {
            shard,
            members_index: route.members_index,
            voters: voters.to_vec(),
            learners: standbys.to_vec(),
        };
        self.order(shard, &order).await?;
        failpoint::pass("master.after_change_of_members");
        self.until_reported(|| {
            let route = self.route(shard);
            route
                .is_ok_and(|new| is_same(&new.replicas, voters) && is_same(&new.learners, standbys))
        })
        .await?;
        let has_leader = || {
            self.leader_of(shard)
                .is_ok_and(|store| voters.contains(&store))
        };
        // It only makes the listing that follows complete.
        let _ = self.until_reported(has_leader).await;
        Ok(())
    }

    pub(super) async fn transfer_leader(&self, shard: ShardId, to: StoreId) -> Result<()> {
        self.order(shard, &TransferLeader { shard, to }).await?;
        self.until_reported(|| self.leader_of(shard) == Ok(to))
            .await
    }

    pub(super) async fn find_split_key(
        &self,
        route: &Route,
        halving: Halving,
    ) -> Result<Option<Vec<u8>>> {
        let shard = route.id();
        let request = FindSplitKey { shard, halving };
        let call = self.network().call(self.leader_of(shard)?.node(), &request);
        let key = (call.await).map_err(|error| not_now(Error::from(error).message.clone()))?;
        let state = self.state();
        let found = key.zip(state.dataspaces.get(&route.dataspace()));
        Ok(found.and_then(|(key, info)| info.prefix.boundary_near(&key, route.range())))
    }

    /// Returns the right half.
    pub(super) async fn split(&self, route: &Route, key: Vec<u8>) -> Result<ShardId> {
        let (shard, child) = (route.id(), self.take_shard_ids(1));
        self.commit(&Change::ReserveShardId(child)).await?;
        failpoint::pass("master.before_split");
        let order = Split {
            shard,
            epoch: route.descriptor.epoch,
            key,
            child,
        };
        self.order(shard, &order).await?;
        failpoint::pass("master.after_split");
        self.until_reported(|| self.route(shard).is_ok() && self.route(child).is_ok())
            .await?;
        tracing::info!("split shard {child} off shard {shard}");
        // It only makes the listing that follows complete.
        let _ = self.until_reported(|| self.leader_of(child).is_ok()).await;
        Ok(child)
    }

    /// Returns the first.
    pub(super) fn take_shard_ids(&self, count: usize) -> ShardId {
        let mut issued = self.issued.lock();
        let first = ShardId(issued.last_shard.0 + 1);
        issued.last_shard.0 += count as u64;
        first
    }

    pub(super) async fn merge(&self, claim: &Claim, left: ShardId, right: ShardId) -> Result<()> {
        let (target, moving) = (self.route(left)?, self.route(right)?);
        if !is_same(&target.replicas, &moving.replicas)
            || !is_same(&target.learners, &moving.learners)
        {
            claim.set_goal(right, target.members().collect());
            self.change_members(&moving, &target.replicas, &target.learners)
                .await?;
        }
        failpoint::pass("master.before_merge");
        let order = Merge {
            left,
            left_epoch: target.descriptor.epoch,
            right,
            right_epoch: moving.descriptor.epoch,
        };
        self.order(left, &order).await?;
        failpoint::pass("master.after_merge");
        self.until_reported(|| self.state().routes.get(right).is_none())
            .await?;
        tracing::info!("merged shard {right} into shard {left}");
        Ok(())
    }

    async fn change_own_members(&self, voters: &[StoreId], standbys: &[StoreId]) -> Result<()> {
        let before = self.group.members();
        let new = || (voters.iter().chain(standbys)).filter(|store| !before.voters.contains(store));
        for &store in new() {
            let call = self.network().call(store.node(), &AddMasterReplica(store));
            call.await?;
            self.group.add_learner(store).await?;
        }
        failpoint::pass("master.after_adding_learner");
        let deadline = Instant::now() + CATCH_UP_PATIENCE;
        for &store in new() {
            while self
                .group
                .lag(store)
                .is_none_or(|lag| lag > CAUGHT_UP_ENTRIES)
            {
                if Instant::now() > deadline || !self.node.is_live(store.node()) {
                    return Err(not_now(format!("node {} did not catch up", store.node())));
                }
                sleep(Duration::from_millis(5)).await;
            }
        }
        if before.is_joint() || !is_same(&before.voters, voters) {
            self.group.set_voters(voters).await?;
        }
        for learner in self.group.members().learners {
            if !standbys.contains(&learner) {
                self.group.remove_learner(learner).await?;
            }
        }
        Ok(())
    }
}
