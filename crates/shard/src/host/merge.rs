//! Merging two neighbours that have the same members.
//!
//! ```text
//! left                              right
//! BeginMerge
//!             ───────────────────►  Freeze
//!             ◄───────────────────  every member has applied both entries, and flushed them
//! Merge                             gone
//! ```
//!
//! Each replica of the left takes over the rows of the right's replica beside it, which is why all must be frozen, and
//! stay so through a crash. Neither side splits or changes its members meanwhile.
//!
//! The left's log alone decides. A leader that finds a merge unfinished, be it its own or an earlier leader's, logs
//! `CancelMerge`, after which `Merge` does nothing. Only then does it have the right log `Thaw`, and then it logs
//! `EndCancel`. The right never thaws by itself.
//!
//! The freeze on every replica follows CockroachDB's range merges, and raising the epoch against late messages TiKV's.

use std::time::{Duration, Instant};

use albireo_raft::Members;
use albireo_rpc::Request;
use albireo_storage::failpoint;
use albireo_types::{ShardId, StoreId};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::machine::{Change, ReplicaMachine};
use super::orders::orders;
use super::record::{Merging, Neighbour};
use super::serving::{Leader, Step};
use super::{Descriptor, Merge, Outcome, ShardHost};
use crate::run_blocking;

/// How long the right shard stays frozen for a member that is behind.
const FREEZE_PATIENCE: Duration = Duration::from_secs(1);
const FREEZE_POLL: Duration = Duration::from_millis(1);

/// For the right's leader.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Freeze {
    left: ShardId,
    right: Neighbour,
    members_index: u64,
}

/// For each member.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ConfirmFreeze {
    store: StoreId,
    right: Neighbour,
}

/// For the right's leader. A node that has no replica of it answers `Stale`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Thaw(Neighbour);

orders! {
    Freeze => "host.freeze",
    ConfirmFreeze => "host.confirm_freeze",
    Thaw => "host.thaw",
}

fn are_alike(one: &Members, other: &Members) -> bool {
    (&one.voters, &one.learners) == (&other.voters, &other.learners)
        && !one.is_joint()
        && !other.is_joint()
}

fn is_frozen_at(machine: &ReplicaMachine, epoch: u64) -> bool {
    let status = machine.standing.load();
    status.descriptor.epoch == epoch && matches!(status.merging, Some(Merging::Frozen { .. }))
}

impl ShardHost {
    pub(super) async fn merge(self, order: Merge) -> Step {
        let leader = self.lead(order.left)?;
        let left = leader.machine.descriptor();
        let beside = self.0.replicas.on(leader.store(), order.right);
        let beside = beside.filter(|right| right.machine.standing.load().has_data());
        if left.epoch != order.left_epoch {
            let merged_epoch = order.left_epoch.max(order.right_epoch) + 1;
            let is_done = left.epoch == merged_epoch && beside.is_none();
            return if is_done { Ok(()) } else { Err(Outcome::Stale) };
        }
        leader.check_not_merging()?;
        let apart = || Outcome::Busy("the two shards are not on the same stores".to_owned());
        let beside = beside.ok_or_else(apart)?;
        let right = beside.machine.descriptor();
        if right.epoch < order.right_epoch {
            return Err(Outcome::Busy(format!("shard {} is catching up", right.id)));
        }
        if right.epoch > order.right_epoch || !left.precedes(&right) {
            return Err(Outcome::Stale);
        }
        let members = beside.group.members();
        if !are_alike(&members, &leader.group.members()) {
            return Err(apart());
        }
        if let Some(silent) = members.all().into_iter().find(|&it| !self.is_heard(it)) {
            return Err(Outcome::Busy(format!("store {silent} does not answer")));
        }

        let merged = self.absorb(&leader, right, &members).await;
        // If this fails too, the leader tries again by itself.
        let _ = self.cancel_merge(&leader).await;
        leader.replica.refresh_size().await;
        self.note_change(&beside);
        merged
    }

    async fn absorb(&self, leader: &Leader, right: Descriptor, members: &Members) -> Step {
        let neighbour = Neighbour {
            id: right.id,
            epoch: right.epoch,
        };
        leader.log(&Change::BeginMerge(neighbour)).await?;
        failpoint::pass("merge.after_begin");
        let freeze = Freeze {
            left: leader.id(),
            right: neighbour,
            members_index: members.index,
        };
        let frozen = self.order_leader(leader, right.id, &freeze).await;
        frozen.map_err(|outcome| match outcome {
            Outcome::NotLeader(_) => Outcome::Busy(format!("shard {} has no leader", right.id)),
            other => other,
        })?;
        failpoint::pass("merge.after_freeze");
        try_join_all(members.all().into_iter().map(|store| async move {
            let right = neighbour;
            self.order(store, &ConfirmFreeze { store, right }).await
        }))
        .await?;
        failpoint::pass("merge.after_confirm");

        let paused = leader.shard.pause(leader.term).await?;
        leader.log(&Change::Merge { right }).await?;
        drop(paused);
        failpoint::pass("merge.after_commit");
        leader.check_not_merging()
    }

    /// Undoes the merge that `leader`'s shard has begun, if there is one.
    pub(super) async fn cancel_merge(&self, leader: &Leader) -> Step {
        let merging = || leader.machine.standing.load().merging;
        if let Some(Merging::Absorbing(right)) = merging() {
            leader.log(&Change::CancelMerge(right)).await?;
            failpoint::pass("merge.after_cancel");
        }
        if let Some(Merging::Cancelling(right)) = merging() {
            match self.order_leader(leader, right.id, &Thaw(right)).await {
                // A shard that has left these stores was never frozen on them.
                Ok(()) | Err(Outcome::Stale) => {}
                Err(outcome) => return Err(outcome),
            }
            failpoint::pass("merge.after_thaw");
            leader.log(&Change::EndCancel(right)).await?;
        }
        Ok(())
    }

    /// Finds the leader of `shard` among the voters of `left`, or through them. `Stale` is the answer of them all.
    async fn order_leader(
        &self,
        left: &Leader,
        shard: ShardId,
        order: &impl Request<Reply = Outcome>,
    ) -> Step {
        let mut untried = left.group.members().voters;
        let beside = self.0.replicas.best(shard);
        untried.extend(beside.and_then(|beside| beside.group.current_leadership().leader));
        let (mut tried, mut answer) = (Vec::new(), Outcome::Stale);
        while let Some(store) = untried.pop() {
            if tried.contains(&store.node()) {
                continue;
            }
            tried.push(store.node());
            match self.order(store, order).await {
                Ok(()) => return Ok(()),
                Err(Outcome::Stale) => {}
                Err(Outcome::NotLeader(hint)) => {
                    untried.extend(hint);
                    if answer == Outcome::Stale {
                        answer = Outcome::NotLeader(None);
                    }
                }
                Err(other) => answer = other,
            }
        }
        Err(answer)
    }

    pub(super) async fn freeze(self, order: Freeze) -> Step {
        let Neighbour { id, epoch } = order.right;
        let leader = self.lead(id)?;
        if is_frozen_at(&leader.machine, epoch) {
            return Ok(());
        }
        let changed = || Outcome::Busy(format!("shard {id} has changed"));
        if leader.machine.descriptor().epoch != epoch
            || leader.group.members().index != order.members_index
        {
            return Err(changed());
        }
        leader.check_not_merging()?;
        let _paused = leader.shard.pause(leader.term).await?;
        let left = order.left;
        leader.log(&Change::Freeze { epoch, left }).await?;
        (is_frozen_at(&leader.machine, epoch).then_some(())).ok_or_else(changed)
    }

    pub(super) async fn confirm_freeze(self, order: ConfirmFreeze) -> Step {
        let ConfirmFreeze { store, right } = order;
        let behind = || Outcome::Busy(format!("store {store} is behind"));
        let replica = self.0.replicas.on(store, right.id).ok_or_else(behind)?;
        let (machine, shelf) = (&replica.machine, replica.machine.shelf()?);
        let deadline = Instant::now() + FREEZE_PATIENCE;
        while !is_frozen_at(machine, right.epoch) || shelf.roster().absorber_of(machine).is_none() {
            if Instant::now() >= deadline {
                return Err(behind());
            }
            tokio::time::sleep(FREEZE_POLL).await;
        }
        run_blocking(move || shelf.rows.flush()).await?;
        failpoint::pass("merge.after_flush");
        Ok(())
    }

    pub(super) async fn thaw(self, Thaw(Neighbour { id, epoch }): Thaw) -> Step {
        let Some(replica) = self.0.replicas.best(id) else {
            // A disk that is out of use may have a frozen replica.
            let is_whole = self.stores().len() == self.0.disks.len();
            return Err(if is_whole {
                Outcome::Stale
            } else {
                Outcome::NotLeader(None)
            });
        };
        if replica.machine.descriptor().epoch > epoch {
            return Ok(());
        }
        self.take_lead(replica)?.log(&Change::Thaw { epoch }).await
    }
}
