//! What lowering knows about a column: how it lies in memory, and which values it can hold.

use albireo_columnar::ScanColumn;
use albireo_types::column::{Builder, Layout, Reader};
use albireo_types::{Date, Error, Kind, Numeric, Result, Timestamp, Type, Value};
use arrow::array::{Array, ArrayRef};
use serde::{Deserialize, Serialize};

use super::{Lane, with_integers};

const DECIMAL64_DIGITS: u8 = 18;
const DECIMAL128_DIGITS: u8 = 38;

pub fn power_of_ten(exponent: u8) -> Option<i128> {
    10i128.checked_pow(exponent.into())
}

/// Inclusive bounds. Arithmetic on them gives `None` past 128 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub low: i128,
    pub high: i128,
}

impl Range {
    pub const I64: Self = Self::new(i64::MIN as i128, i64::MAX as i128);

    pub const fn new(low: i128, high: i128) -> Self {
        Self { low, high }
    }

    pub const fn point(value: i128) -> Self {
        Self::new(value, value)
    }

    /// Every integer of at most this many digits.
    pub fn of_digits(digits: u8) -> Self {
        let most = power_of_ten(digits.min(DECIMAL128_DIGITS)).map_or(0, |limit| limit - 1);
        Self::new(-most, most)
    }

    pub fn of_layout(layout: Layout) -> Option<Self> {
        match layout {
            Layout::Int16 => Some(Self::new(i16::MIN.into(), i16::MAX.into())),
            Layout::Int32 => Some(Self::new(i32::MIN.into(), i32::MAX.into())),
            Layout::Int64 => Some(Self::I64),
            Layout::Decimal64 { .. } => Some(Self::of_digits(DECIMAL64_DIGITS)),
            Layout::Decimal128 { .. } => Some(Self::of_digits(DECIMAL128_DIGITS)),
            _ => None,
        }
    }

    pub fn covers(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    pub fn union(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    /// How many integers it holds.
    pub fn size(self) -> u128 {
        self.high.abs_diff(self.low).saturating_add(1)
    }

    pub fn plus(self, other: Self) -> Option<Self> {
        Some(Self::new(
            self.low.checked_add(other.low)?,
            self.high.checked_add(other.high)?,
        ))
    }

    pub fn times(self, other: Self) -> Option<Self> {
        let by = |factor: i128| {
            let low = Self::point(self.low.checked_mul(factor)?);
            Some(low.union(Self::point(self.high.checked_mul(factor)?)))
        };
        Some(by(other.low)?.union(by(other.high)?))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// What to read the array as. A `char` keeps its length here when its expression's type forgets it.
    pub ty: Type,
    pub layout: Layout,
    /// Of the stored integers that are not null. Present exactly for the integer and decimal layouts.
    pub range: Option<Range>,
    pub nullable: bool,
}

impl Shape {
    /// Any values that the layout can hold.
    pub fn new(ty: Type, layout: Layout) -> Self {
        Self {
            ty: if ty.is(Kind::Numeric) {
                Type::NUMERIC
            } else {
                ty
            },
            layout,
            range: Range::of_layout(layout),
            nullable: true,
        }
    }

    /// Any values of the type. Whatever its precision, a `numeric` may be NaN.
    pub fn of_type(ty: Type) -> Self {
        Self::new(
            ty,
            if ty.is(Kind::Numeric) {
                Layout::Encoded
            } else {
                Layout::of(ty)
            },
        )
    }

    pub fn boolean(nullable: bool) -> Self {
        Self::new(Type::BOOL, Layout::Bool).with_nulls(nullable)
    }

    /// A computed integer, date or timestamp.
    pub fn integer(ty: Type, range: Range) -> Self {
        Self::new(ty, Layout::Int64).with_range(range)
    }

    /// The narrowest decimal that holds the range, if any does.
    pub fn decimal(scale: u8, range: Range) -> Option<Self> {
        let fits = |digits| scale <= digits && Range::of_digits(digits).covers(range);
        let layout = if fits(DECIMAL64_DIGITS) {
            Layout::Decimal64 { scale }
        } else if fits(DECIMAL128_DIGITS) {
            Layout::Decimal128 { scale }
        } else {
            return None;
        };
        Some(Self::new(Type::NUMERIC, layout).with_range(range))
    }

    pub fn of_scan_column(column: &ScanColumn) -> Self {
        let shape = Self::new(column.data_type, column.layout).with_nulls(column.has_nulls);
        let bounds = column.bounds.as_ref().filter(|_| shape.range.is_some());
        let range =
            bounds.and_then(|(low, high)| Some(Range::new(shape.store(low)?, shape.store(high)?)));
        range.map_or(shape, |range| shape.with_range(range))
    }

    /// The tightest shape of these values.
    pub fn of_values(ty: Type, values: &[Value]) -> Self {
        let mut present = values.iter().filter(|value| !value.is_null());
        let shape = match present.clone().next() {
            None if ty.is(Kind::Numeric) => Self::new(ty, Layout::Decimal64 { scale: 0 }),
            Some(Value::Numeric(first)) => match u8::try_from(first.scale()) {
                Ok(scale) if present.clone().all(|value| has_scale(value, scale)) => {
                    Self::new(ty, Layout::Decimal128 { scale })
                }
                _ => Self::of_type(ty),
            },
            Some(Value::Bpchar(first)) => {
                let length = first.chars().count();
                let alike = |value: &Value| {
                    value
                        .as_str()
                        .is_some_and(|text| text.chars().count() == length)
                };
                let sized = ty.unmodified().with_modifiers(&[length as i64]).ok();
                Self::of_type(sized.filter(|_| present.clone().all(alike)).unwrap_or(ty))
            }
            _ => Self::of_type(ty),
        };
        let tight = shape.range.map_or(Some(shape), |_| {
            let mut next = || {
                present
                    .next()
                    .map(|value| shape.store(value).map(Range::point))
            };
            let mut range = next().unwrap_or(Some(Range::point(0)))?;
            while let Some(point) = next() {
                range = range.union(point?);
            }
            match shape.scale() {
                Some(scale) => Self::decimal(scale, range),
                None => Some(shape.with_range(range)),
            }
        });
        tight
            .unwrap_or(Self::of_type(ty))
            .with_nulls(values.iter().any(Value::is_null))
    }

    /// The array in its tightest shape.
    pub fn tighten(ty: Type, array: ArrayRef) -> Result<(Self, ArrayRef)> {
        let shape =
            Self::new(ty, Layout::from(array.data_type(), ty)?).with_nulls(array.null_count() > 0);
        if shape.layout == Layout::Encoded {
            let values = shape.read(&array)?;
            let shape = Self::of_values(ty, &values);
            return Ok((shape, shape.build(&values)?));
        }
        if shape.range.is_none() {
            return Ok((shape, shape.conform(array, ty)?));
        }
        let range = with_integers!(array, values => {
            let rows = (0..values.len()).filter(|&row| array.is_valid(row));
            rows.map(|row| Range::point(values[row].wide())).reduce(Range::union)
        });
        Ok((
            shape.with_range(range.unwrap_or(Range::point(0))),
            shape.conform(array, ty)?,
        ))
    }

    pub fn with_range(self, range: Range) -> Self {
        Self {
            range: Some(range),
            ..self
        }
    }

    pub fn with_nulls(self, nullable: bool) -> Self {
        Self { nullable, ..self }
    }

    /// Of a decimal layout.
    pub fn scale(self) -> Option<u8> {
        match self.layout {
            Layout::Decimal64 { scale } | Layout::Decimal128 { scale } => Some(scale),
            _ => None,
        }
    }

    pub fn is_wide(self) -> bool {
        matches!(self.layout, Layout::Decimal128 { .. })
    }

    /// The range of an integer layout whose values all fit 64 bits.
    pub fn narrow_range(self) -> Option<Range> {
        self.range.filter(|range| Range::I64.covers(*range))
    }

    /// A shape that holds the values of both, each still showing as it did.
    pub fn union(self, other: Self) -> Self {
        let ty = if self.ty == other.ty {
            self.ty
        } else {
            self.ty.unmodified()
        };
        let shape = match (self.range, other.range) {
            (Some(left), Some(right)) if self.scale() == other.scale() => {
                let range = left.union(right);
                match self.scale() {
                    _ if self.layout == other.layout => {
                        Self::new(ty, self.layout).with_range(range)
                    }
                    Some(scale) => Self::decimal(scale, range).unwrap_or(Self::of_type(ty)),
                    None => Self::integer(ty, range),
                }
            }
            _ => Self::of_type(ty),
        };
        shape.with_nulls(self.nullable || other.nullable)
    }

    /// A shape of type `ty` that holds any sum of up to `most_rows` of these exact numbers.
    pub fn of_sums(self, ty: Type, most_rows: u64) -> Option<Self> {
        let counts = Range::new(0, most_rows.min(i64::MAX as u64).into());
        let range = self
            .range
            .filter(|_| self.ty.kind.is_number())?
            .times(counts)?;
        match ty.is(Kind::Numeric) {
            true => Self::decimal(self.scale().unwrap_or(0), range),
            false => Range::I64.covers(range).then(|| Self::integer(ty, range)),
        }
    }

    /// The integer that stands for `value` in this layout.
    pub fn store(self, value: &Value) -> Option<i128> {
        match value {
            Value::Int(value) => Some((*value).into()),
            Value::Date(date) => Some(date.0.into()),
            Value::Timestamp(timestamp) => Some(timestamp.0.into()),
            Value::Numeric(number) => number.to_scaled(self.scale()?.into()),
            _ => None,
        }
    }

    /// The value that an integer within the range stands for.
    pub fn load(self, stored: i128) -> Value {
        match (self.scale(), self.ty.kind) {
            (Some(scale), _) => Numeric::from_scaled(stored, scale.into()).into(),
            (_, Kind::Date) => Date(stored as i32).into(),
            (_, Kind::Timestamp | Kind::TimestampTz) => Timestamp(stored as i64).into(),
            _ => Value::Int(stored as i64),
        }
    }

    pub fn read(self, array: &ArrayRef) -> Result<Vec<Value>> {
        let reader = Reader::new(array, self.ty)?;
        (0..array.len()).map(|row| reader.value(row)).collect()
    }

    pub fn build(self, values: &[Value]) -> Result<ArrayRef> {
        let mut builder = Builder::with_capacity(self.ty, self.layout, values.len());
        for value in values {
            let misfit = |_| Error::internal(format!("{value:?} does not fit {self:?}"));
            builder.push(value).map_err(misfit)?;
        }
        Ok(builder.finish())
    }

    /// Rebuilds an array of type `from` in this shape, unless it has the right Arrow type already.
    pub fn conform(self, array: ArrayRef, from: Type) -> Result<ArrayRef> {
        if *array.data_type() == self.layout.data_type() {
            return Ok(array);
        }
        self.build(&Self::of_type(from).read(&array)?)
    }
}

fn has_scale(value: &Value, scale: u8) -> bool {
    value
        .as_numeric()
        .is_some_and(|number| number.is_finite() && number.scale() == u32::from(scale))
}
