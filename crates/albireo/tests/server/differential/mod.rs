//! Holds the row engine, the column engine and PostgreSQL to the same answers.
//!
//! From a seed it makes tables, then interleaves changes with queries. Both servers get every
//! statement, and Albireo runs each query on both engines: inside and outside the writing transactions,
//! and from an old snapshot. Rows, column names, types and errors must agree. Queries are built so that
//! SQL leaves only one right answer: see [`domains`] and [`queries`].
//!
//! `DIFFERENTIAL_SEED` and `DIFFERENTIAL_QUERIES` choose another run, and `PG_BIN` another PostgreSQL.

mod answer;
mod changes;
mod domains;
mod expressions;
mod generator;
mod postgres;
mod queries;
mod run;
mod sharding;
mod sources;
mod windows;

use std::str::FromStr;

use run::{Layout, Run, Side};

fn setting<T: FromStr>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |value| {
        value
            .parse()
            .unwrap_or_else(|_| panic!("{name} must be a number"))
    })
}

#[tokio::test]
async fn both_engines_agree_with_postgresql() {
    let seed = setting("DIFFERENTIAL_SEED", 1);
    let queries = setting("DIFFERENTIAL_QUERIES", 2000);
    let mut run = Run::start(seed, Layout::OneNode, |_, sql| sql.to_owned()).await;
    run.compare(queries).await;
    run.assert_agreement();
    // A short run cannot be expected to reach everything.
    if queries >= 2000 {
        run.assert_coverage();
    }
}

#[tokio::test]
async fn sharded_tables_on_three_nodes_agree_with_postgresql() {
    let seed = setting("DIFFERENTIAL_SEED", 1);
    let mut run = Run::start(seed, Layout::Sharded, |_, sql| sql.to_owned()).await;
    run.compare(setting("DIFFERENTIAL_QUERIES", 1000)).await;
    run.assert_agreement();
}

#[tokio::test]
async fn distributed_queries_agree_with_postgresql() {
    for nodes in [3, 5] {
        let seed = setting("DIFFERENTIAL_SEED", nodes as u64);
        let mut run = Run::start(seed, Layout::Distributed(nodes), |_, sql| sql.to_owned()).await;
        run.compare(setting("DIFFERENTIAL_QUERIES", 200)).await;
        run.assert_agreement();
    }
}

#[tokio::test]
async fn it_catches_a_wrong_comparison_in_one_engine() {
    let mut run = Run::start(1, Layout::OneNode, |side, sql| match side {
        Side::Column if sql.starts_with("SELECT") => sql.replace(" <= ", " < "),
        _ => sql.to_owned(),
    })
    .await;
    let mismatch = run.first_mismatch(2000).await.expect("a mismatch");
    assert_eq!(mismatch.side, Side::Column, "{mismatch}");
    assert!(mismatch.sql.contains(" <= "), "{mismatch}");
}

#[tokio::test]
async fn it_catches_a_lost_commit() {
    let mut run = Run::start(1, Layout::OneNode, |side, sql| match (side, sql) {
        (Side::Row | Side::Column, "COMMIT") => "ROLLBACK".to_owned(),
        _ => sql.to_owned(),
    })
    .await;
    let mismatch = run
        .first_mismatch(2000)
        .await
        .expect("a mismatch")
        .to_string();
    assert!(run.script().contains("COMMIT"), "{mismatch}");
}
