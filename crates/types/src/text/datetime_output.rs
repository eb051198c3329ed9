//! Writes dates and timestamps in ISO style, and intervals in PostgreSQL's own.

use super::integer::{self, write_padded};
use crate::datetime::{MICROS_PER_DAY, MICROS_PER_SECOND};
use crate::{Date, Interval, TimeZone, Timestamp};

pub(super) fn write_date(date: Date, out: &mut Vec<u8>) {
    if !date.is_finite() {
        return write_infinity(date.0 < 0, out);
    }
    let era = write_day(date, out);
    out.extend_from_slice(era);
}

pub(super) fn write_timestamp(timestamp: Timestamp, zone: Option<&TimeZone>, out: &mut Vec<u8>) {
    if !timestamp.is_finite() {
        return write_infinity(timestamp.0 < 0, out);
    }
    let offset = zone.map(|zone| zone.offset_at(timestamp));
    let micros = timestamp.time_of_day() + i64::from(offset.unwrap_or(0)) * MICROS_PER_SECOND;
    let date = Date(timestamp.date().0 + micros.div_euclid(MICROS_PER_DAY) as i32);
    let era = write_day(date, out);
    out.push(b' ');
    write_time(micros.rem_euclid(MICROS_PER_DAY) as u64, out);
    if let Some(offset) = offset {
        write_offset(offset, out);
    }
    out.extend_from_slice(era);
}

pub(super) fn write_interval(interval: Interval, out: &mut Vec<u8>) {
    if !interval.is_finite() {
        return write_infinity(interval.months < 0, out);
    }
    let start = out.len();
    let mut after_negative = false;
    // A positive part shows its sign only after a negative one.
    let mut begin_part = |negative: bool, out: &mut Vec<u8>| {
        if out.len() > start {
            out.push(b' ');
        }
        if negative || after_negative {
            out.push(if negative { b'-' } else { b'+' });
        }
        after_negative = negative;
    };
    let Interval {
        months,
        days,
        micros,
    } = interval;
    for (amount, unit) in [
        (months / 12, " year"),
        (months % 12, " mon"),
        (days, " day"),
    ] {
        if amount != 0 {
            begin_part(amount < 0, out);
            integer::write(i64::from(amount).abs(), out);
            out.extend_from_slice(unit.as_bytes());
            out.extend((amount != 1).then_some(b's'));
        }
    }
    if micros != 0 || out.len() == start {
        begin_part(micros < 0, out);
        write_time(micros.unsigned_abs(), out);
    }
}

/// `+02`, `-03:30` or `+00:09:21`.
pub(crate) fn write_offset(seconds_east: i32, out: &mut Vec<u8>) {
    let seconds = u64::from(seconds_east.unsigned_abs());
    out.push(if seconds_east < 0 { b'-' } else { b'+' });
    write_padded(seconds / 3600, 2, out);
    if seconds % 3600 != 0 {
        write_pair(b':', seconds / 60 % 60, out);
    }
    if seconds % 60 != 0 {
        write_pair(b':', seconds % 60, out);
    }
}

fn write_infinity(negative: bool, out: &mut Vec<u8>) {
    out.extend_from_slice(if negative { b"-infinity" } else { b"infinity" });
}

/// Returns what must end the whole value: the mark of a year before Christ.
fn write_day(date: Date, out: &mut Vec<u8>) -> &'static [u8] {
    let (year, month, day) = date.civil();
    write_padded(if year > 0 { year } else { 1 - year } as u64, 4, out);
    write_pair(b'-', month.into(), out);
    write_pair(b'-', day.into(), out);
    if year > 0 { b"" } else { b" BC" }
}

fn write_time(micros: u64, out: &mut Vec<u8>) {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    write_padded(seconds / 3600, 2, out);
    write_pair(b':', seconds / 60 % 60, out);
    write_pair(b':', seconds % 60, out);
    if fraction != 0 {
        out.push(b'.');
        write_padded(fraction, 6, out);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

#[inline]
fn write_pair(separator: u8, value: u64, out: &mut Vec<u8>) {
    out.extend_from_slice(&[
        separator,
        b'0' + (value / 10) as u8,
        b'0' + (value % 10) as u8,
    ]);
}
