//! A uniform sample of a table's rows, and the statistics drawn from it.

use albireo_schema::{ColumnStatistics, Table, TableStatistics};
use albireo_types::{Result, Value, row};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// PostgreSQL's default sample, which is enough for a histogram of 100 buckets.
const SAMPLE_ROWS: usize = 30_000;
/// Wide rows get a smaller sample.
const SAMPLE_BYTES: usize = 32 << 20;
const BUCKETS: usize = 100;
const COMMON_VALUES: usize = 100;
/// Longer values are counted, but not kept in the statistics.
const MAX_KEPT_BYTES: usize = 1024;

pub(super) struct Sample {
    rows: Vec<Vec<u8>>,
    bytes: usize,
    seen: u64,
    random: SmallRng,
}

impl Default for Sample {
    fn default() -> Self {
        Self {
            rows: Vec::new(),
            bytes: 0,
            seen: 0,
            // The same data always gives the same plans.
            random: SmallRng::seed_from_u64(0),
        }
    }
}

impl Sample {
    pub fn seen(&self) -> u64 {
        self.seen
    }

    /// Reservoir sampling. Dropping a random row keeps the rest uniform.
    pub fn add(&mut self, stored: &[u8]) {
        let has_room = self.rows.len() as u64 == self.seen && self.rows.len() < SAMPLE_ROWS;
        self.seen += 1;
        if has_room {
            self.rows.push(stored.to_vec());
        } else {
            let position = self.random.random_range(0..self.seen) as usize;
            let Some(replaced) = self.rows.get_mut(position) else {
                return;
            };
            self.bytes -= replaced.len();
            *replaced = stored.to_vec();
        }
        self.bytes += stored.len();
        while self.bytes > SAMPLE_BYTES && self.rows.len() > 1 {
            let position = self.random.random_range(0..self.rows.len());
            self.bytes -= self.rows.swap_remove(position).len();
        }
    }

    pub fn statistics(&self, table: &Table, table_rows: f64) -> Result<TableStatistics> {
        let mut statistics = TableStatistics {
            rows: table_rows,
            ..TableStatistics::default()
        };
        if self.rows.is_empty() {
            return Ok(statistics);
        }
        // One column at a time, since decoded values can take many times the sample's bytes.
        let readers = self.rows.iter().map(|stored| row::Reader::new(stored));
        let mut readers = readers.collect::<Result<Vec<_>>>()?;
        let mut position = 0;
        for column in &table.columns {
            let wanted = usize::from(column.id.0);
            let values = readers.iter_mut().map(|reader| {
                if wanted >= reader.width() {
                    return Ok(column.missing.clone());
                }
                (position..wanted).try_for_each(|_| reader.skip())?;
                reader.next()
            });
            let values = values.collect::<Result<_>>()?;
            position = wanted + 1;
            statistics
                .columns
                .insert(column.id, describe(values, table_rows));
        }
        Ok(statistics)
    }
}

fn describe(mut values: Vec<Value>, table_rows: f64) -> ColumnStatistics {
    let sampled = values.len() as f64;
    values.retain(|value| !value.is_null());
    values.sort_unstable();
    let present = values.len() as f64;
    if values.is_empty() {
        return ColumnStatistics {
            null_fraction: 1.0,
            ..ColumnStatistics::default()
        };
    }
    let mut runs: Vec<&[Value]> = values.chunk_by(Value::eq).collect();
    let once = runs.iter().filter(|run| run.len() == 1).count() as f64;
    let distinct = estimate_distinct(
        runs.len() as f64,
        once,
        present,
        table_rows * present / sampled,
    );

    // Unless all the values fit, keep those that stand out from the average by more than chance.
    if distinct > COMMON_VALUES as f64 {
        let average = present / distinct;
        runs.retain(|run| run.len() as f64 > 1.0 + average + 4.0 * average.sqrt());
    }
    runs.retain(|run| run[0].heap_size() <= MAX_KEPT_BYTES);
    runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
    let common = runs.iter().take(COMMON_VALUES);
    let common = common
        .map(|run| (run[0].clone(), run.len() as f64 / sampled))
        .collect();

    let bytes: usize = values.iter().map(width).sum();
    values.retain(|value| value.heap_size() <= MAX_KEPT_BYTES);
    let last = values.len().saturating_sub(1);
    let buckets = BUCKETS.min(last).max(1);
    let histogram = (0..=buckets).filter_map(|bound| values.get(bound * last / buckets));
    ColumnStatistics {
        null_fraction: 1.0 - present / sampled,
        distinct,
        average_bytes: bytes as f64 / present,
        common,
        histogram: histogram.cloned().collect(),
    }
}

/// The estimator Duj1 of Haas and Stokes, from the values that the sample has and those it has once.
fn estimate_distinct(distinct: f64, once: f64, sampled: f64, total: f64) -> f64 {
    let total = total.max(sampled);
    let estimate = sampled * distinct / (sampled - once + once * sampled / total);
    estimate.clamp(distinct, total).round()
}

fn width(value: &Value) -> usize {
    match value.as_str() {
        Some(text) => text.len(),
        None => size_of::<u64>() + value.heap_size(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample_of(table_rows: i64, value: impl Fn(i64) -> Value) -> ColumnStatistics {
        let mut random = SmallRng::seed_from_u64(1);
        let picked = rand::seq::index::sample(&mut random, table_rows as usize, SAMPLE_ROWS);
        let values = picked.iter().map(|row| value(row as i64)).collect();
        describe(values, table_rows as f64)
    }

    #[test]
    fn distinct_counts_are_close() {
        for distinct in [7, 5_000, 250_000, 1_000_000] {
            let estimate = sample_of(1_000_000, |row| Value::Int(row % distinct)).distinct;
            let ratio = estimate / distinct as f64;
            assert!((0.85..1.15).contains(&ratio), "{estimate} for {distinct}");
        }
    }

    #[test]
    fn skew_and_nulls_are_seen() {
        let statistics = sample_of(1_000_000, |row| match row % 10 {
            0 => Value::Null,
            1..=3 => Value::Int(-1),
            _ => Value::Int(row),
        });
        assert!((statistics.null_fraction - 0.1).abs() < 0.01);
        let [(value, fraction)] = statistics.common.as_slice() else {
            panic!("{:?}", statistics.common);
        };
        assert_eq!(*value, Value::Int(-1));
        assert!((fraction - 0.3).abs() < 0.01);
        assert_eq!(statistics.histogram.len(), BUCKETS + 1);
    }

    #[test]
    fn wide_rows_shrink_the_sample() {
        let mut sample = Sample::default();
        (0..100).for_each(|_| sample.add(&vec![0; 1 << 20]));
        assert_eq!((sample.seen(), sample.rows.len()), (100, 32));
    }
}
