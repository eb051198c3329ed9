//! A statement whose inputs are literal rows.

use std::sync::Arc;

use albireo_engine::analytic::{AnalyticEngine, AnalyticHost, BatchStream};
use albireo_expr::{Environment, Expr, Scope, SubqueryId, VarId};
use albireo_sql::explain::NodeActuals;
use albireo_sql::plan::{Command, Op, Plan, Query, Scan, VarInfo};
use albireo_types::column::{self, Reader};
use albireo_types::{FormatSettings, MemoryBudget, Result, Type, Value};
use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};
use futures::executor::block_on_stream;

use crate::Analytics;

/// Indexed by `VarId`.
pub type Row = Vec<Value>;

pub struct Host {
    pub row: Row,
    pub types: Vec<Type>,
    pub settings: FormatSettings,
    pub memory: MemoryBudget,
}

impl Host {
    pub fn new(memory: MemoryBudget) -> Self {
        Self {
            row: Vec::new(),
            types: Vec::new(),
            settings: FormatSettings::default(),
            memory,
        }
    }

    pub fn define(&mut self, ty: Type) -> VarId {
        self.types.push(ty);
        VarId(self.types.len() as u32 - 1)
    }

    pub fn read(&self, var: VarId) -> Expr {
        Expr::Var(var, self.types[var.0 as usize])
    }

    pub fn values(&mut self, columns: Vec<(Type, Vec<Value>)>) -> Plan {
        let vars: Vec<VarId> = columns.iter().map(|(ty, _)| self.define(*ty)).collect();
        let row = |row: usize| {
            columns
                .iter()
                .map(|(ty, values)| Expr::constant(values[row].clone(), *ty))
                .collect()
        };
        let count = columns[0].1.len();
        let rows = (0..count).map(row).collect();
        Plan {
            output: vars.clone(),
            rows: count as f64,
            ..Plan::new(Op::Values { vars, rows })
        }
    }

    pub fn start(&mut self, engine: &Analytics, plan: &Plan) -> Result<BatchStream> {
        let query = Query {
            command: Command::Select,
            root: Plan::new(Op::Values {
                vars: Vec::new(),
                rows: Vec::new(),
            }),
            columns: None,
            vars: self
                .types
                .iter()
                .map(|&ty| VarInfo {
                    name: String::new(),
                    ty,
                })
                .collect(),
            subqueries: Vec::new(),
            uses: Vec::new(),
            locked_tables: Vec::new(),
            node_count: 1,
        };
        assert!(engine.supports(plan, &query));
        engine.start(plan, &query, self)
    }

    /// The values of the plan's `output`.
    pub fn run(&mut self, engine: &Analytics, plan: &Plan) -> Result<Vec<Vec<Value>>> {
        let mut rows = Vec::new();
        for batch in block_on_stream(self.start(engine, plan)?) {
            let batch = batch?;
            let columns = batch.columns().iter().zip(&plan.output);
            let readers: Vec<Reader> = columns
                .map(|(array, &var)| Reader::new(array, self.read(var).ty()).unwrap())
                .collect();
            rows.extend((0..batch.num_rows()).map(|row| {
                readers
                    .iter()
                    .map(|reader| reader.value(row).unwrap())
                    .collect()
            }));
        }
        Ok(rows)
    }
}

pub fn vectorized(op: Op, output: Vec<VarId>) -> Plan {
    Plan {
        output,
        rows: 1000.0,
        vectorized: true,
        ..Plan::new(op)
    }
}

impl Scope for Host {
    fn var(&self, var: VarId) -> &Value {
        &self.row[var.0 as usize]
    }

    fn parameter(&self, _: usize) -> &Value {
        unreachable!("the tests have no parameters")
    }

    fn environment(&self) -> &dyn Environment {
        &self.settings
    }

    fn subquery(&mut self, _: SubqueryId, _: &[Value]) -> Result<Value> {
        unreachable!("the tests have no subqueries")
    }
}

impl AnalyticHost<'_> for Host {
    fn open_scan(&mut self, _: &Scan) -> Result<albireo_columnar::Scan> {
        unreachable!("the tests have no tables")
    }

    fn run_rows(&mut self, plan: &Plan) -> Result<RecordBatch> {
        let rows = self.evaluate(plan)?;
        let build = |&var: &VarId| {
            let values: Vec<Value> = rows.iter().map(|row| row[var.0 as usize].clone()).collect();
            column::build(self.read(var).ty(), &values)
        };
        let arrays: Vec<_> = plan.output.iter().map(build).collect();
        let fields: Vec<Field> = arrays
            .iter()
            .map(|array| Field::new("", array.data_type().clone(), true))
            .collect();
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        Ok(RecordBatch::try_new_with_options(
            Arc::new(Schema::new(fields)),
            arrays,
            &options,
        )?)
    }

    fn memory(&self) -> &MemoryBudget {
        &self.memory
    }

    fn actuals(&self, _: &Plan) -> Option<Arc<NodeActuals>> {
        None
    }
}
