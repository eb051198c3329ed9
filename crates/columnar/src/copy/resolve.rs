//! Resolving: turns logged changes into marks, gaps and tail rows.
//!
//! Resolving a change twice does no harm: it marks the row that the first time added, and adds it
//! again.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_storage::Entries;
use albireo_types::{CommitTs, Result};
use parking_lot::MutexGuard;

use super::{State, TableCopy};
use crate::changes::{self, LogEntry};
use crate::manifest::{self, Key, Record};
use crate::part::{Gap, Part, Run, RunBuilder, Source, Survivors};

/// Sorted keys whose old rows are marked, and whose new rows are not all in the tail yet.
pub(super) struct Backlog {
    keys: Entries,
    changed_at: Vec<CommitTs>,
    next: usize,
    /// The last log entry that they come from.
    sequence: u64,
}

enum Progress {
    Made,
    /// The next entry is a bulk load, which needs the writer's lock.
    AtLoad,
    LogEnded,
}

impl TableCopy {
    /// Resolves every change that was written before the call, and returns the state as it then is.
    pub fn catch_up(&self) -> Result<MutexGuard<'_, State>> {
        let target = self.log.last_sequence.load(Ordering::SeqCst);
        let mut can_seal = true;
        loop {
            let mut state = self.state.lock();
            if state.resolved >= target && state.backlog.is_none() {
                return Ok(state);
            }
            self.check_wanted()?;
            state.forget_times(self.context.store.horizon());
            match self.resolve_some(&mut state)? {
                Progress::LogEnded => return Ok(state),
                Progress::AtLoad => {
                    drop(state);
                    self.load_next()?;
                }
                Progress::Made if can_seal && self.is_tail_overfull(&state) => {
                    drop(state);
                    // The tail is still right if sealing fails. Upkeep tries again, and reports
                    // why.
                    can_seal = self.seal(&mut *self.lock_writer()?).is_ok();
                }
                Progress::Made if state.resolved >= target && state.backlog.is_none() => {
                    return Ok(state);
                }
                Progress::Made => {}
            }
        }
    }

    /// Upkeep seals well before this, unless changes arrive faster than it runs.
    fn is_tail_overfull(&self, state: &State) -> bool {
        let settings = &self.context.settings;
        let runs = state
            .parts
            .iter()
            .filter(|part| !part.frozen)
            .filter_map(Part::run);
        let (rows, bytes) = runs.fold((0, 0), |(rows, bytes), run| {
            (rows + run.len(), bytes + run.bytes())
        });
        rows >= 4 * settings.seal_rows || bytes >= settings.seal_bytes()
    }

    fn resolve_some(&self, state: &mut State) -> Result<Progress> {
        if state.backlog.is_none() {
            let mut packed = Vec::new();
            let mut count = 0;
            let mut sequence = state.resolved;
            let mut progress = Progress::LogEnded;
            let unread = Key::new(self.space, Record::Log, sequence + 1).through(u64::MAX);
            manifest::scan(&self.context.store, &unread, |key, value| {
                let LogEntry::Changes {
                    count: more,
                    packed: bytes,
                    ..
                } = manifest::decode(value)?
                else {
                    progress = Progress::AtLoad;
                    return Ok(ControlFlow::Break(()));
                };
                packed.extend_from_slice(bytes);
                count += more;
                sequence = key.number;
                let is_enough = count >= 2 * self.context.settings.seal_rows;
                Ok(if is_enough {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                })
            })?;
            if count == 0 {
                return Ok(progress);
            }
            state.backlog = Some(self.mark_changed(state, &packed, sequence)?);
        }
        self.fetch_backlog(state)?;
        self.merge_tail(state)?;
        Ok(Progress::Made)
    }

    /// Marks each key's row at its first change, and notes a gap from there to its last.
    fn mark_changed(&self, state: &mut State, packed: &[u8], sequence: u64) -> Result<Backlog> {
        let mut changes = changes::unpack(packed)?;
        changes.sort_by_key(|change| change.key);
        let mut backlog = Backlog {
            keys: Entries::new(),
            changed_at: Vec::new(),
            next: 0,
            sequence,
        };
        let mut superseded = Vec::new();
        let mut gaps = Vec::new();
        for history in changes.chunk_by(|left, right| left.key == right.key) {
            let (first, last) = (&history[0], &history[history.len() - 1]);
            if !first.was_insert || first.at <= state.replaying_until {
                superseded.push((first.key, first.at));
            }
            if first.at < last.at {
                gaps.push(Gap {
                    key: first.key.into(),
                    from: first.at,
                    until: last.at,
                });
            }
            state.latest = state.latest.max(last.at);
            backlog.keys.push(last.key, &[]);
            backlog.changed_at.push(last.at);
        }
        state.mark(superseded)?;
        state.add_gaps(gaps, self.context.settings.segment_rows);
        Ok(backlog)
    }

    /// Copies new rows into the tail, as many as make a full one.
    fn fetch_backlog(&self, state: &mut State) -> Result<()> {
        let Some(backlog) = &mut state.backlog else {
            return Ok(());
        };
        let store = &self.context.store;
        let mut run = RunBuilder::default();
        let mut next = backlog.next;
        while next < backlog.keys.len() && run.bytes() < self.context.settings.seal_bytes() {
            let (key, at) = (backlog.keys.key(next), backlog.changed_at[next]);
            // There is none after a delete, or once a later change has put this version behind the
            // horizon.
            store
                .read(self.space, key, at, |version| {
                    run.push(key, at, version.value)
                })?
                .transpose()?;
            next += 1;
        }
        backlog.next = next;
        if next == backlog.keys.len() {
            state.resolved = backlog.sequence;
            state.backlog = None;
        }
        state.add_run(run.finish(&self.context.memory));
        Ok(())
    }

    /// Keeps each run over twice the size of the next, so there are few, and a row is copied few
    /// times.
    fn merge_tail(&self, state: &mut State) -> Result<()> {
        let mut start = state.parts.len();
        let mut rows = 0;
        for part in state
            .parts
            .iter()
            .rev()
            .take_while(|part| part.run().is_some() && !part.frozen)
        {
            if start < state.parts.len() && part.live_rows() > 2 * rows {
                break;
            }
            rows += part.live_rows();
            start -= 1;
        }
        let parts = &state.parts[start..];
        if parts.len() > 1 {
            let Survivors {
                index,
                origins,
                gaps,
            } = Survivors::of(parts)?;
            let run = Run::merge(parts, index, &origins, &self.context.memory);
            state.parts.truncate(start);
            state.add_run(run);
            state.add_gaps(gaps, self.context.settings.segment_rows);
        }
        Ok(())
    }
}

impl State {
    fn add_run(&mut self, run: Option<Run>) {
        self.parts
            .extend(run.map(|run| Part::new(Source::Run(Arc::new(run)))));
    }

    /// Marks the unmarked row, if any, of each of the sorted keys.
    pub(super) fn mark(&mut self, changes: Vec<(&[u8], CommitTs)>) -> Result<()> {
        let (mut keys, mut times): (Vec<_>, Vec<_>) = changes.into_iter().unzip();
        let mut found = vec![false; keys.len()];
        // Rows that changed lately change again, so the newest parts spare most lookups in the
        // large ones.
        for Part { source, marks, .. } in self.parts.iter_mut().rev() {
            if marks.count() == source.rows() {
                continue;
            }
            let before = marks.count();
            source.find(&keys, |index, position| {
                found[index] = marks.mark(position, times[index])
            })?;
            if marks.count() > before {
                let (mut key_found, mut time_found) = (found.iter(), found.iter());
                keys.retain(|_| key_found.next() == Some(&false));
                times.retain(|_| time_found.next() == Some(&false));
                found.fill(false);
            }
        }
        Ok(())
    }
}
