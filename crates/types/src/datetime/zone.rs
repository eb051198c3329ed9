//! Time zones: the IANA database as jiff bundles it, POSIX rules, and fixed offsets.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use ecow::{EcoString, eco_format};
use jiff::tz::{self, AmbiguousOffset, TimeZoneDatabase};

use super::{DAYS_PER_ERA, MICROS_PER_DAY, MICROS_PER_SECOND, Timestamp};
use crate::text::{parse_digits, split_sign};
use crate::{Error, Result, SqlState};

/// Never the machine's own copy, so that all nodes agree.
static DATABASE: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);

const MAX_OFFSET_SECONDS: i32 = 168 * 3600 - 1;
const MAX_NAME_BYTES: usize = 255;
/// What a POSIX zone with daylight saving and no rule follows.
const DEFAULT_POSIX_RULE: &str = ",M3.2.0,M11.1.0";

/// Minutes east of Greenwich, and the abbreviations that mean it in PostgreSQL's default set.
const ABBREVIATIONS: &[(i32, &str)] = &[
    (-600, "hst"),
    (-540, "akst"),
    (-480, "pst akdt"),
    (-420, "mst pdt"),
    (-360, "cst mdt"),
    (-300, "est cdt cot pet"),
    (-240, "ast edt bot"),
    (-210, "nst"),
    (-180, "adt brt art uyt"),
    (-150, "ndt"),
    (-120, "brst"),
    (0, "utc gmt ut uct z zulu wet"),
    (60, "cet met mez bst wat wetdst"),
    (120, "cest mest mesz cetdst metdst eet ist sast"),
    (180, "eest eetdst eat idt msk"),
    (210, "irt"),
    (240, "msd"),
    (270, "aft"),
    (300, "pkt"),
    (345, "npt"),
    (420, "ict"),
    (480, "awst hkt sgt pht myt cct"),
    (540, "jst kst"),
    (570, "acst"),
    (600, "aest"),
    (630, "acdt"),
    (660, "aedt"),
    (720, "nzst nzt"),
    (780, "nzdt"),
];

/// Equal when the names are.
#[derive(Clone)]
pub struct TimeZone {
    name: EcoString,
    rules: Rules,
}

#[derive(Clone)]
enum Rules {
    Fixed { seconds_east: i32 },
    Changing(tz::TimeZone),
}

impl TimeZone {
    pub const UTC: Self = Self {
        name: EcoString::inline("UTC"),
        rules: Rules::Fixed { seconds_east: 0 },
    };

    /// Reads the `TimeZone` setting: hours east of Greenwich, a zone's name, or a POSIX rule (in
    /// which `UTC+5` and `+05:00` lie to the west).
    pub fn parse(name: &str) -> Result<Self> {
        match name.parse::<f64>() {
            Ok(hours) if hours.is_finite() => Self::fixed((hours * 3600.0) as i32),
            _ => Self::from_name(name).ok_or_else(|| not_recognized(name)),
        }
    }

    /// Reads the operand of `AT TIME ZONE`: an abbreviation, a zone's name, or a POSIX rule.
    pub fn parse_with_abbreviations(name: &str) -> Result<Self> {
        Self::from_abbreviation(name)
            .or_else(|| Self::from_name(name))
            .ok_or_else(|| not_recognized(name))
    }

    pub fn fixed(seconds_east: i32) -> Result<Self> {
        if seconds_east.unsigned_abs() > MAX_OFFSET_SECONDS.unsigned_abs() {
            let message = "UTC timezone offset is out of range";
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        }
        let mut text = Vec::new();
        crate::text::write_offset(seconds_east, &mut text);
        let offset = String::from_utf8_lossy(&text);
        let posix_sign = if seconds_east < 0 { '+' } else { '-' };
        Ok(Self {
            name: eco_format!("<{offset}>{posix_sign}{}", &offset[1..]),
            rules: Rules::Fixed { seconds_east },
        })
    }

    pub(crate) fn from_abbreviation(name: &str) -> Option<Self> {
        let (minutes, _) = ABBREVIATIONS.iter().find(|(_, names)| {
            names
                .split(' ')
                .any(|known| known.eq_ignore_ascii_case(name))
        })?;
        Some(Self {
            name: EcoString::from(name).to_ascii_uppercase(),
            rules: Rules::Fixed {
                seconds_east: minutes * 60,
            },
        })
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        if name.eq_ignore_ascii_case("UTC") {
            return Some(Self::UTC);
        }
        if name.len() > MAX_NAME_BYTES {
            return None;
        }
        if let Ok(zone) = DATABASE.get(name) {
            return Some(Self {
                name: zone.iana_name()?.into(),
                rules: Rules::Changing(zone),
            });
        }
        let name = EcoString::from(name).to_ascii_uppercase();
        let rules = match split_posix(&name).and_then(|(_, offset)| posix_offset(offset)) {
            Some(seconds_east) => Rules::Fixed { seconds_east },
            None => Rules::Changing(
                tz::TimeZone::posix(&name)
                    .or_else(|_| tz::TimeZone::posix(&format!("{name}{DEFAULT_POSIX_RULE}")))
                    .ok()?,
            ),
        };
        Some(Self { name, rules })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether its clocks are known to show UTC at all times.
    #[inline]
    pub fn is_utc(&self) -> bool {
        matches!(self.rules, Rules::Fixed { seconds_east: 0 })
    }

    /// Seconds east of Greenwich at an instant.
    #[inline]
    pub fn offset_at(&self, instant: Timestamp) -> i32 {
        match &self.rules {
            Rules::Fixed { seconds_east } => *seconds_east,
            Rules::Changing(zone) => zone.to_offset(to_jiff(instant)).seconds(),
        }
    }

    /// Seconds east of Greenwich when the wall clock shows `local`. A skipped time is read with the
    /// offset before the jump, and a repeated one with the offset after it.
    #[inline]
    pub fn offset_of_local(&self, local: Timestamp) -> i32 {
        let zone = match &self.rules {
            Rules::Fixed { seconds_east } => return *seconds_east,
            Rules::Changing(zone) => zone,
        };
        let wall_clock = tz::Offset::UTC.to_datetime(to_jiff(local));
        match zone.to_ambiguous_timestamp(wall_clock).offset() {
            AmbiguousOffset::Unambiguous { offset } => offset.seconds(),
            AmbiguousOffset::Gap { before, .. } => before.seconds(),
            AmbiguousOffset::Fold { after, .. } => after.seconds(),
        }
    }

    pub fn abbreviation_at(&self, instant: Timestamp) -> String {
        match &self.rules {
            Rules::Fixed { .. } => split_posix(&self.name)
                .map_or(self.name(), |(name, _)| name)
                .into(),
            Rules::Changing(zone) => zone.to_offset_info(to_jiff(instant)).abbreviation().into(),
        }
    }

    /// The offset that this zone means by an abbreviation which it uses around `local`.
    pub(crate) fn own_abbreviation(&self, name: &str, local: Timestamp) -> Option<i32> {
        const HALF_A_YEAR: i64 = 182 * MICROS_PER_DAY;
        [0, -HALF_A_YEAR, HALF_A_YEAR]
            .map(|shift| Timestamp(local.0.saturating_add(shift)))
            .into_iter()
            .find(|&instant| self.abbreviation_at(instant).eq_ignore_ascii_case(name))
            .map(|instant| self.offset_at(instant))
    }

    /// What the wall clock shows at an instant.
    #[inline]
    pub fn to_local(&self, instant: Timestamp) -> Result<Timestamp> {
        shift(instant, self.offset_at(instant))
    }

    /// The instant at which the wall clock shows `local`.
    #[inline]
    pub fn from_local(&self, local: Timestamp) -> Result<Timestamp> {
        shift(local, -self.offset_of_local(local))
    }
}

#[inline]
fn shift(timestamp: Timestamp, seconds: i32) -> Result<Timestamp> {
    if seconds == 0 || !timestamp.is_finite() {
        return Ok(timestamp);
    }
    Timestamp::checked(
        timestamp
            .0
            .saturating_add(i64::from(seconds) * MICROS_PER_SECOND),
    )
}

/// jiff ends with the year 9999. Later times move back by whole eras, in which the rules repeat.
fn to_jiff(timestamp: Timestamp) -> jiff::Timestamp {
    const ERA: i64 = DAYS_PER_ERA * MICROS_PER_DAY;
    let micros = if timestamp.0 >= 2 * ERA {
        ERA + timestamp.0 % ERA
    } else {
        timestamp.0
    };
    let seconds =
        micros.div_euclid(MICROS_PER_SECOND) - Timestamp::UNIX_EPOCH.0 / MICROS_PER_SECOND;
    jiff::Timestamp::from_second(seconds.max(-15 * (ERA / MICROS_PER_SECOND))).unwrap_or_default()
}

/// The abbreviation of `EST5` or `<+03>-3`, and what follows it.
fn split_posix(rule: &str) -> Option<(&str, &str)> {
    match rule.strip_prefix('<') {
        Some(quoted) => quoted.split_once('>'),
        None => Some(rule.split_at(rule.find(|c: char| !c.is_ascii_alphabetic())?)),
    }
}

fn posix_offset(text: &str) -> Option<i32> {
    let (east, text) = split_sign(text);
    let mut parts = text.split(':');
    let mut seconds = 0;
    for (part, (unit, limit)) in [(3600, 168), (60, 60), (1, 60)]
        .into_iter()
        .map_while(|field| Some((parts.next()?, field)))
    {
        seconds += parse_digits::<i32>(part).filter(|&amount| amount < limit)? * unit;
    }
    parts
        .next()
        .is_none()
        .then_some(if east { seconds } else { -seconds })
}

fn not_recognized(name: &str) -> Error {
    let message = format!("time zone \"{name}\" not recognized");
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

impl Default for TimeZone {
    fn default() -> Self {
        Self::UTC
    }
}

impl PartialEq for TimeZone {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for TimeZone {}

impl Hash for TimeZone {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for TimeZone {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}
