//! The analytic engine: runs optimized plans over columns, on all cores.
//!
//! A plan is lowered each time that it runs, after its scans are open, so the exact bounds of every
//! column are known. Lowering carries them through the expressions, and picks unchecked 64- or 128-bit
//! arithmetic only where it cannot overflow.
//!
//! - `lower` walks the plan, and says which operators it can take.
//! - `kernel` compiles expressions, and `data` is what they work on.
//! - `operator` scans, joins and aggregates. Sorting, limits and exchanges between threads are
//!   DataFusion's, to which a run of our own operators is one leaf.
//! - `distributed` cuts a plan into stages, and has the nodes of a cluster lower and run them.
//! - `runtime` has the threads and the memory pool, and `environment` tells long loops when to stop.

mod data;
mod distributed;
mod environment;
mod kernel;
mod key_set;
mod lower;
mod operator;
mod runtime;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use albireo_engine::analytic::{AnalyticEngine, AnalyticHost, BatchStream};
use albireo_sql::plan::{Plan, Query};
use albireo_txn::Database;
use albireo_types::{MemoryBudget, Result};
use futures::{StreamExt, stream};

use crate::distributed::Node;
use crate::environment::{AbandonOnDrop, RunEnvironment};
use crate::lower::Lowering;
use crate::runtime::Runtime;

pub struct Analytics {
    runtime: Arc<Runtime>,
    node: Option<Arc<Node>>,
}

impl Analytics {
    /// Starts `threads` threads, at a lower priority than the caller's, which also run tasks for other
    /// nodes. Sorts that outgrow the database's memory go on in files under `spill_directory`.
    pub fn new(database: &Database, threads: usize, spill_directory: &Path) -> Result<Self> {
        let mut this = Self::detached(threads, database.memory().clone(), spill_directory)?;
        this.node = Some(Node::start(database.clone(), this.runtime.clone())?);
        Ok(this)
    }

    /// An engine that belongs to no cluster.
    fn detached(threads: usize, memory: MemoryBudget, spill_directory: &Path) -> Result<Self> {
        Ok(Self {
            runtime: Arc::new(Runtime::start(threads.max(1), memory, spill_directory)?),
            node: None,
        })
    }
}

impl AnalyticEngine for Analytics {
    fn supports(&self, plan: &Plan, query: &Query) -> bool {
        lower::supports(plan, query)
    }

    fn start<'a>(
        &self,
        plan: &'a Plan,
        query: &'a Query,
        host: &mut dyn AnalyticHost<'a>,
    ) -> Result<BatchStream> {
        if let Some(node) = self
            .node
            .as_ref()
            .filter(|node| node.may_spread(plan, host))
        {
            return node.coordinate(plan, query, host);
        }
        let environment = RunEnvironment::new(host.environment().format().clone());
        let guard = AbandonOnDrop(environment.clone());
        let types = |var| query.var_type(var);
        let relation = Lowering::new(&types, host, &self.runtime, environment).lower_root(plan)?;
        let mut batches = self.runtime.run(relation.schema(), relation.streams);
        let guarded = stream::poll_fn(move |context| {
            let _lives_with_the_stream = &guard;
            batches.poll_next_unpin(context)
        });
        Ok(guarded.boxed())
    }
}
