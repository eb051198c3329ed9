//! Arithmetic on dates, timestamps and intervals, and the functions that build them.

use albireo_types::datetime::{
    MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND,
};
use albireo_types::{Date, Error, Interval, Kind, Result, SqlState, TimeZone, Timestamp, Value};

use super::invalid_parameter;
use crate::Builtin::{Add, Divide, Multiply, Negate, Subtract};
use crate::function::Call;
use crate::registry::Registry;
use crate::registry::native::{Argument, Arguments, Bool, Float8, Int4, TimestampTz};
use crate::registry::prepared::{Prepare, Prepared};

impl Prepare for TimeZone {
    fn prepare(name: &str) -> Result<Self> {
        Self::parse_with_abbreviations(name)
    }
}

pub fn register(registry: &mut Registry) {
    dates(registry);
    timestamps(registry);
    intervals(registry);
    clocks(registry);
    zones(registry);
    constructors(registry);
}

fn dates(registry: &mut Registry) {
    registry
        .add::<(Date, Int4), Result<Date>>("+", |_, (date, days)| date.add_days(days.into()))
        .op(Add);
    registry
        .add::<(Int4, Date), Result<Date>>("+", |_, (days, date)| date.add_days(days.into()))
        .op(Add);
    registry
        .add::<(Date, Int4), Result<Date>>("-", |_, (date, days)| date.add_days(-i64::from(days)))
        .op(Subtract);
    registry
        .add::<(Date, Date), Result<Int4>>("-", |_, (end, start)| end.days_since(start))
        .op(Subtract);
    registry
        .add::<(Date, Interval), Result<Timestamp>>("+", |_, (date, span)| {
            date.to_timestamp()?.add_interval(span)
        })
        .op(Add);
    registry
        .add::<(Interval, Date), Result<Timestamp>>("+", |_, (span, date)| {
            date.to_timestamp()?.add_interval(span)
        })
        .op(Add);
    registry
        .add::<(Date, Interval), Result<Timestamp>>("-", |_, (date, span)| {
            date.to_timestamp()?.add_interval(span.checked_neg()?)
        })
        .op(Subtract);
    registry.add::<Date, Bool>("isfinite", |_, date| date.is_finite());
}

fn timestamps(registry: &mut Registry) {
    type Local = Result<Timestamp>;
    type Zoned = Result<TimestampTz>;
    registry
        .add::<(Timestamp, Interval), Local>("+", |_, (time, span)| time.add_interval(span))
        .op(Add);
    registry
        .add::<(Interval, Timestamp), Local>("+", |_, (span, time)| time.add_interval(span))
        .op(Add);
    registry
        .add::<(Timestamp, Interval), Local>("-", |_, (time, span)| {
            time.add_interval(span.checked_neg()?)
        })
        .op(Subtract);
    registry
        .add::<(TimestampTz, Interval), Zoned>("+", |call, (time, span)| {
            time.add_interval_in(span, call.zone())
        })
        .op(Add)
        .stable();
    registry
        .add::<(Interval, TimestampTz), Zoned>("+", |call, (span, time)| {
            time.add_interval_in(span, call.zone())
        })
        .op(Add)
        .stable();
    registry
        .add::<(TimestampTz, Interval), Zoned>("-", |call, (time, span)| {
            time.add_interval_in(span.checked_neg()?, call.zone())
        })
        .op(Subtract)
        .stable();
    registry
        .add::<(TimestampTz, Interval), Zoned>("date_add", |call, (time, span)| {
            time.add_interval_in(span, call.zone())
        })
        .stable();
    registry
        .add::<(TimestampTz, Interval), Zoned>("date_subtract", |call, (time, span)| {
            time.add_interval_in(span.checked_neg()?, call.zone())
        })
        .stable();
    registry.add::<(TimestampTz, Interval, Prepared<TimeZone>), Zoned>(
        "date_add",
        |_, (time, span, zone)| time.add_interval_in(span, &zone),
    );
    registry.add::<(TimestampTz, Interval, Prepared<TimeZone>), Zoned>(
        "date_subtract",
        |_, (time, span, zone)| time.add_interval_in(span.checked_neg()?, &zone),
    );
    registry
        .add::<(Timestamp, Timestamp), Result<Interval>>("age", |_, (end, start)| end.age(start));
    registry
        .add::<(TimestampTz, TimestampTz), Result<Interval>>("age", |call, (end, start)| {
            call.zone().to_local(end)?.age(call.zone().to_local(start)?)
        })
        .stable();
    registry
        .add::<(Interval, Timestamp, Timestamp), Local>("date_bin", |_, (stride, time, origin)| {
            bin(stride, time, origin)
        });
    registry.add::<(Interval, TimestampTz, TimestampTz), Zoned>(
        "date_bin",
        |_, (stride, time, origin)| bin(stride, time, origin),
    );
    in_any_zone::<Timestamp>(registry);
    in_any_zone::<TimestampTz>(registry);
}

fn in_any_zone<T: for<'a> Argument<Native<'a> = Timestamp>>(registry: &mut Registry) {
    registry
        .add::<(T, T), Result<Interval>>("-", |_, (end, start)| end.since(start))
        .op(Subtract);
    registry.add::<T, Bool>("isfinite", |_, time| time.is_finite());
    registry.add::<(Option<T>, Option<T>, Option<T>, Option<T>), Option<Bool>>(
        "overlaps",
        |_, (a, b, c, d)| overlaps(period(a, b), period(c, d)),
    );
    type Length = Option<Interval>;
    type Checked = Result<Option<Bool>>;
    registry
        .add::<(Option<T>, Length, Option<T>, Length), Checked>("overlaps", |call, (a, b, c, d)| {
            Ok(overlaps(lasting(call, a, b)?, lasting(call, c, d)?))
        })
        .stable();
    registry
        .add::<(Option<T>, Length, Option<T>, Option<T>), Checked>(
            "overlaps",
            |call, (a, b, c, d)| Ok(overlaps(lasting(call, a, b)?, period(c, d))),
        )
        .stable();
    registry
        .add::<(Option<T>, Option<T>, Option<T>, Length), Checked>(
            "overlaps",
            |call, (a, b, c, d)| Ok(overlaps(period(a, b), lasting(call, c, d)?)),
        )
        .stable();
}

fn intervals(registry: &mut Registry) {
    type Checked = Result<Interval>;
    registry
        .add::<(Interval, Interval), Checked>("+", |_, (a, b)| a.checked_add(b))
        .op(Add);
    registry
        .add::<(Interval, Interval), Checked>("-", |_, (a, b)| a.checked_sub(b))
        .op(Subtract);
    registry
        .add::<Interval, Checked>("-", |_, span| span.checked_neg())
        .op(Negate);
    registry
        .add::<(Interval, Float8), Checked>("*", |_, (span, by)| span.checked_mul(by))
        .op(Multiply);
    registry
        .add::<(Float8, Interval), Checked>("*", |_, (by, span)| span.checked_mul(by))
        .op(Multiply);
    registry
        .add::<(Interval, Float8), Checked>("/", |_, (span, by)| span.checked_div(by))
        .op(Divide);
    registry.add::<Interval, Checked>("justify_hours", |_, span| span.justify_hours());
    registry.add::<Interval, Checked>("justify_days", |_, span| span.justify_days());
    registry.add::<Interval, Checked>("justify_interval", |_, span| span.justify());
    registry.add::<Interval, Bool>("isfinite", |_, span| span.is_finite());
}

fn local_now(call: &Call) -> Result<Timestamp> {
    call.zone().to_local(call.format().now)
}

fn midnight(call: &Call) -> Result<Timestamp> {
    local_now(call)?.date().to_timestamp()
}

fn clocks(registry: &mut Registry) {
    for name in ["now", "current_timestamp", "transaction_timestamp"] {
        registry
            .add::<(), TimestampTz>(name, |call, ()| call.format().now)
            .stable();
    }
    registry
        .add::<(), Result<Timestamp>>("localtimestamp", |call, ()| local_now(call))
        .stable();
    registry
        .add::<(), Result<Date>>("current_date", |call, ()| Ok(local_now(call)?.date()))
        .stable();
    registry
        .add::<Timestamp, Result<Interval>>("age", |call, start| midnight(call)?.age(start))
        .stable();
    registry
        .add::<TimestampTz, Result<Interval>>("age", |call, start| {
            midnight(call)?.age(call.zone().to_local(start)?)
        })
        .stable();
}

fn zones(registry: &mut Registry) {
    type Local = Result<Timestamp>;
    type Zoned = Result<TimestampTz>;
    registry.add::<(Prepared<TimeZone>, TimestampTz), Local>("timezone", |_, (zone, time)| {
        zone.to_local(time)
    });
    registry.add::<(Prepared<TimeZone>, Timestamp), Zoned>("timezone", |_, (zone, time)| {
        zone.from_local(time)
    });
    registry.add::<(Interval, TimestampTz), Local>("timezone", |_, (offset, time)| {
        time.add_interval(zone_offset(offset)?)
    });
    registry.add::<(Interval, Timestamp), Zoned>("timezone", |_, (offset, time)| {
        time.add_interval(zone_offset(offset)?.checked_neg()?)
    });
    registry
        .add::<TimestampTz, Local>("timezone", |call, time| call.zone().to_local(time))
        .stable();
    registry
        .add::<Timestamp, Zoned>("timezone", |call, time| call.zone().from_local(time))
        .stable();
}

fn constructors(registry: &mut Registry) {
    type Civil = (Int4, Int4, Int4, Int4, Int4, Float8);
    registry.add::<(Int4, Int4, Int4), Result<Date>>("make_date", |_, (year, month, day)| {
        make_date(year, month, day)
    });
    registry.add::<Civil, Result<Timestamp>>("make_timestamp", |_, civil| make_timestamp(civil));
    registry
        .add::<Civil, Result<TimestampTz>>("make_timestamptz", |call, civil| {
            call.zone().from_local(make_timestamp(civil)?)
        })
        .stable();
    registry
        .add::<(Int4, Int4, Int4, Int4, Int4, Float8, Prepared<TimeZone>), Result<TimestampTz>>(
            "make_timestamptz",
            |_, (year, month, day, hour, minute, second, zone)| {
                zone.from_local(make_timestamp((year, month, day, hour, minute, second))?)
            },
        );
    registry.add::<Float8, Result<TimestampTz>>("to_timestamp", |_, seconds| from_epoch(seconds));

    // Every parameter has a default.
    let parameters = <(Int4, Int4, Int4, Int4, Int4, Int4, Float8) as Arguments>::PARAMETERS;
    let result = <Interval as Argument>::PARAMETER;
    for count in 0..=parameters.len() {
        let function =
            registry.add_untyped("make_interval", &parameters[..count], result, make_interval);
        function.strict = true;
    }
}

pub fn overflow(message: impl Into<String>) -> Error {
    Error::new(SqlState::DATETIME_FIELD_OVERFLOW, message)
}

fn make_date(year: i32, month: i32, day: i32) -> Result<Date> {
    // There is no year zero: -1 is 1 BC.
    let astronomical = if year < 0 { year + 1 } else { year };
    Date::from_civil(astronomical, month as u32, day as u32)
        .filter(|_| year != 0)
        .ok_or_else(|| {
            overflow(format!(
                "date field value out of range: {year}-{month:02}-{day:02}"
            ))
        })
}

fn make_timestamp(
    (year, month, day, hour, minute, second): (i32, i32, i32, i32, i32, f64),
) -> Result<Timestamp> {
    let date = make_date(year, month, day)?;
    let second_micros = (second * 1e6).round_ties_even();
    let micros = i64::from(hour) * MICROS_PER_HOUR + i64::from(minute) * MICROS_PER_MINUTE;
    let valid = (0..=24).contains(&hour)
        && (0..60).contains(&minute)
        && (0.0..=60e6).contains(&second_micros)
        && micros + second_micros as i64 <= MICROS_PER_DAY;
    if !valid {
        return Err(overflow(format!(
            "time field value out of range: {hour}:{minute:02}:{second:02}"
        )));
    }
    Timestamp::from_parts(date, micros + second_micros as i64)
}

fn make_interval(_: &Call, arguments: &[&Value]) -> Result<Value> {
    if arguments.iter().any(|value| value.is_null()) {
        return Ok(Value::Null);
    }
    let field = |position: usize| {
        i128::from(
            arguments
                .get(position)
                .and_then(|value| value.as_int())
                .unwrap_or(0),
        )
    };
    let seconds = arguments
        .get(6)
        .and_then(|value| value.as_float())
        .unwrap_or(0.0);
    let build = || {
        let whole =
            field(4) * i128::from(MICROS_PER_HOUR) + field(5) * i128::from(MICROS_PER_MINUTE);
        let micros = whole.checked_add((seconds * 1e6).round_ties_even() as i128)?;
        Some(Interval::new(
            (field(0) * 12 + field(1)).try_into().ok()?,
            (field(2) * 7 + field(3)).try_into().ok()?,
            micros.try_into().ok()?,
        ))
    };
    let interval = build().filter(|interval| interval.is_finite() && seconds.is_finite());
    interval
        .map(Value::from)
        .ok_or_else(|| overflow("interval out of range"))
}

fn from_epoch(seconds: f64) -> Result<Timestamp> {
    match seconds {
        f64::INFINITY => Ok(Timestamp::INFINITY),
        f64::NEG_INFINITY => Ok(Timestamp::NEG_INFINITY),
        _ if seconds.is_nan() => Err(overflow("timestamp cannot be NaN")),
        _ => {
            let shifted = seconds + (Timestamp::UNIX_EPOCH.0 / MICROS_PER_SECOND) as f64;
            Timestamp::checked((shifted * 1e6).round_ties_even() as i64)
        }
    }
}

fn zone_offset(offset: Interval) -> Result<Interval> {
    if offset.months != 0 || offset.days != 0 {
        return Err(invalid_parameter(
            "interval time zone must not include months or days",
        ));
    }
    Ok(Interval::new(
        0,
        0,
        offset.micros - offset.micros % MICROS_PER_SECOND,
    ))
}

fn bin(stride: Interval, time: Timestamp, origin: Timestamp) -> Result<Timestamp> {
    if !time.is_finite() {
        return Ok(time);
    }
    if !origin.is_finite() {
        return Err(overflow("origin out of range"));
    }
    if !stride.is_finite() {
        return Err(overflow(
            "timestamps cannot be binned into infinite intervals",
        ));
    }
    if stride.months != 0 {
        return Err(Error::unsupported(
            "binning into intervals that contain months or years",
        ));
    }
    let out_of_range = || overflow("interval out of range");
    let stride = i64::try_from(stride.span()).map_err(|_| out_of_range())?;
    if stride <= 0 {
        return Err(overflow("stride must be greater than zero"));
    }
    let distance = time.0.checked_sub(origin.0).ok_or_else(out_of_range)?;
    Timestamp::checked(time.0.saturating_sub(distance.rem_euclid(stride)))
}

/// A start, and an end if it is known.
type Period = (Timestamp, Option<Timestamp>);

fn period(first: Option<Timestamp>, second: Option<Timestamp>) -> Option<Period> {
    match (first, second) {
        (Some(first), Some(second)) => Some((first.min(second), Some(first.max(second)))),
        _ => Some((first.or(second)?, None)),
    }
}

fn lasting(
    call: &Call,
    start: Option<Timestamp>,
    length: Option<Interval>,
) -> Result<Option<Period>> {
    let end = start
        .zip(length)
        .map(|(start, length)| match call.argument_type(0).kind {
            Kind::TimestampTz => start.add_interval_in(length, call.zone()),
            _ => start.add_interval(length),
        });
    Ok(period(start, end.transpose()?))
}

fn overlaps(first: Option<Period>, second: Option<Period>) -> Option<bool> {
    let (first, second) = (first?, second?);
    let (earlier, later) = if first.0 <= second.0 {
        (first, second)
    } else {
        (second, first)
    };
    if earlier.0 < later.0 && later.0 < earlier.1? {
        return Some(true);
    }
    earlier.1.and(later.1).map(|_| earlier.0 == later.0)
}
