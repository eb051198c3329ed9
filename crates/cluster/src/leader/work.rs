//! The orders under way, and the shards that should be left alone for a while.

use std::sync::Arc;
use std::time::Duration;

use albireo_types::{ShardId, StoreId};
use hashbrown::{HashMap, HashSet};
use tokio::time::Instant;

use super::Leader;
use crate::placement::{Activity, Fleet, Stores};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Work {
    /// The shards that have an order, with the stores that it moves them to, if it does.
    claims: HashMap<ShardId, Option<Stores>>,
    delays: HashMap<ShardId, Delays>,
    /// The stores on which replicas are being created or removed.
    pub tidying: HashSet<StoreId>,
    /// As of the last round, with the dataspaces that were created since.
    pub fleet: Option<Fleet>,
}

#[derive(Default)]
pub(super) struct Delays {
    failures: u32,
    retry_at: Option<Instant>,
    pub rests_until: Option<Instant>,
    pub indivisible_until: Option<Instant>,
}

impl Work {
    pub fn is_claimed(&self, shard: ShardId) -> bool {
        self.claims.contains_key(&shard)
    }

    pub fn activity(&self, shard: ShardId, now: Instant) -> Activity {
        match (self.claims.get(&shard), self.delays.get(&shard)) {
            (Some(Some(stores)), _) => Activity::Moving(stores.clone()),
            (Some(None), _) => Activity::Busy,
            (None, Some(delays)) if delays.retry_at > Some(now) => Activity::Busy,
            (None, Some(delays)) if delays.rests_until > Some(now) => Activity::Resting,
            (None, _) => Activity::Idle,
        }
    }

    pub fn is_indivisible(&self, shard: ShardId, now: Instant) -> bool {
        (self.delays.get(&shard)).is_some_and(|delays| delays.indivisible_until > Some(now))
    }

    pub fn delays(&mut self, shard: ShardId) -> &mut Delays {
        self.delays.entry(shard).or_default()
    }

    pub fn rest(&mut self, shard: ShardId, time: Duration) {
        let delays = self.delays(shard);
        delays.failures = 0;
        delays.rests_until = delays.rests_until.max(Some(Instant::now() + time));
    }

    /// Returns how many orders in a row have now failed.
    pub fn note_failure(&mut self, shard: ShardId) -> u32 {
        let delays = self.delays(shard);
        let pause = LAST_RETRY.min(FIRST_RETRY * (1 << delays.failures.min(8)));
        delays.retry_at = Some(Instant::now() + pause);
        delays.failures += 1;
        delays.failures
    }

    /// Forgets the delays that are long over, and says whether any remain.
    pub fn prune(&mut self, now: Instant) -> bool {
        self.delays.retain(|_, delays| {
            let ends = [
                delays.retry_at,
                delays.rests_until,
                delays.indivisible_until,
            ];
            ends.into_iter().flatten().any(|end| end + LAST_RETRY > now)
        });
        !self.delays.is_empty()
    }
}

/// The sole right to give orders to some shards.
pub(super) struct Claim {
    leader: Arc<Leader>,
    shards: Vec<ShardId>,
}

impl Claim {
    /// Has placement count the shard as being on `stores`.
    pub fn set_goal(&self, shard: ShardId, stores: Stores) {
        debug_assert!(self.shards.contains(&shard));
        self.leader.work.lock().claims.insert(shard, Some(stores));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut work = self.leader.work.lock();
        for shard in &self.shards {
            work.claims.remove(shard);
        }
        drop(work);
        self.leader.changed.notify_waiters();
    }
}

impl Leader {
    pub(super) fn try_claim(self: &Arc<Self>, shards: &[ShardId]) -> Option<Claim> {
        let mut work = self.work.lock();
        if shards.iter().any(|&shard| work.is_claimed(shard)) {
            return None;
        }
        work.claims
            .extend(shards.iter().map(|&shard| (shard, None)));
        Some(Claim {
            leader: self.clone(),
            shards: shards.to_vec(),
        })
    }
}
