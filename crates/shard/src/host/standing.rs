//! What a replica is at this moment, for those who serve requests from it.

use std::sync::Arc;

use albireo_storage::{Batch, Keyspace};
use albireo_types::{ShardId, StoreId};
use arc_swap::{ArcSwap, Guard};

use super::Descriptor;
use super::record::{self, Contents, Merging, Record};
use super::traffic::Traffic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It holds nothing, and waits for a snapshot.
    Blank,
    Live,
    /// It serves nothing while its left neighbour takes it over.
    Frozen,
    /// It was removed or merged away, or its disk has failed.
    Gone,
}

#[derive(Clone, Debug)]
pub struct Status {
    pub descriptor: Descriptor,
    pub phase: Phase,
    /// Rises with every change of the descriptor or phase, and before any of the replica's rows are removed.
    pub generation: u64,
    pub(super) merging: Option<Merging>,
}

impl Status {
    fn of(record: &Record, generation: u64) -> Status {
        let phase = match record.contents {
            Contents::Blank => Phase::Blank,
            Contents::Gone => Phase::Gone,
            _ if record.is_frozen() => Phase::Frozen,
            _ => Phase::Live,
        };
        Status {
            descriptor: record.descriptor.clone(),
            phase,
            generation,
            merging: record.merging,
        }
    }

    pub fn has_data(&self) -> bool {
        matches!(self.phase, Phase::Live | Phase::Frozen)
    }
}

pub struct Standing {
    id: ShardId,
    store: StoreId,
    status: ArcSwap<Status>,
    pub(super) traffic: Traffic,
}

impl Standing {
    pub(super) fn new(store: StoreId, record: &Record) -> Standing {
        Standing {
            id: record.descriptor.id,
            store,
            status: ArcSwap::from_pointee(Status::of(record, 0)),
            traffic: Traffic::default(),
        }
    }

    pub fn id(&self) -> ShardId {
        self.id
    }

    pub fn store(&self) -> StoreId {
        self.store
    }

    #[inline]
    pub fn load(&self) -> Guard<Arc<Status>> {
        self.status.load()
    }

    /// Ask after a read. If this is false, rows may have been removed while it ran.
    #[inline]
    pub fn check_generation(&self, generation: u64) -> bool {
        self.load().generation == generation
    }

    #[inline]
    pub fn count_request(&self, space: Keyspace, key: &[u8]) {
        self.traffic.count(space, key);
    }

    /// Belongs in every batch that applies a log entry.
    pub fn put_applied(&self, batch: &mut Batch, index: u64) {
        record::put_applied(batch, self.id, index);
    }

    /// Only the shelf calls this, under its lock.
    pub(super) fn set(&self, record: &Record) {
        let old = self.load();
        let mut new = Status::of(record, old.generation);
        if (new.phase, &new.descriptor) != (old.phase, &old.descriptor) {
            new.generation += 1;
        }
        self.status.store(Arc::new(new));
    }
}
