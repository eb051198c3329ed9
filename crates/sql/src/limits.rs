//! Bounds on one statement. They keep every later pass within its stack, and its time linear.

use albireo_types::{Error, SqlState};

/// Levels of a syntax tree or plan. An expression takes one.
pub(crate) const MAX_DEPTH: usize = 4000;
/// The levels that a subquery, a view, a join or a `WITH` item takes.
pub(crate) const QUERY_DEPTH: usize = 4;
pub(crate) const MAX_PARENTHESES: usize = 1000;
/// Operators in one unbroken chain. Only `AND` and `OR`, which become lists, can come near it.
pub(crate) const MAX_CHAIN: usize = 400_000;
pub(crate) const MAX_SET_OPERATIONS: usize = 10_000;
pub(crate) const MAX_TOKENS: usize = 10_000_000;

// The rest are PostgreSQL's.
pub(crate) const MAX_NAME_BYTES: usize = 63;
pub(crate) const MAX_PARAMETERS: usize = 65_535;
pub(crate) const MAX_TARGETS: usize = 1664;
pub(crate) const MAX_COLUMNS: usize = 1600;
pub(crate) const MAX_INDEX_KEYS: usize = 32;
pub(crate) const MAX_ARGUMENTS: usize = 100;
pub(crate) const MAX_GROUPING_SETS: usize = 4096;

#[cold]
pub(crate) fn too_deep() -> Error {
    Error::new(
        SqlState::STATEMENT_TOO_COMPLEX,
        "statement is nested too deeply",
    )
    .with_hint("Use fewer levels of parentheses, operators, subqueries, joins or views.")
}
