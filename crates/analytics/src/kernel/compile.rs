//! From an expression to its kernel.

use std::sync::Arc;

use albireo_expr::{Builtin, CompareOp, Expr, Scope, VarId, Volatility};
use albireo_types::column::Layout;
use albireo_types::{Error, Kind, Result, Type, Value};
use arrow::array::new_null_array;
use arrow::buffer::BooleanBuffer;

use super::quotient::{Quotient, Rounding};
use super::{
    Branch, Compiled, Condition, Conjunction, Kernel, arithmetic, booleans, compare, convert, float,
};
use crate::data::Shape;
use crate::environment::RunEnvironment;

pub struct Compiler<'a> {
    /// Evaluates whatever reads no input column.
    scope: &'a mut dyn Scope,
    inputs: Vec<(VarId, Shape)>,
    /// Expressions whose values are among the inputs, by position.
    computed: Vec<(Expr, usize)>,
    /// Roughly how many rows the kernels will see.
    pub rows: f64,
    pub environment: Arc<RunEnvironment>,
}

impl<'a> Compiler<'a> {
    pub fn new(
        scope: &'a mut dyn Scope,
        inputs: &[(VarId, Shape)],
        rows: f64,
        environment: Arc<RunEnvironment>,
    ) -> Self {
        Self {
            environment,
            scope,
            inputs: inputs.to_vec(),
            computed: Vec::new(),
            rows,
        }
    }

    pub fn input_width(&self) -> usize {
        self.inputs.len()
    }

    pub fn compile(&mut self, expr: &Expr) -> Result<Compiled> {
        let computed = self
            .computed
            .iter()
            .find(|(known, _)| known == expr)
            .map(|(_, position)| *position);
        if let Some(position) = computed.or_else(|| self.position(expr.as_var()?)) {
            return Ok(Compiled::input(position, self.inputs[position].1));
        }
        if self.is_constant(expr) {
            return self.constant(expr);
        }
        match expr {
            Expr::And(operands) => self.logic(operands, false),
            Expr::Or(operands) => self.logic(operands, true),
            Expr::Case {
                operand: Some(operand),
                branches,
                otherwise,
                ty,
            } => self.bind(operand, |operand| {
                let test =
                    |when: &Expr| Expr::compare(CompareOp::Eq, operand.clone(), when.clone());
                Expr::Case {
                    operand: None,
                    branches: branches
                        .iter()
                        .map(|(when, then)| (test(when), then.clone()))
                        .collect(),
                    otherwise: otherwise.clone(),
                    ty: *ty,
                }
            }),
            Expr::Case {
                branches,
                otherwise,
                ty,
                ..
            } => {
                let branches = branches.iter().map(|(when, then)| (Some(when), then));
                self.case(branches.chain([(None, &**otherwise)]).collect(), *ty)
            }
            Expr::Coalesce(arguments, ty) => self.case(
                arguments.iter().map(|argument| (None, argument)).collect(),
                *ty,
            ),
            Expr::InList(input, items) => self.in_list(input, items),
            Expr::Quantified { array, .. } if array.as_constant().is_none() => {
                match self.with_known_array(expr, array) {
                    Some(known) => self.compile(&known),
                    None => self.eager(expr),
                }
            }
            _ => self.eager(expr),
        }
    }

    /// Folding turns `= ANY` of a subquery's array into a lookup in a set.
    fn with_known_array(&mut self, test: &Expr, array: &Expr) -> Option<Expr> {
        let value = self.try_constant(array)?;
        let mut known = test.clone();
        if let Expr::Quantified { array, .. } = &mut known {
            **array = Expr::constant(value, array.ty());
        }
        known.fold(self.scope.environment());
        Some(known)
    }

    pub fn compile_all<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
    ) -> Result<Vec<Compiled>> {
        exprs.into_iter().map(|expr| self.compile(expr)).collect()
    }

    /// Compiles the parts that recur in `exprs`, all of which are evaluated for every row. The caller must
    /// append the result of each to the chunk in turn, where later kernels read it.
    pub fn share_common_parts(&mut self, exprs: &[&Expr]) -> Result<Vec<Kernel>> {
        let mut parts = Vec::new();
        exprs.iter().for_each(|expr| count_parts(expr, &mut parts));
        let mut kernels = Vec::new();
        for (expr, _) in parts
            .into_iter()
            .filter(|(expr, uses)| *uses > 1 && expr.volatility() != Volatility::Volatile)
        {
            let Compiled { kernel, shape } = self.compile(expr)?;
            // Other layouts gain from staying as they are: dictionaries, and quotients that may be rounded.
            if (shape.range.is_some() || shape.layout == Layout::Float64) && !self.is_constant(expr)
            {
                self.computed.push((expr.clone(), self.inputs.len()));
                self.inputs.push((VarId(u32::MAX), shape));
                kernels.push(kernel);
            }
        }
        Ok(kernels)
    }

    pub fn conjunction(&mut self, conditions: &[Expr]) -> Result<Conjunction> {
        Ok(Conjunction::new(self.conditions(conditions)?.0))
    }

    /// The value of an expression that is the same for every row, unless it raises an error.
    pub fn try_constant(&mut self, expr: &Expr) -> Option<Value> {
        self.is_constant(expr)
            .then(|| expr.eval(self.scope).ok())
            .flatten()
    }

    fn position(&self, var: VarId) -> Option<usize> {
        self.inputs.iter().position(|(input, _)| *input == var)
    }

    fn is_constant(&self, expr: &Expr) -> bool {
        let reads_input = expr.any(&mut |part| {
            part.as_var()
                .is_some_and(|var| self.position(var).is_some())
        });
        !reads_input && expr.volatility() != Volatility::Volatile
    }

    fn constant(&mut self, expr: &Expr) -> Result<Compiled> {
        match expr.eval(self.scope) {
            Ok(value) => Compiled::constant(value, expr.ty()),
            Err(error) if ends_statement(&error) => Err(error),
            Err(error) => Ok(Compiled::new(
                Kernel::Fail(error),
                Shape::of_type(expr.ty()),
            )),
        }
    }

    /// A node that evaluates all its children for every row.
    fn eager(&mut self, expr: &Expr) -> Result<Compiled> {
        let arguments = self.compile_all(expr.children())?;
        let native = match (expr, arguments.as_slice()) {
            (Expr::Not(_), [input]) => Some(input.clone().negated()),
            (Expr::IsNull(_), [input]) => Some(is_null(input.clone())),
            (Expr::Compare(op, ..), [left, right]) => Some(compare::ordered(*op, left, right)?),
            (Expr::Same(..), [left, right]) => compare::same(left, right),
            (Expr::InSet(_, set), [input]) => compare::in_set(input, set),
            (
                Expr::Cast {
                    input: from, to, ..
                },
                [input],
            ) => convert::cast(input, from.ty(), *to),
            (Expr::Call(function, _, ty), [input, digits @ ..])
                if ty.is(Kind::Numeric)
                    && let Some(rounding) = Rounding::named(function.name) =>
            {
                let scale = digits.first().map_or(Some(0), Compiled::as_stored);
                scale.and_then(|scale| input.round(scale.try_into().ok()?, rounding))
            }
            (Expr::Call(function, ..), [dividend, divisor])
                if function.op == Some(Builtin::Divide)
                    && dividend.shape.scale().and(divisor.shape.scale()).is_some() =>
            {
                let Compiled {
                    kernel: exact,
                    shape,
                } = self.call_on_operands(expr, &arguments)?;
                let operands = [dividend.clone(), divisor.clone()];
                Some(Compiled::new(
                    Kernel::Quotient(Box::new(Quotient { operands, exact })),
                    shape,
                ))
            }
            (Expr::Call(function, ..), [left, right])
                if [left, right]
                    .iter()
                    .all(|side| side.shape.layout == Layout::Float64)
                    && let Some(fast) = function.op.and_then(float::attempt) =>
            {
                let checked = self.call_on_operands(expr, &arguments)?;
                let kernel = float::with_fallback(
                    vec![left.kernel.clone(), right.kernel.clone()],
                    fast,
                    checked.kernel,
                );
                Some(Compiled::new(
                    kernel,
                    checked
                        .shape
                        .with_nulls(left.shape.nullable || right.shape.nullable),
                ))
            }
            (Expr::Call(function, _, ty), _) => function
                .op
                .and_then(|op| arithmetic::compile(op, &arguments, *ty)),
            _ => None,
        };
        match native {
            Some(compiled) => Ok(compiled),
            None => self.call(expr, arguments),
        }
    }

    /// A call by its definition, as a kernel over a chunk of its operands.
    fn call_on_operands(&self, expr: &Expr, operands: &[Compiled]) -> Result<Compiled> {
        let inputs = operands
            .iter()
            .enumerate()
            .map(|(position, operand)| match operand.kernel {
                Kernel::Constant(_) => operand.clone(),
                _ => Compiled::input(position, operand.shape),
            });
        self.call(expr, inputs.collect())
    }

    /// Also tells whether any of them can be null.
    fn conditions(&mut self, exprs: &[Expr]) -> Result<(Vec<Condition>, bool)> {
        let mut nullable = false;
        let conditions = exprs.iter().map(|expr| {
            let Compiled { kernel, shape } = self.compile(expr)?;
            nullable |= shape.nullable;
            let guarded =
                kernel.can_fail() && (expr.can_fail() || expr.volatility() == Volatility::Volatile);
            Ok(Condition { kernel, guarded })
        });
        Ok((conditions.collect::<Result<_>>()?, nullable))
    }

    fn logic(&mut self, operands: &[Expr], decisive: bool) -> Result<Compiled> {
        let (mut operands, nullable) = self.conditions(operands)?;
        if !decisive {
            operands = Condition::merge_ranges(operands);
        }
        let kernel = match operands.as_slice() {
            [only] => only.kernel.clone(),
            _ => Kernel::Logic { operands, decisive },
        };
        Ok(Compiled::new(kernel, Shape::boolean(nullable)))
    }

    /// Compiles a body that may read `value` many times, while that is evaluated once.
    fn bind(&mut self, value: &Expr, body: impl FnOnce(&Expr) -> Expr) -> Result<Compiled> {
        let var = VarId(u32::MAX - self.inputs.len() as u32);
        let bound = self.compile(value)?;
        self.inputs.push((var, bound.shape));
        let body = self.compile(&body(&Expr::Var(var, value.ty())));
        self.inputs.pop();
        let body = body?;
        let kernel = Kernel::Bind {
            position: self.inputs.len(),
            value: Box::new(bound.kernel),
            body: Box::new(body.kernel),
        };
        Ok(Compiled::new(kernel, body.shape))
    }

    fn in_list(&mut self, input: &Expr, items: &[Expr]) -> Result<Compiled> {
        let values: Option<Vec<Value>> = items.iter().map(|item| self.try_constant(item)).collect();
        match values {
            Some(values) => {
                let set = Arc::new(albireo_expr::ValueSet::new(values));
                self.compile(&Expr::InSet(Box::new(input.clone()), set))
            }
            None => self.bind(input, |input| {
                let test = |item: &Expr| Expr::compare(CompareOp::Eq, input.clone(), item.clone());
                Expr::Or(items.iter().map(test).collect())
            }),
        }
    }

    fn case(&mut self, branches: Vec<(Option<&Expr>, &Expr)>, ty: Type) -> Result<Compiled> {
        let results = self.compile_all(branches.iter().map(|(_, result)| *result))?;
        let mut shape = Compiled::common_shape(&results, ty);
        let always_taken = |((condition, _), result): (&(Option<&Expr>, _), &Compiled)| {
            condition.is_none() && !result.shape.nullable
        };
        if branches.iter().all(|(condition, _)| condition.is_none()) {
            shape.nullable = !branches.iter().zip(&results).any(always_taken);
        }
        let branches = branches
            .iter()
            .zip(results)
            .map(|((condition, _), result)| {
                Ok(Branch {
                    condition: condition
                        .map(|when| self.compile(when))
                        .transpose()?
                        .map(|when| when.kernel),
                    result: result.convert(shape).kernel,
                })
            });
        Ok(Compiled::new(
            Kernel::Case(branches.collect::<Result<_>>()?),
            shape,
        ))
    }
}

impl Kernel {
    /// False only where it plainly cannot, as with arithmetic that is proved to fit.
    pub fn can_fail(&self) -> bool {
        match self {
            Self::Input(_) | Self::Constant(_) => false,
            Self::Affine(input, _) | Self::Between(input, _) => input.can_fail(),
            Self::Logic { operands, .. } => operands.iter().any(|operand| operand.guarded),
            _ => true,
        }
    }
}

impl Compiled {
    pub fn constant(value: Value, ty: Type) -> Result<Self> {
        let values = [value];
        let shape = Shape::of_values(ty, &values);
        Ok(Self::new(Kernel::Constant(shape.build(&values)?), shape))
    }

    pub fn null(shape: Shape) -> Self {
        let entry = new_null_array(&shape.layout.data_type(), 1);
        Self::new(Kernel::Constant(entry), shape.with_nulls(true))
    }

    pub fn as_constant(&self) -> Option<Value> {
        match &self.kernel {
            Kernel::Constant(entry) => self.shape.read(entry).ok()?.pop(),
            _ => None,
        }
    }

    /// The stored integer of a constant that has one.
    pub(super) fn as_stored(&self) -> Option<i128> {
        self.shape.store(&self.as_constant()?)
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(&self.kernel, Kernel::Constant(entry) if entry.is_null(0))
    }

    /// A shape that all of them can be converted to.
    pub fn common_shape<'c>(all: impl IntoIterator<Item = &'c Self>, ty: Type) -> Shape {
        let (nulls, others): (Vec<&Self>, Vec<&Self>) =
            all.into_iter().partition(|one| one.is_null());
        let shape = others.iter().map(|one| one.shape).reduce(Shape::union);
        let shape = shape.unwrap_or(Shape::of_type(ty));
        shape.with_nulls(shape.nullable || !nulls.is_empty())
    }

    pub(super) fn negated(self) -> Self {
        let kernel = Kernel::apply(vec![self.kernel], |arguments| {
            let input = &arguments.columns[0];
            Ok(booleans(input.rows_that_are(false), input.nulls()))
        });
        Self::new(kernel, self.shape)
    }
}

/// A rollback or a cancellation ends the statement, whether or not a row needs the value that failed.
pub fn ends_statement(error: &Error) -> bool {
    matches!(&error.state.as_str()[..2], "40" | "57")
}

/// Counts the uses of each part that is always evaluated, children before their parents.
fn count_parts<'e>(expr: &'e Expr, parts: &mut Vec<(&'e Expr, usize)>) {
    const MOST_PARTS: usize = 256;
    if let Some((_, uses)) = parts.iter_mut().find(|(known, _)| *known == expr) {
        *uses += 1;
        return;
    }
    if matches!(expr, Expr::Call(..) | Expr::Cast { .. }) {
        expr.children()
            .into_iter()
            .for_each(|child| count_parts(child, parts));
    }
    if parts.len() < MOST_PARTS {
        parts.push((expr, 1));
    }
}

fn is_null(input: Compiled) -> Compiled {
    let kernel = Kernel::apply(vec![input.kernel], |arguments| {
        let mask = match arguments.columns[0].nulls() {
            Some(nulls) => !nulls.inner(),
            None => BooleanBuffer::new_unset(arguments.rows),
        };
        Ok(booleans(mask, None))
    });
    Compiled::new(kernel, Shape::boolean(false))
}
