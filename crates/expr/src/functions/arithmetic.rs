//! The arithmetic and bitwise operators on numbers. Overflow is always an error.

use albireo_types::{Error, Numeric, Result, SqlState};

use crate::Builtin::{Abs, Add, Divide, Modulo, Multiply, Negate, Subtract};
use crate::registry::Registry;
use crate::registry::native::{Float4, Float8, Int2, Int4, Int8};

/// Refuses an infinity or a zero that the operands do not account for.
#[inline]
pub fn check_float(result: f64, may_be_infinite: bool, may_be_zero: bool) -> Result<f64> {
    if result.is_infinite() && !may_be_infinite {
        Err(float_out_of_range("overflow"))
    } else if result == 0.0 && !may_be_zero {
        Err(float_out_of_range("underflow"))
    } else {
        Ok(result)
    }
}

#[cold]
pub fn float_out_of_range(direction: &str) -> Error {
    let message = format!("value out of range: {direction}");
    Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
}

fn gcd(mut left: u128, mut right: u128) -> u128 {
    while right != 0 {
        (left, right) = (right, left % right);
    }
    left
}

macro_rules! integers {
    ($registry:ident, $int:ident, $name:literal) => {{
        type Pair = ($int, $int);
        #[inline]
        fn fit(result: Option<$int>) -> Result<$int> {
            result.ok_or_else(|| Error::out_of_range($name))
        }
        #[inline]
        fn nonzero(divisor: $int) -> Result<$int> {
            match divisor {
                0 => Err(Error::division_by_zero()),
                _ => Ok(divisor),
            }
        }
        fn magnitude(number: $int) -> u128 {
            number.unsigned_abs().into()
        }

        $registry
            .add::<Pair, Result<$int>>("+", |_, (a, b)| fit(a.checked_add(b)))
            .op(Add);
        $registry
            .add::<Pair, Result<$int>>("-", |_, (a, b)| fit(a.checked_sub(b)))
            .op(Subtract);
        $registry
            .add::<Pair, Result<$int>>("*", |_, (a, b)| fit(a.checked_mul(b)))
            .op(Multiply);
        $registry
            .add::<Pair, Result<$int>>("/", |_, (a, b)| fit(a.checked_div(nonzero(b)?)))
            .op(Divide);
        for name in ["%", "mod"] {
            $registry
                .add::<Pair, Result<$int>>(name, |_, (a, b)| Ok(a.wrapping_rem(nonzero(b)?)))
                .op(Modulo);
        }
        $registry
            .add::<$int, Result<$int>>("-", |_, a| fit(a.checked_neg()))
            .op(Negate);
        for name in ["@", "abs"] {
            $registry
                .add::<$int, Result<$int>>(name, |_, a| fit(a.checked_abs()))
                .op(Abs);
        }
        $registry.add::<$int, $int>("+", |_, a| a);
        $registry.add::<$int, $int>("~", |_, a| !a);
        $registry.add::<Pair, $int>("&", |_, (a, b)| a & b);
        $registry.add::<Pair, $int>("|", |_, (a, b)| a | b);
        $registry.add::<Pair, $int>("#", |_, (a, b)| a ^ b);
        if $int::BITS > 16 {
            $registry.add::<($int, Int4), $int>("<<", |_, (a, b)| a.wrapping_shl(b as u32));
            $registry.add::<($int, Int4), $int>(">>", |_, (a, b)| a.wrapping_shr(b as u32));
            $registry.add::<Pair, Result<$int>>("gcd", |_, (a, b)| {
                fit(gcd(magnitude(a), magnitude(b)).try_into().ok())
            });
            $registry.add::<Pair, Result<$int>>("lcm", |_, (a, b)| {
                let (a, b) = (magnitude(a), magnitude(b));
                fit((a * b / gcd(a, b).max(1)).try_into().ok())
            });
        }
    }};
}

macro_rules! floats {
    ($registry:ident, $float:ident) => {{
        type Pair = ($float, $float);
        #[inline]
        fn fit(result: $float, operands: Pair, may_be_zero: bool) -> Result<$float> {
            let may_be_infinite = operands.0.is_infinite() || operands.1.is_infinite();
            check_float(result.into(), may_be_infinite, may_be_zero).map(|_| result)
        }

        $registry
            .add::<Pair, Result<$float>>("+", |_, (a, b)| fit(a + b, (a, b), true))
            .op(Add);
        $registry
            .add::<Pair, Result<$float>>("-", |_, (a, b)| fit(a - b, (a, b), true))
            .op(Subtract);
        $registry
            .add::<Pair, Result<$float>>("*", |_, (a, b)| fit(a * b, (a, b), a == 0.0 || b == 0.0))
            .op(Multiply);
        $registry
            .add::<Pair, Result<$float>>("/", |_, (a, b)| {
                if b == 0.0 && !a.is_nan() {
                    return Err(Error::division_by_zero());
                }
                fit(a / b, (a, b), a == 0.0 || b.is_infinite())
            })
            .op(Divide);
        $registry.add::<$float, $float>("-", |_, a| -a).op(Negate);
        $registry.add::<$float, $float>("+", |_, a| a);
        for name in ["@", "abs"] {
            $registry
                .add::<$float, $float>(name, |_, a| a.abs())
                .op(Abs);
        }
    }};
}

pub fn register(registry: &mut Registry) {
    integers!(registry, Int2, "smallint");
    integers!(registry, Int4, "integer");
    integers!(registry, Int8, "bigint");
    // A `smallint` is shifted as an `integer`, and then cut.
    registry
        .add::<(Int2, Int4), Int2>("<<", |_, (a, b)| i32::from(a).wrapping_shl(b as u32) as i16);
    registry
        .add::<(Int2, Int4), Int2>(">>", |_, (a, b)| i32::from(a).wrapping_shr(b as u32) as i16);
    floats!(registry, Float4);
    floats!(registry, Float8);
    numerics(registry);
}

fn numerics(registry: &mut Registry) {
    type Pair = (Numeric, Numeric);
    type Checked = Result<Numeric>;
    registry
        .add::<Pair, Checked>("+", |_, (a, b)| a.checked_add(b))
        .op(Add);
    registry
        .add::<Pair, Checked>("-", |_, (a, b)| a.checked_sub(b))
        .op(Subtract);
    registry
        .add::<Pair, Checked>("*", |_, (a, b)| a.checked_mul(b))
        .op(Multiply);
    registry
        .add::<Pair, Checked>("/", |_, (a, b)| a.checked_div(b))
        .op(Divide);
    for name in ["%", "mod"] {
        registry
            .add::<Pair, Checked>(name, |_, (a, b)| a.checked_rem(b))
            .op(Modulo);
    }
    registry.add::<Numeric, Numeric>("-", |_, a| -a).op(Negate);
    registry.add::<Numeric, Numeric>("+", |_, a| a.clone());
    for name in ["@", "abs"] {
        registry
            .add::<Numeric, Numeric>(name, |_, a| a.abs())
            .op(Abs);
    }
    registry.add::<Pair, Checked>("div", |_, (a, b)| a.div_trunc(b));
    registry.add::<Pair, Checked>("gcd", |_, (a, b)| a.gcd(b));
    registry.add::<Pair, Checked>("lcm", |_, (a, b)| a.lcm(b));
}
