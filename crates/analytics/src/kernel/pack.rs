//! Several integer keys as one number, which is equal where they all are and sorts as they do.

use albireo_types::column::Layout;
use albireo_types::{KeyOrder, Type};

use super::{Compiled, Kernel};
use crate::data::{Chunk, Column, Lane, Range, Shape};

/// A mixed-radix number whose first digit is the most significant.
#[derive(Default)]
pub struct Pack {
    keys: Vec<Kernel>,
    digits: Vec<Digit>,
    may_be_wide: bool,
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
    /// One that may grow past 63 bits, and is then a `Decimal128`.
    pub fn wide() -> Self {
        Self {
            may_be_wide: true,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.digits.is_empty()
    }

    /// How many values the number can take.
    pub fn domain(&self) -> i128 {
        self.digits
            .iter()
            .map(|digit| i128::from(digit.radix))
            .product()
    }

    /// Appends a key, unless it is no integer or there is no room for its range.
    pub fn try_push(&mut self, key: &Compiled, order: KeyOrder) -> bool {
        let Some(range) = key.shape.narrow_range() else {
            return false;
        };
        let radix = i64::try_from(range.size() + u128::from(key.shape.nullable)).ok();
        let most = if self.may_be_wide {
            Range::of_digits(u8::MAX)
        } else {
            Range::I64
        }
        .high;
        let Some(radix) = radix.filter(|radix| i128::from(*radix) <= most / self.domain()) else {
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
        let range = Range::new(0, self.domain() - 1);
        let wide = Shape::decimal(0, range).filter(|_| !Range::I64.covers(range));
        let shape = wide.unwrap_or(Shape::integer(Type::INT8, range));
        let pack = if shape.is_wide() {
            pack::<i128>
        } else {
            pack::<i64>
        };
        let kernel = Kernel::apply(self.keys, move |keys| {
            Ok(pack(&self.digits, keys, shape.layout))
        });
        Compiled::new(kernel, shape.with_nulls(false))
    }
}

fn pack<T: Lane>(digits: &[Digit], keys: &Chunk, layout: Layout) -> Column {
    let widen = |value: i64| T::wrap(value.into());
    let mut digits = digits.iter().zip(&keys.columns);
    let first = digits
        .next()
        .map_or_else(|| vec![0; keys.rows], |(digit, column)| digit.of(column));
    let mut numbers: Vec<T> = first.into_iter().map(widen).collect();
    for (digit, column) in digits {
        for (number, value) in numbers.iter_mut().zip(digit.of(column)) {
            *number = number
                .mul_wrapping(widen(digit.radix))
                .add_wrapping(widen(value));
        }
    }
    T::array(numbers, None, layout).into()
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
