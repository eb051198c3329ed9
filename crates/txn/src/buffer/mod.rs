//! A transaction's uncommitted writes, and the memory that they are charged for.
//!
//! When they pass the transaction's share of memory, or the node has no more to give, the largest logs spill to files.

mod held;
mod log;
mod order;
mod sorted;
mod spill;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use albireo_storage::{Entries, Keyspace};
use albireo_types::memory::Reservation;
use albireo_types::{Error, MemoryBudget, Result, SqlState};

pub(crate) use log::{Position, WriteLog};
pub use spill::SpillSettings;

/// What a write costs beyond its bytes: its slot, and its share of the indexes that may be built over it.
const WRITE_OVERHEAD_BYTES: usize = 48;

/// The budget is asked for at least this much at a time.
const CHARGE_BYTES: usize = 8 << 10;

/// Spilling less than this would not relieve a node that is out of memory.
const MIN_RELIEF_BYTES: usize = 128 << 10;

/// Small logs stay in memory, as long as together they are at most one part in this many of what was held.
const SHARES_KEPT: usize = 4;

pub(crate) struct WriteBuffer {
    pub logs: BTreeMap<Keyspace, WriteLog>,
    /// What all writes cost or would cost in memory, and what locks cost. A savepoint remembers both.
    pub write_bytes: usize,
    pub lock_bytes: usize,
    /// The part of `write_bytes` that is not charged any more.
    spilled_bytes: usize,
    reservation: Reservation,
    spill: SpillSettings,
}

fn held_cost(log: &WriteLog) -> usize {
    log.held().bytes() + log.held().len() as usize * WRITE_OVERHEAD_BYTES
}

impl WriteBuffer {
    pub fn new(memory: &MemoryBudget, spill: &SpillSettings) -> WriteBuffer {
        WriteBuffer {
            logs: BTreeMap::new(),
            write_bytes: 0,
            lock_bytes: 0,
            spilled_bytes: 0,
            reservation: memory.reservation(),
            spill: spill.clone(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.logs.values().all(|log| log.len() == 0)
    }

    /// Whether `space` was made by this transaction, so that it has no stored rows and no other users.
    #[inline]
    pub fn is_new(&self, space: Keyspace) -> bool {
        self.logs.get(&space).is_some_and(|log| log.is_new)
    }

    fn held_bytes(&self) -> usize {
        self.write_bytes.saturating_sub(self.spilled_bytes)
    }

    #[inline]
    fn reserve(&mut self, added: usize) -> Result<()> {
        if self.charge(added).is_ok() {
            return Ok(());
        }
        if self.held_bytes() >= MIN_RELIEF_BYTES {
            self.spill()?;
        }
        self.charge(added)
    }

    #[inline]
    fn charge(&mut self, added: usize) -> Result<()> {
        match (self.held_bytes() + self.lock_bytes + added).saturating_sub(self.reservation.bytes())
        {
            0 => Ok(()),
            missing => self.reservation.grow(missing.max(CHARGE_BYTES)),
        }
    }

    #[cold]
    fn spill(&mut self) -> Result<()> {
        let mut logs: Vec<_> = self.logs.values_mut().collect();
        logs.sort_by_cached_key(|log| held_cost(log));
        let mut allowance = logs.iter().map(|log| held_cost(log)).sum::<usize>() / SHARES_KEPT;
        let outcome =
            logs.into_iter()
                .try_for_each(|log| match allowance.checked_sub(held_cost(log)) {
                    Some(rest) => {
                        allowance = rest;
                        Ok(())
                    }
                    None => log.spill(&self.spill),
                });
        self.count_spilled();
        self.release_spare();
        outcome?;
        self.logs
            .values_mut()
            .try_for_each(|log| log.merge_spilled(&self.spill))
    }

    fn count_spilled(&mut self) {
        let held = self.logs.values().map(held_cost).sum();
        self.spilled_bytes = self.write_bytes.saturating_sub(held);
    }

    fn release_spare(&mut self) {
        let needed = self.held_bytes() + self.lock_bytes + CHARGE_BYTES;
        self.reservation
            .shrink(self.reservation.bytes().saturating_sub(needed));
    }

    pub fn charge_locks(&mut self, bytes: usize) -> Result<()> {
        self.reserve(bytes)?;
        self.lock_bytes += bytes;
        Ok(())
    }

    /// Charges for `rows` writes of `bytes` in all, and returns the log that they go to.
    pub fn make_room(
        &mut self,
        space: Keyspace,
        rows: usize,
        bytes: usize,
    ) -> Result<&mut WriteLog> {
        let bytes = bytes + rows * WRITE_OVERHEAD_BYTES;
        if self.held_bytes() + bytes > self.spill.share_bytes() {
            self.spill()?;
        }
        self.reserve(bytes)?;
        self.write_bytes += bytes;
        let log = self.logs.entry(space).or_default();
        if log.len() as usize + rows >= Position::MAX as usize {
            let message = format!(
                "cannot write more than {} rows of one table in a transaction",
                Position::MAX - 1
            );
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        Ok(log)
    }

    pub fn write(
        &mut self,
        step: u64,
        space: Keyspace,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<()> {
        let stored = value.unwrap_or_default();
        Entries::check_size(key, stored)?;
        self.make_room(space, 1, key.len() + stored.len())?
            .push(step, key, value);
        Ok(())
    }

    /// Undoes the writes of `step` and later, and lowers the charges to at most those given.
    pub fn undo_from(&mut self, step: u64, write_bytes: usize, lock_bytes: usize) {
        for log in self.logs.values_mut() {
            log.truncate(log.length_before(step));
        }
        self.write_bytes = self.write_bytes.min(write_bytes);
        self.lock_bytes = self.lock_bytes.min(lock_bytes);
        if self.spilled_bytes > 0 {
            self.count_spilled();
        }
        self.release_spare();
    }
}
