//! Reads a scan row by row.

use std::ops::Range;

use albireo_types::column::Reader;
use albireo_types::{Result, Value};
use arrow::buffer::BooleanBuffer;

use super::Morsel;

/// The live rows of some morsels, each with the scan's columns.
pub struct ScanRows {
    morsels: std::vec::IntoIter<Morsel>,
    readers: Vec<Reader>,
    live: Option<BooleanBuffer>,
    unread: Range<usize>,
}

impl ScanRows {
    pub(super) fn new(morsels: Vec<Morsel>) -> Self {
        Self {
            morsels: morsels.into_iter(),
            readers: Vec::new(),
            live: None,
            unread: 0..0,
        }
    }

    /// Replaces the contents of `row` with the next row, or returns false at the end.
    pub fn next_into(&mut self, row: &mut Vec<Value>) -> Result<bool> {
        loop {
            let live = self.live.as_ref();
            if let Some(index) = self
                .unread
                .find(|&index| live.is_none_or(|live| live.value(index)))
            {
                row.clear();
                for reader in &self.readers {
                    row.push(reader.value(index)?);
                }
                return Ok(true);
            }
            let Some(morsel) = self.morsels.next() else {
                return Ok(false);
            };
            let columns = morsel.scan.columns.iter().enumerate();
            self.readers = columns
                .map(|(index, column)| Reader::new(&morsel.column(index)?, column.data_type))
                .collect::<Result<_>>()?;
            self.live = morsel.live().cloned();
            self.unread = 0..morsel.rows();
        }
    }
}

impl Iterator for ScanRows {
    type Item = Result<Vec<Value>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut row = Vec::new();
        self.next_into(&mut row)
            .map(|found| found.then_some(row))
            .transpose()
    }
}
