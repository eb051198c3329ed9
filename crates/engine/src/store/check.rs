//! `albireo.check_table`: do a table's rows, indexes and column copy agree at one snapshot?

use std::hash::BuildHasher;

use albireo_schema::{Index, Table};
use albireo_txn::KeyRange;
use albireo_types::{Result, Type, Value, row};
use foldhash::quality::FixedState;

use super::{decode_row, describe_key, index_key, index_space, row_space};
use crate::session::Context;

/// A badly damaged table should not also exhaust memory.
const MAX_PROBLEMS: usize = 1000;

/// Gives a record of structure, key and problem for each disagreement.
pub(crate) fn check_table(context: &Context, table: &Table) -> Result<Vec<Value>> {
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
    Ok(check.problems)
}

struct Check<'a> {
    context: &'a Context,
    table: &'a Table,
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
        let (mut row, mut key) = (Vec::new(), Vec::new());
        access.scan(view, row_space(table), KeyRange::ALL, |row_key, stored| {
            decode_row(table, stored, &mut row)?;
            digest.add(
                table
                    .columns
                    .iter()
                    .map(|column| &row[usize::from(column.id.0)]),
            );
            for index in &table.indexes {
                index_key(index, &row, row_key, &mut key);
                let found = if index.is_primary() {
                    key == row_key
                } else {
                    let entry = access.get(view, index_space(table, index), &key)?;
                    entry.is_some_and(|entry| entry == row_key)
                };
                if !found {
                    let key = describe_key(table, index, &row, &self.context.format);
                    self.report(&index.name, Some(key), "the index does not find this row");
                }
            }
            Ok(())
        })?;
        Ok(digest)
    }

    fn entries_have_rows(&mut self, index: &Index) -> Result<()> {
        let (Context { access, view, .. }, table) = (self.context, self.table);
        let (mut row, mut expected) = (Vec::new(), Vec::new());
        access.scan(
            view,
            index_space(table, index),
            KeyRange::ALL,
            |key, row_key| {
                let Some(stored) = access.get(view, row_space(table), row_key)? else {
                    self.report(&index.name, None, "an entry points to no row");
                    return Ok(());
                };
                decode_row(table, &stored, &mut row)?;
                index_key(index, &row, row_key, &mut expected);
                if expected != key {
                    let key = describe_key(table, index, &row, &self.context.format);
                    self.report(
                        &index.name,
                        Some(key),
                        "an entry with other values points to this row",
                    );
                }
                Ok(())
            },
        )
    }

    fn column_copy_equals(&mut self, rows: Digest) -> Result<()> {
        let Context { access, view, .. } = self.context;
        let columns: Vec<_> = self.table.columns.iter().map(|column| column.id).collect();
        let mut scan = access
            .column_scan(view, self.table, &columns)?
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
