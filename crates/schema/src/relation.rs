//! Everything that has a name in a schema and a row in `pg_class`.

use std::sync::Arc;

use albireo_types::{ColumnId, Oid, Type};
use serde::{Deserialize, Serialize};

use crate::{Definition, Table};

#[derive(Clone, Debug)]
pub enum Relation {
    Table(Arc<Table>),
    /// The index at this position of the table's `indexes`.
    Index(Arc<Table>, usize),
    View(Arc<View>),
    Sequence(Arc<Sequence>),
    System(Arc<SystemView>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputColumn {
    pub name: String,
    pub ty: Type,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct View {
    pub oid: Oid,
    pub namespace: Oid,
    pub name: String,
    pub owner: Oid,
    pub version: u64,
    pub columns: Vec<OutputColumn>,
    pub query: Definition,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sequence {
    pub oid: Oid,
    pub namespace: Oid,
    pub name: String,
    pub owner: Oid,
    pub version: u64,
    pub ty: Type,
    pub start: i64,
    pub increment: i64,
    pub min: i64,
    pub max: i64,
    pub cycle: bool,
    /// New at each restart. The position is stored apart, by generation, so a restart can roll back.
    pub generation: u64,
    /// The serial or identity column with which it is dropped.
    pub owned_by: Option<(Oid, ColumnId)>,
}

/// A relation of `pg_catalog` or `albireo`, whose rows the engine computes on demand.
#[derive(Clone, Debug)]
pub struct SystemView {
    pub oid: Oid,
    pub namespace: Oid,
    pub name: &'static str,
    pub columns: Vec<OutputColumn>,
}

impl Relation {
    pub fn oid(&self) -> Oid {
        match self {
            Self::Table(table) => table.oid,
            Self::Index(table, position) => table.indexes[*position].oid,
            Self::View(view) => view.oid,
            Self::Sequence(sequence) => sequence.oid,
            Self::System(view) => view.oid,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Table(table) => &table.name,
            Self::Index(table, position) => &table.indexes[*position].name,
            Self::View(view) => &view.name,
            Self::Sequence(sequence) => &sequence.name,
            Self::System(view) => view.name,
        }
    }

    pub fn namespace(&self) -> Oid {
        match self {
            Self::Table(table) | Self::Index(table, _) => table.namespace,
            Self::View(view) => view.namespace,
            Self::Sequence(sequence) => sequence.namespace,
            Self::System(view) => view.namespace,
        }
    }

    pub fn owner(&self) -> Oid {
        match self {
            Self::Table(table) | Self::Index(table, _) => table.owner,
            Self::View(view) => view.owner,
            Self::Sequence(sequence) => sequence.owner,
            Self::System(_) => crate::Role::SUPERUSER,
        }
    }

    pub fn version(&self) -> u64 {
        match self {
            Self::Table(table) | Self::Index(table, _) => table.version,
            Self::View(view) => view.version,
            Self::Sequence(sequence) => sequence.version,
            Self::System(_) => 0,
        }
    }

    /// What messages call it.
    pub fn noun(&self) -> &'static str {
        match self {
            Self::Table(_) => "table",
            Self::Index(..) => "index",
            Self::View(_) | Self::System(_) => "view",
            Self::Sequence(_) => "sequence",
        }
    }
}
