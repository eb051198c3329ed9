//! Runs: rows in memory, in key order. The tail is a few of them.

use std::sync::Arc;

use albireo_schema::Column;
use albireo_types::memory::{MemoryBudget, Reservation};
use albireo_types::{ColumnId, CommitTs, Result, row};
use arrow::array::{Array, LargeBinaryArray, LargeBinaryBuilder};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{KeyBlock, KeyBlockBuilder, KeySpan, Part};
use crate::column::{self, Chunk, morsel_ranges};

/// Two offsets, a timestamp and a position.
const ROW_OVERHEAD_BYTES: usize = 28;

pub(crate) struct Run {
    pub index: KeyBlock,
    pub span: KeySpan,
    /// The most values that any row has.
    pub width: usize,
    rows: LargeBinaryArray,
    decoded: Mutex<Decoded>,
}

struct Decoded {
    /// The columns that scans have asked for, with a chunk for each morsel.
    columns: HashMap<ColumnId, Arc<[Chunk]>>,
    charge: Reservation,
}

impl Run {
    /// The surviving rows of `parts`, which are all runs.
    pub fn merge(
        parts: &[Part],
        index: KeyBlockBuilder,
        origins: &[(u32, u32)],
        memory: &MemoryBudget,
    ) -> Option<Self> {
        let runs: Vec<_> = parts.iter().filter_map(Part::run).collect();
        let width = runs.iter().map(|run| run.width).max().unwrap_or(0);
        let mut rows = LargeBinaryBuilder::new();
        for &(run, position) in origins {
            rows.append_value(runs[run as usize].rows.value(position as usize));
        }
        RunBuilder { index, rows, width }.finish(memory)
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// The size of the keys and the encoded rows.
    pub fn bytes(&self) -> usize {
        self.rows.values().len() + self.index.keys.values().len()
    }

    /// For each of `columns`, which are in id order, a chunk for each morsel.
    pub fn decode(&self, columns: &[&Column], morsel_rows: usize) -> Result<Vec<Vec<Chunk>>> {
        let mut chunks = vec![Vec::new(); columns.len()];
        for morsel in morsel_ranges(self.len(), morsel_rows) {
            let arrays = column::from_rows(morsel.map(|row| self.rows.value(row)), columns)?;
            for ((array, column), chunks) in arrays.into_iter().zip(columns).zip(&mut chunks) {
                chunks.push(Chunk::narrowed(array, column.ty)?);
            }
        }
        Ok(chunks)
    }

    /// Like `decode` for columns in any order, keeping the chunks for later scans.
    pub fn decode_once(
        &self,
        columns: &[&Column],
        morsel_rows: usize,
    ) -> Result<Vec<Arc<[Chunk]>>> {
        let mut decoded = self.decoded.lock();
        let mut lacking = columns.to_vec();
        lacking.retain(|column| !decoded.columns.contains_key(&column.id));
        lacking.sort_unstable_by_key(|column| column.id);
        lacking.dedup_by_key(|column| column.id);
        for (column, chunks) in lacking.iter().zip(self.decode(&lacking, morsel_rows)?) {
            let bytes = chunks
                .iter()
                .map(|chunk| chunk.array.get_buffer_memory_size())
                .sum();
            decoded.charge.force_grow(bytes);
            decoded.columns.insert(column.id, chunks.into());
        }
        Ok(columns
            .iter()
            .map(|column| decoded.columns[&column.id].clone())
            .collect())
    }
}

#[derive(Default)]
pub(crate) struct RunBuilder {
    index: KeyBlockBuilder,
    rows: LargeBinaryBuilder,
    width: usize,
}

impl RunBuilder {
    /// Keys must rise.
    pub fn push(&mut self, key: &[u8], created: CommitTs, encoded: &[u8]) -> Result<()> {
        self.width = self.width.max(row::Reader::new(encoded)?.width());
        self.index.push(key, created);
        self.rows.append_value(encoded);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn bytes(&self) -> usize {
        self.rows.values_slice().len() + self.index.key_bytes()
    }

    /// `None` if there are no rows.
    pub fn finish(mut self, memory: &MemoryBudget) -> Option<Run> {
        if self.len() == 0 {
            return None;
        }
        let mut charge = memory.reservation();
        charge.force_grow(self.bytes() + self.len() * ROW_OVERHEAD_BYTES);
        let index = self.index.finish();
        Some(Run {
            span: index.span(),
            index,
            width: self.width,
            rows: self.rows.finish(),
            decoded: Mutex::new(Decoded {
                columns: HashMap::new(),
                charge,
            }),
        })
    }
}
