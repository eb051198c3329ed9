//! Sums, averages and variances of integers, `numeric` and intervals. All can take a row back.

use std::borrow::Cow;

use albireo_types::{Error, Interval, Numeric, Result, Type, Value};

use super::{Accumulator, AggregateKind, SPREADS, unary};
use crate::Environment;
use crate::registry::Registry;
use crate::registry::native::{Int8, Text};

pub fn register(registry: &mut Registry) {
    use AggregateKind::{Avg, Sum};
    for ty in [Type::INT2, Type::INT4, Type::INT8] {
        let as_numeric = ty == Type::INT8;
        let total = if as_numeric {
            Type::NUMERIC
        } else {
            Type::INT8
        };
        let empty = |kind| Integers {
            kind,
            as_numeric,
            count: 0,
            sum: 0,
        };
        registry.aggregate("sum", Sum, unary(ty, total), empty(Sum));
        registry.aggregate("avg", Avg, unary(ty, Type::NUMERIC), empty(Avg));
    }
    for (name, kind) in [("sum", Sum), ("avg", Avg)] {
        registry.aggregate(
            name,
            kind,
            unary(Type::NUMERIC, Type::NUMERIC),
            Numerics::new(kind),
        );
        let empty = Intervals {
            kind,
            count: 0,
            sum: Interval::ZERO,
        };
        registry.aggregate(name, kind, unary(Type::INTERVAL, Type::INTERVAL), empty);
    }
    for (name, kind) in SPREADS {
        for ty in [Type::INT2, Type::INT4, Type::INT8, Type::NUMERIC] {
            registry.aggregate(name, kind, unary(ty, Type::NUMERIC), Numerics::new(kind));
        }
    }
    registry.add::<(Text, Int8, Numeric, Numeric), Result<Option<Numeric>>>(
        VARIANCE_FROM_SUMS,
        |_, (name, count, sum, squares)| match SPREADS.iter().find(|(known, _)| *known == name) {
            Some(&(_, kind)) if count > 0 => variance(kind, count, sum, squares),
            _ => Ok(None),
        },
    );
}

/// The scalar function that finishes an aggregate of the variance family which was computed in parts. It
/// takes the aggregate's name, and then the arguments of [`variance`].
pub const VARIANCE_FROM_SUMS: &str = "variance from sums";

/// `avg` of exact numbers, from at least one.
pub fn average(sum: &Numeric, count: i64) -> Result<Numeric> {
    sum.checked_div(&count.into())
}

/// A variance or standard deviation of exact numbers. `None` if there are too few.
pub fn variance(
    kind: AggregateKind,
    count: i64,
    sum: &Numeric,
    squares: &Numeric,
) -> Result<Option<Numeric>> {
    let freedom = kind.degrees_of_freedom(count);
    if freedom <= 0 {
        return Ok(None);
    }
    if !sum.is_finite() {
        return Ok(Some(Numeric::NAN));
    }
    let numerator = squares
        .checked_mul(&count.into())?
        .checked_sub(&sum.checked_mul(sum)?)?;
    if numerator <= Numeric::ZERO {
        return Ok(Some(Numeric::ZERO));
    }
    let variance = numerator.checked_div(&(i128::from(count) * i128::from(freedom)).into())?;
    if kind.is_deviation() {
        return variance.sqrt_to_scale(variance.scale()).map(Some);
    }
    Ok(Some(variance))
}

#[derive(Clone)]
struct Integers {
    kind: AggregateKind,
    /// Whether the sum is a `numeric` and not a `bigint`.
    as_numeric: bool,
    count: i64,
    sum: i128,
}

impl Accumulator for Integers {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        if let Value::Int(number) = values[0] {
            self.count += 1;
            self.sum += i128::from(number);
        }
        Ok(())
    }

    fn retract(&mut self, values: &[Value]) -> Result<bool> {
        if let Value::Int(number) = values[0] {
            self.count -= 1;
            self.sum -= i128::from(number);
        }
        Ok(true)
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        match self.kind {
            _ if self.count == 0 => Ok(Value::Null),
            AggregateKind::Avg => average(&self.sum.into(), self.count).map(Value::from),
            _ if self.as_numeric => Ok(Value::Numeric(self.sum.into())),
            _ => i64::try_from(self.sum)
                .map(Value::Int)
                .map_err(|_| Error::out_of_range("bigint")),
        }
    }
}

#[derive(Clone)]
struct Numerics {
    kind: AggregateKind,
    count: i64,
    sum: Numeric,
    /// Kept only for the variance family.
    squares: Option<Numeric>,
    /// How many of the numbers have the sum's scale, which shrinks once the last of them leaves.
    widest_count: i64,
    /// NaNs, positive and negative infinities. They stay out of the sums.
    special_counts: [i64; 3],
}

impl Numerics {
    fn new(kind: AggregateKind) -> Self {
        let needs_squares = !matches!(kind, AggregateKind::Sum | AggregateKind::Avg);
        Self {
            kind,
            count: 0,
            sum: Numeric::ZERO,
            squares: needs_squares.then_some(Numeric::ZERO),
            widest_count: 0,
            special_counts: [0; 3],
        }
    }

    #[inline]
    fn add(
        &mut self,
        value: &Value,
        weight: i64,
        combine: impl Fn(&Numeric, &Numeric) -> Result<Numeric>,
    ) -> Result<()> {
        let number = match value {
            Value::Numeric(number) => Cow::Borrowed(number),
            Value::Int(number) => Cow::Owned((*number).into()),
            _ => return Ok(()),
        };
        self.count += weight;
        if !number.is_finite() {
            let special = if number.is_nan() {
                0
            } else {
                1 + usize::from(number.is_negative())
            };
            self.special_counts[special] += weight;
            return Ok(());
        }
        if number.scale() > self.sum.scale() {
            self.widest_count = weight;
        } else if number.scale() == self.sum.scale() {
            self.widest_count += weight;
        }
        self.sum = combine(&self.sum, &number)?;
        if let Some(squares) = &mut self.squares {
            *squares = combine(squares, &number.checked_mul(&number)?)?;
        }
        Ok(())
    }
}

impl Accumulator for Numerics {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        self.add(&values[0], 1, Numeric::checked_add)
    }

    fn retract(&mut self, values: &[Value]) -> Result<bool> {
        self.add(&values[0], -1, Numeric::checked_sub)?;
        Ok(self.widest_count > 0 || self.sum.scale() == 0)
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        let sum = match self.special_counts {
            _ if self.count == 0 => return Ok(Value::Null),
            [0, 0, 0] => self.sum.clone(),
            [0, _, 0] => Numeric::INFINITY,
            [0, 0, _] => Numeric::NEG_INFINITY,
            _ => Numeric::NAN,
        };
        match &self.squares {
            Some(squares) => variance(self.kind, self.count, &sum, squares).map(Value::from),
            None if self.kind == AggregateKind::Avg => average(&sum, self.count).map(Value::from),
            None => Ok(sum.into()),
        }
    }
}

#[derive(Clone)]
struct Intervals {
    kind: AggregateKind,
    count: i64,
    sum: Interval,
}

impl Accumulator for Intervals {
    fn update(&mut self, values: &[Value], _: &dyn Environment) -> Result<()> {
        if let Value::Interval(span) = values[0] {
            self.count += 1;
            self.sum = self.sum.checked_add(span)?;
        }
        Ok(())
    }

    fn retract(&mut self, values: &[Value]) -> Result<bool> {
        if let Value::Interval(span) = values[0] {
            if !self.sum.is_finite() {
                return Ok(false);
            }
            self.count -= 1;
            self.sum = self.sum.checked_sub(span)?;
        }
        Ok(true)
    }

    fn finish(&self, _: &dyn Environment) -> Result<Value> {
        match self.kind {
            _ if self.count == 0 => Ok(Value::Null),
            AggregateKind::Avg => self.sum.checked_div(self.count as f64).map(Value::from),
            _ => Ok(self.sum.into()),
        }
    }
}
