//! Atomic writes.

use albireo_types::{CommitTs, Result};
use rocksdb::WriteBatch;

use crate::entries::Entries;
use crate::families::rocks_error;
use crate::keyspace::{KeyRange, Keyspace, KeyspaceKind};
use crate::recent;
use crate::record::{Record, Stamp, history_key};
use crate::store::{Metadata, Store, end_of_prefix};

/// Writes that become visible together, and survive a crash together or not at all.
pub struct Batch {
    store: Store,
    writes: WriteBatch,
    /// The stored keys that get a new record, with those records that are small enough to cache.
    newest: Entries,
    scratch: Vec<u8>,
}

impl Store {
    pub fn batch(&self) -> Batch {
        Batch {
            store: self.clone(),
            writes: WriteBatch::default(),
            newest: Entries::new(),
            scratch: Vec::new(),
        }
    }
}

impl Batch {
    /// Makes `value` the newest version of `key`, or deletes it with `None`, and returns whether it had a value.
    /// The previous version is read from the store, so a batch must not write one key twice.
    pub fn put_version(
        &mut self,
        space: Keyspace,
        key: &[u8],
        value: Option<&[u8]>,
        at: CommitTs,
    ) -> Result<bool> {
        let store = self.store.clone();
        let family = store.writable_family(space)?;
        let stamp = Stamp::At(at);
        let supersede = |previous: &[u8]| {
            self.supersede(space, key, Record::decode(previous)?, stamp)
                .map(Some)
        };
        let had_value = store.with_newest_record(space, key, supersede)? == Some(true);
        if had_value || value.is_some() {
            let stored_key = space.stored_key(key);
            let record = Record { stamp, value }.encode(&mut self.scratch);
            self.writes.put_cf(&family, &stored_key, record);
            self.newest.push_write(
                &stored_key,
                recent::fits(&stored_key, record).then_some(record),
            );
        }
        Ok(had_value)
    }

    /// Copies `previous` to the history, and returns whether it is a value.
    pub(crate) fn supersede(
        &mut self,
        space: Keyspace,
        key: &[u8],
        previous: Record,
        stamp: Stamp,
    ) -> Result<bool> {
        let inner = &self.store.inner;
        let created = inner.collector.committed_at(previous.stamp)?;
        let record = Record {
            stamp,
            value: previous.value,
        }
        .encode(&mut self.scratch);
        self.writes.put_cf(
            &inner.families.history,
            history_key(space, key, created),
            record,
        );
        Ok(previous.value.is_some())
    }

    pub fn put_metadata(&mut self, owner: Metadata, key: &[u8], value: &[u8]) {
        self.writes.put_cf(
            &self.store.inner.families.metadata,
            owner.stored_key(key),
            value,
        );
    }

    pub fn delete_metadata(&mut self, owner: Metadata, key: &[u8]) {
        self.writes
            .delete_cf(&self.store.inner.families.metadata, owner.stored_key(key));
    }

    pub fn delete_metadata_range(&mut self, owner: Metadata, range: &KeyRange) {
        if !range.is_empty() {
            let (start, end) = owner.stored_range(range);
            self.writes
                .delete_range_cf(&self.store.inner.families.metadata, start, end);
        }
    }

    /// Frees every version in `space`, which nobody may read or write again. Whole files go at once, before the batch
    /// is written, so the decision to drop must already be durable.
    pub fn drop_keyspace(&mut self, space: Keyspace) -> Result<()> {
        let store = self.store.clone();
        let families = &store.inner.families;
        let _placing = store.inner.placing_index.lock();
        let family = match space.kind {
            KeyspaceKind::Index => families.indexes.write().remove(&space.storage),
            _ => Some(families.rows.clone()),
        };
        if space.kind.is_index() {
            self.delete_metadata(Metadata::SharedIndexes, &space.storage.0.to_be_bytes());
        }
        let mut shared = vec![families.history.clone()];
        match family {
            Some(family) if families.is_shared(&family) => shared.push(family),
            Some(_) => families.drop_index_family(space.storage)?,
            None => {}
        }

        let start = space.prefix().to_vec();
        let end = end_of_prefix(&start);
        for family in &shared {
            // Range tombstones slow every read of the family, so none is written without need.
            let mut iterator = store.iterator(family, space.stored_range(&KeyRange::ALL));
            iterator.seek_to_last();
            if let Some(last) = iterator.key() {
                store
                    .db()
                    .delete_file_in_range_cf(family, start.as_slice(), last)
                    .map_err(rocks_error)?;
                self.writes.delete_range_cf(family, &start, &end);
            }
            iterator.status().map_err(rocks_error)?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.writes.size_in_bytes()
    }

    /// Makes the writes visible. They are durable after the next flush.
    pub fn write(self) -> Result<()> {
        let Batch {
            store,
            writes,
            newest,
            ..
        } = self;
        let write = || store.db().write_opt(writes, &store.inner.write_options);
        store
            .inner
            .recent
            .write(&newest, write)
            .map_err(rocks_error)
    }
}
