//! Nodes of one store each, which tests crash, restart and cut off.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_rpc::{FaultPlan, Identity, Network};
use albireo_storage::{Disk, SystemDisk};
use albireo_types::{NodeId, Result, StoreId};
use bytes::Bytes;
use futures::future::join_all;
use tempfile::TempDir;
use tokio::time::sleep;

use super::recorder::Recorder;
use super::slow_disk::SlowDisk;
use crate::{Group, GroupId, LogSettings, RaftHost, RaftTransport, Start};

pub const TINY: LogSettings = LogSettings {
    segment_bytes: 4 << 10,
    checkpoint_bytes: 16 << 10,
    retained_bytes: 32 << 10,
};

pub fn store(node: usize) -> StoreId {
    StoreId::new(NodeId(node as u64 + 1), 0)
}

pub fn stores(nodes: &[usize]) -> Vec<StoreId> {
    nodes.iter().map(|&node| store(node)).collect()
}

pub fn command(number: usize, size: usize) -> Bytes {
    format!("{number:0size$}").into()
}

/// Waits for as long as a starved machine may need.
pub async fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(40);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "never happened: {what}");
        sleep(Duration::from_millis(5)).await;
    }
}

pub async fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(())).await;
}

pub struct Running {
    pub network: Network,
    pub transport: RaftTransport,
    pub disk: SlowDisk,
    pub host: RaftHost,
    pub groups: BTreeMap<u64, Group>,
}

pub struct Node {
    pub directory: TempDir,
    pub machines: BTreeMap<u64, Recorder>,
    pub running: Option<Running>,
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    settings: LogSettings,
}

impl Cluster {
    pub async fn new(count: usize, settings: LogSettings) -> Cluster {
        let node = |_| Node {
            directory: tempfile::tempdir().unwrap(),
            machines: BTreeMap::new(),
            running: None,
        };
        let mut cluster = Cluster {
            nodes: (0..count).map(node).collect(),
            settings,
        };
        for node in 0..count {
            cluster.start(node).await;
        }
        cluster
    }

    /// Three nodes with group 1, which node 0 leads.
    pub async fn of_three(settings: LogSettings) -> Cluster {
        let mut cluster = Cluster::new(3, settings).await;
        cluster.found(&[1], &[0, 1, 2]).await;
        cluster.move_leader(1, 0).await;
        cluster
    }

    /// Starts a node and opens the replicas that it had.
    pub async fn start(&mut self, node: usize) {
        self.start_empty(node);
        let ids = self.host(node).logged_groups().into_iter().map(|id| id.0);
        self.open(node, &ids.collect::<Vec<_>>(), Start::Existing)
            .await
            .unwrap();
    }

    pub fn start_empty(&mut self, node: usize) {
        let network = Network::on_loopback("key").unwrap();
        network.identify(Identity {
            cluster: 1,
            node: store(node).node(),
        });
        for (other, running) in self.running() {
            network.set_address(store(other).node(), &running.network.address().to_string());
            running
                .network
                .set_address(store(node).node(), &network.address().to_string());
        }
        let (transport, disk) = (RaftTransport::new(&network), SlowDisk::default());
        let Node {
            directory,
            machines,
            running,
        } = &mut self.nodes[node];
        let host = RaftHost::open(
            store(node),
            &transport,
            Arc::new(disk.clone()),
            directory.path(),
            self.settings,
        );
        machines
            .values_mut()
            .for_each(|machine| *machine = machine.restarted());
        *running = Some(Running {
            network,
            transport,
            disk,
            host: host.unwrap(),
            groups: BTreeMap::new(),
        });
    }

    pub async fn open(&mut self, node: usize, ids: &[u64], start: Start) -> Result<()> {
        let Node {
            machines, running, ..
        } = &mut self.nodes[node];
        let Running { host, groups, .. } = running.as_mut().unwrap();
        let opening = ids.iter().map(|&id| {
            let machine = machines.entry(id).or_default().clone();
            host.open_group(GroupId(id), start.clone(), Arc::new(machine))
        });
        for (&id, group) in ids.iter().zip(join_all(opening).await) {
            groups.insert(id, group?);
        }
        Ok(())
    }

    pub async fn found(&mut self, ids: &[u64], nodes: &[usize]) {
        let start = Start::Founding {
            voters: stores(nodes),
            learners: Vec::new(),
            first_leader: store(nodes[0]),
        };
        for &node in nodes.iter().rev() {
            self.open(node, ids, start.clone()).await.unwrap();
        }
    }

    /// Tells nobody, and loses what was not synced.
    pub fn crash(&mut self, node: usize) {
        let running = self.nodes[node].running.take().unwrap();
        running.network.stop();
        // It fails only if the test has cut the power already.
        let _ = running.disk.volatile.cut_power();
    }

    pub async fn shut_down(&mut self, node: usize) -> Result<()> {
        self.nodes[node]
            .running
            .take()
            .unwrap()
            .host
            .shutdown()
            .await
    }

    pub fn running(&self) -> impl Iterator<Item = (usize, &Running)> {
        let nodes = self.nodes.iter().enumerate();
        nodes.filter_map(|(number, node)| Some((number, node.running.as_ref()?)))
    }

    pub fn node(&self, node: usize) -> &Running {
        self.nodes[node].running.as_ref().unwrap()
    }

    pub fn host(&self, node: usize) -> &RaftHost {
        &self.node(node).host
    }

    pub fn group(&self, node: usize, id: u64) -> Group {
        self.node(node).groups[&id].clone()
    }

    pub fn machine(&self, node: usize, id: u64) -> &Recorder {
        &self.nodes[node].machines[&id]
    }

    pub fn elections(&self) -> u64 {
        self.running()
            .map(|(_, node)| node.host.counters().elections)
            .sum()
    }

    pub fn segment_count(&self, node: usize) -> usize {
        let paths = SystemDisk.list(self.nodes[node].directory.path()).unwrap();
        paths
            .iter()
            .filter(|path| path.extension().is_some_and(|end| end == "log"))
            .count()
    }

    /// The node and term of the newest leader that serves.
    pub fn serving(&self, id: u64) -> Option<(usize, u64)> {
        let serving = self.running().filter_map(|(number, node)| {
            let leadership = node.groups.get(&id)?.current_leadership();
            leadership.is_serving.then_some((number, leadership.term))
        });
        serving.max_by_key(|&(_, term)| term)
    }

    pub async fn leader(&self, id: u64) -> (usize, u64) {
        eventually("a leader", || self.serving(id)).await
    }

    pub async fn leader_after(&self, id: u64, old_term: u64) -> (usize, u64) {
        eventually("a new leader", || {
            self.serving(id).filter(|&(_, term)| term > old_term)
        })
        .await
    }

    pub async fn move_leader(&self, id: u64, to: usize) {
        for _ in 0..20 {
            let (leader, _) = self.leader(id).await;
            if self
                .group(leader, id)
                .transfer_leader(store(to))
                .await
                .is_ok()
            {
                return;
            }
        }
        panic!("node {to} never took over");
    }

    /// Commits commands numbered from the count so far, one after the other.
    pub async fn write(&self, id: u64, count: usize, size: usize) {
        let (leader, term) = self.leader(id).await;
        for _ in 0..count {
            let next = command(self.machine(leader, id).count(), size);
            self.group(leader, id).propose(term, next).await.unwrap();
        }
    }

    /// Waits until these nodes have applied exactly `count` commands, numbered in order.
    pub async fn expect(&self, id: u64, nodes: &[usize], count: usize) {
        for &node in nodes {
            let machine = self.machine(node, id);
            wait_until("all commands applied", || machine.count() >= count).await;
            let number = |bytes: &Bytes| str::from_utf8(bytes).unwrap().parse::<usize>().unwrap();
            assert!(
                machine.commands().iter().map(number).eq(0..count),
                "node {node}"
            );
        }
    }

    /// Drops the requests of `from` to these nodes.
    pub fn block(&self, from: usize, to: &[usize]) {
        let blocked = to.iter().map(|&node| store(node).node()).collect();
        self.node(from).network.faults().set(FaultPlan {
            blocked,
            ..FaultPlan::default()
        });
    }

    pub fn isolate(&self, node: usize) {
        let others: Vec<usize> = self
            .running()
            .map(|(other, _)| other)
            .filter(|&other| other != node)
            .collect();
        self.block(node, &others);
        others.iter().for_each(|&other| self.block(other, &[node]));
    }

    pub fn heal(&self) {
        self.running()
            .for_each(|(_, node)| node.network.faults().heal());
    }
}
