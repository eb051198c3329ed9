//! Nodes finding each other, being refused, and where their replicas go.

use std::time::Duration;

use rustix::process::Signal;
use tokio::time::sleep;
use tokio_postgres::{Config, NoTls};

use crate::support::{Cluster, Node, rows, until};

#[tokio::test]
async fn nodes_start_in_any_order_and_any_of_them_answers() {
    let mut cluster = Cluster::prepare(&[]);
    for _ in 0..3 {
        cluster.prepare_node();
    }
    let address = cluster.nodes[2].setting("ALBIREO_LISTEN");
    let (host, port) = address.split_once(':').unwrap();
    let mut waiting = Config::new();
    waiting
        .host(host)
        .port(port.parse().unwrap())
        .user("postgres");
    cluster.nodes[2].spawn();
    cluster.nodes[1].spawn();
    let refusal = loop {
        match waiting
            .connect(NoTls)
            .await
            .err()
            .expect("it founded a cluster")
            .code()
        {
            Some(state) => break state.clone(),
            None => sleep(Duration::from_millis(10)).await,
        }
    };
    assert_eq!(refusal.code(), "57P03");

    cluster.start_stopped_nodes();
    cluster.wait_for_replicas().await;
    rows(&cluster.connect(2).await, "CREATE TABLE t AS SELECT 7 AS a").await;
    for node in &mut cluster.nodes {
        assert_eq!(rows(&node.connect().await, "SELECT a FROM t").await, ["7"]);
    }
    for node in &mut cluster.nodes {
        assert!(node.stop(Signal::TERM).success());
    }

    // The founder is not needed.
    cluster.nodes[2].spawn();
    cluster.nodes[1].restart();
    assert_eq!(
        rows(&cluster.connect(1).await, "UPDATE t SET a = 8 RETURNING a").await,
        ["8"]
    );
}

#[tokio::test]
async fn outsiders_are_refused_with_the_reason() {
    let mut cluster = Cluster::start(1).await;
    let mut other = Cluster::start(1).await;
    other.nodes[0].kill();
    let foreign_data = other.nodes[0].path("data");
    let refusal = |node: &mut Node| node.try_restart().expect_err("it was let in");

    let node = cluster.prepare_node();
    let key = node.setting("ALBIREO_CLUSTER_KEY");
    node.command().env_remove("ALBIREO_CLUSTER_KEY");
    assert!(refusal(node).contains("--join needs the cluster's key"));
    node.command().env("ALBIREO_CLUSTER_KEY", "a wrong key");
    assert!(refusal(node).contains("different cluster key"));
    node.command()
        .env("ALBIREO_CLUSTER_KEY", key)
        .env("ALBIREO_DATA", foreign_data);
    assert!(refusal(node).contains("another cluster"));

    assert_eq!(
        rows(
            &cluster.connect(0).await,
            "SELECT count(*) FROM albireo.nodes"
        )
        .await,
        ["1"]
    );
    other.nodes[0].restart();
}

#[tokio::test]
async fn replicas_lie_in_distinct_zones_and_five_survive_the_loss_of_two() {
    let mut cluster = Cluster::prepare(&[]);
    for zone in ["a", "a", "a", "b", "c"] {
        let node = cluster.prepare_node();
        node.command().args(["--zone", zone]);
        node.restart();
    }
    let client = cluster.connect(0).await;
    rows(
        &client,
        "CREATE TABLE three (id int PRIMARY KEY) WITH (shard_by = 'hash(id)', shards = 4);
         CREATE TABLE five (id int) WITH (shard_by = 'hash(id)', shards = 2, replicas = 5)",
    )
    .await;
    until(
        &client,
        "SELECT bool_and(zones = 3 AND replicas = CASE WHEN has_five THEN 5 ELSE 3 END) FROM (
             SELECT count(DISTINCT zone) AS zones, count(*) AS replicas, bool_or('five' = ANY(tables)) AS has_five
             FROM albireo.shards JOIN albireo.nodes ON nodes.id = ANY(shards.replicas) GROUP BY shards.id) shards",
    )
    .await;
    until(
        &client,
        "SELECT count(DISTINCT zone) = 3 FROM albireo.nodes WHERE is_master",
    )
    .await;

    cluster.nodes[1].kill();
    cluster.nodes[2].kill();
    for table in ["three", "five"] {
        rows(
            &client,
            &format!("INSERT INTO {table} SELECT generate_series(1, 100)"),
        )
        .await;
        assert_eq!(
            rows(&client, &format!("SELECT sum(id) FROM {table}")).await,
            ["5050"]
        );
    }
}

#[tokio::test]
async fn the_others_start_although_the_emptied_first_node_has_founded_a_new_cluster() {
    let mut cluster = Cluster::start(3).await;
    cluster.wait_for_replicas().await;
    rows(&cluster.connect(0).await, "CREATE TABLE t AS SELECT 7 AS a").await;
    cluster.nodes.iter_mut().for_each(Node::kill);
    std::fs::remove_dir_all(cluster.nodes[0].path("data")).unwrap();
    cluster.nodes[0].restart();

    cluster.nodes[1].spawn();
    while !cluster.nodes[1].log().contains("another cluster") {
        sleep(Duration::from_millis(10)).await;
    }
    cluster.nodes[2].restart();
    cluster.nodes[1].wait_until_ready().unwrap();
    assert_eq!(
        rows(&cluster.connect(1).await, "SELECT a FROM t").await,
        ["7"]
    );
}
