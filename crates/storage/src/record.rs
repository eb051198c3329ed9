//! How a version is stored, under its bare key and in the history.

use albireo_types::{CommitTs, Error, Result, SqlState};
use serde::{Deserialize, Serialize};

use crate::keyspace::{KeyRange, Keyspace, PREFIX_LENGTH, StoredKey};
use crate::load::LoadId;

/// When something was written. A bulk load writes its files before it has a timestamp, so they name the load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stamp {
    At(CommitTs),
    Load(LoadId),
}

const TOMBSTONE_FLAG: u8 = 1;
const LOAD_FLAG: u8 = 2;

/// A flags byte, the stamp, and the value. In the history the stamp says when the version was superseded, because
/// the key already says when it was created.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub stamp: Stamp,
    /// `None` is a tombstone.
    pub value: Option<&'a [u8]>,
}

impl<'a> Record<'a> {
    pub fn encode(self, buffer: &mut Vec<u8>) -> &[u8] {
        let (flags, number) = match self.stamp {
            Stamp::At(timestamp) => (0, timestamp.0),
            Stamp::Load(load) => (LOAD_FLAG, load.0),
        };
        buffer.clear();
        buffer.push(
            flags
                | if self.value.is_none() {
                    TOMBSTONE_FLAG
                } else {
                    0
                },
        );
        buffer.extend_from_slice(&number.to_be_bytes());
        buffer.extend_from_slice(self.value.unwrap_or_default());
        buffer
    }

    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Result<Record<'a>> {
        match bytes.split_first_chunk::<9>() {
            Some((&[flags, ref number @ ..], value))
                if flags & !(TOMBSTONE_FLAG | LOAD_FLAG) == 0 =>
            {
                let number = u64::from_be_bytes(*number);
                let stamp = match flags & LOAD_FLAG {
                    0 => Stamp::At(CommitTs(number)),
                    _ => Stamp::Load(LoadId(number)),
                };
                Ok(Record {
                    stamp,
                    value: (flags & TOMBSTONE_FLAG == 0).then_some(value),
                })
            }
            _ => Err(corrupt("row version")),
        }
    }
}

pub(crate) fn corrupt(what: &str) -> Error {
    Error::new(
        SqlState::DATA_CORRUPTED,
        format!("invalid {what} in the row store"),
    )
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(Error::internal)
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8], what: &str) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| corrupt(what))
}

const HISTORY_SUFFIX_LENGTH: usize = 10;

/// The stored key, a terminator, and the inverted creation time. Zero bytes are escaped, so that keys keep their
/// order and the versions of one key stay together even if it is a prefix of another.
pub(crate) fn history_key(space: Keyspace, key: &[u8], created: CommitTs) -> StoredKey {
    let mut stored = escaped(space, key);
    stored.extend_from_slice(&[0, 0]);
    stored.extend_from_slice(&(!created.0).to_be_bytes());
    stored
}

fn escaped(space: Keyspace, key: &[u8]) -> StoredKey {
    let mut stored = space.stored_key(&[]);
    for &byte in key {
        stored.push(byte);
        if byte == 0 {
            stored.push(0xff);
        }
    }
    stored
}

/// The history keys of all versions of the keys in `range`.
pub(crate) fn history_range(space: Keyspace, range: &KeyRange) -> KeyRange {
    KeyRange {
        start: escaped(space, &range.start).into_vec(),
        end: match &range.end {
            Some(end) => Some(escaped(space, end).into_vec()),
            None => KeyRange::prefix(&space.prefix()).end,
        },
    }
}

/// The key that a history key is a version of.
pub(crate) fn key_of_history(stored: &[u8]) -> StoredKey {
    let end = stored.len().saturating_sub(HISTORY_SUFFIX_LENGTH);
    let mut bytes = stored.get(PREFIX_LENGTH..end).unwrap_or_default().iter();
    let mut key = StoredKey::new();
    while let Some(&byte) = bytes.next() {
        key.push(byte);
        if byte == 0 {
            bytes.next();
        }
    }
    key
}

/// Splits a history key into the part that all versions of its key share, and the creation time.
pub(crate) fn split_history_key(stored: &[u8]) -> Result<(&[u8], CommitTs)> {
    match stored.split_last_chunk::<HISTORY_SUFFIX_LENGTH>() {
        Some((shared, [0, 0, inverted @ ..])) => {
            Ok((shared, CommitTs(!u64::from_be_bytes(*inverted))))
        }
        _ => Err(corrupt("history key")),
    }
}
