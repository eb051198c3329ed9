//! How many requests a replica gets, and for which keys.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use albireo_storage::{KeyRange, Keyspace, RoutingKey};
use parking_lot::Mutex;

/// A prime, so that samples do not fall in step with the statements of a transaction.
const REQUESTS_FOR_EACH_SAMPLE: u64 = 61;
const SAMPLES: usize = 128;
/// With fewer, the middle sample says little.
const MIN_SAMPLES: usize = 16;

#[derive(Default)]
pub(super) struct Traffic {
    requests: AtomicU64,
    requests_at_last_tick: AtomicU64,
    rate: AtomicU64,
    samples: Mutex<Vec<RoutingKey>>,
}

impl Traffic {
    #[inline]
    pub fn count(&self, space: Keyspace, key: &[u8]) {
        let number = self.requests.fetch_add(1, Ordering::Relaxed);
        if number.is_multiple_of(REQUESTS_FOR_EACH_SAMPLE) {
            self.sample(number / REQUESTS_FOR_EACH_SAMPLE, space.routing_key(key));
        }
    }

    #[cold]
    fn sample(&self, number: u64, key: RoutingKey) {
        let mut samples = self.samples.lock();
        match samples.len() {
            SAMPLES => samples[number as usize % SAMPLES] = key,
            _ => samples.push(key),
        }
    }

    /// Requests in a second.
    pub fn rate(&self) -> u64 {
        self.rate.load(Ordering::Relaxed)
    }

    /// Folds the requests since the last call into the rate.
    pub fn tick(&self, elapsed: Duration) {
        let requests = self.requests.load(Ordering::Relaxed);
        let before = self.requests_at_last_tick.swap(requests, Ordering::Relaxed);
        let latest = (requests - before) as f64 / elapsed.as_secs_f64();
        let rate = self.rate().midpoint(latest as u64);
        self.rate.store(rate, Ordering::Relaxed);
    }

    /// The key that best halves the recent requests in `range`, if it leaves each side a quarter of them.
    pub fn middle_key(&self, range: &KeyRange) -> Option<Vec<u8>> {
        let mut keys = self.samples.lock().clone();
        keys.retain(|key| range.contains(key));
        keys.sort_unstable();
        let count = keys.len();
        if count < MIN_SAMPLES {
            return None;
        }
        (count / 4..=count - count / 4)
            .filter(|&cut| keys[cut - 1] != keys[cut])
            .min_by_key(|cut| cut.abs_diff(count / 2))
            .map(|cut| keys[cut].to_vec())
    }
}

#[cfg(test)]
mod tests {
    use albireo_storage::KeyspaceKind;
    use albireo_types::{DataspaceId, StorageId};

    use super::*;

    fn middle_of(key_of: impl Fn(u32) -> u8) -> Option<Vec<u8>> {
        let space = Keyspace {
            dataspace: DataspaceId(1),
            storage: StorageId(1),
            kind: KeyspaceKind::Rows,
        };
        let traffic = Traffic::default();
        (0..20_000).for_each(|request| traffic.count(space, &[key_of(request)]));
        traffic.middle_key(&KeyRange::ALL)
    }

    #[test]
    fn spread_requests_are_halved() {
        let middle = middle_of(|request| (request % 100) as u8).unwrap();
        assert!((40..=60).contains(&middle[0]), "{middle:?}");
    }

    #[test]
    fn one_busy_key_cannot_be_halved() {
        let mostly_one_key = |request| if request % 10 == 0 { request as u8 } else { 99 };
        assert_eq!(middle_of(mostly_one_key), None);
    }
}
