//! Writes that did not fit in memory.
//!
//! A [`Run`] is a stretch of a write log in a file, sorted by key and then by position. It keeps overwritten writes,
//! since an earlier view or a rollback to a savepoint may need them. The file has no name, so it goes with its
//! transaction or its process, and nothing else ever reads it.
//!
//! What stays in memory is the first key of each block, and a bloom filter: together about a hundredth of a run of
//! short rows. The filter is left out when memory is short.

mod bloom;
mod run;
mod writer;

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use albireo_types::{Error, MemoryBudget, Result};

pub(super) use run::Run;

/// A transaction's writes may take one part in this many of the node's memory.
const SHARES_OF_MEMORY: usize = 4;

const BLOCK_BYTES: usize = 16 << 10;

/// When and where transactions spill their writes. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct SpillSettings(Arc<Settings>);

#[derive(Clone, Debug)]
struct Settings {
    directories: Vec<PathBuf>,
    memory: MemoryBudget,
    share_bytes: usize,
    block_bytes: usize,
}

impl SpillSettings {
    /// Files go to the first of `directories` that takes them.
    pub fn new(directories: Vec<PathBuf>, memory: &MemoryBudget) -> SpillSettings {
        SpillSettings(Arc::new(Settings {
            directories,
            memory: memory.clone(),
            share_bytes: memory.limit() / SHARES_OF_MEMORY,
            block_bytes: BLOCK_BYTES,
        }))
    }

    /// Makes transactions spill when they hold more than this.
    pub fn with_share(self, bytes: usize) -> SpillSettings {
        SpillSettings(Arc::new(Settings {
            share_bytes: bytes,
            block_bytes: BLOCK_BYTES.min(bytes / 16),
            ..Arc::unwrap_or_clone(self.0)
        }))
    }

    pub(super) fn share_bytes(&self) -> usize {
        self.0.share_bytes
    }

    /// Runs `write` on a new file, and again in the next directory if a disk is full or has failed.
    fn write_file<T>(&self, mut write: impl FnMut(File) -> Result<T>) -> Result<T> {
        let mut outcome = Err(Error::internal("there is no directory for temporary files"));
        for directory in &self.0.directories {
            outcome = tempfile::tempfile_in(directory)
                .map_err(file_error)
                .and_then(&mut write);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

fn file_error(cause: io::Error) -> Error {
    let message = format!("could not keep the transaction's writes in a temporary file: {cause}");
    Error::new(Error::from(cause).state, message)
}
