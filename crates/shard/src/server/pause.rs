//! Bringing a leader to rest, for a split, a merge or a transfer of leadership.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use albireo_storage::failpoint;
use albireo_types::{Error, Result, SqlState};

use super::{Seat, Shard};
use crate::host::Phase;
use crate::leader::Tenure;

/// How long transactions that have locks get to commit. On a contended row, all but one of them would fail to relock.
const GRACE: Duration = Duration::from_millis(100);

/// How long a bulk load or a schema change gets to end. Others go on meanwhile.
const COSTLY_GRACE: Duration = Duration::from_secs(1);

const COSTLY: &str = "a bulk load or a schema change is under way";

/// How long commits in flight get to end. A prepare may be waiting for a shard that is down.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

/// While it lives, the replica serves nothing and proposes nothing. The next tenure waits for whatever its owner has
/// proposed.
pub struct Paused(Arc<Seat>);

impl Drop for Paused {
    fn drop(&mut self) {
        self.0.is_paused.store(false, Ordering::SeqCst);
        self.0.machine.changed.notify_one();
    }
}

/// Lets the tenure go on, if the pause fails or is dropped.
struct Draining<'a>(&'a Tenure);

impl Drop for Draining<'_> {
    fn drop(&mut self) {
        self.0.flights.set_draining(false);
        self.0.locks.reopen();
    }
}

impl Shard {
    /// Ends the tenure of `term` once nothing is in flight, prepared or staged.
    pub async fn pause(&self, term: u64) -> Result<Paused> {
        let busy = |why: &str| {
            let message = format!("could not pause shard {} because {why}", self.id());
            Error::new(SqlState::OBJECT_IN_USE, message)
        };
        let tenure = self.tenure().filter(|tenure| tenure.term == term);
        let mut _draining = None;
        if let Some(tenure) = &tenure {
            if !within(COSTLY_GRACE, || !tenure.locks.has_costly_hold()).await {
                return Err(busy(COSTLY));
            }
            if !tenure.locks.stop_admitting() {
                return Err(busy("it is being paused already"));
            }
            _draining = Some(Draining(tenure));
            drain(tenure).await.map_err(busy)?;
        } else if self.standing().load().phase != Phase::Frozen {
            return Err(busy("this replica does not serve it"));
        }

        if self.seat.is_paused.swap(true, Ordering::SeqCst) {
            return Err(busy("it is paused already"));
        }
        let paused = Paused(self.seat.clone());
        // Otherwise another tenure may have begun, and admitted commits.
        if tenure.as_ref().is_some_and(|tenure| tenure.is_over()) {
            return Err(busy("its leader changed"));
        }
        self.seat.end_tenure();
        failpoint::pass("pause.after_drain");
        Ok(paused)
    }
}

/// Whether `holds` comes true in time.
async fn within(patience: Duration, holds: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() >= patience {
            return false;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    true
}

async fn drain(tenure: &Tenure) -> Result<(), &'static str> {
    within(GRACE, || tenure.locks.is_empty()).await;
    if !tenure.locks.seal() {
        return Err(COSTLY);
    }
    tenure.flights.set_draining(true);
    let flights = tenure.flights.select(|_| true);
    flights.iter().for_each(|flight| tenure.contest(flight));
    let all_ended = async {
        for flight in flights {
            tenure
                .flights
                .ended(&flight)
                .await
                .map_err(|_| "its leader changed")?;
        }
        Ok(())
    };
    tokio::time::timeout(DRAIN_PATIENCE, all_ended)
        .await
        .map_err(|_| "a prepared transaction is not resolved")?
}
