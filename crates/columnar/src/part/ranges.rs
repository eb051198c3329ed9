//! Which rows of a part lie in some key ranges. Ranges are always sorted and disjoint.

use albireo_storage::KeyRange;
use albireo_types::Result;

use super::{Bitmap, Source};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coverage {
    Nothing,
    Partial,
    Whole,
}

/// The ranges that reach the keys from `first` to `last`.
fn reaching<'a>(ranges: &'a [KeyRange], first: &[u8], last: &[u8]) -> &'a [KeyRange] {
    let rest = &ranges[ranges.partition_point(|range| !range.ends_after(first))..];
    &rest[..rest.partition_point(|range| &range.start[..] <= last)]
}

pub(crate) fn coverage(ranges: &[KeyRange], first: &[u8], last: &[u8]) -> Coverage {
    match reaching(ranges, first, last) {
        [] => Coverage::Nothing,
        [only] if only.contains(first) && only.contains(last) => Coverage::Whole,
        _ => Coverage::Partial,
    }
}

pub(crate) fn contains(ranges: &[KeyRange], key: &[u8]) -> bool {
    !reaching(ranges, key, key).is_empty()
}

/// Sorts ranges, and joins those that touch, so that a part that spans neighbouring shards is wholly inside one.
pub(crate) fn joined(ranges: &[KeyRange]) -> Vec<KeyRange> {
    let mut sorted: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).collect();
    sorted.sort_by_key(|range| &range.start);
    let mut joined: Vec<KeyRange> = Vec::new();
    for range in sorted {
        match joined.last_mut() {
            Some(last) if last.end.as_ref().is_none_or(|end| *end >= range.start) => {
                let ends = last.end.take().zip(range.end.clone());
                last.end = ends.map(|(left, right)| left.max(right));
            }
            _ => joined.push(range.clone()),
        }
    }
    joined
}

impl Source {
    pub fn coverage(&self, ranges: &[KeyRange]) -> Coverage {
        let (first, last) = self.key_bounds();
        coverage(ranges, first, last)
    }

    /// Adds the rows that are outside `ranges` to `rows`. Of a part in key order, this reads only the blocks of the
    /// index in which a range begins or ends.
    pub fn find_outside(&self, ranges: &[KeyRange], rows: &mut Bitmap) -> Result<()> {
        let (block_rows, is_in_key_order) = match self {
            Self::Run(run) => (run.len(), true),
            Self::Segment(segment) => {
                let description = &segment.description;
                (description.block_rows, description.sorted_by_key)
            }
        };
        for (block, span) in self.key_spans().iter().enumerate() {
            let offset = block * block_rows;
            let length = block_rows.min(self.rows() - offset);
            let index = match coverage(ranges, &span.first, &span.last) {
                Coverage::Whole => continue,
                Coverage::Nothing if is_in_key_order => {
                    rows.insert_all(offset..offset + length);
                    continue;
                }
                _ => self.key_block(block)?,
            };
            let mut add = |start: usize, end: usize| {
                if is_in_key_order {
                    rows.insert_all(offset + start..offset + end);
                } else {
                    let positions = &index.positions.values()[start..end];
                    positions
                        .iter()
                        .for_each(|&position| rows.insert(position as usize));
                }
            };
            let mut next = 0;
            for range in reaching(ranges, &span.first, &span.last) {
                add(next, index.lower_bound(&range.start, next..length));
                let end = range.end.as_ref();
                next = end.map_or(length, |end| index.lower_bound(end, next..length));
            }
            add(next, length);
        }
        Ok(())
    }
}
