//! Timestamps that follow the wall clock, and rise even when it does not.
//!
//! Each is below a *limit* that has been committed to the master's log, and a new leader begins at
//! that limit. The limit is raised while half of its lead is left, so a busy cluster never waits
//! for the log, and an idle one writes nothing.
//!
//! Timestamps never come back from a clock that jumped ahead. So where the master has followers, the
//! leader believes its own clock only as far as another node's bears it out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_storage::Clock;
use albireo_types::CommitTs;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// How far the limit is set ahead of the clock, in nanoseconds. After a change of leader, timestamps
/// may lead the clock by this much.
const CLOCK_LEAD: u64 = 3_000_000_000;

/// How far the limit is set ahead of the last timestamp. That matters while the clock is behind,
/// when timestamps rise by one each; it is small so that quick restarts add little to their lead.
const COUNT_LEAD: u64 = 10_000_000;

/// The start of the year 2200. A clock beyond it is not followed, so that room is left to count in.
const LAST_BELIEVABLE_TIME: u64 = 7_258_118_400_000_000_000;

/// How far the clock may be ahead of the last reading of another node's.
const CLOCK_TOLERANCE: u64 = 5_000_000_000;

/// How many timestamps are wanted at once.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Demand {
    pub count: u32,
    /// Whether the last of them is for a commit that changes the catalog.
    pub changes_catalog: bool,
}

impl Demand {
    pub fn one(changes_catalog: bool) -> Demand {
        Demand {
            count: 1,
            changes_catalog,
        }
    }
}

/// Consecutive timestamps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub first: CommitTs,
    /// The last timestamp before them that may have changed the catalog.
    pub catalog_stamp: CommitTs,
}

pub(crate) struct TimestampSource {
    clock: Arc<dyn Clock>,
    /// The clock is followed up to this time.
    ceiling: AtomicU64,
    position: Mutex<Position>,
}

struct Position {
    /// The least timestamp that may still be issued.
    next: u64,
    limit: u64,
    catalog_stamp: u64,
}

pub(crate) struct Attempt {
    /// `None` if the limit is in the way.
    pub grant: Option<Grant>,
    pub limit_is_near: bool,
}

impl TimestampSource {
    /// Takes over from leaders that stayed below `limit`, and may have changed the catalog.
    pub fn resume_at(limit: u64, clock: Arc<dyn Clock>) -> TimestampSource {
        let position = Position {
            next: limit + 1,
            limit,
            catalog_stamp: limit,
        };
        TimestampSource {
            clock,
            ceiling: AtomicU64::new(u64::MAX),
            position: Mutex::new(position),
        }
    }

    /// Takes the latest time that another node's clock has shown, or `None` to trust this one's alone.
    pub fn corroborate(&self, time: Option<u64>) {
        let ceiling = time.map_or(u64::MAX, |time| time.saturating_add(CLOCK_TOLERANCE));
        self.ceiling.store(ceiling, Ordering::Relaxed);
    }

    #[inline]
    fn now(&self) -> u64 {
        let now = self
            .clock
            .now_nanos()
            .min(self.ceiling.load(Ordering::Relaxed));
        if now < LAST_BELIEVABLE_TIME { now } else { 0 }
    }

    #[inline]
    pub fn issue(&self, demand: Demand) -> Attempt {
        let now = self.now();
        let mut position = self.position.lock();
        let first = position.next.max(now);
        let end = first + u64::from(demand.count);
        let grant = (end <= position.limit).then_some(Grant {
            first: CommitTs(first),
            catalog_stamp: CommitTs(position.catalog_stamp),
        });
        if grant.is_some() {
            position.next = end;
            if demand.changes_catalog {
                position.catalog_stamp = end - 1;
            }
        }
        Attempt {
            grant,
            limit_is_near: (now + CLOCK_LEAD / 2).max(end + COUNT_LEAD / 2) > position.limit,
        }
    }

    /// At or below every timestamp still to be issued, by this leader or a later one.
    pub fn next(&self) -> CommitTs {
        let position = self.position.lock();
        CommitTs(position.next.min(position.limit))
    }

    pub fn wanted_limit(&self) -> u64 {
        (self.now() + CLOCK_LEAD).max(self.position.lock().next + COUNT_LEAD)
    }

    /// The limit must be committed.
    pub fn raise_limit(&self, limit: u64) {
        let mut position = self.position.lock();
        position.limit = position.limit.max(limit);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering};

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const NOON: u64 = 1_800_000_000 * SECOND;

    struct ManualClock(AtomicU64);

    impl Clock for ManualClock {
        fn now_nanos(&self) -> u64 {
            self.0.load(Ordering::Relaxed)
        }
    }

    #[test]
    fn timestamps_follow_the_clock_and_the_limit_is_raised_ahead_of_need() {
        let clock = Arc::new(ManualClock(NOON.into()));
        let source = TimestampSource::resume_at(0, clock.clone());
        source.raise_limit(source.wanted_limit());
        for step in 1..20 {
            clock.0.store(NOON + step * SECOND, Ordering::Relaxed);
            let attempt = source.issue(Demand::one(false));
            assert_eq!(attempt.grant.unwrap().first.0, NOON + step * SECOND);
            assert_eq!(attempt.limit_is_near, step % 2 == 0);
            if attempt.limit_is_near {
                source.raise_limit(source.wanted_limit());
            }
        }
    }

    #[test]
    fn timestamps_rise_through_clock_jumps_and_changes_of_leader() {
        let mut random = StdRng::seed_from_u64(2);
        let clock = Arc::new(ManualClock(NOON.into()));
        let (mut logged_limit, mut last, mut last_catalog_change) = (0, 0, 0);
        for _term in 0..300 {
            let source = TimestampSource::resume_at(logged_limit, clock.clone());
            let mut previous_stamp = None;
            for _ in 0..random.random_range(0..50) {
                let now = match random.random_range(0..200) {
                    0 => u64::MAX,
                    1 => 0,
                    2 => last.max(NOON) + 365 * 86_400 * SECOND,
                    _ => last.max(NOON) - 5 * SECOND + random.random_range(0..10 * SECOND),
                };
                clock.0.store(now, Ordering::Relaxed);
                let demand = Demand {
                    count: random.random_range(1..100),
                    changes_catalog: random.random_bool(0.2),
                };
                let floor = source.next();
                let grant = source.issue(demand).grant.unwrap_or_else(|| {
                    logged_limit = logged_limit.max(source.wanted_limit());
                    source.raise_limit(logged_limit);
                    source.issue(demand).grant.unwrap()
                });
                assert!(grant.first.0 > last && grant.first >= floor);
                assert!((last_catalog_change..grant.first.0).contains(&grant.catalog_stamp.0));
                assert!(previous_stamp.is_none_or(|stamp| stamp == grant.catalog_stamp.0));
                last = grant.first.0 + u64::from(demand.count) - 1;
                assert!(last < logged_limit);
                previous_stamp = Some(grant.catalog_stamp.0);
                if demand.changes_catalog {
                    (last_catalog_change, previous_stamp) = (last, Some(last));
                }
            }
        }
    }
}
