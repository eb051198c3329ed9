//! Typed expressions and the one registry of operators, casts, functions and aggregates.
//!
//! The binder asks [`resolve`] and [`cast`] what a name or a conversion means and builds an [`Expr`].
//! The row executor evaluates it one row at a time; the analytic engine runs the same definitions over
//! Arrow arrays through [`vector`]. Nothing here does I/O.

pub mod aggregate;
pub mod cast;
mod display;
mod environment;
mod eval;
mod fold;
mod function;
mod functions;
mod inspect;
mod registry;
pub mod resolve;
mod set_function;
#[cfg(test)]
mod tests;
mod tree;
pub mod vector;
pub mod window;

pub use aggregate::{Accumulator, Aggregate, AggregateKind};
pub use cast::CastContext;
pub use environment::{Environment, Scope, SessionFunction};
pub use function::{Builtin, Function, Volatility};
pub use functions::array::stack as stack_arrays;
pub use functions::like::like_prefix;
pub use functions::quote::{quote_identifier, quote_literal};
pub use resolve::{FunctionKind, Resolved};
pub use set_function::{SetFunction, SetRows};
pub use tree::*;
