//! A transaction's uncommitted writes, and the memory that they are charged for.

mod log;
mod order;

use std::collections::BTreeMap;

use albireo_storage::{Entries, Keyspace};
use albireo_types::memory::Reservation;
use albireo_types::{Error, MemoryBudget, Result, SqlState};

pub(crate) use log::{Position, WriteLog};

/// What a write costs beyond its bytes: its slot, and its share of the indexes that may be built over it.
const WRITE_OVERHEAD_BYTES: usize = 48;

/// The budget is asked for at least this much at a time.
const CHARGE_BYTES: usize = 8 << 10;

pub(crate) struct WriteBuffer {
    pub logs: BTreeMap<Keyspace, WriteLog>,
    /// The bytes charged for writes, and for locks. A savepoint remembers both.
    pub write_bytes: usize,
    pub lock_bytes: usize,
    reservation: Reservation,
}

impl WriteBuffer {
    pub fn new(memory: &MemoryBudget) -> WriteBuffer {
        WriteBuffer {
            logs: BTreeMap::new(),
            write_bytes: 0,
            lock_bytes: 0,
            reservation: memory.reservation(),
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

    fn reserve(&mut self, added: usize) -> Result<()> {
        match (self.write_bytes + self.lock_bytes + added).saturating_sub(self.reservation.bytes())
        {
            0 => Ok(()),
            missing => self.reservation.grow(missing.max(CHARGE_BYTES)),
        }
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
        let needed = self.write_bytes + self.lock_bytes + CHARGE_BYTES;
        self.reservation
            .shrink(self.reservation.bytes().saturating_sub(needed));
    }
}
