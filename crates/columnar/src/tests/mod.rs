//! Every test holds a scan against the row store's own answer.

mod damage;
mod forms;
mod model;
mod shards;
mod upkeep;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use albireo_schema::{Column, Table, TableOptions};
use albireo_storage::{
    Entries, KeyRange, Keyspace, KeyspaceKind, Store, StoreSettings, VolatileDisk,
};
use albireo_types::column::{Layout, Reader};
use albireo_types::memory::MemoryBudget;
use albireo_types::{ColumnId, CommitTs, DataspaceId, Result, StorageId, Type, Value, row};
use arrow::array::Array;
use tempfile::TempDir;

use crate::changes::LoadKind;
use crate::{ColumnCache, ColumnSettings, ColumnStore, Scan};

const SPACE: Keyspace = Keyspace {
    dataspace: DataspaceId(1),
    storage: StorageId(7),
    kind: KeyspaceKind::RowsWithColumns,
};

type Row = Vec<Value>;
/// Rows by key, with `None` for a delete.
type Writes = BTreeMap<u32, Option<Row>>;

fn column(id: u16, ty: Type) -> Column {
    Column {
        id: ColumnId(id),
        name: format!("c{id}"),
        ty,
        not_null: false,
        default: None,
        missing: Value::Null,
    }
}

/// The first column of every test table holds the row's key.
fn table(types: &[Type]) -> Table {
    let types = [&[Type::INT8], types].concat();
    Table {
        oid: 1,
        namespace: 1,
        name: "t".to_owned(),
        owner: 1,
        version: 1,
        dataspace: SPACE.dataspace,
        storage: SPACE.storage,
        columns: types
            .iter()
            .zip(0..)
            .map(|(ty, id)| column(id, *ty))
            .collect(),
        width: types.len() as u16,
        indexes: Vec::new(),
        checks: Vec::new(),
        options: TableOptions::default(),
    }
}

fn manual(segment_rows: usize) -> ColumnSettings {
    ColumnSettings {
        background: false,
        ..ColumnSettings::with_segment_rows(segment_rows)
    }
}

fn puts(keys: impl IntoIterator<Item = u32>, values: impl Fn(u32) -> Row) -> Writes {
    let row = |key: u32| [vec![Value::Int(key.into())], values(key)].concat();
    keys.into_iter().map(|key| (key, Some(row(key)))).collect()
}

fn entries(writes: &Writes) -> Entries {
    let mut entries = Entries::new();
    for (key, values) in writes {
        let encoded = values.as_ref().map(|values| {
            let mut encoded = Vec::new();
            row::encode(values, &mut encoded);
            encoded
        });
        entries.push_write(&key.to_be_bytes(), encoded.as_deref());
    }
    entries
}

struct Node {
    columns: ColumnStore,
    store: Store,
    disk: VolatileDisk,
    memory: MemoryBudget,
    directory: TempDir,
}

impl Node {
    fn new(settings: &ColumnSettings, table: &Table) -> Self {
        Self::open(TempDir::new().unwrap(), settings, table).unwrap()
    }

    fn open(directory: TempDir, settings: &ColumnSettings, table: &Table) -> Result<Self> {
        let disk = VolatileDisk::default();
        let memory = MemoryBudget::new(1 << 30);
        let store_settings = StoreSettings::for_memory(1 << 28);
        let store = Store::open(directory.path(), &store_settings, Arc::new(disk.clone()))?;
        let path = directory.path().join("columns");
        let columns = ColumnStore::open(
            store.clone(),
            Arc::new(disk.clone()),
            &path,
            settings.clone(),
            &ColumnCache::new(settings, memory.clone()),
        )?;
        columns.define(SPACE, Arc::new(table.clone()));
        Ok(Self {
            columns,
            store,
            disk,
            memory,
            directory,
        })
    }

    /// Loses every write that is not durable.
    fn crash(self) -> TempDir {
        self.disk.cut_power().unwrap();
        self.directory
    }

    fn files(&self) -> Vec<PathBuf> {
        let listing = self.directory.path().join("columns").read_dir().unwrap();
        let mut files: Vec<_> = listing.map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files
    }

    fn commit(&self, at: u64, writes: &Writes) {
        self.apply(at, writes, false);
    }

    fn load(&self, at: u64, writes: &Writes) {
        self.apply(at, writes, true);
    }

    fn apply(&self, at: u64, writes: &Writes, as_load: bool) {
        let (at, entries) = (CommitTs(at), entries(writes));
        let mut batch = self.store.batch();
        let mut recorder = self.columns.recorder();
        for (key, value) in entries.writes() {
            let existed = batch.put_version(SPACE, key, value, at).unwrap();
            if !as_load || value.is_none() {
                recorder.record(SPACE, key, at, !existed && value.is_some());
            }
        }
        let keys: Vec<_> = entries.keys().filter(|_| as_load).collect();
        for chunk in keys.chunks(keys.len() / 2 + 1).rev() {
            recorder.record_load(
                SPACE,
                at,
                LoadKind::Written,
                &KeyRange::inclusive(chunk[0], chunk[chunk.len() - 1]),
            );
        }
        recorder.finish(&mut batch).unwrap();
        batch.write().unwrap();
    }

    fn scan(&self, table: &Table, at: u64, own: &Writes) -> Scan {
        let ids: Vec<_> = table.columns.iter().map(|column| column.id).collect();
        self.columns
            .scan(
                SPACE,
                &[KeyRange::ALL],
                table,
                &ids,
                CommitTs(at),
                &entries(own),
            )
            .unwrap()
    }

    /// The row store's answer, in key order.
    fn expected(&self, table: &Table, at: u64, own: &Writes) -> Vec<Row> {
        let mut rows = Writes::new();
        let visit = |key: &[u8], version: albireo_storage::Version<'_>| {
            rows.insert(
                u32::from_be_bytes(key.try_into().unwrap()),
                Some(row::decode(version.value)?),
            );
            Ok(ControlFlow::Continue(()))
        };
        self.store
            .scan(SPACE, &KeyRange::ALL, false, CommitTs(at), visit)
            .unwrap();
        rows.extend(own.clone());
        let project = |row: Row| {
            let value = |column: &Column| {
                row.get(usize::from(column.id.0))
                    .unwrap_or(&column.missing)
                    .clone()
            };
            table.columns.iter().map(value).collect()
        };
        rows.into_values().flatten().map(project).collect()
    }

    fn check(&self, table: &Table, at: u64, own: &Writes) -> Scan {
        let scan = self.scan(table, at, own);
        assert_scan(&scan, &self.expected(table, at, own));
        scan
    }
}

/// Checks the rows, and every fact that the scan claims.
fn assert_scan(scan: &Scan, expected: &[Row]) {
    let mut rows: Vec<Row> = scan.clone().into_rows(&[]).collect::<Result<_>>().unwrap();
    if !scan.sorted_by_key() {
        rows.sort_by(|left, right| left[0].cmp(&right[0]));
    }
    assert_same_rows(&rows, expected);
    assert_eq!(scan.rows(), expected.len());

    for (index, column) in scan.columns().iter().enumerate() {
        let mut all = Vec::new();
        for morsel in scan.morsels(&[]) {
            let array = morsel.column(index).unwrap();
            assert_eq!(array.len(), morsel.rows());
            assert_eq!(
                Layout::from(array.data_type(), column.data_type).unwrap(),
                column.layout
            );
            assert_eq!(array.nulls().is_some(), morsel.has_nulls(index));
            let reader = Reader::new(&array, column.data_type).unwrap();
            let values: Vec<_> = (0..array.len())
                .map(|row| reader.value(row).unwrap())
                .collect();
            assert_facts(
                &values,
                morsel.bounds(index),
                morsel.has_nulls(index),
                morsel.ascending(index),
            );
            all.extend(values);
        }
        assert_facts(
            &all,
            column.bounds.as_ref(),
            column.has_nulls,
            column.ascending,
        );
    }
}

fn assert_facts(
    values: &[Value],
    bounds: Option<&(Value, Value)>,
    has_nulls: bool,
    ascending: bool,
) {
    assert_eq!(has_nulls, values.iter().any(Value::is_null));
    assert!(!ascending || (values.is_sorted() && !has_nulls));
    if let Some((low, high)) = bounds {
        let present = values.iter().filter(|value| !value.is_null());
        assert_eq!(
            (present.clone().min(), present.max()),
            (Some(low), Some(high))
        );
    }
}

fn assert_same_rows(rows: &[Row], expected: &[Row]) {
    let keys = |rows: &[Row]| rows.iter().map(|row| row[0].as_int()).collect::<Vec<_>>();
    assert_eq!(keys(rows), keys(expected));
    for (row, expected) in rows.iter().zip(expected) {
        let is_identical =
            row.len() == expected.len() && row.iter().zip(expected).all(|(a, b)| a.identical(b));
        assert!(is_identical, "{row:?} is not {expected:?}");
    }
}
