//! Gives each shard that a plan reads to one node that has a replica of it.
//!
//! Tables of one dataspace share their shards, and are given the same nodes, so that their rows with equal
//! shard keys meet in one task.

use std::collections::BTreeMap;

use albireo_engine::analytic::SharedScan;
use albireo_txn::{KeyRange, Keyspace, Placement};
use albireo_types::{DataspaceId, NodeId, StorageId};
use hashbrown::HashMap;

/// A leader needs no round trip before it reads, so it gets its shards up to this much of an even load.
const LEADERS_MARGIN: f64 = 1.05;

/// A shard that holds less than this fraction of its table is read by one node.
const SMALL_SHARD: f64 = 0.1;

pub struct Team {
    pub coordinator: NodeId,
    /// In ascending order. Task `i` of a stage runs on the `i`th.
    pub nodes: Vec<NodeId>,
    /// By the `Plan::id` of each shared scan.
    pub divisions: HashMap<usize, Division>,
}

/// How one scan is shared out. The amounts are fractions of its table.
#[derive(Default)]
pub struct Division {
    /// For each task.
    pub ranges: Vec<Vec<KeyRange>>,
    /// What is left after pruning.
    pub read: f64,
    pub largest_part: f64,
    /// What the coordinator would fetch from other nodes, to do the whole scan.
    pub missing_here: f64,
    /// What the team would fetch in all, if each node did the whole scan.
    pub missing_in_team: f64,
}

/// A shard that some scan reads, or a part of one.
struct Piece {
    placement: Placement,
    /// Its fraction of the table.
    weight: f64,
    reader: NodeId,
}

impl Team {
    /// `place` gives the shards of a whole keyspace, with the nodes that may read each. `home` is preferred
    /// for a table that lies in one shard.
    pub fn new(
        coordinator: NodeId,
        home: Option<NodeId>,
        scans: &[(usize, &SharedScan)],
        place: impl Fn(Keyspace) -> Vec<Placement>,
    ) -> Self {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for scan in scans {
            groups
                .entry(group_of(scan.1.space))
                .or_default()
                .push(*scan);
        }
        // One look at the routes for each group, since a split between two looks would part equal keys.
        let groups = groups.into_values().map(|scans| {
            let mut pieces = match scans[0].1 {
                scan if scan.cuts.is_empty() => weigh(place(scan.space), coordinator),
                scan => subdivide(place(scan.space), &scan.cuts, coordinator),
            };
            pieces.retain(|piece| scans.iter().any(|(_, scan)| !piece.cut(scan).is_empty()));
            assign(&mut pieces, home);
            (scans, pieces)
        });
        let groups: Vec<_> = groups.collect();

        let pieces = groups.iter().flat_map(|(_, pieces)| pieces);
        let mut nodes: Vec<NodeId> = pieces.map(|piece| piece.reader).collect();
        nodes.sort();
        nodes.dedup();
        if nodes.is_empty() {
            nodes.push(coordinator);
        }
        let mut team = Self {
            coordinator,
            nodes,
            divisions: HashMap::new(),
        };
        for (scans, pieces) in &groups {
            for (id, scan) in scans {
                team.divisions.insert(*id, team.divide(scan, pieces));
            }
        }
        team
    }

    fn divide(&self, scan: &SharedScan, pieces: &[Piece]) -> Division {
        let mut division = Division {
            ranges: vec![Vec::new(); self.nodes.len()],
            ..Division::default()
        };
        let mut parts = vec![0.0; self.nodes.len()];
        for piece in pieces {
            let ranges = piece.cut(scan);
            if ranges.is_empty() {
                continue;
            }
            let task = self.nodes.partition_point(|node| *node < piece.reader);
            for range in ranges {
                match division.ranges[task].last_mut() {
                    Some(last) if last.end.as_ref() == Some(&range.start) => last.end = range.end,
                    _ => division.ranges[task].push(range),
                }
            }
            let lacks = |node: &&NodeId| !piece.placement.nodes.contains(node);
            parts[task] += piece.weight;
            division.read += piece.weight;
            division.missing_here += piece.weight * f64::from(lacks(&&self.coordinator));
            division.missing_in_team +=
                piece.weight * self.nodes.iter().filter(lacks).count() as f64;
        }
        division.largest_part = parts.into_iter().fold(0.0, f64::max);
        division
    }
}

/// Equal for tables whose keys are cut into shards at the same places.
fn group_of(space: Keyspace) -> (DataspaceId, Option<StorageId>) {
    let is_alone = space.dataspace == DataspaceId::DEFAULT;
    (space.dataspace, is_alone.then_some(space.storage))
}

/// A shard that has no live replica stays with the coordinator, whose scan then waits for one.
fn weigh(placements: Vec<Placement>, coordinator: NodeId) -> Vec<Piece> {
    // Sizes may be stale or unknown, so they decide only half.
    let bytes: u64 = placements.iter().map(|placement| placement.bytes).sum();
    let mean = bytes as f64 / placements.len() as f64 + 1.0;
    let total = bytes as f64 + mean * placements.len() as f64;
    let piece = |placement: Placement| Piece {
        weight: (placement.bytes as f64 + mean) / total,
        reader: coordinator,
        placement,
    };
    placements.into_iter().map(piece).collect()
}

/// An unsharded table lies in few shards, or in one. Each replica of a large one reads a part of it.
fn subdivide(placements: Vec<Placement>, cuts: &[Vec<u8>], coordinator: NodeId) -> Vec<Piece> {
    let mut pieces = Vec::new();
    for placement in &placements {
        for range in &placement.ranges {
            let is_inside = |cut: &&Vec<u8>| range.start < **cut && range.ends_after(cut);
            let inside: Vec<_> = cuts.iter().filter(is_inside).collect();
            let buckets = inside.len() + 1;
            let weight = buckets as f64 / (cuts.len() + placements.len()) as f64;
            let most_parts = if weight < SMALL_SHARD { 1 } else { buckets };
            let parts = placement.nodes.len().clamp(1, most_parts);
            let mut start = range.start.clone();
            for part in 1..=parts {
                let end = match inside.get(part * buckets / parts - 1) {
                    Some(&cut) => Some(cut.clone()),
                    None => range.end.clone(),
                };
                let start = std::mem::replace(&mut start, end.clone().unwrap_or_default());
                pieces.push(Piece {
                    placement: Placement {
                        ranges: vec![KeyRange { start, end }],
                        nodes: placement.nodes.clone(),
                        ..*placement
                    },
                    weight: weight / parts as f64,
                    reader: coordinator,
                });
            }
        }
    }
    pieces
}

/// The same placement always gives the same readers, so each node's cache keeps only its own part.
fn assign(pieces: &mut [Piece], home: Option<NodeId>) {
    if let [only] = pieces
        && let Some(home) = home.filter(|home| only.placement.nodes.contains(home))
    {
        only.reader = home;
        return;
    }
    let holders = pieces.iter().flat_map(|piece| &piece.placement.nodes);
    let mut loads: BTreeMap<NodeId, f64> = holders.map(|node| (*node, 0.0)).collect();
    let even = pieces.iter().map(|piece| piece.weight).sum::<f64>() / loads.len() as f64;
    let mut left_over = Vec::new();
    for piece in pieces {
        let Placement { leader, nodes, .. } = &piece.placement;
        let has_room = |node: &NodeId| {
            let load = loads[node];
            load == 0.0 || load + piece.weight <= even * LEADERS_MARGIN
        };
        match leader.filter(|leader| nodes.contains(leader) && has_room(leader)) {
            Some(leader) => piece.give_to(leader, &mut loads),
            None => left_over.push(piece),
        }
    }
    for piece in left_over {
        let nodes = piece.placement.nodes.iter().copied();
        if let Some(idlest) = nodes.min_by(|a, b| loads[a].total_cmp(&loads[b]).then(a.cmp(b))) {
            piece.give_to(idlest, &mut loads);
        }
    }
}

impl Piece {
    fn give_to(&mut self, node: NodeId, loads: &mut BTreeMap<NodeId, f64>) {
        self.reader = node;
        *loads.entry(node).or_default() += self.weight;
    }

    /// The parts of the scan's ranges that lie in this shard.
    fn cut(&self, scan: &SharedScan) -> Vec<KeyRange> {
        let inside = |own: &KeyRange| -> Vec<KeyRange> {
            let first = scan
                .ranges
                .partition_point(|range| !range.ends_after(&own.start));
            let ranges = scan.ranges[first..].iter();
            let ranges = ranges.take_while(|range| own.ends_after(&range.start));
            ranges.filter_map(|range| range.intersection(own)).collect()
        };
        self.placement.ranges.iter().flat_map(inside).collect()
    }
}

#[cfg(test)]
mod tests {
    use albireo_txn::KeyspaceKind;
    use albireo_types::{CommitTs, ShardId};

    use super::*;

    /// Shard `i` has the keys that start with that byte, and lies on three of the nodes. The first leads all it has.
    fn shards(count: u8, nodes: u64) -> Vec<Placement> {
        let shard = |number: u8| Placement {
            shard: ShardId(number.into()),
            ranges: vec![KeyRange::prefix(&[number])],
            nodes: (0..3)
                .map(|n| NodeId(1 + (u64::from(number) + n) % nodes))
                .collect(),
            leader: Some(NodeId(1)),
            bytes: 1000,
        };
        (0..count).map(shard).collect()
    }

    fn scan(storage: u64, ranges: Vec<KeyRange>) -> SharedScan {
        let space = Keyspace {
            dataspace: DataspaceId(7),
            storage: StorageId(storage),
            kind: KeyspaceKind::Rows,
        };
        SharedScan {
            space,
            ranges,
            at: CommitTs(1),
            cuts: Vec::new(),
        }
    }

    #[test]
    fn the_replicas_of_an_unsharded_table_share_it() {
        let keys =
            |count: u8| (0..count).flat_map(|shard| (0..12).map(move |row| vec![shard, row]));
        for count in [1, 2] {
            let mut whole = scan(1, vec![KeyRange::ALL]);
            whole.cuts = keys(count).filter(|key| key[1] > 0).collect();
            let team = Team::new(NodeId(1), Some(NodeId(1)), &[(0, &whole)], |_| {
                shards(count, 3)
            });
            let read = |ranges: &Vec<KeyRange>| -> Vec<_> {
                keys(count)
                    .filter(|key| ranges.iter().any(|it| it.contains(key)))
                    .collect()
            };
            let parts: Vec<_> = team.divisions[&0].ranges.iter().map(read).collect();
            assert!(
                parts
                    .iter()
                    .all(|part| part.len() == 4 * usize::from(count))
            );
            let mut all = parts.concat();
            all.sort();
            assert_eq!(all, Vec::from_iter(keys(count)));
        }
    }

    #[test]
    fn each_key_is_read_once_by_a_holder_and_colocated_keys_by_the_same() {
        let whole = scan(1, vec![KeyRange::ALL]);
        let pruned = scan(
            2,
            vec![
                KeyRange::inclusive(&[2, 5], &[4, 5]),
                KeyRange::prefix(&[9, 9]),
            ],
        );
        for nodes in [3, 5] {
            let team = Team::new(NodeId(1), None, &[(0, &whole), (1, &pruned)], |_| {
                shards(15, nodes)
            });
            assert_eq!(team.nodes.len() as u64, nodes);
            assert!(team.divisions[&0].largest_part < 1.4 / nodes as f64);
            for key in (0..15).flat_map(|shard| (0..12).map(move |row| [shard, row])) {
                let readers = |id: usize| -> Vec<NodeId> {
                    let tasks = team.divisions[&id].ranges.iter().zip(&team.nodes);
                    let reading =
                        tasks.filter(|(ranges, _)| ranges.iter().any(|it| it.contains(&key)));
                    reading.map(|(_, node)| *node).collect()
                };
                let [reader] = readers(0)[..] else {
                    panic!("{key:?} is not read once");
                };
                assert!(
                    shards(15, nodes)[usize::from(key[0])]
                        .nodes
                        .contains(&reader)
                );
                let is_wanted = pruned.ranges.iter().any(|range| range.contains(&key));
                assert_eq!(readers(1), Vec::from_iter(is_wanted.then_some(reader)));
            }
        }
    }
}
