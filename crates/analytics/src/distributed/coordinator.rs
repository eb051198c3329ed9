//! Plans a query for the nodes that are up, reads its result, and starts over if one of them is lost.

use std::sync::Arc;
use std::time::Duration;

use albireo_engine::analytic::{AnalyticHost, BatchStream, Distribution};
use albireo_sql::explain::StageLabel;
use albireo_sql::plan::{Plan, Query};
use albireo_txn::{KeyRange, Keyspace, Placement};
use albireo_types::{Error, NodeId, Result, SqlState, Type};
use arrow::array::RecordBatch;
use futures::future::try_join_all;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::sync::oneshot;

use super::exec::plan_of;
use super::figures::Figures;
use super::fragment::{Cutter, Format, Statement};
use super::planner::Planner;
use super::run::{GetFigures, Membership, RunId};
use super::settle::{Settled, settle};
use super::team::Team;
use super::{Node, lost};
use crate::operator::from_datafusion;

/// The last of them runs on the coordinator alone, whose scans find a replica by themselves.
const MOST_ATTEMPTS: usize = 3;

/// A node that has missed its signs of life for this long gets no task.
const SUSPECT_AFTER: Duration = Duration::from_millis(300);

impl Node {
    pub fn coordinate<'a>(
        self: &Arc<Self>,
        plan: &'a Plan,
        query: &Query,
        host: &mut dyn AnalyticHost<'a>,
    ) -> Result<BatchStream> {
        let coordinator = Coordinator {
            node: self.clone(),
            settled: settle(plan, host)?,
            format: Format::of(host.environment().format()),
            distribution: host.distribution(),
            types: query.vars.iter().map(|var| var.ty).collect(),
            node_count: query.node_count,
        };
        let batches = async move {
            let (attempt, first) = coordinator.first_batch().await?;
            let rest = stream::try_unfold((coordinator, attempt), Coordinator::next_batch);
            let rest = rest.take(if first.is_some() { usize::MAX } else { 0 });
            Ok(stream::iter(first.map(Ok)).chain(rest))
        };
        Ok(batches.try_flatten_stream().map_err(for_client).boxed())
    }
}

struct Coordinator {
    node: Arc<Node>,
    settled: Settled,
    format: Format,
    distribution: Distribution,
    /// Indexed by `VarId`.
    types: Vec<Type>,
    node_count: usize,
}

/// Dropping it stops its tasks on all nodes.
struct Attempt {
    run: RunId,
    batches: BatchStream,
    labels: Vec<(usize, StageLabel)>,
    /// What EXPLAIN ANALYZE has been told of each node.
    published: Vec<(NodeId, Figures)>,
    _membership: Membership,
}

impl Coordinator {
    /// Until this returns, nobody has seen a row, so the query can start over.
    async fn first_batch(&self) -> Result<(Attempt, Option<RecordBatch>)> {
        let mut attempts = 1;
        loop {
            // A forced distribution stays forced, so that no test passes without it.
            let stays_here = attempts == MOST_ATTEMPTS && self.distribution == Distribution::Auto;
            let mut attempt = self.start(stays_here)?;
            match attempt.batches.try_next().await {
                Err(error) if is_about_a_node(&error) && attempts < MOST_ATTEMPTS => {
                    tracing::warn!(%error, "a report starts over");
                }
                first => {
                    let first = first?;
                    // The reader may want no more than this.
                    self.publish_figures(&mut attempt).await?;
                    return Ok((attempt, first));
                }
            }
            drop(attempt);
            attempts += 1;
            tokio::time::sleep(SUSPECT_AFTER).await;
        }
    }

    async fn next_batch(
        (this, mut attempt): (Self, Attempt),
    ) -> Result<Option<(RecordBatch, (Self, Attempt))>> {
        let batch = attempt.batches.try_next().await?;
        if batch.is_none() {
            this.publish_figures(&mut attempt).await?;
        }
        Ok(batch.map(|batch| (batch, (this, attempt))))
    }

    fn start(&self, stays_here: bool) -> Result<Attempt> {
        let (node, here) = (&self.node, self.node.database.node_id());
        let mut scans = Vec::new();
        self.settled.root.walk(&mut |operator| {
            scans.extend(operator.shared.iter().map(|scan| (operator.plan.id, scan)));
        });
        let home = (self.distribution == Distribution::Auto).then_some(here);
        let team = Team::new(here, home, &scans, |space| self.placement(space));
        let distribution = match stays_here {
            true => Distribution::Never,
            false => self.distribution,
        };
        let mut planner = Planner::new(&team, distribution, self.types.clone(), self.node_count);
        let root = planner.plan(&self.settled.root)?;
        let statement = Arc::new(Statement {
            run: RunId(rand::random()),
            coordinator: here,
            format: self.format.clone(),
            types: planner.types,
            constants: self.settled.constants.clone(),
            is_measured: !self.settled.actuals.is_empty(),
        });
        let mut cutter = Cutter {
            statement: statement.clone(),
            team: &team,
            scans: &scans,
            labels: Vec::new(),
        };
        let plan = plan_of(&cutter.cut(&root, None)).map_err(from_datafusion)?;

        let (sender, result) = oneshot::channel();
        let (run, membership) = node
            .runs
            .begin(&statement, self.settled.local.clone(), sender)?;
        let context = node.context.clone();
        // This goes on a moment past the run, while the library closes its channels.
        node.runtime.handle.spawn(async move {
            let driving = async { plan.execute(0, context)?.try_collect::<Vec<_>>().await };
            if let Err(error) = driving.await {
                run.hand_over(Err(lost(error)));
            }
        });
        let result = result.unwrap_or_else(|_| Err(lost("this node is stopping")));

        let mut nodes = vec![here];
        if !cutter.labels.is_empty() {
            nodes.extend(team.nodes.iter().filter(|node| **node != here));
        }
        Ok(Attempt {
            run: statement.run,
            batches: result.try_flatten_stream().boxed(),
            labels: cutter.labels,
            published: nodes
                .into_iter()
                .map(|node| (node, Figures::default()))
                .collect(),
            _membership: membership,
        })
    }

    fn placement(&self, space: Keyspace) -> Vec<Placement> {
        let database = &self.node.database;
        let mut placements = database.placement(space, &[KeyRange::ALL]);
        for placement in &mut placements {
            placement
                .nodes
                .retain(|node| database.network().silence(*node) < SUSPECT_AFTER);
        }
        placements
    }

    async fn publish_figures(&self, attempt: &mut Attempt) -> Result<()> {
        if self.settled.actuals.is_empty() {
            return Ok(());
        }
        let (network, request) = (self.node.database.network(), GetFigures(attempt.run));
        let calls = attempt
            .published
            .iter()
            .map(|(node, _)| network.call(*node, &request));
        let all = try_join_all(calls).await.map_err(lost)?;
        for ((node, earlier), figures) in attempt.published.iter_mut().zip(all) {
            figures.publish(earlier, *node, &attempt.labels, &self.settled.actuals);
            *earlier = figures;
        }
        Ok(())
    }
}

fn is_about_a_node(error: &Error) -> bool {
    [SqlState::CONNECTION_FAILURE, SqlState::ADMIN_SHUTDOWN].contains(&error.state)
}

/// The client's own connection is fine, and its statement can be tried again.
fn for_client(error: Error) -> Error {
    if !is_about_a_node(&error) {
        return error;
    }
    let message = "a node that was running part of the query was lost";
    Error::new(SqlState::SERIALIZATION_FAILURE, message)
        .with_detail(format!("The cause: {error}."))
        .with_hint("Run the query again.")
}
