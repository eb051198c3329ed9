//! Crashes a node between every two steps of commit, split, merge and move.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rand::seq::{IndexedMutRandom, SliceRandom};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_postgres::Config;
use tokio_postgres::error::SqlState;

use super::nemesis::heal;
use super::{FLAGS, Trial};
use crate::support::{Cluster, PATIENCE, connect, files_under, number_setting};

/// Read from the source, so that none can be forgotten here.
fn failpoints() -> Vec<String> {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut names = BTreeSet::new();
    for path in files_under(crates, "rs") {
        let source = fs::read_to_string(path).unwrap();
        let calls = source.split(concat!("failpoint::", "pass(\"")).skip(1);
        names.extend(
            calls
                .filter_map(|call| call.split('"').next())
                .map(str::to_owned),
        );
    }
    assert!(names.len() > 10, "{names:?}");
    names.into_iter().collect()
}

/// Takes the paths that small transactions do not: bulk loads, and the making and dropping of dataspaces.
async fn keep_loading(nodes: Vec<Config>) {
    let statements = [
        "CREATE TABLE loaded (id int) WITH (shard_by = 'hash(id)', shards = 2, dataspace = 'exclusive')",
        "INSERT INTO loaded SELECT generate_series(1, 70000)",
        "SELECT 1 / (count(*) % 70000 = 0)::int FROM loaded",
        "DROP TABLE loaded",
    ];
    for node in nodes.iter().cycle() {
        let load = async {
            let client = connect(node).await.ok()?;
            for statement in statements {
                let error = client.batch_execute(statement).await.err();
                let state = error.as_ref().and_then(|error| error.code());
                assert_ne!(
                    state,
                    Some(&SqlState::DIVISION_BY_ZERO),
                    "part of a load is visible"
                );
            }
            Some(())
        };
        timeout(Duration::from_secs(30), load).await.ok();
        sleep(Duration::from_secs(1)).await;
    }
}

/// Returns once a node has crashed there. Any may be the one, and sometimes all are.
async fn crash_at(trial: &mut Trial, name: &str) {
    let (crash, deadline) = (
        format!("crashing at failpoint {name}\n"),
        Instant::now() + PATIENCE * 2,
    );
    loop {
        for node in &trial.cluster.nodes {
            node.http("POST", "/faults", &json!({"crash_at": name}).to_string())
                .ok();
        }
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(5) {
            if !trial.cluster.nodes.iter_mut().all(|node| node.is_running()) {
                let has_crashed = trial
                    .cluster
                    .nodes
                    .iter()
                    .any(|node| node.log().contains(&crash));
                return assert!(has_crashed, "a node ended, and not at {name}");
            }
            sleep(Duration::from_millis(5)).await;
        }
        assert!(Instant::now() < deadline, "no node passes {name}");
        // Some steps are taken only to clean up after a failure.
        let victim = trial.cluster.nodes.choose_mut(&mut trial.random).unwrap();
        victim.kill();
        sleep(Duration::from_secs(2)).await;
        victim.spawn();
    }
}

/// `FAULTS_FAILPOINTS` says how many are tried, and `FAULTS_ONLY` how their names start.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_crash_at_any_step_loses_nothing() {
    let mut trial = Trial::start(Cluster::start_with(4, &FLAGS).await, None).await;
    trial.keep_steering(Duration::from_millis(10));
    let nodes = trial
        .cluster
        .nodes
        .iter()
        .map(|node| node.config())
        .collect();
    trial.background.spawn(keep_loading(nodes));
    let mut names = failpoints();
    let prefix = std::env::var("FAULTS_ONLY").unwrap_or_default();
    names.retain(|name| name.starts_with(&prefix));
    names.shuffle(&mut trial.random);
    names.truncate(number_setting("FAULTS_FAILPOINTS", 8) as usize);
    for name in names {
        eprintln!("crashing at {name}");
        crash_at(&mut trial, &name).await;
        heal(&mut trial.cluster);
        trial.workload.progress(10).await;
    }
    trial.finish().await;
}
