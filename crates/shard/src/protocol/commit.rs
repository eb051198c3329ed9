//! Committing, and learning how a commit ended.

use std::sync::Arc;

use albireo_storage::{Bounds, Entries, KeyRange, Keyspace, LoadId};
use albireo_types::{CommitTs, DataspaceId};
use serde::{Deserialize, Serialize};

use super::{Hold, TransactionId};
use crate::spans::Spans;

/// One try at committing a transaction. The next may start only once this one can never commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attempt {
    pub transaction: TransactionId,
    pub number: u32,
    /// A snapshot that the coordinator keeps open until it knows the outcome, so that shards remember it. The same
    /// for all attempts.
    pub floor: CommitTs,
}

/// Names a participant by its first routing key, which finds its heir after any split or merge.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Anchor {
    pub dataspace: DataspaceId,
    pub key: Vec<u8>,
}

impl Anchor {
    pub fn of(bounds: &Bounds) -> Anchor {
        Anchor {
            dataspace: bounds.dataspace,
            key: bounds.range.start.clone(),
        }
    }

    pub fn is_in(&self, bounds: &Bounds) -> bool {
        self.dataspace == bounds.dataspace && bounds.range.contains(&self.key)
    }
}

/// Where an attempt that a shard has committed may still be prepared.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Partner {
    Shard(Anchor),
    /// Any of its shards.
    Dataspace(DataspaceId),
}

impl Partner {
    pub fn bounds(&self) -> Bounds {
        match self {
            Partner::Shard(Anchor { dataspace, key }) => Bounds {
                dataspace: *dataspace,
                range: KeyRange::inclusive(key, key),
            },
            Partner::Dataspace(dataspace) => Bounds::whole(*dataspace),
        }
    }
}

/// Commits a transaction's part on one shard, and gives its timestamp. With `participants` it only *prepares* it: the
/// transaction commits, at the highest of their timestamps, once all have answered so.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commit {
    pub attempt: Attempt,
    /// `None` if the transaction relies on no lock at this shard.
    pub hold: Option<Hold>,
    /// The anchors of all participants, this one included. Empty if this is the only one.
    pub participants: Arc<[Anchor]>,
    pub changes_catalog: bool,
    /// Some participant has a staged load, so the commit must share its timestamp with no other.
    pub is_large: bool,
    pub changes: Arc<Changes>,
}

/// What a transaction did on one shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changes {
    /// The shard's bounds as the coordinator knows them. They cover everything below, and give the anchor.
    pub bounds: Bounds,
    /// For each keyspace, in order, its sorted and distinct writes.
    pub writes: Vec<(Keyspace, Entries)>,
    /// Writes that were too large for one log entry, in other keyspaces.
    pub load: Option<StagedLoad>,
    /// Under SERIALIZABLE, the snapshot and what was read at it, none of which may have changed since.
    pub reads: Option<(CommitTs, Spans)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StagedLoad {
    pub id: LoadId,
    /// Covers every key of the load.
    pub spans: Spans,
}

/// Replicates one chunk of a large transaction's sorted writes, which stay invisible until a commit names `load`, and
/// go with the hold if none does. A load belongs to one hold, and its chunks are numbered in key order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageChunk {
    pub transaction: TransactionId,
    pub hold: Hold,
    pub load: LoadId,
    pub sequence: u32,
    pub space: Keyspace,
    pub writes: Arc<Entries>,
}

/// Tells a participant how an attempt ended. As a call, it is answered once that is applied.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resolve {
    pub attempt: Attempt,
    pub decision: Decision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    Commit(CommitTs),
    /// Some participant has not prepared and never will. Frees the locks.
    Abort,
    /// Like `Abort`, but keeps the hold for the next attempt.
    Retry,
}

impl Decision {
    pub(crate) fn committed_at(self) -> Option<CommitTs> {
        match self {
            Decision::Commit(at) => Some(at),
            Decision::Abort | Decision::Retry => None,
        }
    }
}

/// Learns how far an attempt got at one participant, and stops it there if it is neither committed nor prepared.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inquire {
    pub attempt: Attempt,
    pub anchor: Anchor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Committed(CommitTs),
    Prepared(CommitTs),
    Refused,
    /// The horizon passed the attempt's floor. If it committed, no participant is still prepared.
    Forgotten,
}

/// Gives the lowest floor among the attempts that are prepared at a shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OldestPrepared {
    /// The shard must cover these.
    pub bounds: Bounds,
}

/// Durably takes `count` values of a counter that starts at 0, and gives the first. Only the first shard of the default
/// dataspace has counters. A repeated request wastes values.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reserve {
    pub counter: u64,
    pub count: u64,
}

/// Frees a shard's part of a keyspace that nobody can read or write any more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DropKeyspace {
    /// The shard must cover these.
    pub bounds: Bounds,
    pub space: Keyspace,
}

impl Changes {
    fn writes_to(&self, space: Keyspace) -> Option<&Entries> {
        let index = self
            .writes
            .binary_search_by_key(&space, |(space, _)| *space)
            .ok()?;
        Some(&self.writes[index].1)
    }

    pub(crate) fn loaded(&self) -> impl Iterator<Item = &(Keyspace, KeyRange)> {
        self.load.iter().flat_map(|load| load.spans.iter())
    }

    pub(crate) fn written_keys(&self) -> impl Iterator<Item = (Keyspace, &[u8])> {
        self.writes
            .iter()
            .flat_map(|(space, writes)| writes.keys().map(|key| (*space, key)))
    }

    /// The value that it gives a key outside its load, or `Some(None)` if it deletes the key.
    pub(crate) fn write_of(&self, space: Keyspace, key: &[u8]) -> Option<Option<&[u8]>> {
        let writes = self.writes_to(space)?;
        Some(writes.value(writes.find(key)?))
    }

    pub(crate) fn may_write_key(&self, space: Keyspace, key: &[u8]) -> bool {
        self.write_of(space, key).is_some()
            || self
                .load
                .as_ref()
                .is_some_and(|load| load.spans.contains(space, key))
    }

    pub(crate) fn may_write_range(&self, space: Keyspace, range: &KeyRange) -> bool {
        let is_written = |writes: &Entries| {
            let index = writes.lower_bound(&range.start);
            index < writes.len() && range.ends_after(writes.key(index))
        };
        self.writes_to(space).is_some_and(is_written)
            || self
                .load
                .as_ref()
                .is_some_and(|load| load.spans.overlaps(space, range))
    }

    pub(crate) fn may_write_spans(&self, spans: &Spans) -> bool {
        self.written_keys()
            .any(|(space, key)| spans.contains(space, key))
            || self
                .loaded()
                .any(|(space, range)| spans.overlaps(*space, range))
    }

    /// Whether this may write a key that `other` wrote or read.
    pub(crate) fn may_overwrite(&self, other: &Changes) -> bool {
        self.written_keys()
            .any(|(space, key)| other.may_write_key(space, key))
            || self
                .loaded()
                .any(|(space, range)| other.may_write_range(*space, range))
            || other
                .reads
                .as_ref()
                .is_some_and(|(_, spans)| self.may_write_spans(spans))
    }

    /// At least what its keys, values and ranges take in a log entry.
    pub(crate) fn bytes(&self) -> usize {
        const OVERHEAD: usize = 32;
        let read = self.reads.iter().flat_map(|(_, spans)| spans.iter());
        let ranges = read.chain(self.loaded()).map(|(_, range)| {
            OVERHEAD + range.start.len() + range.end.as_ref().map_or(0, Vec::len)
        });
        let writes = self
            .writes
            .iter()
            .map(|(_, writes)| writes.bytes() + writes.len() * OVERHEAD);
        writes.chain(ranges).sum()
    }
}
