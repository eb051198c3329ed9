//! Evens out bytes, and then numbers of replicas, over the nodes and over the disks of each.
//!
//! Bytes move only across a gap of more than a fifth of the mean, so at rest nothing holds over 1.2
//! times the mean. The replica that moves is the one nearest to half of the gap. If all are too big
//! for it, the biggest splits, and its halves can move in a later round.

use albireo_shard::host::Halving;
use albireo_types::StoreId;
use itertools::Itertools;

use super::fleet::Holding;
use super::{Activity, Order, Round, ShardPicture, Stores};

/// How many of the emptiest places are tried for each full one.
const DESTINATIONS_TRIED: usize = 4;

/// A node, or one of its disks.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    node: usize,
    disk: Option<usize>,
}

/// The shards on each node, each with its store there.
type Inventory = Vec<Vec<(usize, StoreId)>>;

pub(super) fn plan(round: &mut Round) {
    let mut inventory: Inventory = vec![Vec::new(); round.fleet.nodes.len()];
    for (position, shard) in round.shards() {
        for store in shard.stores() {
            if let Some(node) = round.fleet.position(store.node()) {
                inventory[node].push((position, store));
            }
        }
    }
    let nodes = 0..round.fleet.nodes.len();
    let open = nodes.filter(|&node| round.fleet.nodes[node].takes_replicas());
    let open = open.collect_vec();

    if open.len() > 3 {
        let places = open.iter().map(|&node| Place { node, disk: None });
        Level::new(round, &inventory, places.collect()).even_out();
    }
    for node in open {
        let disks = 0..round.fleet.nodes[node].stores.len();
        let places = disks.map(|disk| Place {
            node,
            disk: Some(disk),
        });
        Level::new(round, &inventory, places.collect()).even_out();
    }
}

/// Places that should hold about the same.
struct Level<'round, 'a> {
    round: &'round mut Round<'a>,
    inventory: &'round Inventory,
    places: Vec<Place>,
    /// The widest gap in bytes that is left alone.
    tolerance: u64,
}

impl<'round, 'a> Level<'round, 'a> {
    fn new(round: &'round mut Round<'a>, inventory: &'round Inventory, places: Vec<Place>) -> Self {
        let mut level = Level {
            round,
            inventory,
            places,
            tolerance: 0,
        };
        let fifth = level.mean(|holding| holding.bytes) / 5;
        level.tolerance = fifth.max(level.round.settings.negligible_bytes() / 2);
        level
    }

    fn even_out(mut self) {
        if self.places.len() < 2 {
            return;
        }
        let orders_before = self.round.orders.len();
        let sources = self.by(|holding| holding.bytes);
        // Bytes go from above the mean to below it, so that they move once. Zones may forbid that.
        let mean = self.mean(|holding| holding.bytes);
        for &source in sources.iter().rev() {
            while self.shed_bytes(source, Some(mean)) {}
        }
        if self.round.orders.len() == orders_before && self.is_still() {
            for &source in sources.iter().rev() {
                if self.shed_bytes(source, None) {
                    break;
                }
            }
        }
        if self.round.orders.len() == orders_before {
            for source in self.by(|holding| holding.replicas).into_iter().rev() {
                self.shed_replicas(source);
            }
        }
    }

    fn is_still(&self) -> bool {
        let is_copying = |place: &Place| self.round.fleet.nodes[place.node].is_copying();
        !self.places.iter().any(is_copying)
    }

    fn holding(&self, place: Place) -> Holding {
        let node = &self.round.fleet.nodes[place.node];
        (place.disk).map_or(node.holding, |disk| node.stores[disk].holding)
    }

    /// The store that a replica sent there would get, if it has room.
    fn store_with_room(&self, place: Place) -> Option<StoreId> {
        let node = &self.round.fleet.nodes[place.node];
        let store = (place.disk.map(|disk| &node.stores[disk])).or_else(|| node.best_store())?;
        (!store.is_nearly_full).then_some(store.id)
    }

    fn mean(&self, measure: impl Fn(Holding) -> u64) -> u64 {
        let total: u64 = self
            .places
            .iter()
            .map(|&at| measure(self.holding(at)))
            .sum();
        total / self.places.len().max(1) as u64
    }

    fn by(&self, measure: impl Fn(Holding) -> u64) -> Vec<Place> {
        let places = self.places.iter().copied();
        places
            .sorted_by_key(|&at| measure(self.holding(at)))
            .collect()
    }

    /// The emptiest places with room. One in the source's own zone is among them, because the rule of
    /// zones may allow no other.
    fn destinations(&self, source: Place, measure: impl Fn(Holding) -> u64) -> Vec<Place> {
        let zone = |place: &Place| self.round.fleet.nodes[place.node].zone;
        let mut places = self.by(measure);
        places.retain(|&place| place != source && self.store_with_room(place).is_some());
        let neighbour = places.iter().position(|place| zone(place) == zone(&source));
        let tried = places.into_iter().enumerate();
        let tried = tried.filter(|&(rank, _)| rank < DESTINATIONS_TRIED || Some(rank) == neighbour);
        tried.map(|(_, place)| place).collect()
    }

    /// The shards with a replica at `source` that could as well be at `destination`, be they free or not.
    fn portable(
        &self,
        source: Place,
        destination: Place,
    ) -> impl Iterator<Item = (usize, &'a ShardPicture, StoreId)> {
        let fleet = &self.round.fleet;
        let (from, to) = (&fleet.nodes[source.node], &fleet.nodes[destination.node]);
        let picture = self.round.picture;
        let held = self.inventory[source.node].iter();
        held.map(|&(position, store)| (position, &picture.shards[position], store))
            .filter(move |(_, shard, store)| {
                let voters = &shard.route.replicas;
                match source.disk {
                    Some(disk) => from.stores[disk].id == *store,
                    None => {
                        shard.route.voter_on(to.id).is_none()
                            && (from.zone == to.zone
                                || fleet.count_in_zone(to.zone, voters)
                                    < fleet.count_in_zone(from.zone, voters))
                    }
                }
            })
    }

    /// Moves a replica across `level`, if one is given, or orders a split. Returns whether it moved one.
    fn shed_bytes(&mut self, source: Place, level: Option<u64>) -> bool {
        // A place without room sheds whatever it can, one replica in a round.
        let has_room = self.store_with_room(source).is_some();
        let mut to_split = None;
        for destination in self.destinations(source, |holding| holding.bytes) {
            let (full, empty) = (self.holding(source).bytes, self.holding(destination).bytes);
            let gap = if has_room {
                full.saturating_sub(empty)
            } else {
                2 * full
            };
            let is_across = level.is_none_or(|level| (empty..=full).contains(&level));
            if gap <= self.tolerance || has_room && !is_across {
                break;
            }
            // The catalog's shard stays with the master, while there is room for it.
            let fitting = self.portable(source, destination).filter(|(_, shard, _)| {
                (1..=gap - gap / 4).contains(&shard.bytes) && !(has_room && shard.route.is_first())
            });
            let fitting = fitting.collect_vec();
            // Crumbs are no substitute for splitting the one shard that makes the gap.
            if fitting.iter().map(|(_, shard, _)| shard.bytes).sum::<u64>() < gap / 8 {
                to_split = to_split.or_else(|| self.biggest_divisible(source, destination));
                if to_split.is_some() {
                    continue;
                }
            }
            let ready = fitting.into_iter().filter(|(position, shard, _)| {
                self.round.is_free(*position) && self.round.fleet.can_send(shard)
            });
            let best = ready.min_by_key(|(_, shard, store)| {
                (shard.bytes.abs_diff(gap / 2), shard.leader == Some(*store))
            });
            if let Some((position, _, store)) = best
                && self.relocate(position, store, destination)
            {
                return has_room;
            }
        }
        if let Some(position) = to_split.filter(|&position| self.round.is_free(position)) {
            let order = Order::Split {
                shard: self.round.picture.shards[position].id(),
                halving: Halving::Bytes,
            };
            self.round.give(position, order);
        }
        false
    }

    fn biggest_divisible(&self, source: Place, destination: Place) -> Option<usize> {
        let settings = self.round.settings;
        let divisible = self.portable(source, destination).filter(|(_, shard, _)| {
            let least = match settings.is_quiet(shard.load) {
                true => settings.min_split_bytes,
                false => settings.negligible_bytes(),
            };
            shard.bytes >= least.max(self.tolerance / 2) && !shard.is_indivisible
        });
        let (position, ..) = divisible.max_by_key(|(_, shard, _)| shard.bytes)?;
        Some(position)
    }

    /// Moves small shards, as far as that opens no gap in bytes.
    fn shed_replicas(&mut self, source: Place) {
        let tolerance = (self.mean(|holding| holding.replicas) / 5).max(2);
        let is_gap = |level: &Self, destination: Place| {
            level.holding(source).replicas > level.holding(destination).replicas + tolerance
        };
        for destination in self.destinations(source, |holding| holding.replicas) {
            if !is_gap(self, destination) {
                continue;
            }
            let small = self
                .portable(source, destination)
                .filter(|(position, shard, _)| {
                    shard.bytes <= self.tolerance / 4
                        && self.round.is_free(*position)
                        && !shard.route.is_first()
                });
            let small = small.sorted_by_key(|(_, shard, _)| shard.bytes);
            for (position, shard, store) in small {
                if !is_gap(self, destination)
                    || self.would_open_gap(source, destination, shard.bytes)
                    || !self.relocate(position, store, destination)
                {
                    break;
                }
            }
        }
    }

    fn would_open_gap(&self, source: Place, destination: Place, bytes: u64) -> bool {
        let all = self.places.iter().map(|&place| self.holding(place).bytes);
        let (least, most) = all.minmax().into_option().unwrap_or_default();
        let new_least = least.min(self.holding(source).bytes - bytes);
        let new_most = most.max(self.holding(destination).bytes + bytes);
        new_most - new_least > (most - least).max(self.tolerance)
    }

    fn relocate(&mut self, position: usize, from: StoreId, destination: Place) -> bool {
        let shard = &self.round.picture.shards[position];
        debug_assert_eq!(shard.activity, Activity::Idle);
        let Some(to) = self.store_with_room(destination) else {
            return false;
        };
        let moved = |stores: &[StoreId]| -> Stores {
            let replace = |&store| if store == from { to } else { store };
            stores.iter().map(replace).collect()
        };
        let (voters, standbys) = (moved(&shard.route.replicas), moved(&shard.route.learners));
        self.round.change_members(position, voters, standbys)
    }
}
