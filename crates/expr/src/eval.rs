//! Evaluates an expression for one row.
//!
//! Operands are read in two steps so that constants, variables and parameters are never cloned: first
//! `compute` evaluates those that need work, which takes the scope mutably for subqueries; then `lend`
//! borrows each operand from wherever it lies.

use albireo_types::{Error, Result, Type, Value};
use smallvec::SmallVec;

use crate::function::{ArgumentTypes, Call};
use crate::functions::array::stack;
use crate::{CompareOp, ElementTest, Environment, Expr, Function, Scope, SubqueryId, VarId, cast};

impl Expr {
    #[inline]
    pub fn eval<S: Scope + ?Sized>(&self, scope: &mut S) -> Result<Value> {
        match self {
            Self::Const(constant) => Ok(constant.value.clone()),
            Self::Var(var, _) => Ok(scope.var(*var).clone()),
            Self::Param(position, _) => Ok(scope.parameter(*position).clone()),
            Self::Call(function, arguments, ty) => call(function, arguments, *ty, scope),
            _ => self.eval_compound(scope),
        }
    }

    /// Whether a condition holds. Null does not.
    #[inline]
    pub fn is_true<S: Scope + ?Sized>(&self, scope: &mut S) -> Result<bool> {
        Ok(self.test(scope)? == Some(true))
    }

    /// Evaluates an expression that reads no variable and runs no subquery.
    pub fn eval_constant(
        &self,
        environment: &dyn Environment,
        parameters: &[Value],
    ) -> Result<Value> {
        let unavailable = self.any(&mut |expr| match expr {
            Self::Var(..) => true,
            Self::Param(position, _) => *position >= parameters.len(),
            _ => false,
        });
        if unavailable {
            return Err(not_constant());
        }
        self.eval(&mut ConstantScope {
            environment,
            parameters,
        })
    }

    #[inline]
    fn compute<S: Scope + ?Sized>(&self, scope: &mut S) -> Result<Value> {
        match self {
            Self::Const(_) | Self::Var(..) | Self::Param(..) => Ok(Value::Null),
            Self::Call(function, arguments, ty) => call(function, arguments, *ty, scope),
            _ => self.eval_compound(scope),
        }
    }

    #[inline]
    fn lend<'a, S: Scope + ?Sized>(&'a self, computed: &'a Value, scope: &'a S) -> &'a Value {
        match self {
            Self::Const(constant) => &constant.value,
            Self::Var(var, _) => scope.var(*var),
            Self::Param(position, _) => scope.parameter(*position),
            _ => computed,
        }
    }

    fn eval_compound<S: Scope + ?Sized>(&self, scope: &mut S) -> Result<Value> {
        match self {
            Self::Cast {
                input,
                to,
                explicit,
            } => {
                let value = input.eval(scope)?;
                cast::apply(value, input.ty(), *to, *explicit, scope.environment())
            }
            Self::Case {
                operand,
                branches,
                otherwise,
                ..
            } => {
                let operand = match operand {
                    Some(operand) => Some(operand.eval(scope)?),
                    None => None,
                };
                for (when, then) in branches {
                    let taken = match &operand {
                        Some(operand) => equals(operand, when, scope)? == Some(true),
                        None => when.is_true(scope)?,
                    };
                    if taken {
                        return then.eval(scope);
                    }
                }
                otherwise.eval(scope)
            }
            Self::Coalesce(items, _) => {
                for item in items {
                    let value = item.eval(scope)?;
                    if !value.is_null() {
                        return Ok(value);
                    }
                }
                Ok(Value::Null)
            }
            Self::Array(items, _) => {
                let values = eval_all(items, scope)?.into_vec();
                if items.first().is_some_and(|item| item.ty().array) {
                    stack(&values).map(Value::from)
                } else {
                    Ok(Value::array(values))
                }
            }
            Self::Row(items) => {
                let types = items.iter().map(Self::ty);
                Ok(Value::record(
                    eval_all(items, scope)?.into_iter().zip(types),
                ))
            }
            Self::Subquery { id, arguments, .. } => {
                let arguments = eval_all(arguments, scope)?;
                scope.subquery(*id, &arguments)
            }
            Self::Const(_) | Self::Var(..) | Self::Param(..) | Self::Call(..) => self.eval(scope),
            Self::Compare(..)
            | Self::Same(..)
            | Self::And(_)
            | Self::Or(_)
            | Self::Not(_)
            | Self::IsNull(_)
            | Self::InList(..)
            | Self::InSet(..)
            | Self::Quantified { .. } => self.test(scope).map(Value::from),
        }
    }

    /// Evaluates a boolean in three-valued logic.
    fn test<S: Scope + ?Sized>(&self, scope: &mut S) -> Result<Option<bool>> {
        Ok(match self {
            Self::Compare(op, left, right) => {
                let (first, second) = (left.compute(scope)?, right.compute(scope)?);
                compare(*op, left.lend(&first, scope), right.lend(&second, scope))
            }
            Self::Same(left, right) => {
                let (first, second) = (left.compute(scope)?, right.compute(scope)?);
                Some(left.lend(&first, scope) == right.lend(&second, scope))
            }
            Self::And(items) => decide(items.iter().map(|item| item.test(scope)), false)?,
            Self::Or(items) => decide(items.iter().map(|item| item.test(scope)), true)?,
            Self::Not(input) => input.test(scope)?.map(|value| !value),
            Self::IsNull(input) => {
                let computed = input.compute(scope)?;
                Some(input.lend(&computed, scope).is_null())
            }
            Self::InList(input, items) => {
                let value = input.eval(scope)?;
                decide(items.iter().map(|item| equals(&value, item, scope)), true)?
            }
            Self::InSet(input, set) => {
                let computed = input.compute(scope)?;
                match input.lend(&computed, scope) {
                    Value::Null => None,
                    value if set.contains(value) => Some(true),
                    _ => (!set.has_null).then_some(false),
                }
            }
            Self::Quantified {
                test,
                all,
                left,
                array,
            } => {
                let types = [left.ty(), array.ty().element()];
                let (left, array) = (left.eval(scope)?, array.eval(scope)?);
                quantify(test, *all, &left, &array, types, scope.environment())?
            }
            _ => self.eval(scope)?.as_bool(),
        })
    }
}

fn call<S: Scope + ?Sized>(
    function: &Function,
    arguments: &[Expr],
    result: Type,
    scope: &mut S,
) -> Result<Value> {
    let invoke = |values: &[&Value], scope: &S| {
        let call = Call {
            environment: scope.environment(),
            types: ArgumentTypes::Of(arguments),
            result,
        };
        function.body.row(&call, values)
    };
    match arguments {
        [only] => {
            let computed = only.compute(scope)?;
            invoke(&[only.lend(&computed, scope)], scope)
        }
        [left, right] => {
            let (first, second) = (left.compute(scope)?, right.compute(scope)?);
            let values = [left.lend(&first, scope), right.lend(&second, scope)];
            invoke(&values, scope)
        }
        _ => {
            let mut computed = SmallVec::<[Value; 8]>::new();
            for argument in arguments {
                computed.push(argument.compute(scope)?);
            }
            let values: SmallVec<[&Value; 8]> = std::iter::zip(arguments, &computed)
                .map(|(argument, computed)| argument.lend(computed, scope))
                .collect();
            invoke(&values, scope)
        }
    }
}

fn eval_all<S: Scope + ?Sized>(items: &[Expr], scope: &mut S) -> Result<SmallVec<[Value; 4]>> {
    let mut values = SmallVec::with_capacity(items.len());
    for item in items {
        values.push(item.eval(scope)?);
    }
    Ok(values)
}

#[inline]
fn compare(op: CompareOp, left: &Value, right: &Value) -> Option<bool> {
    match (left, right) {
        (Value::Int(left), Value::Int(right)) => Some(op.holds(left.cmp(right))),
        (Value::Null, _) | (_, Value::Null) => None,
        _ => Some(op.holds(left.cmp(right))),
    }
}

fn equals<S: Scope + ?Sized>(value: &Value, item: &Expr, scope: &mut S) -> Result<Option<bool>> {
    let computed = item.compute(scope)?;
    Ok(compare(CompareOp::Eq, value, item.lend(&computed, scope)))
}

/// `OR` if `decisive` is true, and `AND` if it is false. Stops at the first such outcome.
#[inline]
fn decide(
    outcomes: impl Iterator<Item = Result<Option<bool>>>,
    decisive: bool,
) -> Result<Option<bool>> {
    let mut result = Some(!decisive);
    for outcome in outcomes {
        match outcome? {
            Some(value) if value == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => result = None,
        }
    }
    Ok(result)
}

fn quantify(
    test: &ElementTest,
    all: bool,
    left: &Value,
    array: &Value,
    types: [Type; 2],
    environment: &dyn Environment,
) -> Result<Option<bool>> {
    let Some(array) = array.as_array() else {
        return Ok(None);
    };
    let outcomes = array.elements.iter().map(|element| match test {
        ElementTest::Compare(op) => Ok(compare(*op, left, element)),
        ElementTest::Operator(function) => function
            .call(&[left, element], &types, Type::BOOL, environment)
            .map(|outcome| outcome.as_bool()),
    });
    decide(outcomes, !all)
}

fn not_constant() -> Error {
    Error::internal("expression is not constant")
}

struct ConstantScope<'a> {
    environment: &'a dyn Environment,
    parameters: &'a [Value],
}

impl Scope for ConstantScope<'_> {
    fn var(&self, _: VarId) -> &Value {
        const { &Value::Null }
    }

    fn parameter(&self, position: usize) -> &Value {
        &self.parameters[position]
    }

    fn environment(&self) -> &dyn Environment {
        self.environment
    }

    fn subquery(&mut self, _: SubqueryId, _: &[Value]) -> Result<Value> {
        Err(not_constant())
    }
}
