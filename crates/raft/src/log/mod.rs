//! The log that all groups of a disk store share.
//!
//! Groups queue records, and one thread writes all that wait as one *frame* with one `fdatasync`.
//! Frames fill numbered *segment* files (`format`). Each group keeps an index of its entries in
//! memory, and the commands themselves until they are applied (`group_log`).
//!
//! A frame is written only after the one before it is synced, so a crash can tear the last frame
//! alone, and nobody was told that this one was durable. `recovery` drops it, and refuses a log in
//! which a bad frame is followed by a good one.
//!
//! Segments are filled with zeros ahead of use (`files`): overwriting allocated blocks spares
//! `fdatasync` a commit of the file system's journal. They are deleted oldest first, once no group
//! needs them.

mod files;
mod format;
mod group_log;
mod recovery;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use albireo_storage::Disk;
use albireo_types::{Error, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use self::files::Segments;
use self::group_log::GroupIndex;
pub(crate) use self::group_log::GroupLog;
use self::writer::{Queue, Writer};
use crate::GroupId;

#[derive(Clone, Copy, Debug)]
pub struct LogSettings {
    /// The size at which a segment is closed. Its last frame may run past it.
    pub segment_bytes: u64,
    /// How much is logged between checkpoints. It bounds the work of a restart.
    pub checkpoint_bytes: u64,
}

impl Default for LogSettings {
    fn default() -> Self {
        LogSettings {
            segment_bytes: 16 << 20,
            checkpoint_bytes: 128 << 20,
        }
    }
}

pub(crate) struct SharedLog {
    segments: Arc<Segments>,
    queue: Arc<Queue>,
    checkpoint_due: Arc<Notify>,
    /// The groups found on disk. `None` marks one that has been claimed.
    groups: Mutex<HashMap<GroupId, Option<GroupIndex>>>,
    writer: Mutex<Option<JoinHandle<io::Result<()>>>>,
}

impl SharedLog {
    /// Recovers the log and starts its writer, which reports finished writes on `runtime`.
    pub fn open(
        disk: Arc<dyn Disk>,
        directory: &Path,
        settings: LogSettings,
        runtime: &Handle,
    ) -> Result<Arc<SharedLog>> {
        let segments = Arc::new(Segments::new(disk, directory)?);
        let recovered = recovery::recover(&segments)?;
        let queue = Arc::new(Queue::default());
        let checkpoint_due = Arc::new(Notify::new());
        let writer = Writer::new(
            segments.clone(),
            &recovered,
            settings,
            checkpoint_due.clone(),
        )?;
        let writer = writer.spawn(queue.clone(), runtime)?;
        let groups = recovered.groups.into_iter();
        Ok(Arc::new(SharedLog {
            segments,
            queue,
            checkpoint_due,
            groups: Mutex::new(groups.map(|(id, index)| (id, Some(index))).collect()),
            writer: Mutex::new(Some(writer)),
        }))
    }

    /// Hands out a group's part of the log, once.
    pub fn claim(&self, group: GroupId) -> Result<GroupLog> {
        let index = match self.groups.lock().insert(group, None) {
            Some(None) => return Err(Error::internal(format!("{group} is already open"))),
            Some(Some(index)) => index,
            None => GroupIndex::default(),
        };
        let (segments, queue) = (self.segments.clone(), self.queue.clone());
        Ok(GroupLog::new(group, index, segments, queue))
    }

    pub async fn checkpoint_due(&self) {
        self.checkpoint_due.notified().await;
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
