//! Lets shards forget how transactions ended.
//!
//! Two kinds of asker may still need an outcome: its coordinator, whose open snapshot holds the horizon back, and
//! another participant that is still prepared, which is asked here.

use std::time::Duration;

use albireo_shard::{OldestPrepared, Partner, Shard};
use albireo_types::{CommitTs, DataspaceId, Error, Result, SqlState};
use futures::{StreamExt, stream};
use hashbrown::HashMap;

use crate::database::{Database, WeakDatabase};

/// Each sweep of a shard is a range deletion, and those slow the store's reads until they are flushed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

const REQUESTS_AT_ONCE: usize = 32;

pub(super) async fn sweep_regularly(database: WeakDatabase) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(database) = database.upgrade() else {
            return;
        };
        sweep(&database, database.horizon()).await;
    }
}

pub(super) async fn sweep(database: &Database, horizon: CommitTs) {
    let tenures = database.host().shards().into_iter();
    let sweeps: Vec<_> = tenures
        .filter_map(|shard| Shard::tenure(&shard))
        .filter_map(|tenure| Some((tenure.plan_sweep(horizon)?, tenure)))
        .collect();
    let partners = sweeps.iter().flat_map(|(sweep, _)| &sweep.partners);
    let settled = settled_below(database, partners.cloned().collect()).await;
    let mut forgetting = Vec::new();
    for (mut sweep, tenure) in sweeps {
        let limits = sweep.partners.iter().map(|partner| settled[partner]);
        sweep.forgotten = limits.fold(sweep.forgotten, CommitTs::min);
        // One that fails is planned again next time.
        forgetting.push(async move { tenure.sweep(sweep).await });
    }
    stream::iter(forgetting)
        .buffer_unordered(REQUESTS_AT_ONCE)
        .count()
        .await;
}

/// For each partner, a floor below which nothing is prepared there. It is the lowest if a shard does not answer.
async fn settled_below(
    database: &Database,
    mut partners: Vec<Partner>,
) -> HashMap<Partner, CommitTs> {
    partners.sort_unstable();
    partners.dedup();
    let answers = stream::iter(partners).map(|partner| async move {
        let ask =
            |target, bounds| async move { database.ask(&target, &OldestPrepared { bounds }).await };
        let floor = match database.on_each_shard(vec![partner.bounds()], ask).await {
            Ok(oldest) => oldest.into_iter().flatten().min().unwrap_or(CommitTs::MAX),
            Err(error) if error.state == SqlState::UNDEFINED_OBJECT => CommitTs::MAX,
            Err(_) => CommitTs::MIN,
        };
        (partner, floor)
    });
    answers.buffer_unordered(REQUESTS_AT_ONCE).collect().await
}

impl Database {
    /// Frees dataspaces that no snapshot at or above `horizon` can use. Their outcomes go with them, so this fails
    /// while an older attempt may still be prepared on some other shard.
    pub async fn drop_dataspaces(&self, ids: &[DataspaceId], horizon: CommitTs) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        self.master().refresh().await?;
        let routes = self.master().routes();
        let others = routes
            .iter()
            .map(|route| route.descriptor.bounds.dataspace)
            .filter(|id| !ids.contains(id))
            .map(Partner::Dataspace)
            .collect();
        let settled = settled_below(self, others).await;
        if settled.values().any(|&floor| floor < horizon) {
            let message = "could not drop a dataspace while an old transaction may be unresolved";
            return Err(Error::new(SqlState::OBJECT_IN_USE, message));
        }
        for &id in ids {
            self.master().drop_dataspace(id).await?;
        }
        Ok(())
    }
}
