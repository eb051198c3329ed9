//! Chooses where each operator runs, and so where rows are exchanged.
//!
//! The join order stays as the optimizer left it. From the scans upwards, each operator keeps its cheapest way to
//! have its rows at each [`Site`], and the root takes the cheapest that ends on the coordinator. One of those
//! runs everything there. A join of a table that is spread over the team can thus be:
//!
//! - *colocated*, if both sides already lie by its keys;
//! - *local*, with each task reading all of the other side for itself;
//! - *broadcast*, with the other side computed once and sent to each task;
//! - *shuffled*, with one side or both sent by the hash of its keys.

mod aggregate;
mod cost;
mod join;
mod moves;
mod site;
mod split;

use std::rc::Rc;
use std::sync::Arc;

use albireo_engine::analytic::Distribution;
use albireo_expr::{AggregateKind, Expr, VarId, Volatility};
use albireo_sql::plan::{Op, Plan, Scan, Window};
use albireo_types::{Error, Kind, Result, Type, Value};
use hashbrown::HashMap;

use self::cost::Estimate;
pub use self::site::Site;
use self::site::{Partitioning, Rule, Spread};
use super::fragment::Exchange;
use super::settle::{Operator, placeholder};
use super::team::Team;

/// Of the ways to compute an operator, so many of those that leave its rows spread are kept.
const MOST_SPREADS: usize = 4;

/// One way to compute some rows.
pub struct Step {
    /// Its inputs are blank. That of an exchange is a placeholder.
    pub plan: Arc<Plan>,
    pub inputs: Vec<Rc<Step>>,
    /// Present if the only input is in another stage.
    pub exchange: Option<Exchange>,
    pub site: Site,
    /// The operator of the original plan whose rows, or partial results, these are.
    pub origin: usize,
    rows: f64,
    /// With that of its inputs.
    cost: f64,
}

type Choices = Vec<Rc<Step>>;

pub struct Planner<'a> {
    team: &'a Team,
    distribution: Distribution,
    estimates: HashMap<usize, Estimate>,
    /// Indexed by `VarId`. Partial aggregates add to the query's.
    pub types: Vec<Type>,
    next_id: usize,
}

impl<'a> Planner<'a> {
    /// The query's operators have ids below `node_count`.
    pub fn new(
        team: &'a Team,
        distribution: Distribution,
        types: Vec<Type>,
        node_count: usize,
    ) -> Self {
        Self {
            team,
            distribution,
            estimates: HashMap::new(),
            types,
            next_id: node_count,
        }
    }

    pub fn plan(&mut self, root: &Operator) -> Result<Rc<Step>> {
        self.estimates = cost::estimate(root);
        let choices = self.choices(root);
        self.gathered(&choices)
            .ok_or_else(|| Error::internal("a plan cannot run on its coordinator"))
    }

    fn choices(&mut self, operator: &Operator) -> Choices {
        let inputs = operator.inputs.iter();
        let inputs: Vec<Choices> = inputs.map(|input| self.choices(input)).collect();
        let mut choices = match (&operator.plan.op, inputs.as_slice()) {
            (Op::Scan(scan), _) => self.scan(operator, scan),
            (Op::Join(join), [left, right]) => self.join(operator, join, left, right),
            (Op::Aggregate(aggregation), [input]) => self.aggregate(operator, aggregation, input),
            (Op::Window(window), [input]) => self.window(operator, window, input),
            (Op::Filter { .. }, [input]) => self.in_place(operator, input, &[]),
            (Op::Project { exprs, .. }, [input]) => self.in_place(operator, input, exprs),
            (Op::Append { .. }, _) => self.append(operator, &inputs),
            (_, [input]) => self.in_order(operator, input),
            _ => vec![self.over(operator, Vec::new(), Site::Coordinator)],
        };
        // Tasks that each compute the same rows must get the same rows.
        choices.retain(|step| step.site != Site::Everywhere || is_deterministic(&operator.plan));
        choices.sort_by(|a, b| a.cost.total_cmp(&b.cost));
        let mut kept = Choices::new();
        for step in choices {
            let is_full = is_spread(&step) && spread(&kept).count() == MOST_SPREADS;
            if !is_full && kept.iter().all(|better| better.site != step.site) {
                kept.push(step);
            }
        }
        kept
    }

    fn scan(&mut self, operator: &Operator, scan: &Scan) -> Choices {
        let estimate = self.estimates[&operator.plan.id];
        let work = cost::scan_work(operator, &scan.filter, estimate);
        let Some(division) = self.team.divisions.get(&operator.plan.id) else {
            let site = Site::Coordinator;
            let cost = self.cost_of(work, &site);
            return vec![self.step(operator, Vec::new(), site, cost)];
        };
        let bytes = operator.table_rows * self.row_bytes(scan.columns.iter().map(|(_, var)| var));
        let step = |site: Site, missing: f64| {
            let fetching =
                missing.ceil() * cost::FETCH_START + missing * bytes * cost::FETCHED_BYTE;
            let starting = match site {
                Site::Coordinator => self.cost_of(cost::SCAN_START, &site),
                _ => self.cost_of(cost::SCAN_START, &Site::Everywhere),
            };
            let cost = self.cost_of(work * division.read, &site) + starting + 2.0 * fetching;
            self.step(operator, Vec::new(), site, cost)
        };
        let mut choices = vec![step(Site::Coordinator, division.missing_here)];
        if self.stays_here() {
            return choices;
        }
        let shard_key = scan.table.shard_columns();
        let var_of = |id| scan.columns.iter().filter(move |(column, _)| column == id);
        let columns = shard_key
            .iter()
            .map(|id| var_of(id).map(|(_, var)| *var).collect());
        let spread = Spread {
            share: division.largest_part / division.read.max(f64::MIN_POSITIVE),
            by: (!shard_key.is_empty()).then(|| Partitioning {
                rule: Rule::Shards(scan.table.dataspace),
                columns: columns.collect(),
            }),
        };
        choices.push(step(Site::Spread(spread), 0.0));
        choices.push(step(Site::Everywhere, division.missing_in_team));
        choices
    }

    /// An operator that works on each row alone.
    fn in_place(&self, operator: &Operator, input: &Choices, added: &[(VarId, Expr)]) -> Choices {
        let over = |step: &Rc<Step>| {
            self.over(
                operator,
                vec![step.clone()],
                step.site.clone().with_copies(added),
            )
        };
        input.iter().map(over).collect()
    }

    fn window(&mut self, operator: &Operator, window: &Window, input: &Choices) -> Choices {
        let inputs = self.grouped(input, window.partition_by.clone());
        self.in_place(operator, &inputs, &[])
    }

    fn append(&mut self, operator: &Operator, inputs: &[Choices]) -> Choices {
        let gathered: Option<Choices> = inputs.iter().map(|input| self.gathered(input)).collect();
        let spread = inputs.iter().map(|input| spread(input).next().cloned());
        let everywhere = inputs.iter().map(|input| {
            let mut steps = input.iter();
            steps.find(|step| step.site == Site::Everywhere).cloned()
        });
        let over = |inputs: Choices| {
            let largest = inputs.iter().max_by(|a, b| a.rows.total_cmp(&b.rows))?;
            let site = largest.site.clone().without_partitioning();
            Some(self.over(operator, inputs, site))
        };
        let ways = [gathered, spread.collect(), everywhere.collect()];
        ways.into_iter().flatten().filter_map(over).collect()
    }

    /// A sort, a limit or a DISTINCT ON. It runs on the coordinator, and the tasks send only their own leading rows.
    fn in_order(&mut self, operator: &Operator, input: &Choices) -> Choices {
        let leading_rows = operator
            .leading_rows
            .filter(|_| is_repeatable(&operator.plan));
        // Gathered apart, since the choice between them depends on what is then left to sort.
        let mut gathered = Choices::new();
        for step in input {
            let step = match leading_rows {
                Some(rows) if is_spread(step) => self.trimmed(operator, step.clone(), rows),
                _ => step.clone(),
            };
            gathered.extend(self.gathered(&vec![step]));
        }
        self.in_place(operator, &gathered, &[])
    }

    fn trimmed(&mut self, operator: &Operator, mut step: Rc<Step>, leading_rows: i64) -> Rc<Step> {
        let sort = matches!(operator.plan.op, Op::Sort { .. }).then(|| operator.plan.op.clone());
        let limit = Op::Limit {
            input: Box::default(),
            count: Some(Expr::constant(Value::Int(leading_rows), Type::INT8)),
            offset: None,
            ties: Vec::new(),
        };
        let rows = step
            .rows
            .min(leading_rows as f64 * self.team.nodes.len() as f64);
        for op in sort.into_iter().chain([limit]) {
            let plan = Plan {
                op,
                rows,
                ..placeholder(&step.plan, self.new_id())
            };
            let site = step.site.clone();
            step = self.added(operator, Arc::new(plan), step, site, rows);
        }
        step
    }

    /// The operator itself, over the given inputs.
    fn over(&self, operator: &Operator, inputs: Choices, site: Site) -> Rc<Step> {
        let input_rows = inputs.iter().map(|input| input.rows).sum();
        let rows = self.estimates[&operator.plan.id].rows;
        let cost = self.cost_of(cost::work(&operator.plan, input_rows, rows), &site);
        self.step(operator, inputs, site, cost)
    }

    fn step(&self, operator: &Operator, inputs: Choices, site: Site, cost: f64) -> Rc<Step> {
        let below: f64 = inputs.iter().map(|input| input.cost).sum();
        Rc::new(Step {
            plan: operator.plan.clone(),
            exchange: None,
            origin: operator.plan.id,
            rows: self.estimates[&operator.plan.id].rows,
            cost: below + cost + cost::site_penalty(self.distribution, &site),
            inputs,
            site,
        })
    }

    /// A new operator that does a part of `operator`'s work.
    fn added(
        &self,
        operator: &Operator,
        mut plan: Arc<Plan>,
        input: Rc<Step>,
        site: Site,
        rows: f64,
    ) -> Rc<Step> {
        Arc::make_mut(&mut plan).vectorized = true;
        let work = self.cost_of(cost::work(&plan, input.rows, rows), &site);
        let cost = input.cost + work + cost::merge_penalty(self.distribution, &site);
        Rc::new(Step {
            plan,
            inputs: vec![input],
            exchange: None,
            site,
            origin: operator.plan.id,
            rows,
            cost,
        })
    }

    fn stays_here(&self) -> bool {
        self.distribution == Distribution::Never || self.team.nodes == [self.team.coordinator]
    }

    fn cost_of(&self, work: f64, site: &Site) -> f64 {
        cost::of_work(work, site, self.team.nodes.len())
    }

    fn row_bytes<'v>(&self, vars: impl Iterator<Item = &'v VarId>) -> f64 {
        cost::row_bytes(vars.map(|var| self.types[var.0 as usize]))
    }

    fn new_id(&mut self) -> usize {
        self.next_id += 1;
        self.next_id - 1
    }
}

fn is_spread(step: &Step) -> bool {
    matches!(step.site, Site::Spread(_))
}

fn spread(choices: &Choices) -> impl Iterator<Item = &Rc<Step>> {
    choices.iter().filter(|step| is_spread(step))
}

fn is_repeatable(plan: &Plan) -> bool {
    let mut is_repeatable = true;
    plan.for_each_expr(|expr| is_repeatable &= expr.volatility() != Volatility::Volatile);
    is_repeatable
}

/// Whether the operator gives the same rows in whatever order it gets its input's.
fn is_deterministic(plan: &Plan) -> bool {
    use AggregateKind::{Avg, BoolAnd, BoolOr, Count, CountStar, Max, Min, Sum};
    let ignores_order = match &plan.op {
        Op::Aggregate(aggregation) => {
            let mut calls = aggregation.aggregates.iter().map(|(_, call)| call);
            calls.all(|call| match call.function.kind {
                CountStar | Count | Min | Max | BoolAnd | BoolOr => true,
                Sum | Avg => !matches!(call.ty.kind, Kind::Float4 | Kind::Float8),
                _ => false,
            })
        }
        Op::Window(_) => false,
        _ => true,
    };
    ignores_order && is_repeatable(plan)
}
