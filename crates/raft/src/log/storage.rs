//! A group's log as openraft sees it.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogIdOptionExt, LogState, RaftLogReader};

use super::GroupLog;
use super::index::{Body, Slot};
use crate::config::{Entry, LogId, Types, Vote};

/// The most that one request for entries to replicate returns, beyond its first entry.
const REPLICATION_BATCH_BYTES: usize = 1 << 20;

/// Hears of a change before it is durable, and so before any other replica can.
pub(crate) trait Observer: Send + Sync + 'static {
    fn vote_changed(&self, vote: Vote);
    fn members_changed(&self);
}

#[derive(Clone)]
pub(crate) struct LogStorage {
    pub log: GroupLog,
    pub observer: Arc<dyn Observer>,
}

fn half_open(range: impl RangeBounds<u64>) -> Range<u64> {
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
    start..end.max(start)
}

fn without_command(slot: &Slot) -> Entry {
    let payload = match &slot.body {
        Body::Members(members) => EntryPayload::Membership((&**members).into()),
        _ => EntryPayload::Blank,
    };
    Entry {
        log_id: slot.id.into(),
        payload,
    }
}

impl RaftLogReader<Types> for LogStorage {
    /// Leaves the commands out. openraft uses this to find positions and members, and to load all
    /// that is to be applied at once, however much that is. The applier reads in bounded batches.
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let range = half_open(range);
        let index = self.log.index();
        let slots = index
            .slots
            .range(index.position(range.start)..index.position(range.end));
        Ok(slots.map(without_command).collect())
    }

    /// openraft uses this, and only this, for the entries that it sends.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.log.read(start..end, REPLICATION_BATCH_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.log.vote())
    }
}

impl RaftLogStorage<Types> for LogStorage {
    type LogReader = LogStorage;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let index = self.log.index();
        Ok(LogState {
            last_purged_log_id: index.purged().filter(|_| !index.is_hidden).map(LogId::from),
            last_log_id: index.last().filter(|_| !index.is_hidden).map(LogId::from),
        })
    }

    async fn get_log_reader(&mut self) -> LogStorage {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.observer.vote_changed(*vote);
        let saved = self.log.change(|index| {
            index.state.vote = Some((*vote).into());
            None
        });
        saved.await
    }

    async fn append<I>(&mut self, entries: I, report: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let mut has_members = false;
        let entries = entries.into_iter().inspect(|entry| {
            has_members |= matches!(entry.payload, EntryPayload::Membership(_));
        });
        self.log.append(entries, report)?;
        if has_members {
            self.observer.members_changed();
        }
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.log.truncate(last.next_index())?;
        self.observer.members_changed();
        Ok(())
    }

    async fn purge(&mut self, log_id: LogId) -> io::Result<()> {
        self.log.purge_through(log_id.into())
    }
}
