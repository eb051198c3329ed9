//! Crashes a node between every two steps of commit, split, merge and move.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rand::RngExt;
use rand::seq::{IndexedMutRandom, SliceRandom};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_postgres::Config;
use tokio_postgres::error::SqlState;

use super::nemesis::heal;
use super::{FLAGS, Trial};
use crate::support::{Cluster, PATIENCE, connect, files_under, number_setting};

/// Some steps are rare, so several are armed at a time.
const ARMED_AT_ONCE: usize = 12;

/// Read from the source, so that none can be forgotten here. Their names look like "split.after_pause".
fn failpoints() -> Vec<String> {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let is_name = |text: &&str| {
        [".before_", ".during_", ".after_"]
            .iter()
            .any(|word| text.contains(word))
            && text
                .chars()
                .all(|letter| letter.is_ascii_lowercase() || "._".contains(letter))
    };
    let mut names = BTreeSet::new();
    for path in files_under(crates, "rs") {
        let source = fs::read_to_string(path).unwrap();
        names.extend(source.split('"').filter(is_name).map(str::to_owned));
    }
    // The patterns above are no names, and no running node passes those of `albireo recover`.
    names.retain(|name| !name.starts_with('.') && !name.starts_with("recover."));
    assert!(names.len() > 40, "{names:?}");
    names.into_iter().collect()
}

/// Takes the paths that small transactions do not: bulk loads, and the making and dropping of dataspaces.
async fn keep_loading(nodes: Vec<Config>) {
    // A column copy of so many rows in the trial's tiny segments would take longer than a node lives.
    let statements = [
        "DROP TABLE IF EXISTS loaded",
        "CREATE TABLE loaded (id int) WITH (shard_by = 'hash(id)', shards = 2, dataspace = 'exclusive', storage = 'row')",
        "INSERT INTO loaded SELECT generate_series(1, 70000)",
        "SELECT 1 / (count(*) % 70000 = 0)::int FROM loaded",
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

/// Arms `names` on one node or on all, and returns once a node has crashed, or none has for a while.
async fn crash_at_any(trial: &mut Trial, names: &[String]) {
    let nodes = &mut trial.cluster.nodes;
    let only = trial.random.random_range(0..2 * nodes.len());
    for node in nodes.get(only..=only).unwrap_or(nodes) {
        for name in names {
            node.http("POST", "/faults", &json!({"crash_at": name}).to_string())
                .ok();
        }
    }
    let started = Instant::now();
    while nodes.iter_mut().all(|node| node.is_running()) {
        if started.elapsed() > Duration::from_secs(4) {
            // Some steps are taken only to clean up after a failure.
            nodes.choose_mut(&mut trial.random).unwrap().kill();
            return sleep(Duration::from_secs(2)).await;
        }
        sleep(Duration::from_millis(5)).await;
    }
    for node in nodes {
        assert!(node.is_running() || node.latest_log().contains("crashing at failpoint"));
    }
}

/// Goes on until nodes have crashed at `FAULTS_FAILPOINTS` different steps, or no new one is reached for minutes.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_crash_at_any_step_loses_nothing() {
    let mut trial = Trial::start(Cluster::start_with(4, &FLAGS).await, None).await;
    trial.keep_steering(Duration::from_millis(10));
    let nodes = trial.cluster.nodes.iter().map(|node| node.config());
    trial.background.spawn(keep_loading(nodes.collect()));
    let mut left = failpoints();
    let (total, wanted) = (left.len(), number_setting("FAULTS_FAILPOINTS", 10) as usize);
    let mut last_crash = Instant::now();
    while total - left.len() < wanted.min(total) && last_crash.elapsed() < PATIENCE {
        left.shuffle(&mut trial.random);
        crash_at_any(&mut trial, &left[..ARMED_AT_ONCE.min(left.len())]).await;
        heal(&mut trial.cluster);
        let logs: String = trial.cluster.nodes.iter().map(|node| node.log()).collect();
        for name in left.extract_if(.., |name| {
            logs.contains(&format!("crashing at failpoint {name}\n"))
        }) {
            eprintln!("crashed at {name}");
            last_crash = Instant::now();
        }
        trial.workload.progress(10).await;
    }
    eprintln!("{} of {total} steps were not reached: {left:?}", left.len());
    assert!(total - left.len() >= wanted.min(total * 3 / 4));
    trial.finish().await;
}
