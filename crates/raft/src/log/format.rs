//! The bytes of a segment file. Fixed-width integers are little-endian.
//!
//! ```text
//! segment  magic[8] version:u32 crc:u32 sequence:u64 salt:u64 previous_end:u64  frame*  zeros
//! frame    header_crc:u32 length:u32 body_crc:u32 reserved:u32  record*  padding to 8 bytes
//! record   postcard(group, Record), followed by the bytes of a command
//! ```
//!
//! A frame's header checksum covers the segment's random salt and the frame's offset, so nothing
//! that a user stores can pass for a frame when recovery searches beyond a damaged one.

use std::io;

use openraft::EmptyNode;
use openraft::impls::leader_id_adv::LeaderId;
use serde::{Deserialize, Serialize};

use crate::GroupId;
use crate::config::{LogId, Membership, Vote};

const MAGIC: &[u8; 8] = b"ALBRAFTL";
pub(super) const VERSION: u32 = 1;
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

// The stored types are ours, so that no release of openraft can change the format.

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct EntryId {
    pub term: u64,
    pub leader: u64,
    pub index: u64,
}

impl From<LogId> for EntryId {
    fn from(id: LogId) -> Self {
        EntryId {
            term: id.leader_id.term,
            leader: id.leader_id.node_id,
            index: id.index,
        }
    }
}

impl From<EntryId> for LogId {
    fn from(id: EntryId) -> Self {
        let leader = LeaderId {
            term: id.term,
            node_id: id.leader,
        };
        LogId::new(leader, id.index)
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
            candidate: vote.leader_id.node_id,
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
pub(super) struct Members {
    /// One set of voters, or two during a change of membership.
    pub voters: Vec<Vec<u64>>,
    /// Voters and learners.
    nodes: Vec<u64>,
}

impl From<&Membership> for Members {
    fn from(membership: &Membership) -> Self {
        let sets = membership.get_joint_config().iter();
        Members {
            voters: sets.map(|set| set.iter().copied().collect()).collect(),
            nodes: membership.nodes().map(|(&id, EmptyNode {})| id).collect(),
        }
    }
}

impl From<&Members> for Membership {
    fn from(members: &Members) -> Self {
        let sets = members.voters.iter();
        let sets = sets.map(|set| set.iter().copied().collect()).collect();
        Membership::new_with_defaults(sets, members.nodes.iter().copied())
    }
}

/// All that a group keeps besides its entries. The newest such record replaces the older ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct GroupState {
    pub vote: Option<StoredVote>,
    pub purged: Option<EntryId>,
    /// The last purged command, which the state machine must hold; 0 for none.
    pub purged_command: u64,
    pub purged_members: Option<(EntryId, Members)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    Command {
        id: EntryId,
        length: u32,
        crc: u32,
    },
    Blank(EntryId),
    Members(EntryId, Members),
    /// Removes the entries from this index on.
    Truncate(u64),
    State(GroupState),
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
