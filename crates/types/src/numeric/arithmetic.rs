//! The four operations and rounding, with PostgreSQL's rules for the scale of a result.

use num_bigint::BigInt;
use num_integer::Integer;

use super::decimal::{Decimal, Rounding};
use super::{
    MAX_INTEGER_DIGITS, MAX_SCALE, Numeric, POWERS_OF_TEN, multiply, overflow, shift_left,
};
use crate::{Error, Result, SqlState};

/// An inexact result gets about this many significant digits...
const SIGNIFICANT_DIGITS: i64 = 16;
/// ...but no more than this many after the point.
pub(super) const MAX_RESULT_SCALE: i64 = 1000;

/// The scale of an inexact result of about `10^magnitude`, from operands of scale `at_least`.
pub(super) fn result_scale(magnitude: i64, at_least: u32) -> i64 {
    (SIGNIFICANT_DIGITS - magnitude)
        .max(at_least.into())
        .min(MAX_RESULT_SCALE)
}

impl Numeric {
    #[inline]
    pub fn checked_add(&self, other: &Self) -> Result<Self> {
        match self.align(other) {
            Some((left, right, scale)) => Ok(Self::from_scaled(left + right, scale)),
            None => self.add_slowly(other),
        }
    }

    #[inline]
    pub fn checked_sub(&self, other: &Self) -> Result<Self> {
        match self.align(other) {
            Some((left, right, scale)) => Ok(Self::from_scaled(left - right, scale)),
            None => self.add_slowly(&-other),
        }
    }

    fn add_slowly(&self, other: &Self) -> Result<Self> {
        match (self.decimal(), other.decimal()) {
            (Some(left), Some(right)) => {
                let (left, right, scale) = left.align(&right);
                Self::from_decimal(Decimal::new(left + right, scale))
            }
            (Some(_), None) => Ok(other.clone()),
            (None, None) if self != other => Ok(Self::NAN),
            (None, _) => Ok(self.clone()),
        }
    }

    #[inline]
    pub fn checked_mul(&self, other: &Self) -> Result<Self> {
        if let (Some(left), Some(right)) = (self.as_inline(), other.as_inline())
            && let Some(product) = multiply(left.0, right.0)
        {
            return Ok(Self::from_scaled(product, left.1 + right.1));
        }
        self.multiply_slowly(other)
    }

    fn multiply_slowly(&self, other: &Self) -> Result<Self> {
        if let (Some(left), Some(right)) = (self.decimal(), other.decimal()) {
            return Self::from_decimal(left.multiply(&right).limit_scale(MAX_SCALE));
        }
        if self.is_nan() || other.is_nan() || self.is_zero() || other.is_zero() {
            return Ok(Self::NAN);
        }
        Ok(Self::infinity(self.is_negative() != other.is_negative()))
    }

    pub fn checked_div(&self, divisor: &Self) -> Result<Self> {
        let (weight, first) = self.leading_group();
        let (divisor_weight, divisor_first) = divisor.leading_group();
        let quotient_weight = weight - divisor_weight - i64::from(first <= divisor_first);
        let scale = result_scale(quotient_weight * 4, self.scale().max(divisor.scale()));
        self.divide(divisor, scale, Rounding::HalfAwayFromZero)
    }

    pub fn div_to_scale(&self, divisor: &Self, scale: u32) -> Result<Self> {
        self.divide(
            divisor,
            MAX_SCALE.min(scale.into()),
            Rounding::HalfAwayFromZero,
        )
    }

    /// SQL's `div`: the quotient without its fraction.
    pub fn div_trunc(&self, divisor: &Self) -> Result<Self> {
        self.divide(divisor, 0, Rounding::TowardZero)
    }

    fn divide(&self, divisor: &Self, scale: i64, rounding: Rounding) -> Result<Self> {
        if self.is_nan() || divisor.is_nan() {
            return Ok(Self::NAN);
        }
        if divisor.is_zero() {
            return Err(Error::division_by_zero());
        }
        if let (Some(left), Some(right)) = (self.as_inline(), divisor.as_inline())
            && let Some(shift) = (scale as u32 + right.1).checked_sub(left.1)
            && let Some(dividend) = shift_left(left.0, shift)
        {
            let quotient = rounding.divide(&dividend, &right.0);
            return Ok(Self::from_scaled(quotient, scale as u32));
        }
        match (self.decimal(), divisor.decimal()) {
            (Some(left), Some(right)) => Self::from_decimal(left.divide(&right, scale, rounding)),
            (Some(_), None) => Ok(Self::ZERO),
            (None, Some(_)) => Ok(Self::infinity(self.is_negative() != divisor.is_negative())),
            (None, None) => Ok(Self::NAN),
        }
    }

    /// The remainder, with the sign of `self`.
    pub fn checked_rem(&self, divisor: &Self) -> Result<Self> {
        if self.is_nan() || divisor.is_nan() {
            return Ok(Self::NAN);
        }
        if divisor.is_zero() {
            return Err(Error::division_by_zero());
        }
        if let Some((left, right, scale)) = self.align(divisor) {
            return Ok(Self::from_scaled(left % right, scale));
        }
        if self.is_finite() && divisor.is_infinite() {
            return Ok(self.clone());
        }
        self.combine_aligned(divisor, |left, right| left % right)
    }

    pub fn gcd(&self, other: &Self) -> Result<Self> {
        self.combine_aligned(other, BigInt::gcd)
    }

    pub fn lcm(&self, other: &Self) -> Result<Self> {
        self.combine_aligned(other, BigInt::lcm)
    }

    /// NaN unless both are finite.
    fn combine_aligned(
        &self,
        other: &Self,
        combine: fn(&BigInt, &BigInt) -> BigInt,
    ) -> Result<Self> {
        let (Some(left), Some(right)) = (self.decimal(), other.decimal()) else {
            return Ok(Self::NAN);
        };
        let (left, right, scale) = left.align(&right);
        Self::from_decimal(Decimal::new(combine(&left, &right), scale))
    }

    pub fn factorial(number: i64) -> Result<Self> {
        /// The next factorial has too many digits.
        const LARGEST: i64 = 32_177;
        match number {
            ..0 => Err(Error::new(
                SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
                "factorial of a negative number is undefined",
            )),
            0..=LARGEST => Self::from_decimal(Decimal::new((1..=number).product::<BigInt>(), 0)),
            _ => Err(overflow()),
        }
    }

    /// Halves go away from zero. A negative scale rounds before the point.
    #[inline]
    pub fn round(&self, scale: i32) -> Result<Self> {
        self.rescale(scale, Rounding::HalfAwayFromZero)
    }

    pub fn trunc(&self, scale: i32) -> Result<Self> {
        self.rescale(scale, Rounding::TowardZero)
    }

    pub fn ceil(&self) -> Result<Self> {
        self.rescale(0, Rounding::Ceiling)
    }

    pub fn floor(&self) -> Result<Self> {
        self.rescale(0, Rounding::Floor)
    }

    fn rescale(&self, scale: i32, rounding: Rounding) -> Result<Self> {
        let scale = i64::from(scale).clamp(-MAX_INTEGER_DIGITS - 1, MAX_SCALE);
        let shift = scale - i64::from(self.scale());
        if let Some((mantissa, _)) = self.as_inline()
            && scale >= 0
            && let Some(&factor) = POWERS_OF_TEN.get(shift.unsigned_abs() as usize)
            && let Some(mantissa) = match shift {
                0.. => multiply(mantissa, factor),
                _ => Some(rounding.divide(&mantissa, &factor)),
            }
        {
            return Ok(Self::from_scaled(mantissa, scale as u32));
        }
        match self.decimal() {
            Some(decimal) => Self::from_decimal(decimal.rescale(scale, rounding)),
            None => Ok(self.clone()),
        }
    }

    /// Rounds to `numeric(precision, scale)`, or fails with 22003.
    #[inline]
    pub fn fit(self, precision: i32, scale: i32) -> Result<Self> {
        if let Some((mantissa, own_scale)) = self.as_small()
            && i32::from(own_scale) == scale
            && i128::from(mantissa).abs() < POWERS_OF_TEN[precision.clamp(0, 38) as usize]
        {
            return Ok(self);
        }
        self.round_to_fit(precision, scale)
    }

    fn round_to_fit(&self, precision: i32, scale: i32) -> Result<Self> {
        let rounded = self.round(scale)?;
        let digits = precision - scale;
        let problem = match rounded.magnitude() {
            _ if rounded.is_infinite() => "cannot hold an infinite value".to_owned(),
            Some(magnitude) if magnitude >= digits.into() => match digits {
                0 => "must round to an absolute value less than 1".to_owned(),
                _ => format!("must round to an absolute value less than 10^{digits}"),
            },
            _ => return Ok(rounded),
        };
        let detail = format!("A field with precision {precision}, scale {scale} {problem}.");
        Err(Error::new(
            SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
            "numeric field overflow",
        )
        .with_detail(detail))
    }
}
