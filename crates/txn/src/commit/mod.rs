//! The commit's coordinator. `albireo_shard`'s protocol says why its rounds are atomic.
//!
//! ```text
//!   ┌─► relock ─► stage large writes ─► divide by shard ─► attempt ─┬─► committed
//!   │                                                               ├─► failed: nothing was written
//!   └──────── a leader changed, a shard split, a hold was lost ◄────┴─► unknown: 40003
//! ```
//!
//! Only an attempt that can never commit is followed by another, so no transaction is applied twice.

mod attempt;
mod parts;
mod staging;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use albireo_shard::{Attempt, Changes, Redirect};
use albireo_storage::Bounds;
use albireo_types::{DataspaceId, Result};
use futures::future::BoxFuture;
use tokio::runtime::Handle;

use crate::routing::Search;
use crate::transaction::{Isolation, Transaction};
use attempt::Outcome;
use staging::Staging;

impl Transaction {
    /// Returns once the writes are durable and visible to every later snapshot. After any error but 40003 nothing was
    /// written. If the future is dropped, the transaction still ends as a whole, one way or the other.
    pub async fn commit(self) -> Result<()> {
        if !self.has_writes() && !self.locks.has_any() {
            return Ok(());
        }
        Unstoppable {
            runtime: self.database.runtime().clone(),
            work: Some(Box::pin(self.coordinate())),
        }
        .await
    }

    async fn coordinate(mut self) -> Result<()> {
        let mut search = Search::default();
        if !self.has_writes() {
            // Its locks may have guarded something outside the database.
            let confirmed = Box::pin(self.confirm_locks(&mut search)).await;
            Box::pin(self.roll_back()).await;
            return confirmed;
        }
        self.register().await?;
        let mut logs = Vec::from_iter(std::mem::take(&mut self.buffer.logs));
        logs.retain(|(_, log)| log.len() > 0);
        for (space, _) in &logs {
            self.database.know(space.dataspace).await?;
        }
        let mut staging = Staging::take_large(&self.database, &mut logs);
        let writes = logs
            .into_iter()
            .map(|(space, log)| Ok((space, log.into_sorted()?)));
        let validated_at = self
            .snapshot
            .as_ref()
            .filter(|_| self.isolation == Isolation::Serializable);
        let mut changes = Arc::new(Changes {
            bounds: Bounds::whole(DataspaceId::DEFAULT),
            writes: writes.collect::<Result<_>>()?,
            load: None,
            reads: validated_at.map(|snapshot| (snapshot.timestamp(), self.reads.take_spans())),
        });

        let mut attempt = Attempt {
            transaction: self.locks.transaction(),
            number: 0,
            floor: self.locks.floor(),
        };
        loop {
            if self.locks.needs_relock() {
                Box::pin(self.relock(&mut search)).await?;
            }
            if !staging.is_empty() {
                Box::pin(staging.stage(&mut self, &mut search)).await?;
            }
            let parts = match self.divide(&mut changes, &staging)? {
                Ok(parts) => parts,
                Err(shard) => {
                    search
                        .wait(&self.database, shard, Redirect::Busy.into())
                        .await?;
                    continue;
                }
            };
            let is_two_phase = parts.len() > 1;
            match self.attempt(attempt, parts, !staging.is_empty()).await {
                Outcome::Ended(result) => return result,
                Outcome::Retry(shard, rejection) => {
                    staging.forget_lost(&self.locks);
                    search.wait(&self.database, shard, rejection).await?
                }
            }
            attempt.number += 1;
            if is_two_phase {
                // Prepares hold readers up, so none is sent until every leader answers.
                Box::pin(self.confirm_locks(&mut search)).await?;
            }
        }
    }
}

/// Runs on its caller's thread, and moves to the runtime if the caller leaves before it ends.
struct Unstoppable {
    work: Option<BoxFuture<'static, Result<()>>>,
    runtime: Handle,
}

impl Future for Unstoppable {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut work = self.work.take().expect("a finished commit is not polled");
        let progress = work.as_mut().poll(context);
        self.work = progress.is_pending().then_some(work);
        progress
    }
}

impl Drop for Unstoppable {
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            self.runtime.spawn(work);
        }
    }
}
