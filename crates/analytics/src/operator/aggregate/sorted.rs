//! Aggregates streams in which the rows of a group are adjacent, holding only a few groups at a time.

use std::sync::Arc;

use albireo_types::Result;
use futures::TryStreamExt;

use super::{AggregateSpec, Kernels, Partial};
use crate::data::Chunk;
use crate::operator::{ChunkStream, Producer, produce};

/// `columns` of the input change exactly where the group does.
pub fn aggregate_sorted(
    mut spec: AggregateSpec,
    columns: Vec<usize>,
    inputs: Vec<ChunkStream>,
) -> Vec<ChunkStream> {
    // Each table sees about a chunk, so no large array pays.
    spec.rows = 0.0;
    let spec = Arc::new(spec);
    let open = |input| {
        produce(Sorted {
            input,
            columns: columns.clone(),
            kernels: spec.kernels.clone(),
            open: Some(Partial::new(spec.clone())),
        })
    };
    inputs.into_iter().map(open).collect()
}

struct Sorted {
    input: ChunkStream,
    columns: Vec<usize>,
    kernels: Kernels,
    /// Groups of which the last may go on. `None` once the input has ended.
    open: Option<Partial>,
}

impl Producer for Sorted {
    async fn produce(&mut self) -> Result<Option<Chunk>> {
        let Some(mut open) = self.open.take() else {
            return Ok(None);
        };
        let Some(chunk) = self.input.try_next().await? else {
            return Ok(Some(open.finish()?.0));
        };
        let last_start = chunk.runs(&self.columns)?.last().map_or(0, |run| run.start);
        let mut finished = Chunk::empty();
        if last_start > 0 {
            open.add(chunk.slice(0, last_start), &mut self.kernels)?;
            let next = Partial::new(open.spec.clone());
            finished = std::mem::replace(&mut open, next).finish()?.0;
        }
        open.add(
            chunk.slice(last_start, chunk.rows - last_start),
            &mut self.kernels,
        )?;
        self.open = Some(open);
        Ok(Some(finished))
    }
}
