//! The protocol, one request at a time, with the test as the coordinator and no recovery.

mod commits;
mod holds;
mod moves;

use std::sync::Arc;
use std::time::Duration;

use albireo_storage::{Bounds, Entries, KeyRange, Keyspace, KeyspaceKind};
use albireo_types::{CommitTs, DataspaceId, NodeId, SqlState, StorageId};

use crate::host::tests::cluster::Cluster;
use crate::host::tests::workload::DATASPACE;
use crate::host::tests::{FIRST, eventually, first_disks, key};
use crate::*;

const SPACE: Keyspace = Keyspace {
    dataspace: DATASPACE,
    storage: StorageId(20),
    kind: KeyspaceKind::Rows,
};
const TABLE: Lockable = Lockable::Rows(SPACE.storage);

struct Rig(Arc<Cluster>);

/// What the test remembers of one transaction.
#[derive(Clone, Copy)]
struct Actor {
    attempt: Attempt,
    held: Option<Held>,
}

fn entries(writes: &[(u16, &str)]) -> Entries {
    let mut entries = Entries::new();
    for (number, value) in writes {
        entries.push(&key(*number), value.as_bytes());
    }
    entries
}

fn elsewhere() -> Anchor {
    Anchor::of(&Bounds::whole(DataspaceId(99)))
}

fn is_serialization_failure<T>(answer: Answer<T>) -> bool {
    matches!(answer, Err(Rejection::Failed(error)) if error.state == SqlState::SERIALIZATION_FAILURE)
}

/// A request that should wait may pass this on a slow machine for the wrong reason, but never fails it.
async fn waits(request: impl Future) -> bool {
    let patience = Duration::from_millis(60);
    tokio::time::timeout(patience, request).await.is_err()
}

impl Actor {
    fn owner(&self) -> LockOwner {
        LockOwner {
            transaction: self.attempt.transaction,
            step: 1,
            rollback: Rollback::default(),
        }
    }

    fn commit(&self, writes: &[(u16, &str)]) -> Commit {
        Commit {
            attempt: self.attempt,
            hold: self.held.map(|held| held.hold),
            participants: Arc::default(),
            changes_catalog: false,
            is_large: false,
            changes: Arc::new(Changes {
                bounds: Bounds::whole(DATASPACE),
                writes: vec![(SPACE, entries(writes))],
                load: None,
                reads: None,
            }),
        }
    }

    fn prepare(&self, writes: &[(u16, &str)]) -> Commit {
        Commit {
            participants: [Anchor::of(&Bounds::whole(DATASPACE)), elsewhere()].into(),
            ..self.commit(writes)
        }
    }

    fn having_read(&self, mut commit: Commit, first: u16, last: u16) -> Commit {
        let spans = Spans::new(vec![(SPACE, KeyRange::inclusive(&key(first), &key(last)))]);
        Arc::make_mut(&mut commit.changes).reads = Some((self.attempt.floor, spans));
        commit
    }

    fn resolve(&self, decision: Decision) -> Resolve {
        let attempt = self.attempt;
        Resolve { attempt, decision }
    }

    fn inquire(&self) -> Inquire {
        Inquire {
            attempt: self.attempt,
            anchor: Anchor::of(&Bounds::whole(DATASPACE)),
        }
    }

    fn relock(&self, relocked: Relocked) -> Relock {
        let since = self.held.map_or(self.attempt.floor, |held| held.since);
        Relock {
            owner: self.owner(),
            bounds: Bounds::whole(DATASPACE),
            locks: vec![(relocked, since)],
        }
    }

    fn relock_row(&self, number: u16, mode: LockMode) -> Relock {
        self.relock(Relocked::Rows(SPACE, mode, entries(&[(number, "")])))
    }
}

impl Rig {
    async fn start(nodes: u64) -> Rig {
        Rig(Cluster::start(nodes, &first_disks(1..=nodes), false).await)
    }

    fn now(&self) -> CommitTs {
        CommitTs(self.0.counter.take())
    }

    fn begin(&self) -> Actor {
        let floor = self.now();
        let transaction = TransactionId {
            number: floor.0,
            node: NodeId(100),
        };
        let attempt = Attempt {
            transaction,
            number: 0,
            floor,
        };
        Actor {
            attempt,
            held: None,
        }
    }

    async fn leader(&self, number: u16) -> Arc<Shard> {
        eventually("found a tenure", async || {
            let nodes = self.0.nodes();
            let mut shards = nodes.values().flat_map(|node| node.host.shards());
            let serves =
                |tenure: Arc<Tenure>| tenure.descriptor.bounds.contains(SPACE, &key(number));
            shards
                .find(|shard| shard.tenure().is_some_and(serves))
                .ok_or(String::new())
        })
        .await
    }

    /// Follows changes of the leader of the shard that has key `number`.
    async fn ask_at<R: ShardRequest>(&self, number: u16, request: &R) -> Answer<R::Reply> {
        loop {
            match request.run(&*self.leader(number).await).await {
                Err(Rejection::Redirect(Redirect::Busy | Redirect::NotLeader(_))) => {
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
                answer => return answer,
            }
        }
    }

    async fn ask<R: ShardRequest>(&self, request: &R) -> Answer<R::Reply> {
        self.ask_at(0, request).await
    }

    async fn get_at(&self, number: u16, at: CommitTs) -> Option<String> {
        let (space, key) = (SPACE, Key::from_vec(key(number)));
        let value = self.ask_at(number, &Get { space, key, at }).await.unwrap();
        value.map(|value| String::from_utf8(value.to_vec()).unwrap())
    }

    async fn get(&self, number: u16) -> String {
        self.get_at(number, self.now()).await.unwrap_or_default()
    }

    /// Gives the newest value.
    async fn lock(&self, actor: &mut Actor, number: u16, mode: LockMode) -> String {
        let request = Lock {
            owner: actor.owner(),
            table: None,
            space: SPACE,
            key: Key::from_vec(key(number)),
            mode,
            wait: WaitPolicy::Block,
            at: actor.attempt.floor,
            if_visible: false,
        };
        let reply = self.ask_at(number, &request).await.unwrap();
        actor.held = Some(reply.held);
        let LockedRow::Locked { newest, .. } = reply.row else {
            panic!("a blocking lock is always taken");
        };
        let value = newest.and_then(|newest| newest.value).unwrap_or_default();
        String::from_utf8(value.to_vec()).unwrap()
    }

    async fn is_locked(&self, number: u16) -> bool {
        let mut actor = self.begin();
        let is_locked = waits(self.lock(&mut actor, number, LockMode::Update)).await;
        let transaction = actor.attempt.transaction;
        Release { transaction }.deliver(&*self.leader(number).await);
        is_locked
    }

    /// Returns once the key can be locked.
    async fn put(&self, number: u16, value: &str) -> CommitTs {
        let mut actor = self.begin();
        self.lock(&mut actor, number, LockMode::Update).await;
        self.ask(&actor.commit(&[(number, value)])).await.unwrap()
    }

    async fn lose_holds(&self) {
        let shard = self.leader(0).await;
        shard
            .pause(shard.group().current_leadership().term)
            .await
            .unwrap();
    }

    /// Cuts the leader's power and starts it again.
    async fn crash_leader(&self) {
        let node = self.0.leader(FIRST).await.store.node().0;
        self.0.crash(node).await;
        self.0.start_node(node).await;
    }
}
