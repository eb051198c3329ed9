//! Array literals such as `[0:1]={{1,NULL},{"a b",c}}`, and the output of records.

use std::borrow::Cow;

use super::lexical::is_space;
use super::{FormatSettings, integer};
use crate::{Array, Dimension, Dimensions, Error, Record, Result, SqlState, Type, Value};

pub(super) fn parse(text: &str, element_type: Type, settings: &FormatSettings) -> Result<Value> {
    let mut parser = Parser {
        text,
        position: 0,
        element_type,
        settings,
        lengths: [None; Array::MAX_DIMENSIONS],
        rank: None,
        elements: Vec::new(),
    };
    let declared = parser.declared_dimensions()?;
    parser.list(0)?;
    if parser.peek().is_some() {
        return Err(parser.malformed("Junk after closing right brace."));
    }
    let lengths = parser.lengths.iter().map_while(|&length| length);
    let found: Dimensions = lengths
        .map(|length| Dimension { lower: 1, length })
        .collect();
    let length = |dimension: &Dimension| dimension.length;
    if !declared.is_empty() && !declared.iter().map(length).eq(found.iter().map(length)) {
        return Err(parser.malformed("Specified array dimensions do not match array contents."));
    }
    let dimensions = if declared.is_empty() { found } else { declared };
    Ok(Array::with_dimensions(dimensions, parser.elements)?.into())
}

struct Parser<'a> {
    text: &'a str,
    position: usize,
    element_type: Type,
    settings: &'a FormatSettings,
    /// The length of the lists at each depth, once one has ended.
    lengths: [Option<i32>; Array::MAX_DIMENSIONS],
    /// The number of braces around an element, once one has been seen.
    rank: Option<usize>,
    elements: Vec<Value>,
}

impl<'a> Parser<'a> {
    fn malformed(&self, detail: impl Into<String>) -> Error {
        let message = format!("malformed array literal: \"{}\"", self.text);
        Error::new(SqlState::INVALID_TEXT_REPRESENTATION, message).with_detail(detail)
    }

    fn unexpected(&mut self) -> Error {
        match self.peek() {
            None => self.malformed("Unexpected end of input."),
            Some(byte @ (b'{' | b'}' | b',')) => {
                self.malformed(format!("Unexpected \"{}\" character.", char::from(byte)))
            }
            Some(_) => self.malformed("Incorrectly quoted array element."),
        }
    }

    fn ragged(&self) -> Error {
        self.malformed("Multidimensional arrays must have sub-arrays with matching dimensions.")
    }

    /// The next byte after any white space.
    fn peek(&mut self) -> Option<u8> {
        let rest = &self.text.as_bytes()[self.position..];
        let spaces = rest.iter().take_while(|&&byte| is_space(byte)).count();
        self.position += spaces;
        rest.get(spaces).copied()
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.position += usize::from(found);
        found
    }

    /// Reads up to the first brace.
    fn declared_dimensions(&mut self) -> Result<Dimensions> {
        let mut dimensions = Dimensions::new();
        while self.eat(b'[') {
            if dimensions.len() == Array::MAX_DIMENSIONS {
                return Err(Array::too_many_dimensions());
            }
            let first = self.bound()?;
            let (lower, upper) = if self.eat(b':') {
                (first, self.bound()?)
            } else {
                (1, first)
            };
            if !self.eat(b']') {
                return Err(self.malformed("Missing \"]\" after array dimensions."));
            }
            if upper < lower {
                let message = "upper bound cannot be less than lower bound";
                return Err(Error::new(SqlState::ARRAY_SUBSCRIPT_ERROR, message));
            }
            if upper == i32::MAX {
                let message = format!("array upper bound is too large: {upper}");
                return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            let length = upper.saturating_sub(lower).saturating_add(1);
            dimensions.push(Dimension { lower, length });
        }
        Array::count_elements(&dimensions)?;
        if !dimensions.is_empty() && !self.eat(b'=') {
            return Err(self.malformed("Missing \"=\" after array dimensions."));
        }
        if !self.eat(b'{') {
            return Err(
                self.malformed("Array value must start with \"{\" or dimension information.")
            );
        }
        Ok(dimensions)
    }

    fn bound(&mut self) -> Result<i32> {
        let rest = &self.text[self.position..];
        let length = rest
            .bytes()
            .take_while(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'+'))
            .count();
        self.position += length;
        rest[..length]
            .parse()
            .map_err(|error: std::num::ParseIntError| match error.kind() {
                std::num::IntErrorKind::PosOverflow | std::num::IntErrorKind::NegOverflow => {
                    Error::new(
                        SqlState::PROGRAM_LIMIT_EXCEEDED,
                        "array bound is out of integer range",
                    )
                }
                _ => self.malformed("Missing array dimension value."),
            })
    }

    /// Reads the items of a list whose opening brace has been read, and its closing brace.
    fn list(&mut self, depth: usize) -> Result<()> {
        if depth == Array::MAX_DIMENSIONS {
            return Err(Array::too_many_dimensions());
        }
        let mut length = 0;
        while !self.eat(b'}') {
            if length > 0 && !self.eat(b',') {
                return Err(self.unexpected());
            }
            if self.eat(b'{') {
                self.list(depth + 1)?;
            } else {
                let element = self.element()?;
                self.elements.push(element);
                self.check_rank(depth + 1)?;
            }
            length += 1;
        }
        if length == 0 {
            self.check_rank(depth + 1)?;
        }
        if *self.lengths[depth].get_or_insert(length) != length {
            return Err(self.ragged());
        }
        Ok(())
    }

    fn check_rank(&mut self, rank: usize) -> Result<()> {
        if *self.rank.get_or_insert(rank) == rank {
            Ok(())
        } else {
            Err(self.ragged())
        }
    }

    fn element(&mut self) -> Result<Value> {
        if matches!(self.peek(), None | Some(b',' | b'}')) {
            return Err(self.unexpected());
        }
        let quoted = self.eat(b'"');
        let text = self.element_text(quoted)?;
        if !quoted && matches!(text, Cow::Borrowed(word) if word.eq_ignore_ascii_case("null")) {
            return Ok(Value::Null);
        }
        super::parse(&text, self.element_type, self.settings)
    }

    /// Borrows unless there are escapes. Outside quotes, bare white space at the end is dropped.
    fn element_text(&mut self, quoted: bool) -> Result<Cow<'a, str>> {
        let ends_run = |byte| matches!(byte, b'"' | b'\\') || (!quoted && b"{},".contains(&byte));
        let mut unescaped = String::new();
        loop {
            let rest = &self.text[self.position..];
            let Some(length) = rest.bytes().position(ends_run) else {
                return Err(self.malformed("Unexpected end of input."));
            };
            let (run, rest) = rest.split_at(length);
            self.position += length;
            if let Some(escaped) = rest.strip_prefix('\\') {
                let character = escaped.chars().next();
                let character =
                    character.ok_or_else(|| self.malformed("Unexpected end of input."))?;
                unescaped.push_str(run);
                unescaped.push(character);
                self.position += 1 + character.len_utf8();
                continue;
            }
            if !quoted && rest.starts_with(['"', '{']) {
                return Err(self.unexpected());
            }
            self.position += usize::from(quoted);
            let spaces = run
                .bytes()
                .rev()
                .take_while(|&byte| !quoted && is_space(byte))
                .count();
            let run = &run[..run.len() - spaces];
            return Ok(if unescaped.is_empty() {
                run.into()
            } else {
                (unescaped + run).into()
            });
        }
    }
}

pub(super) fn write(
    array: &Array,
    element_type: Type,
    settings: &FormatSettings,
    out: &mut Vec<u8>,
) {
    if array
        .dimensions
        .iter()
        .any(|dimension| dimension.lower != 1)
    {
        for dimension in &array.dimensions {
            out.push(b'[');
            integer::write(dimension.lower.into(), out);
            out.push(b':');
            integer::write(dimension.upper().into(), out);
            out.push(b']');
        }
        out.push(b'=');
    }
    write_list(
        &array.elements,
        &array.dimensions,
        element_type,
        settings,
        out,
    );
}

fn write_list(
    elements: &[Value],
    dimensions: &[Dimension],
    element_type: Type,
    settings: &FormatSettings,
    out: &mut Vec<u8>,
) {
    let inner = dimensions.get(1..).unwrap_or_default();
    let stride: usize = inner
        .iter()
        .map(|dimension| dimension.length as usize)
        .product();
    out.push(b'{');
    for (index, chunk) in elements.chunks(stride.max(1)).enumerate() {
        if index > 0 {
            out.push(b',');
        }
        if !inner.is_empty() {
            write_list(chunk, inner, element_type, settings, out);
        } else if chunk[0].is_null() {
            out.extend_from_slice(b"NULL");
        } else {
            let start = out.len();
            super::write(&chunk[0], element_type, settings, out);
            if needs_quotes(&out[start..], b"{}") || out[start..].eq_ignore_ascii_case(b"null") {
                quote(start, |_| b'\\', out);
            }
        }
    }
    out.push(b'}');
}

pub(super) fn write_record(record: &Record, settings: &FormatSettings, out: &mut Vec<u8>) {
    out.push(b'(');
    for (index, (field, field_type)) in record.fields().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        let start = out.len();
        super::write(field, field_type, settings, out);
        if !field.is_null() && needs_quotes(&out[start..], b"()") {
            quote(start, |byte| byte, out);
        }
    }
    out.push(b')');
}

fn needs_quotes(text: &[u8], brackets: &[u8; 2]) -> bool {
    let special = |byte: &u8| matches!(byte, b'"' | b'\\' | b',') || brackets.contains(byte);
    text.is_empty() || text.iter().any(|byte| special(byte) || is_space(*byte))
}

/// Quotes what was written since `start`, with `escape` before each quote and backslash.
fn quote(start: usize, escape: fn(u8) -> u8, out: &mut Vec<u8>) {
    let text = out.split_off(start);
    out.push(b'"');
    for byte in text {
        if matches!(byte, b'"' | b'\\') {
            out.push(escape(byte));
        }
        out.push(byte);
    }
    out.push(b'"');
}
