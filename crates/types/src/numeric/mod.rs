//! PostgreSQL's `numeric`: an exact decimal of any size that remembers its scale.
//!
//! A finite number is `mantissa / 10^scale`. While the mantissa fits an `i64` it is held inline and
//! computed in 128 bits; anything else goes through [`Decimal`], a big integer with a scale.

mod arithmetic;
mod decimal;
mod digits;
mod transcendental;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Neg;
use std::sync::Arc;

use num_bigint::BigInt;
use num_traits::{Signed, ToPrimitive};

use self::decimal::{Decimal, Rounding};
pub(crate) use self::digits::Groups;
use crate::{Error, Kind, Result, SqlState, Type, text};

/// The most digits before the decimal point.
const MAX_INTEGER_DIGITS: i64 = 131_072;
/// The most digits after it.
const MAX_SCALE: i64 = 16_383;

const POWERS_OF_TEN: [i128; 39] = {
    let mut powers = [1; 39];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// Equality, order and hash ignore the scale; NaN equals itself and is the highest.
#[derive(Clone)]
pub struct Numeric(Repr);

#[derive(Clone)]
enum Repr {
    Small {
        mantissa: i64,
        scale: u16,
    },
    /// Its mantissa never fits an `i64`, and its scale is never negative.
    Big(Arc<Decimal>),
    NegInfinity,
    Infinity,
    NaN,
}

impl Numeric {
    pub const ZERO: Self = Self::small(0, 0);
    pub const ONE: Self = Self::small(1, 0);
    pub const NAN: Self = Self(Repr::NaN);
    pub const INFINITY: Self = Self(Repr::Infinity);
    pub const NEG_INFINITY: Self = Self(Repr::NegInfinity);

    #[inline]
    pub(crate) const fn small(mantissa: i64, scale: u16) -> Self {
        Self(Repr::Small { mantissa, scale })
    }

    /// The mantissa and scale, if the mantissa fits an `i64`.
    #[inline]
    pub fn as_small(&self) -> Option<(i64, u16)> {
        match self.0 {
            Repr::Small { mantissa, scale } => Some((mantissa, scale)),
            _ => None,
        }
    }

    /// `mantissa / 10^scale`, shown with that scale.
    #[inline]
    pub fn from_scaled(mantissa: i128, scale: u32) -> Self {
        match i64::try_from(mantissa) {
            Ok(mantissa) if i64::from(scale) <= MAX_SCALE => Self::small(mantissa, scale as u16),
            _ => Self::from_bounded(Decimal::new(mantissa, scale.into()).limit_scale(MAX_SCALE)),
        }
    }

    /// The number times `10^scale`, if that is an integer which fits.
    #[inline]
    pub fn to_scaled(&self, scale: u32) -> Option<i128> {
        if let Some((mantissa, own_scale)) = self.as_small()
            && let Some(shift) = scale.checked_sub(own_scale.into())
            && let Some(factor) = POWERS_OF_TEN.get(shift as usize)
        {
            return i128::from(mantissa).checked_mul(*factor);
        }
        let decimal = self.decimal()?;
        let scaled = decimal.rescale(scale.into(), Rounding::TowardZero);
        scaled
            .compare(&decimal)
            .is_eq()
            .then(|| scaled.mantissa.to_i128())?
    }

    /// The digits shown after the decimal point.
    #[inline]
    pub fn scale(&self) -> u32 {
        match &self.0 {
            Repr::Small { scale, .. } => (*scale).into(),
            Repr::Big(decimal) => decimal.scale as u32,
            _ => 0,
        }
    }

    pub fn is_nan(&self) -> bool {
        matches!(self.0, Repr::NaN)
    }

    pub fn is_infinite(&self) -> bool {
        matches!(self.0, Repr::Infinity | Repr::NegInfinity)
    }

    pub fn is_finite(&self) -> bool {
        matches!(self.0, Repr::Small { .. } | Repr::Big(_))
    }

    pub fn is_zero(&self) -> bool {
        matches!(self.0, Repr::Small { mantissa: 0, .. })
    }

    pub fn is_negative(&self) -> bool {
        match &self.0 {
            Repr::Small { mantissa, .. } => *mantissa < 0,
            Repr::Big(decimal) => decimal.mantissa.is_negative(),
            other => matches!(other, Repr::NegInfinity),
        }
    }

    /// Whether it has no fraction. The infinities have none.
    pub fn is_integer(&self) -> bool {
        !self.is_nan() && self.min_scale() == 0
    }

    pub fn abs(&self) -> Self {
        if self.is_negative() {
            -self
        } else {
            self.clone()
        }
    }

    pub fn signum(&self) -> Self {
        match self {
            _ if self.is_nan() => Self::NAN,
            _ if self.is_negative() => Self::small(-1, 0),
            _ => Self::small((!self.is_zero()).into(), 0),
        }
    }

    /// The same number without zeros at the end of its fraction.
    pub fn trim_scale(&self) -> Self {
        match self.0 {
            Repr::Small {
                mut mantissa,
                mut scale,
            } => {
                while scale > 0 && mantissa % 10 == 0 {
                    mantissa /= 10;
                    scale -= 1;
                }
                Self::small(mantissa, scale)
            }
            Repr::Big(ref decimal) => Self::from_bounded(decimal.trim()),
            _ => self.clone(),
        }
    }

    pub fn min_scale(&self) -> u32 {
        self.trim_scale().scale()
    }

    pub fn to_i64(&self) -> Result<i64> {
        self.to_integer(Type::INT8)
    }

    /// Rounds to an integer in the range of `smallint`, `integer` or `bigint`.
    pub fn to_integer(&self, target: Type) -> Result<i64> {
        if !self.is_finite() {
            let what = if self.is_nan() { "NaN" } else { "infinity" };
            let message = format!("cannot convert {what} to {target}");
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        match (self.round(0)?.as_small(), target.kind) {
            (Some((value, _)), Kind::Int2) if i16::try_from(value).is_ok() => Ok(value),
            (Some((value, _)), Kind::Int4) if i32::try_from(value).is_ok() => Ok(value),
            (Some((value, _)), Kind::Int8) => Ok(value),
            _ => Err(Error::out_of_range(target)),
        }
    }

    /// The nearest float, or 22003 if there is none but zero or infinity.
    #[inline]
    pub fn to_f64(&self) -> Result<f64> {
        match self.as_small() {
            // Both operands are exact, so the quotient is rounded once.
            Some((mantissa, scale @ ..=18))
                if mantissa.unsigned_abs() < 1 << f64::MANTISSA_DIGITS =>
            {
                Ok(mantissa as f64 / POWERS_OF_TEN[usize::from(scale)] as i64 as f64)
            }
            _ => text::parse_f64(&self.to_string()),
        }
    }

    pub fn to_f32(&self) -> Result<f32> {
        text::parse_f32(&self.to_string())
    }

    /// Keeps 15 significant digits, as the cast does.
    pub fn from_f64(value: f64) -> Self {
        Self::from_float(value, f64::DIGITS)
    }

    /// Keeps 6 significant digits, as the cast does.
    pub fn from_f32(value: f32) -> Self {
        Self::from_float(value.into(), f32::DIGITS)
    }

    fn from_float(value: f64, digits: u32) -> Self {
        let text = format!("{value:.*e}", digits as usize - 1);
        text.parse()
            .map_or(Self::NAN, |number: Self| number.trim_scale())
    }

    pub(crate) fn heap_size(&self) -> usize {
        match &self.0 {
            Repr::Big(decimal) => 16 + size_of::<Decimal>() + decimal.mantissa.bits() as usize / 8,
            _ => 0,
        }
    }

    /// The mantissa in two's complement, lowest byte first. Empty unless finite.
    pub(crate) fn mantissa_bytes(&self) -> Vec<u8> {
        self.decimal()
            .map_or_else(Vec::new, |decimal| decimal.mantissa.to_signed_bytes_le())
    }

    pub(crate) fn from_mantissa_bytes(bytes: &[u8], scale: u16) -> Result<Self> {
        Self::from_decimal(Decimal::new(
            BigInt::from_signed_bytes_le(bytes),
            scale.into(),
        ))
    }

    fn decimal(&self) -> Option<Decimal> {
        match &self.0 {
            Repr::Small { mantissa, scale } => Some(Decimal::new(*mantissa, (*scale).into())),
            Repr::Big(decimal) => Some(Decimal::clone(decimal)),
            _ => None,
        }
    }

    fn from_decimal(decimal: Decimal) -> Result<Self> {
        if decimal.scale > MAX_SCALE || decimal.exceeds_integer_digits(MAX_INTEGER_DIGITS) {
            return Err(overflow());
        }
        Ok(Self::from_bounded(decimal))
    }

    /// For a decimal known to be within the limits.
    fn from_bounded(mut decimal: Decimal) -> Self {
        if decimal.scale < 0 {
            decimal = decimal.rescale(0, Rounding::TowardZero);
        }
        match decimal.mantissa.to_i64() {
            Some(mantissa) => Self::small(mantissa, decimal.scale as u16),
            None => Self(Repr::Big(Arc::new(decimal))),
        }
    }

    fn infinity(negative: bool) -> Self {
        if negative {
            Self::NEG_INFINITY
        } else {
            Self::INFINITY
        }
    }

    /// Both mantissas at the larger scale, if that leaves room in 128 bits to add them.
    #[inline]
    fn align(&self, other: &Self) -> Option<(i128, i128, u32)> {
        let ((left, left_scale), (right, right_scale)) = (self.as_small()?, other.as_small()?);
        let (left, right) = (i128::from(left), i128::from(right));
        if left_scale == right_scale {
            return Some((left, right, left_scale.into()));
        }
        let factor = POWERS_OF_TEN[..20].get(usize::from(left_scale.abs_diff(right_scale)))?;
        Some(if left_scale < right_scale {
            (left * factor, right, right_scale.into())
        } else {
            (left, right * factor, left_scale.into())
        })
    }

    /// Where it stands among -Infinity, the finite numbers, Infinity and NaN.
    fn class(&self) -> u8 {
        match self.0 {
            Repr::NegInfinity => 0,
            Repr::Small { .. } | Repr::Big(_) => 1,
            Repr::Infinity => 2,
            Repr::NaN => 3,
        }
    }
}

#[cold]
fn overflow() -> Error {
    Error::new(
        SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
        "value overflows numeric format",
    )
}

impl Default for Numeric {
    fn default() -> Self {
        Self::ZERO
    }
}

impl From<i32> for Numeric {
    #[inline]
    fn from(value: i32) -> Self {
        Self::small(value.into(), 0)
    }
}

impl From<i64> for Numeric {
    #[inline]
    fn from(value: i64) -> Self {
        Self::small(value, 0)
    }
}

impl From<i128> for Numeric {
    #[inline]
    fn from(value: i128) -> Self {
        Self::from_scaled(value, 0)
    }
}

impl Neg for &Numeric {
    type Output = Numeric;

    fn neg(self) -> Numeric {
        match &self.0 {
            Repr::Small { mantissa, scale } => {
                Numeric::from_scaled(-i128::from(*mantissa), (*scale).into())
            }
            Repr::Big(big) => Numeric::from_bounded(Decimal::new(-&big.mantissa, big.scale)),
            Repr::NegInfinity => Numeric::INFINITY,
            Repr::Infinity => Numeric::NEG_INFINITY,
            Repr::NaN => Numeric::NAN,
        }
    }
}

impl Neg for Numeric {
    type Output = Numeric;

    fn neg(self) -> Numeric {
        -&self
    }
}

impl Ord for Numeric {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        if let Some((left, right, _)) = self.align(other) {
            return left.cmp(&right);
        }
        match (self.decimal(), other.decimal()) {
            (Some(left), Some(right)) => left.compare(&right),
            _ => self.class().cmp(&other.class()),
        }
    }
}

impl PartialOrd for Numeric {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Numeric {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Numeric {}

impl Hash for Numeric {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match &self.trim_scale().0 {
            Repr::Small { mantissa, scale } => (mantissa, scale).hash(state),
            Repr::Big(decimal) => (&decimal.mantissa, decimal.scale).hash(state),
            _ => self.class().hash(state),
        }
    }
}
