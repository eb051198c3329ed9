//! From values to arrays.

use std::fmt;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryViewBuilder, BooleanBuilder, Decimal64Builder, Decimal128Builder,
    Float32Builder, Float64Builder, Int16Builder, Int32Builder, Int64Builder, StringViewBuilder,
};

use super::{DECIMAL64_DIGITS, DECIMAL128_DIGITS, Layout};
use crate::row::{self, ValueRef};
use crate::text::checked_str;
use crate::{Error, Kind, Type, Value, trim_padding};

/// The layout cannot hold the value exactly. Nothing was added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DoesNotFit;

impl fmt::Display for DoesNotFit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("value does not fit its column's layout")
    }
}

impl std::error::Error for DoesNotFit {}

impl From<DoesNotFit> for Error {
    fn from(error: DoesNotFit) -> Self {
        Error::internal(error)
    }
}

pub struct Builder {
    values: Values,
    rows: usize,
}

enum Values {
    Bool(BooleanBuilder),
    Int16(Int16Builder),
    Int32(Int32Builder),
    Int64(Int64Builder),
    Float32(Float32Builder),
    Float64(Float64Builder),
    Decimal64(Decimal64Builder, u16),
    Decimal128(Decimal128Builder, u16),
    Text(StringViewBuilder),
    Bytes(BinaryViewBuilder),
    /// With a buffer for one encoded value.
    Encoded(BinaryViewBuilder, Vec<u8>),
}

macro_rules! each_builder {
    ($values:expr, $builder:ident => $action:expr) => {
        match $values {
            Values::Bool($builder) => $action,
            Values::Int16($builder) => $action,
            Values::Int32($builder) => $action,
            Values::Int64($builder) => $action,
            Values::Float32($builder) => $action,
            Values::Float64($builder) => $action,
            Values::Decimal64($builder, _) => $action,
            Values::Decimal128($builder, _) => $action,
            Values::Text($builder) => $action,
            Values::Bytes($builder) | Values::Encoded($builder, _) => $action,
        }
    };
}

impl Builder {
    pub fn new(sql_type: Type, layout: Layout) -> Self {
        Self::with_capacity(sql_type, layout, 0)
    }

    pub fn with_capacity(sql_type: Type, layout: Layout, rows: usize) -> Self {
        let values = match layout {
            Layout::Bool => Values::Bool(BooleanBuilder::with_capacity(rows)),
            Layout::Int16 => Values::Int16(Int16Builder::with_capacity(rows)),
            Layout::Int32 => Values::Int32(Int32Builder::with_capacity(rows)),
            Layout::Int64 => Values::Int64(Int64Builder::with_capacity(rows)),
            Layout::Float32 => Values::Float32(Float32Builder::with_capacity(rows)),
            Layout::Float64 => Values::Float64(Float64Builder::with_capacity(rows)),
            Layout::Decimal64 { scale } => Values::Decimal64(
                Decimal64Builder::with_capacity(rows).with_data_type(layout.data_type()),
                scale.into(),
            ),
            Layout::Decimal128 { scale } => Values::Decimal128(
                Decimal128Builder::with_capacity(rows).with_data_type(layout.data_type()),
                scale.into(),
            ),
            Layout::Text => Values::Text(StringViewBuilder::with_capacity(rows)),
            // Both layouts have one Arrow type, so a reader goes by the SQL type; so must we.
            Layout::Bytes | Layout::Encoded if sql_type.is(Kind::Bytea) => {
                Values::Bytes(BinaryViewBuilder::with_capacity(rows))
            }
            Layout::Bytes | Layout::Encoded => {
                Values::Encoded(BinaryViewBuilder::with_capacity(rows), Vec::new())
            }
        };
        Self { values, rows: 0 }
    }

    pub fn len(&self) -> usize {
        self.rows
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    #[inline]
    pub fn push(&mut self, value: &Value) -> Result<(), DoesNotFit> {
        match (&mut self.values, value) {
            (_, Value::Null) => return self.push_ref(ValueRef::Null),
            (Values::Encoded(builder, buffer), value) => {
                buffer.clear();
                row::encode_value(value, buffer);
                builder.append_value(buffer);
            }
            (Values::Text(builder), Value::Text(text)) => builder.append_value(text),
            (Values::Text(builder), Value::Bpchar(text)) => {
                builder.append_value(trim_padding(text))
            }
            (Values::Decimal128(builder, scale), Value::Numeric(number)) => {
                let scale = u32::from(*scale);
                let limit = 10u128.pow(DECIMAL128_DIGITS.into());
                let mantissa = (number.scale() == scale).then(|| number.to_scaled(scale));
                let mantissa = mantissa
                    .flatten()
                    .filter(|value| value.unsigned_abs() < limit);
                builder.append_value(mantissa.ok_or(DoesNotFit)?);
            }
            (_, value) => return self.push_ref(borrow(value).ok_or(DoesNotFit)?),
        }
        self.rows += 1;
        Ok(())
    }

    /// Adds a value straight from a stored row. A damaged one fits nowhere.
    #[inline]
    pub fn push_ref(&mut self, value: ValueRef<'_>) -> Result<(), DoesNotFit> {
        match (&mut self.values, value) {
            (values, ValueRef::Null) => each_builder!(values, builder => builder.append_null()),
            (Values::Bool(builder), ValueRef::Bool(value)) => builder.append_value(value),
            (Values::Int16(builder), value) => builder.append_value(integer(value)?),
            (Values::Int32(builder), value) => builder.append_value(integer(value)?),
            (Values::Int64(builder), value) => builder.append_value(integer(value)?),
            (Values::Float32(builder), ValueRef::Float(value))
                if value.is_nan() || f64::from(value as f32) == value =>
            {
                builder.append_value(value as f32);
            }
            (Values::Float64(builder), ValueRef::Float(value)) => builder.append_value(value),
            (Values::Decimal64(builder, wanted), ValueRef::Decimal { mantissa, scale })
                if scale == *wanted
                    && mantissa.unsigned_abs() < 10u64.pow(DECIMAL64_DIGITS.into()) =>
            {
                builder.append_value(mantissa);
            }
            (Values::Decimal128(builder, wanted), ValueRef::Decimal { mantissa, scale })
                if scale == *wanted =>
            {
                builder.append_value(mantissa.into());
            }
            (
                Values::Text(builder),
                ValueRef::Text(text) | ValueRef::Bpchar { trimmed: text, .. },
            ) => {
                builder.append_value(checked_str(text).ok_or(DoesNotFit)?);
            }
            (Values::Bytes(builder), ValueRef::Bytea(bytes))
            | (Values::Encoded(builder, _), ValueRef::Encoded(bytes)) => {
                builder.append_value(bytes)
            }
            (Values::Encoded(..), _) | (Values::Decimal128(..), ValueRef::Encoded(_)) => {
                return self.push_decoded(value);
            }
            _ => return Err(DoesNotFit),
        }
        self.rows += 1;
        Ok(())
    }

    #[inline(never)]
    fn push_decoded(&mut self, value: ValueRef<'_>) -> Result<(), DoesNotFit> {
        self.push(&value.to_value().map_err(|_| DoesNotFit)?)
    }

    /// Takes the values added so far, and leaves the builder empty.
    pub fn finish(&mut self) -> ArrayRef {
        self.rows = 0;
        each_builder!(&mut self.values, builder => Arc::new(builder.finish()))
    }
}

#[inline]
fn borrow(value: &Value) -> Option<ValueRef<'_>> {
    Some(match value {
        Value::Bool(value) => ValueRef::Bool(*value),
        Value::Int(value) => ValueRef::Int(*value),
        Value::Float(value) => ValueRef::Float(*value),
        Value::Date(date) => ValueRef::Date(*date),
        Value::Timestamp(timestamp) => ValueRef::Timestamp(*timestamp),
        Value::Bytea(bytes) => ValueRef::Bytea(bytes),
        Value::Numeric(number) => {
            let (mantissa, scale) = number.as_small()?;
            ValueRef::Decimal { mantissa, scale }
        }
        _ => return None,
    })
}

#[inline]
fn integer<T: TryFrom<i64>>(value: ValueRef<'_>) -> Result<T, DoesNotFit> {
    let value = match value {
        ValueRef::Int(value) => value,
        ValueRef::Date(date) => date.0.into(),
        ValueRef::Timestamp(timestamp) => timestamp.0,
        _ => return Err(DoesNotFit),
    };
    value.try_into().map_err(|_| DoesNotFit)
}
