//! Finds a routing key that halves a shard.

use std::ops::ControlFlow;

use albireo_types::{DataspaceId, Result};

use crate::bounds::Bounds;
use crate::keyspace::{KeyRange, Keyspace, PREFIX_LENGTH};
use crate::store::Store;

/// Estimates are too coarse for a shard of up to this many keys, so it is read instead.
const COUNTED_KEYS: usize = 20_000;

/// A table boundary is taken if it leaves each side at least one part in this many.
const PARTS_AT_TABLE_BOUNDARY: u64 = 4;

/// The search ends within one part in this many of the middle.
const PARTS_OF_TOLERANCE: u64 = 50;

/// Each step at least halves the gap between two keys, and as a rule the number of keys in it.
const MAX_STEPS: usize = 256;

/// Of the places that have so many bytes below them, the one nearest to half of `total`.
fn nearest_to_half<K>(places: impl Iterator<Item = (K, u64)>, total: u64) -> Option<(K, u64)> {
    places.min_by_key(|(_, below)| below.abs_diff(total / 2))
}

/// A key above `low` and not above `high`, about halfway between them. `low` must be the lower.
fn between(low: &[u8], high: &[u8]) -> Vec<u8> {
    let shared = low.iter().zip(high).take_while(|(a, b)| a == b).count();
    let number = |key: &[u8]| {
        let byte = |index: usize| key.get(shared + index).copied().unwrap_or(0);
        u64::from_be_bytes(std::array::from_fn(byte))
    };
    let middle = number(low).midpoint(number(high));
    let key = [&high[..shared], &middle.to_be_bytes()].concat();
    match low < &key[..] && &key[..] <= high {
        true => key,
        false => high.to_vec(),
    }
}

fn part(bounds: &Bounds, start: &[u8], end: Option<&[u8]>) -> Bounds {
    Bounds {
        dataspace: bounds.dataspace,
        range: KeyRange {
            start: start.to_vec(),
            end: end.or(bounds.range.end.as_deref()).map(<[u8]>::to_vec),
        },
    }
}

impl Store {
    /// A routing key with about half of the bytes within `bounds` on each side, by preference a table boundary.
    /// `None` if there are not two routing keys.
    pub fn middle_key(&self, bounds: &Bounds) -> Result<Option<Vec<u8>>> {
        let spaces = self.routed_keyspaces(bounds);
        if let Some(keys) = self.few_keys(&spaces, bounds)? {
            return Ok(middle_of_few(bounds, keys));
        }
        let (Some(low), Some(high)) = (
            self.outermost_key(&spaces, bounds, false)?,
            self.outermost_key(&spaces, bounds, true)?,
        ) else {
            return Ok(None);
        };
        let mut total = 0;
        let mut starts = Vec::new();
        for &space in &spaces {
            starts.push((space.routing_key(&[]).into_vec(), total));
            total += self.sum_slices(&[space], bounds);
        }
        starts.retain(|(start, _)| low < *start && *start <= high);
        match table_boundary(bounds, starts, total) {
            Some(boundary) => Ok(Some(boundary)),
            None => self.bisect(&spaces, bounds, (low, high), total),
        }
    }

    /// Narrows the gap between two keys that exist, keeping the middle between them.
    fn bisect(
        &self,
        spaces: &[Keyspace],
        bounds: &Bounds,
        (mut low, mut high): (Vec<u8>, Vec<u8>),
        total: u64,
    ) -> Result<Option<Vec<u8>>> {
        let mut tried = Vec::new();
        while low < high && tried.len() < MAX_STEPS {
            let probe = between(&low, &high);
            let lower = part(bounds, &bounds.range.start, Some(&probe));
            let upper = part(bounds, &probe, None);
            let (Some(before), Some(after)) = (
                self.outermost_key(spaces, &lower, true)?,
                self.outermost_key(spaces, &upper, false)?,
            ) else {
                break;
            };
            let below = self.sum_slices(spaces, &lower);
            tried.push((after.clone(), below));
            if below.abs_diff(total / 2) <= total / PARTS_OF_TOLERANCE {
                break;
            }
            match below < total / 2 {
                true => low = after,
                false => high = before,
            }
        }
        Ok(nearest_to_half(tried.into_iter(), total).map(|(key, _)| key))
    }

    /// The lowest routing key within `bounds`, or the highest.
    fn outermost_key(
        &self,
        spaces: &[Keyspace],
        bounds: &Bounds,
        highest: bool,
    ) -> Result<Option<Vec<u8>>> {
        let mut keys = Vec::new();
        for &space in spaces {
            let Some(slice) = bounds.slice(space) else {
                continue;
            };
            let mut iterator = self.newest_iterator(space, &slice);
            match highest {
                true => iterator.seek_to_last(),
                false => iterator.seek_to_first(),
            }
            self.checked(iterator.status())?;
            keys.extend(
                iterator
                    .key()
                    .map(|key| space.routing_key(&key[PREFIX_LENGTH..])),
            );
        }
        let keys = keys.into_iter();
        Ok(if highest { keys.max() } else { keys.min() }.map(|key| key.into_vec()))
    }

    /// The routing key and the size of each row, unless there are too many.
    fn few_keys(&self, spaces: &[Keyspace], bounds: &Bounds) -> Result<Option<Vec<SizedKey>>> {
        let mut keys = Vec::new();
        let mut unvisited = COUNTED_KEYS;
        for &space in spaces {
            let Some(slice) = bounds.slice(space) else {
                continue;
            };
            self.scan_newest(space, &slice, |key, value, _| {
                let bytes = value.map(|value| (PREFIX_LENGTH + key.len() + value.len()) as u64);
                keys.extend(bytes.map(|bytes| (space.routing_key(key).into_vec(), bytes)));
                unvisited -= 1;
                Ok(match unvisited {
                    0 => ControlFlow::Break(()),
                    _ => ControlFlow::Continue(()),
                })
            })?;
            if unvisited == 0 {
                return Ok(None);
            }
        }
        Ok(Some(keys))
    }
}

type SizedKey = (Vec<u8>, u64);

fn middle_of_few(bounds: &Bounds, mut keys: Vec<SizedKey>) -> Option<Vec<u8>> {
    keys.sort_unstable();
    let total = keys.iter().map(|(_, bytes)| bytes).sum();
    let mut below = 0;
    let (mut places, mut starts) = (Vec::new(), Vec::new());
    for pair in keys.windows(2) {
        let ((previous, bytes), (key, _)) = (&pair[0], &pair[1]);
        below += bytes;
        if previous != key {
            places.push((key, below));
        }
        if let Some(storage) = key
            .first_chunk::<8>()
            .filter(|storage| !previous.starts_with(*storage))
        {
            starts.push((storage.to_vec(), below));
        }
    }
    table_boundary(bounds, starts, total)
        .or_else(|| nearest_to_half(places.into_iter(), total).map(|(key, _)| key.clone()))
}

/// The best of `starts`, the routing keys at which keyspaces begin, if it is even enough. Only in the default
/// dataspace do keyspaces follow one another.
fn table_boundary(bounds: &Bounds, starts: Vec<SizedKey>, total: u64) -> Option<Vec<u8>> {
    let (start, below) = nearest_to_half(starts.into_iter(), total)?;
    let is_even = below.min(total - below) * PARTS_AT_TABLE_BOUNDARY >= total;
    (bounds.dataspace == DataspaceId::DEFAULT && is_even).then_some(start)
}
