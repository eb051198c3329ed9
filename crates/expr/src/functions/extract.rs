//! Fields of dates, timestamps and intervals: `extract`, `date_part` and `date_trunc`.

use albireo_types::datetime::{
    MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND,
};
use albireo_types::{Date, Error, Interval, Kind, Numeric, Result, TimeZone, Timestamp, Type};

use super::datetime::overflow;
use super::invalid_parameter;
use crate::Builtin::{DatePart, DateTrunc, Extract};
use crate::registry::Registry;
use crate::registry::native::{Float8, TimestampTz};
use crate::registry::prepared::{Prepare, Prepared};

/// The units come first, in ascending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Field {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
    Zone,
    ZoneHour,
    ZoneMinute,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    IsoYear,
    Julian,
    Epoch,
}

use Field::*;

/// A field as the user named it.
struct Unit {
    name: String,
    field: Option<Field>,
}

impl Prepare for Unit {
    fn prepare(name: &str) -> Result<Self> {
        let name = name.to_ascii_lowercase();
        let field = parse_field(&name);
        Ok(Self { name, field })
    }
}

fn parse_field(name: &str) -> Option<Field> {
    // PostgreSQL compares only the first ten letters.
    Some(match name.get(..10).unwrap_or(name) {
        "microsecon" | "us" | "usec" | "usecs" | "usecond" | "useconds" => Microsecond,
        "millisecon" | "ms" | "msec" | "msecs" | "msecond" | "mseconds" => Millisecond,
        "second" | "seconds" | "s" | "sec" | "secs" => Second,
        "minute" | "minutes" | "m" | "min" | "mins" => Minute,
        "hour" | "hours" | "h" | "hr" | "hrs" => Hour,
        "day" | "days" | "d" => Day,
        "week" | "weeks" | "w" => Week,
        "month" | "months" | "mon" | "mons" => Month,
        "quarter" | "qtr" => Quarter,
        "year" | "years" | "y" | "yr" | "yrs" => Year,
        "decade" | "decades" | "dec" | "decs" => Decade,
        "century" | "centuries" | "c" | "cent" => Century,
        "millennium" | "millennia" | "mil" | "mils" => Millennium,
        "timezone" => Zone,
        "timezone_h" => ZoneHour,
        "timezone_m" => ZoneMinute,
        "dow" => DayOfWeek,
        "isodow" => IsoDayOfWeek,
        "doy" => DayOfYear,
        "isoyear" => IsoYear,
        "julian" | "j" | "jd" => Julian,
        "epoch" => Epoch,
        _ => return None,
    })
}

impl Field {
    fn belongs_to(self, kind: Kind) -> bool {
        match kind {
            Kind::Date => self >= Day && !matches!(self, Zone | ZoneHour | ZoneMinute),
            Kind::Timestamp => !matches!(self, Zone | ZoneHour | ZoneMinute),
            Kind::Interval => self <= Millennium || self == Epoch,
            _ => true,
        }
    }
}

/// Whether every value of the type has the field.
pub fn always_has(ty: Type, field: &str) -> bool {
    parse_field(&field.to_ascii_lowercase()).is_some_and(|field| field.belongs_to(ty.kind))
}

impl Unit {
    #[inline]
    fn of(&self, kind: Kind) -> Result<Field> {
        match self.field {
            Some(field) if field.belongs_to(kind) => Ok(field),
            _ => Err(self.refusal(kind, self.field.is_some())),
        }
    }

    #[inline]
    fn for_truncating(&self, kind: Kind) -> Result<Field> {
        match self.field {
            Some(field) if field <= Millennium && (field, kind) != (Week, Kind::Interval) => {
                Ok(field)
            }
            _ => Err(self.refusal(kind, self.field.is_some_and(|field| field <= ZoneMinute))),
        }
    }

    #[cold]
    fn refusal(&self, kind: Kind, recognized: bool) -> Error {
        let (name, ty) = (&self.name, Type::new(kind));
        if recognized {
            Error::unsupported(format!("unit \"{name}\" for type {ty}"))
        } else {
            invalid_parameter(format!("unit \"{name}\" not recognized for type {ty}"))
        }
    }
}

/// A field's exact value.
enum Part {
    Whole(i64),
    /// Microseconds, counted in a unit of this many decimal digits.
    Fraction(i128, u32),
    Julian {
        day: i64,
        micros: i64,
    },
    Infinite {
        negative: bool,
    },
}

impl Part {
    fn to_numeric(&self) -> Result<Numeric> {
        Ok(match *self {
            Self::Whole(number) => number.into(),
            Self::Fraction(micros, scale) => Numeric::from_scaled(micros, scale),
            Self::Julian { day, micros } => Numeric::from(micros)
                .checked_div(&MICROS_PER_DAY.into())?
                .checked_add(&day.into())?,
            Self::Infinite { negative: true } => Numeric::NEG_INFINITY,
            Self::Infinite { negative: false } => Numeric::INFINITY,
        })
    }

    fn to_float(&self) -> f64 {
        match *self {
            Self::Whole(number) => number as f64,
            Self::Fraction(micros, scale) => micros as f64 / 10f64.powi(scale as i32),
            Self::Julian { day, micros } => day as f64 + micros as f64 / MICROS_PER_DAY as f64,
            Self::Infinite { negative: true } => f64::NEG_INFINITY,
            Self::Infinite { negative: false } => f64::INFINITY,
        }
    }
}

/// Adds `extract` and `date_part` for one type.
macro_rules! fields {
    ($registry:ident, $ty:ty, $part:expr $(, $attribute:ident)?) => {
        $registry
            .add::<(Prepared<Unit>, $ty), Result<Option<Numeric>>>("extract", |call, (unit, value)| {
                $part(&unit, value, call.zone())?.map(|part| part.to_numeric()).transpose()
            })
            .op(Extract)$(.$attribute())?;
        $registry
            .add::<(Prepared<Unit>, $ty), Result<Option<Float8>>>("date_part", |call, (unit, value)| {
                Ok($part(&unit, value, call.zone())?.map(|part| part.to_float()))
            })
            .op(DatePart)$(.$attribute())?;
    };
}

pub fn register(registry: &mut Registry) {
    fields!(registry, Timestamp, |unit, time, _| local_part(unit, time));
    fields!(registry, TimestampTz, zoned_part, stable);
    fields!(registry, Interval, |unit, span, _| interval_part(
        unit, span
    ));
    registry
        .add::<(Prepared<Unit>, Date), Result<Option<Numeric>>>("extract", |_, (unit, date)| {
            date_part(unit.of(Kind::Date)?, date)
                .map(|part| part.to_numeric())
                .transpose()
        })
        .op(Extract);
    registry
        .add::<(Prepared<Unit>, Date), Result<Option<Float8>>>("date_part", |_, (unit, date)| {
            Ok(local_part(&unit, date.to_timestamp()?)?.map(|part| part.to_float()))
        })
        .op(DatePart);

    registry
        .add::<(Prepared<Unit>, Timestamp), Result<Timestamp>>("date_trunc", |_, (unit, time)| {
            truncate(unit.for_truncating(Kind::Timestamp)?, time)
        })
        .op(DateTrunc);
    registry
        .add::<(Prepared<Unit>, TimestampTz), Result<TimestampTz>>(
            "date_trunc",
            |call, (unit, time)| truncate_zoned(&unit, time, call.zone()),
        )
        .op(DateTrunc)
        .stable();
    registry.add::<(Prepared<Unit>, TimestampTz, Prepared<TimeZone>), Result<TimestampTz>>(
        "date_trunc",
        |_, (unit, time, zone)| truncate_zoned(&unit, time, &zone),
    );
    registry
        .add::<(Prepared<Unit>, Interval), Result<Interval>>("date_trunc", |_, (unit, span)| {
            Ok(truncate_interval(
                unit.for_truncating(Kind::Interval)?,
                span,
            ))
        })
        .op(DateTrunc);
}

/// Counts in eras of `length` years, with no era zero, from an astronomical year.
pub fn era(year: i32, length: i32) -> i32 {
    if year > 0 {
        (year - 1) / length + 1
    } else {
        year / length - 1
    }
}

/// At infinity, fields that keep growing are infinite and those that cycle are null.
fn date_part(field: Field, date: Date) -> Option<Part> {
    if !date.is_finite() {
        let grows = matches!(
            field,
            Year | Decade | Century | Millennium | IsoYear | Julian | Epoch
        );
        return grows.then_some(Part::Infinite {
            negative: date.0 < 0,
        });
    }
    Some(Part::Whole(match field {
        Day => date.civil().2.into(),
        Month => date.civil().1.into(),
        Quarter => date.civil().1.div_ceil(3).into(),
        Year => era(date.civil().0, 1).into(),
        Decade => date.civil().0.div_euclid(10).into(),
        Century => era(date.civil().0, 100).into(),
        Millennium => era(date.civil().0, 1000).into(),
        Week => date.iso_week().1.into(),
        IsoYear => era(date.iso_week().0, 1).into(),
        DayOfWeek => date.weekday().into(),
        IsoDayOfWeek => i64::from(days_since_monday(date)) + 1,
        DayOfYear => date.day_of_year().into(),
        Julian => date.julian_day(),
        Epoch => (i64::from(date.0) - i64::from(Date::UNIX_EPOCH.0)) * 86_400,
        _ => return None,
    }))
}

pub fn days_since_monday(date: Date) -> u32 {
    (date.weekday() + 6) % 7
}

fn clock_part(field: Field, micros: i64) -> Part {
    let within_minute = micros % MICROS_PER_MINUTE;
    match field {
        Microsecond => Part::Whole(within_minute),
        Millisecond => Part::Fraction(within_minute.into(), 3),
        Second => Part::Fraction(within_minute.into(), 6),
        Minute => Part::Whole(micros % MICROS_PER_HOUR / MICROS_PER_MINUTE),
        _ => Part::Whole(micros / MICROS_PER_HOUR),
    }
}

fn timestamp_part(field: Field, time: Timestamp) -> Option<Part> {
    match field {
        _ if !time.is_finite() => date_part(field, time.date()),
        _ if field < Day => Some(clock_part(field, time.time_of_day())),
        Epoch => Some(Part::Fraction(time.unix_micros(), 6)),
        Julian => Some(Part::Julian {
            day: time.date().julian_day(),
            micros: time.time_of_day(),
        }),
        _ => date_part(field, time.date()),
    }
}

fn local_part(unit: &Unit, time: Timestamp) -> Result<Option<Part>> {
    Ok(timestamp_part(unit.of(Kind::Timestamp)?, time))
}

fn zoned_part(unit: &Unit, time: Timestamp, zone: &TimeZone) -> Result<Option<Part>> {
    let field = unit.of(Kind::TimestampTz)?;
    if field == Epoch || !time.is_finite() {
        return Ok(timestamp_part(field, time));
    }
    let offset = i64::from(zone.offset_at(time));
    Ok(match field {
        Zone => Some(Part::Whole(offset)),
        ZoneHour => Some(Part::Whole(offset / 3600)),
        ZoneMinute => Some(Part::Whole(offset / 60 % 60)),
        _ => timestamp_part(field, Timestamp(time.0 + offset * MICROS_PER_SECOND)),
    })
}

fn interval_part(unit: &Unit, span: Interval) -> Result<Option<Part>> {
    let field = unit.of(Kind::Interval)?;
    if !span.is_finite() {
        let grows = matches!(
            field,
            Hour | Day | Year | Decade | Century | Millennium | Epoch
        );
        return Ok(grows.then_some(Part::Infinite {
            negative: span.months < 0,
        }));
    }
    let (years, months) = (i64::from(span.months / 12), i64::from(span.months % 12));
    let days = i64::from(span.days);
    Ok(Some(Part::Whole(match field {
        Day => days,
        Week => days / 7,
        Month => months,
        Quarter => months / 3 + if span.months < 0 { -1 } else { 1 },
        Year => years,
        Decade => years / 10,
        Century => years / 100,
        Millennium => years / 1000,
        Epoch => {
            // A year counts as 365.25 days here, and a month as 30.
            let quarter_days = i128::from(years * 1461 + (months * 30 + days) * 4);
            let micros = quarter_days * i128::from(MICROS_PER_DAY / 4) + i128::from(span.micros);
            return Ok(Some(Part::Fraction(micros, 6)));
        }
        _ => return Ok(Some(clock_part(field, span.micros))),
    })))
}

/// The length of a unit of at most a day.
fn micros_in(field: Field) -> i64 {
    match field {
        Microsecond => 1,
        Millisecond => 1000,
        Second => MICROS_PER_SECOND,
        Minute => MICROS_PER_MINUTE,
        Hour => MICROS_PER_HOUR,
        _ => MICROS_PER_DAY,
    }
}

fn truncate(field: Field, time: Timestamp) -> Result<Timestamp> {
    if !time.is_finite() {
        return Ok(time);
    }
    if field <= Day {
        return Ok(Timestamp(time.0 - time.0.rem_euclid(micros_in(field))));
    }
    let date = time.date();
    let (year, month, _) = date.civil();
    let (year, month) = match field {
        Week => {
            return date
                .add_days(-i64::from(days_since_monday(date)))?
                .to_timestamp();
        }
        Month => (year, month),
        Quarter => (year, month - (month - 1) % 3),
        Year => (year, 1),
        Decade => (year - year.rem_euclid(10), 1),
        Century => (year - (year - 1).rem_euclid(100), 1),
        _ => (year - (year - 1).rem_euclid(1000), 1),
    };
    let first = Date::from_civil(year, month, 1);
    first
        .ok_or_else(|| overflow("timestamp out of range"))?
        .to_timestamp()
}

fn truncate_zoned(unit: &Unit, time: Timestamp, zone: &TimeZone) -> Result<Timestamp> {
    let field = unit.for_truncating(Kind::TimestampTz)?;
    let local = zone.to_local(time)?;
    let truncated = truncate(field, local)?;
    // Within a day the offset is kept, so that the two runs of a repeated hour stay apart.
    if field < Day {
        Ok(Timestamp(time.0 - (local.0 - truncated.0)))
    } else {
        zone.from_local(truncated)
    }
}

fn truncate_interval(field: Field, span: Interval) -> Interval {
    let Interval {
        months,
        days,
        micros,
    } = span;
    let unit_months = match field {
        _ if !span.is_finite() => return span,
        _ if field < Day => return Interval::new(months, days, micros - micros % micros_in(field)),
        Day => return Interval::new(months, days, 0),
        Quarter => 3,
        Year => 12,
        Decade => 120,
        Century => 1200,
        Millennium => 12_000,
        _ => 1,
    };
    Interval::new(months - months % unit_months, 0, 0)
}
