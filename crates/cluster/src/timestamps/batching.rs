//! Asking the master for timestamps.
//!
//! One message is under way at a time, and all who come meanwhile share the next. A caller rides
//! only on a message that was sent after it came, so its timestamp is above every one that anybody
//! held by then. On the leader's own node there is usually no message at all.

use std::mem;
use std::sync::Arc;

use albireo_shard::Timestamps;
use albireo_types::{CommitTs, Result};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Demand, Grant};
use crate::messages::TakeTimestamps;
use crate::node::{Node, stopping};

type Waiter = oneshot::Sender<Result<Grant>>;

#[derive(Default)]
pub(crate) struct Batcher(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    plain: Vec<Waiter>,
    /// These get the last timestamps of a batch, so that no snapshot falls among them.
    changing_catalog: Vec<Waiter>,
    is_sending: bool,
}

impl Node {
    /// A timestamp that needs no message and no write to the log, if there is one.
    #[inline]
    pub fn try_grant(&self, changes_catalog: bool) -> Option<Grant> {
        let leader = self.leading.load();
        leader.as_ref()?.try_issue(Demand::one(changes_catalog))
    }

    pub async fn grant(self: &Arc<Self>, changes_catalog: bool) -> Result<Grant> {
        if let Some(grant) = self.try_grant(changes_catalog) {
            return Ok(grant);
        }
        let (waiter, answer) = oneshot::channel();
        let was_sending = {
            let mut queue = self.batcher.0.lock();
            match changes_catalog {
                true => queue.changing_catalog.push(waiter),
                false => queue.plain.push(waiter),
            }
            mem::replace(&mut queue.is_sending, true)
        };
        if !was_sending {
            // That thread has to wake for the message and the reply anyway.
            let sender = Sender(Some(self.clone()));
            self.network().runtime().spawn(sender.run());
        }
        answer.await.unwrap_or_else(|_| Err(stopping()))
    }
}

/// Whoever has set `is_sending`. If it is dropped before its end, so are the waiters.
struct Sender(Option<Arc<Node>>);

impl Sender {
    async fn run(mut self) {
        while let Some(node) = &self.0 {
            let Queue {
                plain,
                changing_catalog,
                ..
            } = {
                let mut queue = node.batcher.0.lock();
                let batch = mem::take(&mut *queue);
                queue.is_sending = !batch.plain.is_empty() || !batch.changing_catalog.is_empty();
                batch
            };
            let demand = Demand {
                count: (plain.len() + changing_catalog.len()) as u32,
                changes_catalog: !changing_catalog.is_empty(),
            };
            if demand.count == 0 {
                self.0 = None;
                return;
            }
            let answer = node.ask(&TakeTimestamps(demand)).await;
            for (offset, waiter) in (0..).zip(plain.into_iter().chain(changing_catalog)) {
                // The caller may have given up.
                let _ = waiter.send(answer.clone().map(|grant| Grant {
                    first: CommitTs(grant.first.0 + offset),
                    ..grant
                }));
            }
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if let Some(node) = &self.0 {
            *node.batcher.0.lock() = Queue::default();
        }
    }
}

/// The shards' way to the master.
pub(crate) struct NodeTimestamps(pub Arc<Node>);

impl Timestamps for NodeTimestamps {
    fn next(&self, changes_catalog: bool) -> BoxFuture<'_, Result<CommitTs>> {
        Box::pin(async move { Ok(self.0.grant(changes_catalog).await?.first) })
    }
}
