//! Changes of membership.

use std::sync::Arc;

use albireo_storage::SystemDisk;
use albireo_types::{SqlState, StoreId};

use super::cluster::{Cluster, TINY, command, store, stores, wait_until};
use super::recorder::Recorder;
use crate::{Group, GroupId, RaftHost, Start};

async fn add_learner(leader: &Group, store: StoreId) {
    leader.add_learner(store).await.unwrap();
    wait_until("the learner catches up", || leader.lag(store) == Some(0)).await;
}

#[tokio::test]
async fn a_group_grows_from_one_and_moves_off_its_leader() {
    let mut cluster = Cluster::new(4, TINY).await;
    cluster.found(&[1], &[0]).await;
    cluster.write(1, 5, 1).await;
    let (group, (_, term)) = (cluster.group(0, 1), cluster.leader(1).await);
    for node in 1..4 {
        cluster.open(node, &[1], Start::Blank).await.unwrap();
        add_learner(&group, store(node)).await;
    }
    group.set_voters(&stores(&[0, 1, 2])).await.unwrap();
    assert_eq!(group.members().learners, [store(3)]);
    group.confirm_lease(term).await.unwrap();
    cluster.write(1, 5, 1).await;

    group.set_voters(&stores(&[1, 2, 3])).await.unwrap();
    assert_eq!(group.members().all(), stores(&[1, 2, 3]));
    let (leader, _) = cluster.leader_after(1, term).await;
    assert_ne!(leader, 0);
    cluster.host(0).remove_group(GroupId(1)).await.unwrap();
    cluster.write(1, 5, 1).await;
    cluster.expect(1, &[1, 2, 3], 15).await;
}

#[tokio::test]
async fn changes_that_would_stall_the_group_are_refused() {
    let mut cluster = Cluster::new(2, TINY).await;
    cluster.found(&[1], &[0]).await;
    cluster.write(1, 1, 1).await;
    let (group, both) = (cluster.group(0, 1), stores(&[0, 1]));
    let prerequisite = SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE;
    assert_eq!(
        group.set_voters(&both).await.unwrap_err().state,
        prerequisite
    );
    assert_eq!(
        group.remove_learner(store(0)).await.unwrap_err().state,
        prerequisite
    );
    assert!(group.set_voters(&[]).await.is_err());

    for _ in 0..2 {
        group.add_learner(store(1)).await.unwrap();
    }
    assert_eq!(
        group.set_voters(&both).await.unwrap_err().state,
        SqlState::SERIALIZATION_FAILURE
    );
    assert_eq!(
        group.transfer_leader(store(1)).await.unwrap_err().state,
        prerequisite
    );
    for _ in 0..2 {
        group.remove_learner(store(1)).await.unwrap();
    }
    assert_eq!(group.members().all(), [store(0)]);
    cluster.write(1, 1, 1).await;
}

#[tokio::test]
async fn a_founding_learner_needs_no_snapshot() {
    let mut cluster = Cluster::new(2, TINY).await;
    let start = Start::Founding {
        voters: stores(&[0]),
        learners: stores(&[1]),
        first_leader: store(0),
    };
    cluster.open(0, &[1], start.clone()).await.unwrap();
    cluster.write(1, 3, 1).await;
    cluster.open(1, &[1], start).await.unwrap();
    cluster.expect(1, &[1], 3).await;
    assert_eq!(cluster.host(1).counters().snapshots_installed, 0);
}

#[tokio::test]
async fn a_new_leader_finishes_a_joint_change() {
    let mut cluster = Cluster::new(5, TINY).await;
    cluster.found(&[1], &[0, 1, 2]).await;
    cluster.move_leader(1, 0).await;
    let group = cluster.group(0, 1);
    for node in [3, 4] {
        cluster.open(node, &[1], Start::Blank).await.unwrap();
        add_learner(&group, store(node)).await;
    }
    for node in [3, 4] {
        cluster.host(node).close_group(GroupId(1)).await.unwrap();
    }
    let change = tokio::spawn(async move { group.set_voters(&stores(&[2, 3, 4])).await });
    for node in [1, 2] {
        let host = cluster.host(node);
        wait_until("a joint configuration", || {
            host.logged_members(GroupId(1)).unwrap().is_joint()
        })
        .await;
    }
    cluster.crash(0);
    assert!(change.await.unwrap().is_err());

    for node in [3, 4] {
        let restarted = cluster.machine(node, 1).restarted();
        cluster.nodes[node].machines.insert(1, restarted);
        cluster.open(node, &[1], Start::Existing).await.unwrap();
    }
    wait_until("the change ends", || {
        cluster.group(3, 1).members().all() == stores(&[2, 3, 4])
    })
    .await;
    wait_until("a new voter leads", || {
        cluster.serving(1).is_some_and(|(leader, _)| leader >= 2)
    })
    .await;
}

#[tokio::test]
async fn a_replica_moves_between_the_disks_of_one_node() {
    let mut cluster = Cluster::new(1, TINY).await;
    cluster.found(&[1], &[0]).await;
    cluster.write(1, 3, 1).await;
    let (second, directory) = (
        StoreId::new(store(0).node(), 1),
        tempfile::tempdir().unwrap(),
    );
    let host = RaftHost::open(
        second,
        &cluster.node(0).transport,
        Arc::new(SystemDisk),
        directory.path(),
        TINY,
    )
    .unwrap();
    let machine = Recorder::default();
    let moved = host
        .open_group(GroupId(1), Start::Blank, Arc::new(machine.clone()))
        .await
        .unwrap();

    add_learner(&cluster.group(0, 1), second).await;
    cluster.group(0, 1).set_voters(&[second]).await.unwrap();
    wait_until("the new replica leads", || {
        moved.current_leadership().is_serving
    })
    .await;
    moved
        .propose(moved.current_leadership().term, command(3, 1))
        .await
        .unwrap();
    assert_eq!(machine.count(), 4);
}

#[tokio::test]
async fn forced_voters_go_on_with_the_longest_log() {
    for survivors in [&[1][..], &[1, 2]] {
        let mut cluster = Cluster::new(5, TINY).await;
        cluster.found(&[1], &[0, 1, 2, 3, 4]).await;
        cluster.move_leader(1, 0).await;
        cluster.crash(2);
        cluster.write(1, 3, 1).await;
        cluster.expect(1, &[1], 3).await;
        [0, 1, 3, 4]
            .into_iter()
            .for_each(|node| cluster.crash(node));

        for &node in survivors {
            cluster.start_empty(node);
            cluster
                .host(node)
                .force_voters(GroupId(1), &stores(survivors))
                .await
                .unwrap();
            cluster.crash(node);
            cluster.start(node).await;
        }
        cluster.write(1, 1, 1).await;
        cluster.expect(1, survivors, 4).await;
        assert_eq!(cluster.group(1, 1).members().all(), stores(survivors));
    }
}

#[tokio::test]
async fn a_removed_replica_is_freed_though_a_follower_is_down() {
    let mut cluster = Cluster::of_three(TINY).await;
    cluster.crash(2);
    cluster.write(1, 3, 1).await;
    let peer = cluster.node(0).transport.peer(store(2).node());
    wait_until("node 2 counts as down", || !peer.is_up(store(2))).await;
    cluster.write(1, 3, 1).await;

    cluster.host(0).remove_group(GroupId(1)).await.unwrap();
    assert_eq!(Arc::strong_count(&cluster.machine(0, 1).0), 1);
    let group = cluster.nodes[0]
        .running
        .as_mut()
        .unwrap()
        .groups
        .remove(&1)
        .unwrap();
    wait_until("no task holds the replica", || {
        Arc::strong_count(&group.0) == 1
    })
    .await;
}
