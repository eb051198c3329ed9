//! Lowers and runs one node's share of a stage.

use std::sync::Arc;

use albireo_engine::analytic::AnalyticHost;
use albireo_expr::{Environment, Scope, SubqueryId, VarId};
use albireo_sql::explain::{NodeActuals, TaskActuals};
use albireo_sql::plan::{Op, Plan, Scan};
use albireo_types::{Error, MemoryBudget, Result, Value};
use arrow::array::RecordBatch;
use datafusion_execution::TaskContext;
use datafusion_physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::future::{pending, try_join, try_join_all};
use futures::{StreamExt, stream};
use hashbrown::HashMap;
use tokio::sync::mpsc;

use super::Node;
use super::exchange::{Sender, receive};
use super::fragment::{Fragment, Input, Statement};
use super::run::Run;
use crate::lower::{Lowering, Received};
use crate::operator::from_datafusion;
use crate::runtime::without_panic;

pub struct Task {
    pub node: Arc<Node>,
    pub fragment: Arc<Fragment>,
    /// Its position in the stage.
    pub index: usize,
    /// The library's ends of the fragment's inputs.
    pub inputs: Vec<Arc<dyn ExecutionPlan>>,
    pub context: Arc<TaskContext>,
}

impl Task {
    /// Returns once its output is sent, or the run has ended.
    pub async fn run(self, frames: mpsc::Sender<RecordBatch>) -> Result<()> {
        let (node, fragment) = (&self.node, &*self.fragment);
        let run = node
            .runs
            .join(&fragment.statement, node.database.network())?;
        let Some(output) = &fragment.output else {
            let lowering = self.lower(&run, |mut lowering| lowering.lower_root(&fragment.plan));
            let relation = run.until_end(without_panic(lowering)).await;
            run.hand_over(relation.map(|rows| node.runtime.run(rows.schema(), rows.streams)));
            // The library keeps the other stages only for as long as the last one runs.
            return run.until_end(pending::<Result<()>>()).await.or(Ok(()));
        };
        let memory = node.database.memory().clone();
        let sender = Sender::new(run.clone(), (fragment, output), self.index, frames, memory)?;
        let work = without_panic(async {
            let keys = output.exchange.keys();
            let stage = self.lower(&run, |mut lowering| {
                lowering.lower_stage(&fragment.plan, keys)
            });
            sender.send(stage.await?).await
        });
        if let Err(error) = run.until_end(work).await {
            run.until_end(async {
                sender.fail(error).await;
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    /// Opens the fragment's leaves, which tell the bounds of their columns, and then lowers it.
    async fn lower<'a, T>(
        &'a self,
        run: &Run,
        lower: impl FnOnce(Lowering<'a, '_>) -> Result<T>,
    ) -> Result<T> {
        let (fragment, statement) = (&*self.fragment, &*self.fragment.statement);
        let mut scans = Vec::new();
        fragment.plan.walk(&mut |plan| {
            if let Op::Scan(scan) = &plan.op {
                scans.push(self.open_scan(run, plan.id, scan));
            }
        });
        let inputs = fragment.inputs.iter().zip(&self.inputs);
        let inputs: Vec<_> = inputs
            .map(|(input, plan)| self.open_input(input, plan))
            .collect();
        let (received, scans) = try_join(try_join_all(inputs), try_join_all(scans)).await?;
        let scanned = TaskActuals {
            scanned_rows: scans.iter().map(|(_, scan)| scan.rows() as u64).sum(),
            ..TaskActuals::default()
        };
        run.tally.count(fragment.stage, scanned);

        let mut host = Host {
            run,
            statement,
            scans,
            memory: self.node.database.memory(),
        };
        let types = |var: VarId| statement.types[var.0 as usize];
        let lowering = Lowering::new(
            &types,
            &mut host,
            &self.node.runtime,
            run.environment.clone(),
        );
        lower(lowering.receiving(HashMap::from_iter(received)))
    }

    async fn open_scan<'a>(
        &self,
        run: &Run,
        id: usize,
        scan: &'a Scan,
    ) -> Result<(&'a Scan, albireo_columnar::Scan)> {
        let Some(shared) = self.fragment.scans.get(&id) else {
            return Ok((scan, run.local.scans.get(&id).ok_or_else(not_here)?.clone()));
        };
        let columns: Vec<_> = scan.columns.iter().map(|(id, _)| *id).collect();
        let (database, ranges) = (&self.node.database, shared.ranges(self.index));
        let opening = database.column_scan(shared.space, ranges, &scan.table, &columns, shared.at);
        Ok((scan, opening.await?))
    }

    async fn open_input(
        &self,
        input: &Input,
        plan: &Arc<dyn ExecutionPlan>,
    ) -> Result<(usize, Received)> {
        let partitions = 0..plan.output_partitioning().partition_count();
        let partitions = partitions.map(|partition| plan.execute(partition, self.context.clone()));
        let partitions: Vec<_> = partitions
            .collect::<Result<_, _>>()
            .map_err(from_datafusion)?;
        let received = receive(
            stream::select_all(partitions).boxed(),
            (self.fragment.statement.run, input, self.index),
            self.node.database.network(),
            self.node.database.memory(),
        );
        Ok((input.id, received.await?))
    }
}

/// Stands in for the statement while a fragment is lowered.
struct Host<'a, 'run> {
    run: &'run Run,
    statement: &'a Statement,
    scans: Vec<(&'a Scan, albireo_columnar::Scan)>,
    memory: &'a MemoryBudget,
}

impl Scope for Host<'_, '_> {
    fn var(&self, _: VarId) -> &Value {
        unreachable!("the coordinator has settled all outer variables")
    }

    fn parameter(&self, position: usize) -> &Value {
        &self.statement.constants.values[position]
    }

    fn environment(&self) -> &dyn Environment {
        &*self.run.environment
    }

    fn subquery(&mut self, id: SubqueryId, _: &[Value]) -> Result<Value> {
        Err(self.statement.constants.failures[id.0 as usize].clone())
    }
}

impl<'a> AnalyticHost<'a> for Host<'a, '_> {
    fn open_scan(&mut self, scan: &Scan) -> Result<albireo_columnar::Scan> {
        let opened = self.scans.iter().find(|(own, _)| std::ptr::eq(*own, scan));
        Ok(opened.ok_or_else(not_here)?.1.clone())
    }

    fn run_rows(&mut self, plan: &'a Plan) -> Result<RecordBatch> {
        let (rows, _) = self.run.local.rows.get(&plan.id).ok_or_else(not_here)?;
        Ok(rows.clone())
    }

    fn memory(&self) -> &MemoryBudget {
        self.memory
    }

    fn actuals(&self, plan: &Plan) -> Option<Arc<NodeActuals>> {
        let is_measured = self.statement.is_measured;
        is_measured.then(|| self.run.tally.operator(plan.id))
    }
}

fn not_here() -> Error {
    Error::internal("a task lacks one of its inputs")
}
