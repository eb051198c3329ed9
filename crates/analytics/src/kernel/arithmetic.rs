//! Exact arithmetic with no checks, for where the ranges of the operands prove that none is needed.
//!
//! Where they do not, nothing is compiled here, and the checked function in `expr` runs.

use albireo_expr::Builtin;
use albireo_types::column::Layout;
use albireo_types::{Kind, Type};
use arrow::buffer::NullBuffer;

use super::{Compiled, Kernel};
use crate::data::{Chunk, Column, Lane, Range, Shape, power_of_ten};

/// Days from 2000-01-01 that are finite and valid both as dates and as timestamps.
pub const ORDINARY_DAYS: Range = Range::new(-2_400_000, 100_000_000);

/// `value * factor + offset`, in a layout of 64 or 128 bits.
#[derive(Clone, Copy)]
pub struct Affine {
    pub factor: i128,
    pub offset: i128,
    /// The range of the input.
    pub domain: Range,
    layout: Layout,
}

impl Affine {
    pub fn apply(&self, column: &Column) -> Column {
        fn map<T: Lane>(affine: &Affine, column: &Column) -> Column {
            let (factor, offset) = (T::wrap(affine.factor), T::wrap(affine.offset));
            let values = match affine.factor {
                1 => column.map_integers(|value: T| value.add_wrapping(offset)),
                -1 => column.map_integers(|value: T| offset.sub_wrapping(value)),
                _ => {
                    column.map_integers(|value: T| value.mul_wrapping(factor).add_wrapping(offset))
                }
            };
            T::array(values, column.nulls(), affine.layout).into()
        }
        match self.layout {
            Layout::Decimal128 { .. } => map::<i128>(self, column),
            _ => map::<i64>(self, column),
        }
    }
}

impl Compiled {
    /// `self * factor + offset`, which `shape` must hold.
    pub(super) fn affine(&self, factor: i128, offset: i128, shape: Shape) -> Self {
        let shape = shape.with_nulls(self.shape.nullable);
        if (factor, offset, shape.layout) == (1, 0, self.shape.layout) {
            return Self::new(self.kernel.clone(), shape);
        }
        let affine = Affine {
            factor,
            offset,
            domain: self.shape.range.unwrap_or(Range::I64),
            layout: shape.layout,
        };
        Self::new(Kernel::Affine(Box::new(self.kernel.clone()), affine), shape)
    }

    /// Applies `map` to the stored integers, which must fit 64 bits, as must the results.
    pub(super) fn map_narrow(
        &self,
        shape: Shape,
        map: impl Fn(i64) -> i64 + Send + Sync + 'static,
    ) -> Self {
        let kernel = Kernel::apply(vec![self.kernel.clone()], move |arguments| {
            let input = &arguments.columns[0];
            Ok(i64::array(input.map_integers(&map), input.nulls(), shape.layout).into())
        });
        Self::new(kernel, shape.with_nulls(self.shape.nullable))
    }
}

pub fn compile(op: Builtin, arguments: &[Compiled], ty: Type) -> Option<Compiled> {
    let is_exact = |argument: &Compiled| match (argument.shape.range, argument.shape.ty.kind) {
        (Some(range), Kind::Date) => ORDINARY_DAYS.covers(range),
        (Some(_), kind) => kind.is_number(),
        _ => false,
    };
    if !arguments.iter().all(is_exact) {
        return None;
    }
    match (op, arguments) {
        (Builtin::Add, [left, right]) => add(left, right, 1, ty),
        (Builtin::Subtract, [left, right]) => add(left, right, -1, ty),
        (Builtin::Multiply, [left, right]) => multiply(left, right, ty),
        (Builtin::Divide | Builtin::Modulo, [left, right]) if ty.kind.is_integer() => {
            divide(left, right, op == Builtin::Modulo, ty)
        }
        (Builtin::Negate, [input]) => {
            let range = input.shape.range?.times(Range::point(-1))?;
            Some(input.affine(-1, 0, result_shape(ty, scale(input), range)?))
        }
        (Builtin::Abs, [input]) => {
            let range = input.shape.narrow_range()?;
            let shape = result_shape(ty, scale(input), Range::new(0, range.high.max(-range.low)))?;
            (!shape.is_wide()).then(|| input.map_narrow(shape, i64::wrapping_abs))
        }
        _ => None,
    }
}

fn scale(operand: &Compiled) -> u8 {
    operand.shape.scale().unwrap_or(0)
}

/// `None` if some value in the range would overflow the type.
pub fn result_shape(ty: Type, scale: u8, range: Range) -> Option<Shape> {
    let limits = match ty.kind {
        _ if ty.array => return None,
        Kind::Numeric => return Shape::decimal(scale, range),
        Kind::Date => ORDINARY_DAYS,
        kind if kind.is_integer() => Range::of_layout(Layout::of(ty))?,
        _ => return None,
    };
    limits.covers(range).then(|| Shape::integer(ty, range))
}

fn add(left: &Compiled, right: &Compiled, sign: i128, ty: Type) -> Option<Compiled> {
    let common = scale(left).max(scale(right));
    let left_factor = power_of_ten(common - scale(left))?;
    let right_factor = sign * power_of_ten(common - scale(right))?;
    let left_range = left.shape.range?.times(Range::point(left_factor))?;
    let right_range = right.shape.range?.times(Range::point(right_factor))?;
    let shape = result_shape(ty, common, left_range.plus(right_range)?)?;
    if right.as_stored().is_some() {
        return Some(left.affine(left_factor, right_range.low, shape));
    }
    if left.as_stored().is_some() {
        return Some(right.affine(right_factor, left_range.low, shape));
    }
    let operation = match (left_factor, right_factor) {
        (1, 1) => Operation::Add,
        (1, -1) => Operation::Subtract,
        _ => Operation::AddScaled(left_factor, right_factor),
    };
    Some(binary(left, right, operation, shape))
}

fn multiply(left: &Compiled, right: &Compiled, ty: Type) -> Option<Compiled> {
    let range = left.shape.range?.times(right.shape.range?)?;
    let shape = result_shape(ty, scale(left) + scale(right), range)?;
    Some(match (left.as_stored(), right.as_stored()) {
        (_, Some(factor)) => left.affine(factor, 0, shape),
        (Some(factor), _) => right.affine(factor, 0, shape),
        _ => binary(left, right, Operation::Multiply, shape),
    })
}

/// Integer division by a positive constant.
fn divide(left: &Compiled, right: &Compiled, remainder: bool, ty: Type) -> Option<Compiled> {
    let divisor = right.as_stored().filter(|divisor| *divisor > 0)?;
    let Range { low, high } = left.shape.range?;
    let narrow = divisor as i64;
    Some(if remainder {
        let range = Range::new(low.clamp(1 - divisor, 0), high.clamp(0, divisor - 1));
        left.map_narrow(result_shape(ty, 0, range)?, move |value| value % narrow)
    } else {
        let range = Range::new(low / divisor, high / divisor);
        left.map_narrow(result_shape(ty, 0, range)?, move |value| value / narrow)
    })
}

#[derive(Clone, Copy)]
enum Operation {
    Add,
    Subtract,
    Multiply,
    AddScaled(i128, i128),
}

fn binary(left: &Compiled, right: &Compiled, operation: Operation, shape: Shape) -> Compiled {
    fn run<T: Lane>(arguments: &Chunk, operation: Operation, layout: Layout) -> Column {
        let (left, right) = (&arguments.columns[0], &arguments.columns[1]);
        let (left_values, right_values) = (left.integers::<T>(), right.integers::<T>());
        let pairs = left_values.iter().zip(right_values.iter());
        let values = match operation {
            Operation::Add => pairs.map(|(a, b)| a.add_wrapping(*b)).collect(),
            Operation::Subtract => pairs.map(|(a, b)| a.sub_wrapping(*b)).collect(),
            Operation::Multiply => pairs.map(|(a, b)| a.mul_wrapping(*b)).collect(),
            Operation::AddScaled(x, y) => {
                let (x, y) = (T::wrap(x), T::wrap(y));
                pairs
                    .map(|(a, b)| a.mul_wrapping(x).add_wrapping(b.mul_wrapping(y)))
                    .collect()
            }
        };
        let nulls = NullBuffer::union(left.nulls().as_ref(), right.nulls().as_ref());
        T::array(values, nulls, layout).into()
    }
    let run = if shape.is_wide() {
        run::<i128>
    } else {
        run::<i64>
    };
    let kernel = Kernel::apply(
        vec![left.kernel.clone(), right.kernel.clone()],
        move |arguments| Ok(run(arguments, operation, shape.layout)),
    );
    Compiled::new(
        kernel,
        shape.with_nulls(left.shape.nullable || right.shape.nullable),
    )
}
