//! Disks that fail, directories that come and go, and recovery without a cluster.

use albireo_storage::{DiskFault, VolatileDisk};
use albireo_types::StoreId;

use super::cluster::Cluster;
use super::workload::{DATASPACE, History};
use super::{FIRST, eventually, first_disks, key, store};
use crate::host::*;

async fn await_failure(cluster: &Cluster, store: StoreId) {
    eventually("took the disk out", async || {
        let report = cluster.node(store.node().0).host.report(ReportScope::All);
        let health = &report.disks[store.serial() as usize].health;
        let is_out = matches!(health, DiskHealth::Failed(_))
            && report.replicas.iter().all(|it| it.store != store);
        is_out.then_some(()).ok_or(format!("{report:?}"))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_or_full_disk_takes_out_only_its_own_replicas() {
    for fault in [DiskFault::Full, DiskFault::Broken] {
        let cluster = Cluster::start(3, &first_disks(1..=3), false).await;
        let right = cluster.split(FIRST, key(30_000)).await;
        let (bad, good) = (store(1, 0), store(1, 1));
        let repaired = [good, store(2, 0), store(3, 0)];
        cluster.place(right, &repaired).await;
        let writer = cluster.keep_writing(1, History::default());

        let node = cluster.node(1);
        node.disk.set_fault(&cluster.directory(bad), Some(fault));
        await_failure(&cluster, bad).await;
        assert_eq!(node.host.stores(), [good]);
        assert!(node.host.get(FIRST).is_none() && node.host.get(right).is_some());
        cluster.place(FIRST, &repaired).await;
        let mut history = writer.finish().await;
        cluster.check(&mut history).await;

        node.disk.set_fault(&cluster.directory(good), Some(fault));
        node.host.failure().await;
        cluster.insert(8, &mut history).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_starts_without_a_disk_that_is_corrupt() {
    let cluster = Cluster::start(3, &first_disks(1..=3), false).await;
    let mut history = History::default();
    cluster.insert(20, &mut history).await;
    cluster.stop(1).await;
    let current = cluster.directory(store(1, 0)).join("rows/rocksdb/CURRENT");
    std::fs::write(current, "nonsense").unwrap();

    cluster.start_node(1).await;
    await_failure(&cluster, store(1, 0)).await;
    (cluster.place(FIRST, &[store(1, 1), store(2, 0), store(3, 0)])).await;
    cluster.check(&mut history).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_exclusive_dataspace_has_a_directory_only_where_it_has_replicas() {
    let (here, there) = (store(1, 0), store(1, 1));
    let cluster = Cluster::start(1, &[here], true).await;
    let directory = |store| (cluster.directory(store)).join(format!("dataspaces/{DATASPACE}"));
    let await_deletion = async |store| {
        eventually("deleted the directory", async || {
            let left = std::fs::read_dir(directory(store).parent().unwrap()).unwrap();
            (left.count() == 0).then_some(()).ok_or(String::new())
        })
        .await;
    };
    let mut history = History::default();
    cluster.insert(50, &mut history).await;
    assert!(directory(here).exists() && !directory(there).exists());

    for (from, to) in [(here, there), (there, here)] {
        cluster.place(FIRST, &[to]).await;
        cluster.check(&mut history).await;
        await_deletion(from).await;
    }
    cluster.split(FIRST, key(30_000)).await;
    cluster.crash(1).await;
    cluster.start_node(1).await;
    cluster.check(&mut history).await;

    let removal = RemoveReplica {
        store: here,
        shard: FIRST,
        reason: Removal::Dropped,
    };
    cluster.insist(here, &removal).await;
    assert_eq!(cluster.replicas(), []);
    await_deletion(here).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_last_survivor_is_adopted_with_its_unflushed_split() {
    let cluster = Cluster::start(3, &first_disks(1..=3), false).await;
    let mut history = History::default();
    cluster.split(FIRST, key(30_000)).await;
    cluster.check(&mut history).await;
    cluster.check(&mut history).await;
    let survivor = cluster.leader(FIRST).await.store;
    for node in 1..=3 {
        cluster.crash(node).await;
    }

    let node = survivor.node().0;
    let settings = cluster.settings(node, &VolatileDisk::default());
    let opening = OfflineDisk::open(survivor, cluster.directory(survivor), settings);
    let mut disk = opening.await.unwrap();
    for replica in disk.replicas() {
        disk.adopt(replica.descriptor.id).await.unwrap();
    }
    assert_eq!(disk.replicas().len(), 2);
    disk.close().await.unwrap();

    cluster.start_node(node).await;
    cluster.check(&mut history).await;
}
