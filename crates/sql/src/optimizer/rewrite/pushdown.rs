//! Moves each condition down to the first place where its variables are known.
//!
//! A condition that arrives from above is tested after those that were there before, which may be
//! what keeps it from raising an error.

use albireo_expr::{Expr, VarId};

use super::{add_filter, substitute, take};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::may_raise;
use crate::plan::{Aggregation, Join, JoinKind, Op, Plan, SetInput, VarSet};

impl Optimizer<'_> {
    /// Applies `arriving`, which must all be movable, to the plan's rows.
    pub(in crate::optimizer) fn push_down(&self, plan: &mut Plan, mut arriving: Vec<Expr>) {
        match &mut plan.op {
            Op::Scan(scan) if scan.filter.is_empty() => scan.filter = std::mem::take(&mut arriving),
            Op::Scan(scan) => scan.filter.append(&mut arriving),
            Op::Filter { input, conditions } => {
                let fixed = extract(conditions, |condition| !self.is_movable(condition));
                let mut movable = std::mem::take(conditions);
                movable.append(&mut arriving);
                *plan = take(input);
                self.push_down(plan, movable);
                arriving = fixed;
            }
            Op::Join(join) => arriving = self.push_into_join(join, arriving),
            Op::Aggregate(aggregation) => self.push_into_aggregation(aggregation, &mut arriving),
            Op::Append { inputs, vars } => {
                self.push_into_sets(inputs, vars, &std::mem::take(&mut arriving));
            }
            Op::SetOperation { inputs, vars, .. } => {
                let harmless = extract(&mut arriving, |condition| !condition.can_fail());
                self.push_into_sets(inputs.as_mut_slice(), vars, &harmless);
            }
            Op::With {
                definition, body, ..
            } => {
                self.push_down(&mut definition.plan, Vec::new());
                self.push_down(body, std::mem::take(&mut arriving));
            }
            _ => {
                let mut passing = take_passing(plan, &mut arriving);
                for input in plan.inputs_mut() {
                    self.push_down(input, std::mem::take(&mut passing));
                }
            }
        }
        add_filter(plan, arriving);
    }

    /// Gives the conditions that must be tested above the join.
    fn push_into_join(&self, join: &mut Join, mut arriving: Vec<Expr>) -> Vec<Expr> {
        let left = join.left.available_vars();
        let mut right = join.right.available_vars();
        let on_right_only = |condition: &Expr| !left.is_read_by(condition);
        let (mut to_left, mut to_right) = (Vec::new(), Vec::new());
        match join.kind {
            JoinKind::Inner => {
                let fixed = extract(&mut join.conditions, |condition| {
                    !self.is_movable(condition)
                });
                join.conditions.append(&mut arriving);
                to_left = extract(&mut join.conditions, |condition| {
                    !right.is_read_by(condition)
                });
                to_right = extract(&mut join.conditions, on_right_only);
                arriving = fixed;
            }
            JoinKind::Left | JoinKind::Semi | JoinKind::Anti | JoinKind::Mark(_) => {
                if join.kind == JoinKind::Semi {
                    to_left = extract(&mut join.conditions, |condition| {
                        !right.is_read_by(condition)
                            && !condition.can_fail()
                            && self.is_movable(condition)
                    });
                }
                let own = extract(&mut join.conditions, |condition| {
                    on_right_only(condition) && !self.is_volatile(condition)
                });
                add_filter(&mut join.right, own);
                if let JoinKind::Mark(mark) = join.kind {
                    right.insert(mark);
                }
                to_left.extend(extract(&mut arriving, |condition| {
                    !right.is_read_by(condition)
                }));
            }
            _ => {}
        }
        self.push_down(&mut join.left, to_left);
        self.push_down(&mut join.right, to_right);
        arriving
    }

    /// A condition on grouping columns keeps or drops whole groups. One that can fail stays, since the
    /// aggregation may stand for an EXCEPT that removes the offending rows.
    fn push_into_aggregation(&self, aggregation: &mut Aggregation, arriving: &mut Vec<Expr>) {
        let in_every_set = |position: usize| {
            let mut sets = aggregation.grouping_sets.iter().flat_map(|sets| &sets.sets);
            sets.all(|set| set.contains(&position))
        };
        let mut usable = VarSet::new();
        let mut blocked: VarSet = aggregation.aggregates.iter().map(|(var, _)| *var).collect();
        blocked.extend(aggregation.grouping_sets.iter().map(|sets| sets.set_number));
        for (position, (var, expr)) in aggregation.groups.iter().enumerate() {
            if in_every_set(position) && self.is_movable(expr) {
                usable.insert(*var);
            } else {
                blocked.insert(*var);
            }
        }
        // Without a grouping column there is a row even for an empty input.
        let mut passing = extract(arriving, |condition| {
            !usable.is_empty() && !blocked.is_read_by(condition) && !may_raise(condition)
        });
        for condition in &mut passing {
            substitute(condition, &aggregation.groups);
            self.fold(condition);
        }
        self.push_down(&mut aggregation.input, passing);
    }

    fn push_into_sets(&self, inputs: &mut [SetInput], vars: &[VarId], conditions: &[Expr]) {
        for input in inputs {
            let mut own = conditions.to_vec();
            for condition in &mut own {
                condition.substitute(&mut |var| {
                    let position = vars.iter().position(|other| *other == var)?;
                    Some(self.var_expr(input.vars[position]))
                });
            }
            self.push_down(&mut input.plan, own);
        }
    }
}

/// Takes the conditions that may pass an operator with one input unchanged.
fn take_passing(plan: &Plan, arriving: &mut Vec<Expr>) -> Vec<Expr> {
    if arriving.is_empty() {
        return Vec::new();
    }
    // These look at several rows together, so a condition must keep or drop all that share the keys.
    let keys: &[Expr] = match &plan.op {
        Op::Window(window) => &window.partition_by,
        Op::DistinctOn { keys, .. } => keys,
        Op::Sort { .. } | Op::Lock(_) => return std::mem::take(arriving),
        Op::Project { .. } | Op::Expand { .. } => {
            let defined: VarSet = plan.defined_vars().into_iter().collect();
            return extract(arriving, |condition| !defined.is_read_by(condition));
        }
        _ => return Vec::new(),
    };
    let mut blocked = plan.available_vars();
    keys.iter()
        .filter_map(Expr::as_var)
        .for_each(|var| blocked.remove(var));
    extract(arriving, |condition| !blocked.is_read_by(condition))
}

fn extract(conditions: &mut Vec<Expr>, mut test: impl FnMut(&Expr) -> bool) -> Vec<Expr> {
    conditions
        .extract_if(.., |condition| test(condition))
        .collect()
}
