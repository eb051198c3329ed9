//! The size of the rows that are only in memtables, which RocksDB does not tell for a range.
//!
//! New keys are sampled with a chance that grows with their size. Updates are not, so a hot row does not make its
//! shard look large.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Bound;

use foldhash::quality::FixedState;
use parking_lot::Mutex;

use crate::keyspace::KeyRange;

/// A sample stands for at least this much.
const SAMPLE_BYTES: u64 = 2048;

#[derive(Default)]
pub(crate) struct Unflushed(Mutex<Samples>);

#[derive(Default)]
struct Samples {
    /// By stored key: the bytes that it stands for, and the number of the batch that wrote it.
    by_key: BTreeMap<Vec<u8>, (u64, u64)>,
    last_batch: u64,
    last_flushed: u64,
}

/// The bytes that a new key stands for, if it is to be a sample.
#[inline]
pub(crate) fn sample_weight(stored_key: &[u8], bytes: usize) -> Option<u64> {
    let hash = FixedState::default().hash_one(stored_key);
    (hash % SAMPLE_BYTES < bytes as u64).then_some(SAMPLE_BYTES.max(bytes as u64))
}

fn as_bounds(range: &KeyRange) -> (Bound<&Vec<u8>>, Bound<&Vec<u8>>) {
    let end = range.end.as_ref().map(|end| end.max(&range.start));
    (
        Bound::Included(&range.start),
        end.map_or(Bound::Unbounded, Bound::Excluded),
    )
}

impl Unflushed {
    /// Returns the batch's number. The batch stores it, so the flushed number tells which samples are obsolete.
    pub fn add(&self, keys: Vec<(Vec<u8>, u64)>) -> u64 {
        let mut samples = self.0.lock();
        samples.last_batch += 1;
        let batch = samples.last_batch;
        let numbered = keys.into_iter().map(|(key, bytes)| (key, (bytes, batch)));
        samples.by_key.extend(numbered);
        batch
    }

    pub fn note_flushed(&self, flushed: u64) {
        let mut samples = self.0.lock();
        if flushed > samples.last_flushed {
            samples.last_flushed = flushed;
            samples.last_batch = samples.last_batch.max(flushed);
            samples.by_key.retain(|_, (_, batch)| *batch > flushed);
        }
    }

    pub fn forget(&self, stored: &KeyRange) {
        let mut samples = self.0.lock();
        samples
            .by_key
            .extract_if(as_bounds(stored), |_, _| true)
            .count();
    }

    pub fn bytes(&self, stored: &KeyRange) -> u64 {
        let samples = self.0.lock();
        let inside = samples.by_key.range::<Vec<u8>, _>(as_bounds(stored));
        inside.map(|(_, (bytes, _))| bytes).sum()
    }
}
