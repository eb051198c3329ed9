//! The key index: a part's keys in order, each with its row's creation time and position.

use std::ops::Range;

use albireo_types::CommitTs;
use arrow::array::{
    Array, ArrayBuilder, LargeBinaryArray, LargeBinaryBuilder, UInt32Array, UInt64Array,
};
use serde::{Deserialize, Serialize};

/// What is known of a block of the index without reading it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct KeySpan {
    pub first: Vec<u8>,
    pub last: Vec<u8>,
    pub newest: CommitTs,
}

#[derive(Clone)]
pub(crate) struct KeyBlock {
    pub keys: LargeBinaryArray,
    pub created: UInt64Array,
    pub positions: UInt32Array,
}

impl KeyBlock {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn slice(&self, start: usize, length: usize) -> Self {
        Self {
            keys: self.keys.slice(start, length),
            created: self.created.slice(start, length),
            positions: self.positions.slice(start, length),
        }
    }

    /// The block must not be empty.
    pub fn span(&self) -> KeySpan {
        KeySpan {
            first: self.keys.value(0).to_vec(),
            last: self.keys.value(self.len() - 1).to_vec(),
            newest: CommitTs(
                self.created
                    .values()
                    .iter()
                    .copied()
                    .max()
                    .unwrap_or_default(),
            ),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], CommitTs, usize)> {
        (0..self.len()).map(|index| {
            let position = self.positions.value(index) as usize;
            (
                self.keys.value(index),
                CommitTs(self.created.value(index)),
                position,
            )
        })
    }

    /// The first index of `among` whose key is not below `key`, or else its end.
    pub fn lower_bound(&self, key: &[u8], among: Range<usize>) -> usize {
        let (mut low, mut high) = (among.start, among.end);
        while low < high {
            let middle = low.midpoint(high);
            if self.keys.value(middle) < key {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
    }

    /// Calls `found` with the index and the row position of each of the sorted `wanted` that is
    /// here.
    pub fn find(&self, wanted: &[&[u8]], mut found: impl FnMut(usize, usize)) {
        let stride = (self.len() / wanted.len().max(1)).max(1);
        let mut low = 0;
        for (index, &key) in wanted.iter().enumerate() {
            // Galloping from the previous key keeps dense batches near linear.
            let mut step = stride;
            while low + step < self.len() && self.keys.value(low + step) < key {
                low += step;
                step *= 2;
            }
            low = self.lower_bound(key, low..self.len().min(low + step));
            if low < self.len() && self.keys.value(low) == key {
                found(index, self.positions.value(low) as usize);
            }
        }
    }
}

/// Builds the index of rows that lie in key order.
#[derive(Default)]
pub(crate) struct KeyBlockBuilder {
    keys: LargeBinaryBuilder,
    created: Vec<u64>,
}

impl KeyBlockBuilder {
    pub fn push(&mut self, key: &[u8], created: CommitTs) {
        self.keys.append_value(key);
        self.created.push(created.0);
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn key_bytes(&self) -> usize {
        self.keys.values_slice().len()
    }

    pub fn finish(mut self) -> KeyBlock {
        let positions = UInt32Array::from_iter_values(0..self.len() as u32);
        KeyBlock {
            keys: self.keys.finish(),
            created: self.created.into(),
            positions,
        }
    }
}
