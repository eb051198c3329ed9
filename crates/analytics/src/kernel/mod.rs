//! Expressions compiled to loops over columns.
//!
//! Comparison, logic, CASE and exact arithmetic have kernels of their own. Every other function runs
//! through its one definition in `expr`. Kernels are as lazy as the row executor: no error comes from a
//! row that an earlier condition has ruled out.

mod arithmetic;
mod call;
mod compare;
mod compile;
mod conjunction;
mod convert;
mod float;
mod pack;
mod quotient;

use std::sync::Arc;

use albireo_types::{Error, Result};
use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::concat;

pub use compile::{Compiler, ends_statement};
pub use conjunction::{Condition, Conjunction};
pub use pack::Pack;

use crate::data::{Chunk, Column, Lane, Picks, Range, Shape, bits, gather, with_integers};
use arithmetic::Affine;
use quotient::Quotient;

type ChunkFunction<T = Column> = Arc<dyn Fn(&Chunk) -> Result<T> + Send + Sync>;
type ArrayFunction = Arc<dyn Fn(&ArrayRef) -> Result<ArrayRef> + Send + Sync>;

/// Each thread evaluates its own clone, and never on an empty chunk.
#[derive(Clone)]
pub enum Kernel {
    Input(usize),
    /// An array of one entry.
    Constant(ArrayRef),
    /// A constant whose evaluation failed, which matters only if some row needs it.
    Fail(Error),
    Affine(Box<Kernel>, Affine),
    /// Whether the stored integers lie in the range, which their layout can hold.
    Between(Box<Kernel>, Range),
    /// A function of a chunk of the arguments.
    Apply(Vec<Kernel>, ChunkFunction),
    PerEntry(Box<Kernel>, PerEntry),
    Quotient(Box<Quotient>),
    /// OR if `decisive` is true, AND if it is false.
    Logic {
        operands: Vec<Condition>,
        decisive: bool,
    },
    /// The first branch that takes each row. The last takes all that are left.
    Case(Vec<Branch>),
    /// Evaluates the body with the value as the input at `position`.
    Bind {
        position: usize,
        value: Box<Kernel>,
        body: Box<Kernel>,
    },
}

/// A kernel and the shape of its result.
#[derive(Clone)]
pub struct Compiled {
    pub kernel: Kernel,
    pub shape: Shape,
}

#[derive(Clone)]
pub struct Branch {
    /// Without one, the branch takes the rows for which its result is not null.
    condition: Option<Kernel>,
    result: Kernel,
}

impl Kernel {
    pub fn apply(
        arguments: Vec<Kernel>,
        function: impl Fn(&Chunk) -> Result<Column> + Send + Sync + 'static,
    ) -> Self {
        Self::Apply(arguments, Arc::new(function))
    }

    /// `function` must give the same result whenever it is given the same value.
    pub fn per_entry(
        self,
        function: impl Fn(&ArrayRef) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        let per_entry = PerEntry {
            function: Arc::new(function),
            reuse: Reuse::default(),
            results: None,
        };
        Self::PerEntry(Box::new(self), per_entry)
    }

    pub fn evaluate(&mut self, chunk: &Chunk) -> Result<Column> {
        match self {
            Self::Input(position) => Ok(chunk.columns[*position].clone()),
            Self::Constant(entry) => Ok(Column::repeated(entry.clone(), chunk.rows)),
            Self::Fail(error) => Err(error.clone()),
            Self::Affine(input, affine) => Ok(affine.apply(&input.evaluate(chunk)?)),
            Self::Between(input, range) => Ok(between(&input.evaluate(chunk)?, *range)),
            Self::Apply(arguments, function) => function(&Self::evaluate_all(arguments, chunk)?),
            Self::PerEntry(input, per_entry) => per_entry.apply(input.evaluate(chunk)?),
            Self::Quotient(quotient) => {
                let operands = quotient
                    .operands
                    .iter_mut()
                    .map(|operand| operand.kernel.evaluate(chunk));
                quotient
                    .exact
                    .evaluate(&Chunk::new(operands.collect::<Result<_>>()?, chunk.rows))
            }
            Self::Logic { operands, decisive } => logic(operands, *decisive, chunk),
            Self::Case(branches) => case(branches, chunk),
            Self::Bind {
                position,
                value,
                body,
            } => {
                let mut extended = chunk.clone();
                extended.columns.insert(*position, value.evaluate(chunk)?);
                body.evaluate(&extended)
            }
        }
    }

    pub fn evaluate_all(kernels: &mut [Kernel], chunk: &Chunk) -> Result<Chunk> {
        let columns = kernels.iter_mut().map(|kernel| kernel.evaluate(chunk));
        Ok(Chunk::new(columns.collect::<Result<_>>()?, chunk.rows))
    }
}

impl Compiled {
    pub fn new(kernel: Kernel, shape: Shape) -> Self {
        Self { kernel, shape }
    }

    pub fn input(position: usize, shape: Shape) -> Self {
        Self::new(Kernel::Input(position), shape)
    }
}

/// Counts the rows that have picked from one array, to tell when work on all its entries has paid off.
#[derive(Clone, Default)]
pub struct Reuse {
    entries: Option<ArrayRef>,
    rows: usize,
}

impl Reuse {
    /// Counts the column's rows. False if it has other entries than the column before.
    pub fn count(&mut self, column: &Column) -> bool {
        let same = self
            .entries
            .as_ref()
            .is_some_and(|known| Arc::ptr_eq(known, &column.entries));
        if !same {
            self.entries = Some(column.entries.clone());
            self.rows = 0;
        }
        self.rows += column.len();
        same
    }

    pub fn rows(&self) -> usize {
        self.rows
    }
}

/// A function of one column that runs on the entries, once those are fewer than the rows.
#[derive(Clone)]
pub struct PerEntry {
    function: ArrayFunction,
    reuse: Reuse,
    results: Option<Result<ArrayRef>>,
}

impl PerEntry {
    fn apply(&mut self, column: Column) -> Result<Column> {
        if let Some(picks) = &column.picks {
            if !self.reuse.count(&column) {
                self.results = None;
            }
            if self.reuse.rows() > column.entries.len() {
                // The entry that fails may be one that no row picks, so its error does not count.
                let results = self
                    .results
                    .get_or_insert_with(|| (self.function)(&column.entries));
                if let Ok(results) = results {
                    return Ok(Column::picked(results.clone(), picks.clone()));
                }
            }
        }
        Ok((self.function)(&column.flat()?)?.into())
    }
}

pub fn booleans(values: BooleanBuffer, nulls: Option<NullBuffer>) -> Column {
    Column::from(Arc::new(BooleanArray::new(values, nulls)) as ArrayRef)
}

fn between(column: &Column, range: Range) -> Column {
    fn test<T: Lane>(values: &[T], picks: Option<&Picks>, range: Range) -> BooleanBuffer {
        let (low, high) = (T::wrap(range.low), T::wrap(range.high));
        bits::test_picked(values, picks, |value| (value >= low) & (value <= high))
    }
    let mask = with_integers!(column.entries, values => test(values, column.picks.as_ref(), range));
    booleans(mask, column.nulls())
}

fn logic(operands: &mut [Condition], decisive: bool, chunk: &Chunk) -> Result<Column> {
    let mut decided = BooleanBuffer::new_unset(chunk.rows);
    let mut unknown: Option<BooleanBuffer> = None;
    for operand in operands {
        let open_rows = chunk.rows - decided.count_set_bits();
        if open_rows == 0 {
            break;
        }
        let open =
            (!operand.may_run_on_all(open_rows, chunk.rows)).then(|| bits::positions(&!&decided));
        let result = match &open {
            Some(open) => operand.kernel.evaluate(&chunk.select(open))?,
            None => operand.kernel.evaluate(chunk)?,
        };
        let spread = |mask: BooleanBuffer| match &open {
            Some(open) => bits::scatter(&mask, open, chunk.rows),
            None => mask,
        };
        decided = &decided | &spread(result.rows_that_are(decisive));
        if let Some(nulls) = result.nulls() {
            let nulls = spread(!nulls.inner());
            unknown = Some(unknown.map_or(nulls.clone(), |unknown| &unknown | &nulls));
        }
    }
    let nulls = unknown.map(|unknown| NullBuffer::new(&decided | &!&unknown));
    Ok(booleans(if decisive { decided } else { !&decided }, nulls))
}

fn case(branches: &mut [Branch], chunk: &Chunk) -> Result<Column> {
    let mut parts: Vec<ArrayRef> = Vec::new();
    let mut entries = 0;
    let mut picks = vec![0u32; chunk.rows];
    let mut open = chunk.clone();
    let mut open_rows: Picks = (0..chunk.rows as u32).collect();
    let count = branches.len();
    for (position, branch) in branches.iter_mut().enumerate() {
        let (taken, result) = match &mut branch.condition {
            Some(condition) => (condition.evaluate(&open)?.rows_that_are(true), None),
            None => {
                let result = branch.result.evaluate(&open)?;
                let nulls = result.nulls().filter(|_| position + 1 < count);
                let taken = nulls.map_or(BooleanBuffer::new_set(open.rows), NullBuffer::into_inner);
                (taken, Some(result))
            }
        };
        let rows = bits::positions(&taken);
        if rows.is_empty() {
            continue;
        }
        let result = match result {
            Some(result) => result.select(&rows),
            None => branch.result.evaluate(&open.select(&rows))?,
        };
        if rows.len() == chunk.rows {
            return Ok(result);
        }
        let step = u32::from(result.entries.len() > 1);
        for (index, &row) in rows.iter().enumerate() {
            picks[open_rows[row as usize] as usize] = entries + index as u32 * step;
        }
        let part = if step == 0 {
            result.entries
        } else {
            result.flat()?
        };
        entries += part.len() as u32;
        parts.push(part);
        if rows.len() == open.rows {
            break;
        }
        let rest = bits::positions(&!&taken);
        open = open.select(&rest);
        open_rows = gather(&open_rows, &rest);
    }
    let parts: Vec<&dyn Array> = parts.iter().map(|part| part.as_ref()).collect();
    Ok(Column::picked(concat(&parts)?, picks.into()))
}
