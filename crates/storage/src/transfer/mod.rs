//! Moving a shard's keys from one store to another, and removing them.
//!
//! An [`Export`] reads a RocksDB snapshot and yields numbered chunks. An [`Import`] holds a few records in memory and
//! turns the rest into SST files. Neither touches anything until it is installed. Records name no load on the way: the
//! receiver knows nothing of loads that have committed. Those that are still staged travel as their files.
//!
//! Garbage collection goes on during an export. So the last chunk gives the sender's horizon as it is by then, and
//! the receiver raises its own to that.

mod export;
mod import;
mod remove;

use albireo_types::CommitTs;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use crate::bounds::Bounds;
use crate::entries::Entries;
use crate::keyspace::{KeyRange, Keyspace, KeyspaceKind, PREFIX_LENGTH};
use crate::load::StagedChunk;
use crate::record::{history_range, key_of_history};
use crate::store::Metadata;
pub use export::Export;
pub use import::{Import, Imported};

const STREAM_VERSION: u8 = 1;

/// Some records of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Section {
    Newest(Keyspace),
    History(Keyspace),
    Metadata(Metadata),
}

/// A chunk is the version, its number, one of these, and a checksum.
#[derive(Serialize, Deserialize)]
enum Piece {
    Start {
        bounds: Bounds,
        metadata: Vec<(Metadata, KeyRange)>,
    },
    /// Stored keys and their records, which go on from the section's previous piece.
    Records(Section, Entries),
    /// A staged chunk, and the contents of each of its files by extension.
    Staged(StagedChunk, Entries),
    End {
        horizon: CommitTs,
    },
}

fn checksum(bytes: &[u8]) -> [u8; 8] {
    XxHash64::oneshot(0, bytes).to_le_bytes()
}

/// The sections that hold the versions of `space` within `bounds`, each with its range of stored keys.
fn sections_of(space: Keyspace, bounds: &Bounds) -> Vec<(Section, KeyRange)> {
    bounds.slice(space).map_or(Vec::new(), |slice| {
        vec![
            (Section::Newest(space), space.stored_range(&slice)),
            (Section::History(space), history_range(space, &slice)),
        ]
    })
}

impl Section {
    /// Whether its range holds the keys of other shards too.
    fn is_mixed(self) -> bool {
        match self {
            Section::Newest(space) | Section::History(space) => {
                space.kind == KeyspaceKind::LocalIndex
            }
            Section::Metadata(_) => false,
        }
    }

    /// Whether a stored key of its range belongs to the shard.
    fn is_inside(self, stored: &[u8], bounds: &Bounds) -> bool {
        match self {
            Section::Newest(space) if self.is_mixed() => {
                bounds.contains(space, &stored[PREFIX_LENGTH..])
            }
            Section::History(space) if self.is_mixed() => {
                bounds.contains(space, &key_of_history(stored))
            }
            _ => true,
        }
    }
}
