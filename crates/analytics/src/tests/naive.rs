//! The meaning of each operator, spelled out with nested loops.

use std::collections::BTreeMap;

use albireo_expr::window::{self, Partition};
use albireo_expr::{Expr, FrameBound, SortKey, VarId};
use albireo_sql::plan::{Aggregation, Join, JoinKind, Op, Plan, Window};
use albireo_types::{Result, Value, key};

use super::host::{Host, Row};

fn set(row: &mut Row, var: VarId, value: Value) {
    row[var.0 as usize] = value;
}

impl Host {
    pub fn eval(&mut self, expr: &Expr, row: &mut Row) -> Result<Value> {
        std::mem::swap(&mut self.row, row);
        let value = expr.eval(self);
        std::mem::swap(&mut self.row, row);
        value
    }

    fn holds(&mut self, conditions: &[Expr], row: &mut Row) -> Result<bool> {
        for condition in conditions {
            if self.eval(condition, row)? != Value::Bool(true) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn eval_all<'e>(
        &mut self,
        exprs: impl Iterator<Item = &'e Expr>,
        row: &mut Row,
    ) -> Result<Vec<Value>> {
        exprs.map(|expr| self.eval(expr, row)).collect()
    }

    fn blank(&self) -> Row {
        vec![Value::Null; self.types.len()]
    }

    /// The values of the plan's `output`.
    pub fn expected(&mut self, plan: &Plan) -> Result<Vec<Vec<Value>>> {
        let output = |row: Row| {
            plan.output
                .iter()
                .map(|var| row[var.0 as usize].clone())
                .collect()
        };
        Ok(self.evaluate(plan)?.into_iter().map(output).collect())
    }

    pub fn evaluate(&mut self, plan: &Plan) -> Result<Vec<Row>> {
        let mut result = Vec::new();
        match &plan.op {
            Op::Values { vars, rows } => {
                for exprs in rows {
                    let mut row = self.blank();
                    for (&var, expr) in vars.iter().zip(exprs) {
                        set(&mut row, var, expr.as_constant().unwrap().clone());
                    }
                    result.push(row);
                }
            }
            Op::Filter { input, conditions } => {
                for mut row in self.evaluate(input)? {
                    if self.holds(conditions, &mut row)? {
                        result.push(row);
                    }
                }
            }
            Op::Project { input, exprs } => {
                result = self.evaluate(input)?;
                for row in &mut result {
                    for (var, expr) in exprs {
                        let value = self.eval(expr, row)?;
                        set(row, *var, value);
                    }
                }
            }
            Op::Sort { input, keys, .. } => {
                result = self.evaluate(input)?;
                result.sort_by_cached_key(|row| self.sort_key(keys, &mut row.clone()));
            }
            Op::Limit {
                input,
                count,
                offset,
                ..
            } => {
                let number =
                    |expr: &Option<Expr>| Some(expr.as_ref()?.as_constant()?.as_int()? as usize);
                let rows = self
                    .evaluate(input)?
                    .into_iter()
                    .skip(number(offset).unwrap_or(0));
                result.extend(rows.take(number(count).unwrap_or(usize::MAX)));
            }
            Op::Append { inputs, vars } => {
                for input in inputs {
                    for mut row in self.evaluate(&input.plan)? {
                        for (&var, source) in vars.iter().zip(&input.vars) {
                            row[var.0 as usize] = row[source.0 as usize].clone();
                        }
                        result.push(row);
                    }
                }
            }
            Op::Window(window) => result = self.window(window)?,
            Op::Join(join) => result = self.join(join)?,
            Op::Aggregate(aggregation) => result = self.aggregate(aggregation)?,
            other => unreachable!("{other:?}"),
        }
        Ok(result)
    }

    fn sort_key(&mut self, keys: &[SortKey], row: &mut Row) -> Vec<u8> {
        let mut bytes = Vec::new();
        for SortKey { expr, order } in keys {
            key::encode(&self.eval(expr, row).unwrap(), *order, &mut bytes);
        }
        bytes
    }

    fn window(&mut self, plan: &Window) -> Result<Vec<Row>> {
        let mut partitions: BTreeMap<Vec<Value>, Vec<Row>> = BTreeMap::new();
        for mut row in self.evaluate(&plan.input)? {
            partitions
                .entry(self.eval_all(plan.partition_by.iter(), &mut row)?)
                .or_default()
                .push(row);
        }
        for rows in partitions.values_mut() {
            rows.sort_by_cached_key(|row| self.sort_key(&plan.order_by, &mut row.clone()));
            for (var, call) in &plan.calls {
                let mut column = |expr| rows.iter_mut().map(|row| self.eval(expr, row)).collect();
                let keys: Vec<Vec<Value>> = plan
                    .order_by
                    .iter()
                    .map(|key| column(&key.expr))
                    .collect::<Result<_>>()?;
                let arguments: Vec<Vec<Value>> = call
                    .arguments
                    .iter()
                    .map(&mut column)
                    .collect::<Result<_>>()?;
                let filter = call.filter.as_ref().map(column).transpose()?;
                let offset = |bound: &FrameBound| {
                    bound
                        .offset()
                        .and_then(Expr::as_constant)
                        .cloned()
                        .unwrap_or_default()
                };
                let partition = Partition {
                    rows: rows.len(),
                    order_by: &plan.order_by,
                    order_keys: &keys.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                    arguments: &arguments.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                    filter: filter.as_deref(),
                    start_offset: &offset(&call.frame.start),
                    end_offset: &offset(&call.frame.end),
                };
                let values = window::evaluate(call, &partition, &self.settings)?;
                rows.iter_mut()
                    .zip(values)
                    .for_each(|(row, value)| set(row, *var, value));
            }
        }
        Ok(partitions.into_values().flatten().collect())
    }

    fn join(&mut self, join: &Join) -> Result<Vec<Row>> {
        use JoinKind::{Anti, Full, Inner, Left, Mark, Right, RightAnti, RightSemi, Semi};
        let mut right = Vec::new();
        for mut row in self.evaluate(&join.right)? {
            right.push((
                self.eval_all(join.keys.iter().map(|key| &key.right), &mut row)?,
                row,
                false,
            ));
        }
        let mut result = Vec::new();
        for mut left in self.evaluate(&join.left)? {
            let keys = self.eval_all(join.keys.iter().map(|key| &key.left), &mut left)?;
            let can_match = keys
                .iter()
                .zip(&join.keys)
                .all(|(value, key)| key.nulls_equal || !value.is_null());
            let mut matched = false;
            for (_, row, right_matched) in right
                .iter_mut()
                .filter(|(other, ..)| can_match && *other == keys)
            {
                let mut pair = left.clone();
                join.right
                    .output
                    .iter()
                    .for_each(|&var| set(&mut pair, var, row[var.0 as usize].clone()));
                if self.holds(&join.conditions, &mut pair)? {
                    (matched, *right_matched) = (true, true);
                    result.extend(matches!(join.kind, Inner | Left | Right | Full).then_some(pair));
                }
            }
            if let Mark(var) = join.kind {
                set(&mut left, var, matched.into());
            }
            if matches!(
                (join.kind, matched),
                (Left | Full | Anti, false) | (Semi, true) | (Mark(_), _)
            ) {
                result.push(left);
            }
        }
        let is_kept = |matched| {
            matches!(
                (join.kind, matched),
                (Right | Full | RightAnti, false) | (RightSemi, true)
            )
        };
        result.extend(
            right
                .into_iter()
                .filter(|(.., matched)| is_kept(*matched))
                .map(|(_, row, _)| row),
        );
        Ok(result)
    }

    fn aggregate(&mut self, plan: &Aggregation) -> Result<Vec<Row>> {
        let input = self.evaluate(&plan.input)?;
        let all = vec![(0..plan.groups.len()).collect()];
        let mut result = Vec::new();
        for (number, members) in plan
            .grouping_sets
            .as_ref()
            .map_or(&all, |sets| &sets.sets)
            .iter()
            .enumerate()
        {
            let mut groups: BTreeMap<Vec<Value>, Vec<Row>> = BTreeMap::new();
            groups.extend(members.is_empty().then(Default::default));
            for mut row in input.iter().cloned() {
                let key =
                    self.eval_all(members.iter().map(|&key| &plan.groups[key].1), &mut row)?;
                groups.entry(key).or_default().push(row);
            }
            for (key, mut rows) in groups {
                let mut output = self.blank();
                members
                    .iter()
                    .zip(key)
                    .for_each(|(&key, value)| set(&mut output, plan.groups[key].0, value));
                for (var, call) in &plan.aggregates {
                    let mut state = call.accumulator();
                    for row in &mut rows {
                        if self.holds(call.filter.as_slice(), row)? {
                            state.update(&self.eval_all(call.inputs(), row)?, &self.settings)?;
                        }
                    }
                    set(&mut output, *var, state.finish(&self.settings)?);
                }
                if let Some(sets) = &plan.grouping_sets {
                    set(&mut output, sets.set_number, Value::Int(number as i64));
                }
                result.push(output);
            }
        }
        Ok(result)
    }
}
