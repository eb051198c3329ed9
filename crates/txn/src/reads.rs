//! What a SERIALIZABLE transaction has read.

use std::collections::BTreeSet;

use albireo_shard::Spans;
use albireo_storage::{KeyRange, Keyspace};

/// Beyond this size the set keeps one range for each keyspace, which may refuse a commit needlessly but is never wrong.
const MAX_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct ReadSet {
    ranges: Vec<(Keyspace, KeyRange)>,
    bytes: usize,
}

fn size(range: &KeyRange) -> usize {
    size_of::<(Keyspace, KeyRange)>() + range.start.len() + range.end.as_ref().map_or(0, Vec::len)
}

impl ReadSet {
    pub fn add_key(&mut self, space: Keyspace, key: &[u8]) {
        self.add_range(space, KeyRange::inclusive(key, key));
    }

    pub fn add_range(&mut self, space: Keyspace, range: KeyRange) {
        self.bytes += size(&range);
        self.ranges.push((space, range));
        if self.bytes > MAX_BYTES {
            let mut spans = std::mem::take(self).into_spans();
            let measure = |spans: &Spans| spans.iter().map(|(_, range)| size(range)).sum::<usize>();
            if measure(&spans) > MAX_BYTES / 2 {
                spans = spans.widened();
            }
            self.bytes = measure(&spans).min(MAX_BYTES / 2);
            self.ranges = spans.into_ranges();
        }
    }

    pub fn covers(&self, space: Keyspace, key: &[u8]) -> bool {
        let mut ranges = self.ranges.iter();
        ranges.any(|(read, range)| *read == space && range.contains(key))
    }

    pub fn keyspaces(&self) -> BTreeSet<Keyspace> {
        self.ranges.iter().map(|(space, _)| *space).collect()
    }

    pub fn into_spans(self) -> Spans {
        Spans::new(self.ranges)
    }
}
