//! Takes from the running statement all that a plan needs, so that any node can run it, more than once.

use std::sync::Arc;

use albireo_engine::analytic::{AnalyticHost, SharedScan};
use albireo_expr::{Expr, SubqueryId, Volatility};
use albireo_sql::explain::NodeActuals;
use albireo_sql::plan::{Op, Plan, VarSet};
use albireo_types::{Error, Reservation, Result, Value};
use arrow::array::RecordBatch;
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

pub struct Settled {
    pub root: Operator,
    pub constants: Arc<Constants>,
    pub local: Arc<LocalInputs>,
    /// By `Plan::id`. Empty unless this is EXPLAIN ANALYZE.
    pub actuals: HashMap<usize, Arc<NodeActuals>>,
}

/// An operator apart from its inputs, so that the planner can put it over others without copying them.
pub struct Operator {
    /// Its own inputs are blank.
    pub plan: Arc<Plan>,
    pub inputs: Vec<Operator>,
    /// Of a scan that any node can do.
    pub shared: Option<SharedScan>,
    /// Of a scan: an estimate for the whole table.
    pub table_rows: f64,
    /// Of a sort or a limit: how many leading rows are read, if that is known.
    pub leading_rows: Option<i64>,
}

/// What stands for the expressions that need the statement: parameters, outer variables, subqueries and
/// functions of the session.
#[derive(Default, Serialize, Deserialize)]
pub struct Constants {
    /// Each is read as an `Expr::Param`.
    pub values: Vec<Value>,
    /// Each is read as an `Expr::Subquery`, and so is raised only if some row needs it.
    pub failures: Vec<Error>,
}

/// The inputs that only the coordinator has, by `Plan::id`.
#[derive(Default)]
pub struct LocalInputs {
    /// Of tables that the transaction has written to.
    pub scans: HashMap<usize, albireo_columnar::Scan>,
    /// From the row executor.
    pub rows: HashMap<usize, (RecordBatch, Reservation)>,
}

pub fn settle<'a>(plan: &'a Plan, host: &mut dyn AnalyticHost<'a>) -> Result<Settled> {
    let mut settler = Settler {
        host,
        outer: plan.free_vars(),
        constants: Constants::default(),
        local: LocalInputs::default(),
        actuals: HashMap::new(),
    };
    Ok(Settled {
        root: settler.operator(plan, plan.clone())?,
        constants: Arc::new(settler.constants),
        local: Arc::new(settler.local),
        actuals: settler.actuals,
    })
}

/// Stands for an input that is computed elsewhere.
pub fn placeholder(plan: &Plan, id: usize) -> Plan {
    Plan {
        output: plan.output.clone(),
        rows: plan.rows,
        id,
        ..Plan::default()
    }
}

struct Settler<'a, 'run> {
    host: &'run mut dyn AnalyticHost<'a>,
    /// The variables that are the same for all rows.
    outer: VarSet,
    constants: Constants,
    local: LocalInputs,
    actuals: HashMap<usize, Arc<NodeActuals>>,
}

impl<'a> Settler<'a, '_> {
    /// Takes `copy` apart.
    fn operator(&mut self, plan: &'a Plan, mut copy: Plan) -> Result<Operator> {
        let actuals = self.host.actuals(plan);
        self.actuals
            .extend(actuals.map(|actuals| (plan.id, actuals)));
        let mut operator = Operator {
            plan: Arc::new(placeholder(plan, plan.id)),
            inputs: Vec::new(),
            shared: None,
            table_rows: 0.0,
            leading_rows: None,
        };
        if !plan.vectorized {
            let rows = self.host.run_rows(plan)?;
            let mut memory = self.host.memory().reservation();
            memory.grow(rows.get_array_memory_size())?;
            Arc::make_mut(&mut operator.plan).rows = rows.num_rows() as f64;
            self.local.rows.insert(plan.id, (rows, memory));
            return Ok(operator);
        }
        for (input, copy) in plan.inputs().into_iter().zip(copy.inputs_mut()) {
            let input = self.operator(input, std::mem::take(copy))?;
            operator.inputs.push(input);
        }
        if let Op::Scan(scan) = &plan.op {
            operator.table_rows = self.host.table_rows(scan).max(plan.rows);
            operator.shared = self.host.share_scan(scan)?;
            if operator.shared.is_none() {
                self.local.scans.insert(plan.id, self.host.open_scan(scan)?);
            }
        }
        let mut outcome = Ok(());
        copy.for_each_expr_mut(|expr| outcome = outcome.clone().and_then(|()| self.expr(expr)));
        outcome?;
        operator.leading_rows = self.leading_rows(&copy.op);
        operator.plan = Arc::new(copy);
        Ok(operator)
    }

    fn expr(&mut self, expr: &mut Expr) -> Result<()> {
        if !self.outer.covers(expr) || expr.volatility() == Volatility::Volatile {
            let mut children = expr.children_mut().into_iter();
            return children.try_for_each(|child| self.expr(child));
        }
        let mut is_input = |part: &Expr| {
            matches!(
                part,
                Expr::Var(..) | Expr::Param(..) | Expr::Subquery { .. }
            )
        };
        if !expr.any(&mut is_input) && !expr.needs_session() {
            return Ok(());
        }
        let Constants { values, failures } = &mut self.constants;
        *expr = match expr.eval(self.host) {
            Ok(value) => {
                values.push(value);
                Expr::Param(values.len() - 1, expr.ty())
            }
            Err(error) if crate::kernel::ends_statement(&error) => return Err(error),
            Err(error) => {
                failures.push(error);
                Expr::Subquery {
                    id: SubqueryId(failures.len() as u32 - 1),
                    arguments: Vec::new(),
                    ty: expr.ty(),
                }
            }
        };
        Ok(())
    }

    fn leading_rows(&self, op: &Op) -> Option<i64> {
        let count = |expr: &Expr| {
            let value = match expr {
                Expr::Param(position, _) => self.constants.values.get(*position),
                _ => expr.as_constant(),
            };
            value?.as_int().filter(|count| *count >= 0)
        };
        match op {
            Op::Sort { keep, .. } => count(keep.as_ref()?),
            Op::Limit {
                count: Some(limit),
                offset,
                ..
            } => count(limit)?.checked_add(offset.as_ref().map_or(Some(0), count)?),
            _ => None,
        }
    }
}

impl Operator {
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        self.inputs.iter().for_each(|input| input.walk(visit));
    }
}
