//! Reads a date and a time by a template, as leniently as PostgreSQL does.

use albireo_types::datetime::MICROS_PER_SECOND;
use albireo_types::{Date, Error, Result, SqlState, TimeZone};

use super::datetime::{DAYS, DateTemplate, Field, Item, MONTHS, Number, Pattern, is_separator};
use super::roman;
use crate::functions::datetime::overflow;
use crate::functions::extract::days_since_monday;

pub struct Reading {
    pub date: Date,
    pub micros: i64,
    pub zone: Option<TimeZone>,
}

#[derive(Default)]
struct Reader<'a> {
    rest: &'a str,
    numbers: Vec<(Number, i32)>,
    /// Whether the year was given with at most two digits.
    short_year: bool,
    afternoon: Option<bool>,
    before_christ: bool,
    /// The sign of the zone's offset, and its hours.
    offset: Option<(i32, i32)>,
    zone: Option<TimeZone>,
}

fn bad_format(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_DATETIME_FORMAT, message)
}

impl DateTemplate {
    pub fn read(&self, text: &str) -> Result<Reading> {
        let mut reader = Reader {
            rest: text,
            ..Reader::default()
        };
        // Spaces that were skipped beyond those in the template can stand in for its literal text.
        let mut spare = 0;
        for (position, item) in self.items.iter().enumerate() {
            if !self.exact && (position == 0 || matches!(item, Item::Pattern(_))) {
                spare += reader.skip_spaces();
            }
            if reader.rest.is_empty() {
                break;
            }
            match item {
                Item::Separator(_) if self.exact => reader.skip(1),
                Item::Separator(_) if reader.rest.starts_with(is_separator) => reader.skip(1),
                Item::Separator(_) => spare = spare.saturating_sub(1),
                Item::Text(text) => {
                    let length = text.chars().count();
                    reader.skip(length.saturating_sub(spare));
                    spare = spare.saturating_sub(length);
                }
                Item::Pattern(pattern) => {
                    let after_minus = text[..text.len() - reader.rest.len()].ends_with('-');
                    let digits_follow = match self.items.get(position + 1) {
                        Some(Item::Pattern(next)) => matches!(next.field, Field::Number(..)),
                        Some(Item::Text(text)) => text.starts_with(|c: char| c.is_ascii_digit()),
                        _ => false,
                    };
                    let fixed = digits_follow && pattern.padded && pattern.ordinal.is_none();
                    reader.field(*pattern, fixed, after_minus)?;
                    spare = if self.exact { 0 } else { reader.skip_spaces() };
                }
            }
        }
        let out_of_range = || overflow(format!("date/time field value out of range: \"{text}\""));
        Ok(Reading {
            micros: reader.micros()?.ok_or_else(out_of_range)?,
            date: reader.date()?.ok_or_else(out_of_range)?,
            zone: reader.zone()?,
        })
    }
}

impl Reader<'_> {
    fn skip(&mut self, characters: usize) {
        self.rest = &self.rest[crate::functions::text::byte_offset(self.rest, characters)..];
    }

    fn skip_spaces(&mut self) -> usize {
        let before = self.rest.len();
        self.rest = self.rest.trim_ascii_start();
        before - self.rest.len()
    }

    fn eat(&mut self, wanted: &str) -> bool {
        let front = self.rest.get(..wanted.len());
        let found = front.is_some_and(|front| front.eq_ignore_ascii_case(wanted));
        if found {
            self.rest = &self.rest[wanted.len()..];
        }
        found
    }

    fn invalid(&self, keyword: &str) -> Error {
        let value = self
            .rest
            .split_ascii_whitespace()
            .next()
            .unwrap_or_default();
        bad_format(format!("invalid value \"{value:.12}\" for \"{keyword}\""))
    }

    /// An integer and the characters that it took. With `width`, it takes exactly that many.
    fn integer(&mut self, keyword: &str, width: Option<usize>) -> Result<(i32, usize)> {
        let sign = usize::from(self.rest.starts_with(['+', '-']));
        let digits = self.rest[sign..]
            .bytes()
            .take_while(u8::is_ascii_digit)
            .count();
        let length = width.unwrap_or(sign + digits);
        if length <= sign || length > sign + digits {
            return Err(self.invalid(keyword));
        }
        let (number, rest) = self.rest.split_at(length);
        self.rest = rest;
        let number = number.parse().map_err(|_| {
            overflow(format!(
                "value for \"{keyword}\" in source string is out of range"
            ))
        })?;
        Ok((number, length))
    }

    /// The position of the longest of the words that comes next.
    fn word(&mut self, keyword: &str, words: impl Iterator<Item = impl AsRef<str>>) -> Result<i32> {
        let mut words: Vec<_> = words.zip(0..).collect();
        words.sort_by_key(|(word, _)| std::cmp::Reverse(word.as_ref().len()));
        let found = words.iter().find(|(word, _)| self.eat(word.as_ref()));
        found
            .map(|&(_, position)| position)
            .ok_or_else(|| self.invalid(keyword))
    }

    fn set(&mut self, number: Number, value: i32, keyword: &str) -> Result<()> {
        match self.get(number) {
            Some(earlier) if earlier != 0 && earlier != value => Err(bad_format(format!(
                "conflicting values for \"{keyword}\" field in formatting string"
            ))),
            _ => {
                self.numbers.retain(|(known, _)| *known != number);
                self.numbers.push((number, value));
                Ok(())
            }
        }
    }

    fn get(&self, number: Number) -> Option<i32> {
        let found = self.numbers.iter().find(|(known, _)| *known == number);
        found.map(|&(_, value)| value)
    }

    fn field(&mut self, pattern: Pattern, fixed: bool, after_minus: bool) -> Result<()> {
        let keyword = pattern.keyword;
        let names = |names: &'static [&str], short| {
            names
                .iter()
                .map(move |name| if short { &name[..3] } else { name })
        };
        match pattern.field {
            Field::Number(number, digits) => {
                let (mut value, length) = self.integer(keyword, fixed.then_some(digits))?;
                match number {
                    Number::Year | Number::IsoYear if digits < 4 => {
                        self.short_year = digits <= 2;
                        value = if length < 4 {
                            nearest_year(value)
                        } else {
                            value
                        };
                    }
                    Number::Fraction if keyword == "MS" && length > digits => {
                        value = value.saturating_mul(1000);
                    }
                    Number::Fraction => {
                        value = value.saturating_mul(10i32.pow(6 - length.min(6) as u32));
                        let unit = 10i32.pow(6 - digits as u32);
                        value = value.saturating_add(unit / 2) / unit * unit;
                    }
                    _ => {}
                }
                self.set(number, value, keyword)?;
                self.skip(if pattern.ordinal.is_some() { 2 } else { 0 });
            }
            Field::YearWithComma => {
                let (thousands, _) = self.integer(keyword, None)?;
                self.eat(",");
                let (years, _) = self.integer(keyword, Some(3))?;
                let year = thousands.saturating_mul(1000).saturating_add(years);
                self.set(Number::Year, year, keyword)?;
            }
            Field::MonthName { short } => {
                let month = self.word(keyword, names(&MONTHS, short))?;
                self.set(Number::Month, month + 1, keyword)?;
            }
            Field::RomanMonth => {
                let month = self.word(keyword, (1..=12).map(roman))?;
                self.set(Number::Month, month + 1, keyword)?;
            }
            Field::DayName { short } => {
                let day = self.word(keyword, names(&DAYS, short))?;
                self.set(Number::DayOfWeek, day + 1, keyword)?;
            }
            Field::Meridiem { dotted } => {
                let words = if dotted {
                    ["A.M.", "P.M."]
                } else {
                    ["AM", "PM"]
                };
                self.afternoon = Some(self.word(keyword, words.iter())? == 1);
            }
            Field::Era { dotted } => {
                let words = if dotted {
                    ["A.D.", "B.C."]
                } else {
                    ["AD", "BC"]
                };
                self.before_christ = self.word(keyword, words.iter())? == 1;
            }
            Field::ZoneName if self.rest.starts_with(|c: char| c.is_ascii_alphabetic()) => {
                let length = self
                    .rest
                    .bytes()
                    .take_while(u8::is_ascii_alphabetic)
                    .count();
                let zone = TimeZone::parse_with_abbreviations(&self.rest[..length]);
                self.zone = Some(zone.map_err(|_| self.invalid(keyword))?);
                self.skip(length);
            }
            Field::ZoneName | Field::ZoneHour | Field::ZoneOffset => {
                // A separator in the template may have taken the minus sign.
                let negative = !self.eat("+") && (self.eat("-") || after_minus);
                let (hours, _) = self.integer(keyword, fixed.then_some(2))?;
                self.offset = Some((if negative { -1 } else { 1 }, hours));
                if pattern.field != Field::ZoneHour && self.eat(":") {
                    let (minutes, _) = self.integer(keyword, None)?;
                    self.set(Number::ZoneMinute, minutes, keyword)?;
                }
            }
        }
        Ok(())
    }

    /// `None` if a field is out of range.
    fn micros(&self) -> Result<Option<i64>> {
        let of_day = self.get(Number::SecondOfDay).unwrap_or(0);
        let given = self.get(Number::Hour12).or(self.get(Number::Hour24));
        let mut hour = given.unwrap_or(of_day / 3600);
        if self.get(Number::Hour12).is_some() || self.afternoon.is_some() {
            if !(1..=12).contains(&hour) {
                let error = bad_format(format!("hour \"{hour}\" is invalid for the 12-hour clock"));
                return Err(
                    error.with_hint("Use the 24-hour clock, or give an hour between 1 and 12.")
                );
            }
            hour = hour % 12 + if self.afternoon == Some(true) { 12 } else { 0 };
        }
        let minute = self.get(Number::Minute).unwrap_or(of_day / 60 % 60);
        let second = self.get(Number::Second).unwrap_or(of_day % 60);
        let fraction = self.get(Number::Fraction).unwrap_or(0);
        let limits = [
            (hour, 23),
            (minute, 59),
            (second, 59),
            (fraction, 1_000_000),
        ];
        let valid = limits
            .iter()
            .all(|&(value, limit)| (0..=limit).contains(&value));
        Ok(valid.then(|| {
            i64::from((hour * 60 + minute) * 60 + second) * MICROS_PER_SECOND + i64::from(fraction)
        }))
    }

    /// As an astronomical year.
    fn year(&self) -> Option<i32> {
        let given = self.get(Number::Year).or(self.get(Number::IsoYear));
        let century = self
            .get(Number::Century)
            .filter(|_| given.is_none() || self.short_year);
        let year = match century {
            None => given.unwrap_or(0),
            Some(century) => {
                let within = given.map_or(1, |year| (year % 100 - 1).rem_euclid(100) + 1);
                century
                    .checked_sub(1)?
                    .checked_mul(100)?
                    .checked_add(within)?
            }
        };
        let year = if self.before_christ {
            year.checked_neg()?
        } else {
            year
        };
        Some(if year < 0 { year + 1 } else { year })
    }

    /// `None` if a field is out of range.
    fn date(&self) -> Result<Option<Date>> {
        use Number::*;
        let any = |numbers: &[Number]| numbers.iter().any(|&number| self.get(number).is_some());
        let iso = any(&[IsoYear, IsoWeek, IsoDayOfYear, IsoDayOfWeek]);
        if iso && any(&[Year, Month, Week, WeekOfMonth, Day, DayOfYear]) {
            return Err(bad_format("invalid combination of date conventions")
                .with_hint("Do not mix Gregorian and ISO week date conventions."));
        }
        if any(&[DayOfYear, IsoDayOfYear]) && self.year() == Some(0) && !self.before_christ {
            return Err(bad_format(
                "cannot calculate day of year without year information",
            ));
        }
        Ok(self.year().and_then(|year| self.date_in(year)))
    }

    fn date_in(&self, year: i32) -> Option<Date> {
        use Number::*;
        // Zero counts as not given.
        let get = |number| self.get(number).filter(|&value| value != 0).map(i64::from);
        let first_of_week = |week| (week - 1) * 7 + 1;
        if let Some(julian) = get(Julian) {
            return Date(0).add_days(julian - Date(0).julian_day()).ok();
        }
        let weekday = get(IsoDayOfWeek).or(get(DayOfWeek).map(|day| (day + 5) % 7 + 1));
        let by_week = get(IsoWeek).map(|week| first_of_week(week) + weekday.unwrap_or(1) - 1);
        if let Some(day) = by_week.or(get(IsoDayOfYear)) {
            // The first ISO week is the one that holds 4 January.
            let fourth = Date::from_civil(year, 1, 4)?;
            return fourth
                .add_days(day - 1 - i64::from(days_since_monday(fourth)))
                .ok();
        }
        let day = get(Day).or(get(WeekOfMonth).map(first_of_week));
        match get(DayOfYear).or(get(Week).map(first_of_week)) {
            Some(of_year) if day.is_none() || get(Month).is_none() => {
                let date = Date::from_civil(year, 1, 1)?.add_days(of_year - 1).ok()?;
                (date.civil().0 == year).then_some(date)
            }
            _ => {
                let month = get(Month).unwrap_or(1).try_into().ok()?;
                Date::from_civil(year, month, day.unwrap_or(1).try_into().ok()?)
            }
        }
    }

    fn zone(self) -> Result<Option<TimeZone>> {
        let Some((sign, hours)) = self.offset else {
            return Ok(self.zone);
        };
        let minutes = self.get(Number::ZoneMinute).unwrap_or(0);
        if !(0..=15).contains(&hours) || !(0..60).contains(&minutes) {
            let state = SqlState::INVALID_TIME_ZONE_DISPLACEMENT_VALUE;
            return Err(Error::new(state, "time zone displacement out of range"));
        }
        TimeZone::fixed(sign * (hours * 60 + minutes) * 60).map(Some)
    }
}

/// Completes a year of fewer than four digits to the one nearest 2020.
fn nearest_year(year: i32) -> i32 {
    match year {
        ..70 | 100..520 => year + 2000,
        70..100 => year + 1900,
        520..1000 => year + 1000,
        _ => year,
    }
}
