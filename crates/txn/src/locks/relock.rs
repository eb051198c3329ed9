//! Takes, before a commit, the locks that were lost or never asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_cluster::{Route, RouteTable};
use albireo_shard::{Hold, LockMode, Lockable, Rejection, Relock, Relocked, TableLock};
use albireo_storage::{Entries, Keyspace};
use albireo_types::{CommitTs, DataspaceId, Error, Result, SqlState};

use super::{Basis, Locks, Subject};
use crate::database::Database;
use crate::routing::{Search, Setback, Target, gather, unknown_dataspace};
use crate::transaction::Transaction;

type Wanted = Vec<(Relocked, CommitTs)>;

/// Sorts locks by the shard that has their keys now.
struct Sorter<'a> {
    routes: &'a RouteTable,
    shards: BTreeMap<(DataspaceId, Vec<u8>), (Target, Wanted)>,
    /// The shard of the latest lock, which mostly has the next one too.
    current: Option<(Target, Wanted)>,
}

impl Sorter<'_> {
    fn put_current_back(&mut self) {
        if let Some(shard) = self.current.take() {
            let bounds = shard.0.bounds();
            self.shards
                .insert((bounds.dataspace, bounds.range.start.clone()), shard);
        }
    }

    fn wanted_at(&mut self, route: &Arc<Route>) -> &mut Wanted {
        if !self
            .current
            .as_ref()
            .is_some_and(|(target, _)| Arc::ptr_eq(&target.route, route))
        {
            self.put_current_back();
            let place = (
                route.descriptor.bounds.dataspace,
                route.range().start.clone(),
            );
            self.current = self.shards.remove(&place);
        }
        &mut self
            .current
            .get_or_insert_with(|| (Target::of(route.clone()), Vec::new()))
            .1
    }

    fn wanted_with(&mut self, space: Keyspace, key: &[u8]) -> Result<&mut Wanted> {
        let route = self.routes.locate(space.dataspace, &space.routing_key(key));
        Ok(self.wanted_at(route.ok_or_else(|| unknown_dataspace(space.dataspace))?))
    }

    fn add_row(
        &mut self,
        space: Keyspace,
        mode: LockMode,
        key: &[u8],
        since: CommitTs,
    ) -> Result<()> {
        let wanted = self.wanted_with(space, key)?;
        match wanted.last_mut() {
            Some((Relocked::Rows(last_space, last_mode, keys), last_since))
                if (*last_space, *last_mode, *last_since) == (space, mode, since) =>
            {
                keys.push(key, &[])
            }
            _ => {
                let mut keys = Entries::new();
                keys.push(key, &[]);
                wanted.push((Relocked::Rows(space, mode, keys), since));
            }
        }
        Ok(())
    }

    fn add(&mut self, subject: &Subject, since: CommitTs) -> Result<()> {
        match subject {
            Subject::Row(space, mode, key) => self.add_row(*space, *mode, key, since)?,
            Subject::Rows(space, mode, keys) => keys
                .keys()
                .try_for_each(|key| self.add_row(*space, *mode, key, since))?,
            Subject::TableAt(space, key) => {
                let lock = Relocked::Table(Lockable::Rows(space.storage), TableLock::Shared);
                self.wanted_with(*space, key)?.push((lock, since));
            }
            Subject::Range(space, range, bounds) => {
                for route in self.routes.overlapping(bounds.dataspace, &bounds.range) {
                    let slice = route.descriptor.bounds.slice(*space);
                    if let Some(part) = slice.and_then(|slice| slice.intersection(range)) {
                        self.wanted_at(&route)
                            .push((Relocked::Range(*space, part), since));
                    }
                }
            }
            Subject::Table(table, lock, bounds) => {
                for route in self.routes.overlapping(bounds.dataspace, &bounds.range) {
                    self.wanted_at(&route)
                        .push((Relocked::Table(*table, *lock), since));
                }
            }
        }
        Ok(())
    }
}

impl Locks {
    /// The locks whose basis is gone, by shard. Those that were relocked before come again, which does no harm.
    fn missing(&self, routes: &RouteTable) -> Result<Vec<(Target, Wanted)>> {
        let mut sorter = Sorter {
            routes,
            shards: BTreeMap::new(),
            current: None,
        };
        for record in &self.journal {
            match record.basis {
                Basis::Unheld(since) => sorter.add(&record.subject, since)?,
                Basis::Held(stake) if self.stakes[stake].is_lost => {
                    sorter.add(&record.subject, self.stakes[stake].since)?
                }
                Basis::Held(_) => {}
            }
        }
        sorter.put_current_back();
        Ok(sorter.shards.into_values().collect())
    }

    /// Sends one round of requests, in parallel.
    async fn send_relocks(
        &mut self,
        database: &Database,
        step: u64,
        wanted: Vec<(Target, Wanted)>,
    ) -> Setback {
        let calls = wanted.into_iter().map(|(target, locks)| {
            let request = Relock {
                owner: self.owner_at(&target, step),
                bounds: target.bounds().clone(),
                locks,
            };
            async move {
                let answer = database.ask(&target, &request).await;
                ((target, !request.locks.is_empty()), answer)
            }
        });
        let mut setback = Setback::default();
        for ((target, has_locks), answer) in gather(calls).await {
            match answer {
                Ok(held) => {
                    let stake = self.granted(target, held);
                    self.stakes[stake].has_relocked |= has_locks;
                }
                Err(Rejection::Failed(error)) if error.state == SqlState::DEADLOCK_DETECTED => {
                    let message = "could not serialize access due to concurrent update";
                    setback.note(
                        target.shard(),
                        Error::new(SqlState::SERIALIZATION_FAILURE, message).into(),
                    );
                }
                Err(rejection) => setback.note(target.shard(), rejection),
            }
        }
        setback
    }

    /// Gives up the stakes whose shards were merged away, and returns the present routes of the other needed ones.
    pub fn locate_stakes(&mut self, routes: &RouteTable) -> Vec<Target> {
        let (mut targets, mut gone) = (Vec::new(), Vec::new());
        for stake in self.needed_stakes() {
            // A shard keeps its first key for life.
            let bounds = stake.target.bounds();
            match routes.locate(bounds.dataspace, &bounds.range.start) {
                Some(route) if route.id() == stake.target.shard() => {
                    targets.push(Target::of(route.clone()))
                }
                _ => gone.push(stake.target.shard()),
            }
        }
        gone.into_iter().for_each(|shard| self.lose(shard));
        targets
    }
}

impl Transaction {
    /// Returns once every lock of the journal is under a hold that is not known to be lost.
    pub(crate) async fn relock(&mut self, search: &mut Search) -> Result<()> {
        let Transaction {
            database,
            locks,
            step,
            ..
        } = self;
        while locks.needs_relock {
            let wanted = locks.missing(&database.master().routes())?;
            locks.needs_relock = false;
            let setback = locks.send_relocks(database, *step, wanted).await;
            locks.needs_relock |= !setback.is_none();
            setback.wait(database, search).await?;
        }
        Ok(())
    }

    /// Asks each shard whether the transaction still has its hold there, and relocks where it has not.
    pub(crate) async fn confirm_locks(&mut self, search: &mut Search) -> Result<()> {
        loop {
            let targets = self.locks.locate_stakes(&self.database.master().routes());
            let probes = targets
                .into_iter()
                .map(|target| (target, Vec::new()))
                .collect();
            let setback = self
                .locks
                .send_relocks(&self.database, self.step, probes)
                .await;
            if setback.is_none() {
                return self.relock(search).await;
            }
            setback.wait(&self.database, search).await?;
        }
    }

    /// Gets a hold at a shard, whether or not the transaction has locks there.
    pub(crate) async fn take_hold(&mut self, target: &Target) -> Result<Hold, Rejection> {
        let request = Relock {
            owner: self.locks.owner_at(target, self.step),
            bounds: target.bounds().clone(),
            locks: Vec::new(),
        };
        let held = self.database.ask(target, &request).await?;
        self.locks.granted(target.clone(), held);
        Ok(held.hold)
    }
}
