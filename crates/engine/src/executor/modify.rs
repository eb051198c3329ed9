//! UPDATE, DELETE and locking clauses: lock each row, then work from its newest version.
//!
//! A row may have changed between the snapshot and the lock. Above READ COMMITTED that is a
//! serialization failure. Under it, a plan that reads one table checks its conditions again on the new
//! version, as PostgreSQL does. Any other plan restarts on a new snapshot; it first locks the rest of its
//! rows, and keeps all those locks, so that it cannot be overtaken for ever.

use albireo_expr::{Expr, Scope};
use albireo_schema::Table;
use albireo_sql::plan::{
    Delete, Lock, LockStrength, LockWait, NewRow, Op, Plan, Scan, Target, Update,
};
use albireo_txn::{Change, LockMode, WaitPolicy};
use albireo_types::{ColumnId, Error, Result, SqlState, Value};

use super::{Consumer, Executor, Flow};
use crate::session::Context;
use crate::store::{TableWriter, decode_row, describe_row, row_space};

impl<'a> Executor<'a> {
    pub(super) fn update(&mut self, node: &'a Update, consumer: Consumer<'_, 'a>) -> Flow {
        let table = &*node.target.table;
        let mode = update_lock_mode(table, &node.assignments);
        let mut writer = TableWriter::new(self.context, table);
        let (mut old, mut new) = (Vec::new(), Vec::new());
        self.lock_while_reading(&node.input, mode);
        self.run_locking_ahead(&node.input, &node.target, mode, &mut |this| {
            let Some(key) = this.lock_to_change(&node.target, &node.input, mode, &mut old)? else {
                return Ok(());
            };
            this.assign(&old, &node.assignments, &mut new)?;
            this.check_row(table, &node.new, &new, &writer)?;
            writer.update(key.as_bytes().unwrap_or_default(), &old, &new)?;
            this.changed_rows += 1;
            consumer(this)
        })?;
        Ok(writer.finish()?)
    }

    pub(super) fn delete(&mut self, node: &'a Delete, consumer: Consumer<'_, 'a>) -> Flow {
        let mut writer = TableWriter::new(self.context, &node.target.table);
        let mut old = Vec::new();
        let mode = LockMode::Update;
        self.lock_while_reading(&node.input, mode);
        self.run_locking_ahead(&node.input, &node.target, mode, &mut |this| {
            let Some(key) = this.lock_to_change(&node.target, &node.input, mode, &mut old)? else {
                return Ok(());
            };
            writer.delete(key.as_bytes().unwrap_or_default(), &old)?;
            this.changed_rows += 1;
            consumer(this)
        })?;
        Ok(writer.finish()?)
    }

    pub(super) fn lock(&mut self, node: &'a Lock, consumer: Consumer<'_, 'a>) -> Flow {
        let mut row = Vec::new();
        if let [only] = node.targets.as_slice()
            && only.wait == LockWait::Block
        {
            self.lock_while_reading(&node.input, lock_mode(only.strength));
        }
        self.run(&node.input, &mut |this| {
            for locked in &node.targets {
                let mode = lock_mode(locked.strength);
                let policy = match locked.wait {
                    LockWait::Block => WaitPolicy::Block,
                    LockWait::SkipLocked => WaitPolicy::Skip,
                    LockWait::NoWait => WaitPolicy::Error,
                };
                // The empty side of an outer join has no row to lock.
                if !this.var(locked.target.key).is_null()
                    && !this.lock_row(&locked.target, &node.input, mode, policy, &mut row)?
                {
                    return Ok(());
                }
            }
            consumer(this)
        })
    }

    /// Where a unique key alone decides that a row is wanted, one request can read and lock it.
    fn lock_while_reading(&mut self, input: &Plan, mode: LockMode) {
        if let Op::Scan(scan) = &input.op
            && scan.is_decided_by_key()
        {
            self.lock_on_read = scan.key.map(|key| (key, mode));
        }
    }

    /// Gives the row's key if the statement is to change it.
    fn lock_to_change(
        &mut self,
        target: &Target,
        input: &Plan,
        mode: LockMode,
        row: &mut Vec<Value>,
    ) -> Result<Option<Value>> {
        let wanted = self.lock_row(target, input, mode, WaitPolicy::Block, row)?;
        Ok((wanted && !self.restart).then(|| self.var(target.key).clone()))
    }

    /// Locks the current row, reads its newest version into `row` and the target's variables, and tells
    /// whether the statement still wants it.
    fn lock_row(
        &mut self,
        target: &Target,
        input: &Plan,
        mode: LockMode,
        policy: WaitPolicy,
        row: &mut Vec<Value>,
    ) -> Result<bool> {
        let Context { access, view, .. } = self.context;
        let table = &*target.table;
        let key = self.var(target.key).as_bytes().unwrap_or_default();
        let locked = access.try_lock(view, row_space(table), key, mode, policy);
        let locked = locked.map_err(|error| name_busy_table(error, table, policy))?;
        let Some(locked) = locked else {
            return Ok(false);
        };
        let overtaken = match locked.change {
            Change::None => false,
            Change::ByThisStatement => return Ok(false),
            Change::ByOthers if self.read_committed() => true,
            Change::ByOthers => return Err(concurrent_change(locked.value.is_some())),
        };
        let Some(stored) = locked.value else {
            // A row whose primary key or shard key was updated looks deleted, and may qualify where it went.
            let cannot_have_moved = (table.primary_key().is_none()
                && table.shard_columns().is_empty())
                || only_scan(input).is_some_and(Scan::reads_by_row_key);
            self.restart |= policy != WaitPolicy::Skip && !cannot_have_moved;
            return Ok(false);
        };
        self.has_locked_row = true;
        decode_row(table, &stored, row)?;
        self.offer_table_row(table, &target.columns, row);
        if !overtaken {
            return Ok(true);
        }
        if only_scan(input).is_some() {
            return self.still_qualifies(input);
        }
        // The row goes on, so that a LIMIT above locks no more rows than it would have.
        self.restart = true;
        Ok(true)
    }

    /// For a row that does not match the index entry that led to it. If this transaction wrote the row,
    /// another changed it too while the lock was lost or left to the commit, which will fail.
    pub(super) fn require_not_own(&self, table: &Table, row_key: &[u8]) -> Result<()> {
        let Context { access, view, .. } = self.context;
        let mut transaction = access.transaction();
        let view = transaction.start_step(&view.untracked());
        match transaction.read_own(&view, row_space(table), row_key)? {
            Some(_) => Err(concurrent_change(true)),
            None => Ok(()),
        }
    }

    fn still_qualifies(&mut self, plan: &Plan) -> Result<bool> {
        match &plan.op {
            Op::Scan(scan) => self.all_true(&scan.filter),
            Op::Filter { input, conditions } => {
                Ok(self.still_qualifies(input)? && self.all_true(conditions)?)
            }
            Op::Sort { input, .. } => self.still_qualifies(input),
            _ => Err(Error::internal("this plan cannot be rechecked")),
        }
    }

    pub(super) fn assign(
        &mut self,
        old: &[Value],
        assignments: &[(ColumnId, Expr)],
        new: &mut Vec<Value>,
    ) -> Result<()> {
        old.clone_into(new);
        for (column, expr) in assignments {
            new[usize::from(column.0)] = expr.eval(self)?;
        }
        Ok(())
    }

    /// Sets one variable for each of the table's columns.
    pub(super) fn offer_table_row(
        &mut self,
        table: &Table,
        vars: &[albireo_expr::VarId],
        row: &[Value],
    ) {
        for (column, var) in table.columns.iter().zip(vars) {
            self.set(*var, row[usize::from(column.id.0)].clone());
        }
    }

    /// Offers a row that is about to be stored, and enforces NOT NULL and the checks on it.
    pub(super) fn check_row(
        &mut self,
        table: &Table,
        new: &NewRow,
        row: &[Value],
        writer: &TableWriter<'_>,
    ) -> Result<()> {
        writer.check_not_null(row)?;
        self.offer_table_row(table, &new.vars, row);
        for (name, condition) in &new.checks {
            if condition.eval(self)? == Value::Bool(false) {
                let message = format!(
                    "new row for relation \"{}\" violates check constraint \"{name}\"",
                    table.name
                );
                let error = Error::new(SqlState::CHECK_VIOLATION, message)
                    .with_detail(describe_row(table, row, &self.context.format))
                    .with_constraint(name);
                return Err(self.context.about_table(error, table));
            }
        }
        Ok(())
    }
}

/// The scan below nothing but filters and sorts.
fn only_scan(plan: &Plan) -> Option<&Scan> {
    match &plan.op {
        Op::Scan(scan) => Some(scan),
        Op::Filter { input, .. } | Op::Sort { input, .. } => only_scan(input),
        _ => None,
    }
}

fn lock_mode(strength: LockStrength) -> LockMode {
    match strength {
        LockStrength::KeyShare => LockMode::KeyShare,
        LockStrength::Share => LockMode::Share,
        LockStrength::NoKeyUpdate => LockMode::NoKeyUpdate,
        LockStrength::Update => LockMode::Update,
    }
}

/// An update that leaves the shard key and every unique key alone lets `FOR KEY SHARE` through.
pub(super) fn update_lock_mode(table: &Table, assignments: &[(ColumnId, Expr)]) -> LockMode {
    let unique = table.indexes.iter().filter(|index| index.is_unique());
    let unique = unique.flat_map(|index| &index.keys).map(|key| &key.column);
    let mut keys = unique.chain(table.shard_columns());
    if keys.any(|key| assignments.iter().any(|(column, _)| column == key)) {
        LockMode::Update
    } else {
        LockMode::NoKeyUpdate
    }
}

pub(super) fn concurrent_change(still_exists: bool) -> Error {
    let change = if still_exists { "update" } else { "delete" };
    Error::new(
        SqlState::SERIALIZATION_FAILURE,
        format!("could not serialize access due to concurrent {change}"),
    )
}

fn name_busy_table(error: Error, table: &Table, policy: WaitPolicy) -> Error {
    if policy != WaitPolicy::Error || error.state != SqlState::LOCK_NOT_AVAILABLE {
        return error;
    }
    let message = format!(
        "could not obtain lock on row in relation \"{}\"",
        table.name
    );
    Error::new(error.state, message)
}
