//! The threads that queries run on, and the memory that DataFusion's operators may use.

use std::fmt;
use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use albireo_engine::analytic::BatchStream;
use albireo_types::{Error, MemoryBudget, Reservation, Result};
use arrow::datatypes::SchemaRef;
use datafusion_common::DataFusionError;
use datafusion_execution::TaskContext;
use datafusion_execution::config::SessionConfig;
use datafusion_execution::memory_pool::{MemoryPool, MemoryReservation};
use datafusion_execution::runtime_env::RuntimeEnvBuilder;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::data::CHUNK_ROWS;
use crate::operator::{ChunkStream, from_datafusion};

/// Streams nest as deeply as plans do. Only the part that is used takes memory.
const STACK_BYTES: usize = 256 << 20;

/// Up to this many bytes are sorted in one go. That is much faster than merging sorted batches, but
/// cannot be interrupted.
const LARGEST_SINGLE_SORT: usize = 128 << 20;

/// Left to itself, a merge opens spill files until the pool is full, and starves the other threads' merges.
const MERGED_FILES: usize = 6;

pub struct Runtime {
    /// Present until it is dropped.
    owner: Option<tokio::runtime::Runtime>,
    pub handle: tokio::runtime::Handle,
    pub threads: usize,
    pub context: Arc<TaskContext>,
}

impl Runtime {
    pub fn start(threads: usize, memory: MemoryBudget, spill_directory: &Path) -> Result<Self> {
        let owner = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("analytics")
            .thread_stack_size(STACK_BYTES)
            .on_thread_start(albireo_columnar::lower_thread_priority)
            .enable_time()
            .build()?;
        // Half is left for the operators that cannot spill.
        let limit = memory.limit() / 2;
        let pool = BudgetPool {
            charged: Mutex::new(memory.reservation()),
            limit,
            allowance: limit / threads / 8,
        };
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(pool))
            .with_temp_file_path(spill_directory)
            .with_max_spill_merge_fan_in(MERGED_FILES);
        let mut config = SessionConfig::new().with_batch_size(CHUNK_ROWS);
        let options = &mut config.options_mut().execution;
        options.sort_spill_reservation_bytes = options
            .sort_spill_reservation_bytes
            .min(limit / threads / 64);
        options.sort_in_place_threshold_bytes = LARGEST_SINGLE_SORT.min(limit / threads / 8);
        let context = TaskContext::default()
            .with_session_config(config)
            .with_runtime(environment.build_arc().map_err(from_datafusion)?);
        Ok(Self {
            handle: owner.handle().clone(),
            owner: Some(owner),
            threads,
            context: Arc::new(context),
        })
    }

    /// Runs each stream as a task, a little ahead of the reader, for as long as the result lives.
    pub fn run(&self, schema: SchemaRef, streams: Vec<ChunkStream>) -> BatchStream {
        let (sender, receiver) = mpsc::channel(streams.len().max(2));
        let mut tasks = JoinSet::new();
        for mut chunks in streams {
            let (sender, schema) = (sender.clone(), schema.clone());
            let send_all = async move {
                let batches = async {
                    while let Some(chunk) = chunks.try_next().await? {
                        if sender.send(chunk.to_batch(&schema)).await.is_err() {
                            break;
                        }
                    }
                    Ok(())
                };
                if let Err(error) = without_panic(batches).await {
                    sender.send(Err(error)).await.ok();
                }
            };
            tasks.spawn_on(send_all, &self.handle);
        }
        let next = |(mut receiver, mut tasks): (mpsc::Receiver<_>, JoinSet<()>)| async move {
            if let Some(batch) = receiver.recv().await {
                return Ok(Some((batch?, (receiver, tasks))));
            }
            // Tasks that were cut short by a shutdown must not pass for a complete result.
            while let Some(outcome) = tasks.join_next().await {
                outcome.map_err(Error::internal)?;
            }
            Ok(None)
        };
        stream::try_unfold((receiver, tasks), next).boxed()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // A plain drop would block, which Tokio forbids inside another runtime.
        if let Some(owner) = self.owner.take() {
            owner.shutdown_background();
        }
    }
}

pub async fn without_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let message = text
                .or(panic.downcast_ref::<&str>().copied())
                .unwrap_or("no message");
            Err(Error::internal(format!(
                "an analytic operator failed: {message}"
            )))
        })
}

/// Runs the jobs as tasks and gives their results in order. An error or a drop stops them all.
pub async fn in_parallel<T, Job>(jobs: Vec<Job>) -> Result<Vec<T>>
where
    T: Send + 'static,
    Job: Future<Output = Result<T>> + Send + 'static,
{
    let mut results = Vec::with_capacity(jobs.len());
    let mut tasks = JoinSet::new();
    let alone = jobs.len() == 1;
    for (position, job) in jobs.into_iter().enumerate() {
        if alone {
            return Ok(vec![job.await?]);
        }
        tasks.spawn(without_panic(job).map(move |result| (position, result)));
    }
    while let Some(outcome) = tasks.join_next().await {
        let (position, result) = outcome.map_err(Error::internal)?;
        results.push((position, result?));
    }
    results.sort_by_key(|(position, _)| *position);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// Charges DataFusion's memory to the node's budget. A refusal makes a sort spill.
#[derive(Debug)]
struct BudgetPool {
    charged: Mutex<Reservation>,
    limit: usize,
    /// What one operator may hold even past `limit`, so that it can start while others fill the pool.
    allowance: usize,
}

impl MemoryPool for BudgetPool {
    fn name(&self) -> &str {
        "budget"
    }

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.charged.lock().force_grow(bytes);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.charged.lock().shrink(bytes);
    }

    fn try_grow(&self, held: &MemoryReservation, bytes: usize) -> datafusion_common::Result<()> {
        let mut charged = self.charged.lock();
        // Spilling takes memory too, for a merge that cannot give way. It must not lose the race for
        // the last bytes to another thread's sort, which could have spilled instead.
        let limit = if held.consumer().can_spill() {
            self.limit / 2
        } else {
            self.limit
        };
        let fits = charged.bytes().saturating_add(bytes) <= limit
            || held.size().saturating_add(bytes) <= self.allowance;
        if fits && charged.grow(bytes).is_ok() {
            return Ok(());
        }
        let message = format!("Failed on a request for {bytes} bytes to sort or exchange rows.");
        Err(DataFusionError::ResourcesExhausted(message))
    }

    fn reserved(&self) -> usize {
        self.charged.lock().bytes()
    }
}

impl fmt::Display for BudgetPool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} of {} bytes", self.reserved(), self.limit)
    }
}
