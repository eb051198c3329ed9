//! The regular expression operators and functions, and `SIMILAR TO`.

mod syntax;

use std::borrow::Cow;
use std::rc::Rc;

use albireo_types::{Error, Result, SqlState, Value};
use fancy_regex::{Captures, RegexBuilder};

use super::text::{append, byte_offset, length};
use super::{array, invalid_parameter};
use crate::Environment;
use crate::registry::Registry;
use crate::registry::native::{Argument, Bool, Bpchar, Int4, Text, TextArray};
use crate::registry::prepared::{Prepare, Prepared, cached};
use syntax::{Options, similar_to_regex, translate};

/// Longer patterns would compile to more than the matcher allows anyway.
const MAX_PATTERN_BYTES: usize = 1 << 20;
/// The search for the longest alternative can take exponential time. Past this, the first one stands.
const MAX_STEPS_TO_LONGEST: usize = 100_000;

pub fn register(registry: &mut Registry) {
    operators::<Text>(registry);
    operators::<Bpchar>(registry);
    searching(registry);
    replacing(registry);

    registry.add::<Text, Result<Text>>("similar_to_escape", |_, pattern| {
        similar_to_regex(pattern, "\\").map(Cow::from)
    });
    registry.add::<(Text, Text), Result<Text>>("similar_to_escape", |_, (pattern, escape)| {
        similar_to_regex(pattern, escape).map(Cow::from)
    });
    registry
        .add::<(Text, Prepared<Regex>), Result<Option<Text>>>("substring", |_, (text, regex)| {
            regex.first_group(text)
        });
    registry.add::<(Text, Text, Text), Result<Option<Text>>>(
        "substring",
        |_, (text, pattern, escape)| {
            compile(&similar_to_regex(pattern, escape)?, "")?.first_group(text)
        },
    );
}

fn operators<S: for<'a> Argument<Native<'a> = &'a str>>(registry: &mut Registry) {
    type Checked = Result<Bool>;
    registry.add::<(S, Prepared<Regex>), Checked>("~", |_, (text, regex)| regex.is_match(text));
    registry
        .add::<(S, Prepared<Regex>), Checked>("!~", |_, (text, regex)| Ok(!regex.is_match(text)?));
    registry
        .add::<(S, Prepared<Caseless>), Checked>("~*", |_, (text, regex)| regex.0.is_match(text));
    registry.add::<(S, Prepared<Caseless>), Checked>("!~*", |_, (text, regex)| {
        Ok(!regex.0.is_match(text)?)
    });
}

/// Adds each form of a function whose trailing parameters have defaults.
macro_rules! with_defaults {
    ($registry:ident, $name:literal, $body:ident($($given:ident: $ty:ty),*
        $(; $next:ident: $next_ty:ty = $default:expr $(, $rest:ident: $rest_ty:ty = $other:expr)*)?)
        -> $result:ty) => {
        $registry.add::<($($ty),*), $result>($name, |call, ($($given),*)| {
            $body(call.environment, $($given,)* $($default $(, $other)*)?)
        });
        with_defaults!(@longer $registry, $name, $body, $result, ($($given: $ty),*)
            $($next: $next_ty = $default $(, $rest: $rest_ty = $other)*)?);
    };
    (@longer $registry:ident, $name:literal, $body:ident, $result:ty, ($($given:tt)*)) => {};
    (@longer $registry:ident, $name:literal, $body:ident, $result:ty, ($($given:tt)*)
        $next:ident: $next_ty:ty = $default:expr $(, $($rest:tt)+)?) => {
        with_defaults!($registry, $name, $body($($given)*, $next: $next_ty $(; $($rest)+)?) -> $result);
    };
}

fn searching(registry: &mut Registry) {
    with_defaults!(registry, "regexp_like",
        like(text: Text, pattern: Text; flags: Text = "") -> Result<Bool>);
    with_defaults!(registry, "regexp_match",
        first_match(text: Text, pattern: Text; flags: Text = "") -> Result<Option<TextArray>>);
    with_defaults!(registry, "regexp_split_to_array",
        split(text: Text, pattern: Text; flags: Text = "") -> Result<TextArray>);
    with_defaults!(registry, "regexp_count",
        count(text: Text, pattern: Text; start: Int4 = 1, flags: Text = "") -> Result<Int4>);
    with_defaults!(registry, "regexp_substr",
        substring(text: Text, pattern: Text;
            start: Int4 = 1, nth: Int4 = 1, flags: Text = "", group: Int4 = 0)
        -> Result<Option<Text>>);
    with_defaults!(registry, "regexp_instr",
        position(text: Text, pattern: Text;
            start: Int4 = 1, nth: Int4 = 1, end: Int4 = 0, flags: Text = "", group: Int4 = 0)
        -> Result<Int4>);
}

fn replacing(registry: &mut Registry) {
    fn by_flags(
        environment: &dyn Environment,
        text: &str,
        pattern: &str,
        new: &str,
        flags: &str,
    ) -> Result<Cow<'static, str>> {
        replace(
            environment,
            text,
            pattern,
            new,
            1,
            i32::from(!flags.contains('g')),
            flags,
        )
    }
    with_defaults!(registry, "regexp_replace",
        by_flags(text: Text, pattern: Text, new: Text; flags: Text = "") -> Result<Text>);
    with_defaults!(registry, "regexp_replace",
        replace(text: Text, pattern: Text, new: Text, start: Int4; nth: Int4 = 1, flags: Text = "")
        -> Result<Text>);
}

struct Regex {
    /// Takes the first alternative that matches, mostly in linear time.
    first: fancy_regex::Regex,
    /// Takes the longest, as PostgreSQL does, by trying them all. It runs only where `first` matched.
    longest: Option<fancy_regex::Regex>,
}

struct Caseless(Regex);

impl Prepare for Regex {
    fn prepare(pattern: &str) -> Result<Self> {
        Self::new(pattern, Options::default())
    }
}

impl Prepare for Caseless {
    fn prepare(pattern: &str) -> Result<Self> {
        Regex::new(pattern, Options::parse("i")?).map(Self)
    }
}

fn invalid_regex(reason: impl std::fmt::Display) -> Error {
    let message = format!("invalid regular expression: {reason}");
    Error::new(SqlState::INVALID_REGULAR_EXPRESSION, message)
}

impl Regex {
    fn new(pattern: &str, options: Options) -> Result<Self> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(invalid_regex("regular expression is too complex"));
        }
        let translated = translate(pattern, options)?;
        let mut builder = RegexBuilder::new(&translated.pattern);
        let first = builder.build().map_err(invalid_regex)?;
        builder
            .leftmost_longest(true)
            .backtrack_limit(MAX_STEPS_TO_LONGEST);
        let longest = translated.wants_longest.then(|| builder.build());
        let longest = longest.transpose().map_err(invalid_regex)?;
        Ok(Self { first, longest })
    }

    fn find<'t>(&self, text: &'t str, from: usize) -> Result<Option<Match<'t>>> {
        let found = self
            .first
            .captures_from_pos(text, from)
            .map_err(invalid_regex)?;
        Ok(found.map(Match).map(|found| {
            let (start, end) = found.span();
            let longest = self.longest.as_ref().filter(|_| end < text.len());
            let longest = longest.and_then(|regex| regex.captures_from_pos(text, start).ok()?);
            longest.map_or(found, Match)
        }))
    }

    fn is_match(&self, text: &str) -> Result<bool> {
        self.first.is_match(text).map_err(invalid_regex)
    }

    /// The matches from a byte offset on. An empty one may directly follow another, as in PostgreSQL.
    fn matches<'t>(
        &self,
        environment: &dyn Environment,
        text: &'t str,
        start: usize,
    ) -> impl Iterator<Item = Result<Match<'t>>> {
        let mut next = Some(start);
        std::iter::from_fn(move || {
            let from = next.take()?;
            // Each search may read all the rest of the text.
            let found = environment
                .check_interrupt()
                .and_then(|()| self.find(text, from));
            let found = found.transpose()?;
            next = found.as_ref().ok().and_then(|found| match found.span() {
                (start, end) if start < end => Some(end),
                (_, end) => text[end..].chars().next().map(|c| end + c.len_utf8()),
            });
            Some(found)
        })
    }

    fn first_group<'t>(&self, text: &'t str) -> Result<Option<Cow<'t, str>>> {
        let found = self.find(text, 0)?;
        Ok(found.and_then(|found| found.groups().next()?.map(Cow::from)))
    }
}

struct Match<'t>(Captures<'t, str>);

impl<'t> Match<'t> {
    fn span(&self) -> (usize, usize) {
        self.0
            .get(0)
            .map_or((0, 0), |whole| (whole.start(), whole.end()))
    }

    fn group(&self, group: usize) -> Option<&'t str> {
        self.0.get(group).map(|part| part.as_str())
    }

    /// The groups, or the whole match if the pattern has none.
    fn groups(&self) -> impl Iterator<Item = Option<&'t str>> {
        let first = usize::from(self.0.len() > 1);
        (first..self.0.len()).map(|group| self.group(group))
    }

    fn group_values(&self) -> Vec<Value> {
        self.groups().map(Value::from).collect()
    }
}

fn compile_any(pattern: &str, flags: &str) -> Result<Rc<Regex>> {
    let options = Options::parse(flags)?;
    cached(pattern, options.bits(), || Regex::new(pattern, options))
}

fn compile(pattern: &str, flags: &str) -> Result<Rc<Regex>> {
    if flags.contains('g') {
        return Err(invalid_parameter(
            "this function does not support the \"global\" option",
        ));
    }
    compile_any(pattern, flags)
}

fn at_least(name: &str, value: i32, least: i32) -> Result<usize> {
    if value < least {
        return Err(bad_value(name, value));
    }
    Ok(value as usize)
}

fn bad_value(name: &str, value: i32) -> Error {
    invalid_parameter(format!("invalid value for parameter \"{name}\": {value}"))
}

/// The matches from the character at `start` on.
fn matches_from<'t>(
    environment: &dyn Environment,
    regex: &Regex,
    text: &'t str,
    start: i32,
) -> Result<impl Iterator<Item = Result<Match<'t>>>> {
    let skipped = at_least("start", start, 1)? - 1;
    let within = skipped == 0 || skipped <= length(text);
    let matches = within.then(|| regex.matches(environment, text, byte_offset(text, skipped)));
    Ok(matches.into_iter().flatten())
}

fn like(_: &dyn Environment, text: &str, pattern: &str, flags: &str) -> Result<bool> {
    compile(pattern, flags)?.is_match(text)
}

fn first_match(
    _: &dyn Environment,
    text: &str,
    pattern: &str,
    flags: &str,
) -> Result<Option<Vec<Value>>> {
    let found = compile(pattern, flags)?.find(text, 0)?;
    Ok(found.map(|found| found.group_values()))
}

/// The rows of `regexp_matches`.
pub fn all_matches(
    environment: &dyn Environment,
    text: &str,
    pattern: &str,
    flags: &str,
) -> Result<Vec<Value>> {
    let limit = if flags.contains('g') { usize::MAX } else { 1 };
    let regex = compile_any(pattern, flags)?;
    let matches = regex.matches(environment, text, 0).take(limit);
    let rows = matches.map(|found| found.map(|found| Value::array(found.group_values())));
    itertools::process_results(rows, |rows| array::collect(rows))?
}

pub fn split(
    environment: &dyn Environment,
    text: &str,
    pattern: &str,
    flags: &str,
) -> Result<Vec<Value>> {
    let mut fields = Vec::new();
    let (mut field_start, mut previous_end) = (0, 0);
    for found in compile(pattern, flags)?.matches(environment, text, 0) {
        let (start, end) = found?.span();
        // An empty match separates nothing at either end of the text, or right after another match.
        if start < text.len() && end > previous_end {
            array::check_length(fields.len() + 2)?;
            fields.push(Value::text(&text[field_start..start]));
            field_start = end;
        }
        previous_end = end;
    }
    fields.push(Value::text(&text[field_start..]));
    Ok(fields)
}

fn count(
    environment: &dyn Environment,
    text: &str,
    pattern: &str,
    start: i32,
    flags: &str,
) -> Result<i32> {
    let regex = compile(pattern, flags)?;
    matches_from(environment, &regex, text, start)?
        .try_fold(0, |count, found| found.map(|_| count + 1))
}

/// The byte range of one group of the nth match.
fn locate(
    environment: &dyn Environment,
    text: &str,
    regex: &Regex,
    start: i32,
    nth: i32,
    group: i32,
) -> Result<Option<std::ops::Range<usize>>> {
    let (nth, group) = (at_least("n", nth, 1)?, at_least("subexpr", group, 0)?);
    let mut matches = matches_from(environment, regex, text, start)?;
    matches
        .by_ref()
        .take(nth - 1)
        .try_for_each(|found| found.map(drop))?;
    // A pattern without groups is its own first group.
    let group = if group == 1 && regex.first.captures_len() == 1 {
        0
    } else {
        group
    };
    let found = matches.next().transpose()?;
    Ok(found
        .and_then(|found| found.0.get(group))
        .map(|part| part.range()))
}

fn substring<'t>(
    environment: &dyn Environment,
    text: &'t str,
    pattern: &str,
    start: i32,
    nth: i32,
    flags: &str,
    group: i32,
) -> Result<Option<Cow<'t, str>>> {
    let range = locate(
        environment,
        text,
        &*compile(pattern, flags)?,
        start,
        nth,
        group,
    )?;
    Ok(range.map(|range| text[range].into()))
}

#[expect(clippy::too_many_arguments, reason = "the parameters of regexp_instr")]
fn position(
    environment: &dyn Environment,
    text: &str,
    pattern: &str,
    start: i32,
    nth: i32,
    end: i32,
    flags: &str,
    group: i32,
) -> Result<i32> {
    if !matches!(end, 0 | 1) {
        return Err(bad_value("endoption", end));
    }
    let range = locate(
        environment,
        text,
        &*compile(pattern, flags)?,
        start,
        nth,
        group,
    )?;
    let offset = range.map(|range| if end == 0 { range.start } else { range.end });
    Ok(offset.map_or(0, |offset| length(&text[..offset]) as i32 + 1))
}

/// Replaces the nth match, or all if `nth` is zero.
fn replace(
    environment: &dyn Environment,
    text: &str,
    pattern: &str,
    replacement: &str,
    start: i32,
    nth: i32,
    flags: &str,
) -> Result<Cow<'static, str>> {
    let nth = at_least("n", nth, 0)?;
    let regex = compile_any(pattern, flags)?;
    let mut output = String::new();
    let mut copied = 0;
    let limit = if nth == 0 { usize::MAX } else { nth };
    for (index, found) in matches_from(environment, &regex, text, start)?
        .take(limit)
        .enumerate()
    {
        let found = found?;
        if index + 1 >= nth {
            let (start, end) = found.span();
            append(&mut output, &text[copied..start])?;
            expand(replacement, &found, &mut output)?;
            copied = end;
        }
    }
    append(&mut output, &text[copied..])?;
    Ok(output.into())
}

fn expand(mut replacement: &str, found: &Match, output: &mut String) -> Result<()> {
    while let Some((literal, rest)) = replacement.split_once('\\') {
        append(output, literal)?;
        let (inserted, consumed) = match rest.bytes().next() {
            Some(digit @ b'1'..=b'9') => (found.group(usize::from(digit - b'0')), 1),
            Some(b'&') => (found.group(0), 1),
            Some(b'\\') => (Some("\\"), 1),
            _ => (Some("\\"), 0),
        };
        append(output, inserted.unwrap_or_default())?;
        replacement = &rest[consumed..];
    }
    append(output, replacement)
}
