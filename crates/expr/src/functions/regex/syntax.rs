//! Rewrites PostgreSQL's regular expressions in the syntax of the `fancy-regex` crate.
//!
//! The two differ in their escapes, in what is special inside brackets, and in that classes and case
//! are ASCII under the C collation. So every literal is written out anew, and nothing passes through
//! with a meaning that PostgreSQL does not give it.

use std::str::Chars;

use albireo_types::{Error, Result, SqlState};

use super::invalid_regex;
use crate::functions::invalid_parameter;
use crate::functions::like::escape_character;

const MAX_REPETITIONS: u32 = 255;
const WORD: &str = "[[:word:]]";
const CLASSES: [&str; 14] = [
    "alnum", "alpha", "ascii", "blank", "cntrl", "digit", "graph", "lower", "print", "punct",
    "space", "upper", "word", "xdigit",
];

#[derive(Clone, Copy, Default)]
pub struct Options {
    caseless: bool,
    /// `.` and negated brackets stop at a newline.
    single_line: bool,
    /// `^` and `$` match at newlines.
    line_anchors: bool,
    expanded: bool,
    literal: bool,
}

impl Options {
    pub fn parse(flags: &str) -> Result<Self> {
        flags
            .chars()
            .filter(|&flag| flag != 'g')
            .try_fold(Self::default(), Self::with)
    }

    fn with(mut self, flag: char) -> Result<Self> {
        match flag {
            'i' | 'c' => self.caseless = flag == 'i',
            'x' | 't' => self.expanded = flag == 'x',
            'q' => self.literal = true,
            'n' | 'm' | 'p' | 'w' | 's' => {
                self.single_line = matches!(flag, 'n' | 'm' | 'p');
                self.line_anchors = matches!(flag, 'n' | 'm' | 'w');
            }
            'b' | 'e' => {
                return Err(Error::unsupported(format!(
                    "regular expression option \"{flag}\""
                )));
            }
            _ => {
                let message = format!("invalid regular expression option: \"{flag}\"");
                return Err(invalid_parameter(message));
            }
        }
        Ok(self)
    }

    pub fn bits(self) -> u8 {
        let flags = [
            self.caseless,
            self.single_line,
            self.line_anchors,
            self.expanded,
            self.literal,
        ];
        flags
            .into_iter()
            .fold(0, |bits, flag| bits << 1 | u8::from(flag))
    }
}

pub struct Translation {
    pub pattern: String,
    /// Whether it has alternatives, and no quantifier that asks for a short match.
    pub wants_longest: bool,
}

pub fn translate(mut pattern: &str, mut options: Options) -> Result<Translation> {
    if !options.literal {
        if let Some(rest) = pattern.strip_prefix("***=") {
            (pattern, options.literal) = (rest, true);
        } else {
            pattern = pattern.strip_prefix("***:").unwrap_or(pattern);
            if let Some((flags, rest)) = pattern.strip_prefix("(?").and_then(|s| s.split_once(')'))
                && flags.starts_with(|flag: char| flag.is_ascii_alphabetic())
            {
                let embedded = flags.chars().try_fold(options, Options::with);
                options = embedded.map_err(|error| match error.state {
                    SqlState::FEATURE_NOT_SUPPORTED => error,
                    _ => invalid_regex("invalid embedded option"),
                })?;
                pattern = rest;
            }
        }
    }
    let mut translator = Translator {
        rest: pattern.chars(),
        options,
        output: String::new(),
        repeatable: false,
        has_alternatives: false,
        has_lazy_quantifier: false,
    };
    while let Some(character) = translator.rest.next() {
        translator.step(character)?;
    }
    Ok(Translation {
        wants_longest: translator.has_alternatives && !translator.has_lazy_quantifier,
        pattern: translator.output,
    })
}

enum Escape {
    Character(char),
    Class(&'static str),
    Constraint(String),
    Backreference(u32),
}

struct Translator<'a> {
    rest: Chars<'a>,
    options: Options,
    output: String,
    /// Whether a quantifier may come next.
    repeatable: bool,
    has_alternatives: bool,
    has_lazy_quantifier: bool,
}

impl Translator<'_> {
    fn eat(&mut self, prefix: &str) -> bool {
        let rest = self.rest.as_str().strip_prefix(prefix);
        rest.map(|rest| self.rest = rest.chars()).is_some()
    }

    fn emit(&mut self, text: &str, repeatable: bool) {
        self.output.push_str(text);
        self.repeatable = repeatable;
    }

    fn step(&mut self, character: char) -> Result<()> {
        let Options {
            single_line,
            line_anchors,
            expanded,
            literal,
            ..
        } = self.options;
        match character {
            _ if literal => self.literal(character),
            ' ' | '\t'..='\r' if expanded => {}
            '#' if expanded => _ = self.rest.find(|&c| c == '\n'),
            '.' => self.emit(if single_line { "." } else { "(?s:.)" }, true),
            '^' => self.emit(if line_anchors { "(?m:^)" } else { "\\A" }, false),
            '$' => self.emit(if line_anchors { "(?m:$)" } else { "\\z" }, false),
            '|' => {
                self.has_alternatives = true;
                self.emit("|", false);
            }
            ')' => self.emit(")", true),
            '(' if self.eat("?#") => _ = self.rest.find(|&c| c == ')'),
            '(' => {
                let kinds = ["?:", "?=", "?!", "?<=", "?<!"];
                let kind = kinds.into_iter().find(|kind| self.eat(kind)).unwrap_or("");
                self.emit(&format!("({kind}"), false);
            }
            '*' | '+' | '?' => self.quantifier(&character.to_string())?,
            '{' if self.rest.as_str().starts_with(|c: char| c.is_ascii_digit()) => self.bounds()?,
            '[' if self.eat("[:<:]]") => self.emit(&word_edge(false, true), false),
            '[' if self.eat("[:>:]]") => self.emit(&word_edge(true, false), false),
            '[' => self.bracket()?,
            '\\' => match self.escape()? {
                Escape::Character(character) => self.literal(character),
                Escape::Class(class) => self.emit(&format!("[{class}]"), true),
                Escape::Constraint(constraint) => self.emit(&constraint, false),
                Escape::Backreference(group) => {
                    let flag = if self.options.caseless { "i" } else { "" };
                    self.emit(&format!("(?{flag}:\\{group})"), true);
                }
            },
            _ => self.literal(character),
        }
        Ok(())
    }

    fn literal(&mut self, character: char) {
        if self.options.caseless && character.is_ascii_alphabetic() {
            self.emit(&format!("[{}]", self.range(character, character)), true);
        } else {
            self.emit(&code_point(character), true);
        }
    }

    /// The members of a bracket for a range of characters.
    fn range(&self, first: char, last: char) -> String {
        let span = |first, last| format!("{}-{}", code_point(first), code_point(last));
        let mut members = span(first, last);
        for (low, high) in [('a', 'z'), ('A', 'Z')] {
            let (low, high) = (first.max(low), last.min(high));
            if self.options.caseless && low <= high {
                let other_case = |letter| char::from(letter as u8 ^ 0x20);
                members += &span(other_case(low), other_case(high));
            }
        }
        members
    }

    fn quantifier(&mut self, quantifier: &str) -> Result<()> {
        if !self.repeatable {
            return Err(invalid_regex("quantifier operand invalid"));
        }
        let lazy = if self.eat("?") { "?" } else { "" };
        self.has_lazy_quantifier |= !lazy.is_empty();
        // `fancy-regex` refuses to repeat an empty group.
        let empty = self.output.ends_with("(?:)");
        self.emit(
            &if empty {
                String::new()
            } else {
                format!("{quantifier}{lazy}")
            },
            false,
        );
        Ok(())
    }

    fn bounds(&mut self) -> Result<()> {
        let split = self.rest.as_str().split_once('}');
        let (bounds, rest) = split.ok_or_else(|| invalid_regex("braces {} not balanced"))?;
        self.rest = rest.chars();
        let count = |digits: &str| digits.parse::<u32>().ok().filter(|&n| n <= MAX_REPETITIONS);
        let quantifier = match bounds.split_once(',') {
            None => count(bounds).map(|exact| format!("{{{exact}}}")),
            Some((least, "")) => count(least).map(|least| format!("{{{least},}}")),
            Some((least, most)) => count(least)
                .zip(count(most))
                .filter(|(least, most)| least <= most)
                .map(|(least, most)| format!("{{{least},{most}}}")),
        };
        self.quantifier(&quantifier.ok_or_else(|| invalid_regex("invalid repetition count(s)"))?)
    }

    fn bracket(&mut self) -> Result<()> {
        let mut members = match self.eat("^") {
            true if self.options.single_line => "^\\n".to_owned(),
            true => "^".to_owned(),
            false => String::new(),
        };
        let bad_range = || invalid_regex("invalid character range");
        loop {
            match self.bracket_member(&mut members)? {
                Some(first) if !self.rest.as_str().starts_with("-]") && self.eat("-") => {
                    let last = self.bracket_member(&mut members)?;
                    let last = last.filter(|&last| last >= first).ok_or_else(bad_range)?;
                    members += &self.range(first, last);
                }
                Some(only) => members += &self.range(only, only),
                None => {}
            }
            if self.eat("]") {
                self.emit(&format!("[{members}]"), true);
                return Ok(());
            }
        }
    }

    /// Gives a single character, or adds a class to `members`.
    fn bracket_member(&mut self, members: &mut String) -> Result<Option<char>> {
        let unbalanced = || invalid_regex("brackets [] not balanced");
        match self.rest.next().ok_or_else(unbalanced)? {
            '[' if self.eat(":") => {
                let (name, rest) = self.rest.as_str().split_once(":]").ok_or_else(unbalanced)?;
                self.rest = rest.chars();
                match name {
                    "lower" | "upper" if self.options.caseless => members.push_str("[:alpha:]"),
                    _ if CLASSES.contains(&name) => members.push_str(&format!("[:{name}:]")),
                    _ => return Err(invalid_regex("invalid character class")),
                }
            }
            '[' if self.eat(".") || self.eat("=") => {
                return Err(Error::unsupported(
                    "a collating element in a regular expression",
                ));
            }
            '\\' => match self.escape()? {
                Escape::Character(character) => return Ok(Some(character)),
                Escape::Class(class) => members.push_str(class),
                _ => return Err(bad_escape()),
            },
            character => return Ok(Some(character)),
        }
        Ok(None)
    }

    fn escape(&mut self) -> Result<Escape> {
        let either = |first, second| Escape::Constraint(format!("(?:{first}|{second})"));
        let character = match self.rest.next().ok_or_else(bad_escape)? {
            'd' => return Ok(Escape::Class("[:digit:]")),
            'D' => return Ok(Escape::Class("[:^digit:]")),
            's' => return Ok(Escape::Class("[:space:]")),
            'S' => return Ok(Escape::Class("[:^space:]")),
            'w' => return Ok(Escape::Class("[:word:]")),
            'W' => return Ok(Escape::Class("[:^word:]")),
            'A' => return Ok(Escape::Constraint("\\A".to_owned())),
            'Z' => return Ok(Escape::Constraint("\\z".to_owned())),
            'm' => return Ok(Escape::Constraint(word_edge(false, true))),
            'M' => return Ok(Escape::Constraint(word_edge(true, false))),
            'y' => return Ok(either(word_edge(false, true), word_edge(true, false))),
            'Y' => return Ok(either(word_edge(false, false), word_edge(true, true))),
            digit @ '1'..='9' => return Ok(Escape::Backreference(digit as u32 - '0' as u32)),
            '0' => self.code(8, 0..=2)?,
            'x' => self.code(16, 1..=8)?,
            'u' => self.code(16, 4..=4)?,
            'U' => self.code(16, 8..=8)?,
            'c' => char::from(self.rest.next().ok_or_else(bad_escape)? as u8 & 0x1f),
            'a' => '\x07',
            'b' => '\x08',
            'B' => '\\',
            'e' => '\x1b',
            'f' => '\x0c',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\x0b',
            other if other.is_ascii_alphabetic() => return Err(bad_escape()),
            other => other,
        };
        Ok(Escape::Character(character))
    }

    fn code(&mut self, radix: u32, digits: std::ops::RangeInclusive<usize>) -> Result<char> {
        let rest = self.rest.as_str();
        let candidates = rest.chars().take(*digits.end());
        let length = candidates.take_while(|c| c.is_digit(radix)).count();
        self.rest = rest[length..].chars();
        let code = u32::from_str_radix(&rest[..length], radix).unwrap_or(0);
        char::from_u32(code)
            .filter(|_| digits.contains(&length))
            .ok_or_else(bad_escape)
    }
}

fn bad_escape() -> Error {
    invalid_regex("invalid escape \\ sequence")
}

fn code_point(character: char) -> String {
    if character.is_ascii_alphanumeric() {
        character.to_string()
    } else {
        format!("\\x{{{:x}}}", character as u32)
    }
}

/// Asserts whether there is a word character before, and after, the current position.
fn word_edge(before: bool, after: bool) -> String {
    let sense = |present| if present { '=' } else { '!' };
    format!("(?<{}{WORD})(?{}{WORD})", sense(before), sense(after))
}

/// Rewrites a `SIMILAR TO` pattern as a regular expression. The part between two escaped double
/// quotes becomes the only group.
pub fn similar_to_regex(pattern: &str, escape: &str) -> Result<String> {
    let escape = escape_character(escape)?;
    let mut regex = "^(?:".to_owned();
    let mut separators = ["){1,1}?(", "){1,1}(?:"].into_iter();
    let mut bracket_depth = 0;
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            _ if Some(character) == escape => match characters.next() {
                Some('"') if bracket_depth == 0 => {
                    regex += separators.next().ok_or_else(|| {
                        Error::new(
                            SqlState::INVALID_USE_OF_ESCAPE_CHARACTER,
                            "SQL regular expression may not contain more than two \
                         escape-double-quote separators",
                        )
                    })?
                }
                Some(escaped) => regex.extend(['\\', escaped]),
                None => {}
            },
            '\\' => regex += "\\\\",
            '[' => {
                bracket_depth += 1;
                regex.push('[');
            }
            _ if bracket_depth > 0 => {
                // A bracket that comes first is a member.
                let is_first = regex.ends_with('[') || regex.ends_with("[^");
                bracket_depth -= i32::from(character == ']' && !is_first);
                regex.push(character);
            }
            '%' => regex += ".*",
            '_' => regex.push('.'),
            '(' => regex += "(?:",
            '.' | '^' | '$' => regex.extend(['\\', character]),
            _ => regex.push(character),
        }
        crate::functions::check_size(regex.len())?;
    }
    Ok(regex + ")$")
}
