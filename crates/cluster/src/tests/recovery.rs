use albireo_storage::SystemDisk;

use super::*;
use crate::recovery::{Fate, Findings, Recovery};

impl Cluster {
    async fn recovery(&self, survivors: &[u64]) -> Recovery {
        let directories = survivors.iter().flat_map(|&node| self.directories(node));
        self.recovery_of(&directories.collect::<Vec<_>>()).await
    }

    async fn recovery_of(&self, directories: &[PathBuf]) -> Recovery {
        let deadline = Instant::now() + DEADLINE;
        loop {
            match Recovery::open(directories, Arc::new(SystemDisk)).await {
                Err(error) if is_locked(&error) && Instant::now() < deadline => {}
                recovery => return recovery.unwrap(),
            }
        }
    }

    async fn recover(&self, survivors: &[u64]) -> Findings {
        let recovery = self.recovery(survivors).await;
        recovery.rebuild(&SystemClock).await.unwrap()
    }
}

#[tokio::test]
async fn one_survivor_of_three_becomes_the_cluster_and_the_others_are_shut_out() {
    let mut cluster = Cluster::of(3).await;
    let dataspace = cluster.create(3).await;
    cluster.until_replicated(3).await;
    cluster.skew_clocks(1..=3, 86_400);
    cluster.until_timestamps_follow(3).await;
    let before = cluster.master(3).timestamp().await.unwrap();
    cluster.create(1).await;
    cluster.until_replicated(3).await;
    cluster.skew_clocks(1..=3, 0);
    let addresses = cluster.settings(3).join;
    for node in 1..=3 {
        cluster.crash(node).await;
    }

    let findings = cluster.recover(&[3]).await;
    let shut_out: Vec<_> = findings
        .shut_out
        .iter()
        .map(|(_, address)| address)
        .collect();
    assert_eq!(shut_out, [&addresses[0], &addresses[1]]);
    assert!(findings.doubts.is_empty(), "{findings:?}");
    let mut fates = findings.shards.iter().map(|shard| &shard.fate);
    assert!(fates.len() == 5 && fates.all(|fate| matches!(fate, Fate::MayLackCommits { .. })));

    cluster.start(3).await;
    cluster.until_replicated(1).await;
    assert!(cluster.master(3).timestamp().await.unwrap() > before);
    assert_eq!(cluster.shards(dataspace).await.len(), 3);

    for node in [1, 2] {
        let error = cluster.try_start(node).await.unwrap_err();
        assert!(error.message.contains("was removed"), "{error}");
    }
    cluster = cluster.grown_to(5).await;
    assert_eq!(cluster.master_voters().await.len(), 3);

    // They remember it, so they cannot form a majority while the survivor is away.
    for node in 3..=5 {
        cluster.crash(node).await;
    }
    assert!(cluster.try_start(1).await.is_err());
}

#[tokio::test]
async fn survivors_without_the_master_keep_what_they_have_and_name_what_is_lost() {
    let mut cluster = Cluster::empty();
    cluster.placement.balances = false;
    cluster = cluster.grown_to(3).await;
    let dataspace = cluster.create(3).await;
    cluster = cluster.grown_to(5).await;
    let catalog = cluster.shards(DataspaceId::DEFAULT).await[0].id;
    let shards = cluster.shards(dataspace).await;
    let moves = [
        (catalog, 4),
        (shards[0].id, 4),
        (shards[0].id, 5),
        (shards[2].id, 5),
    ];
    for (shard, to) in moves {
        let from = Some(NodeId(to - 3));
        cluster
            .any()
            .move_shard(shard, from, NodeId(to))
            .await
            .unwrap();
    }
    for node in 1..=5 {
        cluster.crash(node).await;
    }

    let recovery = cluster.recovery(&[5]).await;
    assert!(recovery.survey().unwrap_err().message.contains("catalog"));
    recovery.abandon().await.unwrap();

    let findings = cluster.recover(&[4, 5]).await;
    let fates: Vec<_> = findings.shards.iter().map(|shard| &shard.fate).collect();
    assert!(
        matches!(
            fates[..],
            [
                Fate::MayLackCommits {
                    node: NodeId(4),
                    ..
                },
                Fate::Complete { .. },
                Fate::Lost { .. },
                Fate::MayLackCommits {
                    node: NodeId(5),
                    ..
                }
            ]
        ),
        "{fates:?}"
    );
    cluster.start(5).await;
    cluster.start(4).await;
    cluster.until_replicated(2).await;
    assert_eq!(cluster.shards(dataspace).await.len(), 3);
    assert!(cluster.create(1).await > dataspace);
}

#[tokio::test]
async fn a_directory_that_recovery_left_out_comes_back_only_empty() {
    let mut cluster = Cluster::empty();
    cluster.disks_each = 2;
    cluster.placement.balances = false;
    cluster = cluster.grown_to(1).await;
    cluster.create(2).await;
    cluster.crash(1).await;
    let directories = cluster.directories(1);
    let recovery = cluster.recovery_of(&directories[..1]).await;
    recovery.rebuild(&SystemClock).await.unwrap();

    let error = cluster.try_start(1).await.unwrap_err();
    assert!(error.message.contains("1-1\" was left out"), "{error}");

    std::fs::rename(&directories[1], directories[1].with_extension("old")).unwrap();
    for _ in 0..2 {
        cluster.start(1).await;
        cluster.until_replicated(1).await;
        cluster.crash(1).await;
    }
}
