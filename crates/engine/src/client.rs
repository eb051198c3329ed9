//! What a session sends to its client and reads from it, free of any protocol.

use std::fmt;

use albireo_types::{Error, FormatSettings, Oid, Result, Type, Value};

/// The receiving end of a session. Its methods run on the session's fiber, so one that has buffered
/// enough can wait for the socket; that is what keeps a large result from piling up in memory.
pub trait Client {
    /// Announces the rows of a simple query. The extended protocol asks for this by itself.
    fn describe(&mut self, fields: &[Field]) -> Result<()>;
    /// One value for each field.
    fn row(&mut self, fields: &[Field], values: &[Value], format: &FormatSettings) -> Result<()>;
    fn complete(&mut self, tag: CommandTag) -> Result<()>;
    /// Takes the place of `complete` when the query had no statement.
    fn empty(&mut self) -> Result<()>;
    fn notice(&mut self, severity: Severity, notice: &Error);
    fn setting(&mut self, name: &str, value: &str);

    /// Asks for COPY data in text format.
    fn start_copy_in(&mut self, columns: usize) -> Result<()>;
    /// Appends the next piece of COPY data, or returns false at its end.
    fn read_copy(&mut self, data: &mut Vec<u8>) -> Result<bool>;
    fn start_copy_out(&mut self, columns: usize) -> Result<()>;
    fn write_copy(&mut self, line: &[u8]) -> Result<()>;
    fn end_copy_out(&mut self) -> Result<()>;
}

/// A column of a result.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub ty: Type,
    /// The table and attribute number that it is a plain copy of, or zeros.
    pub table: Oid,
    pub attribute: i16,
    /// Whether the client asked for the binary form.
    pub binary: bool,
}

/// Displays as PostgreSQL's command tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandTag {
    Plain(&'static str),
    Counted(&'static str, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Notice,
    Warning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionStatus {
    Idle,
    InBlock,
    Failed,
}

/// How far an `execute` with a row limit got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    Suspended,
}

impl Field {
    pub(crate) fn text(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ty: Type::TEXT,
            table: 0,
            attribute: 0,
            binary: false,
        }
    }
}

impl fmt::Display for CommandTag {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(name) => out.write_str(name),
            Self::Counted(name, rows) => write!(out, "{name} {rows}"),
        }
    }
}
