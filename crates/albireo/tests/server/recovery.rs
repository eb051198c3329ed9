//! `albireo recover`, after a majority is lost.

use std::process::Command;

use crate::support::{Cluster, Node, rows, until};

/// Returns whether it succeeded, and all that it wrote.
fn recover(survivors: &[&Node], flags: &[&str]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_albireo"));
    command.env_clear().arg("recover").args(flags);
    for node in survivors {
        command.arg("--data").arg(node.path("data"));
    }
    let output = command.output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    (output.status.success(), String::from_utf8(text).unwrap())
}

#[tokio::test]
async fn one_survivor_keeps_its_rows_and_shuts_the_others_out() {
    let mut cluster = Cluster::start(3).await;
    let client = cluster.connect(2).await;
    let script = "CREATE TABLE accounts (id int PRIMARY KEY, owner text UNIQUE, balance int)
                      WITH (shard_by = 'hash(id)', shards = 4);
                  INSERT INTO accounts SELECT n, 'owner ' || n, 100 FROM generate_series(1, 1000) n";
    client.batch_execute(script).await.unwrap();
    // It waits until every replica has the rows.
    let check = "SELECT * FROM albireo.check_table('accounts')";
    assert!(rows(&client, check).await.is_empty());

    let (succeeded, said) = recover(&[&cluster.nodes[2]], &[]);
    assert!(!succeeded && said.contains("in use"), "{said}");
    cluster.nodes[2].kill();
    let (succeeded, said) = recover(&[&cluster.nodes[2]], &[]);
    assert!(
        !succeeded && said.contains("node 1 may still be running"),
        "{said}"
    );

    cluster.nodes[0].kill();
    cluster.nodes[1].kill();
    let (succeeded, said) = recover(&[&cluster.nodes[2]], &["--dry-run"]);
    assert!(succeeded && said.contains("Nothing was changed"), "{said}");
    // A second run finds nothing more to lose.
    for complete in ["0 of 5", "5 of 5"] {
        let (succeeded, said) = recover(&[&cluster.nodes[2]], &[]);
        assert!(succeeded && said.contains(complete), "{said}");
    }

    cluster.nodes[2].restart();
    let client = cluster.connect(2).await;
    let update = "UPDATE accounts SET balance = balance + 1";
    assert_eq!(client.execute(update, &[]).await.unwrap(), 1000);
    for node in &mut cluster.nodes[..2] {
        node.spawn();
    }
    for node in &mut cluster.nodes[..2] {
        assert!(!node.wait_for_exit().success());
        assert!(node.log().contains("was removed from the cluster"));
    }

    cluster.add_node();
    cluster.add_node();
    until(
        &client,
        "SELECT min(cardinality(replicas)) = 3 FROM albireo.shards",
    )
    .await;
    assert!(rows(&client, check).await.is_empty());
    cluster.nodes[2].kill();
    let total = rows(
        &cluster.connect(4).await,
        "SELECT sum(balance) FROM accounts",
    )
    .await;
    assert_eq!(total, ["101000"]);
}
