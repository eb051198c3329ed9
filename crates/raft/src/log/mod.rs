//! The log that all groups of a disk store share.
//!
//! Groups queue records, and one thread writes all that wait as one *frame* with one `fdatasync`.
//! Frames fill numbered *segment* files (`format`). Each group keeps an index of its entries in
//! memory, and the commands themselves until they are applied (`index`).
//!
//! A frame is written only after the one before it is synced, so a crash can tear the last frame
//! alone, and nobody was told that this one was durable. `recovery` drops it. Dropping a frame that
//! was synced and then damaged would be another matter: the replica would forget entries and votes
//! that it had acknowledged, and could help to elect a leader that lacks a committed entry. So the
//! log is refused if a bad frame is followed by a good one, or lies before the *witness*: a small
//! file that is told of each sync before anyone else is. The witness is not itself waited for, so
//! after a power cut it may know only of an older sync.
//!
//! Segments are filled with zeros ahead of use (`files`): overwriting allocated blocks spares
//! `fdatasync` a commit of the file system's journal. They are deleted oldest first, once no group
//! needs them.

mod files;
mod format;
mod group_log;
mod index;
mod recovery;
mod storage;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Duration;

use albireo_storage::Disk;
use albireo_types::Result;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use self::files::Segments;
pub use self::format::LogPosition;
pub(crate) use self::group_log::GroupLog;
use self::index::GroupIndex;
pub(crate) use self::storage::{LogStorage, Observer};
use self::writer::{Queue, Signals, Writer};
use crate::GroupId;

#[derive(Clone, Copy, Debug)]
pub struct LogSettings {
    /// The size at which a segment is closed. Its last frame may run past it.
    pub segment_bytes: u64,
    /// How much is logged between checkpoints. It bounds the work of a restart.
    pub checkpoint_bytes: u64,
    /// How much of the log is kept for replicas that are absent. Four times as much is kept for
    /// one that is catching up.
    pub retained_bytes: u64,
}

impl Default for LogSettings {
    fn default() -> Self {
        LogSettings {
            segment_bytes: 16 << 20,
            checkpoint_bytes: 128 << 20,
            retained_bytes: 256 << 20,
        }
    }
}

/// The oldest segments that are kept for the sake of other replicas.
#[derive(Clone, Copy)]
pub(crate) struct Retention {
    pub for_absent: u64,
    pub for_present: u64,
}

pub(crate) struct SharedLog {
    pub signals: Arc<Signals>,
    settings: LogSettings,
    segments: Arc<Segments>,
    queue: Arc<Queue>,
    groups: Mutex<BTreeMap<GroupId, GroupLog>>,
    writer: Mutex<Option<JoinHandle<io::Result<()>>>>,
}

impl SharedLog {
    /// Recovers the log and starts its writer, which reports finished writes on `runtime`.
    pub fn open(
        disk: Arc<dyn Disk>,
        directory: &Path,
        settings: LogSettings,
        runtime: &Handle,
    ) -> Result<SharedLog> {
        let segments = Arc::new(Segments::new(disk, directory)?);
        let recovered = recovery::recover(&segments)?;
        let queue = Arc::new(Queue::default());
        let signals = Arc::new(Signals::default());
        let writer = Writer::new(segments.clone(), &recovered, settings, signals.clone())?;
        let writer = writer.spawn(queue.clone(), runtime)?;
        let groups = recovered.groups.into_iter().map(|(id, index)| {
            (
                id,
                GroupLog::new(id, index, segments.clone(), queue.clone()),
            )
        });
        Ok(SharedLog {
            groups: Mutex::new(groups.collect()),
            signals,
            settings,
            segments,
            queue,
            writer: Mutex::new(Some(writer)),
        })
    }

    /// A group's part of the log, which is empty if the group is new.
    pub fn group(&self, id: GroupId) -> GroupLog {
        let new = || {
            let (segments, queue) = (self.segments.clone(), self.queue.clone());
            GroupLog::new(id, GroupIndex::default(), segments, queue)
        };
        self.groups.lock().entry(id).or_insert_with(new).clone()
    }

    pub fn find(&self, id: GroupId) -> Option<GroupLog> {
        self.groups.lock().get(&id).cloned()
    }

    /// Removed groups too.
    pub fn groups(&self) -> Vec<GroupLog> {
        self.groups.lock().values().cloned().collect()
    }

    /// How long the last sync took.
    pub fn sync_time(&self) -> Duration {
        Duration::from_micros(self.signals.last_sync_micros.load(Ordering::Relaxed))
    }

    pub fn retention(&self) -> Retention {
        let count = self.settings.retained_bytes / self.settings.segment_bytes.max(1);
        let newest = self.segments.newest();
        Retention {
            for_absent: newest.saturating_sub(count),
            for_present: newest.saturating_sub(count.saturating_mul(4)),
        }
    }

    /// Writes what is queued and stops the writer. Later writes fail.
    pub fn close(&self) -> io::Result<()> {
        self.queue.close();
        match self.writer.lock().take().map(JoinHandle::join) {
            Some(Ok(result)) => result,
            Some(Err(_)) => Err(io::Error::other("the log writer panicked")),
            None => Ok(()),
        }
    }
}
