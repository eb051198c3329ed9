//! `real` and `double precision`.

use std::fmt::LowerExp;
use std::str::FromStr;

use num_traits::float::FloatCore;

use super::integer::write_padded;
use super::{invalid_syntax, trim_space};
use crate::{Error, Result, SqlState, Type};

pub(super) trait SqlFloat: FloatCore + FromStr + LowerExp + ryu::Float {
    const TYPE: Type;
    /// The decimal digits that always survive a round trip through this type.
    const DIGITS: i32;
}

impl SqlFloat for f32 {
    const TYPE: Type = Type::FLOAT4;
    const DIGITS: i32 = f32::DIGITS as i32;
}

impl SqlFloat for f64 {
    const TYPE: Type = Type::FLOAT8;
    const DIGITS: i32 = f64::DIGITS as i32;
}

pub fn parse_f32(text: &str) -> Result<f32> {
    parse(text)
}

pub fn parse_f64(text: &str) -> Result<f64> {
    parse(text)
}

fn parse<F: SqlFloat>(input: &str) -> Result<F> {
    let text = trim_space(input);
    let value: F = text.parse().map_err(|_| invalid_syntax(F::TYPE, input))?;
    if value.is_infinite() || value.is_zero() {
        let mut mantissa = text.bytes().take_while(|byte| !matches!(byte, b'e' | b'E'));
        if mantissa.any(|byte| matches!(byte, b'1'..=b'9')) {
            let message = format!("\"{text}\" is out of range for type {}", F::TYPE);
            return Err(Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message));
        }
    }
    Ok(value)
}

pub(super) fn write<F: SqlFloat>(value: F, extra_digits: i32, out: &mut Vec<u8>) {
    if value.is_nan() {
        return out.extend_from_slice(b"NaN");
    }
    if value.is_sign_negative() {
        out.push(b'-');
    }
    if value.is_infinite() {
        out.extend_from_slice(b"Infinity");
    } else if value.is_zero() {
        out.push(b'0');
    } else if extra_digits > 0 {
        Digits::shortest(value.abs()).write(F::DIGITS, out);
    } else {
        let count = F::DIGITS.saturating_add(extra_digits).max(1);
        Digits::rounded(value.abs(), count).write(count, out);
    }
}

/// The positive number `significand * 10^exponent`, where the significand does not end in zero.
struct Digits {
    significand: u64,
    exponent: i32,
}

impl Digits {
    /// Reads what Rust or ryu wrote.
    fn parse(text: &str) -> Self {
        let (number, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = whole.bytes().chain(fraction.bytes());
        let mut significand = digits.fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
        let mut exponent = exponent.parse().unwrap_or(0) - fraction.len() as i32;
        while significand >= 10 && significand % 10 == 0 {
            significand /= 10;
            exponent += 1;
        }
        Self {
            significand,
            exponent,
        }
    }

    fn rounded<F: SqlFloat>(value: F, count: i32) -> Self {
        Self::parse(&format!("{value:.*e}", count as usize - 1))
    }

    /// Unlike ryu, PostgreSQL never picks a number halfway between two floats, since reading that
    /// back would depend on the reader's rounding.
    fn shortest<F: SqlFloat>(value: F) -> Self {
        let mut digits = Self::parse(ryu::Buffer::new().format_finite(value));
        let mut count = digits.significand.ilog10() as i32 + 1;
        while digits.is_halfway(value) {
            count += 1;
            digits = Self::rounded(value, count);
        }
        digits
    }

    /// These digits are close to `value`, so it is enough to compare the odd factors.
    fn is_halfway<F: SqlFloat>(&self, value: F) -> bool {
        let (mantissa, _, _) = value.integer_decode();
        let odd_part = u32::try_from(self.exponent)
            .ok()
            .and_then(|exponent| 5u64.checked_pow(exponent))
            .and_then(|fives| {
                fives.checked_mul(self.significand >> self.significand.trailing_zeros())
            });
        odd_part.is_some_and(|odd_part| odd_part.abs_diff(2 * mantissa) == 1)
    }

    /// As C's `%g`: an exponent appears below 0.0001, and from `10^plain_digits` up.
    fn write(&self, plain_digits: i32, out: &mut Vec<u8>) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(self.significand).as_bytes();
        let magnitude = self.exponent + digits.len() as i32 - 1;
        let scientific = !(-4..plain_digits).contains(&magnitude);
        let whole_digits = if scientific { 1 } else { magnitude + 1 };
        let (whole, fraction) = digits.split_at((whole_digits.max(0) as usize).min(digits.len()));
        out.extend_from_slice(whole);
        out.resize(out.len() + whole_digits.max(1) as usize - whole.len(), b'0');
        if !fraction.is_empty() {
            out.push(b'.');
            out.resize(out.len() + (-whole_digits).max(0) as usize, b'0');
            out.extend_from_slice(fraction);
        }
        if scientific {
            out.extend_from_slice(if magnitude < 0 { b"e-" } else { b"e+" });
            write_padded(magnitude.unsigned_abs().into(), 2, out);
        }
    }
}
