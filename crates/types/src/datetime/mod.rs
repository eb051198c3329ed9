//! Dates, timestamps, intervals and time zones, with PostgreSQL's ranges and arithmetic.
//!
//! The calendar is the Gregorian one for all time, and years are astronomical: year 0 is 1 BC.

mod date;
mod interval;
mod timestamp;
mod zone;

pub use date::{Date, days_in_month, is_leap_year};
pub use interval::{Interval, IntervalField, IntervalFields};
pub use timestamp::Timestamp;
pub use zone::TimeZone;

use crate::{Error, SqlState};

pub const MICROS_PER_SECOND: i64 = 1_000_000;
pub const MICROS_PER_MINUTE: i64 = 60 * MICROS_PER_SECOND;
pub const MICROS_PER_HOUR: i64 = 60 * MICROS_PER_MINUTE;
pub const MICROS_PER_DAY: i64 = 24 * MICROS_PER_HOUR;
/// Wherever an interval's months must be turned into days.
pub const DAYS_PER_MONTH: i32 = 30;
/// The calendar repeats itself, weekdays included, every 400 years.
const DAYS_PER_ERA: i64 = 146_097;

/// 22008, as in "timestamp out of range".
#[cold]
pub fn out_of_range(what: &str) -> Error {
    Error::new(
        SqlState::DATETIME_FIELD_OVERFLOW,
        format!("{what} out of range"),
    )
}

/// Keeps `digits` (up to 6) digits after the seconds; halves go away from zero.
fn round_micros(micros: i64, digits: u32) -> Option<i64> {
    let unit = 10i64.pow(6u32.saturating_sub(digits));
    Some(micros.checked_add(unit / 2 * micros.signum())? / unit * unit)
}
