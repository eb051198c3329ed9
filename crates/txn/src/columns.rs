//! Column scans, on any node.
//!
//! A replica need not lead to be read: the leader names a log index at which every commit up to the snapshot is
//! applied, and the replica waits for that index. The shards of one disk store are then read in one scan. A shard that
//! has no usable replica here is fetched from its leader as rows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use albireo_cluster::Route;
use albireo_columnar::Scan;
use albireo_schema::Table;
use albireo_shard::{Answer, ReadBarrier, Rejection, Shard, run_blocking};
use albireo_storage::{Bounds, Entries, KeyRange, Keyspace};
use albireo_types::{ColumnId, CommitTs, NodeId, Result, ShardId, StoreId};
use itertools::{EitherOrBoth, Itertools};

use crate::cursor::StoredRows;
use crate::database::Database;
use crate::routing::Target;
use crate::transaction::{ReadView, Transaction};

/// Fetched rows and own writes become columns once there are this many of them, or this many bytes.
const FETCHED_ROWS: usize = 64 << 10;
const FETCHED_BYTES: usize = 16 << 20;

/// A replica that applies nothing for this long is not waited for.
const STALLED_AFTER: Duration = Duration::from_secs(3);

/// Where some keys of a table can be read.
#[derive(Clone, Debug)]
pub struct Placement {
    pub shard: ShardId,
    /// The shard's part of the ranges that were asked about.
    pub ranges: Vec<KeyRange>,
    /// The live nodes that have a replica.
    pub nodes: Vec<NodeId>,
    pub leader: Option<NodeId>,
    /// Of the whole shard, or 0 if that is not known.
    pub bytes: u64,
}

/// A replica on this node that has applied all that a snapshot sees within `bounds`.
pub(crate) struct Readable {
    pub replica: Arc<Shard>,
    bounds: Bounds,
    generation: u64,
}

impl Readable {
    /// Waits until the replica has applied `index`. Gives `None` if there is none here, or it cannot follow.
    pub async fn at_index(
        database: &Database,
        shard: ShardId,
        bounds: &Bounds,
        index: u64,
    ) -> Option<Readable> {
        let replica = database.host().get(shard)?;
        let mut applied = replica.group().applied_index();
        let generation = loop {
            let generation = replica.generation();
            match tokio::time::timeout(STALLED_AFTER, replica.catch_up(index, bounds)).await {
                Ok(caught_up) => break caught_up.ok().map(|()| generation)?,
                Err(_) if replica.group().applied_index() > applied => {
                    applied = replica.group().applied_index()
                }
                Err(_) => return None,
            }
        };
        Some(Readable {
            replica,
            bounds: bounds.clone(),
            generation,
        })
    }

    /// To be asked after reading: false if the replica's data was removed or replaced meanwhile.
    pub fn is_intact(&self) -> bool {
        self.replica.generation() == self.generation && self.replica.covers(&self.bounds)
    }
}

/// What a scan reads, whatever the keys.
struct Source {
    space: Keyspace,
    table: Table,
    columns: Vec<ColumnId>,
    at: CommitTs,
    /// Sorted.
    own_writes: Entries,
}

/// The parts of the sorted `ranges` that lie within `bounds`.
fn clip(space: Keyspace, ranges: &[KeyRange], bounds: &Bounds) -> Vec<KeyRange> {
    let Some(slice) = bounds.slice(space) else {
        return Vec::new();
    };
    let first = ranges.partition_point(|range| !range.ends_after(&slice.start));
    let reaching = ranges[first..]
        .iter()
        .take_while(|range| slice.ends_after(&range.start));
    reaching
        .filter_map(|range| range.intersection(&slice))
        .collect()
}

/// Sorts disjoint ranges, and joins those that touch.
fn joined(mut ranges: Vec<KeyRange>) -> Vec<KeyRange> {
    ranges.sort_by(|left, right| left.start.cmp(&right.start));
    let join = |earlier: KeyRange, later: KeyRange| match earlier.end.as_ref() == Some(&later.start)
    {
        true => Ok(KeyRange {
            start: earlier.start,
            end: later.end,
        }),
        false => Err((earlier, later)),
    };
    ranges.into_iter().coalesce(join).collect()
}

impl Transaction {
    /// Reads the column copy of a table, which holds exactly the rows that scans of the sorted, disjoint `ranges` would.
    pub async fn column_scan(
        &mut self,
        view: &ReadView,
        space: Keyspace,
        ranges: &[KeyRange],
        table: &Table,
        columns: &[ColumnId],
    ) -> Result<Scan> {
        self.note_read(view, space, ranges);
        let mut copy_memory = self.database.memory().reservation();
        let mut scans = Vec::new();
        // Own writes may be larger than memory, so they are taken a window of keys at a time. A scan keeps only the
        // columns that it reads.
        let mut next_start = Some(Vec::new());
        while let Some(start) = next_start.take() {
            let mut window = KeyRange { start, end: None };
            let mut own_writes = Entries::new();
            if let Some(log) = self.buffer.logs.get_mut(&space) {
                let mut sorted = log.sorted(log.length_before(view.step), &window, false)?;
                sorted.fill(&mut own_writes, FETCHED_BYTES)?;
                next_start = sorted.peek().map(|(key, _)| key.to_vec());
            }
            copy_memory.resize(own_writes.heap_size())?;
            window.end.clone_from(&next_start);
            let inside = ranges
                .iter()
                .filter_map(|range| range.intersection(&window));
            let inside: Vec<_> = inside.collect();
            let source = Source {
                space,
                table: table.clone(),
                columns: columns.to_vec(),
                at: view.timestamp(),
                own_writes,
            };
            scans.push(
                self.database
                    .scan_columns(Arc::new(source), &inside)
                    .await?,
            );
        }
        Scan::chain(scans)
    }
}

impl Database {
    /// A column scan for a transaction on another node, which keeps a view at `at` open.
    pub async fn column_scan(
        &self,
        space: Keyspace,
        ranges: &[KeyRange],
        table: &Table,
        columns: &[ColumnId],
        at: CommitTs,
    ) -> Result<Scan> {
        let source = Source {
            space,
            table: table.clone(),
            columns: columns.to_vec(),
            at,
            own_writes: Entries::new(),
        };
        self.scan_columns(Arc::new(source), ranges).await
    }

    /// By the cached routes, the shards that have keys of the sorted, disjoint `ranges`, in key order. A dataspace that
    /// this node has not heard of yet is placed on this node, whose scan then finds it.
    pub fn placement(&self, space: Keyspace, ranges: &[KeyRange]) -> Vec<Placement> {
        let master = self.master();
        if master.routes().locate(space.dataspace, &[]).is_none() {
            return vec![Placement {
                shard: ShardId::default(),
                ranges: ranges.to_vec(),
                nodes: vec![self.node_id()],
                leader: None,
                bytes: 0,
            }];
        }
        let place = |(route, ranges): (Arc<Route>, _)| Placement {
            shard: route.id(),
            ranges,
            nodes: route
                .replicas
                .iter()
                .map(|store| store.node())
                .filter(|&node| master.is_live(node))
                .unique()
                .collect(),
            leader: Some(route.leader().node()).filter(|&node| master.is_live(node)),
            bytes: route.bytes(),
        };
        self.routes_of(space, ranges).map(place).collect()
    }

    fn routes_of(
        &self,
        space: Keyspace,
        ranges: &[KeyRange],
    ) -> impl Iterator<Item = (Arc<Route>, Vec<KeyRange>)> {
        let hull = ranges
            .first()
            .zip(ranges.last())
            .map(|(first, last)| KeyRange {
                start: first.start.clone(),
                end: last.end.clone(),
            });
        let routes = hull.map(|hull| {
            self.master()
                .routes()
                .overlapping(space.dataspace, &space.routing_range(&hull))
        });
        routes.into_iter().flatten().filter_map(move |route| {
            let ranges = clip(space, ranges, &route.descriptor.bounds);
            (!ranges.is_empty()).then_some((route, ranges))
        })
    }

    /// This node's replica, if it has one that can follow the leader up to `at`.
    pub(crate) async fn readable(
        &self,
        target: &Target,
        barrier: &ReadBarrier,
    ) -> Answer<Option<Readable>> {
        if self.host().get(target.shard()).is_none() {
            return Ok(None);
        }
        let index = self.ask(target, barrier).await?;
        Ok(Readable::at_index(self, target.shard(), &barrier.bounds, index).await)
    }

    async fn scan_columns(&self, source: Arc<Source>, ranges: &[KeyRange]) -> Result<Scan> {
        let (space, at) = (source.space, source.at);
        self.know(space.dataspace).await?;
        let within_shard = |(route, _): (Arc<Route>, _)| route.descriptor.bounds.clone();
        let shards = self.routes_of(space, ranges).map(within_shard).collect();
        let parts = self.on_each_shard(shards, |target, bounds| async move {
            let ranges = clip(space, ranges, &bounds);
            let barrier = ReadBarrier {
                bounds,
                space: Some(space),
                at,
            };
            let readable = match ranges.is_empty() {
                true => None,
                false => self.readable(&target, &barrier).await?,
            };
            Ok::<_, Rejection>((readable, ranges))
        });

        let mut stores = BTreeMap::<StoreId, (Vec<Readable>, Vec<KeyRange>)>::new();
        let mut elsewhere = Vec::new();
        for (readable, ranges) in parts.await? {
            let Some(readable) = readable else {
                elsewhere.extend(ranges);
                continue;
            };
            let store = stores.entry(readable.replica.store_id()).or_default();
            store.0.push(readable);
            store.1.extend(ranges);
        }

        let mut scans = Vec::new();
        for (replicas, ranges) in stores.into_values() {
            let (copy, ranges) = (replicas[0].replica.columns().clone(), joined(ranges));
            let (source, wanted) = (source.clone(), ranges.clone());
            let scan = run_blocking(move || {
                copy.scan(
                    space,
                    &wanted,
                    &source.table,
                    &source.columns,
                    at,
                    &source.own_writes,
                )
            })
            .await;
            match replicas.iter().all(Readable::is_intact) {
                true => scans.push(scan?),
                false => elsewhere.extend(ranges),
            }
        }
        for range in joined(elsewhere) {
            self.fetch_columns(&source, range, &mut scans).await?;
        }
        match scans.len() {
            0 => Scan::from_rows(
                &source.table,
                &source.columns,
                &Entries::new(),
                self.memory(),
            ),
            1 => Ok(scans.remove(0)),
            _ => Scan::chain(scans),
        }
    }

    async fn fetch_columns(
        &self,
        source: &Arc<Source>,
        mut range: KeyRange,
        scans: &mut Vec<Scan>,
    ) -> Result<()> {
        let mut stored = StoredRows::new(source.space, range.clone(), false, source.at);
        let mut is_complete = false;
        while !is_complete {
            let mut rows = Entries::new();
            while !is_complete && rows.len() < FETCHED_ROWS && rows.bytes() < FETCHED_BYTES {
                let reply = stored.next(self, FETCHED_ROWS - rows.len()).await?;
                reply
                    .entries
                    .iter()
                    .for_each(|(key, value)| rows.push(key, value));
                is_complete = reply.is_complete;
            }
            let mut covered = range.clone();
            if let Some((_, last)) = rows.bounds().filter(|_| !is_complete) {
                range.start = KeyRange::key_after(last);
                covered.end = Some(range.start.clone());
            }
            let (source, memory) = (source.clone(), self.memory().clone());
            let convert = move || {
                let rows = overlay(rows, &source.own_writes, &covered);
                Scan::from_rows(&source.table, &source.columns, &rows, &memory)
            };
            scans.push(run_blocking(convert).await?);
        }
        Ok(())
    }
}

/// The sorted `rows` of `range`, with those of the sorted `writes` that lie in it on top.
fn overlay(rows: Entries, writes: &Entries, range: &KeyRange) -> Entries {
    let first = writes.lower_bound(&range.start);
    let end = range
        .end
        .as_ref()
        .map_or(writes.len(), |end| writes.lower_bound(end));
    if first >= end {
        return rows;
    }
    let writes = (first..end).map(|index| (writes.key(index), writes.value(index)));
    let mut merged = Entries::new();
    for pair in rows
        .writes()
        .merge_join_by(writes, |row, write| row.0.cmp(write.0))
    {
        let (EitherOrBoth::Left(newest)
        | EitherOrBoth::Right(newest)
        | EitherOrBoth::Both(_, newest)) = pair;
        merged.push_write(newest.0, newest.1);
    }
    merged
}
