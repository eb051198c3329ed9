//! Points in time. Whether one is in UTC or on a wall clock is a matter of its SQL type.

use super::{Date, Interval, MICROS_PER_DAY, TimeZone, days_in_month, out_of_range, round_micros};
use crate::Result;

/// 4714-11-24 BC to the end of 294276.
const FINITE_MICROS: std::ops::Range<i64> = -211_813_488_000_000_000..9_223_371_331_200_000_000;

/// Microseconds since 2000-01-01 00:00.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub const INFINITY: Self = Self(i64::MAX);
    pub const NEG_INFINITY: Self = Self(i64::MIN);
    pub const UNIX_EPOCH: Self = Self(Date::UNIX_EPOCH.0 as i64 * MICROS_PER_DAY);

    #[inline]
    pub fn is_finite(self) -> bool {
        self != Self::INFINITY && self != Self::NEG_INFINITY
    }

    /// A finite timestamp, or 22008.
    #[inline]
    pub fn checked(micros: i64) -> Result<Self> {
        if FINITE_MICROS.contains(&micros) {
            Ok(Self(micros))
        } else {
            Err(out_of_range("timestamp"))
        }
    }

    #[inline]
    pub fn from_parts(date: Date, micros_of_day: i64) -> Result<Self> {
        let midnight = MICROS_PER_DAY.checked_mul(date.0.into());
        Self::checked(midnight.map_or(i64::MAX, |micros| micros.saturating_add(micros_of_day)))
    }

    pub fn from_unix_micros(micros: i64) -> Self {
        Self(micros.saturating_add(Self::UNIX_EPOCH.0))
    }

    pub fn unix_micros(self) -> i128 {
        i128::from(self.0) - i128::from(Self::UNIX_EPOCH.0)
    }

    #[inline]
    pub fn date(self) -> Date {
        match self {
            Self::INFINITY => Date::INFINITY,
            Self::NEG_INFINITY => Date::NEG_INFINITY,
            _ => Date(self.0.div_euclid(MICROS_PER_DAY) as i32),
        }
    }

    /// Microseconds since midnight.
    #[inline]
    pub fn time_of_day(self) -> i64 {
        self.0.rem_euclid(MICROS_PER_DAY)
    }

    /// Keeps `digits` digits after the seconds.
    pub fn round(self, digits: u32) -> Self {
        match round_micros(self.0, digits) {
            Some(micros) if self.is_finite() => Self(micros),
            _ => self,
        }
    }

    #[inline]
    pub fn add_interval(self, interval: Interval) -> Result<Self> {
        self.add_interval_in(interval, &TimeZone::UTC)
    }

    /// Adds months, then days, on the wall clock of `zone`, and then the elapsed time.
    pub fn add_interval_in(self, interval: Interval, zone: &TimeZone) -> Result<Self> {
        if !interval.is_finite() {
            let infinity = if interval.months < 0 {
                Self::NEG_INFINITY
            } else {
                Self::INFINITY
            };
            if self.is_finite() || self == infinity {
                return Ok(infinity);
            }
            return Err(out_of_range("timestamp"));
        }
        if !self.is_finite() {
            return Ok(self);
        }
        let mut result = self;
        if interval.months != 0 {
            result = result.move_date(zone, |date| date.add_months(interval.months))?;
        }
        if interval.days != 0 {
            result = result.move_date(zone, |date| date.add_days(interval.days.into()))?;
        }
        Self::checked(result.0.saturating_add(interval.micros))
    }

    fn move_date(self, zone: &TimeZone, change: impl Fn(Date) -> Result<Date>) -> Result<Self> {
        let local = zone.to_local(self)?;
        let date = change(local.date()).map_err(|_| out_of_range("timestamp"))?;
        zone.from_local(Self::from_parts(date, local.time_of_day())?)
    }

    /// `self - earlier`, in days and time.
    pub fn since(self, earlier: Self) -> Result<Interval> {
        if !self.is_finite() || !earlier.is_finite() {
            return self.infinite_difference(earlier);
        }
        let micros = self.0.checked_sub(earlier.0);
        Interval::new(0, 0, micros.ok_or_else(|| out_of_range("interval"))?).justify_hours()
    }

    /// `self - other` field by field, in months, days and time, as SQL's `age`.
    pub fn age(self, other: Self) -> Result<Interval> {
        if !self.is_finite() || !other.is_finite() {
            return self.infinite_difference(other);
        }
        if self < other {
            return other.age(self)?.checked_neg();
        }
        let (year, month, day) = self.date().civil();
        let (first_year, first_month, first_day) = other.date().civil();
        let mut months = (year - first_year) * 12 + month as i32 - first_month as i32;
        let mut days = day as i32 - first_day as i32;
        let mut micros = self.time_of_day() - other.time_of_day();
        if micros < 0 {
            micros += MICROS_PER_DAY;
            days -= 1;
        }
        if days < 0 {
            days += days_in_month(first_year, first_month) as i32;
            months -= 1;
        }
        Ok(Interval::new(months, days, micros))
    }

    fn infinite_difference(self, other: Self) -> Result<Interval> {
        match self.cmp(&other) {
            std::cmp::Ordering::Less => Ok(Interval::NEG_INFINITY),
            std::cmp::Ordering::Equal => Err(out_of_range("interval")),
            std::cmp::Ordering::Greater => Ok(Interval::INFINITY),
        }
    }
}
