//! `DISTINCT` and `ORDER BY` inside an aggregate call.

use std::cmp::Ordering;

use albireo_types::{KeyOrder, Result, Value};
use hashbrown::HashSet;
use itertools::Itertools;

use super::{Accumulator, Aggregate};
use crate::{AggregateCall, Environment};

/// Passes on each value the first time that it comes.
pub struct Distinct {
    inner: Box<dyn Accumulator>,
    seen: HashSet<Value>,
    bytes: usize,
}

impl Distinct {
    pub fn new(function: &Aggregate) -> Self {
        Self {
            inner: (function.start)(),
            seen: HashSet::new(),
            bytes: 0,
        }
    }
}

impl Accumulator for Distinct {
    fn update(&mut self, values: &[Value], environment: &dyn Environment) -> Result<()> {
        if self.seen.insert(values[0].clone()) {
            self.bytes += values[0].heap_size();
            self.inner.update(values, environment)?;
        }
        Ok(())
    }

    fn finish(&self, environment: &dyn Environment) -> Result<Value> {
        self.inner.finish(environment)
    }

    fn heap_size(&self) -> usize {
        self.seen.allocation_size() + self.bytes + self.inner.heap_size()
    }
}

/// Keeps all rows, and aggregates them in order at the end. `DISTINCT` sorts by the arguments too, as
/// PostgreSQL does, so `array_agg(DISTINCT x)` is sorted.
pub struct Sorted {
    function: &'static Aggregate,
    distinct: bool,
    argument_count: usize,
    orders: Vec<KeyOrder>,
    /// Row after row.
    values: Vec<Value>,
    bytes: usize,
}

impl Sorted {
    pub fn new(call: &AggregateCall) -> Self {
        Self {
            function: call.function,
            distinct: call.distinct,
            argument_count: call.arguments.len(),
            orders: call.order_by.iter().map(|key| key.order).collect(),
            values: Vec::new(),
            bytes: 0,
        }
    }

    fn compare(&self, left: &[Value], right: &[Value]) -> Ordering {
        let (left, left_keys) = left.split_at(self.argument_count);
        let (right, right_keys) = right.split_at(self.argument_count);
        itertools::izip!(left_keys, right_keys, &self.orders)
            .map(|(left, right, &order)| compare_keys(left, right, order))
            .find(|ordering| ordering.is_ne())
            .unwrap_or_else(|| {
                if self.distinct {
                    left.cmp(right)
                } else {
                    Ordering::Equal
                }
            })
    }
}

/// Which of two values comes first under a sort key's direction and place for nulls.
pub fn compare_keys(left: &Value, right: &Value, order: KeyOrder) -> Ordering {
    let has_null = left.is_null() || right.is_null();
    let reversed = if has_null {
        order.nulls_first
    } else {
        order.descending
    };
    if reversed {
        right.cmp(left)
    } else {
        left.cmp(right)
    }
}

impl Accumulator for Sorted {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        self.bytes += values.iter().map(Value::heap_size).sum::<usize>();
        self.values.extend_from_slice(values);
        Ok(())
    }

    fn finish(&self, environment: &dyn Environment) -> Result<Value> {
        let width = self.argument_count + self.orders.len();
        let rows = self.values.chunks(width.max(1));
        let mut inner = (self.function.start)();
        let mut previous = None;
        for row in rows.sorted_by(|left, right| self.compare(left, right)) {
            let arguments = &row[..self.argument_count];
            if !self.distinct || previous.replace(arguments) != Some(arguments) {
                inner.update(arguments, environment)?;
            }
        }
        inner.finish(environment)
    }

    fn heap_size(&self) -> usize {
        self.values.capacity() * size_of::<Value>() + self.bytes
    }
}
