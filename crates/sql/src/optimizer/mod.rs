//! Turns the binder's plan into one that is cheap to run.
//!
//! 1. `rewrite` brings the plan into a normal form: constants folded, subqueries in FROM flattened,
//!    outer joins reduced, and each condition as low as it can go.
//! 2. `decorrelate` turns subqueries into joins, after which the normal form is restored.
//! 3. `physical` chooses join orders, indexes and stores by cost, from the row counts in `estimate`.
//! 4. `finish` prunes columns, and marks what the analytic engine will run.
//!
//! No pass makes a statement raise an error, or call a volatile function, for a row on which PostgreSQL
//! would not. `analysis` answers those questions.

mod analysis;
mod decorrelate;
mod estimate;
mod finish;
mod physical;
mod rewrite;
#[cfg(test)]
mod tests;
mod validate;

use std::sync::Arc;

use albireo_expr::{Environment, Expr, SubqueryId, VarId};
use albireo_schema::{Table, TableStatistics};
use albireo_types::{Result, Type, Value};
use smallvec::SmallVec;

pub(crate) use self::physical::index_conditions;
use crate::plan::{CteId, Op, Plan, Query, Subquery, SubqueryKind, VarInfo, VarSet};

/// The setting `albireo.engine`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum EngineChoice {
    #[default]
    Auto,
    Row,
    Column,
}

pub trait Statistics {
    /// What the last sample showed.
    fn table(&self, table: &Table) -> Option<Arc<TableStatistics>>;

    /// The current estimate, which follows changes made since the sample.
    fn rows(&self, table: &Table) -> f64;

    /// The share of reads that go to another node.
    fn remote_share(&self) -> f64 {
        0.0
    }
}

pub struct OptimizeContext<'a> {
    pub statistics: &'a dyn Statistics,
    pub engine: EngineChoice,
    pub env: &'a dyn Environment,
    /// With these, the plan is for one run: their values and those of stable functions are folded in.
    pub parameters: Option<&'a [Value]>,
    /// Whether the analytic engine can run this one operator, whatever its inputs.
    pub vectorizable: &'a dyn Fn(&Plan, &Query) -> bool,
}

pub fn optimize(mut query: Query, context: &OptimizeContext) -> Result<Query> {
    let mut root = rewrite::take(&mut query.root);
    let mut results: Results = query
        .columns
        .iter()
        .flatten()
        .map(|column| column.var)
        .collect();
    let mut optimizer = Optimizer {
        query,
        context,
        estimates: estimate::Estimates::default(),
        normalized: Vec::new(),
        cte_rows: Vec::new(),
        engine: context.engine,
        nested_attempts: 0,
    };
    optimizer.normalize(&mut root, &mut results)?;
    optimizer.implement(&mut root, &results, None)?;
    optimizer.implement_subqueries(&root)?;

    let mut query = optimizer.query;
    query.root = root;
    for (column, var) in query.columns.iter_mut().flatten().zip(results) {
        column.var = var;
    }
    finish::complete_operators(&mut query);
    if cfg!(debug_assertions) {
        validate::validate(&query)?;
    }
    Ok(query)
}

/// The variables that are read from a whole plan.
type Results = SmallVec<[VarId; 16]>;

struct Optimizer<'a> {
    /// Without the plan that is being worked on.
    query: Query,
    context: &'a OptimizeContext<'a>,
    estimates: estimate::Estimates,
    /// By subquery.
    normalized: Vec<bool>,
    cte_rows: Vec<(CteId, f64)>,
    /// The context's, except while a plan that reads only columns is tried.
    engine: EngineChoice,
    /// How many attempts to decorrelate a subquery are under way, one inside the other.
    nested_attempts: usize,
}

impl Optimizer<'_> {
    fn normalize(&mut self, plan: &mut Plan, results: &mut [VarId]) -> Result<()> {
        self.context.env.check_interrupt()?;
        if plan.any(&mut |plan| matches!(plan.op, Op::With { .. } | Op::SetOperation { .. })) {
            self.join_set_operations(plan);
            self.inline_ctes(plan);
        }
        self.tidy(plan, results);
        if !self.has_subqueries() && !plan.any(&mut |plan| matches!(plan.op, Op::Join(_))) {
            return Ok(());
        }
        self.prune(plan, &results.iter().copied().collect());
        for id in subqueries_in(plan) {
            self.normalize_subquery(id)?;
        }
        self.decorrelate(plan, None);
        self.tidy(plan, results);
        self.prune(plan, &results.iter().copied().collect());
        Ok(())
    }

    fn tidy(&self, plan: &mut Plan, results: &mut [VarId]) {
        self.flatten(plan, results);
        self.simplify(plan);
        rewrite::reduce_outer_joins(plan);
        self.push_down(plan, Vec::new());
    }

    fn normalize_subquery(&mut self, id: SubqueryId) -> Result<()> {
        self.normalized.resize(self.query.subqueries.len(), false);
        if std::mem::replace(&mut self.normalized[id.0 as usize], true) {
            return Ok(());
        }
        self.with_subquery(id, |optimizer, subquery| {
            let before = results_of(subquery);
            let mut after = before.clone();
            optimizer.normalize(&mut subquery.plan, &mut after)?;
            match &mut subquery.kind {
                SubqueryKind::Scalar(var) | SubqueryKind::Array(var) => *var = after[0],
                SubqueryKind::Exists => {}
                SubqueryKind::Any { test, .. } => {
                    test.substitute(&mut |var| {
                        let position = before.iter().position(|old| *old == var)?;
                        Some(optimizer.var_expr(after[position]))
                    });
                    optimizer.fold(test);
                }
            }
            Ok(())
        })
    }

    /// Makes a normalized plan ready to run. `limit` is how many of its rows are likely to be read.
    fn implement(&mut self, plan: &mut Plan, results: &[VarId], limit: Option<f64>) -> Result<()> {
        self.context.env.check_interrupt()?;
        self.choose_whole(plan, limit);
        self.prune(plan, &results.iter().copied().collect());
        self.mark_vectorized(plan);
        Ok(())
    }

    /// Implements the subqueries that are still used, and drops the others.
    fn implement_subqueries(&mut self, root: &Plan) -> Result<()> {
        if !self.has_subqueries() {
            return Ok(());
        }
        let mut used = vec![false; self.query.subqueries.len()];
        let mut pending = subqueries_in(root);
        while let Some(id) = pending.pop() {
            used.resize(self.query.subqueries.len(), false);
            if std::mem::replace(&mut used[id.0 as usize], true) {
                continue;
            }
            self.normalize_subquery(id)?;
            self.with_subquery(id, |optimizer, subquery| {
                let limit = matches!(subquery.kind, SubqueryKind::Exists).then_some(1.0);
                let results = results_of(subquery);
                optimizer.implement(&mut subquery.plan, &results, limit)?;
                pending.extend(subqueries_in(&subquery.plan));
                if let SubqueryKind::Any { test, .. } = &subquery.kind {
                    collect_subqueries(test, &mut pending);
                }
                Ok(())
            })?;
        }
        used.resize(self.query.subqueries.len(), false);
        for (subquery, used) in self.query.subqueries.iter_mut().zip(used) {
            subquery.take_if(|_| !used);
        }
        Ok(())
    }

    fn with_subquery(
        &mut self,
        id: SubqueryId,
        work: impl FnOnce(&mut Self, &mut Subquery) -> Result<()>,
    ) -> Result<()> {
        let position = id.0 as usize;
        if let Some(mut subquery) = self.query.subqueries[position].take() {
            work(self, &mut subquery)?;
            self.query.subqueries[position] = Some(subquery);
        }
        Ok(())
    }

    fn has_subqueries(&self) -> bool {
        !self.query.subqueries.is_empty()
    }

    fn var_expr(&self, var: VarId) -> Expr {
        Expr::Var(var, self.query.var_type(var))
    }

    fn new_var(&mut self, name: impl Into<String>, ty: Type) -> VarId {
        let name = name.into();
        self.query.vars.push(VarInfo { name, ty });
        VarId(self.query.vars.len() as u32 - 1)
    }

    fn copy_var(&mut self, var: VarId) -> VarId {
        let info = self.query.vars[var.0 as usize].clone();
        self.new_var(info.name, info.ty)
    }

    /// A new variable to hold the expression's value.
    fn var_for(&mut self, expr: &Expr) -> VarId {
        match expr.as_var() {
            Some(var) => self.copy_var(var),
            None => self.new_var("?column?", expr.ty()),
        }
    }
}

fn results_of(subquery: &Subquery) -> Results {
    match &subquery.kind {
        SubqueryKind::Scalar(var) | SubqueryKind::Array(var) => smallvec::smallvec![*var],
        SubqueryKind::Exists => Results::new(),
        SubqueryKind::Any { test, .. } => VarSet::of(test).iter().collect(),
    }
}

fn subqueries_in(plan: &Plan) -> Vec<SubqueryId> {
    let mut found = Vec::new();
    plan.walk(&mut |plan| plan.for_each_expr(|expr| collect_subqueries(expr, &mut found)));
    found
}

pub(crate) fn collect_subqueries(expr: &Expr, found: &mut Vec<SubqueryId>) {
    expr.any(&mut |expr| {
        if let Expr::Subquery { id, .. } = expr {
            found.push(*id);
        }
        false
    });
}
