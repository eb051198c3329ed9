//! From a plan to the streams that run it.

mod aggregate;
mod join;
mod order;
mod relation;
mod scan;
mod stage;
mod support;

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use albireo_engine::analytic::AnalyticHost;
use albireo_expr::{Expr, VarId};
use albireo_sql::explain::NodeActuals;
use albireo_sql::plan::{Op, Plan, SetInput};
use albireo_types::{Error, Kind, Result, Type};
use futures::{StreamExt, stream};
use hashbrown::HashMap;

pub use aggregate::has_summary;
pub use join::{is_plain_integer, plain_var};
pub use relation::Relation;
pub use stage::{ColumnKeys, Received, Stage};
pub use support::supports;

use crate::data::{CHUNK_ROWS, Chunk, Shape};
use crate::environment::RunEnvironment;
use crate::kernel::{Compiled, Compiler, Kernel};
use crate::operator::aggregate::Groups;
use crate::operator::scan::KeySlot;
use crate::operator::{ChunkStream, Producer, produce, share_out};
use crate::runtime::Runtime;

/// An operator may leave out the rows in which `var` is not one of a join's keys.
#[derive(Clone)]
struct KeyFilter {
    var: VarId,
    keys: KeySlot,
}

impl KeyFilter {
    /// The filters on the variables that `definitions` makes plain copies of others, moved to those.
    fn through<'e>(
        filters: &[Self],
        definitions: impl Iterator<Item = (VarId, &'e Expr)>,
    ) -> Vec<Self> {
        let copies = definitions.filter_map(|(var, expr)| Some((var, join::plain_var(expr)?)));
        let moved = copies.flat_map(|(copy, var)| {
            let on_copy = filters.iter().filter(move |filter| filter.var == copy);
            on_copy.map(move |filter| Self {
                var,
                keys: filter.keys.clone(),
            })
        });
        moved.collect()
    }
}

pub struct Lowering<'a, 'run> {
    types: &'run dyn Fn(VarId) -> Type,
    host: &'run mut dyn AnalyticHost<'a>,
    runtime: &'run Runtime,
    environment: Arc<RunEnvironment>,
    /// The inputs that other stages compute, by `Plan::id`.
    received: HashMap<usize, Received>,
}

impl<'a, 'run> Lowering<'a, 'run> {
    pub fn new(
        types: &'run dyn Fn(VarId) -> Type,
        host: &'run mut dyn AnalyticHost<'a>,
        runtime: &'run Runtime,
        environment: Arc<RunEnvironment>,
    ) -> Self {
        Self {
            types,
            host,
            runtime,
            environment,
            received: HashMap::new(),
        }
    }

    pub fn lower_root(&mut self, plan: &'a Plan) -> Result<Relation> {
        let relation = self.lower(plan, &[])?;
        // The reader pads a `char` by its variable's type, so any other length must be in the values.
        let columns = relation
            .columns
            .iter()
            .enumerate()
            .map(|(position, &(var, shape))| {
                let (column, ty) = (Compiled::input(position, shape), (self.types)(var));
                (
                    var,
                    if ty.is(Kind::Bpchar) {
                        column.convert(Shape::of_type(ty))
                    } else {
                        column
                    },
                )
            });
        let columns: Vec<_> = columns.collect();
        Ok(relation.project(columns))
    }

    /// The result's columns are the plan's `output`.
    fn lower(&mut self, plan: &'a Plan, filters: &[KeyFilter]) -> Result<Relation> {
        if !plan.vectorized {
            return match self.received.remove(&plan.id) {
                Some(received) => Ok(self.receive(plan, received, filters)),
                None => self.rows(plan),
            };
        }
        let filters: Vec<KeyFilter> = filters
            .iter()
            .filter(|filter| plan.output.contains(&filter.var))
            .cloned()
            .collect();
        let mut relation = self.operator(plan, &filters)?.keep(&plan.output)?;
        if let Some(actuals) = self.host.actuals(plan) {
            actuals.loops.fetch_add(1, Ordering::Relaxed);
            let streams = relation.streams.into_iter().enumerate();
            relation.streams = streams
                .map(|(position, input)| measure(input, actuals.clone(), position == 0))
                .collect();
        }
        Ok(relation)
    }

    fn operator(&mut self, plan: &'a Plan, filters: &[KeyFilter]) -> Result<Relation> {
        match &plan.op {
            Op::Scan(scan) => self.scan(scan, filters),
            Op::Filter { input, conditions } => {
                let relation = self.lower(input, filters)?;
                let mut conditions = self.compiler(&relation, input).conjunction(conditions)?;
                Ok(relation.map(move |chunk| conditions.filter(chunk, None)))
            }
            Op::Project { input, exprs } => {
                let moved =
                    KeyFilter::through(filters, exprs.iter().map(|(var, expr)| (*var, expr)));
                let relation = self.lower(input, &[filters, &moved].concat())?;
                let columns = self
                    .compiler(&relation, input)
                    .compile_all(exprs.iter().map(|(_, expr)| expr))?;
                Ok(relation.extend(exprs.iter().map(|(var, _)| *var).zip(columns)))
            }
            Op::Join(join) => self.join(join, filters),
            Op::Aggregate(aggregation) => self.aggregate(aggregation, plan.rows, filters),
            Op::Window(window) => self.window(window),
            Op::Sort { input, keys, keep } => self.sort(input, keys, keep.as_ref()),
            Op::Limit {
                input,
                count,
                offset,
                ..
            } => self.limit(input, count.as_ref(), offset.as_ref()),
            Op::DistinctOn { input, keys } => self.distinct_on(input, keys),
            Op::Append { inputs, vars } => self.append(inputs, vars, filters),
            _ => Err(Error::internal(
                "an operator that cannot be lowered is marked as vectorized",
            )),
        }
    }

    /// For expressions over `relation`, which is what `plan` was lowered to.
    fn compiler(&mut self, relation: &Relation, plan: &Plan) -> Compiler<'_> {
        Compiler::new(
            self.host,
            &relation.columns,
            plan.rows.min(relation.most_rows as f64),
            self.environment.clone(),
        )
    }

    fn streams_for(&self, rows: f64) -> usize {
        ((rows / CHUNK_ROWS as f64) as usize).clamp(1, self.runtime.threads)
    }

    /// An input from the row executor. It stays in one stream, since it may have an order.
    fn rows(&mut self, plan: &'a Plan) -> Result<Relation> {
        let batch = self.host.run_rows(plan)?;
        let (mut columns, mut arrays) = (Vec::new(), Vec::new());
        for (&var, array) in plan.output.iter().zip(batch.columns()) {
            let (shape, array) = Shape::tighten((self.types)(var), array.clone())?;
            columns.push((var, shape));
            arrays.push(array.into());
        }
        let chunk = Chunk::new(arrays, batch.num_rows());
        let mut memory = self.host.memory().reservation();
        memory.grow(chunk.bytes())?;
        Ok(Relation {
            columns,
            most_rows: chunk.rows as u64,
            streams: share_out(ready(Ok((chunk, memory))), 1),
        })
    }

    fn distinct_on(&mut self, input: &'a Plan, keys: &[Expr]) -> Result<Relation> {
        let relation = self.lower(input, &[])?.in_one_stream(self.runtime)?;
        let keys = self.compiler(&relation, input).compile_all(keys)?;
        let (mut keys, shapes): (Vec<_>, Vec<_>) =
            keys.into_iter().map(|key| (key.kernel, key.shape)).unzip();
        let seen = (
            Groups::new(&shapes, input.rows),
            self.host.memory().reservation(),
        );
        let seen = Arc::new(parking_lot::Mutex::new(seen));
        Ok(relation.map(move |chunk| {
            let (groups, memory) = &mut *seen.lock();
            let (_, first_rows) = groups.number(&Kernel::evaluate_all(&mut keys, &chunk)?)?;
            memory.resize(groups.bytes())?;
            Ok(chunk.select(&first_rows))
        }))
    }

    fn append(
        &mut self,
        inputs: &'a [SetInput],
        vars: &[VarId],
        filters: &[KeyFilter],
    ) -> Result<Relation> {
        let mut lowered = Vec::new();
        for input in inputs {
            let sources: Vec<Expr> = input
                .vars
                .iter()
                .map(|&var| Expr::Var(var, (self.types)(var)))
                .collect();
            let relation = self.lower(
                &input.plan,
                &KeyFilter::through(filters, vars.iter().copied().zip(&sources)),
            )?;
            let columns = input
                .vars
                .iter()
                .map(|&var| relation.column(var))
                .collect::<Result<Vec<_>>>()?;
            lowered.push((relation, columns));
        }
        let columns = vars.iter().enumerate().map(|(position, &var)| {
            let sources = lowered.iter().map(|(_, columns)| &columns[position]);
            (var, Compiled::common_shape(sources, (self.types)(var)))
        });
        let columns: Vec<(VarId, Shape)> = columns.collect();
        let mut lanes: Vec<Vec<ChunkStream>> = Vec::from([Vec::new()]);
        let mut most_rows = 0u64;
        for (relation, sources) in lowered {
            most_rows = most_rows.saturating_add(relation.most_rows);
            let converted = columns
                .iter()
                .zip(sources)
                .map(|(&(var, shape), source)| (var, source.convert(shape)));
            let streams = relation.project(converted).streams;
            lanes.resize_with(lanes.len().max(streams.len()), Vec::new);
            lanes
                .iter_mut()
                .zip(streams)
                .for_each(|(lane, stream)| lane.push(stream));
        }
        Ok(Relation {
            streams: lanes
                .into_iter()
                .map(|lane| stream::iter(lane).flatten().boxed())
                .collect(),
            columns,
            most_rows,
        })
    }
}

/// Counts rows for EXPLAIN ANALYZE. The time is that of one stream, with its inputs.
fn measure(input: ChunkStream, actuals: Arc<NodeActuals>, timed: bool) -> ChunkStream {
    struct Measured {
        input: ChunkStream,
        actuals: Arc<NodeActuals>,
        timed: bool,
    }

    impl Producer for Measured {
        async fn produce(&mut self) -> Result<Option<Chunk>> {
            let start = Instant::now();
            let chunk = self.input.next().await.transpose()?;
            let rows = chunk.as_ref().map_or(0, |chunk| chunk.rows);
            self.actuals.rows.fetch_add(rows as u64, Ordering::Relaxed);
            if self.timed {
                self.actuals
                    .nanos
                    .fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
            }
            Ok(chunk)
        }
    }

    produce(Measured {
        input,
        actuals,
        timed,
    })
}
