//! Background work: sealing, merging, repair, and removing files.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use albireo_storage::Keyspace;
use albireo_types::{Result, SqlState};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::segment::Segment;
use crate::store::{Context, Copies};

/// Upkeep polls, so that apply never pays for waking it.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const NICENESS: i32 = 5;

/// Removing files needs a flush of the row store, so it waits until they are this old or this
/// large.
const MAX_UNUSED_AGE: Duration = Duration::from_secs(120);
const MAX_UNUSED_BYTES: u64 = 512 << 20;

pub(crate) struct Upkeep {
    context: Arc<Context>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Upkeep {
    pub fn start(copies: Arc<Copies>) -> Result<Self> {
        let context = copies.context.clone();
        let builder = thread::Builder::new().name("column-upkeep".to_owned());
        let thread = context
            .settings
            .background
            .then(|| builder.spawn(move || run(&copies)));
        Ok(Self {
            context,
            thread: Mutex::new(thread.transpose()?),
        })
    }

    pub fn stop(&self) {
        self.context.closing.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.lock().take() {
            thread.thread().unpark();
            if thread.join().is_err() {
                tracing::error!("the column upkeep thread had panicked");
            }
        }
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Makes the calling thread give way to transactions and Raft.
pub fn lower_thread_priority() {
    // Linux gives each thread its own niceness. Elsewhere this would slow the whole process.
    if cfg!(target_os = "linux")
        && let Err(error) = rustix::process::nice(NICENESS)
    {
        tracing::warn!("could not lower the priority of a thread: {error}");
    }
}

fn run(copies: &Copies) {
    lower_thread_priority();
    let context = &copies.context;
    let mut failed_at = HashMap::<Keyspace, Instant>::new();
    while !context.closing.load(Ordering::Relaxed) {
        failed_at.retain(|_, at| at.elapsed() < RETRY_AFTER);
        for copy in copies.all() {
            if !failed_at.contains_key(&copy.space)
                && let Err(error) = copy.upkeep()
            {
                failed_at.insert(copy.space, Instant::now());
                // That state means a table that is just being created, changed or dropped.
                if error.state != SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE {
                    tracing::warn!(storage = %copy.space.storage, "column upkeep failed: {error}");
                }
            }
        }
        if let Err(error) = context.remove_retired(false) {
            tracing::warn!("could not remove unused segments: {error}");
        }
        thread::park_timeout(POLL_INTERVAL);
    }
}

/// Segments that the manifest no longer names.
#[derive(Default)]
pub(crate) struct Retired {
    /// Scans may still be reading these.
    pinned: Vec<Arc<Segment>>,
    unused: Vec<u64>,
    unused_bytes: u64,
    unused_since: Option<Instant>,
}

impl Context {
    /// The batch that stops naming the segments must have been written.
    pub fn retire(&self, segments: impl IntoIterator<Item = Arc<Segment>>) {
        self.retired.lock().pinned.extend(segments);
    }

    /// Removes the retired files that no scan reads, if there are enough of them or `now` is set.
    pub fn remove_retired(&self, now: bool) -> Result<()> {
        let mut guard = self.retired.lock();
        let retired = &mut *guard;
        for segment in retired
            .pinned
            .extract_if(.., |segment| Arc::strong_count(segment) == 1)
        {
            retired.unused.push(segment.id);
            retired.unused_bytes += segment.description.file_bytes();
            retired.unused_since.get_or_insert_with(Instant::now);
        }
        let is_due = |since: Instant| {
            now || since.elapsed() >= MAX_UNUSED_AGE || retired.unused_bytes >= MAX_UNUSED_BYTES
        };
        if !retired.unused_since.is_some_and(is_due) {
            return Ok(());
        }
        // Files that a failure leaves behind are removed at the next start.
        let unused = std::mem::take(&mut retired.unused);
        (retired.unused_bytes, retired.unused_since) = (0, None);
        drop(guard);

        // Until the flush, a crash would bring back a manifest that names them.
        self.store.flush()?;
        for id in unused {
            match self.files.disk.remove(&self.files.path(id)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }
}
