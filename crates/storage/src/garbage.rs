//! The horizon, and the collection of versions below it.
//!
//! Compaction filters judge each record alone. A superseded version is garbage once the horizon reaches the commit
//! that superseded it. A tombstone is garbage once the horizon reaches its own commit: RocksDB turns a filtered record
//! into a deletion of its own, so the older records of that key on lower levels stay hidden.
//!
//! The filters go by the horizon that has been flushed. So after a crash the store still knows which reads to refuse.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_types::{CommitTs, Error, Result, SqlState};
use parking_lot::{Mutex, RwLock};
use rocksdb::compaction_filter::Decision;
use rocksdb::{BottommostLevelCompaction, CompactOptions, ErrorKind, WriteOptions};

use crate::families::Family;
use crate::keyspace::{KeyRange, Keyspace};
use crate::load::LoadId;
use crate::record::{Record, Stamp, corrupt};
use crate::store::{Register, Store, end_of_prefix};

/// What the compaction filters need to know. They hold this, not the store, which could then never close.
#[derive(Default)]
pub(crate) struct Collector {
    horizon: AtomicU64,
    /// Zero until the store has recovered, which keeps everything.
    flushed_horizon: AtomicU64,
    storing: Mutex<()>,
    /// How many pins hold each timestamp.
    pins: Mutex<BTreeMap<CommitTs, usize>>,
    /// The bulk loads that have committed.
    pub loads: RwLock<BTreeMap<LoadId, CommitTs>>,
}

impl Collector {
    #[inline]
    pub fn committed_at(&self, stamp: Stamp) -> Result<CommitTs> {
        match stamp {
            Stamp::At(timestamp) => Ok(timestamp),
            Stamp::Load(load) => self
                .loads
                .read()
                .get(&load)
                .copied()
                .ok_or_else(|| corrupt("load id")),
        }
    }

    fn horizon(&self) -> CommitTs {
        CommitTs(self.horizon.load(Ordering::SeqCst))
    }

    pub fn note_flushed(&self, horizon: u64) {
        self.horizon.fetch_max(horizon, Ordering::SeqCst);
        self.flushed_horizon.fetch_max(horizon, Ordering::SeqCst);
    }

    fn is_behind_horizon(&self, stamp: Stamp) -> bool {
        let horizon = self.flushed_horizon.load(Ordering::SeqCst);
        horizon > 0 && self.committed_at(stamp).is_ok_and(|at| at.0 <= horizon)
    }

    pub fn judge_newest(&self, record: &[u8]) -> Decision {
        match Record::decode(record) {
            Ok(Record { stamp, value: None }) if self.is_behind_horizon(stamp) => Decision::Remove,
            _ => Decision::Keep,
        }
    }

    pub fn judge_superseded(&self, record: &[u8]) -> Decision {
        match Record::decode(record) {
            Ok(record) if self.is_behind_horizon(record.stamp) => Decision::Remove,
            _ => Decision::Keep,
        }
    }
}

/// Keeps this store's horizon at or below a timestamp, for local work that reads there. Only an import overrides it.
pub struct HorizonPin {
    collector: Arc<Collector>,
    timestamp: CommitTs,
}

impl HorizonPin {
    pub fn timestamp(&self) -> CommitTs {
        self.timestamp
    }
}

impl Drop for HorizonPin {
    fn drop(&mut self) {
        let mut pins = self.collector.pins.lock();
        match pins.get_mut(&self.timestamp) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(pins.remove(&self.timestamp)),
        }
    }
}

impl Store {
    /// Versions that only a reader below this could see may be gone.
    pub fn horizon(&self) -> CommitTs {
        self.inner.collector.horizon()
    }

    /// Raises the horizon towards `horizon`, as far as the pins allow, and returns where it is. A node calls this
    /// a few times a second on each store. It never waits for the disk.
    pub fn advance_horizon(&self, horizon: CommitTs) -> CommitTs {
        let collector = &self.inner.collector;
        let pins = collector.pins.lock();
        let allowed = pins
            .keys()
            .next()
            .map_or(horizon, |&oldest| oldest.min(horizon));
        let has_risen = collector.horizon.fetch_max(allowed.0, Ordering::SeqCst) < allowed.0;
        drop(pins);
        let stored = if has_risen {
            self.store_horizon()
        } else {
            Ok(())
        };
        // A failure only delays collection, and `check_health` reports it.
        if let Err(error) = stored
            .and_then(|()| self.note_flushes())
            .and_then(|()| self.share_memtables())
        {
            tracing::debug!("could not store the horizon: {error}");
        }
        collector.horizon()
    }

    /// Writes the horizon, unless writes are stalled.
    pub(crate) fn store_horizon(&self) -> Result<()> {
        let mut options = WriteOptions::default();
        options.disable_wal(true);
        options.set_no_slowdown(true);
        // The lock keeps a lower horizon from being written after a higher one.
        let Some(_storing) = self.inner.collector.storing.try_lock() else {
            return Ok(());
        };
        let mut batch = self.batch();
        batch.put_register(Register::Horizon, self.horizon().0);
        match self.db().write_opt(batch.writes, &options) {
            Err(error) if error.kind() == ErrorKind::Incomplete => Ok(()),
            written => self.checked(written),
        }
    }

    /// Raises the horizon whatever the pins, for keys that come from a store that has collected up to there.
    pub(crate) fn adopt_horizon(&self, horizon: CommitTs) -> Result<()> {
        let collector = &self.inner.collector;
        collector.horizon.fetch_max(horizon.0, Ordering::SeqCst);
        let _storing = collector.storing.lock();
        let mut batch = self.batch();
        batch.put_register(Register::Horizon, self.horizon().0);
        batch.write()
    }

    /// Pins `timestamp`, or the horizon if that is already higher.
    pub fn pin(&self, timestamp: CommitTs) -> HorizonPin {
        let collector = self.inner.collector.clone();
        let mut pins = collector.pins.lock();
        let timestamp = timestamp.max(collector.horizon());
        *pins.entry(timestamp).or_default() += 1;
        drop(pins);
        HorizonPin {
            collector,
            timestamp,
        }
    }

    /// Fails below the horizon. Call it after a read, because the horizon may pass while that runs.
    #[inline]
    pub fn check_readable(&self, at: CommitTs) -> Result<()> {
        if at < self.horizon() {
            return Err(Error::new(SqlState::SNAPSHOT_TOO_OLD, "snapshot too old"));
        }
        Ok(())
    }

    /// Frees the garbage of `space` now, instead of at some later compaction. Blocks until it is done.
    pub fn collect_garbage(&self, space: Keyspace) -> Result<()> {
        let horizon = self.horizon();
        let mut has_old_tombstones = false;
        self.scan_newest(space, &KeyRange::ALL, |_, value, committed| {
            has_old_tombstones = value.is_none() && committed <= horizon;
            Ok(if has_old_tombstones {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })?;
        let history = &self.inner.families.history;
        let has_history = self.count_records(history, space, 1)? > 0;
        if has_old_tombstones || has_history {
            self.adopt_horizon(horizon)?;
            self.flush()?;
            self.with_family(space, |family| self.compact(family, space));
            self.compact(history, space);
        }
        Ok(())
    }

    fn compact(&self, family: &Family, space: Keyspace) {
        let start = space.prefix();
        let mut options = CompactOptions::default();
        options.set_exclusive_manual_compaction(false);
        options.set_bottommost_level_compaction(BottommostLevelCompaction::ForceOptimized);
        self.db()
            .compact_range_cf_opt(family, Some(start), Some(end_of_prefix(&start)), &options);
    }

    /// How many versions of `space` are stored, tombstones and uncollected garbage included.
    pub fn stored_versions(&self, space: Keyspace) -> Result<usize> {
        let newest = self.with_family(space, |family| {
            self.count_records(family, space, usize::MAX)
        })?;
        Ok(newest + self.count_records(&self.inner.families.history, space, usize::MAX)?)
    }

    fn count_records(&self, family: &Family, space: Keyspace, limit: usize) -> Result<usize> {
        let mut iterator = self.iterator(family, space.stored_range(&KeyRange::ALL));
        iterator.seek_to_first();
        let mut count = 0;
        while count < limit && iterator.valid() {
            count += 1;
            iterator.next();
        }
        self.checked(iterator.status())?;
        Ok(count)
    }
}
