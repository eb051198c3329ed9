//! Timestamps that follow the wall clock, and rise even when it does not.
//!
//! Each is below a *limit* that has been committed to the master's log, and a restarted master
//! begins at that limit. The limit is raised while half of its lead is left, so a busy node never
//! waits for the log, and an idle one writes nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_storage::Clock;
use albireo_types::CommitTs;

/// How far the limit is set ahead of the clock, in nanoseconds. After a restart, timestamps may
/// lead the clock by this much.
const CLOCK_LEAD: u64 = 3_000_000_000;

/// How far the limit is set ahead of the last timestamp. That matters while the clock is behind,
/// when timestamps rise by one each; it is small so that quick restarts add little to their lead.
const COUNT_LEAD: u64 = 10_000_000;

pub(crate) struct TimestampSource {
    clock: Arc<dyn Clock>,
    /// The least timestamp that may still be issued.
    next: AtomicU64,
    limit: AtomicU64,
}

pub(crate) struct Issued {
    pub timestamp: Option<CommitTs>,
    pub limit_is_near: bool,
}

impl TimestampSource {
    pub fn resume_at(limit: u64, clock: Arc<dyn Clock>) -> TimestampSource {
        TimestampSource {
            clock,
            next: AtomicU64::new(limit),
            limit: AtomicU64::new(limit),
        }
    }

    #[inline]
    pub fn issue(&self) -> Issued {
        let now = self.clock.now_nanos();
        let limit = self.limit.load(Ordering::Acquire);
        let taken = self
            .next
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |next| {
                Some(next.max(now) + 1).filter(|&after| after <= limit)
            });
        let (Ok(next) | Err(next)) = taken;
        Issued {
            timestamp: taken.is_ok().then_some(CommitTs(next.max(now))),
            limit_is_near: (now + CLOCK_LEAD / 2).max(next + COUNT_LEAD / 2) > limit,
        }
    }

    pub fn next(&self) -> CommitTs {
        CommitTs(self.next.load(Ordering::SeqCst))
    }

    pub fn wanted_limit(&self) -> u64 {
        (self.clock.now_nanos() + CLOCK_LEAD).max(self.next().0 + COUNT_LEAD)
    }

    /// The limit must be durable.
    pub fn raise_limit(&self, limit: u64) {
        self.limit.fetch_max(limit, Ordering::Release);
    }
}
