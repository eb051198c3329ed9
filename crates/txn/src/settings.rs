//! What a node's [`Database`](crate::Database) is opened with.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use albireo_cluster::PlacementSettings;
use albireo_columnar::ColumnSettings;
use albireo_raft::LogSettings;
use albireo_rpc::Network;
use albireo_storage::{Clock, Disk, StoreSettings, SystemClock, SystemDisk};
use albireo_types::MemoryBudget;

use crate::buffer::SpillSettings;

#[derive(Clone)]
pub struct DatabaseSettings {
    /// One for each disk store.
    pub directories: Vec<PathBuf>,
    pub network: Network,
    /// Peer addresses of the cluster to join. With none, empty directories found a cluster.
    pub join: Vec<String>,
    /// Where peers reach this node.
    pub peer_address: String,
    pub zone: Option<String>,
    /// How many replicas a shard has unless its table says otherwise. It counts only at founding.
    pub replicas: u8,
    pub placement: PlacementSettings,
    /// How long a request looks for a shard's leader, and a commit for its outcome.
    pub patience: Duration,
    pub memory: MemoryBudget,
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    pub log: LogSettings,
    pub store: StoreSettings,
    pub columns: ColumnSettings,
    pub bulk: BulkSettings,
    pub spill: SpillSettings,
}

impl DatabaseSettings {
    /// A founder with the real disk and clock, and caches sized from `memory`.
    pub fn new(
        directories: Vec<PathBuf>,
        network: Network,
        memory: MemoryBudget,
    ) -> DatabaseSettings {
        DatabaseSettings {
            spill: SpillSettings::new(directories.clone(), &memory),
            directories,
            peer_address: network.address().to_string(),
            network,
            join: Vec::new(),
            zone: None,
            replicas: 3,
            placement: PlacementSettings::default(),
            patience: Duration::from_secs(10),
            disk: Arc::new(SystemDisk),
            clock: Arc::new(SystemClock),
            log: LogSettings::default(),
            store: StoreSettings::for_memory(memory.limit()),
            columns: ColumnSettings::for_memory(memory.limit()),
            bulk: BulkSettings::for_memory(memory.limit()),
            memory,
        }
    }
}

/// When a transaction counts as large, and how its writes are then cut up.
#[derive(Clone, Copy, Debug)]
pub struct BulkSettings {
    /// Applying more rows than this one by one takes longer than writing a file and flushing.
    pub inline_rows: usize,
    pub inline_bytes: usize,
    /// Each chunk becomes one log entry and one file, and other commits wait while it is applied.
    pub chunk_bytes: usize,
    /// A transaction whose locks take more memory than this goes on with locks on key ranges.
    pub lock_bytes: usize,
}

impl BulkSettings {
    pub fn for_memory(node_bytes: usize) -> BulkSettings {
        BulkSettings {
            inline_rows: 32 << 10,
            inline_bytes: 8 << 20,
            chunk_bytes: (node_bytes / 128).clamp(1 << 20, 8 << 20),
            lock_bytes: node_bytes / 16,
        }
    }
}
