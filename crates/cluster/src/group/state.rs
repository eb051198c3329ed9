//! The master's replicated state, and the changes to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_raft::FOUNDING_INDEX;
use albireo_shard::host::Descriptor;
use albireo_storage::Bounds;
use albireo_types::{CommitTs, DataspaceId, NodeId, ShardId, StoreId};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::dataspace::{DataspaceInfo, RoutingPrefix};
use crate::routes::{Route, RouteTable};
use crate::shared_map::SharedMap;

/// A node that has missed more changes than this is sent everything.
const JOURNAL_LENGTH: usize = 16 << 10;

/// Where a node listens. Of two addresses of one node, that of the later run is right.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    /// Rises each time that the node starts.
    pub run: u64,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub address: Address,
    pub zone: Option<String>,
    /// Those that work. A replica on any other store of this node is lost.
    pub stores: Vec<StoreId>,
    pub is_draining: bool,
    /// Chosen by the node, so that asking twice to join gives it one id.
    pub token: u128,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    /// A node up to this one that is not among `nodes` was removed, for good.
    pub last_node: NodeId,
}

impl Roster {
    pub fn was_removed(&self, node: NodeId) -> bool {
        node <= self.last_node && !self.nodes.contains_key(&node)
    }

    pub fn removed(&self) -> impl Iterator<Item = NodeId> {
        let all = (1..=self.last_node.0).map(NodeId);
        all.filter(|&node| self.was_removed(node))
    }

    pub fn node_with(&self, token: u128) -> Option<NodeId> {
        let found = self.nodes.iter().find(|(_, node)| node.token == token);
        found.map(|(id, _)| *id)
    }
}

/// How far ids and timestamps have been given out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Issued {
    pub last_dataspace: DataspaceId,
    pub last_shard: ShardId,
    /// Above every timestamp.
    pub timestamp_limit: u64,
}

impl Issued {
    pub fn max(self, other: Issued) -> Issued {
        Issued {
            last_dataspace: self.last_dataspace.max(other.last_dataspace),
            last_shard: self.last_shard.max(other.last_shard),
            timestamp_limit: self.timestamp_limit.max(other.timestamp_limit),
        }
    }
}

/// Logged as postcard, so new variants go at the end. Each may be applied twice without harm.
#[derive(Serialize, Deserialize)]
pub(crate) enum Change {
    RaiseTimestampLimit(u64),
    AddNode(NodeRecord),
    UpdateNode {
        node: NodeId,
        address: Address,
        zone: Option<String>,
        stores: Vec<StoreId>,
    },
    SetDraining(NodeId, bool),
    RemoveNode(NodeId),
    CreateDataspace {
        token: u128,
        info: DataspaceInfo,
        routes: Vec<Arc<Route>>,
    },
    DropDataspace(DataspaceId),
    ReserveShardId(ShardId),
    LearnRoutes(Vec<Arc<Route>>),
    /// Says whether a shard may be merged into the one before it without being asked.
    SetMergeable(ShardId, bool),
}

/// A clone takes constant time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct State {
    pub applied_index: u64,
    pub issued: Issued,
    pub roster: Arc<Roster>,
    pub dataspaces: SharedMap<DataspaceId, DataspaceInfo>,
    pub routes: RouteTable,
    /// The shards that began with an automatic split.
    pub mergeable: SharedMap<ShardId, ()>,
    /// The request that created each dataspace.
    tokens: SharedMap<DataspaceId, u128>,
    /// What changed at each index, for all those after `journal_start`.
    #[serde(skip)]
    journal: SharedMap<(u64, Subject), ()>,
    journal_start: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Subject {
    Roster,
    Dataspace(DataspaceId),
    Shard(ShardId),
}

/// What has changed in the master's state since some index.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct News {
    pub index: u64,
    pub issued: Issued,
    /// Whether all dataspaces and routes are here, changed or not.
    pub is_complete: bool,
    pub roster: Option<Arc<Roster>>,
    pub created: Vec<DataspaceInfo>,
    pub dropped: Vec<DataspaceId>,
    /// Those of the `created` dataspaces, in order.
    pub first_routes: Vec<Arc<Route>>,
    pub changed_routes: Vec<Arc<Route>>,
}

impl State {
    /// A cluster of one node, whose default dataspace is one shard on that node's first store.
    pub fn founding(founder: NodeRecord, replicas: u8) -> State {
        let descriptor = Descriptor {
            id: ShardId(1),
            bounds: Bounds::whole(DataspaceId::DEFAULT),
            epoch: 1,
            is_exclusive: false,
        };
        let voters = founder.stores[..1].to_vec();
        let route = Route::new(descriptor, voters, Vec::new(), FOUNDING_INDEX);
        let info = DataspaceInfo {
            id: DataspaceId::DEFAULT,
            created: CommitTs::MIN,
            is_exclusive: false,
            replicas,
            prefix: RoutingPrefix::WholeKey,
        };
        let mut state = State::default();
        state.apply(0, Change::AddNode(founder));
        state.add_dataspace(info, vec![Arc::new(route)]);
        state.restart_journal();
        state
    }

    /// For a state that was read from a file or a snapshot, which hold no journal.
    pub fn restart_journal(&mut self) {
        self.journal = SharedMap::default();
        self.journal_start = self.applied_index;
    }

    pub fn dataspace_with(&self, token: u128) -> Option<DataspaceId> {
        let found = self.tokens.iter().find(|(_, other)| *other == token);
        found.map(|(id, _)| *id)
    }

    pub fn apply(&mut self, index: u64, change: Change) {
        self.applied_index = index;
        match change {
            Change::RaiseTimestampLimit(limit) => {
                self.issued.timestamp_limit = self.issued.timestamp_limit.max(limit);
            }
            Change::AddNode(record) => {
                if self.roster.node_with(record.token).is_none() {
                    self.add_node(record);
                }
            }
            Change::UpdateNode {
                node,
                address,
                zone,
                stores,
            } => {
                let record = self.roster_mut().nodes.get_mut(&node);
                if let Some(record) = record.filter(|record| record.address.run <= address.run) {
                    (record.address, record.zone, record.stores) = (address, zone, stores);
                }
            }
            Change::SetDraining(node, is_draining) => {
                if let Some(record) = self.roster_mut().nodes.get_mut(&node) {
                    record.is_draining = is_draining;
                }
            }
            Change::RemoveNode(node) => drop(self.roster_mut().nodes.remove(&node)),
            Change::CreateDataspace {
                token,
                info,
                routes,
            } => {
                if self.dataspace_with(token).is_none() {
                    self.tokens.insert(info.id, token);
                    self.add_dataspace(info, routes);
                }
            }
            Change::DropDataspace(id) => self.drop_dataspace(id),
            Change::ReserveShardId(id) => self.issued.last_shard = self.issued.last_shard.max(id),
            Change::LearnRoutes(routes) => routes.into_iter().for_each(|route| self.learn(route)),
            Change::SetMergeable(shard, true) => self.mergeable.insert(shard, ()),
            Change::SetMergeable(shard, false) => self.mergeable.remove(&shard),
        }
    }

    /// A joining node knows how many stores it has, but not its id, which is part of theirs.
    fn add_node(&mut self, mut record: NodeRecord) {
        let roster = self.roster_mut();
        roster.last_node.0 += 1;
        for store in &mut record.stores {
            *store = StoreId::new(roster.last_node, store.serial());
        }
        roster.nodes.insert(roster.last_node, record);
    }

    pub fn add_dataspace(&mut self, info: DataspaceInfo, routes: Vec<Arc<Route>>) {
        let shards = routes.iter().map(|route| route.id());
        self.issued.last_shard = shards.fold(self.issued.last_shard, ShardId::max);
        self.issued.last_dataspace = self.issued.last_dataspace.max(info.id);
        self.note(Subject::Dataspace(info.id));
        self.dataspaces.insert(info.id, info);
        self.routes.extend(routes);
    }

    fn drop_dataspace(&mut self, id: DataspaceId) {
        for route in self.routes.overlapping(id, &Default::default()) {
            self.mergeable.remove(&route.id());
        }
        self.routes.remove_dataspace(id);
        self.dataspaces.remove(&id);
        self.tokens.remove(&id);
        self.note(Subject::Dataspace(id));
    }

    fn learn(&mut self, route: Arc<Route>) {
        let id = route.id();
        let replaced = self.routes.overlapping(route.dataspace(), route.range());
        if self.routes.learn(route) {
            self.note(Subject::Shard(id));
        }
        for old in replaced {
            if self.routes.get(old.id()).is_none() {
                self.mergeable.remove(&old.id());
            }
        }
    }

    fn roster_mut(&mut self) -> &mut Roster {
        self.note(Subject::Roster);
        Arc::make_mut(&mut self.roster)
    }

    fn note(&mut self, subject: Subject) {
        self.journal.insert((self.applied_index, subject), ());
        if self.journal.len() > JOURNAL_LENGTH
            && let Some(&(oldest, ())) = self.journal.iter().next()
        {
            self.journal.remove(&oldest);
            self.journal_start = oldest.0;
        }
    }

    /// For a node that has the state as of `known`, or nothing.
    pub fn news_since(&self, known: Option<u64>) -> News {
        let mut news = News {
            index: self.applied_index,
            issued: self.issued,
            ..News::default()
        };
        let Some(known) = known.filter(|&known| known >= self.journal_start) else {
            news.is_complete = true;
            news.roster = Some(self.roster.clone());
            news.created = self.dataspaces.values().cloned().collect();
            news.first_routes = self.routes.iter().cloned().collect();
            return news;
        };
        let entries = self.journal.iter_from(|(index, _)| *index <= known);
        let later = entries.filter(|((index, _), ())| *index > known);
        for subject in later.map(|((_, subject), ())| *subject).unique() {
            match subject {
                Subject::Roster => news.roster = Some(self.roster.clone()),
                Subject::Shard(id) => news.changed_routes.extend(self.routes.get(id).cloned()),
                Subject::Dataspace(id) => match self.dataspaces.get(&id) {
                    None => news.dropped.push(id),
                    Some(info) => {
                        news.created.push(info.clone());
                        let routes = self.routes.overlapping(id, &Default::default());
                        news.first_routes.extend(routes);
                    }
                },
            }
        }
        news
    }
}
