//! The test plays a coordinator that stops half-way, and real transactions must get past what it leaves.

use std::sync::Arc;
use std::time::Duration;

use albireo_cluster::DataspaceSpec;
use albireo_shard::{
    Anchor, Attempt, Changes, Commit, Decision, Inquire, Lock, LockOwner, Remedy, Resolve, Status,
    TransactionId, Wait,
};
use albireo_storage::{Bounds, Entries, Keyspace, KeyspaceKind};
use albireo_types::{CommitTs, NodeId, Result, SqlState, StorageId};
use futures::future::join_all;

use super::deadlocks::{PlacedWait, choose_remedies, in_both};
use super::outcomes;
use crate::test_support::{TestCluster, eventually};
use crate::{Database, Isolation, LockMode, ReadView, Transaction, WaitPolicy};

/// Keys 0, 1 and 2 each have a shard of their own.
async fn three_shards(database: &Database) -> Keyspace {
    let spec = DataspaceSpec {
        split_points: vec![vec![1], vec![2]],
        ..DataspaceSpec::default()
    };
    Keyspace {
        dataspace: database.master().create_dataspace(spec).await.unwrap(),
        storage: StorageId(1000),
        kind: KeyspaceKind::Rows,
    }
}

async fn lock(transaction: &mut Transaction, space: Keyspace, key: u8) -> Result<Option<Vec<u8>>> {
    let view = transaction.start_statement().await?;
    let key = [key];
    let locked = transaction.lock(&view, space, &key, LockMode::Update, WaitPolicy::Block);
    Ok(locked.await?.unwrap().value.map(Vec::from))
}

async fn values(database: &Database, space: Keyspace) -> Vec<Option<Vec<u8>>> {
    let mut transaction = database.begin(Isolation::ReadCommitted);
    let mut values = Vec::new();
    for key in 0..3 {
        values.push(lock(&mut transaction, space, key).await.unwrap());
    }
    values
}

struct Coordinator {
    database: Database,
    space: Keyspace,
    attempt: Attempt,
    bounds: Vec<Bounds>,
    /// Participants besides those, which are only named.
    bystanders: Vec<Anchor>,
    _view: ReadView,
}

impl Coordinator {
    async fn begin(database: Database, space: Keyspace) -> Coordinator {
        database.master().refresh().await.unwrap();
        let view = database
            .begin(Isolation::ReadCommitted)
            .start_statement()
            .await
            .unwrap();
        let routes = database.master().routes();
        let route = |key| routes.locate(space.dataspace, &[key]).unwrap();
        let transaction = TransactionId {
            number: view.timestamp().0,
            node: database.node_id(),
        };
        Coordinator {
            attempt: Attempt {
                transaction,
                number: 0,
                floor: view.timestamp(),
            },
            bounds: (0..3)
                .map(|key| route(key).descriptor.bounds.clone())
                .collect(),
            bystanders: Vec::new(),
            database,
            space,
            _view: view,
        }
    }

    fn anchor(&self, key: u8) -> Anchor {
        Anchor::of(&self.bounds[usize::from(key)])
    }

    async fn lock(&self, key: u8) -> albireo_shard::Hold {
        let request = Lock {
            owner: LockOwner {
                transaction: self.attempt.transaction,
                step: 1,
                rollback: Default::default(),
            },
            table: None,
            space: self.space,
            key: [key].as_slice().into(),
            mode: LockMode::Update,
            wait: WaitPolicy::Block,
            at: self.attempt.floor,
            if_visible: false,
        };
        let reply = self.database.call_at(&self.anchor(key), &request).await;
        reply.unwrap().held.hold
    }

    /// As a late attempt, which recovery leaves alone for as long as its coordinator is there.
    async fn prepare(&mut self, keys: &[u8], value: u8) -> CommitTs {
        self.attempt.number = 9;
        let mut holds = Vec::new();
        for key in 0..3 {
            holds.push(self.lock(key).await);
        }
        let mut highest = CommitTs::MIN;
        for &key in keys {
            let mut writes = Entries::new();
            writes.push(&[key], &[value]);
            let request = Commit {
                attempt: self.attempt,
                hold: Some(holds[usize::from(key)]),
                participants: (self.bounds.iter().map(Anchor::of))
                    .chain(self.bystanders.clone())
                    .collect(),
                changes_catalog: false,
                is_large: false,
                changes: Arc::new(Changes {
                    bounds: self.bounds[usize::from(key)].clone(),
                    writes: vec![(self.space, writes)],
                    load: None,
                    reads: None,
                }),
            };
            highest = highest.max(
                self.database
                    .call_at(&self.anchor(key), &request)
                    .await
                    .unwrap(),
            );
        }
        highest
    }

    async fn resolve(&self, key: u8, at: CommitTs) {
        let (attempt, decision) = (self.attempt, Decision::Commit(at));
        let request = Resolve { attempt, decision };
        self.database
            .call_at(&self.anchor(key), &request)
            .await
            .unwrap();
    }

    async fn status(&self, key: u8) -> Status {
        let (attempt, anchor) = (self.attempt, self.anchor(key));
        let request = Inquire { attempt, anchor };
        self.database
            .call_at(&request.anchor, &request)
            .await
            .unwrap()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_is_all_or_nothing_wherever_its_coordinator_stops() {
    let mut cluster = TestCluster::start(3).await;
    let space = three_shards(&cluster.node(0)).await;
    let mut expected = None;
    let steps: [(&[u8], &[u8]); 5] = [
        (&[], &[]),
        (&[0, 1, 2], &[]),
        (&[1], &[]),
        (&[0, 1, 2], &[2]),
        (&[0, 2], &[]),
    ];
    for (value, (prepared, resolved)) in (1..).zip(steps) {
        let mut coordinator = Coordinator::begin(cluster.node(2), space).await;
        let open = coordinator
            .database
            .open_transactions()
            .enter(coordinator.attempt.transaction);
        let at = coordinator.prepare(prepared, value).await;
        for &key in resolved {
            coordinator.resolve(key, at).await;
        }
        if prepared.len() == 3 {
            expected = Some(vec![value]);
        }
        drop(coordinator);
        let dies = value > 3;
        if dies {
            cluster.crash(2).await;
        }
        drop(open);
        assert_eq!(
            values(&cluster.node(0), space).await,
            vec![expected.clone(); 3],
            "case {value}"
        );
        if dies {
            cluster.restart(2).await;
            cluster.wait_for_replicas().await;
        }
    }
    cluster.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outcome_stays_while_another_participant_is_prepared() {
    sweep_beside_a_prepare(0).await;
    // So many are remembered only by their dataspaces.
    sweep_beside_a_prepare(100).await;
}

async fn sweep_beside_a_prepare(bystanders: u8) {
    let cluster = TestCluster::start(1).await;
    let database = cluster.node(0);
    let space = three_shards(&database).await;
    let mut coordinator = Coordinator::begin(database.clone(), space).await;
    let _open = database
        .open_transactions()
        .enter(coordinator.attempt.transaction);
    let dataspace = three_shards(&database).await.dataspace;
    let keys = (0..bystanders).map(|byte| vec![byte]);
    coordinator.bystanders = keys.map(|key| Anchor { dataspace, key }).collect();
    let at = coordinator.prepare(&[0, 1, 2], 7).await;
    let sweep_twice = async || {
        for _ in 0..2 {
            outcomes::sweep(&database, database.master().timestamp().await.unwrap()).await;
        }
    };
    coordinator.resolve(0, at).await;
    coordinator.resolve(1, at).await;
    sweep_twice().await;
    assert_eq!(coordinator.status(0).await, Status::Committed(at));
    let other = [three_shards(&database).await.dataspace];
    let refusal = database.drop_dataspaces(&other, at).await.unwrap_err();
    assert_eq!(refusal.state, SqlState::OBJECT_IN_USE);

    coordinator.resolve(2, at).await;
    sweep_twice().await;
    assert_eq!(coordinator.status(0).await, Status::Forgotten);
    database.drop_dataspaces(&other, at).await.unwrap();
    cluster.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadlock_through_three_shards_and_nodes_has_one_victim() {
    let cluster = TestCluster::start(3).await;
    let space = three_shards(&cluster.node(0)).await;
    for _ in 0..5 {
        let mut transactions = Vec::new();
        for key in 0..3 {
            let mut transaction = cluster.node(key.into()).begin(Isolation::ReadCommitted);
            lock(&mut transaction, space, key).await.unwrap();
            transactions.push((key, transaction));
        }
        let go_on =
            async |(key, mut transaction)| lock(&mut transaction, space, (key + 1) % 3).await;
        let results = join_all(transactions.into_iter().map(go_on)).await;
        let failures = results
            .into_iter()
            .filter_map(|result| Some(result.err()?.state));
        assert_eq!(failures.collect::<Vec<_>>(), [SqlState::DEADLOCK_DETECTED]);
    }
    cluster.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_transaction_keeps_its_locks() {
    let cluster = TestCluster::start(1).await;
    let database = cluster.node(0);
    let space = three_shards(&database).await;
    let mut idle = database.begin(Isolation::ReadCommitted);
    lock(&mut idle, space, 1).await.unwrap();
    let mut waiter = Box::pin(values(&database, space));
    assert!(
        tokio::time::timeout(Duration::from_millis(1200), &mut waiter)
            .await
            .is_err()
    );
    idle.put(space, &[1], &[5]).unwrap();
    idle.commit().await.unwrap();
    assert_eq!(waiter.await, [None, Some(vec![5]), None]);
    let watchlist = database.host().watchlist();
    eventually("no shard is watched", async || {
        watchlist.tenures().is_empty()
    })
    .await;
    cluster.close().await;
}

fn wait(waiter: u64, awaited: &[u64], remedy: Remedy) -> PlacedWait {
    let node = NodeId(1);
    let transaction = |number| TransactionId { number, node };
    let wait = Wait {
        id: waiter,
        transaction: transaction(waiter),
        awaited: awaited.iter().copied().map(transaction).collect(),
        remedy,
        age: Duration::ZERO,
    };
    PlacedWait {
        node,
        tenure: 0,
        wait,
    }
}

fn ended(waits: Vec<PlacedWait>) -> Vec<(u64, Remedy)> {
    let chosen = choose_remedies(waits).into_iter();
    chosen
        .map(|placed| (placed.wait.id, placed.wait.remedy))
        .collect()
}

#[test]
fn only_a_member_of_a_lasting_cycle_is_a_victim() {
    use Remedy::{Fail, ServeOutOfTurn};
    let cycle = || {
        vec![
            wait(1, &[2], Fail),
            wait(2, &[1], Fail),
            wait(9, &[1], Fail),
        ]
    };
    assert_eq!(ended(cycle()), [(2, Fail)]);
    assert_eq!(ended(vec![wait(1, &[2], Fail), wait(2, &[3], Fail)]), []);

    let through_queue = vec![
        wait(1, &[2], ServeOutOfTurn),
        wait(2, &[3], Fail),
        wait(3, &[1], Fail),
    ];
    assert_eq!(ended(through_queue), [(1, ServeOutOfTurn)]);

    let mut later = cycle();
    later[0].wait.id = 100;
    assert_eq!(ended(in_both(cycle(), later)), []);
    assert_eq!(ended(in_both(cycle(), cycle())), [(2, Fail)]);
}
