//! The forms that a setting's value can take.

use std::time::Duration;

use albireo_types::{Error, Result, SqlState, text};
use itertools::Itertools;

/// Units of time, largest first, in milliseconds.
const TIME_UNITS: [(&str, u64); 5] = [
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("min", 60_000),
    ("s", 1000),
    ("ms", 1),
];

/// A value given for a setting.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

impl Input<'_> {
    pub fn invalid(self) -> Error {
        Error::new(
            SqlState::INVALID_PARAMETER_VALUE,
            format!(
                "invalid value for parameter \"{}\": \"{}\"",
                self.name, self.text
            ),
        )
    }

    pub fn unsupported(self) -> Error {
        Error::unsupported(format!("{} = \"{}\"", self.name, self.text))
    }

    pub fn boolean(self) -> Result<bool> {
        text::parse_bool(self.text).ok_or_else(|| {
            Error::new(
                SqlState::INVALID_PARAMETER_VALUE,
                format!("parameter \"{}\" requires a Boolean value", self.name),
            )
        })
    }

    pub fn choose<T: Copy>(self, choices: &[(&str, T)], target: &mut T) -> Result<String> {
        let chosen = choices
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(self.text));
        let (name, value) = chosen.ok_or_else(|| {
            let names = choices.iter().map(|(name, _)| name).join(", ");
            self.invalid()
                .with_hint(format!("Available values: {names}."))
        })?;
        *target = *value;
        Ok((*name).to_owned())
    }

    /// Milliseconds, unless a unit follows. Zero means no limit.
    pub fn timeout(self, target: &mut Option<Duration>) -> Result<String> {
        let text = self.text.trim();
        let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
        let scale = match &text[number.len()..] {
            "" => Some(1.0),
            "us" => Some(0.001),
            unit => {
                let known = TIME_UNITS.iter().find(|(name, _)| *name == unit);
                known.map(|(_, millis)| *millis as f64)
            }
        };
        let millis = number.trim().parse::<f64>().ok().zip(scale);
        let millis = millis.map(|(number, scale)| (number * scale).round());
        let millis = millis.filter(|millis| (0.0..=i32::MAX.into()).contains(millis));
        let millis = millis.ok_or_else(|| self.invalid())? as u64;
        *target = (millis > 0).then(|| Duration::from_millis(millis));
        let mut units = TIME_UNITS.iter();
        Ok(
            match units.find(|(_, unit)| millis > 0 && millis.is_multiple_of(*unit)) {
                Some((name, unit)) => format!("{}{name}", millis / unit),
                None => "0".to_owned(),
            },
        )
    }

    /// Names between commas. One in double quotes keeps its letter case.
    pub fn names(self) -> Result<Vec<String>> {
        let mut names = vec![String::new()];
        let mut quoted = false;
        let mut letters = self.text.chars().peekable();
        while let (Some(letter), Some(name)) = (letters.next(), names.last_mut()) {
            match letter {
                '"' if quoted && letters.next_if_eq(&'"').is_some() => name.push('"'),
                '"' => quoted = !quoted,
                _ if quoted => name.push(letter),
                ',' => names.push(String::new()),
                _ if letter.is_whitespace() => {}
                _ => name.push(letter.to_ascii_lowercase()),
            }
        }
        names.retain(|name| !name.is_empty());
        if quoted {
            Err(self.invalid())
        } else {
            Ok(names)
        }
    }
}

pub(super) fn on_or_off(value: bool) -> &'static str {
    if value { "on" } else { "off" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn input(text: &str) -> Input<'_> {
        Input { name: "test", text }
    }

    #[test]
    fn timeouts_are_shown_in_their_largest_unit() {
        for (given, shown) in [
            ("0", "0"),
            ("1500", "1500ms"),
            ("1.5 min", "90s"),
            ("24h", "1d"),
        ] {
            assert_eq!(input(given).timeout(&mut None).unwrap(), shown);
        }
        for bad in ["", "-1", "5 years", "NaN", "1e30", "s"] {
            assert!(input(bad).timeout(&mut None).is_err(), "{bad}");
        }
    }

    #[test]
    fn names_follow_identifier_rules() {
        let names = input(r#" "$user", Sales ,"A,""b""#).names().unwrap();
        assert_eq!(names, ["$user", "sales", "A,\"b"]);
        assert!(input("\"open").names().is_err());
    }
}
