//! Reads a scan from a copy: parts minus marks, plus gaps, plus the transaction's own writes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_schema::Column;
use albireo_storage::{Entries, KeyRange, Version};
use albireo_types::{CommitTs, Result};

use super::Scan;
use super::assembly::Assembly;
use crate::copy::{TableCopy, Versions};
use crate::part::ranges::{self, Coverage};
use crate::part::{Bitmap, Run, RunBuilder, Source};

pub(crate) struct Request<'a> {
    copy: &'a TableCopy,
    ranges: Vec<KeyRange>,
    columns: Vec<&'a Column>,
    snapshot: CommitTs,
    own_writes: &'a Entries,
    own_keys: Vec<&'a [u8]>,
}

impl<'a> Request<'a> {
    pub fn new(
        copy: &'a TableCopy,
        ranges: &[KeyRange],
        columns: Vec<&'a Column>,
        snapshot: CommitTs,
        own_writes: &'a Entries,
    ) -> Self {
        Self {
            copy,
            ranges: ranges::joined(ranges),
            columns,
            snapshot,
            own_writes,
            own_keys: own_writes.keys().collect(),
        }
    }

    pub fn open(&self) -> Result<Scan> {
        let store = &self.copy.context.store;
        let _pin = store.pin(self.snapshot);
        store.check_readable(self.snapshot)?;
        // A first attempt that meets damage leaves a note, on which the second one rebuilds the copy.
        let attempt = || self.copy.repair().and_then(|()| self.read_copy());
        let mut assembly = match attempt().or_else(|_| attempt()) {
            Ok(Some(assembly)) => assembly,
            Ok(None) => self.read_rows()?,
            Err(error) => {
                let storage = self.copy.space.storage;
                tracing::debug!(%storage, "scanning rows in place of columns: {error}");
                self.read_rows()?
            }
        };
        store.check_readable(self.snapshot)?;
        let own_writes = self.own_writes.writes();
        assembly.add_rows(own_writes.filter(|(key, _)| ranges::contains(&self.ranges, key)))?;
        Ok(assembly.finish())
    }

    fn new_assembly(&self) -> Assembly<'_> {
        let context = &self.copy.context;
        Assembly::new(&self.columns, &context.settings, &context.memory)
    }

    /// `None` if the copy no longer has what this snapshot sees.
    fn read_copy(&self) -> Result<Option<Assembly<'_>>> {
        let snapshot = self.snapshot;
        let state = self.copy.catch_up()?;
        let lacks_dropped_column = state.segments().any(|segment| {
            let description = &segment.description;
            self.columns.iter().any(|column| {
                usize::from(column.id.0) < description.width
                    && description.find_column(column.id).is_none()
            })
        });
        if snapshot < state.complete_from || lacks_dropped_column {
            return Ok(None);
        }
        let parts: Vec<_> = state
            .parts
            .iter()
            .filter(|part| part.source.coverage(&self.ranges) != Coverage::Nothing)
            .map(|part| (part.source.clone(), part.marks.as_of(snapshot)))
            .collect();
        let gaps = state.gaps.iter().filter(|gap| {
            (gap.from..gap.until).contains(&snapshot) && ranges::contains(&self.ranges, &gap.key)
        });
        let mut gap_keys: Vec<_> = gaps.map(|gap| gap.key.clone()).collect();
        drop(state);

        let mut assembly = self.new_assembly();
        for (source, mut hidden) in parts {
            source.find_outside(&self.ranges, &mut hidden)?;
            self.find_unseen(&source, &mut hidden)?;
            assembly.add_shared(&source, hidden)?;
        }
        gap_keys.sort_unstable();
        let context = &self.copy.context;
        let mut run = RunBuilder::default();
        for key in gap_keys {
            let push = |version: Version<'_>| run.push(&key, version.committed, version.value);
            context
                .store
                .read(self.copy.space, &key, snapshot, push)?
                .transpose()?;
        }
        if let Some(run) = run.finish(&context.memory) {
            self.add_private(&mut assembly, run)?;
        }
        Ok(Some(assembly))
    }

    fn read_rows(&self) -> Result<Assembly<'_>> {
        self.copy
            .context
            .scans_from_rows
            .fetch_add(1, Ordering::Relaxed);
        let mut assembly = self.new_assembly();
        let mut unread = VecDeque::from(self.ranges.clone());
        while let Some(run) = self
            .copy
            .read_rows(&mut unread, Versions::VisibleAt(self.snapshot))?
        {
            self.add_private(&mut assembly, run)?;
        }
        Ok(assembly)
    }

    /// Adds committed rows that were read for this scan alone.
    fn add_private(&self, assembly: &mut Assembly<'_>, run: Run) -> Result<()> {
        let mut hidden = Bitmap::new(run.len());
        let source = Source::Run(Arc::new(run));
        self.find_unseen(&source, &mut hidden)?;
        assembly.add_private(&source, hidden)
    }

    /// Adds to `hidden` the rows that are too new, and those that the transaction wrote.
    fn find_unseen(&self, source: &Source, hidden: &mut Bitmap) -> Result<()> {
        let snapshot = self.snapshot;
        for (block, span) in source.key_spans().iter().enumerate() {
            if span.newest > snapshot
                && ranges::coverage(&self.ranges, &span.first, &span.last) != Coverage::Nothing
            {
                let block = source.key_block(block)?;
                for (_, _, position) in block.iter().filter(|(_, created, _)| *created > snapshot) {
                    hidden.insert(position);
                }
            }
        }
        source.find(&self.own_keys, |_, position| hidden.insert(position))
    }
}
