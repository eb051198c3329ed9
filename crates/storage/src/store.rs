//! Opening a store, its unversioned metadata, and flushing.

use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use albireo_types::{Error, Result, SqlState};
use parking_lot::Mutex;
use rocksdb::{
    DBRawIteratorWithThreadMode, FlushOptions, ReadOptions, ReadTier, WriteOptions, properties,
};
use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::families::{Db, Families, Family, rocks_error};
use crate::garbage::Collector;
use crate::keyspace::{KeyRange, StoredKey};
use crate::memory::{Shared, StoreMemory};
use crate::recent::Tenant;
use crate::record::corrupt;
use crate::registry::{Placing, Registry};
use crate::size::Unflushed;

const FORMAT: &str = "albireo row store 2\n";

/// A store is idle if no more keys than this were written between two advances of its horizon.
const IDLE_WRITES: u64 = 64;
/// An idle store keeps its memtables if they are less than one part in this many of all.
const IDLE_SHARES: u64 = 16;

/// Sizes and limits of a [`Store`]. Stores that are opened with clones of one value share its memory.
#[derive(Clone, Debug)]
pub struct StoreSettings {
    pub memory: StoreMemory,
    /// Creating a family takes longer the more there are, so indexes beyond this many share one.
    pub max_index_families: usize,
    /// This much of an import is written like any batch, since a file costs several syncs however small it is.
    pub small_import_bytes: usize,
}

impl StoreSettings {
    /// Gives the stores their share of a node's memory.
    pub fn for_memory(node_bytes: usize) -> StoreSettings {
        StoreSettings {
            memory: StoreMemory::new(node_bytes / 5, (node_bytes / 16).clamp(4 << 20, 1 << 30)),
            max_index_families: 64,
            small_import_bytes: 256 << 10,
        }
    }

    /// What to charge to the node's memory budget, once for all of its stores.
    pub fn memory_bytes(&self) -> usize {
        self.memory.bytes()
    }
}

/// The owner of a section of the metadata family. Each has its own keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u8)]
pub enum Metadata {
    Shards = 1,
    Columns = 2,
    Master = 3,
    /// The keyspaces that the store has.
    Keyspaces = 4,
    /// The timestamps of bulk loads that have committed.
    Loads = 5,
    /// The chunks of bulk loads that have not committed.
    Chunks = 6,
    /// The replicas that the store has, and the stage of life that each is in.
    Replicas = 7,
    /// The store's own numbers.
    Store = 8,
}

/// A number that the store keeps about itself.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Register {
    Horizon = 1,
    LastSampledBatch = 2,
}

impl Metadata {
    pub(crate) fn stored_key(self, key: &[u8]) -> StoredKey {
        let mut stored = StoredKey::from_slice(&[self as u8]);
        stored.extend_from_slice(key);
        stored
    }

    pub(crate) fn stored_range(self, range: &KeyRange) -> KeyRange {
        let end = match &range.end {
            Some(end) => self.stored_key(end).into_vec(),
            None => vec![self as u8 + 1],
        };
        KeyRange {
            start: self.stored_key(&range.start).into_vec(),
            end: Some(end),
        }
    }
}

/// One disk store's state. Clones share it, and the last one closes it without flushing.
#[derive(Clone)]
pub struct Store {
    pub(crate) inner: Arc<Inner>,
}

pub(crate) struct Inner {
    /// Declared before the database, so that its handles are dropped first.
    pub registry: Registry,
    pub families: Families,
    pub collector: Arc<Collector>,
    pub memory: Arc<Shared>,
    pub tenant: Tenant,
    pub unflushed: Unflushed,
    pub disk: Arc<dyn Disk>,
    pub staging_directory: PathBuf,
    pub next_staging_file: AtomicU64,
    /// Each open export holds a clone.
    pub exports: Arc<()>,
    pub turns: Arc<Mutex<()>>,
    pub read_options: ReadOptions,
    pub write_options: WriteOptions,
    pub max_index_families: usize,
    pub small_import_bytes: usize,
    sequence_at_last_check: AtomicU64,
    /// The writes up to this one are known to be durable.
    flushed_sequence: AtomicU64,
    /// The first sign that the store cannot be relied on any more.
    fault: OnceLock<Error>,
}

pub(crate) type RawIterator<'a> = DBRawIteratorWithThreadMode<'a, Db>;

impl Store {
    /// Opens the store in `directory`, creating it if there is none.
    pub fn open(directory: &Path, settings: &StoreSettings, disk: Arc<dyn Disk>) -> Result<Store> {
        disk.create_directory(directory)?;
        check_format(&*disk, directory)?;
        let rocksdb_directory = directory.join("rocksdb");
        let staging_directory = directory.join("staging");
        disk.create_directory(&rocksdb_directory)?;
        disk.create_directory(&staging_directory)?;

        let collector = Arc::new(Collector::default());
        let mut write_options = WriteOptions::default();
        write_options.disable_wal(true);
        // A shard's removal may still hold deletions for an index that apply has dropped.
        write_options.set_ignore_missing_column_families(true);
        let memory = settings.memory.0.clone();
        let inner = Inner {
            registry: Registry::default(),
            families: Families::open(&rocksdb_directory, &memory, &collector)?,
            collector,
            tenant: memory.recent.new_tenant(),
            memory,
            unflushed: Unflushed::default(),
            disk,
            staging_directory,
            next_staging_file: AtomicU64::new(0),
            exports: Arc::default(),
            turns: Arc::default(),
            read_options: ReadOptions::default(),
            write_options,
            max_index_families: settings.max_index_families,
            small_import_bytes: settings.small_import_bytes,
            sequence_at_last_check: AtomicU64::new(0),
            flushed_sequence: AtomicU64::new(0),
            fault: OnceLock::new(),
        };
        let store = Store {
            inner: Arc::new(inner),
        };
        store.recover_registry()?;
        store.recover_loads()?;
        store.note_flushes()?;
        Ok(store)
    }

    pub(crate) fn db(&self) -> &Db {
        &self.inner.families.db
    }

    /// Translates RocksDB's error, and remembers one that spoils the store.
    #[inline]
    pub(crate) fn checked<T>(&self, result: Result<T, rocksdb::Error>) -> Result<T> {
        result.map_err(|error| {
            let error = rocks_error(error);
            if [SqlState::DATA_CORRUPTED, SqlState::DISK_FULL].contains(&error.state) {
                self.inner.fault.get_or_init(|| error.clone());
            }
            error
        })
    }

    /// Fails once a read has met a corrupt file, or the disk has refused a flush or a compaction. It is cheap.
    pub fn check_health(&self) -> Result<()> {
        if let Some(fault) = self.inner.fault.get() {
            return Err(fault.clone());
        }
        self.inner
            .disk
            .check_writable(&self.inner.staging_directory)?;
        if self.property(&self.inner.families.rows, properties::BACKGROUND_ERRORS)? > 0 {
            // RocksDB tells what went wrong in the background only by refusing the next write.
            self.store_horizon()?;
        }
        Ok(())
    }

    pub(crate) fn property(&self, family: &Family, name: &properties::PropName) -> Result<u64> {
        let value = self.checked(self.db().property_int_value_cf(family, name))?;
        Ok(value.unwrap_or(0))
    }

    pub(crate) fn iterator(&self, family: &Family, stored: KeyRange) -> RawIterator<'_> {
        self.db().raw_iterator_cf_opt(family, bounded(stored))
    }

    pub(crate) fn has_keys(&self, family: &Family, stored: KeyRange) -> Result<bool> {
        let mut iterator = self.iterator(family, stored);
        iterator.seek_to_first();
        self.checked(iterator.status()).map(|()| iterator.valid())
    }

    pub fn metadata(&self, owner: Metadata, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.read_metadata(owner, key, &self.inner.read_options)
    }

    /// The value that a crash at this moment would leave.
    pub fn flushed_metadata(&self, owner: Metadata, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut options = ReadOptions::default();
        options.set_read_tier(ReadTier::Persisted);
        self.read_metadata(owner, key, &options)
    }

    fn read_metadata(
        &self,
        owner: Metadata,
        key: &[u8],
        options: &ReadOptions,
    ) -> Result<Option<Vec<u8>>> {
        let family = &self.inner.families.metadata;
        self.checked(self.db().get_cf_opt(family, owner.stored_key(key), options))
    }

    /// Visits the keys and values of `range` in order, as they were when the call began.
    pub fn scan_metadata(
        &self,
        owner: Metadata,
        range: &KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut iterator = self.iterator(&self.inner.families.metadata, owner.stored_range(range));
        iterator.seek_to_first();
        while let Some((key, value)) = iterator.item() {
            if visit(&key[1..], value)?.is_break() {
                break;
            }
            iterator.next();
        }
        self.checked(iterator.status())
    }

    /// Whether another clone keeps the store open.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.inner) > 1
    }

    /// Makes every batch written so far durable. Blocks until it is. Calls that wait together share one flush.
    pub fn flush(&self) -> Result<()> {
        self.inner
            .disk
            .check_writable(&self.inner.staging_directory)?;
        let wanted = self.db().latest_sequence_number();
        let placing = self.lock_families();
        let flushed = &self.inner.flushed_sequence;
        if flushed.load(Ordering::Relaxed) < wanted {
            let written = self.db().latest_sequence_number();
            self.flush_families(true, &placing)?;
            flushed.store(written, Ordering::Relaxed);
        }
        drop(placing);
        self.note_flushes()
    }

    pub(crate) fn all_families(&self) -> Vec<Family> {
        let families = &self.inner.families;
        let mut all = self.index_families();
        all.extend(
            [
                &families.rows,
                &families.shared_indexes,
                &families.history,
                &families.metadata,
            ]
            .map(Arc::clone),
        );
        all
    }

    pub(crate) fn flush_families(&self, wait: bool, _: &Placing<'_>) -> Result<()> {
        let families = self.all_families();
        let families: Vec<_> = families.iter().collect();
        let mut options = FlushOptions::default();
        options.set_wait(wait);
        self.checked(self.db().flush_cfs_opt(&families, &options))
    }

    /// Acts on the registers as a crash would leave them.
    pub(crate) fn note_flushes(&self) -> Result<()> {
        let flushed = |register: Register| {
            let stored = self.flushed_metadata(Metadata::Store, &[register as u8])?;
            let number = stored.map_or(Ok([0; 8]), <[u8; 8]>::try_from);
            number
                .map(u64::from_be_bytes)
                .map_err(|_| corrupt("register"))
        };
        self.inner
            .collector
            .note_flushed(flushed(Register::Horizon)?);
        self.inner
            .unflushed
            .note_flushed(flushed(Register::LastSampledBatch)?);
        Ok(())
    }

    /// When the shared budget runs out, RocksDB flushes only the store that is being written. One that has gone idle
    /// would keep its memtables, and leave the others flushing tiny ones. So it gives them up when memory is short.
    pub(crate) fn share_memtables(&self) -> Result<()> {
        let memory = &self.inner.memory;
        let usage = memory.memtables.get_usage() as u64;
        if usage < memory.memtable_bytes as u64 / 2 {
            return Ok(());
        }
        let sum = |name| -> Result<u64> {
            self.all_families()
                .iter()
                .map(|family| self.property(family, name))
                .sum()
        };
        let own = sum(properties::CUR_SIZE_ACTIVE_MEM_TABLE)?;
        let sequence = self.db().latest_sequence_number();
        let writes = sequence
            - self
                .inner
                .sequence_at_last_check
                .swap(sequence, Ordering::Relaxed)
                .min(sequence);
        let is_idle = writes <= IDLE_WRITES && sum(properties::NUM_IMMUTABLE_MEM_TABLE)? == 0;
        if is_idle
            && own >= usage / IDLE_SHARES
            && let Some(placing) = self.try_lock_families()
        {
            self.flush_families(false, &placing)?;
        }
        Ok(())
    }
}

/// Limits an iterator to a range of stored keys.
pub(crate) fn bounded(stored: KeyRange) -> ReadOptions {
    let mut options = ReadOptions::default();
    options.set_iterate_lower_bound(stored.start);
    if let Some(end) = stored.end {
        options.set_iterate_upper_bound(end);
    }
    options
}

/// A key above all that start with `prefix`, a dataspace or keyspace prefix. The highest ids are never used.
pub(crate) fn end_of_prefix(prefix: &[u8]) -> Vec<u8> {
    KeyRange::prefix(prefix)
        .end
        .unwrap_or_else(|| vec![0xff; prefix.len() + 1])
}

fn check_format(disk: &dyn Disk, directory: &Path) -> Result<()> {
    let path = directory.join("FORMAT");
    let found = match disk.read(&path) {
        Ok(found) => found,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        Err(_) if directory.join("rocksdb").exists() => Vec::new(),
        Err(_) => return Ok(disk.replace(&path, FORMAT.as_bytes())?),
    };
    if found == FORMAT.as_bytes() {
        return Ok(());
    }
    let message = format!(
        "the row store in \"{}\" has an unknown format version",
        directory.display()
    );
    let found = String::from_utf8_lossy(&found);
    let detail = format!(
        "It says {:?}, and this release reads {:?}.",
        found.trim(),
        FORMAT.trim()
    );
    Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).with_detail(detail))
}
