//! One SQL value. It knows its representation, but its exact type is kept beside it.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use ecow::{EcoString, EcoVec};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Array, Date, Interval, Numeric, Record, Timestamp, Type, row};

/// Equality, order and hash are those of SQL's sorting and grouping: NaN equals NaN and is the
/// highest number, -0 = 0, 1.0 = 1.00, a day equals 24 hours, `char` padding does not count, and
/// NULL equals NULL and is highest of all. Values of different variants are never equal.
#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    /// Every integer type, the OID types, and `"char"` (as 0 to 255).
    Int(i64),
    /// `real` is widened.
    Float(f64),
    Numeric(Numeric),
    /// `text`, `varchar`, `name`, `unknown` and `void`.
    Text(EcoString),
    /// With its padding.
    Bpchar(EcoString),
    Bytea(EcoVec<u8>),
    Date(Date),
    /// With and without time zone.
    Timestamp(Timestamp),
    Interval(Interval),
    Array(Arc<Array>),
    Record(Arc<Record>),
}

const _: () = assert!(size_of::<Value>() <= 24);

impl Value {
    pub fn text(text: impl Into<EcoString>) -> Self {
        Self::Text(text.into())
    }

    pub fn bytea(bytes: &[u8]) -> Self {
        Self::Bytea(bytes.into())
    }

    /// A one-dimensional array that starts at 1.
    pub fn array(elements: Vec<Value>) -> Self {
        Array::new(elements).into()
    }

    pub fn record(fields: impl IntoIterator<Item = (Value, Type)>) -> Self {
        Self::Record(Arc::new(fields.into_iter().collect()))
    }

    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    #[inline]
    pub fn as_bool(&self) -> Option<bool> {
        match self {
            Self::Bool(value) => Some(*value),
            _ => None,
        }
    }

    #[inline]
    pub fn as_int(&self) -> Option<i64> {
        match self {
            Self::Int(value) => Some(*value),
            _ => None,
        }
    }

    #[inline]
    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Float(value) => Some(*value),
            _ => None,
        }
    }

    #[inline]
    pub fn as_numeric(&self) -> Option<&Numeric> {
        match self {
            Self::Numeric(value) => Some(value),
            _ => None,
        }
    }

    /// Any string; a `char` with its padding.
    #[inline]
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Bpchar(text) => Some(text),
            _ => None,
        }
    }

    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Bytea(bytes) => Some(bytes),
            _ => None,
        }
    }

    #[inline]
    pub fn as_array(&self) -> Option<&Array> {
        match self {
            Self::Array(array) => Some(array),
            _ => None,
        }
    }

    /// Stricter than `==`: whether no client could tell the two apart.
    pub fn identical(&self, other: &Self) -> bool {
        let all_identical = |left: &[Value], right: &[Value]| {
            left.len() == right.len() && left.iter().zip(right).all(|(a, b)| a.identical(b))
        };
        match (self, other) {
            (Self::Float(a), Self::Float(b)) => {
                a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
            }
            (Self::Numeric(a), Self::Numeric(b)) => a == b && a.scale() == b.scale(),
            (Self::Bpchar(a), Self::Bpchar(b)) => a == b,
            (Self::Interval(a), Self::Interval(b)) => {
                (a.months, a.days, a.micros) == (b.months, b.days, b.micros)
            }
            (Self::Array(a), Self::Array(b)) => {
                a.dimensions == b.dimensions && all_identical(&a.elements, &b.elements)
            }
            (Self::Record(a), Self::Record(b)) => all_identical(a, b),
            _ => self == other,
        }
    }

    /// Roughly the bytes that it holds outside itself.
    #[inline]
    pub fn heap_size(&self) -> usize {
        const HEADER: usize = 16;
        let total = |values: &[Value]| {
            size_of_val(values) + values.iter().map(Value::heap_size).sum::<usize>()
        };
        match self {
            Self::Text(text) | Self::Bpchar(text) if text.len() > EcoString::INLINE_LIMIT => {
                HEADER + text.len()
            }
            Self::Bytea(bytes) => HEADER + bytes.len(),
            Self::Numeric(number) => number.heap_size(),
            Self::Array(array) => HEADER + size_of::<Array>() + total(&array.elements),
            Self::Record(fields) => {
                HEADER + size_of::<Record>() + fields.len() * size_of::<Type>() + total(fields)
            }
            _ => 0,
        }
    }

    /// Orders values of different variants, which only NULL does in a well-typed query.
    fn rank(&self) -> u8 {
        match self {
            Self::Bool(_) => 0,
            Self::Int(_) => 1,
            Self::Float(_) => 2,
            Self::Numeric(_) => 3,
            Self::Text(_) => 4,
            Self::Bpchar(_) => 5,
            Self::Bytea(_) => 6,
            Self::Date(_) => 7,
            Self::Timestamp(_) => 8,
            Self::Interval(_) => 9,
            Self::Array(_) => 10,
            Self::Record(_) => 11,
            Self::Null => 12,
        }
    }
}

/// A `char` without the padding that comparisons ignore.
#[inline]
pub fn trim_padding(text: &str) -> &str {
    let padding = text.bytes().rev().take_while(|&byte| byte == b' ').count();
    &text[..text.len() - padding]
}

/// The one float that stands for all those that SQL holds equal to `value`.
#[inline]
pub fn canonical_float(value: f64) -> f64 {
    // Adding zero turns -0 into 0.
    if value.is_nan() {
        f64::NAN
    } else {
        value + 0.0
    }
}

/// SQL's order of floats.
#[inline]
pub fn compare_floats(left: f64, right: f64) -> Ordering {
    left.partial_cmp(&right)
        .unwrap_or_else(|| left.is_nan().cmp(&right.is_nan()))
}

impl Ord for Value {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a.cmp(b),
            (Self::Bool(a), Self::Bool(b)) => a.cmp(b),
            (Self::Float(a), Self::Float(b)) => compare_floats(*a, *b),
            (Self::Numeric(a), Self::Numeric(b)) => a.cmp(b),
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            (Self::Bpchar(a), Self::Bpchar(b)) => trim_padding(a).cmp(trim_padding(b)),
            (Self::Bytea(a), Self::Bytea(b)) => a.cmp(b),
            (Self::Date(a), Self::Date(b)) => a.cmp(b),
            (Self::Timestamp(a), Self::Timestamp(b)) => a.cmp(b),
            (Self::Interval(a), Self::Interval(b)) => a.cmp(b),
            (Self::Array(a), Self::Array(b)) => a.cmp(b),
            (Self::Record(a), Self::Record(b)) => a[..].cmp(&b[..]),
            _ => self.rank().cmp(&other.rank()),
        }
    }
}

impl PartialOrd for Value {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Value {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Text(a), Self::Text(b)) => a == b,
            _ => self.cmp(other).is_eq(),
        }
    }
}

impl Eq for Value {}

impl Hash for Value {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Null => state.write_u8(u8::MAX),
            Self::Bool(value) => value.hash(state),
            Self::Int(value) => value.hash(state),
            Self::Float(value) => canonical_float(*value).to_bits().hash(state),
            Self::Numeric(value) => value.hash(state),
            Self::Text(text) => text.as_str().hash(state),
            Self::Bpchar(text) => trim_padding(text).hash(state),
            Self::Bytea(bytes) => bytes.hash(state),
            Self::Date(value) => value.hash(state),
            Self::Timestamp(value) => value.hash(state),
            Self::Interval(value) => value.hash(state),
            Self::Array(array) => array.hash(state),
            Self::Record(fields) => fields[..].hash(state),
        }
    }
}

macro_rules! conversions {
    ($($source:ty => $variant:ident,)*) => {
        $(impl From<$source> for Value {
            #[inline]
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        })*
    };
}

conversions! {
    bool => Bool,
    i16 => Int,
    i32 => Int,
    u32 => Int,
    i64 => Int,
    f32 => Float,
    f64 => Float,
    Numeric => Numeric,
    &str => Text,
    String => Text,
    EcoString => Text,
    Date => Date,
    Timestamp => Timestamp,
    Interval => Interval,
    Array => Array,
}

impl<T: Into<Value>> From<Option<T>> for Value {
    #[inline]
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// Through the row codec, so that stored catalogs do not depend on this enum's layout.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut bytes = Vec::new();
        row::encode_value(self, &mut bytes);
        bytes.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = Vec::<u8>::deserialize(deserializer)?;
        row::decode_value(&bytes).map_err(serde::de::Error::custom)
    }
}
