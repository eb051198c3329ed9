//! The change log: what apply tells the column copy.

use std::sync::Arc;

use albireo_storage::{Batch, KeyRange, Keyspace, KeyspaceKind, StagedChunk};
use albireo_types::{CommitTs, Result};
use hashbrown::HashMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::manifest::{self, Key, Record};
use crate::store::Copies;

/// Keeps an entry small enough that resolving can stop between two of them.
const MAX_ENTRY_CHANGES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub(crate) enum LogEntry<'a> {
    Changes {
        count: usize,
        latest: CommitTs,
        /// For each change: the timestamp, whether it is an insert, the key's length, and the key.
        #[serde(serialize_with = "as_bytes")]
        packed: &'a [u8],
    },
    Load(Load),
}

fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl LogEntry<'_> {
    pub fn latest(&self) -> CommitTs {
        match self {
            Self::Changes { latest, .. } => *latest,
            Self::Load(load) => load.at,
        }
    }
}

/// A change too large to list, so that its rows must be looked for in the row store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Load {
    pub at: CommitTs,
    pub kind: LoadKind,
    /// Sorted and disjoint.
    pub ranges: Vec<KeyRange>,
}

impl Load {
    /// Whether resolving both as one has the effect of resolving `next` after this.
    pub fn can_absorb(&self, next: &Load) -> bool {
        let is_apart = |range: &KeyRange| {
            let place = self.place_of(range);
            let mut neighbours = self.ranges[place.saturating_sub(1)..].iter().take(2);
            !neighbours.any(|other| other.overlaps(range))
        };
        self.kind == next.kind
            && (self.kind != LoadKind::Written || self.at == next.at)
            && next.ranges.iter().all(is_apart)
    }

    pub fn absorb(&mut self, next: Load) {
        self.at = self.at.max(next.at);
        next.ranges.into_iter().for_each(|range| self.add(range));
    }

    fn add(&mut self, range: KeyRange) {
        self.ranges.insert(self.place_of(&range), range);
    }

    fn place_of(&self, range: &KeyRange) -> usize {
        (self.ranges).partition_point(|other| other.start < range.start)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LoadKind {
    /// A commit wrote those rows of the ranges that carry its timestamp. Its deletes are listed.
    Written,
    /// Any row of the ranges may have changed, at this time or before.
    Replaced,
    /// The ranges have left the store.
    Removed,
}

pub(crate) struct Change<'a> {
    pub key: &'a [u8],
    pub at: CommitTs,
    pub was_insert: bool,
}

pub(crate) fn unpack(mut packed: &[u8]) -> Result<Vec<Change<'_>>> {
    let mut changes = Vec::new();
    while !packed.is_empty() {
        changes.push(take_change(&mut packed).ok_or_else(manifest::unreadable)?);
    }
    Ok(changes)
}

fn take_change<'a>(packed: &mut &'a [u8]) -> Option<Change<'a>> {
    let (at, rest) = packed.split_first_chunk()?;
    let (&was_insert, rest) = rest.split_first()?;
    let (length, rest) = rest.split_first_chunk()?;
    let (key, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *packed = rest;
    Some(Change {
        key,
        at: CommitTs(u64::from_le_bytes(*at)),
        was_insert: was_insert != 0,
    })
}

#[derive(Default)]
struct PackedChanges {
    count: usize,
    latest: CommitTs,
    packed: Vec<u8>,
}

enum Pending {
    Changes(PackedChanges),
    Load(Load),
}

/// Gathers the changes of one write batch, and adds one log entry for each keyspace to it.
///
/// Changes to one key must come in timestamp order. Those to different keys need not.
pub struct Recorder {
    copies: Arc<Copies>,
    open: HashMap<Keyspace, PackedChanges>,
    /// Entries that precede those in `open`.
    closed: Vec<(Keyspace, Pending)>,
}

impl Recorder {
    pub(crate) fn new(copies: Arc<Copies>) -> Self {
        Self {
            copies,
            open: HashMap::new(),
            closed: Vec::new(),
        }
    }

    /// Notes a put or a delete. `was_insert` spares a lookup, and may be true only if no row had
    /// this key.
    pub fn record(&mut self, space: Keyspace, key: &[u8], at: CommitTs, was_insert: bool) {
        let changes = self.open.entry(space).or_insert_with(|| PackedChanges {
            packed: Vec::with_capacity(512),
            ..PackedChanges::default()
        });
        changes.count += 1;
        changes.latest = changes.latest.max(at);
        changes.packed.extend_from_slice(&at.0.to_le_bytes());
        changes.packed.push(u8::from(was_insert));
        changes
            .packed
            .extend_from_slice(&(key.len() as u32).to_le_bytes());
        changes.packed.extend_from_slice(key);
        if changes.count == MAX_ENTRY_CHANGES {
            self.close(space);
        }
    }

    /// Notes one chunk of a bulk load that has committed, if its keyspace has a column copy.
    pub fn record_chunk(&mut self, chunk: &StagedChunk, at: CommitTs) {
        let space = chunk.space;
        if space.kind != KeyspaceKind::RowsWithColumns {
            return;
        }
        if chunk.deleted > 0 && chunk.deleted_keys.is_none() {
            return self.record_load(space, at, LoadKind::Replaced, &chunk.range);
        }
        for key in chunk.deleted_keys.iter().flat_map(|keys| keys.keys()) {
            self.record(space, key, at, false);
        }
        if chunk.inserted + chunk.updated > 0 {
            self.record_load(space, at, LoadKind::Written, &chunk.range);
        }
    }

    pub(crate) fn record_load(
        &mut self,
        space: Keyspace,
        at: CommitTs,
        kind: LoadKind,
        range: &KeyRange,
    ) {
        let same_commit = self.closed.iter_mut().find_map(|entry| match entry {
            (other, Pending::Load(load)) if (*other, load.at, load.kind) == (space, at, kind) => {
                Some(load)
            }
            _ => None,
        });
        if let Some(load) = same_commit {
            load.add(range.clone());
            return;
        }
        self.close(space);
        self.closed.push((
            space,
            Pending::Load(Load {
                at,
                kind,
                ranges: vec![range.clone()],
            }),
        ));
    }

    /// Moves everything noted into `batch`, which must be written next: other recorders wait for
    /// that, so that entries appear in the order of their numbers. The rows must be readable by then.
    pub fn finish(&mut self, batch: &mut Batch) -> Result<()> {
        if !self.open.is_empty() || !self.closed.is_empty() {
            batch.take_turn();
        }
        let open = self
            .open
            .drain()
            .map(|(space, changes)| (space, Pending::Changes(changes)));
        for (space, pending) in self.closed.drain(..).chain(open) {
            let entry = match pending {
                Pending::Changes(PackedChanges {
                    count,
                    latest,
                    ref packed,
                }) => LogEntry::Changes {
                    count,
                    latest,
                    packed,
                },
                Pending::Load(load) => LogEntry::Load(load),
            };
            let sequence = self.copies.get(space).note_logged(&entry);
            Key::new(space, Record::Log, sequence).put(batch, &entry)?;
        }
        Ok(())
    }

    fn close(&mut self, space: Keyspace) {
        if let Some(changes) = self.open.remove(&space) {
            self.closed.push((space, Pending::Changes(changes)));
        }
    }
}
