//! Sorts, limits and windows, on DataFusion's operators.

use std::sync::Arc;

use albireo_expr::{Expr, SortKey};
use albireo_sql::plan::{Plan, Window};
use albireo_types::{Error, KeyOrder, Result, SqlState, Value};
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
use crate::data::Shape;
use crate::kernel::{Compiled, Kernel, Pack};
use crate::operator::from_datafusion;
use crate::operator::top::TopFilter;
use crate::operator::window::{self, Call, Native, WindowSpec};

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
        let orders = keys.iter().map(|key| key.order);
        self.sort_by_columns(relation, columns.into_iter().zip(orders).collect(), keep)
    }

    /// Sorts by sortable columns into one stream.
    pub(super) fn sort_by_columns(
        &self,
        mut relation: Relation,
        keys: Vec<(usize, KeyOrder)>,
        keep: Option<usize>,
    ) -> Result<Relation> {
        if let Some(keep) = keep {
            // The first key alone rejects most rows for least work, unless it has many ties.
            for length in 1..=keys.len().min(2) {
                let leading = if length == 1 { &keys[..1] } else { &keys[..] };
                let mut pack = Pack::default();
                if leading
                    .iter()
                    .take_while(|key| push_key(&mut pack, &relation, key))
                    .count()
                    >= length
                {
                    let mut top = TopFilter::new(pack.finish().kernel, keep);
                    relation = relation.map(move |chunk| top.filter(chunk));
                }
            }
        }
        let (relation, keys) = pack_keys(relation, keys);
        let Some(ordering) = ordering(&keys) else {
            return relation.in_one_stream(self.runtime);
        };
        relation.through(self.runtime, |input| {
            let sorted = sort_each(input, ordering.clone()).with_fetch(keep);
            Ok(Arc::new(
                SortPreservingMergeExec::new(ordering, Arc::new(sorted)).with_fetch(keep),
            ))
        })
    }

    /// Sorts into several streams. Rows that are equal in the first `together` keys share one.
    pub(super) fn sort_into_streams(
        &self,
        relation: Relation,
        keys: Vec<(usize, KeyOrder)>,
        together: usize,
        rows: f64,
    ) -> Result<Relation> {
        let streams = self.streams_for(rows);
        if streams == 1 || together == 0 {
            return self.sort_by_columns(relation, keys, None);
        }
        let by_hash = Partitioning::Hash(
            keys[..together]
                .iter()
                .map(|(position, _)| column(*position))
                .collect(),
            streams,
        );
        let (relation, keys) = pack_keys(relation, keys);
        let ordering =
            ordering(&keys).ok_or_else(|| Error::internal("a sort has lost its keys"))?;
        relation.through(self.runtime, |input| {
            let shared_out = RepartitionExec::try_new(input, by_hash).map_err(from_datafusion)?;
            Ok(Arc::new(sort_each(Arc::new(shared_out), ordering)))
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
        let orders = orders.chain(window.order_by.iter().map(|key| key.order));
        let keys = columns.iter().copied().zip(orders).collect();
        let relation =
            self.sort_into_streams(relation, keys, partition_columns.len(), input.rows)?;

        let mut calls = Vec::new();
        let mut all_columns = relation.columns.clone();
        for (var, call) in &window.calls {
            let offsets = [
                self.constant(call.frame.start.offset())?,
                self.constant(call.frame.end.offset())?,
            ];
            let mut compiler = self.compiler(&relation, input);
            let mut lowered = Call {
                call: call.clone(),
                arguments: compiler.compile_all(&call.arguments)?,
                filter: compiler.compile_all(&call.filter)?.pop(),
                offsets,
                native: None,
            };
            lowered.native = Native::of(&lowered, relation.most_rows);
            all_columns.push((
                *var,
                lowered
                    .native
                    .map_or(Shape::of_type(call.ty), |(_, shape)| shape),
            ));
            calls.push(lowered);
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
            environment: self.environment.clone(),
            memory: self.host.memory().clone(),
        };
        Ok(Relation {
            streams: window::window(spec, relation.streams),
            columns: all_columns,
            most_rows: relation.most_rows,
        })
    }

    /// Gives the position of a column that sorts as each key does, and adds those that are missing.
    pub(super) fn add_sortable<'e>(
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

fn ordering(keys: &[(usize, KeyOrder)]) -> Option<LexOrdering> {
    LexOrdering::new(keys.iter().map(|&(position, order)| {
        PhysicalSortExpr::new(
            column(position),
            SortOptions::new(order.descending, order.nulls_first),
        )
    }))
}

fn sort_each(input: Arc<dyn ExecutionPlan>, ordering: LexOrdering) -> SortExec {
    SortExec::new(ordering, input).with_preserve_partitioning(true)
}

fn push_key(pack: &mut Pack, relation: &Relation, &(position, order): &(usize, KeyOrder)) -> bool {
    pack.try_push(
        &Compiled::input(position, relation.columns[position].1).numbered(),
        order,
    )
}

/// Replaces each run of integer keys by one new column, which sorts much faster.
fn pack_keys(
    relation: Relation,
    keys: Vec<(usize, KeyOrder)>,
) -> (Relation, Vec<(usize, KeyOrder)>) {
    let (mut packs, mut packed_keys) = (Vec::new(), Vec::new());
    let mut keys = keys.into_iter().peekable();
    while let Some(&first) = keys.peek() {
        let mut pack = Pack::wide();
        while keys
            .next_if(|key| push_key(&mut pack, &relation, key))
            .is_some()
        {}
        if pack.is_empty() {
            packed_keys.push(first);
            keys.next();
        } else {
            packed_keys.push((relation.columns.len() + packs.len(), KeyOrder::ASCENDING));
            packs.push((UNNAMED, pack.finish()));
        }
    }
    (relation.extend(packs), packed_keys)
}
