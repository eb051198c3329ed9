//! One column of one morsel: building its array, and what is known about it.

mod build;
mod form;
mod sketch;
mod summary;

use std::ops::Range;

use albireo_types::column::Layout;
use albireo_types::{Result, Type};
use arrow::array::ArrayRef;

pub(crate) use build::from_rows;
pub(crate) use form::{common_layout, compact, convert, plain};
pub(crate) use sketch::Sketch;
pub(crate) use summary::ColumnSummary;

/// An array in the form that scans hand out.
#[derive(Clone)]
pub(crate) struct Chunk {
    pub array: ArrayRef,
    pub layout: Layout,
    pub summary: ColumnSummary,
}

impl Chunk {
    pub fn new(array: ArrayRef, ty: Type) -> Result<Self> {
        let layout = Layout::from(array.data_type(), ty)?;
        let array = compact(array)?;
        let summary = ColumnSummary::of(&array, ty, layout)?;
        Ok(Self {
            array,
            layout,
            summary,
        })
    }

    /// Like `new`, but moves numerics to 64 bits if that is exact.
    pub fn narrowed(array: ArrayRef, ty: Type) -> Result<Self> {
        Self::new(form::narrow(array, ty)?, ty)
    }
}

pub(crate) fn morsel_ranges(rows: usize, morsel_rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows)
        .step_by(morsel_rows)
        .map(move |start| start..rows.min(start + morsel_rows))
}
