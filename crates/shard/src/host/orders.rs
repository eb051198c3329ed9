//! What the master asks of a host.
//!
//! An order may be late, or arrive twice. So each names the state that it was made for, and does nothing in any other.

use albireo_rpc::Request;
use albireo_types::{ShardId, StoreId};
use serde::{Deserialize, Serialize};

use super::Descriptor;

/// The reply to every order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// Things are as the order asks, whether or not it had to change them.
    Done,
    /// No replica on this node leads the shard. It names the leader, if it knows one.
    NotLeader(Option<StoreId>),
    /// The order was made for a state that has passed, and can never be carried out.
    Stale,
    /// It cannot be carried out now, for this reason.
    Busy(String),
}

/// Sets up replicas on one store. They share a flush, so it pays to send many at once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateReplicas {
    pub store: StoreId,
    pub replicas: Vec<NewReplica>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewReplica {
    pub descriptor: Descriptor,
    pub start: ReplicaStart,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplicaStart {
    /// An empty shard of a new dataspace. Every founder must be given the same descriptor and voters.
    Founding {
        voters: Vec<StoreId>,
        first_leader: StoreId,
    },
    /// Holds nothing until the leader sends it a snapshot.
    Blank,
}

/// Deletes a replica with its data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RemoveReplica {
    pub store: StoreId,
    pub shard: ShardId,
    pub reason: Removal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Removal {
    /// The members that were set at this index leave the store out. A replica that knows later ones stays.
    NotMember { members_index: u64 },
    /// A newer shard covers its first key. It stays while the replica to its left still needs it for the merge.
    Merged,
    /// Its dataspace was dropped. Every replica of that dataspace on the store goes with it.
    Dropped,
}

/// Gives a shard these members: creates the new replicas, lets them catch up as learners, and then changes over in one
/// joint step. For the leader, which hands over first if it is to leave.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeMembers {
    pub shard: ShardId,
    /// The index of the members that the order was made for.
    pub members_index: u64,
    pub voters: Vec<StoreId>,
    /// The learners that stay so. Any other is removed.
    pub learners: Vec<StoreId>,
}

/// For the leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransferLeader {
    pub shard: ShardId,
    pub to: StoreId,
}

/// Moves the keys from `key` on into a new shard on the same stores. For the leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Split {
    pub shard: ShardId,
    pub epoch: u64,
    /// A routing key.
    pub key: Vec<u8>,
    /// An id that no other order has or will have.
    pub child: ShardId,
}

/// Makes `left` take over the shard that follows it, which must have the same members. For the leader of `left`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Merge {
    pub left: ShardId,
    pub left_epoch: u64,
    pub right: ShardId,
    pub right_epoch: u64,
}

/// Asks a replica for a routing key to split its shard at. There is none if it cannot be halved in that way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindSplitKey {
    pub shard: ShardId,
    pub halving: Halving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Halving {
    Bytes,
    /// Only the leader knows where the requests go.
    Load,
}

impl Request for FindSplitKey {
    const NAME: &'static str = "host.find_split_key";
    type Reply = Option<Vec<u8>>;
}

macro_rules! orders {
    ($($order:ty => $name:literal,)*) => {
        $(impl Request for $order {
            const NAME: &'static str = $name;
            type Reply = Outcome;
        })*
    };
}
pub(super) use orders;

orders! {
    CreateReplicas => "host.create_replicas",
    RemoveReplica => "host.remove_replica",
    ChangeMembers => "host.change_members",
    TransferLeader => "host.transfer_leader",
    Split => "host.split",
    Merge => "host.merge",
}
