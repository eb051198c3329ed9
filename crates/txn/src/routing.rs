//! Gets a request to the leader of the shard that has its keys.
//!
//! Routes are cached, and may be wrong: the shard decides. So every caller loops over three steps: find the routes,
//! [`Database::ask`], and after a rejection [`Search::wait`]. Asking corrects the cache from the answer, and waiting
//! backs off, consults the master, and at last gives up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_cluster::Route;
use albireo_shard::{Anchor, Answer, Notice, Redirect, Rejection, ShardClient, ShardRequest};
use albireo_storage::{Bounds, Entries, KeyRange, Keyspace};
use albireo_types::{DataspaceId, Error, NodeId, Result, ShardId, SqlState, StoreId};
use futures::stream::{FuturesUnordered, StreamExt};

use crate::database::Database;

/// The first redirects are followed at once. After these, each try waits twice as long as the one before.
const IMMEDIATE_TRIES: u32 = 2;
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

/// The master is consulted on every so many tries, for at most this long: it may be looking for a leader too.
const TRIES_FOR_EACH_REFRESH: u32 = 4;
const REFRESH_WAIT: Duration = Duration::from_millis(100);

/// A try that took this long was being served, as a wait for a lock is, so a new search starts after it.
const SERVED_TIME: Duration = Duration::from_secs(5);

const SCHEMA_CHANGED: &str =
    "could not serialize access due to a concurrent change of a definition";

/// Whether a table's definition changed after the statement was planned. The request that failed did nothing.
pub fn is_schema_changed(error: &Error) -> bool {
    error.state == SqlState::SERIALIZATION_FAILURE && error.message == SCHEMA_CHANGED
}

/// A route, and the replica that is believed to lead it.
#[derive(Clone)]
pub(crate) struct Target {
    pub route: Arc<Route>,
    pub leader: StoreId,
}

impl Target {
    #[inline]
    pub fn of(route: Arc<Route>) -> Target {
        Target {
            leader: route.leader(),
            route,
        }
    }

    #[inline]
    pub fn shard(&self) -> ShardId {
        self.route.id()
    }

    #[inline]
    pub fn node(&self) -> NodeId {
        self.leader.node()
    }

    #[inline]
    pub fn bounds(&self) -> &Bounds {
        &self.route.descriptor.bounds
    }
}

/// The tries of one request. It costs nothing until one fails.
#[derive(Default)]
pub(crate) struct Search {
    failures: u32,
    /// Of the first failure and of the latest.
    times: Option<(Instant, Instant)>,
}

impl Search {
    /// Returns when it is time to route and ask again, or else with the error for the client.
    #[cold]
    pub async fn wait(
        &mut self,
        database: &Database,
        shard: ShardId,
        rejection: Rejection,
    ) -> Result<()> {
        let cause = match rejection {
            Rejection::Failed(error) => return Err(error),
            Rejection::SchemaChanged => {
                return Err(Error::new(SqlState::SERIALIZATION_FAILURE, SCHEMA_CHANGED));
            }
            Rejection::Redirect(Redirect::NotLeader(_)) | Rejection::Unanswered(_) => {
                "has no leader that answers"
            }
            Rejection::Redirect(Redirect::WrongShard(_) | Redirect::Busy) => {
                "is being split, merged or moved"
            }
            Rejection::HoldLost | Rejection::Refused => "keeps losing the transaction",
        };
        let now = Instant::now();
        if self
            .times
            .is_some_and(|(_, latest)| now - latest > SERVED_TIME)
        {
            *self = Search::default();
        }
        let first = self.times.map_or(now, |(first, _)| first);
        if now - first > database.patience() {
            return Err(Error::new(SqlState::SERIALIZATION_FAILURE, format!("shard {shard} {cause}"))
                .with_hint("The transaction might succeed if retried. A majority of the shard's replicas must be up."));
        }
        self.times = Some((first, now));
        self.failures += 1;
        if self.failures > IMMEDIATE_TRIES {
            Box::pin(self.back_off(database)).await;
        }
        Ok(())
    }

    async fn back_off(&self, database: &Database) {
        if self.failures.is_multiple_of(TRIES_FOR_EACH_REFRESH) {
            // Without the master, the replicas that are known still redirect.
            let _ = tokio::time::timeout(REFRESH_WAIT, database.master().refresh()).await;
        }
        let pause = Duration::from_micros(500) * (1 << (self.failures - IMMEDIATE_TRIES).min(10));
        tokio::time::sleep(pause.min(LONGEST_PAUSE)).await;
    }
}

/// Whether all of `range` is in the shard. `space` must not be a local index.
#[inline]
pub(crate) fn contains_range(bounds: &Bounds, space: Keyspace, range: &KeyRange) -> bool {
    bounds.contains(space, &range.start)
        && bounds
            .range
            .end
            .as_deref()
            .is_none_or(|limit| match &range.end {
                Some(end) => *space.routing_key(end) <= *limit,
                None => space
                    .routing_range(range)
                    .end
                    .is_some_and(|end| *end <= *limit),
            })
}

/// The routing keys that `space` can have.
pub(crate) fn bounds_of(space: Keyspace) -> Bounds {
    Bounds {
        dataspace: space.dataspace,
        range: space.routing_range(&KeyRange::ALL),
    }
}

/// Some keys of a batch that lie in one shard.
pub(crate) struct Share {
    pub target: Target,
    /// Their positions in the batch, in the order in which they were given.
    pub indexes: Vec<usize>,
}

impl Share {
    /// These keys of `batch`, without values.
    pub fn keys(&self, batch: &Entries) -> Entries {
        let bytes = self
            .indexes
            .iter()
            .map(|&index| batch.key(index).len())
            .sum();
        let mut keys = Entries::with_capacity(self.indexes.len(), bytes);
        for &index in &self.indexes {
            keys.push(batch.key(index), &[]);
        }
        keys
    }
}

/// Awaits the answers to requests in any order. After one that ends the search, the rest are dropped, since they may
/// be waiting for locks.
pub(crate) async fn gather<C, T>(
    calls: impl ExactSizeIterator<Item = impl Future<Output = (C, Answer<T>)>>,
) -> Vec<(C, Answer<T>)> {
    let mut answers = Vec::with_capacity(calls.len());
    if calls.len() == 1 {
        for call in calls {
            answers.push(call.await);
        }
        return answers;
    }
    let mut calls: FuturesUnordered<_> = calls.collect();
    while let Some(answer) = calls.next().await {
        if matches!(
            answer.1,
            Err(Rejection::Failed(_) | Rejection::SchemaChanged)
        ) {
            answers.insert(0, answer);
            break;
        }
        answers.push(answer);
    }
    answers
}

/// The rejection that a round of parallel requests reports: the first, which [`gather`] makes the gravest.
#[derive(Default)]
pub(crate) struct Setback(Option<(ShardId, Rejection)>);

impl Setback {
    pub fn note(&mut self, shard: ShardId, rejection: Rejection) {
        self.0.get_or_insert((shard, rejection));
    }

    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }

    /// As [`Search::wait`], if any request was rejected.
    pub async fn wait(self, database: &Database, search: &mut Search) -> Result<()> {
        match self.0 {
            Some((shard, rejection)) => search.wait(database, shard, rejection).await,
            None => Ok(()),
        }
    }
}

impl Database {
    #[inline]
    pub(crate) async fn locate(
        &self,
        dataspace: DataspaceId,
        routing_key: &[u8],
    ) -> Result<Target> {
        loop {
            let route = self
                .master()
                .with_routes(|routes| routes.locate(dataspace, routing_key).cloned());
            match route {
                Some(route) => return Ok(Target::of(route)),
                None => Box::pin(self.discover(dataspace)).await?,
            }
        }
    }

    #[inline]
    pub(crate) async fn locate_key(&self, space: Keyspace, key: &[u8]) -> Result<Target> {
        self.locate(space.dataspace, &space.routing_key(key)).await
    }

    /// The shards that overlap `bounds`, in key order, each with the part of `bounds` that it has.
    pub(crate) async fn divide(&self, bounds: &Bounds) -> Result<Vec<(Target, Bounds)>> {
        self.know(bounds.dataspace).await?;
        let routes = self
            .master()
            .routes()
            .overlapping(bounds.dataspace, &bounds.range);
        if routes.is_empty() && !bounds.range.is_empty() {
            return Err(unknown_dataspace(bounds.dataspace));
        }
        let part = |route: Arc<Route>| {
            let part = Bounds {
                dataspace: bounds.dataspace,
                range: route.range().intersection(&bounds.range)?,
            };
            Some((Target::of(route), part))
        };
        Ok(routes.into_iter().filter_map(part).collect())
    }

    /// Groups the keys of `batch` at `indexes` by shard.
    pub(crate) async fn share_out(
        &self,
        space: Keyspace,
        batch: &Entries,
        indexes: Vec<usize>,
    ) -> Result<Vec<Share>> {
        let Some(&first) = indexes.first() else {
            return Ok(Vec::new());
        };
        let target = self.locate_key(space, batch.key(first)).await?;
        if indexes
            .iter()
            .all(|&index| target.bounds().contains(space, batch.key(index)))
        {
            return Ok(vec![Share { target, indexes }]);
        }
        let routes = self.master().routes();
        let mut shares = std::collections::BTreeMap::new();
        for index in indexes {
            let route = routes.locate(space.dataspace, &space.routing_key(batch.key(index)));
            let route = route.ok_or_else(|| unknown_dataspace(space.dataspace))?;
            let new_share = || Share {
                target: Target::of(route.clone()),
                indexes: Vec::new(),
            };
            shares
                .entry(&route.range().start)
                .or_insert_with(new_share)
                .indexes
                .push(index);
        }
        Ok(shares.into_values().collect())
    }

    /// Makes sure that the dataspace's routes are cached.
    pub(crate) async fn know(&self, dataspace: DataspaceId) -> Result<()> {
        self.locate(dataspace, &[]).await.map(drop)
    }

    #[cold]
    async fn discover(&self, dataspace: DataspaceId) -> Result<()> {
        let mut search = Search::default();
        loop {
            self.master().refresh().await?;
            if self.master().routes().locate(dataspace, &[]).is_some() {
                return Ok(());
            }
            if dataspace != DataspaceId::DEFAULT {
                return Err(unknown_dataspace(dataspace));
            }
            // The cluster is still being founded.
            search
                .wait(self, ShardId::default(), Redirect::NotLeader(None).into())
                .await?;
        }
    }

    #[inline]
    pub(crate) fn client(&self, node: NodeId, shard: ShardId) -> Option<ShardClient> {
        if node == self.node_id() {
            return self.host().get(shard).map(ShardClient::Local);
        }
        Some(ShardClient::Remote {
            network: self.network().clone(),
            node,
            shard,
        })
    }

    /// Tries once.
    #[inline]
    pub(crate) async fn ask<R: ShardRequest>(
        &self,
        target: &Target,
        request: &R,
    ) -> Answer<R::Reply> {
        let answer = match self.client(target.node(), target.shard()) {
            Some(client) => client.call(request).await,
            None => Err(Redirect::NotLeader(None).into()),
        };
        answer.map_err(|rejection| self.learn_from(target, rejection))
    }

    /// Sends a request that may be lost.
    pub(crate) fn tell<R: Notice>(&self, node: NodeId, shard: ShardId, request: R) {
        if let Some(client) = self.client(node, shard) {
            client.send(request);
        }
    }

    #[cold]
    fn learn_from(&self, Target { route, leader }: &Target, mut rejection: Rejection) -> Rejection {
        let is_here = leader.node() == self.node_id();
        // That another node is stopping is no concern of this one's clients.
        if !is_here
            && matches!(&rejection, Rejection::Failed(error) if error.state == SqlState::ADMIN_SHUTDOWN)
        {
            rejection = Redirect::NotLeader(None).into();
        }
        match &rejection {
            Rejection::Redirect(Redirect::NotLeader(Some(hint))) if hint != leader => {
                route.set_leader(*hint)
            }
            Rejection::Redirect(Redirect::NotLeader(_)) | Rejection::Unanswered(_) => {
                route.pass_over(*leader)
            }
            Rejection::Redirect(Redirect::WrongShard(descriptors)) => {
                // The halves of a split start out side by side, and another node's answer names both.
                let here = is_here.then(|| self.host().descriptors(&route.descriptor.bounds));
                for descriptor in descriptors.iter().chain(here.iter().flatten()) {
                    self.master().learn(descriptor, &[], Some(*leader));
                }
            }
            _ => {}
        }
        rejection
    }

    /// Asks whichever shard has a routing key. The request must be safe to repeat.
    #[inline]
    pub(crate) async fn call<R: ShardRequest>(
        &self,
        dataspace: DataspaceId,
        routing_key: &[u8],
        request: &R,
    ) -> Result<R::Reply> {
        let mut search = Search::default();
        loop {
            let target = self.locate(dataspace, routing_key).await?;
            match self.ask(&target, request).await {
                Ok(reply) => return Ok(reply),
                Err(rejection) => search.wait(self, target.shard(), rejection).await?,
            }
        }
    }

    pub(crate) async fn call_at<R: ShardRequest>(
        &self,
        anchor: &Anchor,
        request: &R,
    ) -> Result<R::Reply> {
        self.call(anchor.dataspace, &anchor.key, request).await
    }

    /// Runs `work` on each shard's part of `bounds`, in parallel, until every part has succeeded. The results come in
    /// no order.
    pub(crate) async fn on_each_shard<T, F: Future<Output = Answer<T>>>(
        &self,
        bounds: Vec<Bounds>,
        work: impl Fn(Target, Bounds) -> F,
    ) -> Result<Vec<T>> {
        let (mut pending, mut results, mut search) = (bounds, Vec::new(), Search::default());
        while !pending.is_empty() {
            let mut calls = Vec::new();
            for bounds in std::mem::take(&mut pending) {
                for (target, part) in self.divide(&bounds).await? {
                    let (context, call) = ((target.shard(), part.clone()), work(target, part));
                    calls.push(async move { (context, call.await) });
                }
            }
            let mut setback = Setback::default();
            for ((shard, part), answer) in gather(calls.into_iter()).await {
                match answer {
                    Ok(result) => results.push(result),
                    Err(rejection) => {
                        setback.note(shard, rejection);
                        pending.push(part);
                    }
                }
            }
            setback.wait(self, &mut search).await?;
        }
        Ok(results)
    }

    /// By the cached routes, the shards that may have keys of `range`, in key order.
    pub fn shards_of(&self, space: Keyspace, range: &KeyRange) -> Vec<ShardId> {
        let routes = self
            .master()
            .routes()
            .overlapping(space.dataspace, &space.routing_range(range));
        routes.iter().map(|route| route.id()).collect()
    }
}

pub(crate) fn unknown_dataspace(dataspace: DataspaceId) -> Error {
    Error::new(
        SqlState::UNDEFINED_OBJECT,
        format!("dataspace {dataspace} does not exist"),
    )
}
