//! The rows that a lowered operator will give.

use std::sync::Arc;

use albireo_expr::VarId;
use albireo_types::{Error, Result};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion_physical_plan::ExecutionPlan;
use datafusion_physical_plan::coalesce_partitions::CoalescePartitionsExec;

use crate::data::{Chunk, Shape};
use crate::kernel::{Compiled, Kernel};
use crate::operator::{ChunkStream, into_plan, into_streams, map_chunks};
use crate::runtime::Runtime;

/// The name of a column that no expression can read.
pub const UNNAMED: VarId = VarId(u32::MAX);

pub struct Relation {
    /// At least one. Rows that have an order are in a single one.
    pub streams: Vec<ChunkStream>,
    pub columns: Vec<(VarId, Shape)>,
    /// A bound that holds for certain.
    pub most_rows: u64,
}

impl Relation {
    pub fn shapes(&self) -> Vec<Shape> {
        self.columns.iter().map(|(_, shape)| *shape).collect()
    }

    pub fn schema(&self) -> SchemaRef {
        let fields = self.columns.iter().enumerate();
        let fields = fields.map(|(position, (_, shape))| {
            Field::new(position.to_string(), shape.layout.data_type(), true)
        });
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    pub fn column(&self, var: VarId) -> Result<Compiled> {
        let position = self.columns.iter().position(|(column, _)| *column == var);
        let position =
            position.ok_or_else(|| Error::internal(format!("no column holds {var:?}")))?;
        Ok(Compiled::input(position, self.columns[position].1))
    }

    pub fn map(self, step: impl FnMut(Chunk) -> Result<Chunk> + Clone + Send + 'static) -> Self {
        Self {
            streams: map_chunks(self.streams, step),
            ..self
        }
    }

    /// Replaces the columns.
    pub fn project(mut self, columns: impl IntoIterator<Item = (VarId, Compiled)>) -> Self {
        let width = self.columns.len();
        let mut kernels: Vec<Kernel>;
        (self.columns, kernels) = columns
            .into_iter()
            .map(|(var, column)| ((var, column.shape), column.kernel))
            .unzip();
        let stays = |(position, kernel): (usize, &Kernel)| matches!(kernel, Kernel::Input(input) if *input == position);
        if kernels.len() == width && kernels.iter().enumerate().all(stays) {
            return self;
        }
        self.map(move |chunk| Kernel::evaluate_all(&mut kernels, &chunk))
    }

    /// Adds columns after those that it has.
    pub fn extend(self, added: impl IntoIterator<Item = (VarId, Compiled)>) -> Self {
        let columns = self.columns.iter().enumerate();
        let kept: Vec<_> = columns
            .map(|(position, (var, shape))| (*var, Compiled::input(position, *shape)))
            .collect();
        self.project(kept.into_iter().chain(added))
    }

    pub fn keep(self, vars: &[VarId]) -> Result<Self> {
        let columns = vars
            .iter()
            .map(|&var| Ok((var, self.column(var)?)))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.project(columns))
    }

    /// Passes the rows through DataFusion operators that leave the columns as they are.
    pub fn through(
        self,
        runtime: &Runtime,
        build: impl FnOnce(Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>>,
    ) -> Result<Self> {
        let schema = self.schema();
        let plan = build(into_plan(self.streams, schema)?)?;
        Ok(Self {
            streams: into_streams(plan, &runtime.context),
            ..self
        })
    }

    pub fn in_one_stream(self, runtime: &Runtime) -> Result<Self> {
        if self.streams.len() == 1 {
            return Ok(self);
        }
        self.through(runtime, |input| {
            Ok(Arc::new(CoalescePartitionsExec::new(input)))
        })
    }
}
