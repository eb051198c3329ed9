//! A transaction's writes to one keyspace, in the order in which it made them.
//!
//! The log is only appended to or cut short, so a reader's view of it is just a length, and so is a savepoint. Its
//! newest writes are held in memory. Older ones may have been spilled, as sorted runs that each cover one stretch.

use albireo_storage::{Entries, KeyRange};
use albireo_types::Result;
use smallvec::SmallVec;

use super::held::HeldWrites;
use super::sorted::Sorted;
use super::spill::{Run, SpillSettings};

/// The index of a write in its log.
pub(crate) type Position = u32;

/// So many runs of one generation are merged. A write is thus copied once more each time that the log grows by this
/// factor, and a lookup asks fewer than this many runs for each generation.
const MERGED_RUNS: usize = 8;

/// One write of a key.
pub(crate) struct Written<'a> {
    pub position: Position,
    /// `None` is a deletion.
    pub value: Option<&'a [u8]>,
}

#[derive(Default)]
pub(crate) struct WriteLog {
    /// The keyspace was made by this transaction.
    pub is_new: bool,
    /// Each step that wrote, with the position of its first write.
    steps: SmallVec<[(u64, Position); 2]>,
    /// From old to new. They cover the positions before `first_held`.
    spilled: Vec<Run>,
    first_held: Position,
    held: HeldWrites,
}

impl WriteLog {
    pub fn len(&self) -> Position {
        self.first_held + self.held.len()
    }

    /// At least the bytes of all keys and values, overwritten and spilled ones included.
    pub fn bytes(&self) -> usize {
        self.held.bytes() + self.spilled.iter().map(Run::bytes).sum::<usize>()
    }

    pub(super) fn held(&self) -> &HeldWrites {
        &self.held
    }

    /// How many writes were made before `step`.
    pub fn length_before(&self, step: u64) -> Position {
        let later = self.steps.partition_point(|&(other, _)| other < step);
        self.steps
            .get(later)
            .map_or(self.len(), |&(_, first)| first)
    }

    pub fn push(&mut self, step: u64, key: &[u8], value: Option<&[u8]>) {
        if self.steps.last().is_none_or(|&(last, _)| last != step) {
            self.steps.push((step, self.len()));
        }
        self.held.push(key, value);
    }

    pub fn truncate(&mut self, length: Position) {
        if length >= self.len() {
            return;
        }
        self.steps
            .truncate(self.steps.partition_point(|&(_, first)| first < length));
        self.held.truncate(length.saturating_sub(self.first_held));
        if length < self.first_held {
            self.first_held = length;
            self.spilled.retain(|run| run.covers.start < length);
            if let Some(last) = self.spilled.last_mut() {
                last.covers.end = length;
            }
        }
    }

    /// The newest write of `key` among the first `length`.
    #[inline]
    pub fn find(&mut self, key: &[u8], length: Position) -> Result<Option<Written<'_>>> {
        if let Some(position) = self.held.find(key, length.saturating_sub(self.first_held)) {
            return Ok(Some(Written {
                position: self.first_held + position,
                value: self.held.value(position),
            }));
        }
        Run::find(runs_before(&mut self.spilled, length), key, length)
    }

    /// In key order, the newest write of each key of `range` among the first `length`.
    pub fn sorted(
        &mut self,
        length: Position,
        range: &KeyRange,
        reverse: bool,
    ) -> Result<Sorted<'_>> {
        let held = self
            .held
            .sorted(length.saturating_sub(self.first_held), range, reverse);
        Sorted::new(
            held,
            runs_before(&mut self.spilled, length),
            length,
            range,
            reverse,
        )
    }

    /// The newest write of each key among the first `length`, sorted.
    pub fn copy_sorted(&mut self, length: Position) -> Result<Entries> {
        let mut entries = Entries::new();
        self.sorted(length, &KeyRange::ALL, false)?
            .fill(&mut entries, usize::MAX)?;
        Ok(entries)
    }

    /// The newest write of each key, sorted.
    pub fn into_sorted(mut self) -> Result<Entries> {
        if self.spilled.is_empty()
            && let Some(entries) = self.held.take_if_sorted()
        {
            return Ok(entries);
        }
        self.copy_sorted(self.len())
    }

    /// Moves the held writes to a file. After an error the log still has all of its writes.
    pub(super) fn spill(&mut self, settings: &SpillSettings) -> Result<()> {
        let covers = self.first_held..self.len();
        if covers.is_empty() {
            return Ok(());
        }
        let run = Run::write(settings, covers.clone(), self.held.all_by_key())?;
        self.spilled.push(run);
        self.first_held = covers.end;
        self.held = HeldWrites::default();
        Ok(())
    }

    pub(super) fn merge_spilled(&mut self, settings: &SpillSettings) -> Result<()> {
        while let Some(start) = self.spilled.len().checked_sub(MERGED_RUNS)
            && self.spilled[start].generation <= self.spilled[start + MERGED_RUNS - 1].generation
        {
            let merged = Run::merge(settings, &mut self.spilled[start..])?;
            self.spilled.truncate(start);
            self.spilled.push(merged);
        }
        Ok(())
    }
}

/// The runs that have any of the first `length` writes.
fn runs_before(runs: &mut [Run], length: Position) -> &mut [Run] {
    let count = runs.partition_point(|run| run.covers.start < length);
    &mut runs[..count]
}
