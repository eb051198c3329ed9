//! What a task is told, and how a chosen plan is cut into that.

use std::sync::Arc;

use albireo_engine::analytic::SharedScan;
use albireo_expr::Expr;
use albireo_sql::explain::StageLabel;
use albireo_sql::plan::Plan;
use albireo_txn::{KeyRange, Keyspace};
use albireo_types::{CommitTs, FormatSettings, NodeId, Result, TimeZone, Timestamp, Type};
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::planner::{Site, Step};
use super::run::RunId;
use super::settle::Constants;
use super::team::Team;

/// What all the fragments of one attempt at a query share.
#[derive(Serialize, Deserialize)]
pub struct Statement {
    pub run: RunId,
    pub coordinator: NodeId,
    pub format: Format,
    /// Indexed by `VarId`.
    pub types: Vec<Type>,
    pub constants: Arc<Constants>,
    /// Under EXPLAIN ANALYZE.
    pub is_measured: bool,
}

/// The session's `FormatSettings`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Format {
    zone: String,
    extra_float_digits: i32,
    now: i64,
}

/// The part of a plan that one stage runs.
#[derive(Serialize, Deserialize)]
pub struct Fragment {
    pub statement: Arc<Statement>,
    /// Stages are numbered from 1, each after its inputs.
    pub stage: usize,
    /// Of each task.
    pub nodes: Vec<NodeId>,
    pub plan: Plan,
    /// By `Plan::id`.
    pub scans: HashMap<usize, FragmentScan>,
    pub inputs: Vec<Input>,
    /// `None` for the last stage, whose rows go to the session.
    pub output: Option<Output>,
}

#[derive(Serialize, Deserialize)]
pub struct FragmentScan {
    pub space: Keyspace,
    pub at: CommitTs,
    ranges: Ranges,
}

#[derive(Serialize, Deserialize)]
enum Ranges {
    Same(Vec<KeyRange>),
    ByTask(Vec<Vec<KeyRange>>),
}

#[derive(Serialize, Deserialize)]
pub struct Input {
    /// The `Plan::id` of its placeholder.
    pub id: usize,
    pub stage: usize,
    pub senders: Vec<NodeId>,
}

#[derive(Serialize, Deserialize)]
pub struct Output {
    pub exchange: Exchange,
    pub receivers: Vec<NodeId>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Exchange {
    Gather,
    Broadcast,
    Shuffle(Vec<Expr>),
}

/// A fragment, and the stages that feed its `inputs`.
pub struct Stage {
    pub fragment: Arc<Fragment>,
    pub inputs: Vec<Stage>,
}

pub struct Cutter<'a> {
    pub statement: Arc<Statement>,
    pub team: &'a Team,
    /// By `Plan::id`.
    pub scans: &'a [(usize, &'a SharedScan)],
    /// For each stage but the last, the operator under which EXPLAIN shows it.
    pub labels: Vec<(usize, StageLabel)>,
}

/// The leaves of one fragment.
#[derive(Default)]
struct Leaves {
    scans: HashMap<usize, FragmentScan>,
    inputs: Vec<(Input, Stage)>,
}

impl Cutter<'_> {
    pub fn cut(&mut self, root: &Step, output: Option<Output>) -> Stage {
        let mut leaves = Leaves::default();
        let plan = self.assemble(root, &mut leaves);
        let (inputs, stages) = leaves.inputs.into_iter().unzip();
        let number = self.labels.len() + 1;
        if let Some(output) = &output {
            let label = StageLabel {
                number,
                exchange: output.exchange.name(),
                is_partial: root.plan.id != root.origin,
            };
            self.labels.push((root.origin, label));
        }
        let fragment = Fragment {
            statement: self.statement.clone(),
            stage: number,
            nodes: self.nodes_at(&root.site),
            plan,
            scans: leaves.scans,
            inputs,
            output,
        };
        Stage {
            fragment: Arc::new(fragment),
            inputs: stages,
        }
    }

    fn assemble(&mut self, step: &Step, leaves: &mut Leaves) -> Plan {
        let mut plan = Plan::clone(&step.plan);
        if let Site::Spread(spread) = &step.site {
            plan.rows *= spread.share;
        }
        if let Some(exchange) = step.exchange.clone() {
            let output = Output {
                exchange,
                receivers: self.nodes_at(&step.site),
            };
            let stage = self.cut(&step.inputs[0], Some(output));
            let input = Input {
                id: plan.id,
                stage: stage.fragment.stage,
                senders: stage.fragment.nodes.clone(),
            };
            leaves.inputs.push((input, stage));
            return plan;
        }
        if let Some((id, scan)) = self.scans.iter().find(|(id, _)| *id == plan.id) {
            let ranges = match step.site {
                Site::Spread(_) => Ranges::ByTask(self.team.divisions[id].ranges.clone()),
                Site::Coordinator | Site::Everywhere => Ranges::Same(scan.ranges.clone()),
            };
            let (space, at) = (scan.space, scan.at);
            leaves.scans.insert(*id, FragmentScan { space, at, ranges });
        }
        for (blank, input) in plan.inputs_mut().into_iter().zip(&step.inputs) {
            *blank = self.assemble(input, leaves);
        }
        plan
    }

    fn nodes_at(&self, site: &Site) -> Vec<NodeId> {
        match site {
            Site::Coordinator => vec![self.team.coordinator],
            Site::Everywhere | Site::Spread(_) => self.team.nodes.clone(),
        }
    }
}

impl FragmentScan {
    pub fn ranges(&self, task: usize) -> &[KeyRange] {
        match &self.ranges {
            Ranges::Same(ranges) => ranges,
            Ranges::ByTask(ranges) => &ranges[task],
        }
    }
}

impl Exchange {
    fn name(&self) -> &'static str {
        match self {
            Self::Gather => "Gather",
            Self::Broadcast => "Broadcast",
            Self::Shuffle(_) => "Shuffle",
        }
    }

    pub fn keys(&self) -> &[Expr] {
        match self {
            Self::Shuffle(keys) => keys,
            Self::Gather | Self::Broadcast => &[],
        }
    }
}

impl Format {
    pub fn of(settings: &FormatSettings) -> Self {
        Self {
            zone: settings.zone.name().to_owned(),
            extra_float_digits: settings.extra_float_digits,
            now: settings.now.0,
        }
    }

    pub fn settings(&self) -> Result<FormatSettings> {
        Ok(FormatSettings {
            zone: TimeZone::parse(&self.zone)?,
            extra_float_digits: self.extra_float_digits,
            now: Timestamp(self.now),
        })
    }
}
