//! The syntax tree that the binder reads. It holds only what PostgreSQL accepts and we implement, with
//! names folded to lower case and special forms such as `TRIM(... FROM ...)` turned into calls.

use std::fmt;

use albireo_expr::{FrameExclusion, FrameUnits};
use albireo_types::{EcoString, IntervalFields, Result, text};

use crate::plan::{JoinKind, LockStrength, LockWait};
use crate::position::{Position, bail, error};
use crate::statement::{Control, ExplainOptions};

#[derive(Debug)]
pub enum Statement {
    Query(Box<Query>),
    Explain(Box<Query>, ExplainOptions),
    Copy(Box<Copy>),
    Ddl(Box<Ddl>),
    Maintain {
        tables: Vec<(QualifiedName, Vec<Name>)>,
        vacuum: bool,
        analyze: bool,
    },
    Control(Control),
}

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

#[derive(Debug, PartialEq)]
pub struct Expr {
    pub kind: ExprKind,
    /// Of its operator if it has one, and otherwise of its first token.
    pub at: Position,
}

#[derive(Debug, PartialEq)]
pub enum ExprKind {
    Null,
    Bool(bool),
    Number {
        digits: EcoString,
        negative: bool,
    },
    String(EcoString),
    /// As written, so counted from 1.
    Parameter(usize),
    Default,
    Column(QualifiedName),
    /// `*` or `table.*`.
    Star(Option<QualifiedName>),
    Prefix(EcoString, Box<Expr>),
    Infix(Box<Expr>, EcoString, Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Not(Box<Expr>),
    Is {
        input: Box<Expr>,
        test: Test,
        negated: bool,
    },
    IsDistinct {
        operands: Box<[Expr; 2]>,
        negated: bool,
    },
    Between {
        operands: Box<[Expr; 3]>,
        negated: bool,
        symmetric: bool,
    },
    InList {
        input: Box<Expr>,
        items: Vec<Expr>,
        negated: bool,
    },
    /// `left op ANY (array)` or `left op ALL (array)`.
    QuantifiedArray(Box<Quantified<Expr>>),
    /// The same over a subquery, and `IN`.
    QuantifiedQuery(Box<Quantified<Query>>),
    Cast(Box<Expr>, Box<TypeName>),
    Collate(Box<Expr>, Box<QualifiedName>),
    Case(Box<Case>),
    Call(Box<Call>),
    Array(Vec<Expr>),
    Row(Vec<Expr>),
    Subscript(Box<Expr>, Vec<Subscript>),
    Subquery(Box<Query>),
    Exists(Box<Query>),
    ArrayQuery(Box<Query>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Null,
    True,
    False,
    Unknown,
}

#[derive(Debug, PartialEq)]
pub struct Quantified<Right> {
    pub left: Expr,
    pub symbol: EcoString,
    pub all: bool,
    pub right: Right,
}

#[derive(Debug, PartialEq)]
pub struct Case {
    pub operand: Option<Expr>,
    pub branches: Vec<(Expr, Expr)>,
    pub otherwise: Option<Expr>,
}

#[derive(Debug, PartialEq)]
pub enum Subscript {
    Index(Expr),
    Slice(Option<Expr>, Option<Expr>),
}

#[derive(Debug, PartialEq)]
pub struct Call {
    pub name: QualifiedName,
    pub arguments: Vec<Expr>,
    pub named_arguments: Vec<(Name, Expr)>,
    /// `count(*)`.
    pub star: bool,
    pub distinct: bool,
    pub order_by: Vec<SortItem>,
    /// The sort keys came from `WITHIN GROUP`.
    pub within_group: bool,
    pub filter: Option<Expr>,
    pub over: Option<Over>,
}

#[derive(Debug, PartialEq)]
pub enum Over {
    Named(Name),
    Inline(Box<Window>),
}

#[derive(Debug, PartialEq)]
pub struct Window {
    pub base: Option<Name>,
    pub partition_by: Vec<Expr>,
    pub order_by: Vec<SortItem>,
    pub frame: Option<Frame>,
}

#[derive(Debug, PartialEq)]
pub struct Frame {
    pub units: FrameUnits,
    pub start: FrameBound,
    pub end: FrameBound,
    pub exclusion: FrameExclusion,
}

/// No offset means `UNBOUNDED`.
#[derive(Debug, PartialEq)]
pub enum FrameBound {
    Preceding(Option<Expr>),
    CurrentRow,
    Following(Option<Expr>),
}

#[derive(Debug, PartialEq)]
pub struct SortItem {
    pub expr: Expr,
    pub descending: bool,
    pub nulls_first: bool,
}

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

#[derive(Debug)]
pub struct Copy {
    pub data: CopyData,
    pub options: Vec<Setting>,
}

#[derive(Debug)]
pub enum CopyData {
    IntoTable(QualifiedName, Vec<Name>),
    OfTable(QualifiedName, Vec<Name>),
    OfQuery(Box<Query>),
}

/// An option of a statement, a table or a sequence.
#[derive(Debug)]
pub struct Setting {
    pub name: Name,
    pub value: SettingValue,
}

#[derive(Debug)]
pub enum SettingValue {
    Absent,
    /// A word, a string or a number.
    Text(String),
    Star,
    Names(Vec<Name>),
    Type(TypeName),
}

/// Syntax whose text goes into the catalog.
#[derive(Debug)]
pub struct Stored<T> {
    pub syntax: T,
    pub text: String,
}

#[derive(Debug)]
pub enum Ddl {
    CreateSchema {
        name: Name,
        if_not_exists: bool,
    },
    CreateTable(CreateTable),
    CreateIndex(CreateIndex),
    CreateView {
        name: QualifiedName,
        columns: Vec<Name>,
        query: Stored<Query>,
        or_replace: bool,
    },
    CreateSequence {
        name: QualifiedName,
        options: Vec<Setting>,
        if_not_exists: bool,
    },
    AlterTable {
        name: QualifiedName,
        if_exists: bool,
        actions: Vec<AlterAction>,
    },
    Drop {
        kind: ObjectKind,
        names: Vec<QualifiedName>,
        if_exists: bool,
        cascade: bool,
    },
    Truncate {
        tables: Vec<QualifiedName>,
        restart_identity: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Schema,
    Table,
    Index,
    View,
    Sequence,
}

#[derive(Debug)]
pub struct CreateTable {
    pub name: QualifiedName,
    pub if_not_exists: bool,
    pub contents: TableContents,
    pub options: Vec<Setting>,
}

#[derive(Debug)]
pub enum TableContents {
    /// A column's checks and keys are among the constraints, in the order in which they were written.
    Defined {
        columns: Vec<Column>,
        constraints: Vec<Constraint>,
    },
    Query {
        names: Vec<Name>,
        query: Box<Query>,
        with_data: bool,
    },
}

#[derive(Debug)]
pub struct Column {
    pub name: Name,
    pub ty: TypeName,
    pub properties: Vec<(ColumnProperty, Position)>,
}

#[derive(Debug)]
pub enum ColumnProperty {
    NotNull(bool),
    Default(Stored<Expr>),
    Identity { always: bool, options: Vec<Setting> },
    Collate(QualifiedName),
}

#[derive(Debug)]
pub struct Constraint {
    pub name: Option<String>,
    pub kind: ConstraintKind,
    pub at: Position,
}

#[derive(Debug)]
pub enum ConstraintKind {
    Check(Stored<Expr>),
    Key {
        primary: bool,
        columns: Vec<Name>,
        nulls_distinct: bool,
        options: Vec<Setting>,
    },
}

#[derive(Debug)]
pub struct CreateIndex {
    pub name: Option<Name>,
    pub if_not_exists: bool,
    pub table: QualifiedName,
    pub method: Option<Name>,
    pub keys: Vec<SortItem>,
    pub unique: bool,
    pub nulls_distinct: bool,
    pub options: Vec<Setting>,
}

#[derive(Debug)]
pub enum AlterAction {
    AddColumn {
        column: Column,
        constraints: Vec<Constraint>,
        if_not_exists: bool,
    },
    AddConstraint(Constraint),
    DropConstraint {
        name: Name,
        if_exists: bool,
    },
    SetNotNull(Name, bool),
    SetDefault(Name, Option<Stored<Expr>>),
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

impl Expr {
    /// The position of its first token.
    pub fn start(&self) -> Position {
        let first: &Expr = match &self.kind {
            ExprKind::Infix(first, ..)
            | ExprKind::Is { input: first, .. }
            | ExprKind::InList { input: first, .. }
            | ExprKind::Cast(first, _)
            | ExprKind::Collate(first, _)
            | ExprKind::Not(first)
            | ExprKind::Subscript(first, _) => first,
            ExprKind::And(items) | ExprKind::Or(items) => &items[0],
            ExprKind::IsDistinct { operands, .. } => &operands[0],
            ExprKind::Between { operands, .. } => &operands[0],
            ExprKind::QuantifiedArray(quantified) => &quantified.left,
            ExprKind::QuantifiedQuery(quantified) => &quantified.left,
            _ => return self.at,
        };
        Position(first.start().0.min(self.at.0))
    }

    /// A call with nothing but positional arguments.
    pub fn call(name: &str, arguments: Vec<Expr>, at: Position) -> Self {
        let call = Call::new(QualifiedName::bare(name, at), arguments);
        Self {
            kind: ExprKind::Call(Box::new(call)),
            at,
        }
    }
}

impl Call {
    pub fn new(name: QualifiedName, arguments: Vec<Expr>) -> Self {
        Self {
            name,
            arguments,
            named_arguments: Vec::new(),
            star: false,
            distinct: false,
            order_by: Vec::new(),
            within_group: false,
            filter: None,
            over: None,
        }
    }

    /// The first clause that only an aggregate or window function may have.
    pub fn aggregate_clause(&self) -> Option<&'static str> {
        let clauses = [
            (self.star, "*"),
            (self.distinct, "DISTINCT"),
            (self.within_group, "WITHIN GROUP"),
            (!self.order_by.is_empty(), "ORDER BY"),
            (self.filter.is_some(), "FILTER"),
            (self.over.is_some(), "OVER"),
        ];
        clauses
            .into_iter()
            .find_map(|(present, clause)| present.then_some(clause))
    }

    /// Whether it is `keyword(a, ...)` and nothing more, as `COALESCE` and `ROLLUP` must be.
    pub fn is_plain(&self, keyword: &str) -> bool {
        self.name.unqualified() == Some(keyword)
            && !self.arguments.is_empty()
            && self.named_arguments.is_empty()
            && self.aggregate_clause().is_none()
    }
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

impl Setting {
    /// A name alone means true.
    pub fn boolean(&self) -> Result<bool> {
        let value = match &self.value {
            SettingValue::Absent => Some(true),
            SettingValue::Text(text) => text::parse_bool(text),
            _ => None,
        };
        let name = &self.name.text;
        value.ok_or_else(|| error!(SYNTAX_ERROR, "{name} requires a Boolean value"))
    }

    pub fn text(&self) -> Result<&str> {
        match &self.value {
            SettingValue::Text(text) => Ok(text),
            _ => bail!(SYNTAX_ERROR, "{} requires a parameter", self.name.text),
        }
    }
}
