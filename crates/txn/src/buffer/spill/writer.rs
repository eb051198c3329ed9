//! Writes a run, from memory or from other runs.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;

use albireo_types::Result;
use albireo_types::memory::Reservation;

use super::bloom::{Bloom, KeyHash};
use super::run::{BlockPlace, Entry, Outline, Run};
use super::{SpillSettings, file_error};
use crate::buffer::held::ByKey;
use crate::buffer::log::Position;

const WRITE_BYTES: usize = 256 << 10;

/// Bloom filters are made only while at least one part in this many of the node's memory is free.
const FREE_SHARES_FOR_BLOOM: usize = 16;

struct Writer {
    file: BufWriter<File>,
    block: Vec<u8>,
    block_bytes: usize,
    outline: Outline,
    charge: Reservation,
}

impl Writer {
    fn new(settings: &SpillSettings, file: File, entries: usize) -> Writer {
        let memory = &settings.0.memory;
        let mut charge = memory.reservation();
        // The memory of the writes that are being spilled is about to be free.
        let spare = (memory.limit() - memory.limit() / FREE_SHARES_FOR_BLOOM)
            .saturating_sub(memory.used())
            .max(settings.share_bytes() / 16);
        let bloom = (Bloom::bytes_for(entries) <= spare).then(|| {
            charge.force_grow(Bloom::bytes_for(entries));
            Bloom::new(entries)
        });
        Writer {
            file: BufWriter::with_capacity(WRITE_BYTES, file),
            block: Vec::new(),
            block_bytes: settings.0.block_bytes,
            outline: Outline {
                bloom,
                ..Outline::default()
            },
            charge,
        }
    }

    fn push(&mut self, entry: Entry<'_>) -> Result<()> {
        let outline = &mut self.outline;
        if self.block.is_empty() {
            outline.first_keys.push(entry.key, &[]);
            outline.places.push(BlockPlace {
                end: outline.places.last().map_or(0, |last| last.end),
                checksum: 0,
                first_position: entry.position,
            });
        }
        if let Some(bloom) = &mut outline.bloom {
            bloom.insert(KeyHash::of(entry.key));
        }
        entry.key.clone_into(&mut outline.last_key);
        entry.encode(&mut self.block);
        if self.block.len() >= self.block_bytes {
            self.end_block()?;
        }
        Ok(())
    }

    fn end_block(&mut self) -> Result<()> {
        if let Some(place) = self
            .outline
            .places
            .last_mut()
            .filter(|_| !self.block.is_empty())
        {
            place.end += self.block.len() as u64;
            place.checksum = crc32fast::hash(&self.block);
            self.file.write_all(&self.block).map_err(file_error)?;
            self.block.clear();
        }
        Ok(())
    }

    fn finish(mut self) -> Result<(File, Outline, Reservation)> {
        self.end_block()?;
        let file = self
            .file
            .into_inner()
            .map_err(|error| file_error(error.into_error()))?;
        let outline = &mut self.outline;
        outline.first_keys.shrink_to_fit();
        outline.places.shrink_to_fit();
        let places = outline.places.len() * size_of::<BlockPlace>();
        self.charge
            .force_grow(outline.first_keys.heap_size() + places + 2 * self.block_bytes);
        Ok((file, self.outline, self.charge))
    }
}

impl Run {
    /// Writes the held writes of a log, which are those at the positions in `covers`.
    pub fn write(
        settings: &SpillSettings,
        covers: Range<Position>,
        held: ByKey<'_>,
    ) -> Result<Run> {
        let written = settings.write_file(|file| {
            let mut writer = Writer::new(settings, file, covers.len());
            for (position, key, value) in held.iter() {
                writer.push(Entry {
                    key,
                    position: covers.start + position,
                    value,
                })?;
            }
            writer.finish()
        })?;
        Ok(Run::new(covers, 0, written))
    }

    /// Combines some neighbouring runs, listed from old to new.
    pub fn merge(settings: &SpillSettings, runs: &mut [Run]) -> Result<Run> {
        let covers = runs[0].covers.start..runs[runs.len() - 1].covers.end;
        let written = settings.write_file(|file| {
            let mut writer = Writer::new(settings, file, covers.len());
            runs.iter_mut()
                .try_for_each(|run| run.seek_first_from(&[]))?;
            loop {
                // Of equal keys this takes the oldest run's, so positions rise.
                let heads = runs.iter().enumerate();
                let heads = heads.filter_map(|(index, run)| Some((index, run.current()?)));
                let Some((index, entry)) = heads.min_by_key(|(_, entry)| entry.key) else {
                    return writer.finish();
                };
                if entry.position < runs[index].covers.end {
                    writer.push(entry)?;
                }
                runs[index].step(false)?;
            }
        })?;
        Ok(Run::new(covers, runs[0].generation + 1, written))
    }
}
