use albireo_rpc::FaultPlan;
use albireo_types::{Error, ShardId, SqlState};
use itertools::Itertools;

use super::*;

#[tokio::test]
async fn a_new_dataspace_has_its_leaders_spread_even_with_a_node_down() {
    let mut cluster = Cluster::of(3).await;
    let leaders = |shards: Vec<ShardInfo>| {
        let leaders = shards.iter().map(|shard| shard.leader.unwrap().0);
        leaders.sorted().collect_vec()
    };
    let first = cluster.create(6).await;
    assert_eq!(leaders(cluster.shards(first).await), [1, 1, 2, 2, 3, 3]);

    cluster.crash(2).await;
    eventually("the node counts as down", async || {
        (1..=3)
            .step_by(2)
            .all(|node| !cluster.master(node).is_live(NodeId(2)))
    })
    .await;
    let second = cluster.create(4).await;
    assert_eq!(leaders(cluster.shards(second).await), [1, 1, 3, 3]);
    cluster.any().drop_dataspace(first).await.unwrap();
    assert!(cluster.any().routes().locate(first, &[]).is_none());

    // It gets the replicas that it missed, and loses those that were dropped.
    cluster.start(2).await;
    cluster.until_replicated(3).await;
    assert_eq!(cluster.node(2).host.shards().len(), 5);
}

#[tokio::test]
async fn a_dead_node_is_replaced_and_loses_its_stale_replicas_if_it_returns() {
    let mut cluster = Cluster::empty();
    cluster.placement.dead_after = Duration::from_secs(2);
    cluster.placement.balances = false;
    cluster = cluster.grown_to(3).await;
    cluster.create(6).await;
    cluster.add().await;
    cluster.crash(1).await;
    cluster.until_replicated(3).await;
    eventually("the master has moved", async || {
        cluster.master_voters().await == [2, 3, 4]
    })
    .await;

    cluster.start(1).await;
    cluster.until_replicated(3).await;
    assert!(cluster.node(1).host.shards().is_empty());
    let file = cluster.directories(1)[0].join("master");
    eventually("its replica of the master is gone", async || !file.exists()).await;
}

#[tokio::test]
async fn the_master_and_the_shards_outlive_the_disk_that_held_them() {
    let mut cluster = Cluster::empty();
    cluster.disks_each = 2;
    cluster = cluster.grown_to(3).await;
    let dataspace = cluster.create(4).await;
    let host = &cluster.node(1).host;
    let [broken, spare] = host.stores()[..] else {
        panic!("the node has two disks");
    };
    host.raft(broken)
        .unwrap()
        .fail(Error::new(SqlState::IO_ERROR, "a test broke this disk"));

    let file = cluster.directories(1)[1].join("master");
    eventually("all is rebuilt on the other disk", async || {
        let shards = cluster.any().shards().await.unwrap();
        let voters = host
            .raft(spare)
            .unwrap()
            .logged_members(albireo_raft::GroupId::MASTER);
        file.exists()
            && voters.is_some_and(|it| it.voters.contains(&spare) && !it.is_joint())
            && shards.iter().all(|shard| shard.stores.contains(&spare))
    })
    .await;
    cluster.crash(2).await;
    cluster.master(1).refresh().await.unwrap();
    assert!(cluster.master(1).dataspace(dataspace).is_some());
}

#[tokio::test]
async fn steering_splits_moves_and_merges() {
    let cluster = Cluster::of(4).await;
    let master = cluster.master(4);
    let dataspace = cluster.create(2).await;
    let [first, second] = cluster
        .shards(dataspace)
        .await
        .iter()
        .map(|it| it.id)
        .collect_array()
        .unwrap();
    let third = master.split_shard(dataspace, vec![9]).await.unwrap();
    assert_eq!(master.split_shard(dataspace, vec![9]).await.unwrap(), third);
    assert_eq!(
        master.routes().locate(dataspace, &[10]).unwrap().id(),
        third
    );

    let before = cluster.shards(dataspace).await[2].replicas.clone();
    let to = (1..=4)
        .map(NodeId)
        .find(|node| !before.contains(node))
        .unwrap();
    master.move_shard(third, Some(before[0]), to).await.unwrap();
    master.move_shard(third, None, to).await.unwrap();
    let moved = &cluster.shards(dataspace).await[2];
    assert!(moved.leader == Some(to) && !moved.replicas.contains(&before[0]));

    let state = |result: Result<()>| result.unwrap_err().state;
    let invalid = SqlState::INVALID_PARAMETER_VALUE;
    assert_eq!(state(master.merge_shards(first, third).await), invalid);
    assert_eq!(
        state(master.move_shard(third, Some(before[0]), to).await),
        invalid
    );
    let undefined = SqlState::UNDEFINED_OBJECT;
    assert_eq!(
        state(master.merge_shards(first, ShardId(99)).await),
        undefined
    );
    assert_eq!(
        state(master.move_shard(third, None, NodeId(99)).await),
        undefined
    );
    assert!(master.split_shard_in_half(first).await.is_err());

    master.merge_shards(third, second).await.unwrap();
    assert_eq!(
        master.routes().locate(dataspace, &[10]).unwrap().id(),
        second
    );
    cluster.until_replicated(3).await;
}

#[tokio::test]
async fn new_nodes_get_their_share_although_the_master_fails_meanwhile() {
    let mut cluster = Cluster::of(3).await;
    cluster.create(14).await;
    cluster.add().await;
    cluster.add().await;
    let leader = cluster.leader().await;
    cluster.crash(leader).await;
    cluster.start(leader).await;
    eventually("replicas and leaders are even", async || {
        let nodes = cluster.any().nodes().await.unwrap();
        (nodes.iter())
            .all(|node| (7..=11).contains(&node.replicas) && (2..=4).contains(&node.leaders))
    })
    .await;
    cluster.until_replicated(3).await;
}

#[tokio::test]
async fn a_node_that_cannot_reach_the_master_gives_its_shards_to_one_that_can() {
    let mut cluster = Cluster::empty();
    cluster.placement.balances = false;
    cluster = cluster.grown_to(3).await;
    let dataspace = cluster.create(1).await;
    cluster.until_replicated(3).await;
    let shard = cluster.shards(dataspace).await[0].id;
    let leader = cluster.leader().await;
    let (master, cut_off) = (cluster.master(leader), leader % 3 + 1);
    let moving = master.move_shard(shard, None, NodeId(cut_off));
    moving.await.unwrap();

    for (from, to) in [(leader, cut_off), (cut_off, leader)] {
        cluster.master(from).network().faults().set(FaultPlan {
            blocked: vec![NodeId(to)],
            ..FaultPlan::default()
        });
    }
    eventually("the other nodes lead every shard", async || {
        let shards = master.shards().await.unwrap();
        let mut leaders = shards.iter().map(|shard| shard.leader);
        leaders.all(|leader| leader.is_some_and(|leader| leader != NodeId(cut_off)))
    })
    .await;
}
