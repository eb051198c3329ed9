//! The catalog as one transaction sees it.

use std::sync::Arc;

use albireo_schema::Catalog;

use super::Change;

pub(crate) struct PendingCatalog {
    committed: Arc<Catalog>,
    changes: Vec<Change>,
    /// `committed` with the changes on top. Plans are tied to this allocation.
    current: Arc<Catalog>,
}

impl PendingCatalog {
    pub fn new(committed: Arc<Catalog>) -> Self {
        Self {
            current: committed.clone(),
            changes: Vec::new(),
            committed,
        }
    }

    pub fn current(&self) -> &Arc<Catalog> {
        &self.current
    }

    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// This transaction's changes on top of some committed catalog.
    pub fn over(&self, committed: &Arc<Catalog>) -> Arc<Catalog> {
        if Arc::ptr_eq(committed, &self.committed) {
            return self.current.clone();
        }
        applied(committed, &self.changes)
    }

    pub fn rebase(&mut self, committed: Arc<Catalog>) {
        self.current = self.over(&committed);
        self.committed = committed;
    }

    pub fn extend(&mut self, changes: Vec<Change>) {
        self.current = applied(&self.current, &changes);
        self.changes.extend(changes);
    }

    pub fn truncate(&mut self, kept_changes: usize) {
        if kept_changes < self.changes.len() {
            self.changes.truncate(kept_changes);
            self.current = applied(&self.committed, &self.changes);
        }
    }
}

fn applied(catalog: &Arc<Catalog>, changes: &[Change]) -> Arc<Catalog> {
    let mut catalog = catalog.clone();
    for change in changes {
        change.apply(Arc::make_mut(&mut catalog));
    }
    catalog
}
