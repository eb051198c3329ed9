//! Makes a value obey the length, precision or fields that its type declares.

use ecow::EcoString;

use crate::{Error, Kind, Result, SqlState, Type, Value};

/// Rounds, pads or cuts `value` to fit `target`. Only an `explicit` cast may cut more than spaces
/// from a string.
#[inline]
pub fn apply_modifier(value: Value, target: Type, explicit: bool) -> Result<Value> {
    if target.modifier < 0 {
        return Ok(value);
    }
    apply(value, target, explicit)
}

fn apply(value: Value, target: Type, explicit: bool) -> Result<Value> {
    Ok(match value {
        Value::Numeric(number) => Value::Numeric(match target.precision_scale() {
            Some((precision, scale)) => number.fit(precision, scale)?,
            None => number,
        }),
        Value::Text(text) | Value::Bpchar(text)
            if matches!(target.kind, Kind::Varchar | Kind::Bpchar) =>
        {
            let (kept, padding) = fit_string(&text, target, explicit)?;
            let unchanged = kept.len() == text.len() && padding == 0;
            let text = if unchanged {
                text
            } else {
                padded(kept, padding)
            };
            match target.kind {
                Kind::Bpchar => Value::Bpchar(text),
                _ => Value::Text(text),
            }
        }
        Value::Timestamp(timestamp) => timestamp.round(target.second_digits().unwrap_or(6)).into(),
        Value::Interval(interval) => interval
            .truncate(target.interval_fields().last(), target.second_digits())?
            .into(),
        Value::Array(array) => array
            .try_map(|element| apply(element.clone(), target.element(), explicit))?
            .into(),
        other => other,
    })
}

/// The part of `text` that a `varchar` or `char` keeps, and how many spaces follow it.
#[inline]
pub(crate) fn fit_string(text: &str, target: Type, explicit: bool) -> Result<(&str, usize)> {
    let Some(limit) = target.max_length() else {
        return Ok((text, 0));
    };
    if text.len() > limit
        && let Some((end, _)) = text.char_indices().nth(limit)
    {
        if !explicit && text[end..].bytes().any(|byte| byte != b' ') {
            let message = format!("value too long for type {}", target.element());
            return Err(Error::new(SqlState::STRING_DATA_RIGHT_TRUNCATION, message));
        }
        return Ok((&text[..end], 0));
    }
    let padding = if target.kind == Kind::Bpchar {
        limit - character_count(text)
    } else {
        0
    };
    Ok((text, padding))
}

#[inline]
pub(crate) fn character_count(text: &str) -> usize {
    if text.is_ascii() {
        text.len()
    } else {
        text.chars().count()
    }
}

/// `text` followed by `padding` spaces.
#[inline]
pub(crate) fn padded(text: &str, mut padding: usize) -> EcoString {
    const SPACES: &str = match str::from_utf8(&[b' '; 128]) {
        Ok(spaces) => spaces,
        Err(_) => unreachable!(),
    };
    if padding == 0 {
        return text.into();
    }
    let mut result = EcoString::with_capacity(text.len() + padding);
    result.push_str(text);
    while padding > 0 {
        let step = padding.min(SPACES.len());
        result.push_str(&SPACES[..step]);
        padding -= step;
    }
    result
}
