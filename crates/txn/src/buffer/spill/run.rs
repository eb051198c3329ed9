//! Reads a run.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use albireo_storage::Entries;
use albireo_types::memory::Reservation;
use albireo_types::{Error, Result};

use super::bloom::{Bloom, KeyHash};
use super::file_error;
use crate::buffer::log::{Position, Written};

/// An entry starts with three numbers: its position, and the lengths of its key and its value.
const HEADER_BYTES: usize = 12;
const DELETION: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub(in crate::buffer) struct Entry<'a> {
    pub key: &'a [u8],
    pub position: Position,
    pub value: Option<&'a [u8]>,
}

impl<'a> Entry<'a> {
    pub(super) fn encode(self, block: &mut Vec<u8>) {
        let value_length = self.value.map_or(DELETION, |value| value.len() as u32);
        for number in [self.position, self.key.len() as u32, value_length] {
            block.extend_from_slice(&number.to_le_bytes());
        }
        block.extend_from_slice(self.key);
        block.extend_from_slice(self.value.unwrap_or_default());
    }

    /// `bytes` must start with an entry, as the block's checksum ensures.
    #[inline]
    fn decode(bytes: &'a [u8]) -> Entry<'a> {
        let (header, rest) = bytes.split_at(HEADER_BYTES);
        let number = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
        let (key, rest) = rest.split_at(number(1) as usize);
        Entry {
            key,
            position: number(0),
            value: (number(2) != DELETION).then(|| &rest[..number(2) as usize]),
        }
    }

    fn encoded_bytes(self) -> usize {
        HEADER_BYTES + self.key.len() + self.value.map_or(0, <[u8]>::len)
    }
}

/// Where a block ends in the file, and the position of its first entry.
pub(super) struct BlockPlace {
    pub end: u64,
    pub checksum: u32,
    pub first_position: Position,
}

/// What is known of a run's file without reading it.
#[derive(Default)]
pub(super) struct Outline {
    pub places: Vec<BlockPlace>,
    /// Of each block.
    pub first_keys: Entries,
    pub last_key: Vec<u8>,
    pub bloom: Option<Bloom>,
}

/// The block that was read last.
#[derive(Default)]
struct Block {
    number: Option<usize>,
    bytes: Vec<u8>,
    offsets: Vec<usize>,
}

/// A file of writes, and one reader's place in it.
pub(in crate::buffer) struct Run {
    /// A rollback lowers the end. Entries from there on stay in the file, and are passed over.
    pub covers: Range<Position>,
    /// How many merges its writes have been through.
    pub generation: u32,
    file: File,
    outline: Outline,
    block: Block,
    /// The current entry of the block, unless the reader is past an end of the run.
    index: Option<usize>,
    _charge: Reservation,
}

impl Run {
    pub(super) fn new(
        covers: Range<Position>,
        generation: u32,
        (file, outline, charge): (File, Outline, Reservation),
    ) -> Run {
        Run {
            covers,
            generation,
            file,
            outline,
            block: Block::default(),
            index: None,
            _charge: charge,
        }
    }

    pub fn bytes(&self) -> usize {
        self.outline
            .places
            .last()
            .map_or(0, |last| last.end as usize)
    }

    /// The newest write of `key` before position `length`, in runs that are listed from old to new.
    #[inline]
    pub fn find<'a>(
        runs: &'a mut [Run],
        key: &[u8],
        length: Position,
    ) -> Result<Option<Written<'a>>> {
        if runs.is_empty() {
            return Ok(None);
        }
        let hash = KeyHash::of(key);
        for run in runs
            .iter_mut()
            .rev()
            .filter(|run| run.may_contain(key, hash))
        {
            run.seek_before(key, length.min(run.covers.end))?;
            if let Some(Entry {
                position, value, ..
            }) = run.current().filter(|entry| entry.key == key)
            {
                return Ok(Some(Written { position, value }));
            }
        }
        Ok(None)
    }

    fn may_contain(&self, key: &[u8], hash: KeyHash) -> bool {
        let outline = &self.outline;
        key <= &outline.last_key[..]
            && outline
                .bloom
                .as_ref()
                .is_none_or(|bloom| bloom.may_contain(hash))
    }

    #[inline]
    pub fn current(&self) -> Option<Entry<'_>> {
        let block = &self.block;
        self.index
            .map(|index| Entry::decode(&block.bytes[block.offsets[index]..]))
    }

    pub fn seek_first_from(&mut self, start: &[u8]) -> Result<()> {
        self.seek_before(start, 0)?;
        match self.index {
            Some(_) => self.step(false),
            None => self.enter(0, false),
        }
    }

    pub fn seek_last_below(&mut self, end: Option<&[u8]>) -> Result<()> {
        match end {
            Some(end) => self.seek_before(end, 0),
            None => self.enter(self.outline.places.len() - 1, true),
        }
    }

    /// Goes to the last entry that sorts before the given one.
    fn seek_before(&mut self, key: &[u8], position: Position) -> Result<()> {
        let Outline {
            places, first_keys, ..
        } = &self.outline;
        // The writes of one key can fill many blocks.
        let below = first_keys.lower_bound(key);
        let tied = (below..places.len()).take_while(|&number| {
            first_keys.key(number) == key && places[number].first_position < position
        });
        self.index = None;
        if let Some(number) = (below + tied.count()).checked_sub(1) {
            self.read_block(number)?;
            let Block { bytes, offsets, .. } = &self.block;
            let before = offsets.partition_point(|&offset| {
                let entry = Entry::decode(&bytes[offset..]);
                (entry.key, entry.position) < (key, position)
            });
            self.index = before.checked_sub(1);
        }
        Ok(())
    }

    #[inline]
    pub fn step(&mut self, reverse: bool) -> Result<()> {
        let (Some(index), Some(number)) = (self.index, self.block.number) else {
            return Ok(());
        };
        let next = |from: usize, count: usize| match reverse {
            true => from.checked_sub(1),
            false => Some(from + 1).filter(|&next| next < count),
        };
        self.index = next(index, self.block.offsets.len());
        match next(number, self.outline.places.len()) {
            Some(number) if self.index.is_none() => self.enter(number, reverse),
            _ => Ok(()),
        }
    }

    /// Goes to a block's first entry, or its last.
    fn enter(&mut self, number: usize, at_end: bool) -> Result<()> {
        self.index = None;
        self.read_block(number)?;
        self.index = Some(if at_end {
            self.block.offsets.len() - 1
        } else {
            0
        });
        Ok(())
    }

    fn read_block(&mut self, number: usize) -> Result<()> {
        let (block, places) = (&mut self.block, &self.outline.places);
        if block.number == Some(number) {
            return Ok(());
        }
        block.number = None;
        let start = number
            .checked_sub(1)
            .map_or(0, |previous| places[previous].end);
        block.bytes.resize((places[number].end - start) as usize, 0);
        self.file
            .read_exact_at(&mut block.bytes, start)
            .map_err(file_error)?;
        if crc32fast::hash(&block.bytes) != places[number].checksum {
            return Err(Error::corrupted(
                "a temporary file of the transaction's writes has a wrong checksum",
            ));
        }
        block.offsets.clear();
        let mut offset = 0;
        while offset < block.bytes.len() {
            block.offsets.push(offset);
            offset += Entry::decode(&block.bytes[offset..]).encoded_bytes();
        }
        block.number = Some(number);
        Ok(())
    }
}
