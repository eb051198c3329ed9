//! Integers and OIDs.

use super::lexical::is_digits;
use super::{invalid_syntax, split_radix, split_sign, trim_space, without_separators};
use crate::{Error, Kind, Oid, Result, SqlState, Type};

#[inline]
pub(super) fn parse(text: &str, sql_type: Type) -> Result<i64> {
    let value = match text.parse::<i64>() {
        Ok(value) => value,
        Err(_) => parse_any_spelling(text, sql_type)?,
    };
    match sql_type.kind {
        Kind::Int2 if i16::try_from(value).is_err() => Err(out_of_range(text, sql_type)),
        Kind::Int4 if i32::try_from(value).is_err() => Err(out_of_range(text, sql_type)),
        _ => Ok(value),
    }
}

fn parse_any_spelling(text: &str, sql_type: Type) -> Result<i64> {
    let (negative, unsigned) = split_sign(trim_space(text));
    let (radix, digits) = split_radix(unsigned);
    let digits = without_separators(digits, radix)
        .filter(|digits| !digits.is_empty())
        .ok_or_else(|| invalid_syntax(sql_type, text))?;
    i128::from_str_radix(&digits, radix)
        .ok()
        .and_then(|magnitude| i64::try_from(if negative { -magnitude } else { magnitude }).ok())
        .ok_or_else(|| out_of_range(text, sql_type))
}

/// A negative number stands for the OID with the same 32 bits. Names need a catalog, so the binder
/// resolves them.
pub(super) fn parse_oid(text: &str, sql_type: Type) -> Result<Oid> {
    if sql_type.kind != Kind::Oid {
        if text == "-" {
            return Ok(0);
        }
        if !is_digits(text) {
            return Err(Error::unsupported(format!(
                "a name as a value of type {sql_type} here"
            )));
        }
    }
    let value = parse(text, Type::OID)?;
    if !(i64::from(i32::MIN)..=i64::from(Oid::MAX)).contains(&value) {
        return Err(out_of_range(text, Type::OID));
    }
    Ok(value as Oid)
}

#[inline]
pub(super) fn write(value: i64, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

/// With leading zeros up to `width` digits.
#[inline]
pub(super) fn write_padded(value: u64, width: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(value);
    out.resize(out.len() + width.saturating_sub(digits.len()), b'0');
    out.extend_from_slice(digits.as_bytes());
}

#[cold]
fn out_of_range(text: &str, sql_type: Type) -> Error {
    let message = format!("value \"{text}\" is out of range for type {sql_type}");
    Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
}
