//! Encodes the server's messages into one buffer.

use albireo_engine::{CommandTag, Field, TransactionStatus};
use albireo_types::{Error, FormatSettings, Result, SqlState, Value, binary, text};
use bytes::{BufMut, BytesMut};
use pgwire::messages::Message;

/// Clients refuse longer messages.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// A buffer that has grown beyond this is freed once it has been sent.
const KEPT_CAPACITY: usize = 256 << 10;

/// The messages that have no body.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Signal {
    ParseComplete = b'1',
    BindComplete = b'2',
    CloseComplete = b'3',
    CopyDone = b'c',
    EmptyQuery = b'I',
    NoData = b'n',
    PortalSuspended = b's',
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    Notice,
    Warning,
    Error,
    Fatal,
}

#[derive(Default)]
pub(crate) struct Output {
    bytes: Vec<u8>,
    /// Where the last whole message ends. What follows was left by an error, and is never sent.
    complete: usize,
    sent: usize,
}

impl Output {
    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..self.complete]
    }

    pub fn mark_sent(&mut self, count: usize) {
        self.sent += count;
        if self.sent == self.complete {
            (self.sent, self.complete) = (0, 0);
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_CAPACITY);
        }
    }

    /// Adds bytes that are already framed, or need no frame.
    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.truncate(self.complete);
        self.bytes.extend_from_slice(bytes);
        self.complete = self.bytes.len();
    }

    pub fn pgwire(&mut self, message: &impl Message) -> Result<()> {
        let mut encoded = BytesMut::new();
        message.encode(&mut encoded).map_err(Error::internal)?;
        self.raw(&encoded);
        Ok(())
    }

    fn begin(&mut self, kind: u8) -> &mut Vec<u8> {
        self.bytes.truncate(self.complete);
        self.bytes.extend_from_slice(&[kind, 0, 0, 0, 0]);
        &mut self.bytes
    }

    fn end(&mut self) {
        let length = self.bytes.len() - self.complete - 1;
        set_length(&mut self.bytes, self.complete + 1, length);
        self.complete = self.bytes.len();
    }

    /// Ends a message that holds a row of the user's.
    fn end_row(&mut self) -> Result<()> {
        if self.bytes.len() - self.complete > MAX_MESSAGE_BYTES {
            return Err(Error::new(
                SqlState::PROGRAM_LIMIT_EXCEEDED,
                format!("row exceeds the maximum of {MAX_MESSAGE_BYTES} bytes for a message"),
            ));
        }
        self.end();
        Ok(())
    }

    pub fn signal(&mut self, signal: Signal) {
        self.raw(&[signal as u8, 0, 0, 0, 4]);
    }

    pub fn ready_for_query(&mut self, status: TransactionStatus) {
        let status = match status {
            TransactionStatus::Idle => b'I',
            TransactionStatus::InBlock => b'T',
            TransactionStatus::Failed => b'E',
        };
        self.raw(&[b'Z', 0, 0, 0, 5, status]);
    }

    pub fn row_description(&mut self, fields: &[Field]) {
        let body = self.begin(b'T');
        body.put_u16(fields.len() as u16);
        for field in fields {
            put_string(body, &field.name);
            body.put_u32(field.table);
            body.put_i16(field.attribute);
            body.put_u32(field.ty.oid());
            body.put_i16(field.ty.size());
            body.put_i32(field.ty.modifier);
            body.put_i16(field.binary.into());
        }
        self.end();
    }

    pub fn data_row(
        &mut self,
        fields: &[Field],
        values: &[Value],
        format: &FormatSettings,
    ) -> Result<()> {
        let body = self.begin(b'D');
        body.extend_from_slice(&(fields.len() as u16).to_be_bytes());
        for (field, value) in fields.iter().zip(values) {
            body.extend_from_slice(&(-1i32).to_be_bytes());
            if value.is_null() {
                continue;
            }
            let start = body.len();
            if field.binary {
                binary::write(value, field.ty, body)?;
            } else {
                text::write(value, field.ty, format, body);
            }
            let length = body.len() - start;
            set_length(body, start - 4, length);
        }
        self.end_row()
    }

    pub fn copy_data(&mut self, line: &[u8]) -> Result<()> {
        self.begin(b'd').extend_from_slice(line);
        self.end_row()
    }

    pub fn command_complete(&mut self, tag: CommandTag) {
        let body = self.begin(b'C');
        let (CommandTag::Plain(name) | CommandTag::Counted(name, _)) = tag;
        body.extend_from_slice(name.as_bytes());
        if let CommandTag::Counted(_, rows) = tag {
            body.push(b' ');
            body.extend_from_slice(itoa::Buffer::new().format(rows).as_bytes());
        }
        body.push(0);
        self.end();
    }

    pub fn parameter_status(&mut self, name: &str, value: &str) {
        let body = self.begin(b'S');
        put_string(body, name);
        put_string(body, value);
        self.end();
    }

    /// ErrorResponse or NoticeResponse.
    pub fn report(&mut self, level: Level, error: &Error) {
        let (kind, severity) = match level {
            Level::Notice => (b'N', "NOTICE"),
            Level::Warning => (b'N', "WARNING"),
            Level::Error => (b'E', "ERROR"),
            Level::Fatal => (b'E', "FATAL"),
        };
        let position = error.position.map(|position| position.to_string());
        let fields = [
            (b'S', Some(severity)),
            (b'V', Some(severity)),
            (b'C', Some(error.state.as_str())),
            (b'M', Some(error.message.as_str())),
            (b'D', error.detail.as_deref()),
            (b'H', error.hint.as_deref()),
            (b'P', position.as_deref()),
            (b'W', error.context.as_deref()),
            (b's', error.schema.as_deref()),
            (b't', error.table.as_deref()),
            (b'c', error.column.as_deref()),
            (b'n', error.constraint.as_deref()),
        ];
        let body = self.begin(kind);
        for (code, text) in fields {
            if let Some(text) = text {
                body.push(code);
                // A message may quote a huge value, and must still fit.
                put_string(
                    body,
                    &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES / 16)],
                );
            }
        }
        body.push(0);
        self.end();
    }
}

fn set_length(bytes: &mut [u8], position: usize, length: usize) {
    bytes[position..position + 4].copy_from_slice(&(length as u32).to_be_bytes());
}

/// Leaves out NUL bytes, which would end the string early and let the rest pass for other fields.
fn put_string(body: &mut Vec<u8>, text: &str) {
    for piece in text.split('\0') {
        body.extend_from_slice(piece.as_bytes());
    }
    body.push(0);
}

#[cfg(test)]
mod tests {
    use pgwire::messages::DecodeContext;
    use pgwire::messages::response::ErrorResponse;

    use super::*;

    #[test]
    fn quoted_text_cannot_add_a_field_to_an_error() {
        let mut output = Output::default();
        output.report(
            Level::Error,
            &Error::internal("bad\0Hforged").with_position(7),
        );
        let mut bytes = BytesMut::from(output.unsent());
        let decoded = ErrorResponse::decode(&mut bytes, &DecodeContext::default());
        let expected = [(b'M', "badHforged".to_owned()), (b'P', "7".to_owned())];
        assert_eq!(decoded.unwrap().unwrap().fields[3..], expected);
    }

    #[test]
    fn an_unfinished_message_is_never_sent() {
        let mut output = Output::default();
        output.signal(Signal::NoData);
        output.begin(b'D').push(1);
        assert_eq!(output.unsent(), b"n\0\0\0\x04");
        output.command_complete(CommandTag::Counted("INSERT 0", 12));
        assert_eq!(output.unsent(), b"n\0\0\0\x04C\0\0\0\x10INSERT 0 12\0");
    }
}
