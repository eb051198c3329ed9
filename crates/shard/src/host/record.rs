//! What a host keeps about its replicas, in the metadata of the store that has their rows.
//!
//! These records share the fate of the rows: after a crash both are as of one flush.

use std::ops::ControlFlow;

use albireo_storage::{Batch, Bounds, KeyRange, Metadata, Store};
use albireo_types::{Error, Result, ShardId, StoreId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Descriptor;

/// Starts everything that a host stores, logs or puts in a snapshot. Its top bit tells a host's log entries from
/// those of transactions.
const FORMAT_VERSION: u8 = 0x81;

const RECORD: u8 = b'r';
const APPLIED: u8 = b'a';
const SWEEP: u8 = b's';

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub descriptor: Descriptor,
    pub contents: Contents,
    pub merging: Option<Merging>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Contents {
    Blank,
    /// It began with the shard. A crash may come before the log hears of it, so the founders are kept here.
    Founded {
        voters: Vec<StoreId>,
        learners: Vec<StoreId>,
        first_leader: StoreId,
    },
    /// It came from a snapshot.
    Copied,
    /// Only its log is still to be removed.
    Gone,
}

/// A shard's part in a merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Merging {
    /// The left side, which may still log the merge.
    Absorbing(Neighbour),
    /// The left side, which never will, and has yet to thaw the right.
    Cancelling(Neighbour),
    /// The right side.
    Frozen { left: ShardId },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Neighbour {
    pub id: ShardId,
    pub epoch: u64,
}

/// Keys that no replica owns any more, and whose rows may still be in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Sweep {
    shard: ShardId,
    bounds: Bounds,
}

impl Record {
    pub fn new(descriptor: Descriptor, contents: Contents) -> Record {
        Record {
            descriptor,
            contents,
            merging: None,
        }
    }

    pub fn has_data(&self) -> bool {
        matches!(self.contents, Contents::Founded { .. } | Contents::Copied)
    }

    pub fn is_frozen(&self) -> bool {
        matches!(self.merging, Some(Merging::Frozen { .. }))
    }

    pub fn all(rows: &Store) -> Result<Vec<Record>> {
        read_all(rows, RECORD)
    }

    pub fn put(&self, batch: &mut Batch) -> Result<()> {
        let key = key(RECORD, self.descriptor.id);
        batch.put_metadata(Metadata::Replicas, &key, &encode(self)?);
        Ok(())
    }

    /// Deletes all that is kept about a shard, its transactions' state included.
    pub fn erase(batch: &mut Batch, shard: ShardId) {
        batch.delete_metadata(Metadata::Replicas, &key(RECORD, shard));
        batch.delete_metadata(Metadata::Replicas, &key(APPLIED, shard));
        batch.delete_metadata_range(Metadata::Shards, &transaction_state(shard));
    }
}

impl Sweep {
    pub fn of(descriptor: &Descriptor) -> Sweep {
        Sweep {
            shard: descriptor.id,
            bounds: descriptor.bounds.clone(),
        }
    }

    pub fn all(rows: &Store) -> Result<Vec<Sweep>> {
        read_all(rows, SWEEP)
    }

    pub fn put(&self, batch: &mut Batch) -> Result<()> {
        batch.put_metadata(Metadata::Replicas, &self.key()?, &encode(self)?);
        Ok(())
    }

    pub fn delete(&self, batch: &mut Batch) -> Result<()> {
        batch.delete_metadata(Metadata::Replicas, &self.key()?);
        Ok(())
    }

    pub fn run(&self, columns: &albireo_columnar::ColumnStore) -> Result<()> {
        columns.remove(self.shard, &self.bounds)
    }

    fn key(&self) -> Result<Vec<u8>> {
        Ok([vec![SWEEP], encode(self)?].concat())
    }
}

/// The keys of [`Metadata::Shards`] that belong to a shard.
pub(super) fn transaction_state(shard: ShardId) -> KeyRange {
    KeyRange::prefix(&shard.0.to_be_bytes())
}

pub(super) fn put_applied(batch: &mut Batch, shard: ShardId, index: u64) {
    let key = key(APPLIED, shard);
    batch.put_metadata(Metadata::Replicas, &key, &index.to_be_bytes());
}

/// The applied index that a crash at this moment would leave.
pub(super) fn flushed_applied(rows: &Store, shard: ShardId) -> Result<u64> {
    let Some(stored) = rows.flushed_metadata(Metadata::Replicas, &key(APPLIED, shard))? else {
        return Ok(0);
    };
    let invalid = |_| Error::corrupted(format!("shard {shard} has an invalid applied index"));
    stored.try_into().map(u64::from_be_bytes).map_err(invalid)
}

fn key(kind: u8, shard: ShardId) -> [u8; 9] {
    let mut key = [kind; 9];
    key[1..].copy_from_slice(&shard.0.to_be_bytes());
    key
}

fn read_all<T: DeserializeOwned>(rows: &Store, kind: u8) -> Result<Vec<T>> {
    let mut all = Vec::new();
    let range = KeyRange::prefix(&[kind]);
    rows.scan_metadata(Metadata::Replicas, &range, |_, value| {
        all.push(decode(value)?);
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(all)
}

pub(super) fn is_host_entry(entry: &[u8]) -> bool {
    entry.first().is_some_and(|first| first & 0x80 != 0)
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_extend(value, vec![FORMAT_VERSION]).map_err(Error::internal)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match bytes.split_first() {
        Some((&FORMAT_VERSION, rest)) => postcard::from_bytes(rest)
            .map_err(|error| Error::corrupted(format!("invalid replica state: {error}"))),
        _ => Err(Error::corrupted(
            "replica state has an unknown format version",
        )),
    }
}
