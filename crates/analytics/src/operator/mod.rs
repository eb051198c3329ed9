//! Operators. Each turns the streams of its inputs into its own streams, one for each thread that it
//! can keep busy. Nothing runs until a stream is polled, and no stream gives an empty chunk.

pub mod aggregate;
pub mod join;
pub mod scan;
mod stock;
pub mod top;
pub mod window;

use std::future::{Future, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use albireo_types::Result;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};

pub use stock::{from_datafusion, into_plan, into_streams};

use crate::data::{CHUNK_ROWS, Chunk};

pub type ChunkStream = BoxStream<'static, Result<Chunk>>;

/// Passes each chunk through a copy of `step`.
pub fn map_chunks(
    streams: Vec<ChunkStream>,
    step: impl FnMut(Chunk) -> Result<Chunk> + Clone + Send + 'static,
) -> Vec<ChunkStream> {
    let map = |chunks: ChunkStream| {
        let mut step = step.clone();
        let mapped = chunks.map(move |chunk| step(chunk?));
        mapped.try_filter(|chunk| ready(chunk.rows > 0)).boxed()
    };
    streams.into_iter().map(map).collect()
}

/// An operator's state on one thread.
pub trait Producer: Send + 'static {
    /// Does about a chunk's worth of work. The chunk may be empty.
    fn produce(&mut self) -> impl Future<Output = Result<Option<Chunk>>> + Send;
}

/// How long a task keeps its thread. Only between turns can it be cancelled, or another query run.
const TURN: Duration = Duration::from_millis(2);

pub fn produce<P: Producer>(producer: P) -> ChunkStream {
    let next = |(mut producer, mut turn): (P, Option<Instant>)| async move {
        loop {
            // Yielding at the very start lets an idle thread take a task that woke with this one.
            if turn.is_none_or(|start| start.elapsed() > TURN) {
                tokio::task::yield_now().await;
                turn = Some(Instant::now());
            }
            match producer.produce().await? {
                Some(chunk) if chunk.rows == 0 => {}
                chunk => return Ok(chunk.map(|chunk| (chunk, (producer, turn)))),
            }
        }
    };
    stream::try_unfold((producer, None), next).boxed()
}

/// One stream for each of `openers`, opened when the work that all of them wait for is done.
pub fn after<T, Open>(
    work: impl Future<Output = Result<T>> + Send + 'static,
    openers: impl Iterator<Item = Open>,
) -> Vec<ChunkStream>
where
    T: Send + Sync + 'static,
    Open: FnOnce(Arc<T>) -> ChunkStream + Send + 'static,
{
    let work = work.map_ok(Arc::new).boxed().shared();
    openers
        .map(|open| work.clone().map_ok(open).try_flatten_stream().boxed())
        .collect()
}

/// Shares out the rows of one large chunk among `count` streams. `Guard` lives as long as they do.
pub fn share_out<Guard: Send + Sync + 'static>(
    work: impl Future<Output = Result<(Chunk, Guard)>> + Send + 'static,
    count: usize,
) -> Vec<ChunkStream> {
    struct Pieces<Guard> {
        whole: Arc<(Chunk, Guard)>,
        next_row: Arc<AtomicUsize>,
    }

    impl<Guard: Send + Sync + 'static> Producer for Pieces<Guard> {
        async fn produce(&mut self) -> Result<Option<Chunk>> {
            let start = self.next_row.fetch_add(CHUNK_ROWS, Ordering::Relaxed);
            let whole = &self.whole.0;
            Ok((start < whole.rows).then(|| whole.piece(start)))
        }
    }

    let next_rows = std::iter::repeat_n(Arc::new(AtomicUsize::new(0)), count);
    after(
        work,
        next_rows.map(|next_row| move |whole| produce(Pieces { whole, next_row })),
    )
}
