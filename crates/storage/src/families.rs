//! The RocksDB and its column families.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use albireo_types::{Error, Result, SqlState, StorageId};
use parking_lot::RwLock;
use rocksdb::{
    BlockBasedOptions, BoundColumnFamily, Cache, ColumnFamilyDescriptor, DBCompressionType,
    DBWithThreadMode, DataBlockIndexType, ErrorKind, LogLevel, MultiThreaded, Options,
    WriteBufferManager,
};

use crate::garbage::Collector;
use crate::store::StoreSettings;

pub(crate) type Db = DBWithThreadMode<MultiThreaded>;
pub(crate) type Family = Arc<BoundColumnFamily<'static>>;

const ROWS: &str = "default";
const HISTORY: &str = "history";
const METADATA: &str = "metadata";
const SHARED_INDEXES: &str = "indexes";
const INDEX_PREFIX: &str = "index-";

const BLOOM_BITS_PER_KEY: f64 = 10.0;

pub(crate) fn rocks_error(error: rocksdb::Error) -> Error {
    let state = match error.kind() {
        ErrorKind::Corruption => SqlState::DATA_CORRUPTED,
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
    pub indexes: RwLock<HashMap<StorageId, Family>>,
    /// The options of every family that holds newest versions.
    pub newest_options: Options,
    pub db: Db,
}

impl Families {
    pub fn open(
        directory: &Path,
        settings: &StoreSettings,
        collector: &Arc<Collector>,
    ) -> Result<Families> {
        let cache = Cache::new_hyper_clock_cache(settings.cache_bytes, 0);
        let newest_options = newest_options(settings, &cache, collector);
        let options = database_options(settings)?;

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
                HISTORY => history_options(settings, &cache, collector),
                METADATA => family_options(settings, &table_options(&cache)),
                _ => newest_options.clone(),
            };
            ColumnFamilyDescriptor::new(name, options)
        });
        let db = Db::open_cf_descriptors(&options, directory, descriptors).map_err(rocks_error)?;

        let mut indexes = HashMap::new();
        for name in names {
            if let Some(Ok(storage)) = name.strip_prefix(INDEX_PREFIX).map(str::parse) {
                indexes.insert(StorageId(storage), handle(&db, name)?);
            }
        }
        Ok(Families {
            rows: handle(&db, ROWS)?,
            history: handle(&db, HISTORY)?,
            metadata: handle(&db, METADATA)?,
            shared_indexes: handle(&db, SHARED_INDEXES)?,
            indexes: RwLock::new(indexes),
            newest_options,
            db,
        })
    }

    pub fn create_index_family(&self, storage: StorageId) -> Result<Family> {
        let name = index_family_name(storage);
        self.db
            .create_cf(&name, &self.newest_options)
            .map_err(rocks_error)?;
        handle(&self.db, &name)
    }

    pub fn drop_index_family(&self, storage: StorageId) -> Result<()> {
        self.db
            .drop_cf(&index_family_name(storage))
            .map_err(rocks_error)
    }

    pub fn is_shared(&self, family: &Family) -> bool {
        Arc::ptr_eq(family, &self.shared_indexes) || Arc::ptr_eq(family, &self.rows)
    }

    /// The families that hold newest versions.
    pub fn newest(&self) -> Vec<Family> {
        let mut families = vec![self.rows.clone(), self.shared_indexes.clone()];
        families.extend(
            self.indexes
                .read()
                .values()
                .filter(|family| !self.is_shared(family))
                .cloned(),
        );
        families
    }
}

fn index_family_name(storage: StorageId) -> String {
    format!("{INDEX_PREFIX}{}", storage.0)
}

/// Handles are looked up once, because a lookup waits while any family is being created.
fn handle(db: &Db, name: &str) -> Result<Family> {
    let family = db
        .cf_handle(name)
        .ok_or_else(|| Error::internal(format!("column family {name} is missing")))?;
    // SAFETY: only the lifetime changes. A handle points to RocksDB's heap, not into `db`, and is held only by
    // `Families`, which drops it before `db`, or by a call that borrows `Families`.
    Ok(unsafe { std::mem::transmute::<Arc<BoundColumnFamily<'_>>, Family>(family) })
}

fn database_options(settings: &StoreSettings) -> Result<Options> {
    // Closing is then the same as crashing, so there is one way to recover. Callers flush when they want to.
    let mut options = Options::default()
        .get_options_from_string("avoid_flush_during_shutdown=true")
        .map_err(rocks_error)?;
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    options.set_atomic_flush(true);
    options.set_write_buffer_manager(&WriteBufferManager::new_write_buffer_manager(
        settings.memtable_bytes,
        false,
    ));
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

fn family_options(settings: &StoreSettings, table: &BlockBasedOptions) -> Options {
    let mut options = Options::default();
    options.set_block_based_table_factory(table);
    options.set_compression_type(DBCompressionType::Lz4);
    options.set_write_buffer_size((settings.memtable_bytes / 4).clamp(1 << 20, 64 << 20));
    options.set_max_write_buffer_number(4);
    // A large update adds a file to level 0 for each chunk. They do not overlap one another, so reads hardly suffer,
    // whereas RocksDB's usual limits would stop every commit until they were compacted.
    options.set_level_zero_slowdown_writes_trigger(256);
    options.set_level_zero_stop_writes_trigger(512);
    options
}

fn newest_options(settings: &StoreSettings, cache: &Cache, collector: &Arc<Collector>) -> Options {
    let mut table = table_options(cache);
    table.set_bloom_filter(BLOOM_BITS_PER_KEY, false);
    table.set_data_block_index_type(DataBlockIndexType::BinaryAndHash);
    let mut options = family_options(settings, &table);
    options.set_memtable_whole_key_filtering(true);
    options.set_memtable_prefix_bloom_ratio(0.02);
    let collector = collector.clone();
    options.set_compaction_filter("tombstones", move |_, _, record| {
        collector.judge_newest(record)
    });
    options
}

fn history_options(settings: &StoreSettings, cache: &Cache, collector: &Arc<Collector>) -> Options {
    let mut options = family_options(settings, &table_options(cache));
    let collector = collector.clone();
    options.set_compaction_filter("history", move |_, _, record| {
        collector.judge_superseded(record)
    });
    options
}
