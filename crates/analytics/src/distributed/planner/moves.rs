//! The cheapest exchange that brings rows to a site.

use std::rc::Rc;
use std::sync::Arc;

use albireo_expr::{Expr, Volatility};

use super::site::{Partitioning, Spread};
use super::{Choices, Planner, Site, Step, cost, is_spread, spread};
use crate::distributed::fragment::Exchange;
use crate::distributed::settle::placeholder;

impl Planner<'_> {
    /// The ways to have all rows with equal keys in one task.
    pub(super) fn grouped(&mut self, input: &Choices, keys: Vec<Expr>) -> Choices {
        let stays = |step: &&Rc<Step>| {
            step.site == Site::Everywhere || step.site.keeps_together(keys.iter())
        };
        let mut choices: Choices = input.iter().filter(stays).cloned().collect();
        choices.extend(self.gathered(input));
        // Rows on the coordinator may have an order, which the likes of `array_agg` would show.
        choices.extend(self.shuffled(&spread(input).cloned().collect(), keys));
        choices
    }

    pub(super) fn gathered(&mut self, input: &Choices) -> Option<Rc<Step>> {
        self.moved(input, Exchange::Gather, Site::Coordinator)
    }

    pub(super) fn broadcast(&mut self, input: &Choices) -> Option<Rc<Step>> {
        self.moved(input, Exchange::Broadcast, Site::Everywhere)
    }

    pub(super) fn shuffled(&mut self, input: &Choices, keys: Vec<Expr>) -> Option<Rc<Step>> {
        if keys.is_empty()
            || keys
                .iter()
                .any(|key| key.volatility() == Volatility::Volatile)
        {
            return None;
        }
        let site = Site::Spread(Spread {
            share: 1.0 / self.team.nodes.len() as f64,
            by: Some(Partitioning::by_shuffle(&keys)),
        });
        self.moved(input, Exchange::Shuffle(keys), site)
    }

    /// The cheapest way to have the rows at `site`.
    fn moved(&mut self, input: &Choices, exchange: Exchange, site: Site) -> Option<Rc<Step>> {
        let is_there = |step: &Step| step.site == site && !is_spread(step);
        let costs = input.iter().filter_map(|step| match step.site {
            _ if is_there(step) => Some((step, step.cost)),
            _ if self.stays_here() => None,
            Site::Everywhere => None,
            _ => Some((step, step.cost + self.exchange_cost(step, &site))),
        });
        let (step, cost) = costs.min_by(|a, b| a.1.total_cmp(&b.1))?;
        if is_there(step) {
            return Some(step.clone());
        }
        Some(Rc::new(Step {
            plan: Arc::new(placeholder(&step.plan, self.new_id())),
            inputs: vec![step.clone()],
            exchange: Some(exchange),
            site,
            origin: step.origin,
            rows: step.rows,
            cost,
        }))
    }

    fn exchange_cost(&self, from: &Step, to: &Site) -> f64 {
        let tasks = |site: &Site| match site {
            Site::Coordinator => 1.0,
            _ => self.team.nodes.len() as f64,
        };
        let starting = (cost::TASK + cost::STREAM * tasks(to)) * (tasks(&from.site) + 1.0);
        let sending = from.rows * self.row_bytes(from.plan.output.iter()) * cost::SENT_BYTE;
        starting + self.cost_of(sending, to) + cost::exchange_penalty(self.distribution, to)
    }
}
