//! EXPLAIN, in PostgreSQL's text format.

mod describe;
mod names;
mod stages;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_expr::SubqueryId;
use albireo_types::ShardId;

use self::names::Names;
pub use self::stages::{StageLabel, Stages, TaskActuals};
use crate::optimizer::collect_subqueries;
use crate::plan::{Op, Plan, Query, Scan};
use crate::statement::ExplainOptions;

/// What one operator did, summed over all its runs and threads.
#[derive(Debug, Default)]
pub struct NodeActuals {
    pub rows: AtomicU64,
    pub loops: AtomicU64,
    pub nanos: AtomicU64,
    /// Those of a distributed query that end at this operator.
    pub stages: Stages,
}

pub struct ExplainContext<'a> {
    pub options: ExplainOptions,
    /// Indexed by `Plan::id`, under ANALYZE.
    pub actuals: Option<&'a [Arc<NodeActuals>]>,
    /// The shards that a scan reads.
    pub shards: &'a dyn Fn(&Scan) -> Vec<ShardId>,
}

/// The lines of the plan. The engine adds the planning and execution times.
pub fn explain(query: &Query, context: &ExplainContext) -> Vec<String> {
    let mut printer = Printer {
        query,
        context,
        names: Names::new(query, context.options.verbose),
        lines: Vec::new(),
        shown: vec![false; query.subqueries.len()],
    };
    printer.operator(&query.root, 0, Vec::new());
    printer.lines
}

struct Printer<'a> {
    query: &'a Query,
    context: &'a ExplainContext<'a>,
    names: Names,
    lines: Vec<String>,
    /// By subquery.
    shown: Vec<bool>,
}

impl Printer<'_> {
    /// `indent` is where the arrow goes; the root has none. `subqueries` belong to operators above that
    /// have no line of their own.
    fn operator(&mut self, plan: &Plan, indent: usize, mut subqueries: Vec<SubqueryId>) {
        plan.for_each_expr(|expr| collect_subqueries(expr, &mut subqueries));
        if let Op::Project { input, .. } = &plan.op
            && !self.context.options.verbose
            && plan.vectorized == input.vectorized
            && self.stages(plan).is_empty()
        {
            return self.operator(input, indent, subqueries);
        }
        let arrow = if indent == 0 { "" } else { "->  " };
        let title = format!("{arrow}{}{}", self.title(plan), self.figures(plan));
        self.line(indent, &title);
        let indent = indent + arrow.len() + 2;
        for (label, detail) in self.details(plan) {
            self.line(indent, &format!("{label}: {detail}"));
        }
        for stage in self.stages(plan) {
            self.line(indent, &stage);
        }
        for input in plan.inputs() {
            self.operator(input, indent, Vec::new());
        }
        for id in subqueries {
            self.subquery(id, indent);
        }
    }

    fn subquery(&mut self, id: SubqueryId, indent: usize) {
        if let Some(subquery) = self.query.subquery(id)
            && !std::mem::replace(&mut self.shown[id.0 as usize], true)
        {
            let once = if subquery.inputs.is_empty() {
                " (runs once)"
            } else {
                ""
            };
            self.line(indent, &format!("SubPlan {}{once}", id.0 + 1));
            self.operator(&subquery.plan, indent + 2, Vec::new());
        }
    }

    fn stages(&self, plan: &Plan) -> Vec<String> {
        let actuals = self.context.actuals.and_then(|all| all.get(plan.id));
        actuals.map_or(Vec::new(), |actuals| actuals.stages.lines())
    }

    fn line(&mut self, indent: usize, text: &str) {
        self.lines.push(format!("{:indent$}{text}", ""));
    }

    /// As in PostgreSQL, actual figures are averages for one run of the operator.
    fn figures(&self, plan: &Plan) -> String {
        let options = self.context.options;
        let estimate = if options.costs {
            format!("  (rows={:.0})", plan.rows)
        } else {
            String::new()
        };
        let Some(actuals) = self.context.actuals.and_then(|all| all.get(plan.id)) else {
            return estimate;
        };
        let read = |counter: &AtomicU64| counter.load(Ordering::Relaxed) as f64;
        let loops = read(&actuals.loops);
        if loops == 0.0 {
            return estimate + " (never executed)";
        }
        let milliseconds = read(&actuals.nanos) / loops / 1e6;
        let time = if options.timing {
            format!("time={milliseconds:.3} ")
        } else {
            String::new()
        };
        format!(
            "{estimate} (actual {time}rows={:.2} loops={loops})",
            read(&actuals.rows) / loops
        )
    }
}
