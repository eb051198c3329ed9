//! Commits that have, or are about to get, a timestamp, but are not applied yet.
//!
//! Commits are marked before they ask for their timestamp, and unmarked after they are applied. A reader gets its
//! snapshot before it looks here. So a commit at or below that snapshot is either applied, or found marked and waited
//! for. Commits that are still queued will get a higher timestamp, and concern no present reader.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_types::{CommitTs, Error, Result};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::request::Commit;

const NOTHING_IN_FLIGHT: u64 = u64::MAX;
const TIMESTAMP_UNKNOWN: u64 = 0;

/// The commits of one log entry.
pub(crate) struct Flight {
    pub commits: Vec<Commit>,
    landed: SetOnce<()>,
}

enum State {
    Idle,
    Flying(Arc<Flight>),
    /// A commit's outcome is unknown, so no read can be answered.
    Failed(Error),
}

pub(crate) struct InFlight {
    /// Lets a reader with an older snapshot pass without taking the mutex.
    timestamp: AtomicU64,
    state: Mutex<State>,
}

impl InFlight {
    pub fn new() -> InFlight {
        InFlight {
            timestamp: AtomicU64::new(NOTHING_IN_FLIGHT),
            state: Mutex::new(State::Idle),
        }
    }

    pub fn mark(&self, commits: Vec<Commit>) -> Arc<Flight> {
        let flight = Arc::new(Flight {
            commits,
            landed: SetOnce::new(),
        });
        *self.state.lock() = State::Flying(flight.clone());
        self.timestamp.store(TIMESTAMP_UNKNOWN, Ordering::SeqCst);
        flight
    }

    pub fn set_timestamp(&self, at: CommitTs) {
        self.timestamp.store(at.0, Ordering::SeqCst);
    }

    /// Ends a flight that was applied or refused, or with `failure` one whose outcome is unknown.
    pub fn unmark(&self, flight: &Flight, failure: Option<Error>) {
        let timestamp = if failure.is_some() {
            TIMESTAMP_UNKNOWN
        } else {
            NOTHING_IN_FLIGHT
        };
        *self.state.lock() = failure.map_or(State::Idle, State::Failed);
        self.timestamp.store(timestamp, Ordering::SeqCst);
        let _ = flight.landed.set(());
    }

    /// The flight that may hold a commit at or below `at`.
    #[inline]
    pub fn at_or_below(&self, at: CommitTs) -> Result<Option<Arc<Flight>>> {
        if at.0 < self.timestamp.load(Ordering::SeqCst) {
            return Ok(None);
        }
        match &*self.state.lock() {
            State::Idle => Ok(None),
            State::Flying(flight) => Ok(Some(flight.clone())),
            State::Failed(error) => Err(error.clone()),
        }
    }

    /// Returns once every commit at or below `at` that `matters` is applied.
    #[inline]
    pub async fn wait(&self, at: CommitTs, matters: impl Fn(&Commit) -> bool) -> Result<()> {
        if let Some(flight) = self.at_or_below(at)?
            && flight.commits.iter().any(matters)
        {
            flight.landed.wait().await;
            // The next flight is above `at`, but this one may have failed.
            self.at_or_below(at)?;
        }
        Ok(())
    }
}
