//! Atomic writes.

use albireo_types::{CommitTs, Result};
use parking_lot::{ArcMutexGuard, RawMutex};
use rocksdb::WriteBatch;

use crate::entries::Entries;
use crate::keyspace::{KeyRange, Keyspace};
use crate::recent;
use crate::record::{Record, Stamp, history_key};
use crate::size::sample_weight;
use crate::store::{Metadata, Register, Store};

/// Writes that become visible together, and survive a crash together or not at all.
pub struct Batch {
    pub(crate) store: Store,
    pub(crate) writes: WriteBatch,
    /// The stored keys that get a new record, with those records that are small enough to cache.
    newest: Entries,
    /// Some of the new keys, each with the bytes that it stands for.
    samples: Vec<(Vec<u8>, u64)>,
    turn: Option<ArcMutexGuard<RawMutex, ()>>,
    scratch: Vec<u8>,
}

impl Store {
    pub fn batch(&self) -> Batch {
        Batch {
            store: self.clone(),
            writes: WriteBatch::default(),
            newest: Entries::new(),
            samples: Vec::new(),
            turn: None,
            scratch: Vec::new(),
        }
    }
}

impl Batch {
    /// Makes `value` the newest version of `key`, or deletes it with `None`, and returns whether it had a value.
    /// The previous version is read from the store, so a batch must not write one key twice, and the versions
    /// of one key must come in timestamp order.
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
            self.supersede(space, key, Record::decode(previous)?, at)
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
            if !had_value {
                let weight = sample_weight(&stored_key, stored_key.len() + record.len());
                self.samples
                    .extend(weight.map(|weight| (stored_key.to_vec(), weight)));
            }
        }
        Ok(had_value)
    }

    /// Copies `previous` to the history, and returns whether it is a value.
    fn supersede(
        &mut self,
        space: Keyspace,
        key: &[u8],
        previous: Record,
        at: CommitTs,
    ) -> Result<bool> {
        let inner = &self.store.inner;
        let created = inner.collector.committed_at(previous.stamp)?;
        debug_assert!(created <= at, "a version at {at} follows one at {created}");
        let record = Record {
            stamp: Stamp::At(at),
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
        if let KeyRange {
            start,
            end: Some(end),
        } = owner.stored_range(range)
            && start < end
        {
            self.writes
                .delete_range_cf(&self.store.inner.families.metadata, start, end);
        }
    }

    pub(crate) fn put_register(&mut self, register: Register, value: u64) {
        self.put_metadata(Metadata::Store, &[register as u8], &value.to_be_bytes());
    }

    /// Waits until every other batch that took its turn has been written or dropped. So numbers that are drawn after
    /// this call reach the store in order.
    pub fn take_turn(&mut self) {
        if self.turn.is_none() {
            self.turn = Some(self.store.inner.turns.lock_arc());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.writes.size_in_bytes()
    }

    /// Makes the writes visible. They are durable after the next flush.
    pub fn write(mut self) -> Result<()> {
        if !self.samples.is_empty() {
            let number = self
                .store
                .inner
                .unflushed
                .add(std::mem::take(&mut self.samples));
            self.put_register(Register::LastSampledBatch, number);
        }
        let (store, inner) = (&self.store, &self.store.inner);
        let write = || store.db().write_opt(self.writes, &inner.write_options);
        store.checked(inner.memory.recent.write(inner.tenant, &self.newest, write))
    }
}
