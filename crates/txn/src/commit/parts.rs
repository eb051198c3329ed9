//! Divides what a transaction wrote, read and locked among the shards that have those keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_cluster::{Route, RouteTable};
use albireo_shard::{Changes, Hold, Spans, StagedLoad};
use albireo_storage::{Entries, KeyRange, Keyspace, KeyspaceKind};
use albireo_types::{Result, ShardId};
use smallvec::{SmallVec, smallvec};

use super::staging::Staging;
use crate::routing::{Target, contains_range, unknown_dataspace};
use crate::transaction::Transaction;

/// One participant's share of a commit.
pub(super) struct Part {
    pub target: Target,
    pub hold: Option<Hold>,
    pub changes: Arc<Changes>,
}

pub(super) type Parts = SmallVec<[Part; 1]>;

struct Draft {
    route: Arc<Route>,
    needs_hold: bool,
    writes: Vec<(Keyspace, Entries)>,
    load: Option<StagedLoad>,
    reads: Vec<(Keyspace, KeyRange)>,
}

struct Divider<'a> {
    routes: &'a RouteTable,
    drafts: BTreeMap<ShardId, Draft>,
    /// A shard that has two routes, as one may while a split is only half known.
    ambiguous: Option<ShardId>,
}

impl Divider<'_> {
    fn draft(&mut self, route: &Arc<Route>) -> &mut Draft {
        let draft = self.drafts.entry(route.id()).or_insert_with(|| Draft {
            route: route.clone(),
            needs_hold: false,
            writes: Vec::new(),
            load: None,
            reads: Vec::new(),
        });
        if !Arc::ptr_eq(&draft.route, route) {
            self.ambiguous = Some(route.id());
        }
        draft
    }

    fn add_writes(&mut self, space: Keyspace, writes: &Entries) -> Result<()> {
        let mut rest = writes.writes().peekable();
        while let Some((first, _)) = rest.peek() {
            let route = self
                .routes
                .locate(space.dataspace, &space.routing_key(first));
            let route = route.ok_or_else(|| unknown_dataspace(space.dataspace))?;
            let lists = &mut self.draft(route).writes;
            let mut list = lists
                .pop_if(|(last, _)| *last == space)
                .map_or_else(Entries::new, |(_, list)| list);
            while let Some((key, value)) =
                rest.next_if(|(key, _)| route.descriptor.bounds.contains(space, key))
            {
                list.push_write(key, value);
            }
            lists.push((space, list));
        }
        Ok(())
    }

    /// Adds a range that was read on the shards that overlap `routing`.
    fn add_read(&mut self, space: Keyspace, range: &KeyRange, routing: &KeyRange) -> Result<()> {
        let routes = self.routes.overlapping(space.dataspace, routing);
        if routes.is_empty() {
            return Err(unknown_dataspace(space.dataspace));
        }
        for route in routes {
            let slice = route.descriptor.bounds.slice(space);
            if let Some(part) = slice.and_then(|slice| slice.intersection(range)) {
                self.draft(&route).reads.push((space, part));
            }
        }
        Ok(())
    }
}

impl Transaction {
    /// Gives the inner error if what is known of that shard's route, hold or load is out of date.
    pub(super) fn divide(
        &mut self,
        changes: &mut Arc<Changes>,
        staging: &Staging,
    ) -> Result<Result<Parts, ShardId>> {
        let sole_route = |routes: &RouteTable| self.sole_route(routes, changes);
        if staging.is_empty()
            && let Some(route) = self.database.master().with_routes(sole_route)
        {
            Arc::make_mut(changes)
                .bounds
                .clone_from(&route.descriptor.bounds);
            return Ok(Ok(smallvec![Part {
                hold: self.locks.needed_stakes().next().map(|stake| stake.hold),
                target: Target::of(route),
                changes: changes.clone(),
            }]));
        }

        let routes = self.database.master().routes();
        let mut divider = Divider {
            routes: &routes,
            drafts: BTreeMap::new(),
            ambiguous: None,
        };
        for target in self.locks.locate_stakes(&routes) {
            divider.draft(&target.route).needs_hold = true;
        }
        if self.locks.needs_relock() {
            return Ok(Err(ShardId::default()));
        }
        for route in staging.routes(&routes) {
            match staging.staged_on(&route, &self.locks) {
                None => return Ok(Err(route.id())),
                Some(None) => {}
                Some(Some(load)) => {
                    let draft = divider.draft(&route);
                    (draft.load, draft.needs_hold) = (Some(load.clone()), true);
                }
            }
        }
        for (space, writes) in &changes.writes {
            divider.add_writes(*space, writes)?;
        }
        for (space, range) in changes.reads.iter().flat_map(|(_, spans)| spans.iter()) {
            match space.kind {
                KeyspaceKind::LocalIndex => self
                    .reads
                    .routings(*space)
                    .try_for_each(|routing| divider.add_read(*space, range, routing))?,
                _ => divider.add_read(*space, range, &space.routing_range(range))?,
            }
        }
        if let Some(shard) = divider.ambiguous {
            return Ok(Err(shard));
        }
        let read_at = changes.reads.as_ref().map(|(snapshot, _)| *snapshot);
        let finish = |(shard, draft): (ShardId, Draft)| Part {
            hold: self.locks.hold_at(shard).filter(|_| draft.needs_hold),
            changes: Arc::new(Changes {
                bounds: draft.route.descriptor.bounds.clone(),
                writes: draft.writes,
                load: draft.load,
                reads: read_at
                    .filter(|_| !draft.reads.is_empty())
                    .map(|at| (at, Spans::new(draft.reads))),
            }),
            target: Target::of(draft.route),
        };
        Ok(Ok(divider.drafts.into_iter().map(finish).collect()))
    }

    /// The route of the one shard that has everything, in the usual case that there is one.
    fn sole_route(&self, routes: &RouteTable, changes: &Changes) -> Option<Arc<Route>> {
        let (space, writes) = changes.writes.first()?;
        let route = routes.locate(space.dataspace, &space.routing_key(writes.keys().next()?))?;
        let bounds = &route.descriptor.bounds;
        let has_writes = |(space, writes): &(Keyspace, Entries)| {
            let has = |key| bounds.contains(*space, key);
            match space.kind {
                KeyspaceKind::LocalIndex => writes.keys().all(has),
                _ => writes
                    .bounds()
                    .is_none_or(|(first, last)| has(first) && has(last)),
            }
        };
        let has_read = |(space, range): &(Keyspace, KeyRange)| match space.kind {
            KeyspaceKind::LocalIndex => {
                let has = |routing: &KeyRange| {
                    bounds.range.intersection(routing).as_ref() == Some(routing)
                };
                space.dataspace == bounds.dataspace && self.reads.routings(*space).all(has)
            }
            _ => contains_range(bounds, *space, range),
        };
        let has_all = !self.locks.needs_relock()
            && self
                .locks
                .needed_stakes()
                .all(|stake| stake.target.shard() == route.id())
            && changes.writes.iter().all(has_writes)
            && changes
                .reads
                .iter()
                .all(|(_, spans)| spans.iter().all(has_read));
        has_all.then(|| route.clone())
    }
}
