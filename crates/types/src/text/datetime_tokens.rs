//! What the readers of timestamps and of intervals share: tokens, clock times and errors.

use smallvec::SmallVec;

use super::lexical::{is_digits, is_space};
use crate::datetime::{MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use crate::{Error, SqlState};

const MAX_TOKENS: usize = 25;
/// Far more than the longest sensible input.
pub(super) const MAX_INPUT_BYTES: usize = 1024;

/// Why some input was refused.
pub(super) enum Fault {
    Syntax,
    FieldRange,
    /// A month or day that might be right in another order.
    FieldOrder,
    OffsetRange,
    UnknownZone(String),
}

pub(super) type Parsed<T> = Result<T, Fault>;

impl Fault {
    pub fn into_error(self, type_name: &str, text: &str) -> Error {
        match self {
            Self::Syntax => Error::new(
                SqlState::INVALID_DATETIME_FORMAT,
                format!("invalid input syntax for type {type_name}: \"{text}\""),
            ),
            Self::FieldRange if type_name == "interval" => Error::new(
                SqlState::INTERVAL_FIELD_OVERFLOW,
                format!("interval field value out of range: \"{text}\""),
            ),
            Self::FieldRange => Error::new(
                SqlState::DATETIME_FIELD_OVERFLOW,
                format!("date/time field value out of range: \"{text}\""),
            ),
            Self::FieldOrder => Self::FieldRange
                .into_error(type_name, text)
                .with_hint("Write dates as year-month-day or as month/day/year."),
            Self::OffsetRange => Error::new(
                SqlState::INVALID_TIME_ZONE_DISPLACEMENT_VALUE,
                format!("time zone displacement out of range: \"{text}\""),
            ),
            Self::UnknownZone(name) => Error::new(
                SqlState::INVALID_PARAMETER_VALUE,
                format!("time zone \"{name}\" not recognized"),
            ),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    /// `12`, `1.5`, `.5`
    Number,
    /// `04:05:06.7`
    Clock,
    /// `2024-03-09`, `9-mar-24`, `europe/paris`
    Compound,
    /// `march`
    Word,
}

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub shape: Shape,
    /// `Some(true)` after a minus, `Some(false)` after a plus.
    pub negative: Option<bool>,
    pub text: &'a str,
}

pub(super) type Tokens<'a> = SmallVec<[Token<'a>; 8]>;

/// Splits lowercase text. A keyword ends where a digit follows; other words, like `est5edt`, go on.
pub(super) fn tokenize(mut rest: &str, is_keyword: fn(&str) -> bool) -> Parsed<Tokens<'_>> {
    let mut tokens = Tokens::new();
    while let Some(&first) = rest.as_bytes().first() {
        let mut negative = None;
        let (shape, length) = match first {
            b'0'..=b'9' => scan_number(rest.as_bytes()),
            b'.' => (
                Shape::Number,
                skip(rest.as_bytes(), 1, |byte| byte.is_ascii_digit()),
            ),
            b'a'..=b'z' => scan_word(rest, is_keyword),
            b'+' | b'-' => {
                negative = Some(first == b'-');
                rest = &rest[skip(rest.as_bytes(), 1, is_space)..];
                scan_signed(rest)?
            }
            _ if is_space(first) || first.is_ascii_punctuation() => {
                rest = &rest[1..];
                continue;
            }
            _ => return Err(Fault::Syntax),
        };
        if tokens.len() == MAX_TOKENS {
            return Err(Fault::Syntax);
        }
        let text;
        (text, rest) = rest.split_at(length);
        tokens.push(Token {
            shape,
            negative,
            text,
        });
    }
    Ok(tokens)
}

/// The first position from `start` on whose byte is not accepted.
fn skip(bytes: &[u8], start: usize, accept: impl Fn(u8) -> bool) -> usize {
    start
        + bytes[start..]
            .iter()
            .take_while(|&&byte| accept(byte))
            .count()
}

fn scan_number(bytes: &[u8]) -> (Shape, usize) {
    let end = skip(bytes, 0, |byte| byte.is_ascii_digit());
    match bytes.get(end) {
        Some(b':') => (
            Shape::Clock,
            skip(bytes, end, |byte| matches!(byte, b'0'..=b':' | b'.')),
        ),
        Some(&separator @ (b'-' | b'/' | b'.')) => {
            let second_end = skip(bytes, end + 1, |byte| byte.is_ascii_digit());
            if second_end == end + 1 {
                let accept = |byte: u8| byte.is_ascii_alphanumeric() || byte == separator;
                (Shape::Compound, skip(bytes, end, accept))
            } else if bytes.get(second_end) == Some(&separator) {
                let accept = |byte: u8| byte.is_ascii_digit() || byte == separator;
                (Shape::Compound, skip(bytes, end, accept))
            } else if separator == b'.' {
                (Shape::Number, second_end)
            } else {
                (Shape::Compound, second_end)
            }
        }
        _ => (Shape::Number, end),
    }
}

fn scan_word(text: &str, is_keyword: fn(&str) -> bool) -> (Shape, usize) {
    let bytes = text.as_bytes();
    let end = skip(bytes, 0, |byte| byte.is_ascii_lowercase());
    let goes_on = match bytes.get(end) {
        Some(b'-' | b'/' | b'.') => true,
        Some(b'+' | b'0'..=b'9') => !is_keyword(&text[..end]),
        _ => false,
    };
    if !goes_on {
        return (Shape::Word, end);
    }
    let accept = |byte: u8| byte.is_ascii_alphanumeric() || b"+-/_.:".contains(&byte);
    (Shape::Compound, skip(bytes, end, accept))
}

fn scan_signed(text: &str) -> Parsed<(Shape, usize)> {
    let bytes = text.as_bytes();
    match bytes.first() {
        Some(b'a'..=b'z') => Ok((
            Shape::Word,
            skip(bytes, 0, |byte| byte.is_ascii_lowercase()),
        )),
        Some(b'0'..=b'9') => {
            let end = skip(bytes, 0, |byte| matches!(byte, b'0'..=b':' | b'.' | b'-'));
            let shape = if text[..end].contains(':') {
                Shape::Clock
            } else {
                Shape::Number
            };
            Ok((shape, end))
        }
        _ => Err(Fault::Syntax),
    }
}

/// Digits, which it is a range error to have too many of.
pub(super) fn number<T: std::str::FromStr>(text: &str) -> Parsed<T> {
    if !is_digits(text) {
        return Err(Fault::Syntax);
    }
    text.parse().map_err(|_| Fault::FieldRange)
}

/// Splits `12.5` into `12` and 0.5.
pub(super) fn split_fraction(text: &str) -> Parsed<(&str, Option<f64>)> {
    let Some(point) = text.find('.') else {
        return Ok((text, None));
    };
    let fraction = match &text[point + 1..] {
        "" => 0.0,
        digits if is_digits(digits) => text[point..].parse().map_err(|_| Fault::Syntax)?,
        _ => return Err(Fault::Syntax),
    };
    Ok((&text[..point], Some(fraction)))
}

pub(super) fn fraction_to_micros(fraction: Option<f64>) -> i64 {
    (fraction.unwrap_or(0.0) * MICROS_PER_SECOND as f64).round_ties_even() as i64
}

/// Reads `h:m`, `h:m:s.f` or `m:s.f` as microseconds. The hours have no limit.
pub(super) fn parse_clock(text: &str, pair_has_seconds: bool) -> Parsed<i64> {
    let (text, fraction) = split_fraction(text)?;
    let parts: SmallVec<[i64; 3]> = text
        .split(':')
        .map(|part| if part.is_empty() { Ok(0) } else { number(part) })
        .collect::<Parsed<_>>()?;
    let (hours, minutes, seconds) = match parts[..] {
        [minutes, seconds] if pair_has_seconds || fraction.is_some() => (0, minutes, seconds),
        [hours, minutes] => (hours, minutes, 0),
        [hours, minutes, seconds] => (hours, minutes, seconds),
        _ => return Err(Fault::Syntax),
    };
    clock_micros(hours, minutes, seconds, fraction)
}

pub(super) fn clock_micros(
    hours: i64,
    minutes: i64,
    seconds: i64,
    fraction: Option<f64>,
) -> Parsed<i64> {
    // A 60th second is a leap second.
    if minutes > 59 || seconds > 60 {
        return Err(Fault::FieldRange);
    }
    let rest = minutes * MICROS_PER_MINUTE + seconds * MICROS_PER_SECOND;
    hours
        .checked_mul(MICROS_PER_HOUR)
        .and_then(|micros| micros.checked_add(rest + fraction_to_micros(fraction)))
        .ok_or(Fault::FieldRange)
}
