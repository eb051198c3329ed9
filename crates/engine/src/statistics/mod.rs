//! The optimizer's statistics: gathered while loading, by ANALYZE, and again when enough has changed.
//!
//! They are advice, so they are kept outside transactions and saved in the background. Between two
//! samples, a table's row count follows the store's counts of inserts and deletes.

mod sample;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use albireo_schema::{Table, TableStatistics};
use albireo_sql::optimizer::Statistics;
use albireo_txn::{ChangeCounts, Database, Entries, KeyRange, ReadView};
use albireo_types::{Result, StorageId};
use hashbrown::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

use self::sample::Sample;
use crate::catalog::{Key, SPACE, decode, encode};
use crate::session::Context;
use crate::store::{Access, row_space};

/// A table is sampled again once this share of its rows, plus a few, has changed.
const STALE_FRACTION: f64 = 0.1;
const STALE_ROWS: f64 = 50.0;
/// Sampling a table that keeps changing takes at most one part in this many of a core.
const REST_FACTOR: u32 = 200;
/// A load describes the table once it brings this many times the rows that were there.
const LOAD_DOMINANCE: f64 = 4.0;

pub(crate) struct StatisticsStore {
    database: Database,
    tables: RwLock<HashMap<StorageId, Entry>>,
    unsaved: Mutex<HashSet<StorageId>>,
    epoch: AtomicU64,
}

struct Entry {
    statistics: Arc<TableStatistics>,
    /// The store's counts for the rows that were sampled.
    counted: ChangeCounts,
    rest_until: Instant,
}

impl StatisticsStore {
    pub fn load(database: &Database, access: &Access, view: &ReadView) -> Result<Self> {
        let mut tables = HashMap::new();
        access.scan(
            view,
            SPACE,
            Key::Statistics(StorageId(0)).kind(),
            |_, stored| {
                let Ok((storage, statistics)) = decode(stored) else {
                    tracing::warn!(
                        "a table's statistics are unreadable, and will be gathered again"
                    );
                    return Ok(());
                };
                let entry = Entry {
                    statistics,
                    counted: ChangeCounts::default(),
                    rest_until: Instant::now(),
                };
                tables.insert(storage, entry);
                Ok(())
            },
        )?;
        Ok(Self {
            database: database.clone(),
            tables: RwLock::new(tables),
            unsaved: Mutex::default(),
            epoch: AtomicU64::new(0),
        })
    }

    /// Changes whenever any statistics do, so that cached plans are made again.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    pub fn analyze(&self, access: &Access, view: &ReadView, table: &Table) -> Result<()> {
        let started = Instant::now();
        let counted = self.database.changes(row_space(table));
        let mut sample = Sample::default();
        access.scan(
            &view.untracked(),
            row_space(table),
            KeyRange::ALL,
            |_, stored| {
                sample.add(stored);
                Ok(())
            },
        )?;
        let statistics = sample.statistics(table, sample.seen() as f64)?;
        self.publish(table, statistics, counted, started.elapsed() * REST_FACTOR);
        Ok(())
    }

    pub fn is_due(&self, table: &Table) -> bool {
        let tables = self.tables.read();
        let Some(entry) = tables.get(&table.storage) else {
            return true;
        };
        let rows = entry.statistics.rows;
        let changes = self.changes_since(table, entry.counted);
        let resized = (changes.inserted + changes.deleted) as f64;
        let changed = resized + changes.updated as f64;
        let has_new_column = rows > 0.0
            && (table.columns.iter())
                .any(|column| !entry.statistics.columns.contains_key(&column.id));
        let stale = has_new_column || changed > STALE_ROWS + STALE_FRACTION * rows;
        // A table that has doubled misleads the optimizer too much to wait.
        entry.rows_after(changes) > 2.0 * rows || (stale && Instant::now() >= entry.rest_until)
    }

    pub fn forget(&self, storage: StorageId) {
        if self.tables.write().remove(&storage).is_some() {
            self.changed(storage);
        }
    }

    pub fn save(&self) -> Result<()> {
        let unsaved = std::mem::take(&mut *self.unsaved.lock());
        let access = Access::internal(&self.database);
        for storage in unsaved {
            let key = Key::Statistics(storage).bytes();
            let statistics = self
                .tables
                .read()
                .get(&storage)
                .map(|entry| entry.statistics.clone());
            match statistics {
                Some(statistics) => access.put(SPACE, &key, &encode(&(storage, statistics))?)?,
                None => access.delete(SPACE, &key)?,
            }
        }
        access.commit()
    }

    fn publish(
        &self,
        table: &Table,
        statistics: TableStatistics,
        counted: ChangeCounts,
        rest: Duration,
    ) {
        let entry = Entry {
            statistics: Arc::new(statistics),
            counted,
            rest_until: Instant::now() + rest,
        };
        self.tables.write().insert(table.storage, entry);
        self.changed(table.storage);
    }

    fn changed(&self, storage: StorageId) {
        self.unsaved.lock().insert(storage);
        self.epoch.fetch_add(1, Ordering::Relaxed);
    }

    /// The counts may be behind `counted`, while a load that was sampled has not committed.
    fn changes_since(&self, table: &Table, counted: ChangeCounts) -> ChangeCounts {
        let now = self.database.changes(row_space(table));
        ChangeCounts {
            inserted: now.inserted.saturating_sub(counted.inserted),
            updated: now.updated.saturating_sub(counted.updated),
            deleted: now.deleted.saturating_sub(counted.deleted),
        }
    }
}

impl Entry {
    fn rows_after(&self, changes: ChangeCounts) -> f64 {
        (self.statistics.rows + changes.inserted as f64 - changes.deleted as f64).max(0.0)
    }
}

impl Statistics for StatisticsStore {
    fn table(&self, table: &Table) -> Option<Arc<TableStatistics>> {
        let tables = self.tables.read();
        tables
            .get(&table.storage)
            .map(|entry| entry.statistics.clone())
    }

    fn rows(&self, table: &Table) -> f64 {
        match self.tables.read().get(&table.storage) {
            Some(entry) => entry.rows_after(self.changes_since(table, entry.counted)),
            None => {
                let changes = self.database.changes(row_space(table));
                changes.inserted.saturating_sub(changes.deleted) as f64
            }
        }
    }
}

/// Samples the rows of one INSERT or COPY, in case they turn out to be most of the table.
#[derive(Default)]
pub(crate) struct LoadSample {
    long: bool,
    sample: Option<Box<Sample>>,
}

impl LoadSample {
    pub fn expect_more(&mut self) {
        self.long = true;
    }

    pub fn add(&mut self, context: &Context, table: &Table, rows: &Entries) {
        if self.long || dominates(context, table, rows.len() as f64) {
            let sample = self.sample.get_or_insert_default();
            rows.iter().for_each(|(_, stored)| sample.add(stored));
        }
    }

    pub fn publish(self, context: &Context, table: &Table) -> Result<()> {
        let loaded = |sample: &Sample| dominates(context, table, sample.seen() as f64);
        let Some(sample) = self.sample.filter(|sample| loaded(sample)) else {
            return Ok(());
        };
        let store = &context.engine().statistics;
        let statistics = sample.statistics(table, store.rows(table) + sample.seen() as f64)?;
        let mut counted = store.database.changes(row_space(table));
        counted.inserted += sample.seen();
        store.publish(table, statistics, counted, Duration::ZERO);
        context.session.sampled.borrow_mut().push(table.storage);
        Ok(())
    }
}

fn dominates(context: &Context, table: &Table, loaded: f64) -> bool {
    loaded >= LOAD_DOMINANCE && loaded >= LOAD_DOMINANCE * context.engine().statistics.rows(table)
}
