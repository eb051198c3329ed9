//! The one typed plan: the binder builds it, the optimizer rewrites it, and both executors run it.
//!
//! Operators pass values by variable and not by position. An operator defines some variables and lets
//! those of its inputs through; an expression may read any variable that an input offers, and any that
//! the left side of an enclosing lateral join or the inputs of an enclosing subquery define.

mod modify;
mod operator;
mod var_set;
mod walk;

use std::sync::Arc;

use albireo_expr::{Expr, SubqueryId, VarId};
use albireo_schema::Table;
use albireo_types::{ColumnId, Oid, Type};
use serde::{Deserialize, Serialize};

pub use modify::*;
pub use operator::*;
pub use var_set::VarSet;

/// A SELECT, INSERT, UPDATE or DELETE.
#[derive(Clone, Debug)]
pub struct Query {
    pub command: Command,
    pub root: Plan,
    /// What the client receives. `None` for a change without `RETURNING`.
    pub columns: Option<Vec<ResultColumn>>,
    /// Indexed by `VarId`.
    pub vars: Vec<VarInfo>,
    /// Indexed by `SubqueryId`. The optimizer empties those that nothing refers to any more.
    pub subqueries: Vec<Option<Subquery>>,
    /// Every relation that the statement names, views included, with the columns that it reads.
    pub uses: Vec<Use>,
    /// The tables whose rows it changes or locks.
    pub locked_tables: Vec<Arc<Table>>,
    /// One more than the highest `Plan::id`. Set by the optimizer.
    pub node_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Select,
    Insert,
    Update,
    Delete,
}

#[derive(Clone, Debug)]
pub struct ResultColumn {
    pub name: String,
    pub var: VarId,
    pub ty: Type,
    /// The table column that it is a plain copy of.
    pub origin: Option<(Oid, ColumnId)>,
}

#[derive(Clone, Debug)]
pub struct VarInfo {
    /// For EXPLAIN.
    pub name: String,
    pub ty: Type,
}

#[derive(Clone, Debug)]
pub struct Use {
    pub relation: Oid,
    pub columns: Vec<ColumnId>,
}

/// A plan inside an expression.
#[derive(Clone, Debug)]
pub struct Subquery {
    pub plan: Plan,
    pub kind: SubqueryKind,
    /// Set from the leading arguments of the `Expr::Subquery` while it runs. They are the only outer
    /// variables that it reads; with none, it runs once for the statement.
    pub inputs: Vec<VarId>,
}

#[derive(Clone, Debug)]
pub enum SubqueryKind {
    /// The value in the only row, or null.
    Scalar(VarId),
    Exists,
    /// `ARRAY(SELECT ...)`.
    Array(VarId),
    /// Whether `test` holds for some row, in three-valued logic. `IN` is this, and `ALL` is the negation
    /// of this over the negated test. The `operands` are fresh variables that take the arguments after
    /// those for `inputs`: the left-hand side. Only `test` reads them.
    Any {
        operands: Vec<VarId>,
        test: Expr,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub op: Op,
    /// The variables that operators above may read. The binder leaves it empty. The optimizer lists
    /// exactly those that are needed, so an operator that stores rows stores its input's `output`.
    pub output: Vec<VarId>,
    /// The estimated number of rows.
    pub rows: f64,
    /// Whether the analytic engine runs this operator. It asks the row executor for any input that is
    /// not marked.
    pub vectorized: bool,
    /// Identifies the operator for EXPLAIN ANALYZE.
    pub id: usize,
}

impl Plan {
    pub fn new(op: Op) -> Self {
        Self {
            op,
            output: Vec::new(),
            rows: 0.0,
            vectorized: false,
            id: 0,
        }
    }
}

/// One row of no columns.
impl Default for Plan {
    fn default() -> Self {
        Self::new(Op::Values {
            vars: Vec::new(),
            rows: vec![Vec::new()],
        })
    }
}

impl Query {
    pub fn var_type(&self, var: VarId) -> Type {
        self.vars[var.0 as usize].ty
    }

    /// `None` once nothing refers to it.
    pub fn subquery(&self, id: SubqueryId) -> Option<&Subquery> {
        self.subqueries.get(id.0 as usize)?.as_ref()
    }

    /// Visits every operator, those of subqueries included.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Plan)) {
        self.root.walk(visit);
        for subquery in self.subqueries.iter().flatten() {
            subquery.plan.walk(visit);
        }
    }

    /// Whether all that this optimized plan needs of the database is one table's definition and, unless it
    /// only inserts, the row that it asks for by its storage key alone.
    pub fn touches_one_key(&self) -> bool {
        let mut holds = self.uses.len() == 1 && self.subqueries.iter().all(Option::is_none);
        // Otherwise what it uses may be a view.
        let mut has_table = false;
        self.root.walk(&mut |plan| {
            has_table |= matches!(plan.op, Op::Scan(_) | Op::Insert(_));
            holds &= match &plan.op {
                Op::Scan(scan) => scan.is_decided_by_key() && scan.reads_by_row_key(),
                Op::Values { .. } | Op::Project { .. } | Op::Update(_) | Op::Delete(_) => true,
                Op::Insert(insert) => {
                    insert.on_conflict.is_none() && matches!(insert.input.op, Op::Values { .. })
                }
                _ => false,
            };
            plan.for_each_expr(|expr| holds &= !expr.needs_session());
        });
        holds && has_table
    }

    /// Whether this optimized plan is as good for any values of its parameters, because it reads tables
    /// only by whole unique keys.
    pub fn is_point_plan(&self) -> bool {
        let mut point = true;
        self.walk(&mut |plan| {
            point &=
                !plan.vectorized && !matches!(&plan.op, Op::Scan(scan) if !scan.is_point_read());
        });
        point
    }
}
