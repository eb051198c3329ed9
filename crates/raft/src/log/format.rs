//! The bytes of a segment file. Fixed-width integers are little-endian.
//!
//! ```text
//! segment  magic[8] version:u32 crc:u32 sequence:u64 salt:u64 previous_end:u64  frame*  zeros
//! frame    header_crc:u32 length:u32 body_crc:u32 reserved:u32  record*  padding to 8 bytes
//! record   postcard(group, Record), followed by the bytes of a command
//! witness  version:u32 crc:u32 segment:u64 end:u64
//! ```
//!
//! A frame's header checksum covers the segment's random salt and the frame's offset, so nothing
//! that a user stores can pass for a frame when recovery searches beyond a damaged one.

use std::io;

use openraft::EmptyNode;
use openraft::vote::leader_id_std::CommittedLeaderId;
use serde::{Deserialize, Serialize};

use crate::GroupId;
use crate::config::{LogId, Membership, Vote};

const MAGIC: &[u8; 8] = b"ALBRAFTL";
pub(super) const VERSION: u32 = 2;
pub(super) const SEGMENT_HEADER_BYTES: usize = 40;
pub(super) const FRAME_HEADER_BYTES: usize = 16;
pub(super) const FRAME_ALIGNMENT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SegmentHeader {
    pub sequence: u64,
    pub salt: u64,
    /// Where the frames of the segment before this one end.
    pub previous_end: u64,
}

pub(super) enum HeaderError {
    Damaged,
    UnknownVersion(u32),
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[offset + i])
}

impl SegmentHeader {
    pub fn encode(&self) -> [u8; SEGMENT_HEADER_BYTES] {
        let mut bytes = [0; SEGMENT_HEADER_BYTES];
        bytes[..8].copy_from_slice(MAGIC);
        bytes[8..12].copy_from_slice(&VERSION.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.sequence.to_le_bytes());
        bytes[24..32].copy_from_slice(&self.salt.to_le_bytes());
        bytes[32..].copy_from_slice(&self.previous_end.to_le_bytes());
        let crc = crc32fast::hash(&bytes[16..]);
        bytes[12..16].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    pub fn decode(segment: &[u8]) -> Result<SegmentHeader, HeaderError> {
        let bytes = segment
            .get(..SEGMENT_HEADER_BYTES)
            .filter(|bytes| bytes.starts_with(MAGIC))
            .ok_or(HeaderError::Damaged)?;
        let version = u32::from_le_bytes(field(bytes, 8));
        if version != VERSION {
            return Err(HeaderError::UnknownVersion(version));
        }
        if u32::from_le_bytes(field(bytes, 12)) != crc32fast::hash(&bytes[16..]) {
            return Err(HeaderError::Damaged);
        }
        Ok(SegmentHeader {
            sequence: u64::from_le_bytes(field(bytes, 16)),
            salt: u64::from_le_bytes(field(bytes, 24)),
            previous_end: u64::from_le_bytes(field(bytes, 32)),
        })
    }

    fn frame_header_crc(&self, offset: u64, rest_of_header: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&self.salt.to_le_bytes());
        hasher.update(&offset.to_le_bytes());
        hasher.update(rest_of_header);
        // Never zero, so that the zeros after the last frame are never a header.
        hasher.finalize().max(1)
    }

    /// Fills in the header at the start of `frame`, and pads the frame.
    pub fn seal_frame(&self, offset: u64, frame: &mut Vec<u8>) -> io::Result<()> {
        let (header, body) = frame.split_at_mut(FRAME_HEADER_BYTES);
        let length = u32::try_from(body.len()).map_err(io::Error::other)?;
        header[4..8].copy_from_slice(&length.to_le_bytes());
        header[8..12].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        let crc = self.frame_header_crc(offset, &header[4..]);
        header[..4].copy_from_slice(&crc.to_le_bytes());
        frame.resize(frame.len().next_multiple_of(FRAME_ALIGNMENT), 0);
        Ok(())
    }

    /// Whether a frame was begun at `offset`, whatever became of its body.
    pub fn has_frame_header(&self, segment: &[u8], offset: usize) -> bool {
        let Some(header) = segment.get(offset..offset + FRAME_HEADER_BYTES) else {
            return false;
        };
        let crc = u32::from_le_bytes(field(header, 0));
        crc != 0 && crc == self.frame_header_crc(offset as u64, &header[4..])
    }

    /// The body of the frame at `offset`, if that frame is whole.
    pub fn frame_body<'a>(&self, segment: &'a [u8], offset: usize) -> Option<&'a [u8]> {
        if !self.has_frame_header(segment, offset) {
            return None;
        }
        let length = u32::from_le_bytes(field(segment, offset + 4)) as usize;
        let crc = u32::from_le_bytes(field(segment, offset + 8));
        let body = segment[offset + FRAME_HEADER_BYTES..].get(..length)?;
        (crc32fast::hash(body) == crc).then_some(body)
    }
}

/// A point up to which the log is known to have been synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Witness {
    pub segment: u64,
    pub end: u64,
}

impl Witness {
    const BYTES: usize = 24;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..4].copy_from_slice(&VERSION.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.segment.to_le_bytes());
        bytes[16..].copy_from_slice(&self.end.to_le_bytes());
        let crc = crc32fast::hash(&bytes[8..]);
        bytes[4..8].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    /// `None` if it was torn. Another version is left to the segments' headers to refuse.
    pub fn decode(bytes: &[u8]) -> Option<Witness> {
        let bytes = bytes.get(..Self::BYTES)?;
        let witness = Witness {
            segment: u64::from_le_bytes(field(bytes, 8)),
            end: u64::from_le_bytes(field(bytes, 16)),
        };
        (witness.encode() == bytes).then_some(witness)
    }
}

// The stored types are ours, so that no release of openraft can change the format.

/// Names an entry. Of two logs, the one whose last entry compares greater is more up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition {
    pub term: u64,
    pub index: u64,
}

impl From<LogId> for LogPosition {
    fn from(id: LogId) -> Self {
        LogPosition {
            term: id.leader_id.term,
            index: id.index,
        }
    }
}

impl From<LogPosition> for LogId {
    fn from(id: LogPosition) -> Self {
        LogId::new(CommittedLeaderId::new(id.term), id.index)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct StoredVote {
    term: u64,
    candidate: u64,
    committed: bool,
}

impl From<Vote> for StoredVote {
    fn from(vote: Vote) -> Self {
        StoredVote {
            term: vote.leader_id.term,
            candidate: vote.leader_id.voted_for,
            committed: vote.committed,
        }
    }
}

impl From<StoredVote> for Vote {
    fn from(stored: StoredVote) -> Self {
        Vote {
            committed: stored.committed,
            ..Vote::new(stored.term, stored.candidate)
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StoredMembers {
    /// One set of voters, or two during a change of membership.
    voters: Vec<Vec<u64>>,
    /// Voters and learners.
    nodes: Vec<u64>,
}

impl From<&Membership> for StoredMembers {
    fn from(membership: &Membership) -> Self {
        let sets = membership.get_joint_config().iter();
        StoredMembers {
            voters: sets.map(|set| set.iter().copied().collect()).collect(),
            nodes: membership.nodes().map(|(&id, EmptyNode {})| id).collect(),
        }
    }
}

impl From<&StoredMembers> for Membership {
    fn from(members: &StoredMembers) -> Self {
        let sets = members.voters.iter();
        let sets = sets.map(|set| set.iter().copied().collect()).collect();
        Membership::new_with_defaults(sets, members.nodes.iter().copied())
    }
}

/// What is remembered of the entries that a log no longer holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Prefix {
    pub last: LogPosition,
    /// The state machine must be durable up to this index; 0 if the prefix has no command.
    pub last_command: u64,
    pub members: Option<(LogPosition, StoredMembers)>,
}

/// All that a group keeps besides its entries. The newest such record replaces the older ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct GroupState {
    pub vote: Option<StoredVote>,
    pub purged: Option<Prefix>,
    /// The entries up to this index are known to be committed.
    pub committed: u64,
    /// The snapshot that the state machine had begun to install.
    pub installing: Option<Prefix>,
    /// The end of a log that was thrown away. Its entries may have counted towards a quorum, so
    /// the replica goes on voting as if it held them.
    pub forgotten: Option<LogPosition>,
    pub is_removed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    Command {
        id: LogPosition,
        length: u32,
        crc: u32,
    },
    Blank(LogPosition),
    Members(LogPosition, StoredMembers),
    /// Removes the entries from this index on.
    Truncate(u64),
    /// Raises [`GroupState::committed`].
    Committed(u64),
    State(Box<GroupState>),
}

impl Record {
    pub fn encode(&self, group: GroupId, frame: &mut Vec<u8>) -> io::Result<()> {
        postcard::to_io(&(group, self), frame).map_err(io::Error::other)?;
        Ok(())
    }

    /// Decodes the record at the start of `bytes`, and returns what follows it.
    pub fn decode(bytes: &[u8]) -> Option<((GroupId, Record), &[u8])> {
        postcard::take_from_bytes(bytes).ok()
    }
}
