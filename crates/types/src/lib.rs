//! SQL values and types, and every form that a value takes: [`text`] and [`binary`] for clients,
//! [`key`] and [`row`] for the row store, and [`column`] for Arrow. Also the error type that all
//! layers share. Nothing here does I/O.

mod array;
pub mod binary;
pub mod column;
mod data_type;
pub mod datetime;
mod error;
pub mod ids;
pub mod key;
pub mod memory;
mod modifier;
mod numeric;
mod record;
pub mod row;
mod sqlstate;
#[cfg(test)]
mod tests;
pub mod text;
mod value;

pub use array::{Array, Dimension, Dimensions};
pub use data_type::{Kind, Type};
pub use datetime::{Date, Interval, IntervalField, IntervalFields, TimeZone, Timestamp};
pub use ecow::{EcoString, EcoVec};
pub use error::{Error, ErrorFields, Result};
pub use ids::{ColumnId, CommitTs, DataspaceId, NodeId, Oid, ShardId, StorageId, StoreId};
pub use key::KeyOrder;
pub use memory::{MemoryBudget, Reservation};
pub use modifier::apply_modifier;
pub use numeric::Numeric;
pub use record::Record;
pub use sqlstate::SqlState;
pub use text::FormatSettings;
pub use value::{Value, canonical_float, compare_floats, trim_padding};
