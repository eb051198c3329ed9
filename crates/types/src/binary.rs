//! The binary forms of PostgreSQL's protocol and of binary COPY.

use crate::datetime::{Date, Interval, Timestamp};
use crate::numeric::Groups;
use crate::{
    Array, Dimension, Dimensions, Error, Kind, Numeric, Result, SqlState, Type, Value,
    apply_modifier, text,
};

const POSITIVE: u16 = 0x0000;
const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xc000;
const INFINITY: u16 = 0xd000;
const NEG_INFINITY: u16 = 0xf000;
const MAX_NUMERIC_SCALE: u16 = 0x3fff;
/// PostgreSQL sends some bits of an infinity's sign in place of its scale.
const INFINITY_SCALE: u16 = 32;
const NULL_LENGTH: i32 = -1;

/// Reads a value that is not NULL, and fits it to the type's modifier as an assignment does.
pub fn parse(bytes: &[u8], sql_type: Type) -> Result<Value> {
    let mut input = Input(bytes);
    let value = if sql_type.array {
        input.array(sql_type.element())?
    } else {
        apply_modifier(input.scalar(sql_type)?, sql_type, false)?
    };
    if !input.0.is_empty() {
        return Err(invalid("incorrect binary data format"));
    }
    Ok(value)
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_BINARY_REPRESENTATION, message)
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or_else(|| {
            Error::new(
                SqlState::PROTOCOL_VIOLATION,
                "insufficient data left in message",
            )
        })?;
        self.0 = rest;
        Ok(*bytes)
    }

    fn u16(&mut self) -> Result<u16> {
        self.take().map(u16::from_be_bytes)
    }

    fn i32(&mut self) -> Result<i32> {
        self.take().map(i32::from_be_bytes)
    }

    fn i64(&mut self) -> Result<i64> {
        self.take().map(i64::from_be_bytes)
    }

    fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    fn scalar(&mut self, sql_type: Type) -> Result<Value> {
        Ok(match sql_type.kind {
            Kind::Bool => Value::Bool(self.take()? != [0]),
            Kind::Char => Value::Int(u8::from_be_bytes(self.take()?).into()),
            Kind::Int2 => i16::from_be_bytes(self.take()?).into(),
            Kind::Int4 => self.i32()?.into(),
            Kind::Int8 => self.i64()?.into(),
            Kind::Oid | Kind::RegClass | Kind::RegType | Kind::RegNamespace => {
                u32::from_be_bytes(self.take()?).into()
            }
            Kind::Float4 => f32::from_be_bytes(self.take()?).into(),
            Kind::Float8 => f64::from_be_bytes(self.take()?).into(),
            Kind::Numeric => self.numeric()?.into(),
            Kind::Name if self.0.len() > text::MAX_NAME_BYTES => {
                return Err(Error::new(SqlState::NAME_TOO_LONG, "identifier too long"));
            }
            Kind::Text | Kind::Varchar | Kind::Name | Kind::Unknown | Kind::Void => {
                text::utf8(self.rest())?.into()
            }
            Kind::Bpchar => Value::Bpchar(text::utf8(self.rest())?.into()),
            Kind::Bytea => Value::bytea(self.rest()),
            Kind::Date => match Date(self.i32()?) {
                date if date.is_finite() => Date::checked(date.0.into())?.into(),
                infinity => infinity.into(),
            },
            Kind::Timestamp | Kind::TimestampTz => match Timestamp(self.i64()?) {
                timestamp if timestamp.is_finite() => Timestamp::checked(timestamp.0)?.into(),
                infinity => infinity.into(),
            },
            Kind::Interval => Value::Interval(Interval {
                micros: self.i64()?,
                days: self.i32()?,
                months: self.i32()?,
            }),
            Kind::Record => return Err(text::record_input()),
        })
    }

    fn numeric(&mut self) -> Result<Numeric> {
        let invalid = |part| invalid(format!("invalid {part} in external \"numeric\" value"));
        let (count, weight, sign, scale) = (self.u16()?, self.u16()?, self.u16()?, self.u16()?);
        if scale > MAX_NUMERIC_SCALE {
            return Err(invalid("scale"));
        }
        let groups: Vec<u16> = (0..count).map(|_| self.u16()).collect::<Result<_>>()?;
        if groups.iter().any(|&group| group > 9999) {
            return Err(invalid("digit"));
        }
        match sign {
            POSITIVE | NEGATIVE => Numeric::from_groups(&Groups {
                negative: sign == NEGATIVE,
                weight: weight as i16,
                scale,
                groups,
            }),
            NAN => Ok(Numeric::NAN),
            INFINITY => Ok(Numeric::INFINITY),
            NEG_INFINITY => Ok(Numeric::NEG_INFINITY),
            _ => Err(invalid("sign")),
        }
    }

    fn array(&mut self, element_type: Type) -> Result<Value> {
        let rank = self.i32()?;
        if rank < 0 {
            return Err(invalid(format!("invalid number of dimensions: {rank}")));
        }
        if rank as usize > Array::MAX_DIMENSIONS {
            return Err(Array::too_many_dimensions());
        }
        if !matches!(self.i32()?, 0 | 1) {
            return Err(invalid("invalid array flags"));
        }
        let (sent, expected) = (self.i32()? as u32, element_type.oid());
        if sent != expected {
            let name = element_type.unmodified();
            let message = format!(
                "binary data has array element type {sent} instead of expected {expected} ({name})"
            );
            return Err(Error::new(SqlState::DATATYPE_MISMATCH, message));
        }
        let mut dimensions = Dimensions::new();
        for _ in 0..rank {
            dimensions.push(Dimension {
                length: self.i32()?,
                lower: self.i32()?,
            });
        }
        let elements = (0..Array::count_elements(&dimensions)?)
            .map(|_| self.element(element_type))
            .collect::<Result<_>>()?;
        Ok(Array::with_dimensions(dimensions, elements)?.into())
    }

    fn element(&mut self, sql_type: Type) -> Result<Value> {
        let length = self.i32()?;
        if length == NULL_LENGTH {
            return Ok(Value::Null);
        }
        let bytes = usize::try_from(length)
            .ok()
            .and_then(|length| self.0.split_off(..length));
        parse(
            bytes.ok_or_else(|| invalid("insufficient data left in message"))?,
            sql_type,
        )
    }
}

/// Appends a value without its length. NULL has no bytes.
pub fn write(value: &Value, sql_type: Type, out: &mut Vec<u8>) -> Result<()> {
    match (value, sql_type.kind) {
        (Value::Null, _) => {}
        (Value::Array(array), _) => write_array(array, sql_type.element(), out)?,
        (Value::Bool(value), Kind::Bool) => out.push((*value).into()),
        (Value::Int(value), Kind::Char) => out.push(*value as u8),
        (Value::Int(value), Kind::Int2) => out.extend((*value as i16).to_be_bytes()),
        (Value::Int(value), Kind::Int8) => out.extend(value.to_be_bytes()),
        (Value::Int(value), kind) if kind == Kind::Int4 || kind.is_oid() => {
            out.extend((*value as u32).to_be_bytes());
        }
        (Value::Float(value), Kind::Float4) => out.extend((*value as f32).to_be_bytes()),
        (Value::Float(value), Kind::Float8) => out.extend(value.to_be_bytes()),
        (Value::Numeric(number), Kind::Numeric) => write_numeric(number, out),
        (Value::Text(text) | Value::Bpchar(text), kind)
            if kind.is_string() || matches!(kind, Kind::Unknown | Kind::Void) =>
        {
            out.extend_from_slice(text.as_bytes());
        }
        (Value::Bytea(bytes), Kind::Bytea) => out.extend_from_slice(bytes),
        (Value::Date(date), Kind::Date) => out.extend(date.0.to_be_bytes()),
        (Value::Timestamp(timestamp), Kind::Timestamp | Kind::TimestampTz) => {
            out.extend(timestamp.0.to_be_bytes());
        }
        (Value::Interval(interval), Kind::Interval) => {
            out.extend(interval.micros.to_be_bytes());
            out.extend(interval.days.to_be_bytes());
            out.extend(interval.months.to_be_bytes());
        }
        (Value::Record(fields), Kind::Record) => {
            out.extend((fields.len() as i32).to_be_bytes());
            for (field, field_type) in fields.fields() {
                out.extend(field_type.oid().to_be_bytes());
                write_with_length(field, field_type, out)?;
            }
        }
        _ => {
            return Err(Error::internal(format!(
                "cannot send {value:?} as {sql_type}"
            )));
        }
    }
    Ok(())
}

/// Appends a value after its length in four bytes, which is -1 for NULL.
pub fn write_with_length(value: &Value, sql_type: Type, out: &mut Vec<u8>) -> Result<()> {
    out.extend(NULL_LENGTH.to_be_bytes());
    if !value.is_null() {
        let start = out.len();
        write(value, sql_type, out)?;
        let length = i32::try_from(out.len() - start).map_err(|_| {
            Error::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                "value is too long to send",
            )
        })?;
        out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }
    Ok(())
}

fn write_numeric(number: &Numeric, out: &mut Vec<u8>) {
    let parts = number.to_groups();
    let (sign, scale) = match (number.is_infinite(), parts.negative) {
        _ if number.is_nan() => (NAN, 0),
        (true, true) => (NEG_INFINITY, INFINITY_SCALE),
        (true, false) => (INFINITY, INFINITY_SCALE),
        (false, true) => (NEGATIVE, parts.scale),
        (false, false) => (POSITIVE, parts.scale),
    };
    let header = [parts.groups.len() as u16, parts.weight as u16, sign, scale];
    out.extend(
        header
            .iter()
            .chain(&parts.groups)
            .flat_map(|word| word.to_be_bytes()),
    );
}

fn write_array(array: &Array, element_type: Type, out: &mut Vec<u8>) -> Result<()> {
    out.extend((array.dimensions.len() as i32).to_be_bytes());
    out.extend(i32::from(array.elements.iter().any(Value::is_null)).to_be_bytes());
    out.extend(element_type.oid().to_be_bytes());
    for dimension in &array.dimensions {
        out.extend(dimension.length.to_be_bytes());
        out.extend(dimension.lower.to_be_bytes());
    }
    (array.elements.iter()).try_for_each(|element| write_with_length(element, element_type, out))
}
