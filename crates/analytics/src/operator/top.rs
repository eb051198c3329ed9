//! Drops the rows that cannot be among the first few of a sort, before their columns are gathered.

use std::collections::BinaryHeap;

use albireo_types::Result;

use crate::data::{Chunk, bits};
use crate::kernel::Kernel;

#[derive(Clone)]
pub struct TopFilter {
    /// The leading sort key: an ascending integer that is never null.
    key: Kernel,
    keep: usize,
    /// The lowest `keep` keys so far.
    lowest: BinaryHeap<i64>,
}

impl TopFilter {
    pub fn new(key: Kernel, keep: usize) -> Self {
        Self {
            key,
            keep,
            lowest: BinaryHeap::new(),
        }
    }

    /// Later keys may break a tie, so rows that equal it pass.
    fn threshold(&self) -> i64 {
        let highest = self
            .lowest
            .peek()
            .filter(|_| self.lowest.len() == self.keep);
        highest.copied().unwrap_or(i64::MAX)
    }

    pub fn filter(&mut self, chunk: Chunk) -> Result<Chunk> {
        let keys = self.key.evaluate(&chunk)?.integers::<i64>();
        let before = self.threshold();
        let mut passing = bits::test_each(&keys, |key| key <= before);
        for key in passing.set_indices().map(|row| keys[row]) {
            if self.lowest.len() < self.keep {
                self.lowest.push(key);
            } else if let Some(mut highest) =
                self.lowest.peek_mut().filter(|highest| key < **highest)
            {
                *highest = key;
            }
        }
        let after = self.threshold();
        if after < before {
            passing = bits::test_each(&keys, |key| key <= after);
        }
        Ok(chunk.filter(&passing))
    }
}
