//! Descriptors of tables, indexes, views, sequences and roles, and the catalog that holds them.
//!
//! Descriptors are plain data. They are stored as JSON with named fields, so a later release can add a
//! field with a default and still read what this one wrote.

mod catalog;
mod definition;
mod relation;
mod sharding;
mod statistics;
mod table;

pub use catalog::{Catalog, Database, Namespace, Role};
pub use definition::{Definition, NamedRelation};
pub use relation::{OutputColumn, Relation, Sequence, SystemView, View};
pub use sharding::{IndexPlacement, ShardBy, ShardMethod};
pub use statistics::{ColumnStatistics, TableStatistics};
pub use table::{
    Check, Column, ColumnDefault, Compression, Index, IndexKey, IndexRole, Table, TableOptions,
};
