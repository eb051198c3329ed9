//! Replaces some parts by one segment of their unmarked rows. Sealing and merging both do this.

use std::sync::Arc;

use albireo_types::{CommitTs, Result};

use super::{State, TableCopy, Writer};
use crate::part::{KeyBlock, KeyBlockBuilder, Part, Run, Source, Survivors};
use crate::segment::{Draft, Segment};

/// A new segment, and its whole key index.
pub(super) type Written = (Segment, KeyBlock);

impl TableCopy {
    /// Turns the tail into a segment.
    pub(super) fn seal(&self, writer: &mut Writer) -> Result<()> {
        let mut state = self.state.lock();
        let sealed = state.resolved;
        let tail = state.tail_start()..state.parts.len();
        if tail.is_empty() && sealed == writer.sealed {
            return Ok(());
        }
        let widths = state.parts[tail.clone()]
            .iter()
            .map(|part| part.source.width());
        let table = self.table(widths.max().unwrap_or(0))?;
        let parts = state.freeze(tail);
        drop(state);

        let context = &self.context;
        self.rewrite(writer, &parts, sealed, |index, origins| {
            let run = Run::merge(&parts, index, origins, &context.memory);
            let draft = run.map(|run| Draft::from_run(&table, &run, context.settings.morsel_rows));
            draft.map(|draft| draft?.write(&context.files)).transpose()
        })?;
        writer.waiting_since = None;
        Ok(())
    }

    /// `parts` are the frozen parts as they were when frozen, and `write` makes the segment if any
    /// row survives.
    pub(super) fn rewrite(
        &self,
        writer: &mut Writer,
        parts: &[Part],
        sealed: u64,
        write: impl FnOnce(KeyBlockBuilder, &[(u32, u32)]) -> Result<Option<Written>>,
    ) -> Result<()> {
        let outcome = Survivors::of(parts).and_then(
            |Survivors {
                 index,
                 origins,
                 gaps,
             }| { Ok((write(index, &origins)?, origins, gaps)) },
        );
        let mut state = self.state.lock();
        for part in &mut state.parts {
            part.frozen = false;
        }
        let (written, origins, gaps) = outcome?;

        let current: Vec<Part> = parts.iter().map(|old| state.take(&old.source)).collect();
        if let Some((segment, index)) = written {
            let mut part = Part::new(Source::Segment(Arc::new(segment)));
            if current
                .iter()
                .zip(parts)
                .any(|(now, then)| now.marks.count() > then.marks.count())
            {
                let times: Vec<_> = current
                    .iter()
                    .map(|part| part.marks.recent_by_position())
                    .collect();
                for (&(source, old), &new) in origins.iter().zip(index.positions.values()) {
                    let (source, old) = (source as usize, old as usize);
                    if current[source].marks.contains(old) {
                        let at = times[source].get(&old).copied().unwrap_or(CommitTs::MIN);
                        part.marks.mark(new as usize, at);
                    }
                }
            }
            state.add_segment(part);
        }
        state.add_gaps(gaps, self.context.settings.segment_rows);
        let removed = parts.iter().filter_map(Part::segment).cloned().collect();
        self.save(writer, &mut state, sealed, removed)
    }
}

impl State {
    /// Keeps the parts at `indexes` from being merged away, and returns them as they are now.
    pub(super) fn freeze(&mut self, indexes: impl IntoIterator<Item = usize>) -> Vec<Part> {
        let freeze = |index: usize| {
            self.parts[index].frozen = true;
            self.parts[index].clone()
        };
        indexes.into_iter().map(freeze).collect()
    }

    fn take(&mut self, source: &Source) -> Part {
        let index = self.parts.iter().position(|part| part.source.is(source));
        self.parts
            .remove(index.expect("only the writer removes a frozen part"))
    }
}
