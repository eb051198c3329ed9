//! Saves an UPDATE or DELETE of many rows a round trip for each row that another node leads.
//!
//! Such a statement locks every row of its input. So rows are set aside, locked together in the order
//! in which they came, and then handed on one by one.

use albireo_expr::{Scope, VarId};
use albireo_sql::plan::{Plan, Target};
use albireo_txn::LockMode;
use albireo_types::Value;
use itertools::Itertools;

use super::{Consumer, Executor, Flow};
use crate::session::Context;
use crate::store::row_space;

/// Rows are handed on once there are this many, or they take this much memory.
const BATCH_ROWS: usize = 512;
const BATCH_BYTES: usize = 1 << 20;

/// Rows that are set aside. The target's key is the first variable of each.
#[derive(Default)]
struct Batch {
    vars: Vec<VarId>,
    values: Vec<Value>,
    bytes: usize,
}

impl<'a> Executor<'a> {
    /// Like `run`, for a consumer that locks the target's row.
    pub(super) fn run_locking_ahead(
        &mut self,
        input: &'a Plan,
        target: &Target,
        mode: LockMode,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let (access, space) = (&self.context.access, row_space(&target.table));
        let (mut batch, mut is_first) = (Batch::default(), true);
        self.run(input, &mut |this| {
            let key = this.var(target.key).as_bytes().unwrap_or_default();
            if std::mem::take(&mut is_first)
                || batch.values.is_empty() && access.transaction().is_near(space, key)
            {
                return consumer(this);
            }
            if batch.vars.is_empty() {
                // The consumer overwrites the target's columns, which the input may go on to read.
                let vars = [&[target.key], &input.output[..], &target.columns];
                batch.vars = vars.concat().into_iter().unique().collect();
            }
            for var in &batch.vars {
                batch.bytes += size_of::<Value>() + this.var(*var).heap_size();
                batch.values.push(this.var(*var).clone());
            }
            if batch.values.len() < BATCH_ROWS * batch.vars.len() && batch.bytes < BATCH_BYTES {
                return Ok(());
            }
            this.hand_on(&mut batch, target, mode, consumer)
        })?;
        self.hand_on(&mut batch, target, mode, consumer)
    }

    /// The last row is the input's current one, so its variables end up as the input left them.
    fn hand_on(
        &mut self,
        batch: &mut Batch,
        target: &Target,
        mode: LockMode,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        if batch.values.is_empty() {
            return Ok(());
        }
        let Context { access, view, .. } = self.context;
        let rows = batch.values.chunks(batch.vars.len());
        let keys = rows
            .clone()
            .map(|row| row[0].as_bytes().unwrap_or_default());
        access.lock_ahead(view, row_space(&target.table), &keys.collect_vec(), mode)?;
        for row in rows {
            for (var, value) in batch.vars.iter().zip(row) {
                self.set(*var, value.clone());
            }
            consumer(self)?;
        }
        batch.values.clear();
        batch.bytes = 0;
        Ok(())
    }
}
