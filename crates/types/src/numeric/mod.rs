//! PostgreSQL's `numeric`: an exact decimal of any size that remembers its scale.
//!
//! A finite number is `mantissa / 10^scale`. A mantissa of up to 33 digits, which covers most
//! quotients, is held inline and computed in 128 bits. Anything else goes through [`Decimal`], a big
//! integer with a scale.

mod arithmetic;
mod decimal;
mod digits;
mod transcendental;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Neg;
use std::sync::Arc;

use num_bigint::BigInt;
use num_traits::{PrimInt, Signed, ToPrimitive};
use smallvec::SmallVec;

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

/// A number takes the first form that holds it.
#[derive(Clone)]
enum Repr {
    Small {
        mantissa: i64,
        scale: u16,
    },
    /// A mantissa of 112 bits, in pieces that keep the whole at 16 bytes.
    Medium {
        high: i16,
        middle: u32,
        low: u64,
        scale: u8,
    },
    /// Its scale is never negative.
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

    /// The mantissa and scale, if they are held inline.
    #[inline]
    pub(crate) fn as_inline(&self) -> Option<(i128, u32)> {
        match self.0 {
            Repr::Small { mantissa, scale } => Some((mantissa.into(), scale.into())),
            Repr::Medium {
                high,
                middle,
                low,
                scale,
            } => Some((
                i128::from(high) << 96 | i128::from(middle) << 64 | i128::from(low),
                scale.into(),
            )),
            _ => None,
        }
    }

    #[inline]
    fn try_inline(mantissa: i128, scale: u32) -> Option<Self> {
        match i64::try_from(mantissa) {
            Ok(small) => (i64::from(scale) <= MAX_SCALE).then(|| Self::small(small, scale as u16)),
            Err(_) => Some(Self(Repr::Medium {
                high: (mantissa >> 96).try_into().ok()?,
                middle: (mantissa >> 64) as u32,
                low: mantissa as u64,
                scale: scale.try_into().ok()?,
            })),
        }
    }

    /// `mantissa / 10^scale`, shown with that scale.
    #[inline]
    pub fn from_scaled(mantissa: i128, scale: u32) -> Self {
        Self::try_inline(mantissa, scale).unwrap_or_else(|| {
            Self::from_bounded(Decimal::new(mantissa, scale.into()).limit_scale(MAX_SCALE))
        })
    }

    /// The number times `10^scale`, if that is an integer which fits.
    #[inline]
    pub fn to_scaled(&self, scale: u32) -> Option<i128> {
        if let Some((mantissa, own_scale)) = self.as_inline()
            && let Some(shift) = scale.checked_sub(own_scale)
            && let Some(scaled) = shift_left(mantissa, shift)
        {
            return Some(scaled);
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
            Repr::Medium { scale, .. } => (*scale).into(),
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
        !self.is_nan() && !self.is_infinite()
    }

    pub fn is_zero(&self) -> bool {
        matches!(self.0, Repr::Small { mantissa: 0, .. })
    }

    pub fn is_negative(&self) -> bool {
        match &self.0 {
            Repr::Small { mantissa, .. } => *mantissa < 0,
            Repr::Medium { high, .. } => *high < 0,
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
        if let Repr::Big(decimal) = &self.0 {
            return Self::from_bounded(decimal.trim());
        }
        match (self.as_small(), self.as_inline()) {
            (Some((mantissa, scale)), _) => trim_zeros(mantissa, scale.into()),
            (_, Some((mantissa, scale))) => trim_zeros(mantissa, scale),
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
            _ => self.to_f64_through_text(),
        }
    }

    fn to_f64_through_text(&self) -> Result<f64> {
        let mut buffer = SmallVec::<[u8; 48]>::new();
        match self.as_inline() {
            Some((mantissa, scale @ ..=255)) => {
                buffer.extend_from_slice(itoa::Buffer::new().format(mantissa).as_bytes());
                buffer.extend_from_slice(b"e-");
                buffer.extend_from_slice(itoa::Buffer::new().format(scale).as_bytes());
                text::parse_f64(text::utf8(&buffer)?)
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

    /// The mantissa in two's complement, lowest byte first, in as few bytes as hold it.
    pub(crate) fn mantissa_bytes(&self) -> SmallVec<[u8; 16]> {
        if let Repr::Big(decimal) = &self.0 {
            return decimal.mantissa.to_signed_bytes_le().into();
        }
        let (mantissa, _) = self.as_inline().unwrap_or_default();
        let bits = i128::BITS - (mantissa ^ mantissa >> 127).leading_zeros();
        SmallVec::from_buf_and_len(mantissa.to_le_bytes(), bits as usize / 8 + 1)
    }

    pub(crate) fn from_mantissa_bytes(bytes: &[u8], scale: u16) -> Result<Self> {
        if let (Some(&last), ..=16, ..=255) = (bytes.last(), bytes.len(), scale) {
            let mut extended = [(last as i8 >> 7) as u8; 16];
            extended[..bytes.len()].copy_from_slice(bytes);
            return Ok(Self::from_scaled(
                i128::from_le_bytes(extended),
                scale.into(),
            ));
        }
        Self::from_decimal(Decimal::new(
            BigInt::from_signed_bytes_le(bytes),
            scale.into(),
        ))
    }

    fn decimal(&self) -> Option<Decimal> {
        if let Repr::Big(decimal) = &self.0 {
            return Some(Decimal::clone(decimal));
        }
        let (mantissa, scale) = self.as_inline()?;
        Some(Decimal::new(mantissa, scale.into()))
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
        (decimal.mantissa.to_i128())
            .and_then(|mantissa| Self::try_inline(mantissa, decimal.scale as u32))
            .unwrap_or_else(|| Self(Repr::Big(Arc::new(decimal))))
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
        let ((left, left_scale), (right, right_scale)) = (self.as_inline()?, other.as_inline()?);
        if left_scale == right_scale {
            return Some((left, right, left_scale));
        }
        let scale = left_scale.max(right_scale);
        let shift = |mantissa, digits| {
            shift_left(mantissa, digits).filter(|shifted| shifted.unsigned_abs() < 1 << 126)
        };
        Some((
            shift(left, scale - left_scale)?,
            shift(right, scale - right_scale)?,
            scale,
        ))
    }

    /// Where it stands among -Infinity, the finite numbers, Infinity and NaN.
    fn class(&self) -> u8 {
        match self.0 {
            Repr::NegInfinity => 0,
            Repr::Small { .. } | Repr::Medium { .. } | Repr::Big(_) => 1,
            Repr::Infinity => 2,
            Repr::NaN => 3,
        }
    }
}

/// `mantissa * 10^digits`, if it fits.
#[inline]
fn shift_left(mantissa: i128, digits: u32) -> Option<i128> {
    multiply(mantissa, *POWERS_OF_TEN.get(digits as usize)?)
}

/// Factors of 64 bits need no check for overflow, which costs more than the product.
#[inline]
fn multiply(left: i128, right: i128) -> Option<i128> {
    match (i64::try_from(left), i64::try_from(right)) {
        (Ok(left), Ok(right)) => Some(i128::from(left) * i128::from(right)),
        _ => left.checked_mul(right),
    }
}

/// Generic, because division in 64 bits is much faster than in 128.
fn trim_zeros<T: PrimInt + From<i8> + Into<i128>>(mut mantissa: T, mut scale: u32) -> Numeric {
    let ten: T = 10.into();
    while scale > 0 && (mantissa % ten).is_zero() {
        mantissa = mantissa / ten;
        scale -= 1;
    }
    Numeric::from_scaled(mantissa.into(), scale)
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
        match (&self.0, self.as_inline()) {
            (_, Some((mantissa, scale))) => Numeric::from_scaled(-mantissa, scale),
            (Repr::Big(big), _) => Numeric::from_bounded(Decimal::new(-&big.mantissa, big.scale)),
            (Repr::NaN, _) => Numeric::NAN,
            _ => Numeric::infinity(!self.is_negative()),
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
        let trimmed = self.trim_scale();
        match (&trimmed.0, trimmed.as_inline()) {
            (_, Some(parts)) => parts.hash(state),
            (Repr::Big(decimal), _) => (&decimal.mantissa, decimal.scale).hash(state),
            _ => self.class().hash(state),
        }
    }
}
