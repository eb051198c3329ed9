//! How large a shard is, and where to halve it.
//!
//! Sizes are estimates from the files' indexes. They count newest versions only: the history comes and goes with
//! compactions, and would make replicas seem to differ.

mod middle;
mod unflushed;

use crate::bounds::Bounds;
use crate::keyspace::{KeyRange, Keyspace, KeyspaceKind};
use crate::store::Store;
pub(crate) use unflushed::{Unflushed, sample_weight};

/// Less than a block of a file, or than a sample, can be estimated as nothing. Up to this much is then counted.
const COUNTED_BYTES: u64 = 4096;

impl Store {
    /// Roughly how many bytes the rows and indexes within `bounds` take.
    pub fn bytes_in(&self, bounds: &Bounds) -> u64 {
        self.bytes_of(&self.keyspaces(bounds), bounds)
    }

    /// Roughly how many bytes `space` takes within `bounds`.
    pub fn slice_bytes(&self, space: Keyspace, bounds: &Bounds) -> u64 {
        self.bytes_of(&[space], bounds)
    }

    fn bytes_of(&self, spaces: &[Keyspace], bounds: &Bounds) -> u64 {
        let (mixed, routed): (Vec<_>, Vec<_>) = spaces
            .iter()
            .partition(|space| space.kind == KeyspaceKind::LocalIndex);
        let mut bytes = self.sum_slices(&routed, bounds);
        if !mixed.is_empty() {
            // A shard has about the same share of the local indexes as of the rows.
            let whole = Bounds::whole(bounds.dataspace);
            let rows = self.routed_keyspaces(&whole);
            let all = self.sum_slices(&rows, &whole).max(1);
            let share = (self.sum_slices(&rows, bounds) as f64 / all as f64).min(1.0);
            bytes += (self.sum_slices(&mixed, bounds) as f64 * share) as u64;
        }
        bytes
    }

    /// The keyspaces within `bounds` whose keys lie in routing order.
    fn routed_keyspaces(&self, bounds: &Bounds) -> Vec<Keyspace> {
        let mut spaces = self.keyspaces(bounds);
        spaces.retain(|space| space.kind != KeyspaceKind::LocalIndex);
        spaces
    }

    fn sum_slices(&self, spaces: &[Keyspace], bounds: &Bounds) -> u64 {
        let bytes = |&space: &Keyspace| Some(self.range_bytes(space, &bounds.slice(space)?));
        spaces.iter().filter_map(bytes).sum()
    }

    fn range_bytes(&self, space: Keyspace, range: &KeyRange) -> u64 {
        let stored = space.stored_range(range);
        let end = stored.end.as_deref().unwrap_or(&[0xff; 16]);
        self.with_family(space, |family| {
            let in_files = self
                .db()
                .get_approximate_sizes_cf(family, &[rocksdb::Range::new(&stored.start, end)]);
            let mut bytes = in_files.iter().sum::<u64>() + self.inner.unflushed.bytes(&stored);
            if bytes == 0 {
                let mut iterator = self.iterator(family, stored.clone());
                iterator.seek_to_first();
                while let Some((key, record)) = iterator.item().filter(|_| bytes < COUNTED_BYTES) {
                    bytes += (key.len() + record.len()) as u64;
                    iterator.next();
                }
            }
            bytes
        })
    }
}
