//! The window functions that need no values but stored integers, or only the positions of rows.

use std::ops::Range;

use albireo_expr::aggregate::average;
use albireo_expr::{AggregateKind, FrameBound, FrameExclusion, FrameUnits, WindowFunction};
use albireo_types::column::Layout;
use albireo_types::{Numeric, Result, Type, Value};
use arrow::array::new_null_array;
use arrow::buffer::NullBuffer;

use super::Call;
use crate::data::{self, Column, Lane, Shape, bits, concatenate};

#[derive(Clone, Copy)]
pub enum Native {
    RowNumber,
    Rank,
    DenseRank,
    /// The argument this many rows further on.
    Shift(i64),
    /// Of the values that are not null, or of the rows if there is no argument.
    Count(Frame),
    Sum(Frame),
    /// With the scale of the argument.
    Average(Frame, u8),
    /// For a frame that starts with its partition.
    Extreme {
        frame: Frame,
        greatest: bool,
    },
}

#[derive(Clone, Copy)]
pub struct Frame {
    start: Edge,
    end: Edge,
}

#[derive(Clone, Copy, PartialEq)]
enum Edge {
    Partition,
    Peers,
    /// A distance from the current row.
    Rows(i64),
}

/// Whole partitions, cut into runs.
pub struct Block<'a> {
    pub rows: usize,
    pub partitions: &'a [Range<usize>],
    pub peers: &'a [Range<usize>],
}

impl Native {
    /// The way to compute a call and the shape of its result, if there is one.
    pub fn of(call: &Call, most_rows: u64) -> Option<(Self, Shape)> {
        let counts = data::Range::new(0, most_rows.min(i64::MAX as u64).into());
        let count = Shape::integer(Type::INT8, counts).with_nulls(false);
        let argument = call.arguments.first().map(|argument| argument.shape);
        let shift = |direction: i64| {
            let distance = match call.arguments.as_slice() {
                [_] => 1,
                [_, distance] => distance.as_constant()?.as_int()?,
                _ => return None,
            };
            Some((
                Self::Shift(direction * distance),
                argument?.with_nulls(true),
            ))
        };
        let kind = match call.call.function {
            WindowFunction::RowNumber => return Some((Self::RowNumber, count)),
            WindowFunction::Rank => return Some((Self::Rank, count)),
            WindowFunction::DenseRank => return Some((Self::DenseRank, count)),
            WindowFunction::Lag => return shift(-1),
            WindowFunction::Lead => return shift(1),
            WindowFunction::Aggregate(aggregate) if call.filter.is_none() => aggregate.kind,
            _ => return None,
        };
        let frame = Frame::of(call)?;
        match kind {
            AggregateKind::Count | AggregateKind::CountStar => Some((Self::Count(frame), count)),
            AggregateKind::Sum => Some((
                Self::Sum(frame),
                argument?.of_sums(call.call.ty, most_rows)?,
            )),
            AggregateKind::Avg => {
                let scale = argument?.of_sums(Type::NUMERIC, most_rows)?.scale()?;
                Some((Self::Average(frame, scale), Shape::of_type(Type::NUMERIC)))
            }
            AggregateKind::Min | AggregateKind::Max if frame.start == Edge::Partition => {
                let greatest = kind == AggregateKind::Max;
                let shape = argument.filter(|shape| shape.range.is_some())?;
                Some((Self::Extreme { frame, greatest }, shape.with_nulls(true)))
            }
            _ => None,
        }
    }

    /// A call with no argument is given any column that has no nulls.
    pub fn evaluate(self, block: &Block, argument: &Column, shape: Shape) -> Result<Column> {
        let integers = |values| Ok(i64::array(values, None, Layout::Int64).into());
        let nulls = argument.nulls();
        match self {
            Self::RowNumber => integers(block.map(|at| (at.row - at.partition.start + 1) as i64)),
            Self::Rank => {
                integers(block.map(|at| (at.peers.start - at.partition.start + 1) as i64))
            }
            Self::DenseRank => integers(block.map(|at| at.earlier_peer_groups as i64 + 1)),
            Self::Count(frame) => integers(counts(&block.map(|at| frame.rows(at)), nulls.as_ref())),
            Self::Shift(distance) => {
                let target = |at: &Position| {
                    let row = at.row.checked_add_signed(distance as isize);
                    row.filter(|row| at.partition.contains(row))
                        .unwrap_or(block.rows) as u32
                };
                pick_or_null(argument, block.map(target))
            }
            Self::Sum(frame) => {
                let frames = block.map(|at| frame.rows(at));
                let has_values =
                    NullBuffer::new(bits::test_each(&counts(&frames, nulls.as_ref()), |count| {
                        count > 0
                    }));
                Ok(Column::from(match shape.is_wide() {
                    true => i128::array(sums(&frames, argument), Some(has_values), shape.layout),
                    false => i64::array(sums(&frames, argument), Some(has_values), shape.layout),
                }))
            }
            Self::Average(frame, scale) => {
                let mut frames = block.map(|at| frame.rows(at));
                let picks = share_equal(&mut frames);
                let pairs = sums::<i128>(&frames, argument)
                    .into_iter()
                    .zip(counts(&frames, nulls.as_ref()));
                let averages = pairs.map(|(sum, count)| match count {
                    0 => Ok(Value::Null),
                    _ => average(&Numeric::from_scaled(sum, scale.into()), count).map(Value::from),
                });
                Ok(Column::picked(
                    shape.build(&averages.collect::<Result<Vec<_>>>()?)?,
                    picks.into(),
                ))
            }
            Self::Extreme { frame, greatest } => {
                let best = best_so_far(block, argument, greatest);
                let at_end = |at: &Position| {
                    frame
                        .rows(at)
                        .last()
                        .map_or(block.rows as u32, |last| best[last])
                };
                pick_or_null(argument, block.map(at_end))
            }
        }
    }
}

impl Frame {
    /// Offsets that are errors are left to the general code.
    fn of(call: &Call) -> Option<Self> {
        let frame = &call.call.frame;
        let by_rows = frame.units == FrameUnits::Rows;
        let edge = |bound: &FrameBound, offset: &Value| {
            let distance = offset.as_int().filter(|distance| by_rows && *distance >= 0);
            match bound {
                FrameBound::UnboundedPreceding | FrameBound::UnboundedFollowing => {
                    Some(Edge::Partition)
                }
                FrameBound::CurrentRow => Some(if by_rows { Edge::Rows(0) } else { Edge::Peers }),
                FrameBound::Preceding(_) => Some(Edge::Rows(-distance?)),
                FrameBound::Following(_) => Some(Edge::Rows(distance?)),
            }
        };
        (frame.exclusion == FrameExclusion::NoOthers).then_some(Self {
            start: edge(&frame.start, &call.offsets[0])?,
            end: edge(&frame.end, &call.offsets[1])?,
        })
    }

    fn rows(self, at: &Position) -> Range<usize> {
        let moved = |row: usize, distance: i64| {
            row.saturating_add_signed(distance as isize)
                .clamp(at.partition.start, at.partition.end)
        };
        let start = match self.start {
            Edge::Partition => at.partition.start,
            Edge::Peers => at.peers.start,
            Edge::Rows(distance) => moved(at.row, distance),
        };
        let end = match self.end {
            Edge::Partition => at.partition.end,
            Edge::Peers => at.peers.end,
            Edge::Rows(distance) => moved(at.row + 1, distance),
        };
        start..end.max(start)
    }
}

struct Position {
    row: usize,
    partition: Range<usize>,
    peers: Range<usize>,
    earlier_peer_groups: usize,
}

impl Block<'_> {
    fn map<T>(&self, result: impl Fn(&Position) -> T) -> Vec<T> {
        let mut results = Vec::with_capacity(self.rows);
        let mut runs = self.peers.iter().peekable();
        for partition in self.partitions {
            let runs = std::iter::from_fn(|| runs.next_if(|peers| peers.start < partition.end));
            for (earlier_peer_groups, peers) in runs.enumerate() {
                results.extend(peers.clone().map(|row| {
                    result(&Position {
                        row,
                        partition: partition.clone(),
                        peers: peers.clone(),
                        earlier_peer_groups,
                    })
                }));
            }
        }
        results
    }
}

/// The column's rows at `picks`, where the row after its last is null.
fn pick_or_null(column: &Column, picks: Vec<u32>) -> Result<Column> {
    let data_type = column.entries.data_type();
    let padded = concatenate(
        [column, &new_null_array(data_type, 1).into()].into_iter(),
        data_type,
    )?;
    Ok(Column::picked(padded, picks.into()))
}

/// Each frame's total, as the difference of two running totals. Those may wrap.
fn totals<T: Lane>(frames: &[Range<usize>], values: impl Iterator<Item = T>) -> Vec<T> {
    let mut running = vec![T::ZERO];
    running.extend(values.scan(T::ZERO, |total, value| {
        *total = total.add_wrapping(value);
        Some(*total)
    }));
    frames
        .iter()
        .map(|frame| running[frame.end].sub_wrapping(running[frame.start]))
        .collect()
}

fn counts(frames: &[Range<usize>], nulls: Option<&NullBuffer>) -> Vec<i64> {
    match nulls {
        Some(nulls) => totals(frames, nulls.iter().map(i64::from)),
        None => frames.iter().map(|frame| frame.len() as i64).collect(),
    }
}

fn sums<T: Lane>(frames: &[Range<usize>], column: &Column) -> Vec<T> {
    let mut values = column.map_integers(|value: T| value);
    if let Some(nulls) = column.nulls() {
        (!nulls.inner())
            .set_indices()
            .for_each(|row| values[row] = T::ZERO);
    }
    totals(frames, values.into_iter())
}

/// Keeps one of each run of equal frames, and gives the position that each frame has now.
fn share_equal(frames: &mut Vec<Range<usize>>) -> Vec<u32> {
    let runs = frames.chunk_by(|a, b| a == b).enumerate();
    let picks = runs
        .flat_map(|(position, run)| std::iter::repeat_n(position as u32, run.len()))
        .collect();
    frames.dedup();
    picks
}

/// For each row, the row with the best value of its partition so far, or the one after the block.
fn best_so_far(block: &Block, column: &Column, greatest: bool) -> Vec<u32> {
    let (values, nulls) = (column.integers::<i128>(), column.nulls());
    let mut rows = Vec::with_capacity(block.rows);
    for partition in block.partitions {
        let mut best: Option<usize> = None;
        for row in partition.clone() {
            let is_valid = nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
            if is_valid && best.is_none_or(|best| (values[row] > values[best]) == greatest) {
                best = Some(row);
            }
            rows.push(best.unwrap_or(block.rows) as u32);
        }
    }
    rows
}
