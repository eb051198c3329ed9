//! Sets of key ranges.

use albireo_storage::{KeyRange, Keyspace};
use serde::{Deserialize, Serialize};

/// Key ranges in any keyspaces: sorted, not empty, and neither overlapping nor touching.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spans(Vec<(Keyspace, KeyRange)>);

impl Spans {
    pub fn new(ranges: Vec<(Keyspace, KeyRange)>) -> Spans {
        Spans::merged(ranges, |earlier, later| {
            earlier.end.as_ref().is_none_or(|end| *end >= later.start)
        })
    }

    /// One range for each keyspace, from its lowest key to its highest.
    pub fn widened(self) -> Spans {
        Spans::merged(self.0, |_, _| true)
    }

    fn merged(
        mut ranges: Vec<(Keyspace, KeyRange)>,
        joins: impl Fn(&KeyRange, &KeyRange) -> bool,
    ) -> Spans {
        ranges.retain(|(_, range)| !range.is_empty());
        ranges.sort_by(|left, right| (left.0, &left.1.start).cmp(&(right.0, &right.1.start)));
        ranges.dedup_by(|(later_space, later), (earlier_space, earlier)| {
            let is_joined = later_space == earlier_space && joins(earlier, later);
            if is_joined {
                earlier.end = earlier
                    .end
                    .take()
                    .zip(later.end.take())
                    .map(|(left, right)| left.max(right));
            }
            is_joined
        });
        Spans(ranges)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &(Keyspace, KeyRange)> {
        self.0.iter()
    }

    pub fn into_ranges(self) -> Vec<(Keyspace, KeyRange)> {
        self.0
    }

    fn first_ending_after(&self, space: Keyspace, key: &[u8]) -> Option<&KeyRange> {
        let index = self
            .0
            .partition_point(|(other, range)| (*other, range.ends_after(key)) < (space, true));
        self.0
            .get(index)
            .filter(|(other, _)| *other == space)
            .map(|(_, range)| range)
    }

    pub(crate) fn contains(&self, space: Keyspace, key: &[u8]) -> bool {
        self.first_ending_after(space, key)
            .is_some_and(|range| range.contains(key))
    }

    pub(crate) fn overlaps(&self, space: Keyspace, range: &KeyRange) -> bool {
        self.first_ending_after(space, &range.start)
            .is_some_and(|found| found.overlaps(range))
    }
}
