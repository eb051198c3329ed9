//! What work costs, in rough nanoseconds. Only the ratios matter.

/// Reading the next row of a table or index.
pub const ROW: f64 = 200.0;
/// Reading one row by its key.
pub const GET: f64 = 1_500.0;
/// Starting to read a range.
pub const SEEK: f64 = 3_000.0;
/// Asking another node, and waiting for its answer.
pub const ROUND_TRIP: f64 = 50_000.0;
/// Keeping a row in the row executor, or passing it between the executors.
pub const STORED_ROW: f64 = 80.0;
pub const SUBPLAN_CALL: f64 = 300.0;
/// Opening the column copy and starting the analytic threads.
pub const COLUMN_SCAN_START: f64 = 200_000.0;
pub const COLUMN_SCAN_ROW: f64 = 0.7;
/// Carrying one more column through a vectorized join.
pub const JOINED_VALUE: f64 = 0.5;

/// Storing a CTE's row, or working on it in the row executor.
pub const CTE_ROW: f64 = 250.0;
/// How many integers a string is worth, as a key to group by.
pub const LONG_KEY: f64 = 6.0;

/// Finding and passing on the rows that vectorized joins give.
pub fn joined(rows: f64) -> f64 {
    rows * 6.0
}

/// One simple step for each row: a condition, an expression or an aggregate.
pub fn pass(rows: f64, vectorized: bool) -> f64 {
    rows * if vectorized { 1.5 } else { 30.0 }
}

pub fn hash_join(probed: f64, built: f64, vectorized: bool) -> f64 {
    // A table that outgrows the caches makes each access slower.
    let misses = 1.0 + (built / 200_000.0).min(2.0);
    if vectorized {
        (built * 8.0 + probed * 1.5) * misses
    } else {
        (built * 150.0 + probed * 40.0) * misses
    }
}

pub fn nested_loop(outer: f64, stored: f64, vectorized: bool) -> f64 {
    pass(outer * stored + stored, vectorized) * 2.0
}

pub fn grouping(rows: f64, groups: f64, vectorized: bool) -> f64 {
    hash_join(rows * 2.0, groups, vectorized)
}

/// `kept` is how many leading rows are read.
pub fn sort(rows: f64, kept: Option<f64>, vectorized: bool) -> f64 {
    let kept = kept.unwrap_or(rows).min(rows);
    pass(rows + kept * (kept + 1.0).log2(), vectorized) * 2.0
}
