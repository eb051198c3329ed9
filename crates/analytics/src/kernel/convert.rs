//! Changes of layout, and the casts that are no more than that.

use std::sync::Arc;

use albireo_expr::cast;
use albireo_types::column::{Layout, Reader};
use albireo_types::datetime::MICROS_PER_DAY;
use albireo_types::key::{self, KeyOrder};
use albireo_types::{Error, Kind, Type, canonical_float};
use arrow::array::{Array, ArrayRef, AsArray, BinaryViewBuilder, Float64Array};
use arrow::datatypes::{Float32Type, Float64Type};

use super::arithmetic::{ORDINARY_DAYS, result_shape};
use super::quotient::Rounding;
use super::{Compiled, Kernel};
use crate::data::{Column, Lane, Range, Shape, power_of_ten};

impl Compiled {
    /// The same values in a shape that holds them.
    pub fn convert(self, to: Shape) -> Self {
        let from = self.shape;
        if self.is_null() {
            return Self::null(to);
        }
        let to = to.with_nulls(from.nullable);
        if from.layout == to.layout {
            return Self::new(self.kernel, to);
        }
        let is_computed = !matches!(to.layout, Layout::Int16 | Layout::Int32);
        if from.range.is_some() && to.range.is_some() && from.scale() == to.scale() && is_computed {
            return self.affine(1, 0, to);
        }
        Self::new(
            self.kernel
                .per_entry(move |array| to.build(&from.read(array)?)),
            to,
        )
    }

    /// A stand-in whose order and equality in Arrow are those of the values in SQL.
    pub fn sortable(self) -> Self {
        let shape = self.shape;
        let (kernel, ty) = match shape.layout {
            Layout::Float32 | Layout::Float64 => (
                self.kernel.per_entry(|array| Ok(canonical_floats(array))),
                Type::FLOAT8,
            ),
            Layout::Encoded => {
                let kernel = self.kernel.per_entry(move |array| {
                    let reader = Reader::new(array, shape.ty)?;
                    let mut keys = BinaryViewBuilder::with_capacity(array.len());
                    let mut bytes = Vec::new();
                    for row in 0..array.len() {
                        bytes.clear();
                        key::encode(&reader.value(row)?, KeyOrder::ASCENDING, &mut bytes);
                        keys.append_option(array.is_valid(row).then_some(&bytes));
                    }
                    Ok(Arc::new(keys.finish()))
                });
                (kernel, Type::BYTEA)
            }
            _ => return self,
        };
        Self::new(kernel, Shape::of_type(ty).with_nulls(shape.nullable))
    }

    /// A boolean as 0 or 1. Anything else stays as it is.
    pub fn numbered(self) -> Self {
        if self.shape.layout != Layout::Bool {
            return self;
        }
        let kernel = Kernel::apply(vec![self.kernel], |arguments| {
            let input = &arguments.columns[0];
            let values = input.rows_that_are(true).iter().map(i64::from).collect();
            Ok(i64::array(values, input.nulls(), Layout::Int64).into())
        });
        let shape = Shape::integer(Type::INT4, Range::new(0, 1));
        Self::new(kernel, shape.with_nulls(self.shape.nullable))
    }

    /// A decimal of scale 0 as a `bigint`, or an error where it does not fit.
    pub fn checked_bigint(self) -> Self {
        let kernel = Kernel::apply(vec![self.kernel], |arguments| {
            let input = &arguments.columns[0];
            if input
                .without_nulls()
                .map_integers(|value: i128| i64::try_from(value).is_err())
                .contains(&true)
            {
                return Err(Error::out_of_range("bigint"));
            }
            Ok(i64::array(
                input.map_integers(|value: i64| value),
                input.nulls(),
                Layout::Int64,
            )
            .into())
        });
        Self::new(
            kernel,
            Shape::of_type(Type::INT8).with_nulls(self.shape.nullable),
        )
    }

    /// Both in one layout, unless that would have to be the encoded one.
    pub fn alike(left: &Self, right: &Self) -> Option<(Self, Self)> {
        let is_float = |side: &Self| matches!(side.shape.layout, Layout::Float32 | Layout::Float64);
        if is_float(left) && is_float(right) {
            return Some((left.clone().sortable(), right.clone().sortable()));
        }
        if left.shape.layout == right.shape.layout {
            return (left.shape.layout != Layout::Encoded).then(|| (left.clone(), right.clone()));
        }
        let (left, right) = match left.shape.scale().max(right.shape.scale()) {
            Some(scale) => {
                let widen = |side: &Self| {
                    side.shape
                        .range
                        .and_then(|_| side.round(scale, Rounding::Nearest))
                };
                (widen(left)?, widen(right)?)
            }
            None => (left.clone(), right.clone()),
        };
        let shape = left.shape.union(right.shape);
        shape
            .range
            .map(|_| (left.convert(shape), right.convert(shape)))
    }

    /// Stand-ins in one layout, which are equal in Arrow where the values are in SQL.
    pub fn matchable(left: &Self, right: &Self) -> (Self, Self) {
        Self::alike(left, right).unwrap_or_else(|| {
            let encoded = |side: &Self| {
                side.clone()
                    .convert(Shape::new(side.shape.ty, Layout::Encoded))
            };
            (encoded(left).sortable(), encoded(right).sortable())
        })
    }
}

fn canonical_floats(array: &ArrayRef) -> ArrayRef {
    let floats: Float64Array = match array.as_primitive_opt::<Float32Type>() {
        Some(narrow) => narrow.unary(|value| canonical_float(value.into())),
        None => array.as_primitive::<Float64Type>().unary(canonical_float),
    };
    Arc::new(floats)
}

pub fn cast(input: &Compiled, from: Type, to: Type) -> Option<Compiled> {
    let shape = input.shape;
    let relabel = |ty| Some(Compiled::new(input.kernel.clone(), Shape { ty, ..shape }));
    if from.array || to.array {
        return None;
    }
    match (from.kind, to.kind) {
        (Kind::Bpchar, Kind::Bpchar) | (Kind::Numeric, Kind::Numeric) if to.modifier < 0 => {
            Some(input.clone())
        }
        (Kind::Bpchar, Kind::Text) if shape.layout == Layout::Text => relabel(to),
        (Kind::Text | Kind::Varchar, Kind::Text | Kind::Varchar) if cast::keeps_value(from, to) => {
            relabel(to)
        }
        (from, kind) if from.is_integer() && kind.is_integer() => {
            result_shape(to, 0, shape.range?).and_then(|_| relabel(to))
        }
        (Kind::Numeric, kind) if kind.is_integer() => {
            let whole = input.round(0, Rounding::Nearest)?;
            Some(whole.affine(1, 0, result_shape(to, 0, whole.shape.range?)?))
        }
        (from, Kind::Numeric) if from.is_number() => match to.precision_scale() {
            None => input.round(0, Rounding::Nearest),
            Some((precision, scale)) => {
                let result = input.round(scale.try_into().ok()?, Rounding::Nearest)?;
                let limits = Range::of_digits(precision.try_into().unwrap_or(u8::MAX));
                limits.covers(result.shape.range?).then_some(result)
            }
        },
        (from, Kind::Float8) if from.is_number() => to_float(input),
        (Kind::Date, Kind::Timestamp) => {
            let days = shape.range.filter(|days| ORDINARY_DAYS.covers(*days))?;
            let factor = MICROS_PER_DAY.into();
            Some(input.affine(
                factor,
                0,
                Shape::integer(to, days.times(Range::point(factor))?),
            ))
        }
        _ => None,
    }
}

/// Dividing two doubles that are exact rounds once, as reading the digits would.
fn to_float(input: &Compiled) -> Option<Compiled> {
    const EXACT: Range = Range::new(-(1 << 53), 1 << 53);
    let divisor = power_of_ten(input.shape.scale().unwrap_or(0))?;
    if !EXACT.covers(input.shape.range?.union(Range::point(divisor))) {
        return None;
    }
    let divisor = divisor as f64;
    let kernel = Kernel::apply(vec![input.kernel.clone()], move |arguments| {
        let input = &arguments.columns[0];
        let values = input.map_integers(|value: i64| value as f64 / divisor);
        Ok(Column::from(
            Arc::new(Float64Array::new(values.into(), input.nulls())) as ArrayRef,
        ))
    });
    Some(Compiled::new(
        kernel,
        Shape::of_type(Type::FLOAT8).with_nulls(input.shape.nullable),
    ))
}
