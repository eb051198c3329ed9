//! Whole databases for tests: one node, or a cluster within the process. What goes wrong with them panics.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_rpc::Network;
use albireo_storage::VolatileDisk;
use albireo_types::{MemoryBudget, Result};
use tempfile::TempDir;

use crate::{Database, DatabaseSettings};

const CLUSTER_KEY: &str = "a key for tests";

/// Generous, for a busy machine.
const DEADLINE: Duration = Duration::from_secs(60);

/// The default settings, with little memory and a network of its own.
pub fn settings(directory: &Path) -> DatabaseSettings {
    let network =
        Network::on_loopback(CLUSTER_KEY).expect("the loopback interface has a free port");
    DatabaseSettings::new(
        vec![directory.to_owned()],
        network,
        MemoryBudget::new(512 << 20),
    )
}

/// A cluster of one, ready for transactions.
pub async fn open(directory: &Path) -> Result<Database> {
    let database = Database::open(settings(directory)).await?;
    database.master().wait_until_available().await;
    Ok(database)
}

/// Waits for something that must come to hold.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

struct Running {
    database: Database,
    disk: VolatileDisk,
}

/// Nodes that talk over the loopback interface, on disks that lose unsynced writes when a node crashes.
pub struct TestCluster {
    nodes: Vec<Option<Running>>,
    configure: Box<dyn Fn(&mut DatabaseSettings) + Send + Sync>,
    directory: TempDir,
}

impl TestCluster {
    pub async fn start(nodes: usize) -> TestCluster {
        TestCluster::start_with(nodes, |_| {}).await
    }

    /// `configure` runs before each start of a node. Returns once the default dataspace has all its replicas.
    pub async fn start_with(
        nodes: usize,
        configure: impl Fn(&mut DatabaseSettings) + Send + Sync + 'static,
    ) -> TestCluster {
        let mut cluster = TestCluster {
            nodes: Vec::new(),
            configure: Box::new(configure),
            directory: tempfile::tempdir().expect("a temporary directory"),
        };
        for _ in 0..nodes {
            cluster.add_node().await;
        }
        cluster.wait_for_replicas().await;
        cluster
    }

    /// Stopped ones included.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    fn running(&self, index: usize) -> &Running {
        self.nodes[index].as_ref().expect("the node is running")
    }

    /// A node cannot be restarted while a clone of this, or a transaction, is still kept.
    pub fn node(&self, index: usize) -> Database {
        self.running(index).database.clone()
    }

    pub fn running_nodes(&self) -> Vec<Database> {
        self.nodes
            .iter()
            .flatten()
            .map(|node| node.database.clone())
            .collect()
    }

    pub fn disk(&self, index: usize) -> &VolatileDisk {
        &self.running(index).disk
    }

    pub fn directory(&self, index: usize) -> PathBuf {
        self.directory.path().join(index.to_string())
    }

    /// Returns its index.
    pub async fn add_node(&mut self) -> usize {
        let index = self.nodes.len();
        self.nodes.push(None);
        std::fs::create_dir(self.directory(index)).expect("a new directory");
        self.restart(index).await;
        self.node(index).master().wait_until_available().await;
        index
    }

    /// Starts a node at a new address, after a crash if it was running. It does not wait for a majority.
    pub async fn restart(&mut self, index: usize) {
        self.crash(index).await;
        let deadline = Instant::now() + DEADLINE;
        loop {
            let disk = VolatileDisk::default();
            let mut settings = settings(&self.directory(index));
            settings.disk = Arc::new(disk.clone());
            settings.join = self
                .running_nodes()
                .iter()
                .map(|node| node.network().address().to_string())
                .collect();
            (self.configure)(&mut settings);
            let network = settings.network.clone();
            match Database::open(settings).await {
                Ok(database) => {
                    self.nodes[index] = Some(Running { database, disk });
                    return;
                }
                // The last run's threads let go of the stores a moment after it is dropped.
                Err(error)
                    if error.message.to_lowercase().contains("lock")
                        && Instant::now() < deadline =>
                {
                    network.stop()
                }
                Err(error) => panic!("could not start node {index}: {error}"),
            }
        }
    }

    /// Stops a node as a power cut would.
    pub async fn crash(&mut self, index: usize) {
        if let Some(Running { database, disk }) = self.nodes[index].take() {
            // A test may have cut it already.
            let _ = disk.cut_power();
            database.network().stop();
            database.stop_services().await;
            database.host().abandon().await;
        }
    }

    /// Stops a node cleanly.
    pub async fn stop(&mut self, index: usize) {
        if let Some(Running { database, .. }) = self.nodes[index].take() {
            database.close().await.expect("the node stops cleanly");
            database.network().stop();
        }
    }

    /// Waits until the master and every shard have a leader, and three voters if there are that many nodes.
    pub async fn wait_for_replicas(&self) {
        let nodes = self.running_nodes();
        let voters = if nodes.len() < 3 { 1 } else { 3 };
        let master = nodes[0].master();
        eventually("every shard has its replicas", async || {
            let (Ok(members), Ok(shards)) = (master.nodes().await, master.shards().await) else {
                return false;
            };
            members.iter().filter(|node| node.is_master).count() >= voters
                && !shards.is_empty()
                && shards
                    .iter()
                    .all(|shard| shard.leader.is_some() && shard.replicas.len() >= voters)
        })
        .await;
        for node in &nodes {
            node.master().refresh().await.expect("the master answers");
        }
    }

    pub async fn close(mut self) {
        for index in 0..self.size() {
            self.crash(index).await;
        }
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        for node in self.nodes.iter().flatten() {
            node.database.network().stop();
        }
    }
}
