//! Values as keys that sort correctly when compared as bytes.
//!
//! For values of one type, the order of the keys is the order of the values, equal values give
//! equal keys, and no key is a prefix of another, so keys can be strung together. NULL is the single
//! byte 0x00 or 0xff, and no other key starts with either. A descending key is the ascending one
//! with every bit flipped. Keys lose what comparisons ignore, so they are not decoded.
//!
//! These bytes are stored: they must never change.

use serde::{Deserialize, Serialize};

use crate::{Kind, Numeric, Type, Value, canonical_float, trim_padding};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyOrder {
    pub descending: bool,
    pub nulls_first: bool,
}

impl KeyOrder {
    /// SQL's `ASC`, with nulls last.
    pub const ASCENDING: Self = Self {
        descending: false,
        nulls_first: false,
    };
    /// SQL's `DESC`, with nulls first.
    pub const DESCENDING: Self = Self {
        descending: true,
        nulls_first: true,
    };
}

/// Starts a value whose own first byte could be anything.
const PRESENT: u8 = 0x01;
/// Ends a list, and sorts before any further item.
const END: u8 = 0x00;
/// Starts the integer 0. Each byte of a larger integer adds one, each of a negative one takes one.
const INTEGER_ZERO: u8 = 0x80;

/// The whole key of NULL.
pub fn null_marker(order: KeyOrder) -> u8 {
    if order.nulls_first { 0x00 } else { 0xff }
}

#[inline]
pub fn encode(value: &Value, order: KeyOrder, out: &mut Vec<u8>) {
    if value.is_null() {
        return out.push(null_marker(order));
    }
    let start = out.len();
    encode_ascending(value, out);
    if order.descending {
        invert(&mut out[start..]);
    }
}

/// The first key after all that start with `prefix`, if there is one.
pub fn prefix_end(prefix: &[u8]) -> Option<Vec<u8>> {
    let last = prefix.iter().rposition(|&byte| byte != 0xff)?;
    let mut end = prefix[..=last].to_vec();
    end[last] += 1;
    Some(end)
}

/// The length of the ascending key of one `value_type` with which `key` starts. `None` if it is cut
/// short, or is a record's, whose fields have no known types.
pub fn encoded_length(value_type: Type, key: &[u8]) -> Option<usize> {
    let integer_end = |start: usize| {
        let first = *key.get(start)?;
        let digits = first.checked_sub(INTEGER_ZERO).unwrap_or(!first & 0x7f);
        Some(start + 1 + usize::from(digits))
    };
    let after = |byte: u8, start: usize| Some(start + memchr::memchr(byte, key.get(start..)?)? + 1);
    let length = match (value_type.kind, *key.first()?) {
        (_, 0x00 | 0xff) => 1,
        _ if value_type.array => {
            let mut end = 1;
            while *key.get(end)? != END {
                end += encoded_length(value_type.element(), &key[end..])?;
            }
            let dimensions = match key.get(end + 1..)? {
                [INTEGER_ZERO, ..] => 0,
                count => usize::from(*count.get(1)?),
            };
            (0..1 + 2 * dimensions).try_fold(end + 1, |end, _| integer_end(end))?
        }
        (Kind::Record, _) => return None,
        (Kind::Float4 | Kind::Float8, _) => 9,
        (Kind::Interval, _) => integer_end(0)? + 4,
        // Flipping the bits of an integer's first byte leaves the length that it stands for.
        (Kind::Numeric, 2) => after(!END, integer_end(1)?)?,
        (Kind::Numeric, 4) => after(END, integer_end(1)?)?,
        (Kind::Numeric, _) => 1,
        (_, PRESENT) => memchr::memmem::find(key, &[0x00, 0x01])? + 2,
        _ => integer_end(0)?,
    };
    (length <= key.len()).then_some(length)
}

fn encode_ascending(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.push(null_marker(KeyOrder::ASCENDING)),
        Value::Bool(value) => encode_integer((*value).into(), out),
        Value::Int(value) => encode_integer(*value, out),
        Value::Date(date) => encode_integer(date.0.into(), out),
        Value::Timestamp(timestamp) => encode_integer(timestamp.0, out),
        Value::Float(value) => {
            let bits = canonical_float(*value).to_bits();
            let ordered = if bits >> 63 == 1 {
                !bits
            } else {
                bits | 1 << 63
            };
            out.push(PRESENT);
            out.extend_from_slice(&ordered.to_be_bytes());
        }
        Value::Numeric(number) => encode_numeric(number, out),
        Value::Text(text) => encode_bytes(text.as_bytes(), out),
        Value::Bpchar(text) => encode_bytes(trim_padding(text).as_bytes(), out),
        Value::Bytea(bytes) => encode_bytes(bytes, out),
        Value::Interval(interval) => {
            let span = interval.span();
            encode_integer((span >> 32) as i64, out);
            out.extend_from_slice(&(span as u32).to_be_bytes());
        }
        Value::Array(array) => {
            encode_list(&array.elements, out);
            array
                .shape()
                .for_each(|part| encode_integer(part.into(), out));
        }
        Value::Record(fields) => encode_list(fields, out),
    }
}

fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

#[inline]
fn encode_integer(value: i64, out: &mut Vec<u8>) {
    let significant = if value < 0 { !value } else { value };
    let length = (i64::BITS - significant.leading_zeros()).div_ceil(8) as u8;
    out.push(if value < 0 {
        INTEGER_ZERO - 1 - length
    } else {
        INTEGER_ZERO + length
    });
    out.extend_from_slice(&value.to_be_bytes()[usize::from(8 - length)..]);
}

/// A zero byte is written as 00 ff, and 00 01 ends the string.
fn encode_bytes(mut bytes: &[u8], out: &mut Vec<u8>) {
    out.reserve(bytes.len() + 3);
    out.push(PRESENT);
    while let Some(zero) = memchr::memchr(0, bytes) {
        out.extend_from_slice(&bytes[..=zero]);
        out.push(0xff);
        bytes = &bytes[zero + 1..];
    }
    out.extend_from_slice(bytes);
    out.extend_from_slice(&[0x00, 0x01]);
}

fn encode_list(values: &[Value], out: &mut Vec<u8>) {
    out.push(PRESENT);
    values.iter().for_each(|value| encode_ascending(value, out));
    out.push(END);
}

/// A class byte; then, unless it says everything, the exponent and the digits in pairs.
fn encode_numeric(number: &Numeric, out: &mut Vec<u8>) {
    out.push(match (number.is_negative(), number.is_finite()) {
        (true, false) => 1,
        (true, true) => 2,
        _ if number.is_zero() => 3,
        (false, true) => 4,
        _ if number.is_infinite() => 5,
        _ => 6,
    });
    if number.is_zero() || !number.is_finite() {
        return;
    }
    let start = out.len();
    number.with_digits(|digits| {
        encode_integer(digits.len() as i64 - i64::from(number.scale()), out);
        let zeros = digits
            .iter()
            .rev()
            .take_while(|&&digit| digit == b'0')
            .count();
        for pair in digits[..digits.len() - zeros].chunks(2) {
            out.push(1 + (pair[0] - b'0') * 10 + pair.get(1).map_or(0, |digit| digit - b'0'));
        }
    });
    out.push(END);
    if number.is_negative() {
        invert(&mut out[start..]);
    }
}
