//! Reads the segments at start-up, and rebuilds every group's index.

use std::collections::HashMap;

use albireo_types::{Error, Result, SqlState};

use super::files::{Location, Segments};
use super::format::{
    FRAME_ALIGNMENT, FRAME_HEADER_BYTES, HeaderError, Record, SEGMENT_HEADER_BYTES, SegmentHeader,
    VERSION,
};
use super::index::{Body, GroupIndex};
use crate::GroupId;

#[derive(Default)]
pub(super) struct Recovered {
    pub groups: HashMap<GroupId, GroupIndex>,
    /// The oldest segment that each group needs.
    pub needed: HashMap<GroupId, u64>,
    /// Where the frames of the newest segment end.
    pub end: u64,
}

pub(super) fn recover(segments: &Segments) -> Result<Recovered> {
    let damaged = |sequence: u64, problem: String| segments.damaged(sequence, &problem);
    let files = segments.all();
    let mut recovered = Recovered::default();
    let mut previous = None;
    let mut bytes = Vec::new();
    for (sequence, file) in &files {
        let sequence = *sequence;
        bytes.resize(file.size()? as usize, 0);
        file.read_at(0, &mut bytes)?;
        let header = match SegmentHeader::decode(&bytes) {
            Ok(header) if header.sequence == sequence => header,
            Err(HeaderError::UnknownVersion(version)) => {
                let problem = format!(
                    "has format version {version}, but this release reads only version {VERSION}"
                );
                return Err(damaged(sequence, problem));
            }
            _ => return Err(damaged(sequence, "has a damaged header".into())),
        };
        if let Some(previous) = previous {
            if sequence != previous + 1 {
                return Err(damaged(previous + 1, "is missing".into()));
            }
            if header.previous_end != recovered.end {
                let problem = format!("is damaged at byte {}", recovered.end);
                return Err(damaged(previous, problem));
            }
        }
        recovered.end = recovered
            .read_segment(&header, &bytes)
            .map_err(|offset| damaged(sequence, format!("is damaged at byte {offset}")))?;
        previous = Some(sequence);
    }

    let newest = segments.newest();
    match segments.witness()? {
        Some(witness) if witness.segment > newest => {
            return Err(damaged(witness.segment, "is missing".into()));
        }
        Some(witness) if witness.segment == newest && witness.end > recovered.end => {
            return Err(damaged(
                newest,
                format!("is damaged at byte {}", recovered.end),
            ));
        }
        _ => {}
    }

    // If only the process died, the last frame may have been read from the page cache.
    if let Some((_, newest)) = files.last() {
        newest.sync()?;
    }
    for (group, index) in &recovered.groups {
        if !index.is_contiguous() {
            let message = format!("the log of {group} lacks entries that were never purged");
            return Err(Error::new(SqlState::DATA_CORRUPTED, message));
        }

        if let (Some(oldest), Some(needed)) =
            (index.oldest_segment(), recovered.needed.get_mut(group))
        {
            *needed = oldest.min(*needed);
        }
    }
    Ok(recovered)
}

impl Recovered {
    /// Returns where the whole frames end, or fails with the offset of damage.
    fn read_segment(&mut self, header: &SegmentHeader, bytes: &[u8]) -> Result<u64, usize> {
        let mut offset = SEGMENT_HEADER_BYTES;
        while let Some(body) = header.frame_body(bytes, offset) {
            let end = offset + FRAME_HEADER_BYTES + body.len();
            self.read_frame(header.sequence, body, end).ok_or(offset)?;
            offset = end.next_multiple_of(FRAME_ALIGNMENT);
        }
        // Even the beginning of a later frame proves that the one at `offset` had been synced.
        let mut later = (offset + FRAME_HEADER_BYTES..bytes.len()).step_by(FRAME_ALIGNMENT);
        let rest = bytes.get(offset..).unwrap_or_default();
        if !is_zero(rest) && later.any(|later| header.has_frame_header(bytes, later)) {
            return Err(offset);
        }
        Ok(offset as u64)
    }

    fn read_frame(&mut self, segment: u64, mut body: &[u8], end: usize) -> Option<()> {
        while !body.is_empty() {
            let ((group, record), rest) = Record::decode(body)?;
            body = rest;
            let index = self.groups.entry(group).or_default();
            let needed = self.needed.entry(group).or_insert(segment);
            let (id, content) = match record {
                Record::Command { id, length, crc } => {
                    let location = Location {
                        segment,
                        offset: (end - body.len()) as u64,
                        length,
                        crc,
                    };
                    body = body.get(length as usize..)?;
                    (id, Body::Stored(location))
                }
                Record::Blank(id) => (id, Body::Blank),
                Record::Members(id, members) => (id, Body::Members(Box::new(members))),
                Record::Truncate(from) => {
                    index.truncate(from);
                    continue;
                }
                Record::Committed(committed) => {
                    index.state.committed = committed;
                    continue;
                }
                Record::State(state) => {
                    index.restore_state(*state);
                    *needed = segment;
                    continue;
                }
            };
            let serial = index.push(id, segment, content);
            index.mark_synced(id.index, serial, None);
        }
        Some(())
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    const ZEROS: [u8; 4096] = [0; 4096];
    bytes
        .chunks(ZEROS.len())
        .all(|chunk| chunk == &ZEROS[..chunk.len()])
}
