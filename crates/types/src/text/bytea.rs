//! `bytea`, and the one-byte `"char"`, which shares its octal escapes.

use ecow::EcoVec;

use crate::{Error, Result, SqlState};

pub(super) fn parse(text: &str) -> Result<EcoVec<u8>> {
    let bytes = match text.strip_prefix("\\x") {
        Some(digits) => parse_hex(digits)?,
        None => parse_escaped(text.as_bytes())?,
    };
    Ok(bytes.as_slice().into())
}

/// White space may stand between the pairs of digits.
fn parse_hex(text: &str) -> Result<Vec<u8>> {
    let invalid = |message: String| Error::new(SqlState::INVALID_PARAMETER_VALUE, message);
    let digit = |character: char| {
        let digit = character.to_digit(16);
        digit.ok_or_else(|| invalid(format!("invalid hexadecimal digit: \"{character}\"")))
    };
    let mut bytes = Vec::with_capacity(text.len() / 2);
    let mut characters = text.chars();
    while let Some(first) = characters.find(|c| !matches!(c, ' ' | '\t' | '\n' | '\r')) {
        let high = digit(first)?;
        let second = characters
            .next()
            .ok_or_else(|| invalid("invalid hexadecimal data: odd number of digits".into()))?;
        bytes.push((high << 4 | digit(second)?) as u8);
    }
    Ok(bytes)
}

fn parse_escaped(mut text: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(text.len());
    while let Some(backslash) = memchr::memchr(b'\\', text) {
        bytes.extend_from_slice(&text[..backslash]);
        let (byte, rest) = match &text[backslash..] {
            [b'\\', b'\\', rest @ ..] => (b'\\', rest),
            escape => octal_escape(escape).ok_or_else(|| {
                let message = "invalid input syntax for type bytea";
                Error::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
            })?,
        };
        bytes.push(byte);
        text = rest;
    }
    bytes.extend_from_slice(text);
    Ok(bytes)
}

fn octal_escape(text: &[u8]) -> Option<(u8, &[u8])> {
    match text {
        [
            b'\\',
            high @ b'0'..=b'3',
            middle @ b'0'..=b'7',
            low @ b'0'..=b'7',
            rest @ ..,
        ] => Some((
            (high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'),
            rest,
        )),
        _ => None,
    }
}

pub(super) fn write(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(b"\\x");
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    hex::encode_to_slice(bytes, &mut out[start..]).expect("there are two digits for each byte");
}

pub(super) fn parse_char(text: &str) -> u8 {
    match octal_escape(text.as_bytes()) {
        Some((byte, [])) => byte,
        _ => text.bytes().next().unwrap_or(0),
    }
}

pub(super) fn write_char(byte: u8, out: &mut Vec<u8>) {
    match byte {
        0 => {}
        1..0x80 => out.push(byte),
        _ => out.extend_from_slice(format!("\\{byte:03o}").as_bytes()),
    }
}
