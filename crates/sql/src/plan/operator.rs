//! The operators that read and combine rows.

use std::sync::Arc;

use albireo_expr::{AggregateCall, Expr, SetFunction, SortKey, VarId, WindowCall};
use albireo_schema::{SystemView, Table};
use albireo_types::ColumnId;
use serde::{Deserialize, Serialize};

use super::{Delete, Insert, Lock, Plan, Update};

/// Only what the analytic engine runs can be sent to another node. Those operators must come first, since
/// a reader numbers the variants without the skipped ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    /// Literal rows. A SELECT without FROM reads one row of no columns.
    Values {
        vars: Vec<VarId>,
        rows: Vec<Vec<Expr>>,
    },
    Scan(Box<Scan>),
    Filter {
        input: Box<Plan>,
        /// All must hold. They are tried in order.
        conditions: Vec<Expr>,
    },
    /// Defines more variables. An expression reads only the input's.
    Project {
        input: Box<Plan>,
        exprs: Vec<(VarId, Expr)>,
    },
    Join(Box<Join>),
    Aggregate(Box<Aggregation>),
    /// Sorts its input by partition and order, and defines one variable for each call.
    Window(Box<Window>),
    Sort {
        input: Box<Plan>,
        keys: Vec<SortKey>,
        /// Set by the optimizer when only this many leading rows are read: a `bigint` that reads no
        /// column. Null or negative means all.
        keep: Option<Expr>,
    },
    /// `count` and `offset` are `bigint`s that read no column.
    Limit {
        input: Box<Plan>,
        count: Option<Expr>,
        offset: Option<Expr>,
        /// The sort keys, under `WITH TIES`.
        ties: Vec<Expr>,
    },
    /// Keeps the first row for each value of the keys, in the input's order. Plain DISTINCT is an
    /// `Aggregate` without calls.
    DistinctOn {
        input: Box<Plan>,
        keys: Vec<Expr>,
    },
    /// UNION ALL. Plain UNION is an `Aggregate` over it.
    Append {
        inputs: Vec<SetInput>,
        vars: Vec<VarId>,
    },
    #[serde(skip)]
    SystemScan {
        view: Arc<SystemView>,
        /// Positions among the view's columns.
        columns: Vec<(usize, VarId)>,
    },
    /// For each input row, runs set-returning functions side by side until the longest ends. A function
    /// in FROM is this over one empty row.
    #[serde(skip)]
    Expand {
        input: Box<Plan>,
        calls: Vec<SetCall>,
        ordinality: Option<VarId>,
    },
    /// INTERSECT and EXCEPT.
    #[serde(skip)]
    SetOperation {
        kind: SetKind,
        all: bool,
        inputs: Box<[SetInput; 2]>,
        vars: Vec<VarId>,
    },
    /// Makes `definition` available to the `CteScan`s below `body`, subqueries included. Its rows are
    /// computed once, as they are asked for. One that changes rows always runs to its end.
    #[serde(skip)]
    With {
        cte: CteId,
        name: String,
        definition: Box<SetInput>,
        modifies: bool,
        /// Written `AS MATERIALIZED`, so the optimizer leaves it as it is.
        materialized: bool,
        body: Box<Plan>,
    },
    /// Reads a `With`'s rows, or inside the step of a `Recursive` the rows of the round before.
    #[serde(skip)]
    CteScan {
        cte: CteId,
        name: String,
        /// Positions among the definition's `vars`.
        columns: Vec<(usize, VarId)>,
    },
    /// The seed's rows, then the step's for as long as it gives any.
    #[serde(skip)]
    Recursive {
        cte: CteId,
        /// The seed, then the step.
        inputs: Box<[SetInput; 2]>,
        distinct: bool,
        vars: Vec<VarId>,
    },
    #[serde(skip)]
    Lock(Box<Lock>),
    #[serde(skip)]
    Insert(Box<Insert>),
    #[serde(skip)]
    Update(Box<Update>),
    #[serde(skip)]
    Delete(Box<Delete>),
}

/// Dense, and unique within one query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CteId(pub usize);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    pub table: Arc<Table>,
    pub alias: String,
    /// In ascending order of column id. The optimizer drops those that nothing reads.
    pub columns: Vec<(ColumnId, VarId)>,
    /// The row's storage key as `bytea`, for a change or a lock above. Such a scan reads the row store.
    pub key: Option<VarId>,
    /// All must hold. Those that `access` enforces are listed too, so that a row which changed before it
    /// was locked can be checked again.
    pub filter: Vec<Expr>,
    #[serde(skip, default = "Access::columns")]
    pub access: Access,
    /// What `filter` says of the shard key, which prunes shards. The optimizer sets it last.
    #[serde(skip)]
    pub routing: KeyConditions,
}

impl Scan {
    /// Whether it reads at most one row, by a whole unique key.
    pub fn is_point_read(&self) -> bool {
        let Access::Index(access) = &self.access else {
            return false;
        };
        let index = &self.table.indexes[access.index];
        index.is_unique()
            && access.keys.prefix.len() == index.keys.len()
            && access
                .keys
                .prefix
                .iter()
                .all(|key| matches!(key, KeyMatch::Equal(_)))
    }

    /// Whether it is a point read with no conditions besides those on its key.
    pub fn is_decided_by_key(&self) -> bool {
        matches!(&self.access, Access::Index(access) if access.keys.prefix.len() == self.filter.len())
            && self.is_point_read()
    }

    /// Whether it is a point read by the key that rows are stored under.
    pub fn reads_by_row_key(&self) -> bool {
        matches!(&self.access, Access::Index(access) if access.index == 0)
            && self.table.row_index().is_some()
            && self.is_point_read()
    }
}

#[derive(Clone, Debug)]
pub enum Access {
    /// Every row, in key order. What the binder gives.
    Rows,
    Index(IndexAccess),
    /// The column copy. Such a scan is always vectorized, so its filter must be too.
    Columns,
}

impl Access {
    fn columns() -> Self {
        Self::Columns
    }
}

/// Ranges of one index, read in its order or the reverse.
#[derive(Clone, Debug)]
pub struct IndexAccess {
    /// A position in the table's `indexes`.
    pub index: usize,
    pub keys: KeyConditions,
    pub reverse: bool,
}

/// What a scan's filter says of the columns of an index, or of the shard key.
///
/// The expressions read no column of the scan itself, and each gives the kind of `Value` that its key
/// column holds (any integer for an integer column).
#[derive(Clone, Debug, Default)]
pub struct KeyConditions {
    /// One for each of the leading key columns.
    pub prefix: Vec<KeyMatch>,
    /// Bounds on the value of the key column after those, whatever its direction. Null matches no bound.
    pub lower: Option<KeyBound>,
    pub upper: Option<KeyBound>,
}

impl KeyConditions {
    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let matched = self.prefix.iter().filter_map(|key| match key {
            KeyMatch::Equal(expr) | KeyMatch::AnyOf(expr) => Some(expr),
            KeyMatch::Null => None,
        });
        let bounds = self.lower.iter().chain(&self.upper);
        matched.chain(bounds.map(|bound| &bound.value))
    }

    /// Whether their values are known before the query runs.
    pub fn are_constant(&self) -> bool {
        let varies = |expr: &Expr| matches!(expr, Expr::Var(..) | Expr::Subquery { .. });
        !self.exprs().any(|expr| expr.any(&mut |expr| varies(expr)))
    }
}

#[derive(Clone, Debug)]
pub enum KeyMatch {
    Equal(Expr),
    /// Equal to some element of an array.
    AnyOf(Expr),
    Null,
}

#[derive(Clone, Debug)]
pub struct KeyBound {
    pub value: Expr,
    pub inclusive: bool,
}

#[derive(Clone, Debug)]
pub struct SetCall {
    pub function: &'static SetFunction,
    pub arguments: Vec<Expr>,
    /// One for each column of the function.
    pub vars: Vec<VarId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Join {
    pub kind: JoinKind,
    pub left: Plan,
    pub right: Plan,
    /// Equalities between the sides, found by the optimizer. The right side is the one that is hashed.
    /// With none, it is stored and every pair is tried.
    pub keys: Vec<JoinKey>,
    /// What else must hold for a pair to match.
    pub conditions: Vec<Expr>,
    /// The right side reads the left's variables, and runs again for each left row. An index lookup
    /// join is this. Such a join has no `keys`, and its kind never keeps unmatched right rows.
    pub lateral: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinKind {
    Inner,
    Left,
    Right,
    Full,
    /// Left rows that have a match.
    Semi,
    /// Left rows that have none.
    Anti,
    /// Right rows that have a match: `Semi`, for when the rows to keep are the smaller side.
    RightSemi,
    /// Right rows that have none.
    RightAnti,
    /// Every left row, with a variable that tells whether it has a match. It is never null.
    Mark(VarId),
}

/// Both sides give the same kind of `Value`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinKey {
    pub left: Expr,
    pub right: Expr,
    pub nulls_equal: bool,
}

/// Offers only the variables that it defines.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Aggregation {
    pub input: Plan,
    pub groups: Vec<(VarId, Expr)>,
    pub aggregates: Vec<(VarId, AggregateCall)>,
    pub grouping_sets: Option<GroupingSets>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupingSets {
    /// Positions in `groups`. The other groups are null in that set's rows.
    pub sets: Vec<Vec<usize>>,
    /// The position of a row's set, as an `integer`. `GROUPING()` is a `CASE` over it.
    pub set_number: VarId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Window {
    pub input: Plan,
    pub partition_by: Vec<Expr>,
    pub order_by: Vec<SortKey>,
    pub calls: Vec<(VarId, WindowCall)>,
}

/// A plan whose columns are taken by position. They already have the types of the result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetInput {
    pub plan: Plan,
    pub vars: Vec<VarId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetKind {
    Intersect,
    Except,
}
