//! The stored rows of a range, in key order, from however many shards have them.
//!
//! A scan has one *leg* for each shard, and a leg is divided whenever its shard turns out to have been. The legs of
//! most keyspaces follow one another: they are read one at a time at first, so that a LIMIT asks few shards, and more
//! at once as shards run out. The legs of a local index all span the whole range, and are merged.

use albireo_shard::{Scan, ScanReply};
use albireo_storage::{Bounds, Entries, KeyRange, Keyspace, KeyspaceKind};
use albireo_types::{CommitTs, Result};
use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use super::{BATCH_BYTES, split_off_through};
use crate::database::Database;
use crate::routing::{Search, Setback, Target, contains_range, gather};

/// The most shards that are read ahead.
const MAX_WIDTH: usize = 16;

/// Merged legs fetch about this many rows in all, and at least a few each.
const MERGED_ROWS: usize = 8 << 10;
const FEWEST_LEG_ROWS: usize = 8;

struct Leg {
    /// Its range is what has not been fetched yet.
    request: Scan,
    /// The first `consumed` of its rows have been handed on.
    fetched: ScanReply,
    consumed: usize,
}

impl Leg {
    fn new(request: Scan) -> Leg {
        Leg {
            request,
            fetched: ScanReply::default(),
            consumed: 0,
        }
    }

    fn is_drained(&self) -> bool {
        self.consumed == self.fetched.entries.len()
    }

    fn needs_rows(&self) -> bool {
        self.is_drained() && !self.fetched.is_complete
    }

    fn is_finished(&self) -> bool {
        self.is_drained() && self.fetched.is_complete
    }

    fn receive(&mut self, reply: ScanReply) {
        if let Some(last) = reply
            .entries
            .keys()
            .next_back()
            .filter(|_| !reply.is_complete)
        {
            split_off_through(&mut self.request.range, last, self.request.reverse);
        }
        (self.fetched, self.consumed) = (reply, 0);
        self.fetched.is_complete |= self.request.range.is_empty();
    }

    /// The shard that has all of the leg, if one does.
    async fn target(&self, database: &Database) -> Result<Option<Target>> {
        let Scan {
            space,
            range,
            routing,
            ..
        } = &self.request;
        if space.kind != KeyspaceKind::LocalIndex {
            let target = database.locate_key(*space, &range.start).await?;
            return Ok(contains_range(target.bounds(), *space, range).then_some(target));
        }
        let target = database.locate(space.dataspace, &routing.start).await?;
        let limit = target.bounds().range.end.as_ref();
        let has_all =
            limit.is_none_or(|limit| routing.end.as_ref().is_some_and(|end| end <= limit));
        Ok(has_all.then_some(target))
    }

    /// One leg for each of its shards, the last to be read first.
    async fn divide(&self, database: &Database) -> Result<Vec<Leg>> {
        let Scan {
            space,
            range,
            routing,
            reverse,
            ..
        } = &self.request;
        let bounds = Bounds {
            dataspace: space.dataspace,
            range: match space.kind {
                KeyspaceKind::LocalIndex => routing.clone(),
                _ => space.routing_range(range),
            },
        };
        let leg = |(_, part): (Target, Bounds)| {
            Some(Leg::new(Scan {
                range: part.slice(*space)?.intersection(range)?,
                routing: part.range,
                ..self.request
            }))
        };
        let mut legs: Vec<_> = database
            .divide(&bounds)
            .await?
            .into_iter()
            .filter_map(leg)
            .collect();
        if !reverse {
            legs.reverse();
        }
        Ok(legs)
    }
}

pub(crate) struct StoredRows {
    /// The next to be read is the last.
    legs: SmallVec<[Leg; 1]>,
    is_merged: bool,
    /// How many legs are read at once, if they are not merged.
    width: usize,
}

impl StoredRows {
    pub fn new(space: Keyspace, range: KeyRange, reverse: bool, at: CommitTs) -> StoredRows {
        let request = Scan {
            space,
            range,
            routing: KeyRange::ALL,
            reverse,
            at,
            max_rows: 0,
        };
        StoredRows {
            legs: smallvec![Leg::new(request)],
            is_merged: space.kind == KeyspaceKind::LocalIndex,
            width: 1,
        }
    }

    /// Limits a new scan of a local index to sorted ranges of routing keys. Those of one shard become one.
    pub fn restrict(&mut self, database: &Database, routing: &[KeyRange]) {
        let Some(whole) = self.legs.pop() else {
            return;
        };
        let routes = database.master().routes();
        let shard_of = |range: &KeyRange| {
            routes
                .locate(whole.request.space.dataspace, &range.start)
                .map(|route| route.id())
        };
        let joined = routing.iter().cloned().coalesce(|earlier, later| {
            if shard_of(&earlier) != shard_of(&later) && !earlier.ends_after(&later.start) {
                return Err((earlier, later));
            }
            Ok(KeyRange {
                start: earlier.start,
                end: earlier
                    .end
                    .zip(later.end)
                    .map(|(earlier, later)| earlier.max(later)),
            })
        });
        self.legs.extend(joined.map(|routing| {
            Leg::new(Scan {
                routing,
                range: whole.request.range.clone(),
                ..whole.request
            })
        }));
    }

    /// The next rows: at least one unless they are the last, and about `max_rows` at most.
    pub async fn next(&mut self, database: &Database, max_rows: usize) -> Result<ScanReply> {
        let mut search = Search::default();
        loop {
            if self.is_merged {
                self.legs.retain(|leg| !leg.is_finished());
            }
            while self.legs.last().is_some_and(Leg::is_finished) {
                self.legs.pop();
                self.width = (self.width * 2).min(MAX_WIDTH);
            }
            let needs_rows = match self.is_merged {
                true => self.legs.iter().any(Leg::needs_rows),
                false => self.legs.last().is_some_and(Leg::needs_rows),
            };
            if needs_rows {
                self.fetch(database, max_rows)
                    .await?
                    .wait(database, &mut search)
                    .await?;
                continue;
            }
            let entries = match self.legs.as_mut_slice() {
                [] => Entries::new(),
                [others @ .., leg]
                    if leg.consumed == 0 && (others.is_empty() || !self.is_merged) =>
                {
                    std::mem::take(&mut leg.fetched.entries)
                }
                legs => merge(legs, max_rows),
            };
            let is_complete = self.legs.iter().rev().all(Leg::is_finished);
            return Ok(ScanReply {
                entries,
                is_complete,
            });
        }
    }

    /// Asks once for the legs that are next and have no rows, or else divides one of them.
    async fn fetch(&mut self, database: &Database, mut max_rows: usize) -> Result<Setback> {
        let mut first = self.legs.len().saturating_sub(self.width);
        if self.is_merged {
            first = 0;
            max_rows = max_rows.min((MERGED_ROWS / self.legs.len()).max(FEWEST_LEG_ROWS));
        }
        let mut setback = Setback::default();
        let mut targets = SmallVec::<[(usize, Target); 1]>::new();
        for index in (first..self.legs.len()).rev() {
            if !self.legs[index].needs_rows() {
                continue;
            }
            self.legs[index].request.max_rows = max_rows;
            let Some(target) = self.legs[index].target(database).await? else {
                let parts = Box::pin(self.legs[index].divide(database)).await?;
                self.legs.remove(index);
                self.legs.insert_many(index, parts);
                return Ok(setback);
            };
            targets.push((index, target));
        }
        let legs = &self.legs;
        let calls = targets.into_iter().map(|(index, target)| async move {
            (
                (index, target.shard()),
                database.ask(&target, &legs[index].request).await,
            )
        });
        for ((index, shard), answer) in gather(calls).await {
            match answer {
                Ok(reply) => self.legs[index].receive(reply),
                Err(rejection) => setback.note(shard, rejection),
            }
        }
        Ok(setback)
    }
}

/// Takes rows in order, until a leg has to fetch more.
fn merge(legs: &mut [Leg], max_rows: usize) -> Entries {
    let reverse = legs[0].request.reverse;
    let mut consumed: Vec<usize> = legs.iter().map(|leg| leg.consumed).collect();
    let rows = legs.iter().enumerate().map(|(index, leg)| {
        let entries = &leg.fetched.entries;
        (leg.consumed..entries.len()).map(move |position| (entries.get(position), index))
    });
    let mut batch = Entries::new();
    for ((key, value), index) in rows.kmerge_by(|left, right| (left.0.0 < right.0.0) != reverse) {
        batch.push(key, value);
        consumed[index] += 1;
        let fetched = &legs[index].fetched;
        let has_run_out = consumed[index] == fetched.entries.len() && !fetched.is_complete;
        if has_run_out || batch.len() >= max_rows || batch.bytes() >= BATCH_BYTES {
            break;
        }
    }
    for (leg, consumed) in legs.iter_mut().zip(consumed) {
        leg.consumed = consumed;
    }
    batch
}
