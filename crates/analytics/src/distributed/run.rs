//! One attempt at a query, on one node, and the calls by which the nodes keep it together.
//!
//! A worker joins a run with its first task, and then asks the coordinator to tell it when the run ends. That call
//! also returns if the coordinator dies or falls silent, so tasks outlive neither their statement nor its node.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_engine::analytic::BatchStream;
use albireo_rpc::{Network, Request};
use albireo_types::{Error, Result};
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::figures::{Figures, Tally};
use super::fragment::Statement;
use super::lost;
use super::settle::LocalInputs;
use crate::environment::RunEnvironment;
use crate::key_set::KeySet;

/// Once one receiver wants rows, the others have as long again as it took, and at least this, to say which. They
/// may be waiting for that one, so after it the task starts without any keys.
const DEMAND_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId(pub u128);

pub struct Run {
    pub environment: Arc<RunEnvironment>,
    pub tally: Tally,
    /// Empty but on the coordinator.
    pub local: Arc<LocalInputs>,
    /// On the coordinator, where the last stage leaves its rows.
    result: Mutex<Option<oneshot::Sender<Result<BatchStream>>>>,
    /// By stage.
    demands: Mutex<HashMap<usize, watch::Sender<Demands>>>,
    ended: CancellationToken,
}

/// A receiver's answer to a stage's header.
#[derive(Clone, Serialize, Deserialize)]
pub struct Demand {
    pub run: RunId,
    pub stage: usize,
    pub receiver: usize,
    /// It wants only the rows whose columns at these positions are among the keys. `None` if it wants no rows.
    pub keys: Option<Vec<(usize, Arc<KeySet>)>>,
}

#[derive(Clone, Default)]
pub struct Demands {
    by_receiver: BTreeMap<usize, Demand>,
    is_complete: bool,
}

/// Answered when the run has ended on its coordinator.
#[derive(Clone, Serialize, Deserialize)]
struct AwaitEnd(RunId);

/// Asks what a node's tasks have done so far.
#[derive(Clone, Serialize, Deserialize)]
pub struct GetFigures(pub RunId);

impl Request for Demand {
    const NAME: &'static str = "reports.demand";
    type Reply = ();
}

impl Request for AwaitEnd {
    const NAME: &'static str = "reports.await_end";
    type Reply = ();
}

impl Request for GetFigures {
    const NAME: &'static str = "reports.figures";
    type Reply = Figures;
}

/// The runs that this node takes part in.
#[derive(Default)]
pub struct Runs(Mutex<HashMap<RunId, Arc<Run>>>);

/// Ends a run when it is dropped.
pub struct Membership {
    runs: Arc<Runs>,
    id: RunId,
}

impl Runs {
    pub fn serve(network: &Network) -> Arc<Self> {
        let all = Arc::new(Self::default());
        let runs = all.clone();
        network.serve(move |_, demand: Demand| {
            ready(runs.get(demand.run).map(|run| run.take_demand(demand)))
        });
        let runs = all.clone();
        network.serve(move |_, AwaitEnd(id)| {
            let ended = runs.get(id).map(|run| run.ended.clone());
            async move {
                if let Ok(ended) = ended {
                    ended.cancelled().await;
                }
                Ok(())
            }
        });
        let runs = all.clone();
        network.serve(move |_, GetFigures(id)| {
            let figures = runs.get(id).map(|run| run.tally.figures());
            ready(Ok(figures.unwrap_or_default()))
        });
        all
    }

    /// On the coordinator.
    pub fn begin(
        self: &Arc<Self>,
        statement: &Statement,
        local: Arc<LocalInputs>,
        result: oneshot::Sender<Result<BatchStream>>,
    ) -> Result<(Arc<Run>, Membership)> {
        let run = Run::new(statement, local, Some(result))?;
        self.0.lock().insert(statement.run, run.clone());
        Ok((run, self.membership(statement.run)))
    }

    /// For each task.
    pub fn join(self: &Arc<Self>, statement: &Statement, network: &Network) -> Result<Arc<Run>> {
        if statement.coordinator == network.node() {
            return self.get(statement.run);
        }
        let mut runs = self.0.lock();
        if let Some(run) = runs.get(&statement.run) {
            return Ok(run.clone());
        }
        let run = Run::new(statement, Arc::default(), None)?;
        runs.insert(statement.run, run.clone());
        drop(runs);
        let membership = self.membership(statement.run);
        let end = network.call(statement.coordinator, &AwaitEnd(statement.run));
        tokio::spawn(async move {
            // With or without an answer, the run is over here.
            end.await.ok();
            drop(membership);
        });
        Ok(run)
    }

    fn get(&self, id: RunId) -> Result<Arc<Run>> {
        self.0.lock().get(&id).cloned().ok_or_else(ended)
    }

    fn membership(self: &Arc<Self>, id: RunId) -> Membership {
        Membership {
            runs: self.clone(),
            id,
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let run = self.runs.0.lock().remove(&self.id);
        if let Some(run) = run {
            run.ended.cancel();
            run.environment.abandon();
        }
    }
}

impl Run {
    fn new(
        statement: &Statement,
        local: Arc<LocalInputs>,
        result: Option<oneshot::Sender<Result<BatchStream>>>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            environment: RunEnvironment::new(statement.format.settings()?),
            tally: Tally::default(),
            local,
            result: Mutex::new(result),
            demands: Mutex::default(),
            ended: CancellationToken::new(),
        }))
    }

    /// Drops the work if the run ends first.
    pub async fn until_end<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.ended.run_until_cancelled(work).await {
            // An error may then be only the echo of that.
            Some(outcome) if !self.ended.is_cancelled() => outcome,
            _ => Err(ended()),
        }
    }

    /// Only the first result counts.
    pub fn hand_over(&self, result: Result<BatchStream>) {
        if let Some(session) = self.result.lock().take() {
            session.send(result).ok();
        }
    }

    /// Waits until the stage's rows are wanted, or all its receivers have refused them.
    pub async fn demands_on(&self, stage: usize, receivers: usize) -> Demands {
        let mut demands = self.demands_for(stage).subscribe();
        let has_all = |demands: &Demands| demands.by_receiver.len() == receivers;
        let is_ready = |demands: &Demands| has_all(demands) || demands.is_wanted();
        let announced = Instant::now();
        // The channel lives as long as `self`, so these end only as they should.
        demands.wait_for(is_ready).await.ok();
        let patience = announced.elapsed().max(DEMAND_PATIENCE);
        let rest = tokio::time::timeout(patience, demands.wait_for(has_all));
        rest.await.ok();
        let mut demands = demands.borrow().clone();
        demands.is_complete = has_all(&demands);
        demands
    }

    fn take_demand(&self, demand: Demand) {
        self.demands_for(demand.stage).send_modify(|demands| {
            demands.by_receiver.insert(demand.receiver, demand);
        });
    }

    fn demands_for(&self, stage: usize) -> watch::Sender<Demands> {
        self.demands.lock().entry(stage).or_default().clone()
    }
}

impl Demands {
    pub fn is_wanted(&self) -> bool {
        self.by_receiver
            .values()
            .any(|demand| demand.keys.is_some())
    }

    /// The values of a column that some receiver wants, unless one may want any.
    pub fn keys_of(&self, column: usize) -> Option<Arc<KeySet>> {
        let wanted = self.by_receiver.values();
        let wanted = wanted.filter_map(|demand| demand.keys.as_ref());
        let smallest = wanted.map(|keys| {
            let on_column = keys.iter().filter(|(position, _)| *position == column);
            on_column
                .map(|(_, keys)| keys)
                .min_by_key(|keys| keys.count())
                .cloned()
        });
        let sets: Option<_> = smallest.collect();
        sets.filter(|_| self.is_complete).map(KeySet::union)
    }
}

fn ended() -> Error {
    lost("a node has lost touch with the query's coordinator")
}
