//! The scalar functions and operators, by subject. Text is UTF-8 under the C collation, so only ASCII
//! letters have case.

pub mod arithmetic;
pub mod array;
mod bytes;
pub mod catalog;
mod conditional;
mod datetime;
pub mod extract;
pub mod like;
mod math;
pub mod missing;
pub mod quote;
pub mod regex;
mod template;
pub mod text;

use albireo_types::{Error, Result, SqlState};

use crate::registry::Registry;

/// The largest string that a function may build, as in PostgreSQL.
const MAX_VALUE_BYTES: usize = (1 << 30) - 5;

pub fn register(registry: &mut Registry) {
    arithmetic::register(registry);
    array::register(registry);
    bytes::register(registry);
    catalog::register(registry);
    conditional::register(registry);
    datetime::register(registry);
    extract::register(registry);
    like::register(registry);
    math::register(registry);
    quote::register(registry);
    regex::register(registry);
    template::register(registry);
    text::register(registry);
}

/// Called before a result of this size is built.
pub fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_VALUE_BYTES {
        let error = Error::new(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            "requested length too large",
        );
        return Err(error.with_detail("A value may hold at most 1 GB."));
    }
    Ok(())
}

pub fn invalid_parameter(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}
