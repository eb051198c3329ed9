//! Scans that do not come from one copy: those of several stores, and of rows that another node has sent.

use std::sync::Arc;

use albireo_schema::Table;
use albireo_storage::Entries;
use albireo_types::memory::MemoryBudget;
use albireo_types::{ColumnId, Error, Result};
use arrow::array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Field, Schema};

use super::assembly::Assembly;
use super::{Morsel, Scan, find_columns};
use crate::settings::ColumnSettings;

impl Scan {
    /// The rows of all `scans`. There must be at least one, with the same columns in all, and no key in two.
    pub fn chain(mut scans: Vec<Scan>) -> Result<Scan> {
        let columns = |scan: &Scan| -> Vec<_> {
            let columns = scan.columns().iter();
            columns
                .map(|column| (column.id, column.data_type))
                .collect()
        };
        let shared = scans.first().map(columns);
        let Some(shared) = shared.filter(|first| scans.iter().all(|scan| columns(scan) == *first))
        else {
            return Err(Error::internal(
                "only scans of the same columns can be chained",
            ));
        };
        if scans.len() == 1 {
            return Ok(scans.swap_remove(0));
        }
        let pieces = scans.iter().flat_map(|scan| scan.0.pieces.clone());
        let charges = scans.iter().flat_map(|scan| scan.0.charges.clone());
        Ok(Scan::of_pieces(
            &shared,
            pieces.collect(),
            charges.collect(),
        ))
    }

    /// A scan of stored rows, which are sorted by key. Deletions among them are skipped.
    pub fn from_rows(
        table: &Table,
        columns: &[ColumnId],
        rows: &Entries,
        memory: &MemoryBudget,
    ) -> Result<Scan> {
        let columns = find_columns(table, columns)?;
        let settings = ColumnSettings::for_memory(memory.limit());
        let mut assembly = Assembly::new(&columns, &settings, memory);
        assembly.add_rows(rows.writes())?;
        Ok(assembly.finish())
    }

    /// A scan of what [`Morsel::to_batch`] gave for the same columns.
    pub fn from_batch(
        table: &Table,
        columns: &[ColumnId],
        batch: &RecordBatch,
        memory: &MemoryBudget,
    ) -> Result<Scan> {
        let columns = find_columns(table, columns)?;
        let settings = ColumnSettings::for_memory(memory.limit());
        let mut assembly = Assembly::new(&columns, &settings, memory);
        assembly.add_batch(batch)?;
        Ok(assembly.finish())
    }
}

impl Morsel {
    /// The live rows. Batches of one scan differ in which columns are dictionaries.
    pub fn to_batch(&self) -> Result<RecordBatch> {
        let arrays = (0..self.scan.columns.len()).map(|index| self.column(index));
        let arrays: Vec<ArrayRef> = arrays.collect::<Result<_>>()?;
        let fields = self
            .scan
            .columns
            .iter()
            .zip(&arrays)
            .map(|(column, array)| {
                Field::new(format!("c{}", column.id), array.data_type().clone(), true)
            });
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows()));
        let batch = RecordBatch::try_new_with_options(schema, arrays, &options)?;
        match self.live() {
            Some(live) => Ok(filter_record_batch(
                &batch,
                &BooleanArray::new(live.clone(), None),
            )?),
            None => Ok(batch),
        }
    }
}
