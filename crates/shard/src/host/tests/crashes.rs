//! Power cuts between every two steps of a change, and at random among random changes.

use std::time::Duration;

use albireo_rpc::FaultPlan;
use albireo_storage::failpoint::{self, Action};
use albireo_storage::{StoreSettings, VolatileDisk};
use albireo_types::ShardId;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};

use super::cluster::{Cluster, filing_store, merge_of, move_of, split_of, usual_store};
use super::workload::History;
use super::{FIRST, eventually, first_disks, key, store};
use crate::host::*;

static DOOMED: Mutex<Vec<VolatileDisk>> = Mutex::new(Vec::new());

fn cut_power() {
    for disk in DOOMED.lock().drain(..) {
        disk.cut_power().unwrap();
    }
}

async fn power_was_cut(failpoint: &str) {
    eventually("reached the failpoint", async || {
        (DOOMED.lock().is_empty().then_some(())).ok_or(failpoint.to_owned())
    })
    .await;
}

/// `ALBIREO_SEEDS` asks for a longer run.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("ALBIREO_SEEDS").map_or(1, |count| count.parse().unwrap())
}

async fn crash_at(cluster: &Cluster, failpoint: &str, nodes: &[u64], change: impl AsyncFn()) {
    power_off_at(cluster, failpoint, nodes, change).await;
    for &node in nodes {
        cluster.start_node(node).await;
    }
}

/// Runs `change` until it reaches `failpoint`, where `nodes` lose power.
async fn power_off_at(cluster: &Cluster, failpoint: &str, nodes: &[u64], change: impl AsyncFn()) {
    println!("nodes {nodes:?} crash at {failpoint}");
    *DOOMED.lock() = nodes.iter().map(|&it| cluster.node(it).disk).collect();
    failpoint::arm(failpoint, Action::Call(cut_power));
    tokio::select! {
        () = power_was_cut(failpoint) => {}
        () = async { change().await; std::future::pending().await } => {}
    }
    for &node in nodes {
        cluster.crash(node).await;
    }
}

/// The leader alone on even turns, and everybody on odd ones.
async fn victims(cluster: &Cluster, turn: u64) -> Vec<u64> {
    match turn % 2 {
        0 => vec![cluster.leader(FIRST).await.store.node().0],
        _ => cluster.nodes().into_keys().collect(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_split_survives_a_crash_at_every_step() {
    let failpoints = [
        "split.after_pause",
        "split.before_apply",
        "split.after_apply",
        "split.after_commit",
        "create.after_group",
    ];
    for seed in seeds() {
        let cluster = Cluster::start(3, &first_disks(1..=3), false).await;
        let mut history = History::default();
        for (failpoint, step) in failpoints.into_iter().zip(0..) {
            let writer = cluster.keep_writing(seed, history);
            let nodes = victims(&cluster, seed + u64::from(step)).await;
            let split = async || _ = cluster.split(FIRST, key(60_000 - 10_000 * step)).await;
            crash_at(&cluster, failpoint, &nodes, split).await;
            history = writer.finish().await;
            cluster.check(&mut history).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_merge_ends_one_way_or_the_other_after_a_crash_at_every_step() {
    let failpoints = [
        "merge.after_begin",
        "merge.after_freeze",
        "merge.after_flush",
        "merge.after_confirm",
        "merge.before_apply",
        "merge.after_apply",
        "merge.after_commit",
        "remove.after_sweep",
        "remove.after_log",
    ];
    for seed in seeds() {
        let cluster = Cluster::start(3, &first_disks(1..=3), false).await;
        let mut history = History::default();
        for (failpoint, turn) in failpoints.into_iter().zip(seed..) {
            let right = right_half(&cluster, &mut history).await;
            let writer = cluster.keep_writing(seed, history);
            let nodes = victims(&cluster, turn).await;
            let merge = async || cluster.merge(FIRST, right).await;
            crash_at(&cluster, failpoint, &nodes, merge).await;
            history = writer.finish().await;
            cluster.check(&mut history).await;
        }
    }
}

/// The second of two shards, which is split off if there is only one.
async fn right_half(cluster: &Cluster, history: &mut History) -> ShardId {
    if cluster.shards().len() == 1 {
        cluster.split(FIRST, key(30_000)).await;
        cluster.check(history).await;
    }
    cluster.shards()[1].descriptor.id
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_merge_thaws_after_a_crash_at_every_step() {
    let cluster = Cluster::start(3, &first_disks(1..=3), false).await;
    let mut history = History::default();
    let right = right_half(&cluster, &mut history).await;
    for failpoint in ["merge.after_cancel", "merge.after_thaw"] {
        let epoch = cluster.leader(right).await.descriptor.epoch;
        let merge = async || cluster.merge(FIRST, right).await;
        power_off_at(&cluster, "merge.after_confirm", &[1, 2, 3], merge).await;
        // No leader can find the merge while only one node is back.
        cluster.start_node(1).await;
        let find_merge = power_off_at(&cluster, failpoint, &[1], async || {});
        tokio::join!(biased; find_merge, cluster.start_node(2));
        cluster.crash(2).await;
        for node in [1, 2] {
            cluster.start_node(node).await;
        }
        cluster.start_node(3).await;
        cluster.check(&mut history).await;
        assert_eq!(cluster.leader(right).await.descriptor.epoch, epoch + 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_move_survives_a_crash_at_every_step() {
    let failpoints = [
        "create.after_record",
        "move.after_blank",
        "move.after_learner",
        "snapshot.before_chunk",
        "snapshot.after_receive",
        "snapshot.after_clear",
        "import.after_removal",
        "import.after_ingestion",
        "snapshot.after_ingest",
        "snapshot.after_install",
        "move.after_catch_up",
        "move.after_voters",
        "remove.after_retire",
        "sweep.after_remove",
    ];
    crash_while_moving(&failpoints, usual_store).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_move_by_files_survives_a_crash_at_every_step_of_the_import() {
    let failpoints = [
        "import.after_removal",
        "import.after_ingestion",
        "snapshot.after_ingest",
        "snapshot.after_install",
    ];
    crash_while_moving(&failpoints, filing_store).await;
}

async fn crash_while_moving(failpoints: &[&str], settings: fn() -> StoreSettings) {
    for seed in seeds() {
        let cluster = Cluster::start_with(4, &first_disks(1..=3), false, settings).await;
        let mut history = History::default();
        cluster.split(FIRST, key(30_000)).await;
        cluster.insert(50, &mut history).await;
        for (failpoint, turn) in failpoints.iter().zip(seed..) {
            let before = cluster.leader(FIRST).await.members.voters;
            let mut voters = first_disks(1..=4);
            voters.retain(|&voter| voter != before[turn as usize % 3]);
            let mut nodes = victims(&cluster, turn).await;
            nodes.extend((1..=4).find(|&it| nodes.len() == 1 && !before.contains(&store(it, 0))));

            let writer = cluster.keep_writing(seed, history);
            let place = async || {
                cluster.place(FIRST, &voters).await;
                cluster.reconcile().await;
            };
            crash_at(&cluster, failpoint, &nodes, place).await;
            cluster.place(FIRST, &voters).await;
            history = writer.finish().await;
            cluster.check(&mut history).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_voter_survives_crashes_while_a_snapshot_replaces_its_rows() {
    crash_while_replacing_rows(usual_store).await;
    crash_while_replacing_rows(filing_store).await;
}

async fn crash_while_replacing_rows(settings: fn() -> StoreSettings) {
    let cluster = Cluster::start_with(3, &first_disks(1..=3), false, settings).await;
    let mut history = History::default();
    cluster.check(&mut history).await;
    cluster.check(&mut history).await;
    cluster.stop(3).await;
    cluster.split(FIRST, key(30_000)).await;
    cluster.truncate_logs(&mut history).await;

    for failpoint in [
        "snapshot.after_receive",
        "sweep.after_flush",
        "snapshot.after_clear",
        "snapshot.after_ingest",
    ] {
        let disk = VolatileDisk::default();
        *DOOMED.lock() = vec![disk.clone()];
        failpoint::arm(failpoint, Action::Call(cut_power));
        cluster.start_node_on(3, disk).await;
        power_was_cut(failpoint).await;
        cluster.crash(3).await;
    }
    cluster.start_node(3).await;
    cluster.check(&mut history).await;
}

/// Sends one order, which may well be refused.
async fn change_at_random(cluster: &Cluster, seed: u64) {
    let mut random = StdRng::seed_from_u64(seed);
    cluster.reconcile().await;
    let shards = cluster.shards();
    let Some((index, shard)) = shards.iter().enumerate().choose(&mut random) else {
        return;
    };
    let to = shard.store;
    match (random.random_range(0..5), shards.get(index + 1)) {
        (0 | 1, Some(right)) if right.members.voters == shard.members.voters => {
            cluster.send(to, &merge_of(shard, right)).await
        }
        (0 | 1, Some(right)) => {
            cluster
                .send(to, &move_of(shard, &right.members.voters))
                .await
        }
        (2, _) => {
            let nodes = (1..=4).sample(&mut random, 3).into_iter();
            let voters: Vec<_> = nodes
                .map(|it| store(it, random.random_range(0..2)))
                .collect();
            cluster.send(to, &move_of(shard, &voters)).await
        }
        (3, _) => {
            let order = TransferLeader {
                shard: shard.descriptor.id,
                to: *shard.members.voters.choose(&mut random).unwrap(),
            };
            cluster.send(to, &order).await
        }
        _ => {
            let child = ShardId(cluster.counter.take());
            cluster
                .send(to, &split_of(shard, key(random.random()), child))
                .await
        }
    };
}

#[tokio::test(flavor = "multi_thread")]
async fn random_changes_survive_crashes_and_a_bad_network() {
    for seed in seeds() {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let cluster = Cluster::start(4, &first_disks(1..=3), seed % 3 == 2).await;
        let writer = cluster.keep_writing(seed, History::default());
        for _ in 0..6 {
            for node in cluster.nodes().values() {
                node.host.network().faults().set(FaultPlan {
                    repeat_rate: 0.1,
                    delay_rate: 0.05,
                    max_delay_millis: 30,
                    seed: random.random(),
                    ..FaultPlan::default()
                });
            }
            let change = async |first: u64| {
                for seed in first..first + 6 {
                    change_at_random(&cluster, seed).await;
                }
            };
            let (victim, millis) = (random.random_range(1..=4), random.random_range(0..600));
            let crash = async {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                cluster.crash(victim).await;
                tokio::time::sleep(Duration::from_millis(millis)).await;
                cluster.start_node(victim).await;
            };
            let mut draw = || u64::from(random.random::<u32>());
            tokio::join!(change(draw()), change(draw()), crash);
        }
        let mut history = writer.finish().await;
        assert!(!history.committed.is_empty());
        cluster.check(&mut history).await;
    }
}
