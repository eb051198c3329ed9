//! Estimates how many rows each operator gives.
//!
//! Each variable has a domain: the number of values that it is drawn from. A filter on other columns
//! leaves the domain as it is, so an equality between two variables keeps one pair in as many as the
//! larger domain has values, however either side was filtered. That is exact for a foreign key.

mod distribution;
mod selectivity;

use std::sync::Arc;

use albireo_expr::{Builtin, Expr, VarId};
use albireo_schema::{ColumnStatistics, TableStatistics};
use albireo_types::{ColumnId, Kind};

use super::Optimizer;
use super::analysis::conditions::hashable;
use crate::plan::{Aggregation, CteId, JoinKind, Op, Plan, Scan, SetKind, VarSet};

const DEFAULT_DISTINCT: f64 = 200.0;
/// A table that seems empty has often just been filled.
const MIN_TABLE_ROWS: f64 = 10.0;
const SYSTEM_VIEW_ROWS: f64 = 200.0;
const UNKNOWN_LIMIT: f64 = 100.0;
const RECURSION_ROUNDS: f64 = 10.0;
/// Anti joins are usually written because some rows have no match.
const MIN_UNMATCHED: f64 = 0.1;
/// Keeps products of many cross joins finite.
const MAX_ROWS: f64 = 1e100;

#[derive(Clone)]
struct VarEstimate {
    /// Distinct values in the whole source.
    distinct: f64,
    /// Those that conditions on this very variable leave.
    domain: f64,
    /// Rows of the table or aggregation that it comes from.
    source_rows: f64,
    not_null: bool,
    column: Option<(Arc<TableStatistics>, ColumnId)>,
}

impl VarEstimate {
    fn computed(distinct: f64, source_rows: f64) -> Self {
        Self {
            distinct,
            domain: distinct,
            source_rows,
            not_null: false,
            column: None,
        }
    }

    fn statistics(&self) -> Option<&ColumnStatistics> {
        let (table, column) = self.column.as_ref()?;
        table.columns.get(column)
    }
}

#[derive(Default)]
pub struct Estimates(Vec<Option<VarEstimate>>);

impl Estimates {
    fn get(&self, var: VarId) -> Option<&VarEstimate> {
        self.0.get(var.0 as usize)?.as_ref()
    }

    fn of(&self, expr: &Expr) -> Option<&VarEstimate> {
        match expr {
            Expr::Cast { input, .. } => self.of(input),
            _ => self.get(expr.as_var()?),
        }
    }

    fn set(&mut self, var: VarId, estimate: VarEstimate) {
        let position = var.0 as usize;
        if self.0.len() <= position {
            self.0.resize(position + 16, None);
        }
        self.0[position] = Some(estimate);
    }

    /// The number of values that an expression is drawn from.
    pub fn domain(&self, expr: &Expr) -> f64 {
        let product = || {
            expr.children()
                .into_iter()
                .map(|child| self.domain(child))
                .product::<f64>()
        };
        let domain = match expr {
            Expr::Const(_) | Expr::Param(..) | Expr::Subquery { .. } => 1.0,
            _ if expr.ty().is(Kind::Bool) => 2.0,
            Expr::Var(var, _) => self
                .get(*var)
                .map_or(DEFAULT_DISTINCT, |known| known.domain),
            Expr::Case {
                branches,
                otherwise,
                ..
            } => {
                let results = branches.iter().map(|(_, then)| then).chain([&**otherwise]);
                results.map(|result| self.domain(result)).sum()
            }
            Expr::Call(function, arguments, _) => match function.op {
                Some(Builtin::Extract | Builtin::DatePart) => product().min(12.0),
                Some(Builtin::DateTrunc | Builtin::Substring) => product().min(DEFAULT_DISTINCT),
                Some(Builtin::Modulo) => {
                    let divisor = arguments
                        .get(1)
                        .and_then(|divisor| divisor.as_constant()?.as_int());
                    product().min(divisor.map_or(f64::MAX, |divisor| (divisor as f64).abs()))
                }
                _ => product(),
            },
            _ => product(),
        };
        domain.clamp(1.0, MAX_ROWS)
    }

    /// Distinct values in the variable's whole source.
    pub fn distinct(&self, var: VarId) -> f64 {
        self.get(var)
            .map_or(DEFAULT_DISTINCT, |known| known.distinct)
    }

    /// How many more pairs match on all these equalities, between the same two sources, than if they
    /// were independent. The parts of a composite key have no more combinations than its table has rows.
    pub fn composite_key_factor(&self, pairs: &[(&Expr, &Expr)]) -> f64 {
        let (mut product, mut largest, mut rows) = (1.0, 1.0f64, f64::MAX);
        for (left, right) in pairs {
            let domain = self.domain(left).max(self.domain(right));
            product *= domain;
            largest = largest.max(domain);
            for known in [left, right].into_iter().filter_map(|side| self.of(side)) {
                rows = rows.min(known.source_rows);
            }
        }
        (product / rows.max(largest)).clamp(1.0, MAX_ROWS)
    }

    fn groups(&self, keys: &[&Expr], rows: f64) -> f64 {
        if keys.is_empty() {
            return 1.0;
        }
        // Columns of one source, recognized by its size, have no more combinations than it has rows.
        let mut sources: Vec<(f64, f64)> = Vec::new();
        for key in keys {
            let source_rows = self.of(key).map_or(MAX_ROWS, |known| known.source_rows);
            match sources.iter_mut().find(|(size, _)| *size == source_rows) {
                Some((_, combined)) => *combined = (*combined * self.domain(key)).min(source_rows),
                None => sources.push((source_rows, self.domain(key))),
            }
        }
        sources
            .iter()
            .map(|(_, combined)| combined)
            .product::<f64>()
            .min(rows)
    }
}

/// How one side of a join fares against the other.
#[derive(Clone, Copy)]
pub struct Matches {
    /// Right rows for each left row.
    pub each: f64,
    /// The share of left rows that have any.
    pub share: f64,
}

impl Matches {
    /// Result rows for each left row.
    pub fn growth(self, kind: JoinKind) -> f64 {
        match kind {
            JoinKind::Inner => self.each,
            JoinKind::Semi | JoinKind::RightSemi => self.share,
            JoinKind::Anti | JoinKind::RightAnti => (1.0 - self.share).max(MIN_UNMATCHED),
            JoinKind::Mark(_) => 1.0,
            JoinKind::Left | JoinKind::Right | JoinKind::Full => self.each + 1.0 - self.share,
        }
    }
}

pub fn clamp_rows(rows: f64) -> f64 {
    if rows.is_nan() {
        MAX_ROWS
    } else {
        rows.clamp(1.0, MAX_ROWS)
    }
}

/// The CTE whose rows come from the operator's first input, and are scanned in its second.
pub fn defined_cte(plan: &Plan) -> Option<CteId> {
    match plan.op {
        Op::With { cte, .. } | Op::Recursive { cte, .. } => Some(cte),
        _ => None,
    }
}

/// How many rows of its input a `Limit` reads.
pub fn rows_read(count: &Option<Expr>, offset: &Option<Expr>) -> Option<f64> {
    let number = |expr: &Expr| match expr.as_constant() {
        Some(value) => value.as_int().map(|rows| rows.max(0) as f64),
        None => Some(UNKNOWN_LIMIT),
    };
    Some(number(count.as_ref()?)? + offset.as_ref().and_then(number).unwrap_or(0.0))
}

impl Optimizer<'_> {
    pub(super) fn estimate_tree(&mut self, plan: &mut Plan) {
        let mut cte = defined_cte(plan);
        for input in plan.inputs_mut() {
            self.estimate_tree(input);
            self.cte_rows
                .extend(cte.take().map(|cte| (cte, input.rows)));
        }
        self.estimate(plan);
    }

    fn rows_of_cte(&self, cte: CteId) -> f64 {
        let known = self.cte_rows.iter().rfind(|(id, _)| *id == cte);
        known.map_or(SYSTEM_VIEW_ROWS, |(_, rows)| *rows)
    }

    /// Sets the rows of one operator whose inputs are estimated.
    pub(super) fn estimate(&mut self, plan: &mut Plan) {
        let mut inputs = plan.inputs().into_iter().map(|input| input.rows);
        let (first, second) = (inputs.next().unwrap_or(0.0), inputs.next().unwrap_or(0.0));
        drop(inputs);
        let rows = match &plan.op {
            Op::Values { rows, .. } => rows.len() as f64,
            Op::Scan(scan) => self.estimate_scan(scan),
            Op::SystemScan { .. } => SYSTEM_VIEW_ROWS,
            Op::CteScan { cte, .. } => self.rows_of_cte(*cte),
            Op::Filter { input, conditions } => {
                first * self.selectivity(conditions, &input.available_vars())
            }
            Op::Project { exprs, .. } => {
                exprs
                    .iter()
                    .for_each(|(var, expr)| self.inherit(*var, expr, first));
                first
            }
            Op::Expand { calls, .. } => {
                let lengths = calls
                    .iter()
                    .map(|call| call.function.estimate_rows(&call.arguments));
                first * lengths.fold(1.0, f64::max)
            }
            Op::Join(join) => {
                let matches =
                    self.matches(&join.conditions, &join.right, &join.left.available_vars());
                let rows = first * matches.growth(join.kind);
                if join.kind == JoinKind::Full {
                    rows.max(second)
                } else {
                    rows
                }
            }
            Op::Aggregate(aggregation) => self.estimate_aggregation(aggregation),
            Op::Limit { count, offset, .. } => {
                let count = rows_read(count, &None).unwrap_or(f64::MAX);
                (first - rows_read(offset, &None).unwrap_or(0.0)).min(count)
            }
            Op::DistinctOn { keys, .. } => self
                .estimates
                .groups(&keys.iter().collect::<Vec<_>>(), first),
            Op::Append { inputs, vars } => {
                let rows = inputs.iter().map(|input| input.plan.rows).sum();
                for (position, var) in vars.iter().enumerate() {
                    let parts = inputs
                        .iter()
                        .map(|input| self.estimates.distinct(input.vars[position]));
                    let distinct = parts.fold(inputs.len() as f64, f64::max);
                    self.estimates
                        .set(*var, VarEstimate::computed(distinct, distinct.max(rows)));
                }
                rows
            }
            Op::SetOperation {
                kind: SetKind::Intersect,
                ..
            } => first.min(second),
            Op::With { .. } => second,
            Op::Recursive { .. } => first + second * RECURSION_ROUNDS,
            _ => first,
        };
        let rows = clamp_rows(rows);
        plan.rows = rows;
        let is_source = matches!(
            plan.op,
            Op::Values { .. }
                | Op::Expand { .. }
                | Op::CteScan { .. }
                | Op::SystemScan { .. }
                | Op::SetOperation { .. }
                | Op::Recursive { .. }
        );
        if is_source {
            plan.for_each_defined(|var| self.estimates.set(var, VarEstimate::computed(rows, rows)));
        }
    }

    pub(super) fn table_rows(&self, scan: &Scan) -> f64 {
        self.context
            .statistics
            .rows(&scan.table)
            .max(MIN_TABLE_ROWS)
    }

    fn estimate_scan(&mut self, scan: &Scan) -> f64 {
        let rows = self.table_rows(scan);
        let statistics = self.context.statistics.table(&scan.table);
        for (id, var) in &scan.columns {
            let mut indexes = scan.table.indexes.iter();
            let is_key = indexes.any(|index| {
                index.is_unique() && matches!(index.keys[..], [key] if key.column == *id)
            });
            let sampled = statistics
                .as_ref()
                .and_then(|table| Some((table.rows, table.columns.get(id)?.distinct)));
            let distinct = match sampled {
                _ if is_key => rows,
                // A column with this many values gains more as the table grows.
                Some((then, distinct)) if distinct > then * 0.1 => distinct * rows / then.max(1.0),
                Some((then, distinct)) if then > 0.0 => distinct,
                _ => DEFAULT_DISTINCT,
            };
            let estimate = VarEstimate {
                not_null: scan.table.column(*id).is_some_and(|column| column.not_null),
                column: statistics.clone().map(|table| (table, *id)),
                ..VarEstimate::computed(distinct.clamp(1.0, rows), rows)
            };
            self.estimates.set(*var, estimate);
        }
        let own: VarSet = scan.columns.iter().map(|(_, var)| *var).collect();
        let mut selectivity = 1.0;
        for (var, share) in self.selectivity_by_var(&scan.filter, &own) {
            selectivity *= share;
            if let Some(Some(known)) = var.and_then(|var| self.estimates.0.get_mut(var.0 as usize))
            {
                known.domain = (known.distinct * share).max(1.0);
            }
        }
        rows * selectivity
    }

    fn estimate_aggregation(&mut self, aggregation: &Aggregation) -> f64 {
        let input = aggregation.input.rows;
        let keys: Vec<&Expr> = aggregation.groups.iter().map(|(_, expr)| expr).collect();
        let rows = match &aggregation.grouping_sets {
            None => self.estimates.groups(&keys, input),
            Some(sets) => {
                let subsets = sets
                    .sets
                    .iter()
                    .map(|set| set.iter().map(|key| keys[*key]).collect::<Vec<_>>());
                subsets
                    .map(|subset| self.estimates.groups(&subset, input))
                    .sum()
            }
        };
        for (var, expr) in &aggregation.groups {
            self.inherit(*var, expr, rows);
        }
        for (var, _) in &aggregation.aggregates {
            self.estimates.set(
                *var,
                VarEstimate::computed(rows.min(DEFAULT_DISTINCT), MAX_ROWS),
            );
        }
        rows
    }

    fn inherit(&mut self, var: VarId, expr: &Expr, rows: f64) {
        let copied = expr
            .as_var()
            .and_then(|source| self.estimates.get(source))
            .cloned();
        let computed = || VarEstimate::computed(self.estimates.domain(expr).min(rows), rows);
        let estimate = copied.unwrap_or_else(computed);
        self.estimates.set(var, estimate);
    }

    /// `right` is estimated, and so is whatever defines `left`.
    pub(super) fn matches(&self, conditions: &[Expr], right: &Plan, left: &VarSet) -> Matches {
        let inner = right.available_vars();
        let mut both = inner.clone();
        both.add_all(left);
        let mut pairs = Vec::new();
        let mut covered = 1.0f64;
        for (a, b, _) in conditions.iter().filter_map(hashable) {
            let (outer, own) = if inner.is_read_by(a) { (b, a) } else { (a, b) };
            if !inner.is_read_by(outer) && inner.is_read_by(own) {
                pairs.push((outer, own));
                covered = covered.min(self.estimates.domain(own) / self.estimates.domain(outer));
            }
        }
        let selectivity =
            self.selectivity(conditions, &both) * self.estimates.composite_key_factor(&pairs);
        let each = right.rows * selectivity.min(1.0);
        Matches {
            each,
            share: each.min(covered),
        }
    }
}
