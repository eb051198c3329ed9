//! Tests that span the modules: answers recorded from PostgreSQL, properties, and fuzzing.

mod fuzz;
mod generate;
mod properties;
mod recorded;
