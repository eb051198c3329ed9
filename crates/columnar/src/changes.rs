//! The change log: what apply tells the column copy.

use std::sync::Arc;

use albireo_storage::{Batch, KeyRange, Keyspace};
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

/// A commit too large to list: its rows are those in `ranges` that carry its timestamp.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Load {
    pub at: CommitTs,
    /// Sorted and disjoint.
    pub ranges: Vec<KeyRange>,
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
/// Changes to one key must come in timestamp order, and one recorder at a time may write to a
/// keyspace.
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

    /// Notes all the inserts and updates that one commit made in `range`. Its ranges must not
    /// overlap, and its deletes go through [`Recorder::record`].
    pub fn record_load(&mut self, space: Keyspace, at: CommitTs, range: &KeyRange) {
        let same_commit = self.closed.iter_mut().find_map(|entry| match entry {
            (other, Pending::Load(load)) if *other == space && load.at == at => Some(load),
            _ => None,
        });
        if let Some(load) = same_commit {
            let place = load
                .ranges
                .partition_point(|other| other.start < range.start);
            load.ranges.insert(place, range.clone());
            return;
        }
        self.close(space);
        self.closed.push((
            space,
            Pending::Load(Load {
                at,
                ranges: vec![range.clone()],
            }),
        ));
    }

    /// Moves everything noted into `batch`, which must be written before the next call. The rows
    /// must be readable by the time that it is.
    pub fn finish(&mut self, batch: &mut Batch) -> Result<()> {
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
