//! What is asked of the whole cluster outside transactions: counters, clean-up, and what each node is doing.

mod comparison;

use std::sync::Arc;

use albireo_columnar::SegmentInfo;
use albireo_rpc::{CallError, Request};
use albireo_schema::Table;
use albireo_shard::{DropKeyspace, ReadBarrier, Replay, Reserve, run_blocking};
use albireo_storage::{CommittedChange, Keyspace};
use albireo_types::{CommitTs, DataspaceId, Error, NodeId, Result, SqlState};
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use crate::database::Database;
use crate::routing::bounds_of;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NodeUsage {
    pub node: NodeId,
    pub memory_used: u64,
    /// How many transactions wait for a lock at the shards that it leads.
    pub lock_waiters: u64,
}

/// Work on a node's replicas of one keyspace, once they have applied what was committed by `at`.
#[derive(Clone, Serialize, Deserialize)]
struct Tend {
    space: Keyspace,
    at: CommitTs,
    chore: Chore,
}

#[derive(Clone, Serialize, Deserialize)]
enum Chore {
    Flush(Arc<Table>),
    Compact(Arc<Table>),
    CollectGarbage { horizon: CommitTs },
}

impl Request for Tend {
    const NAME: &'static str = "txn.tend";
    type Reply = ();
}

#[derive(Clone, Serialize, Deserialize)]
struct ListSegments;

impl Request for ListSegments {
    const NAME: &'static str = "txn.list_segments";
    type Reply = Vec<SegmentInfo>;
}

#[derive(Clone, Serialize, Deserialize)]
struct MeasureUsage;

impl Request for MeasureUsage {
    const NAME: &'static str = "txn.measure_usage";
    type Reply = NodeUsage;
}

pub(crate) fn serve(database: &Database) {
    handle(database, Database::tend);
    handle(database, Database::examine);
    handle(database, |database, _: ListSegments| async move {
        let stores = database.host().state_stores(None);
        run_blocking(move || {
            Ok(stores
                .iter()
                .flat_map(|store| store.columns.segments())
                .collect())
        })
        .await
    });
    handle(database, |database, _: MeasureUsage| async move {
        Ok(database.usage())
    });
}

fn handle<R: Request, F: Future<Output = Result<R::Reply>> + Send + 'static>(
    database: &Database,
    handler: fn(Database, R) -> F,
) {
    let weak = database.downgrade();
    database.network().serve(move |_, request: R| {
        let work = weak.upgrade().map(|database| handler(database, request));
        async move {
            work.ok_or_else(|| Error::new(SqlState::ADMIN_SHUTDOWN, "the node has stopped"))?
                .await
        }
    });
}

impl Database {
    /// Durably takes `count` values of a counter that starts at 0, and returns the first. No rollback returns them.
    pub async fn reserve(&self, counter: u64, count: u64) -> Result<u64> {
        self.call(DataspaceId::DEFAULT, &[], &Reserve { counter, count })
            .await
    }

    /// Frees a keyspace's rows, family and column copy, once the horizon has passed the commit that dropped it.
    pub async fn drop_keyspace(&self, space: Keyspace) -> Result<()> {
        let dropping = self.on_each_shard(vec![bounds_of(space)], |target, bounds| async move {
            self.ask(&target, &DropKeyspace { bounds, space }).await
        });
        match dropping.await {
            // It went with its dataspace.
            Err(error) if error.state == SqlState::UNDEFINED_OBJECT => Ok(()),
            dropped => dropped.map(drop),
        }
    }

    /// The changes to `space` that committed after `after` and up to `until`, in timestamp order.
    pub async fn replay(
        &self,
        space: Keyspace,
        after: CommitTs,
        until: CommitTs,
    ) -> Result<Vec<CommittedChange>> {
        let parts = self.on_each_shard(vec![bounds_of(space)], |target, bounds| async move {
            self.ask(
                &target,
                &Replay {
                    bounds,
                    space,
                    after,
                    until,
                },
            )
            .await
        });
        let mut changes = parts.await?.concat();
        changes
            .sort_by(|left, right| (left.committed, &left.key).cmp(&(right.committed, &right.key)));
        Ok(changes)
    }

    /// Frees the versions in `space` that no snapshot can see, now instead of at some later compaction.
    pub async fn collect_garbage(&self, space: Keyspace) -> Result<()> {
        let horizon = self.master().refresh_horizon().await?;
        self.tend_everywhere(space, Chore::CollectGarbage { horizon })
            .await
    }

    /// Seals every change so far into segments, on every live node.
    pub async fn flush(&self, space: Keyspace, table: &Arc<Table>) -> Result<()> {
        self.tend_everywhere(space, Chore::Flush(table.clone()))
            .await
    }

    /// Seals, merges small segments and drops deleted rows, on every live node.
    pub async fn compact(&self, space: Keyspace, table: &Arc<Table>) -> Result<()> {
        self.tend_everywhere(space, Chore::Compact(table.clone()))
            .await
    }

    /// The segments of the nodes that answer.
    pub async fn segments(&self) -> Result<Vec<(NodeId, SegmentInfo)>> {
        let lists = self.ask_live_nodes(&ListSegments).await?.into_iter();
        Ok(lists
            .flat_map(|(node, segments)| segments.into_iter().map(move |segment| (node, segment)))
            .collect())
    }

    /// Of the nodes that answer.
    pub async fn node_usage(&self) -> Vec<NodeUsage> {
        let answers = self.ask_live_nodes(&MeasureUsage).await.unwrap_or_default();
        answers.into_iter().map(|(_, usage)| usage).collect()
    }

    /// Of this node.
    pub fn usage(&self) -> NodeUsage {
        NodeUsage {
            node: self.node_id(),
            memory_used: self.memory().used() as u64,
            lock_waiters: self
                .host()
                .shards()
                .iter()
                .map(|shard| shard.lock_waiters() as u64)
                .sum(),
        }
    }

    /// Leaves out the nodes that cannot be reached or are stopping.
    async fn ask_live_nodes<R: Request>(&self, request: &R) -> Result<Vec<(NodeId, R::Reply)>> {
        let mut nodes = self.master().live_nodes();
        nodes.sort();
        let answers = join_all(nodes.iter().map(|&node| self.network().call(node, request))).await;
        let answered = nodes
            .into_iter()
            .zip(answers)
            .filter_map(|(node, answer)| match answer {
                Ok(reply) => Some(Ok((node, reply))),
                Err(CallError::Failed(error)) if error.state != SqlState::ADMIN_SHUTDOWN => {
                    Some(Err(error))
                }
                Err(_) => None,
            });
        answered.collect()
    }

    async fn tend_everywhere(&self, space: Keyspace, chore: Chore) -> Result<()> {
        let snapshot = self.master().snapshot().await?;
        let at = snapshot.timestamp();
        self.ask_live_nodes(&Tend { space, at, chore })
            .await
            .map(drop)
    }

    async fn tend(self, Tend { space, at, chore }: Tend) -> Result<()> {
        let database = &self;
        let catching_up = self.on_each_shard(vec![bounds_of(space)], |target, bounds| async move {
            let barrier = ReadBarrier {
                bounds,
                space: Some(space),
                at,
            };
            database.readable(&target, &barrier).await.map(drop)
        });
        catching_up.await?;
        match &chore {
            Chore::Flush(table) | Chore::Compact(table) => {
                self.define_columns(space, table.clone())
            }
            Chore::CollectGarbage { horizon } => self.host().advance_horizon(*horizon),
        }
        let stores = self.host().state_stores(Some(space.dataspace));
        run_blocking(move || {
            stores.iter().try_for_each(|store| match chore {
                Chore::Flush(_) => store.columns.flush(space),
                Chore::Compact(_) => store.columns.compact(space),
                Chore::CollectGarbage { .. } => store.rows.collect_garbage(space),
            })
        })
        .await
    }
}
