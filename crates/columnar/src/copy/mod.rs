//! One table's column copy.
//!
//! Two locks guard it. `state` is held briefly, to resolve changes or to take a scan's view.
//! `writer` is held by whoever writes files or the manifest, and comes first. A seal or a merge
//! works outside `state` on frozen parts, and afterwards carries over the marks that those parts
//! got meanwhile.

mod load;
mod merge;
mod resolve;
mod rewrite;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use albireo_schema::Table;
use albireo_storage::{KeyRange, Keyspace, Metadata};
use albireo_types::{CommitTs, Error, Result, SqlState};
use parking_lot::{Mutex, MutexGuard};

use crate::changes::LogEntry;
use crate::manifest::{Header, Key, Record};
use crate::part::{Gap, Part};
use crate::segment::Segment;
use crate::store::Context;
pub(crate) use load::Versions;
use resolve::Backlog;

pub(crate) struct TableCopy {
    pub space: Keyspace,
    pub context: Arc<Context>,
    table: Mutex<Option<Arc<Table>>>,
    log: LogCounters,
    /// Held while the manifest is written, so that nothing is written once this is set.
    forgotten: Mutex<bool>,
    writer: Mutex<Writer>,
    pub state: Mutex<State>,
}

/// What apply has logged, kept without a lock. An entry is counted just before it is written.
#[derive(Default)]
struct LogCounters {
    last_sequence: AtomicU64,
    latest: AtomicU64,
    /// Changes since the last seal began.
    unsealed: AtomicUsize,
}

#[derive(Default)]
struct Writer {
    /// The log is deleted up to here.
    sealed: u64,
    /// When upkeep first saw changes that were not sealed.
    waiting_since: Option<Instant>,
    /// Why the manifest could not be written. Memory is then ahead of it, and a later batch without
    /// the lost one would name a row twice, so nothing more is written until a restart.
    failure: Option<Error>,
}

#[derive(Default)]
pub(crate) struct State {
    /// The segments, then the runs of the tail from old to new. At most one row with any key is
    /// unmarked.
    pub parts: Vec<Part>,
    pub gaps: Vec<Gap>,
    /// Earlier snapshots cannot be served, for the timestamps that they need are gone.
    pub complete_from: CommitTs,
    /// The parts hold the effect of the log up to here.
    resolved: u64,
    backlog: Option<Backlog>,
    /// No row or mark is newer than this.
    latest: CommitTs,
    /// Inserts up to here may be in the segments already: a restart, a rebuild or a load can put
    /// those ahead of the log.
    replaying_until: CommitTs,
}

impl State {
    /// A state whose parts carry no times for their marks, and may be ahead of log entry
    /// `resolved`.
    fn restarted(parts: Vec<Part>, resolved: u64, latest: CommitTs) -> Self {
        Self {
            parts,
            resolved,
            latest,
            complete_from: latest,
            replaying_until: latest,
            ..Self::default()
        }
    }

    pub fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.parts.iter().filter_map(Part::segment)
    }

    fn tail_start(&self) -> usize {
        self.parts.partition_point(|part| part.segment().is_some())
    }

    fn add_segment(&mut self, part: Part) {
        self.parts.insert(self.tail_start(), part);
    }

    /// Gives up serving snapshots before `through`.
    fn forget_times(&mut self, through: CommitTs) {
        if through > self.complete_from {
            self.complete_from = through;
            self.gaps.retain(|gap| gap.until > through);
            self.gaps.shrink_to(2 * self.gaps.len());
            for part in &mut self.parts {
                part.marks.forget_times(through);
            }
        }
    }

    /// Bounds the memory that a long-lived snapshot can hold, by leaving the oldest ones to the row
    /// store.
    fn add_gaps(&mut self, gaps: Vec<Gap>, limit: usize) {
        let needed = gaps
            .into_iter()
            .filter(|gap| gap.until > self.complete_from.max(gap.from));
        self.gaps.extend(needed);
        while self.gaps.len() > limit {
            let middle = self.gaps.len() / 2;
            let (_, median, _) = self
                .gaps
                .select_nth_unstable_by_key(middle, |gap| gap.until);
            let through = median.until;
            self.forget_times(through);
        }
    }
}

impl TableCopy {
    pub fn new(space: Keyspace, context: Arc<Context>) -> Self {
        Self {
            space,
            context,
            table: Mutex::default(),
            log: LogCounters::default(),
            forgotten: Mutex::new(false),
            writer: Mutex::default(),
            state: Mutex::default(),
        }
    }

    pub fn restore_header(&self, Header { sealed, latest }: Header) {
        self.log.last_sequence.store(sealed, Ordering::SeqCst);
        self.log.latest.store(latest.0, Ordering::SeqCst);
        self.writer.lock().sealed = sealed;
        *self.state.lock() = State::restarted(Vec::new(), sealed, latest);
    }

    pub fn restore_logged(&self, sequence: u64, entry: &LogEntry<'_>) {
        self.note_logged(entry);
        self.log.last_sequence.store(sequence, Ordering::SeqCst);
    }

    /// Returns the entry's sequence number.
    pub fn note_logged(&self, entry: &LogEntry<'_>) -> u64 {
        let weight = match entry {
            LogEntry::Changes { count, .. } => *count,
            LogEntry::Load(_) => self.context.settings.seal_rows,
        };
        self.log.unsealed.fetch_add(weight, Ordering::Relaxed);
        self.log
            .latest
            .fetch_max(entry.latest().0, Ordering::SeqCst);
        self.log.last_sequence.fetch_add(1, Ordering::SeqCst) + 1
    }

    pub fn define(&self, table: Arc<Table>) {
        let mut known = self.table.lock();
        if known
            .as_ref()
            .is_none_or(|known| known.version <= table.version)
        {
            *known = Some(table);
        }
    }

    /// A descriptor that covers rows of `width` values. The engine supplies it just after the
    /// commit that made it.
    fn table(&self, width: usize) -> Result<Arc<Table>> {
        let table = self.table.lock().clone();
        table
            .filter(|table| usize::from(table.width) >= width)
            .ok_or_else(|| {
                let message = "the column copy does not know the table's current definition yet";
                Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            })
    }

    /// Ends long work early when the table is dropped or the node stops.
    fn check_wanted(&self) -> Result<()> {
        if *self.forgotten.lock() || self.context.closing.load(Ordering::Relaxed) {
            let message = "the column copy is closed";
            return Err(Error::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                message,
            ));
        }
        Ok(())
    }

    fn lock_writer(&self) -> Result<MutexGuard<'_, Writer>> {
        let writer = self.writer.lock();
        self.check_wanted()?;
        writer.failure.clone().map_or(Ok(writer), Err)
    }

    /// Stores the segments and their marks in one batch, and drops the log up to `sealed`.
    fn save(
        &self,
        writer: &mut Writer,
        state: &mut State,
        sealed: u64,
        removed: Vec<Arc<Segment>>,
    ) -> Result<()> {
        let key = |record, number| Key::new(self.space, record, number);
        let mut batch = self.context.store.batch();
        key(Record::Header, 0).put(
            &mut batch,
            &Header {
                sealed,
                latest: state.latest,
            },
        )?;
        if sealed > writer.sealed {
            let range = key(Record::Log, writer.sealed + 1).through(sealed);
            batch.delete_metadata_range(Metadata::Columns, &range);
        }
        for segment in &removed {
            key(Record::Segment, segment.id).delete(&mut batch);
            key(Record::Marks, segment.id).delete(&mut batch);
        }
        for part in &state.parts {
            let Some(segment) = part.segment() else { break };
            if part.marks.saved_count.is_none() {
                key(Record::Segment, segment.id).put(&mut batch, &segment.description)?;
            }
            if part.marks.saved_count != Some(part.marks.count()) {
                key(Record::Marks, segment.id).put(&mut batch, part.marks.bitmap())?;
            }
        }
        let forgotten = self.forgotten.lock();
        if !*forgotten && let Err(fault) = batch.write() {
            writer.failure = Some(fault.clone());
            return Err(fault);
        }
        drop(forgotten);
        for part in &mut state.parts {
            part.marks.saved_count = Some(part.marks.count());
        }
        writer.sealed = sealed;
        self.context.retire(removed);
        Ok(())
    }

    /// Seals everything that has been logged.
    pub fn flush(&self) -> Result<()> {
        self.repair()?;
        let counted = self.log.unsealed.load(Ordering::Relaxed);
        drop(self.catch_up()?);
        self.seal(&mut *self.lock_writer()?)?;
        let subtract = |unsealed: usize| Some(unsealed.saturating_sub(counted));
        self.log
            .unsealed
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, subtract)
            .ok();
        Ok(())
    }

    /// Does whichever of repairing, sealing and merging is due.
    pub fn upkeep(&self) -> Result<()> {
        let settings = &self.context.settings;
        let is_overdue = {
            // Somebody else is doing the work.
            let Some(mut writer) = self.writer.try_lock() else {
                return Ok(());
            };
            self.log.last_sequence.load(Ordering::SeqCst) > writer.sealed
                && writer
                    .waiting_since
                    .get_or_insert_with(Instant::now)
                    .elapsed()
                    >= settings.seal_after
        };
        self.repair()?;
        if is_overdue || self.log.unsealed.load(Ordering::Relaxed) >= settings.seal_rows {
            self.flush()?;
        }
        self.merge_due()
    }

    /// Deletes the copy's records, without waiting for a seal or a merge. Its files go when the
    /// last user does.
    pub fn forget(&self) -> Result<()> {
        let mut forgotten = self.forgotten.lock();
        let mut batch = self.context.store.batch();
        batch.delete_metadata_range(Metadata::Columns, &KeyRange::prefix(&self.space.prefix()));
        batch.write()?;
        *forgotten = true;
        Ok(())
    }
}

impl Drop for TableCopy {
    fn drop(&mut self) {
        if *self.forgotten.get_mut() {
            self.context
                .retire(self.state.get_mut().segments().cloned());
        }
    }
}
