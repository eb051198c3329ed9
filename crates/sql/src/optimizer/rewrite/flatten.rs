//! Merges projections and flattens subqueries in FROM.
//!
//! A projection's definitions float upwards, and each operator that they pass gets them in place of
//! their variables. They land, as one `Project`, below the first operator that they cannot pass. What
//! is left between the joins is only joins and filters, which can then be reordered as one.

use albireo_expr::{Expr, VarId};

use super::{add_filter, add_projection, remove_operator, take};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::properties::{gives_exactly_one_row, is_unit};
use crate::plan::{Join, JoinKind, Op, Plan, SetInput};

/// A larger definition stays where it is, so that nested subqueries cannot grow exponentially.
const MAX_INLINED_NODES: usize = 48;

impl Optimizer<'_> {
    /// `results` are the variables that are read from the plan. Some may get new names.
    pub(in crate::optimizer) fn flatten(&self, plan: &mut Plan, results: &mut [VarId]) {
        let mut flattener = Flattener {
            optimizer: self,
            definitions: Vec::new(),
        };
        flattener.settle(plan);
        flattener.rename(results);
    }
}

struct Flattener<'a> {
    optimizer: &'a Optimizer<'a>,
    /// By variable: those that float now, and those that became another variable for good.
    definitions: Vec<Option<Expr>>,
}

impl Flattener<'_> {
    /// Gives the variables that the plan no longer defines.
    fn float(&mut self, plan: &mut Plan) -> Vec<VarId> {
        let mut floating = match &mut plan.op {
            Op::Join(join) => self.float_join(join),
            Op::Filter { input, .. } | Op::Project { input, .. } => self.float(input),
            // A lock sets its columns again, so what is computed from them belongs above it.
            Op::Sort { input, .. } if !self.optimizer.query.locked_tables.is_empty() => {
                self.float(input)
            }
            Op::Lock(lock) => self.float(&mut lock.input),
            Op::Update(update) => self.float(&mut update.input),
            Op::Delete(delete) => self.float(&mut delete.input),
            Op::Aggregate(aggregation) => {
                self.float(&mut aggregation.input);
                Vec::new()
            }
            Op::Append { inputs, .. } => self.settle_set_inputs(inputs),
            Op::SetOperation { inputs, .. } | Op::Recursive { inputs, .. } => {
                self.settle_set_inputs(inputs.as_mut_slice())
            }
            Op::With {
                definition, body, ..
            } => {
                self.settle_set_inputs(std::slice::from_mut(definition));
                self.settle_all([&mut **body])
            }
            _ => self.settle_all(plan.inputs_mut()),
        };
        if !self.definitions.is_empty() {
            plan.for_each_expr_mut(|expr| {
                expr.substitute(&mut |var| self.definition(var).cloned())
            });
        }
        match &mut plan.op {
            Op::Project { exprs, .. } => {
                let optimizer = self.optimizer;
                for (var, expr) in exprs.extract_if(.., |(_, expr)| can_float(expr, optimizer)) {
                    self.define(var, expr);
                    floating.push(var);
                }
                if exprs.is_empty() {
                    remove_operator(plan);
                }
            }
            Op::Join(_) => simplify_join(plan),
            _ => {}
        }
        floating
    }

    /// Definitions cannot leave a side that the join fills with nulls.
    fn float_join(&mut self, join: &mut Join) -> Vec<VarId> {
        let always = |condition: &Expr| *condition == Expr::bool(true);
        if join.kind == JoinKind::Left
            && join.conditions.iter().all(always)
            && gives_exactly_one_row(&join.right)
        {
            join.kind = JoinKind::Inner;
        }
        let mut floating = match join.kind {
            JoinKind::Right | JoinKind::Full => self.settle_all([&mut join.left]),
            _ => self.float(&mut join.left),
        };
        match join.kind {
            JoinKind::Left | JoinKind::Full => self.settle(&mut join.right),
            JoinKind::Inner | JoinKind::Right => floating.extend(self.float(&mut join.right)),
            _ => drop(self.float(&mut join.right)),
        }
        floating
    }

    /// Flattens the plan and lands whatever floats out of it.
    fn settle(&mut self, plan: &mut Plan) {
        let floating = self.float(plan);
        if floating.is_empty() {
            return;
        }
        let available = plan.available_vars();
        let info = &self.optimizer.query;
        let mut landed = Vec::new();
        for var in floating {
            let computed = self.definitions[var.0 as usize].take_if(|expr| {
                !expr.as_var().is_some_and(|source| {
                    available.contains(source) && info.var_type(source) == info.var_type(var)
                })
            });
            landed.extend(computed.map(|expr| (var, expr)));
        }
        add_projection(plan, landed);
    }

    fn settle_all<'p>(&mut self, plans: impl IntoIterator<Item = &'p mut Plan>) -> Vec<VarId> {
        plans.into_iter().for_each(|plan| self.settle(plan));
        Vec::new()
    }

    fn settle_set_inputs(&mut self, inputs: &mut [SetInput]) -> Vec<VarId> {
        for input in inputs {
            self.settle(&mut input.plan);
            self.rename(&mut input.vars);
        }
        Vec::new()
    }

    fn rename(&self, vars: &mut [VarId]) {
        for var in vars {
            *var = self.definition(*var).and_then(Expr::as_var).unwrap_or(*var);
        }
    }

    fn definition(&self, var: VarId) -> Option<&Expr> {
        self.definitions.get(var.0 as usize)?.as_ref()
    }

    fn define(&mut self, var: VarId, expr: Expr) {
        self.definitions
            .resize(self.optimizer.query.vars.len(), None);
        self.definitions[var.0 as usize] = Some(expr);
    }
}

fn can_float(expr: &Expr, optimizer: &Optimizer) -> bool {
    let mut nodes = 0;
    let too_large = expr.any(&mut |_| {
        nodes += 1;
        nodes > MAX_INLINED_NODES
    });
    !too_large && optimizer.is_movable(expr)
}

/// Drops a side that was only a select list, and the `lateral` flag where nothing needs it.
fn simplify_join(plan: &mut Plan) {
    let Op::Join(join) = &mut plan.op else {
        return;
    };
    if join.kind == JoinKind::Inner && (is_unit(&join.left) || is_unit(&join.right)) {
        let conditions = std::mem::take(&mut join.conditions);
        let kept = if is_unit(&join.left) {
            &mut join.right
        } else {
            &mut join.left
        };
        *plan = take(kept);
        add_filter(plan, conditions);
    } else if join.lateral {
        join.lateral = join
            .right
            .free_vars()
            .intersects(&join.left.available_vars());
    }
}
