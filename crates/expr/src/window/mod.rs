//! Window functions over one sorted partition.

mod frame;
mod sliding;

use std::ops::Range;

use albireo_types::{Error, Result, SqlState, Type, Value};

use crate::registry::{Parameter, Signature};
use crate::{Environment, SortKey, WindowCall, WindowFunction};
use frame::{Frames, Peers};

/// The rows of one partition in the window's order, column by column.
pub struct Partition<'a> {
    pub rows: usize,
    pub order_by: &'a [SortKey],
    /// One column for each sort key.
    pub order_keys: &'a [&'a [Value]],
    /// One column for each of the call's arguments.
    pub arguments: &'a [&'a [Value]],
    pub filter: Option<&'a [Value]>,
    /// Read only if the frame's bound has an offset.
    pub start_offset: &'a Value,
    pub end_offset: &'a Value,
}

const NAMES: [(&str, WindowFunction); 11] = [
    ("row_number", WindowFunction::RowNumber),
    ("rank", WindowFunction::Rank),
    ("dense_rank", WindowFunction::DenseRank),
    ("percent_rank", WindowFunction::PercentRank),
    ("cume_dist", WindowFunction::CumeDist),
    ("ntile", WindowFunction::Ntile),
    ("lag", WindowFunction::Lag),
    ("lead", WindowFunction::Lead),
    ("first_value", WindowFunction::FirstValue),
    ("last_value", WindowFunction::LastValue),
    ("nth_value", WindowFunction::NthValue),
];

impl WindowFunction {
    pub(crate) fn from_name(name: &str) -> Option<Self> {
        NAMES
            .into_iter()
            .find_map(|(known, function)| (known == name).then_some(function))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Aggregate(aggregate) => aggregate.name,
            _ => NAMES
                .into_iter()
                .find(|(_, known)| *known == self)
                .map_or("", |(name, _)| name),
        }
    }
}

pub(crate) fn signatures(function: WindowFunction) -> Vec<Signature> {
    use Parameter::{Compatible, Element};
    use WindowFunction::*;
    let integer = Parameter::Exact(Type::INT4);
    match function {
        RowNumber | Rank | DenseRank => vec![Signature::exact(&[], Type::INT8)],
        PercentRank | CumeDist => vec![Signature::exact(&[], Type::FLOAT8)],
        Ntile => vec![Signature::new(&[integer], integer)],
        Lag | Lead => vec![
            Signature::new(&[Element], Element),
            Signature::new(&[Element, integer], Element),
            Signature::new(&[Compatible, integer, Compatible], Compatible),
        ],
        FirstValue | LastValue => vec![Signature::new(&[Element], Element)],
        NthValue => vec![Signature::new(&[Element, integer], Element)],
        Aggregate(aggregate) => vec![aggregate.signature.clone()],
    }
}

/// The call's value for each row.
pub fn evaluate(
    call: &WindowCall,
    partition: &Partition,
    environment: &dyn Environment,
) -> Result<Vec<Value>> {
    let rows = 0..partition.rows;
    let by_peers = |value: &dyn Fn(usize, Range<usize>) -> Value| {
        let peers = Peers::new(partition);
        let groups = (0..peers.count()).flat_map(|group| {
            std::iter::repeat_n(value(group, peers.rows(group)), peers.rows(group).len())
        });
        Ok(groups.collect())
    };
    let total = partition.rows as f64;
    match call.function {
        WindowFunction::RowNumber => Ok(rows.map(|row| Value::Int(row as i64 + 1)).collect()),
        WindowFunction::Rank => by_peers(&|_, peers| Value::Int(peers.start as i64 + 1)),
        WindowFunction::DenseRank => by_peers(&|group, _| Value::Int(group as i64 + 1)),
        WindowFunction::PercentRank => {
            by_peers(&|_, peers| Value::Float(peers.start as f64 / (total - 1.0).max(1.0)))
        }
        WindowFunction::CumeDist => by_peers(&|_, peers| Value::Float(peers.end as f64 / total)),
        WindowFunction::Ntile => ntile(partition.arguments[0]),
        WindowFunction::Lag => Ok(rows.map(|row| shifted(partition, row, -1)).collect()),
        WindowFunction::Lead => Ok(rows.map(|row| shifted(partition, row, 1)).collect()),
        WindowFunction::Aggregate(aggregate) => {
            let frames = Frames::new(&call.frame, partition, environment)?;
            sliding::aggregate(aggregate, frames, partition, environment)
        }
        WindowFunction::FirstValue | WindowFunction::LastValue | WindowFunction::NthValue => {
            let mut frames = Frames::new(&call.frame, partition, environment)?;
            rows.map(|row| {
                let [before, own, after] = frames.parts(row)?;
                let mut frame = before.chain(own).chain(after);
                let chosen = match call.function {
                    WindowFunction::FirstValue => frame.next(),
                    WindowFunction::LastValue => frame.next_back(),
                    _ => positive(&partition.arguments[1][row], call.function)?
                        .and_then(|nth| frame.nth(nth - 1)),
                };
                Ok(chosen.map_or(Value::Null, |row| partition.arguments[0][row].clone()))
            })
            .collect()
        }
    }
}

fn positive(argument: &Value, function: WindowFunction) -> Result<Option<usize>> {
    match argument.as_int() {
        Some(..=0) => {
            let state = match function {
                WindowFunction::Ntile => SqlState::INVALID_ARGUMENT_FOR_NTILE_FUNCTION,
                _ => SqlState::INVALID_ARGUMENT_FOR_NTH_VALUE_FUNCTION,
            };
            let message = format!("argument of {} must be greater than zero", function.name());
            Err(Error::new(state, message))
        }
        number => Ok(number.map(|number| number as usize)),
    }
}

/// The first argument that is not null sets the number of buckets. The larger buckets come first.
fn ntile(arguments: &[Value]) -> Result<Vec<Value>> {
    let rows = arguments.len();
    let mut results = Vec::with_capacity(rows);
    for argument in arguments {
        let Some(buckets) = positive(argument, WindowFunction::Ntile)? else {
            results.push(Value::Null);
            continue;
        };
        let numbers = (0..buckets).flat_map(|bucket| {
            let size = rows / buckets + usize::from(bucket < rows % buckets);
            std::iter::repeat_n(Value::Int(bucket as i64 + 1), size)
        });
        results.extend(numbers.take(rows - results.len()));
        break;
    }
    Ok(results)
}

fn shifted(partition: &Partition, row: usize, direction: i64) -> Value {
    let argument = |position: usize| partition.arguments.get(position).map(|column| &column[row]);
    let Some(distance) = argument(1).map_or(Some(1), Value::as_int) else {
        return Value::Null;
    };
    let target = usize::try_from(row as i64 + direction * distance).ok();
    let value = target.and_then(|target| partition.arguments[0].get(target));
    value.or(argument(2)).cloned().unwrap_or_default()
}
