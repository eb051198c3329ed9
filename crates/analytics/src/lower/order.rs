//! Sorts, limits and windows, on DataFusion's operators.

use std::sync::Arc;

use albireo_expr::{Expr, SortKey};
use albireo_sql::plan::{Plan, Window};
use albireo_types::{Error, KeyOrder, Result, SqlState, Type, Value};
use arrow::compute::SortOptions;
use datafusion_physical_expr::expressions::Column;
use datafusion_physical_expr::{LexOrdering, Partitioning, PhysicalExpr, PhysicalSortExpr};
use datafusion_physical_plan::ExecutionPlan;
use datafusion_physical_plan::limit::GlobalLimitExec;
use datafusion_physical_plan::repartition::RepartitionExec;
use datafusion_physical_plan::sorts::sort::SortExec;
use datafusion_physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use super::relation::UNNAMED;
use super::{Lowering, Relation};
use crate::data::{Range, Shape};
use crate::kernel::Kernel;
use crate::operator::from_datafusion;
use crate::operator::window::{self, Call, WindowSpec, is_ranking};

/// To keep more rows than this, a sort that can spill is better than a heap.
const LARGEST_HEAP: usize = 1 << 16;

impl<'a> Lowering<'a, '_> {
    pub(super) fn sort(
        &mut self,
        input: &'a Plan,
        keys: &[SortKey],
        keep: Option<&Expr>,
    ) -> Result<Relation> {
        let keep = keep.and_then(|keep| keep.eval(self.host).ok()?.as_int());
        let keep = keep
            .and_then(|keep| usize::try_from(keep).ok())
            .filter(|keep| (1..=LARGEST_HEAP).contains(keep));
        let relation = self.lower(input, &[])?;
        let (relation, columns) =
            self.add_sortable(relation, input, keys.iter().map(|key| &key.expr))?;
        let Some(ordering) = ordering(&columns, keys.iter().map(|key| key.order)) else {
            return Ok(relation);
        };
        relation.through(self.runtime, |input| {
            Ok(sort_into_one(input, ordering, keep))
        })
    }

    pub(super) fn limit(
        &mut self,
        input: &'a Plan,
        count: Option<&Expr>,
        offset: Option<&Expr>,
    ) -> Result<Relation> {
        let offset = self.row_count(
            offset,
            "OFFSET",
            SqlState::INVALID_ROW_COUNT_IN_RESULT_OFFSET_CLAUSE,
        )?;
        let count = self.row_count(count, "LIMIT", SqlState::INVALID_ROW_COUNT_IN_LIMIT_CLAUSE)?;
        let mut relation = self.lower(input, &[])?;
        if count == Some(0) {
            relation.streams = vec![Box::pin(futures::stream::empty())];
            return Ok(relation);
        }
        relation.most_rows = relation
            .most_rows
            .min(count.map_or(u64::MAX, |count| count as u64));
        let limit =
            |input| Ok(Arc::new(GlobalLimitExec::new(input, offset.unwrap_or(0), count)) as _);
        relation
            .in_one_stream(self.runtime)?
            .through(self.runtime, limit)
    }

    fn row_count(
        &mut self,
        expr: Option<&Expr>,
        clause: &str,
        state: SqlState,
    ) -> Result<Option<usize>> {
        let count = self
            .constant(expr)?
            .as_int()
            .map(usize::try_from)
            .transpose();
        count.map_err(|_| Error::new(state, format!("{clause} must not be negative")))
    }

    fn constant(&mut self, expr: Option<&Expr>) -> Result<Value> {
        expr.map_or(Ok(Value::Null), |expr| expr.eval(self.host))
    }

    pub(super) fn window(&mut self, window: &'a Window) -> Result<Relation> {
        let input = &window.input;
        let relation = self.lower(input, &[])?;
        let keys = window
            .partition_by
            .iter()
            .chain(window.order_by.iter().map(|key| &key.expr));
        let (relation, columns) = self.add_sortable(relation, input, keys)?;
        let (partition_columns, order_columns) = columns.split_at(window.partition_by.len());
        let orders = partition_columns.iter().map(|_| KeyOrder::ASCENDING);
        let streams = self.streams_for(input.rows);
        let relation = match ordering(
            &columns,
            orders.chain(window.order_by.iter().map(|key| key.order)),
        ) {
            None => relation.in_one_stream(self.runtime)?,
            Some(ordering) => relation.through(self.runtime, |input| {
                if streams == 1 || partition_columns.is_empty() {
                    return Ok(sort_into_one(input, ordering, None));
                }
                let by_hash = Partitioning::Hash(
                    partition_columns
                        .iter()
                        .map(|&position| column(position))
                        .collect(),
                    streams,
                );
                let shared_out =
                    Arc::new(RepartitionExec::try_new(input, by_hash).map_err(from_datafusion)?);
                Ok(Arc::new(
                    SortExec::new(ordering, shared_out).with_preserve_partitioning(true),
                ))
            })?,
        };

        let mut calls = Vec::new();
        let mut all_columns = relation.columns.clone();
        for (var, call) in &window.calls {
            let offsets = [
                self.constant(call.frame.start.offset())?,
                self.constant(call.frame.end.offset())?,
            ];
            let mut compiler = self.compiler(&relation, input);
            calls.push(Call {
                call: call.clone(),
                arguments: compiler.compile_all(&call.arguments)?,
                filter: compiler.compile_all(&call.filter)?.pop(),
                offsets,
            });
            let ranks = Range::new(1, relation.most_rows.clamp(1, i64::MAX as u64).into());
            let rank = Shape::integer(Type::INT8, ranks).with_nulls(false);
            all_columns.push((
                *var,
                if is_ranking(call.function) {
                    rank
                } else {
                    Shape::of_type(call.ty)
                },
            ));
        }
        let spec = WindowSpec {
            shapes: relation.shapes(),
            partition_columns: partition_columns.to_vec(),
            order_columns: order_columns.to_vec(),
            order_by: window.order_by.clone(),
            order_keys: self
                .compiler(&relation, input)
                .compile_all(window.order_by.iter().map(|key| &key.expr))?,
            calls,
            settings: Arc::new(self.host.environment().format().clone()),
            memory: self.host.memory().clone(),
        };
        Ok(Relation {
            streams: window::window(spec, relation.streams),
            columns: all_columns,
            most_rows: relation.most_rows,
        })
    }

    /// Gives the position of a column that sorts as each key does, and adds those that are missing.
    fn add_sortable<'e>(
        &mut self,
        relation: Relation,
        plan: &Plan,
        keys: impl Iterator<Item = &'e Expr>,
    ) -> Result<(Relation, Vec<usize>)> {
        let mut added = Vec::new();
        let mut positions = Vec::new();
        for key in self.compiler(&relation, plan).compile_all(keys)? {
            let key = key.sortable();
            positions.push(match key.kernel {
                Kernel::Input(position) => position,
                _ => {
                    added.push((UNNAMED, key));
                    relation.columns.len() + added.len() - 1
                }
            });
        }
        Ok((relation.extend(added), positions))
    }
}

fn column(position: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(&position.to_string(), position))
}

fn ordering(columns: &[usize], orders: impl Iterator<Item = KeyOrder>) -> Option<LexOrdering> {
    LexOrdering::new(columns.iter().zip(orders).map(|(&position, order)| {
        PhysicalSortExpr::new(
            column(position),
            SortOptions::new(order.descending, order.nulls_first),
        )
    }))
}

fn sort_into_one(
    input: Arc<dyn ExecutionPlan>,
    ordering: LexOrdering,
    keep: Option<usize>,
) -> Arc<dyn ExecutionPlan> {
    let sorted = SortExec::new(ordering.clone(), input)
        .with_preserve_partitioning(true)
        .with_fetch(keep);
    Arc::new(SortPreservingMergeExec::new(ordering, Arc::new(sorted)).with_fetch(keep))
}
