//! Operators that look at one row at a time.

use albireo_expr::{Expr, VarId};
use albireo_sql::plan::{Plan, SetCall};
use albireo_types::{Error, Result, SqlState, Value};

use super::buffer::KeyTable;
use super::{Consumer, Executor, Flow};

impl<'a> Executor<'a> {
    pub(super) fn values(
        &mut self,
        vars: &[VarId],
        rows: &[Vec<Expr>],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        for row in rows {
            self.context.tick()?;
            for (var, expr) in vars.iter().zip(row) {
                let value = expr.eval(self)?;
                self.set(*var, value);
            }
            consumer(self)?;
        }
        Ok(())
    }

    pub(super) fn filter(
        &mut self,
        input: &'a Plan,
        conditions: &[Expr],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        self.run(input, &mut |this| {
            if this.all_true(conditions)? {
                consumer(this)?;
            }
            Ok(())
        })
    }

    pub(super) fn project(
        &mut self,
        input: &'a Plan,
        exprs: &[(VarId, Expr)],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        self.run(input, &mut |this| {
            for (var, expr) in exprs {
                let value = expr.eval(this)?;
                this.set(*var, value);
            }
            consumer(this)
        })
    }

    pub(super) fn expand(
        &mut self,
        input: &'a Plan,
        calls: &[SetCall],
        ordinality: Option<VarId>,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let mut arguments = Vec::new();
        self.run(input, &mut |this| {
            let mut sets = Vec::with_capacity(calls.len());
            for call in calls {
                this.eval_into(&call.arguments, &mut arguments)?;
                sets.push(call.function.start(&arguments, this.context)?.fuse());
            }
            for number in 1.. {
                this.context.tick()?;
                let mut ended = true;
                for (call, set) in calls.iter().zip(&mut sets) {
                    let value = set.next().transpose()?;
                    ended &= value.is_none();
                    match (value, call.vars.as_slice()) {
                        (Some(value), [var]) => this.set(*var, value),
                        (Some(Value::Record(fields)), vars) => this.set_all(vars, &fields),
                        (_, vars) => this.set_null(vars),
                    }
                }
                if ended {
                    break;
                }
                if let Some(var) = ordinality {
                    this.set(var, Value::Int(number));
                }
                consumer(this)?;
            }
            Ok(())
        })
    }

    pub(super) fn limit(
        &mut self,
        input: &'a Plan,
        count: Option<&Expr>,
        offset: Option<&Expr>,
        ties: &[Expr],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let state = SqlState::INVALID_ROW_COUNT_IN_RESULT_OFFSET_CLAUSE;
        let mut to_skip = self.row_count(offset, "OFFSET", state)?.unwrap_or(0);
        let state = SqlState::INVALID_ROW_COUNT_IN_LIMIT_CLAUSE;
        let mut wanted = self.row_count(count, "LIMIT", state)?.unwrap_or(u64::MAX);
        if wanted == 0 {
            return Ok(());
        }
        let (mut last_key, mut key) = (Vec::new(), Vec::new());
        self.run_while(input, &mut |this| {
            if to_skip > 0 {
                to_skip -= 1;
                return Ok(true);
            }
            if wanted == 0 {
                this.eval_into(ties, &mut key)?;
                if key != last_key {
                    return Ok(false);
                }
            } else {
                wanted -= 1;
                if wanted == 0 {
                    this.eval_into(ties, &mut last_key)?;
                }
            }
            consumer(this)?;
            Ok(wanted > 0 || !ties.is_empty())
        })
    }

    fn row_count(
        &mut self,
        expr: Option<&Expr>,
        clause: &str,
        state: SqlState,
    ) -> Result<Option<u64>> {
        let value = expr.map(|expr| expr.eval(self)).transpose()?;
        let count = value.and_then(|value| value.as_int());
        count
            .map(u64::try_from)
            .transpose()
            .map_err(|_| Error::new(state, format!("{clause} must not be negative")))
    }

    pub(super) fn distinct_on(
        &mut self,
        input: &'a Plan,
        keys: &[Expr],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let mut seen = KeyTable::new(self.buffer(keys.len()));
        let mut key = Vec::new();
        self.run(input, &mut |this| {
            this.eval_into(keys, &mut key)?;
            let (_, new) = seen.insert(&key)?;
            if new { consumer(this) } else { Ok(()) }
        })
    }
}
