//! Rows as the row store keeps them: a count, then that many tagged values.
//!
//! A value's position is its column id. Tags make a row readable without its table's descriptor,
//! and every value can be skipped without being decoded. Counts and lengths are LEB128, and other
//! numbers little-endian. These bytes are stored: add tags, but never change one.

use crate::modifier::padded;
use crate::text::checked_str;
use crate::{
    Array, Date, Dimension, Error, Interval, Numeric, Record, Result, Timestamp, Type, Value,
    trim_padding,
};

const NULL: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const FLOAT: u8 = 3;
const DATE: u8 = 4;
const TIMESTAMP: u8 = 5;
const INTERVAL: u8 = 6;
const NAN: u8 = 7;
const INFINITY: u8 = 8;
const NEG_INFINITY: u8 = 9;
/// A length and the text without its padding, then the number of spaces.
const BPCHAR: u8 = 10;
// The next five are followed by a length and that many bytes.
const TEXT: u8 = 11;
const BYTEA: u8 = 12;
/// A two-byte scale, then the mantissa.
const BIG_NUMERIC: u8 = 13;
/// The number of dimensions, the lower bound and length of each, then the elements as a row.
const ARRAY: u8 = 14;
/// A row that holds the OID of each field's type and then its value.
const RECORD: u8 = 15;
/// Plus the number of bytes, up to 8, of an integer in zigzag form.
const INTEGER: u8 = 16;
const LONGEST_INTEGER: u8 = INTEGER + 8;
/// Likewise for a mantissa, which a one-byte scale follows.
const DECIMAL: u8 = 32;
const LONGEST_DECIMAL: u8 = DECIMAL + 8;
/// Plus the length, below 128, of a text.
const SHORT_TEXT: u8 = 128;

/// No value is longer, so a larger count of spaces is damage.
const MAX_PADDING: usize = 1 << 30;

#[inline]
pub fn encode(values: &[Value], out: &mut Vec<u8>) {
    encode_iter(values.iter(), out);
}

pub fn encode_iter<'a>(values: impl ExactSizeIterator<Item = &'a Value>, out: &mut Vec<u8>) {
    put_length(values.len(), out);
    values.for_each(|value| encode_value(value, out));
}

/// Starts a row, for a caller that goes on to [`encode_value`] each of its `width` values.
#[inline]
pub fn encode_width(width: usize, out: &mut Vec<u8>) {
    put_length(width, out);
}

#[inline]
pub fn encode_value(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.push(NULL),
        Value::Bool(value) => out.push(if *value { TRUE } else { FALSE }),
        Value::Int(value) => put_integer(INTEGER, *value, out),
        Value::Float(value) => put_fixed(FLOAT, value.to_le_bytes(), out),
        Value::Date(date) => put_fixed(DATE, date.0.to_le_bytes(), out),
        Value::Timestamp(timestamp) => put_fixed(TIMESTAMP, timestamp.0.to_le_bytes(), out),
        Value::Numeric(number) => match number.as_small() {
            Some((mantissa, scale @ ..=255)) => {
                put_integer(DECIMAL, mantissa, out);
                out.push(scale as u8);
            }
            _ => put_rare_numeric(number, out),
        },
        Value::Text(text) if text.len() < 128 => {
            out.push(SHORT_TEXT + text.len() as u8);
            out.extend_from_slice(text.as_bytes());
        }
        Value::Text(text) => put_bytes(TEXT, text.as_bytes(), out),
        Value::Bpchar(text) => {
            let trimmed = trim_padding(text);
            put_bytes(BPCHAR, trimmed.as_bytes(), out);
            put_length(text.len() - trimmed.len(), out);
        }
        Value::Bytea(bytes) => put_bytes(BYTEA, bytes, out),
        Value::Interval(interval) => {
            put_fixed(INTERVAL, interval.months.to_le_bytes(), out);
            out.extend_from_slice(&interval.days.to_le_bytes());
            out.extend_from_slice(&interval.micros.to_le_bytes());
        }
        Value::Array(array) => {
            let mut header = vec![array.dimensions.len() as u8];
            for dimension in &array.dimensions {
                header.extend_from_slice(&dimension.lower.to_le_bytes());
                header.extend_from_slice(&dimension.length.to_le_bytes());
            }
            put_nested(ARRAY, header, &array.elements, out);
        }
        Value::Record(record) => put_record(record, out),
    }
}

#[inline(never)]
fn put_nested(tag: u8, mut body: Vec<u8>, values: &[Value], out: &mut Vec<u8>) {
    encode(values, &mut body);
    put_bytes(tag, &body, out);
}

#[inline(never)]
fn put_record(record: &Record, out: &mut Vec<u8>) {
    let typed = record
        .fields()
        .flat_map(|(value, field_type)| [field_type.oid().into(), value.clone()]);
    put_nested(RECORD, Vec::new(), &typed.collect::<Vec<_>>(), out);
}

fn put_rare_numeric(number: &Numeric, out: &mut Vec<u8>) {
    if number.is_finite() {
        let (scale, mantissa) = (
            (number.scale() as u16).to_le_bytes(),
            number.mantissa_bytes(),
        );
        out.push(BIG_NUMERIC);
        put_length(scale.len() + mantissa.len(), out);
        out.extend_from_slice(&scale);
        out.extend_from_slice(&mantissa);
    } else if number.is_nan() {
        out.push(NAN);
    } else {
        out.push(if number.is_negative() {
            NEG_INFINITY
        } else {
            INFINITY
        });
    }
}

#[inline]
fn put_fixed<const N: usize>(tag: u8, bytes: [u8; N], out: &mut Vec<u8>) {
    out.push(tag);
    out.extend_from_slice(&bytes);
}

#[inline]
fn put_integer(base_tag: u8, value: i64, out: &mut Vec<u8>) {
    let zigzag = (value << 1 ^ value >> 63) as u64;
    let unused = zigzag.leading_zeros() as usize / 8;
    // A copy of fixed size and a cut beat a copy of varying size.
    put_fixed(base_tag + 8 - unused as u8, zigzag.to_le_bytes(), out);
    out.truncate(out.len() - unused);
}

#[inline]
fn put_bytes(tag: u8, bytes: &[u8], out: &mut Vec<u8>) {
    out.push(tag);
    put_length(bytes.len(), out);
    out.extend_from_slice(bytes);
}

#[inline]
fn put_length(mut length: usize, out: &mut Vec<u8>) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}

/// A stored value that borrows from its row. Text is not yet checked to be UTF-8.
#[derive(Clone, Copy, Debug)]
pub enum ValueRef<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Decimal {
        mantissa: i64,
        scale: u16,
    },
    Text(&'a [u8]),
    Bpchar {
        trimmed: &'a [u8],
        padding: usize,
    },
    Bytea(&'a [u8]),
    Date(Date),
    Timestamp(Timestamp),
    /// Any other value, as [`encode_value`] wrote it.
    Encoded(&'a [u8]),
}

impl ValueRef<'_> {
    #[inline]
    pub fn to_value(self) -> Result<Value> {
        Ok(match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(value),
            Self::Int(value) => Value::Int(value),
            Self::Float(value) => Value::Float(value),
            Self::Decimal { mantissa, scale } => Value::Numeric(Numeric::small(mantissa, scale)),
            Self::Text(bytes) => Value::text(checked_str(bytes).ok_or_else(damaged)?),
            Self::Bpchar { trimmed, padding } => {
                Value::Bpchar(padded(checked_str(trimmed).ok_or_else(damaged)?, padding))
            }
            Self::Bytea(bytes) => Value::bytea(bytes),
            Self::Date(date) => Value::Date(date),
            Self::Timestamp(timestamp) => Value::Timestamp(timestamp),
            Self::Encoded(bytes) => return decode_rare(bytes),
        })
    }
}

/// Reads a row's values in order. Past the last one it gives NULLs.
#[derive(Clone)]
pub struct Reader<'a> {
    input: Input<'a>,
    width: usize,
    remaining: usize,
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(row: &'a [u8]) -> Result<Self> {
        let mut input = Input(row);
        match input.length() {
            Some(width) if width <= input.0.len() => Ok(Self {
                input,
                width,
                remaining: width,
            }),
            _ => Err(damaged()),
        }
    }

    /// How many values the row holds.
    #[inline]
    pub fn width(&self) -> usize {
        self.width
    }

    #[inline]
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    #[inline]
    pub fn skip(&mut self) -> Result<()> {
        self.next_ref().map(drop)
    }

    #[inline]
    #[expect(
        clippy::should_implement_trait,
        reason = "a row never runs out of values"
    )]
    pub fn next(&mut self) -> Result<Value> {
        self.next_ref()?.to_value()
    }

    #[inline(always)]
    pub fn next_ref(&mut self) -> Result<ValueRef<'a>> {
        if self.remaining == 0 {
            return Ok(ValueRef::Null);
        }
        self.remaining -= 1;
        self.input.value().ok_or_else(damaged)
    }

    /// The next value's bytes, for copying it to another row.
    #[inline]
    pub fn next_encoded(&mut self) -> Result<&'a [u8]> {
        if self.remaining == 0 {
            return Ok(&[NULL]);
        }
        let start = self.input.0;
        self.skip()?;
        Ok(&start[..start.len() - self.input.0.len()])
    }
}

pub fn decode(row: &[u8]) -> Result<Vec<Value>> {
    let mut reader = Reader::new(row)?;
    let mut values = Vec::with_capacity(reader.width());
    for _ in 0..reader.width() {
        values.push(reader.next()?);
    }
    Ok(values)
}

pub fn decode_value(bytes: &[u8]) -> Result<Value> {
    let mut input = Input(bytes);
    match input.value() {
        Some(value) if input.0.is_empty() => value.to_value(),
        _ => Err(damaged()),
    }
}

fn decode_rare(bytes: &[u8]) -> Result<Value> {
    let mut input = Input(bytes);
    match input.byte() {
        Some(NAN) => Ok(Numeric::NAN.into()),
        Some(INFINITY) => Ok(Numeric::INFINITY.into()),
        Some(NEG_INFINITY) => Ok(Numeric::NEG_INFINITY.into()),
        Some(INTERVAL) => input.interval().map(Value::Interval).ok_or_else(damaged),
        Some(BIG_NUMERIC) => input.big_numeric().map(Value::Numeric).ok_or_else(damaged),
        Some(ARRAY) => input.array().map(Value::from).ok_or_else(damaged),
        Some(RECORD) => input.record().ok_or_else(damaged),
        _ => decode_value(bytes),
    }
}

#[cold]
fn damaged() -> Error {
    Error::corrupted("stored row is damaged")
}

/// The bytes not yet read. `None` means that they are damaged.
#[derive(Clone)]
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    #[inline(always)]
    fn value(&mut self) -> Option<ValueRef<'a>> {
        let start = self.0;
        let tag = self.byte()?;
        Some(match tag {
            SHORT_TEXT.. => ValueRef::Text(self.take(usize::from(tag - SHORT_TEXT))?),
            INTEGER..=LONGEST_INTEGER => ValueRef::Int(self.integer(tag - INTEGER)?),
            DECIMAL..=LONGEST_DECIMAL => ValueRef::Decimal {
                mantissa: self.integer(tag - DECIMAL)?,
                scale: self.byte()?.into(),
            },
            NULL => ValueRef::Null,
            FALSE | TRUE => ValueRef::Bool(tag == TRUE),
            FLOAT => ValueRef::Float(f64::from_le_bytes(self.fixed()?)),
            DATE => ValueRef::Date(Date(i32::from_le_bytes(self.fixed()?))),
            TIMESTAMP => ValueRef::Timestamp(Timestamp(i64::from_le_bytes(self.fixed()?))),
            TEXT => ValueRef::Text(self.bytes()?),
            BYTEA => ValueRef::Bytea(self.bytes()?),
            BPCHAR => ValueRef::Bpchar {
                trimmed: self.bytes()?,
                padding: self.length().filter(|&padding| padding <= MAX_PADDING)?,
            },
            _ => {
                match tag {
                    NAN | INFINITY | NEG_INFINITY => self.take(0)?,
                    INTERVAL => self.take(16)?,
                    BIG_NUMERIC | ARRAY | RECORD => self.bytes()?,
                    _ => return None,
                };
                ValueRef::Encoded(&start[..start.len() - self.0.len()])
            }
        })
    }

    #[inline]
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    #[inline]
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline]
    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    #[inline]
    fn integer(&mut self, length: u8) -> Option<i64> {
        let word = self.0.first_chunk::<8>();
        let bytes = self.take(length.into())?;
        let zigzag = match word {
            Some(word) => {
                let mask = u64::MAX.unbounded_shr(64 - 8 * u32::from(length));
                u64::from_le_bytes(*word) & mask
            }
            None => bytes
                .iter()
                .rfold(0, |sum, &byte| sum << 8 | u64::from(byte)),
        };
        Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline]
    fn length(&mut self) -> Option<usize> {
        let mut length = 0;
        for shift in [0, 7, 14, 21, 28] {
            let byte = self.byte()?;
            length |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(length);
            }
        }
        None
    }

    #[inline]
    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.length()?;
        self.take(length)
    }

    fn interval(&mut self) -> Option<Interval> {
        Some(Interval {
            months: i32::from_le_bytes(self.fixed()?),
            days: i32::from_le_bytes(self.fixed()?),
            micros: i64::from_le_bytes(self.fixed()?),
        })
    }

    fn big_numeric(&mut self) -> Option<Numeric> {
        let (scale, mantissa) = self.bytes()?.split_first_chunk()?;
        Numeric::from_mantissa_bytes(mantissa, u16::from_le_bytes(*scale)).ok()
    }

    fn record(&mut self) -> Option<Value> {
        let field = |pair: &[Value]| {
            let field_type = Type::from_oid(pair[0].as_int()?.try_into().ok()?)?;
            Some((pair.get(1)?.clone(), field_type))
        };
        let fields: Option<Vec<_>> = decode(self.bytes()?).ok()?.chunks(2).map(field).collect();
        fields.map(Value::record)
    }

    fn array(&mut self) -> Option<Array> {
        let mut body = Input(self.bytes()?);
        let dimensions = (0..body.byte()?)
            .map(|_| {
                Some(Dimension {
                    lower: i32::from_le_bytes(body.fixed()?),
                    length: i32::from_le_bytes(body.fixed()?),
                })
            })
            .collect::<Option<_>>()?;
        Array::with_dimensions(dimensions, decode(body.0).ok()?).ok()
    }
}
