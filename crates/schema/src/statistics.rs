//! What the optimizer knows about a table's contents.

use std::collections::BTreeMap;

use albireo_types::{ColumnId, Value};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableStatistics {
    pub rows: f64,
    /// Columns that were never sampled are absent.
    pub columns: BTreeMap<ColumnId, ColumnStatistics>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ColumnStatistics {
    pub null_fraction: f64,
    /// The number of distinct values other than null.
    pub distinct: f64,
    pub average_bytes: f64,
    /// The commonest values, each with the fraction of all rows that hold it.
    pub common: Vec<(Value, f64)>,
    /// Ascending bounds that cut the values other than null into equally full buckets. The common
    /// values are counted in them too.
    pub histogram: Vec<Value>,
}
