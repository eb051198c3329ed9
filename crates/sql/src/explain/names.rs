//! What EXPLAIN calls each variable.

use albireo_expr::{Expr, VarId};
use itertools::Itertools;

use crate::plan::{Op, Plan, Query};
use crate::quote_identifier;

/// A computed variable is shown as its expression, unless that is longer than this.
const MAX_INLINED_BYTES: usize = 200;

pub struct Names {
    names: Vec<String>,
    qualified: bool,
}

impl Names {
    /// As in PostgreSQL, columns get their table's name when there is more than one table.
    pub fn new(query: &Query, verbose: bool) -> Self {
        let mut scans = 0;
        query.walk(&mut |plan| scans += usize::from(matches!(plan.op, Op::Scan(_))));
        let names = query.vars.iter().map(|var| var.name.clone()).collect();
        let mut names = Self {
            names,
            qualified: verbose || scans > 1,
        };
        names.define_all(&query.root, query);
        names
    }

    pub fn var(&self, var: VarId) -> String {
        self.names[var.0 as usize].clone()
    }

    pub fn expr(&self, expr: &Expr) -> String {
        expr.display(&|var| self.var(var))
    }

    pub fn list<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> String {
        exprs.into_iter().map(|expr| self.expr(expr)).join(", ")
    }

    fn set(&mut self, var: VarId, name: String) {
        if name.len() <= MAX_INLINED_BYTES {
            self.names[var.0 as usize] = name;
        }
    }

    fn define_all(&mut self, root: &Plan, query: &Query) {
        self.define(root);
        let mut entered = vec![false; query.subqueries.len()];
        let mut pending = vec![root];
        while let Some(plan) = pending.pop() {
            let mut calls = Vec::new();
            plan.walk(&mut |plan| plan.for_each_expr(|expr| collect_calls(expr, &mut calls)));
            for (id, arguments) in calls {
                if let Some(subquery) = query.subquery(id)
                    && !std::mem::replace(&mut entered[id.0 as usize], true)
                {
                    for (input, argument) in subquery.inputs.iter().zip(arguments) {
                        self.set(*input, self.expr(argument));
                    }
                    self.define(&subquery.plan);
                    pending.push(&subquery.plan);
                }
            }
        }
    }

    fn define(&mut self, plan: &Plan) {
        for input in plan.inputs() {
            self.define(input);
        }
        match &plan.op {
            Op::Scan(scan) => {
                for (id, var) in &scan.columns {
                    let column = scan.table.column(*id).map_or("", |column| &column.name);
                    let table = self.qualified.then_some(scan.alias.as_str());
                    self.set(
                        *var,
                        table
                            .into_iter()
                            .chain([column])
                            .map(quote_identifier)
                            .join("."),
                    );
                }
            }
            Op::Project { exprs, .. } => exprs
                .iter()
                .for_each(|(var, expr)| self.set(*var, self.expr(expr))),
            Op::Aggregate(aggregation) => {
                for (var, expr) in &aggregation.groups {
                    self.set(*var, self.expr(expr));
                }
                for (var, call) in &aggregation.aggregates {
                    self.set(*var, call.display(&|var| self.var(var)));
                }
            }
            Op::Window(window) => {
                for (var, call) in &window.calls {
                    self.set(*var, call.display(&|var| self.var(var)) + " OVER (?)");
                }
            }
            _ => {}
        }
    }
}

fn collect_calls<'a>(expr: &'a Expr, calls: &mut Vec<(albireo_expr::SubqueryId, &'a [Expr])>) {
    if let Expr::Subquery { id, arguments, .. } = expr {
        calls.push((*id, arguments));
    }
    expr.children()
        .into_iter()
        .for_each(|child| collect_calls(child, calls));
}
