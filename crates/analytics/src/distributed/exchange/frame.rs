//! Our messages, as batches of one row.

use std::sync::{Arc, LazyLock};

use albireo_types::{Error, Result};
use arrow::array::{
    ArrayRef, AsArray, BinaryArray, LargeBinaryArray, RecordBatch, UInt32Array, new_null_array,
};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::Column;
use datafusion_physical_plan::metrics::Time;
use datafusion_physical_plan::repartition::BatchPartitioner;
use serde::{Deserialize, Serialize};

use crate::data::{Chunk, Shape};
use crate::operator::from_datafusion;

/// Roughly what a frame takes besides its rows.
const ENVELOPE_BYTES: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub enum Message {
    Header { shapes: Vec<Shape>, most_rows: u64 },
    Rows,
    End { frames: u64 },
    Failure(Error),
}

pub struct Frame {
    /// The sender's task.
    pub from: usize,
    pub message: Message,
    /// In Arrow's IPC format. Empty unless the message is `Rows`.
    pub rows: Buffer,
}

pub fn frame_schema() -> SchemaRef {
    static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
        Arc::new(Schema::new(vec![
            Field::new("address", DataType::UInt32, false),
            Field::new("message", DataType::Binary, true),
            Field::new("rows", DataType::LargeBinary, true),
        ]))
    });
    SCHEMA.clone()
}

/// What the library's shuffle hashes.
pub fn address_column() -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new("address", 0))
}

/// For each of a shuffle's receivers, an address that the library sends there.
///
/// We choose each row's receiver ourselves, since equal values may have different layouts in different tasks.
pub fn addresses(receivers: usize) -> Result<Vec<u32>> {
    let columns = vec![address_column()];
    let mut partitioner = BatchPartitioner::new_hash_partitioner(columns, receivers, Time::new())
        .map_err(from_datafusion)?;
    let mut found = vec![None; receivers];
    let tries = 8 * receivers;
    for first in (0..u32::MAX / 2).step_by(tries) {
        let columns: Vec<ArrayRef> = vec![
            Arc::new(UInt32Array::from_iter_values(first..first + tries as u32)),
            new_null_array(&DataType::Binary, tries),
            new_null_array(&DataType::LargeBinary, tries),
        ];
        let note = |receiver: usize, batch: RecordBatch| {
            found[receiver] = Some(batch.column(0).as_primitive::<UInt32Type>().value(0));
            Ok(())
        };
        let batch = RecordBatch::try_new(frame_schema(), columns)?;
        partitioner
            .partition(batch, note)
            .map_err(from_datafusion)?;
        if let Some(addresses) = found.iter().copied().collect() {
            return Ok(addresses);
        }
    }
    Err(Error::internal("a shuffle cannot reach all its receivers"))
}

impl Frame {
    pub fn new(from: usize, message: Message) -> Self {
        Self {
            from,
            message,
            rows: Buffer::default(),
        }
    }

    pub fn of_rows(from: usize, rows: &RecordBatch) -> Result<Self> {
        let bytes = Vec::with_capacity(rows.get_array_memory_size() + 1024);
        let mut writer = StreamWriter::try_new(bytes, rows.schema_ref())?;
        writer.write(rows)?;
        Ok(Self {
            rows: writer.into_inner()?.into(),
            ..Self::new(from, Message::Rows)
        })
    }

    pub fn bytes(&self) -> usize {
        ENVELOPE_BYTES + self.rows.len()
    }

    pub fn into_chunk(mut self) -> Result<Chunk> {
        let batch = StreamDecoder::new().decode(&mut self.rows)?;
        let batch = batch.ok_or_else(|| Error::internal("a frame has lost its rows"))?;
        Ok(batch.into())
    }

    pub fn into_batch(self, address: u32) -> Result<RecordBatch> {
        let message = postcard::to_stdvec(&(self.from, self.message)).map_err(Error::internal)?;
        let offsets = OffsetBuffer::from_lengths([self.rows.len()]);
        let columns: Vec<ArrayRef> = vec![
            Arc::new(UInt32Array::from(vec![address])),
            Arc::new(BinaryArray::from_vec(vec![&message])),
            Arc::new(LargeBinaryArray::try_new(offsets, self.rows, None)?),
        ];
        Ok(RecordBatch::try_new(frame_schema(), columns)?)
    }

    /// The library may have put several frames together.
    pub fn all_in(batch: &RecordBatch) -> Result<Vec<Self>> {
        let messages = batch.column(1).as_binary::<i32>();
        let rows = batch.column(2).as_binary::<i64>();
        let frame = |row: usize| {
            let (from, message) =
                postcard::from_bytes(messages.value(row)).map_err(Error::internal)?;
            let (start, length) = (rows.value_offsets()[row], rows.value_length(row));
            Ok(Self {
                from,
                message,
                rows: rows
                    .values()
                    .slice_with_length(start as usize, length as usize),
            })
        };
        (0..batch.num_rows()).map(frame).collect()
    }
}
