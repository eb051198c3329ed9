//! Money moves between shards while nodes, leaders and messages fail.
//!
//! Each transfer also writes a receipt under a key of its own, and adds to two balances. So a transfer that was
//! applied twice, in part, or after an error that said "nothing happened", shows in the end. `ALBIREO_SEEDS=N` runs more.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use albireo_rpc::FaultPlan;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

const ACCOUNTS: u32 = 40;
/// Counts the transactions that stay on the receipts' shard.
const COUNTER: u32 = 2999;
const FIRST_RECEIPT: u32 = 3000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Committed,
    Failed,
    Unknown,
}

#[derive(Default)]
struct Bank {
    nodes: Mutex<Vec<Database>>,
    next_receipt: AtomicU32,
    fates: Mutex<BTreeMap<u32, Fate>>,
    is_closing: AtomicBool,
}

impl Bank {
    fn begin(&self, random: &mut StdRng) -> Transaction {
        let nodes = self.nodes.lock();
        let isolation = [ReadCommitted, ReadCommitted, Serializable][random.random_range(0..3)];
        nodes[random.random_range(0..nodes.len())].begin(isolation)
    }

    fn has_lost(&self, node: SocketAddr) -> bool {
        !self
            .nodes
            .lock()
            .iter()
            .any(|running| running.network().address() == node)
    }

    async fn transfer(&self, random: &mut StdRng) {
        let receipt = FIRST_RECEIPT + self.next_receipt.fetch_add(1, Ordering::Relaxed);
        let (from, to) = (
            random.random_range(0..ACCOUNTS),
            random.random_range(0..ACCOUNTS),
        );
        let mut transaction = self.begin(random);
        if random.random_bool(0.2) {
            transaction.set_lock_mode(Locking::Optimistic);
        }
        let coordinator = transaction.database.network().address();
        let is_on_one_shard = random.random_bool(0.3);
        let work = async {
            if is_on_one_shard {
                transaction.add(COUNTER, 1).await?;
                transaction.add(receipt, 1).await?;
            } else {
                transaction.add(from, -1).await?;
                transaction.add(to, 1).await?;
                transaction
                    .add(receipt, i64::from(from * ACCOUNTS + to + 2))
                    .await?;
            }
            transaction.commit().await
        };
        let fate = match state(work.await) {
            None => Fate::Committed,
            Some(SqlState::STATEMENT_COMPLETION_UNKNOWN) => Fate::Unknown,
            Some(SqlState::SERIALIZATION_FAILURE | SqlState::DEADLOCK_DETECTED) => Fate::Failed,
            Some(SqlState::ADMIN_SHUTDOWN) if self.has_lost(coordinator) => Fate::Failed,
            Some(other) => panic!("a transfer failed with {other:?}"),
        };
        self.fates.lock().insert(receipt, fate);
    }

    /// Checks one snapshot, which must have every transfer that was acknowledged before it.
    async fn audit(&self, mut auditor: Transaction) -> Result<()> {
        let known = self.fates.lock().clone();
        let rows: BTreeMap<u32, i64> = auditor
            .try_rows_in(TABLE, KeyRange::ALL)
            .await?
            .into_iter()
            .collect();
        let mut balances = BTreeMap::from_iter((0..ACCOUNTS).map(|account| (account, 0)));
        for (_, &value) in rows.range(FIRST_RECEIPT..).filter(|(_, value)| **value > 1) {
            let accounts = value as u32 - 2;
            *balances.entry(accounts / ACCOUNTS).or_default() -= 1;
            *balances.entry(accounts % ACCOUNTS).or_default() += 1;
        }
        balances.insert(
            COUNTER,
            rows.range(FIRST_RECEIPT..)
                .filter(|(_, value)| **value == 1)
                .count() as i64,
        );
        for (account, balance) in balances {
            assert_eq!(
                rows.get(&account).copied().unwrap_or(0),
                balance,
                "account {account}"
            );
        }
        for (receipt, fate) in known.into_iter().filter(|(_, fate)| *fate != Fate::Unknown) {
            assert_eq!(
                rows.contains_key(&receipt),
                fate == Fate::Committed,
                "receipt {receipt}"
            );
        }
        Ok(())
    }

    async fn serve(self: Arc<Bank>, seed: u64) {
        let mut random = StdRng::seed_from_u64(seed);
        while !self.is_closing.load(Ordering::Relaxed) {
            if random.random_bool(0.9) {
                self.transfer(&mut random).await;
            } else {
                let auditor = self.begin(&mut random);
                let coordinator = auditor.database.network().address();
                if let Err(error) = self.audit(auditor).await {
                    assert!(
                        Some(error.state) == REFUSED || self.has_lost(coordinator),
                        "{error}"
                    );
                }
            }
        }
    }

    fn committed(&self) -> usize {
        self.fates
            .lock()
            .values()
            .filter(|fate| **fate == Fate::Committed)
            .count()
    }

    async fn makes_progress(&self) {
        let before = self.committed();
        eventually("transfers commit", async || self.committed() >= before + 20).await;
    }
}

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Reshaping,
    BadMessages,
    Partitions,
    Crashes,
}

async fn strike(trouble: Trouble, fixture: &mut Fixture, bank: &Bank, random: &mut StdRng) {
    let victim = random.random_range(0..3);
    match trouble {
        Trouble::Reshaping => {
            for _ in 0..3 {
                fixture.disturb(random, 0..ACCOUNTS).await;
            }
        }
        Trouble::BadMessages => {
            for node in fixture.cluster.running_nodes() {
                node.network().faults().set(FaultPlan {
                    drop_rate: 0.003,
                    repeat_rate: 0.1,
                    delay_rate: 0.1,
                    max_delay_millis: 20,
                    seed: random.random(),
                    ..FaultPlan::default()
                });
            }
            bank.makes_progress().await;
        }
        Trouble::Partitions => {
            let victim = fixture.cluster.node(victim);
            let others = victim
                .master()
                .members()
                .into_iter()
                .filter(|&node| node != victim.node_id());
            let (others, kind) = (Vec::from_iter(others), random.random_range(0..3));
            victim.network().faults().set(FaultPlan {
                blocked: if kind == 1 {
                    Vec::new()
                } else {
                    others.clone()
                },
                unanswered: if kind == 2 { Vec::new() } else { others },
                ..FaultPlan::default()
            });
            tokio::time::sleep(Duration::from_millis(random.random_range(500..2000))).await;
        }
        Trouble::Crashes => {
            let id = fixture.cluster.node(victim).node_id();
            bank.nodes.lock().retain(|node| node.node_id() != id);
            fixture.cluster.crash(victim).await;
            bank.makes_progress().await;
            fixture.cluster.restart(victim).await;
            *bank.nodes.lock() = fixture.cluster.running_nodes();
        }
    }
    fixture
        .cluster
        .running_nodes()
        .iter()
        .for_each(|node| node.network().faults().heal());
}

async fn run(trouble: Trouble) {
    let seeds = std::env::var("ALBIREO_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let mut fixture = Fixture::start_with(Shape::Spread, |settings| {
            settings.patience = Duration::from_secs(3)
        })
        .await;
        let bank = Arc::new(Bank {
            nodes: Mutex::new(fixture.cluster.running_nodes()),
            ..Bank::default()
        });
        let tellers: Vec<_> = (0..8)
            .map(|_| tokio::spawn(bank.clone().serve(random.random())))
            .collect();
        for _ in 0..3 {
            bank.makes_progress().await;
            strike(trouble, &mut fixture, &bank, &mut random).await;
        }
        bank.makes_progress().await;
        bank.is_closing.store(true, Ordering::Relaxed);
        futures::future::try_join_all(tellers).await.unwrap();
        for node in fixture.cluster.running_nodes() {
            bank.audit(node.begin(ReadCommitted)).await.unwrap();
        }
        fixture.check_replicas(TABLE).await;
        // No lock is left behind.
        fixture
            .set_all((0..ACCOUNTS).map(|account| (account, 0)))
            .await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn money_is_safe_while_shards_split_merge_and_change_leaders() {
    run(Trouble::Reshaping).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn money_is_safe_while_messages_are_lost_repeated_and_delayed() {
    run(Trouble::BadMessages).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn money_is_safe_in_full_and_one_way_partitions() {
    run(Trouble::Partitions).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn money_is_safe_while_nodes_lose_power() {
    run(Trouble::Crashes).await
}
