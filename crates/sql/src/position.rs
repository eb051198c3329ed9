//! Where in the text something stands, and how errors come to point there.

use albireo_types::{Error, Result};

/// A byte offset. All positions are equal, so that syntax trees compare by what they say.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position(pub usize);

impl PartialEq for Position {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Inside this crate an error's position is a byte offset; `in_characters` converts it on the way out.
pub(crate) trait Locate {
    /// Points an error at `position`, unless it already points somewhere.
    fn at(self, position: Position) -> Self;
}

impl Locate for Error {
    fn at(mut self, position: Position) -> Self {
        self.position.get_or_insert(position.0);
        self
    }
}

impl<T> Locate for Result<T> {
    fn at(self, position: Position) -> Self {
        self.map_err(|error| error.at(position))
    }
}

pub(crate) fn in_characters(mut error: Error, source: &str) -> Error {
    if let Some(offset) = &mut error.position {
        let before = source.char_indices().take_while(|(at, _)| at < offset);
        *offset = before.count() + 1;
    }
    error
}

/// For an error in stored text, which the client has not seen.
pub(crate) fn unlocated(mut error: Error) -> Error {
    error.position = None;
    error
}

/// `error!(SYNTAX_ERROR, "format", arguments)`
macro_rules! error {
    ($state:ident, $($message:tt)+) => {
        albireo_types::Error::new(albireo_types::SqlState::$state, format!($($message)+))
    };
}

/// Returns an error: `bail!(SYNTAX_ERROR, "format")` or `bail!(SYNTAX_ERROR, position, "format")`.
macro_rules! bail {
    ($state:ident, $format:literal $($arguments:tt)*) => {
        return Err($crate::position::error!($state, $format $($arguments)*))
    };
    ($state:ident, $position:expr, $($message:tt)+) => {
        return Err($crate::position::Locate::at(
            $crate::position::error!($state, $($message)+),
            $position,
        ))
    };
}

pub(crate) use {bail, error};
