//! Measuring, cutting, searching and joining strings. Positions count characters from 1.

use std::borrow::Cow;

use albireo_types::{Error, Result, SqlState, Type, Value, trim_padding};
use hashbrown::HashMap;

use super::{check_size, invalid_parameter};
use crate::function::Call;
use crate::registry::native::{AnyNonArray, Bool, Bpchar, Int4, Int8, Text, TextArray};
use crate::registry::{Parameter, Registry};
use crate::{Builtin, cast};

const TEXT: Parameter = Parameter::Exact(Type::TEXT);

pub fn register(registry: &mut Registry) {
    measuring(registry);
    cutting(registry);
    changing(registry);
    joining(registry);
}

fn measuring(registry: &mut Registry) {
    for name in ["length", "char_length", "character_length"] {
        registry.add::<Text, Int4>(name, |_, text| length(text) as i32);
        registry.add::<Bpchar, Int4>(name, |_, text| length(trim_padding(text)) as i32);
    }
    registry.add::<Text, Int4>("octet_length", |_, text| text.len() as i32);
    registry.add::<Bpchar, Int4>("octet_length", |_, text| text.len() as i32);
    registry.add::<Text, Result<Int4>>("bit_length", |_, text| {
        i32::try_from(text.len() * 8).map_err(|_| Error::out_of_range("integer"))
    });
    for name in ["strpos", "position"] {
        registry.add::<(Text, Text), Int4>(name, |_, (text, wanted)| {
            text.find(wanted)
                .map_or(0, |at| length(&text[..at]) as i32 + 1)
        });
    }
    for name in ["starts_with", "^@"] {
        registry
            .add::<(Text, Text), Bool>(name, |_, (text, prefix)| text.starts_with(prefix))
            .op(Builtin::StartsWith);
    }
    registry.add::<Text, Int4>("ascii", |_, text| {
        text.chars().next().map_or(0, |c| c as i32)
    });
}

fn cutting(registry: &mut Registry) {
    for name in ["substring", "substr"] {
        registry
            .add::<(Text, Int4), Text>(name, |_, (text, start)| {
                skip(text, start.max(1) as usize - 1).into()
            })
            .op(Builtin::Substring);
        registry
            .add::<(Text, Int4, Int4), Result<Text>>(name, |_, (text, start, count)| {
                let (skipped, taken) = substring_extent(start, count)?;
                Ok(take(skip(text, skipped), taken).into())
            })
            .op(Builtin::Substring);
    }
    registry.add::<(Text, Int4), Text>("left", |_, (text, count)| {
        take(text, kept_characters(text, count)).into()
    });
    registry.add::<(Text, Int4), Text>("right", |_, (text, count)| {
        skip(
            text,
            length(text).saturating_sub(kept_characters(text, count)),
        )
        .into()
    });
    registry.add::<Text, Text>("btrim", |_, text| text.trim_matches(' ').into());
    registry.add::<Text, Text>("ltrim", |_, text| text.trim_start_matches(' ').into());
    registry.add::<Text, Text>("rtrim", |_, text| trim_padding(text).into());
    registry.add::<(Text, Text), Text>("btrim", |_, (text, set)| {
        text.trim_matches(|c| set.contains(c)).into()
    });
    registry.add::<(Text, Text), Text>("ltrim", |_, (text, set)| {
        text.trim_start_matches(|c| set.contains(c)).into()
    });
    registry.add::<(Text, Text), Text>("rtrim", |_, (text, set)| {
        text.trim_end_matches(|c| set.contains(c)).into()
    });
    registry
        .add::<(Text, Text, Int4), Result<Text>>("split_part", |_, (text, separator, field)| {
            split_part(text, separator, field).map(Cow::from)
        });
    registry.add::<(Text, Option<Text>), Result<TextArray>>(
        "string_to_array",
        |_, (text, separator)| split(text, separator, None),
    );
    registry.add::<(Text, Option<Text>, Option<Text>), Result<TextArray>>(
        "string_to_array",
        |_, (text, separator, null)| split(text, separator, null),
    );
}

fn changing(registry: &mut Registry) {
    registry.add::<Text, Text>("upper", |_, text| text.to_ascii_uppercase().into());
    for name in ["lower", "casefold"] {
        registry.add::<Text, Text>(name, |_, text| text.to_ascii_lowercase().into());
    }
    registry.add::<Text, Text>("initcap", |_, text| initcap(text).into());
    registry.add::<Text, Text>("reverse", |_, text| text.chars().rev().collect());
    registry.add::<(Text, Text, Text), Result<Text>>("replace", |_, (text, from, to)| {
        if from.is_empty() {
            return Ok(text.into());
        }
        if to.len() > from.len() {
            check_size(text.len() + text.matches(from).count() * (to.len() - from.len()))?;
        }
        Ok(text.replace(from, to).into())
    });
    registry.add::<(Text, Text, Text), Result<Text>>("translate", |_, (text, from, to)| {
        translate(text, from, to).map(Cow::from)
    });
    registry.add::<(Text, Text, Int4), Result<Text>>("overlay", |_, (text, new, start)| {
        overlay(text, new, start, length(new) as i32)
    });
    registry.add::<(Text, Text, Int4, Int4), Result<Text>>(
        "overlay",
        |_, (text, new, start, count)| overlay(text, new, start, count),
    );
    registry.add::<(Text, Int4), Result<Text>>("repeat", |_, (text, count)| {
        let count = count.max(0) as usize;
        check_size(text.len() * count)?;
        Ok(text.repeat(count).into())
    });
    registry.add::<(Text, Int4), Result<Text>>("lpad", |_, (text, width)| {
        pad(text, width, " ", Side::Left)
    });
    registry.add::<(Text, Int4), Result<Text>>("rpad", |_, (text, width)| {
        pad(text, width, " ", Side::Right)
    });
    registry.add::<(Text, Int4, Text), Result<Text>>("lpad", |_, (text, width, fill)| {
        pad(text, width, fill, Side::Left)
    });
    registry.add::<(Text, Int4, Text), Result<Text>>("rpad", |_, (text, width, fill)| {
        pad(text, width, fill, Side::Right)
    });
    registry.add::<Int4, Result<Text>>("chr", |_, code| Ok(character(code)?.to_string().into()));
    registry.add::<Int4, Text>("to_hex", |_, number| format!("{number:x}").into());
    registry.add::<Int8, Text>("to_hex", |_, number| format!("{number:x}").into());
    registry.add::<Int4, Text>("to_oct", |_, number| format!("{number:o}").into());
    registry.add::<Int8, Text>("to_oct", |_, number| format!("{number:o}").into());
    registry.add::<Int4, Text>("to_bin", |_, number| format!("{number:b}").into());
    registry.add::<Int8, Text>("to_bin", |_, number| format!("{number:b}").into());
}

fn joining(registry: &mut Registry) {
    registry
        .add::<(Text, Text), Result<Text>>("||", |_, (left, right)| join(&[left, right]))
        .op(Builtin::Concat);
    registry
        .add::<(AnyNonArray, Text), Result<Text>>("||", |call, (left, right)| {
            join(&[&cast_to_text(call, 0, left)?, right])
        })
        .stable();
    registry
        .add::<(Text, AnyNonArray), Result<Text>>("||", |call, (left, right)| {
            join(&[left, &cast_to_text(call, 1, right)?])
        })
        .stable();
    registry
        .add_untyped("concat", &[Parameter::Any], TEXT, |call, arguments| {
            concat(call, arguments, 0, "")
        })
        .variadic()
        .stable();
    registry
        .add_untyped(
            "concat_ws",
            &[TEXT, Parameter::Any],
            TEXT,
            |call, arguments| match arguments[0].as_str() {
                Some(separator) => concat(call, arguments, 1, separator),
                None => Ok(Value::Null),
            },
        )
        .variadic()
        .stable();
}

#[inline]
pub fn length(text: &str) -> usize {
    text.chars().count()
}

/// Where the first `count` characters end.
#[inline]
pub fn byte_offset(text: &str, count: usize) -> usize {
    let guess = count.min(text.len());
    if text.as_bytes()[..guess].is_ascii() {
        return guess;
    }
    text.char_indices()
        .nth(count)
        .map_or(text.len(), |(at, _)| at)
}

#[inline]
fn take(text: &str, count: usize) -> &str {
    &text[..byte_offset(text, count)]
}

#[inline]
fn skip(text: &str, count: usize) -> &str {
    &text[byte_offset(text, count)..]
}

/// A negative count means all but that many.
fn kept_characters(text: &str, count: i32) -> usize {
    usize::try_from(count)
        .unwrap_or_else(|_| length(text).saturating_sub(count.unsigned_abs() as usize))
}

fn negative_length() -> Error {
    Error::new(
        SqlState::SUBSTRING_ERROR,
        "negative substring length not allowed",
    )
}

/// How many units `substring` skips, and how many it then takes.
#[inline]
pub fn substring_extent(start: i32, count: i32) -> Result<(usize, usize)> {
    if count < 0 {
        return Err(negative_length());
    }
    let first = i64::from(start).max(1);
    let end = i64::from(start) + i64::from(count);
    Ok((first as usize - 1, (end - first).max(0) as usize))
}

/// How many units `overlay` keeps at the front, and how many it skips to reach the rest.
pub fn overlay_extent(start: i32, count: i32) -> Result<(usize, usize)> {
    if start <= 0 {
        return Err(negative_length());
    }
    let end = start
        .checked_add(count)
        .ok_or_else(|| Error::out_of_range("integer"))?;
    Ok((start as usize - 1, end.max(1) as usize - 1))
}

fn overlay(text: &str, new: &str, start: i32, count: i32) -> Result<Cow<'static, str>> {
    let (kept, skipped) = overlay_extent(start, count)?;
    join(&[take(text, kept), new, skip(text, skipped)])
}

fn join(parts: &[&str]) -> Result<Cow<'static, str>> {
    check_size(parts.iter().map(|part| part.len()).sum())?;
    Ok(parts.concat().into())
}

pub fn append(buffer: &mut String, text: &str) -> Result<()> {
    check_size(buffer.len() + text.len())?;
    buffer.push_str(text);
    Ok(())
}

pub fn cast_to_text(call: &Call, position: usize, value: &Value) -> Result<String> {
    let from = call.argument_type(position);
    let text = cast::apply(value.clone(), from, Type::TEXT, true, call.environment)?;
    Ok(text.as_str().unwrap_or_default().to_owned())
}

fn concat(call: &Call, arguments: &[&Value], first: usize, separator: &str) -> Result<Value> {
    let mut joined = String::new();
    let present = arguments.iter().enumerate().skip(first);
    for (index, (position, value)) in present.filter(|(_, value)| !value.is_null()).enumerate() {
        if index > 0 {
            append(&mut joined, separator)?;
        }
        let text = cast::output(value, call.argument_type(position), call.environment)?;
        append(&mut joined, &text)?;
    }
    Ok(joined.into())
}

fn split_part<'a>(text: &'a str, separator: &str, field: i32) -> Result<&'a str> {
    let distance = field.unsigned_abs() as usize;
    let position = match field {
        0 => return Err(invalid_parameter("field position must not be zero")),
        _ if separator.is_empty() => return Ok(if distance == 1 { text } else { "" }),
        1.. => Some(distance - 1),
        // Separators may overlap, so they are found from the front even here.
        _ => text.split(separator).count().checked_sub(distance),
    };
    let part = position.and_then(|position| text.split(separator).nth(position));
    Ok(part.unwrap_or_default())
}

/// With no separator, into characters. Fields equal to `null` become null.
pub fn split(text: &str, separator: Option<&str>, null: Option<&str>) -> Result<Vec<Value>> {
    let field = |field| Value::from(Some(field).filter(|_| Some(field) != null));
    match separator {
        _ if text.is_empty() => Ok(Vec::new()),
        Some("") => Ok(vec![field(text)]),
        Some(separator) => super::array::collect(text.split(separator).map(field)),
        None => super::array::collect(text.split_inclusive(|_| true).map(field)),
    }
}

fn initcap(text: &str) -> String {
    let mut in_word = false;
    let convert = |c: char| {
        if std::mem::replace(&mut in_word, c.is_ascii_alphanumeric()) {
            c.to_ascii_lowercase()
        } else {
            c.to_ascii_uppercase()
        }
    };
    text.chars().map(convert).collect()
}

fn translate(text: &str, from: &str, to: &str) -> Result<String> {
    let mut replacements = HashMap::new();
    let mut targets = to.chars();
    for source in from.chars() {
        replacements.entry(source).or_insert(targets.next());
    }
    let translated = || {
        let replace = |c| replacements.get(&c).copied().unwrap_or(Some(c));
        text.chars().filter_map(replace)
    };
    if !to.is_ascii() {
        check_size(translated().map(char::len_utf8).sum())?;
    }
    Ok(translated().collect())
}

enum Side {
    Left,
    Right,
}

fn pad<'a>(text: &'a str, width: i32, fill: &str, side: Side) -> Result<Cow<'a, str>> {
    let width = width.max(0) as usize;
    let text = take(text, width);
    if fill.is_empty() {
        return Ok(text.into());
    }
    // PostgreSQL budgets for the widest characters.
    check_size(width * char::MAX.len_utf8())?;
    let padding: String = fill.chars().cycle().take(width - length(text)).collect();
    match side {
        Side::Left => join(&[&padding, text]),
        Side::Right => join(&[text, &padding]),
    }
}

fn character(code: i32) -> Result<char> {
    let limit = |message: String| Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message);
    match code {
        ..0 => Err(invalid_parameter("character number must be positive")),
        0 => Err(limit("null character not permitted".to_owned())),
        _ => char::from_u32(code as u32).ok_or_else(|| {
            limit(format!(
                "requested character not valid for encoding: {code}"
            ))
        }),
    }
}
