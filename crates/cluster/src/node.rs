//! What all parts of this crate share on one node, and how they reach the master's leader.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use albireo_rpc::{CallError, Network};
use albireo_types::{CommitTs, Error, NodeId, Result, SqlState};
use arc_swap::ArcSwapOption;
use tokio::runtime::Handle;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, timeout};

use crate::group::News;
use crate::leader::Leader;
use crate::membership::{AddressBook, NodeIdentity};
use crate::messages::{ForLeader, NotLeader};
use crate::settings::ClusterSettings;
use crate::timestamps::{Batcher, OpenSnapshots};
use crate::view::View;

/// How long a request looks for a leader.
const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A peer that has been silent for this long counts as down.
pub(crate) const DOWN_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Node {
    pub settings: ClusterSettings,
    pub identity: NodeIdentity,
    /// For work that may take a while. The network's thread does only what is quick.
    pub runtime: Handle,
    pub addresses: AddressBook,
    pub view: View,
    pub snapshots: Arc<OpenSnapshots>,
    pub batcher: Batcher,
    /// Set while this node leads the master.
    pub leading: ArcSwapOption<Leader>,
    pub failure: SetOnce<Error>,
    pub stopped: SetOnce<()>,
    /// Signalled when a leader makes itself known.
    pub leader_found: Notify,
    /// The node that is thought to lead the master, or 0.
    leader: AtomicU64,
    horizon: AtomicU64,
}

pub(crate) fn stopping() -> Error {
    Error::new(SqlState::ADMIN_SHUTDOWN, "the node is shutting down")
}

impl Node {
    pub fn new(settings: ClusterSettings, identity: NodeIdentity, addresses: AddressBook) -> Node {
        Node {
            settings,
            identity,
            runtime: Handle::current(),
            addresses,
            view: View::default(),
            snapshots: Arc::default(),
            batcher: Batcher::default(),
            leading: ArcSwapOption::empty(),
            failure: SetOnce::new(),
            stopped: SetOnce::new(),
            leader_found: Notify::new(),
            leader: AtomicU64::new(0),
            horizon: AtomicU64::new(0),
        }
    }

    pub fn id(&self) -> NodeId {
        self.identity.node
    }

    pub fn network(&self) -> &Network {
        &self.settings.network
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.network().silence(node) < DOWN_AFTER
    }

    pub fn members(&self) -> Vec<NodeId> {
        self.view.roster.load().nodes.keys().copied().collect()
    }

    pub fn leader(&self) -> Option<NodeId> {
        Some(NodeId(self.leader.load(Ordering::Relaxed))).filter(|node| node.0 != 0)
    }

    pub fn set_leader(&self, leader: Option<NodeId>) {
        let leader = leader.unwrap_or_default();
        self.leader.store(leader.0, Ordering::Relaxed);
    }

    pub fn announce_leader(&self, leader: NodeId) {
        self.set_leader(Some(leader));
        self.leader_found.notify_waiters();
    }

    /// Returns the horizon, which is `horizon` unless it was already later.
    pub fn advance_horizon(&self, horizon: CommitTs) -> CommitTs {
        CommitTs(self.horizon.fetch_max(horizon.0, Ordering::AcqRel)).max(horizon)
    }

    pub fn take_in(&self, news: News) {
        if self.view.take_in(news) {
            self.follow_roster();
        }
    }

    /// Makes the network agree with the view's roster.
    pub fn follow_roster(&self) {
        let roster = self.view.roster.load();
        for (&node, record) in &roster.nodes {
            self.addresses.learn(self.network(), node, &record.address);
        }
        for node in roster.removed() {
            self.addresses.forget(node);
            self.network().ban(node);
        }
    }

    /// Has the master's leader answer `request`, whichever node that is or becomes.
    pub async fn ask<R: ForLeader>(&self, request: &R) -> Result<R::Answer> {
        let mut deadline = None;
        let mut pause = FIRST_PAUSE;
        loop {
            let found = self.leader_found.notified();
            if self.stopped.initialized() {
                return Err(stopping());
            }
            if let Some(failure) = self.failure.get() {
                return Err(failure.clone());
            }
            let sent = Instant::now();
            if let Some(answer) = self.ask_once(request).await? {
                return Ok(answer);
            }
            // The time that a leader spent on a long request before it fell does not count.
            if sent.elapsed() > PATIENCE / 2 {
                deadline = None;
            }
            if Instant::now() > *deadline.get_or_insert_with(|| Instant::now() + PATIENCE) {
                return Err(no_leader());
            }
            let _ = timeout(pause, found).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Tries the likeliest node, and notes whom to try next if that does not lead.
    pub async fn ask_once<R: ForLeader>(&self, request: &R) -> Result<Option<R::Answer>> {
        let asked = self.leader().unwrap_or(self.id());
        let hint = match self.network().call(asked, request).await {
            Ok(Ok(answer)) => {
                self.set_leader(Some(asked));
                return Ok(Some(answer));
            }
            Err(CallError::Failed(error)) => return Err(error),
            Ok(Err(NotLeader(hint))) => hint,
            Err(CallError::NotSent(_) | CallError::Unanswered(_)) => None,
        };
        if self.leader().is_none_or(|leader| leader == asked) {
            let hint = hint.filter(|&hint| hint != asked && self.is_live(hint));
            self.set_leader(hint.or_else(|| self.live_node_after(asked)));
        }
        Ok(None)
    }

    fn live_node_after(&self, node: NodeId) -> Option<NodeId> {
        let mut live = self.addresses.nodes();
        live.retain(|&other| self.is_live(other));
        let after = live.iter().find(|&&other| other > node);
        after.or(live.first()).copied()
    }
}

fn no_leader() -> Error {
    Error::new(SqlState::SERIALIZATION_FAILURE, "the master has no leader")
        .with_detail("This node cannot reach a majority of the master's replicas.")
        .with_hint(
            "Start the nodes that are down. If they are lost for good, see \"albireo recover\".",
        )
}
