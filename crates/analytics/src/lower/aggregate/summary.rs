//! Answers `count(*)`, `min` and `max` over a whole table from what its morsels know about themselves.

use std::sync::atomic::Ordering;

use albireo_columnar::Morsel;
use albireo_expr::{AggregateCall, AggregateKind};
use albireo_sql::plan::{Aggregation, Op, Plan, Scan};
use albireo_types::column::Layout;
use albireo_types::{Result, Type, Value};

use crate::data::{Chunk, Column, Range, Shape, bits};
use crate::lower::{Lowering, Relation};
use crate::operator::share_out;

enum Summary {
    Rows,
    /// Of the scan's column at this position.
    Least(usize),
    Greatest(usize),
}

impl Summary {
    /// Bounds are exact for the types that are stored as integers.
    fn of(call: &AggregateCall, scan: &Scan) -> Option<Self> {
        let column = || {
            let var = call.arguments[0]
                .as_var()
                .filter(|_| Range::of_layout(Layout::of(call.arguments[0].ty())).is_some())?;
            scan.columns.iter().position(|(_, column)| *column == var)
        };
        match call.function.kind {
            _ if call.filter.is_some() || !call.order_by.is_empty() => None,
            AggregateKind::CountStar => Some(Self::Rows),
            AggregateKind::Min => column().map(Self::Least),
            AggregateKind::Max => column().map(Self::Greatest),
            _ => None,
        }
    }
}

fn summaries<'a>(plan: &Aggregation, input: &'a Plan) -> Option<(&'a Scan, Vec<Summary>)> {
    let Op::Scan(table) = &input.op else {
        return None;
    };
    let is_whole = input.vectorized
        && table.filter.is_empty()
        && plan.groups.is_empty()
        && plan.grouping_sets.is_none();
    let calls = plan.aggregates.iter();
    let summaries: Option<_> = calls.map(|(_, call)| Summary::of(call, table)).collect();
    Some((table, summaries.filter(|_| is_whole)?))
}

/// Whether the aggregation is answered without reading `input`'s rows.
pub fn has_summary(plan: &Aggregation, input: &Plan) -> bool {
    summaries(plan, input).is_some()
}

impl<'a> Lowering<'a, '_> {
    pub(super) fn summarize(&mut self, plan: &'a Aggregation) -> Result<Option<Relation>> {
        let Some((table, summaries)) = summaries(plan, &plan.input) else {
            return Ok(None);
        };
        let scan = self.host.open_scan(table)?;
        if let Some(actuals) = self.host.actuals(&plan.input) {
            actuals.loops.fetch_add(1, Ordering::Relaxed);
            actuals
                .rows
                .fetch_add(scan.rows() as u64, Ordering::Relaxed);
        }
        let shape = |summary: &Summary| match *summary {
            Summary::Rows => Shape::integer(Type::INT8, Range::point(scan.rows() as i128)),
            Summary::Least(column) | Summary::Greatest(column) => {
                Shape::of_scan_column(&scan.columns()[column]).with_nulls(true)
            }
        };
        let shapes: Vec<Shape> = summaries.iter().map(shape).collect();
        let columns = plan
            .aggregates
            .iter()
            .map(|(var, _)| *var)
            .zip(shapes.clone())
            .collect();
        let work = async move {
            let morsels = scan.morsels(&[]);
            let mut results = Vec::new();
            for (summary, shape) in summaries.into_iter().zip(shapes) {
                let value = match summary {
                    Summary::Rows => Value::Int(scan.rows() as i64),
                    Summary::Least(column) => extreme(&morsels, column, shape, false).await?,
                    Summary::Greatest(column) => extreme(&morsels, column, shape, true).await?,
                };
                results.push(shape.build(&[value])?.into());
            }
            Ok((Chunk::new(results, 1), ()))
        };
        Ok(Some(Relation {
            streams: share_out(work, 1),
            columns,
            most_rows: 1,
        }))
    }
}

/// Reads only the morsels whose bound is the best, but may belong to a deleted row.
async fn extreme(morsels: &[Morsel], column: usize, shape: Shape, greatest: bool) -> Result<Value> {
    let beats = |value: &Value, best: &Value| {
        best.is_null() || if greatest { value > best } else { value < best }
    };
    let bound = |morsel: &Morsel| {
        morsel
            .bounds(column)
            .map(|(low, high)| if greatest { high } else { low })
            .cloned()
    };
    let mut candidates: Vec<(Option<Value>, &Morsel)> = morsels
        .iter()
        .map(|morsel| (bound(morsel), morsel))
        .collect();
    candidates.sort_by(|(a, _), (b, _)| if greatest { b.cmp(a) } else { a.cmp(b) });
    let mut best = Value::Null;
    for (bound, morsel) in candidates {
        let values = match (bound, morsel.live()) {
            (Some(bound), _) if !beats(&bound, &best) => continue,
            (Some(bound), None) => vec![bound],
            (_, live) => {
                tokio::task::yield_now().await;
                let all = Column::from(morsel.column(column)?);
                shape.read(
                    &live
                        .map_or(all.clone(), |live| all.select(&bits::positions(live)))
                        .flat()?,
                )?
            }
        };
        for value in values {
            if !value.is_null() && beats(&value, &best) {
                best = value;
            }
        }
    }
    Ok(best)
}
