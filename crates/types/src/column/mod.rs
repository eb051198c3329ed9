//! Values in Arrow arrays.
//!
//! Arrow's own date, time and interval types have other epochs, ranges and orders than SQL's, so
//! arrays hold plain numbers and bytes, and the SQL type says what they mean.

mod builder;
mod reader;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

pub use builder::{Builder, DoesNotFit};
pub use reader::Reader;

use crate::{Error, Kind, Result, Type, Value};

const DECIMAL64_DIGITS: u8 = 18;
const DECIMAL128_DIGITS: u8 = 38;

/// How values lie in an array. Segments store this, so new variants go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Layout {
    Bool,
    /// Also `"char"`.
    Int16,
    /// Also dates.
    Int32,
    /// Also timestamps and OIDs.
    Int64,
    Float32,
    Float64,
    /// Finite numerics of exactly this scale, with up to 18 digits.
    Decimal64 {
        scale: u8,
    },
    /// Likewise, with up to 38 digits.
    Decimal128 {
        scale: u8,
    },
    /// A `char(n)` loses its padding, which its type restores.
    Text,
    Bytes,
    /// Any value at all, as [`crate::row::encode_value`] writes it.
    Encoded,
}

impl Layout {
    /// The layout that holds every value of a type, except a numeric NaN.
    pub fn of(sql_type: Type) -> Self {
        match sql_type.kind {
            _ if sql_type.array => Self::Encoded,
            Kind::Bool => Self::Bool,
            Kind::Int2 | Kind::Char => Self::Int16,
            Kind::Int4 | Kind::Date => Self::Int32,
            Kind::Int8 | Kind::Timestamp | Kind::TimestampTz => Self::Int64,
            Kind::Oid | Kind::RegClass | Kind::RegType | Kind::RegNamespace => Self::Int64,
            Kind::Float4 => Self::Float32,
            Kind::Float8 => Self::Float64,
            Kind::Numeric => sql_type
                .precision_scale()
                .map_or(Self::Encoded, Self::decimal),
            Kind::Bpchar if sql_type.max_length().is_none() => Self::Encoded,
            Kind::Text | Kind::Varchar | Kind::Bpchar | Kind::Name => Self::Text,
            Kind::Unknown | Kind::Void => Self::Text,
            Kind::Bytea => Self::Bytes,
            Kind::Interval | Kind::Record => Self::Encoded,
        }
    }

    fn decimal((precision, scale): (i32, i32)) -> Self {
        let digits = (precision - scale.min(0)).max(scale);
        let scale = scale.max(0) as u8;
        if digits <= DECIMAL64_DIGITS.into() {
            Self::Decimal64 { scale }
        } else if digits <= DECIMAL128_DIGITS.into() {
            Self::Decimal128 { scale }
        } else {
            Self::Encoded
        }
    }

    /// The layout of an array that holds values of `sql_type`, or the narrowest one that could.
    pub fn from(data_type: &DataType, sql_type: Type) -> Result<Self> {
        Ok(match *data_type {
            DataType::Null => Self::of(sql_type),
            DataType::Boolean => Self::Bool,
            DataType::Int8 | DataType::UInt8 | DataType::Int16 => Self::Int16,
            DataType::UInt16 | DataType::Int32 => Self::Int32,
            DataType::UInt32 | DataType::Int64 | DataType::UInt64 => Self::Int64,
            DataType::Float32 => Self::Float32,
            DataType::Float64 => Self::Float64,
            DataType::Decimal32(_, scale @ 0..) | DataType::Decimal64(_, scale @ 0..) => {
                Self::Decimal64 { scale: scale as u8 }
            }
            DataType::Decimal128(_, scale @ 0..) => Self::Decimal128 { scale: scale as u8 },
            DataType::Utf8View | DataType::Utf8 => Self::Text,
            DataType::BinaryView | DataType::Binary if sql_type.is(Kind::Bytea) => Self::Bytes,
            DataType::BinaryView | DataType::Binary => Self::Encoded,
            DataType::Dictionary(_, ref values) => Self::from(values, sql_type)?,
            _ => return Err(mismatch(data_type, sql_type)),
        })
    }

    pub fn data_type(self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int16 => DataType::Int16,
            Self::Int32 => DataType::Int32,
            Self::Int64 => DataType::Int64,
            Self::Float32 => DataType::Float32,
            Self::Float64 => DataType::Float64,
            Self::Decimal64 { scale } => DataType::Decimal64(DECIMAL64_DIGITS, scale as i8),
            Self::Decimal128 { scale } => DataType::Decimal128(DECIMAL128_DIGITS, scale as i8),
            Self::Text => DataType::Utf8View,
            Self::Bytes | Self::Encoded => DataType::BinaryView,
        }
    }
}

fn mismatch(data_type: &DataType, sql_type: Type) -> Error {
    Error::internal(format!("an array of {data_type} cannot hold {sql_type}"))
}

/// An array in the type's own layout, or [`Layout::Encoded`] if a value does not fit that.
pub fn build(sql_type: Type, values: &[Value]) -> ArrayRef {
    let attempt = |layout| {
        let mut builder = Builder::with_capacity(sql_type, layout, values.len());
        values.iter().try_for_each(|value| builder.push(value))?;
        Ok(builder.finish())
    };
    attempt(Layout::of(sql_type))
        .or_else(|DoesNotFit| attempt(Layout::Encoded))
        .expect("the encoded layout holds every value")
}
