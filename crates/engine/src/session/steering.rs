//! The functions of schema `albireo` that move shards and column copies. They act at once, outside the
//! transaction, and return when they are done.

use std::sync::Arc;

use albireo_expr::SessionFunction;
use albireo_schema::{ShardMethod, Table};
use albireo_types::key::{self, KeyOrder};
use albireo_types::{ColumnId, Error, NodeId, Oid, Result, ShardId, SqlState, Value};
use itertools::Itertools;

use super::Context;
use crate::store::row_space;

impl Context {
    pub(super) fn steer(&self, function: SessionFunction, arguments: &[Value]) -> Result<Value> {
        use SessionFunction as F;
        let (access, database) = (&self.access, &self.engine().database);
        let master = database.master();
        let number = |position: usize| {
            arguments[position]
                .as_int()
                .unwrap_or_default()
                .cast_unsigned()
        };
        let (shard, node) = (|at| ShardId(number(at)), |at| NodeId(number(at)));
        let table = || self.table(number(0) as Oid);
        let new_shard = |shard: ShardId| Value::Int(shard.0.cast_signed());
        match function {
            F::SplitShard => {
                return access
                    .wait(master.split_shard_in_half(shard(0)))
                    .map(new_shard);
            }
            F::SplitTable => {
                let table = table()?;
                let key = self.split_key(table, arguments[1].as_str().unwrap_or_default())?;
                return access
                    .wait(master.split_shard(table.dataspace, key))
                    .map(new_shard);
            }
            F::MergeShards => access.wait(master.merge_shards(shard(0), shard(1)))?,
            F::MoveShard => {
                let from = (arguments.len() == 3).then(|| node(1));
                access.wait(master.move_shard(shard(0), from, node(arguments.len() - 1)))?;
            }
            F::DrainNode => access.wait(master.drain_node(node(0)))?,
            F::Flush | F::Compact if !table()?.options.column_copy => {}
            F::Flush => access.wait(database.flush(row_space(table()?), table()?))?,
            F::Compact => access.wait(database.compact(row_space(table()?), table()?))?,
            _ => return Err(Error::internal("this function does not steer")),
        }
        Ok(Value::text(""))
    }

    /// The routing key of the first row that has these values for the shard key, or without one for the
    /// primary key. Where the order of values is the order of shards, leading ones are enough.
    fn split_key(&self, table: &Arc<Table>, list: &str) -> Result<Vec<u8>> {
        let rule = table.options.shard_by.as_ref();
        let columns: Vec<ColumnId> = match (rule, table.primary_key()) {
            (Some(rule), _) => rule.columns.clone(),
            (None, Some(key)) => key.keys.iter().map(|part| part.column).collect(),
            (None, None) => {
                let message = format!(
                    "table \"{}\" has neither a shard key nor a primary key",
                    table.name
                );
                let error = Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
                return Err(
                    error.with_hint("Split its shard in half with albireo.split_shard(id).")
                );
            }
        };
        let literals = match columns.len() {
            1 => vec![list],
            _ => list.split(',').map(str::trim).collect(),
        };
        let is_hashed = rule.is_some_and(|rule| matches!(rule.method, ShardMethod::Hash { .. }));
        if literals.len() > columns.len() || (is_hashed && literals.len() < columns.len()) {
            let message = format!(
                "the key of table \"{}\" has {} columns",
                table.name,
                columns.len()
            );
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        }
        let columns = columns.iter().filter_map(|id| table.column(*id));
        let values: Vec<Value> = (literals.iter().zip(columns))
            .map(|(literal, column)| self.parse(literal, column.ty))
            .try_collect()?;
        let mut encoded = Vec::new();
        match rule {
            Some(rule) => rule.method.route(&values, &mut encoded),
            None => (values.iter())
                .for_each(|value| key::encode(value, KeyOrder::ASCENDING, &mut encoded)),
        }
        Ok(row_space(table).routing_key(&encoded).into_vec())
    }
}
