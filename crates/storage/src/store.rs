//! Opening a store, its unversioned metadata, and flushing.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use albireo_types::{DataspaceId, Error, Result, SqlState, StorageId};
use parking_lot::Mutex;
use rocksdb::{DBRawIteratorWithThreadMode, FlushOptions, ReadOptions, ReadTier, WriteOptions};

use crate::disk::Disk;
use crate::families::{Db, Families, Family, rocks_error};
use crate::garbage::Collector;
use crate::keyspace::{KeyRange, Keyspace, KeyspaceKind, StoredKey};
use crate::recent::{self, RecentRecords};
use crate::record::corrupt;

const FORMAT: &str = "albireo row store 1\n";

/// Sizes and limits of a [`Store`].
#[derive(Clone, Debug)]
pub struct StoreSettings {
    pub cache_bytes: usize,
    /// The memtables of all families together.
    pub memtable_bytes: usize,
    /// Creating a family takes longer the more there are, so indexes beyond this many share one.
    pub max_index_families: usize,
}

impl StoreSettings {
    /// Gives the store its share of a node's memory.
    pub fn for_memory(node_bytes: usize) -> StoreSettings {
        StoreSettings {
            cache_bytes: node_bytes / 5,
            memtable_bytes: (node_bytes / 16).clamp(4 << 20, 1 << 30),
            max_index_families: 64,
        }
    }

    /// What to charge to the node's memory budget.
    pub fn memory_bytes(&self) -> usize {
        self.cache_bytes + self.memtable_bytes + recent::MEMORY_BYTES
    }
}

/// The owner of a section of the metadata family. Each has its own keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Metadata {
    Shards = 1,
    Columns = 2,
    Master = 3,
    /// The indexes that lie in the shared family.
    SharedIndexes = 4,
    /// Bulk loads, and their timestamps once committed.
    Loads = 5,
    /// The chunks of bulk loads that have not committed.
    Chunks = 6,
}

impl Metadata {
    pub(crate) fn stored_key(self, key: &[u8]) -> StoredKey {
        let mut stored = StoredKey::from_slice(&[self as u8]);
        stored.extend_from_slice(key);
        stored
    }

    pub(crate) fn stored_range(self, range: &KeyRange) -> (Vec<u8>, Vec<u8>) {
        let end = match &range.end {
            Some(end) => self.stored_key(end).into_vec(),
            None => vec![self as u8 + 1],
        };
        (self.stored_key(&range.start).into_vec(), end)
    }
}

/// One disk store's state. Clones share it, and the last one closes it without flushing.
#[derive(Clone)]
pub struct Store {
    pub(crate) inner: Arc<Inner>,
}

pub(crate) struct Inner {
    pub families: Families,
    pub collector: Arc<Collector>,
    pub recent: RecentRecords,
    pub disk: Arc<dyn Disk>,
    pub staging_directory: PathBuf,
    pub read_options: ReadOptions,
    pub write_options: WriteOptions,
    max_index_families: usize,
    /// Held while an index is given a family, or loses it.
    pub placing_index: Mutex<()>,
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
        let inner = Inner {
            families: Families::open(&rocksdb_directory, settings, &collector)?,
            collector,
            recent: RecentRecords::new(),
            disk,
            staging_directory,
            read_options: ReadOptions::default(),
            write_options,
            max_index_families: settings.max_index_families,
            placing_index: Mutex::new(()),
        };
        let store = Store {
            inner: Arc::new(inner),
        };
        store.recover_shared_indexes()?;
        store.recover_loads()?;
        Ok(store)
    }

    fn recover_shared_indexes(&self) -> Result<()> {
        let families = &self.inner.families;
        self.scan_metadata(Metadata::SharedIndexes, &KeyRange::ALL, |key, _| {
            let storage = u64::from_be_bytes(key.try_into().map_err(|_| corrupt("index id"))?);
            families
                .indexes
                .write()
                .insert(StorageId(storage), families.shared_indexes.clone());
            Ok(ControlFlow::Continue(()))
        })
    }

    pub(crate) fn db(&self) -> &Db {
        &self.inner.families.db
    }

    /// Runs `read` on the family of `space`. An index that was never written has none, and reads as empty.
    #[inline]
    pub(crate) fn with_family<T>(&self, space: Keyspace, read: impl FnOnce(&Family) -> T) -> T {
        let families = &self.inner.families;
        if !space.kind.is_index() {
            return read(&families.rows);
        }
        let family = families.indexes.read().get(&space.storage).cloned();
        read(family.as_ref().unwrap_or(&families.shared_indexes))
    }

    /// The family of `space`. An index is given one when it is first written.
    pub(crate) fn writable_family(&self, space: Keyspace) -> Result<Family> {
        let families = &self.inner.families;
        if !space.kind.is_index() {
            return Ok(families.rows.clone());
        }
        let placed = || families.indexes.read().get(&space.storage).cloned();
        if let Some(family) = placed() {
            return Ok(family);
        }
        let _placing = self.inner.placing_index.lock();
        if let Some(family) = placed() {
            return Ok(family);
        }
        let family = if self.index_family_count() < self.inner.max_index_families {
            families.create_index_family(space.storage)?
        } else {
            let mut batch = self.batch();
            batch.put_metadata(Metadata::SharedIndexes, &space.storage.0.to_be_bytes(), &[]);
            batch.write()?;
            families.shared_indexes.clone()
        };
        families
            .indexes
            .write()
            .insert(space.storage, family.clone());
        Ok(family)
    }

    /// How many indexes have a family of their own.
    pub fn index_family_count(&self) -> usize {
        let families = &self.inner.families;
        families
            .indexes
            .read()
            .values()
            .filter(|family| !families.is_shared(family))
            .count()
    }

    pub(crate) fn iterator(&self, family: &Family, stored: KeyRange) -> RawIterator<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_lower_bound(stored.start);
        if let Some(end) = stored.end {
            options.set_iterate_upper_bound(end);
        }
        self.db().raw_iterator_cf_opt(family, options)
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
        self.db()
            .get_cf_opt(family, owner.stored_key(key), options)
            .map_err(rocks_error)
    }

    /// Visits the keys and values of `range` in order, as they were when the call began.
    pub fn scan_metadata(
        &self,
        owner: Metadata,
        range: &KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let (start, end) = owner.stored_range(range);
        let mut iterator = self.iterator(
            &self.inner.families.metadata,
            KeyRange {
                start,
                end: Some(end),
            },
        );
        iterator.seek_to_first();
        while let Some((key, value)) = iterator.item() {
            if visit(&key[1..], value)?.is_break() {
                break;
            }
            iterator.next();
        }
        iterator.status().map_err(rocks_error)
    }

    /// Makes every batch written so far durable. Blocks until it is.
    pub fn flush(&self) -> Result<()> {
        // A family that is dropped meanwhile would fail the flush.
        let _placing = self.inner.placing_index.lock();
        let families = &self.inner.families;
        let newest = families.newest();
        let all: Vec<_> = newest
            .iter()
            .chain([&families.history, &families.metadata])
            .collect();
        self.db()
            .flush_cfs_opt(&all, &FlushOptions::default())
            .map_err(rocks_error)
    }

    /// Roughly how many bytes the flushed newest versions of `space` take on disk.
    pub fn keyspace_bytes(&self, space: Keyspace) -> u64 {
        self.with_family(space, |family| self.bytes_under(family, &space.prefix()))
    }

    /// Roughly how many bytes `dataspace` takes on disk, with its history.
    pub fn dataspace_bytes(&self, dataspace: DataspaceId) -> u64 {
        let families = &self.inner.families;
        let prefix = dataspace.0.to_be_bytes();
        let newest = families.newest();
        newest
            .iter()
            .chain([&families.history])
            .map(|family| self.bytes_under(family, &prefix))
            .sum()
    }

    fn bytes_under(&self, family: &Family, prefix: &[u8]) -> u64 {
        let end = end_of_prefix(prefix);
        self.db()
            .get_approximate_sizes_cf(family, &[rocksdb::Range::new(prefix, &end)])
            .iter()
            .sum()
    }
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

/// Ends the process after a local fault that would make this replica differ from its log. A restart replays the log.
pub fn stop_node(doing: &str, fault: &dyn fmt::Display) -> ! {
    tracing::error!("stopping the node after a fault while {doing}: {fault}");
    std::process::abort()
}
