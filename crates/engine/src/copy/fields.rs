//! Cuts a line of COPY data into fields, and undoes their quoting.

use albireo_sql::{CopyFormat, CsvFormat};
use albireo_types::{Result, text};
use memchr::memchr2;

use super::bad_format;

pub(super) struct Fields<'a> {
    format: &'a CopyFormat,
    /// `None` after the last field.
    rest: Option<&'a str>,
}

impl<'a> Fields<'a> {
    pub fn new(line: &'a str, format: &'a CopyFormat) -> Self {
        Self {
            format,
            rest: Some(line),
        }
    }

    pub fn is_done(&self) -> bool {
        self.rest.is_none()
    }

    /// The field of the column at `position`: `None` if the line has no more, and `Some(None)` for null.
    pub fn next<'s>(
        &mut self,
        position: usize,
        scratch: &'s mut Vec<u8>,
    ) -> Result<Option<Option<&'s str>>>
    where
        'a: 's,
    {
        let Some(rest) = self.rest else {
            return Ok(None);
        };
        let CopyFormat {
            delimiter,
            null,
            csv,
            ..
        } = self.format;
        let special = csv.as_ref().map_or(b'\\', |csv| csv.quote);
        let bytes = rest.as_bytes();
        let stop = memchr2(*delimiter, special, bytes).unwrap_or(bytes.len());
        let plain = bytes.get(stop) != Some(&special);

        scratch.clear();
        let length = match csv {
            _ if plain => stop,
            Some(csv) => unquote(bytes, *delimiter, csv, scratch)?,
            None => unescape(bytes, *delimiter, scratch)?,
        };
        self.rest = rest.get(length + 1..);
        let raw = &rest[..length];
        if csv.is_none() && raw == null {
            return Ok(Some(None));
        }
        let field = if plain { raw } else { text::utf8(scratch)? };
        let is_null = csv.as_ref().is_some_and(|csv| {
            let forced = |flags: &[bool]| flags.get(position) == Some(&true);
            field == null
                && if plain {
                    !forced(&csv.force_not_null)
                } else {
                    forced(&csv.force_null)
                }
        });
        Ok(Some((!is_null).then_some(field)))
    }
}

/// Decodes one CSV field, and gives its length in the line.
fn unquote(line: &[u8], delimiter: u8, csv: &CsvFormat, out: &mut Vec<u8>) -> Result<usize> {
    let mut in_quotes = false;
    let mut position = 0;
    loop {
        let other = if in_quotes { csv.escape } else { delimiter };
        let rest = &line[position..];
        let run = memchr2(csv.quote, other, rest).unwrap_or(rest.len());
        out.extend_from_slice(&rest[..run]);
        position += run;
        match rest[run..] {
            [] if in_quotes => return Err(bad_format("unterminated CSV quoted field")),
            [byte, next, ..]
                if in_quotes && byte == csv.escape && (next == csv.quote || next == csv.escape) =>
            {
                out.push(next);
                position += 1;
            }
            [byte, ..] if byte == csv.quote => in_quotes = !in_quotes,
            [byte, ..] if in_quotes => out.push(byte),
            _ => return Ok(position),
        }
        position += 1;
    }
}

/// Decodes one field of the text format, and gives its length in the line.
fn unescape(line: &[u8], delimiter: u8, out: &mut Vec<u8>) -> Result<usize> {
    let mut position = 0;
    loop {
        let rest = &line[position..];
        let run = memchr2(delimiter, b'\\', rest).unwrap_or(rest.len());
        out.extend_from_slice(&rest[..run]);
        position += run;
        let [b'\\', escaped @ ..] = &rest[run..] else {
            return Ok(position);
        };
        let (byte, length) = match escaped {
            [] => return Ok(line.len()),
            [b'.', ..] => return Err(bad_format("end-of-copy marker is not alone on its line")),
            [b'0'..=b'7', ..] => digits(escaped, 8, 3),
            [b'x', hex @ ..] if hex.first().is_some_and(u8::is_ascii_hexdigit) => {
                let (byte, length) = digits(hex, 16, 2);
                (byte, length + 1)
            }
            [letter, ..] => {
                let control = CONTROL_ESCAPES.iter().find(|(_, known)| known == letter);
                (control.map_or(*letter, |(byte, _)| *byte), 1)
            }
        };
        out.push(byte);
        position += 1 + length;
    }
}

/// Bytes, and the letter that stands for each after a backslash.
pub(super) const CONTROL_ESCAPES: [(u8, u8); 6] = [
    (0x08, b'b'),
    (0x0c, b'f'),
    (b'\n', b'n'),
    (b'\r', b'r'),
    (b'\t', b't'),
    (0x0b, b'v'),
];

/// The low byte of a number of up to `most` digits, and how many it has.
fn digits(bytes: &[u8], radix: u32, most: usize) -> (u8, usize) {
    let digits = bytes
        .iter()
        .take(most)
        .map_while(|byte| char::from(*byte).to_digit(radix));
    let (value, length) = digits.fold((0, 0), |(value, length), digit| {
        (value * radix + digit, length + 1)
    });
    (value as u8, length)
}
