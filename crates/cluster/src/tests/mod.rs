//! Clusters of masters and shard hosts within the process, without the layers above.

mod membership;
mod placement;
mod recovery;
mod timestamps;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use albireo_columnar::ColumnSettings;
use albireo_raft::LogSettings;
use albireo_rpc::Network;
use albireo_shard::host::{HostSettings, ShardHost};
use albireo_storage::{Clock, StoreSettings, SystemClock, VolatileDisk};
use albireo_types::{DataspaceId, MemoryBudget, NodeId, Result};
use tempfile::TempDir;

use crate::{ClusterSettings, DataspaceSpec, Master, Member, PlacementSettings, ShardInfo};

const KEY: &str = "a key for tests";
const MEMORY: usize = 256 << 20;

/// Generous, for a busy machine.
const DEADLINE: Duration = Duration::from_secs(60);

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// The system's clock, and an offset in seconds.
#[derive(Default)]
struct SkewedClock(AtomicI64);

impl Clock for SkewedClock {
    fn now_nanos(&self) -> u64 {
        let offset = self.0.load(Ordering::Relaxed) * 1_000_000_000;
        SystemClock.now_nanos().saturating_add_signed(offset)
    }
}

struct Running {
    master: Master,
    host: ShardHost,
    disk: VolatileDisk,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.master.network().stop();
    }
}

async fn run(settings: ClusterSettings) -> Result<Running> {
    let (network, disk) = (settings.network.clone(), VolatileDisk::default());
    let shared_disk = Arc::new(disk.clone());
    let member = Member::establish(ClusterSettings {
        disk: shared_disk.clone(),
        ..settings
    })
    .await?;
    let host_settings = HostSettings {
        disks: member.stores().to_vec(),
        disk: shared_disk,
        memory: MemoryBudget::new(MEMORY),
        // Small, so that the master's log is purged and its state goes by snapshot.
        log: LogSettings {
            segment_bytes: 16 << 10,
            checkpoint_bytes: 16 << 10,
            ..LogSettings::default()
        },
        store: StoreSettings::for_memory(MEMORY),
        columns: ColumnSettings::for_memory(MEMORY),
    };
    let host = ShardHost::open(host_settings, &network, member.timestamps()).await?;
    let master = Master::start(member, host.clone()).await?;
    Ok(Running { master, host, disk })
}

/// Nodes go by their ids, from 1. Each start is at a new address.
struct Cluster {
    nodes: Vec<Option<Running>>,
    placement: PlacementSettings,
    disks_each: usize,
    clocks: [Arc<SkewedClock>; 5],
    directory: TempDir,
}

impl Cluster {
    fn empty() -> Cluster {
        Cluster {
            nodes: Vec::new(),
            placement: PlacementSettings::default(),
            disks_each: 1,
            clocks: Default::default(),
            directory: tempfile::tempdir().unwrap(),
        }
    }

    async fn of(nodes: usize) -> Cluster {
        Cluster::empty().grown_to(nodes).await
    }

    async fn grown_to(mut self, nodes: usize) -> Cluster {
        while self.nodes.len() < nodes {
            self.add().await;
        }
        self.until_replicated(nodes.min(3)).await;
        self
    }

    fn skew_clocks(&self, nodes: impl IntoIterator<Item = u64>, seconds: i64) {
        for node in nodes {
            self.clocks[node as usize - 1]
                .0
                .store(seconds, Ordering::Relaxed);
        }
    }

    /// Until the timestamps are within ten seconds of the node's clock, or beyond it.
    async fn until_timestamps_follow(&self, node: u64) {
        eventually("timestamps follow the clock", async || {
            let now = self.clocks[node as usize - 1].now_nanos();
            self.master(node).timestamp().await.unwrap().0 > now - 10_000_000_000
        })
        .await;
    }

    fn directories(&self, node: u64) -> Vec<PathBuf> {
        let path = |disk| self.directory.path().join(format!("{node}-{disk}"));
        (0..self.disks_each).map(path).collect()
    }

    fn settings(&self, node: u64) -> ClusterSettings {
        let network = Network::on_loopback(KEY).unwrap();
        let running = self.nodes.iter().flatten();
        ClusterSettings {
            directories: self.directories(node),
            disk: Arc::new(VolatileDisk::default()),
            clock: self.clocks[node as usize - 1].clone(),
            peer_address: network.address().to_string(),
            network,
            join: running
                .map(|node| node.master.network().address().to_string())
                .collect(),
            zone: None,
            replicas: 3,
            placement: self.placement,
        }
    }

    async fn add(&mut self) -> u64 {
        self.nodes.push(None);
        let node = self.nodes.len() as u64;
        self.start(node).await;
        self.master(node).wait_until_available().await;
        node
    }

    async fn start(&mut self, node: u64) {
        self.try_start(node).await.unwrap();
    }

    async fn try_start(&mut self, node: u64) -> Result<()> {
        let deadline = Instant::now() + DEADLINE;
        loop {
            match run(self.settings(node)).await {
                // The last run's threads let go of the stores a moment after it is dropped.
                Err(error) if is_locked(&error) && Instant::now() < deadline => {}
                running => {
                    self.nodes[node as usize - 1] = Some(running?);
                    return Ok(());
                }
            }
        }
    }

    /// As a power cut would.
    async fn crash(&mut self, node: u64) {
        let running = self.nodes[node as usize - 1].take().unwrap();
        running.master.network().stop();
        running.disk.cut_power().unwrap();
        running.host.abandon().await;
    }

    fn node(&self, node: u64) -> &Running {
        self.nodes[node as usize - 1].as_ref().unwrap()
    }

    fn master(&self, node: u64) -> &Master {
        &self.node(node).master
    }

    fn any(&self) -> &Master {
        &self.nodes.iter().flatten().next_back().unwrap().master
    }

    async fn leader(&self) -> u64 {
        let nodes = self.any().nodes().await.unwrap();
        nodes.iter().find(|node| node.leads_master).unwrap().id.0
    }

    async fn master_voters(&self) -> Vec<u64> {
        let nodes = self.any().nodes().await.unwrap_or_default();
        let voters = nodes.iter().filter(|node| node.is_master);
        voters.map(|node| node.id.0).collect()
    }

    async fn shards(&self, dataspace: DataspaceId) -> Vec<ShardInfo> {
        let mut shards = self.any().shards().await.unwrap();
        shards.retain(|shard| shard.bounds.dataspace == dataspace);
        shards
    }

    async fn create(&self, shards: u8) -> DataspaceId {
        let spec = DataspaceSpec {
            split_points: (1..shards).map(|point| vec![point]).collect(),
            ..DataspaceSpec::default()
        };
        self.any().create_dataspace(spec).await.unwrap()
    }

    /// Until every shard has a leader and `count` replicas, all on running nodes, and no node has any other.
    async fn until_replicated(&self, count: usize) {
        let running = || self.nodes.iter().flatten();
        let is_running = |id: &NodeId| running().any(|node| node.master.node_id() == *id);
        eventually("every shard has its replicas", async || {
            let Ok(shards) = self.any().shards().await else {
                return false;
            };
            let held: usize = running().map(|node| node.host.shards().len()).sum();
            held == shards.len() * count
                && shards.iter().all(|shard| {
                    shard.leader.is_some()
                        && shard.replicas.len() == count
                        && shard.replicas.iter().all(is_running)
                })
        })
        .await;
    }
}

fn is_locked(error: &albireo_types::Error) -> bool {
    error.message.to_lowercase().contains("lock")
}
