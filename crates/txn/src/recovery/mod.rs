//! Clears up what no single shard can: each node looks after the shards that it leads.
//!
//! | Module | Finds | Within |
//! | --- | --- | --- |
//! | `coordinators` | locks of transactions that have ended, or whose node is silent | a second |
//! | `prepares` | prepared attempts that nobody resolves, or that others cannot wait for | the same |
//! | `deadlocks` | cycles of lock waits through several shards | some 10 ms |
//! | `outcomes` | outcomes that nobody can ask for any more | a minute |
//!
//! Timers only decide when to act. Acting too early is safe: a lock can be taken again, and an attempt repeated. While
//! no transaction has a lock on this node, only the sweep of outcomes wakes up.

mod coordinators;
mod deadlocks;
mod outcomes;
mod prepares;
#[cfg(test)]
mod tests;

use std::time::Duration;

use albireo_rpc::Request;
use albireo_shard::Watchlist;
use albireo_types::NodeId;
use parking_lot::Mutex;
use tokio::task::JoinSet;

pub(crate) use coordinators::{OpenGuard, OpenTransactions};

use crate::database::{Database, WeakDatabase};
use deadlocks::Detector;
use prepares::Finisher;

/// How often holds and prepares are looked at, while there are any.
const PATROL_INTERVAL: Duration = Duration::from_millis(100);

/// How often waits are looked at, while there are any and none is new.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A node that takes longer to answer is left out of a round, so that it does not hold up the rest.
const ROUND_PATIENCE: Duration = Duration::from_millis(250);

/// Dropping it stops recovery.
pub(crate) struct Recovery(Mutex<JoinSet<()>>);

impl Recovery {
    /// Returns once no task of its own has the database.
    pub async fn stop(&self) {
        let mut tasks = std::mem::take(&mut *self.0.lock());
        tasks.shutdown().await;
    }
}

pub(crate) fn start(database: &Database) -> Recovery {
    coordinators::serve(database);
    deadlocks::serve(database);
    let (weak, watchlist) = (database.downgrade(), database.host().watchlist());
    let (finisher, finishing) = Finisher::new(weak.clone());
    let mut tasks = JoinSet::new();
    tasks.spawn(finishing);
    tasks.spawn(patrol(weak.clone(), watchlist.clone(), finisher.clone()));
    tasks.spawn(arbitrate(weak.clone(), watchlist.clone(), finisher));
    tasks.spawn(outcomes::sweep_regularly(weak));
    Recovery(Mutex::new(tasks))
}

/// Looks for what coordinators have left behind.
async fn patrol(database: WeakDatabase, watchlist: Watchlist, finisher: Finisher) {
    loop {
        watchlist.activity().await;
        tokio::time::sleep(PATROL_INTERVAL).await;
        let Some(database) = database.upgrade() else {
            return;
        };
        let tenures = watchlist.tenures();
        tenures.iter().for_each(|tenure| tenure.log_resolutions());
        let gone = coordinators::find_gone(&database, &tenures).await;
        for tenure in &tenures {
            gone.iter()
                .for_each(|&transaction| tenure.release(transaction));
            finisher.take_overdue(tenure, &gone);
        }
    }
}

/// Looks for transactions that wait for each other.
async fn arbitrate(database: WeakDatabase, watchlist: Watchlist, finisher: Finisher) {
    let (mut detector, mut has_waits) = (Detector::default(), false);
    loop {
        match has_waits {
            true => drop(tokio::time::timeout(RECHECK_INTERVAL, watchlist.contention()).await),
            false => watchlist.contention().await,
        }
        tokio::time::sleep(deadlocks::SUSPICIOUS_AGE).await;
        let Some(database) = database.upgrade() else {
            return;
        };
        for tenure in watchlist.tenures() {
            finisher.take_overdue(&tenure, &Default::default());
        }
        has_waits = detector.examine(&database).await;
    }
}

async fn ask_briefly<R: Request>(
    database: &Database,
    node: NodeId,
    request: &R,
) -> Option<R::Reply> {
    let call = database.network().call(node, request);
    tokio::time::timeout(ROUND_PATIENCE, call).await.ok()?.ok()
}
