//! What a host tells the master.

use albireo_raft::Members;
use albireo_types::{ShardId, StoreId};
use serde::{Deserialize, Serialize};

use super::Descriptor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReportScope {
    All,
    /// The replicas that changed since the last report. Sizes and loads count only if they changed by a tenth.
    Changes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Whether `replicas` lists all that the node has.
    pub is_complete: bool,
    /// Always all of them.
    pub disks: Vec<DiskReport>,
    pub replicas: Vec<ReplicaReport>,
    /// The replicas that went since the last report, those of a failed disk among them.
    pub removed: Vec<(StoreId, ShardId)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskReport {
    pub store: StoreId,
    pub health: DiskHealth,
    /// Of the file system, which others may share.
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    /// The sum over its replicas.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskHealth {
    Healthy,
    /// It still works, but takes no new replica, and should lose some.
    NearlyFull,
    /// Its replicas have stopped, for this reason, until the node restarts.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub store: StoreId,
    pub descriptor: Descriptor,
    /// It waits for a snapshot. Its descriptor is then only what it was told.
    pub is_blank: bool,
    /// As applied here. Of two reports, the one with the higher index is newer.
    pub members: Members,
    pub term: u64,
    pub leader: Option<StoreId>,
    /// This replica leads.
    pub is_leader: bool,
    /// This replica leads, and is carrying out a change of members.
    pub is_changing_members: bool,
    /// The shard is one side of an unfinished merge, and takes no other order.
    pub is_merging: bool,
    pub bytes: u64,
    /// Requests in a second, averaged over the last few.
    pub load: u64,
}
