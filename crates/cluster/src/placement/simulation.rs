//! A cluster that exists only as a [`Picture`], and carries out orders after a few rounds.

use std::collections::BTreeMap;

use albireo_shard::host::Descriptor;
use albireo_storage::Bounds;
use albireo_types::DataspaceId;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

pub(super) struct Simulation {
    pub picture: Picture,
    pub settings: PlacementSettings,
    pub random: StdRng,
    pub bytes_moved: u64,
    last_shard: u64,
    under_way: Vec<Order>,
}

fn group(descriptor: Descriptor, voters: &[StoreId], wanted_replicas: u8) -> ShardPicture {
    ShardPicture {
        route: Arc::new(Route::new(descriptor, voters.to_vec(), Vec::new(), 1)),
        wanted_replicas,
        leader: Some(voters[0]),
        bytes: 0,
        load: 0,
        activity: Activity::Idle,
        is_hot: false,
        is_calm: true,
        is_mergeable: false,
        is_indivisible: false,
    }
}

fn whole(id: ShardId, dataspace: DataspaceId) -> Descriptor {
    Descriptor {
        id,
        bounds: Bounds::whole(dataspace),
        epoch: 1,
        is_exclusive: false,
    }
}

fn rerouted(shard: &ShardPicture, descriptor: Descriptor) -> Arc<Route> {
    let (voters, learners) = (shard.route.replicas.clone(), shard.route.learners.clone());
    Arc::new(Route::new(descriptor, voters, learners, 1))
}

/// Halves the keys, taken as numbers of eight bytes.
fn middle(descriptor: &Descriptor) -> Vec<u8> {
    let halving = crate::RoutingPrefix::Bytes(8).midpoint(&descriptor.bounds.range);
    halving.unwrap()
}

impl Simulation {
    /// One node, with the master and one shard of `bytes`.
    pub fn new(seed: u64, zone: Option<&str>, disks: u32, bytes: u64) -> Simulation {
        let voters = [StoreId::new(NodeId(1), 1)];
        let mut first = group(whole(ShardId(1), DataspaceId::DEFAULT), &voters, 3);
        first.bytes = bytes;
        let mut simulation = Simulation {
            picture: Picture {
                nodes: Vec::new(),
                master: group(whole(MASTER, DataspaceId::MAX), &voters, MASTER_REPLICAS),
                shards: vec![first],
            },
            settings: PlacementSettings::default(),
            random: StdRng::seed_from_u64(seed),
            bytes_moved: 0,
            last_shard: 1,
            under_way: Vec::new(),
        };
        simulation.add_node(zone, disks);
        simulation
    }

    pub fn add_node(&mut self, zone: Option<&str>, disks: u32) {
        let id = NodeId(self.picture.nodes.len() as u64 + 1);
        let store = |serial| StorePicture {
            id: StoreId::new(id, serial),
            is_nearly_full: false,
        };
        self.picture.nodes.push(NodePicture {
            id,
            zone: zone.map(str::to_owned),
            condition: Condition::Steady,
            is_draining: false,
            stores: (1..=disks).map(store).collect(),
        });
    }

    /// With shards of these sizes, whose boundaries a user chose.
    pub fn add_dataspace(&mut self, replicas: u8, sizes: &[u64]) {
        let mut fleet = Fleet::of(&self.picture);
        let groups = fleet.found(sizes.len(), replicas, NodeId(1)).unwrap();
        let dataspace = DataspaceId(self.last_shard as u32);
        let step = u64::MAX / sizes.len() as u64;
        let boundary = |at: usize| (step * at as u64).to_be_bytes().to_vec();
        for (position, (voters, &bytes)) in groups.iter().zip(sizes).enumerate() {
            self.last_shard += 1;
            let mut descriptor = whole(ShardId(self.last_shard), dataspace);
            descriptor.bounds.range.start = boundary(position);
            descriptor.bounds.range.end = Some(boundary(position + 1));
            let shard = group(descriptor, voters, replicas);
            self.picture.shards.push(ShardPicture { bytes, ..shard });
        }
    }

    /// Runs until no order is given or under way, and returns how many there were.
    pub fn settle(&mut self) -> usize {
        let mut orders = 0;
        for _ in 0..5000 {
            orders += self.round();
            if self.under_way.is_empty() && plan(&self.picture, &self.settings).is_empty() {
                return orders;
            }
        }
        panic!(
            "placement does not come to rest: {:?}",
            plan(&self.picture, &self.settings)
        );
    }

    /// Returns how many orders were given.
    pub fn round(&mut self) -> usize {
        self.elect();
        let orders = plan(&self.picture, &self.settings);
        let count = orders.len();
        for order in orders {
            self.begin(&order);
            self.under_way.push(order);
        }
        for order in std::mem::take(&mut self.under_way) {
            match self.random.random_range(0..10) {
                0..5 => self.under_way.push(order),
                5 => self.end(&order),
                _ => {
                    self.end(&order);
                    self.carry_out(order);
                }
            }
        }
        count
    }

    fn elect(&mut self) {
        let fleet = Fleet::of(&self.picture);
        let is_up = |store: &StoreId| {
            fleet
                .holder(*store)
                .is_some_and(|it| it.condition.is_live())
        };
        for shard in self
            .picture
            .shards
            .iter_mut()
            .chain([&mut self.picture.master])
        {
            let voters = &shard.route.replicas;
            let has_majority = 2 * voters.iter().copied().filter(is_up).count() > voters.len();
            let kept = shard
                .leader
                .filter(|leader| voters.contains(leader) && is_up(leader));
            shard.leader = kept
                .or(voters.iter().copied().find(is_up))
                .filter(|_| has_majority);
        }
    }

    fn shard(&mut self, id: ShardId) -> &mut ShardPicture {
        let mut shards = self.picture.shards.iter_mut();
        let found = shards.find(|shard| shard.id() == id);
        found.unwrap_or(&mut self.picture.master)
    }

    fn begin(&mut self, order: &Order) {
        for id in order.shards() {
            let earlier = std::mem::replace(&mut self.shard(id).activity, Activity::Busy);
            assert_eq!(earlier, Activity::Idle, "a second order: {order}");
        }
        let (id, stores): (_, Stores) = match order {
            Order::ChangeMembers {
                shard,
                voters,
                standbys,
            } => {
                assert!(voters.len() != 2, "two voters: {order}");
                assert!(
                    voters.len() >= self.shard(*shard).route.replicas.len(),
                    "fewer voters: {order}"
                );
                (*shard, voters.iter().chain(standbys).copied().collect())
            }
            Order::Merge { left, right } => {
                assert!(self.shard(*right).is_mergeable);
                (*right, self.shard(*left).stores())
            }
            _ => return,
        };
        assert!(
            stores.iter().map(|store| store.node()).all_unique(),
            "{order}"
        );
        self.shard(id).activity = Activity::Moving(stores);
    }

    fn end(&mut self, order: &Order) {
        for id in order.shards() {
            self.shard(id).activity = Activity::Idle;
        }
    }

    fn carry_out(&mut self, order: Order) {
        match order {
            Order::ChangeMembers {
                shard,
                voters,
                standbys,
            } => {
                let shard = self.shard(shard);
                let old = shard.stores();
                let copies = voters
                    .iter()
                    .chain(&standbys)
                    .filter(|store| !old.contains(store));
                let bytes = copies.count() as u64 * shard.bytes;
                let descriptor = shard.route.descriptor.clone();
                shard.route = Arc::new(Route::new(
                    descriptor,
                    voters.to_vec(),
                    standbys.to_vec(),
                    1,
                ));
                self.bytes_moved += bytes;
            }
            Order::TransferLeader { shard, to } => self.shard(shard).leader = Some(to),
            Order::Split { shard, .. } => self.split(shard),
            Order::Merge { left, right } => {
                let right = self.shard(right).clone();
                self.picture.shards.retain(|shard| shard.id() != right.id());
                let left = self.shard(left);
                let descriptor = left.route.descriptor.merge(&right.route.descriptor);
                left.route = rerouted(left, descriptor.unwrap());
                left.bytes += right.bytes;
            }
        }
        self.elect();
    }

    /// Into uneven halves, as estimates give.
    fn split(&mut self, id: ShardId) {
        self.last_shard += 1;
        let (child, share) = (ShardId(self.last_shard), self.random.random_range(35..65));
        let position = self
            .picture
            .shards
            .iter()
            .position(|shard| shard.id() == id)
            .unwrap();
        let left = &mut self.picture.shards[position];
        let descriptor = &left.route.descriptor;
        let (lower, upper) = descriptor.split(&middle(descriptor), child).unwrap();
        (left.load, left.is_hot) = (left.load / 2, left.load / 2 > self.settings.split_load);
        let right = ShardPicture {
            route: rerouted(left, upper),
            bytes: left.bytes * share / 100,
            is_mergeable: true,
            ..left.clone()
        };
        left.route = rerouted(left, lower);
        left.bytes -= right.bytes;
        self.picture.shards.insert(position + 1, right);
    }

    /// Of the nodes that take replicas: the most bytes on one, over the mean.
    pub fn imbalance(&self) -> f64 {
        let fleet = Fleet::of(&self.picture);
        let open = fleet.nodes.iter().filter(|node| node.takes_replicas());
        let bytes = open.map(|node| node.holding.bytes as f64).collect_vec();
        bytes.iter().copied().fold(0.0, f64::max) * bytes.len() as f64 / bytes.iter().sum::<f64>()
    }

    /// How many groups, the master's among them, have a replica on each node.
    pub fn groups_by_node(&self) -> BTreeMap<u64, usize> {
        let groups = self.picture.shards.iter().chain([&self.picture.master]);
        let nodes = groups
            .flat_map(ShardPicture::stores)
            .map(|store| store.node().0);
        nodes.counts().into_iter().collect()
    }
}
