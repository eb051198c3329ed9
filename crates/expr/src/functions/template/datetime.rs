//! Templates for dates and times, such as `YYYY-MM-DD HH24:MI`.

use albireo_types::Result;

use super::{check_template, take_keyword, take_literal};
use crate::registry::prepared::Prepare;

pub const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub const DAYS: [&str; 7] = [
    "Sunday",
    "Monday",
    "Tuesday",
    "Wednesday",
    "Thursday",
    "Friday",
    "Saturday",
];

/// A field that is written in digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    Year,
    IsoYear,
    Century,
    Quarter,
    Month,
    Week,
    IsoWeek,
    WeekOfMonth,
    Day,
    DayOfYear,
    IsoDayOfYear,
    DayOfWeek,
    IsoDayOfWeek,
    Julian,
    Hour12,
    Hour24,
    Minute,
    Second,
    SecondOfDay,
    Fraction,
    ZoneMinute,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// With its usual number of digits.
    Number(Number, usize),
    YearWithComma,
    MonthName {
        short: bool,
    },
    RomanMonth,
    DayName {
        short: bool,
    },
    Meridiem {
        dotted: bool,
    },
    Era {
        dotted: bool,
    },
    ZoneName,
    ZoneHour,
    ZoneOffset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Case {
    Upper,
    Lower,
    Capitalized,
}

#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub keyword: &'static str,
    pub field: Field,
    pub case: Case,
    /// False under `FM`.
    pub padded: bool,
    /// The case of a `TH` suffix.
    pub ordinal: Option<Case>,
}

#[derive(Debug)]
pub enum Item {
    Pattern(Pattern),
    /// A space or punctuation mark outside quotes.
    Separator(char),
    Text(String),
}

pub struct DateTemplate {
    pub items: Vec<Item>,
    /// `FX`: spaces in the input are not skipped.
    pub exact: bool,
}

/// A keyword comes before those that it starts with.
const KEYWORDS: &[(&str, Field)] = {
    use Number::*;
    &[
        ("A.D.", Field::Era { dotted: true }),
        ("A.M.", Field::Meridiem { dotted: true }),
        ("AD", Field::Era { dotted: false }),
        ("AM", Field::Meridiem { dotted: false }),
        ("B.C.", Field::Era { dotted: true }),
        ("BC", Field::Era { dotted: false }),
        ("CC", Field::Number(Century, 2)),
        ("DAY", Field::DayName { short: false }),
        ("Day", Field::DayName { short: false }),
        ("DDD", Field::Number(DayOfYear, 3)),
        ("DD", Field::Number(Day, 2)),
        ("DY", Field::DayName { short: true }),
        ("Dy", Field::DayName { short: true }),
        ("D", Field::Number(DayOfWeek, 1)),
        ("FF1", Field::Number(Fraction, 1)),
        ("FF2", Field::Number(Fraction, 2)),
        ("FF3", Field::Number(Fraction, 3)),
        ("FF4", Field::Number(Fraction, 4)),
        ("FF5", Field::Number(Fraction, 5)),
        ("FF6", Field::Number(Fraction, 6)),
        ("HH24", Field::Number(Hour24, 2)),
        ("HH12", Field::Number(Hour12, 2)),
        ("HH", Field::Number(Hour12, 2)),
        ("IDDD", Field::Number(IsoDayOfYear, 3)),
        ("ID", Field::Number(IsoDayOfWeek, 1)),
        ("IW", Field::Number(IsoWeek, 2)),
        ("IYYY", Field::Number(IsoYear, 4)),
        ("IYY", Field::Number(IsoYear, 3)),
        ("IY", Field::Number(IsoYear, 2)),
        ("I", Field::Number(IsoYear, 1)),
        ("J", Field::Number(Julian, 1)),
        ("MI", Field::Number(Minute, 2)),
        ("MM", Field::Number(Month, 2)),
        ("MONTH", Field::MonthName { short: false }),
        ("Month", Field::MonthName { short: false }),
        ("MON", Field::MonthName { short: true }),
        ("Mon", Field::MonthName { short: true }),
        ("MS", Field::Number(Fraction, 3)),
        ("OF", Field::ZoneOffset),
        ("P.M.", Field::Meridiem { dotted: true }),
        ("PM", Field::Meridiem { dotted: false }),
        ("Q", Field::Number(Quarter, 1)),
        ("RM", Field::RomanMonth),
        ("SSSSS", Field::Number(SecondOfDay, 1)),
        ("SSSS", Field::Number(SecondOfDay, 1)),
        ("SS", Field::Number(Second, 2)),
        ("TZH", Field::ZoneHour),
        ("TZM", Field::Number(ZoneMinute, 2)),
        ("TZ", Field::ZoneName),
        ("US", Field::Number(Fraction, 6)),
        ("WW", Field::Number(Week, 2)),
        ("W", Field::Number(WeekOfMonth, 1)),
        ("Y,YYY", Field::YearWithComma),
        ("YYYY", Field::Number(Year, 4)),
        ("YYY", Field::Number(Year, 3)),
        ("YY", Field::Number(Year, 2)),
        ("Y", Field::Number(Year, 1)),
    ]
};

pub fn is_separator(character: char) -> bool {
    character.is_ascii_punctuation() || character.is_ascii_whitespace()
}

impl Prepare for DateTemplate {
    fn prepare(mut rest: &str) -> Result<Self> {
        check_template(rest)?;
        let mut template = Self {
            items: Vec::new(),
            exact: false,
        };
        while !rest.is_empty() {
            let filled = take_keyword(&mut rest, "FM");
            let translated = !filled && take_keyword(&mut rest, "TM");
            if take_keyword(&mut rest, "FX") {
                template.exact = true;
            } else if let Some(mut pattern) = take_pattern(&mut rest) {
                let is_name = matches!(
                    pattern.field,
                    Field::MonthName { .. } | Field::DayName { .. }
                );
                pattern.padded = !(filled || translated && is_name);
                template.items.push(Item::Pattern(pattern));
            } else {
                let first = rest.chars().next().filter(|&c| is_separator(c) && c != '"');
                let literal = take_literal(&mut rest);
                template
                    .items
                    .push(match first.and(literal.chars().next()) {
                        Some(separator) => Item::Separator(separator),
                        None => Item::Text(literal),
                    });
            }
        }
        Ok(template)
    }
}

fn take_pattern(rest: &mut &str) -> Option<Pattern> {
    let case_of = |written: &str| match written.as_bytes() {
        [first, ..] if first.is_ascii_lowercase() => Case::Lower,
        [_, second, ..] if second.is_ascii_lowercase() => Case::Capitalized,
        _ => Case::Upper,
    };
    let start = *rest;
    let &(keyword, field) = KEYWORDS
        .iter()
        .find(|(keyword, _)| take_keyword(rest, keyword))?;
    let suffix_case = case_of(rest);
    Some(Pattern {
        keyword,
        field,
        case: case_of(&start[..keyword.len()]),
        padded: true,
        ordinal: take_keyword(rest, "TH").then_some(suffix_case),
    })
}
