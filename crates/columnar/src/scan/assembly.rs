//! Cuts parts into morsels, and puts those together as a scan.

use std::ops::Range;
use std::sync::Arc;

use albireo_schema::Column;
use albireo_types::memory::{MemoryBudget, Reservation};
use albireo_types::{ColumnId, CommitTs, Error, Result, Type};
use arrow::array::{Array, RecordBatch};
use arrow::buffer::BooleanBuffer;

use super::{MorselData, Origin, Scan, ScanColumn, ScanData};
use crate::column::{self, Chunk, ColumnSummary};
use crate::part::{Bitmap, RunBuilder, Source};
use crate::settings::ColumnSettings;

/// The morsels of one part.
pub(super) struct Piece {
    /// The first and the last, if they are known.
    keys: Option<(Vec<u8>, Vec<u8>)>,
    sorted_by_key: bool,
    morsels: Vec<Arc<MorselData>>,
}

pub(super) struct Assembly<'a> {
    columns: &'a [&'a Column],
    settings: &'a ColumnSettings,
    memory: &'a MemoryBudget,
    pieces: Vec<Arc<Piece>>,
    charge: Reservation,
}

impl<'a> Assembly<'a> {
    pub fn new(
        columns: &'a [&'a Column],
        settings: &'a ColumnSettings,
        memory: &'a MemoryBudget,
    ) -> Self {
        Self {
            columns,
            settings,
            memory,
            pieces: Vec::new(),
            charge: memory.reservation(),
        }
    }

    /// Adds the rows of a part that only this scan holds, but those in `hidden`.
    pub fn add_private(&mut self, source: &Source, hidden: Bitmap) -> Result<()> {
        let first_new = self.pieces.len();
        self.add_shared(source, hidden)?;
        self.charge_pieces(first_new)
    }

    /// Adds sorted rows, and skips the deletions among them.
    pub fn add_rows<'b>(
        &mut self,
        writes: impl Iterator<Item = (&'b [u8], Option<&'b [u8]>)>,
    ) -> Result<()> {
        let mut puts = writes.filter_map(|(key, row)| Some((key, row?)));
        loop {
            let mut run = RunBuilder::default();
            while run.bytes() < self.settings.segment_bytes
                && let Some((key, row)) = puts.next()
            {
                run.push(key, CommitTs::MIN, row)?;
            }
            let Some(run) = run.finish(self.memory) else {
                return Ok(());
            };
            let hidden = Bitmap::new(run.len());
            self.add_private(&Source::Run(Arc::new(run)), hidden)?;
        }
    }

    pub fn add_batch(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_columns() != self.columns.len() {
            return Err(Error::internal("a batch has other columns than its scan"));
        }
        let mut morsels = Vec::new();
        for range in column::morsel_ranges(batch.num_rows(), self.settings.morsel_rows) {
            let mut morsel = empty_morsel(range.clone(), None);
            for (array, column) in batch.columns().iter().zip(self.columns) {
                // A dictionary may have values that no row uses any more, which would spoil the bounds.
                let array = column::plain(&array.slice(range.start, range.len()))?;
                morsel
                    .origins
                    .push(Origin::Decoded(Chunk::narrowed(array, column.ty)?));
            }
            morsels.push(Arc::new(morsel));
        }
        self.pieces.push(Arc::new(Piece {
            keys: None,
            sorted_by_key: false,
            morsels,
        }));
        self.charge_pieces(self.pieces.len() - 1)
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

    /// Adds the rows of a part of the copy, but those in `hidden`.
    pub fn add_shared(&mut self, source: &Source, hidden: Bitmap) -> Result<()> {
        let live = hidden.into_complement();
        if live.as_ref().is_some_and(|live| live.count_set_bits() == 0) {
            return Ok(());
        }
        let (morsel_rows, sorted_by_key) = match source {
            Source::Run(_) => (self.settings.morsel_rows, true),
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
        self.pieces.push(Arc::new(Piece {
            keys: Some((first.to_vec(), last.to_vec())),
            sorted_by_key,
            morsels: morsels.into_iter().map(Arc::new).collect(),
        }));
        Ok(())
    }

    fn add_origins(
        &self,
        source: &Source,
        morsel_rows: usize,
        morsels: &mut [MorselData],
    ) -> Result<()> {
        let columns = self.columns;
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

    pub fn finish(self) -> Scan {
        let columns: Vec<_> = self
            .columns
            .iter()
            .map(|column| (column.id, column.ty))
            .collect();
        Scan::of_pieces(&columns, self.pieces, vec![Arc::new(self.charge)])
    }
}

impl Scan {
    pub(super) fn of_pieces(
        columns: &[(ColumnId, Type)],
        mut pieces: Vec<Arc<Piece>>,
        charges: Vec<Arc<Reservation>>,
    ) -> Scan {
        pieces.sort_by(|left, right| left.keys.cmp(&right.keys));
        let keys = pieces.iter().flat_map(|piece| &piece.keys);
        let sorted_by_key = pieces.iter().all(|piece| piece.sorted_by_key)
            && keys.is_sorted_by(|(_, last), (first, _)| last < first);
        let morsels: Vec<_> = pieces
            .iter()
            .flat_map(|piece| piece.morsels.clone())
            .collect();
        let describe = |(index, &(id, data_type)): (usize, &(ColumnId, Type))| {
            let origins = morsels.iter().map(|morsel| &morsel.origins[index]);
            let with_values = origins.clone().filter(|origin| origin.summary().has_values);
            let summary = ColumnSummary::concatenate(origins.map(Origin::summary));
            ScanColumn {
                id,
                data_type,
                layout: column::common_layout(data_type, with_values.map(Origin::layout)),
                bounds: summary.bounds,
                has_nulls: summary.has_nulls,
                ascending: summary.ascending,
            }
        };
        let columns = columns.iter().enumerate().map(describe).collect();
        Scan(Arc::new(ScanData {
            columns,
            morsels,
            sorted_by_key,
            pieces,
            charges,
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
