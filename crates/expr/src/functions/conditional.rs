//! Functions that choose among their arguments, or count them.

use albireo_types::{Type, Value};

use crate::registry::Parameter::{Any, Compatible, Exact};
use crate::registry::Registry;
use crate::{Builtin, cast};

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
    // Where the comparison converts the first argument, but the result keeps its type.
    let times = [Exact(Type::DATE), Exact(Type::TIMESTAMPTZ)];
    registry
        .add_untyped("nullif", &times, times[0], |call, values| {
            let (from, to) = (call.argument_type(0), call.argument_type(1).unmodified());
            let compared = cast::apply(values[0].clone(), from, to, false, call.environment)?;
            Ok(if &compared == values[1] {
                Value::Null
            } else {
                values[0].clone()
            })
        })
        .stable();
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
