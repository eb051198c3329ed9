//! Everything below the engine on one node: the log, the master, the stores and the shards.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use albireo_cluster::{Master, NodeInfo, RouteTable};
use albireo_columnar::ColumnStore;
use albireo_raft::RaftHost;
use albireo_shard::{ChangeCounts, Shard, ShardParts, Timestamps, TransactionId, run_blocking};
use albireo_storage::{CommittedChange, Keyspace, Store};
use albireo_types::memory::Reservation;
use albireo_types::{CommitTs, DataspaceId, Error, MemoryBudget, NodeId, Result, ShardId};
use futures::future::BoxFuture;
use tokio::task::JoinHandle;

use crate::settings::{BulkSettings, DatabaseSettings};
use crate::transaction::{Isolation, Transaction};

/// The dataspace that a cluster is founded with. Its first shard also keeps the table locks and the counters.
pub const DEFAULT_DATASPACE: DataspaceId = DataspaceId(0);

/// How often the row store learns that the horizon has moved.
const HORIZON_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct ShardInfo {
    pub id: ShardId,
    pub dataspace: DataspaceId,
    pub leader: Option<NodeId>,
    pub replicas: Vec<NodeId>,
    pub bytes: u64,
}

/// A node's way to the data. Clones share it.
#[derive(Clone)]
pub struct Database(Arc<Node>);

struct Node {
    routes: Arc<RouteTable>,
    shards: BTreeMap<ShardId, Shard>,
    stores: Stores,
    host: RaftHost,
    memory: MemoryBudget,
    bulk: BulkSettings,
    next_transaction: AtomicU64,
    horizon_task: JoinHandle<()>,
    _store_memory: Reservation,
}

#[derive(Clone)]
struct Stores {
    master: Master,
    rows: Store,
    columns: ColumnStore,
}

impl Stores {
    fn advance_horizon(&self) {
        self.rows.advance_horizon(self.master.horizon());
    }

    async fn follow_horizon(self) {
        loop {
            tokio::time::sleep(HORIZON_INTERVAL).await;
            self.advance_horizon();
        }
    }
}

struct MasterTimestamps(Master);

impl Timestamps for MasterTimestamps {
    fn next(&self) -> BoxFuture<'_, Result<CommitTs>> {
        Box::pin(self.0.timestamp())
    }
}

impl Database {
    /// Opens the data in `settings.directory`, or founds a cluster of one there. Returns once every acknowledged
    /// commit is visible again.
    pub async fn open(settings: DatabaseSettings) -> Result<Database> {
        let DatabaseSettings {
            directory,
            memory,
            disk,
            clock,
            log,
            store,
            columns,
            bulk,
        } = settings;
        let mut store_memory = memory.reservation();
        store_memory.grow(store.memory_bytes())?;

        // RocksDB locks its directory, so a second process stops here, before it touches the log.
        let rows = Store::open(&directory.join("rows"), &store, disk.clone())?;
        let host = RaftHost::open(disk.clone(), &directory.join("log"), log)?;
        let master = Master::open(&host, disk.clone(), &directory.join("master"), clock).await?;
        master.create_dataspace(DEFAULT_DATASPACE).await?;
        let columns = ColumnStore::open(
            rows.clone(),
            disk,
            &directory.join("columns"),
            columns,
            memory.clone(),
        )?;

        let parts = ShardParts {
            node: master.node_id(),
            host: host.clone(),
            store: rows.clone(),
            columns: columns.clone(),
            timestamps: Arc::new(MasterTimestamps(master.clone())),
        };
        let routes = master.routes();
        let mut shards = BTreeMap::new();
        for route in routes.shards() {
            shards.insert(route.shard, Shard::open(route.shard, parts.clone()).await?);
        }

        // Timestamps never repeat, and rise faster than transactions begin.
        let next_transaction = AtomicU64::new(master.timestamp().await?.0);
        let stores = Stores {
            master,
            rows,
            columns,
        };
        stores.advance_horizon();
        let horizon_task = host.runtime().spawn(stores.clone().follow_horizon());
        Ok(Database(Arc::new(Node {
            routes,
            shards,
            stores,
            host,
            memory,
            bulk,
            next_transaction,
            horizon_task,
            _store_memory: store_memory,
        })))
    }

    /// Stops the node's shards and flushes, so that the next start has nothing to replay.
    pub async fn close(&self) -> Result<()> {
        self.0.horizon_task.abort();
        let columns = self.columns().clone();
        run_blocking(move || {
            columns.close();
            Ok(())
        })
        .await?;
        self.0.host.shutdown().await
    }

    pub fn begin(&self, isolation: Isolation) -> Transaction {
        let number = self.0.next_transaction.fetch_add(1, Ordering::Relaxed);
        Transaction::new(
            self.clone(),
            TransactionId {
                node: self.master().node_id(),
                number,
            },
            isolation,
        )
    }

    /// The shard that holds `space`. Shards divide a dataspace between keyspaces, never within one.
    #[inline]
    pub(crate) fn route(&self, space: Keyspace) -> Result<&Shard> {
        self.locate(space.dataspace, &space.storage.0.to_be_bytes())
    }

    pub(crate) fn first_shard(&self) -> Result<&Shard> {
        self.locate(DEFAULT_DATASPACE, &[])
    }

    fn locate(&self, dataspace: DataspaceId, key: &[u8]) -> Result<&Shard> {
        let route = self.0.routes.locate(dataspace, key);
        let shard = route.and_then(|route| self.shard(route.shard));
        shard.ok_or_else(|| {
            Error::internal(format!(
                "dataspace {} has no shard on this node",
                dataspace.0
            ))
        })
    }

    pub(crate) fn shard(&self, id: ShardId) -> Option<&Shard> {
        self.0.shards.get(&id)
    }

    pub(crate) fn bulk_settings(&self) -> BulkSettings {
        self.0.bulk
    }

    /// Durably takes `count` values of a counter that starts at 0, and returns the first. No rollback returns them.
    pub async fn reserve(&self, counter: u64, count: u64) -> Result<u64> {
        self.first_shard()?.reserve(counter, count).await
    }

    /// Frees a keyspace's rows, family and column copy, once the horizon has passed the commit that dropped it.
    pub async fn drop_keyspace(&self, space: Keyspace) -> Result<()> {
        self.route(space)?.drop_keyspace(space).await
    }

    /// At or below every snapshot that is open or will be.
    pub fn horizon(&self) -> CommitTs {
        self.master().horizon()
    }

    /// Frees the versions in `space` that no snapshot can see, now instead of at some later compaction.
    pub async fn collect_garbage(&self, space: Keyspace) -> Result<()> {
        self.0.stores.advance_horizon();
        self.route(space)?.collect_garbage(space).await
    }

    /// The changes to `space` that committed after `after` and up to `until`, in timestamp order.
    pub async fn replay(
        &self,
        space: Keyspace,
        after: CommitTs,
        until: CommitTs,
    ) -> Result<Vec<CommittedChange>> {
        self.route(space)?.replay(vec![space], after, until).await
    }

    pub fn changes(&self, space: Keyspace) -> ChangeCounts {
        self.route(space)
            .map(|shard| shard.change_counts(space))
            .unwrap_or_default()
    }

    pub fn shards(&self) -> Vec<ShardInfo> {
        let describe = |route: &albireo_cluster::Route| ShardInfo {
            id: route.shard,
            dataspace: route.dataspace,
            leader: self.shard(route.shard).and_then(Shard::leader),
            replicas: route.replicas.clone(),
            bytes: self.rows().dataspace_bytes(route.dataspace),
        };
        self.0.routes.shards().iter().map(describe).collect()
    }

    pub fn nodes(&self) -> Vec<NodeInfo> {
        self.master().nodes()
    }

    /// How many transactions wait for a lock.
    pub fn lock_waiters(&self) -> usize {
        self.0.shards.values().map(Shard::lock_waiters).sum()
    }

    /// If one of its groups fails, only a restart, which replays the log, can make the node safe again.
    pub fn raft(&self) -> &RaftHost {
        &self.0.host
    }

    pub fn master(&self) -> &Master {
        &self.0.stores.master
    }

    pub fn rows(&self) -> &Store {
        &self.0.stores.rows
    }

    pub fn columns(&self) -> &ColumnStore {
        &self.0.stores.columns
    }

    pub fn memory(&self) -> &MemoryBudget {
        &self.0.memory
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.horizon_task.abort();
    }
}
