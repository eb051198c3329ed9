//! Sessions, DDL, the row executor, system catalogs and COPY.
//!
//! An [`Engine`] is shared by a node's connections, and each of those has a [`Session`]. The code here
//! is synchronous and runs on a [`fiber`], which is suspended whenever it has to wait.

pub mod analytic;
mod catalog;
mod client;
mod copy;
mod ddl;
mod engine;
mod executor;
pub mod fiber;
mod ids;
mod interrupt;
mod sequences;
mod session;
mod statistics;
mod store;
mod system;
mod upkeep;

pub use analytic::{AnalyticEngine, AnalyticHost, BatchStream};
pub use client::{Client, CommandTag, Field, Progress, Severity, TransactionStatus};
pub use engine::Engine;
pub use interrupt::Interrupt;
pub use session::Session;
