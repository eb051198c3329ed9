//! Chooses the store and the index for one scan.

use albireo_expr::Expr;
use albireo_schema::IndexPlacement;

use super::index_match::IndexMatch;
use super::routing::Routing;
use super::{Chosen, Wanted, cost};
use crate::optimizer::analysis::may_raise;
use crate::optimizer::{EngineChoice, Optimizer};
use crate::plan::{Access, Command, Op, Plan, Scan, VarSet};

/// A plan may outlive its table's being small, and reading a small table by index costs little.
const MIN_FULL_SCAN_ROWS: f64 = 100.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Rows,
    Columns,
    Either,
}

impl Optimizer<'_> {
    pub(super) fn stores_for(&self, scan: &Scan) -> Stores {
        let has_columns = scan.key.is_none() && scan.table.options.column_copy;
        match self.engine {
            _ if !has_columns => Stores::Rows,
            EngineChoice::Row => Stores::Rows,
            EngineChoice::Column if !self.locks_rows() => Stores::Columns,
            _ => Stores::Either,
        }
    }

    /// Whether this is an UPDATE, a DELETE or a SELECT with a locking clause.
    fn locks_rows(&self) -> bool {
        match self.query.command {
            Command::Select => !self.query.locked_tables.is_empty(),
            Command::Insert => false,
            Command::Update | Command::Delete => true,
        }
    }

    pub(super) fn choose_scan(&mut self, plan: &mut Plan, wanted: Wanted) -> Chosen {
        let stores = match &plan.op {
            Op::Scan(scan) => self.stores_for(scan),
            _ => Stores::Rows,
        };
        self.choose_scan_from(stores, plan, wanted)
    }

    pub(super) fn choose_scan_from(
        &mut self,
        stores: Stores,
        plan: &mut Plan,
        wanted: Wanted,
    ) -> Chosen {
        self.estimate(plan);
        let Op::Scan(scan) = &mut plan.op else {
            return Chosen::default();
        };
        let own: VarSet = scan.columns.iter().map(|(_, var)| *var).collect();
        let table_rows = self.table_rows(scan);
        let fraction = wanted.fraction_of(plan.rows);
        let mut best: Option<(f64, Access, Chosen)> = None;
        let mut consider = |access, start: f64, run: f64, ordered: bool| {
            let vectorized = matches!(access, Access::Columns);
            let stops_early = ordered || wanted.order.is_empty();
            let cost = start + run * if stops_early { fraction } else { 1.0 };
            let sort = if stops_early {
                0.0
            } else {
                wanted.sort_cost(plan.rows, vectorized)
            };
            if best
                .as_ref()
                .is_none_or(|(lowest, ..)| cost + sort < *lowest)
            {
                best = Some((
                    cost + sort,
                    access,
                    Chosen {
                        cost,
                        vectorized,
                        ordered,
                    },
                ));
            }
        };
        let tests = scan.filter.len() as f64;
        let mut is_point = false;
        if stores != Stores::Columns {
            let routing = Routing::new(scan, &own);
            let share = |used: &[usize]| {
                let used = used.iter().map(|used| scan.filter[*used].clone());
                self.selectivity(&used.collect::<Vec<_>>(), &own)
            };
            for (position, index) in scan.table.indexes.iter().enumerate() {
                let found = IndexMatch::new(scan, &own, position);
                let Some(spread) = routing.spread(&found) else {
                    continue;
                };
                let direction = found
                    .direction_for(scan, wanted.order)
                    .filter(|_| !wanted.order.is_empty() && spread.keeps_order);
                if found.keys.used.is_empty() && direction.is_none() {
                    continue;
                }
                let fetch = match scan.table.placement(index) {
                    IndexPlacement::Rows => 0.0,
                    IndexPlacement::Local | IndexPlacement::Global => cost::GET,
                };
                let ranges = found.keys.ranges * spread.repeats;
                let (start, run) = if found.reads_single_rows(scan) {
                    is_point = ranges <= 1.0;
                    (0.0, ranges * (cost::GET + fetch))
                } else {
                    let entries = table_rows * share(&found.keys.used);
                    // On a tie, the index that enforces more conditions is the safer one.
                    let start = cost::SEEK - found.keys.used.len() as f64;
                    (
                        start,
                        (ranges - 1.0) * cost::SEEK + entries * (cost::ROW + fetch),
                    )
                };
                let access = found.access(direction == Some(true));
                if is_point {
                    consider(access, 0.0, 0.0, !wanted.order.is_empty());
                    break;
                }
                consider(access, start, run, direction.is_some());
            }
            let (ranges, rows) = match routing.pruned_ranges() {
                Some((ranges, least)) => {
                    (ranges, table_rows * share(&routing.keys.used).max(least))
                }
                None => (1.0, table_rows),
            };
            let rows = rows.max(MIN_FULL_SCAN_ROWS);
            consider(
                Access::Rows,
                cost::SEEK,
                (ranges - 1.0) * cost::SEEK + rows * cost::ROW + cost::pass(rows * tests, false),
                false,
            );
        }
        if stores != Stores::Rows {
            let run = table_rows * cost::COLUMN_SCAN_ROW * (1.0 + tests);
            consider(Access::Columns, cost::COLUMN_SCAN_START, run, false);
        }
        let Some((_, access, mut chosen)) = best else {
            return Chosen::default();
        };
        scan.access = access;
        if is_point {
            plan.rows = 1.0;
            chosen.cost = cost::GET;
        } else {
            self.order_conditions(&mut scan.filter, &own);
        }
        chosen.cost += self.round_trip();
        chosen
    }

    /// What reaching a shard adds to any read, on average.
    pub(super) fn round_trip(&self) -> f64 {
        cost::ROUND_TRIP * self.context.statistics.remote_share()
    }

    /// Cheap conditions that drop many rows go first. Those that can raise an error go last, in the
    /// order that they were written in.
    pub(super) fn order_conditions(&self, conditions: &mut [Expr], own: &VarSet) {
        if conditions.len() < 2 {
            return;
        }
        conditions.sort_by_cached_key(|condition| {
            if may_raise(condition) || condition.has_subquery() {
                return u64::MAX;
            }
            let mut work = 0.0;
            condition.any(&mut |expr| {
                work += if matches!(expr, Expr::Call(..)) {
                    8.0
                } else {
                    1.0
                };
                false
            });
            let dropped = 1.0 - self.selectivity(std::slice::from_ref(condition), own);
            (1000.0 * work / dropped.max(0.01)) as u64
        });
    }

    /// Beside a column scan, reading a small table from columns too keeps the join in one engine.
    pub(super) fn prefer_columns(&self, plan: &mut Plan) {
        match &mut plan.op {
            Op::Scan(scan)
                if matches!(scan.access, Access::Rows)
                    && self.stores_for(scan) == Stores::Either =>
            {
                scan.access = Access::Columns
            }
            Op::Join(join) if join.lateral => {}
            Op::Filter { .. }
            | Op::Project { .. }
            | Op::Join(_)
            | Op::Aggregate(_)
            | Op::Append { .. } => {
                plan.inputs_mut()
                    .into_iter()
                    .for_each(|input| self.prefer_columns(input));
            }
            _ => {}
        }
    }
}
