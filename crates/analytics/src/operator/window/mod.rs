//! Window functions, over a stream that is sorted by partition and order.

mod native;

use std::ops::Range;
use std::sync::Arc;

use albireo_expr::window::{self, Partition};
use albireo_expr::{SortKey, WindowCall};
use albireo_types::{MemoryBudget, Reservation, Result, Value};
use arrow::buffer::BooleanBuffer;
use futures::TryStreamExt;

pub use native::Native;

use super::{ChunkStream, Producer, produce};
use crate::data::{Chunk, Column, Shape};
use crate::environment::RunEnvironment;
use crate::kernel::{Compiled, booleans};
use native::Block;

/// The result has the input's columns, and then one for each call.
#[derive(Clone)]
pub struct WindowSpec {
    pub shapes: Vec<Shape>,
    /// Input columns that are equal in Arrow where the partition keys are.
    pub partition_columns: Vec<usize>,
    /// The same for the order keys.
    pub order_columns: Vec<usize>,
    pub order_by: Vec<SortKey>,
    pub order_keys: Vec<Compiled>,
    pub calls: Vec<Call>,
    pub environment: Arc<RunEnvironment>,
    pub memory: MemoryBudget,
}

#[derive(Clone)]
pub struct Call {
    pub call: WindowCall,
    pub arguments: Vec<Compiled>,
    pub filter: Option<Compiled>,
    /// Of the frame's start and end.
    pub offsets: [Value; 2],
    /// With the shape of its result.
    pub native: Option<(Native, Shape)>,
}

pub fn window(spec: WindowSpec, inputs: Vec<ChunkStream>) -> Vec<ChunkStream> {
    let open = |input| {
        produce(Windower {
            spec: spec.clone(),
            input: Some(input),
            waiting: Vec::new(),
            ready: Box::new(std::iter::empty()),
            memory: spec.memory.reservation(),
        })
    };
    inputs.into_iter().map(open).collect()
}

struct Windower {
    spec: WindowSpec,
    /// `None` once it has ended.
    input: Option<ChunkStream>,
    /// Rows whose last partition may go on.
    waiting: Vec<Chunk>,
    ready: Box<dyn Iterator<Item = Chunk> + Send>,
    memory: Reservation,
}

impl Producer for Windower {
    async fn produce(&mut self) -> Result<Option<Chunk>> {
        if let Some(chunk) = self.ready.next() {
            return Ok(Some(chunk));
        }
        let Some(input) = &mut self.input else {
            return Ok(None);
        };
        let Some(chunk) = input.try_next().await? else {
            self.input = None;
            self.evaluate_waiting()?;
            return Ok(Some(Chunk::empty()));
        };
        let last_start = chunk
            .runs(&self.spec.partition_columns)?
            .last()
            .map_or(0, |run| run.start);
        if last_start > 0 {
            self.waiting.push(chunk.slice(0, last_start));
            self.evaluate_waiting()?;
            self.memory.resize(0)?;
        }
        let rest = chunk.slice(last_start, chunk.rows - last_start);
        self.memory
            .grow(2 * rest.bytes() + rest.rows * self.spec.value_bytes_per_row())?;
        self.waiting.push(rest);
        Ok(Some(Chunk::empty()))
    }
}

impl Windower {
    fn evaluate_waiting(&mut self) -> Result<()> {
        let mut block = Chunk::concatenate(&std::mem::take(&mut self.waiting), &self.spec.shapes)?;
        if block.rows > 0 {
            let results = self.spec.evaluate(&block)?;
            block.columns.extend(results);
            self.ready = Box::new(block.into_pieces());
        }
        Ok(())
    }
}

impl WindowSpec {
    fn value_bytes_per_row(&self) -> usize {
        let widest_call = self.calls.iter().map(|call| call.arguments.len() + 3).max();
        (self.order_keys.len() + widest_call.unwrap_or(0)) * size_of::<Value>()
    }

    /// `block` is some whole partitions.
    fn evaluate(&mut self, block: &Chunk) -> Result<Vec<Column>> {
        let partitions = block.runs(&self.partition_columns)?;
        let peers =
            block.runs(&[self.partition_columns.as_slice(), &self.order_columns].concat())?;
        let mut order_keys = None;
        let mut results = Vec::new();
        for call in &mut self.calls {
            if let Some((native, shape)) = call.native {
                let runs = Block {
                    rows: block.rows,
                    partitions: &partitions,
                    peers: &peers,
                };
                let argument = match call.arguments.first_mut() {
                    Some(argument) => argument.kernel.evaluate(block)?,
                    None => booleans(BooleanBuffer::new_set(block.rows), None),
                };
                results.push(native.evaluate(&runs, &argument, shape)?);
                continue;
            }
            let order_keys = match &order_keys {
                Some(keys) => keys,
                None => order_keys.insert(values(&mut self.order_keys, block)?),
            };
            let filter = values(call.filter.as_mut_slice(), block)?;
            let arguments = values(&mut call.arguments, block)?;
            let mut all = Vec::with_capacity(block.rows);
            for rows in &partitions {
                let partition = Partition {
                    rows: rows.len(),
                    order_by: &self.order_by,
                    order_keys: &slices(order_keys, rows),
                    arguments: &slices(&arguments, rows),
                    filter: filter.first().map(|filter| &filter[rows.clone()]),
                    start_offset: &call.offsets[0],
                    end_offset: &call.offsets[1],
                };
                all.extend(window::evaluate(
                    &call.call,
                    &partition,
                    &*self.environment,
                )?);
            }
            results.push(Shape::of_type(call.call.ty).build(&all)?.into());
        }
        Ok(results)
    }
}

fn slices<'a>(columns: &'a [Vec<Value>], rows: &Range<usize>) -> Vec<&'a [Value]> {
    columns.iter().map(|column| &column[rows.clone()]).collect()
}

fn values(exprs: &mut [Compiled], block: &Chunk) -> Result<Vec<Vec<Value>>> {
    exprs
        .iter_mut()
        .map(|expr| expr.shape.read(&expr.kernel.evaluate(block)?.flat()?))
        .collect()
}
