//! What a SERIALIZABLE transaction has read.

use std::collections::BTreeSet;

use albireo_shard::Spans;
use albireo_storage::{KeyRange, Keyspace, KeyspaceKind};

/// Beyond this size the set keeps one range for each keyspace, which may refuse a commit needlessly but is never wrong.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct ReadSet {
    keys: Ranges,
    /// For each local index, the routing keys of the shards that were read, which its own keys do not tell.
    routings: Ranges,
}

#[derive(Default)]
struct Ranges {
    ranges: Vec<(Keyspace, KeyRange)>,
    bytes: usize,
}

fn size(range: &KeyRange) -> usize {
    size_of::<(Keyspace, KeyRange)>() + range.start.len() + range.end.as_ref().map_or(0, Vec::len)
}

impl Ranges {
    fn add(&mut self, space: Keyspace, range: KeyRange) {
        self.bytes += size(&range);
        self.ranges.push((space, range));
        if self.bytes > MAX_BYTES {
            let mut spans = self.take_spans();
            let measure = |spans: &Spans| spans.iter().map(|(_, range)| size(range)).sum::<usize>();
            if measure(&spans) > MAX_BYTES / 2 {
                spans = spans.widened();
            }
            self.bytes = measure(&spans).min(MAX_BYTES / 2);
            self.ranges = spans.into_ranges();
        }
    }

    fn take_spans(&mut self) -> Spans {
        Spans::new(std::mem::take(self).ranges)
    }
}

impl ReadSet {
    pub fn add_key(&mut self, space: Keyspace, key: &[u8]) {
        if space.kind == KeyspaceKind::LocalIndex {
            let routing_key = space.routing_key(key);
            self.add_routing(space, KeyRange::inclusive(&routing_key, &routing_key));
        }
        self.add_range(space, KeyRange::inclusive(key, key));
    }

    /// A range of a local index needs [`ReadSet::add_routing`] too.
    pub fn add_range(&mut self, space: Keyspace, range: KeyRange) {
        self.keys.add(space, range);
    }

    pub fn add_routing(&mut self, space: Keyspace, routing: KeyRange) {
        self.routings.add(space, routing);
    }

    pub fn covers(&self, space: Keyspace, key: &[u8]) -> bool {
        let mut ranges = self.keys.ranges.iter();
        ranges.any(|(read, range)| *read == space && range.contains(key))
    }

    pub fn keyspaces(&self) -> BTreeSet<Keyspace> {
        self.keys.ranges.iter().map(|(space, _)| *space).collect()
    }

    pub fn routings(&self, space: Keyspace) -> impl Iterator<Item = &KeyRange> {
        let routings = self.routings.ranges.iter();
        routings
            .filter(move |(read, _)| *read == space)
            .map(|(_, routing)| routing)
    }

    /// Leaves the routings, merged.
    pub fn take_spans(&mut self) -> Spans {
        self.routings.ranges = self.routings.take_spans().into_ranges();
        self.keys.take_spans()
    }
}
