//! The rows and cost of joining two sets of a graph's relations.
//!
//! Everything that needs expressions or statistics is worked out once, so that the search only combines
//! bit sets and numbers.

use albireo_expr::{CompareOp, Expr, VarId};
use albireo_schema::{IndexPlacement, ShardMethod};
use albireo_types::ColumnId;
use smallvec::SmallVec;

use super::access::Stores;
use super::cost;
use super::index_match::IndexMatch;
use super::join_graph::{JoinGraph, Set, members, single};
use super::routing::Routing;
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::{comparison_of, equality, hashable};
use crate::optimizer::analysis::properties::column_var;
use crate::optimizer::estimate::{Matches, clamp_rows};
use crate::plan::{JoinKind, Op, Scan};

/// Lookups end a vectorized pipeline, and cost dearly when the estimate that chose them is too low.
const LOOKUP_AFTER_COLUMNS_RISK: f64 = 8.0;
const LOOKUP_RANGE_SHARE: f64 = 0.05;

/// A position in `Model::steps`. The first steps are the relations.
pub type StepId = usize;

/// A way to produce the join of a set of relations.
#[derive(Clone, Copy)]
pub struct Step {
    pub set: Set,
    pub rows: f64,
    pub cost: f64,
    pub vectorized: bool,
    /// How many columns it carries.
    pub width: f64,
    /// `None` for a single relation. An attached relation is always the second.
    pub join: Option<(StepId, StepId, Method)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    StoreSecond,
    StoreFirst,
    /// The second is a lateral relation, run for each row of the first.
    Repeat,
    /// The second is a table, read through an index for each row of the first.
    LookUpSecond,
    /// A semi join that looks the first up for each distinct key of the second.
    LookUpFirst,
}

struct Attached {
    kind: JoinKind,
    requires: Set,
    lateral: bool,
    matches: Matches,
    has_key: bool,
    /// The cost of finding the one required relation's rows for one key of this one.
    reverse_lookup: Option<f64>,
}

struct Link {
    reads: Set,
    selectivity: f64,
    /// What the two sides of an equality read.
    sides: Option<(Set, Set)>,
}

/// What can narrow one key column of an index.
struct KeyPart {
    /// The scan's own filter fixes it.
    constant: bool,
    /// Each of these sets gives a value for it.
    equal: SmallVec<[Set; 4]>,
    bounded: SmallVec<[Set; 2]>,
    share: f64,
}

struct IndexLookup {
    parts: Vec<KeyPart>,
    unique: bool,
    /// Whether it leads to the rows themselves, and not to entries.
    finds_rows: bool,
    /// How many leading parts need values, before it is known in which shard to look.
    routed_by: usize,
    round_trip: f64,
    table_rows: f64,
}

impl IndexLookup {
    /// The cost for one outer row, if `outer` narrows the range at all.
    fn cost(&self, outer: Set, first_match: bool) -> Option<f64> {
        let supplies = |sources: &[Set]| sources.iter().any(|source| source & !outer == 0);
        let (mut entries, mut is_joined, mut is_whole) = (self.table_rows, false, true);
        for (position, part) in self.parts.iter().enumerate() {
            if part.constant || supplies(&part.equal) {
                is_joined |= supplies(&part.equal);
                entries *= part.share;
                continue;
            }
            if position < self.routed_by {
                return None;
            }
            if supplies(&part.bounded) {
                is_joined = true;
                entries *= LOOKUP_RANGE_SHARE;
            }
            is_whole = false;
            break;
        }
        let fetch = if self.finds_rows { 0.0 } else { cost::GET };
        let travel = self.round_trip * if self.finds_rows { 1.0 } else { 2.0 };
        let entries = if first_match { entries.sqrt() } else { entries };
        is_joined.then(|| match self.unique && is_whole {
            true => travel + cost::GET + fetch,
            false => travel + cost::SEEK + entries.max(1.0) * (cost::ROW + fetch),
        })
    }
}

pub struct Model {
    pub steps: Vec<Step>,
    neighbors: Vec<Set>,
    attached: Vec<Option<Attached>>,
    lookups: Vec<Vec<IndexLookup>>,
    links: Vec<Link>,
    /// For each class, its relations and each one's domain, smallest first.
    classes: Vec<(Set, Vec<(Set, f64)>)>,
    /// Pairs of relations that several classes join, and by how much those depend on each other.
    composite_keys: Vec<(Set, f64)>,
}

/// What joining two sets has to test.
struct Crossing {
    selectivity: f64,
    has_key: bool,
}

impl Model {
    pub fn relation_count(&self) -> usize {
        self.neighbors.len()
    }

    pub fn add(&mut self, step: Step) -> StepId {
        self.steps.push(step);
        self.steps.len() - 1
    }

    pub fn neighbors(&self, set: Set) -> Set {
        members(set).fold(0, |all, relation| all | self.neighbors[relation])
    }

    /// What can be reached inside `within` from its first relation.
    pub fn component(&self, within: Set) -> Set {
        let mut reached = within & within.wrapping_neg();
        let mut frontier = reached;
        while frontier != 0 {
            frontier = self.neighbors(frontier) & within & !reached;
            reached |= frontier;
        }
        reached
    }

    fn connect(&mut self, set: Set) {
        members(set).for_each(|relation| self.neighbors[relation] |= set);
    }

    fn attachment(&self, step: StepId) -> Option<&Attached> {
        self.attached.get(step)?.as_ref()
    }

    pub fn join_either_way(&self, a: StepId, b: StepId) -> Option<Step> {
        let (first, second) = if self.attachment(a).is_some() {
            (b, a)
        } else {
            (a, b)
        };
        let crossing = self.crossing(first, second)?;
        let mut options = [
            self.join(first, second, Method::StoreSecond, &crossing),
            self.join(first, second, Method::StoreFirst, &crossing),
            self.join(first, second, Method::LookUpSecond, &crossing),
            None,
            None,
        ];
        if self.attachment(second).is_some() {
            options[3] = self.join(first, second, Method::Repeat, &crossing);
            options[4] = self.join(first, second, Method::LookUpFirst, &crossing);
        } else {
            options[3] = self.join(second, first, Method::LookUpSecond, &crossing);
        }
        options
            .into_iter()
            .flatten()
            .min_by(|a, b| a.cost.total_cmp(&b.cost))
    }

    /// Only the row executor's joins keep the order of their first input.
    pub fn join_in_order(&self, first: StepId, relation: usize) -> Option<Step> {
        let crossing = self.crossing(first, relation)?;
        let methods = [Method::LookUpSecond, Method::Repeat, Method::StoreSecond].into_iter();
        let steps = methods.filter_map(|method| self.join(first, relation, method, &crossing));
        steps
            .filter(|step| !step.vectorized)
            .min_by(|a, b| a.cost.total_cmp(&b.cost))
    }

    /// `None` if the two cannot be joined yet.
    fn crossing(&self, first: StepId, second: StepId) -> Option<Crossing> {
        let (a, b) = (self.steps[first].set, self.steps[second].set);
        let attached = self.attachment(second);
        if self.attachment(first).is_some()
            || attached.is_some_and(|attached| attached.requires & !a != 0)
        {
            return None;
        }
        let mut crossing = Crossing {
            selectivity: 1.0,
            has_key: attached.is_some_and(|attached| attached.has_key),
        };
        for link in self
            .links
            .iter()
            .filter(|link| becomes_known(link.reads, a, b, attached.is_some()))
        {
            crossing.selectivity *= link.selectivity;
            let splits =
                |(x, y): (Set, Set)| (x & !a == 0 && y & !b == 0) || (x & !b == 0 && y & !a == 0);
            crossing.has_key |= attached.is_none() && link.sides.is_some_and(splits);
        }
        for (_, class) in self
            .classes
            .iter()
            .filter(|(set, _)| set & a != 0 && set & b != 0)
        {
            let domain = |side: Set| {
                class
                    .iter()
                    .find(|(set, _)| set & side != 0)
                    .map_or(1.0, |(_, domain)| *domain)
            };
            crossing.selectivity /= domain(a).max(domain(b));
            crossing.has_key = true;
        }
        let composite = self
            .composite_keys
            .iter()
            .filter(|(pair, _)| pair & a != 0 && pair & b != 0);
        crossing.selectivity *= composite.map(|(_, factor)| *factor).fold(1.0, f64::max);
        Some(crossing)
    }

    fn join(
        &self,
        first: StepId,
        second: StepId,
        method: Method,
        crossing: &Crossing,
    ) -> Option<Step> {
        let (a, b) = (&self.steps[first], &self.steps[second]);
        let attached = self.attachment(second);
        let kind = attached.map_or(JoinKind::Inner, |attached| attached.kind);
        if attached.is_some_and(|attached| attached.lateral) != (method == Method::Repeat) {
            return None;
        }
        let only_tests = matches!(kind, JoinKind::Semi | JoinKind::Anti | JoinKind::Mark(_));
        let growth = attached.map_or(b.rows, |attached| attached.matches.growth(kind));
        let rows = clamp_rows(a.rows * growth * crossing.selectivity.min(1.0));
        let width = a.width + if only_tests { 0.0 } else { b.width };
        let risk = |outer: &Step| {
            if outer.vectorized {
                LOOKUP_AFTER_COLUMNS_RISK
            } else {
                1.0
            }
        };
        let mut vectorized = false;
        let cost = match method {
            Method::StoreFirst if matches!(kind, JoinKind::Mark(_)) => return None,
            Method::StoreFirst | Method::StoreSecond => {
                vectorized = a.vectorized || b.vectorized;
                let (probed, stored) = if method == Method::StoreFirst {
                    (b, a)
                } else {
                    (a, b)
                };
                a.cost + b.cost + stored_join_cost(probed, stored, crossing.has_key)
            }
            Method::Repeat => a.cost + a.rows * (b.cost + cost::SUBPLAN_CALL),
            Method::LookUpSecond => {
                let indexes = self.lookups.get(second)?.iter();
                let each = indexes
                    .filter_map(|index| index.cost(a.set, only_tests))
                    .reduce(f64::min)?;
                a.cost + a.rows * each * risk(a)
            }
            Method::LookUpFirst => {
                let attached =
                    attached.filter(|attached| attached.requires == a.set && a.join.is_none())?;
                b.cost + b.rows * (attached.reverse_lookup? + cost::STORED_ROW) * risk(b)
            }
        };
        let output = cost::pass(rows, vectorized) + rows * width * cost::JOINED_VALUE;
        Some(Step {
            set: a.set | b.set,
            rows,
            cost: cost + output,
            vectorized,
            width,
            join: Some((first, second, method)),
        })
    }
}

fn stored_join_cost(probed: &Step, stored: &Step, has_key: bool) -> f64 {
    let vectorized = probed.vectorized || stored.vectorized;
    let handed_over = |side: &Step| {
        if vectorized && !side.vectorized {
            side.rows * cost::STORED_ROW
        } else {
            0.0
        }
    };
    let matching = match has_key {
        true => cost::hash_join(probed.rows, stored.rows, vectorized),
        false => cost::nested_loop(probed.rows, stored.rows, vectorized),
    };
    matching
        + handed_over(probed)
        + handed_over(stored)
        + stored.rows * stored.width * cost::JOINED_VALUE
}

/// Whether joining `a` with `b` is the first chance to test a condition. An attached relation's
/// variables are known only once it is joined.
pub fn becomes_known(reads: Set, a: Set, b: Set, b_is_attached: bool) -> bool {
    reads & !(a | b) == 0 && reads & b != 0 && (b_is_attached || reads & a != 0)
}

impl Optimizer<'_> {
    pub(super) fn join_model(&self, graph: &JoinGraph) -> Model {
        let count = graph.relations.len();
        let mut model = Model {
            steps: Vec::with_capacity(count * 4),
            neighbors: vec![0; count],
            attached: (0..count)
                .map(|relation| self.attached(graph, relation))
                .collect(),
            lookups: (0..count)
                .map(|relation| self.lookups_into(graph, relation))
                .collect(),
            links: Vec::new(),
            classes: Vec::new(),
            composite_keys: self.composite_keys(graph),
        };
        for (position, relation) in graph.relations.iter().enumerate() {
            model.add(Step {
                set: single(position),
                rows: relation.plan.rows,
                cost: relation.chosen.cost,
                vectorized: relation.chosen.vectorized,
                width: relation.plan.output.len() as f64,
                join: None,
            });
            if let Some(attachment) = &relation.attachment {
                model.connect(attachment.requires | single(position));
            }
        }
        for predicate in &graph.predicates {
            let vars = graph.vars_of(predicate.reads);
            let whole = self.selectivity(std::slice::from_ref(&predicate.condition), &vars);
            let sides = hashable(&predicate.condition)
                .map(|(a, b, _)| (graph.read_by(a), graph.read_by(b)));
            model.connect(predicate.reads);
            model.links.push(Link {
                reads: predicate.reads,
                selectivity: (whole / self.selectivity(&predicate.implied, &vars)).min(1.0),
                sides: sides.filter(|(a, b)| *a != 0 && *b != 0),
            });
        }
        for class in &graph.classes {
            let mut domains: Vec<_> = class
                .iter()
                .map(|member| (single(member.relation), self.estimates.domain(&member.var)))
                .collect();
            domains.sort_by(|(_, a), (_, b)| a.total_cmp(b));
            let set = domains.iter().map(|(set, _)| set).sum();
            model.connect(set);
            model.classes.push((set, domains));
        }
        model
    }

    fn composite_keys(&self, graph: &JoinGraph) -> Vec<(Set, f64)> {
        let mut pairs: Vec<(Set, (&Expr, &Expr))> = Vec::new();
        for class in graph.classes.iter().filter(|_| graph.classes.len() > 1) {
            for (position, a) in class.iter().enumerate() {
                let later = class[position + 1..].iter();
                pairs.extend(
                    later.map(|b| (single(a.relation) | single(b.relation), (&a.var, &b.var))),
                );
            }
        }
        pairs.sort_by_key(|(set, _)| *set);
        let shared = pairs
            .chunk_by(|(a, _), (b, _)| a == b)
            .filter(|chunk| chunk.len() > 1);
        let factor = |chunk: &[(Set, (&Expr, &Expr))]| {
            let columns: Vec<_> = chunk.iter().map(|(_, columns)| *columns).collect();
            (chunk[0].0, self.estimates.composite_key_factor(&columns))
        };
        shared.map(factor).collect()
    }

    fn attached(&self, graph: &JoinGraph, position: usize) -> Option<Attached> {
        let relation = &graph.relations[position];
        let attachment = relation.attachment.as_ref()?;
        let is_key = |(a, b): (&Expr, &Expr)| {
            let (a, b) = (graph.read_by(a), graph.read_by(b));
            let is_outer = |reads: Set| reads != 0 && reads & single(position) == 0;
            (a == single(position) && is_outer(b)) || (b == single(position) && is_outer(a))
        };
        let conditions = &attachment.conditions;
        let is_reversible = attachment.kind == JoinKind::Semi
            && attachment.requires.count_ones() == 1
            && conditions.iter().all(|condition| {
                self.is_movable(condition) && equality(condition).is_some_and(is_key)
            });
        let reverse_lookup = members(attachment.requires)
            .next()
            .filter(|_| is_reversible)
            .and_then(|target| {
                let is_free = graph.relations[target].attachment.is_none();
                let indexes = self.lookups(
                    graph,
                    target,
                    conditions.iter().filter(|_| is_free).collect(),
                );
                indexes
                    .iter()
                    .filter_map(|index| index.cost(single(position), false))
                    .reduce(f64::min)
            });
        Some(Attached {
            kind: attachment.kind,
            requires: attachment.requires,
            lateral: attachment.lateral,
            matches: self.matches(
                conditions,
                &relation.plan,
                &graph.vars_of(attachment.requires),
            ),
            has_key: conditions
                .iter()
                .filter_map(hashable)
                .any(|(a, b, _)| is_key((a, b))),
            reverse_lookup,
        })
    }

    fn lookups_into(&self, graph: &JoinGraph, position: usize) -> Vec<IndexLookup> {
        let conditions = match &graph.relations[position].attachment {
            Some(attachment) => attachment.conditions.iter().collect(),
            None => graph
                .predicates
                .iter()
                .map(|predicate| &predicate.condition)
                .collect(),
        };
        self.lookups(graph, position, conditions)
    }

    fn lookups(
        &self,
        graph: &JoinGraph,
        position: usize,
        conditions: Vec<&Expr>,
    ) -> Vec<IndexLookup> {
        let relation = &graph.relations[position];
        let scan: &Scan = match &relation.plan.op {
            Op::Scan(scan) if self.stores_for(scan) != Stores::Columns => scan,
            _ => return Vec::new(),
        };
        let part = |var: VarId, constant: bool| {
            let mut part = KeyPart {
                constant,
                equal: SmallVec::new(),
                bounded: SmallVec::new(),
                share: 1.0 / self.estimates.distinct(var),
            };
            let has_var = |class: &&Vec<super::join_graph::Member>| {
                class.iter().any(|member| member.var.as_var() == Some(var))
            };
            let others = graph.classes.iter().filter(has_var).flatten();
            part.equal.extend(
                others
                    .filter(|member| member.relation != position)
                    .map(|member| single(member.relation)),
            );
            for condition in conditions
                .iter()
                .filter(|condition| self.is_movable(condition))
            {
                match comparison_of(condition, var).map(|(op, value)| (op, graph.read_by(value))) {
                    Some((_, reads)) if reads == 0 || reads & single(position) != 0 => {}
                    Some((CompareOp::Eq, reads)) => part.equal.push(reads),
                    Some((CompareOp::NotEq, _)) | None => {}
                    Some((_, reads)) => part.bounded.push(reads),
                }
            }
            part
        };
        let is_constant = |var| {
            let mut comparisons = scan
                .filter
                .iter()
                .filter_map(|condition| comparison_of(condition, var));
            comparisons.any(|(op, value)| op == CompareOp::Eq && !relation.vars.is_read_by(value))
        };
        let lookup = |columns: Vec<ColumnId>, fixed: usize, unique: bool, finds_rows, routed_by| {
            let vars = columns.iter().map_while(|column| column_var(scan, *column));
            let parts = vars
                .enumerate()
                .map(|(key, var)| part(var, key < fixed || is_constant(var)));
            let parts: Vec<_> = parts.collect();
            (parts.len() >= routed_by).then(|| IndexLookup {
                unique: unique && parts.len() == columns.len(),
                finds_rows,
                routed_by,
                round_trip: self.round_trip(),
                table_rows: self.table_rows(scan),
                parts,
            })
        };
        // The rule, where the outer row has to say under which routing prefix to look.
        let rule = scan.table.key_prefix().filter(|rule| {
            !matches!(rule.method, ShardMethod::List { .. })
                && !Routing::new(scan, &relation.vars).is_complete()
        });
        let indexes = scan
            .table
            .indexes
            .iter()
            .enumerate()
            .map(|(number, index)| {
                let fixed = IndexMatch::new(scan, &relation.vars, number)
                    .keys
                    .conditions
                    .prefix
                    .len();
                let finds_rows = scan.table.placement(index) == IndexPlacement::Rows;
                let routed_by = rule
                    .filter(|_| finds_rows)
                    .and_then(|rule| rule.span_in(index));
                let columns = index.keys.iter().map(|key| key.column).collect();
                lookup(
                    columns,
                    fixed,
                    index.is_unique(),
                    finds_rows,
                    routed_by.unwrap_or(0),
                )
            });
        // Rows with one shard key lie together, so that key finds them like an index.
        let by_rule =
            rule.map(|rule| lookup(rule.columns.clone(), 0, false, true, rule.columns.len()));
        indexes.chain(by_rule).flatten().collect()
    }
}
