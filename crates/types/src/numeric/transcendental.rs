//! Roots, logarithms and powers.
//!
//! Each function first estimates the size of its result, as PostgreSQL does, because that decides
//! the scale that users see. It then works in binary fixed point with guard bits, and rounds once.

use std::f64::consts::{LN_10, LOG2_10, LOG10_E};

use num_bigint::BigInt;
use num_integer::Integer;
use num_traits::{One, Signed, Zero};

use super::arithmetic::{MAX_RESULT_SCALE, result_scale};
use super::decimal::{Decimal, Rounding, power_of_ten};
use super::{MAX_INTEGER_DIGITS, MAX_SCALE, Numeric, overflow};
use crate::{Error, Result, SqlState};

/// `exp` overflows above this argument, and is zero below its negative.
const MAX_EXP_ARGUMENT: f64 = 6000.0;
const GUARD_DIGITS: i64 = 12;
const GUARD_BITS: u64 = 96;

impl Numeric {
    pub fn sqrt(&self) -> Result<Self> {
        let (weight, _) = self.leading_group();
        self.sqrt_to_scale(result_scale(weight * 2 + 1, self.scale()) as u32)
    }

    pub fn sqrt_to_scale(&self, scale: u32) -> Result<Self> {
        if self.is_negative() {
            return Err(invalid_power(
                "cannot take square root of a negative number",
            ));
        }
        let Some(decimal) = self.decimal() else {
            return Ok(self.clone());
        };
        let scale = MAX_SCALE.min(scale.into());
        let square = decimal.rescale(2 * (scale + 1), Rounding::TowardZero);
        Self::from_decimal(Decimal::new(square.mantissa.sqrt(), scale + 1).round(scale))
    }

    pub fn exp(&self) -> Result<Self> {
        let Some(decimal) = self.decimal() else {
            return Ok(if self.is_negative() {
                Self::ZERO
            } else {
                self.clone()
            });
        };
        let magnitude = (decimal.to_f64() * LOG10_E) as i32;
        Self::from_decimal(exp(&decimal, result_scale(magnitude.into(), self.scale()))?)
    }

    pub fn ln(&self) -> Result<Self> {
        self.check_logarithm()?;
        let Some(decimal) = self.decimal() else {
            return Ok(self.clone());
        };
        Self::from_decimal(ln(
            &decimal,
            result_scale(ln_magnitude(&decimal), self.scale()),
        ))
    }

    pub fn log10(&self) -> Result<Self> {
        self.log(&Self::from(10))
    }

    /// The logarithm of `self` to `base`.
    pub fn log(&self, base: &Self) -> Result<Self> {
        if self.is_nan() || base.is_nan() {
            return Ok(Self::NAN);
        }
        base.check_logarithm()?;
        self.check_logarithm()?;
        let at_least = self.scale().max(base.scale());
        let (number, base) = match (self.decimal(), base.decimal()) {
            (Some(number), Some(base)) => (number, base),
            (Some(_), None) => return Ok(Self::ZERO),
            (None, Some(_)) => return Ok(Self::INFINITY),
            (None, None) => return Ok(Self::NAN),
        };
        let (number_magnitude, base_magnitude) = (ln_magnitude(&number), ln_magnitude(&base));
        let magnitude = number_magnitude - base_magnitude;
        let scale = result_scale(magnitude, at_least);
        let digits = (scale + magnitude).max(0) + GUARD_DIGITS;
        let divisor = ln(&base, digits - base_magnitude);
        if divisor.mantissa.is_zero() {
            return Err(Error::division_by_zero());
        }
        let dividend = ln(&number, digits - number_magnitude);
        Self::from_decimal(dividend.divide(&divisor, scale, Rounding::HalfAwayFromZero))
    }

    fn check_logarithm(&self) -> Result<()> {
        let message = match self {
            _ if self.is_negative() => "cannot take logarithm of a negative number",
            _ if self.is_zero() => "cannot take logarithm of zero",
            _ => return Ok(()),
        };
        Err(Error::new(
            SqlState::INVALID_ARGUMENT_FOR_LOGARITHM,
            message,
        ))
    }

    pub fn pow(&self, exponent: &Self) -> Result<Self> {
        if self.is_nan() || exponent.is_nan() {
            let is_one = exponent.is_zero() || *self == Self::ONE;
            return Ok(if is_one { Self::ONE } else { Self::NAN });
        }
        if self.is_zero() && exponent.is_negative() {
            return Err(invalid_power(
                "zero raised to a negative power is undefined",
            ));
        }
        if self.is_negative() && !exponent.is_integer() {
            return Err(invalid_power(
                "a negative number raised to a non-integer power yields a complex result",
            ));
        }
        let magnitude = self.abs().pow_of_nonnegative(exponent)?;
        let odd = |power: Decimal| power.round(0).mantissa.is_odd();
        let negative = self.is_negative() && exponent.decimal().is_some_and(odd);
        Ok(if negative { -magnitude } else { magnitude })
    }

    fn pow_of_nonnegative(&self, exponent: &Self) -> Result<Self> {
        let (Some(base), Some(power)) = (self.decimal(), exponent.decimal()) else {
            return Ok(if *self == Self::ONE || exponent.is_zero() {
                Self::ONE
            } else if (*self > Self::ONE) != exponent.is_negative() {
                Self::INFINITY
            } else {
                Self::ZERO
            });
        };
        let at_least = self.scale().max(exponent.scale());
        let small_integer = exponent
            .to_scaled(0)
            .and_then(|power| power.try_into().ok());
        Self::from_decimal(match small_integer {
            Some(power) => integer_power(&base, power, at_least)?,
            None if self.is_zero() => Decimal::new(0, result_scale(0, 0)),
            None => real_power(&base, &power, at_least)?,
        })
    }
}

fn invalid_power(message: &str) -> Error {
    Error::new(SqlState::INVALID_ARGUMENT_FOR_POWER_FUNCTION, message)
}

fn integer_power(base: &Decimal, exponent: i32, at_least: u32) -> Result<Decimal> {
    let magnitude = if base.mantissa.is_zero() {
        0.0
    } else {
        f64::from(exponent) * base.log10()
    };
    if magnitude > MAX_INTEGER_DIGITS as f64 {
        return Err(overflow());
    }
    if magnitude + 1.0 < -MAX_RESULT_SCALE as f64 {
        return Ok(Decimal::new(0, MAX_RESULT_SCALE));
    }
    let scale = result_scale(magnitude as i64, at_least);
    // Squaring doubles the relative error, so it can cost as many digits as the exponent has.
    let digits = (scale + magnitude as i64).max(0) + 2 * GUARD_DIGITS;
    let mut product = Decimal::new(1, 0);
    for bit in (0..u32::BITS - exponent.unsigned_abs().leading_zeros()).rev() {
        product = product.multiply(&product).limit_digits(digits);
        if exponent.unsigned_abs() >> bit & 1 == 1 {
            product = product.multiply(base).limit_digits(digits);
        }
    }
    Ok(if exponent < 0 {
        Decimal::new(1, 0).divide(&product, scale, Rounding::HalfAwayFromZero)
    } else {
        product.round(scale)
    })
}

/// `exp(exponent * ln(base))`.
fn real_power(base: &Decimal, exponent: &Decimal, at_least: u32) -> Result<Decimal> {
    let base_magnitude = ln_magnitude(base);
    let logarithm = |digits: i64| ln(base, digits - base_magnitude).multiply(exponent);
    let estimate = logarithm(GUARD_DIGITS).to_f64();
    if estimate > MAX_EXP_ARGUMENT {
        return Err(overflow());
    }
    if estimate < -MAX_EXP_ARGUMENT {
        return Ok(Decimal::new(0, MAX_RESULT_SCALE));
    }
    let magnitude = (estimate * LOG10_E) as i64;
    let scale = result_scale(magnitude, at_least);
    exp(
        &logarithm((scale + magnitude).max(0) + 2 * GUARD_DIGITS),
        scale,
    )
}

/// Roughly the power of ten of the first digit of `ln(number)`.
fn ln_magnitude(number: &Decimal) -> i64 {
    let (mantissa, one, scale) = number.align(&Decimal::new(1, 0));
    let distance = Decimal::new((mantissa - one).abs(), scale);
    if distance.mantissa.is_zero() {
        0
    } else if distance.compare(&Decimal::new(1, 1)).is_le() {
        distance.mantissa.to_string().len() as i64 - 1 - scale
    } else {
        (number.log10() * LN_10).abs().log10() as i64
    }
}

fn bits_for(digits: i64) -> u64 {
    (digits.max(0) as f64 * LOG2_10) as u64 + GUARD_BITS
}

fn from_fixed_point(value: BigInt, bits: u64, scale: i64) -> Decimal {
    let one = Decimal::new(BigInt::one() << bits, 0);
    Decimal::new(value, 0).divide(&one, scale, Rounding::HalfAwayFromZero)
}

/// Takes square roots until the positive `number` is close to 1, then sums the series of
/// `2 * atanh((x - 1) / (x + 1))`.
fn ln(number: &Decimal, scale: i64) -> Decimal {
    let closeness = 4 + bits_for(scale).isqrt() / 8;
    let bits = bits_for(scale) + closeness;
    let one = BigInt::one() << bits;
    let (numerator, denominator, _) = number.align(&Decimal::new(1, 0));
    let below_one = numerator < denominator;
    let mut x = if below_one {
        (denominator << bits) / numerator
    } else {
        (numerator << bits) / denominator
    };
    let mut roots = 0u32;
    while (&x - &one).bits() > bits - closeness {
        x = (x << bits).sqrt();
        roots += 1;
    }
    let mut power = ((&x - &one) << bits) / (x + one);
    let square = (&power * &power) >> bits;
    let mut sum = BigInt::ZERO;
    let mut divisor = 1u32;
    while !power.is_zero() {
        sum += &power / divisor;
        power = (power * &square) >> bits;
        divisor += 2;
    }
    let sum = sum << (roots + 1);
    from_fixed_point(if below_one { -sum } else { sum }, bits, scale)
}

/// Sums Taylor's series for a small fraction of `number`, then squares the way back.
fn exp(number: &Decimal, scale: i64) -> Result<Decimal> {
    /// Brings the largest argument below 1/256.
    const HALVINGS: u64 = 21;
    let estimate = number.to_f64();
    if estimate >= MAX_EXP_ARGUMENT {
        return Err(overflow());
    }
    if estimate <= -MAX_EXP_ARGUMENT {
        return Ok(Decimal::new(0, scale));
    }
    let bits = bits_for(scale + (estimate.max(0.0) * LOG10_E) as i64) + HALVINGS;
    let number = number.round(number.scale.max(0));
    let x = (number.mantissa << (bits - HALVINGS)) / power_of_ten(number.scale);
    let mut term = BigInt::one() << bits;
    let mut sum = BigInt::ZERO;
    let mut index = 0u32;
    while !term.is_zero() {
        sum += &term;
        index += 1;
        term = ((term * &x) >> bits) / index;
    }
    for _ in 0..HALVINGS {
        sum = (&sum * &sum) >> bits;
    }
    Ok(from_fixed_point(sum, bits, scale))
}
