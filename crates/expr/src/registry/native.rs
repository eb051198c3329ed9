//! Marker types that tie a SQL type to the native value that a function's body sees.
//!
//! `Option<T>` as an argument also receives nulls, and as a result may give one. `Result<T>` may fail.

use std::borrow::Cow;
use std::marker::PhantomData;

use albireo_types::{Array, Date, Error, Interval, Numeric, Result, Timestamp, Type, Value};
use arrow::array::{BooleanBuilder, Float64Builder, Int64Builder, StringViewBuilder};
use arrow::buffer::NullBuffer;

use super::Parameter;
use crate::vector::columns::{Floats, Input, Integers, Texts, Values, Writer};

pub trait Argument: 'static {
    const PARAMETER: Parameter;
    const NULLABLE: bool = false;
    const CAN_FAIL: bool = false;
    type Native<'a>;
    type Reader;

    fn from_value(value: &Value) -> Result<Self::Native<'_>>;
    fn reader(input: &Input) -> Result<Self::Reader>;
    fn read(reader: &Self::Reader, row: usize) -> Result<Self::Native<'_>>;
}

pub trait Returns: 'static {
    const PARAMETER: Parameter;
    const CAN_FAIL: bool = false;
    type Native<'a>;
    type Writer: Writer;

    fn into_value(native: Self::Native<'_>) -> Result<Value>;
    fn write(native: Self::Native<'_>, writer: &mut Self::Writer) -> Result<()>;
}

#[cold]
pub fn mistyped(value: &Value) -> Error {
    Error::internal(format!("a function was given the wrong type: {value:?}"))
}

/// Types that Arrow holds as a flat buffer of numbers.
macro_rules! flat {
    ($($marker:ty, $sql:ident, $native:ty, $variant:ident, $reader:ident, $from_column:expr,
       $writer:ty, $to_column:expr, $from_value:expr;)*) => {$(
        impl Argument for $marker {
            const PARAMETER: Parameter = Parameter::Exact(Type::$sql);
            type Native<'a> = $native;
            type Reader = $reader;

            #[inline]
            fn from_value(value: &Value) -> Result<$native> {
                match *value {
                    Value::$variant(inner) => Ok($from_value(inner)),
                    _ => Err(mistyped(value)),
                }
            }

            fn reader(input: &Input) -> Result<$reader> {
                $reader::new(input)
            }

            #[inline]
            fn read(reader: &$reader, row: usize) -> Result<$native> {
                Ok($from_column(reader.at(row)))
            }
        }

        impl Returns for $marker {
            const PARAMETER: Parameter = Parameter::Exact(Type::$sql);
            type Native<'a> = $native;
            type Writer = $writer;

            #[inline]
            fn into_value(native: $native) -> Result<Value> {
                Ok(native.into())
            }

            #[inline]
            fn write(native: $native, writer: &mut $writer) -> Result<()> {
                writer.append_value($to_column(native));
                Ok(())
            }
        }
    )*};
}

pub type Bool = bool;
pub type Int2 = i16;
pub type Int4 = i32;
pub type Int8 = i64;
pub type Float4 = f32;
pub type Float8 = f64;
pub struct Oid;
pub struct RegType;
pub struct TimestampTz;

fn same<T>(value: T) -> T {
    value
}

flat! {
    Bool, BOOL, bool, Bool, Integers, |n| n != 0, BooleanBuilder, same, same;
    Int2, INT2, i16, Int, Integers, |n| n as i16, Int64Builder, i64::from, |n| n as i16;
    Int4, INT4, i32, Int, Integers, |n| n as i32, Int64Builder, i64::from, |n| n as i32;
    Int8, INT8, i64, Int, Integers, same, Int64Builder, same, same;
    Oid, OID, u32, Int, Integers, |n| n as u32, Int64Builder, i64::from, |n| n as u32;
    RegType, REGTYPE, u32, Int, Integers, |n| n as u32, Int64Builder, i64::from, |n| n as u32;
    Float4, FLOAT4, f32, Float, Floats, |x| x as f32, Float64Builder, f64::from, |x| x as f32;
    Float8, FLOAT8, f64, Float, Floats, same, Float64Builder, same, same;
    Date, DATE, Date, Date, Integers, |n| Date(n as i32),
        Int64Builder, |date: Date| i64::from(date.0), same;
    Timestamp, TIMESTAMP, Timestamp, Timestamp, Integers, Timestamp,
        Int64Builder, |time: Timestamp| time.0, same;
    TimestampTz, TIMESTAMPTZ, Timestamp, Timestamp, Integers, Timestamp,
        Int64Builder, |time: Timestamp| time.0, same;
}

pub struct Text;
/// With its padding.
pub struct Bpchar;

macro_rules! strings {
    ($($marker:ty: $sql:ident;)*) => {$(
        impl Argument for $marker {
            const PARAMETER: Parameter = Parameter::Exact(Type::$sql);
            type Native<'a> = &'a str;
            type Reader = Texts;

            #[inline]
            fn from_value(value: &Value) -> Result<&str> {
                value.as_str().ok_or_else(|| mistyped(value))
            }

            fn reader(input: &Input) -> Result<Texts> {
                Texts::new(input)
            }

            #[inline]
            fn read(reader: &Texts, row: usize) -> Result<&str> {
                Ok(reader.at(row))
            }
        }
    )*};
}

strings! {
    Text: TEXT;
    Bpchar: BPCHAR;
}

impl Returns for Text {
    const PARAMETER: Parameter = Parameter::Exact(Type::TEXT);
    type Native<'a> = Cow<'a, str>;
    type Writer = StringViewBuilder;

    #[inline]
    fn into_value(native: Cow<str>) -> Result<Value> {
        Ok(Value::text(native))
    }

    #[inline]
    fn write(native: Cow<str>, writer: &mut StringViewBuilder) -> Result<()> {
        Ok(writer.try_append_value(native)?)
    }
}

/// Types that the Arrow loop decodes into values.
macro_rules! boxed {
    ($($marker:ty, $parameter:expr, $input:ty, $from_value:expr, $output:ty, $into_value:expr;)*) => {$(
        impl Argument for $marker {
            const PARAMETER: Parameter = $parameter;
            type Native<'a> = $input;
            type Reader = Values;

            #[inline]
            fn from_value(value: &Value) -> Result<Self::Native<'_>> {
                $from_value(value).ok_or_else(|| mistyped(value))
            }

            fn reader(input: &Input) -> Result<Values> {
                input.values()
            }

            #[inline]
            fn read(reader: &Values, row: usize) -> Result<Self::Native<'_>> {
                Self::from_value(reader.at(row))
            }
        }

        impl Returns for $marker {
            const PARAMETER: Parameter = $parameter;
            type Native<'a> = $output;
            type Writer = Vec<Value>;

            #[inline]
            fn into_value(native: Self::Native<'_>) -> Result<Value> {
                Ok($into_value(native))
            }

            fn write(native: Self::Native<'_>, writer: &mut Vec<Value>) -> Result<()> {
                writer.push($into_value(native));
                Ok(())
            }
        }
    )*};
}

pub struct Bytea;
pub struct Int4Array;
pub struct TextArray;
pub struct AnyElement;
pub struct AnyNonArray;
pub struct AnyArray;
pub struct AnyCompatible;
pub struct AnyCompatibleArray;

fn as_interval(value: &Value) -> Option<Interval> {
    match value {
        Value::Interval(interval) => Some(*interval),
        _ => None,
    }
}

fn bytea(bytes: Cow<[u8]>) -> Value {
    Value::bytea(&bytes)
}

boxed! {
    Numeric, Parameter::Exact(Type::NUMERIC), &'a Numeric, Value::as_numeric, Numeric, Value::from;
    Interval, Parameter::Exact(Type::INTERVAL), Interval, as_interval, Interval, Value::from;
    Bytea, Parameter::Exact(Type::BYTEA), &'a [u8], Value::as_bytes, Cow<'a, [u8]>, bytea;
    TextArray, Parameter::Exact(Type::TEXT.array_of()),
        &'a Array, Value::as_array, Vec<Value>, Value::array;
    Int4Array, Parameter::Exact(Type::INT4.array_of()),
        &'a Array, Value::as_array, Vec<Value>, Value::array;
    AnyElement, Parameter::Element, &'a Value, Some, Value, same;
    AnyNonArray, Parameter::NonArray, &'a Value, Some, Value, same;
    AnyArray, Parameter::Array, &'a Array, Value::as_array, Array, Value::from;
    AnyCompatible, Parameter::Compatible, &'a Value, Some, Value, same;
    AnyCompatibleArray, Parameter::CompatibleArray, &'a Array, Value::as_array, Array, Value::from;
}

pub struct NullableReader<T: Argument> {
    values: T::Reader,
    /// `None` if no row is null.
    nulls: Option<NullBuffer>,
    all_null: bool,
    marker: PhantomData<T>,
}

impl<T: Argument> Argument for Option<T> {
    const PARAMETER: Parameter = T::PARAMETER;
    const NULLABLE: bool = true;
    const CAN_FAIL: bool = T::CAN_FAIL;
    type Native<'a> = Option<T::Native<'a>>;
    type Reader = NullableReader<T>;

    fn from_value(value: &Value) -> Result<Self::Native<'_>> {
        (!value.is_null()).then(|| T::from_value(value)).transpose()
    }

    fn reader(input: &Input) -> Result<Self::Reader> {
        Ok(NullableReader {
            values: T::reader(input)?,
            nulls: input.array().and_then(|array| array.logical_nulls()),
            all_null: input.scalar().is_some_and(Value::is_null),
            marker: PhantomData,
        })
    }

    fn read(reader: &Self::Reader, row: usize) -> Result<Self::Native<'_>> {
        let nulls = reader.nulls.as_ref();
        let null = reader.all_null || nulls.is_some_and(|nulls| nulls.is_null(row));
        (!null).then(|| T::read(&reader.values, row)).transpose()
    }
}

impl<T: Returns> Returns for Option<T> {
    const PARAMETER: Parameter = T::PARAMETER;
    type Native<'a> = Option<T::Native<'a>>;
    type Writer = T::Writer;

    fn into_value(native: Self::Native<'_>) -> Result<Value> {
        native.map_or(Ok(Value::Null), T::into_value)
    }

    fn write(native: Self::Native<'_>, writer: &mut T::Writer) -> Result<()> {
        match native {
            Some(native) => T::write(native, writer)?,
            None => writer.push_null(),
        }
        Ok(())
    }
}

impl<T: Returns> Returns for Result<T> {
    const PARAMETER: Parameter = T::PARAMETER;
    const CAN_FAIL: bool = true;
    type Native<'a> = Result<T::Native<'a>>;
    type Writer = T::Writer;

    #[inline]
    fn into_value(native: Self::Native<'_>) -> Result<Value> {
        T::into_value(native?)
    }

    #[inline]
    fn write(native: Self::Native<'_>, writer: &mut T::Writer) -> Result<()> {
        T::write(native?, writer)
    }
}

/// A function's whole argument list: one marker, or a tuple of them.
pub trait Arguments: 'static {
    const PARAMETERS: &[Parameter];
    const NULLABLE: &[bool];
    const CAN_FAIL: bool;
    type Native<'a>;
    type Readers;

    /// `None` if an argument is null that the function does not take null for.
    fn from_values<'a>(values: &[&'a Value]) -> Result<Option<Self::Native<'a>>>;
    fn readers(inputs: &[Input]) -> Result<Self::Readers>;
    fn read(readers: &Self::Readers, row: usize) -> Result<Self::Native<'_>>;
}

#[cold]
fn wrong_argument_count() -> Error {
    Error::internal("a function was given the wrong number of arguments")
}

// With one marker the parentheses below make no tuple, which is what lets it stand alone.
macro_rules! arguments {
    ($(($($marker:ident $name:ident),*);)*) => {$(
        #[allow(unused_parens, unused_variables, clippy::needless_question_mark)]
        impl<$($marker: Argument),*> Arguments for ($($marker),*) {
            const PARAMETERS: &[Parameter] = &[$($marker::PARAMETER),*];
            const NULLABLE: &[bool] = &[$($marker::NULLABLE),*];
            const CAN_FAIL: bool = false $(|| $marker::CAN_FAIL)*;
            type Native<'a> = ($($marker::Native<'a>),*);
            type Readers = ($($marker::Reader,)*);

            #[inline]
            fn from_values<'a>(values: &[&'a Value]) -> Result<Option<Self::Native<'a>>> {
                let &[$($name),*] = values else {
                    return Err(wrong_argument_count());
                };
                if false $(|| !$marker::NULLABLE && $name.is_null())* {
                    return Ok(None);
                }
                Ok(Some(($($marker::from_value($name)?),*)))
            }

            fn readers(inputs: &[Input]) -> Result<Self::Readers> {
                let [$($name),*] = inputs else {
                    return Err(wrong_argument_count());
                };
                Ok(($($marker::reader($name)?,)*))
            }

            #[inline]
            fn read(readers: &Self::Readers, row: usize) -> Result<Self::Native<'_>> {
                let ($($name,)*) = readers;
                Ok(($($marker::read($name, row)?),*))
            }
        }
    )*};
}

arguments! {
    ();
    (A a);
    (A a, B b);
    (A a, B b, C c);
    (A a, B b, C c, D d);
    (A a, B b, C c, D d, E e);
    (A a, B b, C c, D d, E e, F f);
    (A a, B b, C c, D d, E e, F f, G g);
}
