//! Holds a column copy against the rows that it was made from.

use std::ops::ControlFlow;

use albireo_schema::{Column, Table};
use albireo_storage::{Digest, Entries, KeyRange, Keyspace};
use albireo_types::{CommitTs, Result, row};
use serde::{Deserialize, Serialize};

use crate::part::ranges;
use crate::store::ColumnStore;

/// Digests of the values of all columns, which are equal if the copy is right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyDigests {
    pub rows: Digest,
    pub columns: Digest,
}

impl ColumnStore {
    /// Reads `ranges` at a timestamp from both the row store and the copy, on the terms of [`ColumnStore::scan`].
    pub fn digests(
        &self,
        space: Keyspace,
        ranges: &[KeyRange],
        table: &Table,
        at: CommitTs,
    ) -> Result<CopyDigests> {
        let store = &self.copies.context.store;
        let _pin = store.pin(at);
        let mut digests = CopyDigests::default();
        let mut encoded = Vec::new();

        let ids: Vec<_> = table.columns.iter().map(|column| column.id).collect();
        let scan = self.scan(space, ranges, table, &ids, at, &Entries::new())?;
        let mut rows = scan.into_rows(&[]);
        let mut values = Vec::new();
        while rows.next_into(&mut values)? {
            encoded.clear();
            row::encode(&values, &mut encoded);
            digests.columns.add(&[], &encoded);
        }

        for range in ranges::joined(ranges) {
            store.scan(space, &range, false, at, |_, version| {
                let stored = row::decode(version.value)?;
                let values = table.columns.iter().map(|Column { id, missing, .. }| {
                    stored.get(usize::from(id.0)).unwrap_or(missing)
                });
                encoded.clear();
                row::encode_iter(values, &mut encoded);
                digests.rows.add(&[], &encoded);
                Ok(ControlFlow::Continue(()))
            })?;
        }
        store.check_readable(at)?;
        Ok(digests)
    }
}
