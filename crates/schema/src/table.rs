//! Tables, with their columns, indexes and options.

use albireo_types::key::KeyOrder;
use albireo_types::{ColumnId, DataspaceId, Oid, StorageId, Type, Value};
use serde::{Deserialize, Serialize};

use crate::{Definition, ShardBy};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Table {
    pub oid: Oid,
    pub namespace: Oid,
    pub name: String,
    pub owner: Oid,
    /// Rises with every change to this descriptor.
    pub version: u64,
    pub dataspace: DataspaceId,
    pub storage: StorageId,
    /// In the order of `SELECT *`, which is also the order of their ids.
    pub columns: Vec<Column>,
    /// How many column ids were ever given out: the number of values in a newly written row.
    pub width: u16,
    /// The primary key comes first, if there is one. Without one, rows are keyed by a hidden row id.
    pub indexes: Vec<Index>,
    pub checks: Vec<Check>,
    pub options: TableOptions,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    /// The column's position in a stored row, counted from zero. It never changes and is never reused.
    pub id: ColumnId,
    pub name: String,
    pub ty: Type,
    pub not_null: bool,
    pub default: Option<ColumnDefault>,
    /// The value in rows that were written before the column was added.
    pub missing: Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ColumnDefault {
    Expression(Definition),
    Serial { sequence: Oid },
    Identity { sequence: Oid, always: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub oid: Oid,
    pub name: String,
    pub condition: Definition,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Index {
    pub oid: Oid,
    pub name: String,
    /// For the index that rows are stored under, this is the table's storage.
    pub storage: StorageId,
    pub keys: Vec<IndexKey>,
    pub role: IndexRole,
    /// Whether a unique index lets two null keys coexist, as it does by default.
    pub nulls_distinct: bool,
    /// Whether the user asked that it be routed by its own key.
    pub global: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IndexRole {
    PrimaryKey,
    UniqueConstraint,
    UniqueIndex,
    Plain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexKey {
    pub column: ColumnId,
    pub descending: bool,
    pub nulls_first: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableOptions {
    /// False under `storage = 'row'`.
    pub column_copy: bool,
    pub compression: Compression,
    /// The order of rows inside a segment. Empty means key order.
    pub order_by: Vec<ColumnId>,
    pub shard_by: Option<ShardBy>,
    pub colocate_with: Option<Oid>,
    pub exclusive_dataspace: bool,
    /// `None` for as many as the default dataspace has.
    pub replicas: Option<u8>,
    /// The options as the user spelled them, for `pg_class.reloptions`.
    pub written: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    #[default]
    Zstd,
    Lz4,
    Snappy,
    Gzip,
    None,
}

impl Table {
    pub fn column(&self, id: ColumnId) -> Option<&Column> {
        let position = self.columns.binary_search_by_key(&id, |column| column.id);
        position.ok().map(|position| &self.columns[position])
    }

    pub fn column_named(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn primary_key(&self) -> Option<&Index> {
        self.indexes.first().filter(|index| index.is_primary())
    }

    /// The indexes that have entries of their own.
    pub fn secondary_indexes(&self) -> &[Index] {
        &self.indexes[usize::from(self.row_index().is_some())..]
    }
}

impl ColumnDefault {
    pub fn uses(&self, relation: Oid) -> bool {
        match self {
            Self::Expression(definition) => definition.uses(relation),
            Self::Serial { sequence } | Self::Identity { sequence, .. } => *sequence == relation,
        }
    }
}

impl Index {
    pub fn is_primary(&self) -> bool {
        self.role == IndexRole::PrimaryKey
    }

    pub fn is_unique(&self) -> bool {
        self.role != IndexRole::Plain
    }

    pub fn is_constraint(&self) -> bool {
        matches!(
            self.role,
            IndexRole::PrimaryKey | IndexRole::UniqueConstraint
        )
    }
}

impl IndexKey {
    pub fn ascending(column: ColumnId) -> Self {
        Self {
            column,
            descending: false,
            nulls_first: false,
        }
    }

    pub fn order(self) -> KeyOrder {
        KeyOrder {
            descending: self.descending,
            nulls_first: self.nulls_first,
        }
    }
}

impl TableOptions {
    /// The options that a table takes from the one it is colocated with.
    pub const INHERITED: [&str; 5] = [
        "shards",
        "split_at",
        "shard_values",
        "dataspace",
        "replicas",
    ];

    /// As opposed to lying in the default one.
    pub fn has_own_dataspace(&self) -> bool {
        self.shard_by.is_some() || self.exclusive_dataspace || self.replicas.is_some()
    }

    /// Whether the two ask for the same shards.
    pub fn places_like(&self, other: &Self) -> bool {
        self.shard_by == other.shard_by
            && self.colocate_with == other.colocate_with
            && self.exclusive_dataspace == other.exclusive_dataspace
            && self.replicas == other.replicas
    }
}

impl Default for TableOptions {
    fn default() -> Self {
        Self {
            column_copy: true,
            compression: Compression::default(),
            order_by: Vec::new(),
            shard_by: None,
            colocate_with: None,
            exclusive_dataspace: false,
            replicas: None,
            written: Vec::new(),
        }
    }
}
