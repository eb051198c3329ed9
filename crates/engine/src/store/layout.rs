//! Where a table's rows and index entries lie.
//!
//! A row is stored under its primary key, or under a row id if it has none. An index entry's key is the
//! indexed values followed by the row's key, and its value is the row's key. In a unique index the key
//! stops after the values, so that duplicates collide, unless a null among them makes the row distinct.
//!
//! In memory a row is a slice of values indexed by column id, with null for each dropped column.

use albireo_schema::{Index, Table};
use albireo_txn::{Keyspace, KeyspaceKind};
use albireo_types::{Result, Value, key, row};

pub(crate) fn row_space(table: &Table) -> Keyspace {
    Keyspace {
        dataspace: table.dataspace,
        storage: table.storage,
        kind: if table.options.column_copy {
            KeyspaceKind::RowsWithColumns
        } else {
            KeyspaceKind::Rows
        },
    }
}

pub(crate) fn index_space(table: &Table, index: &Index) -> Keyspace {
    if index.is_primary() {
        return row_space(table);
    }
    Keyspace {
        dataspace: table.dataspace,
        storage: index.storage,
        kind: KeyspaceKind::Index,
    }
}

/// Everything that a table stores.
pub(crate) fn table_spaces(table: &Table) -> impl Iterator<Item = Keyspace> {
    let indexes = table.secondary_indexes().iter();
    std::iter::once(row_space(table)).chain(indexes.map(|index| index_space(table, index)))
}

/// Replaces `out` with the key of a row's entry, and tells whether another row could have the same one.
pub(crate) fn index_key(index: &Index, row: &[Value], row_key: &[u8], out: &mut Vec<u8>) -> bool {
    out.clear();
    let mut collides = index.is_unique();
    for part in &index.keys {
        let value = &row[usize::from(part.column.0)];
        collides &= !(value.is_null() && index.nulls_distinct);
        key::encode(value, part.order(), out);
    }
    if !collides {
        out.extend_from_slice(row_key);
    }
    collides
}

/// Replaces `out` with a stored row, brought up to the table's present columns.
pub(crate) fn decode_row(table: &Table, stored: &[u8], out: &mut Vec<Value>) -> Result<()> {
    let mut reader = row::Reader::new(stored)?;
    let stored_width = reader.width();
    out.clear();
    out.reserve(table.width.into());
    for column in &table.columns {
        let position = usize::from(column.id.0);
        while out.len() < position {
            if out.len() < stored_width {
                reader.skip()?;
            }
            out.push(Value::Null);
        }
        out.push(if position < stored_width {
            reader.next()?
        } else {
            column.missing.clone()
        });
    }
    out.resize(table.width.into(), Value::Null);
    Ok(())
}
