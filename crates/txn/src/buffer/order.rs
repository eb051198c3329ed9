//! Reads the held writes of a log in key order.
//!
//! Each run lists a stretch of the log's positions, sorted by key. A new run swallows the earlier ones that are not
//! much larger, so there are few, and a transaction that alternates writes and scans does not sort everything each time.

use std::ops::Range;

use albireo_storage::KeyRange;
use smallvec::SmallVec;

use super::held::Pages;
use super::log::Position;

struct Run {
    covers: Range<Position>,
    /// Ordered by key, then by position.
    sorted: Vec<Position>,
}

#[derive(Default)]
pub(super) struct SortedRuns(Vec<Run>);

impl SortedRuns {
    /// Makes the runs cover the positions from `start` up to at least `end`.
    pub fn cover(&mut self, pages: &Pages, start: Position, end: Position) {
        let mut covers = self.0.last().map_or(start, |run| run.covers.end)..end;
        if covers.is_empty() {
            return;
        }
        while let Some(run) = self.0.pop_if(|run| run.covers.len() <= 2 * covers.len()) {
            covers.start = run.covers.start;
        }
        self.0.push(Run {
            sorted: sort(pages, covers.clone()),
            covers,
        });
    }

    pub fn truncate(&mut self, length: Position) {
        self.0.retain(|run| run.covers.start < length);
        if let Some(run) = self.0.last_mut().filter(|run| run.covers.end > length) {
            run.covers.end = length;
            run.sorted.retain(|&position| position < length);
        }
    }

    pub fn merge<'a>(
        &'a self,
        pages: &'a Pages,
        ascending: Position,
        length: Position,
        range: &KeyRange,
        reverse: bool,
    ) -> Merge<'a> {
        let ascending = ascending.min(length);
        let end = range
            .end
            .as_deref()
            .map_or(ascending, |end| pages.lower_bound(ascending, end));
        let mut sources = SmallVec::new();
        sources.push(Source::Ascending(
            pages.lower_bound(ascending, &range.start)..end,
        ));
        for run in self.0.iter().filter(|run| run.covers.start < length) {
            let rest = &run.sorted[run
                .sorted
                .partition_point(|&position| pages.key(position) < &range.start[..])..];
            let within = rest.partition_point(|&position| range.ends_after(pages.key(position)));
            sources.push(Source::Run(rest[..within].iter()));
        }
        let heads = sources
            .iter_mut()
            .map(|source: &mut Source<'a>| source.next(length, reverse))
            .collect();
        Merge {
            pages,
            sources,
            heads,
            length,
            reverse,
        }
    }
}

/// Compares copies of the first bytes in which the keys differ, since following each position would miss the cache.
pub(super) fn sort(pages: &Pages, positions: Range<Position>) -> Vec<Position> {
    let first = pages.key(positions.start);
    let shared = positions.clone().fold(first.len(), |shared, position| {
        first[..shared]
            .iter()
            .zip(pages.key(position))
            .take_while(|(left, right)| left == right)
            .count()
    });
    let abbreviate = |position| {
        let rest = &pages.key(position)[shared..];
        let mut bytes = [0; 16];
        let length = rest.len().min(bytes.len());
        bytes[..length].copy_from_slice(&rest[..length]);
        let number = u128::from_be_bytes(bytes);
        ((number >> 64) as u64, number as u64, position)
    };
    let mut abbreviated: Vec<_> = positions.map(abbreviate).collect();
    abbreviated.sort_unstable();
    for ties in abbreviated.chunk_by_mut(|left, right| (left.0, left.1) == (right.0, right.1)) {
        ties.sort_by(|left, right| pages.key(left.2).cmp(pages.key(right.2)));
    }
    abbreviated
        .iter()
        .map(|&(_, _, position)| position)
        .collect()
}

enum Source<'a> {
    Ascending(Range<Position>),
    Run(std::slice::Iter<'a, Position>),
}

impl Source<'_> {
    #[inline]
    fn next(&mut self, length: Position, reverse: bool) -> Option<Position> {
        match (self, reverse) {
            (Source::Ascending(positions), false) => positions.next(),
            (Source::Ascending(positions), true) => positions.next_back(),
            (Source::Run(positions), false) => {
                positions.find(|&&position| position < length).copied()
            }
            (Source::Run(positions), true) => {
                positions.rfind(|&&position| position < length).copied()
            }
        }
    }
}

/// Yields each key once, with its newest value, or `None` if that is a deletion.
pub(crate) struct Merge<'a> {
    pages: &'a Pages,
    sources: SmallVec<[Source<'a>; 4]>,
    heads: SmallVec<[Option<Position>; 4]>,
    length: Position,
    reverse: bool,
}

impl<'a> Iterator for Merge<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    fn next(&mut self) -> Option<Self::Item> {
        let pages = self.pages;
        let keys = self
            .heads
            .iter()
            .flatten()
            .map(|&position| pages.key(position));
        let key = if self.reverse { keys.max() } else { keys.min() }?;
        let mut newest = 0;
        for (source, head) in self.sources.iter_mut().zip(&mut self.heads) {
            while let Some(position) = head.filter(|&position| pages.key(position) == key) {
                newest = newest.max(position);
                *head = source.next(self.length, self.reverse);
            }
        }
        Some((key, pages.value(newest)))
    }
}
