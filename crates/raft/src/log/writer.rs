//! The thread that turns all waiting records into one write and one `fdatasync`.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use albireo_types::Error;
use bytes::Bytes;
use openraft::storage::IOFlushed;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;
use tokio::sync::{Notify, SetOnce, mpsc};

use super::LogSettings;
use super::files::{ActiveSegment, Chore, Janitor, Location, Segments};
use super::format::{FRAME_HEADER_BYTES, GroupState, LogPosition, Record, StoredMembers};
use super::group_log::GroupLog;
use super::recovery::Recovered;
use crate::GroupId;
use crate::config::Types;
use crate::watchdog::Stopwatch;

/// A frame takes no further record once it has this size, which bounds the writer's buffer.
const FULL_FRAME_BYTES: usize = 8 << 20;

/// A frame of this size pays for the growth of its file many times over, so a bulk load is not
/// made to write every segment twice, first as zeros.
const BULK_FRAME_BYTES: usize = 256 << 10;

pub(super) enum Job {
    Entry {
        /// Is told when the entry is synced, and where.
        log: GroupLog,
        id: LogPosition,
        serial: u64,
        content: Content,
    },
    Record(GroupId, Record),
    State {
        group: GroupId,
        state: Box<GroupState>,
        /// Once this record is durable, the group needs no older segment.
        oldest_segment: u64,
    },
    /// Goes into one frame, so that a crash leaves all of it or none.
    Atomic(Vec<Job>),
    /// The same for what is only moved out of old segments, and so brings no checkpoint nearer.
    Rewrite(Vec<Job>),
    /// Is completed when all that was queued before it is durable.
    Report(IOFlushed<Types>),
}

pub(super) enum Content {
    Blank,
    Members(StoredMembers),
    Command(Bytes),
}

/// An entry of the frame that is being written.
struct Written {
    log: GroupLog,
    index: u64,
    serial: u64,
    location: Option<Location>,
}

/// What the writer tells the host.
#[derive(Default)]
pub(crate) struct Signals {
    pub checkpoint_due: Notify,
    pub failure: SetOnce<Error>,
    pub fsyncs: AtomicU64,
    pub(super) last_sync_micros: AtomicU64,
    pub writing: Stopwatch,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiting {
    jobs: VecDeque<Job>,
    closed: bool,
}

impl Queue {
    pub fn push(&self, jobs: impl IntoIterator<Item = Job>) -> io::Result<()> {
        let mut waiting = self.waiting.lock();
        if waiting.closed {
            return Err(io::Error::other("the log is closed"));
        }
        waiting.jobs.extend(jobs);
        drop(waiting);
        self.changed.notify_one();
        Ok(())
    }

    pub fn close(&self) {
        self.waiting.lock().closed = true;
        self.changed.notify_one();
    }

    /// Adds the queued jobs to `jobs`, waiting for some if there are none. False once closed and empty.
    fn take(&self, jobs: &mut VecDeque<Job>) -> bool {
        let mut waiting = self.waiting.lock();
        while jobs.is_empty() && waiting.jobs.is_empty() && !waiting.closed {
            self.changed.wait(&mut waiting);
        }
        jobs.append(&mut waiting.jobs);
        !jobs.is_empty()
    }
}

type Reports = (Vec<IOFlushed<Types>>, Option<Error>);

pub(super) struct Writer {
    segments: Arc<Segments>,
    settings: LogSettings,
    active: ActiveSegment,
    janitor: Janitor,
    spare_requested: bool,
    /// The oldest segment that each group needs, by what has been written.
    needed: HashMap<GroupId, u64>,
    deleted_below: u64,
    bytes_since_checkpoint: u64,
    signals: Arc<Signals>,
    frame: Vec<u8>,
    written: Vec<Written>,
    needs_changed: bool,
    rewritten_bytes: usize,
}

impl Writer {
    pub fn new(
        segments: Arc<Segments>,
        recovered: &Recovered,
        settings: LogSettings,
        signals: Arc<Signals>,
    ) -> io::Result<Writer> {
        Ok(Writer {
            // A new segment leaves the remains of a torn frame behind for good.
            active: segments.start(recovered.end)?,
            janitor: Janitor::spawn(segments.clone())?,
            segments,
            settings,
            spare_requested: false,
            needed: recovered.needed.clone(),
            deleted_below: 0,
            bytes_since_checkpoint: 0,
            signals,
            frame: Vec::new(),
            written: Vec::new(),
            needs_changed: false,
            rewritten_bytes: 0,
        })
    }

    pub fn spawn(
        self,
        queue: Arc<Queue>,
        runtime: &Handle,
    ) -> io::Result<JoinHandle<io::Result<()>>> {
        let (reports, finished) = mpsc::unbounded_channel();
        runtime.spawn(deliver_reports(finished));
        std::thread::Builder::new()
            .name("raft-log".into())
            .spawn(move || self.run(&queue, &reports))
    }

    fn run(mut self, queue: &Queue, finished: &mpsc::UnboundedSender<Reports>) -> io::Result<()> {
        let mut jobs = VecDeque::new();
        // After a failed write or sync nothing is known of the file, so the failure is final.
        let mut failure = None;
        while queue.take(&mut jobs) {
            self.signals.writing.restart();
            let mut reports = Vec::new();
            if failure.is_none()
                && let Err(error) = self.write_frame(&mut jobs, &mut reports)
            {
                let error = Error::from(error).with_context("writing the replication log");
                let _ = self.signals.failure.set(error.clone());
                failure = Some(error);
            }
            if failure.is_some() {
                reports.extend(jobs.drain(..).filter_map(|job| match job {
                    Job::Report(report) => Some(report),
                    _ => None,
                }));
            }
            self.signals.writing.stop();
            // The runtime is gone only when nobody waits any more.
            let _ = finished.send((reports, failure.clone()));
        }
        let result = match failure {
            Some(error) => Err(io::Error::other(error)),
            None => self.segments.sync_witness(),
        };
        result.and(self.janitor.finish())
    }

    fn write_frame(
        &mut self,
        jobs: &mut VecDeque<Job>,
        reports: &mut Vec<IOFlushed<Types>>,
    ) -> io::Result<()> {
        let full = self.active.end >= self.settings.segment_bytes;
        if full || !self.active.preallocated && self.segments.has_spare() {
            self.active = self.segments.start(self.active.end)?;
            self.spare_requested &= !self.active.preallocated;
            self.janitor.ask(Chore::SyncWitness);
        }
        self.frame.clear();
        self.frame.resize(FRAME_HEADER_BYTES, 0);
        while let Some(job) = jobs.pop_front_if(|job| {
            self.frame.len() < FULL_FRAME_BYTES || matches!(job, Job::Report(_))
        }) {
            self.add(job, reports)?;
        }

        let active = &mut self.active;
        active.header.seal_frame(active.end, &mut self.frame)?;
        active.file.write_at(active.end, &self.frame)?;
        let began = Instant::now();
        active.file.sync()?;
        let micros = began.elapsed().as_micros() as u64;
        self.signals
            .last_sync_micros
            .store(micros, Ordering::Relaxed);
        active.end += self.frame.len() as u64;
        self.segments.write_witness(active)?;
        self.signals.fsyncs.fetch_add(1, Ordering::Relaxed);
        for entry in self.written.drain(..) {
            entry
                .log
                .mark_synced(entry.index, entry.serial, entry.location);
        }
        self.plan_upkeep();
        Ok(())
    }

    fn add(&mut self, job: Job, reports: &mut Vec<IOFlushed<Types>>) -> io::Result<()> {
        match job {
            Job::Entry {
                log,
                id,
                serial,
                content,
            } => {
                let group = log.group();
                let mut location = None;
                match content {
                    Content::Blank => self.add_record(group, &Record::Blank(id))?,
                    Content::Members(members) => {
                        self.add_record(group, &Record::Members(id, members))?
                    }
                    Content::Command(bytes) => {
                        location = Some(self.add_command(group, id, &bytes)?)
                    }
                }
                self.written.push(Written {
                    log,
                    index: id.index,
                    serial,
                    location,
                });
            }
            Job::Record(group, record) => self.add_record(group, &record)?,
            Job::State {
                group,
                state,
                oldest_segment,
            } => {
                self.add_record(group, &Record::State(state))?;
                self.needed.insert(group, oldest_segment);
                self.needs_changed = true;
            }
            Job::Atomic(jobs) => jobs
                .into_iter()
                .try_for_each(|job| self.add(job, reports))?,
            Job::Rewrite(jobs) => {
                let start = self.frame.len();
                self.add(Job::Atomic(jobs), reports)?;
                self.rewritten_bytes += self.frame.len() - start;
            }
            Job::Report(report) => reports.push(report),
        }
        Ok(())
    }

    fn add_record(&mut self, group: GroupId, record: &Record) -> io::Result<()> {
        self.needed
            .entry(group)
            .or_insert(self.active.header.sequence);
        record.encode(group, &mut self.frame)
    }

    fn add_command(
        &mut self,
        group: GroupId,
        id: LogPosition,
        bytes: &[u8],
    ) -> io::Result<Location> {
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let crc = crc32fast::hash(bytes);
        self.add_record(group, &Record::Command { id, length, crc })?;
        let offset = self.active.end + self.frame.len() as u64;
        self.frame.extend_from_slice(bytes);
        Ok(Location {
            segment: self.active.header.sequence,
            offset,
            length,
            crc,
        })
    }

    fn plan_upkeep(&mut self) {
        let new_bytes = self.frame.len() - std::mem::take(&mut self.rewritten_bytes);
        self.bytes_since_checkpoint += new_bytes as u64;
        if self.bytes_since_checkpoint >= self.settings.checkpoint_bytes {
            self.bytes_since_checkpoint = 0;
            self.signals.checkpoint_due.notify_one();
        }

        let size = self.settings.segment_bytes;
        let small = self.frame.len() < BULK_FRAME_BYTES;
        let spare_needed_soon = !self.active.preallocated || self.active.end > size / 2;
        if small && spare_needed_soon && !self.spare_requested {
            self.spare_requested = true;
            self.janitor.ask(Chore::PrepareSpare { size });
        }

        if std::mem::take(&mut self.needs_changed)
            && let Some(&oldest) = self.needed.values().min()
            && oldest > self.deleted_below
        {
            self.deleted_below = oldest;
            self.janitor.ask(Chore::DeleteBelow(oldest));
        }
        if self.frame.capacity() > 4 * FULL_FRAME_BYTES {
            self.frame = Vec::new();
        }
    }
}

/// Completes reports on the groups' own thread.
///
/// When a completion arrives within a microsecond of openraft forwarding the previous one, it
/// sleeps for the rest of that microsecond, which Tokio's timer rounds up to a millisecond. From
/// the same thread, none can arrive while the forwarder runs.
async fn deliver_reports(mut finished: mpsc::UnboundedReceiver<Reports>) {
    while let Some((reports, failure)) = finished.recv().await {
        for report in reports {
            report.io_completed(match &failure {
                None => Ok(()),
                Some(error) => Err(io::Error::other(error.clone())),
            });
        }
    }
}
