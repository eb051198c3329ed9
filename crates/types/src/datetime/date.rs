//! Calendar days. The conversions are Howard Hinnant's `days_from_civil` and `civil_from_days`.

use super::{DAYS_PER_ERA, Timestamp, out_of_range};
use crate::{Error, Result, SqlState};

const JULIAN_DAY_OF_EPOCH: i64 = 2_451_545;
/// From 0000-03-01, where eras start, to 2000-01-01.
const EPOCH_IN_ERAS: i64 = 730_425;
/// 4714-11-24 BC to 5874897-12-31.
const FINITE_DAYS: std::ops::Range<i64> = -JULIAN_DAY_OF_EPOCH..2_145_031_949;

/// Days since 2000-01-01.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Date(pub i32);

pub fn is_leap_year(year: i32) -> bool {
    year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)
}

#[inline]
pub fn days_in_month(year: i32, month: u32) -> u32 {
    match month {
        2 => 28 + u32::from(is_leap_year(year)),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

#[inline]
fn days_from_civil(year: i32, month: u32, day: u32) -> i64 {
    let year = i64::from(year) - i64::from(month <= 2);
    let year_of_era = year.rem_euclid(400);
    let day_of_year = i64::from((153 * ((month + 9) % 12) + 2) / 5 + day) - 1;
    let day_of_era = year_of_era * 365 + year_of_era / 4 - year_of_era / 100 + day_of_year;
    year.div_euclid(400) * DAYS_PER_ERA + day_of_era - EPOCH_IN_ERAS
}

impl Date {
    pub const INFINITY: Self = Self(i32::MAX);
    pub const NEG_INFINITY: Self = Self(i32::MIN);
    pub const UNIX_EPOCH: Self = Self(-10_957);

    #[inline]
    pub fn is_finite(self) -> bool {
        self != Self::INFINITY && self != Self::NEG_INFINITY
    }

    /// A finite date, or 22008.
    #[inline]
    pub fn checked(days: i64) -> Result<Self> {
        if FINITE_DAYS.contains(&days) {
            Ok(Self(days as i32))
        } else {
            Err(out_of_range("date"))
        }
    }

    /// `None` if there is no such day, or it is out of range.
    #[inline]
    pub fn from_civil(year: i32, month: u32, day: u32) -> Option<Self> {
        if !(1..=12).contains(&month) || !(1..=days_in_month(year, month)).contains(&day) {
            return None;
        }
        Self::checked(days_from_civil(year, month, day)).ok()
    }

    /// Year, month and day.
    #[inline]
    pub fn civil(self) -> (i32, u32, u32) {
        let days = i64::from(self.0) + EPOCH_IN_ERAS;
        let day_of_era = days.rem_euclid(DAYS_PER_ERA) as u32;
        let year_of_era =
            (day_of_era - day_of_era / 1460 + day_of_era / 36_524 - day_of_era / 146_096) / 365;
        let day_of_year = day_of_era - (365 * year_of_era + year_of_era / 4 - year_of_era / 100);
        let months_since_march = (5 * day_of_year + 2) / 153;
        let day = day_of_year - (153 * months_since_march + 2) / 5 + 1;
        let month = (months_since_march + 2) % 12 + 1;
        let year = days.div_euclid(DAYS_PER_ERA) as i32 * 400 + year_of_era as i32;
        (year + i32::from(month <= 2), month, day)
    }

    /// 0 is Sunday.
    #[inline]
    pub fn weekday(self) -> u32 {
        (i64::from(self.0) + 6).rem_euclid(7) as u32
    }

    /// Counted from 1.
    pub fn day_of_year(self) -> u32 {
        (i64::from(self.0) - days_from_civil(self.civil().0, 1, 1)) as u32 + 1
    }

    /// The ISO 8601 year and week, which are those of the week's Thursday.
    pub fn iso_week(self) -> (i32, u32) {
        let since_monday = (self.weekday() + 6) % 7;
        let thursday = Self(self.0.saturating_add(3 - since_monday as i32));
        (thursday.civil().0, (thursday.day_of_year() - 1) / 7 + 1)
    }

    /// `weekday` runs from 1 for Monday to 7.
    pub fn from_iso_week(year: i32, week: u32, weekday: u32) -> Option<Self> {
        let january_4 = Self::from_civil(year, 1, 4)?;
        let since_monday = i64::from((january_4.weekday() + 6) % 7);
        let days = (i64::from(week) - 1) * 7 + i64::from(weekday) - 1 - since_monday;
        january_4.add_days(days).ok()
    }

    pub fn julian_day(self) -> i64 {
        i64::from(self.0) + JULIAN_DAY_OF_EPOCH
    }

    pub fn from_julian_day(day: i64) -> Result<Self> {
        Self::checked(day.saturating_sub(JULIAN_DAY_OF_EPOCH))
    }

    #[inline]
    pub fn add_days(self, days: i64) -> Result<Self> {
        if !self.is_finite() {
            return Ok(self);
        }
        Self::checked(days.saturating_add(self.0.into()))
    }

    /// The same day of another month, or that month's last.
    pub fn add_months(self, months: i32) -> Result<Self> {
        if !self.is_finite() {
            return Ok(self);
        }
        let (year, month, day) = self.civil();
        let months = i64::from(year) * 12 + i64::from(month) - 1 + i64::from(months);
        let (year, month) = (
            months.div_euclid(12) as i32,
            months.rem_euclid(12) as u32 + 1,
        );
        Self::checked(days_from_civil(
            year,
            month,
            day.min(days_in_month(year, month)),
        ))
    }

    #[inline]
    pub fn days_since(self, earlier: Self) -> Result<i32> {
        if !self.is_finite() || !earlier.is_finite() {
            let message = "cannot subtract infinite dates";
            return Err(Error::new(SqlState::DATETIME_FIELD_OVERFLOW, message));
        }
        Ok(self.0.saturating_sub(earlier.0))
    }

    /// Its midnight.
    #[inline]
    pub fn to_timestamp(self) -> Result<Timestamp> {
        match self {
            Self::INFINITY => Ok(Timestamp::INFINITY),
            Self::NEG_INFINITY => Ok(Timestamp::NEG_INFINITY),
            _ => Timestamp::from_parts(self, 0).map_err(|_| {
                let message = "date out of range for timestamp";
                Error::new(SqlState::DATETIME_FIELD_OVERFLOW, message)
            }),
        }
    }
}
