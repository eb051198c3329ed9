//! Answers `min` and `max` from the ends of an index.

use albireo_expr::{AggregateCall, AggregateKind, Expr, SortKey, VarId};
use albireo_types::key::KeyOrder;
use albireo_types::{Type, Value};

use super::access::Stores;
use super::{Chosen, Wanted};
use crate::optimizer::Optimizer;
use crate::optimizer::analysis::conditions::is_not_null;
use crate::optimizer::analysis::properties::gives_exactly_one_row;
use crate::optimizer::rewrite::{add_join, aggregate};
use crate::plan::{JoinKind, Op, Plan};

impl Optimizer<'_> {
    /// Gives each call an aggregation of its own, over the first row of an ordered scan.
    pub(super) fn read_extremes_from_indexes(&mut self, plan: &mut Plan) -> Option<Chosen> {
        let Op::Aggregate(aggregation) = &plan.op else {
            return None;
        };
        let Op::Scan(scan) = &aggregation.input.op else {
            return None;
        };
        let is_extreme = |(_, call): &(VarId, AggregateCall)| {
            matches!(call.function.kind, AggregateKind::Min | AggregateKind::Max)
                && call.filter.is_none()
                && call.order_by.is_empty()
                && call
                    .arguments
                    .iter()
                    .all(|argument| argument.as_var().is_some())
        };
        if !gives_exactly_one_row(plan)
            || !aggregation.aggregates.iter().all(is_extreme)
            || self.stores_for(scan) == Stores::Columns
        {
            return None;
        }
        let mut combined: Option<Plan> = None;
        let mut cost = 0.0;
        for (var, call) in &aggregation.aggregates {
            let (single, chosen) = self.read_extreme(*var, call, &aggregation.input)?;
            cost += chosen.cost;
            match &mut combined {
                Some(combined) => add_join(combined, JoinKind::Inner, single, Vec::new()),
                None => combined = Some(single),
            }
        }
        if cost > self.trial(aggregation.input.clone(), None).1.cost {
            return None;
        }
        *plan = combined?;
        plan.walk_mut(&mut |plan| plan.rows = 1.0);
        Some(Chosen {
            cost,
            ..Chosen::default()
        })
    }

    fn read_extreme(
        &mut self,
        var: VarId,
        call: &AggregateCall,
        scan: &Plan,
    ) -> Option<(Plan, Chosen)> {
        let (mut scan, renaming) = self.duplicate(scan)?;
        let argument = renaming.applied(call.arguments.first()?);
        self.push_down(&mut scan, vec![is_not_null(argument.clone())]);
        let descending = call.function.kind == AggregateKind::Max;
        let order = [SortKey {
            expr: argument.clone(),
            order: KeyOrder {
                descending,
                nulls_first: descending,
            },
        }];
        let chosen = self.choose_scan_from(
            Stores::Rows,
            &mut scan,
            Wanted {
                order: &order,
                rows: Some(1.0),
            },
        );
        let input = Plan::new(Op::Limit {
            input: Box::new(scan),
            count: Some(Expr::constant(Value::Int(1), Type::INT8)),
            offset: None,
            ties: Vec::new(),
        });
        let call = AggregateCall {
            arguments: vec![argument],
            ..call.clone()
        };
        chosen
            .ordered
            .then(|| (aggregate(input, Vec::new(), vec![(var, call)]), chosen))
    }
}
