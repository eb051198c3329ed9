//! The hash join, of every kind. The right side is stored, and each stream of the left side probes it.
//!
//! The table knows only 64-bit keys. Keys that cannot be packed into one become a hash, and its equality one
//! more of the join's conditions. A join with no key has the same one for every row.

mod table;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use albireo_sql::plan::JoinKind;
use albireo_types::column::Layout;
use albireo_types::{Error, MemoryBudget, Reservation, Result, SqlState};
use arrow::array::{BooleanBufferBuilder, new_null_array};
use arrow::buffer::BooleanBuffer;
use futures::TryStreamExt;

use super::scan::KeySlot;
use super::{ChunkStream, Producer, after, produce};
use crate::data::{Chunk, Column, Lane, Picks, Shape, bits};
use crate::kernel::{Conjunction, Kernel, booleans};
use crate::key_set::KeySet;
use crate::runtime::in_parallel;
use table::{JoinTable, Pairs, Probe, Wanted};

/// The result has the columns of the sides that the kind offers, the left first, and then any mark.
pub struct JoinSpec {
    pub kind: JoinKind,
    pub left_shapes: Vec<Shape>,
    pub right_shapes: Vec<Shape>,
    pub left_key: Kernel,
    pub right_key: Kernel,
    /// Over the columns of both sides.
    pub conditions: Conjunction,
    /// Integer keys of the right side that scans are waiting for. `None` is `right_key` itself.
    pub published: Vec<(Option<Kernel>, KeySlot)>,
    pub memory: MemoryBudget,
}

/// Whether left rows with no match are part of the result.
pub fn keeps_unmatched_left(kind: JoinKind) -> bool {
    matches!(
        kind,
        JoinKind::Left | JoinKind::Full | JoinKind::Anti | JoinKind::Mark(_)
    )
}

fn marks_right(kind: JoinKind) -> bool {
    matches!(
        kind,
        JoinKind::Right | JoinKind::Full | JoinKind::RightSemi | JoinKind::RightAnti
    )
}

fn pads_left_rows(kind: JoinKind) -> bool {
    matches!(kind, JoinKind::Left | JoinKind::Full)
}

fn only_tests_left(kind: JoinKind) -> bool {
    matches!(kind, JoinKind::Semi | JoinKind::Anti | JoinKind::Mark(_))
}

pub fn join(spec: JoinSpec, left: Vec<ChunkStream>, right: Vec<ChunkStream>) -> Vec<ChunkStream> {
    let stored = Stored::build(spec, right, left.len());
    let open = |input| move |stored| produce(Prober::new(stored, input));
    after(stored, left.into_iter().map(open))
}

struct Stored {
    spec: JoinSpec,
    /// If left rows are padded, these have one more row, which is null.
    columns: Vec<Column>,
    rows: usize,
    table: JoinTable,
    matched: Vec<AtomicBool>,
    /// The last prober to finish gives the rows that depend on `matched`.
    probers: AtomicUsize,
    _memory: Reservation,
}

impl Stored {
    async fn build(spec: JoinSpec, streams: Vec<ChunkStream>, probers: usize) -> Result<Self> {
        let width = spec.right_shapes.len();
        let extra_keys = spec.published.iter().filter_map(|(key, _)| key.clone());
        let keys: Vec<Kernel> = std::iter::once(spec.right_key.clone())
            .chain(extra_keys)
            .collect();
        let collect = |chunks| collect_with_keys(chunks, keys.clone(), spec.memory.reservation());
        let parts = in_parallel(streams.into_iter().map(collect).collect()).await?;
        let chunks = || parts.iter().flat_map(|(chunks, _)| chunks);
        let rows: usize = chunks().map(|chunk| chunk.rows).sum();
        if rows >= u32::MAX as usize {
            let message = "a join cannot store more than 4294967294 rows";
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let mut memory = spec.memory.reservation();
        let bytes: usize = parts.iter().map(|(_, memory)| memory.bytes()).sum();
        memory.grow(bytes + rows * JoinTable::MOST_BYTES_PER_ROW)?;

        let whole = |position: usize, layout: Layout, padded: bool| {
            let padding = padded.then(|| Column::from(new_null_array(&layout.data_type(), 1)));
            Column::chain(
                chunks()
                    .map(|chunk| &chunk.columns[position])
                    .chain(&padding),
                &layout.data_type(),
            )
        };
        let shapes = spec.right_shapes.iter().enumerate();
        let columns = shapes
            .map(|(position, shape)| whole(position, shape.layout, pads_left_rows(spec.kind)));
        let columns = columns.collect::<Result<_>>()?;
        let table = JoinTable::new(&whole(width, Layout::Int64, false)?);
        let mut position = width;
        for (key, slot) in &spec.published {
            let key_set = match key {
                Some(_) => {
                    position += 1;
                    let keys = whole(position, Layout::Int64, false)?;
                    Arc::new(KeySet::new(&keys.without_nulls().integers::<i64>()))
                }
                None => table.key_set.clone(),
            };
            slot.get_or_init(|| key_set);
        }
        let marks = if marks_right(spec.kind) { rows } else { 0 };
        memory.resize(bytes + table.bytes() + marks)?;
        Ok(Self {
            spec,
            columns,
            rows,
            table,
            matched: (0..marks).map(|_| AtomicBool::new(false)).collect(),
            probers: AtomicUsize::new(probers),
            _memory: memory,
        })
    }

    fn pick(&self, rows: Picks) -> impl Iterator<Item = Column> {
        self.columns.iter().map(move |column| column.select(&rows))
    }

    /// False if the row was marked already. Reading first keeps the cache line shared.
    fn mark(&self, row: u32) -> bool {
        let matched = &self.matched[row as usize];
        let fresh = !matched.load(Ordering::Relaxed);
        if fresh {
            matched.store(true, Ordering::Relaxed);
        }
        fresh
    }

    /// The right rows that the result takes once all the left rows have been seen.
    fn leftovers(&self) -> Chunk {
        let kind = self.spec.kind;
        let wanted = |row: &u32| {
            self.matched[*row as usize].load(Ordering::Relaxed) == (kind == JoinKind::RightSemi)
        };
        let rows: Picks = (0..self.matched.len() as u32).filter(wanted).collect();
        let mut columns = Vec::new();
        if matches!(kind, JoinKind::Right | JoinKind::Full) {
            let null = |shape: &Shape| new_null_array(&shape.layout.data_type(), 1);
            let zeros: Picks = vec![0; rows.len()].into();
            columns.extend(
                self.spec
                    .left_shapes
                    .iter()
                    .map(|shape| Column::picked(null(shape), zeros.clone())),
            );
        }
        columns.extend(self.pick(rows.clone()));
        Chunk::new(columns, rows.len())
    }
}

async fn collect_with_keys(
    mut input: ChunkStream,
    mut keys: Vec<Kernel>,
    mut memory: Reservation,
) -> Result<(Vec<Chunk>, Reservation)> {
    let mut chunks = Vec::new();
    while let Some(mut chunk) = input.try_next().await? {
        for key in Kernel::evaluate_all(&mut keys, &chunk)?.columns {
            chunk.columns.push(
                i64::array(key.map_integers(|key: i64| key), key.nulls(), Layout::Int64).into(),
            );
        }
        for column in chunk
            .columns
            .iter_mut()
            .filter(|column| !column.is_small_dictionary())
        {
            *column = column.compact()?.into();
        }
        memory.grow(chunk.bytes())?;
        chunks.push(chunk);
    }
    Ok((chunks, memory))
}

struct Prober {
    stored: Arc<Stored>,
    key: Kernel,
    conditions: Conjunction,
    /// `None` once it has ended.
    input: Option<ChunkStream>,
    current: Option<Probing>,
    leftovers: Option<Box<dyn Iterator<Item = Chunk> + Send>>,
}

struct Probing {
    chunk: Chunk,
    probe: Probe,
    /// Which rows have had a match, if the kind cares.
    matched: Option<BooleanBufferBuilder>,
}

impl Prober {
    fn new(stored: Arc<Stored>, input: ChunkStream) -> Self {
        let is_needed = stored.rows > 0 || keeps_unmatched_left(stored.spec.kind);
        Self {
            key: stored.spec.left_key.clone(),
            conditions: stored.spec.conditions.clone(),
            input: is_needed.then_some(input),
            current: None,
            leftovers: None,
            stored,
        }
    }

    /// Gives a result at once where no pairs are needed for it.
    fn start(&mut self, chunk: Chunk) -> Result<Chunk> {
        let Stored { spec, table, .. } = &*self.stored;
        let keys = self.key.evaluate(&chunk)?;
        let keys_decide = self.conditions.is_empty();
        if keys_decide && only_tests_left(spec.kind) && table.key_set.is_exact() {
            return Ok(self.settle(chunk, table.candidates(&keys)));
        }
        let probe = table.start_probe(&keys);
        if keys_decide && matches!(spec.kind, JoinKind::RightSemi | JoinKind::RightAnti) {
            table.mark_matches(&probe, |row| self.stored.mark(row));
            return Ok(Chunk::empty());
        }
        let matched = (only_tests_left(spec.kind) || pads_left_rows(spec.kind)).then(|| {
            let mut matched = BooleanBufferBuilder::new(chunk.rows);
            matched.append_n(chunk.rows, false);
            matched
        });
        self.advance(Probing {
            chunk,
            probe,
            matched,
        })
    }

    fn advance(&mut self, mut probing: Probing) -> Result<Chunk> {
        let kind = self.stored.spec.kind;
        if probing.probe.is_done() {
            let settled = probing
                .matched
                .map(|mut matched| self.settle(probing.chunk, matched.finish()));
            return Ok(settled.unwrap_or_else(Chunk::empty));
        }
        let wanted = match (only_tests_left(kind), self.conditions.is_empty()) {
            (false, _) => Wanted::All,
            (true, true) => Wanted::First,
            (true, false) => Wanted::FirstToPass,
        };
        let pairs = self.stored.table.next_pairs(&mut probing.probe, wanted);
        let (joined, probe_rows, build_rows) = self.test(&probing.chunk, pairs)?;
        if marks_right(kind) {
            build_rows.iter().for_each(|&row| _ = self.stored.mark(row));
        }
        if let Some(matched) = &mut probing.matched {
            probe_rows
                .iter()
                .for_each(|&row| matched.set_bit(row as usize, true));
            if only_tests_left(kind) {
                probing.probe.skip_if(|row| matched.get_bit(row as usize));
            }
        }
        self.current = Some(probing);
        let gives_pairs = matches!(
            kind,
            JoinKind::Inner | JoinKind::Left | JoinKind::Right | JoinKind::Full
        );
        Ok(if gives_pairs { joined } else { Chunk::empty() })
    }

    /// The pairs that meet the conditions: their columns, and their rows on each side.
    fn test(&mut self, chunk: &Chunk, pairs: Pairs) -> Result<(Chunk, Picks, Picks)> {
        let mut rows = pairs.probe.iter().enumerate();
        let one_each =
            pairs.probe.len() == chunk.rows && rows.all(|(index, &row)| index as u32 == row);
        let (probe_rows, build_rows) = (Picks::from(pairs.probe), Picks::from(pairs.build));
        let mut joined = if one_each {
            chunk.clone()
        } else {
            chunk.select(&probe_rows)
        };
        joined.columns.extend(self.stored.pick(build_rows.clone()));
        if self.conditions.is_empty() {
            return Ok((joined, probe_rows, build_rows));
        }
        // The row numbers ride through the filter as the picks of two columns that nothing reads.
        let no_entries = new_null_array(&Layout::Bool.data_type(), 0);
        joined
            .columns
            .extend([probe_rows, build_rows].map(|rows| Column::picked(no_entries.clone(), rows)));
        let mut joined = self.conditions.filter(joined, None)?;
        let mut pop_rows = || {
            joined
                .columns
                .pop()
                .and_then(|column| column.picks)
                .unwrap_or_default()
        };
        let (build_rows, probe_rows) = (pop_rows(), pop_rows());
        Ok((joined, probe_rows, build_rows))
    }

    /// What the result takes from a left chunk once it is known which rows have a match.
    fn settle(&self, mut chunk: Chunk, matched: BooleanBuffer) -> Chunk {
        match self.stored.spec.kind {
            JoinKind::Semi => chunk.filter(&matched),
            JoinKind::Anti => chunk.filter(&!&matched),
            JoinKind::Mark(_) => {
                chunk.columns.push(booleans(matched, None));
                chunk
            }
            _ => {
                let mut padded = chunk.select(&bits::positions(&!&matched));
                let null_rows = vec![self.stored.rows as u32; padded.rows];
                padded.columns.extend(self.stored.pick(null_rows.into()));
                padded
            }
        }
    }
}

impl Producer for Prober {
    async fn produce(&mut self) -> Result<Option<Chunk>> {
        if let Some(probing) = self.current.take() {
            return self.advance(probing).map(Some);
        }
        if let Some(input) = &mut self.input {
            if let Some(chunk) = input.try_next().await? {
                return self.start(chunk).map(Some);
            }
            self.input = None;
            if self.stored.probers.fetch_sub(1, Ordering::AcqRel) == 1 {
                self.leftovers = Some(Box::new(self.stored.leftovers().into_pieces()));
            }
        }
        Ok(self.leftovers.as_mut().and_then(Iterator::next))
    }
}
