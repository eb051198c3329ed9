//! Columns that are gathered only when something reads them.
//!
//! A filter, a join and a dictionary all say the same thing: row `i` is entry `picks[i]` of some array.
//! Keeping that form means that a column which is never read is never copied, and that a function of
//! a column can run once for each entry.

use std::ops::Range;
use std::sync::Arc;

use albireo_types::Result;
use arrow::array::{
    Array, ArrayRef, AsArray, GenericByteViewArray, RecordBatch, RecordBatchOptions, UInt32Array,
    new_empty_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::{concat, partition, take};
use arrow::datatypes::{ByteViewType, DataType, SchemaRef};

use super::{Shape, bits};

/// Few enough rows that an operator's working columns stay in the processor's cache.
pub const CHUNK_ROWS: usize = if cfg!(test) { 100 } else { 8192 };

pub type Picks = ScalarBuffer<u32>;

#[derive(Clone, Debug)]
pub struct Column {
    pub entries: ArrayRef,
    /// `None` when the rows are the entries themselves.
    pub picks: Option<Picks>,
}

impl Column {
    pub fn picked(entries: ArrayRef, picks: Picks) -> Self {
        Self {
            entries,
            picks: Some(picks),
        }
    }

    /// `rows` copies of the first entry.
    pub fn repeated(entries: ArrayRef, rows: usize) -> Self {
        Self::picked(entries, vec![0; rows].into())
    }

    pub fn len(&self) -> usize {
        self.picks
            .as_ref()
            .map_or(self.entries.len(), |picks| picks.len())
    }

    /// One entry for each row.
    pub fn flat(&self) -> Result<ArrayRef> {
        match &self.picks {
            Some(picks) => Ok(take(
                &self.entries,
                &UInt32Array::new(picks.clone(), None),
                None,
            )?),
            None => Ok(self.entries.clone()),
        }
    }

    /// Flat, and holding on to little more memory than its rows need.
    pub fn compact(&self) -> Result<ArrayRef> {
        fn shrink<T: ByteViewType>(array: &GenericByteViewArray<T>) -> ArrayRef {
            let held: usize = array
                .data_buffers()
                .iter()
                .map(|buffer| buffer.capacity())
                .sum();
            if held > 2 * array.total_buffer_bytes_used() {
                Arc::new(array.gc())
            } else {
                Arc::new(array.clone())
            }
        }
        let array = self.flat()?;
        Ok(match array.data_type() {
            DataType::Utf8View => shrink(array.as_string_view()),
            DataType::BinaryView => shrink(array.as_binary_view()),
            _ => array,
        })
    }

    /// Whether it picks from so few strings that keeping it that way is worth an indirection.
    pub fn is_small_dictionary(&self) -> bool {
        const FEW: usize = 256;
        self.picks.is_some()
            && self.entries.len() <= FEW
            && *self.entries.data_type() == DataType::Utf8View
    }

    /// The rows of all the parts. Any that have picks keep them, and neighbours share their entries.
    pub fn chain<'a>(
        parts: impl Iterator<Item = &'a Self> + Clone,
        data_type: &DataType,
    ) -> Result<Self> {
        if parts.clone().all(|part| part.picks.is_none()) {
            return Ok(concatenate(parts, data_type)?.into());
        }
        let (mut entries, mut picks) = (Vec::<Self>::new(), Vec::new());
        let (mut start, mut end) = (0, 0);
        for part in parts {
            if entries
                .last()
                .is_none_or(|last| !Arc::ptr_eq(&last.entries, &part.entries))
            {
                (start, end) = (end, end + part.entries.len() as u32);
                entries.push(part.entries.clone().into());
            }
            match &part.picks {
                Some(own) => picks.extend(own.iter().map(|pick| start + pick)),
                None => picks.extend(start..end),
            }
        }
        Ok(Self::picked(
            concatenate(entries.iter(), data_type)?,
            picks.into(),
        ))
    }

    /// `None` if no row is null.
    pub fn nulls(&self) -> Option<NullBuffer> {
        let nulls = self
            .entries
            .nulls()
            .filter(|nulls| nulls.null_count() > 0)?;
        let nulls = NullBuffer::new(self.gather_bits(nulls.inner()));
        (nulls.null_count() > 0).then_some(nulls)
    }

    /// The rows of a boolean column that hold `value`, and so are not null.
    pub fn rows_that_are(&self, value: bool) -> BooleanBuffer {
        let entries = self.entries.as_boolean();
        let mut mask = if value {
            entries.values().clone()
        } else {
            !entries.values()
        };
        if let Some(nulls) = entries.nulls() {
            mask = &mask & nulls.inner();
        }
        self.gather_bits(&mask)
    }

    fn gather_bits(&self, of_entries: &BooleanBuffer) -> BooleanBuffer {
        match &self.picks {
            Some(picks) => bits::gather(of_entries, picks),
            None => of_entries.clone(),
        }
    }

    pub fn select(&self, rows: &Picks) -> Self {
        let picks = match &self.picks {
            Some(picks) => gather(picks, rows),
            None => rows.clone(),
        };
        Self::picked(self.entries.clone(), picks)
    }

    pub fn without_nulls(&self) -> Self {
        self.nulls().map_or(self.clone(), |nulls| {
            self.select(&bits::positions(nulls.inner()))
        })
    }

    fn slice(&self, start: usize, rows: usize) -> Self {
        match &self.picks {
            Some(picks) => Self::picked(self.entries.clone(), picks.slice(start, rows)),
            None => self.entries.slice(start, rows).into(),
        }
    }
}

impl From<ArrayRef> for Column {
    fn from(entries: ArrayRef) -> Self {
        Self {
            entries,
            picks: None,
        }
    }
}

pub fn gather(values: &[u32], picks: &[u32]) -> Picks {
    let gathered: Vec<u32> = picks.iter().map(|&pick| values[pick as usize]).collect();
    gathered.into()
}

/// One flat array of the columns' rows.
pub fn concatenate<'a>(
    columns: impl Iterator<Item = &'a Column>,
    data_type: &DataType,
) -> Result<ArrayRef> {
    let arrays = columns.map(Column::flat).collect::<Result<Vec<_>>>()?;
    if arrays.is_empty() {
        return Ok(new_empty_array(data_type));
    }
    let arrays: Vec<&dyn Array> = arrays.iter().map(|array| array.as_ref()).collect();
    Ok(concat(&arrays)?)
}

#[derive(Clone, Debug)]
pub struct Chunk {
    pub columns: Vec<Column>,
    pub rows: usize,
}

impl Chunk {
    pub fn new(columns: Vec<Column>, rows: usize) -> Self {
        debug_assert!(columns.iter().all(|column| column.len() == rows));
        Self { columns, rows }
    }

    pub fn empty() -> Self {
        Self::new(Vec::new(), 0)
    }

    /// All the rows of chunks whose columns have these shapes.
    pub fn concatenate(chunks: &[Self], shapes: &[Shape]) -> Result<Self> {
        let columns = shapes.iter().enumerate().map(|(position, shape)| {
            let parts = chunks.iter().map(|chunk| &chunk.columns[position]);
            concatenate(parts, &shape.layout.data_type()).map(Column::from)
        });
        Ok(Self::new(
            columns.collect::<Result<_>>()?,
            chunks.iter().map(|chunk| chunk.rows).sum(),
        ))
    }

    pub fn select(&self, rows: &Picks) -> Self {
        // Columns from one source share their picks, which are then composed once.
        let mut composed: Vec<(&Picks, Column)> = Vec::new();
        let columns = self.columns.iter().map(|column| {
            let Some(picks) = &column.picks else {
                return column.select(rows);
            };
            if let Some((_, known)) = composed.iter().find(|(from, _)| from.ptr_eq(picks)) {
                return Column {
                    entries: column.entries.clone(),
                    picks: known.picks.clone(),
                };
            }
            let selected = column.select(rows);
            composed.push((picks, selected.clone()));
            selected
        });
        Self::new(columns.collect(), rows.len())
    }

    pub fn with_columns(&self, positions: &[usize]) -> Self {
        Self::new(
            positions
                .iter()
                .map(|&position| self.columns[position].clone())
                .collect(),
            self.rows,
        )
    }

    pub fn filter(self, mask: &BooleanBuffer) -> Self {
        if mask.count_set_bits() == self.rows {
            return self;
        }
        self.select(&bits::positions(mask))
    }

    /// The chunk of at most [`CHUNK_ROWS`] rows that starts at `start`.
    pub fn piece(&self, start: usize) -> Self {
        self.slice(start, CHUNK_ROWS.min(self.rows - start))
    }

    pub fn slice(&self, start: usize, rows: usize) -> Self {
        let columns = self.columns.iter().map(|column| column.slice(start, rows));
        Self::new(columns.collect(), rows)
    }

    pub fn into_pieces(self) -> impl Iterator<Item = Self> {
        (0..self.rows)
            .step_by(CHUNK_ROWS)
            .map(move |start| self.piece(start))
    }

    /// The stretches of rows in which all these columns stay the same.
    pub fn runs(&self, columns: &[usize]) -> Result<Vec<Range<usize>>> {
        if columns.is_empty() {
            return Ok(std::iter::once(0..self.rows).collect());
        }
        let arrays = columns.iter().map(|&column| self.columns[column].flat());
        Ok(partition(&arrays.collect::<Result<Vec<_>>>()?)?.ranges())
    }

    /// A copy to store: see [`Column::compact`].
    pub fn compact(&self) -> Result<Self> {
        let columns = self
            .columns
            .iter()
            .map(|column| column.compact().map(Column::from));
        Ok(Self::new(columns.collect::<Result<_>>()?, self.rows))
    }

    /// The memory that the rows of a compact chunk take.
    pub fn bytes(&self) -> usize {
        let bytes = |column: &Column| match column.entries.data_type().primitive_width() {
            Some(width) => width * self.rows,
            None => match column.entries.data_type() {
                DataType::Utf8View => {
                    16 * self.rows + column.entries.as_string_view().total_buffer_bytes_used()
                }
                DataType::BinaryView => {
                    16 * self.rows + column.entries.as_binary_view().total_buffer_bytes_used()
                }
                _ => self.rows / 8,
            },
        };
        self.columns.iter().map(bytes).sum()
    }

    pub fn to_batch(&self, schema: &SchemaRef) -> Result<RecordBatch> {
        let arrays = self
            .columns
            .iter()
            .map(Column::flat)
            .collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        Ok(RecordBatch::try_new_with_options(
            schema.clone(),
            arrays,
            &options,
        )?)
    }
}

impl From<RecordBatch> for Chunk {
    fn from(batch: RecordBatch) -> Self {
        let (_, arrays, rows) = batch.into_parts();
        Self::new(arrays.into_iter().map(Column::from).collect(), rows)
    }
}
