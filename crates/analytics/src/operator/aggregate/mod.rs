//! The hash aggregate. Each stream fills its own table, and the tables are then merged in pairs.

pub mod exact;
pub mod first;
mod groups;
mod interner;
pub mod percentile;
mod sorted;
pub mod states;

use std::sync::Arc;

use albireo_types::column::Layout;
use albireo_types::{MemoryBudget, Reservation, Result, Type};
use arrow::array::new_null_array;
use arrow::buffer::BooleanBuffer;
use futures::TryStreamExt;

pub use groups::Groups;
pub use sorted::aggregate_sorted;

use super::{ChunkStream, share_out};
use crate::data::{Chunk, Column, Lane, Picks, Range, Shape, bits, gather};
use crate::kernel::Kernel;
use crate::runtime::in_parallel;
use states::{NewStates, States};

/// The result has the keys, then the measures, and then the number of the grouping set if `numbered`.
pub struct AggregateSpec {
    pub kernels: Kernels,
    pub key_shapes: Vec<Shape>,
    /// Positions among the keys.
    pub sets: Vec<Vec<usize>>,
    pub numbered: bool,
    /// Whether the states of any two groups can be merged.
    pub can_merge: bool,
    /// An estimate for the input.
    pub rows: f64,
    pub memory: MemoryBudget,
}

/// What each stream has its own copy of.
#[derive(Clone)]
pub struct Kernels {
    pub input_width: usize,
    /// Each is appended to the input's columns before the others run.
    pub shared: Vec<Kernel>,
    pub keys: Vec<Kernel>,
    pub splits: Vec<Split>,
    pub measures: Vec<Measure>,
}

/// Some of the input's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Subset {
    All,
    /// Those for which the condition of a split, given by its position, is true.
    Meeting(usize),
    Failing(usize),
}

#[derive(Clone)]
pub struct Split {
    /// It comes from an earlier split.
    pub of: Subset,
    pub condition: Kernel,
}

#[derive(Clone)]
pub struct Measure {
    pub subset: Subset,
    pub arguments: Vec<Kernel>,
    /// Whether the states must not see the rows whose first argument is null.
    pub skips_nulls: bool,
    pub states: NewStates,
    pub shape: Shape,
}

pub fn aggregate(
    spec: AggregateSpec,
    inputs: Vec<ChunkStream>,
    outputs: usize,
) -> Vec<ChunkStream> {
    let spec = Arc::new(spec);
    let work = async move {
        let fill = |input| Partial::new(spec.clone()).fill(input);
        let mut partials = in_parallel(inputs.into_iter().map(fill).collect()).await?;
        while partials.len() > 1 {
            let others = partials.split_off(partials.len().div_ceil(2));
            let mut others = others.into_iter();
            let merge = |partial: Partial| {
                let other = others.next();
                async move { other.into_iter().try_fold(partial, Partial::merge) }
            };
            partials = in_parallel(partials.into_iter().map(merge).collect()).await?;
        }
        partials
            .pop()
            .unwrap_or_else(|| Partial::new(spec))
            .finish()
    };
    share_out(work, outputs)
}

/// The groups of one stream.
struct Partial {
    spec: Arc<AggregateSpec>,
    /// One for each grouping set, or else one by all the keys from which the sets are made at the end.
    tables: Vec<Table>,
    memory: Reservation,
}

struct Table {
    /// Positions among the keys.
    keys: Vec<usize>,
    groups: Groups,
    states: Vec<Box<dyn States>>,
}

/// A subset of one chunk: its rows, and their positions in the chunk unless it has them all.
#[derive(Clone)]
struct Rows {
    chunk: Chunk,
    positions: Option<Picks>,
}

impl Rows {
    fn select(&self, rows: Picks) -> Self {
        if rows.len() == self.chunk.rows {
            return self.clone();
        }
        Self {
            chunk: self.chunk.select(&rows),
            positions: Some(
                self.positions
                    .as_ref()
                    .map_or(rows.clone(), |positions| gather(positions, &rows)),
            ),
        }
    }
}

impl Table {
    fn new(spec: &AggregateSpec, keys: &[usize]) -> Self {
        Self {
            keys: keys.to_vec(),
            groups: Groups::new(&spec.shapes_of(keys), spec.rows),
            states: spec
                .kernels
                .measures
                .iter()
                .map(|measure| (measure.states)())
                .collect(),
        }
    }

    /// `positions` are those of this table's keys among the other's.
    fn absorb(&mut self, other: &Self, positions: &[usize]) -> Result<()> {
        let groups = self.groups.absorb(&other.groups, positions)?;
        for (states, other) in self.states.iter_mut().zip(&other.states) {
            states.merge(&**other, &groups, self.groups.count())?;
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.groups.bytes()
            + self
                .states
                .iter()
                .map(|states| states.bytes())
                .sum::<usize>()
    }
}

impl Partial {
    fn new(spec: Arc<AggregateSpec>) -> Self {
        let tables = match spec.rolls_up() {
            true => vec![Table::new(&spec, &Vec::from_iter(0..spec.key_shapes.len()))],
            false => spec.sets.iter().map(|set| Table::new(&spec, set)).collect(),
        };
        Self {
            tables,
            memory: spec.memory.reservation(),
            spec,
        }
    }

    async fn fill(mut self, mut input: ChunkStream) -> Result<Self> {
        let mut kernels = self.spec.kernels.clone();
        while let Some(chunk) = input.try_next().await? {
            self.add(chunk, &mut kernels)?;
        }
        Ok(self)
    }

    fn add(&mut self, mut chunk: Chunk, kernels: &mut Kernels) -> Result<()> {
        // A sort may have left its keys after the columns that the kernels know.
        chunk.columns.truncate(kernels.input_width);
        for kernel in &mut kernels.shared {
            let values = kernel.evaluate(&chunk)?.flat()?;
            chunk.columns.push(values.into());
        }
        let groups = self.assign(&Kernel::evaluate_all(&mut kernels.keys, &chunk)?)?;
        let mut subsets = Subsets::split(chunk, &mut kernels.splits)?;
        for (position, measure) in kernels.measures.iter_mut().enumerate() {
            self.update(position, measure, subsets.get(measure.subset), &groups)?;
        }
        self.charge()
    }

    /// For each table, the group of each row.
    fn assign(&mut self, keys: &Chunk) -> Result<Vec<Vec<u32>>> {
        self.tables
            .iter_mut()
            .map(|table| table.groups.assign(&keys.with_columns(&table.keys)))
            .collect()
    }

    fn update(
        &mut self,
        position: usize,
        measure: &mut Measure,
        rows: &Rows,
        groups: &[Vec<u32>],
    ) -> Result<()> {
        if rows.chunk.rows == 0 {
            return Ok(());
        }
        let mut arguments = Rows {
            chunk: Kernel::evaluate_all(&mut measure.arguments, &rows.chunk)?,
            positions: rows.positions.clone(),
        };
        if measure.skips_nulls
            && let Some(nulls) = arguments.chunk.columns.first().and_then(Column::nulls)
        {
            arguments = arguments.select(bits::positions(nulls.inner()));
        }
        for (table, groups) in self.tables.iter_mut().zip(groups) {
            let selected = arguments
                .positions
                .as_ref()
                .map(|positions| gather(groups, positions));
            let groups = selected.as_deref().unwrap_or(groups);
            table.states[position].update(groups, table.groups.count(), &arguments.chunk)?;
        }
        Ok(())
    }

    fn charge(&mut self) -> Result<()> {
        self.memory
            .resize(self.tables.iter().map(Table::bytes).sum())
    }

    fn merge(mut self, mut other: Self) -> Result<Self> {
        if self.memory.bytes() < other.memory.bytes() {
            std::mem::swap(&mut self, &mut other);
        }
        for (table, other) in self.tables.iter_mut().zip(&other.tables) {
            table.absorb(other, &Vec::from_iter(0..other.keys.len()))?;
        }
        drop(other);
        self.charge()?;
        Ok(self)
    }

    fn roll_up(&mut self) -> Result<()> {
        for set in &self.spec.sets {
            let mut table = Table::new(&self.spec, set);
            table.absorb(&self.tables[0], set)?;
            self.memory.grow(table.bytes())?;
            self.tables.push(table);
        }
        self.tables.remove(0);
        Ok(())
    }

    fn finish(mut self) -> Result<(Chunk, Reservation)> {
        if self.spec.rolls_up() {
            self.roll_up()?;
        }
        let spec = &self.spec;
        let mut results = Vec::new();
        for (number, (table, set)) in self.tables.into_iter().zip(&spec.sets).enumerate() {
            let count = table.groups.count();
            let keys = Chunk::concatenate(&table.groups.into_keys(), &spec.shapes_of(set))?;
            let key = |(key, shape): (usize, &Shape)| match set
                .iter()
                .position(|&member| member == key)
            {
                Some(position) => keys.columns[position].clone(),
                None => new_null_array(&shape.layout.data_type(), count).into(),
            };
            let mut columns: Vec<Column> = spec.key_shapes.iter().enumerate().map(key).collect();
            for states in table.states {
                columns.push(states.finish(count)?.into());
            }
            if spec.numbered {
                columns.push(i64::array(vec![number as i64; count], None, Layout::Int64).into());
            }
            results.push(Chunk::new(columns, count));
        }
        let result = Chunk::concatenate(&results, &spec.output_shapes())?;
        self.memory.resize(result.bytes())?;
        Ok((result, self.memory))
    }
}

impl AggregateSpec {
    /// Whether one set has all the keys, so that the others can be made from its groups.
    fn rolls_up(&self) -> bool {
        let is_finest = |set: &Vec<usize>| (0..self.key_shapes.len()).all(|key| set.contains(&key));
        self.can_merge && self.sets.len() > 1 && self.sets.iter().any(is_finest)
    }

    fn shapes_of(&self, set: &[usize]) -> Vec<Shape> {
        set.iter().map(|&key| self.key_shapes[key]).collect()
    }

    pub fn output_shapes(&self) -> Vec<Shape> {
        let key = |(key, shape): (usize, &Shape)| {
            shape.with_nulls(shape.nullable || !self.sets.iter().all(|set| set.contains(&key)))
        };
        let numbers = Range::new(0, self.sets.len() as i128);
        let number = self
            .numbered
            .then(|| Shape::integer(Type::INT4, numbers).with_nulls(false));
        let keys = self.key_shapes.iter().enumerate().map(key);
        keys.chain(self.kernels.measures.iter().map(|measure| measure.shape))
            .chain(number)
            .collect()
    }
}

/// The subsets of one chunk, each picked out when it is first needed.
struct Subsets {
    all: Rows,
    splits: Vec<Outcome>,
}

struct Outcome {
    of: Rows,
    mask: BooleanBuffer,
    /// The rows that fail, and those that meet it.
    sides: [Option<Rows>; 2],
}

impl Subsets {
    fn split(chunk: Chunk, splits: &mut [Split]) -> Result<Self> {
        let mut subsets = Self {
            all: Rows {
                chunk,
                positions: None,
            },
            splits: Vec::new(),
        };
        for split in splits {
            let of = subsets.get(split.of).clone();
            let mask = match of.chunk.rows {
                0 => BooleanBuffer::new_unset(0),
                _ => split.condition.evaluate(&of.chunk)?.rows_that_are(true),
            };
            subsets.splits.push(Outcome {
                of,
                mask,
                sides: [None, None],
            });
        }
        Ok(subsets)
    }

    fn get(&mut self, subset: Subset) -> &Rows {
        let (split, meeting) = match subset {
            Subset::All => return &self.all,
            Subset::Meeting(split) => (split, true),
            Subset::Failing(split) => (split, false),
        };
        let Outcome { of, mask, sides } = &mut self.splits[split];
        sides[usize::from(meeting)].get_or_insert_with(|| {
            of.select(if meeting {
                bits::positions(mask)
            } else {
                bits::positions(&!&*mask)
            })
        })
    }
}
