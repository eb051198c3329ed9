//! How a version is stored, under its bare key and in the history.

use albireo_types::{CommitTs, Error, Result, SqlState};

use crate::keyspace::{Keyspace, StoredKey};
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

const HISTORY_SUFFIX_LENGTH: usize = 10;

/// The stored key, a terminator, and the inverted creation time. Zero bytes are escaped, so that keys keep their
/// order and the versions of one key stay together even if it is a prefix of another.
pub(crate) fn history_key(space: Keyspace, key: &[u8], created: CommitTs) -> StoredKey {
    let mut stored = space.stored_key(&[]);
    for &byte in key {
        stored.push(byte);
        if byte == 0 {
            stored.push(0xff);
        }
    }
    stored.extend_from_slice(&[0, 0]);
    stored.extend_from_slice(&(!created.0).to_be_bytes());
    stored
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
