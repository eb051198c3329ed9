//! The two ends of a stage of a distributed query: the inputs that it receives, and the output that it sends.

use albireo_expr::Expr;
use albireo_sql::plan::Plan;
use albireo_types::Result;
use hashbrown::HashMap;

use super::join::is_integer_like;
use super::{KeyFilter, Lowering, Relation};
use crate::data::Shape;
use crate::kernel::Compiled;
use crate::operator::ChunkStream;
use crate::operator::scan::KeySlot;

/// Columns, by position, whose rows matter only if they are among a join's keys.
pub type ColumnKeys = Vec<(usize, KeySlot)>;

/// The output of another stage, of which no row has been asked for yet.
pub struct Received {
    pub shapes: Vec<Shape>,
    pub most_rows: u64,
    /// Gives that many streams.
    pub open: Box<dyn FnOnce(ColumnKeys, usize) -> Vec<ChunkStream> + Send>,
}

pub struct Stage {
    pub relation: Relation,
    /// What to shuffle by.
    pub keys: Vec<Compiled>,
    /// The receivers' joins may fill these, before the streams are first polled.
    pub wanted: ColumnKeys,
}

impl<'a> Lowering<'a, '_> {
    pub fn receiving(self, received: HashMap<usize, Received>) -> Self {
        Self { received, ..self }
    }

    pub fn lower_stage(&mut self, plan: &'a Plan, keys: &[Expr]) -> Result<Stage> {
        let (mut wanted, mut filters) = (Vec::new(), Vec::new());
        for (column, &var) in plan.output.iter().enumerate() {
            if is_integer_like((self.types)(var)) {
                let keys = KeySlot::default();
                wanted.push((column, keys.clone()));
                filters.push(KeyFilter { var, keys });
            }
        }
        let relation = self.lower(plan, &filters)?;
        Ok(Stage {
            keys: self.compiler(&relation, plan).compile_all(keys)?,
            relation,
            wanted,
        })
    }

    pub(super) fn receive(&self, plan: &Plan, input: Received, filters: &[KeyFilter]) -> Relation {
        let wanted = filters.iter().filter_map(|filter| {
            let column = plan.output.iter().position(|var| *var == filter.var)?;
            Some((column, filter.keys.clone()))
        });
        // An idle stream costs little, and the estimate may be far too low.
        let streams = self.streams_for((8.0 * plan.rows).min(input.most_rows as f64));
        Relation {
            streams: (input.open)(wanted.collect(), streams),
            columns: plan.output.iter().copied().zip(input.shapes).collect(),
            most_rows: input.most_rows,
        }
    }
}
