//! Writes and reads under random faults. A seed fixes the faults, though not the threads' schedule.
//!
//! `ALBIREO_SEEDS=100` runs more seeds.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use albireo_rpc::FaultPlan;
use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tokio::time::{sleep, timeout};

use super::cluster::{Cluster, TINY, store, stores, wait_until};
use super::recorder::Recorder;
use crate::{Group, ProposeError, Start};

const NODES: usize = 4;
const GROUPS: [u64; 3] = [1, 2, 3];

/// What the clients of one group were told.
#[derive(Default)]
struct History {
    /// Commands in the order in which they were proposed, by term.
    proposed: HashMap<u64, Vec<Bytes>>,
    committed: HashSet<Bytes>,
    not_logged: HashSet<Bytes>,
    newest_term: u64,
    stale_reads: usize,
    reads: usize,
}

#[derive(Default)]
struct Clients {
    histories: [Mutex<History>; GROUPS.len()],
    is_over: AtomicBool,
}

impl Clients {
    fn history(&self, group: &Group) -> &Mutex<History> {
        &self.histories[(group.id().0 - GROUPS[0]) as usize]
    }

    /// Reads whenever the replica has a lease, and writes whenever it serves.
    async fn run(self: Arc<Self>, group: Group, machine: Recorder) {
        while !self.is_over.load(Relaxed) && !group.0.is_stopped() {
            sleep(Duration::from_millis(8)).await;
            let leadership = group.current_leadership();
            let term = leadership.term;
            let mut history = self.history(&group).lock();
            if group.has_lease(term) {
                history.reads += 1;
                let is_stale =
                    term < history.newest_term || machine.count() < history.committed.len();
                history.stale_reads += usize::from(is_stale);
            }
            if !leadership.is_serving {
                continue;
            }
            history.newest_term = history.newest_term.max(term);
            let proposed = history.proposed.entry(term).or_default();
            let command = Bytes::from(format!("{term:150}{:150}", proposed.len()));
            proposed.push(command.clone());
            drop(history);
            let (clients, replica) = (self.clone(), group.clone());
            group.propose_with(term, command.clone(), move |outcome| {
                let mut history = clients.history(&replica).lock();
                match outcome {
                    Ok(_) => history.committed.insert(command),
                    Err(ProposeError::NotLogged(_)) => history.not_logged.insert(command),
                    Err(ProposeError::Unknown(_)) => false,
                };
            });
        }
    }

    fn attach(self: &Arc<Self>, cluster: &Cluster, node: usize) {
        for id in GROUPS {
            tokio::spawn(
                self.clone()
                    .run(cluster.group(node, id), cluster.machine(node, id).clone()),
            );
        }
    }
}

impl History {
    fn check(&self, applied: &[Bytes]) {
        assert_eq!(self.stale_reads, 0);
        assert!(self.reads > 0 && !self.committed.is_empty());
        let set: HashSet<Bytes> = applied.iter().cloned().collect();
        assert!(self.committed.is_subset(&set) && self.not_logged.is_disjoint(&set));
        // Of each term's commands, some first ones were applied, once and in order.
        let mut terms: Vec<_> = self.proposed.iter().collect();
        terms.sort();
        let prefixes = terms
            .iter()
            .flat_map(|(_, commands)| commands.iter().take_while(|&command| set.contains(command)));
        assert!(prefixes.eq(applied));
    }
}

/// Makes three random nodes the voters, and the fourth a learner.
async fn change_members(group: Group, order: [usize; NODES]) {
    for node in order {
        let _ = group.add_learner(store(node)).await;
    }
    let _ = group.set_voters(&stores(&order[..3])).await;
}

async fn disturb(cluster: &mut Cluster, clients: &Arc<Clients>, random: &mut StdRng) {
    let id = *GROUPS.choose(random).unwrap();
    let mut order = [0, 1, 2, 3];
    order.shuffle(random);
    let leader = cluster.serving(id).map_or(order[0], |(leader, _)| leader);
    let victim = if random.random() { leader } else { order[0] };
    let pause = Duration::from_millis(random.random_range(0..1800));
    let action = random.random_range(0..9);
    println!("action {action} on node {victim}, group {id} led by {leader}, {order:?}, {pause:?}");
    match action {
        0 | 1 => {
            let victims = if action == 0 {
                vec![victim]
            } else {
                order[..random.random_range(2..=NODES)].to_vec()
            };
            for &node in &victims {
                cluster.machine(node, id).flush();
                cluster.crash(node);
            }
            sleep(pause).await;
            for node in victims {
                cluster.start(node).await;
                clients.attach(cluster, node);
            }
            return sleep(Duration::from_millis(500)).await;
        }
        2 => cluster.isolate(victim),
        3 => cluster.block(victim, &order[1..3]),
        4 => {
            let unanswered = vec![store(leader).node()];
            for &node in &order[..3] {
                cluster.node(node).network.faults().set(FaultPlan {
                    unanswered: unanswered.clone(),
                    ..FaultPlan::default()
                });
            }
        }
        5 => {
            for (_, node) in cluster.running() {
                node.network.faults().set(FaultPlan {
                    drop_rate: 0.01,
                    repeat_rate: 0.2,
                    delay_rate: 0.2,
                    max_delay_millis: 400,
                    seed: random.random(),
                    ..FaultPlan::default()
                });
            }
        }
        _ => {}
    }
    // These race with the fault, and may fail.
    let group = cluster.group(leader, id);
    if random.random() {
        tokio::spawn(async move { group.transfer_leader(store(order[1])).await });
    } else {
        tokio::spawn(change_members(group, order));
    }
    sleep(if action > 5 { pause / 20 } else { pause }).await;
    if random.random_range(0..4) > 0 {
        cluster.heal();
    }
}

async fn run(seed: u64) {
    println!("seed {seed}");
    let mut random = StdRng::seed_from_u64(seed);
    let mut cluster = Cluster::new(NODES, TINY).await;
    cluster.found(&GROUPS, &[0, 1, 2]).await;
    cluster.open(3, &GROUPS, Start::Blank).await.unwrap();
    let clients = Arc::new(Clients::default());
    (0..NODES).for_each(|node| clients.attach(&cluster, node));
    for id in GROUPS {
        wait_until("a first read", || {
            clients.history(&cluster.group(0, id)).lock().reads > 1
        })
        .await;
    }
    for _ in 0..12 {
        disturb(&mut cluster, &clients, &mut random).await;
        assert!(
            cluster
                .running()
                .all(|(_, node)| node.host.failed().is_none())
        );
    }
    cluster.heal();
    clients.is_over.store(true, Relaxed);

    let settle = async |id: u64| {
        // Once every node is a member, all must come to hold the same.
        loop {
            let (leader, _) = cluster.leader(id).await;
            let group = cluster.group(leader, id);
            let added = join_all((0..NODES).map(|node| group.add_learner(store(node)))).await;
            let applied = cluster.machine(leader, id).commands();
            sleep(Duration::from_millis(200)).await;
            if added.iter().all(Result::is_ok)
                && (0..NODES).all(|node| cluster.machine(node, id).commands() == applied)
            {
                return clients.history(&group).lock().check(&applied);
            }
        }
    };
    let settled = timeout(Duration::from_secs(60), join_all(GROUPS.map(settle))).await;
    settled.expect("the replicas never agreed");
}

#[tokio::test]
async fn faults_lose_double_and_reorder_nothing_and_no_read_is_stale() {
    let seeds = std::env::var("ALBIREO_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        run(seed).await;
    }
}
