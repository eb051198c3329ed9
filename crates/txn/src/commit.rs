//! Commit: one request for an ordinary transaction, preceded by staged chunks for a large one.

use std::collections::VecDeque;

use albireo_shard::{Commit, Shard, Spans, StagedLoad, run_blocking};
use albireo_storage::{Entries, KeyRange, Keyspace, LoadId};
use albireo_types::{Error, Result, ShardId};
use futures::executor::block_on;

use crate::buffer::WriteLog;
use crate::database::Database;
use crate::settings::BulkSettings;
use crate::transaction::{Isolation, Transaction};

/// While one chunk is applied the next is written to the log. More would only delay other commits.
const CHUNKS_IN_FLIGHT: usize = 2;

/// What a key costs in a chunk beyond its bytes.
const ENTRY_OVERHEAD_BYTES: usize = 16;

impl Transaction {
    /// Returns once the writes are durable and visible to every later snapshot. After any error but 40003 nothing was
    /// written. If the future is dropped, the transaction still ends as a whole, one way or the other.
    pub async fn commit(mut self) -> Result<()> {
        let mut logs: Vec<_> = std::mem::take(&mut self.buffer.logs).into_iter().collect();
        logs.retain(|(_, log)| log.len() > 0);
        if logs.is_empty() {
            return Ok(());
        }
        for (space, _) in &logs {
            self.participants.enlist(self.database.route(*space)?);
        }
        let &[shard] = self.participants.shards.as_slice() else {
            return Err(Error::unsupported("a transaction on several shards"));
        };

        let large = take_large(&mut logs, self.database.bulk_settings());
        let mut load = None;
        if !large.is_empty() {
            let id = LoadId(self.database.master().timestamp().await?.0);
            // The thread owns the transaction meanwhile, so its locks outlast the staging even if this is dropped.
            let staging;
            (staging, self) =
                run_blocking(move || Ok((Staging::run(&self.database, shard, id, large)?, self)))
                    .await?;
            load = Some(staging);
        }

        let Transaction {
            database,
            mut participants,
            reads,
            isolation,
            snapshot,
            buffer: _memory,
            ..
        } = self;
        let validated_at = snapshot
            .as_ref()
            .filter(|_| isolation == Isolation::Serializable);
        let commit = Commit {
            transaction: participants.transaction,
            writes: logs
                .into_iter()
                .map(|(space, log)| (space, log.into_sorted()))
                .collect(),
            load: load.map(Staging::finish),
            reads: validated_at.map(|snapshot| (snapshot.timestamp(), reads.into_spans())),
        };
        let shard = local_shard(&database, shard)?;
        // From here on the shard frees the locks.
        participants.shards.clear();
        shard.commit(commit).await
    }
}

fn local_shard(database: &Database, id: ShardId) -> Result<&Shard> {
    database
        .shard(id)
        .ok_or_else(|| Error::internal(format!("shard {} is not on this node", id.0)))
}

/// Takes out the largest logs, until the rest fits in one log entry.
fn take_large(
    logs: &mut Vec<(Keyspace, WriteLog)>,
    limits: BulkSettings,
) -> Vec<(Keyspace, WriteLog)> {
    let fits = |rows, bytes| rows <= limits.inline_rows && bytes <= limits.inline_bytes;
    let mut rows: usize = logs.iter().map(|(_, log)| log.len() as usize).sum();
    let mut bytes: usize = logs.iter().map(|(_, log)| log.bytes()).sum();
    let mut large = Vec::new();
    if fits(rows, bytes) {
        return large;
    }
    logs.sort_by_cached_key(|(_, log)| log.bytes());
    while !fits(rows, bytes)
        && let Some((space, log)) = logs.pop()
    {
        rows -= log.len() as usize;
        bytes -= log.bytes();
        large.push((space, log));
    }
    logs.sort_by_key(|(space, _)| *space);
    large
}

/// A load whose chunks are being replicated. Dropping it discards them.
struct Staging {
    database: Database,
    shard: ShardId,
    id: LoadId,
    ranges: Vec<(Keyspace, KeyRange)>,
    is_finished: bool,
}

impl Staging {
    /// Blocks until every chunk is staged.
    fn run(
        database: &Database,
        shard: ShardId,
        id: LoadId,
        logs: Vec<(Keyspace, WriteLog)>,
    ) -> Result<Staging> {
        let mut staging = Staging {
            database: database.clone(),
            shard,
            id,
            ranges: Vec::new(),
            is_finished: false,
        };
        let shard = local_shard(database, shard)?;
        let chunk_bytes = database.bulk_settings().chunk_bytes;
        let mut chunk_memory = database.memory().reservation();
        chunk_memory.force_grow(chunk_bytes * (CHUNKS_IN_FLIGHT + 2));

        let mut in_flight = VecDeque::new();
        let mut chunk = Entries::new();
        for (space, mut log) in logs {
            let mut writes = log.sorted(log.len(), &KeyRange::ALL, false);
            loop {
                chunk.clear();
                while chunk.bytes() + chunk.len() * ENTRY_OVERHEAD_BYTES < chunk_bytes
                    && let Some((key, value)) = writes.next()
                {
                    chunk.push_write(key, value);
                }
                let Some((first, last)) = chunk.bounds() else {
                    break;
                };
                if in_flight.len() == CHUNKS_IN_FLIGHT {
                    in_flight.pop_front().map(block_on).transpose()?;
                }
                in_flight.push_back(shard.stage_chunk(
                    id,
                    staging.ranges.len() as u32,
                    space,
                    &chunk,
                )?);
                staging
                    .ranges
                    .push((space, KeyRange::inclusive(first, last)));
            }
        }
        in_flight
            .into_iter()
            .try_for_each(|proposal| block_on(proposal).map(drop))?;
        Ok(staging)
    }

    fn finish(mut self) -> StagedLoad {
        self.is_finished = true;
        StagedLoad {
            id: self.id,
            spans: Spans::new(std::mem::take(&mut self.ranges)),
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Some(shard) = self
            .database
            .shard(self.shard)
            .filter(|_| !self.is_finished)
        {
            shard.discard_load(self.id);
        }
    }
}
