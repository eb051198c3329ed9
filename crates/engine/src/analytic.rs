//! The seam between the row executor and the analytic engine, which lives in a higher crate.

use std::sync::Arc;

use albireo_expr::Scope;
use albireo_sql::explain::NodeActuals;
use albireo_sql::plan::{Plan, Query, Scan};
use albireo_types::Result;
use albireo_types::memory::MemoryBudget;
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
}
