//! Runs a plan on several nodes, on `datafusion-distributed`.
//!
//! The node that has the session *coordinates*. It picks a *team* of nodes that between them hold the
//! plan's shards, and cuts the plan into *stages*. A stage runs as one *task* on each node of the team, or as
//! a single task on the coordinator. The library sends each task its fragment of the plan, and carries the
//! exchanges between stages: gathers, broadcasts and shuffles.
//!
//! ```text
//! SELECT branch, sum(balance) FROM accounts GROUP BY branch
//!
//! coordinator                     Aggregate: the sum of the sums
//!                                    ▲  gather
//! stage 1, on each node           Aggregate: partial sums ◄─ Scan of the shards given to this node
//! ```
//!
//! A fragment is lowered on its own node, after its scans are open, just as a whole plan is on a single
//! node. So the layouts and bounds of a task's output are not known beforehand, and may differ from those of
//! its siblings. `exchange` deals with that.
//!
//! - `settle` takes from the session all that the plan needs. After that the query can start over.
//! - `team` shares out the shards, and `planner` chooses by cost where each operator runs.
//! - `fragment` is what a task is given, `exec` is that as a DataFusion plan, and `task` runs it.
//! - `coordinator` starts the stages and retries, and `run` is one attempt's state on each node.
//! - `transport` puts the library's gRPC on the cluster's authenticated streams.

mod coordinator;
mod exchange;
mod exec;
mod figures;
mod fragment;
mod planner;
mod run;
mod settle;
mod task;
mod team;
mod transport;

use std::sync::Arc;

use albireo_engine::analytic::{AnalyticHost, Distribution};
use albireo_sql::plan::{Op, Plan};
use albireo_txn::Database;
use albireo_types::{Error, Result, SqlState};
use datafusion_execution::TaskContext;

use self::run::Runs;
use self::transport::Transport;
use crate::operator::from_datafusion;
use crate::runtime::Runtime;

/// Reading fewer rows than this, even from another node, is quicker than starting tasks.
const FEWEST_ROWS: f64 = 20_000.0;

/// This node, as a coordinator and as a worker.
pub struct Node {
    database: Database,
    runtime: Arc<Runtime>,
    runs: Arc<Runs>,
    /// For the coordinator's own stage.
    context: Arc<TaskContext>,
}

impl Node {
    pub fn start(database: Database, runtime: Arc<Runtime>) -> Result<Arc<Self>> {
        let network = database.network();
        let transport = Transport::new(network);
        let context = transport.serve(&runtime).map_err(from_datafusion)?;
        let node = Arc::new(Self {
            runs: Runs::serve(network),
            database,
            runtime,
            context,
        });
        transport.attach(&node);
        Ok(node)
    }

    /// A quick test, so that a single node and a small query pay for no planning.
    pub fn may_spread(&self, plan: &Plan, host: &dyn AnalyticHost) -> bool {
        let distribution = host.distribution();
        distribution != Distribution::Never
            && self.database.master().members().len() > 1
            && (distribution != Distribution::Auto || scanned_rows(plan, host) >= FEWEST_ROWS)
    }
}

fn scanned_rows(plan: &Plan, host: &dyn AnalyticHost) -> f64 {
    match &plan.op {
        _ if !plan.vectorized => 0.0,
        Op::Scan(scan) => host.table_rows(scan),
        _ => {
            let inputs = plan.inputs().into_iter();
            inputs.map(|input| scanned_rows(input, host)).sum()
        }
    }
}

/// Some node cannot do its part. The query may succeed if it starts over.
fn lost(cause: impl std::fmt::Display) -> Error {
    Error::new(SqlState::CONNECTION_FAILURE, cause.to_string())
}
