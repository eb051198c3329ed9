//! Disk stores: versioned rows, index families and garbage collection.
//!
//! A [`Store`] is one RocksDB that holds opaque keys and values, grouped into [`Keyspace`]s. It knows neither SQL nor
//! Raft, but it counts on a log above it: its own write-ahead log is off, so after a crash it comes back as of its
//! last flush. All families flush together, so that state is always a prefix of the [`Batch`]es written.
//!
//! The newest version of a key lies under the bare key, and superseded versions lie in a history family:
//!
//! ```text
//! rows or an index   key                  ->  created, value or tombstone
//! history            key, newest first    ->  superseded, created, value or tombstone
//! metadata           owner, key           ->  anything, unversioned
//! ```
//!
//! A reader takes the newest version, and turns to the history only if that is too new. It needs no RocksDB snapshot:
//! a version enters the history no later than it leaves the bare key, and stays until the horizon passes it.
//!
//! Many shards share a store, and no key names its shard: a shard is the keys within its [`Bounds`]. So a split moves
//! nothing, and commits arrive in timestamp order only for each key. A shard leaves as an [`Export`], and arrives as
//! an [`Import`].

mod batch;
mod bounds;
mod clock;
mod digest;
mod disk;
mod entries;
pub mod failpoint;
mod families;
mod garbage;
mod keyspace;
mod load;
mod memory;
mod read;
mod recent;
mod record;
mod registry;
mod size;
mod staging;
mod store;
#[cfg(test)]
mod tests;
mod transfer;
mod volatile_disk;

pub use batch::Batch;
pub use bounds::{Bounds, RoutingKey, append_routing};
pub use clock::{Clock, SystemClock};
pub use digest::Digest;
pub use disk::{Disk, DiskFile, SystemDisk};
pub use entries::Entries;
pub use garbage::HorizonPin;
pub use keyspace::{KeyRange, Keyspace, KeyspaceKind};
pub use load::{LoadId, StagedChunk};
pub use memory::StoreMemory;
pub use read::{CommittedChange, Newest, Version};
pub use store::{Metadata, Store, StoreSettings};
pub use transfer::{Export, Import, Imported};
pub use volatile_disk::{DiskFault, VolatileDisk};
