//! Small pieces that the parsers share: UTF-8, white space, signs and digits.

use std::borrow::Cow;
use std::str::FromStr;

use crate::{Error, Result, SqlState};

/// Checks text from a client: UTF-8 without NUL, or 22021.
#[inline]
pub fn utf8(bytes: &[u8]) -> Result<&str> {
    match checked_str(bytes) {
        Some(text) if memchr::memchr(0, bytes).is_none() => Ok(text),
        _ => Err(invalid_encoding(bytes)),
    }
}

#[inline]
pub(crate) fn checked_str(bytes: &[u8]) -> Option<&str> {
    if bytes.is_ascii() {
        // SAFETY: ASCII is UTF-8. On short strings this check is much cheaper than the general one.
        return Some(unsafe { str::from_utf8_unchecked(bytes) });
    }
    simdutf8::basic::from_utf8(bytes).ok()
}

#[cold]
fn invalid_encoding(bytes: &[u8]) -> Error {
    let valid = str::from_utf8(bytes).map_or_else(|error| error.valid_up_to(), str::len);
    let rest = &bytes[memchr::memchr(0, &bytes[..valid]).unwrap_or(valid)..];
    let length = match rest.first().map(|byte| byte.leading_ones()) {
        Some(length @ 2..=4) => length as usize,
        _ => 1,
    };
    let sequence: Vec<_> = rest
        .iter()
        .take(length)
        .map(|byte| format!("{byte:#04x}"))
        .collect();
    let message = format!(
        "invalid byte sequence for encoding \"UTF8\": {}",
        sequence.join(" ")
    );
    Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
}

/// C's `isspace`, which unlike Rust's includes the vertical tab.
#[inline]
pub(super) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

#[inline]
pub(crate) fn trim_space(text: &str) -> &str {
    text.trim_matches(|character| u8::try_from(character).is_ok_and(is_space))
}

/// Whether `text` starts with a minus, and what follows its sign.
#[inline]
pub(crate) fn split_sign(text: &str) -> (bool, &str) {
    match text.as_bytes().first() {
        Some(b'-') => (true, &text[1..]),
        Some(b'+') => (false, &text[1..]),
        _ => (false, text),
    }
}

/// The radix that a prefix such as `0x` or `0b_` announces, and what follows it.
pub(crate) fn split_radix(text: &str) -> (u32, &str) {
    let radix = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => 16,
        [b'0', b'o' | b'O', ..] => 8,
        [b'0', b'b' | b'B', ..] => 2,
        _ => return (10, text),
    };
    (radix, text[2..].strip_prefix('_').unwrap_or(&text[2..]))
}

/// The digits of `1_000`, or `None` if `text` is not digits with single underscores between them.
pub(crate) fn without_separators(text: &str, radix: u32) -> Option<Cow<'_, str>> {
    let all_digits = |text: &str| text.chars().all(|character| character.is_digit(radix));
    if all_digits(text) {
        return Some(text.into());
    }
    let valid = text
        .split('_')
        .all(|group| !group.is_empty() && all_digits(group));
    valid.then(|| text.replace('_', "").into())
}

pub(super) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// A number of decimal digits alone, with no sign.
pub(crate) fn parse_digits<T: FromStr>(text: &str) -> Option<T> {
    is_digits(text).then(|| text.parse().ok())?
}
