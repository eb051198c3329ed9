//! The text forms of values, as PostgreSQL reads and writes them with `DateStyle = 'ISO, MDY'`,
//! `IntervalStyle = postgres` and `bytea_output = hex`.

mod array;
mod bytea;
mod datetime_input;
mod datetime_output;
mod datetime_tokens;
mod float;
mod integer;
mod interval_input;
mod lexical;

use std::fmt;

pub(crate) use self::datetime_output::write_offset;
pub use self::float::{parse_f32, parse_f64};
pub use self::lexical::utf8;
pub(crate) use self::lexical::{
    checked_str, parse_digits, split_radix, split_sign, trim_space, without_separators,
};
use crate::modifier::{fit_string, padded};
use crate::{
    Error, Kind, Numeric, Result, SqlState, TimeZone, Timestamp, Type, Value, apply_modifier,
};

/// Longer names are cut.
pub const MAX_NAME_BYTES: usize = 63;

/// The settings of a session that text forms depend on.
#[derive(Clone, Debug)]
pub struct FormatSettings {
    pub zone: TimeZone,
    /// Above zero, floats get the fewest digits that read back exactly.
    pub extra_float_digits: i32,
    /// What `'now'` and `'today'` refer to.
    pub now: Timestamp,
}

impl Default for FormatSettings {
    fn default() -> Self {
        Self {
            zone: TimeZone::UTC,
            extra_float_digits: 1,
            now: Timestamp::default(),
        }
    }
}

/// Reads a value that is not NULL, and fits it to the type's modifier as an assignment does.
#[inline]
pub fn parse(text: &str, sql_type: Type, settings: &FormatSettings) -> Result<Value> {
    if sql_type.array {
        return array::parse(text, sql_type.element(), settings);
    }
    Ok(match sql_type.kind {
        Kind::Int2 | Kind::Int4 | Kind::Int8 => Value::Int(integer::parse(text, sql_type)?),
        Kind::Numeric => Value::Numeric(match sql_type.precision_scale() {
            Some((precision, scale)) => Numeric::parse_to_fit(text, precision, scale)?,
            None => text.parse()?,
        }),
        Kind::Text | Kind::Unknown => Value::text(text),
        Kind::Varchar => Value::text(fit_string(text, sql_type, false)?.0),
        Kind::Bpchar => {
            let (kept, padding) = fit_string(text, sql_type, false)?;
            Value::Bpchar(padded(kept, padding))
        }
        Kind::Date => Value::Date(datetime_input::parse_date(text, settings)?),
        Kind::Timestamp | Kind::TimestampTz => {
            let timestamp = datetime_input::parse_timestamp(text, sql_type.kind, settings)?;
            apply_modifier(timestamp.into(), sql_type, false)?
        }
        Kind::Interval => {
            let interval = interval_input::parse(text, sql_type.interval_fields())?;
            apply_modifier(interval.into(), sql_type, false)?
        }
        Kind::Bool => parse_bool(text)
            .ok_or_else(|| invalid_syntax(sql_type, text))?
            .into(),
        Kind::Float4 => parse_f32(text)?.into(),
        Kind::Float8 => parse_f64(text)?.into(),
        Kind::Oid | Kind::RegClass | Kind::RegType | Kind::RegNamespace => {
            integer::parse_oid(text, sql_type)?.into()
        }
        Kind::Name => Value::text(&text[..text.floor_char_boundary(MAX_NAME_BYTES)]),
        Kind::Char => Value::Int(bytea::parse_char(text).into()),
        Kind::Bytea => Value::Bytea(bytea::parse(text)?),
        Kind::Void => Value::text(""),
        Kind::Record => return Err(record_input()),
    })
}

/// Accepts `true`, `yes`, `on`, `1`, their opposites, and any prefix that is not ambiguous.
pub fn parse_bool(text: &str) -> Option<bool> {
    const SPELLINGS: [(&str, usize, bool); 8] = [
        ("true", 1, true),
        ("false", 1, false),
        ("yes", 1, true),
        ("no", 1, false),
        ("on", 2, true),
        ("off", 2, false),
        ("1", 1, true),
        ("0", 1, false),
    ];
    let text = trim_space(text);
    SPELLINGS.iter().find_map(|&(word, shortest, value)| {
        let prefix = word.get(..text.len())?;
        (text.len() >= shortest && prefix.eq_ignore_ascii_case(text)).then_some(value)
    })
}

/// Appends a value. NULL has no text.
pub fn write(value: &Value, sql_type: Type, settings: &FormatSettings, out: &mut Vec<u8>) {
    match value {
        Value::Null => {}
        Value::Bool(value) => out.push(if *value { b't' } else { b'f' }),
        Value::Int(value) if sql_type.kind == Kind::Char => bytea::write_char(*value as u8, out),
        Value::Int(0) if sql_type.kind.is_oid() && sql_type.kind != Kind::Oid => out.push(b'-'),
        Value::Int(value) => integer::write(*value, out),
        Value::Float(value) if sql_type.kind == Kind::Float4 => {
            float::write(*value as f32, settings.extra_float_digits, out);
        }
        Value::Float(value) => float::write(*value, settings.extra_float_digits, out),
        Value::Numeric(number) => number.write_text(out),
        Value::Text(text) | Value::Bpchar(text) => out.extend_from_slice(text.as_bytes()),
        Value::Bytea(bytes) => bytea::write(bytes, out),
        Value::Date(date) => datetime_output::write_date(*date, out),
        Value::Timestamp(timestamp) => {
            let zone = (sql_type.kind == Kind::TimestampTz).then_some(&settings.zone);
            datetime_output::write_timestamp(*timestamp, zone, out);
        }
        Value::Interval(interval) => datetime_output::write_interval(*interval, out),
        Value::Array(array) => array::write(array, sql_type.element(), settings, out),
        Value::Record(fields) => array::write_record(fields, settings, out),
    }
}

pub fn to_string(value: &Value, sql_type: Type, settings: &FormatSettings) -> String {
    let mut bytes = Vec::new();
    write(value, sql_type, settings, &mut bytes);
    String::from_utf8(bytes).expect("text forms are UTF-8")
}

#[cold]
pub(crate) fn invalid_syntax(type_name: impl fmt::Display, text: &str) -> Error {
    let message = format!("invalid input syntax for type {type_name}: \"{text}\"");
    Error::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
}

pub(crate) fn record_input() -> Error {
    Error::unsupported("input of anonymous composite types")
}
