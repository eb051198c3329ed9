//! Frees the keys of a shard that has left, or of a keyspace that was dropped.

use std::sync::Arc;

use albireo_types::{Result, ShardId};

use super::{Section, sections_of};
use crate::batch::Batch;
use crate::bounds::Bounds;
use crate::families::Family;
use crate::keyspace::{KeyRange, Keyspace};
use crate::registry::Placing;
use crate::store::Store;

/// Deletions of single keys are written in batches of this size, so that other shards' commits get their turn.
const BATCH_BYTES: usize = 256 << 10;

impl Store {
    /// Frees every version within `bounds`, and the staged loads of `shard`. Other shards may be applied meanwhile.
    ///
    /// This is not atomic, and whole files go at once, ahead of any flush. So the decision must already be durable,
    /// and after a crash the call must be repeated. Where there is a column copy, that must make the call.
    pub fn remove(&self, shard: ShardId, bounds: &Bounds) -> Result<()> {
        let mut batch = self.batch();
        for chunk in self.chunks_of_shard(shard)? {
            self.discard_chunk(&mut batch, &chunk)?;
        }
        for space in self.keyspaces(bounds) {
            for (section, range) in sections_of(space, bounds) {
                if section.is_mixed() {
                    self.remove_each(section, range, bounds)?;
                    continue;
                }
                // A flush holds the lock, and a shard that arrives mostly has nothing to remove.
                let family = self.family_of(section);
                if !family.map_or(Ok(false), |family| self.has_keys(&family, range.clone()))? {
                    continue;
                }
                let placing = self.lock_families();
                if let Some(family) = self.family_of(section) {
                    batch.remove_range(&family, range, &placing)?;
                }
            }
        }
        batch.write()?;
        self.inner.memory.recent.write_anywhere(|| ());
        Ok(())
    }

    fn remove_each(&self, section: Section, range: KeyRange, bounds: &Bounds) -> Result<()> {
        let Some(family) = self.family_of(section) else {
            return Ok(());
        };
        let mut batch = self.batch();
        let mut iterator = self.iterator(&family, range);
        iterator.seek_to_first();
        while let Some(key) = iterator.key() {
            if section.is_inside(key, bounds) {
                batch.writes.delete_cf(&family, key);
            }
            if batch.bytes() >= BATCH_BYTES {
                std::mem::replace(&mut batch, self.batch()).write()?;
            }
            iterator.next();
        }
        self.checked(iterator.status())?;
        batch.write()
    }
}

impl Batch {
    /// Frees every version in `space`, for all shards of the store. Nobody may read it again. Whole files go at once,
    /// before the batch is written, so the decision to drop must already be durable.
    ///
    /// A shard that lags may still write to it, and frees those writes when it comes to the drop itself.
    pub fn drop_keyspace(&mut self, space: Keyspace) -> Result<()> {
        let store = self.store.clone();
        let placing = store.lock_families();
        let shared = store.unregister(self, space, &placing)?;
        for family in shared.iter().chain([&store.inner.families.history]) {
            self.remove_range(family, space.stored_range(&KeyRange::ALL), &placing)?;
        }
        Ok(())
    }

    fn remove_range(&mut self, family: &Family, stored: KeyRange, _: &Placing<'_>) -> Result<()> {
        let store = self.store.clone();
        store.inner.unflushed.forget(&stored);
        // Range tombstones slow every read of the family, so none is written without need.
        let mut iterator = store.iterator(family, stored.clone());
        iterator.seek_to_last();
        if let Some(last) = iterator.key() {
            // Deleting files heeds no snapshot, and would leave holes in an export of these keys.
            if Arc::strong_count(&store.inner.exports) == 1 {
                let first = stored.start.as_slice();
                store.checked(store.db().delete_file_in_range_cf(family, first, last))?;
            }
            self.writes
                .delete_range_cf(family, stored.start, KeyRange::key_after(last));
        }
        store.checked(iterator.status())
    }
}
