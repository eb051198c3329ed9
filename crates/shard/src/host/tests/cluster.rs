//! Starting, crashing and ordering hosts.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_columnar::ColumnSettings;
use albireo_raft::LogSettings;
use albireo_rpc::{Identity, Network, Request};
use albireo_storage::{Bounds, StoreSettings, VolatileDisk, failpoint};
use albireo_types::{CommitTs, MemoryBudget, NodeId, Result, ShardId, StoreId};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::workload::{DATASPACE, ROWS, table};
use super::{FIRST, eventually, store};
use crate::Timestamps;
use crate::host::*;

/// Failpoints belong to the process, so one cluster runs at a time.
static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn take(&self) -> u64 {
        self.0.fetch_add(1, Ordering::SeqCst) + 100
    }
}

impl Timestamps for Counter {
    fn next(&self, _changes_catalog: bool) -> BoxFuture<'_, Result<CommitTs>> {
        Box::pin(async { Ok(CommitTs(self.take())) })
    }
}

#[derive(Clone)]
pub struct Node {
    pub host: ShardHost,
    pub disk: VolatileDisk,
}

pub struct Cluster {
    nodes: Mutex<BTreeMap<u64, Node>>,
    /// Sends the orders and the transactions.
    pub client: Network,
    pub counter: Arc<Counter>,
    pub is_exclusive: bool,
    store: fn() -> StoreSettings,
    directory: TempDir,
    _turn: tokio::sync::MutexGuard<'static, ()>,
}

fn network_of(node: u64) -> Network {
    let network = Network::on_loopback("key").unwrap();
    network.identify(Identity {
        cluster: 1,
        node: NodeId(node),
    });
    network
}

pub fn usual_store() -> StoreSettings {
    StoreSettings::for_memory(1 << 28)
}

/// Takes even the smallest snapshot as it would a large one.
pub fn filing_store() -> StoreSettings {
    StoreSettings {
        small_import_bytes: 0,
        ..usual_store()
    }
}

impl Cluster {
    /// Starts nodes 1 to `nodes`, and founds one shard on `voters`.
    pub async fn start(nodes: u64, voters: &[StoreId], is_exclusive: bool) -> Arc<Cluster> {
        Cluster::start_with(nodes, voters, is_exclusive, usual_store).await
    }

    pub async fn start_with(
        nodes: u64,
        voters: &[StoreId],
        is_exclusive: bool,
        store: fn() -> StoreSettings,
    ) -> Arc<Cluster> {
        let cluster = Cluster {
            _turn: ONE_AT_A_TIME.lock().await,
            nodes: Mutex::default(),
            client: network_of(100),
            counter: Arc::default(),
            is_exclusive,
            store,
            directory: TempDir::new().unwrap(),
        };
        for node in 1..=nodes {
            cluster.start_node(node).await;
        }
        for &voter in voters {
            let founding = cluster.founding(voter, voters);
            cluster.insist(voter, &founding).await;
        }
        Arc::new(cluster)
    }

    pub fn founding(&self, store: StoreId, voters: &[StoreId]) -> CreateReplicas {
        let descriptor = Descriptor {
            id: FIRST,
            bounds: Bounds::whole(DATASPACE),
            epoch: 1,
            is_exclusive: self.is_exclusive,
        };
        let start = ReplicaStart::Founding {
            voters: voters.to_vec(),
            first_leader: voters[0],
        };
        let replicas = vec![NewReplica { descriptor, start }];
        CreateReplicas { store, replicas }
    }

    pub fn directory(&self, store: StoreId) -> PathBuf {
        let name = format!("{}-{}", store.node(), store.serial());
        self.directory.path().join(name)
    }

    /// The log is tiny, so that a replica which was away needs a snapshot.
    pub fn settings(&self, node: u64, disk: &VolatileDisk) -> HostSettings {
        let disks = [store(node, 0), store(node, 1)];
        HostSettings {
            disks: disks.map(|id| (id, self.directory(id))).to_vec(),
            disk: Arc::new(disk.clone()),
            memory: MemoryBudget::new(1 << 30),
            log: LogSettings {
                segment_bytes: 32 << 10,
                checkpoint_bytes: 64 << 10,
                retained_bytes: 0,
            },
            store: (self.store)(),
            columns: ColumnSettings::with_segment_rows(512),
        }
    }

    pub async fn start_node(&self, number: u64) {
        self.start_node_on(number, VolatileDisk::default()).await;
    }

    pub async fn start_node_on(&self, number: u64, disk: VolatileDisk) {
        let network = network_of(number);
        let settings = self.settings(number, &disk);
        let host = ShardHost::open(settings, &network, self.counter.clone());
        let host = host.await.unwrap();
        host.define_columns(ROWS, Arc::new(table()));
        let address = network.address().to_string();
        self.client.set_address(NodeId(number), &address);
        for (other, node) in self.nodes() {
            let theirs = node.host.network();
            theirs.set_address(NodeId(number), &address);
            network.set_address(NodeId(other), &theirs.address().to_string());
        }
        self.nodes.lock().insert(number, Node { host, disk });
    }

    pub fn nodes(&self) -> BTreeMap<u64, Node> {
        self.nodes.lock().clone()
    }

    pub fn node(&self, number: u64) -> Node {
        self.nodes.lock()[&number].clone()
    }

    pub async fn crash(&self, number: u64) {
        let Node { host, disk } = self.nodes.lock().remove(&number).unwrap();
        // A failpoint may have cut it already.
        let _ = disk.cut_power();
        host.abandon().await;
        host.network().stop();
    }

    pub async fn stop(&self, number: u64) {
        let Node { host, .. } = self.nodes.lock().remove(&number).unwrap();
        host.close().await.unwrap();
        host.network().stop();
    }

    pub fn replicas(&self) -> Vec<ReplicaReport> {
        let nodes = self.nodes();
        let reports = nodes
            .values()
            .map(|node| node.host.report(ReportScope::All));
        reports.flat_map(|report| report.replicas).collect()
    }

    /// The newest report of each shard that still exists, in key order.
    pub fn shards(&self) -> Vec<ReplicaReport> {
        let mut all = self.replicas();
        all.retain(|replica| !replica.is_blank);
        all.sort_by_key(|it| (it.descriptor.epoch, it.members.index, it.term, it.is_leader));
        let mut newest: Vec<ReplicaReport> = Vec::new();
        for replica in all.into_iter().rev() {
            if !(newest.iter()).any(|it| it.descriptor.covers_start_of(&replica.descriptor)) {
                newest.push(replica);
            }
        }
        newest.sort_by_key(|shard| shard.descriptor.bounds.range.start.clone());
        newest
    }

    pub async fn leader(&self, shard: ShardId) -> ReplicaReport {
        eventually("found a leader", async || {
            let found = (self.shards().into_iter()).find(|it| it.descriptor.id == shard);
            let leader = found.clone().filter(|it| it.is_leader);
            leader.ok_or(format!("{found:?}"))
        })
        .await
    }

    pub async fn send(&self, to: StoreId, order: &impl Request<Reply = Outcome>) -> Outcome {
        let reply = self.client.call(to.node(), order).await;
        reply.unwrap_or_else(|error| albireo_types::Error::from(error).into())
    }

    pub async fn insist(&self, to: StoreId, order: &(impl Request<Reply = Outcome> + Debug)) {
        eventually("had an order carried out", async || {
            let outcome = self.send(to, order).await;
            (outcome.into_step()).map_err(|outcome| format!("{order:?}: {outcome:?}"))
        })
        .await;
    }

    /// Sends the shard's leader an order made for its present state, until it is carried out.
    pub async fn steer<Order>(&self, shard: ShardId, make: impl Fn(&ReplicaReport) -> Order)
    where
        Order: Request<Reply = Outcome> + Debug,
    {
        eventually("steered a shard", async || {
            self.reconcile().await;
            let leader = self.leader(shard).await;
            let order = make(&leader);
            let outcome = self.send(leader.store, &order).await;
            (outcome.into_step()).map_err(|outcome| format!("{order:?}: {outcome:?}"))
        })
        .await;
    }

    pub async fn split(&self, shard: ShardId, key: Vec<u8>) -> ShardId {
        let child = ShardId(self.counter.take());
        self.steer(shard, |leader| split_of(leader, key.clone(), child))
            .await;
        child
    }

    pub async fn merge(&self, left: ShardId, right: ShardId) {
        eventually("merged", async || {
            self.reconcile().await;
            let shards = self.shards();
            let Some(right) = shards.iter().find(|it| it.descriptor.id == right) else {
                return Ok(());
            };
            let leader = self.leader(left).await;
            let outcome = self.send(leader.store, &merge_of(&leader, right)).await;
            (outcome.into_step()).map_err(|outcome| format!("{outcome:?}"))
        })
        .await;
    }

    pub async fn place(&self, shard: ShardId, voters: &[StoreId]) {
        self.steer(shard, |leader| move_of(leader, voters)).await;
    }

    /// Does as a master would about replicas that are missing or left over. Returns what was amiss.
    pub async fn reconcile(&self) -> Vec<String> {
        let (replicas, shards, mut amiss) = (self.replicas(), self.shards(), Vec::new());
        for replica in &replicas {
            let (store, shard) = (replica.store, replica.descriptor.id);
            let owner =
                (shards.iter()).find(|it| it.descriptor.covers_start_of(&replica.descriptor));
            let reason = match owner {
                Some(it)
                    if it.descriptor.id != shard
                        && it.descriptor.epoch > replica.descriptor.epoch =>
                {
                    Removal::Merged
                }
                Some(it)
                    if it.descriptor.id == shard
                        && it.is_leader
                        && !it.is_changing_members
                        && !it.members.contains(store) =>
                {
                    Removal::NotMember {
                        members_index: it.members.index,
                    }
                }
                _ => continue,
            };
            let order = RemoveReplica {
                store,
                shard,
                reason,
            };
            amiss.push(format!("{order:?}: {:?}", self.send(store, &order).await));
        }
        let working: Vec<_> = self
            .nodes()
            .values()
            .flat_map(|it| it.host.stores())
            .collect();
        for shard in &shards {
            for store in shard
                .members
                .all()
                .into_iter()
                .filter(|it| working.contains(it))
            {
                let is_it = |it: &ReplicaReport| {
                    (it.store, it.descriptor.id) == (store, shard.descriptor.id)
                };
                if !replicas.iter().any(is_it) {
                    let replicas = vec![NewReplica {
                        descriptor: shard.descriptor.clone(),
                        start: ReplicaStart::Blank,
                    }];
                    let order = CreateReplicas { store, replicas };
                    amiss.push(format!("{order:?}: {:?}", self.send(store, &order).await));
                }
            }
        }
        amiss
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        failpoint::disarm_all();
        for node in self.nodes.get_mut().values() {
            node.host.network().stop();
        }
        self.client.stop();
    }
}

pub fn split_of(shard: &ReplicaReport, key: Vec<u8>, child: ShardId) -> Split {
    Split {
        shard: shard.descriptor.id,
        epoch: shard.descriptor.epoch,
        key,
        child,
    }
}

pub fn merge_of(left: &ReplicaReport, right: &ReplicaReport) -> Merge {
    Merge {
        left: left.descriptor.id,
        left_epoch: left.descriptor.epoch,
        right: right.descriptor.id,
        right_epoch: right.descriptor.epoch,
    }
}

pub fn move_of(shard: &ReplicaReport, voters: &[StoreId]) -> ChangeMembers {
    ChangeMembers {
        shard: shard.descriptor.id,
        members_index: shard.members.index,
        voters: voters.to_vec(),
        learners: Vec::new(),
    }
}
