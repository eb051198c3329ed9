//! A table's columns at one snapshot, cut into morsels.

mod assembly;
mod foreign;
mod open;
mod predicate;
mod rows;

use std::sync::Arc;

use albireo_schema::{Column, Table};
use albireo_types::column::Layout;
use albireo_types::memory::Reservation;
use albireo_types::{ColumnId, Error, Result, Type, Value};
use arrow::array::{ArrayRef, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::take;

use crate::column::{self, Chunk, ColumnSummary, Sketch};
use crate::segment::Segment;
use assembly::Piece;
pub(crate) use open::Request;
pub use predicate::{Predicate, Test};
pub use rows::ScanRows;

/// Longer lists are likely to hit every bloom filter.
const MAX_BLOOM_PROBES: usize = 32;

/// The rows that one snapshot sees. It pins what it reads, and outlives any sealing or merging.
#[derive(Clone)]
pub struct Scan(Arc<ScanData>);

struct ScanData {
    columns: Vec<ScanColumn>,
    morsels: Vec<Arc<MorselData>>,
    sorted_by_key: bool,
    /// The same morsels by part, for chaining.
    pieces: Vec<Arc<Piece>>,
    /// For the arrays that no copy holds.
    charges: Vec<Arc<Reservation>>,
}

pub(crate) fn find_columns<'a>(table: &'a Table, ids: &[ColumnId]) -> Result<Vec<&'a Column>> {
    let find = |&id| {
        let unknown = || Error::internal(format!("table \"{}\" has no column {id}", table.name));
        table.column(id).ok_or_else(unknown)
    };
    ids.iter().map(find).collect()
}

/// What holds for one column in every morsel of a scan, masked rows included.
#[derive(Clone, Debug)]
pub struct ScanColumn {
    pub id: ColumnId,
    pub data_type: Type,
    /// The narrowest that is exact. For numerics it depends on the values, and not only on the
    /// type.
    pub layout: Layout,
    /// `None` if unknown, or if there are only nulls.
    pub bounds: Option<(Value, Value)>,
    pub has_nulls: bool,
    /// No nulls, and never decreasing from the first morsel to the last.
    pub ascending: bool,
}

struct MorselData {
    rows: usize,
    live_rows: usize,
    live: Option<BooleanBuffer>,
    /// One for each column of the scan.
    origins: Vec<Origin>,
}

/// Where one column of a morsel comes from.
enum Origin {
    Stored {
        segment: Arc<Segment>,
        block: usize,
        column: usize,
    },
    Decoded(Chunk),
    /// One value for all rows, which are older than the column.
    Constant(Chunk),
}

impl Origin {
    fn summary(&self) -> &ColumnSummary {
        match self {
            Self::Stored {
                segment,
                block,
                column,
            } => &segment.description.columns[*column].summaries[*block],
            Self::Decoded(chunk) | Self::Constant(chunk) => &chunk.summary,
        }
    }

    fn layout(&self) -> Layout {
        match self {
            Self::Stored {
                segment, column, ..
            } => segment.description.columns[*column].layout,
            Self::Decoded(chunk) | Self::Constant(chunk) => chunk.layout,
        }
    }
}

impl Scan {
    /// The exact number of live rows.
    pub fn rows(&self) -> usize {
        self.0.morsels.iter().map(|morsel| morsel.live_rows).sum()
    }

    pub fn columns(&self) -> &[ScanColumn] {
        &self.0.columns
    }

    /// Whether the morsels, in order, give the rows in key order.
    pub fn sorted_by_key(&self) -> bool {
        self.0.sorted_by_key
    }

    /// An estimate of how many different values a column has, not counting null.
    pub fn distinct_values(&self, column: usize) -> u64 {
        let mut sketch = Sketch::default();
        for morsel in &self.0.morsels {
            match &morsel.origins[column] {
                Origin::Stored {
                    segment, column, ..
                } => sketch.merge(&segment.description.columns[*column].sketch),
                Origin::Decoded(chunk) | Origin::Constant(chunk) => sketch.add_array(&chunk.array),
            }
        }
        sketch.estimate().min(self.rows() as u64)
    }

    /// The morsels in which a row may meet all of `predicates`, by their bounds and bloom filters.
    pub fn morsels(&self, predicates: &[Predicate]) -> Vec<Morsel> {
        (0..self.0.morsels.len())
            .map(|index| Morsel {
                scan: self.0.clone(),
                index,
            })
            .filter(|morsel| {
                predicates
                    .iter()
                    .all(|predicate| morsel.may_match(predicate))
            })
            .filter(|morsel| {
                predicates
                    .iter()
                    .all(|predicate| morsel.passes_bloom(predicate))
            })
            .collect()
    }

    /// The live rows of the morsels that `predicates` leave, one by one.
    pub fn into_rows(self, predicates: &[Predicate]) -> ScanRows {
        ScanRows::new(self.morsels(predicates))
    }
}

/// Up to 65,536 rows of a scan, of which at least one is live. Columns are named by their index in
/// the scan.
#[derive(Clone)]
pub struct Morsel {
    scan: Arc<ScanData>,
    index: usize,
}

impl Morsel {
    fn data(&self) -> &MorselData {
        &self.scan.morsels[self.index]
    }

    fn summary(&self, column: usize) -> &ColumnSummary {
        self.data().origins[column].summary()
    }

    /// The length of the arrays.
    pub fn rows(&self) -> usize {
        self.data().rows
    }

    pub fn live_rows(&self) -> usize {
        self.data().live_rows
    }

    /// Which rows the snapshot sees, or `None` for all. The others hold values of other versions.
    pub fn live(&self) -> Option<&BooleanBuffer> {
        self.data().live.as_ref()
    }

    pub fn bounds(&self, column: usize) -> Option<&(Value, Value)> {
        self.summary(column).bounds.as_ref()
    }

    pub fn has_nulls(&self, column: usize) -> bool {
        self.summary(column).has_nulls
    }

    /// No nulls, and never decreasing.
    pub fn ascending(&self, column: usize) -> bool {
        self.summary(column).ascending
    }

    /// False only if the bounds show that no row meets `predicate`.
    pub fn may_match(&self, predicate: &Predicate) -> bool {
        predicate.test.may_match(self.summary(predicate.column))
    }

    fn passes_bloom(
        &self,
        Predicate {
            column: index,
            test,
        }: &Predicate,
    ) -> bool {
        match (&self.data().origins[*index], test) {
            (
                Origin::Stored {
                    segment,
                    block,
                    column,
                },
                Test::In(values),
            ) if values.len() <= MAX_BLOOM_PROBES => {
                segment.may_contain(*block, *column, self.scan.columns[*index].data_type, values)
            }
            _ => true,
        }
    }

    /// The column in the scan's layout, shared with the cache, and without a null buffer if it has
    /// no nulls.
    ///
    /// Repetitive text comes as `Dictionary(UInt16, Utf8View)`, whose values are distinct, sorted
    /// and not null.
    pub fn column(&self, index: usize) -> Result<ArrayRef> {
        let ScanColumn {
            data_type, layout, ..
        } = self.scan.columns[index];
        let convert = |array| column::convert(array, data_type, layout);
        match &self.data().origins[index] {
            Origin::Stored {
                segment,
                block,
                column,
            } => convert(segment.column(*block, *column)?),
            Origin::Decoded(chunk) => convert(chunk.array.clone()),
            Origin::Constant(chunk) => {
                let first = UInt32Array::from(vec![0; self.rows()]);
                column::compact(take(&convert(chunk.array.clone())?, &first, None)?)
            }
        }
    }
}
