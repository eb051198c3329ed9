//! The parts that all operators have: inputs, expressions and variables.

use albireo_expr::{Expr, FrameBound, VarId};
use smallvec::{SmallVec, smallvec};

use super::{Access, JoinKind, KeyMatch, Op, Plan, VarSet};

/// Lists an operator's inputs, by shared or by mutable reference.
macro_rules! inputs {
    ($plan:expr, $iter:ident $(, $mutable:tt)?) => {
        match &$($mutable)? $plan.op {
            Op::Values { .. } | Op::Scan(_) | Op::SystemScan { .. } | Op::CteScan { .. } => {
                SmallVec::new()
            }
            Op::Filter { input, .. }
            | Op::Project { input, .. }
            | Op::Expand { input, .. }
            | Op::Sort { input, .. }
            | Op::Limit { input, .. }
            | Op::DistinctOn { input, .. } => smallvec![&$($mutable)? **input],
            Op::Join(join) => smallvec![&$($mutable)? join.left, &$($mutable)? join.right],
            Op::Aggregate(aggregation) => smallvec![&$($mutable)? aggregation.input],
            Op::Window(window) => smallvec![&$($mutable)? window.input],
            Op::Append { inputs, .. } => {
                inputs.$iter().map(|input| &$($mutable)? input.plan).collect()
            }
            Op::SetOperation { inputs, .. } | Op::Recursive { inputs, .. } => {
                inputs.$iter().map(|input| &$($mutable)? input.plan).collect()
            }
            Op::With { definition, body, .. } => {
                smallvec![&$($mutable)? definition.plan, &$($mutable)? **body]
            }
            Op::Lock(lock) => smallvec![&$($mutable)? lock.input],
            Op::Insert(insert) => smallvec![&$($mutable)? insert.input],
            Op::Update(update) => smallvec![&$($mutable)? update.input],
            Op::Delete(delete) => smallvec![&$($mutable)? delete.input],
        }
    };
}

/// Visits an operator's own expressions, by shared or by mutable reference.
macro_rules! expressions {
    ($plan:expr, $visit:ident, $iter:ident $(, $mutable:tt)?) => {
        match &$($mutable)? $plan.op {
            Op::Values { rows, .. } => rows.$iter().flatten().for_each($visit),
            Op::Scan(scan) => {
                scan.filter.$iter().for_each(&mut $visit);
                if let Access::Index(access) = &$($mutable)? scan.access {
                    for key in access.keys.prefix.$iter() {
                        if let KeyMatch::Equal(expr) | KeyMatch::AnyOf(expr) = key {
                            $visit(expr);
                        }
                    }
                    for bound in access.keys.lower.$iter().chain(access.keys.upper.$iter()) {
                        $visit(&$($mutable)? bound.value);
                    }
                }
            }
            Op::Filter { conditions: exprs, .. } | Op::DistinctOn { keys: exprs, .. } => {
                exprs.$iter().for_each($visit)
            }
            Op::Project { exprs, .. } => exprs.$iter().for_each(|(_, expr)| $visit(expr)),
            Op::Expand { calls, .. } => {
                calls.$iter().flat_map(|call| call.arguments.$iter()).for_each($visit)
            }
            Op::Join(join) => {
                for key in join.keys.$iter() {
                    $visit(&$($mutable)? key.left);
                    $visit(&$($mutable)? key.right);
                }
                join.conditions.$iter().for_each($visit);
            }
            Op::Aggregate(aggregation) => {
                aggregation.groups.$iter().for_each(|(_, expr)| $visit(expr));
                for (_, call) in aggregation.aggregates.$iter() {
                    call.arguments.$iter().chain(call.filter.$iter()).for_each(&mut $visit);
                    call.order_by.$iter().for_each(|key| $visit(&$($mutable)? key.expr));
                }
            }
            Op::Window(window) => {
                window.partition_by.$iter().for_each(&mut $visit);
                window.order_by.$iter().for_each(|key| $visit(&$($mutable)? key.expr));
                for (_, call) in window.calls.$iter() {
                    call.arguments.$iter().chain(call.filter.$iter()).for_each(&mut $visit);
                    for bound in [&$($mutable)? call.frame.start, &$($mutable)? call.frame.end] {
                        if let FrameBound::Preceding(expr) | FrameBound::Following(expr) = bound {
                            $visit(expr);
                        }
                    }
                }
            }
            Op::Sort { keys, keep, .. } => {
                keys.$iter().for_each(|key| $visit(&$($mutable)? key.expr));
                keep.$iter().for_each($visit);
            }
            Op::Limit { count, offset, ties, .. } => {
                count.$iter().chain(offset.$iter()).chain(ties.$iter()).for_each($visit)
            }
            Op::Insert(insert) => {
                insert.values.$iter().for_each(&mut $visit);
                insert.new.checks.$iter().for_each(|(_, expr)| $visit(expr));
                for update in insert.on_conflict.$iter().flat_map(|clause| clause.update.$iter()) {
                    update.assignments.$iter().for_each(|(_, expr)| $visit(expr));
                    update.condition.$iter().for_each(&mut $visit);
                }
            }
            Op::Update(update) => {
                update.assignments.$iter().for_each(|(_, expr)| $visit(expr));
                update.new.checks.$iter().for_each(|(_, expr)| $visit(expr));
            }
            Op::SystemScan { .. }
            | Op::CteScan { .. }
            | Op::Append { .. }
            | Op::SetOperation { .. }
            | Op::With { .. }
            | Op::Recursive { .. }
            | Op::Lock(_)
            | Op::Delete(_) => {}
        }
    };
}

impl Plan {
    /// The plans directly below. A join's are left then right, and a `With`'s definition then body.
    pub fn inputs(&self) -> SmallVec<[&Plan; 2]> {
        inputs!(self, iter)
    }

    pub fn inputs_mut(&mut self) -> SmallVec<[&mut Plan; 2]> {
        inputs!(self, iter_mut, mut)
    }

    /// Visits this operator and all below it, parents first. Subqueries are not entered.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Plan)) {
        visit(self);
        for input in self.inputs() {
            input.walk(visit);
        }
    }

    pub fn walk_mut(&mut self, visit: &mut impl FnMut(&mut Plan)) {
        visit(self);
        for input in self.inputs_mut() {
            input.walk_mut(visit);
        }
    }

    pub fn operator_count(&self) -> usize {
        let mut count = 0;
        self.walk(&mut |_| count += 1);
        count
    }

    /// Whether this operator or one below it passes the test.
    pub fn any(&self, test: &mut impl FnMut(&Plan) -> bool) -> bool {
        test(self) || self.inputs().into_iter().any(|input| input.any(test))
    }

    /// Visits the whole expressions of this one operator.
    pub fn for_each_expr<'a>(&'a self, mut visit: impl FnMut(&'a Expr)) {
        expressions!(self, visit, iter)
    }

    pub fn for_each_expr_mut(&mut self, mut visit: impl FnMut(&mut Expr)) {
        expressions!(self, visit, iter_mut, mut)
    }

    /// Visits the variables that this one operator defines.
    pub fn for_each_defined(&self, mut visit: impl FnMut(VarId)) {
        let mut all = |vars: &[VarId]| vars.iter().copied().for_each(&mut visit);
        match &self.op {
            Op::Values { vars, .. }
            | Op::Append { vars, .. }
            | Op::SetOperation { vars, .. }
            | Op::Recursive { vars, .. } => all(vars),
            Op::Scan(scan) => {
                all(scan.key.as_slice());
                scan.columns.iter().for_each(|(_, var)| visit(*var));
            }
            Op::SystemScan { columns, .. } | Op::CteScan { columns, .. } => {
                columns.iter().for_each(|(_, var)| visit(*var));
            }
            Op::Project { exprs, .. } => exprs.iter().for_each(|(var, _)| visit(*var)),
            Op::Expand {
                calls, ordinality, ..
            } => {
                calls.iter().for_each(|call| all(&call.vars));
                all(ordinality.as_slice());
            }
            Op::Join(join) => {
                if let JoinKind::Mark(var) = join.kind {
                    visit(var);
                }
            }
            Op::Aggregate(aggregation) => {
                aggregation.groups.iter().for_each(|(var, _)| visit(*var));
                aggregation
                    .aggregates
                    .iter()
                    .for_each(|(var, _)| visit(*var));
                aggregation
                    .grouping_sets
                    .iter()
                    .for_each(|sets| visit(sets.set_number));
            }
            Op::Window(window) => window.calls.iter().for_each(|(var, _)| visit(*var)),
            Op::Lock(lock) => lock
                .targets
                .iter()
                .for_each(|lock| all(&lock.target.columns)),
            Op::Insert(insert) => {
                all(&insert.new.vars);
                for update in insert.on_conflict.iter().flat_map(|clause| &clause.update) {
                    all(&update.existing);
                    all(&update.excluded);
                }
            }
            Op::Update(update) => {
                all(&update.target.columns);
                all(&update.new.vars);
            }
            Op::Delete(delete) => all(&delete.target.columns),
            Op::Filter { .. }
            | Op::Sort { .. }
            | Op::Limit { .. }
            | Op::DistinctOn { .. }
            | Op::With { .. } => {}
        }
    }

    /// Visits the variables that this one operator reads, in expressions or by name.
    pub fn for_each_read(&self, mut visit: impl FnMut(VarId)) {
        self.for_each_expr(|expr| expr.for_each_var(&mut visit));
        let inputs = match &self.op {
            Op::Append { inputs, .. } => inputs.as_slice(),
            Op::SetOperation { inputs, .. } | Op::Recursive { inputs, .. } => inputs.as_slice(),
            Op::With { definition, .. } => std::slice::from_ref(&**definition),
            Op::Lock(lock) => return lock.targets.iter().for_each(|lock| visit(lock.target.key)),
            Op::Update(update) => return visit(update.target.key),
            Op::Delete(delete) => return visit(delete.target.key),
            _ => return,
        };
        inputs
            .iter()
            .flat_map(|input| &input.vars)
            .copied()
            .for_each(visit);
    }

    /// The variables that this one operator defines.
    pub fn defined_vars(&self) -> Vec<VarId> {
        let mut vars = Vec::new();
        self.for_each_defined(|var| vars.push(var));
        vars
    }

    /// The inputs whose variables this operator lets through.
    pub fn transparent_inputs(&self) -> SmallVec<[&Plan; 2]> {
        match &self.op {
            Op::Aggregate(_)
            | Op::Append { .. }
            | Op::SetOperation { .. }
            | Op::Recursive { .. } => SmallVec::new(),
            Op::With { body, .. } => smallvec![&**body],
            Op::Join(join) => match join.kind {
                JoinKind::Semi | JoinKind::Anti | JoinKind::Mark(_) => smallvec![&join.left],
                JoinKind::RightSemi | JoinKind::RightAnti => smallvec![&join.right],
                _ => self.inputs(),
            },
            _ => self.inputs(),
        }
    }

    /// Every variable that the plan could offer to the operator above. Unlike `output`, this does not
    /// depend on the optimizer having run.
    pub fn available_vars(&self) -> VarSet {
        fn collect(plan: &Plan, vars: &mut VarSet) {
            plan.for_each_defined(|var| vars.insert(var));
            for input in plan.transparent_inputs() {
                collect(input, vars);
            }
        }
        let mut vars = VarSet::new();
        collect(self, &mut vars);
        vars
    }

    /// The variables that the plan reads from an enclosing lateral join or subquery.
    pub fn free_vars(&self) -> VarSet {
        let (mut read, mut defined) = (VarSet::new(), VarSet::new());
        self.walk(&mut |plan| {
            plan.for_each_read(|var| read.insert(var));
            plan.for_each_defined(|var| defined.insert(var));
        });
        read.remove_all(&defined);
        read
    }
}
