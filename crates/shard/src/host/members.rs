//! Moving replicas and leadership.
//!
//! A new replica joins as a learner, which no quorum counts, and is made a voter only once it has caught up. So a move
//! never weakens a shard, and one that is cut short leaves at worst a learner, or a joint configuration that Raft
//! finishes by itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use albireo_storage::failpoint;
use albireo_types::StoreId;
use futures::future::join_all;

use super::replica::Replica;
use super::serving::{Leader, Step};
use super::{
    ChangeMembers, CreateReplicas, NewReplica, Outcome, ReplicaStart, ShardHost, TransferLeader,
};

/// A learner that is at most this many entries behind holds up no commit for long once it votes.
const CAUGHT_UP_ENTRIES: u64 = 64;
const CATCH_UP_POLL: Duration = Duration::from_millis(5);
/// How often a learner's host is asked whether it still has the replica.
const LEARNER_CHECK: Duration = Duration::from_secs(1);
/// A learner gets this long to catch up, and a second more for each so many bytes.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(30);
const SLOWEST_BYTES_EACH_SECOND: u64 = 256 << 10;

const HAND_OVER_PATIENCE: Duration = Duration::from_secs(2);

fn sorted(mut stores: Vec<StoreId>) -> Vec<StoreId> {
    stores.sort_unstable();
    stores.dedup();
    stores
}

impl Replica {
    fn has_caught_up(&self, member: StoreId) -> bool {
        (self.group.lag(member)).is_some_and(|lag| lag <= CAUGHT_UP_ENTRIES)
    }

    async fn transfer(&self, term: u64, to: StoreId) -> Step {
        // Letting transactions finish first spares them a retry, but the transfer is safe without it.
        let _paused = self.shard.pause(term).await;
        failpoint::pass("transfer.after_pause");
        Ok(self.group.transfer_leader(to).await?)
    }
}

impl ShardHost {
    pub(super) async fn change_members(self, mut order: ChangeMembers) -> Step {
        order.voters = sorted(order.voters);
        order.learners.retain(|store| !order.voters.contains(store));
        order.learners = sorted(order.learners);
        let leader = self.lead(order.shard)?;
        let members = leader.group.members();
        if (&members.voters, &members.learners) == (&order.voters, &order.learners) {
            return Ok(());
        }
        if members.index != order.members_index || order.voters.is_empty() {
            return Err(Outcome::Stale);
        }
        leader.check_not_merging()?;

        leader.is_changing_members.store(true, Ordering::SeqCst);
        self.note_change(&leader);
        let changed = self.move_replicas(&leader, &order).await;
        leader.is_changing_members.store(false, Ordering::SeqCst);
        changed
    }

    async fn move_replicas(&self, leader: &Leader, order: &ChangeMembers) -> Step {
        let group = &leader.group;
        let before = group.members();
        let is_wanted = |store| order.voters.contains(store) || order.learners.contains(store);
        for &store in before.learners.iter().filter(|store| !is_wanted(store)) {
            group.remove_learner(store).await?;
        }
        self.add_learners(leader, order).await?;
        for &store in (order.voters.iter()).filter(|store| !before.voters.contains(store)) {
            self.await_catch_up(leader, store).await?;
        }
        failpoint::pass("move.after_catch_up");
        if order.voters == before.voters {
            return Ok(());
        }

        // Raft has a leader that leaves hand over, so its transactions are best finished first.
        let paused = match order.voters.contains(&leader.store()) {
            true => None,
            false => leader.shard.pause(leader.term).await.ok(),
        };
        group.set_voters(&order.voters).await?;
        drop(paused);
        failpoint::pass("move.after_voters");
        // A voter that is to stay as a learner has just left the group.
        self.add_learners(leader, order).await
    }

    async fn add_learners(&self, leader: &Leader, order: &ChangeMembers) -> Step {
        let members = leader.group.members();
        for &store in order.voters.iter().chain(&order.learners) {
            if !members.contains(store) {
                leader.check_leads()?;
                self.ensure_replica(leader, store).await?;
                failpoint::pass("move.after_blank");
                leader.group.add_learner(store).await?;
                failpoint::pass("move.after_learner");
            }
        }
        Ok(())
    }

    async fn ensure_replica(&self, leader: &Leader, store: StoreId) -> Step {
        let replicas = vec![NewReplica {
            descriptor: leader.machine.descriptor(),
            start: ReplicaStart::Blank,
        }];
        self.order(store, &CreateReplicas { store, replicas }).await
    }

    async fn await_catch_up(&self, leader: &Leader, store: StoreId) -> Step {
        let seconds = leader.bytes.load(Ordering::Relaxed) / SLOWEST_BYTES_EACH_SECOND;
        let deadline = Instant::now() + CATCH_UP_PATIENCE + Duration::from_secs(seconds);
        let mut next_check = Instant::now();
        loop {
            leader.check_leads()?;
            let now = Instant::now();
            if now >= next_check {
                self.ensure_replica(leader, store).await?;
                next_check = now + LEARNER_CHECK;
            }
            if leader.has_caught_up(store) {
                return Ok(());
            }
            if now >= deadline {
                return Err(Outcome::Busy(format!("store {store} has not caught up")));
            }
            tokio::time::sleep(CATCH_UP_POLL).await;
        }
    }

    pub(super) async fn transfer_leader(self, order: TransferLeader) -> Step {
        let best = self.0.replicas.best(order.shard);
        if best.is_some_and(|best| best.group.current_leadership().leader == Some(order.to)) {
            return Ok(());
        }
        let leader = self.lead(order.shard)?;
        if !leader.group.members().voters.contains(&order.to) {
            return Err(Outcome::Stale);
        }
        // Otherwise the shard would stay paused while Raft waits for it.
        if !self.is_heard(order.to) || !leader.has_caught_up(order.to) {
            return Err(Outcome::Busy(format!(
                "store {} is down or behind",
                order.to
            )));
        }
        leader.transfer(leader.term, order.to).await
    }

    /// Gives the shards that this node leads to other nodes, without waiting for elections.
    pub async fn hand_over_leadership(&self) {
        let replicas = self.0.replicas.all();
        let handing = join_all(replicas.iter().map(|replica| self.hand_over(replica)));
        // Whatever is left is settled by an election.
        let _ = tokio::time::timeout(HAND_OVER_PATIENCE, handing).await;
    }

    async fn hand_over(&self, replica: &Arc<Replica>) {
        let mut heirs = replica.group.members().voters;
        heirs.retain(|&store| store.node() != replica.store().node() && self.is_heard(store));
        // Among equals, different shards choose differently.
        let turn = replica.id().0 as usize % heirs.len().max(1);
        heirs.rotate_left(turn);
        heirs.sort_by_key(|&store| !replica.has_caught_up(store));
        for heir in heirs {
            let leadership = replica.group.current_leadership();
            if !leadership.is_serving || replica.transfer(leadership.term, heir).await.is_ok() {
                return;
            }
        }
    }
}
