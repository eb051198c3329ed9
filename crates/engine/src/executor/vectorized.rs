//! Reads the analytic engine's batches as rows, and serves it while it lowers a plan.

use std::sync::Arc;

use albireo_expr::Scope;
use albireo_sql::explain::NodeActuals;
use albireo_sql::optimizer::Statistics;
use albireo_sql::plan::{Plan, Scan};
use albireo_types::memory::MemoryBudget;
use albireo_types::{Result, Value, column, key};
use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};
use futures::TryStreamExt;
use itertools::Itertools;

use super::buffer::Meter;
use super::{Consumer, Executor, Flow, settle};
use crate::analytic::{AnalyticHost, Distribution, SharedScan};
use crate::session::Context;
use crate::store::row_space;

/// One node reads a table of fewer rows as soon as several could start.
const FEWEST_ROWS_TO_CUT: f64 = 500_000.0;

impl<'a> Executor<'a> {
    pub(super) fn run_vectorized(&mut self, plan: &'a Plan, consumer: Consumer<'_, 'a>) -> Flow {
        let (context, query) = (self.context, self.query);
        let mut batches = context.engine().analytics.start(plan, query, self)?;
        while let Some(batch) = context.session.watchdog.wait(batches.try_next())? {
            let mut readers = Vec::with_capacity(plan.output.len());
            for (var, array) in plan.output.iter().zip(batch.columns()) {
                readers.push((*var, column::Reader::new(array, query.var_type(*var))?));
            }
            for row in 0..batch.num_rows() {
                context.tick()?;
                for (var, reader) in &readers {
                    self.set(*var, reader.value(row)?);
                }
                consumer(self)?;
            }
        }
        Ok(())
    }

    /// From the histogram of the primary key's first column.
    fn even_cuts(&self, scan: &Scan) -> Option<Vec<Vec<u8>>> {
        let table = &scan.table;
        let is_small =
            self.table_rows(scan) < FEWEST_ROWS_TO_CUT && self.distribution() == Distribution::Auto;
        // Under `order_by`, a range of keys has rows in every block.
        if is_small || !table.shard_columns().is_empty() || !table.options.order_by.is_empty() {
            return None;
        }
        let first = table.primary_key()?.keys.first()?;
        let statistics = Statistics::table(self.context, table)?;
        let bounds = &statistics.columns.get(&first.column)?.histogram;
        let encode = |bound: &Value| {
            let mut cut = Vec::new();
            key::encode(bound, first.order(), &mut cut);
            cut
        };
        let inner = bounds.get(1..bounds.len().checked_sub(1)?)?;
        Some(inner.iter().map(encode).sorted().dedup().collect())
    }
}

impl<'a> AnalyticHost<'a> for Executor<'a> {
    fn open_scan(&mut self, scan: &Scan) -> Result<albireo_columnar::Scan> {
        let ranges = self.row_ranges(scan)?;
        let Context {
            access,
            view,
            session,
            ..
        } = self.context;
        session.scans.columns.update(|count| count + 1);
        let columns: Vec<_> = scan.columns.iter().map(|(id, _)| *id).collect();
        access.column_scan(view, &scan.table, &ranges, &columns)
    }

    fn run_rows(&mut self, plan: &'a Plan) -> Result<RecordBatch> {
        let mut meter = Meter::new(self.memory());
        let mut columns = vec![Vec::new(); plan.output.len()];
        let mut rows = 0;
        settle(self.run(plan, &mut |this| {
            rows += 1;
            for (var, column) in plan.output.iter().zip(&mut columns) {
                meter.add(size_of::<Value>() + this.var(*var).heap_size())?;
                column.push(this.var(*var).clone());
            }
            Ok(())
        }))?;
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for (var, values) in plan.output.iter().zip(columns) {
            let array = column::build(self.query.var_type(*var), &values);
            fields.push(Field::new(
                var.0.to_string(),
                array.data_type().clone(),
                true,
            ));
            arrays.push(array);
        }
        let schema = Arc::new(Schema::new(fields));
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(schema, arrays, &options)?)
    }

    fn memory(&self) -> &MemoryBudget {
        self.context.engine().database.memory()
    }

    fn actuals(&self, plan: &Plan) -> Option<Arc<NodeActuals>> {
        self.actuals.map(|actuals| actuals[plan.id].clone())
    }

    fn distribution(&self) -> Distribution {
        self.context.settings.distribution
    }

    fn table_rows(&self, scan: &Scan) -> f64 {
        self.context.rows(&scan.table)
    }

    fn share_scan(&mut self, scan: &Scan) -> Result<Option<SharedScan>> {
        let (context, space) = (self.context, row_space(&scan.table));
        if context.access.transaction().has_writes_to(space) {
            return Ok(None);
        }
        let ranges = self.row_ranges(scan)?;
        let view = &context.view;
        context.access.transaction().note_read(view, space, &ranges);
        context.session.scans.columns.update(|count| count + 1);
        Ok(Some(SharedScan {
            space,
            ranges,
            at: view.timestamp(),
            cuts: self.even_cuts(scan).unwrap_or_default(),
        }))
    }
}
