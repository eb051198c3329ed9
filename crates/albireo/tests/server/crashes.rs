//! Kills a loaded node at random moments, on a disk that loses unsynced writes with the process.
//!
//! Limits are tiny, so that checkpoints, purges of the log, seals and merges are under way when it
//! dies. The seed fixes the workload and the delays, but not the threads' schedule.

use std::time::Duration;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use crate::support::{Node, PATIENCE, number_setting, rows};

const FLAGS: [&str; 6] = [
    "--test-faults",
    "true",
    "--checkpoint-size",
    "32KiB",
    "--segment-rows",
    "64",
];
const WRITERS: usize = 4;
const ACCOUNTS: u32 = 200;

/// Commits transfers numbered from `next` until the node dies. Returns the first that was not acknowledged.
async fn transfer(
    client: Client,
    writer: usize,
    mut next: u64,
    seed: u64,
    commits: watch::Sender<u64>,
) -> u64 {
    let mut random = StdRng::seed_from_u64(seed);
    loop {
        // Lower account first, so that writers cannot deadlock.
        let payer = random.random_range(0..ACCOUNTS - 1);
        let payee = random.random_range(payer + 1..ACCOUNTS);
        let amount = random.random_range(-99..100);
        let sql = format!(
            "BEGIN;
             UPDATE accounts SET balance = balance - ({amount}) WHERE id = {payer};
             UPDATE accounts SET balance = balance + ({amount}) WHERE id = {payee};
             INSERT INTO ledger (writer, number, payer, payee, amount)
                 VALUES ({writer}, {next}, {payer}, {payee}, {amount});
             DELETE FROM latest WHERE writer = {writer};
             INSERT INTO latest SELECT {writer}, {next}, repeat('x', 100) FROM generate_series(1, 5);
             COMMIT"
        );
        match client.batch_execute(&sql).await {
            Ok(()) => next += 1,
            Err(error) if error.code().is_some() => panic!("{error:?}"),
            Err(_) => return next,
        }
        commits.send_modify(|count| *count += 1);
    }
}

/// Checks that every acknowledged transfer is there, and that none is there in part.
/// Returns how many each writer has committed.
async fn check(client: &Client, acknowledged: &[u64]) -> Vec<u64> {
    let mut found = Vec::new();
    for engine in ["row", "column"] {
        rows(client, &format!("SET albireo.engine = '{engine}'")).await;
        let plan = rows(client, "EXPLAIN SELECT sum(amount) FROM ledger")
            .await
            .concat();
        assert_eq!(plan.contains("Column Scan"), engine == "column");

        for (writer, &acknowledged) in acknowledged.iter().enumerate() {
            let sql = format!(
                "SELECT count(*), coalesce(max(number) + 1, 0) FROM ledger WHERE writer = {writer}"
            );
            let row = client.query_one(&sql, &[]).await.unwrap();
            let [count, end] = [0, 1].map(|column| row.get::<_, i64>(column) as u64);
            assert_eq!(
                count, end,
                "writer {writer} has gaps on the {engine} engine"
            );
            // The one in flight may have committed.
            assert!(
                count == acknowledged || count == acknowledged + 1,
                "writer {writer} has {count} of {acknowledged} commits on the {engine} engine"
            );
            let latest = rows(
                client,
                &format!("SELECT number + 1 FROM latest WHERE writer = {writer}"),
            )
            .await;
            assert_eq!(
                latest,
                vec![count.to_string(); if count == 0 { 0 } else { 5 }]
            );
            found.push(count);
        }
        let unbalanced = "SELECT id FROM (
                SELECT id, balance AS amount FROM accounts
                UNION ALL SELECT payer, amount FROM ledger
                UNION ALL SELECT payee, -amount FROM ledger
            ) moves GROUP BY id HAVING sum(amount) <> 0";
        assert_eq!(
            rows(client, unbalanced).await,
            [""; 0],
            "on the {engine} engine"
        );
        assert_eq!(
            rows(client, "SELECT count(*) FROM accounts").await,
            [ACCOUNTS.to_string()]
        );
    }
    for table in ["accounts", "ledger", "latest"] {
        assert_eq!(
            rows(
                client,
                &format!("SELECT * FROM albireo.check_table('{table}')")
            )
            .await,
            [""; 0]
        );
    }
    assert_eq!(found[..WRITERS], found[WRITERS..]);
    found.split_off(WRITERS)
}

#[tokio::test]
async fn crashes_under_load_lose_no_acknowledged_commit() {
    let seed = number_setting("CRASH_SEED", 1);
    println!("CRASH_SEED={seed}");
    let mut random = StdRng::seed_from_u64(seed);
    let mut node = Node::start_with(&FLAGS);
    let schema = format!(
        "CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL);
         CREATE INDEX ON accounts (balance);
         CREATE TABLE ledger (id serial PRIMARY KEY, writer int, number bigint, payer int, payee int,
                              amount bigint, UNIQUE (writer, number));
         CREATE TABLE latest (writer int, number bigint, padding text);
         INSERT INTO accounts SELECT i, 0 FROM generate_series(0, {ACCOUNTS} - 1) i"
    );
    rows(&node.connect().await, &schema).await;

    let mut committed = vec![0; WRITERS];
    for _ in 0..number_setting("CRASH_ROUNDS", 10) {
        let (commits, mut progress) = watch::channel(0);
        let mut writers = Vec::new();
        for (writer, &next) in committed.iter().enumerate() {
            let work = transfer(
                node.connect().await,
                writer,
                next,
                random.random(),
                commits.clone(),
            );
            writers.push(tokio::spawn(work));
        }
        drop(commits);
        let enough = random.random_range(1..200);
        timeout(PATIENCE, progress.wait_for(|&count| count >= enough))
            .await
            .unwrap()
            .unwrap();
        sleep(Duration::from_millis(random.random_range(0..10))).await;
        node.kill();
        let acknowledged: Vec<u64> = join_all(writers)
            .await
            .into_iter()
            .map(Result::unwrap)
            .collect();

        if random.random_bool(0.5) {
            crash_while_starting(&mut node, &mut random).await;
        }
        node.restart();
        committed = check(&node.connect().await, &acknowledged).await;
    }
    assert_ne!(
        rows(
            &node.connect().await,
            "SELECT count(*) FROM albireo.segments"
        )
        .await,
        ["0"]
    );
    assert!(
        !node.path("data/log/000000000001.log").exists(),
        "the log was never purged"
    );
}

async fn crash_while_starting(node: &mut Node, random: &mut StdRng) {
    let mut process = node.command().spawn().unwrap();
    sleep(Duration::from_millis(random.random_range(0..150))).await;
    process.kill().unwrap();
    process.wait().unwrap();
}

#[tokio::test]
async fn a_crash_while_founding_leaves_a_directory_that_starts() {
    let mut random = StdRng::seed_from_u64(number_setting("CRASH_SEED", 1));
    for _ in 0..number_setting("CRASH_ROUNDS", 10) / 2 {
        let mut node = Node::prepare();
        node.command()
            .args(FLAGS)
            .stdout(std::process::Stdio::null());
        crash_while_starting(&mut node, &mut random).await;
        node.restart();
        assert_eq!(
            rows(
                &node.connect().await,
                "CREATE TABLE t AS SELECT 1; SELECT * FROM t"
            )
            .await,
            ["1"]
        );
    }
}

#[tokio::test]
async fn a_crash_during_a_bulk_load_keeps_all_of_it_or_none() {
    const ROWS: u64 = 12_000;
    let mut random = StdRng::seed_from_u64(number_setting("CRASH_SEED", 1));
    let mut node = Node::start_with(&["--test-faults", "true", "--checkpoint-size", "4MiB"]);
    let schema =
        "CREATE TABLE t (id bigint PRIMARY KEY, tag int, padding text); CREATE INDEX ON t (tag)";
    rows(&node.connect().await, schema).await;
    let load = |number: u64| {
        let ids = format!("generate_series({number} * {ROWS}, ({number} + 1) * {ROWS} - 1)");
        format!("INSERT INTO t SELECT i, i % 7, repeat('x', 1000) FROM {ids} i")
    };

    let mut loads = 0;
    for _ in 0..number_setting("CRASH_ROUNDS", 10) / 3 {
        // A load that finishes shows how long one takes, so that the kill can fall anywhere in the next.
        let client = node.connect().await;
        let started = std::time::Instant::now();
        rows(&client, &load(loads)).await;
        loads += 1;
        let delay = started.elapsed().mul_f64(random.random_range(0.5..1.1));
        let sql = load(loads);
        let (result, ()) = tokio::join!(client.batch_execute(&sql), async {
            sleep(delay).await;
            node.kill();
        });

        node.restart();
        let client = node.connect().await;
        let present = rows(
            &client,
            &format!("SELECT id FROM t WHERE id = {loads} * {ROWS}"),
        )
        .await
        .len();
        assert!(
            present == 1 || result.is_err(),
            "an acknowledged load was lost"
        );
        loads += present as u64;
        for engine in ["row", "column"] {
            let sql =
                format!("SET albireo.engine = '{engine}'; SELECT count(*), max(id) + 1 FROM t");
            assert_eq!(
                rows(&client, &sql).await,
                [format!("{0}|{0}", loads * ROWS)]
            );
        }
        assert_eq!(
            rows(&client, "SELECT * FROM albireo.check_table('t')").await,
            [""; 0]
        );
    }
}
