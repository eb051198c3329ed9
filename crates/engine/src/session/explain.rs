//! EXPLAIN and EXPLAIN ANALYZE.

use std::sync::Arc;
use std::time::Instant;

use albireo_sql::ExplainOptions;
use albireo_sql::explain::{ExplainContext, NodeActuals};
use albireo_sql::plan::{Query, Scan};
use albireo_txn::KeyRange;
use albireo_types::{Result, Value};

use super::output::Output;
use super::{Context, optimize};
use crate::client::CommandTag;
use crate::executor::{Executor, Outcome};
use crate::store::row_space;

/// `None` if the statement that was measured must restart.
pub(super) fn explain(
    context: &Context,
    query: &Query,
    options: ExplainOptions,
    parameters: &[Value],
    output: &mut Output<'_>,
) -> Result<Option<CommandTag>> {
    let started = Instant::now();
    // As the statement itself would be planned: without parameters, its plan is kept for reuse.
    let query = optimize(
        query,
        context,
        (!parameters.is_empty()).then_some(parameters),
    )?;
    let mut summary = vec![elapsed("Planning", started)];

    let actuals: Vec<Arc<NodeActuals>> = (0..query.node_count).map(|_| Arc::default()).collect();
    if options.analyze {
        let started = Instant::now();
        let executor = Executor::new(context, &query, parameters).measured(&actuals);
        if let Outcome::Restart = executor.execute(&mut |_| Ok(()))? {
            return Ok(None);
        }
        summary.push(elapsed("Execution", started));
    }

    // A condition that cannot be evaluated prunes nothing.
    let shards_of = |scan: &Scan| {
        let pruned = Executor::new(context, &query, parameters).shards_read(scan);
        let database = &context.engine().database;
        pruned.unwrap_or_else(|_| database.shards_of(row_space(&scan.table), &KeyRange::ALL))
    };
    let explaining = ExplainContext {
        options,
        actuals: options.analyze.then_some(&actuals),
        shards: &shards_of,
    };
    let mut lines = albireo_sql::explain(&query, &explaining);
    if options.summary {
        lines.extend(summary);
    }
    for line in lines {
        output.row(&[line.into()], &context.format)?;
    }
    Ok(Some(CommandTag::Plain("EXPLAIN")))
}

fn elapsed(phase: &str, since: Instant) -> String {
    format!(
        "{phase} Time: {:.3} ms",
        since.elapsed().as_secs_f64() * 1000.0
    )
}
