//! The share of rows that pass a condition.

use std::ops::Bound;

use albireo_expr::{Builtin, CompareOp, ElementTest, Expr, VarId, Volatility, like_prefix};
use albireo_types::Value;
use smallvec::SmallVec;

use super::VarEstimate;
use crate::optimizer::Optimizer;
use crate::plan::VarSet;

/// Against a threshold that cannot be measured, such as one in HAVING.
const INEQUALITY: f64 = 0.2;
/// Between two bounds of unknown value.
const UNKNOWN_RANGE: f64 = 0.01;
const PATTERN: f64 = 0.05;
const NULLS: f64 = 0.05;
const UNKNOWN_ARRAY_LENGTH: f64 = 10.0;
const UNKNOWN_TEST: f64 = 0.5;

/// The comparisons that bound one variable. `None` inside a bound is a value that is not known yet.
struct Range {
    var: VarId,
    lower: Bound<Option<Value>>,
    upper: Bound<Option<Value>>,
}

impl Optimizer<'_> {
    /// Variables outside `own` keep their value while the rows go by, like parameters.
    pub(in crate::optimizer) fn selectivity(&self, conditions: &[Expr], own: &VarSet) -> f64 {
        self.selectivity_by_var(conditions, own)
            .iter()
            .map(|(_, share)| share)
            .product()
    }

    /// Independent shares, each with the variable that it alone restricts.
    pub(super) fn selectivity_by_var(
        &self,
        conditions: &[Expr],
        own: &VarSet,
    ) -> SmallVec<[(Option<VarId>, f64); 4]> {
        let mut shares = SmallVec::<[(Option<VarId>, f64); 4]>::new();
        let mut add = |var: Option<VarId>, share: f64| match shares
            .iter_mut()
            .find(|(other, _)| *other == var)
        {
            Some((_, combined)) => *combined *= share,
            None => shares.push((var, share)),
        };
        let mut ranges = SmallVec::<[Range; 2]>::new();
        for condition in conditions {
            if !self.add_bound(condition, own, &mut ranges) {
                add(
                    only_var(condition, own),
                    self.share(condition, own).clamp(0.0, 1.0),
                );
            }
        }
        for range in ranges {
            add(Some(range.var), self.range_share(&range));
        }
        shares
    }

    fn add_bound(&self, condition: &Expr, own: &VarSet, ranges: &mut SmallVec<[Range; 2]>) -> bool {
        let Some((column, op, other)) = against_constant(condition, own) else {
            return false;
        };
        let Some(var) = column
            .as_var()
            .filter(|_| !matches!(op, CompareOp::Eq | CompareOp::NotEq))
        else {
            return false;
        };
        let position = ranges
            .iter()
            .position(|range| range.var == var)
            .unwrap_or_else(|| {
                ranges.push(Range {
                    var,
                    lower: Bound::Unbounded,
                    upper: Bound::Unbounded,
                });
                ranges.len() - 1
            });
        let value = self.known_value(other);
        let is_lower = matches!(op, CompareOp::Gt | CompareOp::GtEq);
        let bound = if is_lower {
            &mut ranges[position].lower
        } else {
            &mut ranges[position].upper
        };
        let is_tighter = match (&*bound, &value) {
            (Bound::Included(Some(old)) | Bound::Excluded(Some(old)), Some(new)) => {
                (new > old) == is_lower
            }
            (Bound::Unbounded, _) | (_, Some(_)) => true,
            _ => false,
        };
        if is_tighter {
            *bound = match op {
                CompareOp::GtEq | CompareOp::LtEq => Bound::Included(value),
                _ => Bound::Excluded(value),
            };
        }
        true
    }

    fn range_share(&self, range: &Range) -> f64 {
        fn known(bound: &Bound<Option<Value>>) -> Option<Bound<&Value>> {
            Some(match bound {
                Bound::Included(value) => Bound::Included(value.as_ref()?),
                Bound::Excluded(value) => Bound::Excluded(value.as_ref()?),
                Bound::Unbounded => Bound::Unbounded,
            })
        }
        let measured = || {
            self.estimates
                .get(range.var)?
                .between(known(&range.lower)?, known(&range.upper)?)
        };
        measured().unwrap_or(match (&range.lower, &range.upper) {
            (Bound::Unbounded, _) | (_, Bound::Unbounded) => INEQUALITY,
            _ => UNKNOWN_RANGE,
        })
    }

    /// The value that the expression would have now, if that can be told.
    fn known_value(&self, expr: &Expr) -> Option<Value> {
        if let Some(value) = expr.as_constant() {
            return Some(value.clone());
        }
        let is_open = &mut |expr: &Expr| {
            matches!(
                expr,
                Expr::Var(..) | Expr::Param(..) | Expr::Subquery { .. }
            )
        };
        if expr.any(is_open) || expr.volatility() == Volatility::Volatile || expr.needs_session() {
            return None;
        }
        expr.eval_constant(self.context.env, &[]).ok()
    }

    fn share(&self, condition: &Expr, own: &VarSet) -> f64 {
        let sampled = || {
            let var = only_var(condition, own)?;
            self.estimates
                .get(var)?
                .passing(var, condition, self.context.env)
        };
        match condition {
            Expr::Const(constant) => f64::from(constant.value.as_bool() == Some(true)),
            Expr::And(items) => self.selectivity(items, own),
            Expr::Or(items) => {
                let shares = items
                    .iter()
                    .map(|item| self.selectivity(std::slice::from_ref(item), own));
                1.0 - shares.map(|share| 1.0 - share).product::<f64>()
            }
            _ if !own.is_read_by(condition) => UNKNOWN_TEST,
            Expr::Not(inner) => 1.0 - self.share(inner, own).min(0.999),
            Expr::IsNull(tested) => self
                .estimates
                .of(tested)
                .and_then(VarEstimate::nulls)
                .unwrap_or(NULLS),
            Expr::Compare(op @ (CompareOp::Eq | CompareOp::NotEq), left, right) => {
                let is_plain = left.as_var().is_some() || right.as_var().is_some();
                match (if is_plain { None } else { sampled() }, op) {
                    (Some(share), _) => share,
                    (None, CompareOp::Eq) => self.equal_share(left, right, own),
                    (None, _) => (1.0 - self.equal_share(left, right, own)).max(0.01),
                }
            }
            Expr::Same(left, right) => self.equal_share(left, right, own),
            Expr::Compare(..) => sampled().unwrap_or(UNKNOWN_TEST),
            Expr::InSet(input, set) => match input.as_var().and_then(|var| self.estimates.get(var))
            {
                Some(known) if set.values.len() <= 32 => {
                    set.values.iter().map(|value| known.equal_to(value)).sum()
                }
                Some(known) => set.values.len() as f64 / known.distinct,
                None => sampled().unwrap_or(set.values.len() as f64 / self.estimates.domain(input)),
            },
            Expr::InList(input, items) => items.len() as f64 / self.estimates.domain(input),
            Expr::Quantified {
                test: ElementTest::Compare(CompareOp::Eq),
                all: false,
                left,
                ..
            } => (UNKNOWN_ARRAY_LENGTH / self.estimates.domain(left)).min(UNKNOWN_TEST),
            Expr::Call(function, arguments, _) => match function.op {
                Some(Builtin::Like) => self
                    .prefix_share(arguments)
                    .or_else(sampled)
                    .unwrap_or(PATTERN),
                Some(Builtin::ILike | Builtin::StartsWith) => sampled().unwrap_or(PATTERN),
                Some(Builtin::NotLike | Builtin::NotILike) => sampled().unwrap_or(1.0 - PATTERN),
                _ => sampled().unwrap_or(INEQUALITY),
            },
            _ => sampled().unwrap_or(UNKNOWN_TEST),
        }
    }

    fn equal_share(&self, left: &Expr, right: &Expr, own: &VarSet) -> f64 {
        let (column, other) = if own.is_read_by(left) {
            (left, right)
        } else {
            (right, left)
        };
        if own.is_read_by(other) {
            return 1.0
                / self
                    .estimates
                    .domain(column)
                    .max(self.estimates.domain(other));
        }
        let known = column.as_var().and_then(|var| self.estimates.get(var));
        match (known, self.known_value(other)) {
            (Some(known), Some(value)) => known.equal_to(&value),
            (Some(known), None) => (1.0 - known.nulls().unwrap_or(0.0)) / known.distinct,
            (None, _) => 1.0 / self.estimates.domain(column),
        }
    }

    /// `LIKE 'abc%'` is a range, which a histogram measures more finely than by its values.
    fn prefix_share(&self, arguments: &[Expr]) -> Option<f64> {
        let known = self.estimates.get(arguments.first()?.as_var()?)?;
        let pattern = arguments.get(1)?.as_constant()?.as_str()?;
        let (prefix, _) = like_prefix(pattern);
        if prefix.is_empty() || pattern.strip_prefix(&prefix)? != "%" {
            return None;
        }
        let text = |text: String| match arguments[0].ty().kind {
            albireo_types::Kind::Bpchar => Value::Bpchar(text.into()),
            _ => Value::text(text),
        };
        let end = text(format!("{prefix}{}", char::MAX));
        let least = known.least_prefix_share(prefix.len());
        Some(
            known
                .between(Bound::Included(&text(prefix)), Bound::Excluded(&end))?
                .max(least),
        )
    }
}

/// Reads a comparison as `column op other`, where only `column` changes from row to row.
fn against_constant<'a>(
    condition: &'a Expr,
    own: &VarSet,
) -> Option<(&'a Expr, CompareOp, &'a Expr)> {
    let Expr::Compare(op, left, right) = condition else {
        return None;
    };
    match (own.is_read_by(left), own.is_read_by(right)) {
        (true, false) => Some((left, *op, right)),
        (false, true) => Some((right, op.flipped(), left)),
        _ => None,
    }
}

fn only_var(condition: &Expr, own: &VarSet) -> Option<VarId> {
    let (mut found, mut several) = (None, false);
    condition.for_each_var(&mut |var| {
        if own.contains(var) {
            several |= found.replace(var).is_some_and(|other| other != var);
        }
    });
    found.filter(|_| !several)
}
