//! The few uniform shapes in which the Arrow loop reads its arguments and writes its result.
//!
//! A constant is read as an array of one row: each reader masks the row number, with zero for a
//! constant, so one loop serves both. What a reader gives for a null row is arbitrary.

use std::sync::Arc;

use albireo_types::column::{self, Layout};
use albireo_types::{Kind, Result, Type, Value};
use arrow::array::{
    ArrayRef, AsArray, BooleanBuilder, Float64Builder, Int64Builder, StringViewArray,
    StringViewBuilder,
};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Float64Type, Int64Type};

use super::Datum;

/// One argument, with any dictionary expanded.
pub struct Input {
    datum: Datum,
    ty: Type,
}

impl Input {
    pub fn new(datum: &Datum, ty: Type) -> Result<Self> {
        let dictionary = match datum {
            Datum::Array(array) => array.as_any_dictionary_opt(),
            Datum::Scalar(_) => None,
        };
        let datum = match dictionary {
            Some(dictionary) => Datum::Array(take(dictionary.values(), dictionary.keys(), None)?),
            None => datum.clone(),
        };
        Ok(Self { datum, ty })
    }

    pub fn array(&self) -> Option<&ArrayRef> {
        match &self.datum {
            Datum::Array(array) => Some(array),
            Datum::Scalar(_) => None,
        }
    }

    pub fn scalar(&self) -> Option<&Value> {
        match &self.datum {
            Datum::Array(_) => None,
            Datum::Scalar(value) => Some(value),
        }
    }

    pub fn nulls(&self, rows: usize) -> Option<NullBuffer> {
        match &self.datum {
            Datum::Array(array) => array.logical_nulls(),
            Datum::Scalar(value) => value.is_null().then(|| NullBuffer::new_null(rows)),
        }
    }

    fn mask(&self) -> usize {
        self.array().map_or(0, |_| usize::MAX)
    }

    pub fn values(&self) -> Result<Values> {
        let values = match &self.datum {
            Datum::Scalar(value) => vec![value.clone()],
            Datum::Array(array) => {
                let reader = column::Reader::new(array, self.ty)?;
                let values = (0..array.len()).map(|row| reader.value(row));
                values.collect::<Result<_>>()?
            }
        };
        Ok(Values(values, self.mask()))
    }
}

pub struct Values(Vec<Value>, usize);

impl Values {
    #[inline]
    pub fn at(&self, row: usize) -> &Value {
        &self.0[row & self.1]
    }
}

/// Also booleans, dates and timestamps.
pub struct Integers(ScalarBuffer<i64>, usize);

impl Integers {
    pub fn new(input: &Input) -> Result<Self> {
        let values = match input.array() {
            Some(array) if array.data_type().is_integer() => {
                let widened = cast(array, &DataType::Int64)?;
                widened.as_primitive::<Int64Type>().values().clone()
            }
            _ => {
                let integer = |value: &Value| match *value {
                    Value::Int(number) => number,
                    Value::Bool(value) => value.into(),
                    Value::Date(date) => date.0.into(),
                    Value::Timestamp(time) => time.0,
                    _ => 0,
                };
                input.values()?.0.iter().map(integer).collect()
            }
        };
        Ok(Self(values, input.mask()))
    }

    #[inline]
    pub fn at(&self, row: usize) -> i64 {
        self.0[row & self.1]
    }
}

pub struct Floats(ScalarBuffer<f64>, usize);

impl Floats {
    pub fn new(input: &Input) -> Result<Self> {
        let values = match input.array() {
            Some(array) if array.data_type().is_floating() => {
                let widened = cast(array, &DataType::Float64)?;
                widened.as_primitive::<Float64Type>().values().clone()
            }
            _ => {
                let float = |value: &Value| value.as_float().unwrap_or_default();
                input.values()?.0.iter().map(float).collect()
            }
        };
        Ok(Self(values, input.mask()))
    }

    #[inline]
    pub fn at(&self, row: usize) -> f64 {
        self.0[row & self.1]
    }
}

pub struct Texts(StringViewArray, usize);

impl Texts {
    pub fn new(input: &Input) -> Result<Self> {
        let texts = match input.array().and_then(|array| array.as_string_view_opt()) {
            // A `char(n)` is stored without the padding that its functions see.
            Some(texts) if input.ty.kind != Kind::Bpchar => texts.clone(),
            _ => input.values()?.0.iter().map(Value::as_str).collect(),
        };
        Ok(Self(texts, input.mask()))
    }

    #[inline]
    pub fn at(&self, row: usize) -> &str {
        self.0.value(row & self.1)
    }
}

pub trait Writer {
    fn with_rows(rows: usize) -> Self;
    fn push_null(&mut self);
    fn complete(self, ty: Type) -> Result<ArrayRef>;
}

macro_rules! builders {
    ($($builder:ty),*) => {$(
        impl Writer for $builder {
            fn with_rows(rows: usize) -> Self {
                Self::with_capacity(rows)
            }

            #[inline]
            fn push_null(&mut self) {
                self.append_null();
            }

            fn complete(mut self, ty: Type) -> Result<ArrayRef> {
                let array: ArrayRef = Arc::new(self.finish());
                Ok(cast(&array, &Layout::of(ty).data_type())?)
            }
        }
    )*};
}

builders!(
    BooleanBuilder,
    Int64Builder,
    Float64Builder,
    StringViewBuilder
);

impl Writer for Vec<Value> {
    fn with_rows(rows: usize) -> Self {
        Self::with_capacity(rows)
    }

    fn push_null(&mut self) {
        self.push(Value::Null);
    }

    fn complete(self, ty: Type) -> Result<ArrayRef> {
        Ok(column::build(ty, &self))
    }
}
