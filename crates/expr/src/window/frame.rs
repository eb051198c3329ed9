//! Finds each row's frame. Both of its ends only ever move forward, so all of them take linear time.

use std::cmp::Ordering;
use std::ops::Range;

use albireo_types::{
    Error, Interval, Kind, Numeric, Result, SqlState, Timestamp, Value, compare_floats,
};

use super::Partition;
use crate::aggregate::compare_keys;
use crate::{Environment, Frame, FrameBound, FrameExclusion, FrameUnits};

/// The runs of rows whose sort keys are equal.
pub struct Peers {
    /// Where each run starts, and then the number of rows.
    starts: Vec<usize>,
}

impl Peers {
    pub fn new(partition: &Partition) -> Self {
        let starts_run = |&row: &usize| {
            row == 0
                || partition
                    .order_keys
                    .iter()
                    .any(|keys| keys[row] != keys[row - 1])
        };
        let starts = (0..partition.rows)
            .filter(starts_run)
            .chain([partition.rows]);
        Self {
            starts: starts.collect(),
        }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn rows(&self, group: usize) -> Range<usize> {
        self.starts[group]..self.starts[group + 1]
    }
}

/// Must be asked about the rows in order.
pub struct Frames<'a> {
    frame: &'a Frame,
    partition: &'a Partition<'a>,
    environment: &'a dyn Environment,
    peers: Peers,
    /// The current row's run of peers.
    group: usize,
    /// The previous row's start and end.
    edges: [usize; 2],
}

impl<'a> Frames<'a> {
    pub fn new(
        frame: &'a Frame,
        partition: &'a Partition<'a>,
        environment: &'a dyn Environment,
    ) -> Result<Self> {
        check_offset(&frame.start, partition.start_offset, "starting")?;
        check_offset(&frame.end, partition.end_offset, "ending")?;
        Ok(Self {
            frame,
            partition,
            environment,
            peers: Peers::new(partition),
            group: 0,
            edges: [0; 2],
        })
    }

    pub fn excludes_rows(&self) -> bool {
        self.frame.exclusion != FrameExclusion::NoOthers
    }

    /// The frame before any exclusion.
    pub fn span(&mut self, row: usize) -> Result<Range<usize>> {
        while row >= self.peers.rows(self.group).end {
            self.group += 1;
        }
        self.edges = [
            self.edge(row, &self.frame.start, self.partition.start_offset, false)?,
            self.edge(row, &self.frame.end, self.partition.end_offset, true)?,
        ];
        let [start, end] = self.edges;
        Ok(start..end.max(start))
    }

    /// The frame: what lies before the excluded rows, the row itself if only its ties are excluded, and
    /// what lies after them.
    pub fn parts(&mut self, row: usize) -> Result<[Range<usize>; 3]> {
        let span = self.span(row)?;
        let (excluded, own) = match self.frame.exclusion {
            FrameExclusion::NoOthers => (0..0, 0..0),
            FrameExclusion::CurrentRow => (row..row + 1, 0..0),
            FrameExclusion::Group => (self.peers.rows(self.group), 0..0),
            FrameExclusion::Ties => (self.peers.rows(self.group), row..row + 1),
        };
        let within = |part: Range<usize>| part.start.max(span.start)..part.end.min(span.end);
        Ok([0..excluded.start, own, excluded.end..span.end].map(within))
    }

    /// The first row of the frame, or with `is_end` the first row after it.
    fn edge(&self, row: usize, bound: &FrameBound, offset: &Value, is_end: bool) -> Result<usize> {
        let rows = self.partition.rows;
        let preceding = matches!(bound, FrameBound::Preceding(_));
        let moved = |from: usize, limit: usize| {
            let distance = bound.offset().and(offset.as_int()).map_or(0, i128::from);
            let target = from as i128 + if preceding { -distance } else { distance };
            (target + i128::from(is_end)).clamp(0, limit as i128) as usize
        };
        Ok(match (bound, self.frame.units) {
            (FrameBound::UnboundedPreceding, _) => 0,
            (FrameBound::UnboundedFollowing, _) => rows,
            (_, FrameUnits::Rows) => moved(row, rows),
            (FrameBound::CurrentRow, _) | (_, FrameUnits::Groups) => {
                self.peers.starts[moved(self.group, self.peers.count())]
            }
            (_, FrameUnits::Range) => {
                let passed = if is_end {
                    Ordering::Equal
                } else {
                    Ordering::Less
                };
                let mut edge = self.edges[usize::from(is_end)];
                while edge < rows && self.place(edge, row, offset, preceding)? <= passed {
                    edge += 1;
                }
                edge
            }
        })
    }

    /// Where a row sorts relative to the current row's key moved by the offset.
    fn place(
        &self,
        row: usize,
        current: usize,
        offset: &Value,
        preceding: bool,
    ) -> Result<Ordering> {
        let (key, keys) = (&self.partition.order_by[0], self.partition.order_keys[0]);
        let (value, base) = (&keys[row], &keys[current]);
        let subtract = preceding != key.order.descending;
        let signed = |span: Interval| {
            if subtract {
                span.checked_neg()
            } else {
                Ok(span)
            }
        };
        let moved_time = |value: Timestamp, base: Timestamp, span: Interval| {
            let span = signed(span)?;
            // Infinity minus infinity reaches every value.
            if !base.is_finite() && !span.is_finite() && (base.0 < 0) != (span.months < 0) {
                return Ok(Ordering::Equal);
            }
            let bound = match key.expr.ty().kind {
                Kind::TimestampTz => base.add_interval_in(span, &self.environment.format().zone),
                _ => base.add_interval(span),
            };
            bound.map(|bound| value.cmp(&bound))
        };
        let ordering = match (value, base, offset) {
            (&Value::Int(value), &Value::Int(base), &Value::Int(offset)) => {
                let offset = i128::from(if subtract { -offset } else { offset });
                i128::from(value).cmp(&(i128::from(base) + offset))
            }
            (&Value::Float(value), &Value::Float(base), &Value::Float(offset)) => match if subtract
            {
                base - offset
            } else {
                base + offset
            } {
                bound if bound.is_nan() && !base.is_nan() => value.is_nan().cmp(&false),
                bound => compare_floats(value, bound),
            },
            (Value::Numeric(value), Value::Numeric(base), Value::Numeric(offset)) => {
                match if subtract {
                    base.checked_sub(offset)?
                } else {
                    base.checked_add(offset)?
                } {
                    bound if bound.is_nan() && !base.is_nan() => value.is_nan().cmp(&false),
                    bound => value.cmp(&bound),
                }
            }
            (Value::Date(value), Value::Date(base), &Value::Interval(span)) => {
                moved_time(value.to_timestamp()?, base.to_timestamp()?, span)?
            }
            (&Value::Timestamp(value), &Value::Timestamp(base), &Value::Interval(span)) => {
                moved_time(value, base, span)?
            }
            (Value::Interval(value), Value::Interval(base), &Value::Interval(span)) => {
                value.cmp(&base.checked_add(signed(span)?)?)
            }
            // A null is at no distance from other nulls, and beyond every value.
            _ => return Ok(compare_keys(value, base, key.order)),
        };
        Ok(if key.order.descending {
            ordering.reverse()
        } else {
            ordering
        })
    }
}

fn check_offset(bound: &FrameBound, offset: &Value, which: &str) -> Result<()> {
    let valid = match offset {
        _ if bound.offset().is_none() => true,
        Value::Int(offset) => *offset >= 0,
        Value::Float(offset) => *offset >= 0.0,
        Value::Numeric(offset) => !offset.is_nan() && *offset >= Numeric::ZERO,
        Value::Interval(offset) => *offset >= Interval::ZERO,
        _ => {
            let message = format!("frame {which} offset must not be null");
            return Err(Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, message));
        }
    };
    if !valid {
        let message = format!("frame {which} offset must not be negative");
        return Err(Error::new(
            SqlState::INVALID_PRECEDING_OR_FOLLOWING_SIZE,
            message,
        ));
    }
    Ok(())
}
