//! The one error type of every layer: a SQLSTATE and the fields of PostgreSQL's error message.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

use crate::SqlState;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Boxed, so that a `Result` is hardly larger than its value.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Box<ErrorFields>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorFields {
    pub state: SqlState,
    /// A short lowercase phrase that names the cause.
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    pub context: Option<String>,
    /// Where in the statement's text, in characters counted from 1.
    pub position: Option<usize>,
    pub schema: Option<String>,
    pub table: Option<String>,
    pub column: Option<String>,
    pub constraint: Option<String>,
}

impl Error {
    #[cold]
    pub fn new(state: SqlState, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorFields {
            state,
            message: message.into(),
            detail: None,
            hint: None,
            context: None,
            position: None,
            schema: None,
            table: None,
            column: None,
            constraint: None,
        }))
    }

    /// A bug of ours, as opposed to a mistake of the user's.
    #[cold]
    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(SqlState::INTERNAL_ERROR, message.to_string())
    }

    #[cold]
    pub fn unsupported(what: impl fmt::Display) -> Self {
        let message = format!("{what} is not supported");
        Self::new(SqlState::FEATURE_NOT_SUPPORTED, message)
    }

    /// Stored bytes that no release of ours could have written.
    #[cold]
    pub fn corrupted(message: impl fmt::Display) -> Self {
        Self::new(SqlState::DATA_CORRUPTED, message.to_string())
    }

    #[cold]
    pub fn division_by_zero() -> Self {
        Self::new(SqlState::DIVISION_BY_ZERO, "division by zero")
    }

    /// A number too large for its type, as in "integer out of range".
    #[cold]
    pub fn out_of_range(what: impl fmt::Display) -> Self {
        let message = format!("{what} out of range");
        Self::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, message)
    }

    pub fn with_detail(mut self, detail: impl Into<String>) -> Self {
        self.detail = Some(detail.into());
        self
    }

    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    pub fn with_context(mut self, context: impl Into<String>) -> Self {
        self.context = Some(context.into());
        self
    }

    pub fn with_position(mut self, position: usize) -> Self {
        self.position = Some(position);
        self
    }

    pub fn with_table(mut self, schema: impl Into<String>, table: impl Into<String>) -> Self {
        self.schema = Some(schema.into());
        self.table = Some(table.into());
        self
    }

    pub fn with_column(mut self, column: impl Into<String>) -> Self {
        self.column = Some(column.into());
        self
    }

    pub fn with_constraint(mut self, constraint: impl Into<String>) -> Self {
        self.constraint = Some(constraint.into());
        self
    }

    /// Finds one of our errors in the chain of causes of a library's error.
    pub fn find_in(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |error| error.source())
            .find_map(|error| error.downcast_ref::<Self>())
            .cloned()
    }
}

impl Deref for Error {
    type Target = ErrorFields;

    fn deref(&self) -> &ErrorFields {
        &self.0
    }
}

impl DerefMut for Error {
    fn deref_mut(&mut self) -> &mut ErrorFields {
        &mut self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.state, self.message)?;
        match &self.detail {
            Some(detail) => write!(formatter, " ({detail})"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if let Some(ours) = error.get_ref().and_then(|inner| Self::find_in(inner)) {
            return ours;
        }
        let state = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => SqlState::DISK_FULL,
            io::ErrorKind::NotFound => SqlState::UNDEFINED_FILE,
            io::ErrorKind::AlreadyExists => SqlState::DUPLICATE_FILE,
            io::ErrorKind::PermissionDenied => SqlState::INSUFFICIENT_PRIVILEGE,
            io::ErrorKind::OutOfMemory => SqlState::OUT_OF_MEMORY,
            _ => SqlState::IO_ERROR,
        };
        Self::new(state, error.to_string())
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        if let Some(ours) = Self::find_in(&error) {
            return ours;
        }
        match error {
            ArrowError::DivideByZero => Self::division_by_zero(),
            ArrowError::ArithmeticOverflow(detail) => {
                Self::out_of_range("value").with_detail(detail)
            }
            ArrowError::MemoryError(message) => Self::new(SqlState::OUT_OF_MEMORY, message),
            ArrowError::IoError(_, error) => error.into(),
            other => Self::internal(other),
        }
    }
}

impl From<Error> for ArrowError {
    fn from(error: Error) -> Self {
        Self::ExternalError(Box::new(error))
    }
}
