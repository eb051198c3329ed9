//! Aggregates over a moving frame.
//!
//! Rows that enter the frame are added, and those that leave are taken back. `min` and `max` keep a
//! queue of the rows that may yet be the extreme. A frame is aggregated afresh only where PostgreSQL
//! does so too: for floats, whose rounding depends on it, for aggregates that collect their input, and
//! under `EXCLUDE`.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops::Range;

use albireo_types::{Error, Result, SqlState, Value};
use smallvec::SmallVec;

use super::Partition;
use super::frame::Frames;
use crate::{Accumulator, Aggregate, AggregateKind, Environment};

/// A running `array_agg` or `string_agg` grows with the square of the number of rows.
const MAX_RESULT_BYTES: usize = 1 << 30;

pub fn aggregate(
    function: &Aggregate,
    mut frames: Frames,
    partition: &Partition,
    environment: &dyn Environment,
) -> Result<Vec<Value>> {
    let add = |accumulator: &mut dyn Accumulator, rows: Range<usize>| {
        inputs(partition, rows).try_for_each(|values| accumulator.update(&values, environment))
    };
    let afresh = |parts: &[Range<usize>]| -> Result<_> {
        let mut accumulator = (function.start)();
        parts
            .iter()
            .try_for_each(|part| add(&mut *accumulator, part.clone()))?;
        Ok(accumulator)
    };
    let mut result_bytes = 0;
    let mut finish = |accumulator: &dyn Accumulator| {
        environment.check_interrupt()?;
        let value = accumulator.finish(environment)?;
        if matches!(value, Value::Array(_) | Value::Text(_) | Value::Bytea(_)) {
            result_bytes += value.heap_size();
        }
        if result_bytes > MAX_RESULT_BYTES {
            let message = format!(
                "the results of {} over one partition exceed 1 GB",
                function.name
            );
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        Ok(value)
    };
    if frames.excludes_rows() {
        let value = |row| finish(&*afresh(&frames.parts(row)?)?);
        return (0..partition.rows).map(value).collect();
    }
    match function.kind {
        AggregateKind::Min => return extreme(Ordering::Less, frames, partition),
        AggregateKind::Max => return extreme(Ordering::Greater, frames, partition),
        _ => {}
    }

    let mut results: Vec<Value> = Vec::with_capacity(partition.rows);
    let mut accumulator = (function.start)();
    let mut held = 0..0;
    for row in 0..partition.rows {
        let span = frames.span(row)?;
        if let Some(previous) = results.last().filter(|_| span == held) {
            results.push(previous.clone());
            continue;
        }
        let mut slides = span.start < held.end && span.start >= held.start && span.end >= held.end;
        for values in inputs(partition, held.start..span.start) {
            slides = slides && accumulator.retract(&values)?;
            if !slides {
                break;
            }
        }
        if slides {
            add(&mut *accumulator, held.end..span.end)?;
        } else {
            accumulator = afresh(std::slice::from_ref(&span))?;
        }
        held = span;
        results.push(finish(&*accumulator)?);
    }
    Ok(results)
}

fn passes(partition: &Partition, row: usize) -> bool {
    partition
        .filter
        .is_none_or(|filter| filter[row].as_bool() == Some(true))
}

fn inputs(partition: &Partition, rows: Range<usize>) -> impl Iterator<Item = SmallVec<[Value; 2]>> {
    rows.filter(|&row| passes(partition, row)).map(|row| {
        partition
            .arguments
            .iter()
            .map(|column| column[row].clone())
            .collect()
    })
}

fn extreme(wanted: Ordering, mut frames: Frames, partition: &Partition) -> Result<Vec<Value>> {
    let values = partition.arguments[0];
    // Each is more extreme than all that follow it.
    let mut contenders = VecDeque::<usize>::new();
    let mut seen = 0;
    let value = |row| {
        let span = frames.span(row)?;
        for next in
            (seen..span.end).filter(|&next| passes(partition, next) && !values[next].is_null())
        {
            while contenders
                .pop_back_if(|last| values[*last].cmp(&values[next]) != wanted)
                .is_some()
            {}
            contenders.push_back(next);
        }
        seen = seen.max(span.end);
        while contenders
            .pop_front_if(|first| *first < span.start)
            .is_some()
        {}
        Ok(contenders
            .front()
            .map_or(Value::Null, |&first| values[first].clone()))
    };
    (0..partition.rows).map(value).collect()
}
