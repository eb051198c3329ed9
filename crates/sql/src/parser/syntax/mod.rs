//! The syntax tree that the binder reads. It holds only what PostgreSQL accepts and we implement, with
//! names folded to lower case and special forms such as `TRIM(... FROM ...)` turned into calls.

mod expr;
mod query;
mod statement;

use std::fmt;

use albireo_types::IntervalFields;

pub use expr::*;
pub use query::*;
pub use statement::*;

use crate::position::Position;

#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    pub text: String,
    pub at: Position,
}

/// One or more names with dots between them.
#[derive(Clone, Debug, PartialEq)]
pub struct QualifiedName {
    pub qualifiers: Vec<String>,
    pub name: String,
    pub at: Position,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TypeName {
    /// SQL's own spellings are already those of `pg_type`.
    pub name: QualifiedName,
    pub modifiers: Vec<i64>,
    pub interval_fields: Option<IntervalFields>,
    pub array: bool,
}

impl QualifiedName {
    pub fn bare(name: impl Into<String>, at: Position) -> Self {
        Self {
            qualifiers: Vec::new(),
            name: name.into(),
            at,
        }
    }

    pub fn from_parts(mut parts: Vec<String>, at: Position) -> Option<Self> {
        let name = parts.pop()?;
        Some(Self {
            qualifiers: parts,
            name,
            at,
        })
    }

    pub fn unqualified(&self) -> Option<&str> {
        self.qualifiers.is_empty().then_some(&self.name)
    }

    pub fn parts(&self) -> impl Iterator<Item = &String> {
        self.qualifiers.iter().chain([&self.name])
    }
}

impl fmt::Display for QualifiedName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&itertools::join(self.parts(), "."))
    }
}
