//! Which shard holds a key.
//!
//! The truth about a shard is in its own replicated state. A route table is a guess at it that is
//! put together from pieces of news, in any order: of two descriptors that overlap, the one with
//! the higher epoch wins. The master's table and the nodes' caches follow that one rule.
//!
//! A table has no gaps. While only one half of a split is known, the rest of the old range stays
//! routed to the old shard, as a *partial* route, and that shard's replicas redirect from there:
//!
//! ```text
//! known          [ shard 1, epoch 1                    )
//! news           [ shard 1, epoch 2 )
//! now            [ shard 1, epoch 2 )[ 1, epoch 1, partial )
//! ```

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_shard::host::Descriptor;
use albireo_storage::KeyRange;
use albireo_types::{DataspaceId, NodeId, ShardId, StoreId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::messages::Hint;
use crate::shared_map::SharedMap;

/// A shard, and the stores that hold it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Route {
    pub descriptor: Descriptor,
    /// The voters. There is at least one.
    pub replicas: Vec<StoreId>,
    /// Replicas without a vote: a standby, or one that is being added.
    pub learners: Vec<StoreId>,
    /// Where the shard's log set these members, or 0 if they are hearsay.
    pub(crate) members_index: u64,
    /// Whether the bounds are only what newer routes have left of the shard's.
    pub(crate) is_partial: bool,
    leader: AtomicU64,
    bytes: AtomicU64,
}

impl Route {
    pub(crate) fn new(
        descriptor: Descriptor,
        replicas: Vec<StoreId>,
        learners: Vec<StoreId>,
        members_index: u64,
    ) -> Route {
        Route {
            descriptor,
            leader: AtomicU64::new(replicas.first().map_or(0, |store| store.0)),
            bytes: AtomicU64::new(0),
            replicas,
            learners,
            members_index,
            is_partial: false,
        }
    }

    pub fn id(&self) -> ShardId {
        self.descriptor.id
    }

    pub fn dataspace(&self) -> DataspaceId {
        self.descriptor.bounds.dataspace
    }

    /// Of routing keys.
    pub fn range(&self) -> &KeyRange {
        &self.descriptor.bounds.range
    }

    /// The best guess. It may be a store that has joined the shard since this route was made.
    #[inline]
    pub fn leader(&self) -> StoreId {
        StoreId(self.leader.load(Ordering::Relaxed))
    }

    pub fn set_leader(&self, leader: StoreId) {
        self.leader.store(leader.0, Ordering::Relaxed);
    }

    /// Guesses the replica after `store`, unless another caller has already moved on from it.
    pub fn pass_over(&self, store: StoreId) {
        let after = self.replicas.iter().skip_while(|&&other| other != store);
        if let Some(next) = after.skip(1).chain(&self.replicas).next() {
            let order = Ordering::Relaxed;
            let _ = self.leader.compare_exchange(store.0, next.0, order, order);
        }
    }

    /// Of one replica, roughly.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn take_hint(&self, hint: Hint) {
        self.set_leader(hint.leader);
        self.bytes.store(hint.bytes, Ordering::Relaxed);
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = StoreId> {
        self.replicas.iter().chain(&self.learners).copied()
    }

    pub(crate) fn voter_on(&self, node: NodeId) -> Option<StoreId> {
        let mut voters = self.replicas.iter().copied();
        voters.find(|store| store.node() == node)
    }

    /// Whether this is the shard that holds the catalog.
    pub(crate) fn is_first(&self) -> bool {
        self.dataspace() == DataspaceId::DEFAULT && self.range().start.is_empty()
    }

    fn start(&self) -> Start {
        let start = &self.range().start[..];
        (head(self.dataspace(), start), start.into())
    }

    fn part(&self, start: &[u8], end: Option<&[u8]>) -> Arc<Route> {
        let mut descriptor = self.descriptor.clone();
        descriptor.bounds.range = KeyRange {
            start: start.to_vec(),
            end: end.map(<[u8]>::to_vec),
        };
        Arc::new(Route {
            descriptor,
            replicas: self.replicas.clone(),
            learners: self.learners.clone(),
            members_index: self.members_index,
            is_partial: true,
            leader: self.leader().0.into(),
            bytes: self.bytes().into(),
        })
    }
}

/// A route's first key, after a number that sorts alike. That settles most comparisons, so a search
/// follows few pointers.
type Start = (u128, Arc<[u8]>);

/// The dataspace and the first 12 bytes of the key.
#[inline]
fn head(dataspace: DataspaceId, key: &[u8]) -> u128 {
    let mut head = [0; 16];
    head[..4].copy_from_slice(&dataspace.0.to_be_bytes());
    let length = key.len().min(12);
    head[4..4 + length].copy_from_slice(&key[..length]);
    u128::from_be_bytes(head)
}

#[inline]
fn is_at_or_before(dataspace: DataspaceId, key: &[u8]) -> impl Fn(&Start) -> bool {
    let wanted = head(dataspace, key);
    move |(head, start)| *head < wanted || *head == wanted && **start <= *key
}

/// The routes of all dataspaces. A clone takes constant time, and a change logarithmic time.
#[derive(Clone, Debug, Default)]
pub struct RouteTable {
    by_start: SharedMap<Start, Arc<Route>>,
    /// The route that holds each shard's first key.
    by_id: SharedMap<ShardId, Arc<Route>>,
}

impl RouteTable {
    /// `None` only if the dataspace is unknown.
    #[inline]
    pub fn locate(&self, dataspace: DataspaceId, routing_key: &[u8]) -> Option<&Arc<Route>> {
        let (_, route) = self
            .by_start
            .floor(is_at_or_before(dataspace, routing_key))?;
        (route.dataspace() == dataspace).then_some(route)
    }

    /// The routes that cover `range`, in order. There are none if the dataspace is unknown.
    pub fn overlapping(&self, dataspace: DataspaceId, range: &KeyRange) -> Vec<Arc<Route>> {
        self.within(dataspace, range).cloned().collect()
    }

    pub fn get(&self, id: ShardId) -> Option<&Arc<Route>> {
        self.by_id.get(&id)
    }

    /// In the order of dataspaces and keys.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.by_start.values()
    }

    /// One route for each shard, in the order of their ids.
    pub(crate) fn shards(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.by_id.values()
    }

    pub fn len(&self) -> usize {
        self.by_start.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn within(
        &self,
        dataspace: DataspaceId,
        range: &KeyRange,
    ) -> impl Iterator<Item = &Arc<Route>> {
        self.by_start
            .iter_from(is_at_or_before(dataspace, &range.start))
            .map(|(_, route)| route)
            .skip_while(move |route| route.dataspace() < dataspace)
            .take_while(move |route| {
                route.dataspace() == dataspace && range.ends_after(&route.range().start)
            })
            .filter(|route| route.range().overlaps(range))
    }

    /// Whether a shard with this descriptor, and members set at this index, is newer than all that
    /// it overlaps. It is not if its dataspace is unknown.
    pub(crate) fn is_news(&self, descriptor: &Descriptor, members_index: u64) -> bool {
        let bounds = &descriptor.bounds;
        let mut known = self.within(bounds.dataspace, &bounds.range).peekable();
        known.peek().is_some()
            && known.all(|route| {
                (route.descriptor.epoch, route.members_index) < (descriptor.epoch, members_index)
            })
    }

    /// Takes in `route` if it [is news](Self::is_news), and says whether it was.
    pub(crate) fn learn(&mut self, route: Arc<Route>) -> bool {
        if !self.is_news(&route.descriptor, route.members_index) {
            return false;
        }
        let KeyRange { start, end } = route.range();
        for old in self.overlapping(route.dataspace(), route.range()) {
            let was_first_part = self.remove(&old);
            if old.range().start < *start {
                self.insert(old.part(&old.range().start, Some(start)), was_first_part);
            }
            if let Some(end) = end.as_ref().filter(|end| old.range().ends_after(end)) {
                self.insert(old.part(end, old.range().end.as_deref()), false);
            }
        }
        let is_first_part = !route.is_partial || self.get(route.id()).is_none();
        self.insert(route, is_first_part);
        true
    }

    /// Adds the routes of new dataspaces, which must be in order and cover each of them.
    pub(crate) fn extend(&mut self, routes: impl IntoIterator<Item = Arc<Route>>) {
        for route in routes {
            let is_first_part = self.get(route.id()).is_none();
            self.insert(route, is_first_part);
        }
    }

    pub(crate) fn remove_dataspace(&mut self, dataspace: DataspaceId) {
        for route in self.overlapping(dataspace, &KeyRange::ALL) {
            self.remove(&route);
        }
    }

    fn insert(&mut self, route: Arc<Route>, is_first_part: bool) {
        if is_first_part {
            self.by_id.insert(route.id(), route.clone());
        }
        self.by_start.insert(route.start(), route);
    }

    fn remove(&mut self, route: &Arc<Route>) -> bool {
        self.by_start.remove(&route.start());
        let first_part = self.get(route.id());
        let was_first_part = first_part.is_some_and(|first| Arc::ptr_eq(first, route));
        if was_first_part {
            self.by_id.remove(&route.id());
        }
        was_first_part
    }
}

impl Serialize for RouteTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.iter().collect::<Vec<_>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RouteTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut table = RouteTable::default();
        table.extend(Vec::<Arc<Route>>::deserialize(deserializer)?);
        Ok(table)
    }
}
