//! Cuts COPY data into lines, wherever the client's messages happen to end.

use albireo_sql::CopyFormat;
use albireo_types::{Error, Result, SqlState};
use memchr::{memchr2, memchr3};

use super::bad_format;

const MAX_LINE_BYTES: usize = 1 << 30;
const END_MARKER: &[u8] = b"\\.";

/// Appends more data, or returns false at its end.
type Source<'s> = &'s mut dyn FnMut(&mut Vec<u8>) -> Result<bool>;

pub(super) struct Lines<'a> {
    format: &'a CopyFormat,
    data: Vec<u8>,
    /// Where the current line starts, and how far it has been searched.
    start: usize,
    searched: usize,
    in_quotes: bool,
    exhausted: bool,
    /// Every line must end as the first did.
    ending: Option<&'static [u8]>,
    complete: u64,
    reading: bool,
}

impl<'a> Lines<'a> {
    pub fn new(format: &'a CopyFormat) -> Self {
        Self {
            format,
            data: Vec::new(),
            start: 0,
            searched: 0,
            in_quotes: false,
            exhausted: false,
            ending: None,
            complete: 0,
            reading: false,
        }
    }

    /// How many lines were given out.
    pub fn complete(&self) -> u64 {
        self.complete
    }

    /// The line that an error is about.
    pub fn number(&self) -> u64 {
        self.complete + u64::from(self.reading)
    }

    /// The next line, without its ending, and its number.
    pub fn next(&mut self, source: Source<'_>) -> Result<Option<(u64, &[u8])>> {
        self.reading = true;
        let (length, ending) = loop {
            match self.find_end()? {
                Some(end) => break end,
                None if !self.exhausted => self.refill(source)?,
                None if self.start == self.data.len() => return Ok(None),
                None => break (self.data.len() - self.start, 0),
            }
        };
        if self.data[self.start..][..length] == *END_MARKER
            && self.ends_data(length + ending, source)?
        {
            return Ok(None);
        }
        let start = self.start;
        self.start += length + ending;
        self.searched = self.start;
        self.complete += 1;
        self.reading = false;
        Ok(Some((self.complete, &self.data[start..][..length])))
    }

    /// In text format the marker ends the data, and the rest is dropped. In CSV it is a value, except as
    /// the very last line, where psql before version 18 puts it.
    fn ends_data(&mut self, marker_length: usize, source: Source<'_>) -> Result<bool> {
        while !self.exhausted
            && (self.format.csv.is_none() || self.data.len() == self.start + marker_length)
        {
            if self.format.csv.is_none() {
                self.data.truncate(self.start + marker_length);
            }
            self.refill(source)?;
        }
        Ok(self.format.csv.is_none() || self.data.len() == self.start + marker_length)
    }

    fn refill(&mut self, source: Source<'_>) -> Result<()> {
        self.data.drain(..self.start);
        self.searched -= self.start;
        self.start = 0;
        if self.data.len() > MAX_LINE_BYTES {
            let message = format!("a line of COPY data is longer than {MAX_LINE_BYTES} bytes");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        self.exhausted = !source(&mut self.data)?;
        Ok(())
    }

    /// The lengths of the current line and of its ending, once that has arrived.
    fn find_end(&mut self) -> Result<Option<(usize, usize)>> {
        let csv = self.format.csv.as_ref();
        loop {
            let rest = &self.data[self.searched..];
            let found = match csv {
                Some(csv) if self.in_quotes => memchr2(csv.quote, csv.escape, rest),
                Some(csv) => memchr3(b'\n', b'\r', csv.quote, rest),
                None => memchr3(b'\n', b'\r', b'\\', rest),
            };
            let Some(offset) = found else {
                self.searched = self.data.len();
                return Ok(None);
            };
            self.searched += offset;
            let (byte, next) = (rest[offset], rest.get(offset + 1).copied());
            // What the others mean depends on the byte after them.
            if byte != b'\n' && next.is_none() && !self.exhausted {
                return Ok(None);
            }
            self.searched += match (csv, byte) {
                (_, b'\n' | b'\r') => return self.end_line(byte, next).map(Some),
                (None, _) => 1 + usize::from(next.is_some()),
                (Some(csv), _)
                    if self.in_quotes
                        && byte == csv.escape
                        && next.is_some_and(|next| next == csv.quote || next == csv.escape) =>
                {
                    2
                }
                (Some(csv), _) => {
                    self.in_quotes ^= byte == csv.quote;
                    1
                }
            };
        }
    }

    fn end_line(&mut self, byte: u8, next: Option<u8>) -> Result<(usize, usize)> {
        let ending: &[u8] = match (byte, next) {
            (b'\n', _) => b"\n",
            (_, Some(b'\n')) => b"\r\n",
            _ => b"\r",
        };
        let is_marker = self.data[self.start..self.searched] == *END_MARKER;
        if *self.ending.get_or_insert(ending) == ending || is_marker {
            return Ok((self.searched - self.start, ending.len()));
        }
        let (name, escape) = if byte == b'\n' {
            ("newline", "\\n")
        } else {
            ("carriage return", "\\r")
        };
        Err(match self.format.csv {
            Some(_) => bad_format(format!("unquoted {name} found in data"))
                .with_hint(format!("Use quoted CSV field to represent {name}.")),
            None => bad_format(format!("literal {name} found in data"))
                .with_hint(format!("Use \"{escape}\" to represent {name}.")),
        })
    }
}
