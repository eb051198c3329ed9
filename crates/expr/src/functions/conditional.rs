//! Functions that choose among their arguments, or count them.

use albireo_types::{Type, Value};

use crate::Builtin;
use crate::registry::Parameter::{Any, Compatible, Exact};
use crate::registry::Registry;

pub fn register(registry: &mut Registry) {
    registry
        .add_untyped("nullif", &[Compatible; 2], Compatible, |_, values| {
            Ok(if values[0] == values[1] {
                Value::Null
            } else {
                values[0].clone()
            })
        })
        .op(Builtin::NullIf)
        .infallible();
    // Among equal values, such as 1.0 and 1.00, the first wins.
    registry
        .add_untyped("greatest", &[Compatible], Compatible, |_, values| {
            Ok(present(values).rev().max().cloned().unwrap_or_default())
        })
        .op(Builtin::Greatest)
        .variadic()
        .infallible();
    registry
        .add_untyped("least", &[Compatible], Compatible, |_, values| {
            Ok(present(values).min().cloned().unwrap_or_default())
        })
        .op(Builtin::Least)
        .variadic()
        .infallible();
    registry
        .add_untyped("num_nonnulls", &[Any], Exact(Type::INT4), |_, values| {
            Ok(Value::Int(present(values).count() as i64))
        })
        .variadic()
        .infallible();
    registry
        .add_untyped("num_nulls", &[Any], Exact(Type::INT4), |_, values| {
            Ok(Value::Int((values.len() - present(values).count()) as i64))
        })
        .variadic()
        .infallible();
}

fn present<'a>(values: &[&'a Value]) -> impl DoubleEndedIterator<Item = &'a Value> {
    values.iter().copied().filter(|value| !value.is_null())
}
