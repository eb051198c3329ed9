//! One group's part of the shared log, as openraft sees it.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::TypeConfigExt;
use openraft::{EntryPayload, LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;

use super::files::{Location, Segments};
use super::format::{EntryId, GroupState, Members, Record};
use super::writer::{Job, Queue};
use crate::GroupId;
use crate::config::{CommandBytes, Entry, LogId, SnapshotMeta, StoredMembership, Types, Vote};

/// The most that one request for entries to replicate returns, beyond its first entry.
const REPLICATION_BATCH_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub(super) struct Slot {
    pub id: EntryId,
    /// The entry lies in this segment or a later one.
    pub segment: u64,
    pub body: Body,
}

#[derive(Clone)]
pub(super) enum Body {
    Blank,
    Members(Box<Members>),
    /// A command that is not yet applied, or not yet handed to the disk.
    Cached(Bytes, Option<Location>),
    Stored(Location),
}

impl Body {
    fn command_length(&self) -> Option<usize> {
        match self {
            Body::Cached(bytes, _) => Some(bytes.len()),
            Body::Stored(location) => Some(location.length as usize),
            Body::Blank | Body::Members(_) => None,
        }
    }
}

/// A group's unpurged entries, in order.
#[derive(Default)]
pub(super) struct GroupIndex {
    state: GroupState,
    slots: VecDeque<Slot>,
    applied_below: u64,
    /// No command below this index is cached.
    evicted_below: u64,
}

impl GroupIndex {
    /// The position of the first slot at or above `index`.
    fn position(&self, index: u64) -> usize {
        let first = self.slots.front().map_or(0, |slot| slot.id.index);
        let guess = index.saturating_sub(first) as usize;
        match (self.slots.get(guess), self.slots.back()) {
            (Some(slot), _) if slot.id.index == index => guess,
            (_, Some(last)) if last.id.index < index => self.slots.len(),
            _ => self.slots.partition_point(|slot| slot.id.index < index),
        }
    }

    pub fn push(&mut self, slot: Slot) {
        self.truncate(slot.id.index);
        self.slots.push_back(slot);
    }

    pub fn truncate(&mut self, from: u64) {
        self.slots.truncate(self.position(from));
        self.evicted_below = self.evicted_below.min(from);
    }

    pub fn restore_state(&mut self, state: GroupState) {
        if let Some(purged) = state.purged {
            self.slots.drain(..self.position(purged.index + 1));
        }
        self.state = state;
    }

    fn purge_through(&mut self, id: EntryId) {
        if self
            .state
            .purged
            .is_some_and(|purged| purged.index > id.index)
        {
            return;
        }
        for slot in self.slots.drain(..self.position(id.index + 1)) {
            match slot.body {
                Body::Blank => {}
                Body::Members(members) => self.state.purged_members = Some((slot.id, *members)),
                Body::Cached(..) | Body::Stored(_) => self.state.purged_command = slot.id.index,
            }
        }
        self.state.purged = Some(id);
    }

    pub fn set_location(&mut self, id: EntryId, location: Location) {
        let position = self.position(id.index);
        // The entry may have been truncated, and even replaced, while it waited for the writer.
        if let Some(slot) = self.slots.get_mut(position).filter(|slot| slot.id == id)
            && let Body::Cached(_, place) = &mut slot.body
        {
            *place = Some(location);
        }
    }

    /// Frees the applied commands. A sole replica applies only what is on disk, so each can be
    /// read back from there.
    fn evict_applied(&mut self) {
        let start = self.position(self.evicted_below);
        for slot in self.slots.range_mut(start..) {
            match slot.body {
                _ if slot.id.index >= self.applied_below => break,
                Body::Cached(_, None) => break,
                Body::Cached(_, Some(location)) => slot.body = Body::Stored(location),
                _ => {}
            }
            self.evicted_below = slot.id.index + 1;
        }
    }

    pub fn oldest_segment(&self) -> Option<u64> {
        self.slots.front().map(|slot| slot.segment)
    }

    pub fn command_bytes(&self) -> u64 {
        let lengths = self
            .slots
            .iter()
            .filter_map(|slot| slot.body.command_length());
        lengths.sum::<usize>() as u64
    }

    pub fn is_contiguous(&self) -> bool {
        let first = self.state.purged.map_or(0, |purged| purged.index + 1);
        let indexes = self.slots.iter().map(|slot| slot.id.index);
        indexes.eq(first..first + self.slots.len() as u64)
    }

    fn last(&self) -> Option<EntryId> {
        self.slots.back().map(|slot| slot.id).or(self.state.purged)
    }

    /// The membership in force after the first `count` slots.
    fn members_after(&self, count: usize) -> Option<(EntryId, &Members)> {
        let mut newest_first = self.slots.range(..count).rev();
        let logged = newest_first.find_map(|slot| match &slot.body {
            Body::Members(members) => Some((slot.id, &**members)),
            _ => None,
        });
        let purged = self.state.purged_members.as_ref();
        logged.or(purged.map(|(id, members)| (*id, members)))
    }
}

#[derive(Clone)]
pub(crate) struct GroupLog {
    group: GroupId,
    index: Arc<Mutex<GroupIndex>>,
    segments: Arc<Segments>,
    queue: Arc<Queue>,
}

impl GroupLog {
    pub(super) fn new(
        group: GroupId,
        index: GroupIndex,
        segments: Arc<Segments>,
        queue: Arc<Queue>,
    ) -> GroupLog {
        GroupLog {
            group,
            index: Arc::new(Mutex::new(index)),
            segments,
            queue,
        }
    }

    pub fn group(&self) -> GroupId {
        self.group
    }

    /// The voters by the end of the log; none if the group has not been founded.
    pub fn voters(&self) -> Vec<u64> {
        let index = self.index.lock();
        let members = index.members_after(index.slots.len());
        members.map_or(Vec::new(), |(_, members)| members.voters.concat())
    }

    /// Whether the log holds `command`, or held it, and still holds all commands after it.
    pub fn can_replay_after(&self, command: u64) -> bool {
        let index = self.index.lock();
        let last = index.last().map_or(0, |id| id.index);
        (index.state.purged_command..=last).contains(&command)
    }

    /// The last entry that a state machine holding the commands up to `command` has no use for:
    /// that command, or one of the applied entries of Raft's own that follow it.
    pub fn point_after(&self, command: u64) -> SnapshotMeta {
        let index = self.index.lock();
        let mut count = if command == 0 {
            0
        } else {
            index.position(command + 1)
        };
        count += index
            .slots
            .range(count..)
            .take_while(|slot| slot.body.command_length().is_none())
            .take_while(|slot| slot.id.index < index.applied_below)
            .count();
        let last = count.checked_sub(1).map(|last| index.slots[last].id);
        let members = index.members_after(count);
        SnapshotMeta {
            last_log_id: last.or(index.state.purged).map(LogId::from),
            last_membership: members.map_or_else(StoredMembership::default, |(id, members)| {
                StoredMembership::new(Some(id.into()), members.into())
            }),
        }
    }

    pub fn mark_applied_below(&self, next: u64) {
        let mut index = self.index.lock();
        index.applied_below = next;
        index.evict_applied();
    }

    /// Reads the entries in `range`, and stops after the one that reaches `max_bytes`.
    pub fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut on_disk = Vec::new();
        let mut size = 0;
        let index = self.index.lock();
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
                    on_disk.push((entries.len(), *location));
                    EntryPayload::Blank
                }
            };
            let log_id = slot.id.into();
            entries.push(Entry { log_id, payload });
        }
        drop(index);
        for (position, location) in on_disk {
            let command = CommandBytes(self.segments.read(location)?);
            entries[position].payload = EntryPayload::Normal(command);
        }
        Ok(entries)
    }

    pub fn purge_through(&self, log_id: LogId) {
        self.index.lock().purge_through(log_id.into());
        self.rewrite_state();
    }

    /// Logs the group's state again, which releases the segments before its oldest entry.
    pub fn rewrite_state(&self) {
        // On a closed log this only leaves more to replay.
        let _ = self.queue_state(None);
    }

    fn queue_state(&self, report: Option<IOFlushed<Types>>) -> io::Result<()> {
        // Queued under the lock, so that the last record on disk is the newest state.
        let index = self.index.lock();
        let oldest_segment = index.oldest_segment();
        let job = Job::State {
            group: self.group,
            state: index.state.clone(),
            oldest_segment: oldest_segment.unwrap_or_else(|| self.segments.newest()),
        };
        self.queue
            .push([job].into_iter().chain(report.map(Job::Report)))
    }

    fn stage(&self, entry: Entry) -> (Body, Job) {
        let (group, id) = (self.group, entry.log_id.into());
        match entry.payload {
            EntryPayload::Blank => (Body::Blank, Job::Record(group, Record::Blank(id))),
            EntryPayload::Membership(membership) => {
                let members = Members::from(&membership);
                let body = Body::Members(Box::new(members.clone()));
                (body, Job::Record(group, Record::Members(id, members)))
            }
            EntryPayload::Normal(CommandBytes(bytes)) => {
                let index = self.index.clone();
                let body = Body::Cached(bytes.clone(), None);
                (
                    body,
                    Job::Command {
                        group,
                        id,
                        bytes,
                        index,
                    },
                )
            }
        }
    }
}

impl RaftLogReader<Types> for GroupLog {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, REPLICATION_BATCH_BYTES)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.index.lock().state.vote.map(Vote::from))
    }
}

impl RaftLogStorage<Types> for GroupLog {
    type LogReader = GroupLog;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let index = self.index.lock();
        Ok(LogState {
            last_purged_log_id: index.state.purged.map(LogId::from),
            last_log_id: index.last().map(LogId::from),
        })
    }

    async fn get_log_reader(&mut self) -> GroupLog {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.index.lock().state.vote = Some((*vote).into());
        let (sender, receiver) = Types::oneshot();
        self.queue_state(Some(IOFlushed::signal(sender)))?;
        receiver.await.map_err(io::Error::other)?
    }

    async fn append<I>(&mut self, entries: I, report: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let segment = self.segments.newest();
        let mut jobs = Vec::new();
        let mut index = self.index.lock();
        for entry in entries {
            let id = entry.log_id.into();
            let (body, job) = self.stage(entry);
            index.push(Slot { id, segment, body });
            jobs.push(job);
        }
        drop(index);
        jobs.push(Job::Report(report));
        self.queue.push(jobs)
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.next_index();
        self.index.lock().truncate(from);
        self.queue
            .push([Job::Record(self.group, Record::Truncate(from))])
    }

    async fn purge(&mut self, log_id: LogId) -> io::Result<()> {
        self.purge_through(log_id);
        Ok(())
    }
}
