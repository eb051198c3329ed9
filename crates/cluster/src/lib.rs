//! The master: membership, timestamps, the route table and placement.
//!
//! The master is a Raft group on up to three nodes. Every node has a [`Master`] handle, whether or
//! not it holds a replica of that group:
//!
//! ```text
//!  any node                                 the node that leads the master
//!  snapshots, commits ── timestamps ──────► timestamp source, below a logged limit
//!  host's report ─────── heartbeat ───────► census ─► log: routes and nodes
//!  view: routes, nodes ◄─ horizon, news ───    │
//!  shard host ◄───────── orders ─────────── driver ◄─ placement, a pure function
//! ```
//!
//! The log holds only what cannot be asked again: who is a member, which dataspaces exist, the ids
//! and timestamps given out, and the routes. Leaders, sizes, loads and open snapshots are in the
//! leader's memory, and a new leader has them after one heartbeat from each node. No order is
//! logged either: the driver compares what is with what should be, so a new leader carries on.

mod dataspace;
mod group;
mod heartbeat;
mod info;
mod leader;
mod master;
mod membership;
mod messages;
mod node;
mod placement;
mod record_file;
pub mod recovery;
mod routes;
mod settings;
mod shared_map;
#[cfg(test)]
mod tests;
mod timestamps;
mod view;

pub use dataspace::{DataspaceInfo, DataspaceSpec, MAX_INITIAL_SHARDS, RoutingPrefix};
pub use info::{DiskInfo, NodeInfo, NodeState, ShardInfo};
pub use master::Master;
pub use membership::Member;
pub use routes::{Route, RouteTable};
pub use settings::{ClusterSettings, PlacementSettings};
pub use timestamps::Snapshot;
