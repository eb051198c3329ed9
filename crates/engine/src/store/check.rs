//! `albireo.check_table`: do a table's rows, indexes and column copy agree at one snapshot, and does
//! every replica hold the same?

use std::hash::BuildHasher;
use std::sync::Arc;

use albireo_schema::{Index, Table};
use albireo_txn::{Entries, KeyRange};
use albireo_types::{Result, Type, Value, row};
use foldhash::quality::FixedState;
use itertools::Itertools;

use super::{decode_row, describe_key, index_key, index_space, row_key, row_space};
use crate::session::Context;

/// A badly damaged table should not also exhaust memory.
const MAX_PROBLEMS: usize = 1000;

/// Gives a record of structure, key and problem for each disagreement.
pub(crate) fn check_table(context: &Context, table: &Arc<Table>) -> Result<Vec<Value>> {
    let mut check = Check {
        context,
        table,
        problems: Vec::new(),
    };
    let rows = check.rows_have_entries()?;
    for index in table.secondary_indexes() {
        check.entries_have_rows(index)?;
    }
    if table.options.column_copy {
        check.column_copy_equals(rows)?;
    }
    check.replicas_agree()?;
    Ok(check.problems)
}

struct Check<'a> {
    context: &'a Context,
    table: &'a Arc<Table>,
    problems: Vec<Value>,
}

/// Sums up a bag of rows, whatever their order.
#[derive(Default)]
struct Digest {
    rows: u64,
    checksum: u64,
    scratch: Vec<u8>,
}

impl Check<'_> {
    fn rows_have_entries(&mut self) -> Result<Digest> {
        let (Context { access, view, .. }, table) = (self.context, self.table);
        let mut digest = Digest::default();
        let mut key = Vec::new();
        let cursor = access.cursor(view, row_space(table), KeyRange::ALL, false);
        access.read_batches(cursor, |batch| {
            let mut rows = Vec::with_capacity(batch.len());
            for (stored_under, stored) in batch.iter() {
                self.context.tick()?;
                let mut row = Vec::new();
                decode_row(table, stored, &mut row)?;
                digest.add(
                    table
                        .columns
                        .iter()
                        .map(|column| &row[usize::from(column.id.0)]),
                );
                row_key(table, &row, &mut key);
                if !stored_under.starts_with(&key) {
                    let described = table.primary_key().map(|index| self.describe(index, &row));
                    self.report(&table.name, described, "a row is stored under another key");
                }
                rows.push(row);
            }
            let mut indexes = table.secondary_indexes().iter();
            indexes.try_for_each(|index| self.index_finds(index, batch, &rows))
        })?;
        Ok(digest)
    }

    fn index_finds(&mut self, index: &Index, batch: &Entries, rows: &[Vec<Value>]) -> Result<()> {
        let (Context { access, view, .. }, table) = (self.context, self.table);
        let (mut keys, mut key) = (Entries::new(), Vec::new());
        for (stored_under, row) in batch.keys().zip(rows) {
            index_key(table, index, row, stored_under, &mut key);
            keys.push(&key, &[]);
        }
        let entries =
            access.get_many(view, index_space(table, index), &keys.keys().collect_vec())?;
        for ((stored_under, row), entry) in batch.keys().zip(rows).zip(entries) {
            if entry.is_none_or(|entry| entry != stored_under) {
                let key = self.describe(index, row);
                self.report(&index.name, Some(key), "the index does not find this row");
            }
        }
        Ok(())
    }

    fn entries_have_rows(&mut self, index: &Index) -> Result<()> {
        let (Context { access, view, .. }, table) = (self.context, self.table);
        let (mut row, mut expected) = (Vec::new(), Vec::new());
        let cursor = access.cursor(view, index_space(table, index), KeyRange::ALL, false);
        access.read_batches(cursor, |entries| {
            let row_keys = entries.iter().map(|(_, row_key)| row_key).collect_vec();
            let rows = access.get_many(view, row_space(table), &row_keys)?;
            for ((key, row_key), stored) in entries.iter().zip(rows) {
                self.context.tick()?;
                let Some(stored) = stored else {
                    self.report(&index.name, None, "an entry points to no row");
                    continue;
                };
                decode_row(table, &stored, &mut row)?;
                index_key(table, index, &row, row_key, &mut expected);
                if expected != key {
                    let problem = "an entry with other values points to this row";
                    self.report(&index.name, Some(self.describe(index, &row)), problem);
                }
            }
            Ok(())
        })
    }

    /// The other checks read one replica of each shard.
    fn replicas_agree(&mut self) -> Result<()> {
        let (Context { access, view, .. }, table) = (self.context, self.table);
        let database = &self.context.engine().database;
        let rows = (
            &table.name,
            row_space(table),
            table.options.column_copy.then_some(table),
        );
        let indexes = table.secondary_indexes().iter();
        let indexes = indexes.map(|index| (&index.name, index_space(table, index), None));
        for (name, space, copied) in std::iter::once(rows).chain(indexes) {
            for problem in
                access.wait(database.compare_replicas(space, copied, view.timestamp()))?
            {
                self.report(name, None, &problem);
            }
        }
        Ok(())
    }

    fn describe(&self, index: &Index, row: &[Value]) -> String {
        describe_key(self.table, index, row, &self.context.format)
    }

    fn column_copy_equals(&mut self, rows: Digest) -> Result<()> {
        let Context { access, view, .. } = self.context;
        let columns: Vec<_> = self.table.columns.iter().map(|column| column.id).collect();
        let mut scan = access
            .column_scan(view, self.table, &[KeyRange::ALL], &columns)?
            .into_rows(&[]);
        let mut copy = Digest::default();
        let mut row = Vec::new();
        while scan.next_into(&mut row)? {
            self.context.tick()?;
            copy.add(row.iter());
        }
        if copy.rows != rows.rows {
            let problem = format!("it has {} rows, and the table has {}", copy.rows, rows.rows);
            self.report("column copy", None, &problem);
        } else if copy.checksum != rows.checksum {
            self.report("column copy", None, "its values differ from the table's");
        }
        Ok(())
    }

    fn report(&mut self, structure: &str, key: Option<String>, problem: &str) {
        if self.problems.len() < MAX_PROBLEMS {
            let fields = [structure.into(), key.into(), problem.into()];
            self.problems
                .push(Value::record(fields.map(|field| (field, Type::TEXT))));
        }
    }
}

impl Digest {
    fn add<'a>(&mut self, values: impl ExactSizeIterator<Item = &'a Value>) {
        self.scratch.clear();
        row::encode_iter(values, &mut self.scratch);
        let hash = FixedState::default().hash_one(&self.scratch);
        self.rows += 1;
        self.checksum = self.checksum.wrapping_add(hash);
    }
}
