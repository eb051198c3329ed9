//! The snapshots that are open, which hold back the horizon.

use std::sync::Arc;

use albireo_types::CommitTs;
use parking_lot::Mutex;

/// A slot for each open snapshot. Opening and closing one, which every statement does, take
/// constant time; finding the oldest is rare, and scans.
#[derive(Default)]
pub(crate) struct OpenSnapshots(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    /// `CommitTs::MAX` in a free slot.
    timestamps: Vec<CommitTs>,
    free: Vec<usize>,
}

impl OpenSnapshots {
    /// Calls `issue` under the lock, so that the horizon cannot pass a timestamp that has been
    /// issued but not yet registered.
    pub fn open(self: &Arc<Self>, issue: impl FnOnce() -> Option<CommitTs>) -> Option<Snapshot> {
        let mut slots = self.0.lock();
        let timestamp = issue()?;
        let slot = slots.free.pop().unwrap_or(slots.timestamps.len());
        match slots.timestamps.get_mut(slot) {
            Some(reused) => *reused = timestamp,
            None => slots.timestamps.push(timestamp),
        }
        drop(slots);
        Some(Snapshot {
            registry: self.clone(),
            slot,
            timestamp,
        })
    }

    /// The oldest open snapshot, but no more than `next`, the least timestamp still to be issued.
    pub fn horizon(&self, next: impl FnOnce() -> CommitTs) -> CommitTs {
        let slots = self.0.lock();
        slots.timestamps.iter().copied().fold(next(), CommitTs::min)
    }
}

/// A time to read at. No version that it can see is collected while it lives.
pub struct Snapshot {
    registry: Arc<OpenSnapshots>,
    slot: usize,
    timestamp: CommitTs,
}

impl Snapshot {
    pub fn timestamp(&self) -> CommitTs {
        self.timestamp
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let mut slots = self.registry.0.lock();
        slots.timestamps[self.slot] = CommitTs::MAX;
        slots.free.push(self.slot);
    }
}
