//! Each order, on time and late, and replicas that missed one.

use albireo_types::ShardId;

use super::cluster::{Cluster, merge_of, move_of, split_of};
use super::workload::History;
use super::{FIRST, eventually, first_disks, key, store};
use crate::host::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_shard_splits_moves_and_merges() {
    let cluster = Cluster::start(4, &first_disks(1..=3), false).await;
    let mut history = History::default();
    cluster.insert(100, &mut history).await;
    let writer = cluster.keep_writing(1, history);

    let right = cluster.split(FIRST, key(30_000)).await;
    let elsewhere = [store(2, 1), store(3, 0), store(4, 0)];
    cluster.place(right, &elsewhere).await;
    let (left, apart) = (cluster.leader(FIRST).await, cluster.leader(right).await);
    let outcome = cluster.send(left.store, &merge_of(&left, &apart)).await;
    assert!(matches!(outcome, Outcome::Busy(_)), "{outcome:?}");
    cluster.place(FIRST, &elsewhere).await;
    cluster.merge(FIRST, right).await;

    let mut history = writer.finish().await;
    assert_eq!(history.unknown, 0);
    cluster.check(&mut history).await;
    let stores: Vec<_> = cluster.replicas().iter().map(|it| it.store).collect();
    assert_eq!(stores, elsewhere);
}

#[tokio::test(flavor = "multi_thread")]
async fn late_and_repeated_orders_change_nothing() {
    let (founders, others) = (first_disks(1..=3), first_disks(2..=4));
    let cluster = Cluster::start(4, &founders, false).await;
    let mut history = History::default();
    cluster.insert(20, &mut history).await;
    let answer = async |order| {
        cluster
            .send(cluster.leader(FIRST).await.store, &order)
            .await
    };

    let child = ShardId(2);
    let split = split_of(&cluster.leader(FIRST).await, key(500), child);
    assert_eq!(answer(split.clone()).await, Outcome::Done);
    assert_eq!(answer(split.clone()).await, Outcome::Done);
    let left = cluster.leader(FIRST).await;
    for outside in [Vec::new(), key(500), key(501)] {
        assert_eq!(
            answer(split_of(&left, outside, ShardId(3))).await,
            Outcome::Stale
        );
    }
    let merge = merge_of(&left, &cluster.leader(child).await);
    cluster.merge(FIRST, child).await;
    cluster.check(&mut history).await;
    assert_eq!(answer(split).await, Outcome::Stale);
    let second = cluster.split(FIRST, key(500)).await;
    let leader = cluster.leader(FIRST).await;
    assert_eq!(cluster.send(leader.store, &merge).await, Outcome::Stale);

    let away = move_of(&leader, &others);
    cluster.place(FIRST, &others).await;
    let members_index = cluster.leader(FIRST).await.members.index;
    cluster.check(&mut history).await;
    let founding = cluster.founding(founders[0], &founders);
    assert_eq!(cluster.send(founders[0], &founding).await, Outcome::Stale);
    cluster.place(FIRST, &founders).await;
    cluster.check(&mut history).await;
    assert_eq!(
        cluster.send(cluster.leader(FIRST).await.store, &away).await,
        Outcome::Stale
    );
    let removal = RemoveReplica {
        store: founders[0],
        shard: FIRST,
        reason: Removal::NotMember { members_index },
    };
    assert_eq!(cluster.send(founders[0], &removal).await, Outcome::Stale);

    cluster.check(&mut history).await;
    let ids: Vec<_> = cluster.shards().iter().map(|it| it.descriptor.id).collect();
    assert_eq!(ids, [FIRST, second]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_skips_splits_by_snapshot() {
    let cluster = Cluster::start(3, &first_disks(1..=3), false).await;
    let mut history = History::default();
    cluster.insert(50, &mut history).await;
    cluster.crash(3).await;
    let right = cluster.split(FIRST, key(20_000)).await;
    cluster.split(right, key(40_000)).await;
    cluster.truncate_logs(&mut history).await;

    cluster.start_node(3).await;
    cluster.check(&mut history).await;
    assert!(cluster.node(3).host.counters().snapshots_installed >= 3);
}

/// Node 3 holds two shards, loses both while it is away, and is given one back before anyone removes them.
async fn return_after(change: impl AsyncFn(&Cluster, ShardId, &mut History)) {
    let cluster = Cluster::start(4, &first_disks(1..=3), false).await;
    let mut history = History::default();
    let right = cluster.split(FIRST, key(20_000)).await;
    cluster.insert(50, &mut history).await;
    cluster.check(&mut history).await;
    cluster.stop(3).await;
    for shard in [FIRST, right] {
        cluster.place(shard, &first_disks([1, 2, 4])).await;
    }
    change(&cluster, right, &mut history).await;

    cluster.start_node(3).await;
    eventually("moved back", async || {
        let leader = cluster.leader(FIRST).await;
        let back = move_of(&leader, &first_disks(1..=3));
        (cluster.send(leader.store, &back).await.into_step()).map_err(|it| format!("{it:?}"))
    })
    .await;
    cluster.check(&mut history).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_skips_a_merge_by_snapshot() {
    return_after(async |cluster, right, history| {
        cluster.merge(FIRST, right).await;
        cluster.truncate_logs(history).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_replays_a_merge_that_it_had_no_part_in() {
    return_after(async |cluster, right, history| {
        cluster.insert(10, history).await;
        cluster.merge(FIRST, right).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_replays_a_split_that_it_had_no_part_in() {
    return_after(async |cluster, _, _| _ = cluster.split(FIRST, key(10_000)).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_shards_are_founded_restarted_and_dropped_together() {
    let (here, count) = (store(1, 0), 300);
    let cluster = Cluster::start(1, &[], false).await;
    let mut order = cluster.founding(here, &[here]);
    let mut rest = order.replicas.remove(0);
    for number in 1..count {
        let id = ShardId(u64::from(number) + 1);
        let (left, right) = rest.descriptor.split(&key(number * 200), id).unwrap();
        let (descriptor, start) = (left, rest.start.clone());
        order.replicas.push(NewReplica { descriptor, start });
        rest.descriptor = right;
    }
    order.replicas.push(rest);
    assert_eq!(cluster.send(here, &order).await, Outcome::Done);
    let mut history = History::default();
    cluster.insert(10, &mut history).await;

    cluster.crash(1).await;
    cluster.start_node(1).await;
    assert_eq!(cluster.node(1).host.shards().len(), usize::from(count));
    cluster.check(&mut history).await;
    let removal = RemoveReplica {
        store: here,
        shard: FIRST,
        reason: Removal::Dropped,
    };
    assert_eq!(cluster.send(here, &removal).await, Outcome::Done);
    assert_eq!(cluster.node(1).host.raft(here).unwrap().logged_groups(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_keeps_both_halves_of_a_split() {
    let cluster = Cluster::start(2, &first_disks([1]), false).await;
    let mut history = History::default();
    cluster.insert(20, &mut history).await;
    let with_standby = |leader: &ReplicaReport| ChangeMembers {
        learners: first_disks([2]),
        ..move_of(leader, &first_disks([1]))
    };
    cluster.steer(FIRST, with_standby).await;
    cluster.check(&mut history).await;

    let right = cluster.split(FIRST, key(20_000)).await;
    cluster.check(&mut history).await;
    assert_eq!(
        cluster.leader(right).await.members.learners,
        first_disks([2])
    );
    cluster.merge(FIRST, right).await;
    cluster.check(&mut history).await;
    assert_eq!(cluster.node(2).host.counters().snapshots_installed, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stopping_node_hands_its_shards_over() {
    let cluster = Cluster::start(3, &first_disks(1..=3), false).await;
    let right = cluster.split(FIRST, key(20_000)).await;
    let to = store(2, 0);
    for shard in [FIRST, right] {
        cluster.steer(shard, |_| TransferLeader { shard, to }).await;
        assert_eq!(cluster.leader(shard).await.store, to);
    }
    let writer = cluster.keep_writing(1, History::default());
    cluster.node(2).host.hand_over_leadership().await;
    for shard in [FIRST, right] {
        assert_ne!(cluster.leader(shard).await.store, to);
    }
    let mut history = writer.finish().await;
    assert_eq!(history.unknown, 0);
    cluster.check(&mut history).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_carry_only_what_changed() {
    let cluster = Cluster::start(1, &first_disks([1]), false).await;
    let host = cluster.node(1).host;
    cluster.insert(200, &mut History::default()).await;
    let request = FindSplitKey {
        shard: FIRST,
        halving: Halving::Bytes,
    };
    let middle = host.find_split_key(request).await.unwrap().unwrap();
    assert!((key(16_000)..key(48_000)).contains(&middle), "{middle:?}");
    let order = split_of(&cluster.leader(FIRST).await, middle, ShardId(2));

    assert_eq!(cluster.send(store(1, 0), &order).await, Outcome::Done);
    let halves = host.report(ReportScope::Changes).replicas;
    assert_eq!(halves.len(), 2);
    assert!(
        halves
            .iter()
            .all(|it| it.descriptor.epoch == 2 && it.bytes > 0)
    );
    let merge = merge_of(&halves[0], &halves[1]);
    assert_eq!(cluster.send(store(1, 0), &merge).await, Outcome::Done);
    let merged = host.report(ReportScope::Changes);
    assert_eq!(merged.removed, [(store(1, 0), ShardId(2))]);
    eventually("had nothing to report", async || {
        let report = host.report(ReportScope::Changes);
        (report.replicas.is_empty().then_some(())).ok_or(format!("{report:?}"))
    })
    .await;
}
