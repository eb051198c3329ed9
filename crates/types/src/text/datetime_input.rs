//! Reads dates and timestamps.
//!
//! Plain ISO input takes a short cut. Anything else is split into tokens, each of which fills the
//! fields that it can mean, given those already filled. So `1999-01-08`, `1/8/1999`, `8 Jan 99` and
//! `19990108` all work, as in PostgreSQL's appendix "Date/Time Input Interpretation".

use super::FormatSettings;
use super::datetime_tokens::{
    Fault, MAX_INPUT_BYTES, Parsed, Shape, Token, clock_micros, number, parse_clock,
    split_fraction, tokenize,
};
use super::lexical::is_digits;
use crate::datetime::{MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_SECOND, days_in_month};
use crate::{Date, Error, Kind, Result, SqlState, TimeZone, Timestamp};

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: &str = "sun sunday mon monday tue tues tuesday wed weds wednesday \
                        thu thur thurs thursday fri friday sat saturday";
const MAX_OFFSET_HOURS: i32 = 15;

#[inline]
pub(super) fn parse_date(text: &str, settings: &FormatSettings) -> Result<Date> {
    match iso_date(text.as_bytes()) {
        Some(date) => Ok(date),
        None => parse_any_date(text, settings),
    }
}

fn parse_any_date(text: &str, settings: &FormatSettings) -> Result<Date> {
    match read(text, settings).map_err(|fault| fault.into_error("date", text))? {
        Moment::Fixed(timestamp) => Ok(timestamp.date()),
        Moment::Local { date, .. } => date.ok_or_else(|| out_of_range("date", text)),
    }
}

pub(super) fn parse_timestamp(
    text: &str,
    kind: Kind,
    settings: &FormatSettings,
) -> Result<Timestamp> {
    let zoned = kind == Kind::TimestampTz;
    let name = if zoned {
        "timestamp with time zone"
    } else {
        "timestamp"
    };
    let moment = match iso_timestamp(text.as_bytes()) {
        Some(moment) => moment,
        None => read(text, settings).map_err(|fault| fault.into_error(name, text))?,
    };
    let (date, micros, zone) = match moment {
        Moment::Fixed(timestamp) => return Ok(timestamp),
        Moment::Local { date, micros, zone } => (date, micros, zone),
    };
    let date = date.ok_or_else(|| out_of_range("timestamp", text))?;
    let local = Timestamp(
        MICROS_PER_DAY
            .saturating_mul(date.0.into())
            .saturating_add(micros),
    );
    let offset = match zone {
        _ if !zoned => 0,
        None => settings.zone.offset_of_local(local),
        Some(Zone::Offset(seconds)) => seconds,
        Some(Zone::Named(zone)) => zone.offset_of_local(local),
        Some(Zone::Abbreviated(zone)) => (settings.zone.own_abbreviation(zone.name(), local))
            .unwrap_or_else(|| zone.offset_of_local(local)),
    };
    Timestamp::from_parts(date, micros - i64::from(offset) * MICROS_PER_SECOND)
        .map_err(|_| out_of_range("timestamp", text))
}

fn out_of_range(what: &str, text: &str) -> Error {
    let message = format!("{what} out of range: \"{text}\"");
    Error::new(SqlState::DATETIME_FIELD_OVERFLOW, message)
}

enum Moment {
    /// The same in every zone: an infinity or the Unix epoch.
    Fixed(Timestamp),
    Local {
        /// `None` for a day of the calendar that is out of range.
        date: Option<Date>,
        micros: i64,
        zone: Option<Zone>,
    },
}

enum Zone {
    Offset(i32),
    Named(TimeZone),
    /// The session's zone has the first say in what an abbreviation means.
    Abbreviated(TimeZone),
}

#[inline]
fn digits(bytes: &[u8]) -> Option<u32> {
    bytes.iter().try_fold(0, |sum, byte| {
        byte.is_ascii_digit()
            .then(|| sum * 10 + u32::from(byte - b'0'))
    })
}

/// Exactly `YYYY-MM-DD`.
#[inline]
fn iso_date(bytes: &[u8]) -> Option<Date> {
    let [_, _, _, _, b'-', _, _, b'-', _, _] = bytes else {
        return None;
    };
    let year = digits(&bytes[..4]).filter(|&year| year > 0)?;
    Date::from_civil(year as i32, digits(&bytes[5..7])?, digits(&bytes[8..])?)
}

/// `YYYY-MM-DD HH:MM:SS`, then perhaps up to six decimals and `Z` or `+HH`.
fn iso_timestamp(bytes: &[u8]) -> Option<Moment> {
    let (date, rest) = bytes.split_at_checked(10)?;
    let (clock @ [b' ' | b'T', _, _, b':', _, _, b':', _, _], mut rest) =
        rest.split_at_checked(9)?
    else {
        return None;
    };
    let hours = digits(&clock[1..3]).filter(|&hours| hours < 24)?;
    let (minutes, seconds) = (
        digits(&clock[4..6])?,
        digits(&clock[7..]).filter(|&s| s < 60)?,
    );
    let mut micros = clock_micros(hours.into(), minutes.into(), seconds.into(), None).ok()?;
    if let [b'.', fraction @ ..] = rest {
        let length = fraction
            .iter()
            .take(6)
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        micros += i64::from(digits(&fraction[..length])? * 10u32.pow(6 - length as u32));
        rest = &fraction[length..];
    }
    let zone = match rest {
        [] => None,
        [b'Z'] => Some(Zone::Offset(0)),
        [sign @ (b'+' | b'-'), _, _] => {
            let hours = digits(&rest[1..])? as i32;
            Some(offset(*sign == b'-', hours, 0, 0).ok()?)
        }
        _ => return None,
    };
    let date = Some(iso_date(date)?);
    Some(Moment::Local { date, micros, zone })
}

fn read(text: &str, settings: &FormatSettings) -> Parsed<Moment> {
    let text = super::trim_space(text);
    if text.len() > MAX_INPUT_BYTES {
        return Err(Fault::Syntax);
    }
    let text = text.to_ascii_lowercase();
    let tokens = tokenize(&text, is_keyword)?;
    if let [
        Token {
            text: word,
            negative,
            ..
        },
    ] = tokens[..]
    {
        match (word, negative) {
            ("infinity", Some(true)) => return Ok(Moment::Fixed(Timestamp::NEG_INFINITY)),
            ("infinity", _) => return Ok(Moment::Fixed(Timestamp::INFINITY)),
            ("epoch", None) => return Ok(Moment::Fixed(Timestamp::UNIX_EPOCH)),
            _ => {}
        }
    }
    let mut fields = Fields::default();
    for token in tokens {
        fields.accept(token, settings)?;
    }
    fields.finish()
}

fn month_number(word: &str) -> Option<i32> {
    let matches = |name: &&str| {
        *name == word || name[..3] == *word || (word == "sept" && name.starts_with(word))
    };
    MONTHS
        .iter()
        .position(matches)
        .map(|index| index as i32 + 1)
}

fn is_weekday(word: &str) -> bool {
    WEEKDAYS.split(' ').any(|name| name == word)
}

fn is_keyword(word: &str) -> bool {
    matches!(
        word,
        "t" | "j" | "jd" | "julian" | "am" | "pm" | "ad" | "bc" | "at" | "on"
    ) || month_number(word).is_some()
        || is_weekday(word)
}

fn offset(negative: bool, hours: i32, minutes: i32, seconds: i32) -> Parsed<Zone> {
    if hours > MAX_OFFSET_HOURS || minutes > 59 || seconds > 59 {
        return Err(Fault::OffsetRange);
    }
    let seconds = hours * 3600 + minutes * 60 + seconds;
    Ok(Zone::Offset(if negative { -seconds } else { seconds }))
}

/// What follows the sign of `+5`, `+0530` or `+05:30:15`.
fn parse_offset(negative: bool, text: &str) -> Parsed<Zone> {
    let mut parts = [0; 3];
    for (index, part) in text.split(':').enumerate() {
        *parts.get_mut(index).ok_or(Fault::Syntax)? =
            number(part).map_err(|fault| match fault {
                Fault::FieldRange => Fault::OffsetRange,
                other => other,
            })?;
    }
    if text.len() > 2 && is_digits(text) {
        parts = [parts[0] / 100, parts[0] % 100, 0];
    }
    offset(negative, parts[0], parts[1], parts[2])
}

/// Fills a field that no earlier token may have filled.
fn set<T>(field: &mut Option<T>, value: T) -> Parsed<()> {
    field.replace(value).map_or(Ok(()), |_| Err(Fault::Syntax))
}

/// A word that says how to read the next token.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prefix {
    Time,
    JulianDay,
}

#[derive(Default)]
struct Fields {
    year: Option<i32>,
    month: Option<i32>,
    day: Option<i32>,
    day_of_year: Option<i32>,
    /// A day that was named outright, such as `today`.
    date: Option<Date>,
    micros: Option<i64>,
    zone: Option<Zone>,
    afternoon: Option<bool>,
    before_christ: Option<bool>,
    weekday: Option<()>,
    prefix: Option<Prefix>,
    short_year: bool,
    month_is_named: bool,
}

impl Fields {
    fn has_date(&self) -> bool {
        self.year.is_some() && self.month.is_some() && self.day.is_some()
    }

    fn has_no_date_part(&self) -> bool {
        self.year.is_none() && self.month.is_none() && self.day.is_none()
    }

    fn accept(&mut self, token: Token<'_>, settings: &FormatSettings) -> Parsed<()> {
        let text = token.text;
        match (self.prefix.take(), token.shape, token.negative) {
            (None, Shape::Number | Shape::Clock, Some(negative)) => {
                set(&mut self.zone, parse_offset(negative, text)?)
            }
            (_, _, Some(_)) => Err(Fault::Syntax),
            (None | Some(Prefix::Time), Shape::Clock, _) => {
                self.set_time(parse_clock(text, false)?)
            }
            (Some(Prefix::Time), Shape::Number, _) => self.run_together(text),
            (Some(Prefix::JulianDay), Shape::Number, _) => self.julian_day(text),
            (None, Shape::Number, _) => self.lone_number(text),
            (None | Some(Prefix::Time), Shape::Compound, _) => self.compound(text),
            (None, Shape::Word, _) => self.word(text, settings),
            _ => Err(Fault::Syntax),
        }
    }

    fn set_time(&mut self, micros: i64) -> Parsed<()> {
        if micros > MICROS_PER_DAY {
            return Err(Fault::FieldRange);
        }
        set(&mut self.micros, micros)
    }

    fn set_date(&mut self, date: Date) -> Parsed<()> {
        let (year, month, day) = date.civil();
        self.date = Some(date);
        set(&mut self.year, year)?;
        set(&mut self.month, month as i32)?;
        set(&mut self.day, day as i32)
    }

    fn julian_day(&mut self, text: &str) -> Parsed<()> {
        let (day, fraction) = split_fraction(text)?;
        self.set_date(Date::from_julian_day(number(day)?).map_err(|_| Fault::FieldRange)?)?;
        fraction.map_or(Ok(()), |part| {
            self.set_time((part * MICROS_PER_DAY as f64) as i64)
        })
    }

    /// A date with separators; or, after the date, a zone's name or `040506-08`.
    fn compound(&mut self, text: &str) -> Parsed<()> {
        if self.month.is_none() || self.day.is_none() {
            return self.separated_date(text);
        }
        if !text.starts_with(|first: char| first.is_ascii_digit()) {
            let zone = TimeZone::from_name(text).ok_or_else(|| Fault::UnknownZone(text.into()))?;
            return set(&mut self.zone, Zone::Named(zone));
        }
        let (time, offset) = text.split_once('-').ok_or(Fault::Syntax)?;
        set(&mut self.zone, parse_offset(true, offset)?)?;
        self.run_together(time)
    }

    fn separated_date(&mut self, text: &str) -> Parsed<()> {
        if self.micros.is_some() || self.weekday.is_some() {
            return Err(Fault::Syntax);
        }
        let parts = text
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|part| !part.is_empty());
        for word in parts.clone().filter(|part| !is_digits(part)) {
            set(&mut self.month, month_number(word).ok_or(Fault::Syntax)?)?;
            self.month_is_named = true;
        }
        for digits in parts.filter(|part| is_digits(part)) {
            self.date_part(digits)?;
        }
        if self.has_date() {
            Ok(())
        } else {
            Err(Fault::Syntax)
        }
    }

    fn lone_number(&mut self, text: &str) -> Parsed<()> {
        let complete = self.micros.is_some() && !self.has_no_date_part();
        match text.find('.') {
            Some(_) if self.has_no_date_part() => self.separated_date(text),
            Some(3..) => self.run_together(text),
            Some(_) => Err(Fault::Syntax),
            None if text.len() >= 6 && !complete => self.run_together(text),
            None => self.date_part(text),
        }
    }

    /// `YYYYMMDD` or `YYMMDD` while the date is missing, then `HHMMSS` or `HHMM`.
    fn run_together(&mut self, text: &str) -> Parsed<()> {
        let (text, fraction) = split_fraction(text)?;
        if fraction.is_none() && !self.has_date() && text.len() >= 6 {
            let (year, rest) = text.split_at(text.len() - 4);
            self.short_year = year.len() == 2;
            set(&mut self.year, number(year)?)?;
            set(&mut self.month, number(&rest[..2])?)?;
            return set(&mut self.day, number(&rest[2..])?);
        }
        let seconds = match text.len() {
            4 => 0,
            6 => number(&text[4..])?,
            _ => return Err(Fault::Syntax),
        };
        self.set_time(clock_micros(
            number(&text[..2])?,
            number(&text[2..4])?,
            seconds,
            fraction,
        )?)
    }

    /// One number of a date. Three or more digits are a year; otherwise the order is month, day,
    /// year, unless the year came first.
    fn date_part(&mut self, text: &str) -> Parsed<()> {
        let value = number(text)?;
        let long = text.len() >= 3;
        match (self.year, self.month, self.day) {
            (Some(_), None, None) if text.len() == 3 && (1..=366).contains(&value) => {
                (self.month, self.day, self.day_of_year) = (Some(1), Some(1), Some(value));
            }
            (None, None, None) if long => self.year = Some(value),
            (_, None, _) => self.month = Some(value),
            (None, Some(_), None) if long && self.month_is_named => self.year = Some(value),
            (_, Some(_), None) => self.day = Some(value),
            (None, Some(_), Some(_)) => (self.year, self.short_year) = (Some(value), !long),
            (Some(_), Some(_), Some(_)) => return self.run_together(text),
        }
        Ok(())
    }

    fn word(&mut self, word: &str, settings: &FormatSettings) -> Parsed<()> {
        let now = || {
            settings
                .zone
                .to_local(settings.now)
                .map_err(|_| Fault::FieldRange)
        };
        let from_today = |days| now()?.date().add_days(days).map_err(|_| Fault::FieldRange);
        match word {
            "now" => {
                self.set_date(now()?.date())?;
                self.set_time(now()?.time_of_day())?;
                set(
                    &mut self.zone,
                    Zone::Offset(settings.zone.offset_at(settings.now)),
                )
            }
            "yesterday" => self.set_date(from_today(-1)?),
            "today" => self.set_date(from_today(0)?),
            "tomorrow" => self.set_date(from_today(1)?),
            "allballs" => self.set_time(0).and(set(&mut self.zone, Zone::Offset(0))),
            "am" | "pm" => set(&mut self.afternoon, word == "pm"),
            "ad" | "bc" => set(&mut self.before_christ, word == "bc"),
            "t" if self.has_date() => set(&mut self.prefix, Prefix::Time),
            "j" | "jd" | "julian" => set(&mut self.prefix, Prefix::JulianDay),
            "at" | "on" => Ok(()),
            _ if is_weekday(word) => set(&mut self.weekday, ()),
            _ => match month_number(word) {
                Some(month) => self.named_month(month),
                None => {
                    let zone = (TimeZone::from_abbreviation(word).map(Zone::Abbreviated))
                        .or_else(|| TimeZone::from_name(word).map(Zone::Named));
                    set(&mut self.zone, zone.ok_or(Fault::Syntax)?)
                }
            },
        }
    }

    fn named_month(&mut self, month: i32) -> Parsed<()> {
        // In `8 Jan`, the number that was taken for the month is the day.
        if !self.month_is_named && self.day.is_none() {
            self.day = self.month.take_if(|number| (1..=31).contains(number));
        }
        self.month_is_named = true;
        set(&mut self.month, month)
    }

    fn finish(self) -> Parsed<Moment> {
        if self.prefix.is_some() {
            return Err(Fault::Syntax);
        }
        let date = match self.date {
            Some(date) => Some(date),
            None => self.calendar_date()?,
        };
        let mut micros = self.micros.unwrap_or(0);
        if let Some(afternoon) = self.afternoon {
            const NOON: i64 = 12 * MICROS_PER_HOUR;
            if micros / MICROS_PER_HOUR > 12 {
                return Err(Fault::FieldRange);
            }
            micros = micros % NOON + if afternoon { NOON } else { 0 };
        }
        Ok(Moment::Local {
            date,
            micros,
            zone: self.zone,
        })
    }

    fn calendar_date(&self) -> Parsed<Option<Date>> {
        let before_christ = self.before_christ == Some(true);
        if self.year == Some(0) && (before_christ || !self.short_year) {
            return Err(Fault::FieldRange);
        }
        let outside =
            |field: Option<i32>, last| field.is_some_and(|value| !(1..=last).contains(&value));
        if outside(self.month, 12) || outside(self.day, 31) {
            return Err(Fault::FieldOrder);
        }
        let (Some(year), Some(month), Some(day)) = (self.year, self.month, self.day) else {
            return Err(Fault::Syntax);
        };
        let year = match year {
            _ if before_christ => 1 - year,
            ..70 if self.short_year => year + 2000,
            _ if self.short_year => year + 1900,
            _ => year,
        };
        if day as u32 > days_in_month(year, month as u32) {
            return Err(Fault::FieldRange);
        }
        let later_days = self.day_of_year.map_or(0, |day| i64::from(day) - 1);
        let date = Date::from_civil(year, month as u32, day as u32);
        Ok(date.and_then(|date| date.add_days(later_days).ok()))
    }
}
