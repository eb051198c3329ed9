//! The memory that all stores of a node share.

use std::fmt;
use std::sync::Arc;

use rocksdb::{Cache, WriteBufferManager};

use crate::recent::{self, RecentRecords};

/// A block cache, a budget for memtables, and the recent records. Clones share them.
#[derive(Clone)]
pub struct StoreMemory(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    cache_bytes: usize,
    pub memtable_bytes: usize,
    pub cache: Cache,
    pub memtables: WriteBufferManager,
    pub recent: RecentRecords,
}

impl StoreMemory {
    pub fn new(cache_bytes: usize, memtable_bytes: usize) -> StoreMemory {
        StoreMemory(Arc::new(Shared {
            cache_bytes,
            memtable_bytes,
            cache: Cache::new_hyper_clock_cache(cache_bytes, 0),
            memtables: WriteBufferManager::new_write_buffer_manager(memtable_bytes, false),
            recent: RecentRecords::new(),
        }))
    }

    /// The most that it will take.
    pub fn bytes(&self) -> usize {
        self.0.cache_bytes + self.0.memtable_bytes + recent::MEMORY_BYTES
    }

    /// How much the memtables of all stores take now.
    pub fn memtable_usage(&self) -> usize {
        self.0.memtables.get_usage()
    }
}

impl fmt::Debug for StoreMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("StoreMemory")
            .field("cache_bytes", &self.0.cache_bytes)
            .field("memtable_bytes", &self.0.memtable_bytes)
            .finish()
    }
}
