//! A whole one-node database for tests, in a directory of the caller's.

use std::path::Path;

use albireo_types::{MemoryBudget, Result};

use crate::{Database, DatabaseSettings};

/// The default settings, with little memory.
pub fn settings(directory: &Path) -> DatabaseSettings {
    DatabaseSettings::new(directory, MemoryBudget::new(512 << 20))
}

pub async fn open(directory: &Path) -> Result<Database> {
    Database::open(settings(directory)).await
}
