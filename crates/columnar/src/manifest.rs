//! The copy's records in the row store's metadata family.
//!
//! A key is the keyspace, a [`Record`] kind and a number. A value is a format version, then
//! postcard.

use std::ops::ControlFlow;

use albireo_storage::{Batch, KeyRange, Keyspace, KeyspaceKind, Metadata, Store};
use albireo_types::{CommitTs, DataspaceId, Error, Result, SqlState, StorageId};
use serde::{Deserialize, Serialize};

/// Covers these records and the segment files that they name.
pub(crate) const FORMAT_VERSION: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Record {
    /// The one [`Header`], at number zero.
    Header = 0,
    /// A segment's description, by its id.
    Segment = 1,
    /// A segment's delete marks, by its id.
    Marks = 2,
    /// The change log, by sequence number.
    Log = 3,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Header {
    /// The segments hold the effect of the log up to here. They may hold later effects too: replay
    /// is idempotent.
    pub sealed: u64,
    /// No row or mark in the segments is newer than this.
    pub latest: CommitTs,
}

pub(crate) struct Key {
    pub space: Keyspace,
    pub record: Record,
    pub number: u64,
}

impl Key {
    pub fn new(space: Keyspace, record: Record, number: u64) -> Self {
        Self {
            space,
            record,
            number,
        }
    }

    pub fn put(&self, batch: &mut Batch, value: &impl Serialize) -> Result<()> {
        let encoded = postcard::to_extend(value, vec![FORMAT_VERSION]).map_err(Error::internal)?;
        batch.put_metadata(Metadata::Columns, &self.encode(), &encoded);
        Ok(())
    }

    pub fn delete(&self, batch: &mut Batch) {
        batch.delete_metadata(Metadata::Columns, &self.encode());
    }

    /// The keys of the same kind from this one up to number `last`.
    pub fn through(&self, last: u64) -> KeyRange {
        KeyRange::inclusive(
            &self.encode(),
            &Self {
                number: last,
                ..*self
            }
            .encode(),
        )
    }

    fn encode(&self) -> Vec<u8> {
        [
            &self.space.prefix()[..],
            &[self.record as u8],
            &self.number.to_be_bytes(),
        ]
        .concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (dataspace, rest) = bytes.split_first_chunk()?;
        let (storage, rest) = rest.split_first_chunk()?;
        let (&kind, number) = rest.split_first()?;
        let space = Keyspace {
            dataspace: DataspaceId(u32::from_be_bytes(*dataspace)),
            storage: StorageId(u64::from_be_bytes(*storage)),
            kind: KeyspaceKind::RowsWithColumns,
        };
        let records = [Record::Header, Record::Segment, Record::Marks, Record::Log];
        let record = records.into_iter().find(|&record| record as u8 == kind)?;
        Some(Self::new(
            space,
            record,
            u64::from_be_bytes(number.try_into().ok()?),
        ))
    }
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(value: &'a [u8]) -> Result<T> {
    match value.split_first() {
        Some((&FORMAT_VERSION, body)) => postcard::from_bytes(body).map_err(|_| unreadable()),
        Some((version, _)) => Err(Error::new(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("the column copy has unknown format version {version}"),
        )
        .with_detail(format!("This release reads version {FORMAT_VERSION}."))),
        None => Err(unreadable()),
    }
}

/// Visits records in key order, until `visit` breaks.
pub(crate) fn scan(
    store: &Store,
    range: &KeyRange,
    mut visit: impl FnMut(Key, &[u8]) -> Result<ControlFlow<()>>,
) -> Result<()> {
    store.scan_metadata(Metadata::Columns, range, |key, value| {
        visit(Key::decode(key).ok_or_else(unreadable)?, value)
    })
}

pub(crate) fn unreadable() -> Error {
    Error::corrupted("a record of the column copy is unreadable")
}
