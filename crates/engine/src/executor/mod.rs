//! The row executor. It runs any plan, and hands the vectorized parts to the analytic engine.
//!
//! Each variable of a query has one slot. An operator produces a row by setting the slots that it
//! defines and calling its consumer, so values are not copied on the way up, an outer variable of a
//! subquery is simply still in its slot, and a point read builds no operator tree at all. Operators are
//! ordinary recursive calls: waiting, and pausing a portal, are left to the fiber that they run on.

mod aggregate;
mod buffer;
mod insert;
mod join;
mod lookahead;
mod modify;
mod project;
mod ranges;
mod scan;
mod sets;
mod sort;
mod subquery;
mod vectorized;
mod window;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use albireo_expr::{Environment, Expr, Scope, SubqueryId, VarId};
use albireo_sql::explain::NodeActuals;
use albireo_sql::plan::{Command, CteId, Op, Plan, Query};
use albireo_txn::{Isolation, LockMode};
use albireo_types::{Error, Result, Value};

use self::buffer::RowBuffer;
pub(crate) use self::insert::Inserter;
use self::sets::CteRows;
use self::subquery::SubqueryResult;
use crate::session::Context;

/// Why an operator ended before its input did.
pub(crate) enum Halt {
    /// Some consumer has all the rows it wants.
    Enough,
    Failed(Error),
}

type Flow<T = ()> = Result<T, Halt>;

/// Takes one row, from the executor's slots.
type Consumer<'c, 'a> = &'c mut dyn FnMut(&mut Executor<'a>) -> Flow;

pub(crate) enum Outcome {
    /// With the row count for the command tag.
    Done(u64),
    /// Under READ COMMITTED a row changed in a way that rechecking it cannot settle. No row was given
    /// out: undo the statement's writes, keep its locks, and run it again on a new snapshot.
    Restart,
}

pub(crate) struct Executor<'a> {
    context: &'a Context,
    query: &'a Query,
    parameters: &'a [Value],
    actuals: Option<&'a [Arc<NodeActuals>]>,
    slots: Vec<Value>,
    /// The results of subqueries that have no inputs, by id.
    subqueries: Vec<Option<Rc<SubqueryResult>>>,
    /// Innermost last.
    ctes: Vec<(CteId, CteRows<'a>)>,
    /// The key variable of a scan whose row is certain to be locked, and in which mode.
    lock_on_read: Option<(VarId, LockMode)>,
    has_locked_row: bool,
    changed_rows: u64,
    restart: bool,
}

impl<'a> Executor<'a> {
    pub fn new(context: &'a Context, query: &'a Query, parameters: &'a [Value]) -> Self {
        Self {
            context,
            query,
            parameters,
            actuals: None,
            slots: vec![Value::Null; query.vars.len()],
            subqueries: Vec::new(),
            ctes: Vec::new(),
            lock_on_read: None,
            has_locked_row: false,
            changed_rows: 0,
            restart: false,
        }
    }

    pub fn measured(mut self, actuals: &'a [Arc<NodeActuals>]) -> Self {
        self.actuals = Some(actuals);
        self
    }

    /// Runs the query, and gives each row of its result to `emit`.
    pub fn execute(mut self, emit: &mut dyn FnMut(&[Value]) -> Result<()>) -> Result<Outcome> {
        let query = self.query;
        let columns = query.columns.as_deref().unwrap_or_default();
        let mut row = Vec::new();
        let mut rows = 0;
        // A statement that may be restarted holds its rows back, and so does all its work even if the
        // client fetches only some.
        let mut held = (!query.locked_tables.is_empty()).then(|| self.buffer(columns.len()));
        let access = &self.context.access;
        let before = held.is_some().then(|| access.transaction().savepoint());
        let flow = self.run(&query.root, &mut |this| {
            if query.columns.is_none() {
                return Ok(());
            }
            rows += 1;
            row.clear();
            row.extend(columns.iter().map(|column| this.var(column.var).clone()));
            match &mut held {
                Some(held) => held.push(row.drain(..))?,
                None => emit(&row)?,
            }
            Ok(())
        });
        settle(flow)?;
        if self.restart {
            // Its locks are all on keys that rows have left. Whoever moves a row back would wait for
            // those, while holding the row that this statement is about to wait for.
            if let Some(before) = before.filter(|_| !self.has_locked_row) {
                access.transaction().rollback_to(before);
            }
            return Ok(Outcome::Restart);
        }
        if let Some(held) = &held {
            held.rows().try_for_each(emit)?;
        }
        Ok(Outcome::Done(match query.command {
            Command::Select => rows,
            _ => self.changed_rows,
        }))
    }

    pub fn set(&mut self, var: VarId, value: Value) {
        self.slots[var.0 as usize] = value;
    }

    fn run(&mut self, plan: &'a Plan, consumer: Consumer<'_, 'a>) -> Flow {
        if plan.vectorized {
            return self.run_vectorized(plan, consumer);
        }
        match self.actuals {
            None => self.run_operator(plan, consumer),
            Some(actuals) => self.run_measured(plan, &actuals[plan.id], consumer),
        }
    }

    /// Runs a plan for as long as `consumer` answers true.
    fn run_while(
        &mut self,
        plan: &'a Plan,
        consumer: &mut dyn FnMut(&mut Self) -> Flow<bool>,
    ) -> Flow {
        let mut satisfied = false;
        let flow = self.run(plan, &mut |this| {
            satisfied = !consumer(this)?;
            if satisfied { Err(Halt::Enough) } else { Ok(()) }
        });
        if satisfied { Ok(()) } else { flow }
    }

    fn run_operator(&mut self, plan: &'a Plan, consumer: Consumer<'_, 'a>) -> Flow {
        match &plan.op {
            Op::Values { vars, rows } => self.values(vars, rows, consumer),
            Op::Scan(scan) => self.scan(scan, consumer),
            Op::SystemScan { view, columns } => self.system_scan(view, columns, consumer),
            Op::Filter { input, conditions } => self.filter(input, conditions, consumer),
            Op::Project { input, exprs } => self.project(input, exprs, consumer),
            Op::Expand {
                input,
                calls,
                ordinality,
            } => self.expand(input, calls, *ordinality, consumer),
            Op::Join(join) => self.join(join, consumer),
            Op::Aggregate(aggregation) => self.aggregate(aggregation, consumer),
            Op::Window(window) => self.window(window, consumer),
            Op::Sort { input, keys, keep } => self.sort(input, keys, keep.as_ref(), consumer),
            Op::Limit {
                input,
                count,
                offset,
                ties,
            } => self.limit(input, count.as_ref(), offset.as_ref(), ties, consumer),
            Op::DistinctOn { input, keys } => self.distinct_on(input, keys, consumer),
            Op::Append { inputs, vars } => self.append(inputs, vars, consumer),
            Op::SetOperation {
                kind,
                all,
                inputs,
                vars,
            } => self.set_operation(*kind, *all, inputs, vars, consumer),
            Op::With {
                cte,
                definition,
                modifies,
                body,
                ..
            } => self.with(*cte, definition, *modifies, body, consumer),
            Op::CteScan { cte, columns, .. } => self.cte_scan(*cte, columns, consumer),
            Op::Recursive {
                cte,
                inputs,
                distinct,
                vars,
            } => self.recursive(*cte, inputs, *distinct, vars, consumer),
            Op::Lock(lock) => self.lock(lock, consumer),
            Op::Insert(insert) => self.insert(insert, !plan.output.is_empty(), consumer),
            Op::Update(update) => self.update(update, consumer),
            Op::Delete(delete) => self.delete(delete, consumer),
        }
    }

    /// An operator's time includes its inputs' and leaves out its consumer's.
    fn run_measured(
        &mut self,
        plan: &'a Plan,
        actuals: &NodeActuals,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let started = Instant::now();
        let mut consuming = Duration::ZERO;
        let mut rows = 0;
        let flow = self.run_operator(plan, &mut |this| {
            rows += 1;
            let handed_over = Instant::now();
            let flow = consumer(this);
            consuming += handed_over.elapsed();
            flow
        });
        let nanos = started.elapsed().saturating_sub(consuming).as_nanos();
        actuals.rows.fetch_add(rows, Ordering::Relaxed);
        actuals.loops.fetch_add(1, Ordering::Relaxed);
        actuals.nanos.fetch_add(nanos as u64, Ordering::Relaxed);
        flow
    }

    fn set_all(&mut self, vars: &[VarId], values: &[Value]) {
        for (var, value) in vars.iter().zip(values) {
            self.set(*var, value.clone());
        }
    }

    fn set_null(&mut self, vars: &[VarId]) {
        vars.iter().for_each(|var| self.set(*var, Value::Null));
    }

    fn copies<'s>(&'s self, vars: &'s [VarId]) -> impl Iterator<Item = Value> + 's {
        vars.iter().map(|var| self.var(*var).clone())
    }

    fn all_true<'e>(&mut self, conditions: impl IntoIterator<Item = &'e Expr>) -> Result<bool> {
        for condition in conditions {
            if !condition.is_true(self)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Replaces `out` with the values of `exprs`.
    fn eval_into<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        out: &mut Vec<Value>,
    ) -> Result<()> {
        out.clear();
        for expr in exprs {
            out.push(expr.eval(self)?);
        }
        Ok(())
    }

    fn buffer(&self, width: usize) -> RowBuffer {
        RowBuffer::new(width, self.context.engine().database.memory())
    }

    fn read_committed(&self) -> bool {
        self.context.isolation == Isolation::ReadCommitted
    }
}

impl Scope for Executor<'_> {
    #[inline]
    fn var(&self, var: VarId) -> &Value {
        &self.slots[var.0 as usize]
    }

    #[inline]
    fn parameter(&self, position: usize) -> &Value {
        &self.parameters[position]
    }

    fn environment(&self) -> &dyn Environment {
        self.context
    }

    fn subquery(&mut self, id: SubqueryId, arguments: &[Value]) -> Result<Value> {
        self.run_subquery(id, arguments)
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Ends a run whose consumer was the last.
fn settle(flow: Flow) -> Result<()> {
    match flow {
        Ok(()) | Err(Halt::Enough) => Ok(()),
        Err(Halt::Failed(error)) => Err(error),
    }
}
