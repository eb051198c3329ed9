//! Queries, and the statements that change rows.

use super::{Expr, Name, QualifiedName, SortItem, Window};
use crate::plan::{JoinKind, LockStrength, LockWait};

#[derive(Debug, PartialEq)]
pub struct Query {
    pub with: Option<With>,
    pub body: Body,
    pub order_by: Vec<SortItem>,
    pub limit: Option<Expr>,
    pub offset: Option<Expr>,
    pub with_ties: bool,
    pub locks: Vec<Locking>,
}

#[derive(Debug, PartialEq)]
pub enum Body {
    Select(Box<Select>),
    Values(Vec<Vec<Expr>>),
    /// Only a `UNION` has more than two inputs.
    Set {
        operator: SetOperator,
        all: bool,
        inputs: Vec<Query>,
    },
    Insert(Box<Insert>),
    Update(Box<Update>),
    Delete(Box<Delete>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetOperator {
    Union,
    Intersect,
    Except,
}

#[derive(Debug, PartialEq)]
pub struct With {
    pub recursive: bool,
    pub items: Vec<Cte>,
}

#[derive(Debug, PartialEq)]
pub struct Cte {
    pub alias: Alias,
    pub materialized: bool,
    pub query: Query,
}

#[derive(Debug, PartialEq)]
pub struct Alias {
    pub name: Name,
    pub columns: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Locking {
    pub strength: LockStrength,
    pub wait: LockWait,
    /// None means every table.
    pub tables: Vec<Name>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Select {
    pub distinct: bool,
    pub distinct_on: Vec<Expr>,
    pub targets: Vec<Target>,
    pub from: Vec<FromItem>,
    pub filter: Option<Expr>,
    pub group_by: Vec<Grouping>,
    /// `GROUP BY DISTINCT`.
    pub distinct_sets: bool,
    pub having: Option<Expr>,
    pub windows: Vec<(Name, Window)>,
}

#[derive(Debug, PartialEq)]
pub struct Target {
    pub expr: Expr,
    pub label: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Grouping {
    /// One expression, or several or none in parentheses.
    Keys(Vec<Expr>),
    Rollup(Vec<Vec<Expr>>),
    Cube(Vec<Vec<Expr>>),
    Sets(Vec<Grouping>),
}

#[derive(Debug, PartialEq)]
pub struct FromItem {
    pub source: Source,
    pub alias: Option<Alias>,
}

#[derive(Debug, PartialEq)]
pub enum Source {
    Relation(QualifiedName),
    Subquery { query: Box<Query>, lateral: bool },
    Function { call: Box<Expr>, ordinality: bool },
    Join(Box<Join>),
}

#[derive(Debug, PartialEq)]
pub struct Join {
    pub kind: JoinKind,
    pub left: FromItem,
    pub right: FromItem,
    pub condition: JoinCondition,
}

#[derive(Debug, PartialEq)]
pub enum JoinCondition {
    Cross,
    On(Expr),
    Using {
        columns: Vec<Name>,
        alias: Option<Name>,
    },
    Natural,
}

/// The table that a statement changes.
#[derive(Debug, PartialEq)]
pub struct TargetTable {
    pub name: QualifiedName,
    pub alias: Option<Name>,
}

#[derive(Debug, PartialEq)]
pub struct Insert {
    pub table: TargetTable,
    pub columns: Vec<Name>,
    pub overriding: Option<Overriding>,
    /// `None` is `DEFAULT VALUES`.
    pub source: Option<Query>,
    pub on_conflict: Option<OnConflict>,
    pub returning: Option<Vec<Target>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overriding {
    System,
    User,
}

#[derive(Debug, PartialEq)]
pub struct OnConflict {
    pub arbiter: Option<Arbiter>,
    /// With its `WHERE`. `None` is `DO NOTHING`.
    pub update: Option<(Vec<Assignment>, Option<Expr>)>,
}

#[derive(Debug, PartialEq)]
pub enum Arbiter {
    Columns {
        columns: Vec<Name>,
        predicate: Option<Expr>,
    },
    Constraint(Name),
}

#[derive(Debug, PartialEq)]
pub enum Assignment {
    Column(Name, Expr),
    Columns(Vec<Name>, Expr),
}

#[derive(Debug, PartialEq)]
pub struct Update {
    pub table: TargetTable,
    pub assignments: Vec<Assignment>,
    pub from: Vec<FromItem>,
    pub filter: Option<Expr>,
    pub returning: Option<Vec<Target>>,
}

#[derive(Debug, PartialEq)]
pub struct Delete {
    pub table: TargetTable,
    pub using: Vec<FromItem>,
    pub filter: Option<Expr>,
    pub returning: Option<Vec<Target>>,
}

impl Query {
    pub fn new(body: Body) -> Self {
        Self {
            with: None,
            body,
            order_by: Vec::new(),
            limit: None,
            offset: None,
            with_ties: false,
            locks: Vec::new(),
        }
    }

    /// `SELECT targets FROM table`.
    pub fn select_from(table: QualifiedName, targets: Vec<Expr>) -> Self {
        let targets = targets.into_iter().map(|expr| Target { expr, label: None });
        Self::new(Body::Select(Box::new(Select {
            targets: targets.collect(),
            from: vec![FromItem {
                source: Source::Relation(table),
                alias: None,
            }],
            ..Select::default()
        })))
    }

    /// Whether it sorts, limits or locks its body's rows.
    pub fn has_trailing_clauses(&self) -> bool {
        !self.order_by.is_empty()
            || self.limit.is_some()
            || self.offset.is_some()
            || !self.locks.is_empty()
    }

    pub fn modifies(&self) -> bool {
        matches!(
            self.body,
            Body::Insert(_) | Body::Update(_) | Body::Delete(_)
        )
    }
}

impl SetOperator {
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Union => "UNION",
            Self::Intersect => "INTERSECT",
            Self::Except => "EXCEPT",
        }
    }
}
