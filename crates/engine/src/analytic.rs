//! The seam between the row executor and the analytic engine, which lives in a higher crate.

use std::sync::Arc;

use albireo_expr::Scope;
use albireo_sql::explain::NodeActuals;
use albireo_sql::plan::{Plan, Query, Scan};
use albireo_txn::{KeyRange, Keyspace};
use albireo_types::memory::MemoryBudget;
use albireo_types::{CommitTs, Result};
use arrow::array::RecordBatch;
use futures::stream::BoxStream;

/// Batches whose columns are a plan's `output`, in any layout that `column::Reader` takes. Dropping
/// the stream stops the work behind it.
pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;

pub trait AnalyticEngine: Send + Sync {
    /// Whether this one operator, whatever its inputs, can be lowered with its meaning kept.
    fn supports(&self, plan: &Plan, query: &Query) -> bool;

    /// Lowers a vectorized plan and starts it on the analytic threads. Called on a fiber, once for each
    /// time that the plan runs.
    fn start<'a>(
        &self,
        plan: &'a Plan,
        query: &'a Query,
        host: &mut dyn AnalyticHost<'a>,
    ) -> Result<BatchStream>;
}

/// The running statement, while a plan is lowered. As a `Scope` it evaluates whatever is constant for
/// this run: parameters, outer variables, stable functions and uncorrelated subqueries.
pub trait AnalyticHost<'a>: Scope {
    /// Opens the scan's `columns`, in their order, at the statement's snapshot.
    fn open_scan(&mut self, scan: &Scan) -> Result<albireo_columnar::Scan>;

    /// Runs an input that is not vectorized, and gives its `output` as one batch.
    fn run_rows(&mut self, plan: &'a Plan) -> Result<RecordBatch>;

    fn memory(&self) -> &MemoryBudget;

    /// Where to count an operator's rows, under EXPLAIN ANALYZE.
    fn actuals(&self, plan: &Plan) -> Option<Arc<NodeActuals>>;

    /// Unless this is `Never`, the methods below must be given too.
    fn distribution(&self) -> Distribution {
        Distribution::Never
    }

    /// An estimate for the whole table, before any filter.
    fn table_rows(&self, _: &Scan) -> f64 {
        0.0
    }

    /// Counts the scan as read by the transaction, and says how any node can do it. `None` if it must go
    /// through `open_scan`, to see the transaction's own writes.
    fn share_scan(&mut self, _: &Scan) -> Result<Option<SharedScan>> {
        Ok(None)
    }
}

/// Whether a plan may run on several nodes. The last three are for tests, whose tables are too small to
/// be worth it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// By cost.
    Auto,
    Never,
    Always,
    /// Always, and with a side of each join broadcast where its kind allows.
    Broadcast,
    /// Always, and with both sides of each join shuffled unless they are colocated.
    Shuffle,
}

/// What a scan reads. The snapshot stays open for as long as the statement runs.
#[derive(Clone, Debug)]
pub struct SharedScan {
    pub space: Keyspace,
    /// Sorted and disjoint.
    pub ranges: Vec<KeyRange>,
    pub at: CommitTs,
    /// Of a large table without a shard key: ascending keys that divide its rows about evenly.
    pub cuts: Vec<Vec<u8>>,
}
