//! The tenures of a node that have holds, so that recovery need not look at idle shards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Tenure;

/// Clones share it.
#[derive(Clone, Default)]
pub struct Watchlist(Arc<Listing>);

#[derive(Default)]
struct Listing {
    tenures: Mutex<Vec<std::sync::Weak<Tenure>>>,
    grew: Notify,
    is_contended: AtomicBool,
    became_contended: Notify,
}

impl Watchlist {
    /// The tenures that have holds, and some that had them lately.
    pub fn tenures(&self) -> Vec<Arc<Tenure>> {
        let tenures = self.0.tenures.lock();
        tenures.iter().filter_map(|weak| weak.upgrade()).collect()
    }

    /// Drops the tenures that have no holds or flights, and waits until one has some. For one caller only.
    pub async fn activity(&self) {
        let is_active = |tenure: Arc<Tenure>| {
            // A hold that comes after the look finds the flag down, and lists its tenure again.
            tenure.is_listed.store(false, Ordering::SeqCst);
            let is_idle = tenure.locks.is_empty() && tenure.flights.is_empty();
            !is_idle && !tenure.is_listed.swap(true, Ordering::SeqCst)
        };
        self.0
            .tenures
            .lock()
            .retain(|weak| weak.upgrade().is_some_and(is_active));
        while self.0.tenures.lock().is_empty() {
            self.0.grew.notified().await;
        }
    }

    /// Waits until a lock was waited for or a prepare contested, since this last returned. For one caller only.
    pub async fn contention(&self) {
        while !self.0.is_contended.swap(false, Ordering::SeqCst) {
            self.0.became_contended.notified().await;
        }
    }

    pub(crate) fn note_contention(&self) {
        if !self.0.is_contended.swap(true, Ordering::SeqCst) {
            self.0.became_contended.notify_one();
        }
    }
}

impl Tenure {
    /// Call it after making a hold.
    #[inline]
    pub(crate) fn enlist(self: &Arc<Self>) {
        if !self.is_listed.load(Ordering::SeqCst) && !self.is_listed.swap(true, Ordering::SeqCst) {
            let listing = &self.watchlist.0;
            listing.tenures.lock().push(Arc::downgrade(self));
            listing.grew.notify_one();
        }
    }
}
