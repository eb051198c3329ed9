//! Numerics as digits: decimal text, and the groups of four that PostgreSQL sends and reasons in.

use std::fmt;
use std::str::FromStr;

use num_bigint::BigInt;

use super::decimal::{Decimal, Rounding};
use super::{MAX_INTEGER_DIGITS, MAX_SCALE, Numeric, Repr, overflow};
use crate::text::{invalid_syntax, split_radix, split_sign, trim_space, without_separators};
use crate::{Error, Result, Type};

const GROUP_DIGITS: i64 = 4;

/// A finite number in base 10,000: the first group counts `10000^weight`.
pub(crate) struct Groups {
    pub negative: bool,
    pub weight: i16,
    pub scale: u16,
    pub groups: Vec<u16>,
}

impl Numeric {
    /// Lends the decimal digits of the mantissa's absolute value: "0" if it has none.
    pub(crate) fn with_digits<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        match &self.0 {
            Repr::Small { mantissa, .. } => read(
                itoa::Buffer::new()
                    .format(mantissa.unsigned_abs())
                    .as_bytes(),
            ),
            Repr::Big(decimal) => read(decimal.mantissa.magnitude().to_string().as_bytes()),
            _ => {
                let (mantissa, _) = self.as_inline().unwrap_or_default();
                read(
                    itoa::Buffer::new()
                        .format(mantissa.unsigned_abs())
                        .as_bytes(),
                )
            }
        }
    }

    /// The power of ten of the first digit, if there is one.
    pub(super) fn magnitude(&self) -> Option<i64> {
        self.with_digits(|digits| {
            (digits != b"0").then(|| digits.len() as i64 - 1 - i64::from(self.scale()))
        })
    }

    /// The weight and the value of the first group.
    pub(super) fn leading_group(&self) -> (i64, u16) {
        // Every division asks this of both operands, so the usual case makes no digits.
        if let Some((mantissa, scale)) = self.as_small()
            && let Some(log) = mantissa.unsigned_abs().checked_ilog10()
        {
            let magnitude = i64::from(log) - i64::from(scale);
            let after_first = magnitude.rem_euclid(GROUP_DIGITS) as u32;
            let group = match log.checked_sub(after_first) {
                Some(surplus) => mantissa.unsigned_abs() / 10u64.pow(surplus),
                None => mantissa.unsigned_abs() * 10u64.pow(after_first - log),
            };
            return (magnitude.div_euclid(GROUP_DIGITS), group as u16);
        }
        self.with_digits(|digits| {
            if digits == b"0" {
                return (0, 0);
            }
            let magnitude = digits.len() as i64 - 1 - i64::from(self.scale());
            let width = magnitude.rem_euclid(GROUP_DIGITS) as usize + 1;
            (
                magnitude.div_euclid(GROUP_DIGITS),
                group_value(digits, width),
            )
        })
    }

    pub(crate) fn to_groups(&self) -> Groups {
        let magnitude = self.magnitude().unwrap_or(0);
        let mut groups: Vec<u16> = self.with_digits(|digits| {
            let width = magnitude.rem_euclid(GROUP_DIGITS) as usize + 1;
            let rest = digits.get(width..).unwrap_or_default();
            std::iter::once(group_value(digits, width))
                .chain(rest.chunks(4).map(|chunk| group_value(chunk, 4)))
                .collect()
        });
        while groups.pop_if(|group| *group == 0).is_some() {}
        Groups {
            negative: self.is_negative(),
            weight: magnitude.div_euclid(GROUP_DIGITS) as i16,
            scale: self.scale() as u16,
            groups,
        }
    }

    /// Digits beyond the scale are cut off.
    pub(crate) fn from_groups(number: &Groups) -> Result<Self> {
        let magnitude =
            (number.groups.iter()).fold(BigInt::ZERO, |sum, &group| sum * 10_000 + group);
        let mantissa = if number.negative {
            -magnitude
        } else {
            magnitude
        };
        let scale = (number.groups.len() as i64 - 1 - i64::from(number.weight)) * GROUP_DIGITS;
        let decimal = Decimal::new(mantissa, scale);
        Self::from_decimal(decimal.rescale(number.scale.into(), Rounding::TowardZero))
    }

    pub fn write_text(&self, out: &mut Vec<u8>) {
        if self.is_negative() {
            out.push(b'-');
        }
        if !self.is_finite() {
            return out.extend_from_slice(if self.is_nan() { b"NaN" } else { b"Infinity" });
        }
        let scale = self.scale() as usize;
        self.with_digits(|digits| {
            let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
            out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
            if scale > 0 {
                out.push(b'.');
                out.resize(out.len() + scale - fraction.len(), b'0');
                out.extend_from_slice(fraction);
            }
        });
    }
}

/// The number that the first `width` digits spell, with zeros where they run out.
fn group_value(digits: &[u8], width: usize) -> u16 {
    (0..width).fold(0, |value, index| {
        value * 10 + digits.get(index).map_or(0, |digit| u16::from(digit - b'0'))
    })
}

/// Reads `-123.45` without allocating.
#[inline]
fn parse_short(text: &str) -> Option<Numeric> {
    let (negative, digits) = split_sign(text);
    if digits.len() > 18 || digits.is_empty() || digits == "." {
        return None;
    }
    let mut mantissa = 0;
    let mut scale = None;
    for (index, byte) in digits.bytes().enumerate() {
        match byte {
            b'0'..=b'9' => mantissa = mantissa * 10 + i64::from(byte - b'0'),
            b'.' if scale.is_none() => scale = Some((digits.len() - index - 1) as u16),
            _ => return None,
        }
    }
    let mantissa = if negative { -mantissa } else { mantissa };
    Some(Numeric::small(mantissa, scale.unwrap_or(0)))
}

/// Reads every spelling. `finish` may round the number before the limits apply to it.
fn parse_any(input: &str, finish: impl FnOnce(Decimal) -> Decimal) -> Result<Numeric> {
    let invalid = || invalid_syntax(Type::NUMERIC, input);
    let text = trim_space(input);
    let (negative, unsigned) = split_sign(text);
    if text.eq_ignore_ascii_case("nan") {
        return Ok(Numeric::NAN);
    }
    if unsigned.eq_ignore_ascii_case("infinity") || unsigned.eq_ignore_ascii_case("inf") {
        return Ok(Numeric::infinity(negative));
    }
    let (radix, unsigned) = split_radix(unsigned);
    let (digits, scale) = if radix == 10 {
        split_decimal(unsigned).ok_or_else(invalid)?
    } else {
        let digits = without_separators(unsigned, radix).filter(|digits| !digits.is_empty());
        (digits.ok_or_else(invalid)?.into_owned(), 0)
    };
    // Refuse before converting, which takes more than linear time.
    let digits = digits.trim_start_matches('0');
    let integer_digits = (digits.len() as f64 * f64::from(radix).log10()) as i64 - scale;
    let too_large = !digits.is_empty() && integer_digits > MAX_INTEGER_DIGITS + 2;
    if too_large || scale.abs() > i64::from(i32::MAX / 2) {
        return Err(overflow());
    }
    // One digit past the largest scale is enough to round by, or to refuse.
    let excess = (scale - MAX_SCALE - 1).max(0);
    let digits = &digits[..digits.len().saturating_sub(excess as usize)];
    let decimal = match BigInt::parse_bytes(digits.as_bytes(), radix) {
        Some(magnitude) if negative => Decimal::new(-magnitude, scale - excess),
        Some(magnitude) => Decimal::new(magnitude, scale - excess),
        None => Decimal::new(0, (scale - excess).max(0)),
    };
    Numeric::from_decimal(finish(decimal))
}

/// The digits and the scale of `1_000.5e-3`.
fn split_decimal(text: &str) -> Option<(String, i64)> {
    let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (whole, fraction) = (
        without_separators(whole, 10)?,
        without_separators(fraction, 10)?,
    );
    let (negative, exponent) = split_sign(exponent);
    let exponent = without_separators(exponent, 10)?;
    if exponent.is_empty() || (whole.is_empty() && fraction.is_empty()) {
        return None;
    }
    let exponent = i64::from(exponent.parse().unwrap_or(u32::MAX));
    let scale = fraction.len() as i64 + if negative { exponent } else { -exponent };
    Some((format!("{whole}{fraction}"), scale))
}

impl Numeric {
    /// Reads text into `numeric(precision, scale)`, however long its fraction.
    #[inline]
    pub(crate) fn parse_to_fit(text: &str, precision: i32, scale: i32) -> Result<Self> {
        match parse_short(text) {
            Some(number) => number,
            None => parse_any(text, |decimal| decimal.limit_scale(scale.into()))?,
        }
        .fit(precision, scale)
    }
}

impl FromStr for Numeric {
    type Err = Error;

    #[inline]
    fn from_str(text: &str) -> Result<Self> {
        parse_short(text).map_or_else(|| parse_any(text, |decimal| decimal), Ok)
    }
}

impl fmt::Display for Numeric {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = Vec::new();
        self.write_text(&mut text);
        formatter.pad(&String::from_utf8_lossy(&text))
    }
}

impl fmt::Debug for Numeric {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
