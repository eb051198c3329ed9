//! Keeps the locks of a large writer in bounded memory.
//!
//! Once a transaction's locks have used up their allowance, it locks key ranges in each keyspace where it goes on to
//! write much. An insert locks from the first key of each batch to the last. An update, which mostly moves upwards,
//! locks from its key to the end of the shard, and the whole shard if it later turns back.

use std::collections::BTreeMap;

use albireo_shard::{LockRange, WaitPolicy};
use albireo_storage::{Bounds, KeyRange, Keyspace};
use albireo_types::Result;

use super::{Basis, Subject};
use crate::routing::Search;
use crate::transaction::Transaction;

/// A keyspace keeps to row locks for this many keys more, so that a loader's update of one row blocks no table.
const SPARED_KEYS: usize = 256;

struct LockedRange {
    range: KeyRange,
    bounds: Bounds,
    basis: Basis,
    step: u64,
}

#[derive(Default)]
pub(super) struct Escalation {
    /// How many keys of each keyspace were locked beyond the allowance.
    excess: BTreeMap<Keyspace, usize>,
    /// By keyspace and the first routing key of their shard.
    ranges: BTreeMap<(Keyspace, Vec<u8>), LockedRange>,
}

impl Escalation {
    fn in_shard_of(&self, space: Keyspace, key: &[u8]) -> Option<&LockedRange> {
        if self.ranges.is_empty() {
            return None;
        }
        let through = (space, space.routing_key(key).into_vec());
        let (_, locked) = self
            .ranges
            .range((space, Vec::new())..=through)
            .next_back()?;
        locked.bounds.contains(space, key).then_some(locked)
    }

    /// The basis of a range lock that has `key` in it.
    #[inline]
    pub fn covering(&self, space: Keyspace, key: &[u8]) -> Option<Basis> {
        let locked = self.in_shard_of(space, key)?;
        locked.range.contains(key).then_some(locked.basis)
    }

    pub fn release_from(&mut self, step: u64) {
        self.excess.clear();
        self.ranges.retain(|_, locked| locked.step < step);
    }
}

impl Transaction {
    #[inline]
    pub(super) fn count_locks(&mut self, space: Keyspace, keys: usize) {
        if self.buffer.lock_bytes >= self.database.bulk_settings().lock_bytes {
            *self.locks.escalation.excess.entry(space).or_default() += keys;
        }
    }

    /// Whether ranges should be locked instead of keys.
    #[inline]
    pub(super) fn is_large_writer(&self, space: Keyspace) -> bool {
        let excess = self.locks.escalation.excess.get(&space);
        excess.is_some_and(|&keys| keys > SPARED_KEYS)
    }

    /// Locks a range that has `key` in it, unless the transaction holds one.
    pub(super) async fn escalate(&mut self, space: Keyspace, key: &[u8]) -> Result<()> {
        let is_held =
            |basis| matches!(basis, Basis::Held(stake) if !self.locks.stakes[stake].is_lost);
        if self
            .locks
            .escalation
            .covering(space, key)
            .is_some_and(is_held)
        {
            return Ok(());
        }
        // The table lock comes first, as it does for everyone.
        self.take_declared_lock(space, key).await?;
        let turns_back = self
            .locks
            .escalation
            .in_shard_of(space, key)
            .is_some_and(|locked| *key < *locked.range.start);
        let mut search = Search::default();
        loop {
            let target = self.database.locate_key(space, key).await?;
            let bounds = target.bounds().clone();
            let mut range = bounds.slice(space).unwrap_or_default();
            if !turns_back {
                range.start = key.to_vec();
            }
            let request = LockRange {
                owner: self.locks.owner_at(&target, self.step),
                space,
                range,
                wait: WaitPolicy::Block,
            };
            let held = match self.database.ask(&target, &request).await {
                Ok((held, _)) => held,
                Err(rejection) => {
                    search
                        .wait(&self.database, target.shard(), rejection)
                        .await?;
                    continue;
                }
            };
            let (basis, step, range) = (
                Basis::Held(self.locks.granted(target, held)),
                self.step,
                request.range,
            );
            self.locks.record(
                step,
                Subject::Range(space, range.clone(), bounds.clone().into()),
                basis,
            );
            let place = (space, bounds.range.start.clone());
            self.locks.escalation.ranges.insert(
                place,
                LockedRange {
                    range,
                    bounds,
                    basis,
                    step,
                },
            );
            return Ok(());
        }
    }
}
