//! Writes rows all over a dataspace, and holds every replica to those that were acknowledged.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use albireo_schema::{Column, Table, TableOptions};
use albireo_storage::{Bounds, Digest, Entries, Keyspace, KeyspaceKind, append_routing};
use albireo_types::{ColumnId, CommitTs, DataspaceId, NodeId, StorageId, Type, Value, row};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::cluster::Cluster;
use super::eventually;
use crate::host::{ReplicaReport, StateStore};
use crate::{Attempt, Changes, Commit, Rejection, ShardClient, TransactionId};

pub const DATASPACE: DataspaceId = DataspaceId(1);
pub const ROWS: Keyspace = Keyspace {
    dataspace: DATASPACE,
    storage: StorageId(7),
    kind: KeyspaceKind::RowsWithColumns,
};
const INDEX: Keyspace = Keyspace {
    dataspace: DATASPACE,
    storage: StorageId(8),
    kind: KeyspaceKind::LocalIndex,
};

pub fn table() -> Table {
    let column = Column {
        id: ColumnId(0),
        name: "number".to_owned(),
        ty: Type::INT8,
        not_null: false,
        default: None,
        missing: Value::Null,
    };
    Table {
        oid: 1,
        namespace: 1,
        name: "t".to_owned(),
        owner: 1,
        version: 1,
        dataspace: DATASPACE,
        storage: ROWS.storage,
        columns: vec![column],
        width: 1,
        indexes: Vec::new(),
        checks: Vec::new(),
        options: TableOptions::default(),
    }
}

/// The keys whose commits were acknowledged, and how many others may have committed.
#[derive(Default)]
pub struct History {
    pub committed: BTreeSet<Vec<u8>>,
    pub unknown: u64,
}

pub struct Writer {
    stop: oneshot::Sender<()>,
    task: JoinHandle<History>,
}

impl Writer {
    pub async fn finish(self) -> History {
        drop(self.stop);
        self.task.await.unwrap()
    }
}

impl Cluster {
    /// Tries once to insert a row and its index entry.
    async fn try_insert(&self, prefix: u16, history: &mut History) -> bool {
        let number = self.counter.take();
        let key = [&prefix.to_be_bytes()[..], &number.to_be_bytes()].concat();
        let owns = |shard: &ReplicaReport| shard.descriptor.bounds.contains(ROWS, &key);
        let Some(shard) = self.shards().into_iter().find(owns) else {
            return false;
        };
        let mut value = Vec::new();
        row::encode(&[Value::Int(number as i64)], &mut value);
        let mut entry = number.to_be_bytes().to_vec();
        append_routing(&mut entry, &key);
        let (mut rows, mut entries) = (Entries::new(), Entries::new());
        rows.push_write(&key, Some(&value));
        entries.push_write(&entry, Some(&key));
        let node = NodeId(100);
        let commit = Commit {
            attempt: Attempt {
                transaction: TransactionId { number, node },
                number: 0,
                floor: CommitTs(number),
            },
            hold: None,
            participants: Arc::default(),
            changes_catalog: false,
            is_large: false,
            changes: Arc::new(Changes {
                bounds: shard.descriptor.bounds,
                writes: vec![(ROWS, rows), (INDEX, entries)],
                load: None,
                reads: None,
            }),
        };
        let client = ShardClient::Remote {
            network: self.client.clone(),
            node: shard.store.node(),
            shard: shard.descriptor.id,
        };
        match client.call(&commit).await {
            Ok(_) => return history.committed.insert(key),
            Err(Rejection::Unanswered(_)) => history.unknown += 1,
            Err(_) => {}
        }
        false
    }

    /// Commits `count` rows, spread evenly over the keys.
    pub async fn insert(&self, count: u16, history: &mut History) {
        for step in 0..count {
            let prefix = step * (u16::MAX / count);
            eventually("committed", async || {
                match self.try_insert(prefix, history).await {
                    true => Ok(()),
                    false => Err(format!("{prefix} in {:#?}", self.replicas())),
                }
            })
            .await;
        }
    }

    /// Restarts the running nodes gracefully, so that one which is away can catch up only by a snapshot.
    pub async fn truncate_logs(&self, history: &mut History) {
        self.insert(600, history).await;
        for node in self.nodes().into_keys() {
            self.stop(node).await;
            self.start_node(node).await;
        }
    }

    pub fn keep_writing(self: &Arc<Self>, seed: u64, mut history: History) -> Writer {
        let (stop, mut stopped) = oneshot::channel();
        let cluster = self.clone();
        let task = tokio::spawn(async move {
            let mut random = StdRng::seed_from_u64(seed);
            while stopped.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
                cluster.try_insert(random.random(), &mut history).await;
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            history
        });
        Writer { stop, task }
    }

    /// Waits until nothing is left half done, every member has every row, and no store has any other.
    pub async fn check(&self, history: &mut History) {
        let repair = async || {
            let amiss = self.reconcile().await;
            amiss.is_empty().then_some(()).ok_or(amiss.join("\n"))
        };
        eventually("had the replicas in place", repair).await;
        eventually("agreed", async || {
            repair().await?;
            let checked = self.check_now(history);
            checked.map_err(|problem| format!("{problem}: {:#?}", self.replicas()))
        })
        .await;
        self.insert(8, history).await;
    }

    fn state_stores(&self) -> Vec<StateStore> {
        let nodes = self.nodes();
        let stores = nodes
            .values()
            .map(|it| it.host.state_stores(Some(DATASPACE)));
        stores.flatten().collect()
    }

    fn check_now(&self, history: &History) -> Result<(), String> {
        let require = |holds: bool, problem: &str| holds.then_some(()).ok_or(problem.to_owned());
        let at = CommitTs(self.counter.take());
        let (shards, replicas, stores) = (self.shards(), self.replicas(), self.state_stores());
        let is_settled =
            |it: &ReplicaReport| !it.is_merging && !it.is_blank && !it.members.is_joint();
        require(replicas.iter().all(is_settled), "a change is unfinished")?;
        require(
            shards.iter().all(|it| it.is_leader),
            "a shard has no leader",
        )?;
        let mut next = Some(Vec::new());
        for range in shards.iter().map(|shard| &shard.descriptor.bounds.range) {
            require(
                next.as_ref() == Some(&range.start),
                "the shards leave a gap",
            )?;
            next = range.end.clone();
        }
        require(next.is_none(), "the shards end early")?;

        let digest = |state: &StateStore, space, bounds: &Bounds| {
            state.rows.digest(space, bounds, at).unwrap()
        };
        let mut rows = 0;
        for shard in &shards {
            let bounds = &shard.descriptor.bounds;
            let mut copies = Vec::new();
            for member in shard.members.all() {
                // The last of a disk's stores is the exclusive one, if there is one.
                let Some(state) = stores.iter().rfind(|state| state.store == member) else {
                    continue;
                };
                let mut keys = history
                    .committed
                    .iter()
                    .filter(|key| bounds.contains(ROWS, key));
                let has_all = keys.all(|key| state.rows.get(ROWS, key, at).unwrap().is_some());
                require(
                    has_all,
                    &format!("store {member} lacks a row of {bounds:?}"),
                )?;
                let ranges = [bounds.range.clone()];
                let copy = state.columns.digests(ROWS, &ranges, &table(), at).unwrap();
                require(copy.rows == copy.columns, "a column copy differs")?;
                copies.push((digest(state, ROWS, bounds), digest(state, INDEX, bounds)));
            }
            require(
                copies.iter().all(|copy| *copy == copies[0]),
                "replicas differ",
            )?;
            require(copies[0].0.rows == copies[0].1.rows, "an index differs")?;
            rows += copies[0].0.rows;
        }
        let most = history.committed.len() as u64 + history.unknown;
        require(rows <= most, "a refused commit has left a row")?;

        for (space, store) in stores
            .iter()
            .flat_map(|it| [(ROWS, it.store), (INDEX, it.store)])
        {
            let (mut held, mut owned) = (Digest::default(), Digest::default());
            for state in stores.iter().filter(|state| state.store == store) {
                held += digest(state, space, &Bounds::whole(DATASPACE));
                for shard in shards.iter().filter(|it| it.members.contains(store)) {
                    owned += digest(state, space, &shard.descriptor.bounds);
                }
            }
            require(
                held == owned,
                &format!("store {store} has rows of no replica"),
            )?;
        }
        Ok(())
    }
}
