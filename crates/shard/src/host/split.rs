//! Splitting a shard, as its leader.
//!
//! Keys hold no shard id, so a split is one log entry and moves no rows. The shard is paused only until that entry is
//! applied. Each replica then founds the child where it stands, and the parent's leader asks for the first votes.

use std::sync::Arc;
use std::time::Duration;

use albireo_storage::failpoint;
use albireo_types::Result;

use super::machine::{Change, Stage};
use super::serving::Step;
use super::{FindSplitKey, Halving, Outcome, ShardHost, Split};
use crate::run_blocking;

/// How long the reply waits for the child's first leader, so that the next order finds one.
const ELECTION_PATIENCE: Duration = Duration::from_secs(1);

impl ShardHost {
    pub(super) async fn split(self, order: Split) -> Step {
        let leader = self.lead(order.shard)?;
        let shelf = leader.machine.shelf()?;
        let descriptor = leader.machine.descriptor();
        if descriptor.epoch != order.epoch || descriptor.split(&order.key, order.child).is_none() {
            let child = shelf.roster().get(order.child);
            let is_done = child.is_some_and(|it| it.descriptor().bounds.range.start == order.key);
            return if is_done { Ok(()) } else { Err(Outcome::Stale) };
        }
        // The child would be taken for that other shard, and its rows dropped.
        if shelf.roster().get(order.child).is_some()
            || shelf.raft.was_removed(albireo_raft::GroupId(order.child.0))
        {
            return Err(Outcome::Stale);
        }
        leader.check_not_merging()?;

        let paused = leader.shard.pause(leader.term).await?;
        failpoint::pass("split.after_pause");
        let change = Change::Split {
            epoch: order.epoch,
            key: order.key,
            child: order.child,
            first_leader: leader.store(),
        };
        leader.log(&change).await?;
        drop(paused);
        failpoint::pass("split.after_commit");

        let busy = || Outcome::Busy(format!("shard {} has commits in progress", order.shard));
        let child = shelf.roster().get(order.child).ok_or_else(busy)?;
        child.reach(Stage::Running).await;
        leader.replica.refresh_size().await;
        if let Some(child) = self.0.replicas.on(leader.store(), order.child) {
            let mut leadership = child.group.leadership();
            let elected = leadership.wait_for(|leadership| leadership.is_serving);
            // The split is done, whoever comes to lead the child.
            drop(tokio::time::timeout(ELECTION_PATIENCE, elected).await);
            self.note_change(&child);
        }
        Ok(())
    }

    pub(super) async fn find_split_key(&self, request: FindSplitKey) -> Result<Option<Vec<u8>>> {
        let Some(machine) =
            (self.0.replicas).with_best(request.shard, |it| Arc::clone(&it.machine))
        else {
            return Ok(None);
        };
        let bounds = machine.descriptor().bounds;
        match request.halving {
            Halving::Load => Ok(machine.standing.traffic.middle_key(&bounds.range)),
            Halving::Bytes => run_blocking(move || machine.rows.middle_key(&bounds)).await,
        }
    }
}
