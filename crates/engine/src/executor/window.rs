//! Sorts rows into partitions, and has `expr` compute each window function over them.

use albireo_expr::window::{self, Partition};
use albireo_expr::{Expr, FrameBound, WindowCall};
use albireo_sql::plan::Window;
use albireo_types::key::KeyOrder;
use albireo_types::{Result, Value};
use itertools::Itertools;

use super::{Consumer, Executor, Flow};

/// Ends each sort key with the length of its partition part. Keys are prefix-free, so order is kept.
const LENGTH_BYTES: usize = size_of::<usize>();

impl<'a> Executor<'a> {
    pub(super) fn window(&mut self, node: &'a Window, consumer: Consumer<'_, 'a>) -> Flow {
        let vars = &node.input.output;
        let mut sorter = self.sorter(vars);
        let mut key = Vec::new();
        self.run(&node.input, &mut |this| {
            key.clear();
            for expr in &node.partition_by {
                this.encode_key(expr, KeyOrder::ASCENDING, &mut key)?;
            }
            let partition_length = key.len();
            for part in &node.order_by {
                this.encode_key(&part.expr, part.order, &mut key)?;
            }
            key.extend(partition_length.to_ne_bytes());
            Ok(sorter.push(&key, this.copies(vars))?)
        })?;

        let partitions = sorter.sorted().chunk_by(|(key, _)| partition_part(key));
        for (_, partition) in &partitions {
            let rows: Vec<&[Value]> = partition.map(|(_, row)| row).collect();
            let order_keys = node.order_by.iter().map(|part| &part.expr);
            let order_keys = self.columns_of(node, &rows, order_keys)?;
            let mut results = Vec::with_capacity(node.calls.len());
            for (_, call) in &node.calls {
                results.push(
                    self.window_call(node, call, &rows, &order_keys)?
                        .into_iter(),
                );
            }
            for row in rows {
                self.context.tick()?;
                self.set_all(vars, row);
                for ((var, _), result) in node.calls.iter().zip(&mut results) {
                    self.set(*var, result.next().unwrap_or_default());
                }
                consumer(self)?;
            }
        }
        Ok(())
    }

    fn window_call(
        &mut self,
        node: &Window,
        call: &WindowCall,
        rows: &[&[Value]],
        order_keys: &[Vec<Value>],
    ) -> Result<Vec<Value>> {
        let arguments = self.columns_of(node, rows, call.arguments.iter())?;
        let filter = self.columns_of(node, rows, call.filter.iter())?;
        let partition = Partition {
            rows: rows.len(),
            order_by: &node.order_by,
            order_keys: &order_keys.iter().map(Vec::as_slice).collect_vec(),
            arguments: &arguments.iter().map(Vec::as_slice).collect_vec(),
            filter: filter.first().map(Vec::as_slice),
            start_offset: &self.frame_offset(&call.frame.start)?,
            end_offset: &self.frame_offset(&call.frame.end)?,
        };
        window::evaluate(call, &partition, self.context)
    }

    fn frame_offset(&mut self, bound: &FrameBound) -> Result<Value> {
        bound
            .offset()
            .map_or(Ok(Value::Null), |offset| offset.eval(self))
    }

    /// The value of each expression in each row of a partition, by expression.
    fn columns_of<'e>(
        &mut self,
        node: &Window,
        rows: &[&[Value]],
        exprs: impl Iterator<Item = &'e Expr>,
    ) -> Result<Vec<Vec<Value>>> {
        let vars = &node.input.output;
        let mut columns = Vec::new();
        for expr in exprs {
            let stored = vars.iter().position(|var| expr.as_var() == Some(*var));
            let mut column = Vec::with_capacity(rows.len());
            for row in rows {
                self.context.tick()?;
                column.push(match stored {
                    Some(position) => row[position].clone(),
                    None => {
                        self.set_all(vars, row);
                        expr.eval(self)?
                    }
                });
            }
            columns.push(column);
        }
        Ok(columns)
    }
}

fn partition_part(key: &[u8]) -> &[u8] {
    match key.split_last_chunk::<LENGTH_BYTES>() {
        Some((key, length)) => &key[..usize::from_ne_bytes(*length)],
        None => key,
    }
}
