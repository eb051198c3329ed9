use std::time::Instant;

use rand::RngExt;

use super::simulation::Simulation;
use super::*;

const MIB: u64 = 1 << 20;

fn grown(seed: u64, nodes: usize, bytes: u64) -> Simulation {
    let mut cluster = Simulation::new(seed, None, 1, bytes);
    for _ in 1..nodes {
        cluster.add_node(None, 1);
        cluster.settle();
    }
    cluster
}

fn members(shard: &ShardPicture) -> (usize, usize) {
    (shard.route.replicas.len(), shard.route.learners.len())
}

#[test]
fn groups_grow_by_a_standby_and_then_to_three_voters_with_the_master_first() {
    let mut cluster = grown(0, 2, MIB);
    assert_eq!(members(&cluster.picture.master), (1, 1));
    assert_eq!(members(&cluster.picture.shards[0]), (1, 1));

    cluster.add_node(None, 1);
    cluster.picture.nodes[2].condition = Condition::Down;
    assert_eq!(cluster.settle(), 0);
    cluster.picture.nodes[2].condition = Condition::Steady;
    while members(&cluster.picture.shards[0]) != (3, 0) {
        cluster.round();
    }
    assert_eq!(members(&cluster.picture.master), (3, 0));
    assert_eq!(cluster.bytes_moved, 2 * MIB);
}

#[test]
fn a_small_quiet_shard_never_splits_and_a_users_boundaries_never_merge() {
    let mut cluster = grown(0, 7, 3 * MIB);
    cluster.add_dataspace(3, &[0; 8]);
    cluster.settle();
    assert_eq!(cluster.picture.shards.len(), 9);
}

#[test]
fn a_shard_splits_only_if_a_half_can_go_elsewhere_or_it_is_too_big_or_busy() {
    let mut cluster = grown(0, 3, 400 * MIB);
    assert_eq!(cluster.picture.shards.len(), 1);
    cluster.picture.shards[0].bytes = 600 * MIB;
    cluster.settle();
    assert_eq!(cluster.picture.shards.len(), 2);

    let hot = &mut cluster.picture.shards[1];
    (hot.load, hot.is_hot, hot.is_calm) = (50_000, true, false);
    cluster.settle();
    let [_, left, right] = &cluster.picture.shards[..] else {
        panic!("the busy shard is halved");
    };
    assert_ne!(left.leader, right.leader);

    for shard in &mut cluster.picture.shards {
        (shard.bytes, shard.load, shard.is_calm) = (1000, 0, true);
    }
    cluster.settle();
    assert_eq!(cluster.picture.shards.len(), 1);
}

#[test]
fn growth_evens_out_bytes_without_moving_much_more_than_it_must() {
    for seed in 0..60 {
        let bytes = [40, 150, 3000][seed as usize % 3] * MIB;
        let mut cluster = grown(seed, 3, bytes);
        cluster.bytes_moved = 0;
        for nodes in 4..=6 {
            cluster.add_node(None, 1);
            cluster.settle();
            assert!(
                cluster.imbalance() <= 1.2,
                "seed {seed}, {nodes} nodes: {}",
                cluster.imbalance()
            );
        }
        // The new nodes' shares add up to 1.85 times the data.
        assert!(
            cluster.bytes_moved < 3 * bytes,
            "seed {seed}: {}",
            cluster.bytes_moved
        );
        assert!(cluster.picture.shards.len() < 24, "seed {seed}");
    }
}

#[test]
fn a_nodes_disks_share_its_bytes_and_a_nearly_full_one_is_relieved() {
    let mut cluster = Simulation::new(0, None, 3, 300 * MIB);
    cluster.settle();
    let bytes = |cluster: &Simulation| {
        let stores = &Fleet::of(&cluster.picture).nodes[0].stores;
        stores
            .iter()
            .map(|store| store.holding.bytes / MIB)
            .collect_vec()
    };
    assert!(
        bytes(&cluster)
            .iter()
            .all(|mebibytes| (80..=120).contains(mebibytes))
    );
    cluster.picture.nodes[0].stores[1].is_nearly_full = true;
    cluster.settle();
    assert_eq!(bytes(&cluster)[1], 0);
}

#[test]
fn replicas_spread_over_zones_as_they_appear() {
    let mut cluster = Simulation::new(0, Some("a"), 1, 100 * MIB);
    for zone in ["a", "a", "b", "b", "c", "c", "c"] {
        cluster.add_node(Some(zone), 1);
        cluster.settle();
    }
    cluster.add_dataspace(5, &[MIB; 10]);
    cluster.settle();
    let picture = &cluster.picture;
    for shard in picture.shards.iter().chain([&picture.master]) {
        let zone = |store: &StoreId| &picture.nodes[store.node().0 as usize - 1].zone;
        let counts = shard
            .route
            .replicas
            .iter()
            .counts_by(zone)
            .into_values()
            .sorted();
        let expected = if shard.wanted_replicas == 5 {
            [1, 2, 2]
        } else {
            [1, 1, 1]
        };
        assert_eq!(counts.collect_vec(), expected);
    }
}

#[test]
fn a_node_that_is_down_causes_no_move_until_it_is_dead() {
    let mut cluster = grown(0, 5, 200 * MIB);
    let before = cluster.groups_by_node();
    cluster.picture.nodes[0].condition = Condition::Down;
    cluster.settle();
    assert_eq!(cluster.groups_by_node(), before);
    cluster.picture.nodes[0].condition = Condition::Dead;
    cluster.settle();
    assert!(!cluster.groups_by_node().contains_key(&1));
}

#[test]
fn many_nodes_repair_at_once_although_one_is_the_emptiest() {
    let mut cluster = grown(0, 20, 0);
    cluster.add_dataspace(3, &[100 * MIB; 400]);
    cluster.add_node(None, 1);
    cluster.picture.nodes[7].condition = Condition::Dead;
    assert!(cluster.round() >= 10);
}

#[test]
fn whatever_happens_placement_comes_to_rest_with_every_rule_kept() {
    for seed in 0..40 {
        let mut cluster = grown(seed, 4, 60 * MIB);
        for _ in 0..12 {
            let fleet = Fleet::of(&cluster.picture);
            let open = (0..fleet.nodes.len()).filter(|&node| fleet.nodes[node].takes_replicas());
            let open = open.collect_vec();
            let victim = open[cluster.random.random_range(0..open.len())];
            let node = &mut cluster.picture.nodes[victim];
            match cluster.random.random_range(0..7) {
                0 if open.len() > 3 => node.condition = Condition::Dead,
                1 if open.len() > 3 => node.is_draining = true,
                2 if node.stores.len() > 1 => drop(node.stores.remove(0)),
                3 => {
                    let count = cluster.random.random_range(1..20);
                    let sizes =
                        (0..count).map(|_| (1u64 << cluster.random.random_range(0..27)) - 1);
                    let sizes = sizes.collect_vec();
                    cluster.add_dataspace(3, &sizes);
                }
                4 => {
                    for shard in &mut cluster.picture.shards {
                        shard.bytes = shard.bytes * cluster.random.random_range(0..5) / 2;
                    }
                    cluster.picture.shards[0].bytes += 60 * MIB;
                }
                _ => {
                    let disks = cluster.random.random_range(1..3);
                    cluster.add_node(None, disks);
                }
            }
            cluster.settle();

            let (picture, fleet) = (&cluster.picture, Fleet::of(&cluster.picture));
            for shard in picture.shards.iter().chain([&picture.master]) {
                assert_eq!(members(shard), (3, 0), "seed {seed}");
                assert!(
                    shard.stores().iter().all(|&store| fleet.keeps(store)),
                    "seed {seed}"
                );
            }
            assert!(
                cluster.imbalance() <= 1.3,
                "seed {seed}: {}",
                cluster.imbalance()
            );
        }
    }
}

#[test]
fn empty_shards_and_their_leaders_spread_to_new_nodes() {
    let mut cluster = grown(0, 3, 0);
    cluster.add_dataspace(3, &[0; 99]);
    cluster.add_node(None, 1);
    cluster.add_node(None, 1);
    cluster.settle();
    for node in Fleet::of(&cluster.picture).nodes {
        assert!(
            (48..=72).contains(&node.holding.replicas),
            "{}",
            node.holding.replicas
        );
        assert!((18..=22).contains(&node.leaders), "{}", node.leaders);
    }
    let picture = &cluster.picture;
    assert_eq!(picture.shards[0].leader, picture.master.leader);
}

#[test]
#[ignore = "prints timings, which mean something only in an optimized build"]
fn time_placement_on_100_000_shards_over_100_nodes() {
    let mut cluster = Simulation::new(0, Some("0"), 2, 0);
    for node in 1..100 {
        cluster.add_node(Some(&(node % 3).to_string()), 2);
    }
    cluster.settle();
    let start = Instant::now();
    for _ in 0..25 {
        let sizes = (0..4000).map(|_| cluster.random.random_range(64 * MIB..512 * MIB));
        let sizes = sizes.collect_vec();
        cluster.add_dataspace(3, &sizes);
    }
    println!("placing a new shard: {:?}", start.elapsed() / 100_000);

    let time = |case: &str, picture: &Picture| {
        let timings = (0..5).map(|_| {
            let start = Instant::now();
            (
                plan(picture, &PlacementSettings::default()).len(),
                start.elapsed(),
            )
        });
        let (orders, median) = timings.sorted().nth(2).unwrap();
        println!("a round, {case}: {median:?}, {orders} orders");
    };
    time("as created", &cluster.picture);
    cluster.add_node(Some("1"), 2);
    time("with a new node", &cluster.picture);
    cluster.picture.nodes[7].condition = Condition::Dead;
    time("with a dead node", &cluster.picture);
    for node in cluster.picture.nodes.iter_mut().step_by(3) {
        node.condition = Condition::Dead;
    }
    time("with a dead zone", &cluster.picture);
}
