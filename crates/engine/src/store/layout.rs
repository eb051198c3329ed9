//! Where a table's rows and index entries lie.
//!
//! ```text
//! row           routing prefix, then the primary key, or a row id if there is none
//! global entry  indexed values, row key                    -> row key
//! local entry   indexed values, row key, what routes it    -> row key
//! ```
//!
//! In a unique index the row key is left out, so that duplicates collide, unless a null among the values
//! makes the row distinct. A local entry is routed by its row's prefix, or by the whole row key in a table
//! that has no sharding rule.
//!
//! In memory a row is a slice of values indexed by column id, with null for each dropped column.

use albireo_schema::{Index, IndexPlacement, Table};
use albireo_txn::{Keyspace, KeyspaceKind, append_routing};
use albireo_types::{DataspaceId, Result, Value, key, row};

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
    let (dataspace, kind) = match table.placement(index) {
        IndexPlacement::Rows => return row_space(table),
        IndexPlacement::Local => (table.dataspace, KeyspaceKind::LocalIndex),
        IndexPlacement::Global => (DataspaceId::DEFAULT, KeyspaceKind::Index),
    };
    Keyspace {
        dataspace,
        storage: index.storage,
        kind,
    }
}

/// Everything that a table stores.
pub(crate) fn table_spaces(table: &Table) -> impl Iterator<Item = Keyspace> {
    let indexes = table.secondary_indexes().iter();
    std::iter::once(row_space(table)).chain(indexes.map(|index| index_space(table, index)))
}

/// Replaces `out` with a row's key, or in a table without a primary key with what precedes the row id.
pub(crate) fn row_key(table: &Table, row: &[Value], out: &mut Vec<u8>) {
    out.clear();
    if let Some(rule) = table.key_prefix() {
        rule.route_row(row, out);
    }
    for part in table.primary_key().iter().flat_map(|index| &index.keys) {
        key::encode(&row[usize::from(part.column.0)], part.order(), out);
    }
}

/// Replaces `out` with the key under which an index finds a row, and tells whether another row could have
/// the same one. If so, it does not depend on `stored_under`, the row's key.
pub(crate) fn index_key(
    table: &Table,
    index: &Index,
    row: &[Value],
    stored_under: &[u8],
    out: &mut Vec<u8>,
) -> bool {
    let placement = table.placement(index);
    if placement == IndexPlacement::Rows {
        row_key(table, row, out);
        return true;
    }
    out.clear();
    let mut collides = index.is_unique();
    for part in &index.keys {
        let value = &row[usize::from(part.column.0)];
        collides &= !(value.is_null() && index.nulls_distinct);
        key::encode(value, part.order(), out);
    }
    if !collides {
        out.extend_from_slice(stored_under);
    }
    match (placement, &table.options.shard_by) {
        (IndexPlacement::Local, Some(rule)) => {
            let mut prefix = Vec::new();
            rule.route_row(row, &mut prefix);
            append_routing(out, &prefix);
        }
        (IndexPlacement::Local, None) => append_routing(out, stored_under),
        _ => {}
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
