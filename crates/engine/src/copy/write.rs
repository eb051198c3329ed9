//! Writes lines of COPY data.

use albireo_sql::{CopyFormat, CsvFormat};

use super::fields::CONTROL_ESCAPES;

pub(super) struct LineWriter<'a> {
    format: &'a CopyFormat,
    columns: usize,
    line: Vec<u8>,
    position: usize,
}

impl<'a> LineWriter<'a> {
    pub fn new(format: &'a CopyFormat, columns: usize) -> Self {
        Self {
            format,
            columns,
            line: Vec::new(),
            position: 0,
        }
    }

    pub fn header<'n>(&mut self, names: impl Iterator<Item = &'n str>) -> &[u8] {
        self.start_line();
        names.for_each(|name| self.write(Some(name.as_bytes()), false));
        self.end_line()
    }

    pub fn start_line(&mut self) {
        self.line.clear();
        self.position = 0;
    }

    pub fn field(&mut self, value: Option<&[u8]>) {
        let csv = self.format.csv.as_ref();
        let forced = csv.is_some_and(|csv| csv.force_quote.get(self.position) == Some(&true));
        self.write(value, forced);
    }

    pub fn end_line(&mut self) -> &[u8] {
        self.line.push(b'\n');
        &self.line
    }

    fn write(&mut self, value: Option<&[u8]>, force_quotes: bool) {
        if self.position > 0 {
            self.line.push(self.format.delimiter);
        }
        self.position += 1;
        match (value, &self.format.csv) {
            (None, _) => self.line.extend_from_slice(self.format.null.as_bytes()),
            (Some(value), None) => self.escape(value),
            (Some(value), Some(csv)) if force_quotes || self.needs_quotes(value, csv) => {
                self.quote(value, csv)
            }
            (Some(value), Some(_)) => self.line.extend_from_slice(value),
        }
    }

    fn escape(&mut self, value: &[u8]) {
        let delimiter = self.format.delimiter;
        let special = |byte: &u8| *byte < b' ' || *byte == b'\\' || *byte == delimiter;
        for run in value.split_inclusive(special) {
            let Some((last, plain)) = run.split_last().filter(|(last, _)| special(last)) else {
                self.line.extend_from_slice(run);
                continue;
            };
            self.line.extend_from_slice(plain);
            match CONTROL_ESCAPES.iter().find(|(byte, _)| byte == last) {
                Some((_, letter)) => self.line.extend([b'\\', *letter]),
                None if *last == b'\\' || *last == delimiter => self.line.extend([b'\\', *last]),
                None => self.line.push(*last),
            }
        }
    }

    fn needs_quotes(&self, value: &[u8], csv: &CsvFormat) -> bool {
        let special = [self.format.delimiter, csv.quote, b'\n', b'\r'];
        value == self.format.null.as_bytes()
            || (self.columns == 1 && value == b"\\.")
            || value.iter().any(|byte| special.contains(byte))
    }

    fn quote(&mut self, value: &[u8], csv: &CsvFormat) {
        self.line.push(csv.quote);
        for byte in value {
            if *byte == csv.quote || *byte == csv.escape {
                self.line.push(csv.escape);
            }
            self.line.push(*byte);
        }
        self.line.push(csv.quote);
    }
}
