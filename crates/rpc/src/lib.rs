//! Authenticated, encrypted, batched messages between nodes.
//!
//! A node dials one *link* to each peer. Its requests go out on that link and their replies come back on it. Whatever
//! is queued while the socket is being written goes out in the next write, so a busy link makes few system calls.
//!
//! A [`Call`] is either answered or fails, without a timeout of its own: peers exchange a sign of life ten times a
//! second, and a link that has been silent for a second is broken along with its calls. Bulk data goes over a
//! [`Stream`], a connection of its own, so that it delays no call.

mod call;
mod faults;
mod frame;
mod handshake;
mod link;
mod network;
mod serve;
mod stream;
#[cfg(test)]
mod tests;
mod tls;

pub use call::{Call, CallError, Request};
pub use faults::{FaultPlan, Faults};
pub use frame::Counters;
pub use handshake::Identity;
pub use network::Network;
pub use stream::Stream;
