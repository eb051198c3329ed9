//! Merging: which segments to rewrite, and combining their columns.
//!
//! Segments fall into tiers by size, each a quarter of the one above, and four of a tier merge into
//! one. So a row is rewritten a few times on its way to a full segment, and after that only when a
//! quarter of its neighbours are gone.

use albireo_schema::{Column, Table};
use albireo_types::{Error, Result, column};
use arrow::array::ArrayRef;

use super::rewrite::Written;
use super::{State, TableCopy};
use crate::part::{KeyBlockBuilder, Part};
use crate::segment::{self, Draft, Segment};
use crate::settings::ColumnSettings;

const FAN_IN: usize = 4;
const LOWEST_TIER: u32 = 3;
/// A segment is rewritten when one row in this many is deleted.
const ROWS_FOR_EACH_DELETED: usize = 4;

impl TableCopy {
    pub(super) fn merge_due(&self) -> Result<()> {
        while self.merge(|state| due(state, &self.context.settings))? {}
        Ok(())
    }

    /// Seals the tail, and leaves the fewest segments with no deleted rows.
    pub fn compact(&self) -> Result<()> {
        self.flush()?;
        // Leaving out the segments that it writes lets this end while changes go on.
        let newest = self.state.lock().segments().map(|segment| segment.id).max();
        while self.merge(|state| next_to_compact(state, newest?, &self.context.settings))? {}
        Ok(())
    }

    /// Merges the segments that `choose` names by index, and returns whether it named any.
    fn merge(&self, choose: impl FnOnce(&State) -> Option<Vec<usize>>) -> Result<bool> {
        let mut writer = self.lock_writer()?;
        let mut state = self.state.lock();
        state.forget_times(self.context.store.horizon());
        let Some(chosen) = choose(&state) else {
            return Ok(false);
        };
        let widths = chosen
            .iter()
            .map(|&index| state.parts[index].source.width());
        let table = self.table(widths.max().unwrap_or(0))?;
        let parts = state.freeze(chosen);
        drop(state);
        let sealed = writer.sealed;
        self.rewrite(&mut writer, &parts, sealed, |index, origins| {
            (!origins.is_empty())
                .then(|| self.combine(&table, &parts, index, origins))
                .transpose()
        })?;
        Ok(true)
    }

    fn combine(
        &self,
        table: &Table,
        parts: &[Part],
        index: KeyBlockBuilder,
        origins: &[(u32, u32)],
    ) -> Result<Written> {
        let segments: Vec<&Segment> = parts
            .iter()
            .filter_map(Part::segment)
            .map(AsRef::as_ref)
            .collect();
        let mut first_blocks = vec![0];
        for segment in &segments {
            first_blocks.push(first_blocks[first_blocks.len() - 1] + segment.description.blocks());
        }
        let pick = |&(source, position): &(u32, u32)| {
            let (source, position) = (source as usize, position as usize);
            let block_rows = segments[source].description.block_rows;
            (
                first_blocks[source] + position / block_rows,
                position % block_rows,
            )
        };
        let picks: Vec<_> = origins.iter().map(pick).collect();

        let block_rows = self.context.settings.morsel_rows;
        let row_bytes = parts.iter().map(live_bytes).sum();
        let mut charge = self.context.memory.reservation();
        charge.force_grow(2 * row_bytes);
        let mut columns = Vec::new();
        for column in &table.columns {
            self.check_wanted()?;
            let mut sources = Vec::new();
            for segment in &segments {
                for block in 0..segment.description.blocks() {
                    sources.push(read_block(segment, block, column)?);
                }
            }
            columns.push(segment::gather(column, sources, &picks, block_rows)?);
        }
        Draft {
            table,
            index: index.finish(),
            columns,
            block_rows,
            row_bytes,
        }
        .write(&self.context.files)
    }
}

fn read_block(segment: &Segment, block: usize, column: &Column) -> Result<ArrayRef> {
    let description = &segment.description;
    match description.find_column(column.id) {
        Some(index) => segment.column_once(block, index),
        None if usize::from(column.id.0) >= description.width => {
            let rows = description.block_rows.min(description.rows);
            Ok(column::build(
                column.ty,
                &vec![column.missing.clone(); rows],
            ))
        }
        None => Err(Error::internal(format!(
            "segment {} lacks column {}",
            segment.id, column.id
        ))),
    }
}

fn live_bytes(part: &Part) -> usize {
    part.segment().map_or(0, |segment| {
        let description = &segment.description;
        (description.row_bytes as u128 * part.live_rows() as u128 / description.rows as u128)
            as usize
    })
}

/// How much of a full segment the part's unmarked rows would take.
fn fill(part: &Part, settings: &ColumnSettings) -> f64 {
    let by_rows = part.live_rows() as f64 / settings.segment_rows as f64;
    by_rows.max(live_bytes(part) as f64 / settings.segment_bytes as f64)
}

fn due(state: &State, settings: &ColumnSettings) -> Option<Vec<usize>> {
    let segments = &state.parts[..state.tail_start()];
    let is_stale =
        |part: &Part| part.marks.settled_count() * ROWS_FOR_EACH_DELETED >= part.source.rows();
    if let Some(index) = segments.iter().position(is_stale) {
        return Some(vec![index]);
    }
    let tier =
        |part: &Part| (-fill(part, settings).log(FAN_IN as f64)).min(LOWEST_TIER.into()) as u32;
    (1..=LOWEST_TIER).rev().find_map(|wanted| {
        let members = (0..segments.len()).filter(|&index| tier(&segments[index]) == wanted);
        let members: Vec<_> = members.take(FAN_IN).collect();
        (members.len() == FAN_IN).then_some(members)
    })
}

/// The first neighbours by key, among the segments up to id `newest`, that fit one segment and gain
/// by it.
fn next_to_compact(state: &State, newest: u64, settings: &ColumnSettings) -> Option<Vec<usize>> {
    let is_old = |index: &usize| {
        state.parts[*index]
            .segment()
            .is_some_and(|segment| segment.id <= newest)
    };
    let mut indexes: Vec<_> = (0..state.parts.len()).filter(is_old).collect();
    indexes.sort_by_key(|&index| state.parts[index].source.key_bounds());
    (0..indexes.len()).find_map(|start| {
        let mut total = 0.0;
        let fitting = indexes[start..].iter().take_while(|&&index| {
            total += fill(&state.parts[index], settings);
            total <= 1.0
        });
        let group = &indexes[start..start + fitting.count().max(1)];
        (group.len() > 1 || state.parts[group[0]].marks.count() > 0).then(|| group.to_vec())
    })
}
