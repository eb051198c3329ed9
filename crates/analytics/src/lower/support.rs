//! The allow-list: which operators mean the same here as in the row executor.

use albireo_expr::{Expr, Volatility};
use albireo_sql::plan::{Op, Plan, Query, VarSet};

/// Compiling takes time with the square of an expression's depth.
const DEEPEST_EXPRESSION: usize = 200;

pub fn supports(plan: &Plan, query: &Query) -> bool {
    let mut supported = match &plan.op {
        Op::Scan(scan) => scan.key.is_none(),
        Op::Join(join) => {
            // Each pair would get its own copy of an array, where the row executor shares one.
            let mut vars = join.left.output.iter().chain(&join.right.output);
            let copies_arrays = join.keys.is_empty() && vars.any(|var| query.var_type(*var).array);
            !join.lateral && !copies_arrays
        }
        Op::Limit { ties, .. } => ties.is_empty(),
        Op::Filter { .. }
        | Op::Project { .. }
        | Op::Aggregate(_)
        | Op::Window(_)
        | Op::Sort { .. }
        | Op::DistinctOn { .. }
        | Op::Append { .. } => true,
        _ => false,
    };
    let columns = std::cell::LazyCell::new(|| {
        let mut columns = plan.available_vars();
        plan.inputs()
            .iter()
            .for_each(|input| columns.add_all(&input.available_vars()));
        columns
    });
    plan.for_each_expr(|expr| {
        supported = supported
            && is_shallow(expr, DEEPEST_EXPRESSION)
            && (!needs_statement(expr) || can_settle_beforehand(expr, &columns));
    });
    supported
}

fn is_shallow(expr: &Expr, depth: usize) -> bool {
    depth > 0
        && expr
            .children()
            .into_iter()
            .all(|child| is_shallow(child, depth - 1))
}

fn needs_statement(expr: &Expr) -> bool {
    expr.needs_session() || expr.has_subquery()
}

/// Whether every part that needs the session or a subquery is the same for all rows, so that lowering can
/// evaluate it.
fn can_settle_beforehand(expr: &Expr, columns: &VarSet) -> bool {
    if !columns.is_read_by(expr) && expr.volatility() != Volatility::Volatile {
        return true;
    }
    let mut alone = expr.clone();
    for child in alone.children_mut() {
        *child = Expr::null(child.ty());
    }
    !needs_statement(&alone)
        && expr
            .children()
            .into_iter()
            .all(|child| can_settle_beforehand(child, columns))
}
