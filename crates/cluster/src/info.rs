//! The cluster as the system views show it.

use albireo_storage::Bounds;
use albireo_types::{NodeId, ShardId, StoreId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardInfo {
    pub id: ShardId,
    pub bounds: Bounds,
    pub leader: Option<NodeId>,
    /// The nodes of `stores`.
    pub replicas: Vec<NodeId>,
    /// The voters, and the standby of a sole voter. So three entries always mean three votes.
    pub stores: Vec<StoreId>,
    /// Of one replica.
    pub bytes: u64,
    /// Requests in a second.
    pub load: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    pub peer_address: String,
    pub zone: Option<String>,
    pub state: NodeState,
    /// Whether it has a vote in the master's group.
    pub is_master: bool,
    pub leads_master: bool,
    pub replicas: u64,
    pub leaders: u64,
    /// The sum of [`ShardInfo::bytes`] over its replicas.
    pub bytes: u64,
    /// As last reported.
    pub disks: Vec<DiskInfo>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeState {
    Live,
    /// Silent, but still expected back.
    Unreachable,
    /// Silent for so long that its replicas are rebuilt elsewhere. It may still return.
    Dead,
    Draining,
}

impl NodeState {
    pub fn as_str(self) -> &'static str {
        match self {
            NodeState::Live => "live",
            NodeState::Unreachable => "unreachable",
            NodeState::Dead => "dead",
            NodeState::Draining => "draining",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskInfo {
    pub store: StoreId,
    pub path: String,
    pub is_healthy: bool,
    pub capacity: u64,
    pub available: u64,
    pub bytes: u64,
}
