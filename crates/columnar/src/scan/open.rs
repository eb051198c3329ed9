//! Assembles a scan: parts minus marks, plus gaps, plus the transaction's own writes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_schema::{Column, Table};
use albireo_storage::{Entries, KeyRange, Version};
use albireo_types::memory::Reservation;
use albireo_types::{ColumnId, CommitTs, Error, Result};
use arrow::array::Array;
use arrow::buffer::BooleanBuffer;

use super::{MorselData, Origin, Scan, ScanColumn, ScanData};
use crate::column::{self, Chunk, ColumnSummary};
use crate::copy::{TableCopy, Versions};
use crate::part::{Bitmap, Run, RunBuilder, Source};

pub(crate) fn open(
    copy: &TableCopy,
    table: &Table,
    ids: &[ColumnId],
    snapshot: CommitTs,
    own_writes: &Entries,
) -> Result<Scan> {
    let find = |&id| {
        let unknown = || Error::internal(format!("table \"{}\" has no column {id}", table.name));
        table.column(id).ok_or_else(unknown)
    };
    let columns = ids.iter().map(find).collect::<Result<Vec<_>>>()?;
    let request = Request {
        copy,
        columns,
        snapshot,
        own_writes,
        own_keys: own_writes.keys().collect(),
    };
    // A first attempt that meets damage leaves a note, on which the second one rebuilds the copy.
    let attempt = || copy.repair().and_then(|()| request.read_copy());
    let mut assembly = match attempt().or_else(|_| attempt()) {
        Ok(Some(assembly)) => assembly,
        Ok(None) => request.read_rows()?,
        Err(error) => {
            tracing::debug!(
                table = table.name,
                "scanning rows in place of columns: {error}"
            );
            request.read_rows()?
        }
    };
    assembly.add_own_writes()?;
    Ok(assembly.finish())
}

struct Request<'a> {
    copy: &'a TableCopy,
    columns: Vec<&'a Column>,
    snapshot: CommitTs,
    own_writes: &'a Entries,
    own_keys: Vec<&'a [u8]>,
}

impl Request<'_> {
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
            .map(|part| (part.source.clone(), part.marks.as_of(snapshot)))
            .collect();
        let gaps = state
            .gaps
            .iter()
            .filter(|gap| (gap.from..gap.until).contains(&snapshot));
        let mut gap_keys: Vec<_> = gaps.map(|gap| gap.key.clone()).collect();
        drop(state);

        let mut assembly = Assembly::new(self);
        for (source, hidden) in parts {
            assembly.add_committed(&source, hidden)?;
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
            assembly.add_private(run)?;
        }
        Ok(Some(assembly))
    }

    fn read_rows(&self) -> Result<Assembly<'_>> {
        self.copy
            .context
            .scans_from_rows
            .fetch_add(1, Ordering::Relaxed);
        let mut assembly = Assembly::new(self);
        let mut unread = VecDeque::from([KeyRange::ALL]);
        while let Some(run) = self
            .copy
            .read_rows(&mut unread, Versions::VisibleAt(self.snapshot))?
        {
            assembly.add_private(run)?;
        }
        Ok(assembly)
    }
}

/// The morsels of one part.
struct Piece {
    first_key: Vec<u8>,
    last_key: Vec<u8>,
    sorted_by_key: bool,
    morsels: Vec<MorselData>,
}

struct Assembly<'a> {
    request: &'a Request<'a>,
    pieces: Vec<Piece>,
    charge: Reservation,
}

impl<'a> Assembly<'a> {
    fn new(request: &'a Request<'a>) -> Self {
        Self {
            request,
            pieces: Vec::new(),
            charge: request.copy.context.memory.reservation(),
        }
    }

    /// Adds the rows of `source` but those in `hidden`, those that are too new, and those that the
    /// transaction wrote.
    fn add_committed(&mut self, source: &Source, mut hidden: Bitmap) -> Result<()> {
        let snapshot = self.request.snapshot;
        for (block, span) in source.key_spans().iter().enumerate() {
            if span.newest > snapshot {
                let block = source.key_block(block)?;
                for (_, _, position) in block.iter().filter(|(_, created, _)| *created > snapshot) {
                    hidden.insert(position);
                }
            }
        }
        source.find(&self.request.own_keys, |_, position| {
            hidden.insert(position)
        })?;
        self.add(source, hidden)
    }

    /// Adds committed rows that were read for this scan alone.
    fn add_private(&mut self, run: Run) -> Result<()> {
        let first_new = self.pieces.len();
        let hidden = Bitmap::new(run.len());
        self.add_committed(&Source::Run(Arc::new(run)), hidden)?;
        self.charge_pieces(first_new)
    }

    fn add_own_writes(&mut self) -> Result<()> {
        let context = &self.request.copy.context;
        let mut puts = self
            .request
            .own_writes
            .writes()
            .filter_map(|(key, row)| Some((key, row?)));
        loop {
            let mut run = RunBuilder::default();
            while run.bytes() < context.settings.segment_bytes
                && let Some((key, row)) = puts.next()
            {
                run.push(key, CommitTs::MIN, row)?;
            }
            let Some(run) = run.finish(&context.memory) else {
                return Ok(());
            };
            let first_new = self.pieces.len();
            let hidden = Bitmap::new(run.len());
            self.add(&Source::Run(Arc::new(run)), hidden)?;
            self.charge_pieces(first_new)?;
        }
    }

    fn charge_pieces(&mut self, first: usize) -> Result<()> {
        let morsels = self.pieces[first..].iter().flat_map(|piece| &piece.morsels);
        let bytes = morsels
            .flat_map(|morsel| &morsel.origins)
            .map(|origin| match origin {
                Origin::Decoded(chunk) => chunk.array.get_buffer_memory_size(),
                _ => 0,
            });
        self.charge.grow(bytes.sum())
    }

    fn add(&mut self, source: &Source, hidden: Bitmap) -> Result<()> {
        let live = hidden.into_complement();
        if live.as_ref().is_some_and(|live| live.count_set_bits() == 0) {
            return Ok(());
        }
        let (morsel_rows, sorted_by_key) = match source {
            Source::Run(_) => (self.request.copy.context.settings.morsel_rows, true),
            Source::Segment(segment) => (
                segment.description.block_rows,
                segment.description.sorted_by_key,
            ),
        };
        let ranges = column::morsel_ranges(source.rows(), morsel_rows);
        let mut morsels: Vec<_> = ranges
            .map(|range| empty_morsel(range, live.as_ref()))
            .collect();
        self.add_origins(source, morsel_rows, &mut morsels)?;
        morsels.retain(|morsel| morsel.live_rows > 0);
        let (first, last) = source.key_bounds();
        self.pieces.push(Piece {
            first_key: first.to_vec(),
            last_key: last.to_vec(),
            sorted_by_key,
            morsels,
        });
        Ok(())
    }

    fn add_origins(
        &self,
        source: &Source,
        morsel_rows: usize,
        morsels: &mut [MorselData],
    ) -> Result<()> {
        let columns = &self.request.columns;
        // An id beyond the rows' width may belong to an ADD COLUMN that rolls back, so nothing is
        // kept under it.
        let is_stored = |column: &&Column| usize::from(column.id.0) < source.width();
        let mut decoded = match source {
            Source::Run(run) => {
                let stored: Vec<_> = columns.iter().copied().filter(is_stored).collect();
                run.decode_once(&stored, morsel_rows)?.into_iter()
            }
            Source::Segment(_) => Default::default(),
        };
        for column in columns {
            let mut push = |origin: &dyn Fn(usize) -> Origin| {
                for (block, morsel) in morsels.iter_mut().enumerate() {
                    morsel.origins.push(origin(block));
                }
            };
            if let Source::Segment(segment) = source
                && let Some(column) = segment.description.find_column(column.id)
            {
                segment.verify(column)?;
                push(&|block| Origin::Stored {
                    segment: segment.clone(),
                    block,
                    column,
                });
            } else if is_stored(column)
                && let Some(chunks) = decoded.next()
            {
                push(&|block| Origin::Decoded(chunks[block].clone()));
            } else {
                let value =
                    albireo_types::column::build(column.ty, std::slice::from_ref(&column.missing));
                let chunk = Chunk::narrowed(value, column.ty)?;
                push(&|_| Origin::Constant(chunk.clone()));
            }
        }
        Ok(())
    }

    fn finish(self) -> Scan {
        let Self {
            request,
            mut pieces,
            charge,
        } = self;
        pieces.sort_by(|left, right| left.first_key.cmp(&right.first_key));
        let sorted_by_key = pieces.iter().all(|piece| piece.sorted_by_key)
            && pieces.is_sorted_by(|left, right| left.last_key < right.first_key);
        let morsels: Vec<_> = pieces.into_iter().flat_map(|piece| piece.morsels).collect();
        let describe = |(index, column): (usize, &&Column)| {
            let origins = morsels.iter().map(|morsel| &morsel.origins[index]);
            let with_values = origins.clone().filter(|origin| origin.summary().has_values);
            let summary = ColumnSummary::concatenate(origins.map(Origin::summary));
            ScanColumn {
                id: column.id,
                data_type: column.ty,
                layout: column::common_layout(column.ty, with_values.map(Origin::layout)),
                bounds: summary.bounds,
                has_nulls: summary.has_nulls,
                ascending: summary.ascending,
            }
        };
        let columns = request.columns.iter().enumerate().map(describe).collect();
        Scan(Arc::new(ScanData {
            columns,
            morsels,
            sorted_by_key,
            _charge: charge,
        }))
    }
}

fn empty_morsel(range: Range<usize>, live: Option<&BooleanBuffer>) -> MorselData {
    let rows = range.len();
    let live = live.map(|live| BooleanBuffer::new(live.slice(range.start, rows).sliced(), 0, rows));
    let live_rows = live.as_ref().map_or(rows, BooleanBuffer::count_set_bits);
    MorselData {
        rows,
        live_rows,
        live: live.filter(|_| live_rows < rows),
        origins: Vec::new(),
    }
}
