use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_raft::{LogSettings, RaftHost};
use albireo_storage::{Clock, Disk, SystemDisk, VolatileDisk};
use albireo_types::{CommitTs, DataspaceId, NodeId, Result, ShardId};

use crate::{Master, Route, RouteTable};

const SECOND: u64 = 1_000_000_000;
const NOON: u64 = 1_800_000_000 * SECOND;

struct ManualClock(AtomicU64);

impl Clock for ManualClock {
    fn now_nanos(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

struct Fixture {
    host: RaftHost,
    master: Master,
    clock: Arc<ManualClock>,
}

async fn start(disk: impl Disk, directory: &Path, now: u64) -> Result<Fixture> {
    let (disk, clock) = (Arc::new(disk), Arc::new(ManualClock(now.into())));
    let settings = LogSettings {
        segment_bytes: 4096,
        checkpoint_bytes: 512,
    };
    let host = RaftHost::open(disk.clone(), &directory.join("log"), settings)?;
    let master = Master::open(&host, disk, &directory.join("master"), clock.clone()).await?;
    Ok(Fixture {
        host,
        master,
        clock,
    })
}

#[tokio::test]
async fn timestamps_follow_the_clock_and_rise_when_it_goes_back() {
    let directory = tempfile::tempdir().unwrap();
    let node = start(SystemDisk, directory.path(), NOON).await.unwrap();
    assert_eq!(node.master.try_timestamp(), Some(CommitTs(NOON)));
    assert_eq!(node.master.try_timestamp(), Some(CommitTs(NOON + 1)));

    let later = NOON + 3600 * SECOND;
    node.clock.0.store(later, Ordering::Relaxed);
    assert_eq!(node.master.try_timestamp(), None);
    assert_eq!(node.master.timestamp().await.unwrap(), CommitTs(later));
    node.clock.0.store(NOON, Ordering::Relaxed);
    assert_eq!(node.master.timestamp().await.unwrap(), CommitTs(later + 1));
}

#[tokio::test]
async fn the_limit_is_raised_ahead_of_need() {
    let directory = tempfile::tempdir().unwrap();
    let node = start(SystemDisk, directory.path(), NOON).await.unwrap();
    for step in 1..10 {
        node.clock.0.fetch_add(2 * SECOND, Ordering::Relaxed);
        assert!(node.master.try_timestamp().is_some(), "step {step}");
        // Commits in order behind the raise.
        node.master
            .create_dataspace(DataspaceId(step))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn timestamps_rise_across_power_cuts_with_a_slow_clock() {
    let directory = tempfile::tempdir().unwrap();
    let mut last = CommitTs(0);
    for round in 0..10 {
        let disk = VolatileDisk::default();
        let node = start(disk.clone(), directory.path(), NOON).await.unwrap();
        for step in 0..3 * round {
            let timestamp = node.master.timestamp().await.unwrap();
            assert!(timestamp > last, "round {round}, step {step}");
            last = timestamp;
            node.clock.0.store(last.0 + 2 * SECOND, Ordering::Relaxed);
        }
        disk.cut_power().unwrap();
        node.clock.0.store(NOON + 3600 * SECOND, Ordering::Relaxed);
        assert!(node.master.timestamp().await.is_err());
        assert!(node.host.shutdown().await.is_err());
    }
}

#[tokio::test]
async fn threads_get_distinct_timestamps_and_the_horizon_passes_no_snapshot() {
    let directory = tempfile::tempdir().unwrap();
    let node = start(SystemDisk, directory.path(), NOON).await.unwrap();
    let take = || {
        let snapshot = node.master.try_snapshot().unwrap();
        assert!(node.master.horizon() <= snapshot.timestamp());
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

#[tokio::test]
async fn the_horizon_follows_the_oldest_open_snapshot() {
    let directory = tempfile::tempdir().unwrap();
    let node = start(SystemDisk, directory.path(), NOON).await.unwrap();
    let [first, second, third] = [(); 3].map(|()| node.master.try_snapshot().unwrap());
    let newest = third.timestamp();
    drop(second);
    assert_eq!(node.master.horizon(), first.timestamp());
    drop(first);
    assert_eq!(node.master.horizon(), newest);
    drop(third);
    let horizon = node.master.horizon();
    assert!(horizon > newest);
    assert!(node.master.snapshot().await.unwrap().timestamp() >= horizon);
}

#[tokio::test]
async fn identity_nodes_and_routes_survive_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let Fixture { host, master, .. } = start(SystemDisk, directory.path(), NOON).await.unwrap();
    master
        .register("db1:7432".into(), Some("east".into()))
        .await
        .unwrap();
    let route = master.create_dataspace(DataspaceId(5)).await.unwrap();
    assert_eq!(
        master.create_dataspace(DataspaceId(5)).await.unwrap(),
        route
    );
    host.shutdown().await.unwrap();

    let restarted = start(SystemDisk, directory.path(), NOON).await.unwrap();
    assert_eq!(restarted.master.cluster_id(), master.cluster_id());
    assert_eq!(restarted.master.nodes()[0].peer_address, "db1:7432");
    assert_eq!(
        restarted.master.routes().locate(DataspaceId(5), b"key"),
        Some(&route)
    );
    let other = restarted
        .master
        .create_dataspace(DataspaceId(2))
        .await
        .unwrap();
    assert_eq!((route.shard, other.shard), (ShardId(1), ShardId(2)));
}

#[tokio::test]
async fn damaged_files_and_unknown_versions_are_refused() {
    for name in ["identity", "state"] {
        for (offset, message) in [(8, "format version 3"), (17, "is damaged")] {
            let directory = tempfile::tempdir().unwrap();
            let node = start(SystemDisk, directory.path(), NOON).await.unwrap();
            node.host.shutdown().await.unwrap();
            let path = directory.path().join("master").join(name);
            let mut bytes = fs::read(&path).unwrap();
            bytes[offset] ^= 2;
            fs::write(&path, bytes).unwrap();

            let error = start(SystemDisk, directory.path(), NOON)
                .await
                .err()
                .unwrap();
            assert!(error.message.contains(message), "{error}");
        }
    }
}

#[test]
fn a_key_is_located_in_the_shard_that_starts_at_or_before_it() {
    let mut table = RouteTable::default();
    for (shard, dataspace, start, end) in
        [(1, 2, "m", None), (2, 4, "", None), (3, 2, "", Some("m"))]
    {
        table.insert(Route {
            shard: ShardId(shard),
            dataspace: DataspaceId(dataspace),
            start: start.into(),
            end: end.map(Vec::from),
            replicas: vec![NodeId(1)],
        });
    }
    let locate = |dataspace, key: &str| {
        let route = table.locate(DataspaceId(dataspace), key.as_bytes());
        route.map(|route| route.shard.0)
    };
    assert_eq!(
        [locate(2, ""), locate(2, "lz"), locate(2, "m")],
        [Some(3), Some(3), Some(1)]
    );
    assert_eq!(
        [locate(1, "a"), locate(3, "a"), locate(4, "a")],
        [None, None, Some(2)]
    );
}
