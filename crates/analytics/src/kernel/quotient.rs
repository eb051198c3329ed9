//! Rounding of decimals, and of their quotients.
//!
//! The scale of a `numeric` quotient depends on its operands' values, so it has no decimal layout, and is
//! slow. But what is usually wanted is `floor(a / b)`, `round(a / b, 2)` or `a / b > 0.5`, and each of
//! those is one integer division `n / d`. PostgreSQL first rounds the quotient to at least 16 digits,
//! which moves it by less than `|n / d| / 10^16`. Unless it lies on a multiple of one half, it is at
//! least `1 / 2d` from any. So for `|n|` up to `10^15` the first rounding changes nothing.

use albireo_types::Error;
use arrow::buffer::NullBuffer;

use super::{Compiled, Kernel};
use crate::data::{Lane, Range, Shape, power_of_ten};

const DIVIDEND_DIGITS: u8 = 15;

#[derive(Clone, Copy)]
pub enum Rounding {
    Down,
    Up,
    TowardZero,
    /// Halves go away from zero.
    Nearest,
}

impl Rounding {
    /// Of the SQL function with this name.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "floor" => Some(Self::Down),
            "ceil" | "ceiling" => Some(Self::Up),
            "trunc" => Some(Self::TowardZero),
            "round" => Some(Self::Nearest),
            _ => None,
        }
    }

    /// Both have at most 18 digits, and the divisor is not zero.
    #[inline]
    fn divide(self, dividend: i64, divisor: i64) -> i64 {
        let (quotient, remainder) = (dividend / divisor, dividend % divisor);
        let away = remainder.signum() * divisor.signum();
        quotient
            + match self {
                Self::Down => away.min(0),
                Self::Up => away.max(0),
                Self::TowardZero => 0,
                Self::Nearest => away * i64::from(2 * remainder.abs() >= divisor.abs()),
            }
    }
}

/// A division of two decimals.
#[derive(Clone)]
pub struct Quotient {
    pub operands: [Compiled; 2],
    /// The full result, from a chunk of the operands.
    pub exact: Kernel,
}

impl Compiled {
    /// An integer, a decimal or a quotient, as a decimal of this scale.
    pub fn round(&self, scale: u8, rounding: Rounding) -> Option<Self> {
        if let Kernel::Quotient(quotient) = &self.kernel {
            return round_quotient(&quotient.operands, scale, rounding);
        }
        let (range, from) = (self.shape.range?, self.shape.scale().unwrap_or(0));
        let factor = power_of_ten(scale.abs_diff(from))?;
        if scale >= from {
            let shape = Shape::decimal(scale, range.times(Range::point(factor))?)?;
            return Some(self.affine(factor, 0, shape));
        }
        let divisor = i64::try_from(factor)
            .ok()
            .filter(|_| !self.shape.is_wide())?;
        let round = move |value: i64| rounding.divide(value, divisor);
        let rounded = Range::new(
            round(range.low as i64).into(),
            round(range.high as i64).into(),
        );
        Some(self.map_narrow(Shape::decimal(scale, rounded)?, round))
    }
}

fn round_quotient(
    [dividend, divisor]: &[Compiled; 2],
    scale: u8,
    rounding: Rounding,
) -> Option<Compiled> {
    let divisor_scale = divisor
        .shape
        .scale()?
        .max(dividend.shape.scale()?.saturating_sub(scale));
    let dividend = dividend.round(divisor_scale.checked_add(scale)?, Rounding::TowardZero)?;
    let divisor = divisor.round(divisor_scale, Rounding::TowardZero)?;
    let (dividends, divisors) = (dividend.shape.range?, divisor.shape.range?);
    if !Range::of_digits(DIVIDEND_DIGITS).covers(dividends) || divisor.shape.is_wide() {
        return None;
    }
    let most = dividends.low.abs().max(dividends.high.abs()) / divisors.low.max(1) + 1;
    let least = if dividends.low >= 0 && divisors.low >= 0 {
        0
    } else {
        -most
    };
    let shape = Shape::decimal(scale, Range::new(least, most)).filter(|shape| !shape.is_wide())?;
    let nullable = dividend.shape.nullable || divisor.shape.nullable;
    let kernel = Kernel::apply(vec![dividend.kernel, divisor.kernel], move |operands| {
        let (dividends, divisors) = (&operands.columns[0], &operands.columns[1]);
        let nulls = NullBuffer::union(dividends.nulls().as_ref(), divisors.nulls().as_ref());
        let (dividends, divisors) = (dividends.integers::<i64>(), divisors.integers::<i64>());
        let mut results = vec![0; operands.rows];
        for (row, result) in results.iter_mut().enumerate() {
            match divisors[row] {
                _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => {}
                0 => return Err(Error::division_by_zero()),
                divisor => *result = rounding.divide(dividends[row], divisor),
            }
        }
        Ok(i64::array(results, nulls, shape.layout).into())
    });
    Some(Compiled::new(kernel, shape.with_nulls(nullable)))
}
