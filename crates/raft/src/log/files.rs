//! The segment files of a log, and the thread that prepares and deletes them.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use albireo_storage::{Disk, DiskFile};
use albireo_types::{Error, SqlState};
use bytes::Bytes;
use parking_lot::Mutex;

use super::format::{SegmentHeader, Witness};

/// A file full of zeros that will become a segment.
const SPARE_NAME: &str = "spare.tmp";
/// An empty file that is becoming a segment because no spare was ready.
const EMPTY_NAME: &str = "empty.tmp";
const WITNESS_NAME: &str = "synced";
/// Zeros are synced in pieces of this size, so that no commit waits behind a whole segment of them.
const FILL_BYTES: usize = 1 << 20;

/// Where a command lies on disk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Location {
    pub segment: u64,
    pub offset: u64,
    pub length: u32,
    pub crc: u32,
}

pub(super) struct StoredCommand {
    file: Arc<dyn DiskFile>,
    location: Location,
}

pub(super) struct Segments {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    open: Mutex<BTreeMap<u64, Arc<dyn DiskFile>>>,
    spare: Mutex<Option<Arc<dyn DiskFile>>>,
    witness: Arc<dyn DiskFile>,
}

impl Segments {
    pub fn new(disk: Arc<dyn Disk>, directory: &Path) -> io::Result<Segments> {
        disk.create_directory(directory)?;
        let mut open = BTreeMap::new();
        for path in disk.list(directory)? {
            let name = path.file_name().and_then(|name| name.to_str());
            let number = name.and_then(|name| name.strip_suffix(".log"));
            if let Some(sequence) = number.and_then(|number| number.parse().ok()) {
                open.insert(sequence, disk.open(&path)?);
            }
        }
        let witness = directory.join(WITNESS_NAME);
        let witness = match disk.open(&witness) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => disk.create(&witness)?,
            opened => opened?,
        };
        Ok(Segments {
            disk,
            witness,
            directory: directory.to_owned(),
            open: Mutex::new(open),
            spare: Mutex::new(None),
        })
    }

    pub fn path(&self, sequence: u64) -> PathBuf {
        self.directory.join(format!("{sequence:012}.log"))
    }

    pub fn all(&self) -> Vec<(u64, Arc<dyn DiskFile>)> {
        self.open.lock().clone().into_iter().collect()
    }

    pub fn newest(&self) -> u64 {
        self.open.lock().keys().next_back().copied().unwrap_or(0)
    }

    /// Prepares to read a command. The result stays readable if its segment is deleted.
    pub fn find(&self, location: Location) -> io::Result<StoredCommand> {
        let file = self.open.lock().get(&location.segment).cloned();
        let file = file.ok_or_else(|| self.problem(location, "has been deleted"))?;
        Ok(StoredCommand { file, location })
    }

    pub fn read(&self, command: &StoredCommand) -> io::Result<Bytes> {
        let location = command.location;
        let mut bytes = vec![0; location.length as usize];
        command.file.read_at(location.offset, &mut bytes)?;
        if crc32fast::hash(&bytes) != location.crc {
            let problem = format!("is damaged at byte {}", location.offset);
            return Err(self.problem(location, &problem));
        }
        Ok(bytes.into())
    }

    fn problem(&self, location: Location, problem: &str) -> io::Error {
        let error = self.damaged(location.segment, problem);
        io::Error::new(io::ErrorKind::InvalidData, error)
    }

    pub fn damaged(&self, sequence: u64, problem: &str) -> Error {
        let path = self.path(sequence);
        let message = format!("log segment \"{}\" {problem}", path.display());
        Error::new(SqlState::DATA_CORRUPTED, message)
    }

    pub fn witness(&self) -> io::Result<Option<Witness>> {
        let mut bytes = vec![0; self.witness.size()? as usize];
        self.witness.read_at(0, &mut bytes)?;
        Ok(Witness::decode(&bytes))
    }

    /// Notes that `active` is synced to its end. The note is true whenever it reaches the disk.
    pub fn write_witness(&self, active: &ActiveSegment) -> io::Result<()> {
        let witness = Witness {
            segment: active.header.sequence,
            end: active.end,
        };
        self.witness.write_at(0, &witness.encode())
    }

    pub fn sync_witness(&self) -> io::Result<()> {
        self.witness.sync()
    }

    pub fn has_spare(&self) -> bool {
        self.spare.lock().is_some()
    }

    /// Adds a segment. It gets its name only once its header is durable.
    pub fn start(&self, previous_end: u64) -> io::Result<ActiveSegment> {
        let sequence = self.newest() + 1;
        let header = SegmentHeader {
            sequence,
            salt: RandomState::new().hash_one(sequence),
            previous_end,
        };
        let spare = self.spare.lock().take();
        let preallocated = spare.is_some();
        let temporary = self
            .directory
            .join(if preallocated { SPARE_NAME } else { EMPTY_NAME });
        let file = match spare {
            Some(file) => file,
            None => self.disk.create(&temporary)?,
        };
        let bytes = header.encode();
        file.write_at(0, &bytes)?;
        file.sync()?;
        self.disk.rename(&temporary, &self.path(sequence))?;
        self.disk.sync_directory(&self.directory)?;
        self.open.lock().insert(sequence, file.clone());
        Ok(ActiveSegment {
            file,
            header,
            end: bytes.len() as u64,
            preallocated,
        })
    }

    fn prepare_spare(&self, size: u64) -> io::Result<()> {
        let file = self.disk.create(&self.directory.join(SPARE_NAME))?;
        let zeros = vec![0; FILL_BYTES];
        for offset in (0..size).step_by(FILL_BYTES) {
            let length = (size - offset).min(FILL_BYTES as u64) as usize;
            file.write_at(offset, &zeros[..length])?;
            file.sync()?;
        }
        *self.spare.lock() = Some(file);
        Ok(())
    }

    /// Deletes oldest first, and durably, so that a crash leaves no gap in the sequence.
    fn delete_below(&self, limit: u64) -> io::Result<()> {
        let unused: Vec<u64> = self.open.lock().range(..limit).map(|(&n, _)| n).collect();
        for sequence in unused {
            self.disk.remove(&self.path(sequence))?;
            // Closing the file frees its blocks, which is slow: do that outside the lock.
            let file = self.open.lock().remove(&sequence);
            drop(file);
            self.disk.sync_directory(&self.directory)?;
        }
        Ok(())
    }
}

/// The segment being written.
pub(super) struct ActiveSegment {
    pub file: Arc<dyn DiskFile>,
    pub header: SegmentHeader,
    pub end: u64,
    pub preallocated: bool,
}

pub(super) enum Chore {
    PrepareSpare { size: u64 },
    DeleteBelow(u64),
    SyncWitness,
}

/// Does the slow file work beside the writer. The log stays correct if that work fails.
pub(super) struct Janitor {
    chores: mpsc::Sender<Chore>,
    thread: JoinHandle<()>,
}

impl Janitor {
    pub fn spawn(segments: Arc<Segments>) -> io::Result<Janitor> {
        let (chores, queue) = mpsc::channel();
        let work = move || {
            for chore in queue {
                let result = match chore {
                    Chore::PrepareSpare { size } => segments.prepare_spare(size),
                    Chore::DeleteBelow(limit) => segments.delete_below(limit),
                    Chore::SyncWitness => segments.sync_witness(),
                };
                if let Err(error) = result {
                    let directory = segments.directory.display();
                    tracing::warn!("could not maintain the log in \"{directory}\": {error}");
                }
            }
        };
        let thread = std::thread::Builder::new().name("raft-janitor".into());
        Ok(Janitor {
            chores,
            thread: thread.spawn(work)?,
        })
    }

    pub fn ask(&self, chore: Chore) {
        // The thread ends only in `finish`.
        let _ = self.chores.send(chore);
    }

    pub fn finish(self) -> io::Result<()> {
        drop(self.chores);
        let joined = self.thread.join();
        joined.map_err(|_| io::Error::other("the log's janitor panicked"))
    }
}
