//! Constant folding and the simplifications that follow from it.
//!
//! Folding never fails. A part that raises an error stays as it is, and so raises it only if a row
//! reaches it.

use std::sync::Arc;

use albireo_types::{Kind, Type, Value};

use crate::{CompareOp, ElementTest, Environment, Expr, ValueSet, Volatility};

impl Expr {
    /// Evaluates what is the same in every session.
    pub fn fold(&mut self, environment: &dyn Environment) {
        self.fold_up_to(Volatility::Immutable, environment);
    }

    /// Evaluates what is the same throughout this statement, for a plan that is used once.
    pub fn fold_stable(&mut self, environment: &dyn Environment) {
        self.fold_up_to(Volatility::Stable, environment);
    }

    fn fold_up_to(&mut self, limit: Volatility, environment: &dyn Environment) {
        if matches!(self, Self::Const(_) | Self::Var(..) | Self::Param(..)) {
            return;
        }
        let mut all_constant = !matches!(self, Self::Subquery { .. });
        for child in self.children_mut() {
            child.fold_up_to(limit, environment);
            all_constant &= child.as_constant().is_some();
        }
        if all_constant
            && self.own_volatility() <= limit
            && let Ok(value) = self.eval_constant(environment, &[])
        {
            *self = Self::constant(value, self.ty());
            return;
        }
        *self = simplify(std::mem::replace(self, Self::bool(false)));
    }
}

fn is_null(expr: &Expr) -> bool {
    expr.as_constant().is_some_and(Value::is_null)
}

fn is_bool(expr: &Expr, value: bool) -> bool {
    expr.as_constant().and_then(Value::as_bool) == Some(value)
}

/// Rewrites one node whose children are folded.
fn simplify(expr: Expr) -> Expr {
    match expr {
        Expr::Call(function, arguments, ty) if function.strict && arguments.iter().any(is_null) => {
            Expr::null(ty)
        }
        Expr::Compare(op, left, right) => comparison(op, *left, *right),
        Expr::Same(left, right) if is_null(&right) => Expr::IsNull(left),
        Expr::Same(left, right) if is_null(&left) => Expr::IsNull(right),
        Expr::And(items) => connective(items, false, Expr::and),
        Expr::Or(items) => connective(items, true, Expr::or),
        Expr::Not(input) => match *input {
            Expr::Not(inner) => *inner,
            Expr::Compare(op, left, right) => Expr::Compare(op.negated(), left, right),
            other => other.negated(),
        },
        Expr::Case {
            operand: None,
            branches,
            otherwise,
            ty,
        } => searched_case(branches, otherwise, ty),
        Expr::Coalesce(mut items, ty) => {
            items.retain(|item| !is_null(item));
            if let Some(last) = items.iter().position(|item| item.as_constant().is_some()) {
                items.truncate(last + 1);
            }
            match &items[..] {
                [] => Expr::null(ty),
                [only] if only.ty() == ty => items.remove(0),
                _ => Expr::Coalesce(items, ty),
            }
        }
        Expr::InList(input, mut items) if items.len() == 1 => {
            comparison(CompareOp::Eq, *input, items.remove(0))
        }
        Expr::InList(input, items) => {
            let constants = items.iter().map(|item| item.as_constant().cloned());
            match constants.collect::<Option<Vec<_>>>() {
                Some(values) if !values.is_empty() => in_set(input, values),
                _ => Expr::InList(input, items),
            }
        }
        Expr::Quantified {
            test,
            all,
            left,
            array,
        } => {
            let elements = array.as_constant().and_then(Value::as_array);
            let elements = elements.map_or(&[][..], |array| &array.elements);
            match (&test, all) {
                (ElementTest::Compare(CompareOp::Eq), false) if !elements.is_empty() => {
                    in_set(left, elements.to_vec())
                }
                (ElementTest::Compare(CompareOp::NotEq), true) if !elements.is_empty() => {
                    in_set(left, elements.to_vec()).negated()
                }
                _ => Expr::Quantified {
                    test,
                    all,
                    left,
                    array,
                },
            }
        }
        other => other,
    }
}

fn in_set(input: Box<Expr>, values: Vec<Value>) -> Expr {
    Expr::InSet(input, Arc::new(ValueSet::new(values)))
}

fn connective(mut items: Vec<Expr>, decisive: bool, connect: fn(Vec<Expr>) -> Expr) -> Expr {
    if items.iter().any(|item| is_bool(item, decisive)) {
        return Expr::bool(decisive);
    }
    items.retain(|item| !is_bool(item, !decisive));
    connect(items)
}

fn searched_case(mut branches: Vec<(Expr, Expr)>, mut otherwise: Box<Expr>, ty: Type) -> Expr {
    branches.retain(|(when, _)| !is_null(when) && !is_bool(when, false));
    if let Some(certain) = branches.iter().position(|(when, _)| is_bool(when, true)) {
        branches.truncate(certain + 1);
        *otherwise = branches.remove(certain).1;
    }
    if branches.is_empty() {
        // The arm may have a modifier that the whole lacks.
        return match otherwise.as_constant() {
            Some(value) => Expr::constant(value.clone(), ty),
            None => otherwise.cast(ty, false),
        };
    }
    Expr::Case {
        operand: None,
        branches,
        otherwise,
        ty,
    }
}

fn comparison(op: CompareOp, left: Expr, right: Expr) -> Expr {
    if is_null(&left) || is_null(&right) {
        return Expr::null(Type::BOOL);
    }
    narrow(op, &left, &right)
        .or_else(|| narrow(op.flipped(), &right, &left))
        .unwrap_or_else(|| Expr::compare(op, left, right))
}

/// Moves a widening cast from the column to the constant, so that indexes and pruning see the column.
fn narrow(op: CompareOp, widened: &Expr, constant: &Expr) -> Option<Expr> {
    let Expr::Cast { input, to, .. } = widened else {
        return None;
    };
    let from = input.ty();
    if from.array || to.modifier >= 0 {
        return None;
    }
    let (floor, exact) = match (constant.as_constant()?, to.kind) {
        (Value::Timestamp(time), Kind::Timestamp) if from.kind == Kind::Date => (
            Expr::constant(Value::Date(time.date()), Type::DATE),
            !time.is_finite() || time.time_of_day() == 0,
        ),
        (Value::Numeric(number), Kind::Numeric) if from.kind.is_integer() => {
            let floor = number.floor().ok()?.to_integer(from).ok()?;
            (Expr::constant(Value::Int(floor), from), number.is_integer())
        }
        _ => return None,
    };
    let op = match op {
        _ if exact => op,
        CompareOp::Lt | CompareOp::LtEq => CompareOp::LtEq,
        CompareOp::Gt | CompareOp::GtEq => CompareOp::Gt,
        CompareOp::Eq | CompareOp::NotEq => return None,
    };
    Some(Expr::compare(op, (**input).clone(), floor))
}
