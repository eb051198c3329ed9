//! The two directions between our streams and DataFusion's plans.

use std::fmt;
use std::future::ready;
use std::sync::Arc;

use albireo_types::{Error, Result, SqlState};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion_common::DataFusionError;
use datafusion_execution::{SendableRecordBatchStream, TaskContext};
use datafusion_physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion_physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::ChunkStream;
use crate::data::Chunk;

/// A leaf with one partition for each stream. It can run once.
pub fn into_plan(streams: Vec<ChunkStream>, schema: SchemaRef) -> Result<Arc<dyn ExecutionPlan>> {
    let partitions = streams.into_iter().map(|chunks| {
        let partition = Partition {
            chunks: Mutex::new(Some(chunks)),
            schema: schema.clone(),
        };
        Arc::new(partition) as Arc<dyn PartitionStream>
    });
    let plan =
        StreamingTableExec::try_new(schema.clone(), partitions.collect(), None, [], false, None);
    Ok(Arc::new(plan.map_err(from_datafusion)?))
}

pub fn into_streams(plan: Arc<dyn ExecutionPlan>, context: &Arc<TaskContext>) -> Vec<ChunkStream> {
    let open = |partition| {
        let (plan, context) = (plan.clone(), context.clone());
        // Some operators spawn tasks in `execute`, so it has to be called on an analytic thread.
        let batches = stream::once(async move { plan.execute(partition, context) }).try_flatten();
        let chunks = batches.map_ok(Chunk::from).map_err(from_datafusion);
        chunks.try_filter(|chunk| ready(chunk.rows > 0)).boxed()
    };
    (0..plan.output_partitioning().partition_count())
        .map(open)
        .collect()
}

pub fn from_datafusion(error: DataFusionError) -> Error {
    Error::find_in(&error).unwrap_or_else(|| match error.find_root() {
        DataFusionError::ResourcesExhausted(detail) => {
            Error::new(SqlState::OUT_OF_MEMORY, "out of memory").with_detail(detail)
        }
        DataFusionError::IoError(cause) => {
            std::io::Error::new(cause.kind(), cause.to_string()).into()
        }
        _ => Error::internal(&error),
    })
}

struct Partition {
    chunks: Mutex<Option<ChunkStream>>,
    schema: SchemaRef,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let chunks = self.chunks.lock().take().unwrap_or_else(|| {
            stream::once(ready(Err(Error::internal("a lowered plan ran twice")))).boxed()
        });
        let schema = self.schema.clone();
        let batches = chunks.map(move |chunk| {
            chunk
                .and_then(|chunk| export(&chunk, &schema))
                .map_err(|error| DataFusionError::External(Box::new(error)))
        });
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

/// Copies the rows, since DataFusion charges a slice for the whole of the array behind it.
fn export(chunk: &Chunk, schema: &SchemaRef) -> Result<RecordBatch> {
    chunk
        .select(&(0..chunk.rows as u32).collect())
        .compact()?
        .to_batch(schema)
}

impl fmt::Debug for Partition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Partition").finish_non_exhaustive()
    }
}
