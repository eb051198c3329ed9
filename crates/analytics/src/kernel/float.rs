//! Arithmetic on doubles. A chunk with any doubtful result is done again by the checked function.

use std::sync::Arc;

use albireo_expr::Builtin;
use albireo_types::Result;
use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::Float64Type;

use super::{ChunkFunction, Kernel};
use crate::data::Chunk;

/// The fast loop for an operator on two doubles.
pub fn attempt(op: Builtin) -> Option<ChunkFunction<Option<ArrayRef>>> {
    Some(match op {
        Builtin::Add => Arc::new(|operands| run(operands, |a, b| a + b, |_, _| true)),
        Builtin::Subtract => Arc::new(|operands| run(operands, |a, b| a - b, |_, _| true)),
        Builtin::Multiply => {
            Arc::new(|operands| run(operands, |a, b| a * b, |a, b| (a == 0.0) | (b == 0.0)))
        }
        Builtin::Divide => Arc::new(|operands| run(operands, |a, b| a / b, |a, _| a == 0.0)),
        _ => return None,
    })
}

/// A result that is not finite may be an error, and so may a zero that the operands do not explain.
fn run(
    operands: &Chunk,
    operation: impl Fn(f64, f64) -> f64,
    explains_zero: impl Fn(f64, f64) -> bool,
) -> Result<Option<ArrayRef>> {
    let (left, right) = (operands.columns[0].flat()?, operands.columns[1].flat()?);
    let [lefts, rights] = [&left, &right].map(|array| array.as_primitive::<Float64Type>().values());
    let pairs = || lefts.iter().copied().zip(rights.iter().copied());
    let results: Vec<f64> = pairs().map(|(a, b)| operation(a, b)).collect();
    let is_sound = pairs().zip(&results).fold(true, |sound, ((a, b), result)| {
        sound & result.is_finite() & ((*result != 0.0) | explains_zero(a, b))
    });
    let nulls = NullBuffer::union(left.nulls(), right.nulls());
    Ok(is_sound.then(|| Arc::new(Float64Array::new(results.into(), nulls)) as ArrayRef))
}

/// Tries `fast` on the operands, and then `checked`.
pub fn with_fallback(
    operands: Vec<Kernel>,
    fast: ChunkFunction<Option<ArrayRef>>,
    checked: Kernel,
) -> Kernel {
    Kernel::apply(operands, move |operands| match fast(operands)? {
        Some(results) => Ok(results.into()),
        None => checked.clone().evaluate(operands),
    })
}
