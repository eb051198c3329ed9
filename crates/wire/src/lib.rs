//! The PostgreSQL protocol.
//!
//! A [`Server`] accepts connections and pins each to one of its single-threaded runtimes, where a
//! request is read, executed and answered without changing threads.
//!
//! ```text
//! server ─► connection ─► startup, scram   once
//!               │
//!               └─► conversation ─► engine::Session ─► link ─► socket
//!                      frontend: decodes                 backend: encodes
//! ```
//!
//! pgwire supplies SCRAM and the encoding of the rarer messages. Requests are decoded here, because
//! pgwire copies every field and silently replaces invalid UTF-8.

mod backend;
mod connection;
mod conversation;
mod frontend;
mod link;
mod registry;
mod scram;
mod server;
mod startup;

pub use scram::password_verifier;
pub use server::{Server, ServerSettings, listen};
