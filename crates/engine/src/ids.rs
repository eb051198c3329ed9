//! Identifiers that are never given out twice, reserved from the store in blocks.

use std::ops::Range;

use albireo_txn::Database;
use albireo_types::Result;
use tokio::sync::Mutex;

use crate::store::Access;

/// The numbers are stored.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Oids = 1,
    StorageIds = 2,
    RowIds = 3,
}

impl Counter {
    /// Lower ids belong to built-in objects.
    const FIRST_ID: u64 = 16384;

    /// What is left of a block is skipped at a restart, and there are only 2^32 OIDs.
    fn block(self) -> u64 {
        match self {
            Self::Oids | Self::StorageIds => 256,
            Self::RowIds => 1 << 20,
        }
    }
}

pub(crate) struct IdAllocator {
    database: Database,
    counter: Counter,
    free: Mutex<Range<u64>>,
}

impl IdAllocator {
    pub fn new(database: &Database, counter: Counter) -> Self {
        Self {
            database: database.clone(),
            counter,
            free: Mutex::new(0..0),
        }
    }

    /// Gives between one and `count` ids.
    pub fn take(&self, access: &Access, count: u64) -> Result<Range<u64>> {
        access.wait(async {
            let mut free = self.free.lock().await;
            if free.is_empty() {
                let block = self.counter.block();
                let reserved = self.database.reserve(self.counter as u64, block).await?;
                let first = Counter::FIRST_ID + reserved;
                *free = first..first + block;
            }
            let taken = free.start..free.end.min(free.start + count);
            free.start = taken.end;
            Ok(taken)
        })
    }

    pub fn next(&self, access: &Access) -> Result<u64> {
        Ok(self.take(access, 1)?.start)
    }
}
