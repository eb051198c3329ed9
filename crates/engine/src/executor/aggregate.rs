//! Hash aggregation, with one table for each grouping set.

use albireo_expr::Accumulator;
use albireo_sql::plan::Aggregation;
use albireo_types::{Result, Value};

use super::buffer::{KeyTable, Meter};
use super::{Consumer, Executor, Flow};

/// An accumulator's box and the pointer to it.
const ACCUMULATOR_BYTES: usize = 80;

struct Groups {
    /// Positions among the aggregation's groups.
    columns: Vec<usize>,
    keys: KeyTable,
    /// One for each aggregate of each key.
    accumulators: Vec<Box<dyn Accumulator>>,
}

impl<'a> Executor<'a> {
    pub(super) fn aggregate(&mut self, node: &'a Aggregation, consumer: Consumer<'_, 'a>) -> Flow {
        let column_lists = match &node.grouping_sets {
            Some(grouping) => grouping.sets.clone(),
            None => vec![(0..node.groups.len()).collect()],
        };
        let mut meter = Meter::new(self.context.engine().database.memory());
        let mut sets = Vec::new();
        for columns in column_lists {
            let mut set = Groups {
                keys: KeyTable::new(self.buffer(columns.len())),
                accumulators: Vec::new(),
                columns,
            };
            if set.columns.is_empty() {
                // This group exists even without rows.
                set.group_of(&[], node, &mut meter)?;
            }
            sets.push(set);
        }
        self.accumulate(node, &mut sets, &mut meter)?;

        for (number, set) in sets.iter().enumerate() {
            for (var, _) in &node.groups {
                self.set(*var, Value::Null);
            }
            if let Some(grouping) = &node.grouping_sets {
                self.set(grouping.set_number, Value::Int(number as i64));
            }
            let mut accumulators = set.accumulators.iter();
            for key in set.keys.keys().rows() {
                self.context.tick()?;
                for (column, value) in set.columns.iter().zip(key) {
                    self.set(node.groups[*column].0, value.clone());
                }
                for ((var, _), accumulator) in node.aggregates.iter().zip(&mut accumulators) {
                    self.set(*var, accumulator.finish(self.context)?);
                }
                consumer(self)?;
            }
        }
        Ok(())
    }

    fn accumulate(
        &mut self,
        node: &'a Aggregation,
        sets: &mut [Groups],
        meter: &mut Meter,
    ) -> Flow {
        let (mut values, mut key, mut inputs) = (Vec::new(), Vec::new(), Vec::new());
        let mut groups = vec![0; sets.len()];
        self.run(&node.input, &mut |this| {
            this.eval_into(node.groups.iter().map(|(_, expr)| expr), &mut values)?;
            for (set, group) in sets.iter_mut().zip(&mut groups) {
                if !set.columns.is_empty() {
                    key.clear();
                    key.extend(set.columns.iter().map(|column| values[*column].clone()));
                    *group = set.group_of(&key, node, meter)?;
                }
            }
            for (position, (_, call)) in node.aggregates.iter().enumerate() {
                if !this.all_true(&call.filter)? {
                    continue;
                }
                this.eval_into(call.inputs(), &mut inputs)?;
                for (set, group) in sets.iter_mut().zip(&groups) {
                    let accumulator =
                        &mut set.accumulators[group * node.aggregates.len() + position];
                    let before = accumulator.heap_size();
                    accumulator.update(&inputs, this.context)?;
                    meter.add(accumulator.heap_size().saturating_sub(before))?;
                }
            }
            Ok(())
        })
    }
}

impl Groups {
    fn group_of(&mut self, key: &[Value], node: &Aggregation, meter: &mut Meter) -> Result<usize> {
        let (group, new) = self.keys.insert(key)?;
        if new {
            let calls = node.aggregates.iter();
            self.accumulators
                .extend(calls.map(|(_, call)| call.accumulator()));
            meter.add(node.aggregates.len() * ACCUMULATOR_BYTES)?;
        }
        Ok(group)
    }
}
