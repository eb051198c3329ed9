//! The optimizer's statistics: gathered while loading, by ANALYZE, and again when enough has changed.
//!
//! They are advice, so they are kept outside the transactions that they describe. What is known of a
//! table is a sample and the counts of the changes since, in three layers: what the cluster has stored,
//! what this node has committed and not yet shared, and what the running transaction has done. Sharing
//! moves the catalog's stamp, which is how other nodes learn of it without asking.

mod knowledge;
mod sample;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_schema::{Table, TableStatistics};
use albireo_sql::optimizer::Statistics;
use albireo_txn::{Entries, KeyRange, ReadView};
use albireo_types::{Result, StorageId};
use hashbrown::HashMap;
use itertools::Itertools;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub(crate) use self::knowledge::{Changes, Knowledge, Observations};
use self::sample::Sample;
use crate::catalog::{CatalogCache, Key, SPACE, decode, encode};
use crate::session::Context;
use crate::store::{Access, row_space};

/// A node shares its counts once they reach this share of a table's rows.
const SHARED_FRACTION: f64 = 0.01;
/// A transaction that changes this many rows, and a tenth of their table, shares that before it returns.
const URGENT_ROWS: f64 = 1000.0;
const URGENT_FRACTION: f64 = 0.1;
/// A load describes the table once it brings this many times the rows that were there.
const LOAD_DOMINANCE: f64 = 4.0;

#[derive(Default)]
pub(crate) struct StatisticsStore {
    stored: RwLock<HashMap<StorageId, Stored>>,
    unshared: Mutex<HashMap<StorageId, Knowledge>>,
    epoch: AtomicU64,
}

#[derive(Default)]
struct Stored {
    knowledge: Knowledge,
    sample_number: u64,
}

/// The small part of a table's record, which every node reads whenever any of them changes.
#[derive(Default, Serialize, Deserialize)]
struct Tally {
    storage: StorageId,
    /// Rises with each sample, which is stored apart.
    sample_number: u64,
    changes: Changes,
}

impl StatisticsStore {
    /// Changes whenever a sample does, so that cached plans are made again.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    fn outdate_plans(&self) {
        self.epoch.fetch_add(1, Ordering::Relaxed);
    }

    /// What has been committed, as far as this node knows.
    pub fn knowledge(&self, storage: StorageId) -> Knowledge {
        let stored = self.stored.read();
        let mut known = stored
            .get(&storage)
            .map(|stored| stored.knowledge.clone())
            .unwrap_or_default();
        if let Some(unshared) = self.unshared.lock().get(&storage) {
            known.absorb(unshared);
        }
        known
    }

    /// Reads what is stored at a view. Only new samples are fetched.
    pub fn refresh(&self, access: &Access, view: &ReadView) -> Result<()> {
        let mut tallies: Vec<Tally> = Vec::new();
        access.scan(view, SPACE, Key::Tally(StorageId(0)).kind(), |_, stored| {
            tallies.extend(decode(stored).ok());
            Ok(())
        })?;
        let mut tables = HashMap::with_capacity(tallies.len());
        let mut is_resampled = false;
        for Tally {
            storage,
            sample_number,
            changes,
        } in tallies
        {
            let known = self.stored.read().get(&storage).and_then(|known| {
                (known.sample_number == sample_number).then(|| known.knowledge.sample.clone())
            });
            let sample = match known {
                Some(sample) => sample,
                None if sample_number == 0 => None,
                None => {
                    is_resampled = true;
                    let stored = access.get(view, SPACE, &Key::Statistics(storage).bytes())?;
                    // One that is unreadable is gathered again.
                    stored.and_then(|stored| decode(&stored).ok())
                }
            };
            let knowledge = Knowledge { sample, changes };
            tables.insert(
                storage,
                Stored {
                    knowledge,
                    sample_number,
                },
            );
        }
        *self.stored.write() = tables;
        if is_resampled {
            self.outdate_plans();
        }
        Ok(())
    }

    /// Takes in what a committed transaction saw, and tells whether other nodes should hear of it at once.
    pub fn record(&self, observations: Observations) -> bool {
        let mut is_urgent = observations.was_analyzed;
        for (storage, seen) in &observations.tables {
            let size =
                seen.changes.total() + seen.sample.as_ref().map_or(0.0, |sample| sample.rows);
            is_urgent |=
                size >= URGENT_ROWS && size >= URGENT_FRACTION * self.knowledge(*storage).rows();
            self.unshared
                .lock()
                .entry(*storage)
                .or_default()
                .absorb(seen);
            if seen.sample.is_some() {
                self.outdate_plans();
            }
        }
        is_urgent
    }

    /// Adds to the cluster's records whatever this node has learnt that matters.
    pub fn share(&self, access: Access, catalogs: &CatalogCache) -> Result<()> {
        let news = self.take_news(catalogs);
        if news.is_empty() {
            return Ok(());
        }
        store(access, &news).inspect_err(|_| {
            let mut unshared = self.unshared.lock();
            for (storage, mut older) in news {
                older.absorb(&unshared.remove(&storage).unwrap_or_default());
                unshared.insert(storage, older);
            }
        })
    }

    /// In the order in which their records are locked. They count as stored until the next refresh.
    fn take_news(&self, catalogs: &CatalogCache) -> Vec<(StorageId, Knowledge)> {
        let mut stored = self.stored.write();
        let mut unshared = self.unshared.lock();
        if unshared.is_empty() {
            return Vec::new();
        }
        let live: hashbrown::HashSet<_> = catalogs
            .newest()
            .tables()
            .map(|table| table.storage)
            .collect();
        unshared.retain(|storage, _| live.contains(storage));
        let news = unshared.extract_if(|storage, seen| {
            let rows = stored
                .get(storage)
                .map_or(0.0, |stored| stored.knowledge.rows());
            seen.sample.is_some() || seen.changes.total() >= SHARED_FRACTION * rows
        });
        let news = news.sorted_by_key(|(storage, _)| *storage).collect_vec();
        for (storage, seen) in &news {
            stored.entry(*storage).or_default().knowledge.absorb(seen);
        }
        news
    }
}

fn store(access: Access, news: &[(StorageId, Knowledge)]) -> Result<()> {
    let view = access.start_statement()?;
    for (storage, seen) in news {
        let key = Key::Tally(*storage).bytes();
        let stored = access.lock(&view, SPACE, &key)?.value;
        let mut tally: Tally = stored
            .and_then(|stored| decode(&stored).ok())
            .unwrap_or_default();
        tally.storage = *storage;
        if let Some(sample) = &seen.sample {
            access.put(SPACE, &Key::Statistics(*storage).bytes(), &encode(sample)?)?;
            tally.sample_number += 1;
            tally.changes = Changes::default();
        }
        tally.changes += seen.changes;
        access.put(SPACE, &key, &encode(&tally)?)?;
    }
    access.transaction().changes_catalog();
    access.commit()
}

/// Deletes the records of storage that has been freed.
pub(crate) fn forget(access: &Access, view: &ReadView, storage: StorageId) -> Result<()> {
    let tally = Key::Tally(storage).bytes();
    if access.lock(view, SPACE, &tally)?.value.is_some() {
        access.delete(SPACE, &tally)?;
        access.delete(SPACE, &Key::Statistics(storage).bytes())?;
    }
    Ok(())
}

/// Reads all the rows of a table.
pub(crate) fn analyze(access: &Access, view: &ReadView, table: &Table) -> Result<Knowledge> {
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
    Ok(Knowledge::sampled(
        sample.statistics(table, sample.seen() as f64)?,
    ))
}

impl Context {
    /// Notes what the transaction has done to a table, or learnt of it.
    pub fn observe(&self, table: &Table, seen: &Knowledge) {
        self.session
            .observations
            .borrow_mut()
            .add(table.storage, seen);
        if seen.sample.is_some() {
            self.engine().statistics.outdate_plans();
        }
    }

    fn knowledge(&self, table: &Table) -> Knowledge {
        let mut known = self.engine().statistics.knowledge(table.storage);
        if let Some(own) = self.session.observations.borrow().of(table.storage) {
            known.absorb(own);
        }
        known
    }
}

impl Statistics for Context {
    fn table(&self, table: &Table) -> Option<Arc<TableStatistics>> {
        self.knowledge(table).sample
    }

    fn rows(&self, table: &Table) -> f64 {
        self.knowledge(table).rows()
    }

    fn remote_share(&self) -> f64 {
        1.0 - 1.0 / self.engine().database.master().members().len().max(1) as f64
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

    /// The table with the load, if the load is most of it.
    pub fn finish(self, context: &Context, table: &Table) -> Result<Option<Knowledge>> {
        let loaded = |sample: &Sample| dominates(context, table, sample.seen() as f64);
        let Some(sample) = self.sample.filter(|sample| loaded(sample)) else {
            return Ok(None);
        };
        let statistics = sample.statistics(table, context.rows(table) + sample.seen() as f64)?;
        Ok(Some(Knowledge::sampled(statistics)))
    }
}

fn dominates(context: &Context, table: &Table, loaded: f64) -> bool {
    loaded >= LOAD_DOMINANCE && loaded >= LOAD_DOMINANCE * context.rows(table)
}
