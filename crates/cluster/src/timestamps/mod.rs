//! Timestamps, and the snapshots that hold back the horizon.

mod batching;
mod snapshots;
mod source;

pub(crate) use batching::{Batcher, NodeTimestamps};
pub(crate) use snapshots::OpenSnapshots;
pub use snapshots::Snapshot;
pub(crate) use source::{Demand, Grant, TimestampSource};
