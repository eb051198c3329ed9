//! The sending end of an exchange.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_sql::explain::TaskActuals;
use albireo_types::{Error, MemoryBudget, Result};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::TryStreamExt;
use tokio::sync::mpsc;

use super::frame::{Frame, Message, addresses};
use super::hash::partition;
use crate::data::{CHUNK_ROWS, Chunk, Shape};
use crate::distributed::fragment::{Exchange, Fragment, Output};
use crate::distributed::lost;
use crate::distributed::run::Run;
use crate::kernel::{Compiled, Kernel};
use crate::lower::Stage;
use crate::operator::ChunkStream;
use crate::runtime::in_parallel;

/// Rows are held back until a frame has a chunk's worth, or this many bytes.
const FRAME_BYTES: usize = 256 << 10;

pub struct Sender {
    run: Arc<Run>,
    stage: usize,
    task: usize,
    receivers: usize,
    lanes: Vec<Lane>,
    frames: mpsc::Sender<RecordBatch>,
    memory: MemoryBudget,
}

/// Receivers that get the same frames: one of a shuffle's, or else all.
struct Lane {
    address: u32,
    /// How many of them are on other nodes.
    remote: usize,
    /// Of rows, so far.
    frames: AtomicU64,
}

/// The layout of the rows to send, and what picks their lanes.
#[derive(Clone)]
struct Cargo {
    shapes: Vec<Shape>,
    schema: SchemaRef,
    keys: Vec<Compiled>,
}

/// The rows that one thread has for one lane.
#[derive(Default)]
struct Pending {
    chunks: Vec<Chunk>,
    rows: usize,
    bytes: usize,
}

impl Sender {
    pub fn new(
        run: Arc<Run>,
        (fragment, output): (&Fragment, &Output),
        task: usize,
        frames: mpsc::Sender<RecordBatch>,
        memory: MemoryBudget,
    ) -> Result<Arc<Self>> {
        let lane = |address: u32, receivers: &[_]| Lane {
            address,
            remote: receivers
                .iter()
                .filter(|node| **node != fragment.nodes[task])
                .count(),
            frames: AtomicU64::new(0),
        };
        let lanes = match output.exchange {
            Exchange::Gather | Exchange::Broadcast => vec![lane(0, &output.receivers)],
            Exchange::Shuffle(_) => {
                let addresses = addresses(output.receivers.len())?.into_iter();
                let lanes = addresses.zip(output.receivers.chunks(1));
                lanes
                    .map(|(address, receiver)| lane(address, receiver))
                    .collect()
            }
        };
        Ok(Arc::new(Self {
            run,
            stage: fragment.stage,
            task,
            receivers: output.receivers.len(),
            lanes,
            frames,
            memory,
        }))
    }

    /// Announces the stage's output, waits until it is asked for, and sends it.
    pub async fn send(self: &Arc<Self>, stage: Stage) -> Result<()> {
        let cargo = Cargo {
            shapes: stage.relation.shapes(),
            schema: stage.relation.schema(),
            keys: stage.keys,
        };
        let header = Message::Header {
            shapes: cargo.shapes.clone(),
            most_rows: stage.relation.most_rows,
        };
        self.tell_all(|_| header.clone()).await?;
        let demands = self.run.demands_on(self.stage, self.receivers).await;
        if demands.is_wanted() {
            for (column, slot) in &stage.wanted {
                if let Some(keys) = demands.keys_of(*column) {
                    slot.get_or_init(|| keys);
                }
            }
            let streams = stage.relation.streams.into_iter();
            let jobs = streams.map(|chunks| self.clone().send_rows(chunks, cargo.clone()));
            in_parallel(jobs.collect()).await?;
        }
        self.tell_all(|lane| Message::End {
            frames: lane.frames.load(Ordering::Relaxed),
        })
        .await
    }

    pub async fn fail(&self, error: Error) {
        // If this fails too, the receivers miss an `End`.
        self.tell_all(|_| Message::Failure(error.clone()))
            .await
            .ok();
    }

    async fn send_rows(self: Arc<Self>, mut chunks: ChunkStream, cargo: Cargo) -> Result<()> {
        let keys = cargo.keys.iter().map(|key| (key.kernel.clone(), key.shape));
        let (mut keys, key_shapes): (Vec<Kernel>, Vec<Shape>) = keys.unzip();
        let mut pending: Vec<Pending> = self.lanes.iter().map(|_| Pending::default()).collect();
        let mut memory = self.memory.reservation();
        while let Some(chunk) = chunks.try_next().await? {
            let parts = if self.lanes.len() == 1 {
                vec![chunk]
            } else {
                let keys = Kernel::evaluate_all(&mut keys, &chunk)?;
                let rows = partition(&keys, &key_shapes, self.lanes.len())?;
                rows.iter().map(|rows| chunk.select(rows)).collect()
            };
            for ((lane, pending), part) in self.lanes.iter().zip(&mut pending).zip(parts) {
                if pending.rows + part.rows > CHUNK_ROWS || pending.bytes >= FRAME_BYTES {
                    self.flush(lane, pending, &cargo).await?;
                }
                pending.push(part.compact()?);
            }
            // The library's queues charge the budget without asking, so this is also what stops them.
            memory.resize(0)?;
            memory.grow(1 + pending.iter().map(|lane| lane.bytes).sum::<usize>())?;
        }
        for (lane, pending) in self.lanes.iter().zip(&mut pending) {
            self.flush(lane, pending, &cargo).await?;
        }
        Ok(())
    }

    async fn flush(&self, lane: &Lane, pending: &mut Pending, cargo: &Cargo) -> Result<()> {
        let Pending { chunks, rows, .. } = std::mem::take(pending);
        if rows == 0 {
            return Ok(());
        }
        let batch = Chunk::concatenate(&chunks, &cargo.shapes)?.to_batch(&cargo.schema)?;
        lane.frames.fetch_add(1, Ordering::Relaxed);
        self.post(lane, Frame::of_rows(self.task, &batch)?, rows)
            .await
    }

    async fn tell_all(&self, message: impl Fn(&Lane) -> Message) -> Result<()> {
        for lane in &self.lanes {
            self.post(lane, Frame::new(self.task, message(lane)), 0)
                .await?;
        }
        Ok(())
    }

    async fn post(&self, lane: &Lane, frame: Frame, rows: usize) -> Result<()> {
        let sent = TaskActuals {
            scanned_rows: 0,
            sent_rows: rows as u64,
            network_bytes: (frame.bytes() * lane.remote) as u64,
        };
        self.run.tally.count(self.stage, sent);
        let sending = self.frames.send(frame.into_batch(lane.address)?);
        sending
            .await
            .map_err(|_| lost("a task's receivers are gone"))
    }
}

impl Pending {
    fn push(&mut self, chunk: Chunk) {
        if chunk.rows > 0 {
            self.rows += chunk.rows;
            self.bytes += chunk.bytes();
            self.chunks.push(chunk);
        }
    }
}
