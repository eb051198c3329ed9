//! Reads a shard's keys as they were at one instant.

use std::collections::VecDeque;
use std::fs;
use std::sync::Arc;

use albireo_types::{Error, Result, ShardId, SqlState};
use rocksdb::SnapshotWithThreadMode;

use super::{Piece, STREAM_VERSION, Section, checksum, sections_of};
use crate::bounds::Bounds;
use crate::entries::Entries;
use crate::families::{Db, Family};
use crate::keyspace::KeyRange;
use crate::load::StagedChunk;
use crate::record::{Record, Stamp};
use crate::staging::StagingFile;
use crate::store::{Metadata, Store, bounded};

const CHUNK_BYTES: usize = 1 << 20;

/// A shard's versions and staged loads, as chunks for an [`Import`](super::Import).
pub struct Export {
    snapshot: SnapshotWithThreadMode<'static, Db>,
    bounds: Bounds,
    metadata: Vec<(Metadata, KeyRange)>,
    /// What is left of each section.
    unread: VecDeque<(Section, Family, KeyRange)>,
    /// Links of their own keep the files of staged chunks, whatever becomes of their load.
    staged: Vec<LinkedChunk>,
    next_number: u64,
    has_ended: bool,
    _reading: Arc<()>,
    /// Declared last, so it outlives the snapshot and the families.
    store: Store,
}

impl Store {
    /// Starts an export. Nothing may be applied to the shard during this call, which is short.
    pub fn export(&self, shard: ShardId, bounds: &Bounds) -> Result<Export> {
        let reading = self.inner.exports.clone();
        // SAFETY: only the lifetime changes. The database lies behind the `Arc` of `store`, which the export holds
        // and drops after the snapshot.
        let snapshot = unsafe {
            std::mem::transmute::<SnapshotWithThreadMode<'_, Db>, SnapshotWithThreadMode<'static, Db>>(
                self.db().snapshot(),
            )
        };
        let mut unread = VecDeque::new();
        for space in self.keyspaces(bounds) {
            for (section, range) in sections_of(space, bounds) {
                unread.extend(
                    self.family_of(section)
                        .map(|family| (section, family, range)),
                );
            }
        }
        Ok(Export {
            snapshot,
            bounds: bounds.clone(),
            metadata: Vec::new(),
            unread,
            staged: self.link_staged(shard)?,
            next_number: 0,
            has_ended: false,
            _reading: reading,
            store: self.clone(),
        })
    }

    /// `None` if the section's keyspace has just been dropped.
    pub(super) fn family_of(&self, section: Section) -> Option<Family> {
        match section {
            Section::Newest(space) => self.registered_family(space),
            Section::History(_) => Some(self.inner.families.history.clone()),
            Section::Metadata(_) => Some(self.inner.families.metadata.clone()),
        }
    }

    fn link_staged(&self, shard: ShardId) -> Result<Vec<LinkedChunk>> {
        let mut staged = Vec::new();
        for chunk in self.chunks_of_shard(shard)? {
            let mut links = Vec::new();
            for (extension, path) in self.chunk_files(&chunk) {
                // After a crash, a load's files can be gone before the log has been replayed up to the reason.
                if !path.try_exists()? {
                    let message = format!("shard {shard} is still replaying a bulk load");
                    return Err(Error::new(
                        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                        message,
                    ));
                }
                let link = self.staging_file();
                fs::hard_link(path, link.path())?;
                links.push((extension, link));
            }
            staged.push((chunk, links));
        }
        Ok(staged)
    }
}

type LinkedChunk = (StagedChunk, Vec<(&'static str, StagingFile)>);

impl Export {
    /// Adds a range of metadata, as of the same instant, which replaces that range at the receiver. Ranges must not
    /// overlap, and must be added before the first chunk is read.
    pub fn with_metadata(mut self, owner: Metadata, range: KeyRange) -> Export {
        let family = self.store.inner.families.metadata.clone();
        self.unread
            .push_back((Section::Metadata(owner), family, owner.stored_range(&range)));
        self.metadata.push((owner, range));
        self
    }

    /// The next chunk, or `None` after the last. Blocks while it reads.
    pub fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        if self.has_ended {
            return Ok(None);
        }
        let chunk = (self.next_number, self.next_piece()?);
        self.next_number += 1;
        let mut bytes =
            postcard::to_extend(&chunk, vec![STREAM_VERSION]).map_err(Error::internal)?;
        bytes.extend(checksum(&bytes));
        Ok(Some(bytes))
    }

    fn next_piece(&mut self) -> Result<Piece> {
        if self.next_number == 0 {
            return Ok(Piece::Start {
                bounds: self.bounds.clone(),
                metadata: self.metadata.clone(),
            });
        }
        while let Some((section, family, range)) = self.unread.front() {
            let section = *section;
            let (records, resume_at) = self.read(section, family, range.clone())?;
            match resume_at {
                Some(start) => self.unread[0].2.start = start,
                None => drop(self.unread.pop_front()),
            }
            if !records.is_empty() {
                return Ok(Piece::Records(section, records));
            }
        }
        if let Some((chunk, links)) = self.staged.pop() {
            let mut files = Entries::new();
            for (extension, link) in links {
                files.push(extension.as_bytes(), &fs::read(link.path())?);
            }
            return Ok(Piece::Staged(chunk, files));
        }
        self.has_ended = true;
        Ok(Piece::End {
            horizon: self.store.horizon(),
        })
    }

    /// Reads a chunk's worth from the start of `range`. Also returns where the rest begins, if there is more.
    fn read(
        &self,
        section: Section,
        family: &Family,
        range: KeyRange,
    ) -> Result<(Entries, Option<Vec<u8>>)> {
        let store = &self.store;
        let horizon = store.horizon();
        let mut options = bounded(range);
        options.set_snapshot(&self.snapshot);
        options.fill_cache(false);
        let mut iterator = store.db().raw_iterator_cf_opt(family, options);
        let mut records = Entries::new();
        let mut scratch = Vec::new();
        iterator.seek_to_first();
        while let Some((key, stored)) = iterator.item() {
            if records.bytes() >= CHUNK_BYTES {
                return Ok((records, Some(key.to_vec())));
            }
            if let Section::Metadata(_) = section {
                records.push(key, stored);
            } else if section.is_inside(key, &self.bounds) {
                let Record { stamp, value } = Record::decode(stored)?;
                let at = store.inner.collector.committed_at(stamp)?;
                let is_current = matches!(section, Section::Newest(_)) && value.is_some();
                if is_current || at > horizon {
                    let stamp = Stamp::At(at);
                    records.push(key, Record { stamp, value }.encode(&mut scratch));
                }
            }
            iterator.next();
        }
        store.checked(iterator.status())?;
        Ok((records, None))
    }
}
