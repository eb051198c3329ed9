//! The column copies of one disk store.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use albireo_schema::Table;
use albireo_storage::{Bounds, Disk, Entries, Import, KeyRange, Keyspace, KeyspaceKind, Store};
use albireo_types::memory::MemoryBudget;
use albireo_types::{ColumnId, CommitTs, Result, ShardId};
use hashbrown::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

use crate::cache::ColumnCache;
use crate::changes::{LoadKind, Recorder};
use crate::copy::TableCopy;
use crate::manifest::{self, Record};
use crate::part::{Marks, Part, Source};
use crate::scan::{self, Request, Scan};
use crate::segment::{FILE_EXTENSION, Files, Segment};
use crate::settings::ColumnSettings;
use crate::upkeep::{Retired, Upkeep};

/// The column copies of all tables in one [`Store`]. Clones share them.
///
/// Every method but `recorder`, `define` and `forget` may block for as long as it takes to write a
/// table's segments.
#[derive(Clone)]
pub struct ColumnStore {
    pub(crate) copies: Arc<Copies>,
    upkeep: Arc<Upkeep>,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct SegmentInfo {
    pub space: Keyspace,
    pub id: u64,
    pub rows: u64,
    pub deleted_rows: u64,
    pub bytes: u64,
}

/// What all copies share.
pub(crate) struct Context {
    pub store: Store,
    pub files: Arc<Files>,
    pub settings: ColumnSettings,
    pub memory: MemoryBudget,
    pub retired: Mutex<Retired>,
    pub closing: AtomicBool,
    pub scans_from_rows: AtomicU64,
}

pub(crate) struct Copies {
    pub context: Arc<Context>,
    by_space: RwLock<HashMap<Keyspace, Arc<TableCopy>>>,
}

impl Copies {
    pub fn get(&self, space: Keyspace) -> Arc<TableCopy> {
        if let Some(copy) = self.by_space.read().get(&space) {
            return copy.clone();
        }
        let create = || Arc::new(TableCopy::new(space, self.context.clone()));
        self.by_space
            .write()
            .entry(space)
            .or_insert_with(create)
            .clone()
    }

    pub fn all(&self) -> Vec<Arc<TableCopy>> {
        self.by_space.read().values().cloned().collect()
    }

    /// Reads the manifest, and removes the files that it does not name.
    fn recover(&self) -> Result<()> {
        let Context { store, files, .. } = &*self.context;
        let mut named = HashSet::new();
        manifest::scan(store, &KeyRange::ALL, |key, value| {
            let copy = self.get(key.space);
            match key.record {
                Record::Header => copy.restore_header(manifest::decode(value)?),
                Record::Segment => {
                    let segment =
                        Segment::new(files.clone(), key.number, manifest::decode(value)?, false);
                    copy.state
                        .lock()
                        .parts
                        .push(Part::new(Source::Segment(Arc::new(segment))));
                    files.next_id.fetch_max(key.number + 1, Ordering::Relaxed);
                    named.insert(files.path(key.number));
                }
                Record::Marks => {
                    let parts = &mut copy.state.lock().parts;
                    let id = |part: &Part| part.segment().map(|segment| segment.id);
                    let index = parts.binary_search_by_key(&Some(key.number), id);
                    let index = index.map_err(|_| manifest::unreadable())?;
                    parts[index].marks = Marks::stored(manifest::decode(value)?);
                }
                Record::Log => copy.restore_logged(key.number, &manifest::decode(value)?),
            }
            Ok(ControlFlow::Continue(()))
        })?;
        for path in files.disk.list(&files.directory)? {
            if path.extension() == Some(FILE_EXTENSION.as_ref()) && !named.contains(&path) {
                files.disk.remove(&path)?;
            }
        }
        // A table whose shards have all left may have been dropped since, which nobody would tell this store.
        let mut by_space = self.by_space.write();
        for (_, copy) in by_space.extract_if(|&space, _| !store.has_keyspace(space)) {
            copy.forget()?;
        }
        Ok(())
    }
}

impl ColumnStore {
    /// Opens the copies of a `store` that has just been opened. Their files lie in `directory`.
    pub fn open(
        store: Store,
        disk: Arc<dyn Disk>,
        directory: &Path,
        settings: ColumnSettings,
        cache: &ColumnCache,
    ) -> Result<Self> {
        disk.create_directory(directory)?;
        let files = Files {
            disk,
            directory: directory.to_owned(),
            arrays: cache.arrays.clone(),
            blooms: cache.blooms.clone(),
            tenant: cache.new_tenant(),
            next_id: AtomicU64::new(1),
        };
        let context = Context {
            store,
            files: Arc::new(files),
            settings: settings.clamped(),
            memory: cache.memory.clone(),
            retired: Mutex::default(),
            closing: AtomicBool::new(false),
            scans_from_rows: AtomicU64::new(0),
        };
        let copies = Arc::new(Copies {
            context: Arc::new(context),
            by_space: RwLock::default(),
        });
        copies.recover()?;
        Ok(Self {
            upkeep: Arc::new(Upkeep::start(copies.clone())?),
            copies,
        })
    }

    /// For the apply loop, which keeps it from batch to batch.
    pub fn recorder(&self) -> Recorder {
        Recorder::new(self.copies.clone())
    }

    /// Supplies a table's committed descriptor. Rows are sealed only once one covers all of their
    /// columns.
    pub fn define(&self, space: Keyspace, table: Arc<Table>) {
        self.copies.get(space).define(table);
    }

    /// The rows of `space` within `ranges` at `snapshot`, with the sorted `own_writes` on top. Every
    /// commit to those ranges up to `snapshot` must have been written. Other keys may lag or lead.
    ///
    /// Rows are missing if a range is removed or replaced during the call.
    pub fn scan(
        &self,
        space: Keyspace,
        ranges: &[KeyRange],
        table: &Table,
        columns: &[ColumnId],
        snapshot: CommitTs,
        own_writes: &Entries,
    ) -> Result<Scan> {
        let columns = scan::find_columns(table, columns)?;
        Request::new(
            &self.copies.get(space),
            ranges,
            columns,
            snapshot,
            own_writes,
        )
        .open()
    }

    /// Does [`Store::remove`], and removes the same keys from the copies.
    pub fn remove(&self, shard: ShardId, bounds: &Bounds) -> Result<()> {
        self.copies.context.store.remove(shard, bounds)?;
        self.log_bounds(bounds, |_| None)
    }

    /// Does [`Import::install`], and has the copies follow. The import must be for this store.
    pub fn install(&self, import: Import) -> Result<()> {
        let bounds = import.bounds().clone();
        let imported = import.install()?;
        self.log_bounds(&bounds, |space| imported.latest.get(&space).copied())
    }

    /// Logs that the keys within `bounds` are gone, or in each keyspace for which `arrived` gives
    /// their last commit, replaced.
    fn log_bounds(
        &self,
        bounds: &Bounds,
        arrived: impl Fn(Keyspace) -> Option<CommitTs>,
    ) -> Result<()> {
        let store = &self.copies.context.store;
        let mut recorder = self.recorder();
        for space in store.keyspaces(bounds) {
            if space.kind == KeyspaceKind::RowsWithColumns
                && let Some(slice) = bounds.slice(space)
            {
                match arrived(space) {
                    Some(at) => recorder.record_load(space, at, LoadKind::Replaced, &slice),
                    None => recorder.record_load(space, CommitTs::MIN, LoadKind::Removed, &slice),
                }
            }
        }
        let mut batch = store.batch();
        recorder.finish(&mut batch)?;
        batch.write()
    }

    /// Seals every change so far into segments.
    pub fn flush(&self, space: Keyspace) -> Result<()> {
        self.copies.get(space).flush()
    }

    /// Seals, merges small segments, drops deleted rows and frees their files.
    pub fn compact(&self, space: Keyspace) -> Result<()> {
        self.copies.get(space).compact()?;
        self.copies.context.remove_retired(true)
    }

    /// Builds the copy anew from the rows.
    pub fn rebuild(&self, space: Keyspace) -> Result<()> {
        self.copies.get(space).rebuild()
    }

    /// Deletes the copy of a keyspace that nobody reads or writes any more. No recorder may hold
    /// changes to it.
    pub fn forget(&self, space: Keyspace) -> Result<()> {
        let copy = self.copies.by_space.write().remove(&space);
        copy.map_or(Ok(()), |copy| copy.forget())
    }

    pub fn segments(&self) -> Vec<SegmentInfo> {
        let mut segments = Vec::new();
        for copy in self.copies.all() {
            segments.extend(copy.state.lock().parts.iter().filter_map(|part| {
                let segment = part.segment()?;
                Some(SegmentInfo {
                    space: copy.space,
                    id: segment.id,
                    rows: segment.description.rows as u64,
                    deleted_rows: part.marks.count() as u64,
                    bytes: segment.description.file_bytes(),
                })
            }));
        }
        segments.sort_by_key(|segment| (segment.space, segment.id));
        segments
    }

    /// How many scans the copy could not serve, so that they read the row store throughout.
    pub fn scans_from_rows(&self) -> u64 {
        self.copies.context.scans_from_rows.load(Ordering::Relaxed)
    }

    /// Stops background work and waits for it. Dropping the last clone does the same.
    pub fn close(&self) {
        self.upkeep.stop();
    }
}
