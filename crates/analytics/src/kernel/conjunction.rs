//! The conditions of a filter, tried in the order that has proved cheapest.

use std::time::Instant;

use albireo_types::Result;
use arrow::buffer::BooleanBuffer;

use super::Kernel;
use crate::data::{CHUNK_ROWS, Chunk, Range};

/// A boolean kernel among others.
#[derive(Clone)]
pub struct Condition {
    pub kernel: Kernel,
    /// Whether it must not see the rows that earlier conditions have settled.
    pub guarded: bool,
}

impl Condition {
    /// Whether testing all the rows is harmless, and cheaper than picking out the open ones first.
    pub(super) fn may_run_on_all(&self, open_rows: usize, rows: usize) -> bool {
        let worthwhile = match self.kernel {
            Kernel::Between(..) => open_rows * 8 > rows,
            _ => open_rows * 4 > rows * 3,
        };
        open_rows == rows || (worthwhile && !self.guarded)
    }

    /// The input column that it holds to a range, if that is all it does.
    pub fn as_range(&self) -> Option<(usize, Range)> {
        match &self.kernel {
            Kernel::Between(input, range) => match **input {
                Kernel::Input(column) => Some((column, *range)),
                _ => None,
            },
            _ => None,
        }
    }

    /// Joins the conditions of an AND that hold one column to a range into the first of them.
    pub(super) fn merge_ranges(conditions: Vec<Self>) -> Vec<Self> {
        let mut merged: Vec<Self> = Vec::new();
        let mut ranges: Vec<(usize, usize)> = Vec::new();
        for condition in conditions {
            if let Some((column, range)) = condition.as_range() {
                if let Some(&(_, earlier)) = ranges.iter().find(|(known, _)| *known == column)
                    && let Kernel::Between(_, both) = &mut merged[earlier].kernel
                {
                    *both = Range::new(both.low.max(range.low), both.high.min(range.high));
                    continue;
                }
                ranges.push((column, merged.len()));
            }
            merged.push(condition);
        }
        merged
    }
}

#[derive(Clone)]
struct Conjunct {
    condition: Condition,
    /// It only saves work further on, so it may be skipped.
    optional: bool,
    tested: f64,
    passed: f64,
    seconds: f64,
}

impl Conjunct {
    fn cost_per_rejection(&self) -> f64 {
        self.seconds / (self.tested - self.passed + 1.0)
    }

    fn is_futile(&self) -> bool {
        self.optional && self.tested > CHUNK_ROWS as f64 && self.passed > 0.75 * self.tested
    }
}

#[derive(Clone, Default)]
pub struct Conjunction {
    /// Those that are not guarded come first.
    conjuncts: Vec<Conjunct>,
    chunks: usize,
}

impl Conjunction {
    const CHUNKS_BETWEEN_REVIEWS: usize = 8;

    pub fn new(conditions: Vec<Condition>) -> Self {
        let mut conjunction = Self::default();
        for condition in Condition::merge_ranges(conditions) {
            conjunction.push(condition, false);
        }
        conjunction
    }

    /// Adds a test, which cannot fail, of whether a row can matter further on.
    pub fn push_hint(&mut self, kernel: Kernel) {
        self.push(
            Condition {
                kernel,
                guarded: false,
            },
            true,
        );
    }

    fn push(&mut self, condition: Condition, optional: bool) {
        let position = match condition.guarded {
            true => self.conjuncts.len(),
            false => self.movable(),
        };
        let conjunct = Conjunct {
            condition,
            optional,
            tested: 0.0,
            passed: 0.0,
            seconds: 0.0,
        };
        self.conjuncts.insert(position, conjunct);
    }

    fn movable(&self) -> usize {
        self.conjuncts
            .partition_point(|conjunct| !conjunct.condition.guarded)
    }

    pub fn is_empty(&self) -> bool {
        self.conjuncts.is_empty()
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.conjuncts.iter().map(|conjunct| &conjunct.condition)
    }

    /// The rows, among the `live` ones, that meet every condition.
    pub fn filter(&mut self, mut chunk: Chunk, live: Option<BooleanBuffer>) -> Result<Chunk> {
        self.review();
        let mut pending = live;
        for conjunct in self
            .conjuncts
            .iter_mut()
            .filter(|conjunct| !conjunct.is_futile())
        {
            let rows = chunk.rows;
            let condition = &mut conjunct.condition;
            if let Some(mask) =
                pending.take_if(|mask| !condition.may_run_on_all(mask.count_set_bits(), rows))
            {
                chunk = chunk.filter(&mask);
            }
            if chunk.rows == 0 {
                return Ok(chunk);
            }
            let start = Instant::now();
            let mask = condition.kernel.evaluate(&chunk)?.rows_that_are(true);
            conjunct.seconds += start.elapsed().as_secs_f64();
            conjunct.tested += chunk.rows as f64;
            conjunct.passed += mask.count_set_bits() as f64;
            pending = Some(pending.map_or(mask.clone(), |pending| &pending & &mask));
        }
        Ok(match pending {
            Some(mask) => chunk.filter(&mask),
            None => chunk,
        })
    }

    /// Reorders by recent experience. As that fades, a hint that was futile gets another try.
    fn review(&mut self) {
        self.chunks += 1;
        if self.chunks != 2 && !self.chunks.is_multiple_of(Self::CHUNKS_BETWEEN_REVIEWS) {
            return;
        }
        let movable = self.movable();
        let movable = &mut self.conjuncts[..movable];
        movable.sort_by(|a, b| a.cost_per_rejection().total_cmp(&b.cost_per_rejection()));
        for conjunct in movable {
            conjunct.tested *= 0.8;
            conjunct.passed *= 0.8;
            conjunct.seconds *= 0.8;
        }
    }
}
