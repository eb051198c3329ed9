//! A bitmap over integer keys: exact where they are dense, a one-hash bloom filter where they are not.

use arrow::buffer::BooleanBuffer;

use crate::data::{Column, Range, bits};

pub struct KeySet {
    words: Vec<u64>,
    low: i64,
    high: i64,
    placement: Placement,
}

#[derive(Clone, Copy)]
enum Placement {
    /// A key's bit is its distance from the lowest. Keys outside get the clear bit `beyond`.
    Exact {
        beyond: u64,
    },
    Hashed {
        shift: u32,
    },
}

impl KeySet {
    /// What a set and its ranks take at most, beyond a small minimum.
    pub const MOST_BYTES_PER_KEY: usize = 48;

    pub fn new(keys: &[i64]) -> Self {
        let low = keys.iter().copied().min().unwrap_or(0);
        let high = keys.iter().copied().max().unwrap_or(0);
        let (count, span) = (keys.len() as u64, high.abs_diff(low));
        let (placement, bits) = if span < (256 * count).max(1 << 18) {
            (Placement::Exact { beyond: span + 1 }, span + 2)
        } else {
            let bits = (16 * count).max(1 << 16).next_power_of_two();
            let shift = 64 - bits.trailing_zeros();
            (Placement::Hashed { shift }, bits)
        };
        let mut set = Self {
            words: vec![0; bits.div_ceil(64) as usize],
            low,
            high,
            placement,
        };
        for &key in keys {
            let bit = set.bit(key);
            set.words[bit / 64] |= 1 << (bit % 64);
        }
        set
    }

    /// Whether no two keys share a bit.
    pub fn is_exact(&self) -> bool {
        matches!(self.placement, Placement::Exact { .. })
    }

    pub fn range(&self) -> Range {
        Range::new(self.low.into(), self.high.into())
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    #[inline(always)]
    pub fn bit(&self, key: i64) -> usize {
        match self.placement {
            Placement::Exact { beyond } => exact_bit(key, self.low, beyond),
            Placement::Hashed { shift } => hashed_bit(key, shift),
        }
    }

    #[inline(always)]
    fn is_set(&self, bit: usize) -> bool {
        self.words[bit / 64] >> (bit % 64) & 1 == 1
    }

    #[inline(always)]
    pub fn may_contain(&self, key: i64) -> bool {
        self.is_set(self.bit(key))
    }

    /// The rows that may be in the set. The bits of null rows mean nothing.
    pub fn test(&self, column: &Column) -> BooleanBuffer {
        let numbers: Vec<usize> = match self.placement {
            Placement::Exact { beyond } => {
                column.map_integers(|key: i64| exact_bit(key, self.low, beyond))
            }
            Placement::Hashed { shift } => column.map_integers(|key: i64| hashed_bit(key, shift)),
        };
        bits::look_up(&self.words, &numbers)
    }
}

#[inline(always)]
fn exact_bit(key: i64, low: i64, beyond: u64) -> usize {
    (key.wrapping_sub(low) as u64).min(beyond) as usize
}

/// Fibonacci hashing.
#[inline(always)]
fn hashed_bit(key: i64, shift: u32) -> usize {
    ((key as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> shift) as usize
}
