//! Segments: immutable Parquet files.
//!
//! A file's first three fields are the key index, in key order. The others are the table's columns,
//! named by their ids, in key order or by the table's `order_by`. A row group is one morsel, here
//! called a block.
//!
//! Whatever a scan needs for planning is in the segment's [`Description`], which is stored in the
//! manifest. That also holds a checksum for every range that is ever read from the file.

mod read;
mod write;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use albireo_storage::Disk;
use albireo_types::ColumnId;
use albireo_types::column::Layout;
use arrow::array::ArrayRef;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use parquet::bloom_filter::Sbbf;
use serde::{Deserialize, Serialize};

use crate::cache::{Cache, ChunkId};
use crate::column::{ColumnSummary, Sketch};
use crate::part::KeySpan;
pub(crate) use write::{Draft, gather};

const KEY_FIELD: usize = 0;
const CREATED_FIELD: usize = 1;
const POSITION_FIELD: usize = 2;
const INDEX_FIELDS: usize = 3;

pub(crate) const FILE_EXTENSION: &str = "parquet";

/// Where segments lie, and the caches in front of them.
pub(crate) struct Files {
    pub disk: Arc<dyn Disk>,
    pub directory: PathBuf,
    pub arrays: Arc<Cache<ArrayRef>>,
    pub blooms: Arc<Cache<Arc<Sbbf>>>,
    pub tenant: u64,
    pub next_id: AtomicU64,
}

impl Files {
    pub fn path(&self, id: u64) -> PathBuf {
        self.directory.join(format!("{id:012}.{FILE_EXTENSION}"))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    pub rows: usize,
    /// The rows of every block but the last.
    pub block_rows: usize,
    /// The size of the same rows in the row encoding, by which merges are planned.
    pub row_bytes: usize,
    /// How many column ids the table had given out. Those that are missing from `columns` had been
    /// dropped.
    pub width: usize,
    pub sorted_by_key: bool,
    pub key_spans: Vec<KeySpan>,
    /// In id order.
    pub columns: Vec<StoredColumn>,
    /// By field, then by block.
    chunks: Vec<Vec<StoredChunk>>,
    footer: Extent,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredColumn {
    pub id: ColumnId,
    pub layout: Layout,
    pub sketch: Sketch,
    /// By block.
    pub summaries: Vec<ColumnSummary>,
}

#[derive(Debug, Serialize, Deserialize)]
struct StoredChunk {
    pages: Extent,
    bloom: Option<Extent>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Extent {
    offset: u64,
    length: u64,
    checksum: u32,
}

impl Description {
    pub fn blocks(&self) -> usize {
        self.key_spans.len()
    }

    pub fn file_bytes(&self) -> u64 {
        self.footer.offset + self.footer.length
    }

    /// The column's index in `columns`.
    pub fn find_column(&self, id: ColumnId) -> Option<usize> {
        self.columns
            .binary_search_by_key(&id, |column| column.id)
            .ok()
    }
}

pub(crate) struct Segment {
    pub id: u64,
    pub description: Description,
    files: Arc<Files>,
    footer: OnceLock<ArrowReaderMetadata>,
    /// For each column, whether its checksums have been seen to hold since the node started.
    verified: Box<[AtomicBool]>,
    damaged: AtomicBool,
}

impl Segment {
    pub fn new(files: Arc<Files>, id: u64, description: Description, verified: bool) -> Self {
        Self {
            id,
            verified: description
                .columns
                .iter()
                .map(|_| verified.into())
                .collect(),
            description,
            files,
            footer: OnceLock::new(),
            damaged: AtomicBool::new(false),
        }
    }

    /// Whether a read has failed.
    pub fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::Relaxed)
    }

    fn chunk_id(&self, block: usize, field: usize) -> ChunkId {
        ChunkId {
            tenant: self.files.tenant,
            segment: self.id,
            block,
            field,
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        for field in 0..self.description.chunks.len() {
            for block in 0..self.description.blocks() {
                self.files.arrays.remove(self.chunk_id(block, field));
                self.files.blooms.remove(self.chunk_id(block, field));
            }
        }
    }
}
