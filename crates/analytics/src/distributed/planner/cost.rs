//! What a plan costs, in rough nanoseconds of one processor.
//!
//! The planner minimizes the sum of two things: the work of all nodes together, and that of the busiest. So it
//! repeats or adds work only where that shortens the query by as much.

use albireo_engine::analytic::Distribution;
use albireo_expr::{Expr, VarId};
use albireo_sql::plan::{Join, JoinKind, Op, Plan};
use albireo_types::Type;
use albireo_types::column::Layout;
use hashbrown::HashMap;

use super::Site;
use crate::distributed::settle::Operator;
use crate::lower::{has_summary, is_plain_integer, plain_var};
use crate::operator::join::keeps_unmatched_left;

/// Sending a fragment to a node, and starting it there.
pub const TASK: f64 = 300_000.0;
/// A stream from one task to another.
pub const STREAM: f64 = 100_000.0;
/// Encoding, encrypting, sending and reading back.
pub const SENT_BYTE: f64 = 3.0;
/// Opening a scan, for which a follower asks the leaders.
pub const SCAN_START: f64 = 40_000.0;
/// Reading from another node's replica, as a scan of shards that are not here does.
pub const FETCH_START: f64 = 300_000.0;
pub const FETCHED_BYTE: f64 = 6.0;

const SCANNED_ROW: f64 = 1.0;
const EXPRESSION: f64 = 1.5;
const TEXT_FUNCTION: f64 = 15.0;
const PROBED_ROW: f64 = 4.0;
const STORED_ROW: f64 = 20.0;
const GROUP: f64 = 25.0;
const SORTED_ROW: f64 = 60.0;

/// More than any real plan costs.
const DISFAVOURED: f64 = 1e13;

/// How many rows of the left side a row of the right side is taken to match, where nothing else tells.
const MATCHES_PER_KEY: f64 = 4.0;

/// What the operator will really give. That is less than the optimizer's estimate where a join sends its keys
/// down to the scan, or where a limit stops reading.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub rows: f64,
    /// Of a scan: the fraction of its rows that it has to look at.
    pub visited: f64,
    pub has_key_filter: bool,
}

/// Only a fraction of the rows have a value of `vars` that some join above wants.
#[derive(Clone)]
struct KeyFilter {
    vars: Vec<VarId>,
    fraction: f64,
}

/// By `Plan::id`.
pub fn estimate(root: &Operator) -> HashMap<usize, Estimate> {
    let mut estimates = HashMap::new();
    descend(root, Vec::new(), 1.0, &mut estimates);
    estimates
}

/// `read` is the fraction of the operator's rows that is asked for.
fn descend(
    operator: &Operator,
    mut filters: Vec<KeyFilter>,
    read: f64,
    estimates: &mut HashMap<usize, Estimate>,
) {
    let plan = &*operator.plan;
    filters.retain(|filter| filter.vars.iter().any(|var| plan.output.contains(var)));
    let passing: f64 = filters.iter().map(|filter| filter.fraction).product();
    let estimate = Estimate {
        rows: (plan.rows * passing * read).max(1.0),
        visited: read,
        has_key_filter: !filters.is_empty(),
    };
    estimates.insert(plan.id, estimate);

    let mut carry = |from: Option<VarId>, to: Option<VarId>| {
        for filter in &mut filters {
            if from.is_some_and(|from| filter.vars.contains(&from)) {
                filter.vars.extend(to);
            }
        }
    };
    let read = match (&plan.op, operator.inputs.as_slice()) {
        (Op::Join(join), [left, right]) => {
            for key in &join.keys {
                carry(plain_var(&key.left), plain_var(&key.right));
            }
            descend(right, filters.clone(), 1.0, estimates);
            filters.extend(own_filter(join, plan, &left.plan, &right.plan));
            return descend(left, filters, read, estimates);
        }
        (Op::Project { exprs, .. }, _) => {
            exprs
                .iter()
                .for_each(|(var, expr)| carry(Some(*var), plain_var(expr)));
            read
        }
        (Op::Aggregate(aggregation), [input]) => {
            let groups = aggregation.groups.iter();
            groups.for_each(|(var, expr)| carry(Some(*var), plain_var(expr)));
            f64::from(!has_summary(aggregation, &input.plan))
        }
        (Op::Filter { .. } | Op::Append { .. }, _) => read,
        (op, inputs) => {
            filters.clear();
            match operator
                .leading_rows
                .filter(|_| matches!(op, Op::Limit { .. }))
            {
                Some(rows) => (rows as f64 / inputs[0].plan.rows.max(1.0)).min(1.0),
                None => 1.0,
            }
        }
    };
    for input in &operator.inputs {
        descend(input, filters.clone(), read, estimates);
    }
}

fn own_filter(join: &Join, plan: &Plan, left: &Plan, right: &Plan) -> Option<KeyFilter> {
    let matched = match join.kind {
        kind if keeps_unmatched_left(kind) => return None,
        JoinKind::RightSemi | JoinKind::RightAnti => right.rows * MATCHES_PER_KEY,
        _ => plan.rows,
    };
    let keys = join.keys.iter().filter(|key| is_plain_integer(key));
    Some(KeyFilter {
        vars: keys.filter_map(|key| plain_var(&key.left)).collect(),
        fraction: (matched / left.rows.max(1.0)).min(1.0),
    })
}

pub fn scan_work(operator: &Operator, conditions: &[Expr], estimate: Estimate) -> f64 {
    // Each condition sees only the rows that those before it let through.
    let tests = conditions.len().min(2) + usize::from(estimate.has_key_filter);
    let text = conditions.iter().map(text_work).fold(0.0, f64::max);
    operator.table_rows * estimate.visited * (SCANNED_ROW * tests.max(1) as f64 + text)
}

/// What an expression costs for each row beyond a step on integers.
fn text_work(expr: &Expr) -> f64 {
    let is_text = |argument: &Expr| {
        Layout::of(argument.ty()) == Layout::Text && plain_var(argument).is_some()
    };
    let calls = expr.any(
        &mut |part| matches!(part, Expr::Call(_, arguments, _) if arguments.iter().any(is_text)),
    );
    f64::from(calls) * TEXT_FUNCTION
}

/// Of an operator with one input, or of a union.
pub fn work(plan: &Plan, input_rows: f64, rows: f64) -> f64 {
    let mut expressions = 0.0;
    plan.for_each_expr(|expr| expressions += EXPRESSION + text_work(expr));
    let own = match &plan.op {
        Op::Aggregate(aggregation) => {
            let columns = aggregation.groups.len() + aggregation.aggregates.len();
            (input_rows + rows * GROUP / EXPRESSION) * columns as f64
        }
        Op::Sort { keep: None, .. } | Op::Window(_) => input_rows * SORTED_ROW,
        _ => 0.0,
    };
    input_rows * expressions + own
}

/// Storing the right side, and then all the rest.
pub fn join_work(join: &Join, left_rows: f64, right_rows: f64, rows: f64) -> (f64, f64) {
    let pairs = if join.keys.is_empty() {
        left_rows * right_rows
    } else {
        rows
    };
    (right_rows * STORED_ROW, (left_rows + pairs) * PROBED_ROW)
}

pub fn row_bytes(types: impl Iterator<Item = Type>) -> f64 {
    let bytes = types.map(|ty| match Layout::of(ty) {
        Layout::Text | Layout::Bytes => 32,
        layout => layout.data_type().primitive_width().unwrap_or(16),
    });
    bytes.sum::<usize>().max(1) as f64
}

pub fn of_work(work: f64, site: &Site, tasks: usize) -> f64 {
    match site {
        Site::Coordinator => 2.0 * work,
        Site::Everywhere => work * (tasks as f64 + 1.0),
        Site::Spread(spread) => work * (1.0 + spread.share),
    }
}

/// What a forced distribution adds for each operator at the site.
pub fn site_penalty(distribution: Distribution, site: &Site) -> f64 {
    use Distribution::{Always, Broadcast, Shuffle};
    match (distribution, site) {
        (Always | Broadcast | Shuffle, Site::Coordinator) => DISFAVOURED,
        (Broadcast | Shuffle, Site::Everywhere) => DISFAVOURED,
        _ => 0.0,
    }
}

/// What it adds for an operator that merges partial results at the site.
pub fn merge_penalty(distribution: Distribution, site: &Site) -> f64 {
    match (distribution, site) {
        (Distribution::Shuffle, Site::Coordinator) => DISFAVOURED / 8.0,
        _ => 0.0,
    }
}

/// What it adds for an exchange that leads to the site.
pub fn exchange_penalty(distribution: Distribution, site: &Site) -> f64 {
    match (distribution, site) {
        (Distribution::Broadcast, Site::Spread(_)) | (Distribution::Shuffle, Site::Everywhere) => {
            DISFAVOURED / 8.0
        }
        _ => 0.0,
    }
}
