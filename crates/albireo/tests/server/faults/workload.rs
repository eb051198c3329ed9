//! Clients that read and append to lists at every isolation level, through any node, and record what they see.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Config};

use super::history::{Element, Key, Level, Lists, Outcome, Transaction};
use crate::support::{Cluster, PATIENCE, connect};

/// A key's table is its remainder. Every append changes a global index, and another that is local in `hashed`.
pub const TABLES: [&str; 2] = ["hashed", "plain"];

const CLIENTS: u64 = 6;
/// Clients use a window of this many keys, which moves on so that lists stay short.
const WINDOW: Key = 12;
const APPENDS_FOR_EACH_KEY: u64 = 24;

/// A paused or isolated node answers nothing, so its clients move to another.
const CLIENT_PATIENCE: Duration = Duration::from_secs(15);

/// Retry, deadlock, unknown outcome, and a node that is being stopped.
const EXPECTED_STATES: [&str; 4] = ["40001", "40P01", "40003", "57P01"];

/// A bug in how transactions are run, which the checks must notice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PlantedBug {
    /// SERIALIZABLE transactions are not validated.
    SkipsValidation,
    /// A commit is sometimes applied again, as by a careless retry.
    RetriesCommitted,
    /// A commit is sometimes acknowledged and not applied.
    AcknowledgesEarly,
}

pub struct Workload {
    shared: Arc<Shared>,
    clients: JoinSet<()>,
}

struct Shared {
    nodes: Vec<Config>,
    bug: Option<PlantedBug>,
    history: Mutex<Vec<Transaction>>,
    unexpected_errors: Mutex<Vec<String>>,
    last_element: AtomicU64,
    commits: AtomicU64,
    is_stopping: AtomicBool,
}

impl Workload {
    pub async fn start(cluster: &Cluster, seed: u64, bug: Option<PlantedBug>) -> Workload {
        let schema = "
            CREATE TABLE hashed (key int PRIMARY KEY, list bigint[], last bigint UNIQUE, length int)
                WITH (shard_by = 'hash(key)', shards = 4);
            CREATE INDEX ON hashed (length);
            CREATE TABLE plain (key int PRIMARY KEY, list bigint[], last bigint UNIQUE, length int);
            CREATE INDEX ON plain (length)";
        cluster
            .connect(0)
            .await
            .batch_execute(schema)
            .await
            .unwrap();
        let shared = Arc::new(Shared {
            nodes: cluster.nodes.iter().map(|node| node.config()).collect(),
            bug,
            history: Mutex::default(),
            unexpected_errors: Mutex::default(),
            last_element: AtomicU64::new(0),
            commits: AtomicU64::new(0),
            is_stopping: AtomicBool::new(false),
        });
        let random = |client| StdRng::seed_from_u64(seed * CLIENTS + client);
        let clients = (0..CLIENTS)
            .map(|client| shared.clone().run_client(random(client)))
            .collect();
        Workload { shared, clients }
    }

    /// Waits until `count` more transactions that write have committed.
    pub async fn progress(&self, count: u64) {
        let commits = || self.shared.commits.load(Ordering::Relaxed);
        let (goal, deadline) = (commits() + count, Instant::now() + PATIENCE);
        while commits() < goal {
            let errors = self
                .shared
                .unexpected_errors
                .lock()
                .unwrap()
                .first()
                .cloned();
            assert_eq!(errors, None);
            assert!(Instant::now() < deadline, "transactions no longer commit");
            sleep(Duration::from_millis(10)).await;
        }
    }

    pub async fn finish(self) -> Vec<Transaction> {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        self.clients.join_all().await;
        assert_eq!(*self.shared.unexpected_errors.lock().unwrap(), [""; 0]);
        std::mem::take(&mut self.shared.history.lock().unwrap())
    }
}

impl Shared {
    async fn run_client(self: Arc<Self>, mut random: StdRng) {
        while !self.is_stopping.load(Ordering::Relaxed) {
            let node = self.nodes.choose(&mut random).unwrap();
            let Ok(Ok(client)) = timeout(Duration::from_secs(2), connect(node)).await else {
                sleep(Duration::from_millis(20)).await;
                continue;
            };
            // Moving on now and then brings clients back to nodes that were down.
            for _ in 0..100 {
                if self.is_stopping.load(Ordering::Relaxed)
                    || !self.run_transaction(&client, &mut random).await
                {
                    break;
                }
            }
        }
    }

    /// Returns whether the connection is still of use.
    async fn run_transaction(&self, client: &Client, random: &mut StdRng) -> bool {
        let levels = [
            Level::ReadCommitted,
            Level::RepeatableRead,
            Level::Serializable,
            Level::Serializable,
        ];
        let mut transaction = Transaction {
            level: *levels.choose(random).unwrap(),
            outcome: Outcome::Failed,
            began: Instant::now(),
            ended: Instant::now(),
            appends: Vec::new(),
            reads: Vec::new(),
        };
        let attempt = timeout(
            CLIENT_PATIENCE,
            self.attempt(client, random, &mut transaction),
        )
        .await;
        transaction.ended = Instant::now();
        let error = attempt
            .as_ref()
            .ok()
            .and_then(|result| result.as_ref().err());
        let refusal = error.and_then(tokio_postgres::Error::as_db_error);
        if let Some(refusal) = refusal {
            let state = refusal.code().code();
            if !EXPECTED_STATES.contains(&state) {
                self.unexpected_errors
                    .lock()
                    .unwrap()
                    .push(format!("{refusal:?}"));
            }
            if ["40001", "40P01"].contains(&state) {
                transaction.outcome = Outcome::Failed;
            }
        }
        let is_committed = transaction.outcome == Outcome::Committed;
        if is_committed && !transaction.appends.is_empty() {
            self.commits.fetch_add(1, Ordering::Relaxed);
        }
        self.history.lock().unwrap().push(transaction);
        is_committed
            || refusal.is_some()
                && matches!(
                    timeout(CLIENT_PATIENCE, client.batch_execute("ROLLBACK")).await,
                    Ok(Ok(()))
                )
    }

    async fn attempt(
        &self,
        client: &Client,
        random: &mut StdRng,
        transaction: &mut Transaction,
    ) -> Result<(), tokio_postgres::Error> {
        let level = match transaction.level {
            Level::ReadCommitted => "READ COMMITTED",
            Level::Serializable if self.bug != Some(PlantedBug::SkipsValidation) => "SERIALIZABLE",
            _ => "REPEATABLE READ",
        };
        let lock_mode = ["pessimistic", "pessimistic", "optimistic"]
            .choose(random)
            .unwrap();
        let engine = ["row", "row", "column"].choose(random).unwrap();
        let begin = format!(
            "BEGIN ISOLATION LEVEL {level};
             SET LOCAL albireo.lock_mode = '{lock_mode}'; SET LOCAL albireo.engine = '{engine}'"
        );
        client.batch_execute(&begin).await?;

        let first_key = (self.last_element.load(Ordering::Relaxed) / APPENDS_FOR_EACH_KEY) as Key;
        for _ in 0..random.random_range(1..=4) {
            let key = first_key + random.random_range(0..WINDOW);
            if random.random_bool(0.5) {
                let element = self.last_element.fetch_add(1, Ordering::Relaxed) + 1;
                transaction.appends.push((key, element));
                client.batch_execute(&append(key, element)).await?;
                continue;
            }
            let keys = match random.random_bool(0.75) {
                true => key..=key,
                false => first_key..=first_key + WINDOW,
            };
            let table = table_of(key);
            let condition = match keys.start() == keys.end() {
                true => format!("key = {key}"),
                false => format!("key BETWEEN {} AND {}", keys.start(), keys.end()),
            };
            let mut lists = read(client, table, &condition).await?;
            let is_own = |key| {
                transaction
                    .appends
                    .iter()
                    .any(|&(written, _)| written == key)
            };
            for key in keys.filter(|&key| table_of(key) == table && !is_own(key)) {
                transaction
                    .reads
                    .push((key, lists.remove(&key).unwrap_or_default()));
            }
        }

        transaction.outcome = Outcome::Unknown;
        let bug = self.bug.filter(|_| random.random_bool(0.1));
        client
            .batch_execute(if bug == Some(PlantedBug::AcknowledgesEarly) {
                "ROLLBACK"
            } else {
                "COMMIT"
            })
            .await?;
        transaction.outcome = Outcome::Committed;
        if let (Some(PlantedBug::RetriesCommitted), Some(&(key, element))) =
            (bug, transaction.appends.first())
        {
            client.batch_execute(&append(key, element)).await.ok();
        }
        Ok(())
    }
}

fn table_of(key: Key) -> &'static str {
    TABLES[key as usize % TABLES.len()]
}

fn append(key: Key, element: Element) -> String {
    let table = table_of(key);
    format!(
        "INSERT INTO {table} AS old VALUES ({key}, '{{{element}}}', {element}, 1) ON CONFLICT (key)
         DO UPDATE SET list = old.list || excluded.list, last = excluded.last, length = old.length + 1"
    )
}

pub async fn read(
    client: &Client,
    table: &str,
    condition: &str,
) -> Result<Lists, tokio_postgres::Error> {
    let rows = client
        .query(
            &format!("SELECT key, list FROM {table} WHERE {condition}"),
            &[],
        )
        .await?;
    let mut lists = Lists::new();
    for row in rows {
        let list = row
            .get::<_, Vec<i64>>(1)
            .into_iter()
            .map(|element| element as Element);
        let key = row.get::<_, i32>(0) as Key;
        assert_eq!(
            lists.insert(key, list.collect()),
            None,
            "key {key} came twice"
        );
    }
    Ok(lists)
}
