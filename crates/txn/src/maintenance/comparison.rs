//! Checks that all replicas of a keyspace hold the same rows at one snapshot, and that their column copies do too.

use std::sync::Arc;

use albireo_rpc::{CallError, Request};
use albireo_schema::Table;
use albireo_shard::{Answer, ReadBarrier, Redirect, run_blocking};
use albireo_storage::{Bounds, Digest, Keyspace};
use albireo_types::{CommitTs, NodeId, Result, ShardId};
use futures::future::join_all;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::columns::Readable;
use crate::database::Database;
use crate::routing::{Target, bounds_of};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Examine {
    shard: ShardId,
    bounds: Bounds,
    /// What the replica must have applied.
    index: u64,
    space: Keyspace,
    /// If the keyspace has a column copy.
    table: Option<Arc<Table>>,
    at: CommitTs,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Finding {
    stored: Digest,
    is_copy_right: bool,
}

impl Request for Examine {
    const NAME: &'static str = "txn.examine";
    /// `None` if the node has no such replica now, or it is behind.
    type Reply = Option<Finding>;
}

impl Database {
    /// A sentence for each disagreement among the replicas on live nodes. The caller keeps a view at `at` open, and
    /// passes the table if `space` has a column copy.
    pub async fn compare_replicas(
        &self,
        space: Keyspace,
        table: Option<&Arc<Table>>,
        at: CommitTs,
    ) -> Result<Vec<String>> {
        self.master().refresh().await?;
        let mut problems = Vec::new();
        // One shard at a time, since each reads all its rows.
        for (_, bounds) in self.divide(&bounds_of(space)).await? {
            let compare = |target, bounds| self.compare_shard(target, bounds, space, table, at);
            problems.extend(self.on_each_shard(vec![bounds], compare).await?.concat());
        }
        Ok(problems)
    }

    async fn compare_shard(
        &self,
        target: Target,
        bounds: Bounds,
        space: Keyspace,
        table: Option<&Arc<Table>>,
        at: CommitTs,
    ) -> Answer<Vec<String>> {
        let barrier = ReadBarrier {
            bounds,
            space: Some(space),
            at,
        };
        let request = Examine {
            shard: target.shard(),
            index: self.ask(&target, &barrier).await?,
            bounds: barrier.bounds,
            space,
            table: table.cloned(),
            at,
        };
        let nodes = target.route.replicas.iter().map(|store| store.node());
        let nodes: Vec<_> = nodes
            .filter(|&node| self.master().is_live(node))
            .sorted()
            .dedup()
            .collect();
        let answers = join_all(
            nodes
                .iter()
                .map(|&node| self.network().call(node, &request)),
        )
        .await;
        let mut findings = Vec::new();
        for (node, answer) in nodes.into_iter().zip(answers) {
            match answer {
                Ok(Some(finding)) => findings.push((node, finding)),
                Err(CallError::Failed(error)) => return Err(error.into()),
                Ok(None) | Err(_) => return Err(Redirect::Busy.into()),
            }
        }
        Ok(describe(target.shard(), &findings))
    }

    pub(super) async fn examine(self, request: Examine) -> Result<Option<Finding>> {
        let Examine {
            shard,
            bounds,
            index,
            space,
            table,
            at,
        } = request;
        let Some(readable) = Readable::at_index(&self, shard, &bounds, index).await else {
            return Ok(None);
        };
        let replica = readable.replica.clone();
        let finding = run_blocking(move || {
            let slice = Vec::from_iter(bounds.slice(space));
            let copy = table
                .map(|table| replica.columns().digests(space, &slice, &table, at))
                .transpose()?;
            Ok(Finding {
                stored: replica.store().digest(space, &bounds, at)?,
                is_copy_right: copy.is_none_or(|copy| copy.rows == copy.columns),
            })
        })
        .await;
        readable.is_intact().then_some(finding).transpose()
    }
}

fn describe(shard: ShardId, findings: &[(NodeId, Finding)]) -> Vec<String> {
    let mut problems = Vec::new();
    for (node, finding) in findings {
        let (first_node, first) = &findings[0];
        if finding.stored != first.stored {
            problems.push(format!(
                "replicas of shard {shard} differ: node {first_node} has {} entries, and node {node} has {} that are not the same",
                first.stored.rows, finding.stored.rows
            ));
        }
        if !finding.is_copy_right {
            problems.push(format!(
                "the column copy of shard {shard} on node {node} differs from its rows"
            ));
        }
    }
    problems
}
