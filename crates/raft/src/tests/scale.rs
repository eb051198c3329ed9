//! What many groups and many entries cost, in messages and fsyncs.

use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::time::sleep;

use super::cluster::{Cluster, command, wait_until};
use crate::LogSettings;

const GROUPS: u64 = 200;

fn messages(cluster: &Cluster, node: usize) -> u64 {
    cluster.node(node).network.counters().messages
}

#[tokio::test]
async fn many_groups_share_fsyncs_fail_over_together_and_then_fall_silent() {
    let mut cluster = Cluster::new(3, LogSettings::default()).await;
    let ids: Vec<u64> = (0..GROUPS).collect();
    cluster.found(&ids, &[0, 1, 2]).await;
    join_all(ids.iter().map(|&id| cluster.move_leader(id, 0))).await;
    let fsyncs = cluster.host(1).counters().fsyncs;

    cluster.crash(0);
    let leaders = join_all(ids.iter().map(|&id| cluster.leader(id))).await;
    for (&id, &(leader, term)) in ids.iter().zip(&leaders) {
        wait_until("a lease", || cluster.group(leader, id).has_lease(term)).await;
    }
    let led_by_one = leaders.iter().filter(|(leader, _)| *leader == 1).count() as u64;
    assert!(
        (GROUPS / 10..GROUPS * 9 / 10).contains(&led_by_one),
        "{led_by_one}"
    );
    // Alone, each election would take three.
    assert!(cluster.host(1).counters().fsyncs - fsyncs < 2 * GROUPS);

    sleep(Duration::from_secs(1)).await;
    let before = (messages(&cluster, 1), cluster.host(1).counters());
    sleep(Duration::from_secs(1)).await;
    assert!(messages(&cluster, 1) - before.0 < GROUPS / 2);
    assert_eq!(cluster.host(1).counters(), before.1);
}

#[tokio::test]
async fn large_entries_of_many_groups_share_the_link() {
    let mut cluster = Cluster::new(3, LogSettings::default()).await;
    let ids: Vec<u64> = (0..6).collect();
    cluster.found(&ids, &[0, 1, 2]).await;
    // One is larger than the whole budget.
    let size = |id| if id == 0 { 17 << 20 } else { 3 << 20 };
    let write = async |id| {
        let (leader, term) = cluster.leader(id).await;
        let group = cluster.group(leader, id);
        let proposals =
            [size(id), 1, 40 << 10].map(|size| group.propose(term, vec![1; size].into()));
        assert!(join_all(proposals).await.iter().all(Result::is_ok));
        wait_until("all applied", || {
            (0..3).all(|node| cluster.machine(node, id).count() == 3)
        })
        .await;
    };
    join_all(ids.into_iter().map(write)).await;
}

#[tokio::test]
async fn a_busy_group_sends_no_message_just_to_tell_of_a_commit() {
    let cluster = Cluster::of_three(LogSettings::default()).await;
    let (_, term) = cluster.leader(1).await;
    let (group, before) = (cluster.group(0, 1), messages(&cluster, 0));
    let began = Instant::now();
    for number in 0..300 {
        group.propose(term, command(number, 1)).await.unwrap();
    }
    // Pulses, signs of life, and the answers to both, for two peers.
    let periodic = began.elapsed().as_millis() as u64 / 8;
    assert!(messages(&cluster, 0) - before < 300 * 3 + periodic);
    cluster.expect(1, &[0, 1, 2], 300).await;
}
