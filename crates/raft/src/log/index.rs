//! What is kept in memory of one group's log.

use std::collections::VecDeque;

use bytes::Bytes;

use super::files::Location;
use super::format::{GroupState, LogPosition, Prefix, StoredMembers};
use crate::config::{SnapshotMeta, StoredMembership};

/// Beyond this, commands leave memory as soon as they are on disk, though they are yet to be applied.
const CACHED_BYTES: usize = 32 << 20;

pub(super) struct Slot {
    pub id: LogPosition,
    /// Counts the group's appends. Unlike `id`, it differs when an entry is truncated and comes back.
    pub serial: u64,
    /// The entry lies in this segment or a later one.
    pub segment: u64,
    pub body: Body,
}

pub(super) enum Body {
    Blank,
    Members(Box<StoredMembers>),
    /// A command that is not yet applied, or not yet on disk.
    Cached(Bytes, Option<Location>),
    Stored(Location),
}

impl Body {
    pub fn command_length(&self) -> Option<usize> {
        match self {
            Body::Cached(bytes, _) => Some(bytes.len()),
            Body::Stored(location) => Some(location.length as usize),
            Body::Blank | Body::Members(_) => None,
        }
    }

    fn cached_length(&self) -> usize {
        match self {
            Body::Cached(bytes, _) => bytes.len(),
            _ => 0,
        }
    }

    /// Returns the bytes freed.
    fn evict(&mut self) -> usize {
        let Body::Cached(bytes, Some(location)) = self else {
            return 0;
        };
        let freed = bytes.len();
        *self = Body::Stored(*location);
        freed
    }
}

/// A group's state and its unpurged entries, in order.
#[derive(Default)]
pub(super) struct GroupIndex {
    pub state: GroupState,
    pub slots: VecDeque<Slot>,
    /// The state machine is empty, so these entries are of no use, and Raft is shown an empty log.
    pub is_hidden: bool,
    /// [`GroupState::committed`] has risen since it was last queued for the writer.
    pub has_unlogged_commit: bool,
    last_serial: u64,
    synced_serial: u64,
    cached_bytes: usize,
}

impl GroupIndex {
    /// The position of the first slot at or above `index`.
    pub fn position(&self, index: u64) -> usize {
        let first = self.slots.front().map_or(0, |slot| slot.id.index);
        let guess = index.saturating_sub(first) as usize;
        match (self.slots.get(guess), self.slots.back()) {
            (Some(slot), _) if slot.id.index == index => guess,
            (_, Some(last)) if last.id.index < index => self.slots.len(),
            _ => self.slots.partition_point(|slot| slot.id.index < index),
        }
    }

    /// Returns the entry's serial number.
    pub fn push(&mut self, id: LogPosition, segment: u64, body: Body) -> u64 {
        self.truncate(id.index);
        self.last_serial += 1;
        self.cached_bytes += body.cached_length();
        self.slots.push_back(Slot {
            id,
            serial: self.last_serial,
            segment,
            body,
        });
        self.last_serial
    }

    pub fn truncate(&mut self, from: u64) {
        for slot in self.slots.drain(self.position(from)..) {
            self.cached_bytes -= slot.body.cached_length();
        }
    }

    /// Throws the whole log away, but not the duty to vote as if it were there.
    pub fn forget(&mut self) {
        self.state.forgotten = self.voting_position();
        self.slots = VecDeque::new();
        self.cached_bytes = 0;
        self.state.purged = None;
        self.state.committed = 0;
    }

    pub fn restore_state(&mut self, state: GroupState) {
        if let Some(purged) = &state.purged {
            self.drop_through(purged.last.index);
        }
        self.state = state;
    }

    fn drop_through(&mut self, index: u64) {
        for slot in self.slots.drain(..self.position(index + 1)) {
            self.cached_bytes -= slot.body.cached_length();
        }
        self.slots.shrink_to(2 * self.slots.len());
    }

    pub fn purge_through(&mut self, last: LogPosition) {
        if self
            .purged()
            .is_some_and(|purged| purged.index >= last.index)
        {
            return;
        }
        let count = self.position(last.index + 1);
        let members = self.members_after(count);
        self.start_after(Prefix {
            last,
            last_command: self.last_command_among(count),
            members: members.map(|(id, members)| (id, members.clone())),
        });
    }

    pub fn start_after(&mut self, prefix: Prefix) {
        self.drop_through(prefix.last.index);
        self.state.committed = self.state.committed.max(prefix.last.index);
        self.state.purged = Some(prefix);
    }

    pub fn mark_synced(&mut self, index: u64, serial: u64, location: Option<Location>) {
        self.synced_serial = self.synced_serial.max(serial);
        let position = self.position(index);
        // The entry may have been truncated, and even replaced, while it waited for the writer.
        let slot = self.slots.get_mut(position);
        let (Some(slot), Some(location)) = (slot.filter(|slot| slot.serial == serial), location)
        else {
            return;
        };
        match &mut slot.body {
            Body::Cached(_, place) => *place = Some(location),
            body => *body = Body::Stored(location),
        }
        if self.cached_bytes > CACHED_BYTES {
            self.cached_bytes -= slot.body.evict();
        }
    }

    pub fn is_synced(&self, index: u64) -> bool {
        let slot = self.slots.get(self.position(index));
        slot.is_none_or(|slot| slot.id.index > index || slot.serial <= self.synced_serial)
    }

    /// Frees the commands up to `index`, which have been applied.
    pub fn mark_applied(&mut self, index: u64) {
        if index <= self.state.committed {
            return;
        }
        let range = self.position(self.state.committed + 1)..self.position(index + 1);
        for slot in self.slots.range_mut(range) {
            self.cached_bytes -= slot.body.evict();
        }
        self.state.committed = index;
        self.has_unlogged_commit = true;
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
        let first = self.purged().map_or(0, |purged| purged.index + 1);
        let indexes = self.slots.iter().map(|slot| slot.id.index);
        indexes.eq(first..first + self.slots.len() as u64)
    }

    pub fn purged(&self) -> Option<LogPosition> {
        self.state.purged.as_ref().map(|prefix| prefix.last)
    }

    pub fn last(&self) -> Option<LogPosition> {
        self.slots.back().map(|slot| slot.id).or(self.purged())
    }

    /// How far a candidate's log must reach to get this replica's vote.
    pub fn voting_position(&self) -> Option<LogPosition> {
        self.last().max(self.state.forgotten)
    }

    /// The index of the last command, purged or among the first `count` slots; 0 for none.
    pub fn last_command_among(&self, count: usize) -> u64 {
        let mut newest_first = self.slots.range(..count).rev();
        let logged = newest_first.find(|slot| slot.body.command_length().is_some());
        let purged = self.state.purged.as_ref().map(|prefix| prefix.last_command);
        logged.map(|slot| slot.id.index).or(purged).unwrap_or(0)
    }

    /// The membership in force after the first `count` slots.
    fn members_after(&self, count: usize) -> Option<(LogPosition, &StoredMembers)> {
        let mut newest_first = self.slots.range(..count).rev();
        let logged = newest_first.find_map(|slot| match &slot.body {
            Body::Members(members) => Some((slot.id, &**members)),
            _ => None,
        });
        let purged = self
            .state
            .purged
            .as_ref()
            .and_then(|prefix| prefix.members.as_ref());
        logged.or(purged.map(|(id, members)| (*id, members)))
    }

    /// The last entry at or below `index`, and the membership in force there.
    pub fn point_at(&self, index: u64) -> SnapshotMeta {
        if self.is_hidden {
            return SnapshotMeta::default();
        }
        let count = self.position(index.saturating_add(1));
        let last = count.checked_sub(1).map(|last| self.slots[last].id);
        let members = self.members_after(count);
        SnapshotMeta {
            last_log_id: last.or(self.purged()).map(Into::into),
            last_membership: members.map_or_else(StoredMembership::default, |(id, members)| {
                StoredMembership::new(Some(id.into()), members.into())
            }),
        }
    }
}
