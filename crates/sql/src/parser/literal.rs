//! What a name, a string or a number means once its quotes and escapes are gone.

use std::borrow::Cow;

use albireo_types::{Numeric, Result, Type, Value, text};

use super::lexer::{Lexeme, LexemeKind, closing_quote, continuation, radix};
use crate::limits::MAX_NAME_BYTES;
use crate::position::{Locate, bail, error};

/// A word in lower case or a quoted name, cut to the longest length that a name may have.
pub(super) fn name(lexeme: Lexeme) -> Result<String> {
    let mut name = match lexeme.kind {
        LexemeKind::QuotedName => quoted(lexeme)?.into_owned(),
        _ => lexeme.text.to_ascii_lowercase(),
    };
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    Ok(name)
}

/// The contents of a string or a quoted name.
pub(super) fn quoted(lexeme: Lexeme<'_>) -> Result<Cow<'_, str>> {
    let text = lexeme.text;
    let contents = match text.as_bytes()[0] {
        b'$' => {
            let tag = text[1..].find('$').map_or(0, |length| length + 2);
            Ok(Cow::Borrowed(&text[tag..text.len() - tag]))
        }
        b'e' | b'E' => unescape_backslashes(pieces(&text[1..], true)).map(Cow::Owned),
        b'u' | b'U' => unescape_unicode(&undouble(&text[2..])).map(Cow::Owned),
        _ => Ok(undouble(text)),
    };
    contents.at(lexeme.position())
}

/// An `integer` if it fits, then a `bigint`, and otherwise a `numeric`.
pub(crate) fn number(digits: &str, negative: bool) -> Result<(Value, Type)> {
    let digits = if digits.contains('_') {
        Cow::Owned(digits.replace('_', ""))
    } else {
        Cow::Borrowed(digits)
    };
    let radix = radix(digits.as_bytes());
    let prefix = if radix == 10 { 0 } else { 2 };
    if let Ok(magnitude) = u64::from_str_radix(&digits[prefix..], radix) {
        let signed = i128::from(magnitude) * if negative { -1 } else { 1 };
        if let Ok(integer) = i64::try_from(signed) {
            let narrow = i32::try_from(integer).is_ok();
            let ty = if narrow { Type::INT4 } else { Type::INT8 };
            return Ok((Value::Int(integer), ty));
        }
    }
    let magnitude: Numeric = digits.parse()?;
    let signed = if negative { -magnitude } else { magnitude };
    Ok((Value::Numeric(signed), Type::NUMERIC))
}

/// What stands between the quotes of each part of a string that goes on over several lines.
fn pieces(text: &str, escapes: bool) -> impl Iterator<Item = &str> {
    let mut next = Some(0);
    std::iter::from_fn(move || {
        let open = next?;
        let close = closing_quote(text.as_bytes(), open, escapes)?;
        next = continuation(text.as_bytes(), close + 1);
        Some(&text[open + 1..close])
    })
}

fn undouble(text: &str) -> Cow<'_, str> {
    let (quote, inner) = (&text[..1], &text[1..text.len() - 1]);
    if memchr::memchr(text.as_bytes()[0], inner.as_bytes()).is_none() {
        return Cow::Borrowed(inner);
    }
    let doubled = quote.repeat(2);
    let pieces = pieces(text, false).map(|piece| piece.replace(&doubled, quote));
    Cow::Owned(pieces.collect())
}

fn unescape_backslashes<'a>(pieces: impl Iterator<Item = &'a str>) -> Result<String> {
    let mut output = Unescaped::default();
    for piece in pieces {
        let mut rest = piece.as_bytes();
        while let Some(&first) = rest.split_off_first() {
            match (first, rest) {
                (b'\\', [b'u', tail @ ..]) => rest = output.code_point(tail, 4)?,
                (b'\\', [b'U', tail @ ..]) => rest = output.code_point(tail, 8)?,
                (b'\\', [b'0'..=b'7', ..]) => output.byte(take_digits(&mut rest, 8, 3) as u8)?,
                (b'\\', [b'x', digit, ..]) if digit.is_ascii_hexdigit() => {
                    rest = &rest[1..];
                    output.byte(take_digits(&mut rest, 16, 2) as u8)?;
                }
                (b'\\' | b'\'', [escaped, tail @ ..]) => {
                    output.byte(control_character(*escaped))?;
                    rest = tail;
                }
                _ => output.byte(first)?,
            }
        }
    }
    output.finish()
}

fn control_character(letter: u8) -> u8 {
    match letter {
        b'b' => 0x08,
        b'f' => 0x0c,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'v' => 0x0b,
        other => other,
    }
}

fn unescape_unicode(text: &str) -> Result<String> {
    let mut output = Unescaped::default();
    let mut rest = text.as_bytes();
    while let Some(&first) = rest.split_off_first() {
        match (first, rest) {
            (b'\\', [b'\\', tail @ ..]) => {
                output.byte(first)?;
                rest = tail;
            }
            (b'\\', [b'+', tail @ ..]) => rest = output.code_point(tail, 6)?,
            (b'\\', _) => rest = output.code_point(rest, 4)?,
            _ => output.byte(first)?,
        }
    }
    output.finish()
}

fn take_digits(rest: &mut &[u8], radix: u32, most: usize) -> u32 {
    let mut value = 0;
    for _ in 0..most {
        match rest.first().and_then(|&b| char::from(b).to_digit(radix)) {
            Some(digit) => value = value * radix + digit,
            None => break,
        }
        *rest = &rest[1..];
    }
    value
}

#[derive(Default)]
struct Unescaped {
    bytes: Vec<u8>,
    high_surrogate: Option<u32>,
}

impl Unescaped {
    fn expect_no_surrogate(&self) -> Result<()> {
        match self.high_surrogate {
            Some(_) => Err(error!(SYNTAX_ERROR, "invalid Unicode surrogate pair")),
            None => Ok(()),
        }
    }

    fn byte(&mut self, byte: u8) -> Result<()> {
        self.bytes.push(byte);
        self.expect_no_surrogate()
    }

    /// Reads exactly `digits` hexadecimal digits, and gives what follows them.
    fn code_point<'a>(&mut self, text: &'a [u8], digits: usize) -> Result<&'a [u8]> {
        let mut rest = text;
        let mut code = take_digits(&mut rest, 16, digits);
        if text.len() - rest.len() != digits {
            bail!(INVALID_ESCAPE_SEQUENCE, "invalid Unicode escape");
        }
        if let (0xdc00..=0xdfff, Some(high)) = (code, self.high_surrogate) {
            code = 0x10000 + ((high - 0xd800) << 10) + (code - 0xdc00);
            self.high_surrogate = None;
        }
        self.expect_no_surrogate()?;
        match char::from_u32(code) {
            Some(character) if code != 0 => {
                let mut buffer = [0; 4];
                self.bytes
                    .extend(character.encode_utf8(&mut buffer).bytes());
            }
            None if (0xd800..0xdc00).contains(&code) => self.high_surrogate = Some(code),
            _ => bail!(SYNTAX_ERROR, "invalid Unicode escape value"),
        }
        Ok(rest)
    }

    fn finish(self) -> Result<String> {
        self.expect_no_surrogate()?;
        text::utf8(&self.bytes).map(str::to_owned)
    }
}
