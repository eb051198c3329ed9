//! The master: membership, timestamps and the route table.
//!
//! The master is a Raft group whose state is small: the nodes, the routes, and a limit below which
//! timestamps may be issued. Open snapshots are known only in the leader's memory, since they do
//! not outlive a restart.

mod master;
mod record_file;
mod routes;
mod snapshots;
mod state;
#[cfg(test)]
mod tests;
mod timestamps;

pub use master::Master;
pub use routes::{Route, RouteTable};
pub use snapshots::Snapshot;
pub use state::NodeInfo;
