//! The snapshots that are open on this node, which hold back the horizon.
//!
//! A snapshot takes its slot *before* it asks for its timestamp, and until the answer comes the slot
//! holds a time that is known to be earlier. So the horizon cannot pass a timestamp that is on its
//! way here.

use std::sync::Arc;

use albireo_types::CommitTs;
use parking_lot::Mutex;

use super::Grant;

/// Opening and closing a snapshot, which every statement does, take constant time; finding the
/// oldest is rare, and scans.
#[derive(Default)]
pub(crate) struct OpenSnapshots(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    /// `CommitTs::MAX` in a free slot.
    timestamps: Vec<CommitTs>,
    free: Vec<usize>,
    /// At or below every timestamp that is asked for from now on.
    next: CommitTs,
}

impl OpenSnapshots {
    /// For a timestamp that can be had at once. `issue` runs under the lock.
    #[inline]
    pub fn open(self: &Arc<Self>, issue: impl FnOnce() -> Option<Grant>) -> Option<Snapshot> {
        let mut slots = self.0.lock();
        let grant = issue()?;
        Some(self.occupy(&mut slots, grant))
    }

    /// For one that must be waited for. `ask` must send nothing before it is polled.
    pub async fn open_with<E>(
        self: &Arc<Self>,
        ask: impl Future<Output = Result<Grant, E>>,
    ) -> Result<Snapshot, E> {
        let mut snapshot = {
            let mut slots = self.0.lock();
            let placeholder = Grant {
                first: slots.next,
                catalog_stamp: CommitTs::MIN,
            };
            self.occupy(&mut slots, placeholder)
        };
        snapshot.grant = ask.await?;
        self.0.lock().timestamps[snapshot.slot] = snapshot.timestamp();
        Ok(snapshot)
    }

    #[inline]
    fn occupy(self: &Arc<Self>, slots: &mut Slots, grant: Grant) -> Snapshot {
        let slot = slots.free.pop().unwrap_or(slots.timestamps.len());
        match slots.timestamps.get_mut(slot) {
            Some(reused) => *reused = grant.first,
            None => slots.timestamps.push(grant.first),
        }
        Snapshot {
            registry: self.clone(),
            slot,
            grant,
        }
    }

    /// Notes that the master will issue nothing below `next` from now on.
    pub fn advance(&self, next: CommitTs) {
        let mut slots = self.0.lock();
        slots.next = slots.next.max(next);
    }

    /// At or below every snapshot of this node that is open or will be.
    pub fn floor(&self) -> CommitTs {
        let slots = self.0.lock();
        let open = slots.timestamps.iter().copied();
        open.fold(slots.next, CommitTs::min)
    }
}

/// A time to read at. No version that it can see is collected while it lives.
pub struct Snapshot {
    registry: Arc<OpenSnapshots>,
    slot: usize,
    grant: Grant,
}

impl Snapshot {
    pub fn timestamp(&self) -> CommitTs {
        self.grant.first
    }

    /// Snapshots with equal stamps see the same catalog.
    pub fn catalog_stamp(&self) -> CommitTs {
        self.grant.catalog_stamp
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let mut slots = self.registry.0.lock();
        slots.timestamps[self.slot] = CommitTs::MAX;
        slots.free.push(self.slot);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    fn grant(timestamp: u64) -> Grant {
        Grant {
            first: CommitTs(timestamp),
            catalog_stamp: CommitTs::MIN,
        }
    }

    #[test]
    fn the_floor_follows_the_oldest_open_snapshot() {
        let registry = Arc::<OpenSnapshots>::default();
        let [first, second, third] = [1, 2, 3].map(|at| registry.open(|| Some(grant(at))));
        registry.advance(CommitTs(9));
        drop(second);
        assert_eq!(registry.floor(), CommitTs(1));
        drop(first);
        assert_eq!(registry.floor(), CommitTs(3));
        drop(third);
        assert_eq!(registry.floor(), CommitTs(9));
    }

    #[test]
    fn the_floor_does_not_pass_a_timestamp_that_is_on_its_way() {
        let registry = Arc::<OpenSnapshots>::default();
        registry.advance(CommitTs(5));
        let (answer, ask) = oneshot::channel();
        let mut opening = Box::pin(registry.open_with(ask));
        assert!(opening.as_mut().now_or_never().is_none());
        registry.advance(CommitTs(20));
        assert_eq!(registry.floor(), CommitTs(5));

        answer.send(grant(7)).unwrap();
        let snapshot = opening.now_or_never().unwrap().unwrap();
        assert_eq!(registry.floor(), CommitTs(7));
        drop(snapshot);
        assert_eq!(registry.floor(), CommitTs(20));
    }
}
