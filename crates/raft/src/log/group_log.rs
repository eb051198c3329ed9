//! One group's part of the shared log.
//!
//! Records are queued under the lock of the index, so the file sees changes in the order of memory.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use albireo_types::{Error, Result, SqlState};
use openraft::EntryPayload;
use openraft::storage::IOFlushed;
use openraft::type_config::TypeConfigExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::Retention;
use super::files::{Location, Segments, StoredCommand};
use super::format::{LogPosition, Prefix, Record, StoredMembers};
use super::index::{Body, GroupIndex};
use super::writer::{Content, Job, Queue};
use crate::config::{CommandBytes, Entry, Membership, NOBODY, SnapshotMeta, Types, Vote};
use crate::{FOUNDING_INDEX, GroupId, Members};

/// Reading more than this from the disk is left to a blocking thread.
const INLINE_READ_BYTES: usize = 64 << 10;

/// A group whose entries take less than this has them written anew, so that it pins no old segment.
const IDLE_LOG_BYTES: usize = 16 << 10;

/// The same for entries that have outlived retention, as in a group that has lost its quorum.
const STUCK_LOG_BYTES: usize = 16 << 20;

/// No election reaches a term this far above that of the last entry.
const FORCED_TERM_GAP: u64 = 1 << 32;

#[derive(Clone)]
pub(crate) struct GroupLog(Arc<Inner>);

struct Inner {
    group: GroupId,
    index: Mutex<GroupIndex>,
    synced: Notify,
    segments: Arc<Segments>,
    queue: Arc<Queue>,
}

/// Entries whose commands may yet have to be read from the disk.
#[derive(Default)]
struct Reading {
    entries: Vec<Entry>,
    stored: Vec<(usize, StoredCommand)>,
    stored_bytes: usize,
}

impl Reading {
    fn finish(mut self, segments: &Segments) -> io::Result<Vec<Entry>> {
        for (position, command) in self.stored {
            let command = CommandBytes(segments.read(&command)?);
            self.entries[position].payload = EntryPayload::Normal(command);
        }
        Ok(self.entries)
    }
}

impl GroupLog {
    pub(super) fn new(
        group: GroupId,
        index: GroupIndex,
        segments: Arc<Segments>,
        queue: Arc<Queue>,
    ) -> GroupLog {
        GroupLog(Arc::new(Inner {
            group,
            index: Mutex::new(index),
            synced: Notify::new(),
            segments,
            queue,
        }))
    }

    pub(super) fn index(&self) -> MutexGuard<'_, GroupIndex> {
        self.0.index.lock()
    }

    pub fn group(&self) -> GroupId {
        self.0.group
    }

    pub fn vote(&self) -> Option<Vote> {
        self.index().state.vote.map(Vote::from)
    }

    pub fn is_removed(&self) -> bool {
        self.index().state.is_removed
    }

    /// Whether a replica was created here, and has not been removed since.
    pub fn exists(&self) -> bool {
        let index = self.index();
        index.state.vote.is_some() && !index.state.is_removed
    }

    pub fn last(&self) -> Option<LogPosition> {
        self.index().last()
    }

    pub fn purged_index(&self) -> u64 {
        self.index().purged().map_or(0, |purged| purged.index)
    }

    pub fn committed_index(&self) -> u64 {
        self.index().state.committed
    }

    /// How far a candidate's log must reach to get this replica's vote.
    pub fn voting_position(&self) -> Option<LogPosition> {
        self.index().voting_position()
    }

    /// Whether the replica has all that it ever acknowledged, as a candidate must.
    pub fn is_whole(&self) -> bool {
        let index = self.index();
        !index.is_hidden && index.last() >= index.state.forgotten
    }

    /// The members by the end of the log, which are the ones that count, committed or not.
    pub fn members(&self) -> Members {
        Members::from(&self.point_at(u64::MAX).last_membership)
    }

    pub fn point_at(&self, index: u64) -> SnapshotMeta {
        self.index().point_at(index)
    }

    /// The index of the last command at or below `limit`; 0 for none.
    pub fn last_command_through(&self, limit: u64) -> u64 {
        let index = self.index();
        index.last_command_among(index.position(limit + 1))
    }

    /// The last index that lies wholly before `segment`.
    pub fn last_before_segment(&self, segment: u64) -> u64 {
        let index = self.index();
        let count = index.slots.partition_point(|slot| slot.segment < segment);
        count
            .checked_sub(1)
            .map_or(0, |last| index.slots[last].id.index)
    }

    pub(super) fn mark_synced(&self, index: u64, serial: u64, location: Option<Location>) {
        self.index().mark_synced(index, serial, location);
        self.0.synced.notify_waiters();
    }

    /// Waits until the entry at `index` is on this disk. It never returns if the log has failed.
    pub async fn synced(&self, index: u64) {
        loop {
            let synced = self.0.synced.notified();
            if self.index().is_synced(index) {
                return;
            }
            synced.await;
        }
    }

    pub fn mark_applied(&self, index: u64) {
        self.index().mark_applied(index);
    }

    /// Reads the entries in `range`, and stops after the one that reaches `max_bytes`.
    pub async fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let reading = self.begin_reading(&self.index(), range, max_bytes)?;
        if reading.stored_bytes <= INLINE_READ_BYTES {
            return reading.finish(&self.0.segments);
        }
        let segments = self.0.segments.clone();
        tokio::task::spawn_blocking(move || reading.finish(&segments)).await?
    }

    fn begin_reading(
        &self,
        index: &GroupIndex,
        range: Range<u64>,
        max_bytes: usize,
    ) -> io::Result<Reading> {
        let mut reading = Reading::default();
        let mut size = 0;
        for slot in index.slots.range(index.position(range.start)..) {
            if slot.id.index >= range.end || size >= max_bytes {
                break;
            }
            size += size_of::<Entry>() + slot.body.command_length().unwrap_or(0);
            let payload = match &slot.body {
                Body::Blank => EntryPayload::Blank,
                Body::Members(members) => EntryPayload::Membership((&**members).into()),
                Body::Cached(bytes, _) => EntryPayload::Normal(CommandBytes(bytes.clone())),
                Body::Stored(location) => {
                    let command = self.0.segments.find(*location)?;
                    reading.stored.push((reading.entries.len(), command));
                    reading.stored_bytes += location.length as usize;
                    EntryPayload::Blank
                }
            };
            let log_id = slot.id.into();
            reading.entries.push(Entry { log_id, payload });
        }
        Ok(reading)
    }

    pub(super) fn append(
        &self,
        entries: impl IntoIterator<Item = Entry>,
        report: IOFlushed<Types>,
    ) -> io::Result<()> {
        let mut index = self.index();
        // The commit index rides along, so that it costs no write of its own.
        let committed = std::mem::take(&mut index.has_unlogged_commit)
            .then(|| Job::Record(self.group(), Record::Committed(index.state.committed)));
        let entries = entries
            .into_iter()
            .map(|entry| self.stage(&mut index, entry));
        let jobs = committed.into_iter().chain(entries);
        self.0.queue.push(jobs.chain([Job::Report(report)]))
    }

    fn stage(&self, index: &mut GroupIndex, entry: Entry) -> Job {
        let id = entry.log_id.into();
        let content = content_of(entry);
        let body = match &content {
            Content::Blank => Body::Blank,
            Content::Members(members) => Body::Members(Box::new(members.clone())),
            Content::Command(bytes) => Body::Cached(bytes.clone(), None),
        };
        let serial = index.push(id, self.0.segments.newest(), body);
        Job::Entry {
            log: self.clone(),
            id,
            serial,
            content,
        }
    }

    pub(super) fn truncate(&self, from: u64) -> io::Result<()> {
        let mut index = self.index();
        index.truncate(from);
        self.0
            .queue
            .push([Job::Record(self.group(), Record::Truncate(from))])
    }

    pub fn purge_through(&self, last: LogPosition) -> io::Result<()> {
        let mut index = self.index();
        index.purge_through(last);
        self.release(&mut index, IDLE_LOG_BYTES)
    }

    /// Lets go of as many old segments as it can without purging.
    pub fn release_segments(&self, retention: Retention) -> io::Result<()> {
        let mut index = self.index();

        let oldest = index.oldest_segment();
        let is_stuck = oldest.is_some_and(|oldest| oldest < retention.for_present);
        let limit = if is_stuck {
            STUCK_LOG_BYTES
        } else {
            IDLE_LOG_BYTES
        };
        self.release(&mut index, limit)
    }

    /// Logs the group's state again, and its entries too if they are old and below `max_bytes`.
    fn release(&self, index: &mut GroupIndex, max_bytes: usize) -> io::Result<()> {
        let newest = self.0.segments.newest();
        let mut jobs = Vec::new();
        let is_old = index
            .oldest_segment()
            .is_some_and(|oldest| oldest + 1 < newest);
        let overhead = index.slots.len() * size_of::<LogPosition>();
        if is_old && overhead < max_bytes && overhead + index.command_bytes() as usize <= max_bytes
        {
            let reading = self.begin_reading(index, 0..u64::MAX, usize::MAX)?;
            let entries = reading.finish(&self.0.segments)?;
            for (slot, entry) in index.slots.iter_mut().zip(entries) {
                slot.segment = newest;
                jobs.push(Job::Entry {
                    log: self.clone(),
                    id: slot.id,
                    serial: slot.serial,
                    content: content_of(entry),
                });
            }
        }
        jobs.push(self.state_job(index));
        // In recovery, the first entry replaces all that follow it.
        self.0.queue.push([Job::Rewrite(jobs)])
    }

    fn state_job(&self, index: &GroupIndex) -> Job {
        let oldest_segment = index.oldest_segment();
        Job::State {
            group: self.group(),
            state: Box::new(index.state.clone()),
            oldest_segment: oldest_segment.unwrap_or_else(|| self.0.segments.newest()),
        }
    }

    /// Changes the group's state, and waits until that and the returned job are durable together.
    pub(super) async fn change(
        &self,
        change: impl FnOnce(&mut GroupIndex) -> Option<Job>,
    ) -> io::Result<()> {
        let (sender, receiver) = Types::oneshot();
        {
            let mut index = self.index();
            let mut jobs = Vec::from_iter(change(&mut index));
            jobs.push(self.state_job(&index));
            let report = Job::Report(IOFlushed::signal(sender));
            self.0.queue.push([Job::Atomic(jobs), report])?;
        }
        receiver.await.map_err(io::Error::other)?
    }

    fn forget(&self, index: &mut GroupIndex) -> Job {
        index.forget();
        Job::Record(self.group(), Record::Truncate(0))
    }

    /// Starts after a purged entry, so that whoever joins later needs a snapshot.
    pub async fn found(&self, membership: &Membership, first_leader: u64) -> io::Result<()> {
        let last = LogPosition {
            term: 1,
            index: FOUNDING_INDEX,
        };
        let found = self.change(|index| {
            index.state.vote = Some(Vote::new(last.term, first_leader).into());
            index.start_after(Prefix {
                last,
                last_command: 0,
                members: Some((last, membership.into())),
            });
            None
        });
        found.await
    }

    /// Creates a replica that has no entries. One that was removed keeps its vote.
    pub async fn create_blank(&self) -> io::Result<()> {
        let created = self.change(|index| {
            index.state.vote.get_or_insert(Vote::new(0, NOBODY).into());
            index.state.is_removed = false;
            None
        });
        created.await
    }

    pub async fn remove(&self) -> io::Result<()> {
        let removed = self.change(|index| {
            index.state.vote.get_or_insert(Vote::new(0, NOBODY).into());
            index.state.is_removed = true;
            index.state.installing = None;
            Some(self.forget(index))
        });
        removed.await
    }

    /// Forgets the vote and any removal too, as if the group had never been here.
    pub async fn erase(&self) -> io::Result<()> {
        let erased = self.change(|index| {
            let job = self.forget(index);
            index.state = Default::default();
            Some(job)
        });
        erased.await
    }

    /// Appends a membership that nobody agreed to.
    ///
    /// Its term depends on the last entry's alone. So where two survivors give it the same position,
    /// they had the same log, as Raft's log matching requires.
    pub async fn force_members(&self, membership: Membership) -> io::Result<()> {
        let forced = self.change(|index| {
            let last = index.last()?;
            let id = LogPosition {
                term: last.term + FORCED_TERM_GAP,
                index: last.index + 1,
            };
            let vote = Vote::new(id.term, NOBODY);
            if index
                .state
                .vote
                .is_none_or(|saved| Vote::from(saved) < vote)
            {
                index.state.vote = Some(vote.into());
            }
            index.state.forgotten = None;
            let payload = EntryPayload::Membership(membership);
            Some(self.stage(
                index,
                Entry {
                    log_id: id.into(),
                    payload,
                },
            ))
        });
        forced.await
    }

    /// Notes the snapshot before the state machine takes it, since the machine keeps only its index.
    pub async fn begin_install(&self, snapshot: &SnapshotMeta) -> io::Result<()> {
        let membership = &snapshot.last_membership;
        let members = membership
            .log_id()
            .map(|id| (id.into(), StoredMembers::from(membership.membership())));
        let prefix = snapshot.last_log_id.map(|last| Prefix {
            last: last.into(),
            last_command: last.index,
            members,
        });
        let begun = self.change(|index| {
            index.state.installing = prefix;
            index.is_hidden.then(|| self.forget(index))
        });
        begun.await
    }

    pub async fn finish_install(&self) -> io::Result<()> {
        let finished = self.change(|index| {
            let prefix = index.state.installing.take()?;
            index.start_after(prefix);
            index.is_hidden = false;
            None
        });
        finished.await
    }

    /// Squares the log with a state machine that is durable up to `durable_index`, or is empty.
    pub async fn reconcile(&self, durable_index: u64, is_empty: bool) -> Result<()> {
        let installing = self
            .index()
            .state
            .installing
            .as_ref()
            .map(|prefix| prefix.last.index);
        match installing {
            Some(index) if index == durable_index && !is_empty => self.finish_install().await?,
            Some(_) if durable_index > 0 && !is_empty => {
                let abandoned = self.change(|index| {
                    index.state.installing = None;
                    None
                });
                abandoned.await?;
            }
            _ => {}
        }

        let mut index = self.index();
        index.is_hidden = is_empty || index.state.installing.is_some();
        let needed = index
            .state
            .purged
            .as_ref()
            .map_or(0, |prefix| prefix.last_command);
        let last = index.last().map_or(0, |last| last.index);
        if index.is_hidden || (needed..=last).contains(&durable_index) {
            return Ok(());
        }
        let message = format!(
            "the log of {} does not continue from entry {durable_index}, where its stored data ends",
            self.group()
        );
        Err(Error::new(SqlState::DATA_CORRUPTED, message)
            .with_hint("Files of the data directory are missing or come from different times."))
    }
}

fn content_of(entry: Entry) -> Content {
    match entry.payload {
        EntryPayload::Blank => Content::Blank,
        EntryPayload::Membership(membership) => Content::Members((&membership).into()),
        EntryPayload::Normal(CommandBytes(bytes)) => Content::Command(bytes),
    }
}
