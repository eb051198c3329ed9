//! The receiving end of an exchange.

use std::collections::VecDeque;
use std::sync::Arc;

use albireo_rpc::Network;
use albireo_types::{Error, MemoryBudget, NodeId, Reservation, Result};
use arrow::array::RecordBatch;
use datafusion_common::DataFusionError;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt};
use tokio::sync::Mutex;

use super::frame::{Frame, Message};
use crate::data::{Chunk, Shape};
use crate::distributed::fragment::Input;
use crate::distributed::lost;
use crate::distributed::run::{Demand, RunId};
use crate::kernel::{Compiled, Kernel};
use crate::lower::{ColumnKeys, Received};
use crate::operator::{Producer, from_datafusion, produce};

/// A join's keys travel on the link that Raft uses too, and a larger set would rule out little anyway.
const MOST_KEY_BYTES: usize = 256 << 10;
const MOST_KEYS: u32 = 1 << 17;

type Batches = BoxStream<'static, datafusion_common::Result<RecordBatch>>;

/// Waits for the header of each of the input's senders.
pub async fn receive(
    batches: Batches,
    (run, input, task): (RunId, &Input, usize),
    network: &Network,
    memory: &MemoryBudget,
) -> Result<Received> {
    let mut inbox = Inbox {
        batches,
        queued: VecDeque::new(),
        memory: memory.reservation(),
        network: network.clone(),
        senders: input.senders.clone(),
        demand: Some(Demand {
            run,
            stage: input.stage,
            receiver: task,
            keys: None,
        }),
        wanted: Vec::new(),
        received_frames: vec![Some(0); input.senders.len()],
        failure: None,
    };
    let headers = inbox.headers().await?;
    let most_rows = headers.iter().map(|header| header.most_rows);
    let most_rows = most_rows.fold(0, u64::saturating_add);
    let shapes = common_shapes(&headers);
    let conversion = |header: &Header| {
        let columns = header.shapes.iter().zip(&shapes).enumerate();
        let convert = |(position, (from, to)): (usize, (&Shape, &Shape))| match header.most_rows {
            0 => Kernel::Input(position),
            _ => Compiled::input(position, *from).convert(*to).kernel,
        };
        columns.map(convert).collect()
    };
    let conversions: Vec<Vec<Kernel>> = headers.iter().map(conversion).collect();
    let open = move |wanted: ColumnKeys, streams: usize| {
        inbox.wanted = wanted;
        let reader = Reader {
            inbox: Arc::new(Mutex::new(inbox)),
            conversions,
        };
        std::iter::repeat_n(reader, streams).map(produce).collect()
    };
    Ok(Received {
        shapes,
        most_rows,
        open: Box::new(open),
    })
}

struct Header {
    shapes: Vec<Shape>,
    most_rows: u64,
}

/// A sender that has no rows knows no bounds, so it has no say.
fn common_shapes(headers: &[Header]) -> Vec<Shape> {
    let with_rows = headers.iter().filter(|header| header.most_rows > 0);
    let union = |left: Vec<Shape>, right: Vec<Shape>| {
        let columns = left.into_iter().zip(right);
        columns.map(|(left, right)| left.union(right)).collect()
    };
    let shapes = with_rows.map(|header| header.shapes.clone()).reduce(union);
    shapes.unwrap_or_else(|| headers[0].shapes.clone())
}

/// The frames of all senders, which the task's threads take turns to read.
struct Inbox {
    batches: Batches,
    queued: VecDeque<Frame>,
    /// For `queued`.
    memory: Reservation,
    network: Network,
    senders: Vec<NodeId>,
    /// Until it has been sent.
    demand: Option<Demand>,
    wanted: ColumnKeys,
    /// How many frames of rows have come from each sender, until its `End`.
    received_frames: Vec<Option<u64>>,
    /// Kept, so that no thread takes what follows it for the end of the rows.
    failure: Option<Error>,
}

impl Inbox {
    async fn headers(&mut self) -> Result<Vec<Header>> {
        let mut headers: Vec<Option<Header>> = self.senders.iter().map(|_| None).collect();
        // Rows can come first only from a sender that has tired of waiting for our demand.
        let mut early = VecDeque::new();
        let mut early_memory = 0;
        while headers.iter().any(Option::is_none) {
            let frame = self.next_frame().await?.ok_or_else(cut_short)?;
            match (frame.message.clone(), &mut headers[frame.from]) {
                (Message::Header { shapes, most_rows }, header) => {
                    *header = Some(Header { shapes, most_rows });
                }
                (Message::Failure(error), None) => return Err(error),
                _ => {
                    early_memory += frame.bytes();
                    self.memory.resize(early_memory)?;
                    early.push_back(frame);
                }
            }
        }
        early.append(&mut self.queued);
        self.queued = early;
        Ok(headers.into_iter().flatten().collect())
    }

    async fn next_frame(&mut self) -> Result<Option<Frame>> {
        while self.queued.is_empty() {
            match self.batches.next().await {
                Some(batch) => self.queued = Frame::all_in(&batch.map_err(from_library)?)?.into(),
                None => return Ok(None),
            }
        }
        Ok(self.queued.pop_front())
    }

    /// Asks for the rows. As for a scan, the joins above have left their keys by now.
    async fn demand(&mut self) -> Result<()> {
        let Some(mut demand) = self.demand.take() else {
            return Ok(());
        };
        let wanted = self.wanted.drain(..);
        let keys = wanted.filter_map(|(column, slot)| Some((column, slot.get()?.clone())));
        let keys = keys.filter(|(_, keys)| {
            size_of_val(keys.words()) <= MOST_KEY_BYTES && keys.count() <= MOST_KEYS
        });
        demand.keys = Some(keys.collect());
        let senders = self.senders.iter();
        try_join_all(senders.map(|node| self.network.call(*node, &demand).map_err(lost))).await?;
        Ok(())
    }

    async fn next_rows(&mut self) -> Result<Option<Frame>> {
        self.demand().await?;
        loop {
            let is_complete = self.received_frames.iter().all(Option::is_none);
            let frame = match self.next_frame().await {
                // Reading on to the end lets the streams close without a reset.
                _ if is_complete => return Ok(None),
                frame => frame?.ok_or_else(cut_short)?,
            };
            self.memory.shrink(frame.bytes());
            match (&frame.message, &mut self.received_frames[frame.from]) {
                (Message::Rows, Some(frames)) => {
                    *frames += 1;
                    return Ok(Some(frame));
                }
                (Message::End { frames }, received) if *received == Some(*frames) => {
                    *received = None
                }
                (Message::Failure(error), _) => return Err(error.clone()),
                _ => return Err(Error::internal("an exchange has lost or repeated rows")),
            }
        }
    }
}

impl Drop for Inbox {
    /// If the rows were never asked for, their senders need not wait for that.
    fn drop(&mut self) {
        if let Some(refusal) = &self.demand {
            self.senders
                .iter()
                .for_each(|node| self.network.send(*node, refusal));
        }
    }
}

#[derive(Clone)]
struct Reader {
    inbox: Arc<Mutex<Inbox>>,
    /// For each sender, from its layouts to the common ones.
    conversions: Vec<Vec<Kernel>>,
}

impl Producer for Reader {
    async fn produce(&mut self) -> Result<Option<Chunk>> {
        let frame = {
            let mut inbox = self.inbox.lock().await;
            if let Some(failure) = &inbox.failure {
                return Err(failure.clone());
            }
            let next = inbox.next_rows().await;
            next.inspect_err(|failure| inbox.failure = Some(failure.clone()))?
        };
        let convert = |frame: Frame| {
            Kernel::evaluate_all(&mut self.conversions[frame.from], &frame.into_chunk()?)
        };
        frame.map(convert).transpose()
    }
}

fn cut_short() -> Error {
    lost("a task stopped before the end of its rows")
}

/// Our own errors come in frames, so this one is about the transport.
fn from_library(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::ResourcesExhausted(_) => from_datafusion(error),
        cause => lost(cause.message()),
    }
}
