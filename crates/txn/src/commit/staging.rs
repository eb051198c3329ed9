//! Writes that are too large for a log entry go ahead of the commit, as sorted and invisible chunks.
//!
//! Each shard gets a *load* of its own, which lasts as long as the transaction's hold there. The write logs are kept
//! to the end, so a load that is lost with its leader or cut by a split is simply read and staged again.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_cluster::{Route, RouteTable};
use albireo_shard::{Answer, Hold, Redirect, Rejection, Spans, StageChunk, StagedLoad};
use albireo_storage::{Bounds, Entries, KeyRange, Keyspace, KeyspaceKind, LoadId, failpoint};
use albireo_types::{Error, Result, ShardId, SqlState};
use futures::stream::{FuturesUnordered, StreamExt};
use itertools::Itertools;
use tokio::sync::mpsc;

use crate::buffer::WriteLog;
use crate::database::Database;
use crate::locks::Locks;
use crate::routing::{Search, Setback, Target, bounds_of};
use crate::transaction::Transaction;

/// While one chunk is applied the next is written to the log. More would only delay other commits.
const CHUNKS_IN_FLIGHT: usize = 2;

/// A local index mixes the entries of all shards. One reading of it fills chunks for this many.
const SHARDS_FOR_EACH_PASS: usize = 8;

/// What a key costs in a chunk beyond its bytes.
const ENTRY_OVERHEAD_BYTES: usize = 16;

/// Rows that spread over shards make smaller entries, so up to this many times more of them stay inline.
const MAX_INLINE_SPREAD: usize = 8;

/// A commit fails once it has staged chunks in this many rounds, and lost some every time.
const MAX_ROUNDS: u32 = 16;

/// What one shard has been sent.
struct Staged {
    bounds: Bounds,
    /// `None` if it has none of the keys.
    load: Option<(Hold, StagedLoad)>,
}

pub(super) struct Staging {
    /// Sorted by keyspace. A blocking thread has them while it reads them.
    logs: Vec<(Keyspace, WriteLog)>,
    staged: BTreeMap<ShardId, Staged>,
    rounds: u32,
}

/// Sorted writes to one keyspace, for the route at `destination`.
struct Chunk {
    destination: usize,
    space: Keyspace,
    writes: Entries,
}

/// A load on its way.
#[derive(Default)]
struct Progress {
    load: Option<(Hold, LoadId)>,
    ranges: Vec<(Keyspace, KeyRange)>,
    has_failed: bool,
}

impl Staging {
    /// Takes out the largest logs, until the rest can go with the commit.
    pub fn take_large(database: &Database, logs: &mut Vec<(Keyspace, WriteLog)>) -> Staging {
        let limits = database.bulk_settings();
        let mut rows: usize = logs.iter().map(|(_, log)| log.len() as usize).sum();
        let mut bytes: usize = logs.iter().map(|(_, log)| log.bytes()).sum();
        let mut large = Vec::new();
        if rows > limits.inline_rows || bytes > limits.inline_bytes {
            logs.sort_by_cached_key(|(_, log)| log.bytes());
            let spread = logs.last().map_or(1, |(space, _)| {
                database.shards_of(*space, &KeyRange::ALL).len()
            });
            let inline_rows = limits
                .inline_rows
                .saturating_mul(spread.clamp(1, MAX_INLINE_SPREAD));
            while (rows > inline_rows || bytes > limits.inline_bytes)
                && let Some((space, log)) = logs.pop()
            {
                rows -= log.len() as usize;
                bytes -= log.bytes();
                large.push((space, log));
            }
            logs.sort_by_key(|(space, _)| *space);
            large.sort_by_key(|(space, _)| *space);
        }
        Staging {
            logs: large,
            staged: BTreeMap::new(),
            rounds: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.logs.is_empty()
    }

    /// The shards that may have keys of the large logs.
    pub fn routes(&self, routes: &RouteTable) -> Vec<Arc<Route>> {
        let overlapping = |(space, _): &(Keyspace, _)| {
            routes.overlapping(space.dataspace, &bounds_of(*space).range)
        };
        self.logs
            .iter()
            .flat_map(overlapping)
            .unique_by(Arc::as_ptr)
            .collect()
    }

    /// The shard's load, if it needs one. The outer `None` means that it is still to be staged, or was lost.
    pub fn staged_on(&self, route: &Route, locks: &Locks) -> Option<Option<&StagedLoad>> {
        let staged = self.staged.get(&route.id());
        match &staged
            .filter(|staged| staged.bounds == route.descriptor.bounds)?
            .load
        {
            None => Some(None),
            Some((hold, load)) => (locks.hold_at(route.id()) == Some(*hold)).then_some(Some(load)),
        }
    }

    /// Forgets the loads whose holds were reported lost, even if a relock should give the same hold again.
    pub fn forget_lost(&mut self, locks: &Locks) {
        self.staged
            .retain(|&shard, staged| staged.load.is_none() || locks.hold_at(shard).is_some());
    }

    /// Returns once every shard has its load, as far as is known.
    pub async fn stage(
        &mut self,
        transaction: &mut Transaction,
        search: &mut Search,
    ) -> Result<()> {
        loop {
            let mut routes = self.routes(&transaction.database.master().routes());
            routes.retain(|route| self.staged_on(route, &transaction.locks).is_none());
            if routes.is_empty() {
                return Ok(());
            }
            let mut setback = self.stage_on(transaction, &routes).await?;
            if !routes.iter().map(|route| route.id()).all_unique() {
                setback.note(routes[0].id(), Redirect::Busy.into());
            }
            setback.wait(&transaction.database, search).await?;
            transaction.relock(search).await?;
        }
    }

    async fn stage_on(
        &mut self,
        transaction: &mut Transaction,
        routes: &[Arc<Route>],
    ) -> Result<Setback> {
        let database = transaction.database.clone();
        let chunk_bytes = database.bulk_settings().chunk_bytes;
        let mut chunk_memory = database.memory().reservation();
        chunk_memory.force_grow(
            chunk_bytes * (routes.len().min(SHARDS_FOR_EACH_PASS) + CHUNKS_IN_FLIGHT + 1),
        );

        let (sender, mut chunks) = mpsc::channel(1);
        let mut logs = std::mem::take(&mut self.logs);
        let cutter = Cutter {
            destinations: routes
                .iter()
                .map(|route| route.descriptor.bounds.clone())
                .collect(),
            chunk_bytes,
            sender,
        };
        let cutting = tokio::task::spawn_blocking(move || {
            logs.iter_mut()
                .try_for_each(|(space, log)| cutter.cut(*space, log))?;
            Ok::<_, Error>(logs)
        });

        let mut loads: Vec<Progress> = routes.iter().map(|_| Progress::default()).collect();
        let (mut in_flight, mut setback) = (FuturesUnordered::new(), Setback::default());
        let (mut is_cut, mut has_staged) = (false, false);
        while !is_cut || !in_flight.is_empty() {
            let (destination, answer) = tokio::select! {
                Some(answered) = in_flight.next() => answered,
                chunk = chunks.recv(), if !is_cut && in_flight.len() < CHUNKS_IN_FLIGHT => {
                    is_cut = chunk.is_none();
                    let Some(chunk) = chunk.filter(|chunk| !loads[chunk.destination].has_failed) else {
                        continue;
                    };
                    let (destination, target) = (chunk.destination, Target::of(routes[chunk.destination].clone()));
                    match loads[destination].request(transaction, &target, chunk).await {
                        Ok(request) => {
                            let database = &database;
                            in_flight.push(async move { (destination, send(database, target, request).await) });
                            continue;
                        }
                        Err(rejection) => (destination, Err(rejection)),
                    }
                }
            };
            failpoint::pass("coordinator.during_staging");
            match answer {
                Ok(()) => has_staged = true,
                Err(Rejection::Failed(error)) => return Err(error),
                Err(rejection) => {
                    loads[destination].has_failed = true;
                    setback.note(routes[destination].id(), rejection);
                }
            }
        }
        self.logs = cutting.await.map_err(Error::internal)??;

        self.rounds += u32::from(has_staged);
        if self.rounds > MAX_ROUNDS {
            let message = "the shards of a large transaction keep changing while it commits";
            return Err(Error::new(SqlState::SERIALIZATION_FAILURE, message));
        }
        for (route, progress) in routes
            .iter()
            .zip(loads)
            .filter(|(_, progress)| !progress.has_failed)
        {
            let spans = Spans::new(progress.ranges);
            let staged = Staged {
                bounds: route.descriptor.bounds.clone(),
                load: progress
                    .load
                    .map(|(hold, id)| (hold, StagedLoad { id, spans })),
            };
            self.staged.insert(route.id(), staged);
        }
        Ok(setback)
    }
}

impl Progress {
    /// The request for the load's next chunk. The first one needs a hold and an id.
    async fn request(
        &mut self,
        transaction: &mut Transaction,
        target: &Target,
        chunk: Chunk,
    ) -> Answer<StageChunk> {
        let (hold, load) = match self.load {
            Some(load) => load,
            None => {
                let hold = transaction.take_hold(target).await?;
                *self.load.insert((
                    hold,
                    LoadId(transaction.database.master().timestamp().await?.0),
                ))
            }
        };
        let sequence = self.ranges.len() as u32;
        let range = chunk
            .writes
            .bounds()
            .map(|(first, last)| KeyRange::inclusive(first, last));
        self.ranges.push((chunk.space, range.unwrap_or_default()));
        Ok(StageChunk {
            transaction: transaction.locks.transaction(),
            hold,
            load,
            sequence,
            space: chunk.space,
            writes: Arc::new(chunk.writes),
        })
    }
}

/// Tries again for as long as the same leader may still have the load.
async fn send(database: &Database, target: Target, request: StageChunk) -> Answer<()> {
    let mut search = Search::default();
    loop {
        match database.ask(&target, &request).await {
            Err(rejection @ (Rejection::Unanswered(_) | Rejection::Redirect(Redirect::Busy))) => {
                search.wait(database, target.shard(), rejection).await?
            }
            answer => return answer,
        }
    }
}

/// Cuts logs into chunks. It blocks, on the disk and on the channel.
struct Cutter {
    destinations: Vec<Bounds>,
    chunk_bytes: usize,
    sender: mpsc::Sender<Chunk>,
}

impl Cutter {
    fn cut(&self, space: Keyspace, log: &mut WriteLog) -> Result<()> {
        let slices = self.destinations.iter().enumerate();
        let slices: Vec<_> = slices
            .filter_map(|(index, bounds)| Some((index, bounds.slice(space)?)))
            .collect();
        if space.kind == KeyspaceKind::LocalIndex {
            let destinations: Vec<_> = slices.into_iter().map(|(index, _)| index).collect();
            return destinations
                .chunks(SHARDS_FOR_EACH_PASS)
                .try_for_each(|some| self.cut_mixed(space, log, some));
        }
        for (destination, slice) in slices {
            let mut sorted = log.sorted(log.len(), &slice, false)?;
            while sorted.peek().is_some() {
                let mut writes = Entries::new();
                sorted.fill(&mut writes, self.chunk_bytes)?;
                self.send(destination, space, writes)?;
            }
        }
        Ok(())
    }

    fn cut_mixed(&self, space: Keyspace, log: &mut WriteLog, destinations: &[usize]) -> Result<()> {
        let mut chunks: Vec<_> = destinations
            .iter()
            .map(|&destination| (destination, Entries::new()))
            .collect();
        let mut sorted = log.sorted(log.len(), &KeyRange::ALL, false)?;
        while let Some((key, value)) = sorted.peek() {
            let routing_key = space.routing_key(key);
            let has_key =
                |destination: usize| self.destinations[destination].range.contains(&routing_key);
            if let Some((destination, writes)) = chunks
                .iter_mut()
                .find(|(destination, _)| has_key(*destination))
            {
                writes.push_write(key, value);
                if writes.bytes() + writes.len() * ENTRY_OVERHEAD_BYTES >= self.chunk_bytes {
                    self.send(*destination, space, std::mem::take(writes))?;
                }
            }
            sorted.advance()?;
        }
        let mut rest = chunks.into_iter().filter(|(_, writes)| !writes.is_empty());
        rest.try_for_each(|(destination, writes)| self.send(destination, space, writes))
    }

    fn send(&self, destination: usize, space: Keyspace, writes: Entries) -> Result<()> {
        let chunk = Chunk {
            destination,
            space,
            writes,
        };
        self.sender
            .blocking_send(chunk)
            .map_err(|_| Error::internal("the commit ended while it was staged"))
    }
}
