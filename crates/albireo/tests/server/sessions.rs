//! What the engine remembers between statements: plans, sequences, statistics and dropped storage.

use rustix::process::Signal;

use crate::support::{Node, rows, state, until};

#[tokio::test]
async fn cached_plans_follow_definitions_and_settings() {
    let node = Node::start();
    let (client, other) = (node.connect().await, node.connect().await);
    let tables = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'public'); CREATE SCHEMA s";
    rows(&client, tables).await;
    rows(&client, "SET search_path = s, public").await;
    let prepared = client
        .prepare("SELECT * FROM t WHERE id = $1")
        .await
        .unwrap();
    let by_plan = async || {
        client
            .query_one(&prepared, &[&1])
            .await
            .map(|row| row.get::<_, String>(1))
    };
    let by_text = "SELECT v FROM t WHERE id = 1";
    assert_eq!(by_plan().await.unwrap(), "public");
    assert_eq!(rows(&client, by_text).await, ["public"]);

    rows(&other, "CREATE TABLE s.t AS SELECT 1 AS id, 'shadow' AS v").await;
    assert_eq!(by_plan().await.unwrap(), "shadow");
    assert_eq!(rows(&client, by_text).await, ["shadow"]);
    assert_eq!(rows(&other, by_text).await, ["public"]);

    rows(&other, "ALTER TABLE s.t ADD COLUMN w int").await;
    assert_eq!(state(by_plan().await), "0A000");

    let midnight = "SELECT extract(epoch FROM timestamptz '1970-01-01')::int";
    assert_eq!(rows(&client, midnight).await, ["0"]);
    rows(&client, "SET TimeZone = 'Asia/Tokyo'").await;
    assert_eq!(rows(&client, midnight).await, ["-32400"]);
    for _ in 0..2 {
        let now = "SELECT timestamptz 'now' = now(), 'now'::timestamptz = now()";
        assert_eq!(rows(&client, now).await, ["t|t"]);
    }
}

#[tokio::test]
async fn a_sequence_repeats_no_value_after_a_crash_and_skips_none_after_a_stop() {
    let mut node = Node::start_with(&["--test-faults", "true"]);
    let draw = "SELECT min(n), max(n) FROM (SELECT nextval('s') FROM generate_series(1, 100)) AS drawn (n)";
    let client = node.connect().await;
    rows(&client, "CREATE SEQUENCE s").await;
    assert_eq!(rows(&client, draw).await, ["1|100"]);

    assert!(node.stop(Signal::TERM).success());
    node.restart();
    assert_eq!(rows(&node.connect().await, draw).await, ["101|200"]);

    node.restart();
    assert_eq!(
        rows(&node.connect().await, "SELECT nextval('s') > 200").await,
        ["t"]
    );
}

#[tokio::test]
async fn statistics_come_with_a_load_and_follow_changes() {
    let node = Node::start();
    let client = node.connect().await;
    let estimate = async || {
        let plan = rows(&client, "EXPLAIN SELECT * FROM t WHERE kind = 0").await;
        let (_, rest) = plan[0].split_once("rows=").unwrap();
        rest.trim_end_matches(')').parse::<u32>().unwrap()
    };
    rows(
        &client,
        "BEGIN; CREATE TABLE t AS SELECT n % 4 AS kind FROM generate_series(1, 1000) AS n",
    )
    .await;
    assert_eq!(estimate().await, 250);
    rows(&client, "COMMIT").await;
    assert_eq!(estimate().await, 250);

    rows(&client, "UPDATE t SET kind = 0 WHERE kind = 1").await;
    let refreshed = async {
        while estimate().await != 500 {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(crate::support::PATIENCE, refreshed)
        .await
        .unwrap();
}

#[tokio::test]
async fn dropped_storage_is_freed_once_no_snapshot_reads_it() {
    let node = Node::start();
    let (client, reader) = (node.connect().await, node.connect().await);
    rows(
        &client,
        "CREATE TABLE t AS SELECT md5(n::text) AS hash FROM generate_series(1, 100000) AS n",
    )
    .await;
    until(&client, "SELECT sum(bytes) > 1000000 FROM albireo.shards").await;
    rows(&reader, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    rows(&client, "DROP TABLE t").await;
    // Long enough for the storage to go, if nothing held it.
    rows(&client, "SELECT pg_sleep(3)").await;
    for engine in ["row", "column"] {
        let count = format!("SET albireo.engine = '{engine}'; SELECT count(hash) FROM t");
        assert_eq!(rows(&reader, &count).await, ["100000"]);
    }
    rows(&reader, "COMMIT").await;
    until(&client, "SELECT sum(bytes) < 500000 FROM albireo.shards").await;
}

#[tokio::test]
async fn a_statement_beyond_the_memory_budget_fails_alone() {
    let node = Node::start_with(&["--memory", "128MiB"]);
    let client = node.connect().await;
    rows(&client, "CREATE TABLE t (v text)").await;
    let wide =
        "(SELECT repeat('x', 100000) || n AS v FROM generate_series(1, 100000) AS n) AS wide";
    for statement in [
        format!("SELECT v FROM {wide} ORDER BY v"),
        format!("SELECT count(*) FROM {wide} GROUP BY v"),
        format!("SELECT array_agg(v) FROM {wide}"),
        // Writes spill to disk, but the rows that a change returns are held back in memory.
        format!("INSERT INTO t SELECT v FROM {wide} RETURNING v"),
    ] {
        assert_eq!(
            state(client.simple_query(&statement).await),
            "53200",
            "{statement}"
        );
    }
    let top = format!(
        "SELECT length(v) FROM {} ORDER BY v LIMIT 1",
        wide.replace("100000)", "5000)")
    );
    assert_eq!(rows(&client, &top).await, ["5001"]);
    assert_eq!(rows(&client, "SELECT count(*) FROM t").await, ["0"]);
}
