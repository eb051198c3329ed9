//! Purging beside other replicas, and snapshots.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;

use super::cluster::{Cluster, TINY, command, store, wait_until};
use super::recorder::Remains;
use crate::{GroupId, Start};

/// Leaves node 2 down, and so far behind that it needs a snapshot of 310 commands.
async fn with_a_straggler() -> Cluster {
    let mut cluster = Cluster::of_three(TINY).await;
    cluster.write(1, 10, 1000).await;
    cluster.expect(1, &[2], 10).await;
    cluster.machine(2, 1).flush();
    cluster.crash(2);
    cluster.write(1, 300, 1000).await;
    wait_until("a short log", || cluster.segment_count(0) < 60).await;
    cluster
}

#[tokio::test]
async fn a_follower_that_was_long_absent_gets_a_snapshot_when_it_will_take_one() {
    let mut cluster = with_a_straggler().await;
    cluster.start_empty(2);
    cluster
        .machine(2, 1)
        .0
        .refuses_snapshots
        .store(true, Relaxed);
    cluster.open(2, &[1], Start::Existing).await.unwrap();
    sleep(Duration::from_millis(500)).await;
    assert_eq!(cluster.machine(2, 1).count(), 10);

    cluster
        .machine(2, 1)
        .0
        .refuses_snapshots
        .store(false, Relaxed);
    cluster.write(1, 5, 1).await;
    cluster.expect(1, &[2], 315).await;
    wait_until("one installation", || {
        cluster.host(2).counters().snapshots_installed == 1
    })
    .await;
    cluster.move_leader(1, 2).await;
    cluster.crash(2);
    cluster.start(2).await;
    cluster.expect(1, &[2], 315).await;
}

#[tokio::test]
async fn a_crash_within_an_installation_loses_nothing() {
    for (remains, installations) in [(Remains::Old, 1), (Remains::Nothing, 1), (Remains::New, 0)] {
        let mut cluster = with_a_straggler().await;
        cluster.start_empty(2);
        *cluster.machine(2, 1).0.failed_install.lock() = Some(remains);
        cluster.open(2, &[1], Start::Existing).await.unwrap();
        assert!(
            cluster
                .host(2)
                .failure()
                .await
                .message
                .contains("installation failed")
        );
        cluster.crash(2);

        cluster.start(2).await;
        wait_until("no lag", || cluster.group(0, 1).lag(store(2)) == Some(0)).await;
        cluster.write(1, 1, 1).await;
        cluster.expect(1, &[2], 311).await;
        assert_eq!(
            cluster.host(2).counters().snapshots_installed,
            installations,
            "{remains:?}"
        );
    }
}

#[tokio::test]
async fn a_replica_that_lost_its_log_elects_nobody_who_lacks_what_it_acknowledged() {
    let mut cluster = Cluster::of_three(TINY).await;
    cluster.crash(2);
    cluster.write(1, 3, 1).await;
    cluster.crash(0);
    cluster.host(1).remove_group(GroupId(1)).await.unwrap();
    cluster.nodes[1].machines.clear();
    cluster.open(1, &[1], Start::Blank).await.unwrap();
    cluster.start(2).await;
    sleep(Duration::from_millis(2500)).await;
    assert_eq!(cluster.serving(1), None);

    cluster.start(0).await;
    cluster.expect(1, &[0, 1, 2], 3).await;
}

#[tokio::test]
async fn a_replica_that_starts_over_under_the_same_leader_is_filled_again() {
    let mut cluster = Cluster::of_three(TINY).await;
    cluster.write(1, 3, 1).await;
    wait_until("no lag", || cluster.group(0, 1).lag(store(2)) == Some(0)).await;
    cluster.host(2).close_group(GroupId(1)).await.unwrap();
    cluster.nodes[2].machines.clear();
    cluster.open(2, &[1], Start::Blank).await.unwrap();
    cluster.expect(1, &[2], 3).await;
    cluster.move_leader(1, 2).await;
}

#[tokio::test]
async fn a_group_without_a_quorum_keeps_its_entries_but_no_old_segments() {
    let mut cluster = Cluster::of_three(TINY).await;
    cluster.found(&[2], &[0]).await;
    let (_, term) = cluster.leader(1).await;
    cluster.crash(1);
    cluster.crash(2);
    for number in 0..30 {
        drop(cluster.group(0, 1).propose(term, command(number, 1000)));
    }
    cluster.write(2, 600, 1000).await;
    wait_until("a short log", || cluster.segment_count(0) < 60).await;

    cluster.crash(0);
    cluster.start(0).await;
    cluster.start(1).await;
    cluster.expect(1, &[0, 1], 30).await;
}
