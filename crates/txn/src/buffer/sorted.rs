//! Reads a whole write log in key order: the held writes, merged with the spilled ones.

use albireo_storage::{Entries, KeyRange};
use albireo_types::Result;

use super::log::Position;
use super::order::Merge;
use super::spill::Run;

/// What an entry costs in a list beyond its bytes.
const ENTRY_OVERHEAD_BYTES: usize = 16;

type Write<'a> = (&'a [u8], Option<&'a [u8]>);

/// Gives each key once, with its newest value, or `None` if that is a deletion.
pub(crate) struct Sorted<'a> {
    held: Merge<'a>,
    next_held: Option<Write<'a>>,
    runs: &'a mut [Run],
    length: Position,
    /// Only the runs need it.
    range: KeyRange,
    reverse: bool,
    /// A copy of the next write, if that comes from a run. Otherwise this is empty.
    next_spilled: Entries,
    scratch: Vec<u8>,
}

impl<'a> Sorted<'a> {
    pub(super) fn new(
        mut held: Merge<'a>,
        runs: &'a mut [Run],
        length: Position,
        range: &KeyRange,
        reverse: bool,
    ) -> Result<Sorted<'a>> {
        for run in runs.iter_mut() {
            match reverse {
                true => run.seek_last_below(range.end.as_deref())?,
                false => run.seek_first_from(&range.start)?,
            }
        }
        let mut sorted = Sorted {
            next_held: held.next(),
            held,
            range: if runs.is_empty() {
                KeyRange::ALL
            } else {
                range.clone()
            },
            runs,
            length,
            reverse,
            next_spilled: Entries::new(),
            scratch: Vec::new(),
        };
        sorted.take_from_runs()?;
        Ok(sorted)
    }

    /// The next write, or `None` at the end.
    #[inline]
    pub fn peek(&self) -> Option<Write<'_>> {
        self.next_spilled.writes().next().or(self.next_held)
    }

    /// Passes the write that `peek` gives.
    #[inline]
    pub fn advance(&mut self) -> Result<()> {
        if self.next_spilled.is_empty() {
            self.next_held = self.held.next();
        }
        if self.runs.is_empty() {
            return Ok(());
        }
        self.take_from_runs()
    }

    /// Appends the next writes to `entries`, until that takes `max_bytes` or there are no more.
    pub fn fill(&mut self, entries: &mut Entries, max_bytes: usize) -> Result<()> {
        while entries.bytes() + entries.len() * ENTRY_OVERHEAD_BYTES < max_bytes
            && let Some((key, value)) = self.peek()
        {
            entries.push_write(key, value);
            self.advance()?;
        }
        Ok(())
    }

    /// Moves the runs past their next key, unless a held write comes before that, and keeps its newest write.
    fn take_from_runs(&mut self) -> Result<()> {
        self.next_spilled.clear();
        while self.next_spilled.is_empty() {
            let keys = self
                .runs
                .iter()
                .filter_map(Run::current)
                .map(|entry| entry.key);
            let key = if self.reverse { keys.max() } else { keys.min() };
            let Some(key) = key.filter(|key| self.range.contains(key)) else {
                self.runs = &mut [];
                return Ok(());
            };
            let is_overwritten = match self.next_held.map(|(held, _)| held.cmp(key)) {
                Some(order) if order.is_eq() => true,
                Some(order) if order.is_gt() == self.reverse => return Ok(()),
                _ => false,
            };
            key.clone_into(&mut self.scratch);
            let mut newest = None;
            for run in self.runs.iter_mut() {
                let end = run.covers.end.min(self.length);
                while let Some(entry) = run.current().filter(|entry| entry.key == self.scratch) {
                    if !is_overwritten && entry.position < end && Some(entry.position) > newest {
                        newest = Some(entry.position);
                        self.next_spilled.clear();
                        self.next_spilled.push_write(entry.key, entry.value);
                    }
                    run.step(self.reverse)?;
                }
            }
        }
        Ok(())
    }
}
