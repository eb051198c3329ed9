//! Several integer keys as one number, which is equal where they all are and sorts as they do.

use albireo_types::column::Layout;
use albireo_types::{KeyOrder, Type};

use super::{Compiled, Kernel};
use crate::data::{Column, Lane, Range, Shape};

/// A mixed-radix number whose first digit is the most significant.
#[derive(Default)]
pub struct Pack {
    keys: Vec<Kernel>,
    digits: Vec<Digit>,
}

#[derive(Clone, Copy)]
struct Digit {
    /// A value's digit is `value * direction + offset`.
    direction: i64,
    offset: i64,
    null: i64,
    radix: i64,
}

impl Pack {
    pub fn is_empty(&self) -> bool {
        self.digits.is_empty()
    }

    /// How many values the number can take.
    pub fn domain(&self) -> i64 {
        self.digits.iter().map(|digit| digit.radix).product()
    }

    /// Appends a key, unless it is no integer or there is no room for its range.
    pub fn try_push(&mut self, key: &Compiled, order: KeyOrder) -> bool {
        let Some(range) = key.shape.narrow_range() else {
            return false;
        };
        let radix = i64::try_from(range.size() + u128::from(key.shape.nullable)).ok();
        let Some(radix) = radix.filter(|radix| radix.checked_mul(self.domain()).is_some()) else {
            return false;
        };
        let first = i128::from(key.shape.nullable && order.nulls_first);
        let (direction, offset) = match order.descending {
            true => (-1, first + range.high),
            false => (1, first - range.low),
        };
        self.keys.push(key.kernel.clone());
        self.digits.push(Digit {
            direction,
            offset: offset as i64,
            null: if order.nulls_first { 0 } else { radix - 1 },
            radix,
        });
        true
    }

    /// The number, from 0 and never null.
    pub fn finish(self) -> Compiled {
        let shape = Shape::integer(Type::INT8, Range::new(0, (self.domain() - 1).into()));
        let kernel = Kernel::apply(self.keys, move |keys| {
            let mut digits = self.digits.iter().zip(&keys.columns);
            let first = digits.next().map(|(digit, column)| digit.of(column));
            let mut numbers = first.unwrap_or_else(|| vec![0; keys.rows]);
            for (digit, column) in digits {
                for (number, value) in numbers.iter_mut().zip(digit.of(column)) {
                    *number = *number * digit.radix + value;
                }
            }
            Ok(i64::array(numbers, None, Layout::Int64).into())
        });
        Compiled::new(kernel, shape.with_nulls(false))
    }
}

impl Digit {
    fn of(self, column: &Column) -> Vec<i64> {
        let mut digits = match self.direction {
            1 => column.map_integers(|value: i64| self.offset.wrapping_add(value)),
            _ => column.map_integers(|value: i64| self.offset.wrapping_sub(value)),
        };
        if let Some(nulls) = column.nulls() {
            (!nulls.inner())
                .set_indices()
                .for_each(|row| digits[row] = self.null);
        }
        digits
    }
}
