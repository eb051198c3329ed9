//! `to_char`, `to_date`, `to_timestamp` and `to_number`, in the C locale.

mod datetime;
mod number;
mod read_datetime;
mod write_datetime;

use std::borrow::Cow;

use albireo_types::{Date, Error, Interval, Numeric, Result, SqlState, Timestamp};

use crate::registry::Registry;
use crate::registry::native::{Float4, Float8, Int4, Int8, Text, TimestampTz};
use crate::registry::prepared::Prepared;
use datetime::DateTemplate;
use number::NumberTemplate;
use write_datetime::Moment;

/// Far above real use. It also bounds the output, which grows with the template.
const MAX_TEMPLATE_BYTES: usize = 1 << 20;

pub fn register(registry: &mut Registry) {
    type Dates = Prepared<DateTemplate>;
    type Shown = Result<Option<Text>>;
    registry.add::<(Timestamp, Dates), Shown>("to_char", |_, (time, template)| {
        template.write(Moment::local(time))
    });
    registry
        .add::<(TimestampTz, Dates), Shown>("to_char", |call, (time, template)| {
            template.write(Moment::zoned(time, call.zone()))
        })
        .stable();
    registry.add::<(Interval, Dates), Shown>("to_char", |_, (span, template)| {
        template.write(Moment::span(span))
    });
    registry.add::<(Text, Dates), Result<Date>>("to_date", |_, (text, template)| {
        Ok(template.read(text)?.date)
    });
    registry
        .add::<(Text, Dates), Result<TimestampTz>>("to_timestamp", |call, (text, template)| {
            let read = template.read(text)?;
            let local = Timestamp::from_parts(read.date, read.micros)?;
            read.zone.as_ref().unwrap_or(call.zone()).from_local(local)
        })
        .stable();

    type Numbers = Prepared<NumberTemplate>;
    registry.add::<(Numeric, Numbers), Result<Text>>("to_char", |_, (number, template)| {
        template.write_exact(number).map(Cow::from)
    });
    registry.add::<(Int4, Numbers), Result<Text>>("to_char", |_, (number, template)| {
        template.write_exact(&number.into()).map(Cow::from)
    });
    registry.add::<(Int8, Numbers), Result<Text>>("to_char", |_, (number, template)| {
        template.write_exact(&number.into()).map(Cow::from)
    });
    registry.add::<(Float4, Numbers), Text>("to_char", |_, (number, template)| {
        template
            .write_float(number.into(), f32::DIGITS as usize)
            .into()
    });
    registry.add::<(Float8, Numbers), Text>("to_char", |_, (number, template)| {
        template.write_float(number, f64::DIGITS as usize).into()
    });
    registry.add::<(Text, Numbers), Result<Option<Numeric>>>("to_number", |_, (text, template)| {
        template.read(text)
    });
}

fn check_template(template: &str) -> Result<()> {
    if template.len() > MAX_TEMPLATE_BYTES {
        let message = format!("format template is longer than {MAX_TEMPLATE_BYTES} bytes");
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    Ok(())
}

/// Takes one literal character, or a run of them in double quotes, from the front of a template.
fn take_literal(template: &mut &str) -> String {
    let mut characters = template.chars();
    let mut literal = String::new();
    match characters.next() {
        Some('"') => {
            while let Some(character) = characters.next().filter(|&c| c != '"') {
                literal.push(match character {
                    '\\' => characters.next().unwrap_or(character),
                    _ => character,
                });
            }
        }
        Some('\\') if characters.as_str().starts_with('"') => literal.extend(characters.next()),
        other => literal.extend(other),
    }
    *template = characters.as_str();
    literal
}

/// Takes a keyword, which may also be written in lower case.
fn take_keyword(template: &mut &str, keyword: &str) -> bool {
    let lower = keyword.bytes().map(|byte| byte.to_ascii_lowercase());
    let front = template.get(..keyword.len());
    let found = front.is_some_and(|front| front == keyword || front.bytes().eq(lower));
    if found {
        *template = &template[keyword.len()..];
    }
    found
}

/// The English ending for a number written in digits.
fn ordinal_suffix(digits: &str, upper: bool) -> String {
    let suffix = match digits.as_bytes() {
        [.., b'1', _] => "th",
        [.., b'1'] => "st",
        [.., b'2'] => "nd",
        [.., b'3'] => "rd",
        _ => "th",
    };
    if upper {
        suffix.to_ascii_uppercase()
    } else {
        suffix.to_owned()
    }
}

fn roman(mut number: u32) -> String {
    const LETTERS: [&str; 13] = [
        "M", "CM", "D", "CD", "C", "XC", "L", "XL", "X", "IX", "V", "IV", "I",
    ];
    const VALUES: [u32; 13] = [1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1];
    let mut numeral = String::new();
    for (letters, value) in std::iter::zip(LETTERS, VALUES) {
        numeral += &letters.repeat((number / value) as usize);
        number %= value;
    }
    numeral
}
