//! Failover, pre-vote, leases and the transfer of leadership.

use std::time::Duration;

use albireo_rpc::FaultPlan;
use albireo_types::Error;
use futures::future::join_all;
use tokio::time::sleep;

use super::cluster::{Cluster, TINY, command, eventually, store, wait_until};
use crate::{GroupId, LogSettings, ProposeError, Start};

/// Longer than any lease.
const SILENCE: Duration = Duration::from_millis(2000);

/// Waits for the leader after `term`, and fails if the old one has a lease by then.
async fn successor(cluster: &Cluster, old: usize, term: u64) -> (usize, u64) {
    let old = cluster.group(old, 1);
    let new = eventually("a new leader", || {
        cluster.serving(1).filter(|&(_, new)| new > term)
    })
    .await;
    assert!(!old.has_lease(term));
    new
}

async fn leased_leader(cluster: &Cluster) -> u64 {
    let (leader, term) = cluster.leader(1).await;
    cluster.group(leader, 1).confirm_lease(term).await.unwrap();
    term
}

#[tokio::test]
async fn an_idle_leader_keeps_its_lease_and_takes_writes() {
    let cluster = Cluster::of_three(TINY).await;
    let term = leased_leader(&cluster).await;
    let elections = cluster.elections();
    sleep(SILENCE).await;
    wait_until("a lease, unasked", || cluster.group(0, 1).has_lease(term)).await;
    assert!(!cluster.group(1, 1).has_lease(term));
    cluster.write(1, 1, 1).await;
    cluster.expect(1, &[0, 1, 2], 1).await;
    assert_eq!(cluster.elections(), elections);
}

#[tokio::test]
async fn a_crashed_leader_is_replaced_and_catches_up_without_a_snapshot() {
    let mut cluster = Cluster::of_three(TINY).await;
    cluster.write(1, 50, 1000).await;
    let (_, term) = cluster.leader(1).await;
    cluster.crash(0);
    let new = cluster.leader_after(1, term).await;
    cluster.write(1, 20, 1000).await;

    cluster.start(0).await;
    cluster.expect(1, &[0, 1, 2], 70).await;
    assert_eq!(cluster.host(0).counters().snapshots_installed, 0);
    assert_eq!(cluster.serving(1), Some(new));
}

#[tokio::test]
async fn a_leader_that_is_cut_off_gives_up_and_loses_what_it_logged() {
    let cluster = Cluster::of_three(TINY).await;
    let term = leased_leader(&cluster).await;
    cluster.isolate(0);
    sleep(Duration::from_millis(50)).await;
    let lost = cluster.group(0, 1).propose(term, command(99, 1));
    successor(&cluster, 0, term).await;
    assert!(matches!(lost.await, Err(ProposeError::Unknown(_))));
    assert!(cluster.group(0, 1).confirm_lease(term).await.is_err());

    cluster.write(1, 3, 1).await;
    cluster.heal();
    cluster.expect(1, &[0, 1, 2], 3).await;
}

#[tokio::test]
async fn a_leader_that_notices_nothing_loses_its_lease_first() {
    let cluster = Cluster::of_three(TINY).await;
    let term = leased_leader(&cluster).await;
    cluster.node(0).network.stop();
    successor(&cluster, 0, term).await;
    assert!(cluster.group(0, 1).current_leadership().is_serving);
}

#[tokio::test]
async fn a_restarted_follower_honours_the_lease_that_it_granted() {
    let mut cluster = Cluster::of_three(TINY).await;
    let term = leased_leader(&cluster).await;
    cluster.block(0, &[2]);
    wait_until("node 2 wants an election", || {
        cluster.group(2, 1).current_leadership().leader.is_none()
    })
    .await;
    cluster.group(0, 1).confirm_lease(term).await.unwrap();

    cluster.node(0).network.stop();
    cluster.crash(1);
    cluster.start(1).await;
    successor(&cluster, 0, term).await;
}

#[tokio::test]
async fn a_pledge_does_not_outlive_the_support_behind_it() {
    let mut cluster = Cluster::of_three(TINY).await;
    let term = leased_leader(&cluster).await;
    // Node 1 comes back and answers pulses, but its replica might have voted for anyone.
    cluster.block(0, &[2]);
    cluster.crash(1);
    cluster.start_empty(1);
    sleep(SILENCE).await;
    assert!(!cluster.group(0, 1).has_lease(term));
}

#[tokio::test]
async fn a_leader_that_hears_no_answers_is_replaced() {
    let cluster = Cluster::of_three(TINY).await;
    let term = leased_leader(&cluster).await;
    for follower in [1, 2] {
        let plan = FaultPlan {
            unanswered: vec![store(0).node()],
            ..FaultPlan::default()
        };
        cluster.node(follower).network.faults().set(plan);
    }
    let (new, _) = successor(&cluster, 0, term).await;
    assert_ne!(new, 0);
}

#[tokio::test]
async fn a_follower_that_is_cut_off_disturbs_nobody() {
    let cluster = Cluster::of_three(TINY).await;
    let leader = cluster.leader(1).await;
    let elections = cluster.elections();
    // It can ask the others for their votes, and only misses the leader's requests.
    cluster.block(0, &[2]);
    sleep(SILENCE).await;
    cluster.write(1, 3, 1).await;
    cluster.heal();
    cluster.expect(1, &[2], 3).await;
    assert_eq!(
        (cluster.serving(1), cluster.elections()),
        (Some(leader), elections)
    );
}

#[tokio::test]
async fn a_leader_whose_disk_or_replica_goes_is_replaced() {
    let mut cluster = Cluster::of_three(TINY).await;
    let term = leased_leader(&cluster).await;
    cluster.host(0).close_group(GroupId(1)).await.unwrap();
    let (second, term) = successor(&cluster, 0, term).await;
    cluster.open(0, &[1], Start::Existing).await.unwrap();
    cluster.write(1, 1, 1).await;

    cluster
        .host(second)
        .fail(Error::internal("the disk is gone"));
    successor(&cluster, second, term).await;
    cluster.write(1, 1, 1).await;
    cluster.expect(1, &[0], 2).await;
}

#[tokio::test]
async fn a_transfer_finishes_the_commands_in_flight() {
    let cluster = Cluster::of_three(LogSettings::default()).await;
    for round in 0..6 {
        let (from, to) = (round % 3, (round + 1) % 3);
        let (group, term) = (cluster.group(from, 1), leased_leader(&cluster).await);
        let numbers = round * 20..(round + 1) * 20;
        let writes: Vec<_> = numbers
            .map(|number| group.propose(term, command(number, 1)))
            .collect();
        group.transfer_leader(store(to)).await.unwrap();
        assert!(!group.has_lease(term));
        assert_eq!(cluster.serving(1), Some((to, term + 1)));
        assert!(join_all(writes).await.iter().all(Result::is_ok));
    }
    cluster.expect(1, &[0, 1, 2], 120).await;
}

#[tokio::test]
async fn a_transfer_to_a_dead_node_leaves_a_leader() {
    let mut cluster = Cluster::of_three(TINY).await;
    cluster.write(1, 1, 1).await;
    cluster.expect(1, &[2], 1).await;
    cluster.crash(2);
    assert!(cluster.group(0, 1).transfer_leader(store(2)).await.is_err());
    cluster.write(1, 1, 1).await;

    let (leader, term) = cluster.leader(1).await;
    assert!(
        cluster
            .group(leader, 1)
            .transfer_leader(store(2))
            .await
            .is_err()
    );
    assert_eq!(cluster.serving(1), Some((leader, term)));
}

#[tokio::test]
async fn a_restart_applies_only_what_is_known_to_be_committed() {
    let mut cluster = Cluster::of_three(LogSettings::default()).await;
    cluster.write(1, 5, 1).await;
    let (_, term) = cluster.leader(1).await;
    cluster.crash(1);
    cluster.crash(2);
    assert!(
        cluster
            .group(0, 1)
            .propose(term, command(99, 1))
            .await
            .is_err()
    );
    cluster.crash(0);

    cluster.start(0).await;
    cluster.expect(1, &[0], 5).await;
    cluster.crash(0);
    cluster.start(1).await;
    cluster.start(2).await;
    cluster.write(1, 1, 1).await;
    cluster.start(0).await;
    cluster.expect(1, &[0, 1, 2], 6).await;
}

#[tokio::test]
async fn a_restarted_follower_of_an_idle_group_learns_of_the_last_commit() {
    let mut cluster = Cluster::of_three(LogSettings::default()).await;
    cluster.write(1, 5, 1).await;
    cluster.expect(1, &[2], 5).await;
    cluster.crash(2);
    cluster.start(2).await;
    cluster.expect(1, &[2], 5).await;
}

#[tokio::test]
async fn a_leader_whose_host_hangs_makes_way() {
    let cluster = Cluster::of_three(TINY).await;
    let term = leased_leader(&cluster).await;
    let (_release, released) = std::sync::mpsc::channel::<()>();
    cluster
        .host(0)
        .runtime()
        .spawn(async move { released.recv() });
    sleep(SILENCE).await;
    assert!(cluster.group(0, 1).current_leadership().is_serving);
    successor(&cluster, 0, term).await;
    cluster.write(1, 1, 1).await;
}

#[tokio::test]
async fn slow_disks_delay_an_election_but_do_not_repeat_it() {
    let cluster = Cluster::of_three(LogSettings::default()).await;
    let (_, term) = cluster.leader(1).await;
    for (_, node) in cluster.running() {
        *node.disk.sync_time.lock() = Duration::from_millis(900);
    }
    cluster.write(1, 1, 1).await;
    cluster.expect(1, &[0, 1, 2], 1).await;
    cluster.group(0, 1).transfer_leader(store(1)).await.unwrap();
    assert_eq!(cluster.serving(1), Some((1, term + 1)));
}

#[tokio::test]
async fn a_leader_applies_nothing_that_its_own_log_may_lose() {
    let mut cluster = Cluster::of_three(LogSettings::default()).await;
    let (_, term) = cluster.leader(1).await;
    *cluster.node(0).disk.sync_time.lock() = Duration::from_secs(3);
    drop(cluster.group(0, 1).propose(term, command(0, 1)));
    cluster.expect(1, &[1, 2], 1).await;
    cluster.machine(0, 1).flush();
    cluster.crash(0);
    cluster.start(0).await;
    cluster.expect(1, &[0], 1).await;
}
