//! Conversions between types: which exist, where they apply, and what they do.

use albireo_types::{
    Error, Kind, Numeric, Result, SqlState, Type, Value, apply_modifier, text, trim_padding,
};

use crate::functions::catalog::type_by_name;
use crate::registry::Category;
use crate::{CompareOp, Environment, SessionFunction, Volatility, resolve};

/// Where a cast may be applied. Each allows those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CastContext {
    Implicit,
    Assignment,
    Explicit,
}

/// The least explicit context that allows the cast, if any does.
pub fn context(from: Type, to: Type) -> Option<CastContext> {
    if from.is(Kind::Unknown) {
        return Some(CastContext::Implicit);
    }
    if from.array == to.array {
        return between_kinds(from.kind, to.kind);
    }
    if from.array {
        to.kind.is_string().then_some(CastContext::Assignment)
    } else {
        from.kind.is_string().then_some(CastContext::Explicit)
    }
}

fn between_kinds(from: Kind, to: Kind) -> Option<CastContext> {
    use CastContext::{Assignment, Explicit, Implicit};
    use Kind::*;
    Some(match (from, to) {
        _ if from == to => Implicit,
        (Unknown, _) => Implicit,
        _ if from.is_number() && to.is_number() => {
            if width(from) < width(to) {
                Implicit
            } else {
                Assignment
            }
        }
        (Int2 | Int4 | Int8 | Oid, _) if to.is_oid() => Implicit,
        (_, Oid) if from.is_oid() => Implicit,
        (_, Int4 | Int8) if from.is_oid() => Assignment,
        (Text | Varchar | Bpchar, Text | Varchar | Bpchar | Name) => Implicit,
        (Name | Char, Text) | (Text | Varchar, RegClass) => Implicit,
        (Text | Varchar | Bpchar, Char) => Assignment,
        (Int4, Bool | Char) | (Bool | Char, Int4) => Explicit,
        (Int2 | Int4 | Int8, Bytea) | (Bytea, Int2 | Int4 | Int8) => Explicit,
        (Date, Timestamp | TimestampTz) | (Timestamp, TimestampTz) => Implicit,
        (Timestamp | TimestampTz, Date) | (TimestampTz, Timestamp) => Assignment,
        _ if to.is_string() => Assignment,
        _ if from.is_string() => Explicit,
        _ => return None,
    })
}

/// A number converts implicitly to those of greater width.
fn width(kind: Kind) -> u8 {
    match kind {
        Kind::Int2 => 0,
        Kind::Int4 => 1,
        Kind::Int8 => 2,
        Kind::Numeric => 3,
        Kind::Float4 => 4,
        _ => 5,
    }
}

pub(crate) fn is_implicit(from: Type, to: Type) -> bool {
    context(from, to) == Some(CastContext::Implicit)
}

/// The type that the arms of a `CASE`, a `UNION` or the like are converted to.
pub fn common_type(types: &[Type], construct: &str) -> Result<Type> {
    let mut known = types.iter().filter(|ty| !ty.is(Kind::Unknown));
    let Some(&first) = known.next() else {
        return Ok(Type::TEXT);
    };
    if types.iter().all(|&ty| ty == first) {
        return Ok(first);
    }
    let mut common = first.unmodified();
    for next in known.map(|ty| ty.unmodified()) {
        if Category::of(common) != Category::of(next) {
            let message = format!("{construct} types {common} and {next} cannot be matched");
            return Err(Error::new(SqlState::DATATYPE_MISMATCH, message));
        }
        if !Category::prefers(common) && is_implicit(common, next) && !is_implicit(next, common) {
            common = next;
        }
    }
    match types.iter().find(|&&ty| !is_implicit(ty, common)) {
        None => Ok(common),
        Some(ty) => {
            let ty = ty.unmodified();
            let message = format!("{construct} could not convert type {ty} to {common}");
            Err(Error::new(SqlState::CANNOT_COERCE, message))
        }
    }
}

/// What each side of a comparison is converted to. A side that needs nothing keeps its type.
pub fn comparison_types(op: CompareOp, left: Type, right: Type) -> Result<(Type, Type)> {
    let (first, second) = resolve::comparison(op, left, right)?;
    // PostgreSQL has operators between date and time types; we convert to the later one.
    let (first, second) = match Category::of(first) {
        Category::DateTime => (first.max(second), first.max(second)),
        _ => (first, second),
    };
    let side = |given: Type, wanted: Type| {
        if keeps_value(given, wanted) {
            given
        } else {
            wanted
        }
    };
    Ok((side(left, first), side(right, second)))
}

/// Whether the cast gives back the very `Value` that it is given.
pub fn keeps_value(from: Type, to: Type) -> bool {
    use Kind::*;
    let same_form = match (from.kind, to.kind) {
        (Int2, Int4 | Int8) | (Int4, Int8) | (Float4, Float8) => true,
        (Text | Varchar | Name, Text | Varchar) => true,
        (from, Int8) if from.is_oid() => true,
        (from, to) => from == to || from.is_oid() && to.is_oid(),
    };
    same_form && from.array == to.array && (to.modifier < 0 || from == to)
}

fn is_textual(kind: Kind) -> bool {
    kind.is_string() || kind == Kind::Unknown
}

pub fn needs_session(from: Type, to: Type) -> bool {
    let named = |kind| matches!(kind, Kind::RegClass | Kind::RegNamespace);
    named(from.kind) && to.kind.is_string() || is_textual(from.kind) && named(to.kind)
}

pub fn volatility(from: Type, to: Type) -> Volatility {
    use Kind::*;
    let depends_on_settings = match (from.kind, to.kind) {
        (from, to) if from == to => false,
        (TimestampTz, _) | (_, TimestampTz) => true,
        // 'now' and 'today'.
        (from, Date | Timestamp) => is_textual(from),
        (Float4 | Float8 | Record, to) => to.is_string(),
        _ => needs_session(from, to),
    };
    if depends_on_settings {
        Volatility::Stable
    } else {
        Volatility::Immutable
    }
}

pub fn can_fail(from: Type, to: Type) -> bool {
    if keeps_value(from, to) {
        return false;
    }
    let total = match (from.kind, to.kind) {
        (Kind::Bool, Kind::Int4) | (Kind::Int4, Kind::Bool) => true,
        (from, Kind::Numeric) => from.is_number(),
        (from, Kind::Float4 | Kind::Float8) => from.is_integer(),
        (Kind::Timestamp, Kind::Date) => true,
        (_, kind) => kind.is_string() && !to.array && !needs_session(from, to),
    };
    !total || to.modifier >= 0
}

/// Converts a value, and applies the modifier of `to`.
#[inline]
pub fn apply(
    value: Value,
    from: Type,
    to: Type,
    explicit: bool,
    environment: &dyn Environment,
) -> Result<Value> {
    match value {
        Value::Null => Ok(Value::Null),
        Value::Int(number) if from.kind.is_integer() && to.kind.is_integer() => {
            fit_integer(number, to.kind)
        }
        _ => {
            let converted = convert(value, from, to, environment)?;
            if to.modifier < 0 {
                return Ok(converted);
            }
            apply_modifier(converted, to, explicit)
        }
    }
}

fn convert(value: Value, from: Type, to: Type, environment: &dyn Environment) -> Result<Value> {
    use Kind::*;
    if value.is_null() || keeps_value(from, to.unmodified()) {
        return Ok(value);
    }
    let zone = || &environment.format().zone;
    match (&value, to.kind) {
        (Value::Array(array), _) if to.array => array
            .try_map(|element| convert(element.clone(), from.element(), to.element(), environment))
            .map(Value::from),
        (Value::Text(text) | Value::Bpchar(text), _) if to.array || !to.kind.is_string() => {
            let padded = matches!(value, Value::Bpchar(_)) && to.kind == Char;
            parse(
                if padded { trim_padding(text) } else { text },
                to,
                environment,
            )
        }
        (_, Text | Varchar | Bpchar | Name) => {
            let text = match value {
                Value::Text(text) => text,
                Value::Bpchar(text) => trim_padding(&text).into(),
                Value::Bool(value) if to.kind != Name => value.to_string().into(),
                _ => output(&value, from, environment)?.into(),
            };
            match to.kind {
                Bpchar => Ok(Value::Bpchar(text)),
                Name => parse(&text, to, environment),
                _ => Ok(Value::Text(text)),
            }
        }
        (&Value::Bool(value), Int4) => Ok(Value::Int(value.into())),
        (&Value::Int(number), _) => from_integer(number, from.kind, to.kind),
        (&Value::Float(number), _) => from_float(number, from.kind, to.kind),
        (Value::Numeric(number), Float4) => number.to_f32().map(Value::from),
        (Value::Numeric(number), Float8) => number.to_f64().map(Value::from),
        (Value::Numeric(number), Int2 | Int4 | Int8) => number.to_integer(to).map(Value::Int),
        (Value::Bytea(bytes), Int2 | Int4 | Int8) => from_big_endian(bytes, to),
        (Value::Date(date), Timestamp) => date.to_timestamp().map(Value::from),
        (Value::Date(date), TimestampTz) => {
            zone().from_local(date.to_timestamp()?).map(Value::from)
        }
        (&Value::Timestamp(time), TimestampTz) => zone().from_local(time).map(Value::from),
        (&Value::Timestamp(time), Timestamp) => zone().to_local(time).map(Value::from),
        (&Value::Timestamp(time), Date) if from.kind == Timestamp => Ok(time.date().into()),
        (&Value::Timestamp(time), Date) => Ok(zone().to_local(time)?.date().into()),
        _ => Err(no_cast(from.kind, to.kind)),
    }
}

fn no_cast(from: Kind, to: Kind) -> Error {
    let message = format!("cannot cast type {} to {}", Type::new(from), Type::new(to));
    Error::new(SqlState::CANNOT_COERCE, message)
}

#[inline]
pub(crate) fn fit_integer(number: i64, kind: Kind) -> Result<Value> {
    let fits = match kind {
        Kind::Int2 => i16::try_from(number).is_ok(),
        Kind::Int4 => i32::try_from(number).is_ok(),
        _ => true,
    };
    if fits {
        Ok(Value::Int(number))
    } else {
        Err(Error::out_of_range(Type::new(kind)))
    }
}

fn from_integer(number: i64, from: Kind, to: Kind) -> Result<Value> {
    use Kind::*;
    Ok(match (from, to) {
        (Char, Int4) => Value::Int((number as i8).into()),
        (_, Int4) if from.is_oid() => Value::Int((number as i32).into()),
        (_, Int2 | Int4 | Int8) => return fit_integer(number, to),
        (_, Float4) => Value::from(number as f32),
        (_, Float8) => Value::from(number as f64),
        (_, Numeric) => Value::Numeric(number.into()),
        (_, Bool) => Value::Bool(number != 0),
        (_, Char) => {
            let byte = i8::try_from(number).map_err(|_| Error::out_of_range("\"char\""))?;
            Value::Int((byte as u8).into())
        }
        (_, Bytea) => Value::bytea(&number.to_be_bytes()[8 - Type::new(from).size() as usize..]),
        (Int8, _) if to.is_oid() => u32::try_from(number)
            .map_err(|_| Error::out_of_range("OID"))?
            .into(),
        _ if to.is_oid() => Value::from(number as u32),
        _ => return Err(no_cast(from, to)),
    })
}

fn from_float(number: f64, from: Kind, to: Kind) -> Result<Value> {
    match to {
        Kind::Int2 | Kind::Int4 | Kind::Int8 => {
            let rounded = number.round_ties_even();
            if !(i64::MIN as f64..-(i64::MIN as f64)).contains(&rounded) {
                return Err(Error::out_of_range(Type::new(to)));
            }
            fit_integer(rounded as i64, to)
        }
        Kind::Float4 => {
            let narrow = number as f32;
            let checked = crate::functions::arithmetic::check_float;
            checked(narrow.into(), number.is_infinite(), number == 0.0).map(Value::Float)
        }
        Kind::Numeric if from == Kind::Float4 => Ok(Numeric::from_f32(number as f32).into()),
        Kind::Numeric => Ok(Numeric::from_f64(number).into()),
        _ => Err(no_cast(from, to)),
    }
}

fn from_big_endian(bytes: &[u8], to: Type) -> Result<Value> {
    let size = to.size() as usize;
    if bytes.len() > size {
        return Err(Error::out_of_range(to));
    }
    let unsigned = bytes
        .iter()
        .fold(0, |number, &byte| number << 8 | i64::from(byte));
    let spare_bits = 64 - 8 * size;
    Ok(Value::Int(unsigned << spare_bits >> spare_bits))
}

/// The type's input function, which also knows the names that the `reg` types stand for.
fn parse(input: &str, to: Type, environment: &dyn Environment) -> Result<Value> {
    let format = environment.format();
    if !to.kind.is_oid() || to.kind == Kind::Oid {
        // An interval's fields decide how it is read; other modifiers depend on the cast's context.
        let to = match to.kind {
            Kind::Interval => to,
            _ => to.unmodified(),
        };
        return text::parse(input, to, format);
    }
    if to.array {
        let names = text::parse(input, Type::TEXT.array_of(), format)?;
        return convert(names, Type::TEXT.array_of(), to, environment);
    }
    let name = || [Value::text(input)];
    match to.kind {
        _ if input == "-" => Ok(Value::Int(0)),
        _ if input.parse::<u32>().is_ok() => text::parse(input, Type::OID, format),
        Kind::RegClass => environment.call(SessionFunction::RelationByName, &name()),
        Kind::RegNamespace => environment.call(SessionFunction::NamespaceByName, &name()),
        _ => type_by_name(input)
            .map(|ty| ty.oid().into())
            .ok_or_else(|| {
                let message = format!("type \"{input}\" does not exist");
                Error::new(SqlState::UNDEFINED_OBJECT, message)
            }),
    }
}

/// The type's output function. Unlike a cast to text, it writes `t` for true and keeps padding.
pub(crate) fn output(value: &Value, ty: Type, environment: &dyn Environment) -> Result<String> {
    let name = |function| {
        let name = environment.call(function, std::slice::from_ref(value))?;
        Ok(name.as_str().unwrap_or_default().to_owned())
    };
    match (value, ty.kind) {
        (Value::Text(text) | Value::Bpchar(text), _) => Ok(text.to_string()),
        (Value::Int(0), Kind::RegClass | Kind::RegType | Kind::RegNamespace) => Ok("-".to_owned()),
        (Value::Int(_), Kind::RegClass) => name(SessionFunction::RelationName),
        (Value::Int(_), Kind::RegNamespace) => name(SessionFunction::NamespaceName),
        (&Value::Int(oid), Kind::RegType) => {
            Ok(Type::from_oid(oid as u32).map_or_else(|| oid.to_string(), |ty| ty.to_string()))
        }
        (Value::Array(_), Kind::RegClass | Kind::RegType | Kind::RegNamespace) => {
            let texts = Type::TEXT.array_of();
            let names = convert(value.clone(), ty, texts, environment)?;
            output(&names, texts, environment)
        }
        _ => Ok(text::to_string(value, ty, environment.format())),
    }
}
