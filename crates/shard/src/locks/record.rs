//! What outlives a hold: the record of its locks in a prepare, and their traces once it has committed.
//!
//! A transaction that takes a lost lock again can see from a row's version whether a writer came between. One that only
//! locked the row, as `SELECT ... FOR UPDATE` does to exclude others, leaves no version, so it leaves a *trace*. The
//! leader keeps traces by hash. The replicated state keeps one for the whole shard, from which the next leader starts.

use albireo_types::CommitTs;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::ranges::Footprints;
use super::state::{Grant, LockId, State};
use crate::protocol::{Changes, LockMode, Lockable, TransactionId};

/// A hold with more locks than this beside its writes is recorded by its footprints.
const MAX_LISTED: usize = 4096;

const TRACE_BUCKETS: usize = 1024;

const MODES: [LockMode; 4] = [
    LockMode::KeyShare,
    LockMode::Share,
    LockMode::NoKeyUpdate,
    LockMode::Update,
];

/// A commit's locks, apart from those on the keys that it writes.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LockRecord {
    listed: SmallVec<[(LockId, LockMode); 4]>,
    pub exclusive: Vec<Lockable>,
    footprints: Footprints,
    /// Rows are not listed, and any key in the footprints may be locked.
    is_coarse: bool,
}

impl LockRecord {
    fn rows(&self) -> impl Iterator<Item = &(LockId, LockMode)> {
        self.listed.iter().filter(|(id, _)| id.is_row())
    }

    /// The strongest lock that it may have on a row that it does not write.
    pub fn trace(&self) -> Option<LockMode> {
        match self.is_coarse {
            true => Some(LockMode::Update),
            false => self.rows().map(|(_, mode)| *mode).max(),
        }
    }
}

/// For each lock mode, the last commit that held it on a row without writing the row.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Trace([CommitTs; MODES.len()]);

impl Trace {
    pub fn leave(&mut self, mode: LockMode, at: CommitTs) {
        let last = &mut self.0[mode as usize];
        *last = at.max(*last);
    }

    pub fn joined(self, other: Trace) -> Trace {
        Trace(std::array::from_fn(|mode| self.0[mode].max(other.0[mode])))
    }

    pub(super) fn last_conflict(self, mode: LockMode) -> CommitTs {
        let conflicting = MODES.into_iter().filter(|held| held.conflicts_with(mode));
        let last = conflicting.map(|held| self.0[held as usize]).max();
        last.unwrap_or_default()
    }
}

pub(super) struct Traces {
    on_every_row: Trace,
    on_any_row: Trace,
    /// Empty until the first trace.
    buckets: Vec<Trace>,
}

fn bucket(id: LockId) -> usize {
    (id.0 >> 2) as usize % TRACE_BUCKETS
}

impl Traces {
    pub fn new(inherited: Trace) -> Traces {
        Traces {
            on_every_row: inherited,
            on_any_row: inherited,
            buckets: Vec::new(),
        }
    }

    pub fn leave(&mut self, record: &LockRecord, at: CommitTs) {
        if record.is_coarse {
            self.on_every_row.leave(LockMode::Update, at);
            self.on_any_row.leave(LockMode::Update, at);
        }
        for &(id, mode) in record.rows() {
            self.buckets.resize(TRACE_BUCKETS, Trace::default());
            self.buckets[bucket(id)].leave(mode, at);
            self.on_any_row.leave(mode, at);
        }
    }

    pub fn of(&self, row: Option<LockId>) -> Trace {
        let Some(id) = row else {
            return self.on_any_row;
        };
        let own = self.buckets.get(bucket(id)).copied();
        self.on_every_row.joined(own.unwrap_or_default())
    }
}

/// Sorted.
pub(super) fn written_ids(changes: &Changes) -> SmallVec<[LockId; 8]> {
    let keys = changes.written_keys();
    let mut ids: SmallVec<_> = keys.map(|(space, key)| LockId::row(space, key)).collect();
    ids.sort_unstable();
    ids
}

impl State {
    /// A bulk set's keys that were claimed and then not inserted are left out. Nothing rests on them.
    pub(super) fn record(
        &self,
        transaction: TransactionId,
        written: &[LockId],
        has_load: bool,
    ) -> LockRecord {
        let Some(holder) = self.holders.get(&transaction) else {
            return LockRecord::default();
        };
        let unwritten = || {
            holder
                .grants
                .iter()
                .chain(&holder.moved)
                .filter(|grant| !grant.id.is_gate() && written.binary_search(&grant.id).is_err())
                .map(|grant| (grant.id, grant.mode))
        };
        let mut listed: SmallVec<_> = unwritten().take(MAX_LISTED).collect();
        let is_coarse = has_load
            || listed.len() == MAX_LISTED
            || self
                .ranges
                .iter()
                .any(|lock| lock.transaction == transaction);
        if is_coarse {
            listed = unwritten().filter(|(id, _)| !id.is_row()).collect();
        }
        LockRecord {
            listed,
            exclusive: holder.exclusive.iter().map(|(table, _)| *table).collect(),
            footprints: holder.footprints.clone(),
            is_coarse: is_coarse && !holder.footprints.is_empty(),
        }
    }

    /// The locks may be wider and stronger than they were, and so overlap another prepared attempt's.
    pub(super) fn restore(
        &mut self,
        transaction: TransactionId,
        record: &LockRecord,
        changes: &Changes,
    ) {
        let holder = self.holder_or_new(transaction);
        (holder.is_committing, holder.is_released) = (true, true);
        holder.footprints = record.footprints.clone();
        holder
            .loads
            .extend(changes.load.as_ref().map(|load| load.id));
        let written = written_ids(changes).into_iter();
        let written = written.map(|id| (id, LockMode::Update));
        for (id, mode) in written.chain(record.listed.iter().copied()) {
            self.impose(transaction, Grant { id, mode, step: 0 });
        }
        if record.is_coarse {
            for (storage, range) in record.footprints.ranges() {
                self.add_range(transaction, storage, range, true);
            }
        }
    }
}
