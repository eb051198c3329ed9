//! The master's services, as a node calls them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use albireo_rpc::Network;
use albireo_shard::host::{Descriptor, ShardHost};
use albireo_types::{CommitTs, DataspaceId, Error, NodeId, Result, ShardId, SqlState, StoreId};
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::task::JoinSet;

use crate::dataspace::{DataspaceInfo, DataspaceSpec};
use crate::group::Replicas;
use crate::info::{NodeInfo, ShardInfo};
use crate::leader::{no_such_node, no_such_shard};
use crate::membership::{self, FOUNDER, Member};
use crate::messages::{
    AddMasterReplica, AdvanceHorizon, Announcement, CreateDataspace, DrainNode, DropDataspace,
    FetchNews, FindMiddle, ListNodes, ListShards, MergeShards, MoveShard, RemoveMasterReplica,
    ReportFloor, SplitShard,
};
use crate::node::{Node, stopping};
use crate::routes::{Route, RouteTable};
use crate::timestamps::Snapshot;
use crate::{heartbeat, leader};

/// How long a node that has just drained itself goes on, so that its client hears of it.
const FAREWELL: Duration = Duration::from_millis(500);

/// Every node's handle to the master. Clones share it.
#[derive(Clone)]
pub struct Master(Arc<Services>);

struct Services {
    node: Arc<Node>,
    replicas: Arc<Replicas>,
    /// Set once the master has had this node's report.
    is_heard: Arc<SetOnce<()>>,
    remembers_failure: Arc<SetOnce<()>>,
    tasks: Mutex<JoinSet<()>>,
    /// How many requests for news have been sent, and which of them was last answered.
    refreshes_begun: AtomicU64,
    last_refresh: tokio::sync::Mutex<u64>,
}

impl Master {
    /// Opens this node's replica of the master, if it has one, and waits for no other node.
    pub async fn start(member: Member, host: ShardHost) -> Result<Master> {
        let Member(node) = member;
        leader::serve(&node);
        let replicas = Arc::new(Replicas::open(node.clone(), host.clone()).await?);
        for replica in replicas.all() {
            let state = replica.machine.state();
            if !state.roster.nodes.is_empty() {
                node.take_in(state.news_since(None));
            }
        }
        serve_master(&node, &replicas);

        let is_heard = Arc::<SetOnce<()>>::default();
        let remembers_failure = Arc::<SetOnce<()>>::default();
        let mut tasks = JoinSet::new();
        let (own_replicas, heard) = (replicas.clone(), is_heard.clone());
        tasks.spawn(heartbeat::beat(node.clone(), host, own_replicas, heard));
        tasks.spawn(membership::keep_in_touch(node.clone()));
        let (keeping, kept) = (
            membership::keep_memory(node.clone()),
            remembers_failure.clone(),
        );
        tasks.spawn(async move {
            keeping.await;
            let _ = kept.set(());
        });
        Ok(Master(Arc::new(Services {
            node,
            replicas,
            is_heard,
            remembers_failure,
            tasks: Mutex::new(tasks),
            refreshes_begun: AtomicU64::new(0),
            last_refresh: tokio::sync::Mutex::new(0),
        })))
    }

    #[inline]
    fn node(&self) -> &Arc<Node> {
        &self.0.node
    }

    /// Returns once the master has a leader that knows this node, and this node has the routes.
    pub async fn wait_until_available(&self) {
        self.0.is_heard.wait().await;
    }

    /// Resolves if the cluster has removed this node, or refuses it.
    pub async fn failure(&self) -> Error {
        let failure = self.node().failure.wait().await.clone();
        self.0.remembers_failure.wait().await;
        tokio::time::sleep(FAREWELL).await;
        failure
    }

    /// Hands over the lead of the master, if this node has it, and ends the background work.
    pub async fn stop(&self) {
        if let Some(leader) = self.node().leading.load_full() {
            leader.hand_over().await;
        }
        self.0.close();
        let mut tasks = std::mem::take(&mut *self.0.tasks.lock());
        tasks.shutdown().await;
    }

    pub fn node_id(&self) -> NodeId {
        self.node().id()
    }

    /// Random, and chosen at founding.
    pub fn cluster_id(&self) -> u128 {
        self.node().identity.cluster
    }

    pub fn is_founder(&self) -> bool {
        self.node_id() == FOUNDER
    }

    pub fn network(&self) -> &Network {
        self.node().network()
    }

    /// Whether this node leads the master. For a moment, two may think so.
    pub fn is_leader(&self) -> bool {
        self.node().leading.load().is_some()
    }

    /// The node that is thought to lead the master.
    pub fn leader(&self) -> Option<NodeId> {
        self.node().leader()
    }

    /// A timestamp above every one that any node had before the call.
    pub async fn timestamp(&self) -> Result<CommitTs> {
        Ok(self.node().grant(false).await?.first)
    }

    /// A timestamp for a commit that changes the catalog. Later snapshots get a new catalog stamp.
    pub async fn catalog_timestamp(&self) -> Result<CommitTs> {
        Ok(self.node().grant(true).await?.first)
    }

    /// A snapshot, unless that needs a message or a write to the log.
    #[inline]
    pub fn try_snapshot(&self) -> Option<Snapshot> {
        let node = self.node();
        node.snapshots.open(|| node.try_grant(false))
    }

    /// A fresh timestamp that holds back the horizon.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let node = self.node();
        match self.try_snapshot() {
            Some(snapshot) => Ok(snapshot),
            None => node.snapshots.open_with(node.grant(false)).await,
        }
    }

    /// At or below every snapshot that is open or will be, on any node that is not long silent.
    /// It never goes back.
    pub fn horizon(&self) -> CommitTs {
        let leader = self.node().leading.load();
        let fresh = leader.as_ref().map(|leader| leader.horizon());
        self.node().advance_horizon(fresh.unwrap_or_default())
    }

    /// The horizon, after asking every node for its oldest snapshot.
    pub async fn refresh_horizon(&self) -> Result<CommitTs> {
        let horizon = self.node().ask(&AdvanceHorizon).await?;
        Ok(self.node().advance_horizon(horizon))
    }

    pub fn routes(&self) -> Arc<RouteTable> {
        self.node().view.routes.load_full()
    }

    /// Like [`Master::routes`], but threads share no counter.
    #[inline]
    pub fn with_routes<T>(&self, look: impl FnOnce(&RouteTable) -> T) -> T {
        look(&self.node().view.routes.load())
    }

    /// Takes in what a replica says of a shard, unless something newer is known. With no
    /// `replicas`, those of the route that it replaces are assumed.
    pub fn learn(&self, descriptor: &Descriptor, replicas: &[StoreId], leader: Option<StoreId>) {
        let (routes, bounds) = (self.routes(), &descriptor.bounds);
        let Some(old) = routes.locate(bounds.dataspace, &bounds.range.start) else {
            return;
        };
        if routes.is_news(descriptor, 0) {
            let replicas = match replicas {
                [] => old.replicas.clone(),
                replicas => replicas.to_vec(),
            };
            let route = Route::new(descriptor.clone(), replicas, Vec::new(), 0);
            route.set_leader(leader.unwrap_or(old.leader()));
            self.node().view.learn(route);
        }
    }

    /// Brings the routes, the dataspaces and the members up to the time of the call.
    pub async fn refresh(&self) -> Result<()> {
        let begun_before = self.0.refreshes_begun.load(Ordering::Acquire);
        let mut last_refresh = self.0.last_refresh.lock().await;
        if *last_refresh <= begun_before {
            let refresh = self.0.refreshes_begun.fetch_add(1, Ordering::AcqRel) + 1;
            let known_index = self.node().view.rest().known_index();
            let news = self.node().ask(&FetchNews { known_index }).await?;
            self.node().take_in(news);
            *last_refresh = refresh;
        }
        Ok(())
    }

    /// As last heard.
    pub fn dataspaces(&self) -> Vec<DataspaceInfo> {
        let known = self.node().view.rest().dataspaces;
        known.values().cloned().collect()
    }

    pub fn dataspace(&self, id: DataspaceId) -> Option<DataspaceInfo> {
        self.node().view.rest().dataspaces.get(&id).cloned()
    }

    /// As last heard.
    pub fn members(&self) -> Vec<NodeId> {
        self.node().members()
    }

    /// The members that answer this node, and itself.
    pub fn live_nodes(&self) -> Vec<NodeId> {
        let mut nodes = self.members();
        nodes.retain(|&node| self.is_live(node));
        nodes
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.node().is_live(node)
    }

    pub async fn nodes(&self) -> Result<Vec<NodeInfo>> {
        self.node().ask(&ListNodes).await
    }

    /// In the order of dataspaces and keys.
    pub async fn shards(&self) -> Result<Vec<ShardInfo>> {
        self.node().ask(&ListShards).await
    }

    /// Returns once the shards have leaders, and this node has their routes.
    pub async fn create_dataspace(&self, spec: DataspaceSpec) -> Result<DataspaceId> {
        let token = rand::random();
        let id = self.node().ask(&CreateDataspace { token, spec }).await?;
        self.refresh().await.map(|()| id)
    }

    /// Its replicas are removed in the background. A dataspace that is gone already is no error.
    pub async fn drop_dataspace(&self, id: DataspaceId) -> Result<()> {
        self.node().ask(&DropDataspace(id)).await?;
        self.refresh().await
    }

    /// Makes a shard begin at `key`, and returns it. It never merges by itself.
    pub async fn split_shard(&self, dataspace: DataspaceId, key: Vec<u8>) -> Result<ShardId> {
        let right = self.node().ask(&SplitShard { dataspace, key }).await?;
        self.refresh().await.map(|()| right)
    }

    /// Returns the new right half.
    pub async fn split_shard_in_half(&self, shard: ShardId) -> Result<ShardId> {
        let (dataspace, key) = self.node().ask(&FindMiddle(shard)).await?;
        self.split_shard(dataspace, key).await
    }

    /// Merges two neighbours, named in either order. The one with the lower keys remains.
    pub async fn merge_shards(&self, first: ShardId, second: ShardId) -> Result<()> {
        let (first, second) = (self.route(first).await?, self.route(second).await?);
        let (left, right) = match () {
            () if first.descriptor.precedes(&second.descriptor) => (first.id(), second.id()),
            () if second.descriptor.precedes(&first.descriptor) => (second.id(), first.id()),
            () => return Err(leader::not_neighbours(first.id(), second.id())),
        };
        self.node().ask(&MergeShards { left, right }).await?;
        self.refresh().await
    }

    /// Moves one replica to node `to`, from `from` or else from where it suits the cluster. If `to`
    /// has one already, and no `from` is given, that one takes the lead.
    pub async fn move_shard(&self, shard: ShardId, from: Option<NodeId>, to: NodeId) -> Result<()> {
        let route = self.route(shard).await?;
        let invalid = |message| Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        match from {
            Some(from) if route.voter_on(from).is_none() => {
                return invalid(format!("node {from} has no replica of shard {shard}"));
            }
            Some(_) if route.voter_on(to).is_some() => {
                return invalid(format!("node {to} already has a replica of shard {shard}"));
            }
            _ => {}
        }
        self.node().ask(&MoveShard { shard, from, to }).await?;
        self.refresh().await
    }

    /// Moves everything off a node, live or dead, and removes it for good. Its process then ends.
    pub async fn drain_node(&self, node: NodeId) -> Result<()> {
        self.refresh().await?;
        if !self.members().contains(&node) {
            return Err(no_such_node(node));
        }
        match self.node().ask(&DrainNode(node)).await {
            // The others may shut this node out before their answer reaches it.
            Err(error) if node == self.node_id() && membership::is_removal(&error) => Ok(()),
            Ok(()) if node == self.node_id() => {
                let _ = self.node().failure.set(membership::removed(node));
                Ok(())
            }
            Ok(()) => self.refresh().await,
            Err(error) => Err(error),
        }
    }

    /// A repeated request to the master cannot tell a mistake from its own success, so arguments
    /// are checked here, against fresh routes.
    async fn route(&self, shard: ShardId) -> Result<Arc<Route>> {
        self.refresh().await?;
        let route = self.routes().get(shard).cloned();
        route.ok_or_else(|| no_such_shard(shard))
    }
}

impl Services {
    fn close(&self) {
        let _ = self.node.stopped.set(());
        self.replicas.close();
    }
}

impl Drop for Services {
    fn drop(&mut self) {
        self.close();
    }
}

/// Answers what the master's leader asks of any node.
fn serve_master(node: &Arc<Node>, replicas: &Arc<Replicas>) {
    let network = node.network();
    let weak = Arc::downgrade(node);
    network.serve(move |leader, Announcement| {
        weak.upgrade().inspect(|node| node.announce_leader(leader));
        async { Ok(()) }
    });
    let snapshots = node.snapshots.clone();
    network.serve(move |_, ReportFloor { next }| {
        snapshots.advance(next);
        std::future::ready(Ok(snapshots.floor()))
    });

    // These run to their end even if the caller goes away.
    let (weak, runtime) = (Arc::downgrade(replicas), node.runtime.clone());
    network.serve(move |_, AddMasterReplica(store)| {
        let replicas = weak.upgrade().ok_or_else(stopping);
        let adding = runtime.spawn(async move { replicas?.add(store).await });
        async { adding.await.map_err(|_| stopping())? }
    });
    let (weak, runtime) = (Arc::downgrade(replicas), node.runtime.clone());
    network.serve(move |_, order: RemoveMasterReplica| {
        let replicas = weak.upgrade().ok_or_else(stopping);
        let (store, members_index) = (order.store, order.members_index);
        let removing = runtime.spawn(async move { replicas?.remove(store, members_index).await });
        async { removing.await.map_err(|_| stopping())? }
    });
}
