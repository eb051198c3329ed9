//! A tree of joins as relations and the conditions between them.
//!
//! Inner joins dissolve into free relations. The right side of a left, semi, anti, mark or lateral join
//! becomes an attached relation: it acts on each left row by itself, so it may be joined at any point
//! after the relations that its own conditions read.
//!
//! Variables that inner joins equate form a class. Any two members may be joined directly, and what
//! restricts one member restricts them all.

use albireo_expr::{Expr, VarId};

use super::Chosen;
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::{conjuncts, equality, equality_both_ways, equals};
use crate::optimizer::analysis::may_raise;
use crate::optimizer::analysis::properties::for_each_fact;
use crate::optimizer::rewrite::take;
use crate::plan::{JoinKind, Op, Plan, VarSet};

/// For one variable. Telling which of them a relation already has takes quadratic time.
const MAX_SPREAD_RESTRICTIONS: usize = 16;

/// Relations, by position.
pub type Set = u128;

pub struct Relation {
    pub plan: Plan,
    pub vars: VarSet,
    pub attachment: Option<Attachment>,
    /// How it is read when it is not looked up.
    pub chosen: Chosen,
}

pub struct Attachment {
    pub kind: JoinKind,
    pub conditions: Vec<Expr>,
    pub lateral: bool,
    pub requires: Set,
}

pub struct Predicate {
    pub condition: Expr,
    pub reads: Set,
    /// Conditions that were derived from it, and are tested earlier.
    pub implied: Vec<Expr>,
}

pub struct Member {
    pub relation: usize,
    pub var: Expr,
}

#[derive(Default)]
pub struct JoinGraph {
    pub relations: Vec<Relation>,
    pub predicates: Vec<Predicate>,
    pub classes: Vec<Vec<Member>>,
}

pub fn single(relation: usize) -> Set {
    1 << relation
}

pub fn members(mut set: Set) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let first = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(first)
    })
}

pub fn is_reorderable(plan: &Plan) -> bool {
    matches!(&plan.op, Op::Join(join) if join.kind != JoinKind::Full)
}

impl JoinGraph {
    pub fn relations_in(&self, vars: &VarSet) -> Set {
        let relations = self.relations.iter().enumerate();
        relations
            .filter(|(_, relation)| relation.vars.intersects(vars))
            .map(|(position, _)| single(position))
            .sum()
    }

    pub fn read_by(&self, expr: &Expr) -> Set {
        self.relations_in(&VarSet::of(expr))
    }

    pub fn vars_of(&self, set: Set) -> VarSet {
        let mut vars = VarSet::new();
        members(set).for_each(|relation| vars.add_all(&self.relations[relation].vars));
        vars
    }

    /// The relation, if the set is one free relation.
    fn free_relation(&self, set: Set) -> Option<usize> {
        members(set)
            .next()
            .filter(|first| set == single(*first) && self.relations[*first].attachment.is_none())
    }

    fn add_relation(&mut self, plan: Plan, attachment: Option<Attachment>) {
        let mut vars = plan.available_vars();
        if let Some(Attachment {
            kind: JoinKind::Mark(mark),
            ..
        }) = attachment
        {
            vars.insert(mark);
        }
        self.relations.push(Relation {
            plan,
            vars,
            attachment,
            chosen: Chosen::default(),
        });
    }

    fn class_of(&self, var: &Expr) -> Option<usize> {
        let var = var.as_var()?;
        self.classes
            .iter()
            .position(|class| class.iter().any(|member| member.var.as_var() == Some(var)))
    }

    /// Tells whether the condition equates variables of two free relations.
    fn add_to_class(&mut self, condition: &Expr) -> bool {
        let member = |var: &Expr| {
            let relation = self
                .free_relation(self.read_by(var))
                .filter(|_| var.as_var().is_some())?;
            Some(Member {
                relation,
                var: var.clone(),
            })
        };
        let Some((a, b)) = equality(condition).and_then(|(a, b)| member(a).zip(member(b))) else {
            return false;
        };
        if a.relation == b.relation {
            return false;
        }
        match (self.class_of(&a.var), self.class_of(&b.var)) {
            (None, None) => self.classes.push(vec![a, b]),
            (Some(class), None) => self.classes[class].push(b),
            (None, Some(class)) => self.classes[class].push(a),
            (Some(first), Some(second)) if first != second => {
                let merged = self.classes.remove(first.max(second));
                self.classes[first.min(second)].extend(merged);
            }
            _ => {}
        }
        true
    }
}

impl Optimizer<'_> {
    pub(super) fn join_graph(&self, plan: Plan) -> JoinGraph {
        let mut graph = JoinGraph::default();
        let mut conditions = Vec::new();
        self.collect(plan, &mut graph, &mut conditions, &mut (Set::BITS - 1));
        for condition in conditions {
            if graph.add_to_class(&condition) {
                continue;
            }
            let reads = graph.read_by(&condition);
            match graph.free_relation(reads).or((reads == 0).then_some(0)) {
                Some(relation) => {
                    self.push_down(&mut graph.relations[relation].plan, vec![condition])
                }
                None => graph.predicates.push(Predicate {
                    condition,
                    reads,
                    implied: Vec::new(),
                }),
            }
        }
        self.equate_within_relations(&mut graph);
        self.derive_from_disjunctions(&mut graph);
        self.spread_restrictions(&mut graph);
        graph
    }

    /// Joins beyond `room` stay inside a relation, and are ordered separately.
    fn collect(
        &self,
        mut plan: Plan,
        graph: &mut JoinGraph,
        conditions: &mut Vec<Expr>,
        room: &mut u32,
    ) {
        match &mut plan.op {
            Op::Filter {
                input,
                conditions: own,
            } if *room > 0
                && is_reorderable(input)
                && own.iter().all(|own| self.is_movable(own)) =>
            {
                self.collect(take(input), graph, conditions, room);
                conditions.append(own);
            }
            Op::Join(join) if *room > 0 && join.kind != JoinKind::Full => {
                *room -= 1;
                if join.kind == JoinKind::Right {
                    std::mem::swap(&mut join.left, &mut join.right);
                    join.kind = JoinKind::Left;
                }
                self.collect(take(&mut join.left), graph, conditions, room);
                if join.kind == JoinKind::Inner && !join.lateral {
                    self.collect(take(&mut join.right), graph, conditions, room);
                    return conditions.append(&mut join.conditions);
                }
                let mut read = if join.lateral {
                    join.right.free_vars()
                } else {
                    VarSet::new()
                };
                join.conditions
                    .iter()
                    .for_each(|condition| read.add_reads(condition));
                let attachment = Attachment {
                    kind: join.kind,
                    conditions: std::mem::take(&mut join.conditions),
                    lateral: join.lateral,
                    requires: graph.relations_in(&read),
                };
                graph.add_relation(take(&mut join.right), Some(attachment));
            }
            _ => graph.add_relation(plan, None),
        }
    }

    /// Leaves each class one member in each relation, so that a join needs one equality for it.
    fn equate_within_relations(&self, graph: &mut JoinGraph) {
        for class in &mut graph.classes {
            class.sort_by_key(|member| member.relation);
            class.dedup_by(|later, first| {
                let is_repeat = later.relation == first.relation;
                if is_repeat {
                    let equal = equals(first.var.clone(), later.var.clone());
                    self.push_down(&mut graph.relations[first.relation].plan, vec![equal]);
                }
                is_repeat
            });
        }
    }

    /// `(a.x = 1 AND b.y = 2) OR (a.x = 3 AND b.y = 4)` implies `a.x = 1 OR a.x = 3`.
    fn derive_from_disjunctions(&self, graph: &mut JoinGraph) {
        let mut predicates = std::mem::take(&mut graph.predicates);
        for predicate in &mut predicates {
            let Expr::Or(arms) = &predicate.condition else {
                continue;
            };
            for relation in members(predicate.reads)
                .filter_map(|set| graph.free_relation(single(set)))
                .collect::<Vec<_>>()
            {
                let is_local =
                    |part: &&Expr| graph.read_by(part) == single(relation) && !may_raise(part);
                let narrowed = arms.iter().map(|arm| {
                    let parts: Vec<Expr> =
                        conjuncts(arm).iter().filter(is_local).cloned().collect();
                    (!parts.is_empty()).then(|| Expr::and(parts))
                });
                if let Some(arms) = narrowed.collect::<Option<Vec<_>>>() {
                    let mut implied = vec![Expr::or(arms)];
                    self.simplify_conditions(&mut implied);
                    predicate.implied.extend(implied.iter().cloned());
                    self.push_down(&mut graph.relations[relation].plan, implied);
                }
            }
        }
        graph.predicates = predicates;
    }

    fn spread_restrictions(&self, graph: &mut JoinGraph) {
        let all = graph.vars_of(Set::MAX >> (Set::BITS as usize - graph.relations.len()));
        for class in &graph.classes {
            let known: Vec<(VarId, Expr)> = class
                .iter()
                .flat_map(|member| {
                    restrictions(&graph.relations[member.relation].plan, &member.var, &all)
                })
                .collect();
            for member in class {
                self.restrict(
                    &mut graph.relations[member.relation].plan,
                    &member.var,
                    &known,
                    &all,
                );
            }
        }
        // A right row whose key no left row can have is of no use to any kind of join.
        for position in 0..graph.relations.len() {
            let Some(attachment) = &graph.relations[position].attachment else {
                continue;
            };
            let mut derived = Vec::new();
            for (outer, own) in attachment.conditions.iter().flat_map(equality_both_ways) {
                if let Some(source) = graph.free_relation(graph.read_by(outer))
                    && own.as_var().is_some()
                    && graph.read_by(own) == single(position)
                {
                    derived.push((
                        own.clone(),
                        restrictions(&graph.relations[source].plan, outer, &all),
                    ));
                }
            }
            for (own, known) in derived {
                self.restrict(&mut graph.relations[position].plan, &own, &known, &all);
            }
        }
    }

    fn restrict(&self, plan: &mut Plan, target: &Expr, known: &[(VarId, Expr)], all: &VarSet) {
        if known.is_empty() {
            return;
        }
        let present = restrictions(plan, target, all);
        let mut added = Vec::new();
        for (source, condition) in known {
            let mut condition = condition.clone();
            condition.substitute(&mut |var| (var == *source).then(|| target.clone()));
            if !added.contains(&condition) && !present.iter().any(|(_, other)| *other == condition)
            {
                added.push(condition);
            }
        }
        self.push_down(plan, added);
    }
}

/// Comparisons of the variable with values that are constant while the joins run.
fn restrictions(plan: &Plan, column: &Expr, all: &VarSet) -> Vec<(VarId, Expr)> {
    let mut found = Vec::new();
    let Some(var) = column.as_var() else {
        return found;
    };
    let mut local = all.clone();
    plan.walk(&mut |plan| plan.for_each_defined(|var| local.insert(var)));
    for_each_fact(plan, &mut |fact| {
        let is_comparison = matches!(fact, Expr::Compare(..) | Expr::InSet(..) | Expr::InList(..));
        let operands = fact.children();
        let mut varying = operands.iter().filter(|operand| local.is_read_by(operand));
        if is_comparison
            && found.len() < MAX_SPREAD_RESTRICTIONS
            && varying
                .next()
                .is_some_and(|operand| operand.as_var() == Some(var))
            && varying.next().is_none()
            && !may_raise(fact)
            && fact.volatility() != albireo_expr::Volatility::Volatile
        {
            found.push((var, fact.clone()));
        }
    });
    found
}
