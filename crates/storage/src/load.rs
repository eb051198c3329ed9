//! Bulk loads: large transactions written as SST files.
//!
//! Each chunk is *staged* before its transaction has a timestamp. Its keys go to a file outside RocksDB, stamped with
//! the load's id, and the versions that they will supersede are copied to the history, where nobody looks while the
//! originals are still the newest. The transaction's locks keep those originals in place. *Committing* records the
//! load's timestamp and moves the files in, so it takes the same short time whatever their size.
//!
//! Moving files in is durable at once, ahead of the batches still in memory. So a commit first flushes. After a crash
//! the log then resumes at this very commit, which moves in whatever files are left.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;

use albireo_types::{CommitTs, Error, Result, ShardId};
use rocksdb::{IngestExternalFileOptions, SstFileWriter};
use serde::{Deserialize, Serialize};

use crate::batch::Batch;
use crate::entries::Entries;
use crate::families::rocks_error;
use crate::keyspace::{KeyRange, Keyspace, PREFIX_LENGTH};
use crate::record::{Record, Stamp, corrupt};
use crate::store::{Metadata, Store};

/// Names a bulk load throughout the cluster, for ever.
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
    /// The keys that lose their value.
    pub deleted: Entries,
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
            let committed = if value.is_empty() {
                None
            } else {
                Some(CommitTs(number(value)?))
            };
            self.inner
                .collector
                .loads
                .write()
                .insert(LoadId(number(key)?), committed);
            Ok(ControlFlow::Continue(()))
        })?;
        // The log stages again whatever was not flushed.
        let chunks = self.staged_chunks(&KeyRange::ALL)?;
        let known: Vec<_> = chunks
            .iter()
            .map(|chunk| self.chunk_path(chunk.load, chunk.sequence))
            .collect();
        for path in self.inner.disk.list(&self.inner.staging_directory)? {
            if !known.contains(&path) {
                self.inner.disk.remove(&path)?;
            }
        }
        Ok(())
    }

    fn chunk_path(&self, load: LoadId, sequence: u32) -> PathBuf {
        self.inner
            .staging_directory
            .join(format!("{}-{sequence}.sst", load.0))
    }

    fn staged_chunks(&self, range: &KeyRange) -> Result<Vec<StagedChunk>> {
        let mut chunks = Vec::new();
        self.scan_metadata(Metadata::Chunks, range, |_, value| {
            chunks.push(postcard::from_bytes(value).map_err(|_| corrupt("load chunk"))?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(chunks)
    }

    /// The loads of `shard` that are neither committed nor discarded.
    pub fn staged_loads(&self, shard: ShardId) -> Result<Vec<LoadId>> {
        let chunks = self.staged_chunks(&KeyRange::ALL)?;
        let mut loads: Vec<_> = chunks
            .iter()
            .filter(|chunk| chunk.shard == shard)
            .map(|chunk| chunk.load)
            .collect();
        loads.dedup();
        Ok(loads)
    }

    /// Stages one chunk of sorted, distinct writes. Staging the same chunk again changes nothing.
    pub fn stage_chunk(
        &self,
        batch: &mut Batch,
        (shard, load, sequence): (ShardId, LoadId, u32),
        space: Keyspace,
        writes: &Entries,
    ) -> Result<()> {
        let Some((first, last)) = writes.bounds() else {
            return Ok(());
        };
        if self
            .inner
            .collector
            .loads
            .write()
            .entry(load)
            .or_default()
            .is_some()
        {
            return Ok(());
        }
        batch.put_metadata(Metadata::Loads, &load.0.to_be_bytes(), &[]);

        let stamp = Stamp::Load(load);
        let mut updated = 0;
        let mut deleted = Entries::new();
        self.join_records(space, writes, |index, previous| {
            if batch.supersede(space, writes.key(index), previous, stamp)? {
                match writes.value(index) {
                    Some(_) => updated += 1,
                    None => deleted.push_write(writes.key(index), None),
                }
            }
            Ok(())
        })?;
        self.write_file(self.chunk_path(load, sequence), space, writes, stamp)
            .map_err(rocks_error)?;
        self.inner
            .disk
            .sync_directory(&self.inner.staging_directory)?;

        let inserted =
            writes.writes().filter(|(_, value)| value.is_some()).count() as u64 - updated;
        let range = KeyRange::inclusive(first, last);
        let chunk = StagedChunk {
            shard,
            load,
            sequence,
            space,
            range,
            inserted,
            updated,
            deleted,
        };
        let encoded =
            postcard::to_stdvec(&chunk).map_err(|error| Error::internal(error.to_string()))?;
        batch.put_metadata(Metadata::Chunks, &chunk_key(load, sequence), &encoded);
        Ok(())
    }

    fn write_file(
        &self,
        path: PathBuf,
        space: Keyspace,
        writes: &Entries,
        stamp: Stamp,
    ) -> Result<(), rocksdb::Error> {
        let mut writer = SstFileWriter::create(&self.inner.families.newest_options);
        writer.open(path)?;
        let mut stored_key = space.prefix().to_vec();
        let mut scratch = Vec::new();
        for (key, value) in writes.writes() {
            stored_key.truncate(PREFIX_LENGTH);
            stored_key.extend_from_slice(key);
            writer.put(&stored_key, Record { stamp, value }.encode(&mut scratch))?;
        }
        writer.finish()
    }

    /// Makes a load's chunks the newest versions, and returns them. Every earlier batch must have been written. If
    /// `batch` is lost in a crash, this must be the next call after the restart.
    pub fn commit_load(
        &self,
        batch: &mut Batch,
        load: LoadId,
        at: CommitTs,
    ) -> Result<Vec<StagedChunk>> {
        let chunks = self.staged_chunks(&KeyRange::prefix(&load.0.to_be_bytes()))?;
        if chunks.is_empty() {
            return Err(Error::internal(format!(
                "bulk load {} has no staged chunks",
                load.0
            )));
        }
        let mut files = BTreeMap::<Keyspace, Vec<PathBuf>>::new();
        for chunk in &chunks {
            self.writable_family(chunk.space)?;
            batch.delete_metadata(Metadata::Chunks, &chunk_key(load, chunk.sequence));
            let path = self.chunk_path(load, chunk.sequence);
            if path.try_exists()? {
                files.entry(chunk.space).or_default().push(path);
            } else if self
                .inner
                .collector
                .committed_at(Stamp::Load(load))
                .is_err()
            {
                return Err(corrupt("load chunk, whose file is missing,"));
            }
        }

        let mut timestamp = self.batch();
        timestamp.put_metadata(Metadata::Loads, &load.0.to_be_bytes(), &at.0.to_be_bytes());
        timestamp.write()?;
        self.inner.collector.loads.write().insert(load, Some(at));
        self.flush()?;

        let mut options = IngestExternalFileOptions::default();
        options.set_move_files(true);
        for (space, paths) in files {
            let family = self.writable_family(space)?;
            let ingest = || {
                self.db()
                    .ingest_external_file_cf_opts(&family, &options, paths)
            };
            self.inner
                .recent
                .write_anywhere(ingest)
                .map_err(rocks_error)?;
        }
        Ok(chunks)
    }

    /// Forgets a load, unless it has committed.
    pub fn discard_load(&self, batch: &mut Batch, load: LoadId) -> Result<()> {
        if self.inner.collector.committed_at(Stamp::Load(load)).is_ok() {
            return Ok(());
        }
        for chunk in self.staged_chunks(&KeyRange::prefix(&load.0.to_be_bytes()))? {
            batch.delete_metadata(Metadata::Chunks, &chunk_key(load, chunk.sequence));
            let path = self.chunk_path(load, chunk.sequence);
            if path.try_exists()? {
                self.inner.disk.remove(&path)?;
            }
        }
        batch.delete_metadata(Metadata::Loads, &load.0.to_be_bytes());
        self.inner.collector.loads.write().remove(&load);
        Ok(())
    }
}
