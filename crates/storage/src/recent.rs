//! A small cache of the newest records of recently used keys.
//!
//! An update reads its row three times (to find it, once it is locked, and when it is applied), and a few rows are read
//! by nearly every transaction. Each key has one slot that it may occupy. A slot is closed while a write to any of its
//! keys is under way, and a reader fills it only if no write began since it missed, so it never differs from RocksDB.
//!
//! The stores of a node share the cache. A key is in two of them while its shard moves, so each slot names its store.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::entries::Entries;

const SLOTS: usize = 8192;

/// A key and record of more than this are not cached.
const SLOT_BYTES: usize = 512;

pub(crate) const MEMORY_BYTES: usize = SLOTS * (SLOT_BYTES + size_of::<Slot>());

/// A record, or no bytes for a key that has none.
pub(crate) type CachedRecord = SmallVec<[u8; SLOT_BYTES]>;

/// Tells one open store from the others.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Tenant(u64);

#[derive(Default)]
struct Slot {
    tenant: Tenant,
    /// The stored key, then its record. Empty if the slot is free.
    bytes: Vec<u8>,
    key_length: usize,
    writes_begun: u64,
    writes_ended: u64,
}

impl Slot {
    fn begin_write(&mut self) {
        self.writes_begun += 1;
        self.key_length = 0;
        self.bytes.clear();
    }

    fn fill(&mut self, tenant: Tenant, key: &[u8], record: &[u8]) {
        if self.writes_begun == self.writes_ended && fits(key, record) {
            self.tenant = tenant;
            self.key_length = key.len();
            self.bytes.clear();
            self.bytes.reserve_exact(key.len() + record.len());
            self.bytes.extend_from_slice(key);
            self.bytes.extend_from_slice(record);
        }
    }
}

pub(crate) fn fits(key: &[u8], record: &[u8]) -> bool {
    key.len() + record.len() <= SLOT_BYTES
}

pub(crate) struct RecentRecords {
    hasher: RandomState,
    slots: Box<[Mutex<Slot>]>,
    tenants: AtomicU64,
}

/// Lets a reader who missed fill the slot with what it then finds.
pub(crate) struct Miss<'a> {
    slot: &'a Mutex<Slot>,
    tenant: Tenant,
    writes_ended: u64,
}

impl Miss<'_> {
    pub fn fill(self, key: &[u8], record: &[u8]) {
        let mut slot = self.slot.lock();
        if slot.writes_begun == self.writes_ended {
            slot.fill(self.tenant, key, record);
        }
    }
}

impl RecentRecords {
    pub fn new() -> RecentRecords {
        RecentRecords {
            hasher: RandomState::default(),
            slots: (0..SLOTS).map(|_| Mutex::default()).collect(),
            tenants: AtomicU64::new(0),
        }
    }

    pub fn new_tenant(&self) -> Tenant {
        Tenant(self.tenants.fetch_add(1, Ordering::Relaxed))
    }

    fn slot(&self, key: &[u8]) -> &Mutex<Slot> {
        &self.slots[self.hasher.hash_one(key) as usize % SLOTS]
    }

    /// Copies the record of `key` to `record`, if it is cached.
    #[inline]
    pub fn read(
        &self,
        tenant: Tenant,
        key: &[u8],
        record: &mut CachedRecord,
    ) -> Result<(), Miss<'_>> {
        let slot = self.slot(key);
        let locked = slot.lock();
        let (cached_key, cached_record) = locked.bytes.split_at(locked.key_length);
        if cached_key != key || locked.tenant != tenant {
            return Err(Miss {
                slot,
                tenant,
                writes_ended: locked.writes_ended,
            });
        }
        record.extend_from_slice(cached_record);
        Ok(())
    }

    /// Runs `write`, which gives each key its record. Those that come without one are not cached.
    pub fn write<E>(
        &self,
        tenant: Tenant,
        records: &Entries,
        write: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        for key in records.keys() {
            self.slot(key).lock().begin_write();
        }
        let result = write();
        for (key, record) in records.writes() {
            let mut slot = self.slot(key).lock();
            slot.writes_ended += 1;
            if let Some(record) = record.filter(|_| result.is_ok()) {
                slot.fill(tenant, key, record);
            }
        }
        result
    }

    /// Runs `write`, which may change any key.
    pub fn write_anywhere<T>(&self, write: impl FnOnce() -> T) -> T {
        for slot in &self.slots {
            slot.lock().begin_write();
        }
        let result = write();
        for slot in &self.slots {
            slot.lock().writes_ended += 1;
        }
        result
    }
}
