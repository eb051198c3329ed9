//! Everything below the engine on one node: its disks and replicas, and its membership of the cluster.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use albireo_cluster::{ClusterSettings, Master, Member};
use albireo_rpc::Network;
use albireo_schema::Table;
use albireo_shard::host::{HostSettings, ShardHost};
use albireo_storage::Keyspace;
use albireo_types::{CommitTs, DataspaceId, Error, MemoryBudget, NodeId, Result};
use tokio::runtime::Handle;

use crate::buffer::SpillSettings;
use crate::maintenance;
use crate::recovery::{self, OpenTransactions, Recovery};
use crate::settings::{BulkSettings, DatabaseSettings};
use crate::transaction::{Isolation, Transaction};

/// The dataspace that a cluster is founded with. Its first shard also keeps the object locks and the counters.
pub const DEFAULT_DATASPACE: DataspaceId = DataspaceId::DEFAULT;

/// How often the row stores learn that the horizon has moved.
const HORIZON_INTERVAL: Duration = Duration::from_millis(500);

/// A node's way to the data of the whole cluster. Clones share it.
#[derive(Clone)]
pub struct Database(Arc<Node>);

/// For handlers and background tasks, which must not keep the node open.
#[derive(Clone)]
pub(crate) struct WeakDatabase(Weak<Node>);

struct Node {
    id: NodeId,
    master: Master,
    host: ShardHost,
    network: Network,
    memory: MemoryBudget,
    bulk: BulkSettings,
    spill: SpillSettings,
    patience: Duration,
    runtime: Handle,
    open_transactions: OpenTransactions,
    recovery: OnceLock<Recovery>,
}

impl Database {
    /// Opens the data in `settings.directories`, or else founds or joins a cluster. Returns once the node is a member
    /// and its replicas are open, whether or not a majority is up.
    pub async fn open(settings: DatabaseSettings) -> Result<Database> {
        let member = Member::establish(ClusterSettings {
            directories: settings.directories,
            disk: settings.disk.clone(),
            clock: settings.clock,
            network: settings.network.clone(),
            join: settings.join,
            peer_address: settings.peer_address,
            zone: settings.zone,
            replicas: settings.replicas,
            placement: settings.placement,
        })
        .await?;
        let host_settings = HostSettings {
            disks: member.stores().to_vec(),
            disk: settings.disk,
            memory: settings.memory.clone(),
            log: settings.log,
            store: settings.store,
            columns: settings.columns,
        };
        let host = ShardHost::open(host_settings, &settings.network, member.timestamps()).await?;
        let master = Master::start(member, host.clone()).await?;

        let database = Database(Arc::new(Node {
            id: master.node_id(),
            master,
            host,
            network: settings.network,
            memory: settings.memory,
            bulk: settings.bulk,
            spill: settings.spill,
            patience: settings.patience,
            runtime: Handle::current(),
            open_transactions: OpenTransactions::default(),
            recovery: OnceLock::new(),
        }));
        maintenance::serve(&database);
        database
            .0
            .recovery
            .get_or_init(|| recovery::start(&database));
        tokio::spawn(database.downgrade().follow_horizon());
        Ok(database)
    }

    /// Hands the node's shards to other leaders, stops them and flushes, so that the next start has nothing to replay.
    /// The network keeps running.
    pub async fn close(&self) -> Result<()> {
        self.host().hand_over_leadership().await;
        self.stop_services().await;
        self.host().close().await
    }

    pub(crate) async fn stop_services(&self) {
        if let Some(recovery) = self.0.recovery.get() {
            recovery.stop().await;
        }
        self.master().stop().await;
    }

    /// Resolves if the node cannot go on: it has no disk left, or the cluster has shut it out.
    pub async fn failure(&self) -> Error {
        tokio::select! {
            error = self.host().failure() => error,
            error = self.master().failure() => error,
        }
    }

    pub fn begin(&self, isolation: Isolation) -> Transaction {
        Transaction::new(self.clone(), isolation)
    }

    /// At or below every snapshot that is open or will be.
    pub fn horizon(&self) -> CommitTs {
        self.master().horizon()
    }

    /// Gives this node's column copies a table's committed descriptor, without which they seal no rows.
    pub fn define_columns(&self, space: Keyspace, table: Arc<Table>) {
        self.host().define_columns(space, table);
    }

    #[inline]
    pub fn node_id(&self) -> NodeId {
        self.0.id
    }

    #[inline]
    pub fn master(&self) -> &Master {
        &self.0.master
    }

    #[inline]
    pub fn host(&self) -> &ShardHost {
        &self.0.host
    }

    pub fn network(&self) -> &Network {
        &self.0.network
    }

    pub fn memory(&self) -> &MemoryBudget {
        &self.0.memory
    }

    pub(crate) fn bulk_settings(&self) -> &BulkSettings {
        &self.0.bulk
    }

    pub(crate) fn spill_settings(&self) -> &SpillSettings {
        &self.0.spill
    }

    pub(crate) fn patience(&self) -> Duration {
        self.0.patience
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    pub(crate) fn open_transactions(&self) -> &OpenTransactions {
        &self.0.open_transactions
    }

    pub(crate) fn downgrade(&self) -> WeakDatabase {
        WeakDatabase(Arc::downgrade(&self.0))
    }
}

impl WeakDatabase {
    pub fn upgrade(&self) -> Option<Database> {
        self.0.upgrade().map(Database)
    }

    async fn follow_horizon(self) {
        while let Some(database) = self.upgrade() {
            database.host().advance_horizon(database.horizon());
            drop(database);
            tokio::time::sleep(HORIZON_INTERVAL).await;
        }
    }
}
