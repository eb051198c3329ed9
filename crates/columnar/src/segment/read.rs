//! Reads checksummed pieces of a segment file.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_types::{Error, Kind, Result, Type, Value};
use arrow::array::{ArrayRef, AsArray};
use bytes::{Buf, Bytes};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::bloom_filter::Sbbf;
use parquet::errors::ParquetError;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::reader::{ChunkReader, Length};

use super::{CREATED_FIELD, Extent, INDEX_FIELDS, KEY_FIELD, POSITION_FIELD, Segment};
use crate::column;
use crate::part::KeyBlock;

impl Segment {
    /// `column` is an index into the description's columns.
    pub fn column(&self, block: usize, column: usize) -> Result<ArrayRef> {
        self.cached(block, INDEX_FIELDS + column)
    }

    /// Reads around the cache, for a segment that is about to be replaced.
    pub fn column_once(&self, block: usize, column: usize) -> Result<ArrayRef> {
        self.decode(block, INDEX_FIELDS + column)
    }

    pub fn key_block(&self, block: usize) -> Result<KeyBlock> {
        Ok(KeyBlock {
            keys: self.cached(block, KEY_FIELD)?.as_binary().clone(),
            created: self.cached(block, CREATED_FIELD)?.as_primitive().clone(),
            positions: self.cached(block, POSITION_FIELD)?.as_primitive().clone(),
        })
    }

    /// False only if the block's bloom filter shows that it has none of `values`.
    pub fn may_contain(&self, block: usize, column: usize, ty: Type, values: &[Value]) -> bool {
        let field = INDEX_FIELDS + column;
        let Some(extent) = self.description.chunks[field][block].bloom else {
            return true;
        };
        let bloom = self
            .files
            .blooms
            .get_or_load(self.chunk_id(block, field), || {
                let bloom = Sbbf::from_bytes(&self.read(extent)?);
                Ok(Arc::new(bloom.map_err(|error| self.damage(error))?))
            });
        // A damaged filter has scheduled a rebuild, and this scan can do without it.
        let Ok(bloom) = bloom else {
            return true;
        };
        values.iter().any(|value| match (ty.kind, value) {
            (Kind::Int4, Value::Int(value)) => {
                i32::try_from(*value).is_ok_and(|value| bloom.check(&value))
            }
            (Kind::Int8, Value::Int(value)) => bloom.check(value),
            (Kind::Text | Kind::Varchar, Value::Text(text)) => bloom.check(text.as_str()),
            (Kind::Bpchar, Value::Bpchar(text)) => bloom.check(text.trim_end_matches(' ')),
            (Kind::Bytea, Value::Bytea(bytes)) => bloom.check(bytes.as_slice()),
            _ => true,
        })
    }

    /// Checks a column of a file that an earlier process wrote, so that damage shows before a scan
    /// hands out any rows.
    pub fn verify(&self, column: usize) -> Result<()> {
        if !self.verified[column].load(Ordering::Relaxed) {
            self.footer()?;
            for chunk in &self.description.chunks[INDEX_FIELDS + column] {
                self.read(chunk.pages)?;
            }
            self.verified[column].store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    fn cached(&self, block: usize, field: usize) -> Result<ArrayRef> {
        let load = || column::compact(self.decode(block, field)?);
        self.files
            .arrays
            .get_or_load(self.chunk_id(block, field), load)
    }

    fn decode(&self, block: usize, field: usize) -> Result<ArrayRef> {
        let extent = self.description.chunks[field][block].pages;
        let window = Window {
            offset: extent.offset,
            bytes: self.read(extent)?,
        };
        let footer = self.footer()?.clone();
        let projection = ProjectionMask::leaves(footer.parquet_schema(), [field]);
        let batch = ParquetRecordBatchReaderBuilder::new_with_metadata(window, footer)
            .with_row_groups(vec![block])
            .with_projection(projection)
            .with_batch_size(self.description.block_rows)
            .build()
            .map_err(|error| self.damage(error))?
            .next()
            .ok_or_else(|| self.damage("a row group is empty"))?
            .map_err(|error| self.damage(error))?;
        Ok(batch.column(0).clone())
    }

    fn footer(&self) -> Result<&ArrowReaderMetadata> {
        if let Some(footer) = self.footer.get() {
            return Ok(footer);
        }
        let bytes = self.read(self.description.footer)?;
        let footer = ParquetMetaDataReader::decode_metadata(&bytes[..bytes.len() - FOOTER_SIZE])
            .and_then(|parsed| {
                ArrowReaderMetadata::try_new(parsed.into(), ArrowReaderOptions::new())
            })
            .map_err(|error| self.damage(error))?;
        Ok(self.footer.get_or_init(|| footer))
    }

    fn read(&self, extent: Extent) -> Result<Bytes> {
        let mut bytes = vec![0; extent.length as usize];
        // Opened for each read: a store may have more segments than a process may have open files.
        let file = self.files.disk.open(&self.files.path(self.id));
        file.and_then(|file| file.read_at(extent.offset, &mut bytes))
            .map_err(|error| self.damage(error))?;
        if crc32fast::hash(&bytes) != extent.checksum {
            return Err(self.damage(format_args!("wrong checksum at offset {}", extent.offset)));
        }
        Ok(bytes.into())
    }

    fn damage(&self, cause: impl Display) -> Error {
        self.damaged.store(true, Ordering::Relaxed);
        let path = self.files.path(self.id);
        Error::corrupted(format_args!(
            "could not read segment \"{}\": {cause}",
            path.display()
        ))
        .with_hint("The column copy is being rebuilt from the rows. Run the statement again.")
    }
}

/// The part of a file that one column chunk takes.
struct Window {
    offset: u64,
    bytes: Bytes,
}

impl Length for Window {
    fn len(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl ChunkReader for Window {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(self
            .get_bytes(start, self.len().saturating_sub(start) as usize)?
            .reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let outside = || ParquetError::EOF("a read outside its column chunk".to_owned());
        self.bytes
            .get_bytes(start.checked_sub(self.offset).ok_or_else(outside)?, length)
    }
}
