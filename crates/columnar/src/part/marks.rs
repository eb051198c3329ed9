//! Delete marks.

use std::ops::Range;

use albireo_types::CommitTs;
use arrow::buffer::{BooleanBuffer, Buffer};
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

/// A set of row positions. It takes no memory while it is empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Bitmap {
    rows: usize,
    words: Vec<u64>,
}

impl Bitmap {
    pub fn new(rows: usize) -> Self {
        Self {
            rows,
            words: Vec::new(),
        }
    }

    pub fn contains(&self, position: usize) -> bool {
        self.words
            .get(position / 64)
            .is_some_and(|word| word >> (position % 64) & 1 == 1)
    }

    pub fn insert(&mut self, position: usize) {
        self.words.resize(self.rows.div_ceil(64), 0);
        self.words[position / 64] |= 1 << (position % 64);
    }

    pub fn insert_all(&mut self, Range { mut start, end }: Range<usize>) {
        while start < end {
            self.words.resize(self.rows.div_ceil(64), 0);
            let bits = (end - start).min(64 - start % 64);
            self.words[start / 64] |= (u64::MAX >> (64 - bits)) << (start % 64);
            start += bits;
        }
    }

    fn remove(&mut self, position: usize) {
        self.words[position / 64] &= !(1 << (position % 64));
    }

    /// The positions that are not in the set, or `None` if it never held any.
    pub fn into_complement(mut self) -> Option<BooleanBuffer> {
        for word in &mut self.words {
            *word = (!*word).to_le();
        }
        (!self.words.is_empty())
            .then(|| BooleanBuffer::new(Buffer::from_vec(self.words), 0, self.rows))
    }
}

/// The rows of a part that were deleted or superseded, and when.
#[derive(Clone, Debug)]
pub(crate) struct Marks {
    marked: Bitmap,
    count: usize,
    /// The marks that an open snapshot may precede. The others need no timestamp.
    recent: Vec<(usize, CommitTs)>,
    /// `count` when the marks were last stored, or `None` if their part never was.
    pub saved_count: Option<usize>,
}

impl Marks {
    pub fn new(rows: usize) -> Self {
        Self {
            marked: Bitmap::new(rows),
            count: 0,
            recent: Vec::new(),
            saved_count: None,
        }
    }

    pub fn stored(marked: Bitmap) -> Self {
        let count = marked
            .words
            .iter()
            .map(|word| word.count_ones() as usize)
            .sum();
        Self {
            marked,
            count,
            recent: Vec::new(),
            saved_count: Some(count),
        }
    }

    pub fn bitmap(&self) -> &Bitmap {
        &self.marked
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// How many marked rows no snapshot can see.
    pub fn settled_count(&self) -> usize {
        self.count - self.recent.len()
    }

    pub fn has_recent(&self) -> bool {
        !self.recent.is_empty()
    }

    pub fn contains(&self, position: usize) -> bool {
        self.marked.contains(position)
    }

    /// Returns false, and changes nothing, if the row has a mark already.
    pub fn mark(&mut self, position: usize, at: CommitTs) -> bool {
        if self.contains(position) {
            return false;
        }
        self.marked.insert(position);
        self.count += 1;
        self.recent.push((position, at));
        true
    }

    /// Hides every row that is not in `kept` from all snapshots.
    pub fn erase_all_but(&mut self, kept: &Bitmap) {
        for position in (0..kept.rows).filter(|&position| !kept.contains(position)) {
            self.count += usize::from(!self.contains(position));
            self.marked.insert(position);
        }
        self.recent.retain(|&(position, _)| kept.contains(position));
    }

    /// The rows that are deleted as of `snapshot`.
    pub fn as_of(&self, snapshot: CommitTs) -> Bitmap {
        let mut marked = self.marked.clone();
        for &(position, _) in self.recent.iter().filter(|(_, at)| *at > snapshot) {
            marked.remove(position);
        }
        marked
    }

    pub fn recent_by_position(&self) -> HashMap<usize, CommitTs> {
        self.recent.iter().copied().collect()
    }

    pub fn forget_times(&mut self, through: CommitTs) {
        self.recent.retain(|(_, at)| *at > through);
        self.recent.shrink_to(2 * self.recent.len());
    }
}
