//! A database for a story, and the things that can happen to its shards.

use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};

use albireo_cluster::ShardInfo;
use rand::RngExt;
use rand::rngs::StdRng;

use super::*;
use crate::test_support::TestCluster;

/// Commits of more rows than this take the bulk path, in several chunks.
const INLINE_ROWS: usize = 40;

/// Where [`Shape::Spread`] cuts the table.
const SPLITS: [u32; 3] = [2, 25, 2015];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    OneShard,
    /// Three nodes, which lead the table's shards in turn and coordinate transactions in turn.
    Spread,
}

impl Shape {
    /// Fewer where each takes longer.
    pub fn rounds(self, on_one_shard: u32) -> u32 {
        match self {
            Shape::OneShard => on_one_shard,
            Shape::Spread => on_one_shard / 4,
        }
    }
}

pub struct Fixture {
    pub cluster: TestCluster,
    pub shape: Shape,
    turn: AtomicUsize,
}

fn routing_key(key: u32) -> Vec<u8> {
    TABLE.routing_key(&key.to_be_bytes()).into_vec()
}

impl Fixture {
    pub async fn start(shape: Shape) -> Fixture {
        Fixture::start_with(shape, |_| {}).await
    }

    pub async fn with_rows(shape: Shape, rows: &[(u32, i64)]) -> Fixture {
        let fixture = Fixture::start(shape).await;
        fixture.set_all(rows.iter().copied()).await;
        fixture
    }

    pub async fn start_with(shape: Shape, adjust: fn(&mut DatabaseSettings)) -> Fixture {
        let configure = move |settings: &mut DatabaseSettings| {
            settings.bulk.inline_rows = INLINE_ROWS;
            settings.bulk.inline_bytes = 1 << 20;
            settings.bulk.chunk_bytes = 4 << 10;
            settings.log.segment_bytes = 16 << 10;
            settings.log.checkpoint_bytes = 64 << 10;
            settings.placement.balances = false;
            adjust(settings);
        };
        let nodes = if shape == Shape::Spread { 3 } else { 1 };
        let fixture = Fixture {
            cluster: TestCluster::start_with(nodes, configure).await,
            shape,
            turn: AtomicUsize::new(0),
        };
        if shape == Shape::Spread {
            for (index, key) in SPLITS.into_iter().enumerate() {
                fixture.split_at(key).await;
                fixture.lead_from(key, (index + 1) % nodes).await;
            }
        }
        fixture
    }

    /// Every node loses its memtables and unsynced writes, and starts again.
    pub async fn crash(mut self) -> Fixture {
        for node in 0..self.cluster.size() {
            self.cluster.crash(node).await;
        }
        for node in 0..self.cluster.size() {
            self.cluster.restart(node).await;
        }
        self.cluster.wait_for_replicas().await;
        self
    }

    /// Each running node in turn.
    pub fn database(&self) -> Database {
        let mut nodes = self.cluster.running_nodes();
        nodes.swap_remove(self.turn.fetch_add(1, Ordering::Relaxed) % nodes.len())
    }

    pub fn begin(&self, isolation: Isolation) -> Transaction {
        self.database().begin(isolation)
    }

    pub async fn set_all(&self, rows: impl IntoIterator<Item = (u32, i64)>) {
        let mut transaction = self.begin(ReadCommitted);
        for (key, value) in rows {
            transaction.set(key, Some(value)).await.unwrap();
        }
        transaction.commit().await.unwrap();
    }

    pub async fn rows(&self) -> Vec<(u32, i64)> {
        self.begin(ReadCommitted).rows().await
    }

    pub fn lock_waiters(&self) -> u64 {
        self.cluster
            .running_nodes()
            .iter()
            .map(|node| node.usage().lock_waiters)
            .sum()
    }

    /// Starts a request, and checks that it has to wait for a lock.
    pub async fn blocked<F: Future>(&self, request: F) -> Pin<Box<F>> {
        let (mut request, before) = (Box::pin(request), self.lock_waiters());
        tokio::select! {
            _ = &mut request => panic!("the request did not wait"),
            () = eventually("the request waits", async || self.lock_waiters() > before) => request,
        }
    }

    /// The most on any one store.
    pub fn stored_versions(&self, space: Keyspace) -> usize {
        let nodes = self.cluster.running_nodes();
        let stores = nodes.iter().flat_map(|node| node.host().state_stores(None));
        stores
            .map(|store| store.rows.stored_versions(space).unwrap())
            .max()
            .unwrap()
    }

    pub async fn check_replicas(&self, space: Keyspace) {
        let database = self.database();
        let view = database.begin(ReadCommitted).latest_view().await.unwrap();
        let problems = database
            .compare_replicas(space, None, view.timestamp())
            .await;
        assert_eq!(problems.unwrap(), Vec::<String>::new());
    }

    /// The table's shard that has `key`.
    pub async fn shard_of(&self, key: u32) -> ShardInfo {
        let shards = self.database().master().shards().await.unwrap();
        shards
            .into_iter()
            .find(|shard| shard.bounds.contains(TABLE, &key.to_be_bytes()))
            .unwrap()
    }

    pub async fn split_at(&self, key: u32) {
        self.database()
            .master()
            .split_shard(DEFAULT_DATASPACE, routing_key(key))
            .await
            .unwrap();
    }

    /// Merges the shard that has `key` with the one before it, if there is one.
    pub async fn merge_at(&self, key: u32) {
        let (right, database) = (self.shard_of(key).await, self.database());
        let shards = database.master().shards().await.unwrap();
        let precedes = |left: &&ShardInfo| {
            left.bounds.dataspace == DEFAULT_DATASPACE
                && left.bounds.range.end.as_ref() == Some(&right.bounds.range.start)
        };
        if let Some(left) = shards.iter().find(precedes) {
            database
                .master()
                .merge_shards(left.id, right.id)
                .await
                .unwrap();
        }
    }

    pub async fn lead_from(&self, key: u32, node: usize) {
        let (shard, node) = (self.shard_of(key).await, self.cluster.node(node));
        node.master()
            .move_shard(shard.id, None, node.node_id())
            .await
            .unwrap();
    }

    /// The index of the node that leads the shard of `key`.
    pub async fn leader_of(&self, key: u32) -> usize {
        let mut leader = None;
        eventually("the shard has a leader", async || {
            leader = self.shard_of(key).await.leader;
            leader.is_some()
        })
        .await;
        (0..self.cluster.size())
            .find(|&node| Some(self.cluster.node(node).node_id()) == leader)
            .unwrap()
    }

    pub async fn change_leader(&self, key: u32) {
        self.lead_from(key, (self.leader_of(key).await + 1) % self.cluster.size())
            .await;
    }

    /// Splits, merges or changes the leader at one of `keys`.
    pub async fn disturb(&self, random: &mut StdRng, keys: Range<u32>) {
        let key = random.random_range(keys);
        match random.random_range(0..3) {
            0 => self.split_at(key).await,
            1 => self.merge_at(key).await,
            _ => self.change_leader(key).await,
        }
    }
}
