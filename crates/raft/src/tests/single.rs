//! Groups of one replica: restarts, power cuts and purging.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use albireo_types::SqlState;
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::cluster::{Cluster, TINY, command, store, stores, wait_until};
use super::recorder::Recorder;
use crate::{GroupId, LogSettings, MAX_COMMAND_BYTES, ProposeError, Start};

async fn node_with(ids: &[u64], settings: LogSettings) -> Cluster {
    let mut cluster = Cluster::new(1, settings).await;
    cluster.found(ids, &[0]).await;
    cluster
}

#[tokio::test]
async fn commands_apply_in_the_order_of_the_calls() {
    let cluster = node_with(&[1], TINY).await;
    let (group, (_, term)) = (cluster.group(0, 1), cluster.leader(1).await);
    assert_eq!(group.current_leadership().leader, Some(store(0)));
    assert_eq!(group.members().voters, [store(0)]);
    assert!(group.has_lease(term) && !group.has_lease(term + 1));

    let mut commands: Vec<_> = (0..500).map(|number| command(number, 20)).collect();
    commands.insert(100, vec![7; 9 << 20].into());
    let indexes = join_all(
        commands
            .iter()
            .map(|bytes| group.propose(term, bytes.clone())),
    )
    .await;
    let indexes: Vec<u64> = indexes.into_iter().map(Result::unwrap).collect();

    assert!(cluster.machine(0, 1).commands() == commands);
    assert!(indexes.is_sorted());
    assert_eq!(indexes.last(), Some(&group.applied_index()));
}

#[tokio::test]
async fn a_stale_term_and_a_huge_command_are_not_logged() {
    let cluster = node_with(&[1], TINY).await;
    let (group, (_, term)) = (cluster.group(0, 1), cluster.leader(1).await);
    let cases = [
        (term - 1, 1, SqlState::SERIALIZATION_FAILURE),
        (
            term,
            MAX_COMMAND_BYTES + 1,
            SqlState::PROGRAM_LIMIT_EXCEEDED,
        ),
    ];
    for (term, size, state) in cases {
        let refusal = group.propose(term, vec![0; size].into()).await;
        assert!(matches!(refusal, Err(ProposeError::NotLogged(error)) if error.state == state));
    }
    cluster.write(1, 1, 1).await;
    cluster.expect(1, &[0], 1).await;
}

#[tokio::test]
async fn a_clean_restart_replays_nothing_and_starts_a_new_term() {
    let mut cluster = node_with(&[1], TINY).await;
    let mut term = 0;
    for round in 1..4 {
        term = cluster.leader_after(1, term).await.1;
        cluster.write(1, 1, 1).await;
        let group = cluster.group(0, 1);
        cluster.shut_down(0).await.unwrap();
        assert!(!group.has_lease(term));
        assert!(group.propose(term, command(0, 1)).await.is_err());
        assert!(group.wait_applied(u64::MAX).await.is_err());

        cluster.start(0).await;
        assert_eq!(cluster.machine(0, 1).count(), round);
        assert_eq!(cluster.machine(0, 1).0.largest_batch_bytes.load(Relaxed), 0);
    }
}

#[tokio::test]
async fn power_cuts_lose_no_acknowledged_command() {
    let mut cluster = node_with(&[0, 1, 2], TINY).await;
    let mut random = StdRng::seed_from_u64(1);
    let mut acknowledged = [0; 3];
    for _ in 0..25 {
        let mut writers = Vec::new();
        for id in 0..3 {
            let mut count = cluster.machine(0, id).count();
            assert!(count >= acknowledged[id as usize]);
            cluster.expect(id, &[0], count).await;
            let (group, (_, term)) = (cluster.group(0, id), cluster.leader(id).await);
            writers.push(tokio::spawn(async move {
                loop {
                    let burst =
                        (count..count + 3).map(|number| group.propose(term, command(number, 300)));
                    for outcome in join_all(burst).await {
                        match outcome {
                            Ok(_) => count += 1,
                            Err(_) => return count,
                        }
                    }
                }
            }));
        }
        tokio::time::sleep(Duration::from_millis(random.random_range(1..40))).await;
        cluster.node(0).disk.volatile.cut_power().unwrap();
        for (count, writer) in acknowledged.iter_mut().zip(writers) {
            *count = writer.await.unwrap();
        }
        assert!(
            cluster
                .host(0)
                .failure()
                .await
                .message
                .contains("lost power")
        );
        assert!(cluster.shut_down(0).await.is_err());
        cluster.start(0).await;
    }
    assert!(acknowledged.iter().all(|&count| count > 0));
}

#[tokio::test]
async fn idle_closed_and_removed_groups_keep_no_old_segments() {
    let mut cluster = node_with(&[1, 2, 3, 4], TINY).await;
    for id in 1..4 {
        cluster.write(id, 1, 1).await;
    }
    cluster.host(0).close_group(GroupId(2)).await.unwrap();
    cluster.host(0).remove_group(GroupId(3)).await.unwrap();
    cluster.write(4, 400, 1000).await;
    wait_until("a short log", || cluster.segment_count(0) < 20).await;

    cluster.crash(0);
    cluster.start(0).await;
    assert_eq!(cluster.host(0).logged_groups(), [1, 2, 4].map(GroupId));
    assert!(cluster.host(0).was_removed(GroupId(3)));
    for (id, count) in [(1, 1), (2, 1), (4, 400)] {
        cluster.expect(id, &[0], count).await;
    }
    let start = Start::Founding {
        voters: stores(&[0]),
        learners: Vec::new(),
        first_leader: store(0),
    };
    let refusal = cluster.open(0, &[3], start).await.unwrap_err();
    assert!(refusal.message.contains("was removed"));
}

#[tokio::test]
async fn machines_that_share_storage_are_flushed_once() {
    let mut cluster = Cluster::new(1, LogSettings::default()).await;
    let (ids, disk): (Vec<u64>, _) = ((0..50).collect(), Recorder::default());
    cluster.nodes[0].machines = ids.iter().map(|&id| (id, disk.beside())).collect();
    cluster.found(&ids, &[0]).await;
    join_all(ids.iter().map(|&id| cluster.write(id, 1, 1))).await;
    cluster.shut_down(0).await.unwrap();

    let machines = cluster.nodes[0].machines.values();
    assert_eq!(
        machines
            .map(|machine| machine.0.flushes.load(Relaxed))
            .sum::<usize>(),
        1
    );
}

#[tokio::test]
async fn what_is_not_durable_is_kept_and_replayed_in_bounded_batches() {
    let mut cluster = node_with(
        &[1],
        LogSettings {
            segment_bytes: 1 << 20,
            ..TINY
        },
    )
    .await;
    cluster.machine(0, 1).0.never_flushes.store(true, Relaxed);
    cluster.write(1, 300, 60_000).await;
    cluster.shut_down(0).await.unwrap();

    cluster.start(0).await;
    assert_eq!(cluster.machine(0, 1).count(), 300);
    let largest = cluster.machine(0, 1).0.largest_batch_bytes.load(Relaxed);
    assert!((1..9 << 20).contains(&largest));
}

#[tokio::test]
async fn a_machine_and_a_log_from_different_times_are_refused() {
    let mut cluster = node_with(&[1], TINY).await;
    cluster.write(1, 1, 1).await;
    cluster.shut_down(0).await.unwrap();
    cluster.start_empty(0);
    let machines = &mut cluster.nodes[0].machines;
    let machine = machines.remove(&1).unwrap();
    machines.insert(2, machine);

    for id in [1, 2] {
        let error = cluster.open(0, &[id], Start::Existing).await.unwrap_err();
        assert_eq!(error.state, SqlState::DATA_CORRUPTED);
    }
}

#[tokio::test]
async fn a_failed_apply_stops_the_host() {
    let cluster = node_with(&[1, 2], TINY).await;
    let (_, term) = cluster.leader(1).await;
    cluster.machine(0, 1).0.is_broken.store(true, Relaxed);

    let outcome = cluster.group(0, 1).propose(term, command(0, 1)).await;
    assert!(matches!(outcome, Err(ProposeError::Unknown(_))));
    assert!(
        cluster
            .host(0)
            .failure()
            .await
            .message
            .contains("the machine is broken")
    );
    wait_until("the other group stops", || cluster.serving(2).is_none()).await;
}

#[tokio::test]
async fn a_log_that_was_opened_blank_is_kept() {
    let mut cluster = node_with(&[1], LogSettings::default()).await;
    cluster.write(1, 3, 1).await;
    cluster.crash(0);
    cluster.start_empty(0);
    cluster.open(0, &[1], Start::Blank).await.unwrap();
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert_eq!(
        (cluster.serving(1), cluster.machine(0, 1).count()),
        (None, 0)
    );

    cluster.host(0).close_group(GroupId(1)).await.unwrap();
    cluster.open(0, &[1], Start::Existing).await.unwrap();
    cluster.expect(1, &[0], 3).await;
}
