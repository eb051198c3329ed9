//! Templates for numbers, such as `FM9,999.00`.
//!
//! The digits and the point of a template are its cells. A number fills them from the point outwards;
//! the sign goes next to the first or the last cell that is shown.

use albireo_types::{Error, Numeric, Result, SqlState};

use super::{check_template, ordinal_suffix, roman, take_keyword, take_literal};
use crate::registry::prepared::Prepare;

const ROMAN_WIDTH: usize = 15;
/// As many as a `numeric` can be declared with.
const MAX_DIGITS: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
enum Item {
    Cell,
    Group,
    Minus,
    Plus,
    Sign,
    Ordinal { upper: bool },
    Roman { upper: bool },
    Text(String),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum SignStyle {
    /// A space or a minus before the number.
    #[default]
    Plain,
    Leading,
    Trailing,
    Brackets,
    /// `MI` or `SG` shows it.
    Placed,
}

#[derive(Default)]
pub struct NumberTemplate {
    items: Vec<Item>,
    whole_digits: usize,
    fraction_digits: usize,
    has_point: bool,
    /// The first digit before the point that is written as `0`.
    first_zero: Option<usize>,
    /// The digits after the point up to the last `0`.
    kept_fraction: usize,
    /// The digits after `V`.
    shift: Option<usize>,
    sign: SignStyle,
    filled: bool,
    scientific: bool,
}

fn malformed(message: &str) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, message)
}

impl Prepare for NumberTemplate {
    fn prepare(mut rest: &str) -> Result<Self> {
        const KEYWORDS: [&str; 20] = [
            "9", "0", ".", "D", ",", "G", "FM", "MI", "PL", "SG", "PR", "SP", "S", "L", "TH", "RN",
            "V", "EEEE", "B", "C",
        ];
        check_template(rest)?;
        let mut template = Self::default();
        let mut digits_before_sign = None;
        while !rest.is_empty() {
            let upper = rest.starts_with(|c: char| c.is_ascii_uppercase());
            match KEYWORDS
                .into_iter()
                .find(|keyword| take_keyword(&mut rest, keyword))
            {
                Some(keyword) => {
                    if keyword == "S" {
                        digits_before_sign = Some((template.whole_digits, template.has_point));
                    }
                    template.add(keyword, upper)?;
                }
                None => template.items.push(Item::Text(take_literal(&mut rest))),
            }
        }
        if digits_before_sign
            .is_some_and(|(digits, point)| point || digits == template.whole_digits)
        {
            template.sign = SignStyle::Trailing;
        }
        if template.whole_digits.max(template.fraction_digits) > MAX_DIGITS {
            let message =
                format!("a number format may have at most {MAX_DIGITS} digits on each side");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        Ok(template)
    }
}

impl NumberTemplate {
    fn add(&mut self, keyword: &str, upper: bool) -> Result<()> {
        if self.scientific {
            return Err(malformed("\"EEEE\" must be the last pattern used"));
        }
        let item = match keyword {
            "9" | "0" => self.digit(keyword == "0")?,
            "." | "D" if self.has_point => return Err(malformed("multiple decimal points")),
            "." | "D" | "V" if self.has_point || self.shift.is_some() => {
                return Err(malformed("cannot use \"V\" and decimal point together"));
            }
            "." | "D" => {
                self.has_point = true;
                Item::Cell
            }
            "," | "G" => Item::Group,
            "L" => Item::Text(" ".to_owned()),
            "TH" => Item::Ordinal { upper },
            "RN" => Item::Roman { upper },
            "PL" => Item::Plus,
            "MI" => self.set_sign(SignStyle::Placed).map(|()| Item::Minus)?,
            "SG" => self.set_sign(SignStyle::Placed).map(|()| Item::Sign)?,
            "S" => return self.set_sign(SignStyle::Leading),
            "PR" => return self.set_sign(SignStyle::Brackets),
            _ => {
                self.filled |= keyword == "FM";
                self.scientific |= keyword == "EEEE";
                self.shift = self.shift.or((keyword == "V").then_some(0));
                if self.scientific && (self.filled || self.sign != SignStyle::Plain) {
                    return Err(malformed("\"EEEE\" is incompatible with other formats"));
                }
                return Ok(());
            }
        };
        self.items.push(item);
        Ok(())
    }

    fn digit(&mut self, zero: bool) -> Result<Item> {
        if self.sign == SignStyle::Brackets {
            return Err(malformed("digits must be ahead of \"PR\""));
        }
        if self.has_point {
            self.fraction_digits += 1;
            self.kept_fraction = if zero {
                self.fraction_digits
            } else {
                self.kept_fraction
            };
        } else {
            self.first_zero = self.first_zero.or(zero.then_some(self.whole_digits));
            self.whole_digits += 1;
            self.shift = self.shift.map(|shift| shift + 1);
        }
        Ok(Item::Cell)
    }

    fn set_sign(&mut self, style: SignStyle) -> Result<()> {
        if self.sign != SignStyle::Plain
            && (self.sign, style) != (SignStyle::Placed, SignStyle::Placed)
        {
            return Err(malformed(
                "cannot use more than one of \"S\", \"PR\" and \"MI\" or \"SG\"",
            ));
        }
        self.sign = style;
        Ok(())
    }

    pub fn write_exact(&self, number: &Numeric) -> Result<String> {
        if self.scientific {
            return self.write_exact_scientific(number);
        }
        let shifted = number.checked_mul(&power_of_ten(self.shift.unwrap_or(0) as i64)?)?;
        Ok(self.write(&shifted.round(self.fraction_digits as i32)?.to_string()))
    }

    /// Shows no more digits than the type has `precision`.
    pub fn write_float(&self, number: f64, precision: usize) -> String {
        if self.scientific {
            let text = format!("{number:.0$e}", self.fraction_digits);
            let parts = text.split_once('e');
            return self.write_scientific(parts.and_then(|(a, b)| Some((a, b.parse().ok()?))));
        }
        let shifted = number * 10f64.powi(self.shift.unwrap_or(0) as i32);
        let whole_digits = format!("{:.0}", shifted.abs()).len();
        let digits = self
            .fraction_digits
            .min(precision.saturating_sub(whole_digits));
        self.write(&format!("{shifted:.digits$}").replace("inf", "Infinity"))
    }

    fn write_exact_scientific(&self, number: &Numeric) -> Result<String> {
        if !number.is_finite() {
            return Ok(self.write_scientific(None));
        }
        let text = number.abs().to_string();
        let point = text.find('.').unwrap_or(text.len()) as i64;
        let exponent = match text
            .find(|c| !matches!(c, '0' | '.'))
            .map(|first| first as i64)
        {
            Some(first) => point - first - i64::from(first < point),
            None => 0,
        };
        let mantissa =
            number.div_to_scale(&power_of_ten(exponent)?, self.fraction_digits as u32)?;
        Ok(self.write_scientific(Some((&mantissa.to_string(), exponent))))
    }

    fn write_scientific(&self, parts: Option<(&str, i64)>) -> String {
        match parts {
            Some((mantissa, exponent)) => {
                let space = if mantissa.starts_with('-') { "" } else { " " };
                format!("{space}{mantissa}e{exponent:+03}")
            }
            None => {
                let (whole, fraction) = (self.whole_digits, self.fraction_digits + 4);
                format!(" {}.{}", "#".repeat(whole), "#".repeat(fraction))
            }
        }
    }

    /// What each cell shows: a space for a leading blank, and nothing past the end.
    fn cells(&self, magnitude: &str) -> Vec<u8> {
        let (mut whole, mut fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
        if whole.len() > self.whole_digits {
            let overflow = [
                "#".repeat(self.whole_digits),
                "#".repeat(self.fraction_digits),
            ];
            return overflow.join(".").into_bytes();
        }
        let shows_point = !fraction.is_empty();
        if self.filled {
            let needed = fraction.trim_end_matches('0').len().max(self.kept_fraction);
            fraction = &fraction[..needed.min(fraction.len())];
        }
        if whole == "0" && !fraction.is_empty() && self.first_zero.is_none() {
            whole = "";
        }
        let blanks = self
            .first_zero
            .unwrap_or(usize::MAX)
            .min(self.whole_digits - whole.len());
        let point = if shows_point { "." } else { "" };
        let width = self.whole_digits - blanks;
        format!("{}{whole:0>width$}{point}{fraction}", " ".repeat(blanks)).into_bytes()
    }

    fn write(&self, number: &str) -> String {
        let magnitude = number.trim_start_matches('-');
        let negative = magnitude.len() < number.len();
        let space = if self.filled { "" } else { " " };
        let by_sign = |minus, plus| if negative { minus } else { plus };
        let (before, after) = match self.sign {
            SignStyle::Plain => (by_sign("-", space), ""),
            SignStyle::Leading => (by_sign("-", "+"), ""),
            SignStyle::Trailing => ("", by_sign("-", "+")),
            SignStyle::Brackets => (by_sign("<", space), by_sign(">", space)),
            SignStyle::Placed => ("", ""),
        };
        let mut cells = self.cells(magnitude);
        cells.truncate(
            self.items
                .iter()
                .filter(|item| **item == Item::Cell)
                .count(),
        );
        let first_shown = cells.iter().position(|&cell| cell != b' ');
        let mut output = String::new();
        let mut next = 0;
        for item in &self.items {
            match item {
                Item::Cell => {
                    if Some(next) == first_shown {
                        output += before;
                    }
                    match cells.get(next) {
                        Some(b' ') => output += space,
                        Some(&cell) => output.push(cell.into()),
                        None => {}
                    }
                    next += 1;
                    if next == cells.len() {
                        output += after;
                    }
                }
                Item::Group => {
                    let previous = next.checked_sub(1).and_then(|previous| cells.get(previous));
                    output += if matches!(previous, None | Some(b' ' | b'.')) {
                        space
                    } else {
                        ","
                    };
                }
                Item::Minus => output += by_sign("-", space),
                Item::Plus => output += by_sign(space, "+"),
                Item::Sign => output += by_sign("-", "+"),
                Item::Ordinal { .. } if negative || self.has_point || cells.contains(&b'#') => {}
                Item::Ordinal { upper } => output += &ordinal_suffix(magnitude, *upper),
                Item::Roman { upper } => {
                    let valid = number
                        .parse()
                        .ok()
                        .filter(|number| (1..4000).contains(number));
                    let numeral = valid.map_or_else(|| "#".repeat(ROMAN_WIDTH), roman);
                    let numeral = if *upper {
                        numeral
                    } else {
                        numeral.to_ascii_lowercase()
                    };
                    output += &format!("{numeral:>0$}", ROMAN_WIDTH * space.len());
                }
                Item::Text(text) => output += text,
            }
        }
        output
    }

    /// Each item of the template takes one character, and a digit counts only where a cell is.
    pub fn read(&self, text: &str) -> Result<Option<Numeric>> {
        if self.scientific
            || self
                .items
                .iter()
                .any(|item| matches!(item, Item::Roman { .. }))
        {
            return Err(Error::unsupported("\"EEEE\" or \"RN\" for input"));
        }
        if self.items.is_empty() {
            return Ok(None);
        }
        let mut input = text.chars().peekable();
        let mut digits = String::new();
        let mut negative = false;
        let is_data = |c: &char| c.is_ascii_digit() || matches!(c, '.' | ',' | '+' | '-');
        for item in &self.items {
            match item {
                Item::Cell => {
                    input.next_if_eq(&' ');
                    if digits.is_empty() {
                        let sign = input.next_if(|c| matches!(c, '+' | '-' | '<'));
                        negative |= sign.is_some_and(|sign| sign != '+');
                    }
                    let read_fraction = digits.split_once('.').map(|(_, fraction)| fraction.len());
                    match input.next() {
                        Some('.') if self.has_point && read_fraction.is_none() => digits.push('.'),
                        Some(digit @ '0'..='9') if read_fraction != Some(self.fraction_digits) => {
                            digits.push(digit);
                        }
                        other => negative |= other == Some('-') && self.sign != SignStyle::Plain,
                    }
                }
                Item::Group => _ = input.next_if_eq(&','),
                Item::Minus | Item::Plus | Item::Sign => {
                    negative |= input.next_if(|c| !c.is_ascii_digit()) == Some('-');
                }
                Item::Text(literal) => literal
                    .chars()
                    .for_each(|_| _ = input.next_if(|c| !is_data(c))),
                Item::Ordinal { .. } => (0..2).for_each(|_| _ = input.next_if(|c| !is_data(c))),
                Item::Roman { .. } => {}
            }
        }
        negative |= self.sign == SignStyle::Trailing && input.next() == Some('-');
        let number: Numeric = digits.parse()?;
        let number = match self.shift {
            Some(shift) => number.checked_mul(&power_of_ten(-(shift as i64))?)?,
            None => number,
        };
        Ok(Some(if negative { -number } else { number }))
    }
}

fn power_of_ten(exponent: i64) -> Result<Numeric> {
    format!("1e{exponent}").parse()
}
