//! Lengths of time, in three units that do not convert exactly: months, days and microseconds.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use super::{
    DAYS_PER_MONTH, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND,
    out_of_range, round_micros,
};
use crate::{Error, Result};

/// Compared and hashed by [`Interval::span`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub micros: i64,
}

impl Interval {
    pub const ZERO: Self = Self::new(0, 0, 0);
    pub const INFINITY: Self = Self::new(i32::MAX, i32::MAX, i64::MAX);
    pub const NEG_INFINITY: Self = Self::new(i32::MIN, i32::MIN, i64::MIN);

    pub const fn new(months: i32, days: i32, micros: i64) -> Self {
        Self {
            months,
            days,
            micros,
        }
    }

    /// A finite interval, or 22008.
    pub fn checked(months: i64, days: i64, micros: i128) -> Result<Self> {
        match (months.try_into(), days.try_into(), micros.try_into()) {
            (Ok(months), Ok(days), Ok(micros)) if Self::new(months, days, micros).is_finite() => {
                Ok(Self::new(months, days, micros))
            }
            _ => Err(out_of_range("interval")),
        }
    }

    #[inline]
    pub fn is_finite(self) -> bool {
        !matches!(
            (self.months, self.days, self.micros),
            (i32::MAX, i32::MAX, i64::MAX) | (i32::MIN, i32::MIN, i64::MIN)
        )
    }

    /// The length in microseconds, at 30 days a month and 24 hours a day.
    #[inline]
    pub fn span(self) -> i128 {
        let days = i64::from(self.months) * i64::from(DAYS_PER_MONTH) + i64::from(self.days);
        i128::from(days) * i128::from(MICROS_PER_DAY) + i128::from(self.micros)
    }

    fn widen(self) -> (i64, i64, i128) {
        (self.months.into(), self.days.into(), self.micros.into())
    }

    fn infinity(negative: bool) -> Self {
        if negative {
            Self::NEG_INFINITY
        } else {
            Self::INFINITY
        }
    }

    pub fn checked_neg(self) -> Result<Self> {
        Self::ZERO.checked_sub(self)
    }

    pub fn checked_add(self, other: Self) -> Result<Self> {
        self.add_signed(other, 1)
    }

    pub fn checked_sub(self, other: Self) -> Result<Self> {
        self.add_signed(other, -1)
    }

    fn add_signed(self, other: Self, sign: i64) -> Result<Self> {
        let ((months, days, micros), added) = (self.widen(), other.widen());
        if !other.is_finite() {
            let infinity = Self::infinity(added.0 * sign < 0);
            if self.is_finite() || self == infinity {
                return Ok(infinity);
            }
            return Err(out_of_range("interval"));
        }
        if !self.is_finite() {
            return Ok(self);
        }
        let micros = micros + added.2 * i128::from(sign);
        Self::checked(months + added.0 * sign, days + added.1 * sign, micros)
    }

    pub fn checked_mul(self, factor: f64) -> Result<Self> {
        if self.is_finite() && factor.is_finite() {
            return self.scale(|amount| amount * factor);
        }
        if factor.is_nan() || factor == 0.0 || self.span() == 0 {
            return Err(out_of_range("interval"));
        }
        Ok(Self::infinity((self.span() < 0) != (factor < 0.0)))
    }

    pub fn checked_div(self, divisor: f64) -> Result<Self> {
        if divisor == 0.0 {
            return Err(Error::division_by_zero());
        }
        if self.is_finite() && !divisor.is_nan() {
            return self.scale(|amount| amount / divisor);
        }
        if !divisor.is_finite() {
            return Err(out_of_range("interval"));
        }
        Ok(Self::infinity((self.span() < 0) != (divisor < 0.0)))
    }

    /// Scales each field. Fractions of months become days, and fractions of days become time.
    fn scale(self, scale: impl Fn(f64) -> f64) -> Result<Self> {
        const SECONDS_PER_DAY: f64 = (MICROS_PER_DAY / MICROS_PER_SECOND) as f64;
        // Without this rounding, a third of a month would be a hair short of ten days.
        let tidy = |amount: f64| (amount * 1e6).round_ties_even() / 1e6;
        let (months, days) = (scale(self.months.into()), scale(self.days.into()));
        if !months.is_finite() || !days.is_finite() {
            return Err(out_of_range("interval"));
        }
        let month_days = tidy(months.fract() * f64::from(DAYS_PER_MONTH));
        let seconds = tidy((days.fract() + month_days - month_days.trunc()) * SECONDS_PER_DAY);
        let days = days.trunc() + month_days.trunc() + (seconds / SECONDS_PER_DAY).trunc();
        let micros = scale(self.micros as f64) + seconds % SECONDS_PER_DAY * 1e6;
        Self::checked(months as i64, days as i64, micros.round_ties_even() as i128)
    }

    /// Turns each 24 hours into a day.
    pub fn justify_hours(self) -> Result<Self> {
        if !self.is_finite() {
            return Ok(self);
        }
        let (time, day) = (
            Self { months: 0, ..self }.span(),
            i128::from(MICROS_PER_DAY),
        );
        Self::checked(self.months.into(), (time / day) as i64, time % day)
    }

    /// Turns each 30 days into a month.
    pub fn justify_days(self) -> Result<Self> {
        if !self.is_finite() {
            return Ok(self);
        }
        let ((months, days, micros), month) = (self.widen(), i64::from(DAYS_PER_MONTH));
        let days = months * month + days;
        Self::checked(days / month, days % month, micros)
    }

    /// Does both, and gives all fields one sign.
    pub fn justify(self) -> Result<Self> {
        if !self.is_finite() {
            return Ok(self);
        }
        let (day, month) = (i128::from(MICROS_PER_DAY), i64::from(DAYS_PER_MONTH));
        let days = (self.span() / day) as i64;
        Self::checked(days / month, days % month, self.span() % day)
    }

    /// Drops what is finer than `last`, and keeps `digits` digits after the seconds.
    pub fn truncate(self, last: IntervalField, digits: Option<u32>) -> Result<Self> {
        if !self.is_finite() {
            return Ok(self);
        }
        let with_micros = |micros| Self { micros, ..self };
        Ok(match last {
            IntervalField::Year => Self::new(self.months / 12 * 12, 0, 0),
            IntervalField::Month => Self::new(self.months, 0, 0),
            IntervalField::Day => with_micros(0),
            IntervalField::Hour => with_micros(self.micros - self.micros % MICROS_PER_HOUR),
            IntervalField::Minute => with_micros(self.micros - self.micros % MICROS_PER_MINUTE),
            IntervalField::Second => with_micros(
                round_micros(self.micros, digits.unwrap_or(6))
                    .ok_or_else(|| out_of_range("interval"))?,
            ),
        })
    }
}

impl Ord for Interval {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.span().cmp(&other.span())
    }
}

impl PartialOrd for Interval {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Interval {
    fn eq(&self, other: &Self) -> bool {
        self.span() == other.span()
    }
}

impl Eq for Interval {}

impl Hash for Interval {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.span().hash(state);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum IntervalField {
    Year,
    Month,
    Day,
    Hour,
    Minute,
    Second,
}

/// Each field with its name and its bit in PostgreSQL's type modifier.
const FIELDS: [(IntervalField, &str, i32); 6] = [
    (IntervalField::Year, "year", 1 << 2),
    (IntervalField::Month, "month", 1 << 1),
    (IntervalField::Day, "day", 1 << 3),
    (IntervalField::Hour, "hour", 1 << 10),
    (IntervalField::Minute, "minute", 1 << 11),
    (IntervalField::Second, "second", 1 << 12),
];

/// The qualifier of an interval type, such as `day to second`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IntervalFields {
    first: IntervalField,
    last: IntervalField,
}

impl IntervalFields {
    /// No qualifier.
    pub const ALL: Self = Self {
        first: IntervalField::Year,
        last: IntervalField::Second,
    };
    const ALL_MASK: i32 = 0x7fff;

    /// `None` for a range that SQL does not have.
    pub fn new(first: IntervalField, last: IntervalField) -> Option<Self> {
        let valid = first <= last && (first >= IntervalField::Day || last < IntervalField::Day);
        valid.then_some(Self { first, last })
    }

    pub fn first(self) -> IntervalField {
        self.first
    }

    pub fn last(self) -> IntervalField {
        self.last
    }

    pub(crate) fn mask(self) -> i32 {
        if self == Self::ALL {
            return Self::ALL_MASK;
        }
        let fields = &FIELDS[self.first as usize..=self.last as usize];
        fields.iter().map(|(_, _, bit)| bit).sum()
    }

    pub(crate) fn from_mask(mask: i32) -> Self {
        let present = || FIELDS.iter().filter(|(_, _, bit)| mask & bit != 0);
        match (present().next(), present().next_back()) {
            (Some(&(first, ..)), Some(&(last, ..))) => Self { first, last },
            _ => Self::ALL,
        }
    }

    /// What follows `interval` in the type's name.
    pub(crate) fn suffix(self) -> String {
        let (first, last) = (FIELDS[self.first as usize].1, FIELDS[self.last as usize].1);
        match self {
            Self::ALL => String::new(),
            _ if first == last => format!(" {first}"),
            _ => format!(" {first} to {last}"),
        }
    }
}
