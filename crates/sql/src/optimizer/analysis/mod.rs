//! What can be proved about expressions and plans, without statistics.

pub mod conditions;
mod effects;
pub mod properties;

pub use effects::may_raise;
