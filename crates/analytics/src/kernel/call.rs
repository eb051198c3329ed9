//! Every expression that has no kernel of its own, through its definition in `expr`.

use std::sync::Arc;

use albireo_expr::vector::{self, Datum};
use albireo_expr::{Environment, Expr, Scope, SubqueryId, VarId, Volatility};
use albireo_types::column::Reader;
use albireo_types::{Error, Result, Type, Value};
use arrow::array::ArrayRef;

use super::{Compiled, Compiler, Kernel};
use crate::data::{Column, Range, Shape};
use crate::environment::RunEnvironment;

/// The most entries in a table of a function's results.
const MOST_TABULATED: u128 = 1 << 16;

/// One node of an expression, whose children have become variables numbered from 0.
struct Node {
    expr: Expr,
    types: Vec<Type>,
    /// For each child, its value if that is constant.
    constants: Vec<Option<Value>>,
    shape: Shape,
    environment: Arc<RunEnvironment>,
}

impl Compiler<'_> {
    pub(super) fn call(&self, expr: &Expr, arguments: Vec<Compiled>) -> Result<Compiled> {
        let mut detached = expr.clone();
        for (position, child) in detached.children_mut().into_iter().enumerate() {
            *child = Expr::Var(VarId(position as u32), child.ty());
        }
        let repeatable = detached.volatility() != Volatility::Volatile;
        let node = Node {
            expr: detached,
            types: arguments.iter().map(|argument| argument.shape.ty).collect(),
            constants: arguments.iter().map(Compiled::as_constant).collect(),
            shape: Shape::of_type(expr.ty()),
            environment: self.environment.clone(),
        };
        let shape = node.shape;
        let arguments = arguments.into_iter().zip(&node.constants);
        let varying: Vec<Compiled> = arguments
            .filter(|(_, value)| value.is_none())
            .map(|(argument, _)| argument)
            .collect();
        let kernel = match varying.as_slice() {
            [input] if repeatable => {
                if let Some(tabulated) = self.tabulate(&node, input) {
                    return Ok(tabulated);
                }
                input
                    .kernel
                    .clone()
                    .per_entry(move |array| node.evaluate(std::slice::from_ref(array), array.len()))
            }
            _ => Kernel::apply(
                varying
                    .into_iter()
                    .map(|argument| argument.kernel)
                    .collect(),
                move |arguments| {
                    let arrays = arguments
                        .columns
                        .iter()
                        .map(Column::flat)
                        .collect::<Result<Vec<_>>>()?;
                    Ok(node.evaluate(&arrays, arguments.rows)?.into())
                },
            ),
        };
        Ok(Compiled::new(kernel, shape))
    }

    /// Evaluates a function of a date or another small range for all its values now. That makes the
    /// function a lookup, and reveals the exact range and scale of its results.
    fn tabulate(&self, node: &Node, input: &Compiled) -> Option<Compiled> {
        // A date that was cast to a timestamp has a wide range, but no more values than before.
        let (source, range, factor, offset) = match &input.kernel {
            Kernel::Affine(source, affine) => {
                (&**source, affine.domain, affine.factor, affine.offset)
            }
            other => (other, input.shape.range?, 1, 0),
        };
        if !Range::I64.covers(range)
            || range.size() > MOST_TABULATED
            || range.size() as f64 * 4.0 > self.rows
        {
            return None;
        }
        let mut domain: Vec<Value> = (range.low..=range.high)
            .map(|stored| input.shape.load(stored * factor + offset))
            .collect();
        let null_entry = domain.len() as u32;
        if input.shape.nullable {
            domain.push(Value::Null);
        }
        let results = node
            .evaluate(&[input.shape.build(&domain).ok()?], domain.len())
            .ok()?;
        let (shape, table) = Shape::tighten(node.shape.ty, results).ok()?;
        let low = range.low as i64;
        let kernel = Kernel::apply(vec![source.clone()], move |arguments| {
            let input = &arguments.columns[0];
            let mut picks = input.map_integers(|value: i64| value.wrapping_sub(low) as u32);
            if let Some(nulls) = input.nulls() {
                (!nulls.inner())
                    .set_indices()
                    .for_each(|row| picks[row] = null_entry);
            }
            Ok(Column::picked(table.clone(), picks.into()))
        });
        Some(Compiled::new(kernel, shape))
    }
}

impl Node {
    /// `arrays` are the children that are not constant.
    fn evaluate(&self, arrays: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let mut arrays = arrays.iter().cloned();
        let arguments: Vec<Datum> = (self.constants.iter())
            .filter_map(|constant| {
                constant
                    .clone()
                    .map(Datum::Scalar)
                    .or_else(|| arrays.next().map(Datum::Array))
            })
            .collect();
        let result = match (&self.expr, arguments.as_slice()) {
            (Expr::Call(function, _, ty), _) => vector::call(
                function,
                &arguments,
                &self.types,
                *ty,
                rows,
                &*self.environment,
            )?,
            (Expr::Cast { to, explicit, .. }, [Datum::Array(input)]) => vector::cast(
                input,
                self.types[0],
                *to,
                *explicit,
                self.environment.format(),
            )?,
            _ => self.interpret(&arguments, rows)?,
        };
        self.shape.conform(result, self.shape.ty)
    }

    fn interpret(&self, arguments: &[Datum], rows: usize) -> Result<ArrayRef> {
        let mut readers = Vec::new();
        for (position, argument) in arguments.iter().enumerate() {
            if let Datum::Array(array) = argument {
                readers.push((position, Reader::new(array, self.types[position])?));
            }
        }
        let mut scope = Children {
            values: self
                .constants
                .iter()
                .map(|value| value.clone().unwrap_or_default())
                .collect(),
            environment: &self.environment,
        };
        let results = (0..rows).map(|row| {
            for (position, reader) in &readers {
                scope.values[*position] = reader.value(row)?;
            }
            self.expr.eval(&mut scope)
        });
        self.shape.build(&results.collect::<Result<Vec<_>>>()?)
    }
}

/// The scope of a [`Node`], which has no parameters or subqueries: those are constant children.
struct Children<'a> {
    values: Vec<Value>,
    environment: &'a RunEnvironment,
}

impl Scope for Children<'_> {
    fn var(&self, var: VarId) -> &Value {
        &self.values[var.0 as usize]
    }

    fn parameter(&self, _: usize) -> &Value {
        unreachable!("parameters are evaluated while lowering")
    }

    fn environment(&self) -> &dyn Environment {
        self.environment
    }

    fn subquery(&mut self, _: SubqueryId, _: &[Value]) -> Result<Value> {
        Err(Error::internal("a subquery reads a vectorized column"))
    }
}
