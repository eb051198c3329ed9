//! INSERT, with ON CONFLICT. COPY feeds the same code.

use albireo_schema::Index;
use albireo_sql::plan::{ConflictUpdate, Insert, OnConflict};
use albireo_txn::{Change, Locked, WaitPolicy};
use albireo_types::{Error, Result, SqlState, Value};

use super::modify::{concurrent_change, update_lock_mode};
use super::{Consumer, Executor, Flow};
use crate::session::Context;
use crate::store::{TableWriter, decode_row, index_key, index_space, row_space};

pub(crate) struct Inserter<'a> {
    node: &'a Insert,
    pub writer: TableWriter<'a>,
    /// Whether anything reads the new row's variables.
    offers_row: bool,
    row: Vec<Value>,
    key: Vec<u8>,
}

/// The stored row that has the same unique key as the proposed one.
struct Conflict<'a> {
    index: &'a Index,
    row_key: Vec<u8>,
    /// As opposed to an index entry that points to the row.
    is_row_key: bool,
    change: Change,
}

impl<'a> Executor<'a> {
    pub(super) fn insert(
        &mut self,
        node: &'a Insert,
        returns: bool,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let mut inserter = Inserter::new(self.context, node, returns);
        self.run(&node.input, &mut |this| {
            if inserter.insert(this)? {
                this.changed_rows += 1;
                consumer(this)?;
            }
            Ok(())
        })?;
        Ok(inserter.writer.finish()?)
    }
}

impl<'a> Inserter<'a> {
    pub fn new(context: &'a Context, node: &'a Insert, returns: bool) -> Self {
        Self {
            node,
            writer: TableWriter::new(context, &node.table),
            offers_row: returns || !node.new.checks.is_empty(),
            row: vec![Value::Null; node.table.width.into()],
            key: Vec::new(),
        }
    }

    /// Stores the row that the executor's variables describe, and tells whether anything changed.
    pub fn insert(&mut self, executor: &mut Executor<'a>) -> Result<bool> {
        let node = self.node;
        for (column, value) in node.table.columns.iter().zip(&node.values) {
            self.row[usize::from(column.id.0)] = value.eval(executor)?;
        }
        if self.offers_row {
            executor.check_row(&node.table, &node.new, &self.row, &self.writer)?;
        } else {
            self.writer.check_not_null(&self.row)?;
        }
        match &node.on_conflict {
            Some(on_conflict) => self.upsert(executor, on_conflict),
            None => self.writer.insert(&self.row).map(|()| true),
        }
    }

    fn upsert(&mut self, executor: &mut Executor<'a>, on_conflict: &OnConflict) -> Result<bool> {
        let access = &executor.context.access;
        loop {
            let before = access.transaction().savepoint();
            let Some(conflict) = self.find_conflict(executor.context, on_conflict)? else {
                self.insert_without_conflict(on_conflict)?;
                return Ok(true);
            };
            if conflict.change == Change::ByOthers && !executor.read_committed() {
                return Err(concurrent_change(true));
            }
            // Other writers lock a row before its index entries, so waiting for the row with an entry
            // locked could deadlock. A row's own key keeps its place in the queue.
            let keeps_lock = conflict.is_row_key && on_conflict.update.is_some();
            if !keeps_lock {
                access.transaction().rollback_to(before);
            }
            let Some(update) = &on_conflict.update else {
                // No lock on a row is left to keep DDL away from the one that is in the way.
                access.share_table(&executor.context.view, &self.node.table)?;
                return Ok(false);
            };
            if let Some(changed) = self.update_existing(executor, &conflict, update)? {
                return Ok(changed);
            }
            executor.require_not_own(&self.node.table, &conflict.row_key)?;
            // The row has left the key that was locked, and must be free to come back.
            access.transaction().rollback_to(before);
        }
    }

    fn insert_without_conflict(&mut self, on_conflict: &OnConflict) -> Result<()> {
        // The next row may conflict with this one.
        let stored = self
            .writer
            .insert(&self.row)
            .and_then(|()| self.writer.flush());
        let indexes = &self.node.table.indexes;
        let is_arbiter = |index: &Index| {
            (on_conflict.arbiters.iter()).any(|&position| indexes[position].oid == index.oid)
        };
        match &self.writer.duplicate {
            // The lock on that key was lost with its shard's leader, and somebody has taken the key since.
            Some(duplicate) if stored.is_err() && is_arbiter(duplicate.index) => {
                Err(concurrent_change(true))
            }
            _ => stored,
        }
    }

    /// Locks the proposed row's key in each arbiter, so that without a conflict none can arise.
    fn find_conflict(
        &mut self,
        context: &Context,
        on_conflict: &OnConflict,
    ) -> Result<Option<Conflict<'a>>> {
        let table = &*self.node.table;
        for position in &on_conflict.arbiters {
            let index = &table.indexes[*position];
            if !index_key(table, index, &self.row, &[], &mut self.key) {
                continue;
            }
            let space = index_space(table, index);
            let Locked { value, change } = context.access.lock(&context.view, space, &self.key)?;
            if let Some(value) = value {
                let is_row_key = space == row_space(table);
                let row_key = if is_row_key { &self.key } else { &value[..] };
                return Ok(Some(Conflict {
                    index,
                    row_key: row_key.to_vec(),
                    is_row_key,
                    change,
                }));
            }
        }
        Ok(None)
    }

    /// `None` if the row stopped being in the way before it was locked.
    fn update_existing(
        &mut self,
        executor: &mut Executor<'a>,
        conflict: &Conflict<'_>,
        update: &ConflictUpdate,
    ) -> Result<Option<bool>> {
        let Context { access, view, .. } = executor.context;
        let table = &*self.node.table;
        let mode = update_lock_mode(table, &update.assignments);
        let space = row_space(table);
        let locked = access.try_lock(view, space, &conflict.row_key, mode, WaitPolicy::Block)?;
        let Some(Locked {
            value: Some(stored),
            change,
        }) = locked
        else {
            return Ok(None);
        };
        let (mut old, mut old_key) = (Vec::new(), Vec::new());
        decode_row(table, &stored, &mut old)?;
        index_key(table, conflict.index, &old, &[], &mut old_key);
        if old_key != self.key {
            return Ok(None);
        }
        match change {
            Change::ByThisStatement => return Err(affected_twice()),
            Change::ByOthers if !executor.read_committed() => return Err(concurrent_change(true)),
            _ => {}
        }

        executor.offer_table_row(table, &update.existing, &old);
        executor.offer_table_row(table, &update.excluded, &self.row);
        if !executor.all_true(&update.condition)? {
            return Ok(Some(false));
        }
        let mut new = Vec::new();
        executor.assign(&old, &update.assignments, &mut new)?;
        executor.check_row(table, &self.node.new, &new, &self.writer)?;
        self.writer.update(&conflict.row_key, &old, &new)?;
        Ok(Some(true))
    }
}

fn affected_twice() -> Error {
    Error::new(
        SqlState::CARDINALITY_VIOLATION,
        "ON CONFLICT DO UPDATE command cannot affect row a second time",
    )
    .with_hint(
        "Ensure that no rows proposed for insertion within the same command have duplicate constrained values.",
    )
}
