//! What a shard writes to its Raft log: a format version, a byte that tells whether applying it waits for the disk, and
//! the command in postcard's encoding.
//!
//! Variants and fields are stored by position, so new ones go at the end. Versions from 0x80 on belong to the host.

use std::borrow::Cow;
use std::sync::Arc;

use albireo_storage::{Entries, Keyspace, LoadId};
use albireo_types::{CommitTs, Error, Result};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::locks::LockRecord;
use crate::protocol::{Anchor, Attempt, Changes, LockMode, Lockable};

const FORMAT_VERSION: u8 = 3;

#[derive(Serialize, Deserialize)]
pub(crate) enum Command<'a> {
    Transactions {
        /// Prepared attempts, each with its commit timestamp or `None` for an abort. They are applied first.
        resolutions: Vec<(Attempt, Option<CommitTs>)>,
        /// Locks make the keys of the commits and prepares distinct, so they can share a timestamp.
        at: CommitTs,
        commits: Vec<Committed<'a>>,
        prepares: Vec<Arc<Part>>,
        /// A commit or resolution moves a load's files in.
        has_load: bool,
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
    /// This attempt and earlier ones will not be admitted.
    Refuse(Attempt),
    /// Raises the ledger's marks of the same names.
    Forget {
        closed: CommitTs,
        forgotten: CommitTs,
    },
    /// Once this is applied, so is everything that was proposed before.
    Barrier,
}

/// One shard's part of an attempt: all that a later leader needs to finish it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub attempt: Attempt,
    /// Empty for a commit in one phase.
    pub participants: Arc<[Anchor]>,
    pub changes: Arc<Changes>,
    pub locks: LockRecord,
}

/// What is left of a part once it is sure to commit.
#[derive(Serialize, Deserialize)]
pub(crate) struct Committed<'a> {
    pub attempt: Attempt,
    pub anchor: Cow<'a, [u8]>,
    pub writes: Cow<'a, [(Keyspace, Entries)]>,
    pub load: Option<LoadId>,
    pub fences: Cow<'a, [Lockable]>,
    /// The strongest lock that it may have held on a row that it did not write.
    pub trace: Option<LockMode>,
}

impl Part {
    pub fn is_two_phase(&self) -> bool {
        !self.participants.is_empty()
    }

    pub fn load(&self) -> Option<LoadId> {
        self.changes.load.as_ref().map(|load| load.id)
    }

    pub fn as_committed(&self) -> Committed<'_> {
        Committed {
            attempt: self.attempt,
            anchor: Cow::Borrowed(&self.changes.bounds.range.start),
            writes: Cow::Borrowed(&self.changes.writes),
            load: self.load(),
            fences: Cow::Borrowed(&self.locks.exclusive),
            trace: self.locks.trace(),
        }
    }
}

impl Command<'_> {
    pub fn encode(&self) -> Result<Bytes> {
        let failed = |error| Error::internal(format!("could not encode a log entry: {error}"));
        let size = postcard::serialize_with_flavor(self, postcard::ser_flavors::Size::default())
            .map_err(failed)?;
        let may_block = match self {
            Command::Transactions { has_load, .. } => *has_load,
            Command::StageChunk { .. } | Command::DiscardLoad(_) | Command::DropKeyspace(_) => true,
            Command::Reserve { .. }
            | Command::Refuse(_)
            | Command::Forget { .. }
            | Command::Barrier => false,
        };
        let mut bytes = vec![FORMAT_VERSION; size + 2];
        bytes[1] = may_block.into();
        postcard::to_slice(self, &mut bytes[2..]).map_err(failed)?;
        Ok(bytes.into())
    }

    pub fn may_block(bytes: &[u8]) -> bool {
        matches!(bytes, [FORMAT_VERSION, 1, ..])
    }

    pub fn decode(bytes: &[u8]) -> Result<Command<'static>> {
        match bytes {
            [FORMAT_VERSION, _, rest @ ..] => postcard::from_bytes(rest)
                .map_err(|error| Error::corrupted(format!("invalid log entry: {error}"))),
            _ => Err(Error::corrupted("log entry has an unknown format version")),
        }
    }
}
