//! Gives each row the number of its group, a column at a time.
//!
//! Integer keys whose ranges fit 63 bits together are packed into one. Each such pack, and each other
//! key, is numbered on its own, and then the numbers are paired up and numbered again. So small ranges
//! and dictionary codes end in array lookups, with no hashing.

use albireo_types::{Error, KeyOrder, Result, SqlState};

use super::interner::{BytesInterner, IntegerInterner};
use crate::data::{CHUNK_ROWS, Chunk, Picks, Shape};
use crate::kernel::{Compiled, Kernel, Pack};

/// Keys below this always index an array.
const SMALL_DOMAIN: u64 = 1 << 16;
const LARGEST_DIRECT_DOMAIN: u64 = 1 << 26;

pub struct Groups {
    parts: Vec<Part>,
    /// One for each part after the first.
    pairs: Vec<IntegerInterner>,
    /// The keys of each group as its first row had them, in the order of the groups.
    keys: Vec<Chunk>,
    key_bytes: usize,
    count: usize,
}

enum Part {
    Packed(Kernel, IntegerInterner),
    Bytes(Kernel, Box<BytesInterner>),
}

impl Groups {
    /// `rows` is an estimate of how many it will see.
    pub fn new(shapes: &[Shape], rows: f64) -> Self {
        Self::using_share(shapes, rows, 1.0)
    }

    /// For when the first key is expected to stay within this share of its range, at the low end.
    pub fn using_share(shapes: &[Shape], rows: f64, share: f64) -> Self {
        let mut parts = Vec::new();
        let mut packs: Vec<Pack> = Vec::new();
        for (position, shape) in shapes.iter().enumerate() {
            let key = Compiled::input(position, *shape).numbered().sortable();
            let mut fresh = Pack::default();
            if !packs
                .iter_mut()
                .chain([&mut fresh])
                .any(|pack| pack.try_push(&key, KeyOrder::ASCENDING))
            {
                parts.push(Part::Bytes(key.kernel, Box::default()));
            }
            packs.extend((!fresh.is_empty()).then_some(fresh));
        }
        parts.extend(packs.into_iter().map(|pack| {
            let domain = (pack.domain() as f64 * share).ceil() as u64;
            let is_dense = domain <= LARGEST_DIRECT_DOMAIN && domain as f64 <= 8.0 * rows;
            let interner = IntegerInterner::new(if is_dense { domain } else { SMALL_DOMAIN });
            Part::Packed(pack.finish().kernel, interner)
        }));
        Self {
            pairs: parts
                .iter()
                .skip(1)
                .map(|_| IntegerInterner::new(SMALL_DOMAIN))
                .collect(),
            parts,
            keys: Vec::new(),
            key_bytes: 0,
            count: usize::from(shapes.is_empty()),
        }
    }

    /// With no keys there is always one group.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The group of each row.
    pub fn assign(&mut self, keys: &Chunk) -> Result<Vec<u32>> {
        let (ids, first_rows) = self.number(keys)?;
        if !first_rows.is_empty() {
            let new_keys = keys.select(&first_rows).compact()?;
            self.key_bytes += new_keys.bytes();
            self.keys.push(new_keys);
        }
        Ok(ids)
    }

    /// The group of each row, and the rows that start new groups. The keys are not kept.
    pub fn number(&mut self, keys: &Chunk) -> Result<(Vec<u32>, Picks)> {
        let Some((first, others)) = self.parts.split_first_mut() else {
            return Ok((vec![0; keys.rows], Picks::default()));
        };
        if self.count + keys.rows.max(CHUNK_ROWS) >= u32::MAX as usize {
            return Err(Error::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                "too many groups",
            ));
        }
        let (mut ids, mut count) = first.intern(keys)?;
        for (part, interner) in others.iter_mut().zip(&mut self.pairs) {
            let (part_ids, _) = part.intern(keys)?;
            let pairs: Vec<u64> = ids
                .iter()
                .zip(&part_ids)
                .map(|(&a, &b)| interleave(a, b))
                .collect();
            (ids, count) = (interner.intern(&pairs), interner.count());
        }
        let new_groups = count - self.count;
        let mut first_rows = vec![0u32; new_groups + 1];
        let mut found = 0;
        for (row, &id) in ids.iter().enumerate() {
            if found == new_groups {
                break;
            }
            first_rows[found] = row as u32;
            found += usize::from(id as usize == self.count + found);
        }
        first_rows.truncate(new_groups);
        self.count = count;
        Ok((ids, first_rows.into()))
    }

    /// Takes in the groups of another, by some of its keys, and gives the number that each has here.
    pub fn absorb(&mut self, other: &Self, positions: &[usize]) -> Result<Vec<u32>> {
        if self.parts.is_empty() {
            return Ok(vec![0; other.count]);
        }
        let mut ids = Vec::with_capacity(other.count);
        for keys in &other.keys {
            ids.extend(self.assign(&keys.with_columns(positions))?);
        }
        Ok(ids)
    }

    pub fn keys(&self) -> &[Chunk] {
        &self.keys
    }

    pub fn into_keys(self) -> Vec<Chunk> {
        self.keys
    }

    pub fn bytes(&self) -> usize {
        let parts = self.parts.iter().map(|part| match part {
            Part::Packed(_, interner) => interner.bytes(),
            Part::Bytes(_, interner) => interner.bytes(),
        });
        self.key_bytes
            + parts
                .chain(self.pairs.iter().map(IntegerInterner::bytes))
                .sum::<usize>()
    }
}

impl Part {
    /// The rows' numbers, and how many numbers there are now.
    fn intern(&mut self, keys: &Chunk) -> Result<(Vec<u32>, usize)> {
        match self {
            Self::Bytes(key, interner) => {
                Ok((interner.intern(&key.evaluate(keys)?), interner.count()))
            }
            Self::Packed(key, interner) => {
                let packed = key.evaluate(keys)?.integers::<i64>();
                Ok((
                    interner.intern(packed.inner().typed_data()),
                    interner.count(),
                ))
            }
        }
    }
}

/// One number for a pair, which is small if both are.
#[inline(always)]
fn interleave(a: u32, b: u32) -> u64 {
    let (a, b) = (u64::from(a), u64::from(b));
    (a & 0xFF) | (b & 0xFF) << 8 | (a >> 8) << 16 | (b >> 8) << 40
}
