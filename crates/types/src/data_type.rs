//! SQL types: their names, OIDs and modifiers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::datetime::IntervalFields;
use crate::{Error, Oid, Result, SqlState};

/// PostgreSQL adds the size of a length word to the modifiers of variable-length types.
const MODIFIER_OFFSET: i32 = 4;
const MAX_CHARACTERS: i64 = 10 * 1024 * 1024;
const MAX_NUMERIC_PRECISION: i64 = 1000;
const NUMERIC_SCALE_MASK: i32 = 0x7ff;
const MAX_SECOND_DIGITS: i64 = 6;
const FULL_INTERVAL_PRECISION: i32 = 0xffff;

struct Description {
    catalog_name: &'static str,
    sql_name: &'static str,
    oid: Oid,
    /// Zero if there is no such type.
    array_oid: Oid,
    array_name: &'static str,
    size: i16,
}

macro_rules! kinds {
    ($($kind:ident $constant:ident: $name:literal, $sql:literal, $oid:literal, $array:literal, $size:literal;)*) => {
        /// A type without its modifier and array flag. Catalogs store the position: add at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Kind {
            $($kind,)*
        }

        impl Kind {
            pub const ALL: &[Kind] = &[$(Kind::$kind,)*];

            const fn description(self) -> &'static Description {
                match self {
                    $(Kind::$kind => &Description {
                        catalog_name: $name,
                        sql_name: $sql,
                        oid: $oid,
                        array_oid: $array,
                        array_name: concat!("_", $name),
                        size: $size,
                    },)*
                }
            }
        }

        impl Type {
            $(pub const $constant: Type = Type::new(Kind::$kind);)*
        }
    };
}

kinds! {
    Unknown UNKNOWN: "unknown", "unknown", 705, 0, -2;
    Void VOID: "void", "void", 2278, 0, 4;
    Bool BOOL: "bool", "boolean", 16, 1000, 1;
    Int2 INT2: "int2", "smallint", 21, 1005, 2;
    Int4 INT4: "int4", "integer", 23, 1007, 4;
    Int8 INT8: "int8", "bigint", 20, 1016, 8;
    Float4 FLOAT4: "float4", "real", 700, 1021, 4;
    Float8 FLOAT8: "float8", "double precision", 701, 1022, 8;
    Numeric NUMERIC: "numeric", "numeric", 1700, 1231, -1;
    Text TEXT: "text", "text", 25, 1009, -1;
    Varchar VARCHAR: "varchar", "character varying", 1043, 1015, -1;
    Bpchar BPCHAR: "bpchar", "character", 1042, 1014, -1;
    Name NAME: "name", "name", 19, 1003, 64;
    Char CHAR: "char", "\"char\"", 18, 1002, 1;
    Oid OID: "oid", "oid", 26, 1028, 4;
    RegClass REGCLASS: "regclass", "regclass", 2205, 2210, 4;
    RegType REGTYPE: "regtype", "regtype", 2206, 2211, 4;
    RegNamespace REGNAMESPACE: "regnamespace", "regnamespace", 4089, 4090, 4;
    Bytea BYTEA: "bytea", "bytea", 17, 1001, -1;
    Date DATE: "date", "date", 1082, 1182, 4;
    Timestamp TIMESTAMP: "timestamp", "timestamp without time zone", 1114, 1115, 8;
    TimestampTz TIMESTAMPTZ: "timestamptz", "timestamp with time zone", 1184, 1185, 8;
    Interval INTERVAL: "interval", "interval", 1186, 1187, 16;
    Record RECORD: "record", "record", 2249, 2287, -1;
}

impl Kind {
    pub const fn is_integer(self) -> bool {
        matches!(self, Kind::Int2 | Kind::Int4 | Kind::Int8)
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Kind::Float4 | Kind::Float8)
    }

    pub const fn is_number(self) -> bool {
        self.is_integer() || self.is_float() || matches!(self, Kind::Numeric)
    }

    pub const fn is_string(self) -> bool {
        matches!(self, Kind::Text | Kind::Varchar | Kind::Bpchar | Kind::Name)
    }

    /// `oid` and its aliases.
    pub const fn is_oid(self) -> bool {
        matches!(
            self,
            Kind::Oid | Kind::RegClass | Kind::RegType | Kind::RegNamespace
        )
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Type {
    pub kind: Kind,
    pub array: bool,
    /// PostgreSQL's typmod, of the element in an array; -1 for none.
    pub modifier: i32,
}

impl Type {
    pub const fn new(kind: Kind) -> Self {
        Self {
            kind,
            array: false,
            modifier: -1,
        }
    }

    pub const fn oid(self) -> Oid {
        let description = self.kind.description();
        if self.array {
            description.array_oid
        } else {
            description.oid
        }
    }

    /// Every type, arrays included.
    pub fn all() -> impl Iterator<Item = Type> {
        Kind::ALL
            .iter()
            .flat_map(|&kind| [Type::new(kind), Type::new(kind).array_of()])
            .filter(|candidate| candidate.oid() != 0)
    }

    pub fn from_oid(oid: Oid) -> Option<Self> {
        Self::all().find(|candidate| candidate.oid() == oid)
    }

    /// Looks up a name as `pg_type` spells it, such as `int4` or `_text`.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::all().find(|candidate| candidate.catalog_name() == name)
    }

    pub const fn catalog_name(self) -> &'static str {
        let description = self.kind.description();
        if self.array {
            description.array_name
        } else {
            description.catalog_name
        }
    }

    /// `pg_type.typlen`: the width in bytes, or negative if it varies.
    pub const fn size(self) -> i16 {
        if self.array {
            -1
        } else {
            self.kind.description().size
        }
    }

    pub const fn array_of(self) -> Self {
        Self {
            array: true,
            ..self
        }
    }

    /// The element type of an array, with its modifier; any other type itself.
    pub const fn element(self) -> Self {
        Self {
            array: false,
            ..self
        }
    }

    pub const fn unmodified(self) -> Self {
        Self {
            modifier: -1,
            ..self
        }
    }

    /// Whether this is `kind`, and not an array of it.
    pub fn is(self, kind: Kind) -> bool {
        self.kind == kind && !self.array
    }

    /// Applies what stands in parentheses after the type's name.
    pub fn with_modifiers(self, modifiers: &[i64]) -> Result<Self> {
        let modifier = match (self.kind, modifiers) {
            (_, []) => -1,
            (Kind::Varchar, &[length]) => length_modifier("varchar", length)?,
            (Kind::Bpchar, &[length]) => length_modifier("char", length)?,
            (Kind::Numeric, &[precision]) => numeric_modifier(precision, 0)?,
            (Kind::Numeric, &[precision, scale]) => numeric_modifier(precision, scale)?,
            (Kind::Numeric, _) => return Err(invalid_modifier("invalid NUMERIC type modifier")),
            (Kind::Timestamp | Kind::TimestampTz, &[digits]) => second_digits("TIMESTAMP", digits)?,
            (Kind::Interval, &[digits]) => {
                return self.with_interval_fields(IntervalFields::ALL, Some(digits));
            }
            (
                Kind::Varchar | Kind::Bpchar | Kind::Timestamp | Kind::TimestampTz | Kind::Interval,
                _,
            ) => return Err(invalid_modifier("invalid type modifier")),
            _ => {
                let name = self.element().catalog_name();
                let message = format!("type modifier is not allowed for type \"{name}\"");
                return Err(Error::new(SqlState::SYNTAX_ERROR, message));
            }
        };
        Ok(Self { modifier, ..self })
    }

    /// `interval day to second(3)` and the like. Parsing `'90'` as such a type reads the last field.
    pub fn with_interval_fields(self, fields: IntervalFields, digits: Option<i64>) -> Result<Self> {
        let modifier = match digits {
            None if fields == IntervalFields::ALL => -1,
            None => fields.mask() << 16 | FULL_INTERVAL_PRECISION,
            Some(digits) => fields.mask() << 16 | second_digits("INTERVAL", digits)?,
        };
        Ok(Self { modifier, ..self })
    }

    /// The declared precision and scale of a `numeric`. The scale may be negative.
    pub const fn precision_scale(self) -> Option<(i32, i32)> {
        if !matches!(self.kind, Kind::Numeric) || self.modifier < MODIFIER_OFFSET {
            return None;
        }
        let packed = self.modifier - MODIFIER_OFFSET;
        let scale = ((packed & NUMERIC_SCALE_MASK) ^ 1024) - 1024;
        Some((packed >> 16, scale))
    }

    /// The declared length, in characters, of a `varchar` or `char`.
    pub const fn max_length(self) -> Option<usize> {
        if matches!(self.kind, Kind::Varchar | Kind::Bpchar) && self.modifier >= MODIFIER_OFFSET {
            Some((self.modifier - MODIFIER_OFFSET) as usize)
        } else {
            None
        }
    }

    /// The declared digits after the seconds of a timestamp or interval.
    pub fn second_digits(self) -> Option<u32> {
        let digits = match self.kind {
            Kind::Timestamp | Kind::TimestampTz => self.modifier,
            Kind::Interval => self.modifier & FULL_INTERVAL_PRECISION,
            _ => return None,
        };
        (0..=MAX_SECOND_DIGITS as i32)
            .contains(&digits)
            .then_some(digits as u32)
    }

    pub fn interval_fields(self) -> IntervalFields {
        if self.kind == Kind::Interval && self.modifier >= 0 {
            IntervalFields::from_mask(self.modifier >> 16)
        } else {
            IntervalFields::ALL
        }
    }
}

fn invalid_modifier(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn length_modifier(name: &str, length: i64) -> Result<i32> {
    match length {
        ..1 => Err(invalid_modifier(format!(
            "length for type {name} must be at least 1"
        ))),
        1..=MAX_CHARACTERS => Ok(length as i32 + MODIFIER_OFFSET),
        _ => Err(invalid_modifier(format!(
            "length for type {name} cannot exceed {MAX_CHARACTERS}"
        ))),
    }
}

fn numeric_modifier(precision: i64, scale: i64) -> Result<i32> {
    const MAX: i64 = MAX_NUMERIC_PRECISION;
    if !(1..=MAX).contains(&precision) {
        return Err(invalid_modifier(format!(
            "NUMERIC precision {precision} must be between 1 and {MAX}"
        )));
    }
    if !(-MAX..=MAX).contains(&scale) {
        return Err(invalid_modifier(format!(
            "NUMERIC scale {scale} must be between -{MAX} and {MAX}"
        )));
    }
    Ok(((precision as i32) << 16 | (scale as i32 & NUMERIC_SCALE_MASK)) + MODIFIER_OFFSET)
}

fn second_digits(name: &str, digits: i64) -> Result<i32> {
    if digits < 0 {
        return Err(invalid_modifier(format!(
            "{name}({digits}) precision must not be negative"
        )));
    }
    Ok(digits.min(MAX_SECOND_DIGITS) as i32)
}

impl From<Kind> for Type {
    fn from(kind: Kind) -> Self {
        Self::new(kind)
    }
}

/// As PostgreSQL's `format_type`.
impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.kind.description().sql_name;
        if let Some((precision, scale)) = self.precision_scale() {
            write!(formatter, "{name}({precision},{scale})")?;
        } else if let Some(length) = self.max_length() {
            write!(formatter, "{name}({length})")?;
        } else if self.kind == Kind::Interval {
            write!(formatter, "{name}{}", self.interval_fields().suffix())?;
            if let Some(digits) = self.second_digits() {
                write!(formatter, "({digits})")?;
            }
        } else if let (Some(digits), Some((head, zone))) =
            (self.second_digits(), name.split_once(' '))
        {
            write!(formatter, "{head}({digits}) {zone}")?;
        } else {
            formatter.write_str(name)?;
        }
        formatter.write_str(if self.array { "[]" } else { "" })
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
