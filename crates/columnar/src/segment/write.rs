//! Writes a segment file.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_schema::{Column, Compression, Table};
use albireo_storage::Entries;
use albireo_types::column::{Layout, Reader};
use albireo_types::key::{self, KeyOrder};
use albireo_types::{Error, Kind, Result};
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::interleave;
use arrow::datatypes::{DataType, Field, Schema};
use bytes::Buf;
use parquet::arrow::ArrowWriter;
use parquet::basic::{self, Encoding};

use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use super::{
    CREATED_FIELD, Description, Extent, Files, INDEX_FIELDS, Segment, StoredChunk, StoredColumn,
};
use crate::cache::ChunkId;
use crate::column::{self, Chunk, Sketch};
use crate::manifest::FORMAT_VERSION;
use crate::part::{KeyBlock, Run};

const BLOOM_FALSE_POSITIVES: f64 = 0.02;

/// A segment's contents in memory, with the rows in key order.
pub(crate) struct Draft<'a> {
    pub table: &'a Table,
    pub index: KeyBlock,
    /// One for each column of `table`.
    pub columns: Vec<DraftColumn>,
    pub block_rows: usize,
    pub row_bytes: usize,
}

/// A chunk for each block, all in one layout.
pub(crate) struct DraftColumn {
    layout: Layout,
    chunks: Vec<Chunk>,
}

impl DraftColumn {
    pub fn new(column: &Column, mut chunks: Vec<Chunk>) -> Result<Self> {
        let with_values = chunks.iter().filter(|chunk| chunk.summary.has_values);
        let layout = column::common_layout(column.ty, with_values.map(|chunk| chunk.layout));
        for chunk in chunks.iter_mut().filter(|chunk| chunk.layout != layout) {
            *chunk = Chunk::new(
                column::convert(chunk.array.clone(), column.ty, layout)?,
                column.ty,
            )?;
        }
        Ok(Self { layout, chunks })
    }

    fn is_repetitive(&self) -> bool {
        self.chunks[0].array.as_any_dictionary_opt().is_some()
    }

    /// A bloom filter helps only where bounds do not: among values that are scattered, and few for
    /// their range.
    fn deserves_bloom(&self, column: &Column) -> bool {
        let Chunk { array, summary, .. } = &self.chunks[0];
        match (column.ty.kind, self.layout) {
            (Kind::Int4 | Kind::Int8, Layout::Int32 | Layout::Int64) if !summary.ascending => {
                let bounds = summary.bounds.as_ref();
                let bounds = bounds.and_then(|(low, high)| low.as_int().zip(high.as_int()));
                bounds.is_some_and(|(low, high)| high.abs_diff(low) > array.len() as u64)
            }
            (Kind::Text | Kind::Varchar | Kind::Bpchar, Layout::Text) => true,
            (Kind::Bytea, Layout::Bytes) => true,
            _ => false,
        }
    }
}

/// Builds a column from the rows of `sources` that `picks` names, as (array, row).
pub(crate) fn gather(
    column: &Column,
    sources: Vec<ArrayRef>,
    picks: &[(usize, usize)],
    block_rows: usize,
) -> Result<DraftColumn> {
    let ty = column.ty;
    let with_values = sources
        .iter()
        .filter(|array| array.null_count() < array.len());
    let layouts = with_values.map(|array| Layout::from(array.data_type(), ty));
    let layout = column::common_layout(ty, layouts.collect::<Result<Vec<_>>>()?.into_iter());
    let sources = sources
        .into_iter()
        .map(|array| column::plain(&column::convert(array, ty, layout)?));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    let sources: Vec<&dyn Array> = sources.iter().map(AsRef::as_ref).collect();
    let chunks = picks.chunks(block_rows).map(|picks| {
        let array = interleave(&sources, picks)?;
        // Views would keep all of the sources' bytes alive.
        let array: ArrayRef = match array.data_type() {
            DataType::Utf8View => Arc::new(array.as_string_view().gc()),
            DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
            _ => array,
        };
        Chunk::narrowed(array, ty)
    });
    DraftColumn::new(column, chunks.collect::<Result<_>>()?)
}

impl<'a> Draft<'a> {
    pub fn from_run(table: &'a Table, run: &Run, block_rows: usize) -> Result<Self> {
        let columns: Vec<_> = table.columns.iter().collect();
        let decoded = columns.iter().zip(run.decode(&columns, block_rows)?);
        let columns = decoded.map(|(column, chunks)| DraftColumn::new(column, chunks));
        Ok(Self {
            table,
            index: run.index.clone(),
            columns: columns.collect::<Result<_>>()?,
            block_rows,
            row_bytes: run.bytes(),
        })
    }

    /// Writes and syncs the file. Returns the segment, and its whole key index.
    pub fn write(mut self, files: &Arc<Files>) -> Result<(Segment, KeyBlock)> {
        let sorted_by_key = !self.apply_order_by()?;
        let (contents, metadata) = self.encode().map_err(Error::internal)?;
        let id = files.next_id.fetch_add(1, Ordering::Relaxed);
        let path = files.path(id);
        let written = files.disk.create(&path).and_then(|file| {
            file.write_at(0, &contents)?;
            file.sync()?;
            files.disk.sync_directory(&files.directory)
        });
        if let Err(error) = written {
            // If this fails too, the next start removes the file.
            files.disk.remove(&path).ok();
            return Err(error.into());
        }

        // New rows are the likeliest to be read next.
        for (index, column) in self.columns.iter().enumerate() {
            for (block, chunk) in column.chunks.iter().enumerate() {
                let field = INDEX_FIELDS + index;
                files.arrays.offer(
                    ChunkId {
                        tenant: files.tenant,
                        segment: id,
                        block,
                        field,
                    },
                    &chunk.array,
                );
            }
        }
        let description = self.describe(sorted_by_key, &contents, &metadata);
        Ok((
            Segment::new(files.clone(), id, description, true),
            self.index,
        ))
    }

    fn key_blocks(&self) -> impl Iterator<Item = KeyBlock> {
        let blocks = column::morsel_ranges(self.index.len(), self.block_rows);
        blocks.map(|block| self.index.slice(block.start, block.len()))
    }

    /// Returns whether any row moved.
    fn apply_order_by(&mut self) -> Result<bool> {
        let order = self.rows_in_order()?;
        if order.is_sorted() {
            return Ok(false);
        }
        let mut positions = vec![0; order.len()];
        for (position, &row) in order.iter().enumerate() {
            positions[row] = position as u32;
        }
        self.index.positions = positions.into();
        let block_rows = self.block_rows;
        let picks: Vec<_> = order
            .iter()
            .map(|row| (row / block_rows, row % block_rows))
            .collect();
        for (draft, column) in self.columns.iter_mut().zip(&self.table.columns) {
            let sources = draft.chunks.drain(..).map(|chunk| chunk.array).collect();
            *draft = gather(column, sources, &picks, block_rows)?;
        }
        Ok(true)
    }

    /// The rows in the order that the table asks for, or nothing if it asks for none.
    fn rows_in_order(&self) -> Result<Vec<usize>> {
        let columns = &self.table.columns;
        let order_by = self.table.options.order_by.iter();
        let order_by: Vec<_> = order_by
            .filter_map(|id| columns.iter().position(|column| column.id == *id))
            .collect();
        let mut sort_keys = Entries::new();
        let mut sort_key = Vec::new();
        for (block, keys) in self
            .key_blocks()
            .enumerate()
            .filter(|_| !order_by.is_empty())
        {
            let readers = order_by
                .iter()
                .map(|&index| {
                    Reader::new(&self.columns[index].chunks[block].array, columns[index].ty)
                })
                .collect::<Result<Vec<_>>>()?;
            for row in 0..keys.len() {
                sort_key.clear();
                for reader in &readers {
                    key::encode(&reader.value(row)?, KeyOrder::ASCENDING, &mut sort_key);
                }
                sort_keys.push(&sort_key, &[]);
            }
        }
        let mut order: Vec<_> = (0..sort_keys.len()).collect();
        order.sort_by_key(|&row| sort_keys.key(row));
        Ok(order)
    }

    fn encode(&self) -> Result<(Vec<u8>, ParquetMetaData), Box<dyn std::error::Error>> {
        let mut fields = vec![
            Field::new("key", DataType::LargeBinary, false),
            Field::new("created", DataType::UInt64, false),
            Field::new("position", DataType::UInt32, false),
        ];
        for (draft, column) in self.columns.iter().zip(&self.table.columns) {
            let nullable = draft.chunks.iter().any(|chunk| chunk.summary.has_nulls);
            fields.push(Field::new(
                format!("c{}", column.id),
                draft.layout.data_type(),
                nullable,
            ));
        }
        let properties = self.properties(&fields);
        let schema = Arc::new(Schema::new(fields));
        let mut contents = Vec::new();
        let mut writer = ArrowWriter::try_new(&mut contents, schema.clone(), Some(properties))?;
        for (
            block,
            KeyBlock {
                keys,
                created,
                positions,
            },
        ) in self.key_blocks().enumerate()
        {
            let mut arrays: Vec<ArrayRef> =
                vec![Arc::new(keys), Arc::new(created), Arc::new(positions)];
            for column in &self.columns {
                arrays.push(column::plain(&column.chunks[block].array)?);
            }
            writer.write(&RecordBatch::try_new(schema.clone(), arrays)?)?;
            writer.flush()?;
        }
        let metadata = writer.close()?;
        Ok((contents, metadata))
    }

    fn properties(&self, fields: &[Field]) -> WriterProperties {
        let version = KeyValue::new("albireo.format".to_owned(), FORMAT_VERSION.to_string());
        let mut properties = WriterProperties::builder()
            .set_key_value_metadata(Some(vec![version]))
            .set_compression(match self.table.options.compression {
                Compression::Zstd => basic::Compression::ZSTD(Default::default()),
                Compression::Lz4 => basic::Compression::LZ4_RAW,
                Compression::Snappy => basic::Compression::SNAPPY,
                Compression::Gzip => basic::Compression::GZIP(Default::default()),
                Compression::None => basic::Compression::UNCOMPRESSED,
            })
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(true)
            .set_data_page_row_count_limit(self.block_rows)
            .set_column_encoding("key".into(), Encoding::DELTA_BYTE_ARRAY);
        let path = |field: &Field| ColumnPath::from(field.name().as_str());
        for field in &fields[CREATED_FIELD..] {
            if field.data_type().is_integer()
                || matches!(field.data_type(), DataType::Decimal64(..))
            {
                properties =
                    properties.set_column_encoding(path(field), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let columns = self.columns.iter().zip(&self.table.columns);
        for ((draft, column), field) in columns.zip(&fields[INDEX_FIELDS..]) {
            if draft.is_repetitive() {
                properties = properties.set_column_dictionary_enabled(path(field), true);
            }
            if draft.deserves_bloom(column) {
                let rows = self.block_rows.min(self.index.len());
                properties = properties
                    .set_column_bloom_filter_fpp(path(field), BLOOM_FALSE_POSITIVES)
                    .set_column_bloom_filter_max_ndv(path(field), rows as u64);
            }
        }
        properties.build()
    }

    fn describe(
        &self,
        sorted_by_key: bool,
        contents: &[u8],
        metadata: &ParquetMetaData,
    ) -> Description {
        let extent = |(offset, length): (u64, u64)| {
            let checksum = crc32fast::hash(&contents[offset as usize..][..length as usize]);
            Extent {
                offset,
                length,
                checksum,
            }
        };
        let stored_chunk = |chunk: &ColumnChunkMetaData| {
            let bloom = chunk.bloom_filter_offset().zip(chunk.bloom_filter_length());
            StoredChunk {
                pages: extent(chunk.byte_range()),
                bloom: bloom.map(|(offset, length)| extent((offset as u64, length as u64))),
            }
        };
        let chunks = (0..INDEX_FIELDS + self.columns.len()).map(|field| {
            metadata
                .row_groups()
                .iter()
                .map(|group| stored_chunk(group.column(field)))
                .collect()
        });
        let columns = self
            .columns
            .iter()
            .zip(&self.table.columns)
            .map(|(draft, column)| {
                let mut sketch = Sketch::default();
                for chunk in &draft.chunks {
                    sketch.add_array(&chunk.array);
                }
                let summaries = draft
                    .chunks
                    .iter()
                    .map(|chunk| chunk.summary.clone())
                    .collect();
                StoredColumn {
                    id: column.id,
                    layout: draft.layout,
                    sketch,
                    summaries,
                }
            });
        // A Parquet file ends with its metadata, the metadata's length, and a magic number.
        let mut ending = &contents[contents.len() - FOOTER_SIZE..];
        let footer_length = u64::from(ending.get_u32_le()) + FOOTER_SIZE as u64;
        Description {
            rows: self.index.len(),
            block_rows: self.block_rows,
            row_bytes: self.row_bytes,
            width: self.table.width.into(),
            sorted_by_key,
            key_spans: self.key_blocks().map(|block| block.span()).collect(),
            columns: columns.collect(),
            chunks: chunks.collect(),
            footer: extent((contents.len() as u64 - footer_length, footer_length)),
        }
    }
}
