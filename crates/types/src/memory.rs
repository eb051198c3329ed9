//! Accounting for large buffers, so that a greedy query fails instead of the node.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Result, SqlState};

/// A number of bytes that its clones share.
#[derive(Clone, Debug)]
pub struct MemoryBudget(Arc<Account>);

#[derive(Debug)]
struct Account {
    limit: usize,
    used: AtomicUsize,
}

impl MemoryBudget {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Account {
            limit: bytes,
            used: AtomicUsize::new(0),
        }))
    }

    pub fn unlimited() -> Self {
        Self::new(usize::MAX)
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn used(&self) -> usize {
        self.0.used.load(Ordering::Relaxed)
    }

    /// An empty claim on this budget.
    pub fn reservation(&self) -> Reservation {
        Reservation {
            budget: self.clone(),
            bytes: 0,
        }
    }
}

/// Bytes charged to a budget, and given back on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: MemoryBudget,
    bytes: usize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Charges `bytes` more, or fails with 53200 and charges nothing.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let Account { limit, used } = &*self.budget.0;
        let add = |used: usize| used.checked_add(bytes).filter(|total| total <= limit);
        used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)
            .map_err(|used| {
                Error::new(SqlState::OUT_OF_MEMORY, "out of memory")
                    .with_detail(format!(
                        "Failed on a request for {bytes} bytes, with {used} of {limit} in use."
                    ))
                    .with_hint("Work on fewer rows at once, or raise the node's --memory.")
            })?;
        self.bytes += bytes;
        Ok(())
    }

    /// Charges memory that is already allocated, even past the limit.
    pub fn force_grow(&mut self, bytes: usize) {
        self.budget.0.used.fetch_add(bytes, Ordering::Relaxed);
        self.bytes += bytes;
    }

    /// Gives back `bytes`, or everything if it holds less.
    pub fn shrink(&mut self, bytes: usize) {
        let bytes = bytes.min(self.bytes);
        if bytes > 0 {
            self.budget.0.used.fetch_sub(bytes, Ordering::Relaxed);
            self.bytes -= bytes;
        }
    }

    /// Grows or shrinks to exactly `bytes`.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes {
            return self.grow(bytes - self.bytes);
        }
        self.shrink(self.bytes - bytes);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_request_charges_nothing_and_drop_frees_the_rest() {
        let budget = MemoryBudget::new(100);
        let mut first = budget.reservation();
        let mut second = budget.reservation();
        first.grow(70).unwrap();
        assert_eq!(second.grow(31).unwrap_err().state, SqlState::OUT_OF_MEMORY);
        assert!(second.grow(usize::MAX).is_err());
        second.grow(30).unwrap();
        first.resize(10).unwrap();
        assert_eq!(budget.used(), 40);
        drop((first, second));
        assert_eq!(budget.used(), 0);
    }
}
