//! One `SELECT`. Its operators stand in this order, from the bottom: `FROM`, `WHERE`, aggregation,
//! `HAVING`, windows, set-returning functions, `DISTINCT`, sorting, `DISTINCT ON`, locks, `LIMIT`.
//! The select list is computed as late as its meaning allows.

use albireo_expr::{Expr, SortKey, VarId, Volatility};
use albireo_types::{KeyOrder, Result, Type};
use hashbrown::HashMap;
use itertools::Itertools;

use super::call::key_order;
use super::coerce::{Operand, is_unknown};
use super::scope::{Clause, Computed, Item, Level};
use super::targets::Targets;
use super::{Binder, Column, Rows, filter, project};
use crate::parser::syntax::{self, Body, Locking, Query, Select};
use crate::plan::{Aggregation, Lock, LockStrength, Op, Plan, SetCall};
use crate::position::{Locate, bail, error};

/// What happens to rows once they are grouped. Keys are positions among the targets.
#[derive(Default)]
struct Finish {
    sort: Vec<(usize, KeyOrder)>,
    distinct: bool,
    distinct_on: Vec<usize>,
    count: Option<Expr>,
    offset: Option<Expr>,
    with_ties: bool,
}

pub(super) fn lock_name(lock: &Locking) -> &'static str {
    match lock.strength {
        LockStrength::KeyShare => "FOR KEY SHARE",
        LockStrength::Share => "FOR SHARE",
        LockStrength::NoKeyUpdate => "FOR NO KEY UPDATE",
        LockStrength::Update => "FOR UPDATE",
    }
}

impl Binder<'_> {
    pub(super) fn select(
        &mut self,
        select: &Select,
        query: &Query,
        locks: Vec<Locking>,
    ) -> Result<Rows> {
        self.scoped(
            Level {
                locks,
                ..Level::default()
            },
            |binder| {
                let input = binder.join_list(None, &select.from)?;
                binder.select_from(input, select, query)
            },
        )
    }

    fn select_from(&mut self, input: Plan, select: &Select, query: &Query) -> Result<Rows> {
        self.level().reads.clear();
        self.name_windows(&select.windows)?;
        let mut targets = self.targets(&select.targets, Clause::SelectList)?;
        let reads = self.level().reads.len();
        let mut plan = filter(input, self.where_clause(select.filter.as_ref())?);
        self.level().reads.truncate(reads);
        let having = select.having.as_ref();
        let having = having.map(|having| {
            self.in_clause(Clause::Having, |binder| binder.condition(having, "HAVING"))
        });
        let mut having = having.transpose()?;
        let sort = self.order_by(&mut targets, query)?;
        let groups = self.group_by(select, &mut targets)?;
        let mut finish = Finish {
            sort,
            ..self.limits(query)?
        };
        self.distinct(select, query, &mut targets, &mut finish)?;

        let level = self.level();
        let aggregates = !level.aggregates.is_empty() || !level.groupings.is_empty();
        check_locks(level, select, aggregates)?;
        if level.recurses && aggregates {
            bail!(
                INVALID_RECURSION,
                "aggregate functions are not allowed in a recursive query's recursive term"
            );
        }
        if aggregates || having.is_some() || !select.group_by.is_empty() {
            plan = self.expand_for(plan, &groups.keys);
            let above = targets
                .columns
                .iter_mut()
                .map(|column| &mut column.expr)
                .chain(&mut having);
            plan = self.add_aggregation(plan, groups, above)?;
            plan = filter(plan, having);
        }
        let plan = self.add_windows(plan);
        Ok(self.finish_rows(plan, targets, finish))
    }

    pub(super) fn where_clause(
        &mut self,
        condition: Option<&syntax::Expr>,
    ) -> Result<Option<Expr>> {
        let bind = |condition| {
            self.in_clause(Clause::Where, |binder| binder.condition(condition, "WHERE"))
        };
        condition.map(bind).transpose()
    }

    /// Sorts and limits the rows of a set operation or of `VALUES`.
    pub(super) fn trailing_clauses(&mut self, rows: Rows, query: &Query) -> Result<Rows> {
        if !query.has_trailing_clauses() {
            return Ok(rows);
        }
        let Rows { plan, columns } = self.settle_rows(rows)?;
        let level = Level::new(vec![Item::new(None, columns.clone())], Clause::OrderBy);
        self.scoped(level, |binder| {
            let mut targets = Targets::of(columns);
            let sort = binder.order_by(&mut targets, query)?;
            if let Some(key) = targets.columns.get(targets.visible)
                && (matches!(query.body, Body::Set { .. }) || !binder.level().computed.is_empty())
            {
                return Err(error!(
                    FEATURE_NOT_SUPPORTED,
                    "invalid UNION/INTERSECT/EXCEPT ORDER BY clause"
                )
                .with_detail("Only result column names can be used, not expressions or functions.")
                .at(key.at));
            }
            let finish = Finish {
                sort,
                ..binder.limits(query)?
            };
            Ok(binder.finish_rows(plan, targets, finish))
        })
    }

    fn order_by<'s>(
        &mut self,
        targets: &mut Targets<'s>,
        query: &'s Query,
    ) -> Result<Vec<(usize, KeyOrder)>> {
        let keys = self.each(&query.order_by, |binder, item| {
            Ok((
                binder.key(targets, &item.expr, Clause::OrderBy)?,
                key_order(item),
            ))
        })?;
        Ok(keys.into_iter().unique_by(|(index, _)| *index).collect())
    }

    fn distinct<'s>(
        &mut self,
        select: &'s Select,
        query: &'s Query,
        targets: &mut Targets<'s>,
        finish: &mut Finish,
    ) -> Result<()> {
        finish.distinct = select.distinct;
        if select.distinct {
            if let Some((index, _)) = finish
                .sort
                .iter()
                .find(|(index, _)| *index >= targets.visible)
            {
                bail!(
                    INVALID_COLUMN_REFERENCE,
                    targets.columns[*index].at,
                    "for SELECT DISTINCT, ORDER BY expressions must appear in select list"
                );
            }
            targets.columns.truncate(targets.visible);
            for column in &mut targets.columns {
                column.expr = self.settle((column.expr.clone(), column.at))?;
            }
        }
        let keys = self.each(&select.distinct_on, |binder, key| {
            binder.key(targets, key, Clause::DistinctOn)
        })?;
        let leading = finish
            .sort
            .iter()
            .take_while(|(index, _)| keys.contains(index))
            .count();
        for (index, key) in keys.iter().zip(&select.distinct_on) {
            if finish.sort[..leading]
                .iter()
                .any(|(sorted, _)| sorted == index)
                || finish.distinct_on.contains(index)
            {
                finish.distinct_on.push(*index);
                continue;
            }
            if finish.sort[leading..]
                .iter()
                .any(|(sorted, _)| !finish.distinct_on.contains(sorted))
            {
                bail!(
                    INVALID_COLUMN_REFERENCE,
                    key.start(),
                    "SELECT DISTINCT ON expressions must match initial ORDER BY expressions"
                );
            }
            finish.distinct_on.push(*index);
            // Ties are decided by what the query itself sorts on.
            if !query.with_ties {
                finish.sort.push((*index, KeyOrder::ASCENDING));
            }
        }
        Ok(())
    }

    fn limits(&mut self, query: &Query) -> Result<Finish> {
        let mut bind = |value: &Option<syntax::Expr>, clause: Clause| {
            let value = value
                .as_ref()
                .map(|value| self.without_columns(value, clause, clause.name()));
            value
                .map(|value| self.require(value?, Type::INT8, clause.name()))
                .transpose()
        };
        let (offset, count) = (
            bind(&query.offset, Clause::Offset)?,
            bind(&query.limit, Clause::Limit)?,
        );
        Ok(Finish {
            count,
            offset,
            with_ties: query.with_ties,
            ..Finish::default()
        })
    }

    /// A value that is the same for all the query's rows.
    pub(super) fn without_columns(
        &mut self,
        value: &syntax::Expr,
        clause: Clause,
        construct: &str,
    ) -> Result<Operand> {
        let reads = self.level().reads.len();
        let operand = self.in_clause(clause, |binder| binder.operand(value))?;
        if let Some((_, at)) = self.level().reads.get(reads) {
            bail!(
                INVALID_COLUMN_REFERENCE,
                *at,
                "argument of {construct} must not contain variables"
            );
        }
        Ok(operand)
    }

    fn finish_rows(&mut self, mut plan: Plan, targets: Targets, finish: Finish) -> Rows {
        let Targets {
            mut columns,
            visible,
            ..
        } = targets;
        let sorted = finish.sort.iter().map(|(index, _)| *index);
        let early: Vec<_> = if finish.distinct {
            (0..visible).collect()
        } else {
            sorted.chain(finish.distinct_on.clone()).collect()
        };
        let level = self.level();
        let keyed_by_set = early.iter().any(|index| {
            level
                .find_computed(&columns[*index].expr, Computed::Set)
                .is_some()
        });
        let lock_targets = std::mem::take(&mut level.lock_targets);
        if keyed_by_set {
            plan = self.expand_all(plan);
        }

        // A locked row is read again, so the select list must not keep what was computed for sorting.
        let mut computed = Vec::new();
        let mut keys: HashMap<usize, Expr> = HashMap::new();
        for index in early.into_iter().unique() {
            let column = &mut columns[index];
            let shared = column.expr.as_var().is_none()
                && (lock_targets.is_empty() || column.expr.volatility() == Volatility::Volatile);
            if shared {
                computed.push(self.define_column(column));
            }
            keys.insert(index, column.expr.clone());
        }
        plan = project(plan, computed);
        if finish.distinct {
            let groups = columns
                .iter_mut()
                .map(|column| self.define_column(column))
                .collect();
            plan = deduplicate(plan, groups);
            keys = columns
                .iter()
                .map(|column| column.expr.clone())
                .enumerate()
                .collect();
        }
        if !finish.sort.is_empty() {
            let keys = finish.sort.iter().map(|(index, order)| SortKey {
                expr: keys[index].clone(),
                order: *order,
            });
            plan = Plan::new(Op::Sort {
                input: Box::new(plan),
                keys: keys.collect(),
                keep: None,
            });
        }
        if !finish.distinct_on.is_empty() {
            let keys = finish
                .distinct_on
                .iter()
                .unique()
                .map(|index| keys[index].clone())
                .collect();
            plan = Plan::new(Op::DistinctOn {
                input: Box::new(plan),
                keys,
            });
        }
        if !lock_targets.is_empty() {
            plan = Plan::new(Op::Lock(Box::new(Lock {
                input: plan,
                targets: lock_targets,
            })));
        }
        plan = self.expand_all(plan);

        columns.truncate(visible);
        let typed = columns
            .iter_mut()
            .filter(|column| !is_unknown(&column.expr));
        let mut exprs: Vec<_> = typed.map(|column| self.define_column(column)).collect();
        // Rows that OFFSET skips still have their effects.
        if finish.offset.is_some()
            && exprs
                .iter()
                .any(|(_, expr)| expr.volatility() == Volatility::Volatile)
        {
            plan = project(plan, std::mem::take(&mut exprs));
        }
        if finish.count.is_some() || finish.offset.is_some() {
            let ties = finish
                .sort
                .iter()
                .filter(|_| finish.with_ties)
                .map(|(index, _)| keys[index].clone())
                .collect();
            plan = Plan::new(Op::Limit {
                input: Box::new(plan),
                count: finish.count,
                offset: finish.offset,
                ties,
            });
        }
        Rows {
            plan: project(plan, exprs),
            columns,
        }
    }

    /// Points the column at a fresh variable, and gives that with the expression which defines it.
    pub(super) fn define_column(&mut self, column: &mut Column) -> (VarId, Expr) {
        let var = self.new_var(&column.name, column.expr.ty());
        (var, std::mem::replace(&mut column.expr, self.read(var)))
    }

    /// Runs the set-returning functions that `exprs` read.
    fn expand_for(&mut self, input: Plan, exprs: &[Expr]) -> Plan {
        let mut wanted = Vec::new();
        exprs
            .iter()
            .for_each(|expr| expr.for_each_var(&mut |var| wanted.push(var)));
        let (mut now, mut later) = (Vec::new(), Vec::new());
        // A call comes after those in its arguments.
        for call in std::mem::take(&mut self.level().set_calls)
            .into_iter()
            .rev()
        {
            if call.vars.iter().any(|var| wanted.contains(var)) {
                call.arguments
                    .iter()
                    .for_each(|argument| argument.for_each_var(&mut |var| wanted.push(var)));
                now.push(call);
            } else {
                later.push(call);
            }
        }
        now.reverse();
        later.reverse();
        self.level().set_calls = later;
        expand(input, now)
    }

    pub(super) fn expand_all(&mut self, input: Plan) -> Plan {
        expand(input, std::mem::take(&mut self.level().set_calls))
    }
}

/// Calls run side by side, except that one which reads another's values runs above it.
fn expand(input: Plan, calls: Vec<SetCall>) -> Plan {
    let mut stages: Vec<Vec<SetCall>> = Vec::new();
    let mut stage_of: HashMap<VarId, usize> = HashMap::new();
    for call in calls {
        let mut stage = 0;
        for argument in &call.arguments {
            argument.for_each_var(&mut |var| {
                stage = stage.max(stage_of.get(&var).map_or(0, |below| below + 1))
            });
        }
        stage_of.extend(call.vars.iter().map(|var| (*var, stage)));
        stages.resize_with(stages.len().max(stage + 1), Vec::new);
        stages[stage].push(call);
    }
    stages.into_iter().fold(input, |input, calls| {
        Plan::new(Op::Expand {
            input: Box::new(input),
            calls,
            ordinality: None,
        })
    })
}

/// Without keys an aggregation would give a row even for no input.
pub(super) fn deduplicate(input: Plan, groups: Vec<(VarId, Expr)>) -> Plan {
    if groups.is_empty() {
        let count = Some(Expr::constant(1_i64.into(), Type::INT8));
        return Plan::new(Op::Limit {
            input: Box::new(input),
            count,
            offset: None,
            ties: Vec::new(),
        });
    }
    Plan::new(Op::Aggregate(Box::new(Aggregation {
        input,
        groups,
        aggregates: Vec::new(),
        grouping_sets: None,
    })))
}

fn check_locks(level: &Level, select: &Select, aggregates: bool) -> Result<()> {
    let Some(lock) = level.locks.first() else {
        return Ok(());
    };
    let obstacles = [
        (
            select.distinct || !select.distinct_on.is_empty(),
            "DISTINCT clause",
        ),
        (!select.group_by.is_empty(), "GROUP BY clause"),
        (select.having.is_some(), "HAVING clause"),
        (aggregates, "aggregate functions"),
        (!level.windows.is_empty(), "window functions"),
        (
            !level.set_calls.is_empty(),
            "set-returning functions in the target list",
        ),
    ];
    if let Some((_, obstacle)) = obstacles.iter().find(|(present, _)| *present) {
        bail!(
            FEATURE_NOT_SUPPORTED,
            "{} is not allowed with {obstacle}",
            lock_name(lock)
        );
    }
    for lock in &level.locks {
        let known = |name: &str| {
            level
                .items
                .iter()
                .any(|item| item.name.as_deref() == Some(name))
        };
        if let Some(name) = lock.tables.iter().find(|name| !known(&name.text)) {
            bail!(
                UNDEFINED_TABLE,
                name.at,
                "relation \"{}\" in {} clause not found in FROM clause",
                name.text,
                lock_name(lock)
            );
        }
    }
    Ok(())
}
