//! Finds deadlocks that pass through several shards.
//!
//! A node on which a wait has lasted a while collects the waits of all nodes. They are seen at different moments, so a
//! cycle among them may never have existed. It therefore collects them again, and trusts only what both rounds show:
//! that all held at once, between the rounds (Ho and Ramamoorthy, 1982). Several nodes may find one cycle, and all pick
//! the same victim, its highest transaction.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use albireo_rpc::Request;
use albireo_shard::{Remedy, TransactionId, Wait, Watchlist};
use albireo_types::NodeId;
use futures::future::join_all;
use hashbrown::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{RECHECK_INTERVAL, ask_briefly};
use crate::database::Database;

/// Most waits end sooner, and cost no message.
pub(super) const SUSPICIOUS_AGE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PlacedWait {
    pub node: NodeId,
    pub tenure: u64,
    pub wait: Wait,
}

#[derive(Clone, Serialize, Deserialize)]
struct ListWaits;

impl Request for ListWaits {
    const NAME: &'static str = "recovery.list_waits";
    type Reply = Vec<PlacedWait>;
}

#[derive(Clone, Serialize, Deserialize)]
struct EndWait(PlacedWait);

impl Request for EndWait {
    const NAME: &'static str = "recovery.end_wait";
    type Reply = ();
}

pub(super) fn serve(database: &Database) {
    let (node, watchlist) = (database.node_id(), database.host().watchlist().clone());
    database
        .network()
        .serve(move |_, ListWaits| std::future::ready(Ok(local_waits(node, &watchlist))));
    let watchlist = database.host().watchlist().clone();
    database.network().serve(move |_, EndWait(placed)| {
        let (tenures, wait) = (watchlist.tenures(), placed.wait);
        if let Some(tenure) = tenures.iter().find(|tenure| tenure.id() == placed.tenure) {
            tenure.apply_remedy(wait.transaction, wait.id, wait.remedy);
        }
        std::future::ready(Ok(()))
    });
}

fn local_waits(node: NodeId, watchlist: &Watchlist) -> Vec<PlacedWait> {
    let mut placed = Vec::new();
    for tenure in watchlist.tenures() {
        let (waits, tenure) = (tenure.waits().into_iter(), tenure.id());
        placed.extend(waits.map(|wait| PlacedWait { node, tenure, wait }));
    }
    placed
}

async fn all_waits(database: &Database) -> Vec<PlacedWait> {
    let nodes = database.master().live_nodes().into_iter();
    let answers = join_all(nodes.map(|node| ask_briefly(database, node, &ListWaits))).await;
    answers.into_iter().flatten().flatten().collect()
}

#[derive(Default)]
pub(super) struct Detector {
    last_search: Option<Instant>,
}

impl Detector {
    /// Ends the deadlocks that this node's waits may be part of, and tells whether it has any waits.
    pub async fn examine(&mut self, database: &Database) -> bool {
        let local = local_waits(database.node_id(), database.host().watchlist());
        // A cycle is nearly always closed by a new wait, and otherwise by a lock that changes hands.
        let needs_search = |placed: &PlacedWait| {
            let Some(suspicious_for) = placed.wait.age.checked_sub(SUSPICIOUS_AGE) else {
                return false;
            };
            self.last_search
                .is_none_or(|last| last.elapsed() >= suspicious_for.min(RECHECK_INTERVAL))
        };
        if local.iter().any(needs_search) {
            self.last_search = Some(Instant::now());
            let first = all_waits(database).await;
            if !choose_remedies(first.clone()).is_empty() {
                let lasting = in_both(first, all_waits(database).await);
                for placed in choose_remedies(lasting) {
                    database.network().send(placed.node, &EndWait(placed));
                }
            }
        }
        !local.is_empty()
    }
}

pub(super) fn in_both(first: Vec<PlacedWait>, mut second: Vec<PlacedWait>) -> Vec<PlacedWait> {
    let first: HashMap<_, _> = first
        .into_iter()
        .map(|placed| ((placed.tenure, placed.wait.id), placed.wait))
        .collect();
    second.retain_mut(|PlacedWait { tenure, wait, .. }| {
        let earlier = first.get(&(*tenure, wait.id));
        let Some(earlier) = earlier.filter(|earlier| earlier.remedy == wait.remedy) else {
            return false;
        };
        wait.awaited.retain(|other| earlier.awaited.contains(other));
        true
    });
    second
}

/// The waits to end, each by its own remedy, so that no cycle is left. A transaction fails only for a cycle that no
/// order of the queues would end.
pub(super) fn choose_remedies(waits: Vec<PlacedWait>) -> Vec<PlacedWait> {
    let mut graph = Graph::default();
    for placed in waits {
        graph
            .0
            .entry(placed.wait.transaction)
            .or_default()
            .push(placed);
    }
    graph.drop_dead_ends();
    let mut chosen = Vec::new();
    for remedy in [Remedy::Fail, Remedy::ServeOutOfTurn] {
        let counts = |wait: &Wait| remedy == Remedy::ServeOutOfTurn || wait.remedy == Remedy::Fail;
        for transaction in graph.0.keys().rev().copied().collect::<Vec<_>>() {
            let waits = graph.0.remove(&transaction).unwrap_or_default();
            let (ended, kept): (Vec<_>, Vec<_>) = waits.into_iter().partition(|placed| {
                placed.wait.remedy == remedy && graph.leads_back(&placed.wait, counts)
            });
            chosen.extend(ended);
            graph.0.insert(transaction, kept);
        }
    }
    chosen
}

/// The waits of each transaction. It goes on only when all of them have ended.
#[derive(Default)]
struct Graph(BTreeMap<TransactionId, Vec<PlacedWait>>);

impl Graph {
    /// Removes, in linear time, the transactions from which no cycle can be reached. That is usually all of them.
    fn drop_dead_ends(&mut self) {
        let mut awaited_by = HashMap::<_, Vec<_>>::new();
        let mut obstacles = HashMap::<_, usize>::new();
        for (&waiter, waits) in &self.0 {
            let awaited = waits.iter().flat_map(|placed| &placed.wait.awaited);
            let count = obstacles.entry(waiter).or_default();
            for &other in awaited.filter(|other| self.0.contains_key(other)) {
                awaited_by.entry(other).or_default().push(waiter);
                *count += 1;
            }
        }
        let free = obstacles.iter().filter(|(_, count)| **count == 0);
        let mut free: Vec<_> = free.map(|(waiter, _)| *waiter).collect();
        while let Some(transaction) = free.pop() {
            self.0.remove(&transaction);
            for waiter in awaited_by.remove(&transaction).unwrap_or_default() {
                let count = obstacles.entry(waiter).or_default();
                *count -= 1;
                free.extend((*count == 0).then_some(waiter));
            }
        }
    }

    /// Whether a path of waits that `count` leads from `start` back to its transaction.
    fn leads_back(&self, start: &Wait, counts: impl Fn(&Wait) -> bool) -> bool {
        let (mut unexplored, mut seen) = (start.awaited.clone(), HashSet::new());
        while let Some(transaction) = unexplored.pop() {
            if transaction == start.transaction {
                return true;
            }
            if seen.insert(transaction) {
                let waits = self.0.get(&transaction).into_iter().flatten();
                let waits = waits.map(|placed| &placed.wait).filter(|wait| counts(wait));
                unexplored.extend(waits.flat_map(|wait| &wait.awaited));
            }
        }
        false
    }
}
