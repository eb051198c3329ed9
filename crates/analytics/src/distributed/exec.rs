//! Stages as a DataFusion plan: a fragment for each, with the library's network boundaries between them.
//!
//! The boundaries are placed by hand, and not by the library's planner. That one would drop a boundary between
//! two single tasks, even if they belong on different nodes.

use std::fmt;
use std::sync::Arc;

use datafusion_common::tree_node::TreeNodeRecursion;
use datafusion_common::{DataFusionError, Result, internal_datafusion_err};
use datafusion_distributed::{
    BroadcastExec, DistributedExec, DistributedTaskContext, NetworkBoundary, NetworkBroadcastExec,
    NetworkCoalesceExec, NetworkShuffleExec,
};
use datafusion_execution::{SendableRecordBatchStream, TaskContext};
use datafusion_physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion_physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion_physical_plan::repartition::RepartitionExec;
use datafusion_physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::exchange::{address_column, frame_schema};
use super::fragment::{Exchange, Fragment, Stage};
use super::task::Task;
use super::transport::Transport;

/// The plan that the coordinator executes. It gives no rows: the last stage hands those to its run.
pub fn plan_of(last: &Stage) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = stage_plan(last)?;
    Ok(match last.inputs.is_empty() {
        true => plan,
        false => Arc::new(DistributedExec::new(plan)),
    })
}

fn stage_plan(stage: &Stage) -> Result<Arc<dyn ExecutionPlan>> {
    let inputs = stage.inputs.iter().map(stage_plan).collect::<Result<_>>()?;
    let fragment = &stage.fragment;
    let plan = FragmentExec::plan(fragment.clone(), inputs);
    let Some(output) = &fragment.output else {
        return Ok(plan);
    };
    let senders = fragment.nodes.len();
    let boundary: Box<dyn NetworkBoundary> = match output.exchange {
        Exchange::Gather => Box::new(NetworkCoalesceExec::try_new(plan, senders, 1)?),
        Exchange::Broadcast => {
            let copies = Arc::new(BroadcastExec::new(plan, 1));
            Box::new(NetworkBroadcastExec::try_new(copies, senders)?)
        }
        Exchange::Shuffle(_) => {
            let by_address = Partitioning::Hash(vec![address_column()], 1);
            let parts = Arc::new(RepartitionExec::try_new(plan, by_address)?);
            Box::new(NetworkShuffleExec::try_new(parts, senders)?)
        }
    };
    let mut named = boundary.input_stage().clone();
    if let datafusion_distributed::Stage::Local(local) = &mut named {
        let id = format!("{:032x}", fragment.statement.run.0);
        local.query_id = id.parse().map_err(external)?;
        local.num = fragment.stage;
    }
    Ok(boundary.with_input_stage(named)?)
}

/// The fragment of a stage's plan, which may be under a broadcast or a repartition.
pub fn fragment_of(plan: &Arc<dyn ExecutionPlan>) -> Option<&Fragment> {
    match plan.downcast_ref::<FragmentExec>() {
        Some(exec) => Some(&exec.fragment),
        None => fragment_of(plan.children().first()?),
    }
}

/// Gives one partition of frames. The task uses all of its node's threads to make them.
struct FragmentExec {
    fragment: Arc<Fragment>,
    inputs: Vec<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
}

impl FragmentExec {
    fn plan(
        fragment: Arc<Fragment>,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Arc<dyn ExecutionPlan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(frame_schema()),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self {
            fragment,
            inputs,
            properties: Arc::new(properties),
        })
    }
}

impl ExecutionPlan for FragmentExec {
    fn name(&self) -> &str {
        "FragmentExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inputs.iter().collect()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Self::plan(self.fragment.clone(), inputs))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let task = Task {
            node: Transport::node_in(&context)?,
            fragment: self.fragment.clone(),
            index: DistributedTaskContext::from_ctx(&context).task_index,
            inputs: self.inputs.clone(),
            context,
        };
        // The library's cache may keep this stream long after the query, so the task must not live inside it.
        let (sender, mut frames) = mpsc::channel(2);
        let mut running = JoinSet::new();
        running.spawn(task.run(sender));
        let frames = stream::poll_fn(move |context| frames.poll_recv(context)).map(Ok);
        let outcome = stream::poll_fn(move |context| running.poll_join_next(context));
        let failure = outcome.filter_map(async |outcome| match outcome {
            Ok(outcome) => outcome.err().map(external).map(Err),
            Err(error) => Some(Err(external(error))),
        });
        let frames = RecordBatchStreamAdapter::new(frame_schema(), frames.chain(failure));
        Ok(Box::pin(frames))
    }
}

impl fmt::Debug for FragmentExec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "FragmentExec: stage={}", self.fragment.stage)
    }
}

impl DisplayAs for FragmentExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

#[derive(Debug)]
pub struct FragmentCodec;

impl PhysicalExtensionCodec for FragmentCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let fragment = postcard::from_bytes(bytes).map_err(external)?;
        Ok(FragmentExec::plan(fragment, inputs.to_vec()))
    }

    fn try_encode(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let exec = plan.downcast_ref::<FragmentExec>();
        let exec =
            exec.ok_or_else(|| internal_datafusion_err!("{} is no fragment", plan.name()))?;
        postcard::to_io(&exec.fragment, bytes).map_err(external)?;
        Ok(())
    }
}

pub fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
