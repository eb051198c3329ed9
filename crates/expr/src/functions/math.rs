//! Rounding, roots, powers, logarithms, trigonometry and random numbers.

use std::f64::consts::{LN_2, PI};

use albireo_types::{Error, Numeric, Result, SqlState};

use super::arithmetic::check_float;
use super::invalid_parameter;
use crate::Builtin;
use crate::registry::Registry;
use crate::registry::native::{Float8, Int4, Int8};

const RADIANS_PER_DEGREE: f64 = PI / 180.0;

pub fn register(registry: &mut Registry) {
    rounding(registry);
    powers(registry);
    trigonometry(registry);

    registry.add::<(Float8, Float8, Float8, Int4), Result<Int4>>(
        "width_bucket",
        |_, (operand, first, last, count)| float_bucket(operand, first, last, count),
    );
    registry.add::<(Numeric, Numeric, Numeric, Int4), Result<Int4>>(
        "width_bucket",
        |_, (operand, first, last, count)| numeric_bucket(operand, first, last, count),
    );

    registry
        .add::<(), Float8>("random", |_, ()| rand::random())
        .volatile();
    registry
        .add::<(Int8, Int8), Result<Int8>>("random", |_, (low, high)| random_between(low, high))
        .volatile();
    registry
        .add::<(Int4, Int4), Result<Int4>>("random", |_, (low, high)| {
            random_between(low.into(), high.into()).map(|number| number as i32)
        })
        .volatile();
}

fn rounding(registry: &mut Registry) {
    type Checked = Result<Numeric>;
    registry
        .add::<Float8, Float8>("round", |_, x| x.round_ties_even())
        .op(Builtin::Round);
    registry
        .add::<Numeric, Checked>("round", |_, x| x.round(0))
        .op(Builtin::Round);
    registry
        .add::<(Numeric, Int4), Checked>("round", |_, (x, scale)| x.round(scale))
        .op(Builtin::Round);
    registry.add::<Float8, Float8>("trunc", |_, x| x.trunc());
    registry.add::<Numeric, Checked>("trunc", |_, x| x.trunc(0));
    registry.add::<(Numeric, Int4), Checked>("trunc", |_, (x, scale)| x.trunc(scale));
    for name in ["ceil", "ceiling"] {
        registry.add::<Float8, Float8>(name, |_, x| x.ceil());
        registry.add::<Numeric, Checked>(name, |_, x| x.ceil());
    }
    registry.add::<Float8, Float8>("floor", |_, x| x.floor());
    registry.add::<Numeric, Checked>("floor", |_, x| x.floor());
    registry.add::<Float8, Float8>("sign", |_, x| {
        f64::from(i8::from(x > 0.0) - i8::from(x < 0.0))
    });
    registry.add::<Numeric, Numeric>("sign", |_, x| x.signum());
    registry.add::<Numeric, Option<Int4>>("scale", |_, x| x.is_finite().then(|| x.scale() as i32));
    registry.add::<Numeric, Option<Int4>>("min_scale", |_, x| {
        x.is_finite().then(|| x.min_scale() as i32)
    });
    registry.add::<Numeric, Numeric>("trim_scale", |_, x| x.trim_scale());
}

fn powers(registry: &mut Registry) {
    type Checked = Result<Numeric>;
    for name in ["sqrt", "|/"] {
        registry.add::<Float8, Result<Float8>>(name, |_, x| {
            if x < 0.0 {
                return Err(bad_power("cannot take square root of a negative number"));
            }
            Ok(x.sqrt())
        });
    }
    registry.add::<Numeric, Checked>("sqrt", |_, x| x.sqrt());
    for name in ["cbrt", "||/"] {
        registry.add::<Float8, Float8>(name, |_, x| x.cbrt());
    }
    for name in ["^", "power", "pow"] {
        registry.add::<(Float8, Float8), Result<Float8>>(name, |_, (x, y)| power(x, y));
        registry.add::<(Numeric, Numeric), Checked>(name, |_, (x, y)| x.pow(y));
    }
    registry.add::<Float8, Result<Float8>>("exp", |_, x| {
        check_float(x.exp(), x.is_infinite(), x.is_infinite())
    });
    registry.add::<Numeric, Checked>("exp", |_, x| x.exp());
    registry.add::<Float8, Result<Float8>>("ln", |_, x| Ok(positive(x)?.ln()));
    registry.add::<Numeric, Checked>("ln", |_, x| x.ln());
    for name in ["log", "log10"] {
        registry.add::<Float8, Result<Float8>>(name, |_, x| Ok(positive(x)?.log10()));
        registry.add::<Numeric, Checked>(name, |_, x| x.log10());
    }
    registry.add::<(Numeric, Numeric), Checked>("log", |_, (base, x)| x.log(base));
    registry.add::<Int8, Checked>("factorial", |_, n| Numeric::factorial(n));
}

fn trigonometry(registry: &mut Registry) {
    type Checked = Result<Float8>;
    registry.add::<(), Float8>("pi", |_, ()| PI);
    registry.add::<Float8, Checked>("degrees", |_, x| {
        check_float(x / RADIANS_PER_DEGREE, x.is_infinite(), x == 0.0)
    });
    registry.add::<Float8, Checked>("radians", |_, x| {
        check_float(x * RADIANS_PER_DEGREE, x.is_infinite(), x == 0.0)
    });
    registry.add::<Float8, Checked>("sin", |_, x| in_domain(x, x.sin()));
    registry.add::<Float8, Checked>("cos", |_, x| in_domain(x, x.cos()));
    registry.add::<Float8, Checked>("tan", |_, x| in_domain(x, x.tan()));
    registry.add::<Float8, Checked>("cot", |_, x| in_domain(x, x.tan().recip()));
    registry.add::<Float8, Checked>("asin", |_, x| in_domain(x, x.asin()));
    registry.add::<Float8, Checked>("acos", |_, x| in_domain(x, x.acos()));
    registry.add::<Float8, Float8>("atan", |_, x| x.atan());
    registry.add::<(Float8, Float8), Float8>("atan2", |_, (y, x)| y.atan2(x));
    registry.add::<Float8, Float8>("sinh", |_, x| x.sinh());
    registry.add::<Float8, Float8>("cosh", |_, x| x.cosh());
    registry.add::<Float8, Float8>("tanh", |_, x| x.tanh());
    registry.add::<Float8, Float8>("asinh", |_, x| {
        inverse_hyperbolic(x.abs(), f64::asinh).copysign(x)
    });
    registry.add::<Float8, Checked>("acosh", |_, x| {
        in_domain(x, inverse_hyperbolic(x, f64::acosh))
    });
    registry.add::<Float8, Checked>("atanh", |_, x| in_domain(x, x.atanh()));
}

/// The standard library's formulas overflow for the largest numbers, where both equal ln(2x).
fn inverse_hyperbolic(x: f64, function: fn(f64) -> f64) -> f64 {
    if x > 1e100 {
        x.ln() + LN_2
    } else {
        function(x)
    }
}

fn in_domain(input: f64, result: f64) -> Result<f64> {
    if result.is_nan() && !input.is_nan() {
        let message = "input is out of range";
        return Err(Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
    }
    Ok(result)
}

fn bad_power(message: &str) -> Error {
    Error::new(SqlState::INVALID_ARGUMENT_FOR_POWER_FUNCTION, message)
}

fn power(base: f64, exponent: f64) -> Result<f64> {
    if base.is_nan() || exponent.is_nan() {
        return Ok(base.powf(exponent));
    }
    if base == 0.0 && exponent < 0.0 {
        return Err(bad_power("zero raised to a negative power is undefined"));
    }
    if base < 0.0 && exponent.floor() != exponent {
        return Err(bad_power(
            "a negative number raised to a non-integer power yields a complex result",
        ));
    }
    let infinite = base.is_infinite() || exponent.is_infinite();
    check_float(base.powf(exponent), infinite, infinite || base == 0.0)
}

fn positive(number: f64) -> Result<f64> {
    let what = match number {
        0.0 => "zero",
        ..0.0 => "a negative number",
        _ => return Ok(number),
    };
    let message = format!("cannot take logarithm of {what}");
    Err(Error::new(
        SqlState::INVALID_ARGUMENT_FOR_LOGARITHM,
        message,
    ))
}

fn random_between(low: i64, high: i64) -> Result<i64> {
    if low > high {
        return Err(invalid_parameter(
            "lower bound must be less than or equal to upper bound",
        ));
    }
    Ok(rand::random_range(low..=high))
}

/// Handles bad arguments and operands outside the bounds. `inside` counts from zero.
fn bucket<T: PartialOrd>(
    [operand, first, last]: [T; 3],
    count: i32,
    has_nan: bool,
    finite_bounds: bool,
    inside: impl FnOnce() -> Result<i64>,
) -> Result<i32> {
    let problem = match () {
        _ if count <= 0 => "count must be greater than zero",
        _ if has_nan => "operand, lower bound, and upper bound cannot be NaN",
        _ if !finite_bounds => "lower and upper bounds must be finite",
        _ if first == last => "lower bound cannot equal upper bound",
        _ => {
            let (before, after) = if first < last {
                (operand < first, operand >= last)
            } else {
                (operand > first, operand <= last)
            };
            return match (before, after) {
                (true, _) => Ok(0),
                (_, true) => count
                    .checked_add(1)
                    .ok_or_else(|| Error::out_of_range("integer")),
                _ => Ok(inside()?.min(i64::from(count) - 1) as i32 + 1),
            };
        }
    };
    let state = SqlState::INVALID_ARGUMENT_FOR_WIDTH_BUCKET_FUNCTION;
    Err(Error::new(state, problem))
}

fn float_bucket(operand: f64, first: f64, last: f64, count: i32) -> Result<i32> {
    let values = [operand, first, last];
    let has_nan = values.iter().any(|value| value.is_nan());
    let finite_bounds = first.is_finite() && last.is_finite();
    bucket(values, count, has_nan, finite_bounds, || {
        // Halving keeps the widest ranges finite.
        let factor = if (last - first).is_finite() { 1.0 } else { 0.5 };
        let share = (operand * factor - first * factor) / (last * factor - first * factor);
        Ok((f64::from(count) * share) as i64)
    })
}

fn numeric_bucket(operand: &Numeric, first: &Numeric, last: &Numeric, count: i32) -> Result<i32> {
    let values = [operand, first, last];
    let has_nan = values.iter().any(|value| value.is_nan());
    let finite_bounds = first.is_finite() && last.is_finite();
    bucket(values, count, has_nan, finite_bounds, || {
        let scaled = operand.checked_sub(first)?.checked_mul(&count.into())?;
        scaled.div_trunc(&last.checked_sub(first)?)?.to_i64()
    })
}
