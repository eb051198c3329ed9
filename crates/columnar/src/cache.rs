//! Decoded pieces of segments, kept within a bound.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_types::Result;
use albireo_types::memory::{MemoryBudget, Reservation};
use arrow::array::{Array, ArrayRef};
use parquet::bloom_filter::Sbbf;
use quick_cache::{OptionsBuilder, Weighter, sync};

use crate::settings::ColumnSettings;

/// The bookkeeping around an entry, which counts when arrays are tiny.
const ENTRY_OVERHEAD_BYTES: usize = 256;
const BLOOM_BLOCK_BYTES: usize = 32;

/// The share of the cache that bloom filters get.
const CACHE_BYTES_FOR_EACH_BLOOM_BYTE: usize = 16;

/// The decoded columns of all column stores of a node. Clones share them.
#[derive(Clone)]
pub struct ColumnCache {
    pub(crate) arrays: Arc<Cache<ArrayRef>>,
    pub(crate) blooms: Arc<Cache<Arc<Sbbf>>>,
    pub(crate) memory: MemoryBudget,
    tenants: Arc<AtomicU64>,
}

impl ColumnCache {
    /// The cache, and the stores that use it, charge what they hold to `memory`.
    pub fn new(settings: &ColumnSettings, memory: MemoryBudget) -> Self {
        let bloom_bytes = settings.cache_bytes / CACHE_BYTES_FOR_EACH_BLOOM_BYTE;
        Self {
            arrays: Arc::new(Cache::new(
                settings.cache_bytes - bloom_bytes,
                memory.clone(),
            )),
            blooms: Arc::new(Cache::new(bloom_bytes, memory.clone())),
            memory,
            tenants: Arc::default(),
        }
    }

    /// A number that tells one store's segments from those of the others.
    pub(crate) fn new_tenant(&self) -> u64 {
        self.tenants.fetch_add(1, Ordering::Relaxed)
    }
}

/// One Parquet column of one row group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChunkId {
    pub tenant: u64,
    pub segment: u64,
    pub block: usize,
    pub field: usize,
}

pub(crate) trait Weighed: Clone {
    fn bytes(&self) -> usize;
}

impl Weighed for ArrayRef {
    fn bytes(&self) -> usize {
        self.get_buffer_memory_size()
    }
}

impl Weighed for Arc<Sbbf> {
    fn bytes(&self) -> usize {
        self.num_blocks() * BLOOM_BLOCK_BYTES
    }
}

type Entry<T> = (T, Arc<Reservation>);

#[derive(Clone)]
struct ByCharge;

impl<T> Weighter<ChunkId, Entry<T>> for ByCharge {
    fn weight(&self, _: &ChunkId, (_, charge): &Entry<T>) -> u64 {
        charge.bytes() as u64
    }
}

pub(crate) struct Cache<T> {
    entries: sync::Cache<ChunkId, Entry<T>, ByCharge>,
    memory: MemoryBudget,
}

impl<T: Weighed> Cache<T> {
    pub fn new(bytes: usize, memory: MemoryBudget) -> Self {
        // One shard: each would get only its share of the bytes, and a lookup serves a whole
        // morsel.
        let options = OptionsBuilder::new()
            .shards(1)
            .weight_capacity(bytes as u64)
            .estimated_items_capacity((bytes >> 16).clamp(64, 1 << 20))
            .build()
            .expect("both capacities are set");
        let entries =
            sync::Cache::with_options(options, ByCharge, Default::default(), Default::default());
        Self { entries, memory }
    }

    /// Concurrent callers share one `load`.
    pub fn get_or_load(&self, id: ChunkId, load: impl FnOnce() -> Result<T>) -> Result<T> {
        let entry = self
            .entries
            .get_or_insert_with(&id, || load().map(|item| self.charge(item)));
        entry.map(|(item, _)| item)
    }

    /// Keeps something that nobody has asked for yet, while the cache is under half full.
    pub fn offer(&self, id: ChunkId, item: &T) {
        if self.entries.weight() + item.bytes() as u64 <= self.entries.capacity() / 2 {
            self.entries.insert(id, self.charge(item.clone()));
        }
    }

    pub fn remove(&self, id: ChunkId) {
        self.entries.remove(&id);
    }

    fn charge(&self, item: T) -> Entry<T> {
        let mut charge = self.memory.reservation();
        charge.force_grow(item.bytes() + ENTRY_OVERHEAD_BYTES);
        (item, Arc::new(charge))
    }
}
