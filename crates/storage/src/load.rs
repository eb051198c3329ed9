//! Bulk loads: large transactions written as SST files.
//!
//! Each chunk is *staged* before its transaction has a timestamp. Its keys go to one file outside RocksDB, and the
//! versions that they will supersede go to another, all stamped with the load's id. That changes nothing that anyone
//! reads, so any number of loads may stage one key. But a load must not commit if one of its keys has changed since.
//! *Committing* records the load's timestamp and moves the files in, so it takes the same short time whatever their
//! size.
//!
//! Moving files in is durable at once, ahead of the batches still in memory. So a commit first flushes. After a crash
//! its shard's log then resumes at this very commit, which moves in whatever files are left.

use std::collections::{BTreeMap, HashSet};
use std::ops::ControlFlow;
use std::path::PathBuf;

use albireo_types::{CommitTs, Error, Result, ShardId};
use serde::{Deserialize, Serialize};

use crate::batch::Batch;
use crate::entries::Entries;
use crate::failpoint;
use crate::keyspace::{KeyRange, Keyspace, PREFIX_LENGTH};
use crate::record::{Record, Stamp, corrupt, decode, encode, history_key};
use crate::store::{Metadata, Store};

/// The extensions of a chunk's files.
const NEWEST: &str = "newest";
const HISTORY: &str = "history";

/// A load lists the keys that it deletes only in its first chunks, so that its commit needs bounded memory.
const CHUNKS_THAT_LIST_DELETIONS: u32 = 2;

/// Names a bulk load of one shard throughout the cluster, for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LoadId(pub u64);

/// What one chunk of a load changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StagedChunk {
    pub shard: ShardId,
    pub load: LoadId,
    pub sequence: u32,
    pub space: Keyspace,
    /// From the chunk's first key to its last.
    pub range: KeyRange,
    /// How many keys get a value and had none.
    pub inserted: u64,
    /// How many keys get a value and had one.
    pub updated: u64,
    /// How many keys lose their value.
    pub deleted: u64,
    /// Those keys, unless the load is too large to list them.
    pub deleted_keys: Option<Entries>,
    /// Whether any of its keys has a record, so that it has a file for the history.
    supersedes: bool,
}

impl StagedChunk {
    pub(crate) fn extensions(&self) -> &'static [&'static str] {
        if self.supersedes {
            &[NEWEST, HISTORY]
        } else {
            &[NEWEST]
        }
    }
}

impl Batch {
    pub(crate) fn put_chunk(&mut self, chunk: &StagedChunk) -> Result<()> {
        let key = chunk_key(chunk.load, chunk.sequence);
        self.put_metadata(Metadata::Chunks, &key, &encode(chunk)?);
        Ok(())
    }
}

fn keys_of_load(load: LoadId) -> KeyRange {
    KeyRange::prefix(&load.0.to_be_bytes())
}

fn chunk_key(load: LoadId, sequence: u32) -> Vec<u8> {
    [&load.0.to_be_bytes()[..], &sequence.to_be_bytes()].concat()
}

fn number(bytes: &[u8]) -> Result<u64> {
    Ok(u64::from_be_bytes(
        bytes.try_into().map_err(|_| corrupt("load record"))?,
    ))
}

impl Store {
    pub(crate) fn recover_loads(&self) -> Result<()> {
        self.scan_metadata(Metadata::Loads, &KeyRange::ALL, |key, value| {
            let mut loads = self.inner.collector.loads.write();
            loads.insert(LoadId(number(key)?), CommitTs(number(value)?));
            Ok(ControlFlow::Continue(()))
        })?;
        // The log stages again whatever was not flushed.
        let chunks = self.staged_chunks(&KeyRange::ALL)?;
        let files = chunks.iter().flat_map(|chunk| self.chunk_files(chunk));
        let known: HashSet<_> = files.map(|(_, path)| path).collect();
        for path in self.inner.disk.list(&self.inner.staging_directory)? {
            if !known.contains(&path) {
                self.inner.disk.remove(&path)?;
            }
        }
        Ok(())
    }

    fn chunk_path(&self, load: LoadId, sequence: u32, extension: &str) -> PathBuf {
        let name = format!("{}-{sequence}.{extension}", load.0);
        self.inner.staging_directory.join(name)
    }

    /// The extension and the path of each of the chunk's files.
    pub(crate) fn chunk_files(&self, chunk: &StagedChunk) -> Vec<(&'static str, PathBuf)> {
        let file = |&extension| {
            (
                extension,
                self.chunk_path(chunk.load, chunk.sequence, extension),
            )
        };
        chunk.extensions().iter().map(file).collect()
    }

    fn staged_chunks(&self, range: &KeyRange) -> Result<Vec<StagedChunk>> {
        let mut chunks = Vec::new();
        self.scan_metadata(Metadata::Chunks, range, |_, value| {
            chunks.push(decode(value, "load chunk")?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(chunks)
    }

    pub(crate) fn chunks_of_shard(&self, shard: ShardId) -> Result<Vec<StagedChunk>> {
        let mut chunks = self.staged_chunks(&KeyRange::ALL)?;
        chunks.retain(|chunk| chunk.shard == shard);
        Ok(chunks)
    }

    /// The loads of `shard` that are neither committed nor discarded.
    pub fn staged_loads(&self, shard: ShardId) -> Result<Vec<LoadId>> {
        let chunks = self.chunks_of_shard(shard)?;
        let mut loads: Vec<_> = chunks.iter().map(|chunk| chunk.load).collect();
        loads.dedup();
        Ok(loads)
    }

    /// How many chunks of `load` are staged. None are once it is committed or discarded.
    pub fn staged_chunk_count(&self, load: LoadId) -> Result<usize> {
        Ok(self.staged_chunks(&keys_of_load(load))?.len())
    }

    /// No row that a load wrote or deleted is newer than this. A load's rows appear before its batch is written.
    pub fn latest_load(&self) -> CommitTs {
        let loads = self.inner.collector.loads.read();
        loads.values().copied().max().unwrap_or_default()
    }

    fn has_committed(&self, load: LoadId) -> bool {
        self.inner.collector.loads.read().contains_key(&load)
    }

    /// Stages one chunk of sorted, distinct writes. Staging the same chunk again changes nothing.
    pub fn stage_chunk(
        &self,
        batch: &mut Batch,
        (shard, load, sequence): (ShardId, LoadId, u32),
        space: Keyspace,
        writes: &Entries,
    ) -> Result<()> {
        let Some((first, last)) = writes.bounds().filter(|_| !self.has_committed(load)) else {
            return Ok(());
        };
        let mut chunk = StagedChunk {
            shard,
            load,
            sequence,
            space,
            range: KeyRange::inclusive(first, last),
            inserted: 0,
            updated: 0,
            deleted: 0,
            deleted_keys: (sequence < CHUNKS_THAT_LIST_DELETIONS).then(Entries::new),
            supersedes: false,
        };
        self.write_superseded(&mut chunk, writes)?;
        self.write_newest(&mut chunk, writes)?;
        self.sync_staging()?;
        batch.put_chunk(&chunk)
    }

    fn write_superseded(&self, chunk: &mut StagedChunk, writes: &Entries) -> Result<()> {
        let (space, stamp) = (chunk.space, Stamp::Load(chunk.load));
        let path = self.chunk_path(chunk.load, chunk.sequence, HISTORY);
        let mut file = None;
        let mut scratch = Vec::new();
        self.join_records(space, writes, |index, previous| {
            let (key, value) = (writes.key(index), previous.value);
            let created = self.inner.collector.committed_at(previous.stamp)?;
            let writer = match &mut file {
                Some(writer) => writer,
                None => file.insert(self.table_writer(&path)?),
            };
            let record = Record { stamp, value }.encode(&mut scratch);
            writer.put(&history_key(space, key, created), record)?;
            match (value, writes.value(index)) {
                (None, _) => {}
                (Some(_), Some(_)) => chunk.updated += 1,
                (Some(_), None) => {
                    chunk.deleted += 1;
                    if let Some(keys) = &mut chunk.deleted_keys {
                        keys.push_write(key, None);
                    }
                }
            }
            Ok(())
        })?;
        chunk.supersedes = file.is_some();
        file.map_or(Ok(()), |writer| writer.finish())
    }

    fn write_newest(&self, chunk: &mut StagedChunk, writes: &Entries) -> Result<()> {
        let stamp = Stamp::Load(chunk.load);
        let mut writer = self.table_writer(&self.chunk_path(chunk.load, chunk.sequence, NEWEST))?;
        let mut stored_key = chunk.space.prefix().to_vec();
        let mut scratch = Vec::new();
        let mut values = 0;
        for (key, value) in writes.writes() {
            stored_key.truncate(PREFIX_LENGTH);
            stored_key.extend_from_slice(key);
            writer.put(&stored_key, Record { stamp, value }.encode(&mut scratch))?;
            values += u64::from(value.is_some());
        }
        chunk.inserted = values - chunk.updated;
        writer.finish()
    }

    /// Makes a load's chunks the newest versions, and returns them. Every earlier batch of its shard must have been
    /// written. If `batch` is lost in a crash, this must be the shard's next call after the restart.
    pub fn commit_load(
        &self,
        batch: &mut Batch,
        load: LoadId,
        at: CommitTs,
    ) -> Result<Vec<StagedChunk>> {
        let chunks = self.staged_chunks(&keys_of_load(load))?;
        if chunks.is_empty() {
            return Err(Error::internal(format!(
                "bulk load {} has no staged chunks",
                load.0
            )));
        }
        let mut history = Vec::new();
        let mut newest = BTreeMap::<Keyspace, Vec<PathBuf>>::new();
        for chunk in &chunks {
            self.writable_family(chunk.space)?;
            batch.delete_metadata(Metadata::Chunks, &chunk_key(load, chunk.sequence));
            for (extension, path) in self.chunk_files(chunk) {
                match path.try_exists()? {
                    true if extension == HISTORY => history.push(path),
                    true => newest.entry(chunk.space).or_default().push(path),
                    false if self.has_committed(load) => {}
                    false => return Err(corrupt("load chunk, whose file is missing,")),
                }
            }
        }

        let mut timestamp = self.batch();
        timestamp.put_metadata(Metadata::Loads, &load.0.to_be_bytes(), &at.0.to_be_bytes());
        timestamp.write()?;
        self.inner.collector.loads.write().insert(load, at);
        self.flush()?;
        failpoint::pass("load.after_flush");

        // A version must be in the history before it leaves its key.
        self.ingest(&self.inner.families.history, history)?;
        for (space, paths) in newest {
            self.ingest(&self.writable_family(space)?, paths)?;
            failpoint::pass("load.after_ingestion");
        }
        self.gather_level_zero()?;
        Ok(chunks)
    }

    /// Forgets a load, unless it has committed.
    pub fn discard_load(&self, batch: &mut Batch, load: LoadId) -> Result<()> {
        if self.has_committed(load) {
            return Ok(());
        }
        let chunks = self.staged_chunks(&keys_of_load(load))?;
        chunks
            .iter()
            .try_for_each(|chunk| self.discard_chunk(batch, chunk))
    }

    pub(crate) fn discard_chunk(&self, batch: &mut Batch, chunk: &StagedChunk) -> Result<()> {
        batch.delete_metadata(Metadata::Chunks, &chunk_key(chunk.load, chunk.sequence));
        let files = self.chunk_files(chunk);
        files
            .iter()
            .try_for_each(|(_, path)| self.remove_if_present(path))
    }
}
