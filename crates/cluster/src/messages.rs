//! What nodes and the master say to each other. Each request may arrive late, or twice.

use albireo_rpc::Request;
use albireo_shard::host::Report;
use albireo_types::{CommitTs, DataspaceId, NodeId, ShardId, StoreId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::dataspace::DataspaceSpec;
use crate::group::{Address, News, NodeRecord};
use crate::info::{NodeInfo, ShardInfo};
use crate::timestamps::{Demand, Grant};

/// A request that only the master's leader can answer.
pub(crate) trait ForLeader: Request<Reply = Result<Self::Answer, NotLeader>> {
    type Answer: Serialize + DeserializeOwned + Send + 'static;
}

/// Names the node that leads, if that is known.
#[derive(Serialize, Deserialize)]
pub(crate) struct NotLeader(pub Option<NodeId>);

macro_rules! for_leader {
    ($($request:ty: $name:literal -> $answer:ty;)*) => {$(
        impl Request for $request {
            const NAME: &'static str = $name;
            type Reply = Result<$answer, NotLeader>;
        }

        impl ForLeader for $request {
            type Answer = $answer;
        }
    )*};
}

for_leader! {
    TakeTimestamps: "master.take_timestamps" -> Grant;
    Heartbeat: "master.heartbeat" -> HeartbeatReply;
    FetchNews: "master.fetch_news" -> News;
    AdvanceHorizon: "master.advance_horizon" -> CommitTs;
    AddNode: "master.add_node" -> (NodeId, News);
    ListNodes: "master.list_nodes" -> Vec<NodeInfo>;
    ListShards: "master.list_shards" -> Vec<ShardInfo>;
    CreateDataspace: "master.create_dataspace" -> DataspaceId;
    DropDataspace: "master.drop_dataspace" -> ();
    FindMiddle: "master.find_middle" -> (DataspaceId, Vec<u8>);
    SplitShard: "master.split_shard" -> ShardId;
    MergeShards: "master.merge_shards" -> ();
    MoveShard: "master.move_shard" -> ();
    DrainNode: "master.drain_node" -> ();
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TakeTimestamps(pub Demand);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    pub address: Address,
    /// Counts the heartbeats of this run, so that the master can tell when it missed a report.
    pub sequence: u64,
    /// What the node's wall clock shows.
    pub clock: u64,
    pub zone: Option<String>,
    pub directories: Vec<(StoreId, String)>,
    /// At or below every snapshot of the node that is open or will be.
    pub floor: CommitTs,
    pub report: Report,
    /// The stores that hold a replica of the master's group.
    pub master_replicas: Vec<StoreId>,
    pub known_index: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct HeartbeatReply {
    pub horizon: CommitTs,
    /// At or below every timestamp still to be issued.
    pub next: CommitTs,
    pub wants_complete_report: bool,
    pub news: News,
    pub hints: Vec<Hint>,
}

/// A shard's leader and size, which are not logged. One that is lost costs at most a redirect.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Hint {
    pub shard: ShardId,
    pub leader: StoreId,
    pub bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FetchNews {
    pub known_index: Option<u64>,
}

/// Asks the master to gather every node's floor now.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AdvanceHorizon;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AddNode(pub NodeRecord);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListNodes;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListShards;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CreateDataspace {
    /// Random, so that a repeated request creates nothing more.
    pub token: u128,
    pub spec: DataspaceSpec,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DropDataspace(pub DataspaceId);

/// Asks for the routing key that halves a shard.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindMiddle(pub ShardId);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SplitShard {
    pub dataspace: DataspaceId,
    pub key: Vec<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MergeShards {
    pub left: ShardId,
    pub right: ShardId,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MoveShard {
    pub shard: ShardId,
    pub from: Option<NodeId>,
    pub to: NodeId,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DrainNode(pub NodeId);

/// From a node that is no member yet, to any member, which asks the master.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Join(pub NodeRecord);

#[derive(Serialize, Deserialize)]
pub(crate) struct Admission {
    pub cluster: u128,
    pub node: NodeId,
    pub news: News,
}

impl Request for Join {
    const NAME: &'static str = "member.join";
    const OPEN_TO_STRANGERS: bool = true;
    type Reply = Admission;
}

/// The addresses that a member knows, its own among them. It is answered in kind.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub from: NodeId,
    pub addresses: Vec<(NodeId, Address)>,
}

impl Request for Greeting {
    const NAME: &'static str = "member.greeting";
    type Reply = Greeting;
}

/// From the master: tells a node the next timestamp, and asks for its floor.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReportFloor {
    pub next: CommitTs,
}

impl Request for ReportFloor {
    const NAME: &'static str = "member.report_floor";
    type Reply = CommitTs;
}

/// From a new leader of the master, which wants a heartbeat.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Announcement;

impl Request for Announcement {
    const NAME: &'static str = "member.announcement";
    type Reply = ();
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AddMasterReplica(pub StoreId);

impl Request for AddMasterReplica {
    const NAME: &'static str = "member.add_master_replica";
    type Reply = ();
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RemoveMasterReplica {
    pub store: StoreId,
    /// Where the members that leave the store out were set.
    pub members_index: u64,
}

impl Request for RemoveMasterReplica {
    const NAME: &'static str = "member.remove_master_replica";
    type Reply = ();
}
