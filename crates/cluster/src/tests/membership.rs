use std::fs;

use albireo_rpc::FaultPlan;
use albireo_types::SqlState;

use super::*;

#[tokio::test]
async fn a_second_node_is_a_standby_and_a_third_brings_votes() {
    let mut cluster = Cluster::of(1).await;
    let dataspace = cluster.create(4).await;
    cluster = cluster.grown_to(2).await;
    assert_eq!(cluster.master_voters().await, [1]);
    cluster.crash(2).await;
    cluster.master(1).timestamp().await.unwrap();
    cluster.create(2).await;

    cluster.start(2).await;
    cluster = cluster.grown_to(3).await;
    // Three replicas in the listing are a promise that any node may go, this very moment.
    cluster.crash(1).await;
    cluster.master(2).timestamp().await.unwrap();
    eventually("every shard has a new leader", async || {
        let shards = cluster.shards(dataspace).await;
        shards.iter().all(|shard| shard.leader > Some(NodeId(1)))
    })
    .await;
}

#[tokio::test]
async fn the_cluster_restarts_in_any_order_at_new_addresses() {
    let mut cluster = Cluster::of(4).await;
    let dataspace = cluster.create(3).await;
    let mut last = cluster.master(4).timestamp().await.unwrap();
    for order in [[4, 3, 2, 1], [2, 4, 1, 3]] {
        for node in order {
            cluster.crash(node).await;
        }
        for node in order {
            cluster.start(node).await;
        }
        for node in order {
            let master = cluster.master(node);
            master.wait_until_available().await;
            assert_eq!(master.node_id(), NodeId(node));
            assert!(master.routes().locate(dataspace, b"key").is_some());
            let timestamp = master.timestamp().await.unwrap();
            assert!(std::mem::replace(&mut last, timestamp) < timestamp);
        }
        cluster.until_replicated(3).await;
    }
}

#[tokio::test]
async fn a_joiner_waits_for_the_founder_and_gets_one_id_however_often_it_asks() {
    let cluster = Cluster::empty();
    let (founder, mut joiner) = (cluster.settings(1), cluster.settings(2));
    joiner.join = vec![founder.peer_address.clone(); 3];
    let joining = tokio::spawn(run(joiner));
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert!(!joining.is_finished());

    let founder = run(founder).await.unwrap();
    let joiner = joining.await.unwrap().unwrap();
    joiner.master.wait_until_available().await;
    assert_eq!(joiner.master.cluster_id(), founder.master.cluster_id());
    assert_eq!(founder.master.nodes().await.unwrap().len(), 2);
}

#[tokio::test]
async fn a_wrong_key_and_foreign_data_are_refused_by_name() {
    let cluster = Cluster::of(1).await;
    let mut other = Cluster::of(1).await;
    other.crash(1).await;
    let refusal = async |settings| Member::establish(settings).await.err().unwrap();

    let mut settings = cluster.settings(2);
    settings.network = Network::on_loopback("another key").unwrap();
    assert!(
        refusal(settings)
            .await
            .message
            .contains("different cluster key")
    );

    let mut settings = cluster.settings(2);
    settings.directories = other.directories(1);
    assert!(refusal(settings).await.message.contains("another cluster"));

    let mut settings = cluster.settings(1);
    settings.directories.extend(other.directories(1));
    let message = refusal(settings).await.message.clone();
    let foreign = other.directories(1)[0].display().to_string();
    assert!(message.contains(&format!("\"{foreign}\" has data from another cluster")));
}

#[tokio::test]
async fn damaged_files_and_unknown_versions_are_refused() {
    let mut cluster = Cluster::of(1).await;
    cluster.crash(1).await;
    for name in ["identity", "master"] {
        let path = cluster.directories(1)[0].join(name);
        let intact = fs::read(&path).unwrap();
        for (offset, message) in [(8, "format version 6"), (17, "is damaged")] {
            let mut bytes = intact.clone();
            bytes[offset] ^= 4;
            fs::write(&path, bytes).unwrap();
            let error = cluster.try_start(1).await.unwrap_err();
            assert!(error.message.contains(message), "{error}");
        }
        fs::write(&path, intact).unwrap();
    }
    fs::remove_file(cluster.directories(1)[0].join("identity")).unwrap();
    let error = cluster.try_start(1).await.unwrap_err();
    assert!(error.message.contains("has lost its file"), "{error}");
}

#[tokio::test]
async fn draining_empties_a_node_and_shuts_it_out_unless_too_few_would_be_left() {
    let mut cluster = Cluster::of(3).await;
    cluster.create(5).await;
    let error = cluster.any().drain_node(NodeId(1)).await.unwrap_err();
    assert_eq!(error.state, SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE);
    let error = cluster.any().drain_node(NodeId(9)).await.unwrap_err();
    assert_eq!(error.state, SqlState::UNDEFINED_OBJECT);

    cluster.add().await;
    // The master's leader drains itself.
    let leader = cluster.leader().await;
    cluster
        .master(leader)
        .drain_node(NodeId(leader))
        .await
        .unwrap();
    assert!(cluster.node(leader).host.shards().is_empty());
    assert!(
        cluster
            .master(leader)
            .failure()
            .await
            .message
            .contains("was removed")
    );
    cluster.crash(leader).await;
    cluster.until_replicated(3).await;
    assert_eq!(cluster.master_voters().await.len(), 3);
    assert_eq!(cluster.any().nodes().await.unwrap().len(), 3);
    let error = cluster.try_start(leader).await.unwrap_err();
    assert!(error.message.contains("was removed"), "{error}");
}

#[tokio::test]
async fn the_sole_voter_of_two_nodes_can_be_drained() {
    let mut cluster = Cluster::of(2).await;
    cluster.create(2).await;
    cluster.master(2).drain_node(NodeId(1)).await.unwrap();
    cluster.crash(1).await;
    cluster.until_replicated(1).await;
    assert!(cluster.master(2).drain_node(NodeId(2)).await.is_err());
}

#[tokio::test]
async fn repeated_and_delayed_messages_create_nothing_twice() {
    let cluster = Cluster::of(4).await;
    let plan = |seed| FaultPlan {
        repeat_rate: 0.3,
        delay_rate: 0.3,
        max_delay_millis: 30,
        seed,
        ..FaultPlan::default()
    };
    for node in 1..=4 {
        cluster.master(node).network().faults().set(plan(node));
    }
    for round in 0..4 {
        let dataspace = cluster.create(2).await;
        let right = cluster.any().split_shard(dataspace, vec![7]).await.unwrap();
        let replicas = cluster.shards(dataspace).await[2].replicas.clone();
        let to = (1..=4).map(NodeId).find(|node| !replicas.contains(node));
        cluster
            .any()
            .move_shard(right, None, to.unwrap())
            .await
            .unwrap();
        assert_eq!(cluster.shards(dataspace).await.len(), 3);
        assert_eq!(cluster.any().dataspaces().len(), 2 + round);
    }
    cluster.until_replicated(3).await;
}
