//! `LIKE` and `ILIKE`.
//!
//! A pattern is cut at each `%` into pieces of fixed length. The first must match at the start and the
//! last at the end, and each of the others is taken where it first occurs, so nothing backtracks. A
//! prefix, a suffix or a substring is one comparison or one `memmem` search.

use std::borrow::Cow;

use albireo_types::{Error, Result, SqlState};
use memchr::memmem::Finder;

use super::check_size;
use crate::Builtin;
use crate::registry::Registry;
use crate::registry::native::{Argument, Bool, Bpchar, Bytea, Text};
use crate::registry::prepared::{Prepare, Prepared};

pub fn register(registry: &mut Registry) {
    operators::<Text>(registry);
    operators::<Bpchar>(registry);
    registry.add::<(Bytea, Bytea), Result<Bool>>("~~", |_, (bytes, pattern)| {
        matches_bytes(bytes, pattern)
    });
    registry.add::<(Bytea, Bytea), Result<Bool>>("!~~", |_, (bytes, pattern)| {
        Ok(!matches_bytes(bytes, pattern)?)
    });
    registry.add::<(Text, Text), Result<Text>>("like_escape", |_, (pattern, escape)| {
        with_standard_escape(pattern, escape)
    });
}

fn operators<S: for<'a> Argument<Native<'a> = &'a str>>(registry: &mut Registry) {
    registry
        .add::<(S, Prepared<Pattern>), Result<Bool>>("~~", |_, (text, pattern)| {
            pattern.matches(text)
        })
        .op(Builtin::Like);
    registry
        .add::<(S, Prepared<Pattern>), Result<Bool>>("!~~", |_, (text, pattern)| {
            Ok(!pattern.matches(text)?)
        })
        .op(Builtin::NotLike);
    registry
        .add::<(S, Prepared<Caseless>), Result<Bool>>("~~*", |_, (text, pattern)| {
            pattern.matches(text)
        })
        .op(Builtin::ILike);
    registry
        .add::<(S, Prepared<Caseless>), Result<Bool>>("!~~*", |_, (text, pattern)| {
            Ok(!pattern.matches(text)?)
        })
        .op(Builtin::NotILike);
}

/// The text that every match begins with, and whether the pattern is nothing more than that.
pub fn like_prefix(pattern: &str) -> (String, bool) {
    let mut prefix = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            '%' | '_' => return (prefix, false),
            '\\' => match characters.next() {
                Some(escaped) => prefix.push(escaped),
                None => return (prefix, false),
            },
            _ => prefix.push(character),
        }
    }
    (prefix, true)
}

/// Literal text, followed by a number of `_`.
#[derive(Default)]
struct Run {
    literal: String,
    wildcards: usize,
}

struct Piece {
    runs: Vec<Run>,
    characters: usize,
    /// Finds the first run's literal.
    finder: Finder<'static>,
}

impl Piece {
    fn new(runs: Vec<Run>) -> Self {
        let characters = runs
            .iter()
            .map(|run| run.literal.chars().count() + run.wildcards);
        Self {
            characters: characters.sum(),
            finder: Finder::new(&runs[0].literal).into_owned(),
            runs,
        }
    }

    #[inline]
    fn literal(&self) -> Option<&str> {
        let first = &self.runs[0];
        (first.wildcards == 0).then_some(&first.literal)
    }

    /// What follows the piece, if `text` starts with it.
    #[inline]
    fn strip_prefix<'a>(&self, mut text: &'a str) -> Option<&'a str> {
        if self.characters == 0 {
            return Some(text);
        }
        for run in &self.runs {
            let mut rest = text.strip_prefix(&run.literal)?.chars();
            for _ in 0..run.wildcards {
                rest.next()?;
            }
            text = rest.as_str();
        }
        Some(text)
    }

    /// What follows the piece's first occurrence.
    #[inline]
    fn skip_past<'a>(&self, mut text: &'a str) -> Option<&'a str> {
        loop {
            text = &text[self.finder.find(text.as_bytes())?..];
            if let Some(literal) = self.literal() {
                return Some(&text[literal.len()..]);
            }
            if let Some(rest) = self.strip_prefix(text) {
                return Some(rest);
            }
            text = &text[text.chars().next()?.len_utf8()..];
        }
    }

    #[inline]
    fn ends(&self, text: &str) -> bool {
        match self.literal() {
            Some(literal) => literal.is_empty() || text.ends_with(literal),
            None => text
                .char_indices()
                .nth_back(self.characters - 1)
                .is_some_and(|(start, _)| self.strip_prefix(&text[start..]).is_some()),
        }
    }
}

struct Pattern {
    first: Piece,
    others: Vec<Piece>,
    /// Whether it ends in a lone backslash, which is an error once a match gets that far.
    unfinished: bool,
}

impl Prepare for Pattern {
    fn prepare(pattern: &str) -> Result<Self> {
        let mut pieces = Vec::new();
        let mut runs = Vec::new();
        let mut run = Run::default();
        let mut unfinished = false;
        let mut characters = pattern.chars();
        while let Some(character) = characters.next() {
            let literal = match character {
                '%' => {
                    runs.push(std::mem::take(&mut run));
                    let piece = Piece::new(std::mem::take(&mut runs));
                    if pieces.is_empty() || piece.characters > 0 {
                        pieces.push(piece);
                    }
                    continue;
                }
                '_' => {
                    run.wildcards += 1;
                    continue;
                }
                '\\' => characters.next(),
                _ => Some(character),
            };
            if run.wildcards > 0 {
                runs.push(std::mem::take(&mut run));
            }
            run.literal.extend(literal);
            unfinished = literal.is_none();
        }
        runs.push(run);
        pieces.push(Piece::new(runs));
        Ok(Self {
            first: pieces.remove(0),
            others: pieces,
            unfinished,
        })
    }
}

impl Pattern {
    #[inline]
    fn matches(&self, text: &str) -> Result<bool> {
        let after = |pieces: &[Piece]| {
            let rest = self.first.strip_prefix(text)?;
            pieces
                .iter()
                .try_fold(rest, |rest, piece| piece.skip_past(rest))
        };
        if self.unfinished {
            return match after(&self.others) {
                None | Some("") => Ok(false),
                Some(_) => Err(Error::new(
                    SqlState::INVALID_ESCAPE_SEQUENCE,
                    "LIKE pattern must not end with escape character",
                )),
            };
        }
        Ok(match self.others.split_last() {
            None => after(&[]).is_some_and(str::is_empty),
            Some((last, middle)) => after(middle).is_some_and(|rest| last.ends(rest)),
        })
    }
}

struct Caseless(Pattern);

impl Prepare for Caseless {
    fn prepare(pattern: &str) -> Result<Self> {
        Pattern::prepare(&pattern.to_ascii_lowercase()).map(Self)
    }
}

impl Caseless {
    fn matches(&self, text: &str) -> Result<bool> {
        if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
            self.0.matches(&text.to_ascii_lowercase())
        } else {
            self.0.matches(text)
        }
    }
}

fn matches_bytes(bytes: &[u8], pattern: &[u8]) -> Result<bool> {
    let widen = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect::<String>();
    Pattern::prepare(&widen(pattern))?.matches(&widen(bytes))
}

/// The character of an `ESCAPE` clause; `None` turns escaping off.
pub fn escape_character(escape: &str) -> Result<Option<char>> {
    if escape.chars().nth(1).is_some() {
        let error = Error::new(SqlState::INVALID_ESCAPE_SEQUENCE, "invalid escape string");
        return Err(error.with_hint("Escape string must be empty or one character."));
    }
    Ok(escape.chars().next())
}

fn with_standard_escape<'a>(pattern: &'a str, escape: &str) -> Result<Cow<'a, str>> {
    let escape = escape_character(escape)?;
    let mut standard = String::with_capacity(pattern.len());
    let mut escaped = false;
    for character in pattern.chars() {
        let escapes = !escaped && Some(character) == escape;
        match character {
            _ if escapes => standard.push('\\'),
            '\\' if !escaped => standard.push_str("\\\\"),
            _ => standard.push(character),
        }
        escaped = escapes;
    }
    check_size(standard.len())?;
    Ok(standard.into())
}
