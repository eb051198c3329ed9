//! Identifiers and timestamps that cross crates, each with a type of its own.

use std::fmt;

use serde::{Deserialize, Serialize};

/// PostgreSQL's object identifier.
pub type Oid = u32;

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($integer:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub struct $name(pub $integer);

        impl $name {
            pub const MIN: Self = Self(<$integer>::MIN);
            pub const MAX: Self = Self(<$integer>::MAX);
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

identifier! {
    /// One table's rows or one index's entries. TRUNCATE and rewrites take a new one.
    StorageId(u64)
}
identifier! {
    /// A key space with one sharding rule.
    DataspaceId(u32)
}
identifier! {
    /// A contiguous slice of a dataspace, and its Raft group.
    ShardId(u64)
}
identifier! {
    /// A member of the cluster.
    NodeId(u64)
}
identifier! {
    /// A column's position in stored rows. A table never uses one twice.
    ColumnId(u16)
}
identifier! {
    /// The time of a commit or snapshot, in nanoseconds since the Unix epoch.
    CommitTs(u64)
}
identifier! {
    /// One `--data` directory of one node, and the name of a replica within its Raft group. A directory that was
    /// emptied gets a new one, so a replica cannot come back having forgotten its votes.
    StoreId(u64)
}

impl DataspaceId {
    /// Holds the catalog, global indexes, and the tables that have no sharding rule.
    pub const DEFAULT: Self = Self(0);
}

impl StoreId {
    /// The store that was the `serial`th to be set up on `node`.
    pub fn new(node: NodeId, serial: u32) -> Self {
        Self(node.0 << 32 | u64::from(serial))
    }

    pub fn node(self) -> NodeId {
        NodeId(self.0 >> 32)
    }

    pub fn serial(self) -> u32 {
        self.0 as u32
    }
}
