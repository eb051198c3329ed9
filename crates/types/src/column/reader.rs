//! From arrays to values.

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryViewArray, BooleanArray, StringArray,
    StringViewArray,
};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal32Type, Decimal64Type, Decimal128Type, Float32Type,
    Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type, UInt32Type,
    UInt64Type,
};

use super::{Layout, mismatch};
use crate::modifier::{character_count, padded};
use crate::{Date, Error, Kind, Numeric, Result, Timestamp, Type, Value, row};

/// Reads an array in any layout, and also narrower integers and dictionaries.
#[derive(Clone, Debug)]
pub struct Reader {
    sql_type: Type,
    rows: usize,
    nulls: Option<NullBuffer>,
    values: Values,
}

#[derive(Clone, Debug)]
enum Values {
    Null,
    Bool(BooleanArray),
    Integer(Integers),
    Float32(ScalarBuffer<f32>),
    Float64(ScalarBuffer<f64>),
    Decimal(Integers, u16),
    Decimal128(ScalarBuffer<i128>, u32),
    TextView(StringViewArray),
    Text(StringArray),
    BytesView(BinaryViewArray),
    Bytes(BinaryArray),
    Dictionary(Integers, Box<Reader>),
}

#[derive(Clone, Debug)]
enum Integers {
    I8(ScalarBuffer<i8>),
    I16(ScalarBuffer<i16>),
    I32(ScalarBuffer<i32>),
    I64(ScalarBuffer<i64>),
    U8(ScalarBuffer<u8>),
    U16(ScalarBuffer<u16>),
    U32(ScalarBuffer<u32>),
    /// Counts and ranks, which never reach the highest bit.
    U64(ScalarBuffer<u64>),
}

fn buffer<T: ArrowPrimitiveType>(array: &dyn Array) -> ScalarBuffer<T::Native> {
    array.as_primitive::<T>().values().clone()
}

impl Integers {
    fn new(array: &dyn Array) -> Option<Self> {
        Some(match array.data_type() {
            DataType::Int8 => Self::I8(buffer::<Int8Type>(array)),
            DataType::Int16 => Self::I16(buffer::<Int16Type>(array)),
            DataType::Int32 => Self::I32(buffer::<Int32Type>(array)),
            DataType::Int64 => Self::I64(buffer::<Int64Type>(array)),
            DataType::UInt8 => Self::U8(buffer::<UInt8Type>(array)),
            DataType::UInt16 => Self::U16(buffer::<UInt16Type>(array)),
            DataType::UInt32 => Self::U32(buffer::<UInt32Type>(array)),
            DataType::UInt64 => Self::U64(buffer::<UInt64Type>(array)),
            DataType::Decimal32(..) => Self::I32(buffer::<Decimal32Type>(array)),
            DataType::Decimal64(..) => Self::I64(buffer::<Decimal64Type>(array)),
            _ => return None,
        })
    }

    #[inline]
    fn get(&self, row: usize) -> i64 {
        match self {
            Self::I8(values) => values[row].into(),
            Self::I16(values) => values[row].into(),
            Self::I32(values) => values[row].into(),
            Self::I64(values) => values[row],
            Self::U8(values) => values[row].into(),
            Self::U16(values) => values[row].into(),
            Self::U32(values) => values[row].into(),
            Self::U64(values) => values[row] as i64,
        }
    }
}

impl Reader {
    /// Plain integers under a `numeric` type are its mantissas, at the declared scale or else 0.
    pub fn new(array: &ArrayRef, sql_type: Type) -> Result<Self> {
        let mismatch = || mismatch(array.data_type(), sql_type);
        let integers = |array| Integers::new(array).ok_or_else(mismatch);
        let values = match (array.data_type(), Layout::of(sql_type)) {
            (DataType::Null, _) => Values::Null,
            (DataType::Dictionary(..), _) => {
                let dictionary = array.as_any_dictionary();
                let values = Self::new(dictionary.values(), sql_type)?;
                Values::Dictionary(integers(dictionary.keys())?, Box::new(values))
            }
            (DataType::Boolean, Layout::Bool) => Values::Bool(array.as_boolean().clone()),
            (DataType::Float32, _) => Values::Float32(buffer::<Float32Type>(array)),
            (DataType::Float64, _) => Values::Float64(buffer::<Float64Type>(array)),
            (DataType::Utf8View, _) => Values::TextView(array.as_string_view().clone()),
            (DataType::Utf8, _) => Values::Text(array.as_string().clone()),
            (DataType::BinaryView, _) => Values::BytesView(array.as_binary_view().clone()),
            (DataType::Binary, _) => Values::Bytes(array.as_binary().clone()),
            (&DataType::Decimal128(_, scale @ 0..), _) => {
                Values::Decimal128(buffer::<Decimal128Type>(array), scale as u32)
            }
            (&(DataType::Decimal32(_, scale @ 0..) | DataType::Decimal64(_, scale @ 0..)), _) => {
                Values::Decimal(integers(array)?, scale as u16)
            }
            _ if sql_type.is(Kind::Numeric) => {
                let scale = sql_type
                    .precision_scale()
                    .map_or(0, |(_, scale)| scale.max(0));
                Values::Decimal(integers(array)?, scale as u16)
            }
            (_, Layout::Int16 | Layout::Int32 | Layout::Int64) => Values::Integer(integers(array)?),
            _ => return Err(mismatch()),
        };
        Ok(Self {
            sql_type,
            rows: array.len(),
            nulls: array.nulls().cloned(),
            values,
        })
    }

    pub fn len(&self) -> usize {
        self.rows
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    #[inline]
    fn is_masked(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    pub fn is_null(&self, row: usize) -> bool {
        self.is_masked(row)
            || match &self.values {
                Values::Null => true,
                Values::Dictionary(keys, values) => values.is_null(keys.get(row) as usize),
                _ => false,
            }
    }

    /// `row` must be below [`Self::len`].
    #[inline]
    pub fn value(&self, row: usize) -> Result<Value> {
        if self.is_masked(row) {
            return Ok(Value::Null);
        }
        Ok(match &self.values {
            Values::Null => Value::Null,
            Values::Bool(values) => Value::Bool(values.value(row)),
            Values::Integer(values) => match (self.sql_type.kind, values.get(row)) {
                (Kind::Date, days) => Date(days.try_into().map_err(Error::internal)?).into(),
                (Kind::Timestamp | Kind::TimestampTz, micros) => Timestamp(micros).into(),
                (_, value) => Value::Int(value),
            },
            Values::Float32(values) => values[row].into(),
            Values::Float64(values) => values[row].into(),
            Values::Decimal(values, scale) => Numeric::small(values.get(row), *scale).into(),
            Values::Decimal128(values, scale) => Numeric::from_scaled(values[row], *scale).into(),
            Values::TextView(values) => self.text(values.value(row)),
            Values::Text(values) => self.text(values.value(row)),
            Values::BytesView(values) => self.bytes(values.value(row))?,
            Values::Bytes(values) => self.bytes(values.value(row))?,
            Values::Dictionary(keys, values) => values.value(keys.get(row) as usize)?,
        })
    }

    #[inline]
    fn text(&self, text: &str) -> Value {
        if self.sql_type.kind != Kind::Bpchar {
            return Value::text(text);
        }
        let length = self.sql_type.max_length().unwrap_or(0);
        Value::Bpchar(padded(text, length.saturating_sub(character_count(text))))
    }

    fn bytes(&self, bytes: &[u8]) -> Result<Value> {
        if self.sql_type.is(Kind::Bytea) {
            Ok(Value::bytea(bytes))
        } else {
            row::decode_value(bytes)
        }
    }
}
