//! What a column's common values and histogram tell about a condition on it.

use std::ops::{Bound, RangeBounds};

use albireo_expr::{Environment, Expr, Scope, SubqueryId, VarId, Volatility};
use albireo_schema::ColumnStatistics;
use albireo_types::{Error, Result, Value};

use super::VarEstimate;

/// A larger condition is not worth evaluating for each value of a histogram.
const MAX_SAMPLED_NODES: usize = 24;
/// Common values that hold this share of the rows are taken to be all there are.
const COMPLETE: f64 = 0.995;

impl VarEstimate {
    pub fn nulls(&self) -> Option<f64> {
        match self.statistics() {
            _ if self.not_null => Some(0.0),
            statistics => statistics.map(|statistics| statistics.null_fraction),
        }
    }

    /// The least share for a prefix of this length. Long values mostly start with one of a few words,
    /// and a histogram cannot show how many in one bucket share it.
    pub fn least_prefix_share(&self, length: usize) -> f64 {
        let is_short =
            |statistics: &ColumnStatistics| statistics.average_bytes > 3.0 * length as f64;
        if self.statistics().is_some_and(is_short) {
            0.002
        } else {
            0.0
        }
    }

    pub fn equal_to(&self, value: &Value) -> f64 {
        let Some(statistics) = self.statistics() else {
            return 1.0 / self.distinct;
        };
        match statistics.common.iter().find(|(common, _)| common == value) {
            Some((_, share)) => *share,
            None => {
                let others = (self.distinct - statistics.common.len() as f64).max(1.0);
                (uncommon_share(statistics) / others).max(1.0 / self.source_rows)
            }
        }
    }

    pub fn between(&self, lower: Bound<&Value>, upper: Bound<&Value>) -> Option<f64> {
        let statistics = self.statistics()?;
        let share = if uncommon_share(statistics) < 1.0 - COMPLETE {
            let inside = statistics
                .common
                .iter()
                .filter(|(value, _)| (lower, upper).contains(value));
            inside.map(|(_, share)| share).sum()
        } else if statistics.histogram.len() >= 2 {
            let below = |bound, unbounded, inclusive_counts| match bound {
                Bound::Included(value) => {
                    share_below(&statistics.histogram, value, inclusive_counts)
                }
                Bound::Excluded(value) => {
                    share_below(&statistics.histogram, value, !inclusive_counts)
                }
                Bound::Unbounded => unbounded,
            };
            let inside: f64 = below(upper, 1.0, true) - below(lower, 0.0, false);
            // Values beyond the sample's are likely in a column that grows.
            inside.max(1.0 / self.distinct.max(100.0)) * (1.0 - statistics.null_fraction)
        } else {
            return None;
        };
        Some(share.max(1.0 / self.source_rows))
    }

    /// Evaluates a condition that reads only this variable on the sampled values.
    pub fn passing(&self, var: VarId, condition: &Expr, env: &dyn Environment) -> Option<f64> {
        let statistics = self.statistics()?;
        if !can_sample(condition, var) {
            return None;
        }
        let holds = |value: &Value| {
            condition
                .is_true(&mut Sample { value, env })
                .unwrap_or(false)
        };
        let common = statistics.common.iter().filter(|(value, _)| holds(value));
        let mut share: f64 = common.map(|(_, share)| share).sum();
        share += statistics.null_fraction * f64::from(holds(&Value::Null));

        let rest = uncommon_share(statistics);
        if rest >= 1.0 - COMPLETE {
            let is_common =
                |value: &Value| statistics.common.iter().any(|(common, _)| common == value);
            let (mut tried, mut passed) = (0.0, 0.0);
            for value in statistics
                .histogram
                .iter()
                .filter(|value| !is_common(value))
            {
                tried += 1.0;
                passed += f64::from(holds(value));
            }
            // A sample in which nothing passes shows only that few rows do.
            share += rest * (passed + 0.3) / (tried + 0.6);
        }
        Some(share.max(1.0 / self.source_rows))
    }
}

fn uncommon_share(statistics: &ColumnStatistics) -> f64 {
    let common: f64 = statistics.common.iter().map(|(_, share)| share).sum();
    (1.0 - statistics.null_fraction - common).max(0.0)
}

/// Only operators and the functions that the optimizer knows, since another may be slow on any input.
fn can_sample(condition: &Expr, var: VarId) -> bool {
    let mut nodes = 0;
    let is_unfit = condition.any(&mut |expr| {
        nodes += 1;
        match expr {
            _ if nodes > MAX_SAMPLED_NODES => true,
            Expr::Var(other, _) => *other != var,
            Expr::Call(function, ..) => function.op.is_none(),
            Expr::Param(..) | Expr::Subquery { .. } | Expr::Quantified { .. } => true,
            _ => false,
        }
    });
    !is_unfit && condition.volatility() != Volatility::Volatile && !condition.needs_session()
}

fn share_below(histogram: &[Value], value: &Value, inclusive: bool) -> f64 {
    let above = histogram.partition_point(|bound| {
        if inclusive {
            bound <= value
        } else {
            bound < value
        }
    });
    if above == 0 || above == histogram.len() {
        return f64::from(above != 0);
    }
    let inside = position_between(&histogram[above - 1], &histogram[above], value);
    ((above - 1) as f64 + inside.unwrap_or(0.5)) / (histogram.len() - 1) as f64
}

fn position_between(low: &Value, high: &Value, value: &Value) -> Option<f64> {
    let shared = match (low.as_str(), high.as_str()) {
        (Some(low), Some(high)) => low
            .bytes()
            .zip(high.bytes())
            .take_while(|(a, b)| a == b)
            .count(),
        _ => 0,
    };
    let (low, high, value) = (
        scalar(low, shared)?,
        scalar(high, shared)?,
        scalar(value, shared)?,
    );
    let position = (value - low) / (high - low);
    position.is_finite().then(|| position.clamp(0.0, 1.0))
}

/// A number that keeps the order of values. A string's first `skipped` bytes do not count.
fn scalar(value: &Value, skipped: usize) -> Option<f64> {
    Some(match value {
        Value::Int(number) => *number as f64,
        Value::Float(number) => *number,
        Value::Numeric(number) => number.to_f64().ok()?,
        Value::Date(date) => f64::from(date.0),
        Value::Timestamp(time) => time.0 as f64,
        Value::Interval(interval) => interval.span() as f64,
        _ => {
            let bytes = value.as_str()?.bytes().skip(skipped).take(6);
            bytes
                .rev()
                .fold(0.0, |rest, byte| (f64::from(byte) + rest) / 256.0)
        }
    })
}

struct Sample<'a> {
    value: &'a Value,
    env: &'a dyn Environment,
}

impl Scope for Sample<'_> {
    fn var(&self, _: VarId) -> &Value {
        self.value
    }

    fn parameter(&self, _: usize) -> &Value {
        &Value::Null
    }

    fn environment(&self) -> &dyn Environment {
        self.env
    }

    fn subquery(&mut self, _: SubqueryId, _: &[Value]) -> Result<Value> {
        Err(Error::internal("a sampled condition holds a subquery"))
    }
}
