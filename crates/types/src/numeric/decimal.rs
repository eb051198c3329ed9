//! Unbounded decimals: the slow, general path of every numeric operation.

use std::cmp::Ordering;
use std::f64::consts::{LOG2_10, LOG10_2};

use num_bigint::BigInt;
use num_integer::Integer;
use num_traits::{Signed, ToPrimitive, Zero};

use super::POWERS_OF_TEN;

#[derive(Clone, Copy)]
pub(super) enum Rounding {
    HalfAwayFromZero,
    TowardZero,
    Floor,
    Ceiling,
}

impl Rounding {
    pub fn divide<T: Integer + Signed + Clone>(self, dividend: &T, divisor: &T) -> T {
        let (quotient, remainder) = dividend.div_rem(divisor);
        if remainder.is_zero() {
            return quotient;
        }
        let negative = dividend.is_negative() != divisor.is_negative();
        let away_from_zero = match self {
            Self::HalfAwayFromZero => remainder.abs() >= divisor.abs() - remainder.abs(),
            Self::TowardZero => false,
            Self::Floor => negative,
            Self::Ceiling => !negative,
        };
        match (away_from_zero, negative) {
            (false, _) => quotient,
            (true, false) => quotient + T::one(),
            (true, true) => quotient - T::one(),
        }
    }
}

pub(super) fn power_of_ten(exponent: i64) -> BigInt {
    match POWERS_OF_TEN.get(exponent as usize) {
        Some(&power) => power.into(),
        None => BigInt::from(10).pow(exponent as u32),
    }
}

/// `mantissa / 10^scale`. The scale may be negative.
#[derive(Clone)]
pub(super) struct Decimal {
    pub mantissa: BigInt,
    pub scale: i64,
}

impl Decimal {
    pub fn new(mantissa: impl Into<BigInt>, scale: i64) -> Self {
        Self {
            mantissa: mantissa.into(),
            scale,
        }
    }

    pub fn rescale(&self, scale: i64, rounding: Rounding) -> Self {
        let mantissa = match scale.cmp(&self.scale) {
            Ordering::Equal => self.mantissa.clone(),
            Ordering::Greater => &self.mantissa * power_of_ten(scale - self.scale),
            Ordering::Less => rounding.divide(&self.mantissa, &power_of_ten(self.scale - scale)),
        };
        Self { mantissa, scale }
    }

    pub fn round(&self, scale: i64) -> Self {
        self.rescale(scale, Rounding::HalfAwayFromZero)
    }

    pub fn limit_scale(self, limit: i64) -> Self {
        if self.scale > limit {
            self.round(limit)
        } else {
            self
        }
    }

    /// Rounds, keeping at least `digits` significant digits.
    pub fn limit_digits(self, digits: i64) -> Self {
        let excess = (self.mantissa.bits() as f64 * LOG10_2) as i64 - digits - 1;
        let limit = self.scale - excess;
        self.limit_scale(limit)
    }

    /// Both mantissas at the larger scale, and that scale.
    pub fn align(&self, other: &Self) -> (BigInt, BigInt, i64) {
        let scale = self.scale.max(other.scale);
        (
            self.round(scale).mantissa,
            other.round(scale).mantissa,
            scale,
        )
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        self.mantissa
            .sign()
            .cmp(&other.mantissa.sign())
            .then_with(|| {
                let (left, right, _) = self.align(other);
                left.cmp(&right)
            })
    }

    pub fn multiply(&self, other: &Self) -> Self {
        Self::new(&self.mantissa * &other.mantissa, self.scale + other.scale)
    }

    /// The divisor must not be zero.
    pub fn divide(&self, divisor: &Self, scale: i64, rounding: Rounding) -> Self {
        let shift = scale + divisor.scale - self.scale;
        let mantissa = if shift >= 0 {
            rounding.divide(&(&self.mantissa * power_of_ten(shift)), &divisor.mantissa)
        } else {
            rounding.divide(&self.mantissa, &(&divisor.mantissa * power_of_ten(-shift)))
        };
        Self { mantissa, scale }
    }

    /// Drops the zeros at the end of the fraction.
    pub fn trim(&self) -> Self {
        let mut trimmed = self.clone();
        // Each factor of ten holds a factor of two. Halving steps keep long runs of zeros cheap.
        let mut step = self
            .scale
            .min(self.mantissa.trailing_zeros().unwrap_or(0) as i64);
        while step > 0 {
            let (quotient, remainder) = trimmed.mantissa.div_rem(&power_of_ten(step));
            if remainder.is_zero() {
                trimmed = Self::new(quotient, trimmed.scale - step);
                step = step.min(trimmed.scale);
            } else {
                step /= 2;
            }
        }
        trimmed
    }

    /// Whether the absolute value is at least `10^digits`.
    pub fn exceeds_integer_digits(&self, digits: i64) -> bool {
        let exponent = digits + self.scale;
        if exponent <= 0 {
            return !self.mantissa.is_zero();
        }
        self.mantissa.bits() as f64 >= exponent as f64 * LOG2_10 - 1.0
            && self.mantissa.magnitude() >= power_of_ten(exponent).magnitude()
    }

    /// An estimate of the decimal logarithm of the absolute value, exact for powers of ten.
    pub fn log10(&self) -> f64 {
        let short = self.clone().limit_digits(20).trim();
        short
            .mantissa
            .to_f64()
            .map_or(0.0, |value| value.abs().log10())
            - short.scale as f64
    }

    /// An estimate, which may be infinite.
    pub fn to_f64(&self) -> f64 {
        let short = self.clone().limit_digits(20);
        format!("{}e{}", short.mantissa, -short.scale)
            .parse()
            .unwrap_or(f64::NAN)
    }
}
