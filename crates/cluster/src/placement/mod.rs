//! Where replicas and leaders should be: a pure function from a [`Picture`] to [`Order`]s.
//!
//! Each round looks at what is, gives a few orders that bring it closer to what should be, and keeps
//! nothing. In order of urgency:
//!
//! 1. [`replicate`]: every group has its voters, on working disks of distinct nodes and zones.
//! 2. [`resize`]: no shard is too big to move or too busy for one leader, and none is needlessly small.
//! 3. [`balance`]: nodes, and the disks of each, hold about as many bytes and replicas as each other.
//! 4. [`leaders`]: nodes lead about as many shards as each other.
//!
//! Nothing flaps, because an order must narrow a gap by a margin, a later rule never opens a gap
//! that an earlier one would close, and a move under way counts as done.

mod balance;
mod fleet;
mod leaders;
mod replicate;
mod resize;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use albireo_shard::host::Halving;
use albireo_types::{NodeId, ShardId, StoreId};
use itertools::Itertools;
use smallvec::SmallVec;

pub(crate) use fleet::Fleet;

use crate::routes::Route;
use crate::settings::PlacementSettings;

/// Stands for the master's own group, which is placed like a shard.
pub(crate) const MASTER: ShardId = ShardId(0);
pub(crate) const MASTER_REPLICAS: u8 = 3;

pub(crate) type Stores = SmallVec<[StoreId; 5]>;

/// Whether they are the same stores, in any order.
pub(crate) fn is_same(first: &[StoreId], second: &[StoreId]) -> bool {
    first.len() == second.len() && first.iter().all(|store| second.contains(store))
}

#[derive(Clone)]
pub(crate) struct Picture {
    pub nodes: Vec<NodePicture>,
    pub master: ShardPicture,
    /// In the order of dataspaces and keys.
    pub shards: Vec<ShardPicture>,
}

#[derive(Clone)]
pub(crate) struct NodePicture {
    pub id: NodeId,
    pub zone: Option<String>,
    pub condition: Condition,
    pub is_draining: bool,
    /// Those that work.
    pub stores: Vec<StorePicture>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Steady,
    /// Live, but not for long enough to be given leaders that are well where they are.
    Returned,
    /// Expected back, so its replicas stay.
    Down,
    Dead,
}

impl Condition {
    pub fn is_live(self) -> bool {
        matches!(self, Condition::Steady | Condition::Returned)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct StorePicture {
    pub id: StoreId,
    pub is_nearly_full: bool,
}

#[derive(Clone)]
pub(crate) struct ShardPicture {
    pub route: Arc<Route>,
    pub wanted_replicas: u8,
    pub leader: Option<StoreId>,
    pub bytes: u64,
    pub load: u64,
    pub activity: Activity,
    /// Its load has been above the limit for a while.
    pub is_hot: bool,
    /// It has been quiet for long enough to merge.
    pub is_calm: bool,
    /// It began with an automatic split.
    pub is_mergeable: bool,
    /// A recent attempt found no key to split it at.
    pub is_indivisible: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    /// It was just changed, or a user put it where it is. Only what is needed for safety may touch it.
    Resting,
    /// It takes no order now.
    Busy,
    /// It is being given these voters and standbys.
    Moving(Stores),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    ChangeMembers {
        shard: ShardId,
        voters: Stores,
        standbys: Stores,
    },
    TransferLeader {
        shard: ShardId,
        to: StoreId,
    },
    Split {
        shard: ShardId,
        halving: Halving,
    },
    /// The right one first moves to the left one's stores.
    Merge {
        left: ShardId,
        right: ShardId,
    },
}

impl ShardPicture {
    pub fn id(&self) -> ShardId {
        self.route.id()
    }

    /// Where its replicas are, or will be once it has moved.
    pub fn stores(&self) -> Stores {
        match &self.activity {
            Activity::Moving(stores) => stores.clone(),
            _ => self.route.members().collect(),
        }
    }
}

pub(crate) fn plan(picture: &Picture, settings: &PlacementSettings) -> Vec<Order> {
    let mut round = Round {
        picture,
        settings,
        fleet: Fleet::of(picture),
        is_ordered: vec![false; picture.shards.len()],
        orders: Vec::new(),
    };
    let is_repairing = replicate::plan(&mut round);
    if settings.balances {
        resize::split_oversized(&mut round);
        // A node that is down will be back with its bytes, or soon be repaired.
        let is_down = |node: &NodePicture| node.condition == Condition::Down;
        if !is_repairing && !picture.nodes.iter().any(is_down) {
            balance::plan(&mut round);
            resize::merge_undersized(&mut round);
        }
        leaders::plan(&mut round);
    }
    round.orders
}

/// One run of [`plan`]. Shards go by their positions in the picture.
struct Round<'a> {
    picture: &'a Picture,
    settings: &'a PlacementSettings,
    /// As it will be once the orders so far are carried out.
    fleet: Fleet,
    is_ordered: Vec<bool>,
    orders: Vec<Order>,
}

impl<'a> Round<'a> {
    fn shards(&self) -> impl Iterator<Item = (usize, &'a ShardPicture)> + use<'a> {
        self.picture.shards.iter().enumerate()
    }

    /// Whether the shard may be given an order that could also wait.
    fn is_free(&self, position: usize) -> bool {
        let shard = &self.picture.shards[position];
        !self.is_ordered[position] && shard.activity == Activity::Idle && shard.leader.is_some()
    }

    fn give(&mut self, position: usize, order: Order) {
        self.is_ordered[position] = true;
        self.orders.push(order);
    }

    /// Orders a change of members, unless the nodes that it needs have enough to do.
    fn change_members(&mut self, position: usize, voters: Stores, standbys: Stores) -> bool {
        let shard = &self.picture.shards[position];
        let stores: Stores = voters.iter().chain(&standbys).copied().collect();
        let has_begun = self.fleet.begin_move(shard, &stores);
        if has_begun {
            let order = Order::ChangeMembers {
                shard: shard.id(),
                voters,
                standbys,
            };
            self.give(position, order);
        }
        has_begun
    }
}

impl Order {
    pub fn shards(&self) -> Vec<ShardId> {
        match *self {
            Order::ChangeMembers { shard, .. }
            | Order::TransferLeader { shard, .. }
            | Order::Split { shard, .. } => vec![shard],
            Order::Merge { left, right } => vec![left, right],
        }
    }
}

impl fmt::Display for Order {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |shard: &ShardId| match *shard {
            MASTER => "the master".to_owned(),
            shard => format!("shard {shard}"),
        };
        match self {
            Order::ChangeMembers {
                shard,
                voters,
                standbys,
            } => {
                let nodes = voters.iter().chain(standbys).map(|store| store.node());
                write!(
                    formatter,
                    "place {} on nodes {}",
                    name(shard),
                    nodes.format(", ")
                )
            }
            Order::TransferLeader { shard, to } => {
                write!(formatter, "let node {} lead {}", to.node(), name(shard))
            }
            Order::Split { shard, .. } => write!(formatter, "split shard {shard}"),
            Order::Merge { left, right } => write!(formatter, "merge shards {left} and {right}"),
        }
    }
}
