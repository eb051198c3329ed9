//! COPY from and to the client, in text and CSV formats.

mod fields;
mod lines;
#[cfg(test)]
mod tests;
mod write;

use albireo_expr::VarId;
use albireo_schema::Column;
use albireo_sql::plan::{Insert, Op, Query};
use albireo_sql::{CopyFormat, CopyHeader};
use albireo_types::{ColumnId, Error, Result, SqlState, Value, text};

use self::fields::Fields;
use self::lines::Lines;
use self::write::LineWriter;
use crate::client::{Client, CommandTag};
use crate::executor::{Executor, Inserter, Outcome};
use crate::session::{Context, shows_as_name};

/// How much of a bad line or value an error shows.
const SHOWN_CHARS: usize = 100;

struct Load<'a> {
    context: &'a Context,
    format: &'a CopyFormat,
    table: &'a str,
    /// Each copied column, with the variable that takes its values.
    columns: Vec<(&'a Column, VarId)>,
    executor: Executor<'a>,
    inserter: Inserter<'a>,
    scratch: Vec<u8>,
}

pub(crate) fn copy_in(
    context: &Context,
    query: &Query,
    columns: &[ColumnId],
    format: &CopyFormat,
    client: &mut dyn Client,
) -> Result<CommandTag> {
    let (insert, vars) = insert_of(query)?;
    let table = &*insert.table;
    let columns = columns.iter().filter_map(|id| table.column(*id));
    let mut load = Load {
        context,
        format,
        table: &table.name,
        columns: columns.zip(vars.iter().copied()).collect(),
        executor: Executor::new(context, query, &[]),
        inserter: Inserter::new(context, insert, false),
        scratch: Vec::new(),
    };
    client.start_copy_in(vars.len())?;
    let header_lines = u64::from(format.header != CopyHeader::Absent);
    let mut lines = Lines::new(format);
    let mut read = || {
        while let Some((number, line)) = lines.next(&mut |data| client.read_copy(data))? {
            context.tick()?;
            if number > header_lines {
                load.row(number, line)?;
            } else if format.header == CopyHeader::Match {
                load.match_header(line)?;
            }
        }
        if lines.complete() == 0 && format.header == CopyHeader::Match {
            load.match_header(b"")?;
        }
        load.inserter.writer.finish()
    };
    read().map_err(|error| match &load.inserter.writer.duplicate {
        // Duplicates are found a batch at a time, so the line is not the one last read.
        Some(duplicate) => error.with_context(load.place(duplicate.row + header_lines + 1)),
        None if error.context.is_none() => error.with_context(load.place(lines.number())),
        None => error,
    })?;
    Ok(CommandTag::Counted(
        "COPY",
        lines.complete().saturating_sub(header_lines),
    ))
}

fn insert_of(query: &Query) -> Result<(&Insert, &[VarId])> {
    if let Op::Insert(insert) = &query.root.op
        && let Op::Values { vars, .. } = &insert.input.op
    {
        return Ok((insert, vars));
    }
    Err(Error::internal(
        "COPY FROM was not bound to an insert of values",
    ))
}

impl Load<'_> {
    fn row(&mut self, number: u64, line: &[u8]) -> Result<()> {
        let line = text::utf8(line)?;
        let result = self
            .set_fields(number, line)
            .and_then(|()| self.inserter.insert(&mut self.executor));
        result.map(drop).map_err(|error| match error.context {
            Some(_) => error,
            None => error.with_context(format!("{}: \"{}\"", self.place(number), shorten(line))),
        })
    }

    fn set_fields(&mut self, number: u64, line: &str) -> Result<()> {
        let mut fields = Fields::new(line, self.format);
        for (position, (column, var)) in self.columns.iter().enumerate() {
            let field = fields.next(position, &mut self.scratch)?;
            let field = field.ok_or_else(|| {
                bad_format(format!("missing data for column \"{}\"", column.name))
            })?;
            let value = match field {
                None => Value::Null,
                Some(field) => self.context.parse(field, column.ty).map_err(|error| {
                    let place = place(self.table, number);
                    error.with_context(format!(
                        "{place}, column {}: \"{}\"",
                        column.name,
                        shorten(field)
                    ))
                })?,
            };
            self.executor.set(*var, value);
        }
        if fields.is_done() || (self.columns.is_empty() && line.is_empty()) {
            Ok(())
        } else {
            Err(bad_format("extra data after last expected column"))
        }
    }

    fn match_header(&mut self, line: &[u8]) -> Result<()> {
        let mut fields = Fields::new(text::utf8(line)?, self.format);
        let mut names = Vec::new();
        while let Some(name) = fields.next(names.len(), &mut self.scratch)? {
            names.push(name.unwrap_or(&self.format.null).to_owned());
        }
        if names.len() != self.columns.len() {
            return Err(bad_format(format!(
                "wrong number of fields in header line: got {}, expected {}",
                names.len(),
                self.columns.len()
            )));
        }
        for (number, (name, (column, _))) in (1..).zip(names.iter().zip(&self.columns)) {
            if *name != column.name {
                return Err(bad_format(format!(
                    "column name mismatch in header line field {number}: got \"{name}\", expected \"{}\"",
                    column.name
                )));
            }
        }
        Ok(())
    }

    fn place(&self, line: u64) -> String {
        place(self.table, line)
    }
}

/// `None` if the query must restart, in which case nothing was sent.
pub(crate) fn copy_out(
    context: &Context,
    query: &Query,
    parameters: &[Value],
    format: &CopyFormat,
    client: &mut dyn Client,
) -> Result<Option<CommandTag>> {
    let columns = query.columns.as_deref().unwrap_or_default();
    let mut writer = LineWriter::new(format, columns.len());
    let mut started = false;
    let mut start = |client: &mut dyn Client, writer: &mut LineWriter<'_>| {
        if std::mem::replace(&mut started, true) {
            return Ok(());
        }
        client.start_copy_out(columns.len())?;
        if format.header == CopyHeader::Absent {
            return Ok(());
        }
        client.write_copy(writer.header(columns.iter().map(|column| column.name.as_str())))
    };
    let mut field = Vec::new();
    let outcome = Executor::new(context, query, parameters).execute(&mut |row| {
        start(client, &mut writer)?;
        writer.start_line();
        for (column, value) in columns.iter().zip(row) {
            field.clear();
            match value {
                Value::Null => {}
                _ if shows_as_name(column.ty) => {
                    text::write(
                        &context.name_of(value, column.ty)?,
                        column.ty,
                        &context.format,
                        &mut field,
                    );
                }
                _ => text::write(value, column.ty, &context.format, &mut field),
            }
            writer.field((!value.is_null()).then_some(&field));
        }
        client.write_copy(writer.end_line())
    })?;
    let Outcome::Done(rows) = outcome else {
        return Ok(None);
    };
    start(client, &mut writer)?;
    client.end_copy_out()?;
    Ok(Some(CommandTag::Counted("COPY", rows)))
}

fn place(table: &str, line: u64) -> String {
    format!("COPY {table}, line {line}")
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

fn bad_format(message: impl Into<String>) -> Error {
    Error::new(SqlState::BAD_COPY_FILE_FORMAT, message)
}
