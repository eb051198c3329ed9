//! Writes a timestamp or an interval by a template.

use std::borrow::Cow;

use albireo_types::datetime::{MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use albireo_types::{Date, Error, Interval, Result, SqlState, TimeZone, Timestamp};

use super::datetime::{Case, DAYS, DateTemplate, Field, Item, MONTHS, Number, Pattern};
use super::{ordinal_suffix, roman};
use crate::functions::extract::{days_since_monday, era};

/// The fields of a finite timestamp or interval.
pub struct Moment<'a> {
    /// `None` for an interval.
    date: Option<Date>,
    year: i32,
    month: i32,
    day: i32,
    micros: i64,
    zone: Option<(&'a TimeZone, Timestamp)>,
}

impl<'a> Moment<'a> {
    pub fn local(time: Timestamp) -> Option<Self> {
        time.is_finite().then(|| {
            let (year, month, day) = time.date().civil();
            Self {
                date: Some(time.date()),
                year,
                month: month as i32,
                day: day as i32,
                micros: time.time_of_day(),
                zone: None,
            }
        })
    }

    pub fn zoned(time: Timestamp, zone: &'a TimeZone) -> Option<Self> {
        let offset = time.is_finite().then(|| i64::from(zone.offset_at(time)))?;
        Some(Self {
            zone: Some((zone, time)),
            ..Self::local(Timestamp(time.0 + offset * MICROS_PER_SECOND))?
        })
    }

    pub fn span(span: Interval) -> Option<Self> {
        span.is_finite().then_some(Self {
            date: None,
            year: span.months / 12,
            month: span.months % 12,
            day: span.days,
            micros: span.micros,
            zone: None,
        })
    }

    fn date(&self) -> Result<Date> {
        self.date.ok_or_else(|| {
            let message = "invalid format specification for an interval value";
            Error::new(SqlState::INVALID_DATETIME_FORMAT, message)
                .with_hint("Intervals are not tied to specific calendar dates.")
        })
    }

    fn offset(&self) -> Result<i32> {
        self.date()?;
        Ok(self.zone.map_or(0, |(zone, time)| zone.offset_at(time)))
    }

    /// Years before Christ are shown without a sign.
    fn shown_year(&self, year: i32) -> i64 {
        self.date.map_or(year, |_| era(year, 1).abs()).into()
    }

    fn day_of_year(&self) -> i64 {
        let months = i64::from(self.year) * 12 + i64::from(self.month);
        self.date.map_or(months * 30 + i64::from(self.day), |date| {
            date.day_of_year().into()
        })
    }

    fn number(&self, number: Number, digits: usize) -> Result<i64> {
        let hour = self.micros / MICROS_PER_HOUR;
        let last_digits = |year: i64| {
            if digits < 4 {
                year % 10i64.pow(digits as u32)
            } else {
                year
            }
        };
        Ok(match number {
            Number::Year => last_digits(self.shown_year(self.year)),
            Number::IsoYear => last_digits(self.shown_year(self.date()?.iso_week().0)),
            Number::Century if self.date.is_none() => (self.year / 100).into(),
            Number::Century => era(self.year, 100).into(),
            Number::Quarter => ((self.month - 1) / 3 + 1).into(),
            Number::Month => self.month.into(),
            Number::Week => (self.day_of_year() - 1) / 7 + 1,
            Number::IsoWeek => self.date()?.iso_week().1.into(),
            Number::WeekOfMonth => (i64::from(self.day) - 1) / 7 + 1,
            Number::Day => self.day.into(),
            Number::DayOfYear => self.day_of_year(),
            Number::IsoDayOfYear => {
                let date = self.date()?;
                ((date.iso_week().1 - 1) * 7 + days_since_monday(date) + 1).into()
            }
            Number::DayOfWeek => (self.date()?.weekday() + 1).into(),
            Number::IsoDayOfWeek => (days_since_monday(self.date()?) + 1).into(),
            Number::Julian => self.date()?.julian_day(),
            Number::Hour12 if hour % 12 == 0 => 12,
            Number::Hour12 => hour % 12,
            Number::Hour24 => hour,
            Number::Minute => self.micros % MICROS_PER_HOUR / MICROS_PER_MINUTE,
            Number::Second => self.micros % MICROS_PER_MINUTE / MICROS_PER_SECOND,
            Number::SecondOfDay => self.micros / MICROS_PER_SECOND,
            Number::Fraction => self.micros % MICROS_PER_SECOND / 10i64.pow(6 - digits as u32),
            Number::ZoneMinute => (self.offset()?.abs() % 3600 / 60).into(),
        })
    }

    fn show(&self, pattern: Pattern) -> Result<String> {
        let pad = |width: usize| if pattern.padded { width } else { 0 };
        let name = |name: &str, short: bool| match short {
            true => name[..3].to_owned(),
            false => format!("{name:0$}", pad(9)),
        };
        let letters = |letters: &str, dotted: bool| match dotted {
            true => letters.chars().flat_map(|letter| [letter, '.']).collect(),
            false => letters.to_owned(),
        };
        let sign = |offset: i32| if offset < 0 { '-' } else { '+' };
        Ok(match pattern.field {
            Field::Number(Number::Quarter, _) | Field::RomanMonth
                if self.month == 0 && (self.year == 0 || pattern.field != Field::RomanMonth) =>
            {
                String::new()
            }
            Field::Number(number, digits) => {
                let value = self.number(number, digits)?;
                let width = match number {
                    Number::Fraction | Number::ZoneMinute => digits,
                    Number::Day | Number::DayOfYear | Number::Week => pad(digits),
                    _ => pad(digits + usize::from(value < 0)),
                };
                format!("{value:00$}", width)
            }
            Field::YearWithComma => {
                let year = self.shown_year(self.year);
                format!("{},{:03}", year / 1000, year % 1000)
            }
            Field::MonthName { short } => name(MONTHS[self.date()?.civil().1 as usize - 1], short),
            Field::DayName { short } => name(DAYS[self.date()?.weekday() as usize], short),
            Field::RomanMonth => {
                let month = match self.month {
                    0 if self.year < 0 => 1,
                    0 => 12,
                    ..0 => self.month + 13,
                    _ => self.month,
                };
                format!("{:1$}", roman(month as u32), pad(4))
            }
            Field::Meridiem { dotted } => {
                let afternoon = self.micros / MICROS_PER_HOUR % 24 >= 12;
                letters(if afternoon { "PM" } else { "AM" }, dotted)
            }
            Field::Era { dotted } => letters(
                if self.date()?.civil().0 > 0 {
                    "AD"
                } else {
                    "BC"
                },
                dotted,
            ),
            Field::ZoneName => {
                self.date()?;
                self.zone
                    .map(|(zone, time)| zone.abbreviation_at(time))
                    .unwrap_or_default()
            }
            Field::ZoneHour => {
                let offset = self.offset()?;
                format!("{}{:02}", sign(offset), offset.abs() / 3600)
            }
            Field::ZoneOffset => {
                let offset = self.offset()?;
                let hours = format!("{}{:02$}", sign(offset), offset.abs() / 3600, pad(2));
                match offset.abs() % 3600 {
                    0 => hours,
                    seconds => format!("{hours}:{:02}", seconds / 60),
                }
            }
        })
    }
}

impl DateTemplate {
    /// An infinite value, or an empty template, gives null.
    pub fn write(&self, moment: Option<Moment>) -> Result<Option<Cow<'static, str>>> {
        let Some(moment) = moment.filter(|_| !self.items.is_empty()) else {
            return Ok(None);
        };
        let mut output = String::new();
        for item in &self.items {
            match item {
                Item::Separator(separator) => output.push(*separator),
                Item::Text(text) => output.push_str(text),
                Item::Pattern(pattern) => {
                    let mut shown = moment.show(*pattern)?;
                    match pattern.case {
                        Case::Upper => shown.make_ascii_uppercase(),
                        Case::Lower => shown.make_ascii_lowercase(),
                        Case::Capitalized => {}
                    }
                    output.push_str(&shown);
                    if let (Some(case), Field::Number(..) | Field::YearWithComma) =
                        (pattern.ordinal, pattern.field)
                    {
                        output.push_str(&ordinal_suffix(&shown, case == Case::Upper));
                    }
                }
            }
        }
        Ok(Some(output.into()))
    }
}
