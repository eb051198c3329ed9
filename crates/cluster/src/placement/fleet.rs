//! What each node and disk holds, and which is the best home for one more replica.

use albireo_types::{NodeId, StoreId};
use hashbrown::HashMap;

use super::{Activity, Condition, NodePicture, Picture, ShardPicture, Stores};

/// How much copying a node may send or receive at once. A small shard counts 1, and a large one
/// [`LARGE_MOVE`], so two large or many small ones go together.
const MOVE_BUDGET: u32 = 32;
const LARGE_MOVE: u32 = 16;
const SMALL_SHARD_BYTES: u64 = 1 << 20;

/// What an empty replica weighs when a home is chosen, so that empty ones spread too.
const REPLICA_WEIGHT: u64 = 64 << 10;

/// How many voters a group gets in a cluster of `nodes`. Two would stop whenever either is down,
/// where one stops only with itself, so the second node holds a standby instead.
pub(super) fn voters_for(wanted: u8, nodes: usize) -> usize {
    match nodes {
        0..=2 => 1,
        _ => nodes.min(wanted.into()),
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Holding {
    pub bytes: u64,
    pub replicas: u64,
}

impl Holding {
    fn weight(self) -> u64 {
        self.bytes + self.replicas * REPLICA_WEIGHT
    }

    fn add(&mut self, bytes: u64) {
        self.bytes += bytes;
        self.replicas += 1;
    }

    fn subtract(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.replicas -= 1;
    }
}

pub(crate) struct FleetNode {
    pub id: NodeId,
    /// A number for each zone. A node that names none is in one of its own.
    pub zone: usize,
    pub condition: Condition,
    pub is_draining: bool,
    pub stores: Vec<FleetStore>,
    pub holding: Holding,
    pub leaders: u64,
    /// The sum over the shards that it leads.
    pub load: u64,
    copying: u32,
}

pub(crate) struct FleetStore {
    pub id: StoreId,
    pub is_nearly_full: bool,
    pub holding: Holding,
}

impl FleetNode {
    /// Whether the replicas on its working disks may stay.
    pub fn keeps_replicas(&self) -> bool {
        self.condition != Condition::Dead && !self.is_draining
    }

    pub fn takes_replicas(&self) -> bool {
        self.condition.is_live() && !self.is_draining && !self.stores.is_empty()
    }

    pub fn best_store(&self) -> Option<&FleetStore> {
        let stores = self.stores.iter();
        stores.min_by_key(|store| (store.is_nearly_full, store.holding.weight()))
    }

    fn can_copy(&self, shard: &ShardPicture) -> bool {
        self.copying + copying_cost(shard) <= MOVE_BUDGET
    }

    pub fn is_copying(&self) -> bool {
        self.copying > 0
    }

    pub fn has_room(&self) -> bool {
        self.stores.iter().any(|store| !store.is_nearly_full)
    }
}

pub(crate) struct Fleet {
    pub nodes: Vec<FleetNode>,
    positions: HashMap<NodeId, usize>,
}

impl Fleet {
    fn empty(pictures: &[NodePicture]) -> Fleet {
        let nodes = pictures.iter().enumerate().map(|(position, node)| {
            let mut zones = pictures.iter().map(|other| &other.zone);
            let first_in_zone = zones.position(|zone| zone.is_some() && *zone == node.zone);
            let stores = node.stores.iter().map(|store| FleetStore {
                id: store.id,
                is_nearly_full: store.is_nearly_full,
                holding: Holding::default(),
            });
            FleetNode {
                id: node.id,
                zone: first_in_zone.unwrap_or(position),
                condition: node.condition,
                is_draining: node.is_draining,
                stores: stores.collect(),
                holding: Holding::default(),
                leaders: 0,
                load: 0,
                copying: 0,
            }
        });
        Fleet {
            nodes: nodes.collect(),
            positions: (pictures.iter().map(|node| node.id).zip(0..)).collect(),
        }
    }

    /// The nodes as they are now, holding what they held in `earlier`.
    pub fn renewed(pictures: &[NodePicture], earlier: Option<Fleet>) -> Fleet {
        let mut fleet = Fleet::empty(pictures);
        for old in earlier.iter().flat_map(|earlier| &earlier.nodes) {
            if let Some(node) = fleet.node_mut(old.id) {
                (node.holding, node.leaders) = (old.holding, old.leaders);
                for store in &mut node.stores {
                    let same = old.stores.iter().find(|other| other.id == store.id);
                    store.holding = same.map(|same| same.holding).unwrap_or_default();
                }
            }
        }
        fleet
    }

    pub fn of(picture: &Picture) -> Fleet {
        let mut fleet = Fleet::empty(&picture.nodes);
        for shard in &picture.shards {
            for store in shard.stores() {
                fleet.change_holding(store, |holding| holding.add(shard.bytes));
            }
            if let Some(node) = shard.leader.and_then(|store| fleet.node_mut(store.node())) {
                node.leaders += 1;
                node.load += shard.load;
            }
            if let Activity::Moving(stores) = &shard.activity {
                fleet.note_copying(shard, stores);
            }
        }
        fleet
    }

    pub fn position(&self, node: NodeId) -> Option<usize> {
        self.positions.get(&node).copied()
    }

    pub fn node(&self, node: NodeId) -> Option<&FleetNode> {
        Some(&self.nodes[self.position(node)?])
    }

    pub fn node_mut(&mut self, node: NodeId) -> Option<&mut FleetNode> {
        let position = self.position(node)?;
        Some(&mut self.nodes[position])
    }

    /// The node of a store that works.
    pub fn holder(&self, store: StoreId) -> Option<&FleetNode> {
        let node = self.node(store.node());
        node.filter(|node| node.stores.iter().any(|other| other.id == store))
    }

    pub fn keeps(&self, store: StoreId) -> bool {
        self.holder(store).is_some_and(FleetNode::keeps_replicas)
    }

    /// The nodes that are not on their way out, dead or alive.
    pub fn member_count(&self) -> usize {
        self.nodes.iter().filter(|node| !node.is_draining).count()
    }

    /// How many of `stores` are in `zone`.
    pub fn count_in_zone(&self, zone: usize, stores: &[StoreId]) -> usize {
        let nodes = stores.iter().filter_map(|store| self.node(store.node()));
        nodes.filter(|node| node.zone == zone).count()
    }

    /// The best store for a replica of `shard` beside `others`. A node that can copy it now comes
    /// before an emptier one that cannot, so that a repair uses the whole cluster at once.
    pub fn best_home(&self, shard: &ShardPicture, others: &[StoreId]) -> Option<StoreId> {
        let started = &shard.route.learners;
        let zones = self.zones_of(others);
        let homes = self.nodes.iter().filter_map(|node| {
            if !node.takes_replicas() || others.iter().any(|store| store.node() == node.id) {
                return None;
            }
            let begun = node.stores.iter().find(|store| started.contains(&store.id));
            let store = begun.or_else(|| node.best_store())?;
            let crowding = zones.iter().filter(|&&zone| zone == node.zone).count();
            let rank = (
                store.is_nearly_full,
                crowding,
                begun.is_none(),
                !node.can_copy(shard),
            );
            Some((rank, node.holding.weight(), store.id))
        });
        homes.min().map(|(.., store)| store)
    }

    fn zones_of(&self, stores: &[StoreId]) -> smallvec::SmallVec<[usize; 5]> {
        let nodes = stores.iter().filter_map(|store| self.node(store.node()));
        nodes.map(|node| node.zone).collect()
    }

    /// Counts the shard as moved to `stores`, unless a node involved is copying enough already.
    pub fn begin_move(&mut self, shard: &ShardPicture, stores: &[StoreId]) -> bool {
        let is_spent = |node: &FleetNode| !node.can_copy(shard);
        if copiers(shard, stores).any(|node| self.node(node).is_some_and(is_spent)) {
            return false;
        }
        self.note_copying(shard, stores);
        for store in shard.stores() {
            self.change_holding(store, |holding| holding.subtract(shard.bytes));
        }
        for &store in stores {
            self.change_holding(store, |holding| holding.add(shard.bytes));
        }
        true
    }

    /// Whether the shard's leader could begin a move, wherever to.
    pub fn can_send(&self, shard: &ShardPicture) -> bool {
        let leader = shard.leader.and_then(|store| self.node(store.node()));
        leader.is_some_and(|node| node.can_copy(shard))
    }

    fn note_copying(&mut self, shard: &ShardPicture, stores: &[StoreId]) {
        for node in copiers(shard, stores) {
            if let Some(node) = self.node_mut(node) {
                node.copying += copying_cost(shard);
            }
        }
    }

    fn change_holding(&mut self, store: StoreId, change: impl Fn(&mut Holding)) {
        if let Some(node) = self.node_mut(store.node())
            && let Some(store) = node.stores.iter_mut().find(|other| other.id == store)
        {
            change(&mut store.holding);
            change(&mut node.holding);
        }
    }

    /// Chooses the voters of each shard of a new dataspace, the first to lead, and counts them in.
    /// Sole voters all go where the master is: `home`. `None` if a majority cannot be live.
    pub fn found(&mut self, shards: usize, wanted: u8, home: NodeId) -> Option<Vec<Stores>> {
        let voter_count = voters_for(wanted, self.member_count());
        // What each node has of this dataspace comes first, so that one table uses them all.
        let mut shares = vec![(0u64, 0u64); self.nodes.len()];
        let mut groups = Vec::with_capacity(shards);
        for _ in 0..shards {
            let mut voters = Stores::new();
            while voters.len() < voter_count {
                let zones = self.zones_of(&voters);
                let candidates = self.nodes.iter().zip(&shares).filter(|(node, _)| {
                    !node.is_draining && voters.iter().all(|store| store.node() != node.id)
                });
                let ranked = candidates.filter_map(|(node, &(replicas, leaders))| {
                    let store = node.best_store()?;
                    let crowding = zones.iter().filter(|&&zone| zone == node.zone).count();
                    let is_away = voter_count == 1 && node.id != home;
                    let is_unready = voters.is_empty() && node.condition != Condition::Steady;
                    let is_down = !node.condition.is_live();
                    let fitness = (is_down, is_away, is_unready, store.is_nearly_full);
                    let share = match voters.is_empty() {
                        true => (leaders, node.leaders),
                        false => (replicas, 0),
                    };
                    Some((fitness, crowding, share, node.holding.weight(), store.id))
                });
                match ranked.min() {
                    Some((.., store)) => voters.push(store),
                    None => break,
                }
            }
            let is_live =
                |store: &&StoreId| self.holder(**store).is_some_and(FleetNode::takes_replicas);
            if 2 * voters.iter().filter(is_live).count() <= voter_count {
                return None;
            }
            for (rank, &store) in voters.iter().enumerate() {
                let position = self.position(store.node())?;
                shares[position].0 += 1;
                shares[position].1 += u64::from(rank == 0);
                self.nodes[position].leaders += u64::from(rank == 0);
                self.change_holding(store, |holding| holding.add(0));
            }
            groups.push(voters);
        }
        Some(groups)
    }
}

fn copying_cost(shard: &ShardPicture) -> u32 {
    (1 + shard.bytes / SMALL_SHARD_BYTES).min(LARGE_MOVE.into()) as u32
}

/// The leader, and the nodes that receive a copy from it.
fn copiers(shard: &ShardPicture, stores: &[StoreId]) -> impl Iterator<Item = NodeId> {
    let leader = shard.leader.map(StoreId::node);
    let new = (stores.iter()).filter(|store| !shard.route.replicas.contains(store));
    let receivers = new.map(|store| store.node());
    receivers
        .filter(move |&node| Some(node) != leader)
        .chain(leader)
}
