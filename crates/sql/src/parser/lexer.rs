//! PostgreSQL's lexical rules, in one pass that allocates nothing.
//!
//! The parser and the fingerprint both read this, so they cannot disagree on where a literal ends.
//! sqlparser's tokenizer serves many dialects, and splits operators, numbers and strings differently.

use albireo_types::{Error, Result};
use memchr::{memchr, memchr2, memmem};

use crate::limits::MAX_NAME_BYTES;
use crate::position::{Locate, Position, bail, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LexemeKind {
    Word,
    QuotedName,
    Number,
    String,
    BitString,
    Parameter,
    Operator,
    Punctuation,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lexeme<'a> {
    pub kind: LexemeKind,
    /// As written, with any quotes.
    pub text: &'a str,
    pub start: usize,
}

impl Lexeme<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub fn position(&self) -> Position {
        Position(self.start)
    }

    /// Whether it is this keyword or symbol.
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    pub fn is_any(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.is(text))
    }
}

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    source: &'a str,
    offset: usize,
    /// The end of a run of signs that was cut off an operator. Scanning it again for each sign would
    /// take quadratic time.
    signs_end: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(source: &'a str, offset: usize) -> Self {
        Self {
            source,
            offset,
            signs_end: 0,
        }
    }

    pub fn read(&mut self) -> Result<Option<Lexeme<'a>>> {
        self.skip_space()?;
        let start = self.offset;
        let Some(rest) = self.source.as_bytes().get(start..) else {
            return Ok(None);
        };
        let (kind, end) = match rest {
            [] => return Ok(None),
            [b'\'', ..] => (LexemeKind::String, self.string(start, false)?),
            [b'e' | b'E', b'\'', ..] => (LexemeKind::String, self.string(start + 1, true)?),
            [b'u' | b'U', b'&', b'\'', ..] => (LexemeKind::String, self.string(start + 2, false)?),
            [b'b' | b'B' | b'x' | b'X', b'\'', ..] => {
                (LexemeKind::BitString, self.string(start + 1, false)?)
            }
            [b'"', ..] => (LexemeKind::QuotedName, self.quoted_name(start)?),
            [b'u' | b'U', b'&', b'"', ..] => (LexemeKind::QuotedName, self.quoted_name(start + 2)?),
            [first, ..] if starts_word(*first) => (LexemeKind::Word, self.run(start, in_word)),
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (LexemeKind::Number, self.number()?),
            [b'$', b'0'..=b'9', ..] => {
                let end = self.run(start + 1, |byte| byte.is_ascii_digit());
                (LexemeKind::Parameter, self.without_junk(end, "parameter")?)
            }
            [b'$', ..] => self.dollar_string()?,
            [b':', b':' | b'=', ..] | [b'.', b'.', ..] => (LexemeKind::Punctuation, start + 2),
            [first, ..] if in_operator(*first) => (LexemeKind::Operator, self.operator()?),
            _ => (LexemeKind::Punctuation, start + 1),
        };
        self.offset = end;
        let text = &self.source[start..end];
        Ok(Some(Lexeme { kind, text, start }))
    }

    /// The next lexeme, if there is one and it is well formed.
    pub fn peek(&self) -> Option<Lexeme<'a>> {
        self.clone().read().ok().flatten()
    }

    /// Consumes these keywords or symbols if all of them come next.
    pub fn eat(&mut self, texts: &[&str]) -> bool {
        let mut ahead = self.clone();
        let found = texts
            .iter()
            .all(|text| matches!(ahead.read(), Ok(Some(lexeme)) if lexeme.is(text)));
        if found {
            *self = ahead;
        }
        found
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    /// A syntax error at the next lexeme.
    pub fn unexpected(&self) -> Error {
        match self.clone().read() {
            Ok(Some(lexeme)) => near("syntax error", lexeme.text, lexeme.position()),
            Ok(None) => {
                error!(SYNTAX_ERROR, "syntax error at end of input").at(Position(self.source.len()))
            }
            Err(error) => error,
        }
    }

    fn byte(&self, offset: usize) -> u8 {
        self.source.as_bytes().get(offset).copied().unwrap_or(0)
    }

    fn run(&self, from: usize, belongs: impl Fn(u8) -> bool) -> usize {
        let rest = &self.source.as_bytes()[from..];
        from + rest.iter().take_while(|&&byte| belongs(byte)).count()
    }

    fn malformed(&self, problem: &str, end: usize) -> Error {
        near(
            problem,
            &self.source[self.offset..end],
            Position(self.offset),
        )
    }

    fn skip_space(&mut self) -> Result<()> {
        loop {
            self.offset = skip_blanks(self.source.as_bytes(), self.offset);
            if (self.byte(self.offset), self.byte(self.offset + 1)) != (b'/', b'*') {
                return Ok(());
            }
            let (mut end, mut depth) = (self.offset + 2, 1_usize);
            while depth > 0 {
                match self.source.as_bytes()[end..] {
                    [] => return Err(self.malformed("unterminated /* comment", end)),
                    [b'/', b'*', ..] => (end, depth) = (end + 2, depth + 1),
                    [b'*', b'/', ..] => (end, depth) = (end + 2, depth - 1),
                    _ => end += 1,
                }
            }
            self.offset = end;
        }
    }

    fn string(&self, mut quote: usize, escapes: bool) -> Result<usize> {
        let bytes = self.source.as_bytes();
        loop {
            let Some(end) = closing_quote(bytes, quote, escapes) else {
                return Err(self.malformed("unterminated quoted string", bytes.len()));
            };
            match continuation(bytes, end + 1) {
                Some(next) => quote = next,
                None => return Ok(end + 1),
            }
        }
    }

    fn quoted_name(&self, quote: usize) -> Result<usize> {
        match closing_quote(self.source.as_bytes(), quote, false) {
            None => Err(self.malformed("unterminated quoted identifier", self.source.len())),
            Some(end) if end == quote + 1 => {
                Err(self.malformed("zero-length delimited identifier", end + 1))
            }
            Some(end) => Ok(end + 1),
        }
    }

    fn dollar_string(&self) -> Result<(LexemeKind, usize)> {
        let tag_end = self.run(self.offset + 1, |byte| in_word(byte) && byte != b'$');
        if self.byte(tag_end) != b'$' {
            return Ok((LexemeKind::Punctuation, self.offset + 1));
        }
        let bytes = self.source.as_bytes();
        let tag = &bytes[self.offset..=tag_end];
        match memmem::find(&bytes[tag_end + 1..], tag) {
            Some(length) => Ok((LexemeKind::String, tag_end + 1 + length + tag.len())),
            None => Err(self.malformed("unterminated dollar-quoted string", bytes.len())),
        }
    }

    /// Digits, with single underscores between them.
    fn digits(&self, mut end: usize, radix: u32) -> usize {
        let is_digit = |offset| char::from(self.byte(offset)).is_digit(radix);
        while is_digit(end) || (self.byte(end) == b'_' && is_digit(end + 1)) {
            end += 1;
        }
        end
    }

    fn number(&self) -> Result<usize> {
        let start = self.offset;
        let radix = radix(&self.source.as_bytes()[start..]);
        if radix != 10 && self.digits(start + 2, radix) > start + 2 {
            return self.without_junk(self.digits(start + 2, radix), "numeric literal");
        }
        let mut end = self.digits(start, 10);
        if self.byte(end) == b'.' && self.byte(end + 1) != b'.' {
            end += 1;
            if self.byte(end).is_ascii_digit() {
                end = self.digits(end, 10);
            }
        }
        if self.byte(end).eq_ignore_ascii_case(&b'e') {
            let exponent = end + 1 + usize::from(matches!(self.byte(end + 1), b'+' | b'-'));
            if self.byte(exponent).is_ascii_digit() {
                end = self.digits(exponent, 10);
            }
        }
        self.without_junk(end, "numeric literal")
    }

    fn without_junk(&self, end: usize, what: &str) -> Result<usize> {
        if starts_word(self.byte(end)) {
            let problem = format!("trailing junk after {what}");
            return Err(self.malformed(&problem, self.run(end, in_word)));
        }
        Ok(end)
    }

    fn operator(&mut self) -> Result<usize> {
        let start = self.offset;
        if start < self.signs_end {
            return Ok(start + 1);
        }
        let mut end = start + 1;
        while in_operator(self.byte(end))
            && !matches!(&[self.byte(end), self.byte(end + 1)], b"--" | b"/*")
        {
            end += 1;
        }
        // So that `a=-1` works, an operator of only SQL's own characters cannot end in a sign.
        let symbol = &self.source.as_bytes()[start..end];
        if symbol.iter().all(|byte| b"+-*/<>=".contains(byte)) {
            self.signs_end = end;
            while end > start + 1 && matches!(self.byte(end - 1), b'+' | b'-') {
                end -= 1;
            }
        }
        if end - start > MAX_NAME_BYTES {
            bail!(SYNTAX_ERROR, Position(start), "operator too long");
        }
        Ok(end)
    }
}

/// A lexical or syntax error that quotes the offending text, or the start of it.
pub(super) fn near(problem: &str, text: &str, position: Position) -> Error {
    const MAX_QUOTED_BYTES: usize = 1000;
    let text = &text[..text.floor_char_boundary(MAX_QUOTED_BYTES)];
    error!(SYNTAX_ERROR, "{problem} at or near \"{text}\"").at(position)
}

pub(super) fn radix(number: &[u8]) -> u32 {
    match number {
        [b'0', b'x' | b'X', ..] => 16,
        [b'0', b'o' | b'O', ..] => 8,
        [b'0', b'b' | b'B', ..] => 2,
        _ => 10,
    }
}

/// Finds the quote that closes the one at `open`.
pub(super) fn closing_quote(bytes: &[u8], open: usize, escapes: bool) -> Option<usize> {
    let quote = bytes[open];
    let mut offset = open + 1;
    loop {
        let rest = bytes.get(offset..)?;
        offset += if escapes {
            memchr2(quote, b'\\', rest)?
        } else {
            memchr(quote, rest)?
        };
        if bytes[offset] == quote && bytes.get(offset + 1) != Some(&quote) {
            return Some(offset);
        }
        offset += 2;
    }
}

/// A string goes on at the next quote if only blanks with a line break come between.
pub(super) fn continuation(bytes: &[u8], after: usize) -> Option<usize> {
    let next = skip_blanks(bytes, after);
    let continues =
        bytes.get(next) == Some(&b'\'') && memchr2(b'\n', b'\r', &bytes[after..next]).is_some();
    continues.then_some(next)
}

/// Skips white space and `--` comments.
fn skip_blanks(bytes: &[u8], mut offset: usize) -> usize {
    loop {
        match bytes.get(offset..) {
            Some([b' ' | b'\t'..=b'\r', ..]) => offset += 1,
            Some(rest @ [b'-', b'-', ..]) => {
                offset += memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
            }
            _ => return offset,
        }
    }
}

fn starts_word(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || byte == b'_' || !byte.is_ascii()
}

fn in_word(byte: u8) -> bool {
    starts_word(byte) || byte.is_ascii_digit() || byte == b'$'
}

fn in_operator(byte: u8) -> bool {
    b"+-*/<>=~!@#%^&|`?".contains(&byte)
}
