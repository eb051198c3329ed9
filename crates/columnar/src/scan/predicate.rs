//! Conditions that let a scan skip morsels.

use std::mem::discriminant;
use std::ops::Bound;

use albireo_types::Value;

use crate::column::ColumnSummary;

/// A condition that every wanted row meets. It only prunes: the caller still filters the rows.
#[derive(Clone, Debug)]
pub struct Predicate {
    /// Index into the scan's columns.
    pub column: usize,
    pub test: Test,
}

/// Constants of another `Value` variant than the column's prune nothing.
#[derive(Clone, Debug)]
pub enum Test {
    Range(Bound<Value>, Bound<Value>),
    /// Equal to one of these. Bloom filters are consulted for short lists.
    In(Vec<Value>),
    IsNull,
    IsNotNull,
}

impl Test {
    /// False only if no value that `summary` describes passes.
    pub(crate) fn may_match(&self, summary: &ColumnSummary) -> bool {
        match (self, &summary.bounds) {
            (Test::IsNull, _) => summary.has_nulls,
            _ if !summary.has_values => false,
            (Test::IsNotNull, _) | (_, None) => true,
            (Test::Range(low, high), Some(bounds)) => overlaps(bounds, low.as_ref(), high.as_ref()),
            (Test::In(values), Some(bounds)) => values
                .iter()
                .any(|value| overlaps(bounds, Bound::Included(value), Bound::Included(value))),
        }
    }
}

fn overlaps((min, max): &(Value, Value), low: Bound<&Value>, high: Bound<&Value>) -> bool {
    let comparable = |value: &Value| discriminant(value) == discriminant(min);
    let above_low = match low {
        Bound::Included(low) if comparable(low) => max >= low,
        Bound::Excluded(low) if comparable(low) => max > low,
        _ => true,
    };
    let below_high = match high {
        Bound::Included(high) if comparable(high) => min <= high,
        Bound::Excluded(high) if comparable(high) => min < high,
        _ => true,
    };
    above_low && below_high
}
