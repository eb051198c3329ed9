//! The operators that lock and change rows.
//!
//! Each gives one row for each row that it changed, with its input's variables still offered, so
//! `RETURNING` is a `Project` above it. Expressions already have the type and modifier of the column
//! that they are stored in.

use std::sync::Arc;

use albireo_expr::{Expr, VarId};
use albireo_schema::Table;
use albireo_types::ColumnId;

use super::Plan;

/// A row that a `Scan` below has read. Once the row is locked, the executor sets `columns` again from
/// its newest version, so the operator itself offers them.
#[derive(Clone, Debug)]
pub struct Target {
    pub table: Arc<Table>,
    pub key: VarId,
    /// The variables that the binder gave the scan: one for each of the table's columns, in order. The
    /// optimizer never prunes or replaces these, but the scan need not read them all.
    pub columns: Vec<VarId>,
}

/// A row about to be stored.
#[derive(Clone, Debug)]
pub struct NewRow {
    /// One for each of the table's columns, in order. The operator defines them.
    pub vars: Vec<VarId>,
    /// The table's checks over `vars`, by name.
    pub checks: Vec<(String, Expr)>,
}

#[derive(Clone, Debug)]
pub struct Insert {
    pub table: Arc<Table>,
    pub input: Plan,
    /// One for each of the table's columns, over the input's variables, defaults included.
    pub values: Vec<Expr>,
    pub new: NewRow,
    pub on_conflict: Option<OnConflict>,
}

#[derive(Clone, Debug)]
pub struct OnConflict {
    /// Positions of unique indexes in the table's `indexes`.
    pub arbiters: Vec<usize>,
    /// `None` is DO NOTHING.
    pub update: Option<ConflictUpdate>,
}

/// The updated row is checked and offered through the insert's `new`.
#[derive(Clone, Debug)]
pub struct ConflictUpdate {
    /// The row that is in the way, and the row that was proposed. The insert defines both.
    pub existing: Vec<VarId>,
    pub excluded: Vec<VarId>,
    pub assignments: Vec<(ColumnId, Expr)>,
    pub condition: Option<Expr>,
}

#[derive(Clone, Debug)]
pub struct Update {
    pub input: Plan,
    pub target: Target,
    /// Evaluated after the row is locked.
    pub assignments: Vec<(ColumnId, Expr)>,
    pub new: NewRow,
}

#[derive(Clone, Debug)]
pub struct Delete {
    pub input: Plan,
    pub target: Target,
}

/// A locking clause. It stands above the `Sort` and below the `Limit` and the select list's `Project`.
#[derive(Clone, Debug)]
pub struct Lock {
    pub input: Plan,
    pub targets: Vec<LockTarget>,
}

#[derive(Clone, Debug)]
pub struct LockTarget {
    pub target: Target,
    pub strength: LockStrength,
    pub wait: LockWait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LockStrength {
    KeyShare,
    Share,
    NoKeyUpdate,
    Update,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockWait {
    Block,
    SkipLocked,
    NoWait,
}
