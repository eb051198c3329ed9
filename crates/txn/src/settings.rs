//! What a node's [`Database`](crate::Database) is opened with.

use std::path::PathBuf;
use std::sync::Arc;

use albireo_columnar::ColumnSettings;
use albireo_raft::LogSettings;
use albireo_storage::{Clock, Disk, StoreSettings, SystemClock, SystemDisk};
use albireo_types::MemoryBudget;

#[derive(Clone)]
pub struct DatabaseSettings {
    /// The disk store. It holds `log`, `master`, `rows` and `columns`.
    pub directory: PathBuf,
    pub memory: MemoryBudget,
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    pub log: LogSettings,
    pub store: StoreSettings,
    pub columns: ColumnSettings,
    pub bulk: BulkSettings,
}

impl DatabaseSettings {
    /// The real disk and clock, and caches sized from `memory`.
    pub fn new(directory: impl Into<PathBuf>, memory: MemoryBudget) -> DatabaseSettings {
        DatabaseSettings {
            directory: directory.into(),
            disk: Arc::new(SystemDisk),
            clock: Arc::new(SystemClock),
            log: LogSettings::default(),
            store: StoreSettings::for_memory(memory.limit()),
            columns: ColumnSettings::for_memory(memory.limit()),
            bulk: BulkSettings::default(),
            memory,
        }
    }
}

/// When a commit is too large for one log entry, and how it is cut up.
#[derive(Clone, Copy, Debug)]
pub struct BulkSettings {
    /// Applying more rows than this one by one takes longer than writing a file and flushing.
    pub inline_rows: usize,
    pub inline_bytes: usize,
    /// Each chunk becomes one log entry and one file, and other commits wait while it is applied.
    pub chunk_bytes: usize,
}

impl Default for BulkSettings {
    fn default() -> BulkSettings {
        BulkSettings {
            inline_rows: 32 << 10,
            inline_bytes: 8 << 20,
            chunk_bytes: 8 << 20,
        }
    }
}
