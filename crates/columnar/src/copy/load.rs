//! Builds segments straight from the row store, for a bulk load, for a shard that has arrived, or to
//! replace a damaged copy.

use std::collections::VecDeque;
use std::num::NonZero;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{panic, thread};

use albireo_storage::KeyRange;
use albireo_types::{CommitTs, Result};
use parking_lot::Mutex;

use super::{State, TableCopy, Writer};
use crate::changes::{Load, LoadKind, LogEntry};
use crate::manifest::{self, Key, Record};
use crate::part::ranges::{self, Coverage};
use crate::part::{Bitmap, KeyBlock, Part, Run, RunBuilder, Source};
use crate::segment::Draft;

/// Each writer holds a segment in memory, and one reader cannot feed more.
const MAX_SEGMENT_WRITERS: usize = 4;

/// Which version of each row to read.
#[derive(Clone, Copy)]
pub(crate) enum Versions {
    VisibleAt(CommitTs),
    /// Only the rows that this commit wrote, less those that no snapshot sees any more.
    CommittedAt(CommitTs),
}

impl TableCopy {
    /// Reads a segment's worth of rows from the front of `ranges`, and leaves the rest there.
    pub fn read_rows(
        &self,
        ranges: &mut VecDeque<KeyRange>,
        versions: Versions,
    ) -> Result<Option<Run>> {
        let (store, settings) = (&self.context.store, &self.context.settings);
        let (at, only) = match versions {
            Versions::VisibleAt(at) => (at, None),
            Versions::CommittedAt(at) => (at, Some(at)),
        };
        let mut run = RunBuilder::default();
        while let Some(range) = ranges.front_mut() {
            let mut resume_at = None;
            store.scan(self.space, range, false, at, |key, version| {
                if run.len() >= settings.segment_rows || run.bytes() >= settings.segment_bytes {
                    resume_at = Some(key.to_vec());
                    return Ok(ControlFlow::Break(()));
                }
                if only.is_none_or(|at| version.committed == at) {
                    run.push(key, version.committed, version.value)?;
                }
                Ok(ControlFlow::Continue(()))
            })?;
            if let Some(start) = resume_at {
                range.start = start;
                break;
            }
            ranges.pop_front();
        }
        Ok(run.finish(&self.context.memory))
    }

    /// Writes the rows of `ranges` as segments on several threads, and passes each to `accept` with
    /// its key index.
    fn write_rows(
        &self,
        ranges: Vec<KeyRange>,
        versions: Versions,
        accept: impl Fn(Part, &KeyBlock) -> Result<()> + Sync,
    ) -> Result<()> {
        let context = &self.context;
        let ranges = Mutex::new(VecDeque::from(ranges));
        let write_next = || -> Result<bool> {
            self.check_wanted()?;
            let Some(run) = self.read_rows(&mut ranges.lock(), versions)? else {
                return Ok(false);
            };
            let table = self.table(run.width)?;
            let mut charge = context.memory.reservation();
            charge.force_grow(2 * run.bytes());
            let draft = Draft::from_run(&table, &run, context.settings.morsel_rows)?;
            drop(run);
            let (segment, index) = draft.write(&context.files)?;
            accept(Part::new(Source::Segment(Arc::new(segment))), &index)?;
            Ok(true)
        };
        let write_all = || -> Result<()> {
            while write_next().inspect_err(|_| ranges.lock().clear())? {}
            Ok(())
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        thread::scope(|scope| {
            let others: Vec<_> = (1..cores.min(MAX_SEGMENT_WRITERS))
                .map(|_| scope.spawn(write_all))
                .collect();
            others.into_iter().fold(write_all(), |outcome, other| {
                outcome.and(
                    other
                        .join()
                        .unwrap_or_else(|payload| panic::resume_unwind(payload)),
                )
            })
        })
    }

    /// Resolves the next log entry, if it is still a bulk load once this thread has the writer's
    /// lock. Like ones that follow go with it, or a thousand tiny shards would each get a segment.
    pub(super) fn load_next(&self) -> Result<()> {
        let mut writer = self.lock_writer()?;
        let mut next: Option<(u64, Load)> = None;
        let unread =
            Key::new(self.space, Record::Log, self.state.lock().resolved + 1).through(u64::MAX);
        manifest::scan(&self.context.store, &unread, |key, value| {
            let LogEntry::Load(load) = manifest::decode(value)? else {
                return Ok(ControlFlow::Break(()));
            };
            match &mut next {
                None => next = Some((key.number, load)),
                Some((sequence, first)) if first.can_absorb(&load) => {
                    first.absorb(load);
                    *sequence = key.number;
                }
                Some(_) => return Ok(ControlFlow::Break(())),
            }
            Ok(ControlFlow::Continue(()))
        })?;
        let Some((sequence, load)) = next else {
            return Ok(());
        };
        // The log is dropped in order, so what precedes the load must be in segments first.
        self.seal(&mut writer)?;
        match load.kind {
            LoadKind::Written => self.add_written(load)?,
            LoadKind::Replaced => self.replace_ranges(load)?,
            LoadKind::Removed => self.state.lock().erase(&load.ranges)?,
        }
        let mut state = self.state.lock();
        state.resolved = sequence;
        self.save(&mut writer, &mut state, sequence, Vec::new())
    }

    fn add_written(&self, load: Load) -> Result<()> {
        self.table(0)?;
        self.write_rows(
            load.ranges,
            Versions::CommittedAt(load.at),
            |part, index| {
                let mut state = self.state.lock();
                state.latest = state.latest.max(load.at);
                // Other transactions in its log entry share its timestamp, so their rows came along.
                state.replaying_until = state.replaying_until.max(load.at);
                state.forget_times(self.context.store.horizon());
                if let Err(error) =
                    state.mark(index.iter().map(|(key, ..)| (key, load.at)).collect())
                {
                    self.context.retire(part.segment().cloned());
                    return Err(error);
                }
                state.add_segment(part);
                Ok(())
            },
        )
    }

    /// Reads the ranges anew as of one time, and leaves earlier snapshots to the row store. Changes
    /// up to that time may still follow in the log, and are then resolved a second time.
    fn replace_ranges(&self, load: Load) -> Result<()> {
        self.table(0)?;
        let mut state = self.state.lock();
        // A later commit to other keys of the ranges may have been logged first.
        let at = state.latest.max(load.at);
        state.latest = at;
        state.replaying_until = state.replaying_until.max(at);
        state.forget_times(at);
        state.erase(&load.ranges)?;
        drop(state);
        self.write_rows(load.ranges, Versions::VisibleAt(at), |part, _| {
            self.state.lock().add_segment(part);
            Ok(())
        })
    }

    /// Rebuilds the copy if a read of it has failed.
    pub fn repair(&self) -> Result<()> {
        let is_damaged = || {
            self.state
                .lock()
                .segments()
                .any(|segment| segment.is_damaged())
        };
        if is_damaged() {
            let mut writer = self.lock_writer()?;
            if is_damaged() {
                tracing::warn!(storage = %self.space.storage, "rebuilding a damaged column copy from the rows");
                self.replace_all(&mut writer)?;
            }
        }
        Ok(())
    }

    pub fn rebuild(&self) -> Result<()> {
        self.replace_all(&mut *self.lock_writer()?)
    }

    /// Reads the newest rows while they keep changing. Replaying the log from before the start puts
    /// that right.
    fn replace_all(&self, writer: &mut Writer) -> Result<()> {
        self.table(0)?;
        let resolved = self.state.lock().resolved;
        let built = Mutex::new(Vec::new());
        let outcome = self.write_rows(
            vec![KeyRange::ALL],
            Versions::VisibleAt(CommitTs::MAX),
            |part, _| {
                built.lock().push(part);
                Ok(())
            },
        );
        let parts = built.into_inner();
        if let Err(error) = outcome {
            self.context
                .retire(parts.iter().filter_map(Part::segment).cloned());
            return Err(error);
        }
        // What a load or an import does appears before it is logged, so it may be newer than the log.
        let newest_rows = parts
            .iter()
            .flat_map(|part| part.source.key_spans())
            .map(|span| span.newest);
        let latest = newest_rows.fold(
            CommitTs(self.log.latest.load(Ordering::SeqCst)).max(self.context.store.latest_load()),
            CommitTs::max,
        );
        let mut state = self.state.lock();
        let removed = state.segments().cloned().collect();
        *state = State::restarted(parts, resolved, latest);
        self.save(writer, &mut state, resolved, removed)
    }
}

impl State {
    /// Hides the rows of `ranges` from every snapshot. Merges then free their space.
    fn erase(&mut self, ranges: &[KeyRange]) -> Result<()> {
        self.gaps.retain(|gap| !ranges::contains(ranges, &gap.key));
        for Part { source, marks, .. } in &mut self.parts {
            if source.coverage(ranges) != Coverage::Nothing {
                let mut kept = Bitmap::new(source.rows());
                source.find_outside(ranges, &mut kept)?;
                marks.erase_all_but(&kept);
            }
        }
        Ok(())
    }
}
