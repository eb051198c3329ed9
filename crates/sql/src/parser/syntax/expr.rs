//! Expressions.

use albireo_expr::{FrameExclusion, FrameUnits};
use albireo_types::EcoString;

use super::{Name, QualifiedName, Query, TypeName};
use crate::position::Position;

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
