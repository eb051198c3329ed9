//! Disks that fill up, break or hand back damaged files take out only their own replicas.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::json;

use super::nemesis::inject;
use super::{FLAGS, TABLES, Trial};
use crate::support::{Cluster, files_under, rows, until};

/// The node with the bad disk. It is the founder, which leads the master and holds the catalog.
const VICTIM: usize = 0;

/// Three nodes with two disks each. Also returns the victim's first disk.
async fn start() -> (Trial, PathBuf) {
    let mut cluster = Cluster::prepare(&FLAGS);
    for _ in 0..3 {
        let node = cluster.prepare_node();
        for disk in [node.path("first"), node.path("second")] {
            node.command().arg("--data").arg(disk);
        }
        node.restart();
    }
    cluster.wait_for_replicas().await;
    let disk = cluster.nodes[VICTIM].path("first");
    let trial = Trial::start(cluster, None).await;
    trial.workload.progress(200).await;
    (trial, disk)
}

/// Waits until the bad disk's replicas are on the other one, and proves it by doing without another node.
async fn finish_without_the_disk(mut trial: Trial) {
    let client = trial.cluster.connect(1).await;
    until(
        &client,
        "SELECT count(*) = 1 FROM albireo.disks WHERE NOT healthy",
    )
    .await;
    until(&client, "SELECT bool_and(is_master) FROM albireo.nodes").await;
    trial.cluster.wait_for_replicas().await;
    trial.cluster.nodes[2].kill();
    trial.workload.progress(100).await;
    assert!(trial.cluster.nodes[VICTIM].is_running());
    trial.cluster.start_stopped_nodes();
    trial.finish().await;
}

/// Flips a bit in every 512 bytes of that `share` of a file, not counting its trailing zeros.
fn damage(path: &Path, share: std::ops::Range<f64>) {
    let mut bytes = fs::read(path).unwrap();
    let length = bytes
        .iter()
        .rposition(|&byte| byte != 0)
        .map_or(0, |last| last + 1) as f64;
    let range = (length * share.start) as usize..(length * share.end) as usize;
    bytes[range]
        .iter_mut()
        .step_by(512)
        .for_each(|byte| *byte ^= 0x10);
    fs::write(path, bytes).unwrap();
}

fn damage_all(disk: &Path, extension: &str, share: std::ops::Range<f64>) {
    let files = files_under(disk, extension);
    assert!(!files.is_empty(), "no .{extension} file is in {disk:?}");
    files.iter().for_each(|file| damage(file, share.clone()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_full_disk_is_replaced() {
    let (trial, disk) = start().await;
    inject(&trial.cluster.nodes[VICTIM], &json!({"full_disk": disk}));
    finish_without_the_disk(trial).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_disk_with_corrupt_rows_is_replaced() {
    let (mut trial, disk) = start().await;
    assert!(trial.cluster.nodes[VICTIM].stop(Signal::TERM).success());
    damage_all(&disk.join("rows"), "sst", 0.0..0.3);
    trial.cluster.start_stopped_nodes();
    finish_without_the_disk(trial).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_disk_with_a_corrupt_log_is_replaced() {
    let (mut trial, disk) = start().await;
    trial.cluster.nodes[VICTIM].kill();
    damage_all(&disk.join("log"), "log", 0.2..0.6);
    trial.cluster.start_stopped_nodes();
    finish_without_the_disk(trial).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_corrupt_log_tail_loses_nothing() {
    let (mut trial, disk) = start().await;
    trial.cluster.nodes[VICTIM].kill();
    for segment in files_under(&disk.join("log"), "log").iter().rev() {
        let mut bytes = fs::read(segment).unwrap();
        // A segment that was made ahead of need holds at most a header.
        if let Some(last) = bytes
            .iter()
            .rposition(|&byte| byte != 0)
            .filter(|&last| last > 64)
        {
            bytes[last] ^= 0x10;
            fs::write(segment, bytes).unwrap();
            break;
        }
    }
    trial.cluster.start_stopped_nodes();
    trial.workload.progress(100).await;
    trial.finish().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn corrupt_segments_are_rebuilt_from_the_rows() {
    let (mut trial, disk) = start().await;
    for table in TABLES {
        rows(
            &trial.cluster.connect(1).await,
            &format!("SELECT albireo.flush('{table}')"),
        )
        .await;
    }
    assert!(trial.cluster.nodes[VICTIM].stop(Signal::TERM).success());
    damage_all(&disk.join("columns"), "parquet", 0.05..0.6);
    trial.cluster.start_stopped_nodes();
    trial.workload.progress(200).await;
    let cluster = trial.finish().await;
    assert_eq!(
        rows(
            &cluster.connect(1).await,
            "SELECT bool_and(healthy) FROM albireo.disks"
        )
        .await,
        ["t"]
    );
}
