//! What is known of a table: a sample, and the changes since.

use std::ops::AddAssign;
use std::sync::Arc;

use albireo_schema::{Table, TableStatistics};
use albireo_types::StorageId;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A table is sampled again once this share of its rows, plus a few, has changed.
const STALE_FRACTION: f64 = 0.1;
const STALE_ROWS: f64 = 50.0;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Changes {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Knowledge {
    pub sample: Option<Arc<TableStatistics>>,
    pub changes: Changes,
}

/// What one transaction has done to tables, and learnt of them.
#[derive(Clone, Default)]
pub(crate) struct Observations {
    pub(super) tables: SmallVec<[(StorageId, Knowledge); 4]>,
    /// Whether the user asked for the samples.
    pub was_analyzed: bool,
}

impl Changes {
    pub fn total(self) -> f64 {
        (self.inserted + self.updated + self.deleted) as f64
    }
}

impl AddAssign for Changes {
    fn add_assign(&mut self, other: Self) {
        self.inserted += other.inserted;
        self.updated += other.updated;
        self.deleted += other.deleted;
    }
}

impl Knowledge {
    pub fn sampled(statistics: TableStatistics) -> Self {
        Self {
            sample: Some(Arc::new(statistics)),
            changes: Changes::default(),
        }
    }

    pub fn changed(changes: Changes) -> Self {
        Self {
            sample: None,
            changes,
        }
    }

    /// A later sample includes all the changes before it.
    pub fn absorb(&mut self, later: &Self) {
        match later.sample {
            Some(_) => self.clone_from(later),
            None => self.changes += later.changes,
        }
    }

    pub fn rows(&self) -> f64 {
        (self.sampled_rows() + self.changes.inserted as f64 - self.changes.deleted as f64).max(0.0)
    }

    fn sampled_rows(&self) -> f64 {
        self.sample.as_ref().map_or(0.0, |sample| sample.rows)
    }

    /// Such a table misleads the optimizer too much to wait for its turn.
    pub fn has_doubled(&self) -> bool {
        self.rows() > 2.0 * self.sampled_rows()
    }

    pub fn is_stale(&self, table: &Table) -> bool {
        let lacks_column = self.sample.as_ref().is_some_and(|sample| {
            let mut columns = table.columns.iter();
            sample.rows > 0.0 && columns.any(|column| !sample.columns.contains_key(&column.id))
        });
        lacks_column || self.changes.total() > STALE_ROWS + STALE_FRACTION * self.sampled_rows()
    }
}

impl Observations {
    pub fn add(&mut self, storage: StorageId, seen: &Knowledge) {
        match self.tables.iter_mut().rfind(|(known, _)| *known == storage) {
            Some((_, known)) => known.absorb(seen),
            None => self.tables.push((storage, seen.clone())),
        }
    }

    pub(super) fn of(&self, storage: StorageId) -> Option<&Knowledge> {
        let found = self.tables.iter().rfind(|(known, _)| *known == storage);
        found.map(|(_, known)| known)
    }
}
