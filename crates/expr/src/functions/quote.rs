//! Quoting names and values for SQL text, and `format`.

use std::borrow::Cow;

use albireo_types::{Error, Result, SqlState, Type, Value};

use super::text::{append, cast_to_text, length};
use super::{check_size, invalid_parameter};
use crate::cast;
use crate::function::Call;
use crate::registry::native::{AnyElement, Text};
use crate::registry::{Parameter, Registry};

/// The keywords that cannot stand everywhere for a name.
const RESERVED_WORDS: &str = "\
    all analyse analyze and any array as asc asymmetric authorization between bigint binary bit \
    boolean both case cast char character check coalesce collate collation column concurrently \
    constraint create cross current_catalog current_date current_role current_schema current_time \
    current_timestamp current_user dec decimal default deferrable desc distinct do else end except \
    exists extract false fetch float for foreign freeze from full grant greatest group grouping \
    having ilike in initially inner inout int integer intersect interval into is isnull join json \
    json_array json_arrayagg json_exists json_object json_objectagg json_query json_scalar \
    json_serialize json_table json_value lateral leading least left like limit localtime \
    localtimestamp merge_action national natural nchar none normalize not notnull null nullif \
    numeric offset on only or order out outer overlaps overlay placing position precision primary \
    real references returning right row select session_user setof similar smallint some substring \
    symmetric system_user table tablesample then time timestamp to trailing treat trim true union \
    unique user using values varchar variadic verbose when where window with xmlattributes \
    xmlconcat xmlelement xmlexists xmlforest xmlnamespaces xmlparse xmlpi xmlroot xmlserialize \
    xmltable";

/// The name as it must be written in SQL: in quotes only if it needs them.
pub fn quote_identifier(name: &str) -> Cow<'_, str> {
    let plain = |c: char| c.is_ascii_lowercase() || c == '_';
    if name.starts_with(plain)
        && name.chars().all(|c| plain(c) || c.is_ascii_digit())
        && !RESERVED_WORDS.split(' ').any(|word| word == name)
    {
        return name.into();
    }
    format!("\"{}\"", name.replace('"', "\"\"")).into()
}

pub fn quote_literal(text: &str) -> String {
    let prefix = if text.contains('\\') { "E" } else { "" };
    let escaped = text.replace('\\', "\\\\").replace('\'', "''");
    format!("{prefix}'{escaped}'")
}

fn limited(text: Cow<str>) -> Result<Cow<str>> {
    check_size(text.len()).map(|()| text)
}

fn quote_nullable(text: Option<&str>) -> Result<Cow<'static, str>> {
    limited(text.map_or("NULL".into(), |text| quote_literal(text).into()))
}

pub fn register(registry: &mut Registry) {
    registry.add::<Text, Result<Text>>("quote_ident", |_, name| limited(quote_identifier(name)));
    registry.add::<Text, Result<Text>>("quote_literal", |_, text| quote_nullable(Some(text)));
    registry.add::<Option<Text>, Result<Text>>("quote_nullable", |_, text| quote_nullable(text));
    registry
        .add::<AnyElement, Result<Text>>("quote_literal", |call, value| {
            quote_nullable(Some(&cast_to_text(call, 0, value)?))
        })
        .stable();
    registry
        .add::<Option<AnyElement>, Result<Text>>("quote_nullable", |call, value| {
            let text = value.map(|value| cast_to_text(call, 0, value));
            quote_nullable(text.transpose()?.as_deref())
        })
        .stable();

    let text = Parameter::Exact(Type::TEXT);
    registry
        .add_untyped("format", &[text], text, format)
        .stable();
    registry
        .add_untyped("format", &[text, Parameter::Any], text, format)
        .variadic()
        .stable();
}

fn format(call: &Call, arguments: &[&Value]) -> Result<Value> {
    let Some(template) = arguments[0].as_str() else {
        return Ok(Value::Null);
    };
    let mut formatter = Formatter {
        call,
        arguments,
        rest: template,
        next_argument: 1,
    };
    let mut output = String::new();
    while let Some((literal, rest)) = formatter.rest.split_once('%') {
        append(&mut output, literal)?;
        formatter.rest = rest;
        append(&mut output, &formatter.specifier()?)?;
    }
    append(&mut output, formatter.rest)?;
    Ok(output.into())
}

/// Reads specifiers of the form `%[position$][-][width]type`.
struct Formatter<'a> {
    call: &'a Call<'a>,
    arguments: &'a [&'a Value],
    rest: &'a str,
    next_argument: usize,
}

impl Formatter<'_> {
    fn specifier(&mut self) -> Result<String> {
        if self.eat('%') {
            return Ok("%".to_owned());
        }
        let position = self.position()?;
        let mut left_aligned = false;
        while self.eat('-') {
            left_aligned = true;
        }
        let width = if self.eat('*') {
            let position = self.position()?;
            let width = self
                .argument(position)?
                .map(Value::from)
                .unwrap_or_default();
            let width = cast::apply(width, Type::TEXT, Type::INT4, true, self.call.environment)?;
            width.as_int().unwrap_or(0)
        } else {
            self.number()?.unwrap_or(0).into()
        };
        let text = self.converted(position)?;
        let padding = (width.unsigned_abs() as usize).saturating_sub(length(&text));
        check_size(padding)?;
        Ok(if left_aligned || width < 0 {
            text + &" ".repeat(padding)
        } else {
            " ".repeat(padding) + &text
        })
    }

    fn converted(&mut self, position: Option<usize>) -> Result<String> {
        let hint = "For a single \"%\" use \"%%\".";
        if self.eat('s') {
            Ok(self.argument(position)?.unwrap_or_default())
        } else if self.eat('L') {
            Ok(quote_nullable(self.argument(position)?.as_deref())?.into_owned())
        } else if self.eat('I') {
            let name = self.argument(position)?.ok_or_else(|| {
                let message = "null values cannot be formatted as an SQL identifier";
                Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, message)
            })?;
            Ok(quote_identifier(&name).into_owned())
        } else if let Some(other) = self.rest.chars().next() {
            let message = format!("unrecognized format() type specifier \"{other}\"");
            Err(invalid_parameter(message).with_hint(hint))
        } else {
            Err(invalid_parameter("unterminated format() type specifier").with_hint(hint))
        }
    }

    fn eat(&mut self, wanted: char) -> bool {
        let rest = self.rest.strip_prefix(wanted);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn number(&mut self) -> Result<Option<i32>> {
        let length = self.rest.bytes().take_while(u8::is_ascii_digit).count();
        let (digits, rest) = self.rest.split_at(length);
        self.rest = rest;
        let number = (length > 0).then(|| digits.parse()).transpose();
        number.map_err(|_| {
            Error::new(
                SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
                "number is out of range",
            )
        })
    }

    fn position(&mut self) -> Result<Option<usize>> {
        let start = self.rest;
        match (self.number()?, self.eat('$')) {
            (Some(0), true) => Err(invalid_parameter(
                "format specifies argument 0, but arguments are numbered from 1",
            )),
            (Some(position), true) => Ok(Some(position as usize)),
            _ => {
                self.rest = start;
                Ok(None)
            }
        }
    }

    fn argument(&mut self, position: Option<usize>) -> Result<Option<String>> {
        let position = position.unwrap_or(self.next_argument);
        self.next_argument = position + 1;
        let value = self.arguments.get(position);
        let value = value.ok_or_else(|| invalid_parameter("too few arguments for format()"))?;
        let ty = self.call.argument_type(position);
        (!value.is_null())
            .then(|| cast::output(value, ty, self.call.environment))
            .transpose()
    }
}
