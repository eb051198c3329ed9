use std::collections::BTreeSet;

use albireo_rpc::FaultPlan;
use albireo_types::CommitTs;
use futures::future::join_all;

use super::*;

const YEAR: i64 = 365 * 86_400;

#[tokio::test]
async fn timestamps_are_distinct_and_rise_through_failovers_and_clock_jumps() {
    let mut cluster = Cluster::of(3).await;
    let mut last = CommitTs::MIN;
    for offset in [0, -3600, 10 * YEAR, 0] {
        cluster.skew_clocks(1..=3, offset);
        cluster.until_timestamps_follow(1).await;
        let taking = (0..300).map(|turn| cluster.master(1 + turn % 3).snapshot());
        let snapshots = join_all(taking).await.into_iter();
        let distinct: BTreeSet<_> = snapshots.map(|it| it.unwrap().timestamp()).collect();
        assert_eq!(distinct.len(), 300);
        assert!(*distinct.first().unwrap() > last);
        last = *distinct.last().unwrap();

        let leader = cluster.leader().await;
        cluster.crash(leader).await;
        let timestamp = cluster.any().timestamp().await.unwrap();
        assert!(std::mem::replace(&mut last, timestamp) < timestamp);
        cluster.start(leader).await;
    }
}

#[tokio::test]
async fn one_clock_that_jumps_ahead_is_not_followed() {
    let mut cluster = Cluster::of(3).await;
    let leader = cluster.leader().await;
    cluster.skew_clocks([leader], YEAR);
    let in_a_minute = CommitTs(SystemClock.now_nanos() + 60_000_000_000);
    assert!(cluster.master(leader).timestamp().await.unwrap() < in_a_minute);

    cluster.crash(leader).await;
    cluster.until_timestamps_follow(leader % 3 + 1).await;
    assert!(cluster.any().timestamp().await.unwrap() < in_a_minute);
}

#[tokio::test]
async fn a_leader_that_is_cut_off_issues_nothing_once_another_has() {
    let cluster = Cluster::of(3).await;
    let old = cluster.leader().await;
    let (isolated, other) = (cluster.master(old), cluster.master(old % 3 + 1));
    isolated.network().faults().set(FaultPlan {
        blocked: (1..=3).filter(|&node| node != old).map(NodeId).collect(),
        ..FaultPlan::default()
    });
    for node in (1..=3).filter(|&node| node != old) {
        cluster.master(node).network().faults().set(FaultPlan {
            blocked: [NodeId(old)].into(),
            ..FaultPlan::default()
        });
    }
    let timestamp = other.timestamp().await.unwrap();
    assert!(isolated.try_snapshot().is_none());

    for node in 1..=3 {
        cluster.master(node).network().faults().heal();
    }
    assert!(isolated.timestamp().await.unwrap() > timestamp);
}

#[tokio::test]
async fn the_catalog_stamp_changes_only_with_the_catalog() {
    let cluster = Cluster::of(2).await;
    let stamp = async |node| {
        cluster
            .master(node)
            .snapshot()
            .await
            .unwrap()
            .catalog_stamp()
    };
    let before = stamp(1).await;
    cluster.master(2).timestamp().await.unwrap();
    assert_eq!(stamp(2).await, before);

    let remote = cluster.master(2);
    let (change, snapshot) = tokio::join!(remote.catalog_timestamp(), remote.snapshot());
    let (change, snapshot) = (change.unwrap(), snapshot.unwrap());
    assert_eq!(
        snapshot.catalog_stamp() == before,
        snapshot.timestamp() < change
    );
    assert_eq!([stamp(1).await, stamp(2).await], [change; 2]);
}

#[tokio::test]
async fn a_snapshot_on_any_node_holds_the_horizon_across_a_failover() {
    let mut cluster = Cluster::of(4).await;
    let snapshot = cluster.master(4).snapshot().await.unwrap();
    let at = snapshot.timestamp();
    assert_eq!(cluster.master(2).refresh_horizon().await.unwrap(), at);

    let leader = cluster.leader().await;
    cluster.crash(leader).await;
    cluster.start(leader).await;
    cluster.master(leader).wait_until_available().await;
    assert!(cluster.master(3).refresh_horizon().await.unwrap() <= at);
    assert!((1..=4).all(|node| cluster.master(node).horizon() <= at));

    drop(snapshot);
    let has_passed = async || (1..=4).all(|node| cluster.master(node).horizon() > at);
    eventually("the horizon moves on", has_passed).await;
}

#[tokio::test]
async fn threads_on_the_leader_get_distinct_timestamps_that_the_horizon_never_passes() {
    let cluster = Cluster::of(1).await;
    let master = cluster.master(1).clone();
    let take = || {
        let snapshot = futures::executor::block_on(master.snapshot()).unwrap();
        assert!(master.horizon() <= snapshot.timestamp());
        snapshot.timestamp()
    };
    let distinct: BTreeSet<CommitTs> = std::thread::scope(|scope| {
        let threads =
            [(); 4].map(|()| scope.spawn(|| (0..5000).map(|_| take()).collect::<Vec<_>>()));
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    assert_eq!(distinct.len(), 20_000);
}
