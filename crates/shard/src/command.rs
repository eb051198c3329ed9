//! What a shard writes to its Raft log: a format version, then the command in postcard's encoding.
//!
//! Variants and fields are stored by position, so new ones go at the end.

use std::borrow::Cow;

use albireo_storage::{Entries, Keyspace, LoadId};
use albireo_types::{CommitTs, Error, Result, SqlState};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::request::TransactionId;

const FORMAT_VERSION: u8 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) enum Command<'a> {
    /// Transactions that commit together. Their locks make their keys distinct, so they can share a timestamp.
    Commit {
        at: CommitTs,
        transactions: Vec<Committed<'a>>,
    },
    StageChunk {
        load: LoadId,
        sequence: u32,
        space: Keyspace,
        writes: Cow<'a, Entries>,
    },
    DiscardLoad(LoadId),
    /// Values of the counter below `until` may have been handed out.
    Reserve {
        counter: u64,
        until: u64,
    },
    DropKeyspace(Keyspace),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Committed<'a> {
    pub transaction: TransactionId,
    pub writes: Cow<'a, [(Keyspace, Entries)]>,
    pub load: Option<LoadId>,
}

impl Command<'_> {
    pub fn encode(&self) -> Result<Bytes> {
        let failed = |error| Error::internal(format!("could not encode a log entry: {error}"));
        let size = postcard::serialize_with_flavor(self, postcard::ser_flavors::Size::default())
            .map_err(failed)?;
        let mut bytes = vec![FORMAT_VERSION; size + 1];
        postcard::to_slice(self, &mut bytes[1..]).map_err(failed)?;
        Ok(bytes.into())
    }

    pub fn decode(bytes: &[u8]) -> Result<Command<'static>> {
        let invalid = |message| Error::new(SqlState::DATA_CORRUPTED, message);
        match bytes.split_first() {
            Some((&FORMAT_VERSION, rest)) => postcard::from_bytes(rest)
                .map_err(|error| invalid(format!("invalid log entry: {error}"))),
            _ => Err(invalid(
                "log entry has an unknown format version".to_owned(),
            )),
        }
    }
}
