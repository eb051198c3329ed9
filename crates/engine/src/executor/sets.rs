//! Set operations and common table expressions.

use std::rc::Rc;

use albireo_expr::{Scope, VarId};
use albireo_sql::plan::{CteId, Plan, SetInput, SetKind};
use albireo_types::{Error, Value};

use super::buffer::{KeyTable, RowBuffer};
use super::{Consumer, Executor, Flow};

#[derive(Clone)]
pub(super) enum CteRows<'a> {
    Unread(&'a SetInput),
    Stored(Rc<RowBuffer>),
}

impl<'a> Executor<'a> {
    pub(super) fn append(
        &mut self,
        inputs: &'a [SetInput],
        vars: &[VarId],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        inputs.iter().try_for_each(|input| {
            self.run_input(input, &mut |this, row| {
                this.set_all(vars, row);
                consumer(this)
            })
        })
    }

    pub(super) fn set_operation(
        &mut self,
        kind: SetKind,
        all: bool,
        [left, right]: &'a [SetInput; 2],
        vars: &[VarId],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let mut rows = KeyTable::new(self.buffer(vars.len()));
        // For each distinct row of the left side, how often each side has it.
        let mut counts: Vec<(usize, usize)> = Vec::new();
        self.run_input(left, &mut |_, row| {
            match rows.insert(row)? {
                (_, true) => counts.push((1, 0)),
                (number, false) => counts[number].0 += 1,
            }
            Ok(())
        })?;
        self.run_input(right, &mut |_, row| {
            if let Some(number) = rows.find(row) {
                counts[number].1 += 1;
            }
            Ok(())
        })?;

        for (row, (left, right)) in rows.keys().rows().zip(counts) {
            let left = if all { left } else { 1 };
            let copies = match kind {
                SetKind::Intersect => left.min(right),
                SetKind::Except => left.saturating_sub(right),
            };
            self.set_all(vars, row);
            for _ in 0..copies {
                self.context.tick()?;
                consumer(self)?;
            }
        }
        Ok(())
    }

    pub(super) fn with(
        &mut self,
        cte: CteId,
        definition: &'a SetInput,
        modifies: bool,
        body: &'a Plan,
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        self.with_cte(cte, CteRows::Unread(definition), |this| {
            this.run(body, consumer)?;
            if modifies {
                this.cte_rows(cte)?;
            }
            Ok(())
        })
    }

    pub(super) fn cte_scan(
        &mut self,
        cte: CteId,
        columns: &[(usize, VarId)],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let rows = self.cte_rows(cte)?;
        self.offer_columns(rows.rows(), columns, consumer)
    }

    pub(super) fn recursive(
        &mut self,
        cte: CteId,
        [seed, step]: &'a [SetInput; 2],
        distinct: bool,
        vars: &[VarId],
        consumer: Consumer<'_, 'a>,
    ) -> Flow {
        let mut seen = KeyTable::new(self.buffer(vars.len()));
        let mut previous = self.buffer(vars.len());
        let mut input = seed;
        loop {
            let mut fresh = self.buffer(vars.len());
            self.with_cte(cte, CteRows::Stored(Rc::new(previous)), |this| {
                this.run_input(input, &mut |this, row| {
                    if distinct && !seen.insert(row)?.1 {
                        return Ok(());
                    }
                    fresh.push(row.iter().cloned())?;
                    this.set_all(vars, row);
                    consumer(this)
                })
            })?;
            if fresh.is_empty() {
                return Ok(());
            }
            previous = fresh;
            input = step;
        }
    }

    fn with_cte(
        &mut self,
        cte: CteId,
        rows: CteRows<'a>,
        work: impl FnOnce(&mut Self) -> Flow,
    ) -> Flow {
        self.forget_results_from(cte);
        self.ctes.push((cte, rows));
        let flow = work(self);
        self.ctes.pop();
        flow
    }

    /// Computes all the rows on first use.
    fn cte_rows(&mut self, cte: CteId) -> Flow<Rc<RowBuffer>> {
        let position = self.ctes.iter().rposition(|(id, _)| *id == cte);
        let position = position.ok_or_else(|| Error::internal("a CTE is read outside its WITH"))?;
        let definition = match self.ctes[position].1.clone() {
            CteRows::Stored(rows) => return Ok(rows),
            CteRows::Unread(definition) => definition,
        };
        // The command tag counts only the rows that the main statement changes.
        let changed_rows = self.changed_rows;
        let mut rows = self.buffer(definition.vars.len());
        self.run(&definition.plan, &mut |this| {
            Ok(rows.push(this.copies(&definition.vars))?)
        })?;
        self.changed_rows = changed_rows;
        let rows = Rc::new(rows);
        self.ctes[position].1 = CteRows::Stored(rows.clone());
        Ok(rows)
    }

    fn run_input(
        &mut self,
        input: &'a SetInput,
        consumer: &mut dyn FnMut(&mut Self, &[Value]) -> Flow,
    ) -> Flow {
        let mut row = Vec::with_capacity(input.vars.len());
        self.run(&input.plan, &mut |this| {
            row.clear();
            row.extend(input.vars.iter().map(|var| this.var(*var).clone()));
            consumer(this, &row)
        })
    }
}
