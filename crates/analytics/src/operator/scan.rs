//! Reads the column copy. Threads take morsels from one queue, and filter them a chunk at a time.

use std::ops::Bound;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use albireo_columnar::{Morsel, Predicate, Scan, Test};
use albireo_types::Result;
use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::UInt16Type;

use super::{ChunkStream, Producer, produce};
use crate::data::{CHUNK_ROWS, Chunk, Column, Range, Shape};
use crate::kernel::{Conjunction, Kernel, booleans};
use crate::key_set::KeySet;

/// Where a join leaves the keys of its build side, before it first polls its other side.
pub type KeySlot = Arc<OnceLock<Arc<KeySet>>>;

pub struct ScanSpec {
    pub scan: Scan,
    pub shapes: Vec<Shape>,
    pub predicates: Vec<Predicate>,
    pub filter: Conjunction,
    /// Columns whose rows matter only if they are among a join's keys.
    pub join_keys: Vec<(usize, KeySlot)>,
}

struct Queue {
    morsels: Vec<Morsel>,
    next: AtomicUsize,
    shapes: Vec<Shape>,
}

struct Scanner {
    queue: Arc<Queue>,
    filter: Conjunction,
    /// Emptied into `filter` and `key_ranges` at the start.
    join_keys: Vec<(usize, KeySlot)>,
    key_ranges: Vec<Predicate>,
    /// The morsel being read, its columns, and the next row.
    current: Option<(Morsel, Vec<StoredColumn>, usize)>,
}

pub fn scan(spec: ScanSpec, threads: usize) -> Vec<ChunkStream> {
    let queue = Arc::new(Queue {
        morsels: spec.scan.morsels(&spec.predicates),
        next: AtomicUsize::new(0),
        shapes: spec.shapes,
    });
    let rows: usize = queue.morsels.iter().map(Morsel::rows).sum();
    let count = threads
        .min(queue.morsels.len())
        .min(rows / CHUNK_ROWS)
        .max(1);
    let scanner = |_| {
        produce(Scanner {
            queue: queue.clone(),
            filter: spec.filter.clone(),
            join_keys: spec.join_keys.clone(),
            key_ranges: Vec::new(),
            current: None,
        })
    };
    (0..count).map(scanner).collect()
}

/// The predicate that a column lies in a range of its stored integers.
pub fn range_predicate(column: usize, shape: Shape, range: Range) -> Predicate {
    let domain = shape.range.unwrap_or(range);
    let (low, high) = (range.low.max(domain.low), range.high.min(domain.high));
    let test = match low <= high {
        true => Test::Range(
            Bound::Included(shape.load(low)),
            Bound::Included(shape.load(high)),
        ),
        false => Test::In(Vec::new()),
    };
    Predicate { column, test }
}

impl Scanner {
    fn adopt_join_keys(&mut self) {
        for (column, slot) in self.join_keys.drain(..) {
            let Some(keys) = slot.get().cloned() else {
                continue;
            };
            self.key_ranges.push(range_predicate(
                column,
                self.queue.shapes[column],
                keys.range(),
            ));
            self.filter.push_hint(Kernel::apply(
                Vec::from([Kernel::Input(column)]),
                move |arguments| {
                    let column = &arguments.columns[0];
                    Ok(booleans(keys.test(column), column.nulls()))
                },
            ));
        }
    }

    fn next_morsel(&self) -> Option<&Morsel> {
        let queue = &self.queue;
        std::iter::from_fn(|| {
            queue
                .morsels
                .get(queue.next.fetch_add(1, Ordering::Relaxed))
        })
        .find(|morsel| self.key_ranges.iter().all(|range| morsel.may_match(range)))
    }
}

impl Producer for Scanner {
    async fn produce(&mut self) -> Result<Option<Chunk>> {
        self.adopt_join_keys();
        let (morsel, columns, start) = match self.current.take() {
            Some(current) => current,
            None => {
                let Some(morsel) = self.next_morsel() else {
                    return Ok(None);
                };
                let columns = (0..self.queue.shapes.len())
                    .map(|column| StoredColumn::new(morsel.column(column)?));
                (morsel.clone(), columns.collect::<Result<_>>()?, 0)
            }
        };
        let rows = CHUNK_ROWS.min(morsel.rows() - start);
        let chunk = Chunk::new(
            columns
                .iter()
                .map(|column| column.slice(start, rows))
                .collect(),
            rows,
        );
        let live = morsel.live().map(|live| live.slice(start, rows));
        if start + rows < morsel.rows() {
            self.current = Some((morsel, columns, start + rows));
        }
        self.filter.filter(chunk, live).map(Some)
    }
}

struct StoredColumn {
    array: ArrayRef,
    /// Of a dictionary. If some rows are null, so is the last entry.
    entries: Option<ArrayRef>,
}

impl StoredColumn {
    fn new(array: ArrayRef) -> Result<Self> {
        let entries = match array
            .as_dictionary_opt::<UInt16Type>()
            .map(|dictionary| dictionary.values())
        {
            Some(entries) if array.null_count() > 0 => {
                Some(concat(&[entries, &new_null_array(entries.data_type(), 1)])?)
            }
            entries => entries.cloned(),
        };
        Ok(Self { array, entries })
    }

    fn slice(&self, start: usize, rows: usize) -> Column {
        let Some(entries) = &self.entries else {
            return self.array.slice(start, rows).into();
        };
        let codes = self.array.as_dictionary::<UInt16Type>().keys();
        let mut picks: Vec<u32> = codes.values()[start..start + rows]
            .iter()
            .map(|&code| code.into())
            .collect();
        if let Some(nulls) = codes.nulls().filter(|nulls| nulls.null_count() > 0) {
            for row in (!&nulls.inner().slice(start, rows)).set_indices() {
                picks[row] = entries.len() as u32 - 1;
            }
        }
        Column::picked(entries.clone(), picks.into())
    }
}
