//! The RocksDB and its column families.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use albireo_types::{DataspaceId, Error, Result, SqlState, StorageId};
use rocksdb::{
    BlockBasedOptions, BoundColumnFamily, Cache, ColumnFamilyDescriptor, DBCompressionType,
    DBWithThreadMode, DataBlockIndexType, ErrorKind, LogLevel, MultiThreaded, Options,
};

use crate::garbage::Collector;
use crate::memory::Shared;

pub(crate) type Db = DBWithThreadMode<MultiThreaded>;
pub(crate) type Family = Arc<BoundColumnFamily<'static>>;

const ROWS: &str = "default";
const HISTORY: &str = "history";
const METADATA: &str = "metadata";
const SHARED_INDEXES: &str = "indexes";
const INDEX_PREFIX: &str = "index-";

const BLOOM_BITS_PER_KEY: f64 = 10.0;

pub(crate) fn rocks_error(error: rocksdb::Error) -> Error {
    // The C interface gives the cause only as text.
    let says = |words| error.as_ref().contains(words);
    let state = match error.kind() {
        ErrorKind::Corruption => SqlState::DATA_CORRUPTED,
        _ if says("No space left on device") || says("Disk quota exceeded") => SqlState::DISK_FULL,
        _ if says("While lock file") || says("lock hold by current process") => {
            SqlState::OBJECT_IN_USE
        }
        _ => SqlState::IO_ERROR,
    };
    Error::new(state, format!("could not access the row store: {error}"))
}

/// The handles are declared before `db`, so they are dropped first. They must not leave the crate.
pub(crate) struct Families {
    pub rows: Family,
    pub history: Family,
    pub metadata: Family,
    /// Holds the indexes that came after the cap on families was reached.
    pub shared_indexes: Family,
    /// The other families that there were at the start.
    found: Vec<String>,
    /// The options of every family that holds newest versions.
    pub newest_options: Options,
    pub db: Db,
}

impl Families {
    pub fn open(directory: &Path, memory: &Shared, collector: &Arc<Collector>) -> Result<Families> {
        let newest_options = newest_options(memory, collector);
        let options = database_options(memory)?;

        let mut names = vec![ROWS, HISTORY, METADATA, SHARED_INDEXES];
        let existing = match directory.join("CURRENT").exists() {
            true => Db::list_cf(&options, directory).map_err(rocks_error)?,
            false => Vec::new(),
        };
        names.extend(
            existing
                .iter()
                .map(String::as_str)
                .filter(|name| name.starts_with(INDEX_PREFIX)),
        );
        let descriptors = names.iter().map(|&name| {
            let options = match name {
                HISTORY => history_options(memory, collector),
                METADATA => family_options(memory, &table_options(&memory.cache)),
                _ => newest_options.clone(),
            };
            ColumnFamilyDescriptor::new(name, options)
        });
        let db = Db::open_cf_descriptors(&options, directory, descriptors).map_err(rocks_error)?;

        Ok(Families {
            rows: handle(&db, ROWS)?,
            history: handle(&db, HISTORY)?,
            metadata: handle(&db, METADATA)?,
            shared_indexes: handle(&db, SHARED_INDEXES)?,
            found: existing,
            newest_options,
            db,
        })
    }

    /// The families of single indexes. Only for a store that is being opened.
    pub fn own_families(&self) -> Result<BTreeMap<IndexName, Family>> {
        let parse = |name: &str| {
            let (dataspace, storage) = name.strip_prefix(INDEX_PREFIX)?.split_once('-')?;
            Some((
                DataspaceId(dataspace.parse().ok()?),
                StorageId(storage.parse().ok()?),
            ))
        };
        let named = self
            .found
            .iter()
            .filter_map(|name| Some((parse(name)?, name)));
        named
            .map(|(index, name)| Ok((index, handle(&self.db, name)?)))
            .collect()
    }

    pub fn create_own_family(&self, index: IndexName) -> Result<Family> {
        let name = own_family_name(index);
        self.db
            .create_cf(&name, &self.newest_options)
            .map_err(rocks_error)?;
        handle(&self.db, &name)
    }

    pub fn drop_own_family(&self, index: IndexName) -> Result<()> {
        self.db
            .drop_cf(&own_family_name(index))
            .map_err(rocks_error)
    }

    pub fn is_shared(&self, family: &Family) -> bool {
        Arc::ptr_eq(family, &self.shared_indexes) || Arc::ptr_eq(family, &self.rows)
    }
}

type IndexName = (DataspaceId, StorageId);

fn own_family_name((dataspace, storage): IndexName) -> String {
    format!("{INDEX_PREFIX}{dataspace}-{storage}")
}

/// Handles are looked up once, because a lookup waits while any family is being created.
fn handle(db: &Db, name: &str) -> Result<Family> {
    let family = db
        .cf_handle(name)
        .ok_or_else(|| Error::internal(format!("column family {name} is missing")))?;
    // SAFETY: only the lifetime changes. A handle points to RocksDB's heap, not into `db`, and is held only by the
    // store, which drops it before `db`, or by something that holds the store.
    Ok(unsafe { std::mem::transmute::<Arc<BoundColumnFamily<'_>>, Family>(family) })
}

fn database_options(memory: &Shared) -> Result<Options> {
    // Closing is then the same as crashing, so there is one way to recover. Callers flush when they want to.
    let mut options = Options::default()
        .get_options_from_string("avoid_flush_during_shutdown=true")
        .map_err(rocks_error)?;
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    options.set_atomic_flush(true);
    options.set_write_buffer_manager(&memory.memtables);
    options.set_max_background_jobs(
        std::thread::available_parallelism()
            .map_or(2, usize::from)
            .clamp(2, 8) as i32,
    );
    options.set_avoid_unnecessary_blocking_io(true);
    options.set_bytes_per_sync(1 << 20);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(4);
    options.set_stats_dump_period_sec(0);
    Ok(options)
}

fn table_options(cache: &Cache) -> BlockBasedOptions {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(cache);
    table.set_cache_index_and_filter_blocks(true);
    table.set_pin_l0_filter_and_index_blocks_in_cache(true);
    table
}

fn family_options(memory: &Shared, table: &BlockBasedOptions) -> Options {
    let mut options = Options::default();
    options.set_block_based_table_factory(table);
    options.set_compression_type(DBCompressionType::Lz4);
    options.set_write_buffer_size((memory.memtable_bytes / 4).clamp(1 << 20, 64 << 20));
    options.set_max_write_buffer_number(4);
    // A large update adds a file to level 0 for each chunk. They do not overlap one another, so reads hardly suffer,
    // whereas RocksDB's usual limits would stop every commit until they were compacted.
    options.set_level_zero_slowdown_writes_trigger(4096);
    options.set_level_zero_stop_writes_trigger(8192);
    options
}

fn newest_options(memory: &Shared, collector: &Arc<Collector>) -> Options {
    let mut table = table_options(&memory.cache);
    table.set_bloom_filter(BLOOM_BITS_PER_KEY, false);
    table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);
    let mut options = family_options(memory, &table);
    options.set_memtable_whole_key_filtering(true);
    options.set_memtable_prefix_bloom_ratio(0.02);
    let collector = collector.clone();
    options.set_compaction_filter("tombstones", move |_, _, record| {
        collector.judge_newest(record)
    });
    options
}

fn history_options(memory: &Shared, collector: &Arc<Collector>) -> Options {
    let mut options = family_options(memory, &table_options(&memory.cache));
    let collector = collector.clone();
    options.set_compaction_filter("history", move |_, _, record| {
        collector.judge_superseded(record)
    });
    options
}
