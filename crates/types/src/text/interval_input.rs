//! Reads intervals: `1 year 2 mons 03:04 ago`, SQL's `1-2 3 4:05:06`, and ISO 8601's `P1Y2MT3H`.

use super::datetime_tokens::{
    Fault, MAX_INPUT_BYTES, Parsed, Shape, Token, number, parse_clock, split_fraction, tokenize,
};
use super::lexical::is_digits;
use crate::datetime::{
    DAYS_PER_MONTH, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND,
    out_of_range,
};
use crate::{Interval, IntervalField, IntervalFields, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
    Decade,
    Century,
    Millennium,
}

/// Only the first ten letters of a unit count.
const UNITS: [(Unit, &str); 12] = [
    (
        Unit::Microsecond,
        "us usec usecs usecond useconds microsecon",
    ),
    (
        Unit::Millisecond,
        "ms msec msecs msecond mseconds millisecon",
    ),
    (Unit::Second, "s sec secs second seconds"),
    (Unit::Minute, "m min mins minute minutes"),
    (Unit::Hour, "h hr hrs hour hours"),
    (Unit::Day, "d day days"),
    (Unit::Week, "w week weeks"),
    (Unit::Month, "mon mons month months"),
    (Unit::Year, "y yr yrs year years"),
    (Unit::Decade, "dec decs decade decades"),
    (Unit::Century, "c cent century centuries"),
    (Unit::Millennium, "mil mils millennia millennium"),
];

impl Unit {
    fn parse(word: &str) -> Option<Self> {
        let word = word.get(..10).unwrap_or(word);
        let found = UNITS
            .iter()
            .find(|(_, names)| names.split(' ').any(|name| name == word));
        found.map(|&(unit, _)| unit)
    }

    fn of(field: IntervalField) -> Self {
        match field {
            IntervalField::Year => Self::Year,
            IntervalField::Month => Self::Month,
            IntervalField::Day => Self::Day,
            IntervalField::Hour => Self::Hour,
            IntervalField::Minute => Self::Minute,
            IntervalField::Second => Self::Second,
        }
    }

    /// A set of this unit and all finer ones.
    fn and_finer(self) -> u16 {
        (2 << self as u16) - 1
    }
}

pub(super) fn parse(input: &str, fields: IntervalFields) -> Result<Interval> {
    let text = super::trim_space(input);
    let sum = if text.len() > MAX_INPUT_BYTES {
        Err(Fault::Syntax)
    } else if let Some(designators) = input.strip_prefix('P') {
        read_iso_8601(designators)
    } else {
        match text.to_ascii_lowercase().as_str() {
            "infinity" | "+infinity" => return Ok(Interval::INFINITY),
            "-infinity" => return Ok(Interval::NEG_INFINITY),
            text => read_quantities(text, fields),
        }
    };
    let sum = sum.map_err(|fault| fault.into_error("interval", input))?;
    let months = i64::from(sum.years) * 12 + i64::from(sum.months);
    let months = months.try_into().map_err(|_| out_of_range("interval"))?;
    Ok(Interval::new(months, sum.days, sum.micros))
}

#[derive(Default)]
struct Sum {
    years: i32,
    months: i32,
    days: i32,
    micros: i64,
}

fn add_to<T: Copy + Into<i128> + TryFrom<i128>>(field: &mut T, amount: i128) -> Parsed<()> {
    *field = ((*field).into() + amount)
        .try_into()
        .map_err(|_| Fault::FieldRange)?;
    Ok(())
}

impl Sum {
    /// The fraction of a year goes to months; any other goes to days and time.
    fn add(&mut self, whole: i128, fraction: f64, unit: Unit) -> Parsed<()> {
        match unit {
            Unit::Microsecond => self.add_time(whole, fraction, 1),
            Unit::Millisecond => self.add_time(whole, fraction, 1000),
            Unit::Second => self.add_time(whole, fraction, MICROS_PER_SECOND),
            Unit::Minute => self.add_time(whole, fraction, MICROS_PER_MINUTE),
            Unit::Hour => self.add_time(whole, fraction, MICROS_PER_HOUR),
            Unit::Day => self.add_days(whole, fraction),
            Unit::Week => self.add_days(whole * 7, fraction * 7.0),
            Unit::Month => {
                add_to(&mut self.months, whole)?;
                self.add_days(0, fraction * f64::from(DAYS_PER_MONTH))
            }
            Unit::Year => self.add_years(whole, fraction, 1),
            Unit::Decade => self.add_years(whole, fraction, 10),
            Unit::Century => self.add_years(whole, fraction, 100),
            Unit::Millennium => self.add_years(whole, fraction, 1000),
        }
    }

    fn add_time(&mut self, whole: i128, fraction: f64, unit_micros: i64) -> Parsed<()> {
        let extra = fraction * unit_micros as f64;
        let extra = extra.trunc() + extra.fract().round_ties_even();
        add_to(
            &mut self.micros,
            whole * i128::from(unit_micros) + extra as i128,
        )
    }

    fn add_days(&mut self, whole: i128, extra: f64) -> Parsed<()> {
        add_to(&mut self.days, whole + extra as i128)?;
        self.add_time(0, extra.fract(), MICROS_PER_DAY)
    }

    fn add_years(&mut self, whole: i128, fraction: f64, unit_years: i32) -> Parsed<()> {
        add_to(&mut self.years, whole * i128::from(unit_years))?;
        let months = fraction * f64::from(unit_years) * 12.0;
        add_to(&mut self.months, months.round_ties_even() as i128)
    }
}

/// Reads from the right, so that each number finds its unit already known.
fn read_quantities(text: &str, fields: IntervalFields) -> Parsed<Sum> {
    let mut tokens = tokenize(text, |word| {
        matches!(word, "d" | "h" | "m" | "s" | "y" | "mon" | "dec")
    })?;
    let ago = tokens
        .last()
        .is_some_and(|last| last.text == "ago" && last.negative.is_none());
    tokens.truncate(tokens.len() - usize::from(ago));
    let pair_has_seconds =
        (fields.first(), fields.last()) == (IntervalField::Minute, IntervalField::Second);
    let mut sum = Sum::default();
    let mut unit = (!ago).then_some(Unit::of(fields.last()));
    let mut unit_is_waiting = false;
    let mut units_used = 0;
    for &Token {
        shape,
        negative,
        text,
    } in tokens.iter().rev()
    {
        let sign: i8 = if (negative == Some(true)) != ago {
            -1
        } else {
            1
        };
        let units = match shape {
            Shape::Word if unit_is_waiting || negative.is_some() => return Err(Fault::Syntax),
            Shape::Word => {
                unit = Some(Unit::parse(text).ok_or(Fault::Syntax)?);
                0
            }
            Shape::Clock => {
                let micros = parse_clock(text, pair_has_seconds)?;
                add_to(&mut sum.micros, i128::from(micros) * i128::from(sign))?;
                unit = Some(Unit::Day);
                Unit::Hour.and_finer()
            }
            Shape::Number | Shape::Compound => {
                let (whole, fraction, own_unit) = quantity(text)?;
                let used = own_unit.or(unit).ok_or(Fault::Syntax)?;
                sum.add(whole * i128::from(sign), fraction * f64::from(sign), used)?;
                unit = Some(if used == Unit::Hour { Unit::Day } else { used });
                match used {
                    Unit::Second if fraction != 0.0 => used.and_finer(),
                    _ => 1 << used as u16,
                }
            }
        };
        if units_used & units != 0 {
            return Err(Fault::Syntax);
        }
        units_used |= units;
        unit_is_waiting = shape == Shape::Word;
    }
    if units_used == 0 || unit_is_waiting {
        return Err(Fault::Syntax);
    }
    Ok(sum)
}

/// The whole part and fraction of `1.5`, or the months of `1-2`.
fn quantity(text: &str) -> Parsed<(i128, f64, Option<Unit>)> {
    if let Some((years, months)) = text.split_once('-') {
        let (years, months) = (number::<u64>(years)?, number::<u64>(months)?);
        if months >= 12 {
            return Err(Fault::FieldRange);
        }
        return Ok((
            i128::from(years) * 12 + i128::from(months),
            0.0,
            Some(Unit::Month),
        ));
    }
    let (whole, fraction) = split_fraction(text)?;
    let whole = if whole.is_empty() {
        0
    } else {
        number::<u64>(whole)?
    };
    Ok((whole.into(), fraction.unwrap_or(0.0), None))
}

/// What follows the `P`.
fn read_iso_8601(text: &str) -> Parsed<Sum> {
    const DATE: [(char, Unit); 4] = [
        ('Y', Unit::Year),
        ('M', Unit::Month),
        ('D', Unit::Day),
        ('W', Unit::Week),
    ];
    const TIME: [(char, Unit); 3] = [('H', Unit::Hour), ('M', Unit::Minute), ('S', Unit::Second)];
    if text.is_empty() {
        return Err(Fault::Syntax);
    }
    let (date, time) = text.split_once('T').unwrap_or((text, ""));
    let mut sum = Sum::default();
    read_iso_part(date, &DATE, '-', 8, &mut sum)?;
    read_iso_part(time, &TIME, ':', 6, &mut sum)?;
    Ok(sum)
}

/// `1Y2M3D`, `0001-02-03` or `00010203`, and likewise for the time.
fn read_iso_part(
    text: &str,
    units: &[(char, Unit)],
    separator: char,
    compact_length: usize,
    sum: &mut Sum,
) -> Parsed<()> {
    let mut add = |number: &str, unit| {
        let plain = !number.starts_with('+') && !number.contains(['n', 'N']);
        let value: f64 = number.parse().ok().filter(|_| plain).ok_or(Fault::Syntax)?;
        if value.abs() > 1e15 {
            return Err(Fault::FieldRange);
        }
        sum.add(value as i128, value.fract(), unit)
    };
    let unit_of = |letter| {
        units
            .iter()
            .find(|(known, _)| *known == letter)
            .map(|&(_, unit)| unit)
    };
    if text.is_empty() || text.ends_with(|last| unit_of(last).is_some()) {
        let mut start = 0;
        for (end, unit) in text
            .char_indices()
            .filter_map(|(at, c)| Some((at, unit_of(c)?)))
        {
            add(&text[start..end], unit)?;
            start = end + 1;
        }
        return Ok(());
    }
    let numbers: Vec<&str> = if text.len() == compact_length && is_digits(text) {
        let (first, rest) = text.split_at(compact_length - 4);
        vec![first, &rest[..2], &rest[2..]]
    } else {
        text.splitn(3, separator).collect()
    };
    numbers
        .iter()
        .zip(units)
        .try_for_each(|(number, &(_, unit))| add(number, unit))
}
