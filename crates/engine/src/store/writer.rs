//! Writes rows together with their index entries, and enforces NOT NULL and uniqueness.

use std::collections::BTreeMap;
use std::ops::Range;

use albireo_schema::{Column, Index, Table};
use albireo_txn::{Change, Entries, Isolation, Keyspace};
use albireo_types::key::{self, KeyOrder};
use albireo_types::{ColumnId, Error, FormatSettings, Result, SqlState, Type, Value, row, text};
use itertools::Itertools;

use super::{decode_row, index_key, index_space, row_key, row_space};
use crate::session::Context;
use crate::statistics::{Changes, Knowledge, LoadSample};

const FREED_BATCH_KEYS: usize = 1024;

const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;
/// Keys are kept in memory by locks and block indexes. PostgreSQL allows 2,704 bytes.
const MAX_KEY_BYTES: usize = 32 << 10;
/// How much of a value an error's detail shows.
const SHOWN_CHARS: usize = 64;

/// Inserts are batched, so a duplicate key may be reported by a later call. `finish` must be the last.
pub(crate) struct TableWriter<'a> {
    context: &'a Context,
    table: &'a Table,
    rows: Entries,
    /// For each secondary index, the entries of `rows` in the same order.
    entries: Vec<Entries>,
    /// Keys of unique indexes that were deleted and are not locked yet.
    freed: BTreeMap<Keyspace, Entries>,
    batch_bytes: usize,
    flushed_rows: u64,
    /// Set when an inserted row turns out to be a duplicate.
    pub duplicate: Option<Duplicate<'a>>,
    row_ids: Range<u64>,
    sample: LoadSample,
    changes: Changes,
    row_key: Vec<u8>,
    scratch: Vec<u8>,
}

pub(crate) struct Duplicate<'a> {
    /// Its number among the inserted rows, counted from zero.
    pub row: u64,
    pub index: &'a Index,
    pub key: String,
}

impl<'a> TableWriter<'a> {
    pub fn new(context: &'a Context, table: &'a Table) -> Self {
        Self {
            context,
            table,
            rows: Entries::default(),
            entries: vec![Entries::default(); table.secondary_indexes().len()],
            freed: BTreeMap::new(),
            batch_bytes: 0,
            flushed_rows: 0,
            duplicate: None,
            row_ids: 0..0,
            sample: LoadSample::default(),
            changes: Changes::default(),
            row_key: Vec::new(),
            scratch: Vec::new(),
        }
    }

    pub fn null_in_required_column(&self, row: &[Value]) -> Option<&'a Column> {
        let mut required = self.table.columns.iter().filter(|column| column.not_null);
        required.find(|column| row[usize::from(column.id.0)].is_null())
    }

    pub fn check_not_null(&self, row: &[Value]) -> Result<()> {
        let table = self.table;
        let Some(column) = self.null_in_required_column(row) else {
            return Ok(());
        };
        let message = format!(
            "null value in column \"{}\" of relation \"{}\" violates not-null constraint",
            column.name, table.name
        );
        let error = Error::new(SqlState::NOT_NULL_VIOLATION, message)
            .with_detail(describe_row(table, row, &self.context.format))
            .with_column(&column.name);
        Err(self.context.about_table(error, table))
    }

    pub fn insert(&mut self, row: &[Value]) -> Result<()> {
        let table = self.table;
        row_key(table, row, &mut self.row_key);
        if table.primary_key().is_none() {
            let id = Value::Int(self.next_row_id()?.cast_signed());
            key::encode(&id, KeyOrder::ASCENDING, &mut self.row_key);
        }
        let name = table.primary_key().map_or(&table.name, |key| &key.name);
        check_key_size(name, &self.row_key)?;
        for (index, entries) in table.secondary_indexes().iter().zip(&mut self.entries) {
            index_key(table, index, row, &self.row_key, &mut self.scratch);
            check_key_size(&index.name, &self.scratch)?;
            entries.push(&self.scratch, &self.row_key);
        }
        self.scratch.clear();
        row::encode(row, &mut self.scratch);
        self.rows.push(&self.row_key, &self.scratch);
        self.changes.inserted += 1;
        self.batch_bytes += self.scratch.len();
        if self.rows.len() >= BATCH_ROWS || self.batch_bytes >= BATCH_BYTES {
            self.sample.expect_more();
            self.flush()?;
        }
        Ok(())
    }

    /// The caller holds the row's lock. A row whose key changes moves, perhaps to another shard.
    pub fn update(&mut self, row_key: &[u8], old: &[Value], new: &[Value]) -> Result<()> {
        let table = self.table;
        let changes = |column: &ColumnId| old[usize::from(column.0)] != new[usize::from(column.0)];
        let differs = |index: &Index| index.keys.iter().any(|part| changes(&part.column));
        if table.primary_key().is_some_and(differs) || table.shard_columns().iter().any(changes) {
            self.delete(row_key, old)?;
            self.insert(new)?;
            return self.flush();
        }
        for index in table
            .secondary_indexes()
            .iter()
            .filter(|index| differs(index))
        {
            self.delete_entry(index, row_key, old)?;
            index_key(table, index, new, row_key, &mut self.scratch);
            check_key_size(&index.name, &self.scratch)?;
            let mut entry = Entries::default();
            entry.push(&self.scratch, row_key);
            if self.store(index, &entry)?.is_some() {
                return Err(self.unique_violation(index, new));
            }
        }
        self.changes.updated += 1;
        self.scratch.clear();
        row::encode(new, &mut self.scratch);
        let access = &self.context.access;
        access.put(row_space(table), row_key, &self.scratch)
    }

    /// The caller holds the row's lock.
    pub fn delete(&mut self, row_key: &[u8], old: &[Value]) -> Result<()> {
        for index in self.table.secondary_indexes() {
            self.delete_entry(index, row_key, old)?;
        }
        self.changes.deleted += 1;
        self.context.access.delete(row_space(self.table), row_key)
    }

    /// Adds the entries of a new index for a batch of stored rows, and gives a row that is a duplicate.
    pub fn fill_index(&mut self, index: &Index, rows: &Entries) -> Result<Option<Vec<Value>>> {
        let mut entries = Entries::default();
        let mut row = Vec::new();
        for (row_key, stored) in rows.iter() {
            self.context.tick()?;
            decode_row(self.table, stored, &mut row)?;
            index_key(self.table, index, &row, row_key, &mut self.scratch);
            check_key_size(&index.name, &self.scratch)?;
            entries.push(&self.scratch, row_key);
        }
        let Some(duplicate) = self.store(index, &entries)? else {
            return Ok(None);
        };
        decode_row(self.table, rows.get(duplicate).1, &mut row)?;
        Ok(Some(row))
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        if let Some((index, position)) = self.store_batch()? {
            // A global index carries no table lock, and DDL may be about to remove the other row.
            (self.context.access).share_table(&self.context.view, self.table)?;
            let row = row::decode(self.rows.get(position).1)?;
            self.duplicate = Some(Duplicate {
                row: self.flushed_rows + position as u64,
                index,
                key: describe_key(self.table, index, &row, &self.context.format),
            });
            return Err(self.unique_violation(index, &row));
        }
        self.sample.add(self.context, self.table, &self.rows);
        self.flushed_rows += self.rows.len() as u64;
        self.batch_bytes = 0;
        self.rows.clear();
        self.entries.iter_mut().for_each(Entries::clear);
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        self.flush()?;
        self.lock_freed()?;
        let (sample, changes) = (
            std::mem::take(&mut self.sample),
            std::mem::take(&mut self.changes),
        );
        // Rows that moved are in the sample too, but they are not new.
        let loaded = match changes.deleted {
            0 => sample.finish(self.context, self.table)?,
            _ => None,
        };
        if changes.total() > 0.0 {
            self.context
                .observe(self.table, &loaded.unwrap_or(Knowledge::changed(changes)));
        }
        Ok(())
    }

    /// A primary key is claimed first, as ON CONFLICT does, so that the two cannot deadlock.
    fn store_batch(&self) -> Result<Option<(&'a Index, usize)>> {
        let (table, access) = (self.table, &self.context.access);
        let rows = table.row_index().map(|_| &self.rows);
        if table.primary_key().is_none() {
            access.insert(row_space(table), &self.rows, false)?;
        }
        for (index, entries) in table
            .indexes
            .iter()
            .zip(rows.into_iter().chain(&self.entries))
        {
            let mut duplicate = self.store(index, entries)?;
            if duplicate.is_none() && index.is_primary() && rows.is_none() {
                // The row's own key is free too, but whoever freed it may still be committing.
                duplicate = access.insert(row_space(table), &self.rows, true)?;
            }
            if let Some(position) = duplicate {
                return Ok(Some((index, position)));
            }
        }
        Ok(None)
    }

    fn store(&self, index: &Index, entries: &Entries) -> Result<Option<usize>> {
        let space = index_space(self.table, index);
        let access = &self.context.access;
        if index.is_unique()
            && self.context.isolation != Isolation::ReadCommitted
            && !self.table.secondary_indexes().is_empty()
        {
            self.require_not_freed_by_others(index, entries)?;
        }
        let duplicate = access.insert(space, entries, index.is_unique())?;
        if let Some(position) = duplicate
            && self.context.isolation == Isolation::Serializable
        {
            self.require_not_seen_absent(index, entries.key(position))?;
        }
        Ok(duplicate)
    }

    /// The snapshot still shows a row whose key a later commit has freed. Taking that key would hide the
    /// row in one index and leave its entries in the others, which would then disagree.
    fn require_not_freed_by_others(&self, index: &Index, entries: &Entries) -> Result<()> {
        let access = &self.context.access;
        let view = self.context.view.untracked();
        let space = index_space(self.table, index);
        let keys: Vec<&[u8]> = entries.keys().collect();
        let seen = access.get_many(&view, space, &keys)?;
        for (key, _) in keys.iter().zip(seen).filter(|(_, seen)| seen.is_some()) {
            let locked = access.lock(&view, space, key)?;
            if locked.change == Change::ByOthers && locked.value.is_none() {
                return Err(Error::new(
                    SqlState::SERIALIZATION_FAILURE,
                    "could not serialize access due to concurrent delete",
                ));
            }
        }
        Ok(())
    }

    /// A transaction that looked for a key, and then finds it taken, could not have run alone. Clients
    /// retry on the error for that, and not on a unique violation.
    fn require_not_seen_absent(&self, index: &Index, key: &[u8]) -> Result<()> {
        let Context { access, view, .. } = self.context;
        let space = index_space(self.table, index);
        let Some(entry) = access.get(&access.latest_view()?, space, key)? else {
            return Ok(());
        };
        let row_key = if space == row_space(self.table) {
            key
        } else {
            &entry
        };
        let looked = access.transaction().has_read(space, key)
            || access
                .transaction()
                .has_read(row_space(self.table), row_key);
        // The statement's own rows are missing from its view too, but those are not new commits.
        if !looked || access.lock(&view.untracked(), space, key)?.change != Change::ByOthers {
            return Ok(());
        }
        Err(Error::new(
            SqlState::SERIALIZATION_FAILURE,
            "could not serialize access due to read/write dependencies among transactions",
        ))
    }

    fn delete_entry(&mut self, index: &Index, row_key: &[u8], old: &[Value]) -> Result<()> {
        let access = &self.context.access;
        let space = index_space(self.table, index);
        index_key(self.table, index, old, row_key, &mut self.scratch);
        access.delete(space, &self.scratch)?;
        if index.is_unique() {
            let freed = self.freed.entry(space).or_default();
            freed.push(&self.scratch, &[]);
            if freed.len() >= FREED_BATCH_KEYS {
                self.lock_freed()?;
            }
        }
        Ok(())
    }

    /// Whoever inserts a freed unique key must wait to learn whether it was really freed. Until this
    /// locks it they find it taken, and nobody else can free it, since its row is locked.
    fn lock_freed(&mut self) -> Result<()> {
        let Context { access, view, .. } = self.context;
        for (space, freed) in std::mem::take(&mut self.freed) {
            let mut keys: Vec<&[u8]> = freed.keys().collect();
            keys.sort_unstable();
            access.lock_all(view, space, &keys)?;
        }
        Ok(())
    }

    /// Takes ids in blocks that grow with the statement, so that a single row wastes none.
    fn next_row_id(&mut self) -> Result<u64> {
        loop {
            if let Some(id) = self.row_ids.next() {
                return Ok(id);
            }
            let written = self.flushed_rows + self.rows.len() as u64;
            let count = written.clamp(1, BATCH_ROWS as u64);
            self.row_ids = self
                .context
                .engine()
                .row_ids
                .take(&self.context.access, count)?;
        }
    }

    fn unique_violation(&self, index: &Index, row: &[Value]) -> Error {
        let message = format!(
            "duplicate key value violates unique constraint \"{}\"",
            index.name
        );
        let key = describe_key(self.table, index, row, &self.context.format);
        let error = Error::new(SqlState::UNIQUE_VIOLATION, message)
            .with_detail(format!("Key {key} already exists."))
            .with_constraint(&index.name);
        self.context.about_table(error, self.table)
    }
}

fn check_key_size(index: &str, key: &[u8]) -> Result<()> {
    if key.len() <= MAX_KEY_BYTES {
        return Ok(());
    }
    let message = format!(
        "index row size {} exceeds maximum {MAX_KEY_BYTES} for index \"{index}\"",
        key.len()
    );
    Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
}

/// As in `(a, b)=(1, 2)`.
pub(crate) fn describe_key(
    table: &Table,
    index: &Index,
    row: &[Value],
    format: &FormatSettings,
) -> String {
    let columns = || {
        index
            .keys
            .iter()
            .filter_map(|part| table.column(part.column))
    };
    let names = columns()
        .map(|column| albireo_sql::quote_identifier(&column.name))
        .join(", ");
    let values = columns()
        .map(|column| show(&row[usize::from(column.id.0)], column.ty, format))
        .join(", ");
    format!("({names})=({values})")
}

pub(crate) fn describe_row(table: &Table, row: &[Value], format: &FormatSettings) -> String {
    let mut values = table.columns.iter().map(|column| {
        let shown = show(&row[usize::from(column.id.0)], column.ty, format);
        match shown.char_indices().nth(SHOWN_CHARS) {
            Some((end, _)) => format!("{}...", &shown[..end]),
            None => shown,
        }
    });
    format!("Failing row contains ({}).", values.join(", "))
}

fn show(value: &Value, ty: Type, format: &FormatSettings) -> String {
    match value {
        Value::Null => "null".to_owned(),
        _ => text::to_string(value, ty, format),
    }
}
