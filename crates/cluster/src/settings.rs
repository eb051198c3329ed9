//! What a node's part in the cluster is started with.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use albireo_rpc::Network;
use albireo_storage::{Clock, Disk};

#[derive(Clone)]
pub struct ClusterSettings {
    /// One for each disk store.
    pub directories: Vec<PathBuf>,
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    pub network: Network,
    /// Addresses of members. A node with none, and with empty directories, founds a cluster.
    pub join: Vec<String>,
    pub peer_address: String,
    pub zone: Option<String>,
    /// How many replicas the default dataspace gets, if this node founds the cluster.
    pub replicas: u8,
    pub placement: PlacementSettings,
}

/// How the cluster manages itself. The settings of the node that leads the master apply.
#[derive(Clone, Copy, Debug)]
pub struct PlacementSettings {
    /// A node that is silent for this long has its replicas rebuilt elsewhere.
    pub dead_after: Duration,
    /// A shard above this size splits, so that it stays quick to move.
    pub split_bytes: u64,
    /// A quiet shard below this size never splits by itself.
    pub min_split_bytes: u64,
    /// A shard that keeps serving more requests in a second than this splits.
    pub split_load: u64,
    /// How long both halves of an automatic split must be quiet before they may merge again.
    pub merge_after: Duration,
    /// If not, replicas are only added, repaired and drained.
    pub balances: bool,
}

impl Default for PlacementSettings {
    fn default() -> PlacementSettings {
        PlacementSettings {
            dead_after: Duration::from_secs(60),
            split_bytes: 512 << 20,
            min_split_bytes: 4 << 20,
            split_load: 30_000,
            merge_after: Duration::from_secs(300),
            balances: true,
        }
    }
}

impl PlacementSettings {
    /// A difference in size that is not worth acting on.
    pub(crate) fn negligible_bytes(&self) -> u64 {
        self.min_split_bytes / 16
    }

    /// Whether a shard with this load counts as quiet.
    pub(crate) fn is_quiet(&self, load: u64) -> bool {
        load <= self.split_load / 1000
    }
}
