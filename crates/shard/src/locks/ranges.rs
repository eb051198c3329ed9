//! Locks on ranges of keys, with which a large writer needs no memory for each row.
//!
//! Row locks are only hashes, so a range cannot look them up. Instead every hold has a *footprint* in each keyspace,
//! from its lowest locked key to its highest, and a range waits for the end of each hold whose footprint it overlaps.
//! Meanwhile it keeps newcomers out, so that it cannot starve. Both kinds of wait are for a *gate*, an ordinary lock
//! that ends with the range or the hold, and so take part in deadlock detection like any other.

use albireo_storage::KeyRange;
use albireo_types::StorageId;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::state::{Grant, LockId, Obstacle, State};
use crate::protocol::{LockMode, TransactionId};

/// Every row lock is compared with every range, so beyond this many in a keyspace a hold widens its last one.
const MAX_RANGES: usize = 16;

pub(super) struct RangeLock {
    pub transaction: TransactionId,
    pub step: u64,
    storage: StorageId,
    range: KeyRange,
    gate: LockId,
    /// Otherwise it still waits for holds that came first.
    is_granted: bool,
}

impl RangeLock {
    pub fn contains(&self, storage: StorageId, key: &[u8]) -> bool {
        self.storage == storage && self.range.contains(key)
    }
}

/// The first 16 bytes of a key, padded with zeros. Keys in order have prefixes in order.
fn prefix(key: &[u8]) -> u128 {
    let mut bytes = [0; 16];
    let length = key.len().min(bytes.len());
    bytes[..length].copy_from_slice(&key[..length]);
    u128::from_be_bytes(bytes)
}

fn prefixes(range: &KeyRange) -> (u128, u128) {
    let high = range.end.as_deref().map_or(u128::MAX, prefix);
    (prefix(&range.start), high)
}

/// For each keyspace, the lowest and highest prefix.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Footprints(SmallVec<[(StorageId, u128, u128); 3]>);

impl Footprints {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add_key(&mut self, storage: StorageId, key: &[u8]) {
        let prefix = prefix(key);
        self.add(storage, (prefix, prefix));
    }

    fn add(&mut self, storage: StorageId, (low, high): (u128, u128)) {
        match self.0.iter_mut().rfind(|(other, ..)| *other == storage) {
            Some(known) => *known = (storage, known.1.min(low), known.2.max(high)),
            None => self.0.push((storage, low, high)),
        }
    }

    fn overlaps(&self, storage: StorageId, range: &KeyRange) -> bool {
        let (start, end) = prefixes(range);
        self.0
            .iter()
            .any(|&(other, low, high)| other == storage && low <= end && start <= high)
    }

    /// Ranges that hold every key of the footprints.
    pub fn ranges(&self) -> impl Iterator<Item = (StorageId, KeyRange)> {
        self.0.iter().map(|&(storage, low, high)| {
            let length = (128 - low.trailing_zeros()).div_ceil(8) as usize;
            let start = low.to_be_bytes()[..length].to_vec();
            let end = KeyRange::prefix(&high.to_be_bytes()).end;
            (storage, KeyRange { start, end })
        })
    }
}

fn hull(left: &KeyRange, right: &KeyRange) -> KeyRange {
    let ends = left.end.as_ref().zip(right.end.as_ref());
    KeyRange {
        start: left.start.as_slice().min(&right.start).to_vec(),
        end: ends.map(|(left, right)| left.max(right).clone()),
    }
}

fn covers(outer: &KeyRange, inner: &KeyRange) -> bool {
    hull(outer, inner) == *outer
}

impl State {
    /// Whether a range of another transaction keeps this one out.
    fn is_barred(&self, transaction: TransactionId, lock: &RangeLock) -> bool {
        let came_first = || {
            let holder = self.holders.get(&transaction);
            holder.is_some_and(|holder| holder.footprints.overlaps(lock.storage, &lock.range))
        };
        lock.transaction != transaction && (lock.is_granted || !came_first())
    }

    pub(super) fn is_in_own_range(
        &self,
        transaction: TransactionId,
        storage: StorageId,
        key: &[u8],
    ) -> Result<bool, Obstacle> {
        let around = || {
            self.ranges
                .iter()
                .filter(|lock| lock.contains(storage, key))
        };
        if around().any(|lock| lock.transaction == transaction && lock.is_granted) {
            return Ok(true);
        }
        match around().find(|lock| self.is_barred(transaction, lock)) {
            Some(lock) => Err(Obstacle(lock.gate, LockMode::KeyShare)),
            None => Ok(false),
        }
    }

    pub(super) fn try_range(
        &mut self,
        transaction: TransactionId,
        storage: StorageId,
        range: &KeyRange,
        waits: bool,
    ) -> Result<(), Obstacle> {
        let is_own = |lock: &RangeLock| lock.transaction == transaction && lock.storage == storage;
        let granted = || {
            self.ranges
                .iter()
                .filter(|lock| is_own(lock) && lock.is_granted)
        };
        if granted().any(|lock| covers(&lock.range, range)) {
            return Ok(());
        }
        let widened = granted()
            .next_back()
            .filter(|_| granted().count() >= MAX_RANGES);
        let wanted = widened.map_or_else(|| range.clone(), |last| hull(&last.range, range));
        let widened = widened.map(|last| last.gate);

        let is_in_the_way = |lock: &&RangeLock| {
            lock.storage == storage
                && lock.range.overlaps(&wanted)
                && self.is_barred(transaction, lock)
        };
        if let Some(lock) = self.ranges.iter().find(is_in_the_way) {
            return Err(Obstacle(lock.gate, LockMode::KeyShare));
        }
        let earlier = self
            .holders
            .iter()
            .find(|(other, holder)| {
                **other != transaction && holder.footprints.overlaps(storage, &wanted)
            })
            .map(|(other, holder)| (*other, LockId::gate(holder.serial)));
        let is_pending =
            |lock: &RangeLock| is_own(lock) && !lock.is_granted && lock.range == wanted;
        let pending = self.ranges.iter().position(is_pending);

        if let Some((other, id)) = earlier {
            if waits && pending.is_none() {
                self.add_range(transaction, storage, wanted, false);
            }
            let (mode, step) = (LockMode::Update, 0);
            self.impose(other, Grant { id, mode, step });
            return Err(Obstacle(id, LockMode::KeyShare));
        }
        let footprints = &mut self.holder_or_new(transaction).footprints;
        footprints.add(storage, prefixes(&wanted));
        let widened = || {
            self.ranges
                .iter()
                .position(|lock| Some(lock.gate) == widened)
        };
        match pending.or_else(widened) {
            Some(index) => {
                let lock = &mut self.ranges[index];
                (lock.range, lock.is_granted) = (wanted, true);
            }
            None => self.add_range(transaction, storage, wanted, true),
        }
        Ok(())
    }

    pub(super) fn add_range(
        &mut self,
        transaction: TransactionId,
        storage: StorageId,
        range: KeyRange,
        is_granted: bool,
    ) {
        let id = LockId::gate(self.next_serial());
        let (mode, step) = (LockMode::Update, self.holder_or_new(transaction).step);
        self.impose(transaction, Grant { id, mode, step });
        self.ranges.push(RangeLock {
            transaction,
            step,
            storage,
            range,
            gate: id,
            is_granted,
        });
    }
}
