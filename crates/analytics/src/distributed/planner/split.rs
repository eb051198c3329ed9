//! Splits an aggregation into one that each task runs on its own rows, and one that merges their results.
//!
//! Both are ordinary aggregations, so exact numbers stay exact: `avg` is a sum of sums over a sum of counts.

use albireo_expr::aggregate::VARIANCE_FROM_SUMS;
use albireo_expr::{AggregateCall, AggregateKind, Expr, VarId, Volatility, resolve};
use albireo_sql::plan::{Aggregation, Plan};
use albireo_types::{Kind, Type, Value};

use super::Site;

pub struct Split {
    pub partial: Aggregation,
    pub merge: Aggregation,
    /// The original calls' values, from the variables of `merge`.
    pub results: Vec<(VarId, Expr)>,
}

/// `site` is that of the input. New variables are added to `types`.
pub fn split(whole: &Aggregation, site: &Site, types: &mut Vec<Type>) -> Option<Split> {
    let blank = Aggregation {
        input: Plan::default(),
        groups: Vec::new(),
        aggregates: Vec::new(),
        grouping_sets: None,
    };
    let calls = whole.aggregates.iter().map(|(_, call)| call);
    let mut distinct = calls.filter(|call| call.distinct);
    let mut splitter = Splitter {
        types,
        distinct_values_add_up: whole.grouping_sets.is_none()
            && distinct.all(|call| site.keeps_together(call.arguments.iter())),
        merge: Aggregation {
            grouping_sets: whole.grouping_sets.clone(),
            ..blank.clone()
        },
        partial: blank,
    };
    for (var, group) in &whole.groups {
        let key = splitter.group_by(group);
        splitter.merge.groups.push((*var, key));
    }
    let results = whole.aggregates.iter();
    let results = results.map(|(var, call)| Some((*var, splitter.result(call)?)));
    Some(Split {
        results: results.collect::<Option<_>>()?,
        partial: splitter.partial,
        merge: splitter.merge,
    })
}

struct Splitter<'a> {
    types: &'a mut Vec<Type>,
    /// Whether no value of a DISTINCT argument can be in two of the partial groups that are merged.
    distinct_values_add_up: bool,
    partial: Aggregation,
    merge: Aggregation,
}

impl Splitter<'_> {
    fn result(&mut self, call: &AggregateCall) -> Option<Expr> {
        use AggregateKind as Call;
        if !call.order_by.is_empty() || call.function.ordered_set {
            return None;
        }
        let is_exact = call.ty.is(Kind::Numeric);
        let result = match call.function.kind {
            Call::Min | Call::Max | Call::BoolAnd | Call::BoolOr | Call::AnyValue => {
                let arguments = vec![self.add_partial(call.clone())];
                self.add_merge(plain(call, arguments))
            }
            _ if call.distinct && !self.distinct_values_add_up => self.distinct(call)?,
            Call::CountStar | Call::Count => self.count(call.clone())?,
            Call::Sum => self.total(call.clone())?,
            Call::Avg if is_repeatable(call) => self.average(call)?,
            Call::VarSamp | Call::VarPop | Call::StddevSamp | Call::StddevPop
                if is_exact && !call.distinct && is_repeatable(call) =>
            {
                self.variance(call)?
            }
            _ => return None,
        };
        Some(result.cast(call.ty, false))
    }

    /// The tasks only drop duplicates, by grouping on the arguments too.
    fn distinct(&mut self, call: &AggregateCall) -> Option<Expr> {
        if call.filter.is_some() && call.arguments.iter().any(Expr::can_fail) {
            return None;
        }
        let merge = AggregateCall {
            arguments: call.arguments.iter().map(|it| self.group_by(it)).collect(),
            filter: call.filter.as_ref().map(|filter| self.group_by(filter)),
            ..call.clone()
        };
        Some(self.add_merge(merge))
    }

    fn count(&mut self, call: AggregateCall) -> Option<Expr> {
        let total = self.total(call)?.cast(Type::INT8, false);
        let zero = Expr::constant(Value::Int(0), Type::INT8);
        Some(Expr::Coalesce(vec![total, zero], Type::INT8))
    }

    /// The sum over the tasks of the call's results.
    fn total(&mut self, call: AggregateCall) -> Option<Expr> {
        let part = self.add_partial(call.clone());
        let sum = renamed("sum", part, &call)?;
        Some(self.add_merge(plain(&sum, sum.arguments.clone())))
    }

    fn average(&mut self, call: &AggregateCall) -> Option<Expr> {
        let [argument] = call.arguments.as_slice() else {
            return None;
        };
        let term = match call.ty.is(Kind::Float8) {
            true => argument.clone().cast(call.ty, false),
            false => argument.clone(),
        };
        let mut sum = self
            .total(renamed("sum", term, call)?)?
            .cast(call.ty, false);
        if call.ty.is(Kind::Float8) {
            // PostgreSQL's sum starts from a zero with no sign.
            sum = operate("+", sum, Expr::constant(Value::Float(0.0), call.ty))?;
        }
        let count = self.total(renamed("count", argument.clone(), call)?)?;
        let divisor = match call.ty.is(Kind::Numeric) {
            true => count,
            false => count.cast(Type::FLOAT8, false),
        };
        // The sum is null where the count is zero.
        operate("/", sum, divisor)
    }

    fn variance(&mut self, call: &AggregateCall) -> Option<Expr> {
        let term = call.arguments.first()?.clone().cast(Type::NUMERIC, false);
        let square = operate("*", term.clone(), term.clone())?;
        let arguments = vec![
            Expr::constant(call.function.name.into(), Type::TEXT),
            self.count(renamed("count", term.clone(), call)?)?,
            self.total(renamed("sum", term, call)?)?,
            self.total(renamed("sum", square, call)?)?,
        ];
        let types: Vec<Type> = arguments.iter().map(Expr::ty).collect();
        let finish = resolve::function(None, VARIANCE_FROM_SUMS, &types).ok()?;
        Some(Expr::Call(finish.function, arguments, Type::NUMERIC))
    }

    fn group_by(&mut self, key: &Expr) -> Expr {
        let is_shared = key.volatility() != Volatility::Volatile;
        let groups = &mut self.partial.groups;
        define(groups, key.clone(), key.ty(), is_shared, self.types)
    }

    fn add_partial(&mut self, call: AggregateCall) -> Expr {
        let (ty, is_shared) = (call.ty, is_repeatable(&call));
        define(
            &mut self.partial.aggregates,
            call,
            ty,
            is_shared,
            self.types,
        )
    }

    fn add_merge(&mut self, call: AggregateCall) -> Expr {
        let ty = call.ty;
        define(&mut self.merge.aggregates, call, ty, true, self.types)
    }
}

/// The variable for `item` in `definitions`. If it `is_shared`, that of an equal item will do.
fn define<T: PartialEq>(
    definitions: &mut Vec<(VarId, T)>,
    item: T,
    ty: Type,
    is_shared: bool,
    types: &mut Vec<Type>,
) -> Expr {
    if let Some((var, _)) = definitions
        .iter()
        .find(|(_, known)| is_shared && *known == item)
    {
        return Expr::Var(*var, ty);
    }
    let var = VarId(types.len() as u32);
    types.push(ty);
    definitions.push((var, item));
    Expr::Var(var, ty)
}

fn is_repeatable(call: &AggregateCall) -> bool {
    let mut exprs = call.arguments.iter().chain(&call.filter);
    exprs.all(|expr| expr.volatility() != Volatility::Volatile)
}

/// The same function over all rows of other arguments.
fn plain(call: &AggregateCall, arguments: Vec<Expr>) -> AggregateCall {
    AggregateCall {
        arguments,
        distinct: false,
        filter: None,
        ..call.clone()
    }
}

/// Another function over the same rows as `like`.
fn renamed(name: &str, argument: Expr, like: &AggregateCall) -> Option<AggregateCall> {
    let resolved = resolve::aggregate(name, &[argument.ty()]).ok()?;
    Some(AggregateCall {
        function: resolved.function,
        arguments: vec![argument.cast(*resolved.arguments.first()?, false)],
        ty: resolved.result,
        ..like.clone()
    })
}

fn operate(symbol: &str, left: Expr, right: Expr) -> Option<Expr> {
    let resolved = resolve::operator(symbol, &[left.ty(), right.ty()]).ok()?;
    let operands = [left, right].into_iter().zip(&resolved.arguments);
    let operands = operands.map(|(operand, ty)| operand.cast(*ty, false));
    Some(Expr::Call(
        resolved.function,
        operands.collect(),
        resolved.result,
    ))
}
