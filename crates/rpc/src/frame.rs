//! Messages on a connection: the body's length, a kind, a call's number, a method, and the body in postcard's encoding.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_types::{Error, Result, SqlState};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

const HEADER_BYTES: usize = 17;

/// Leaves room around the largest row.
const MAX_BODY_BYTES: usize = 2 << 30;

/// What a connection keeps between messages in each direction.
const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    SignOfLife,
    Request,
    /// A request that wants no reply.
    Notice,
    Cancel,
    Reply,
    Failure,
    NotServed,
}

impl Kind {
    const ALL: [Kind; 7] = [
        Kind::SignOfLife,
        Kind::Request,
        Kind::Notice,
        Kind::Cancel,
        Kind::Reply,
        Kind::Failure,
        Kind::NotServed,
    ];
}

#[derive(Clone, Debug)]
pub(crate) struct Frame {
    pub kind: Kind,
    pub id: u64,
    pub method: u32,
    pub body: Bytes,
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let body = postcard::to_extend(value, Vec::with_capacity(256)).map_err(Error::internal)?;
    if body.len() > MAX_BODY_BYTES {
        let message = format!(
            "message of {} bytes to another node exceeds the maximum of {MAX_BODY_BYTES}",
            body.len()
        );
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    Ok(body)
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    postcard::from_bytes(body).map_err(|error| {
        let message = format!("invalid message from another node: {error}");
        Error::new(SqlState::PROTOCOL_VIOLATION, message)
    })
}

/// Takes the first frame out of `buffer`, if all of it is there.
pub(crate) fn parse(buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
    let Some(mut header) = buffer.get(..HEADER_BYTES) else {
        return Ok(None);
    };
    let length = header.get_u32_le() as usize;
    let kind = Kind::ALL.get(usize::from(header.get_u8()));
    let Some(&kind) = kind.filter(|_| length <= MAX_BODY_BYTES) else {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "invalid message header",
        ));
    };
    let (id, method) = (header.get_u64_le(), header.get_u32_le());
    if buffer.len() < HEADER_BYTES + length {
        return Ok(None);
    }
    buffer.advance(HEADER_BYTES);
    let body = buffer.split_to(length).freeze();
    Ok(Some(Frame {
        kind,
        id,
        method,
        body,
    }))
}

/// Waits for more bytes.
pub(crate) async fn fill(
    socket: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
) -> io::Result<()> {
    if buffer.is_empty() && buffer.capacity() > BUFFER_BYTES {
        *buffer = BytesMut::new();
    }
    if buffer.capacity() - buffer.len() < BUFFER_BYTES / 8 {
        buffer.reserve(BUFFER_BYTES - buffer.len().min(BUFFER_BYTES / 2));
    }
    match socket.read_buf(buffer).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

/// What a node has sent to others since it started, apart from streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub messages: u64,
    /// Each carries one message or many.
    pub writes: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Traffic {
    messages: AtomicU64,
    writes: AtomicU64,
    bytes: AtomicU64,
}

impl Traffic {
    pub fn counters(&self) -> Counters {
        Counters {
            messages: self.messages.load(Ordering::Relaxed),
            writes: self.writes.load(Ordering::Relaxed),
            bytes: self.bytes.load(Ordering::Relaxed),
        }
    }
}

/// The frames that wait to be written to one connection.
#[derive(Default)]
pub(crate) struct Outbox {
    queued: Mutex<Queued>,
    filled: Notify,
}

#[derive(Default)]
struct Queued {
    bytes: Vec<u8>,
    frames: u64,
}

impl Outbox {
    pub fn push(&self, kind: Kind, id: u64, method: u32, body: &[u8]) {
        let mut queued = self.queued.lock();
        queued.bytes.put_u32_le(body.len() as u32);
        queued.bytes.put_u8(kind as u8);
        queued.bytes.put_u64_le(id);
        queued.bytes.put_u32_le(method);
        queued.bytes.put_slice(body);
        queued.frames += 1;
        let is_first = queued.frames == 1;
        drop(queued);
        if is_first {
            self.filled.notify_one();
        }
    }

    pub fn clear(&self) {
        *self.queued.lock() = Queued::default();
    }

    /// Writes frames as they come, once `may_write` lets it, until the socket fails.
    pub async fn drain_into<Gate: Future<Output = ()>>(
        &self,
        socket: &mut (impl AsyncWrite + Unpin),
        traffic: &Traffic,
        may_write: impl Fn() -> Gate,
    ) -> io::Result<()> {
        let mut batch = Queued::default();
        loop {
            may_write().await;
            std::mem::swap(&mut batch, &mut *self.queued.lock());
            if batch.frames == 0 {
                self.filled.notified().await;
                continue;
            }
            socket.write_all(&batch.bytes).await?;
            socket.flush().await?;
            traffic.messages.fetch_add(batch.frames, Ordering::Relaxed);
            traffic.writes.fetch_add(1, Ordering::Relaxed);
            traffic
                .bytes
                .fetch_add(batch.bytes.len() as u64, Ordering::Relaxed);
            batch.frames = 0;
            batch.bytes.clear();
            batch.bytes.shrink_to(BUFFER_BYTES);
        }
    }
}
