//! The typed expression tree that the binder builds and both executors evaluate.

use std::cmp::Ordering;

use albireo_types::key::KeyOrder;
use albireo_types::{Type, Value};
use serde::{Deserialize, Serialize};

use crate::{Aggregate, Function};

/// A value that an operator of a plan defines. Ids are dense and unique within one query, so the row
/// executor keeps each in its own slot, and moving an expression never renumbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VarId(pub u32);

/// A position in the query's list of subqueries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SubqueryId(pub u32);

/// Equality is structural, and tells `1.0` from `1.00`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Expr {
    Const(Constant),
    Var(VarId, Type),
    /// `$1` is parameter 0.
    Param(usize, Type),
    /// A function or operator whose arguments already have its declared types.
    Call(&'static Function, Vec<Expr>, Type),
    Cast {
        input: Box<Expr>,
        to: Type,
        /// An explicit cast cuts a string that is too long; the others fail.
        explicit: bool,
    },
    /// Compares by `Value`'s order. Both sides give the same variant of `Value`.
    Compare(CompareOp, Box<Expr>, Box<Expr>),
    /// `IS NOT DISTINCT FROM`.
    Same(Box<Expr>, Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Not(Box<Expr>),
    IsNull(Box<Expr>),
    /// With an operand, each branch's first expression is compared with it; without, it is a condition.
    Case {
        operand: Option<Box<Expr>>,
        branches: Vec<(Expr, Expr)>,
        otherwise: Box<Expr>,
        ty: Type,
    },
    Coalesce(Vec<Expr>, Type),
    /// `input IN (items)`.
    InList(Box<Expr>, Vec<Expr>),
    /// What constant folding makes of an `IN` list of constants.
    InSet(Box<Expr>, std::sync::Arc<ValueSet>),
    /// `left op ANY (array)` or `left op ALL (array)`.
    Quantified {
        test: ElementTest,
        all: bool,
        left: Box<Expr>,
        array: Box<Expr>,
    },
    /// `ARRAY[...]`, with the array's type.
    Array(Vec<Expr>, Type),
    /// `ROW(...)` as a value. The binder takes comparisons of rows apart.
    Row(Vec<Expr>),
    /// Runs a subquery with its inputs set to `arguments`, which are all that it reads from outside.
    Subquery {
        id: SubqueryId,
        arguments: Vec<Expr>,
        ty: Type,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Constant {
    pub value: Value,
    pub ty: Type,
}

/// Sorted, distinct values.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ValueSet {
    pub values: Vec<Value>,
    pub has_null: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CompareOp {
    Eq,
    NotEq,
    Lt,
    LtEq,
    Gt,
    GtEq,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ElementTest {
    Compare(CompareOp),
    /// Any other boolean operator, such as `LIKE`.
    Operator(&'static Function),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SortKey {
    pub expr: Expr,
    pub order: KeyOrder,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AggregateCall {
    pub function: &'static Aggregate,
    pub arguments: Vec<Expr>,
    pub distinct: bool,
    pub filter: Option<Expr>,
    pub order_by: Vec<SortKey>,
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowCall {
    pub function: WindowFunction,
    pub arguments: Vec<Expr>,
    pub filter: Option<Expr>,
    pub frame: Frame,
    pub ty: Type,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum WindowFunction {
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
    Ntile,
    Lag,
    Lead,
    FirstValue,
    LastValue,
    NthValue,
    Aggregate(&'static Aggregate),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub units: FrameUnits,
    pub start: FrameBound,
    pub end: FrameBound,
    pub exclusion: FrameExclusion,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FrameExclusion {
    #[default]
    NoOthers,
    CurrentRow,
    Group,
    Ties,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FrameUnits {
    Rows,
    Range,
    Groups,
}

/// An offset reads no column. It is a `bigint`, except under `RANGE`, where it has the type that is
/// added to the sort key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FrameBound {
    UnboundedPreceding,
    Preceding(Expr),
    CurrentRow,
    Following(Expr),
    UnboundedFollowing,
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.value.identical(&other.value)
    }
}

impl ValueSet {
    pub fn new(mut values: Vec<Value>) -> Self {
        values.sort_unstable();
        values.dedup();
        let has_null = values.pop_if(|last| last.is_null()).is_some();
        Self { values, has_null }
    }

    pub fn contains(&self, value: &Value) -> bool {
        self.values.binary_search(value).is_ok()
    }
}

impl CompareOp {
    pub fn from_symbol(symbol: &str) -> Option<Self> {
        Some(match symbol {
            "=" => Self::Eq,
            "<>" | "!=" => Self::NotEq,
            "<" => Self::Lt,
            "<=" => Self::LtEq,
            ">" => Self::Gt,
            ">=" => Self::GtEq,
            _ => return None,
        })
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Self::Eq => "=",
            Self::NotEq => "<>",
            Self::Lt => "<",
            Self::LtEq => "<=",
            Self::Gt => ">",
            Self::GtEq => ">=",
        }
    }

    /// The comparison that holds where this one is false.
    pub fn negated(self) -> Self {
        match self {
            Self::Eq => Self::NotEq,
            Self::NotEq => Self::Eq,
            Self::Lt => Self::GtEq,
            Self::LtEq => Self::Gt,
            Self::Gt => Self::LtEq,
            Self::GtEq => Self::Lt,
        }
    }

    /// The same comparison with its sides exchanged.
    pub fn flipped(self) -> Self {
        match self {
            Self::Eq | Self::NotEq => self,
            Self::Lt => Self::Gt,
            Self::LtEq => Self::GtEq,
            Self::Gt => Self::Lt,
            Self::GtEq => Self::LtEq,
        }
    }

    #[inline]
    pub fn holds(self, ordering: Ordering) -> bool {
        match self {
            Self::Eq => ordering.is_eq(),
            Self::NotEq => ordering.is_ne(),
            Self::Lt => ordering.is_lt(),
            Self::LtEq => ordering.is_le(),
            Self::Gt => ordering.is_gt(),
            Self::GtEq => ordering.is_ge(),
        }
    }
}

/// The frame of a window that names none.
impl Default for Frame {
    fn default() -> Self {
        Self {
            units: FrameUnits::Range,
            start: FrameBound::UnboundedPreceding,
            end: FrameBound::CurrentRow,
            exclusion: FrameExclusion::NoOthers,
        }
    }
}

impl FrameBound {
    pub fn offset(&self) -> Option<&Expr> {
        match self {
            Self::Preceding(offset) | Self::Following(offset) => Some(offset),
            _ => None,
        }
    }

    pub fn offset_mut(&mut self) -> Option<&mut Expr> {
        match self {
            Self::Preceding(offset) | Self::Following(offset) => Some(offset),
            _ => None,
        }
    }
}
