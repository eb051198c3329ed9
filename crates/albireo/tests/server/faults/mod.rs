//! Breaks a cluster in many ways while clients work, and checks what they saw.
//!
//! `FAULTS_SEED` fixes the workload and the faults, but not the threads' schedule. `FAULTS_ROUNDS` lengthens the run.

mod disks;
mod failpoints;
mod history;
mod nemesis;
mod workload;

use std::collections::BTreeMap;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::support::{Cluster, connect, number_setting, rows};
use history::{Anomaly, Lists, Outcome};
use nemesis::Fault;
use workload::{PlantedBug, TABLES, Workload};

/// Tiny limits keep checkpoints, purges of the log, snapshots, seals and merges going on all the time.
const FLAGS: [&str; 6] = [
    "--test-faults",
    "true",
    "--checkpoint-size",
    "64KiB",
    "--segment-rows",
    "64",
];

/// A cluster under load.
struct Trial {
    cluster: Cluster,
    workload: Workload,
    background: JoinSet<()>,
    random: StdRng,
}

impl Trial {
    async fn start(cluster: Cluster, bug: Option<PlantedBug>) -> Trial {
        let seed = number_setting("FAULTS_SEED", 1);
        eprintln!("FAULTS_SEED={seed}");
        let workload = Workload::start(&cluster, seed, bug).await;
        workload.progress(20).await;
        Trial {
            cluster,
            workload,
            background: JoinSet::new(),
            random: StdRng::seed_from_u64(seed),
        }
    }

    /// Splits, merges and moves shards from now on. A call may fail for any reason, but must harm nothing.
    fn keep_steering(&mut self, pause: Duration) {
        let nodes: Vec<_> = self
            .cluster
            .nodes
            .iter()
            .map(|node| node.config())
            .collect();
        let mut random = StdRng::seed_from_u64(self.random.random());
        self.background.spawn(async move {
            loop {
                let node = nodes.choose(&mut random).unwrap();
                let steer = async { nemesis::steer(&connect(node).await?, &mut random).await };
                timeout(Duration::from_secs(10), steer).await.ok();
                sleep(pause).await;
            }
        });
    }

    /// Stops the clients, and judges their history by the rows that are left.
    async fn judge(mut self) -> (Cluster, BTreeMap<Anomaly, String>) {
        self.background.abort_all();
        while let Some(ended) = self.background.join_next().await {
            assert!(!ended.is_err_and(|error| error.is_panic()));
        }
        self.workload.progress(20).await;
        let history = self.workload.finish().await;
        let count = |outcome| {
            history
                .iter()
                .filter(|transaction| transaction.outcome == outcome)
                .count()
        };
        let counts = [Outcome::Committed, Outcome::Failed, Outcome::Unknown].map(count);
        eprintln!("committed, failed and unknown: {counts:?}");

        let client = self.cluster.connect(0).await;
        let mut lists = Lists::new();
        for table in TABLES {
            // Waits for the locks of commits whose clients gave up.
            rows(
                &client,
                &format!("ALTER TABLE {table} ADD COLUMN drained int"),
            )
            .await;
            lists.extend(workload::read(&client, table, "true").await.unwrap());
        }
        (self.cluster, history::check(&history, &lists))
    }

    async fn finish(self) -> Cluster {
        let (cluster, anomalies) = self.judge().await;
        assert!(anomalies.is_empty(), "{anomalies:#?}");
        let client = cluster.connect(0).await;
        for table in TABLES {
            assert_eq!(
                rows(
                    &client,
                    &format!("SELECT * FROM albireo.check_table('{table}')")
                )
                .await,
                [""; 0]
            );
        }
        for node in &cluster.nodes {
            assert!(!node.log().contains("panicked"));
        }
        cluster
    }
}

async fn inflict_every_fault(mut trial: Trial) {
    for _ in 0..number_setting("FAULTS_ROUNDS", 1) {
        let mut faults = Fault::ALL;
        faults.shuffle(&mut trial.random);
        for fault in faults {
            for node in &mut trial.cluster.nodes {
                assert!(node.is_running(), "node {} ended by itself", node.id());
            }
            fault.inflict(&mut trial.cluster, &mut trial.random).await;
            trial.workload.progress(10).await;
        }
    }
    trial.finish().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn three_nodes_survive_every_fault() {
    inflict_every_fault(Trial::start(Cluster::start_with(3, &FLAGS).await, None).await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn splits_merges_and_moves_survive_every_fault() {
    let mut trial = Trial::start(Cluster::start_with(4, &FLAGS).await, None).await;
    trial.keep_steering(Duration::from_millis(200));
    inflict_every_fault(trial).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn planted_bugs_are_caught() {
    for (bug, anomaly, commits) in [
        (PlantedBug::AcknowledgesEarly, Anomaly::LostWrite, 200),
        (PlantedBug::RetriesCommitted, Anomaly::DoubledWrite, 200),
        (PlantedBug::SkipsValidation, Anomaly::Cycle, 1000),
    ] {
        let trial = Trial::start(Cluster::start(1).await, Some(bug)).await;
        trial.workload.progress(commits).await;
        let (_, anomalies) = trial.judge().await;
        assert!(
            anomalies.contains_key(&anomaly),
            "{anomaly:?} is not in {anomalies:?}"
        );
    }
}
