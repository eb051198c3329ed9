//! Sets the chunks of an export aside, and installs them.

use std::collections::BTreeMap;

use albireo_types::{CommitTs, Error, Result, ShardId, SqlState};

use super::{Piece, STREAM_VERSION, Section, checksum};
use crate::bounds::Bounds;
use crate::entries::Entries;
use crate::failpoint;
use crate::keyspace::{KeyRange, Keyspace};
use crate::load::StagedChunk;
use crate::record::Record;
use crate::staging::StagingFile;
use crate::store::{Metadata, Store};

/// Records are gathered in memory up to this size, and then become one file.
const FILE_BYTES: usize = 16 << 20;

/// A shard's keys on their way in. Dropping it deletes what has arrived.
pub struct Import {
    store: Store,
    shard: ShardId,
    bounds: Bounds,
    next_number: u64,
    metadata: Vec<(Metadata, KeyRange)>,
    gathered: Option<(Section, Entries)>,
    /// The records that are too few to be worth a file.
    held: Vec<(Section, Entries)>,
    files: Vec<(Section, StagingFile)>,
    staged: Vec<(StagedChunk, Vec<StagingFile>)>,
    latest: BTreeMap<Keyspace, CommitTs>,
    /// The sender's, which comes last.
    horizon: Option<CommitTs>,
}

/// What an import has brought.
pub struct Imported {
    /// For each keyspace that got any keys, the last commit that wrote one.
    pub latest: BTreeMap<Keyspace, CommitTs>,
}

fn broken_stream(problem: &str) -> Error {
    Error::new(
        SqlState::PROTOCOL_VIOLATION,
        format!("a shard's snapshot {problem}"),
    )
}

impl Store {
    pub fn import(&self, shard: ShardId, bounds: &Bounds) -> Import {
        Import {
            store: self.clone(),
            shard,
            bounds: bounds.clone(),
            next_number: 0,
            metadata: Vec::new(),
            gathered: None,
            held: Vec::new(),
            files: Vec::new(),
            staged: Vec::new(),
            latest: BTreeMap::new(),
            horizon: None,
        }
    }
}

impl Import {
    pub fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    /// Takes the export's next chunk. Blocks while it writes.
    pub fn add_chunk(&mut self, chunk: &[u8]) -> Result<()> {
        if chunk.first() != Some(&STREAM_VERSION) {
            return Err(broken_stream("has an unknown format version"));
        }
        let body = match chunk.split_last_chunk() {
            Some((summed @ [_, body @ ..], sum)) if *sum == checksum(summed) => body,
            _ => return Err(broken_stream("has a wrong checksum")),
        };
        let (number, piece): (u64, Piece) =
            postcard::from_bytes(body).map_err(|_| broken_stream("is unreadable"))?;
        let is_start = matches!(piece, Piece::Start { .. });
        if number != self.next_number || is_start != (number == 0) || self.horizon.is_some() {
            return Err(broken_stream("has arrived out of order"));
        }
        match piece {
            Piece::Start { bounds, .. } if bounds != self.bounds => {
                return Err(broken_stream("is of other keys than were announced"));
            }
            Piece::Start { metadata, .. } => self.metadata = metadata,
            Piece::Records(section, records) => self.add_records(section, &records)?,
            Piece::Staged(chunk, files) => self.add_staged(chunk, &files)?,
            Piece::End { horizon } => {
                self.set_gathered_aside()?;
                self.horizon = Some(horizon);
            }
        }
        self.next_number += 1;
        Ok(())
    }

    fn add_records(&mut self, section: Section, records: &Entries) -> Result<()> {
        if let Some((open, gathered)) = &self.gathered
            && (*open != section || gathered.bytes() >= FILE_BYTES)
        {
            self.set_gathered_aside()?;
        }
        if let Section::Newest(space) = section {
            let latest = self.latest.entry(space).or_default();
            for (_, record) in records.iter() {
                let unreadable = |_| broken_stream("has an unreadable row");
                let stamp = Record::decode(record).map_err(unreadable)?.stamp;
                *latest = self.store.inner.collector.committed_at(stamp)?.max(*latest);
            }
        }
        let (_, gathered) = self
            .gathered
            .get_or_insert_with(|| (section, Entries::new()));
        for (key, record) in records.iter() {
            gathered.push(key, record);
        }
        Ok(())
    }

    fn set_gathered_aside(&mut self) -> Result<()> {
        let Some((section, records)) = self.gathered.take() else {
            return Ok(());
        };
        let held_bytes: usize = self.held.iter().map(|(_, held)| held.bytes()).sum();
        if held_bytes + records.bytes() <= self.store.inner.small_import_bytes {
            self.held.push((section, records));
            return Ok(());
        }
        let file = self.store.staging_file();
        let mut writer = self.store.table_writer(file.path())?;
        for (key, record) in records.iter() {
            writer.put(key, record)?;
        }
        writer.finish()?;
        self.files.push((section, file));
        Ok(())
    }

    fn add_staged(&mut self, chunk: StagedChunk, contents: &Entries) -> Result<()> {
        let extensions = chunk.extensions().iter().map(|name| name.as_bytes());
        if chunk.shard != self.shard || !extensions.eq(contents.keys()) {
            return Err(broken_stream("has a bulk load that does not fit it"));
        }
        let mut files = Vec::new();
        for (_, bytes) in contents.iter() {
            let staged = self.store.staging_file();
            let file = self.store.inner.disk.create(staged.path())?;
            file.write_at(0, bytes)?;
            file.sync()?;
            files.push(staged);
        }
        self.staged.push((chunk, files));
        Ok(())
    }

    /// Replaces all that the store has within the bounds, on the terms of [`Store::remove`]. Where there is a column
    /// copy, that must make this call.
    pub fn install(self) -> Result<Imported> {
        let store = &self.store;
        let horizon = self.horizon.ok_or_else(|| broken_stream("is incomplete"))?;
        store.remove(self.shard, &self.bounds)?;
        let mut batch = store.batch();
        for (owner, range) in &self.metadata {
            if store.has_keys(&store.inner.families.metadata, owner.stored_range(range))? {
                batch.delete_metadata_range(*owner, range);
            }
        }
        batch.write()?;
        store.adopt_horizon(horizon)?;
        let held = self.held.iter().map(|(section, _)| section);
        for section in held.chain(self.files.iter().map(|(section, _)| section)) {
            if let Section::Newest(space) | Section::History(space) = *section {
                store.writable_family(space)?;
            }
        }
        // Files are durable as soon as they are moved in, so what describes them must be durable first.
        if !self.files.is_empty() || !self.staged.is_empty() {
            store.flush()?;
        }
        failpoint::pass("import.after_removal");

        if !self.files.is_empty() {
            self.ingest()?;
            store.gather_level_zero()?;
        }
        self.write_held()?;
        failpoint::pass("import.after_ingestion");

        if !self.staged.is_empty() {
            self.adopt_staged()?;
        }
        Ok(Imported {
            latest: self.latest,
        })
    }

    fn write_held(&self) -> Result<()> {
        let store = &self.store;
        let mut batch = store.batch();
        for (section, records) in &self.held {
            if let Some(family) = store.family_of(*section) {
                for (key, record) in records.iter() {
                    batch.writes.put_cf(&family, key, record);
                }
            }
        }
        store.inner.memory.recent.write_anywhere(|| batch.write())
    }

    fn adopt_staged(&self) -> Result<()> {
        let store = &self.store;
        let mut batch = store.batch();
        for (chunk, files) in &self.staged {
            for (file, (_, path)) in files.iter().zip(store.chunk_files(chunk)) {
                store.inner.disk.rename(file.path(), &path)?;
            }
            batch.put_chunk(chunk)?;
        }
        store.sync_staging()?;
        batch.write()
    }

    fn ingest(&self) -> Result<()> {
        let store = &self.store;
        let _placing = store.lock_families();
        let mut by_family = Vec::new();
        for (section, file) in &self.files {
            let Some(family) = store.family_of(*section) else {
                continue;
            };
            let is_same = |(other, _): &&mut (_, Vec<_>)| std::sync::Arc::ptr_eq(other, &family);
            match by_family.iter_mut().find(is_same) {
                Some((_, paths)) => paths.push(file.path().to_owned()),
                None => by_family.push((family, vec![file.path().to_owned()])),
            }
        }
        by_family
            .into_iter()
            .try_for_each(|(family, paths)| store.ingest(&family, paths))
    }
}
