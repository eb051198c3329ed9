//! A connection's socket and buffers, which are the engine's [`Client`].

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;

use albireo_engine::{Client, CommandTag, Field, Severity, fiber};
use albireo_types::{Error, FormatSettings, Reservation, Result, SqlState, Value};
use bytes::{Buf, BytesMut};
use pgwire::messages::copy::{CopyInResponse, CopyOutResponse};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;

use crate::backend::{Level, Output, Signal};
use crate::frontend::{Body, MAX_SMALL_MESSAGE_BYTES, Request, violation};

/// The input buffer starts at the first size, and doubles up to the second while reads fill it.
const MIN_READ_BYTES: usize = 4 << 10;
const MAX_READ_BYTES: usize = 256 << 10;

/// A result is sent on whenever this much of it is buffered.
const FLUSH_BYTES: usize = 64 << 10;

pub(crate) struct Link<'a> {
    reader: ReadHalf<'a>,
    writer: &'a TcpStream,
    /// Set when the server wants the connection to end. Whoever sets it polls the connection again.
    closing: &'a Cell<bool>,
    input: BytesMut,
    read_bytes: usize,
    /// Pays for a message that has outgrown the usual buffer.
    large_input: Reservation,
    /// Until then, no message may be large.
    pub authenticated: bool,
    pub output: Output,
    /// Why no more messages can be exchanged, when a statement found out.
    pub failure: Option<Error>,
}

pub(crate) fn shutting_down() -> Error {
    Error::new(
        SqlState::ADMIN_SHUTDOWN,
        "terminating connection due to administrator command",
    )
}

fn lost(cause: io::Error) -> Error {
    let message = format!("connection to client lost: {cause}");
    Error::new(SqlState::CONNECTION_FAILURE, message)
}

impl<'a> Link<'a> {
    pub fn new(
        reader: ReadHalf<'a>,
        writer: &'a TcpStream,
        closing: &'a Cell<bool>,
        large_input: Reservation,
    ) -> Self {
        Link {
            reader,
            writer,
            closing,
            input: BytesMut::new(),
            read_bytes: MIN_READ_BYTES,
            large_input,
            authenticated: false,
            output: Output::default(),
            failure: None,
        }
    }

    pub fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    /// Takes the next message if all of it has arrived. After an error the stream cannot be followed.
    pub fn buffered_message(&mut self) -> Result<Option<(Request, BytesMut)>> {
        let Some(&kind) = self.input.first() else {
            return Ok(None);
        };
        let request = Request::from_byte(kind)?;
        let limit = if self.authenticated {
            request.max_bytes()
        } else {
            MAX_SMALL_MESSAGE_BYTES
        };
        Ok(self.take_body(1, limit)?.map(|body| (request, body)))
    }

    pub async fn message(&mut self) -> Result<(Request, BytesMut)> {
        loop {
            match self.buffered_message()? {
                Some(message) => return Ok(message),
                None => self.receive().await?,
            }
        }
    }

    /// Reads one of the messages that open a connection, which have no type byte.
    pub async fn startup_packet(&mut self) -> Result<BytesMut> {
        loop {
            match self.take_body(0, MAX_SMALL_MESSAGE_BYTES)? {
                Some(body) => return Ok(body),
                None => self.receive().await?,
            }
        }
    }

    /// Takes the body that follows the length at `offset`. The length counts itself.
    fn take_body(&mut self, offset: usize, limit: usize) -> Result<Option<BytesMut>> {
        let Some(&length) = self.input[offset..].first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if !(4..=limit).contains(&length) {
            let detail = format!("The length is {length}, and must be between 4 and {limit}.");
            return Err(violation("invalid message length").with_detail(detail));
        }
        if self.input.len() < offset + length {
            return Ok(None);
        }
        self.input.advance(offset + 4);
        Ok(Some(self.input.split_to(length - 4)))
    }

    /// Sends what is pending, then waits for more input.
    pub async fn receive(&mut self) -> Result<()> {
        self.flush().await?;
        self.make_room()?;
        let room = self.input.capacity() - self.input.len();
        let count = {
            let mut read = pin!(self.reader.read_buf(&mut self.input));
            poll_fn(|context| match self.closing.get() {
                true => Poll::Ready(Err(shutting_down())),
                false => read.as_mut().poll(context).map_err(lost),
            })
            .await?
        };
        if count == 0 {
            return Err(lost(io::ErrorKind::UnexpectedEof.into()));
        }
        if count == room {
            self.read_bytes = (self.read_bytes * 2).min(MAX_READ_BYTES);
        }
        Ok(())
    }

    /// Grows the buffer with what has arrived, never with the length that a message claims.
    fn make_room(&mut self) -> Result<()> {
        let buffered = self.input.len();
        if buffered <= MAX_READ_BYTES {
            if self.large_input.bytes() > 0 {
                self.input = BytesMut::from(&self.input[..]);
                self.large_input.resize(0)?;
            }
            self.input.reserve(self.read_bytes);
        } else if buffered == self.input.capacity() {
            self.large_input.resize(2 * buffered)?;
            self.input.reserve(buffered);
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        while !self.output.unsent().is_empty() {
            match self.writer.try_write(self.output.unsent()) {
                Ok(count) => self.output.mark_sent(count),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.writer.writable().await.map_err(lost)?;
                }
                Err(error) => return Err(lost(error)),
            }
        }
        Ok(())
    }

    /// Holds the statement up while the client is behind.
    pub fn flush_if_full(&mut self) -> Result<()> {
        if self.output.unsent().len() < FLUSH_BYTES {
            return Ok(());
        }
        fiber::wait(self.flush()).map_err(|error| self.fail(error))
    }

    fn fail(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }
}

impl Client for Link<'_> {
    fn describe(&mut self, fields: &[Field]) -> Result<()> {
        self.output.row_description(fields);
        Ok(())
    }

    fn row(&mut self, fields: &[Field], values: &[Value], format: &FormatSettings) -> Result<()> {
        self.output.data_row(fields, values, format)?;
        self.flush_if_full()
    }

    fn complete(&mut self, tag: CommandTag) -> Result<()> {
        self.output.command_complete(tag);
        self.flush_if_full()
    }

    fn empty(&mut self) -> Result<()> {
        self.output.signal(Signal::EmptyQuery);
        Ok(())
    }

    fn notice(&mut self, severity: Severity, notice: &Error) {
        let level = match severity {
            Severity::Notice => Level::Notice,
            Severity::Warning => Level::Warning,
        };
        self.output.report(level, notice);
    }

    fn setting(&mut self, name: &str, value: &str) {
        self.output.parameter_status(name, value);
    }

    fn start_copy_in(&mut self, columns: usize) -> Result<()> {
        self.output
            .pgwire(&CopyInResponse::new(0, columns as i16, vec![0; columns]))
    }

    fn read_copy(&mut self, data: &mut Vec<u8>) -> Result<bool> {
        loop {
            let (request, body) = fiber::wait(self.message()).map_err(|error| self.fail(error))?;
            match request {
                Request::CopyData => {
                    data.extend_from_slice(&body);
                    return Ok(true);
                }
                Request::CopyDone => return Ok(false),
                Request::CopyFail => {
                    let reason = Body::decode(&body, Body::string)?;
                    let message = format!("COPY from stdin failed: {reason}");
                    return Err(Error::new(SqlState::QUERY_CANCELED, message));
                }
                // A driver sends these before it learns that its statement is a COPY.
                Request::Flush | Request::Sync => {}
                other => {
                    let message = format!("unexpected {other:?} message during COPY from stdin");
                    return Err(self.fail(violation(message)));
                }
            }
        }
    }

    fn start_copy_out(&mut self, columns: usize) -> Result<()> {
        self.output
            .pgwire(&CopyOutResponse::new(0, columns as i16, vec![0; columns]))
    }

    fn write_copy(&mut self, line: &[u8]) -> Result<()> {
        self.output.copy_data(line)?;
        self.flush_if_full()
    }

    fn end_copy_out(&mut self) -> Result<()> {
        self.output.signal(Signal::CopyDone);
        Ok(())
    }
}
