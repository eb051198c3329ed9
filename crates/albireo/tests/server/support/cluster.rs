//! Several nodes that make one database.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio_postgres::Client;

use super::{Node, until};

const CLUSTER_KEY: &str = "test cluster key";

/// Its nodes keep their addresses over a restart. Dropping it kills them.
pub struct Cluster {
    pub nodes: Vec<Node>,
    flags: Vec<String>,
    peer_addresses: Vec<String>,
}

impl Cluster {
    /// Returns once every shard has its replicas.
    pub async fn start(count: usize) -> Cluster {
        Cluster::start_with(count, &[]).await
    }

    pub async fn start_with(count: usize, flags: &[&str]) -> Cluster {
        let mut cluster = Cluster::prepare(flags);
        for _ in 0..count {
            cluster.add_node();
        }
        cluster.wait_for_replicas().await;
        cluster
    }

    /// A cluster with no nodes yet, each of which will get `flags`.
    pub fn prepare(flags: &[&str]) -> Cluster {
        Cluster {
            nodes: Vec::new(),
            flags: flags.iter().map(|&flag| flag.to_owned()).collect(),
            peer_addresses: Vec::new(),
        }
    }

    pub fn add_node(&mut self) -> &mut Node {
        let node = self.prepare_node();
        node.restart();
        node
    }

    /// Adds a node that has not run yet. The first founds the cluster, and the others join all before them.
    pub fn prepare_node(&mut self) -> &mut Node {
        let mut node = Node::prepare();
        let [sql, peer, http] = [(); 3].map(|()| format!("127.0.0.1:{}", lasting_port()));
        let command = node.command().args(&self.flags);
        command.env("ALBIREO_CLUSTER_KEY", CLUSTER_KEY);
        command.env("ALBIREO_MEMORY", "1GiB");
        command.env("ALBIREO_LISTEN", sql);
        command.env("ALBIREO_HTTP_LISTEN", http);
        command.env("ALBIREO_PEER_LISTEN", &peer);
        if !self.peer_addresses.is_empty() {
            command.env("ALBIREO_JOIN", self.peer_addresses.join(","));
        }
        self.peer_addresses.push(peer);
        self.nodes.push_mut(node)
    }

    /// Starts all that do not run, together, since one alone may wait for a majority.
    pub fn start_stopped_nodes(&mut self) {
        for node in &mut self.nodes {
            if !node.is_running() {
                node.spawn();
            }
        }
        for node in &mut self.nodes {
            node.wait_until_ready()
                .unwrap_or_else(|log| panic!("a node did not start: {log}"));
        }
    }

    /// Waits until the loss of any one node can be borne, if there are nodes enough for that.
    pub async fn wait_for_replicas(&self) {
        if self.nodes.len() >= 3 {
            let condition = "SELECT min(cardinality(replicas)) >= 3 FROM albireo.shards";
            until(&self.connect(0).await, condition).await;
        }
    }

    pub async fn connect(&self, node: usize) -> Client {
        self.nodes[node].connect().await
    }
}

/// A free port below those that the kernel hands out, so that no client takes it while its node is down.
fn lasting_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    loop {
        let offset = std::process::id()
            .wrapping_mul(1009)
            .wrapping_add(TRIED.fetch_add(1, Ordering::Relaxed));
        let port = 10_000 + (offset % 10_000) as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}
