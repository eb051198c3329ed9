//! Takes aggregate calls apart into measures that the operator keeps, and kernels that finish them.
//!
//! `avg(x)` is a sum and a count, and `sum(x)` is null where the count is zero. Calls share their
//! measures. An aggregate that has no states of its own here runs by its definition in `expr`.

use albireo_expr::aggregate::{average, variance};
use albireo_expr::{AggregateCall, AggregateKind, Expr, Volatility, resolve};
use albireo_sql::plan::Aggregation;
use albireo_types::column::{Builder, Layout};
use albireo_types::{Kind, Numeric, Result, Type, Value};
use arrow::compute::nullif;

use crate::data::{Column, Range, Shape, bits};
use crate::kernel::{Compiled, Compiler, Kernel};
use crate::operator::aggregate::exact::{Terms, exact_states};
use crate::operator::aggregate::first::first_states;
use crate::operator::aggregate::percentile::{Percentile, percentile_states};
use crate::operator::aggregate::states::{self, Fold};
use crate::operator::aggregate::{Kernels, Measure, Split, Subset};

pub struct Planned {
    pub kernels: Kernels,
    pub key_shapes: Vec<Shape>,
    /// Each call's result, from the operator's columns.
    pub results: Vec<Compiled>,
    pub can_merge: bool,
}

/// `groups` is an estimate, and `most_rows` a certain bound on the input.
pub fn plan_measures(
    plan: &Aggregation,
    mut compiler: Compiler,
    groups: f64,
    most_rows: u64,
) -> Result<Planned> {
    let input_width = compiler.input_width();
    let mut arguments: Vec<&Expr> = Vec::new();
    for (_, call) in plan
        .aggregates
        .iter()
        .filter(|(_, call)| call.filter.is_none())
    {
        // Calls with the same argument mostly share a measure.
        arguments.extend(
            call.arguments
                .first()
                .filter(|argument| !arguments.contains(argument)),
        );
    }
    let shared = compiler.share_common_parts(&arguments)?;
    let keys = compiler.compile_all(plan.groups.iter().map(|(_, key)| key))?;
    let (keys, key_shapes) = keys.into_iter().map(|key| (key.kernel, key.shape)).unzip();
    let mut sets = plan
        .grouping_sets
        .iter()
        .flat_map(|grouping| &grouping.sets);
    let mut planner = Planner {
        compiler,
        first_column: plan.groups.len(),
        groups: if plan.groups.is_empty() {
            1.0
        } else {
            2.0 * groups
        },
        most_rows: most_rows.min(i64::MAX as u64),
        has_empty_set: plan.groups.is_empty() || sets.any(Vec::is_empty),
        splits: Vec::new(),
        measures: Vec::new(),
        can_merge: true,
    };
    let results = plan
        .aggregates
        .iter()
        .map(|(_, call)| planner.call(call))
        .collect::<Result<_>>()?;
    let kernels = Kernels {
        input_width,
        shared,
        keys,
        splits: planner.splits.into_iter().map(|(_, split)| split).collect(),
        measures: planner
            .measures
            .into_iter()
            .map(|(_, measure)| measure)
            .collect(),
    };
    Ok(Planned {
        kernels,
        key_shapes,
        results,
        can_merge: planner.can_merge,
    })
}

/// What a measure computes, for telling whether it exists already.
#[derive(PartialEq)]
struct Identity {
    fold: Fold,
    argument: Option<Expr>,
    distinct: bool,
}

/// The rows of one subset, and one argument over them.
struct Operand<'e> {
    subset: Subset,
    expr: &'e Expr,
    compiled: Compiled,
    distinct: bool,
}

struct Planner<'a> {
    compiler: Compiler<'a>,
    /// Where the measures start in the operator's result.
    first_column: usize,
    /// An estimate on the high side.
    groups: f64,
    most_rows: u64,
    /// Whether a group can have no rows at all.
    has_empty_set: bool,
    splits: Vec<(Expr, Split)>,
    measures: Vec<(Option<Identity>, Measure)>,
    can_merge: bool,
}

impl Planner<'_> {
    /// The call's result, from the operator's columns.
    fn call(&mut self, call: &AggregateCall) -> Result<Compiled> {
        let subset = match &call.filter {
            Some(filter) => Subset::Meeting(self.split(Subset::All, filter)?),
            None => Subset::All,
        };
        let native = match (call.function.kind, call.arguments.as_slice()) {
            _ if call.function.ordered_set => self.percentile(subset, call)?,
            _ if !call.order_by.is_empty() => None,
            (AggregateKind::CountStar, _) => Some(self.count_rows(subset)),
            (kind, [expr]) => {
                let operand = self.operand(subset, expr, call.distinct)?;
                match kind {
                    AggregateKind::Count => Some(self.count(&operand)),
                    AggregateKind::Sum => self
                        .sum(&operand, call.ty)?
                        .or_else(|| self.exact(operand, false)),
                    AggregateKind::Avg => self
                        .average(&operand)?
                        .or_else(|| self.exact(operand, true)),
                    AggregateKind::AnyValue => Some(self.any_value(operand)),
                    AggregateKind::Min => self.extreme(Fold::Min, operand),
                    AggregateKind::Max => self.extreme(Fold::Max, operand),
                    AggregateKind::VarSamp
                    | AggregateKind::VarPop
                    | AggregateKind::StddevSamp
                    | AggregateKind::StddevPop => self.variance(kind, &operand)?,
                    _ => None,
                }
            }
            _ => None,
        };
        native.map_or_else(|| self.general(subset, call), Ok)
    }

    fn operand<'e>(
        &mut self,
        subset: Subset,
        expr: &'e Expr,
        distinct: bool,
    ) -> Result<Operand<'e>> {
        Ok(Operand {
            subset,
            expr,
            compiled: self.compiler.compile(expr)?,
            distinct,
        })
    }

    fn split(&mut self, of: Subset, condition: &Expr) -> Result<usize> {
        let is_same = |(known, split): &(Expr, Split)| {
            split.of == of && known == condition && is_repeatable(known)
        };
        if let Some(position) = self.splits.iter().position(is_same) {
            return Ok(position);
        }
        let kernel = self.compiler.compile(condition)?.kernel;
        self.splits.push((
            condition.clone(),
            Split {
                of,
                condition: kernel,
            },
        ));
        Ok(self.splits.len() - 1)
    }

    fn add(&mut self, identity: Option<Identity>, measure: Measure) -> Compiled {
        let identity =
            identity.filter(|identity| identity.argument.as_ref().is_none_or(is_repeatable));
        let is_same = |(known, existing): &(Option<Identity>, Measure)| {
            known.is_some()
                && *known == identity
                && existing.subset == measure.subset
                && existing.shape == measure.shape
        };
        let position = self.measures.iter().position(is_same).unwrap_or_else(|| {
            self.measures.push((identity, measure));
            self.measures.len() - 1
        });
        Compiled::input(
            self.first_column + position,
            self.measures[position].1.shape,
        )
    }

    /// Where a group has no values, the result is arbitrary.
    fn fold(&mut self, fold: Fold, operand: &Operand, shape: Shape) -> Compiled {
        let mut states = match shape.layout {
            Layout::Float64 => states::float_states(fold),
            Layout::Text => states::text_states(fold),
            layout => states::integer_states(fold, layout),
        };
        if operand.distinct {
            states = states::distinct_states(
                states,
                operand.compiled.shape.with_nulls(false),
                self.compiler.rows,
                self.groups,
            );
        }
        let identity = Identity {
            fold,
            argument: Some(operand.expr.clone()),
            distinct: operand.distinct,
        };
        let measure = Measure {
            subset: operand.subset,
            arguments: vec![operand.compiled.kernel.clone()],
            skips_nulls: true,
            states,
            shape: shape.with_nulls(false),
        };
        self.add(Some(identity), measure)
    }

    fn count_shape(&self) -> Shape {
        Shape::integer(Type::INT8, Range::new(0, self.most_rows.into())).with_nulls(false)
    }

    fn count_rows(&mut self, subset: Subset) -> Compiled {
        let identity = Identity {
            fold: Fold::Count,
            argument: None,
            distinct: false,
        };
        let measure = Measure {
            subset,
            arguments: Vec::new(),
            skips_nulls: false,
            states: states::integer_states(Fold::Count, Layout::Int64),
            shape: self.count_shape(),
        };
        self.add(Some(identity), measure)
    }

    fn count(&mut self, operand: &Operand) -> Compiled {
        let counts_every_row = !operand.distinct && !operand.compiled.shape.nullable;
        match counts_every_row && !operand.compiled.kernel.can_fail() {
            true => self.count_rows(operand.subset),
            false => self.fold(Fold::Count, operand, self.count_shape()),
        }
    }

    /// The number of values that a fold of the operand has seen.
    fn count_folded(&mut self, operand: &Operand) -> Compiled {
        match operand.distinct || operand.compiled.shape.nullable {
            true => self.count(operand),
            false => self.count_rows(operand.subset),
        }
    }

    /// A fold that is null where a group has no values.
    fn fold_or_null(&mut self, fold: Fold, operand: &Operand, shape: Shape) -> Compiled {
        let folded = self.fold(fold, operand, shape);
        if operand.subset == Subset::All && !operand.compiled.shape.nullable && !self.has_empty_set
        {
            return folded;
        }
        let count = self.count_folded(operand);
        let kernel = Kernel::apply(vec![folded.kernel, count.kernel], |arguments| {
            let is_empty =
                bits::test_each(&arguments.columns[1].integers::<i64>(), |count| count == 0);
            Ok(nullif(&arguments.columns[0].flat()?, &is_empty.into())?.into())
        });
        Compiled::new(kernel, shape.with_nulls(true))
    }

    /// A shape of type `ty` that holds any sum of the values.
    fn sum_shape(&self, values: Shape, ty: Type) -> Option<Shape> {
        match values.layout {
            Layout::Float64 => Some(values),
            _ => values.of_sums(ty, self.most_rows),
        }
    }

    fn sum(&mut self, operand: &Operand, ty: Type) -> Result<Option<Compiled>> {
        let values = operand.compiled.shape;
        if let Some(shape) = self.sum_shape(values, ty) {
            return Ok(Some(self.fold_or_null(Fold::Sum, operand, shape)));
        }
        if let Some(wide) = self.sum_shape(values, Type::NUMERIC) {
            return Ok(Some(
                self.fold_or_null(Fold::Sum, operand, wide).checked_bigint(),
            ));
        }
        let Some(branches) = self.branches(operand)? else {
            return Ok(None);
        };
        let sums = branches
            .iter()
            .map(|(branch, shape)| self.fold_or_null(Fold::Sum, branch, *shape));
        Ok(Some(combine(sums.collect(), ty, |sums| {
            Ok(total(sums)?.into())
        })))
    }

    fn average(&mut self, operand: &Operand) -> Result<Option<Compiled>> {
        let measure = |planner: &mut Self, operand: &Operand, shape| {
            [
                planner.fold_or_null(Fold::Sum, operand, shape),
                planner.count_folded(operand),
            ]
        };
        let parts: Vec<[Compiled; 2]> = match self.sum_shape(operand.compiled.shape, Type::NUMERIC)
        {
            Some(shape) => vec![measure(self, operand, shape)],
            None => match self.branches(operand)? {
                Some(branches) => branches
                    .iter()
                    .map(|(branch, shape)| measure(self, branch, *shape))
                    .collect(),
                None => return Ok(None),
            },
        };
        if let [[sum, count]] = parts.as_slice()
            && let Some(scale) = sum.shape.scale()
        {
            return Ok(Some(decimal_average(
                sum.kernel.clone(),
                scale,
                count.kernel.clone(),
            )));
        }
        let ty = parts[0][0].shape.ty;
        Ok(Some(combine(parts.concat(), ty, |parts| {
            let count: i64 = parts.iter().filter_map(Value::as_int).sum();
            Ok(match parts[0] {
                // PostgreSQL's sum starts from a zero with no sign.
                Value::Float(sum) => Value::Float((sum + 0.0) / count as f64),
                _ => total(parts)?
                    .map(|sum| average(&sum, count))
                    .transpose()?
                    .into(),
            })
        })))
    }

    /// Of exact numbers, from their count, their sum and the sum of their squares.
    fn variance(&mut self, kind: AggregateKind, operand: &Operand) -> Result<Option<Compiled>> {
        if operand.compiled.shape.range.is_none()
            || operand.distinct
            || !is_repeatable(operand.expr)
        {
            return Ok(None);
        }
        let multiply = resolve::operator("*", &[Type::NUMERIC; 2])?.function;
        let square = Expr::Call(
            multiply,
            vec![operand.expr.clone().cast(Type::NUMERIC, false); 2],
            Type::NUMERIC,
        );
        let squares = self.operand(operand.subset, &square, false)?;
        let shapes = [operand, &squares]
            .map(|operand| self.sum_shape(operand.compiled.shape, Type::NUMERIC));
        let [Some(sum_shape), Some(squares_shape)] = shapes else {
            return Ok(None);
        };
        let parts = vec![
            self.count_folded(operand),
            self.fold(Fold::Sum, operand, sum_shape),
            self.fold(Fold::Sum, &squares, squares_shape),
        ];
        Ok(Some(combine(
            parts,
            Type::NUMERIC,
            move |parts| match parts {
                [
                    Value::Int(count @ 1..),
                    Value::Numeric(sum),
                    Value::Numeric(squares),
                ] => Ok(variance(kind, *count, sum, squares)?.into()),
                _ => Ok(Value::Null),
            },
        )))
    }

    /// The branches of a numeric CASE, each with a shape for its sum.
    ///
    /// `CASE WHEN .. THEN price ELSE 0 END` has no one scale, so no decimal layout holds it, and its sum
    /// shows the highest scale that was added. Summing each branch alone keeps both speed and scale.
    fn branches<'e>(&mut self, operand: &Operand<'e>) -> Result<Option<Vec<(Operand<'e>, Shape)>>> {
        let Expr::Case {
            operand: None,
            branches,
            otherwise,
            ty,
        } = operand.expr
        else {
            return Ok(None);
        };
        let results = || {
            branches
                .iter()
                .map(|(_, result)| result)
                .chain([&**otherwise])
        };
        let compiled = self.compiler.compile_all(results())?;
        let shapes: Option<Vec<Shape>> = compiled
            .iter()
            .map(|result| self.sum_shape(result.shape, *ty))
            .collect();
        let Some(shapes) = shapes.filter(|_| ty.is(Kind::Numeric) && !operand.distinct) else {
            return Ok(None);
        };
        let mut subsets = Vec::new();
        let mut rest = operand.subset;
        for (condition, _) in branches {
            let split = self.split(rest, condition)?;
            subsets.push(Subset::Meeting(split));
            rest = Subset::Failing(split);
        }
        subsets.push(rest);
        let operands = results()
            .zip(compiled)
            .zip(subsets)
            .map(|((expr, compiled), subset)| Operand {
                subset,
                expr,
                compiled,
                distinct: false,
            });
        Ok(Some(operands.zip(shapes).collect()))
    }

    /// A sum or average of numerics of any size and scale.
    fn exact(&mut self, operand: Operand, averages: bool) -> Option<Compiled> {
        if operand.distinct || !operand.compiled.shape.ty.is(Kind::Numeric) {
            return None;
        }
        let (terms, arguments) = match operand.compiled.kernel {
            Kernel::Quotient(quotient) => {
                let [dividend, divisor] = quotient.operands;
                (
                    Terms::Quotients(dividend.shape.scale()?, divisor.shape.scale()?),
                    vec![dividend.kernel, divisor.kernel],
                )
            }
            numbers => (Terms::Numbers, vec![numbers]),
        };
        let measure = Measure {
            subset: operand.subset,
            arguments,
            skips_nulls: false,
            states: exact_states(terms, averages),
            shape: Shape::of_type(Type::NUMERIC),
        };
        Some(self.add(None, measure))
    }

    fn any_value(&mut self, operand: Operand) -> Compiled {
        let Compiled { kernel, shape } = operand.compiled;
        let measure = Measure {
            subset: operand.subset,
            arguments: vec![kernel],
            skips_nulls: true,
            states: first_states(shape),
            shape: shape.with_nulls(true),
        };
        self.add(None, measure)
    }

    fn extreme(&mut self, fold: Fold, operand: Operand) -> Option<Compiled> {
        let values = operand.compiled.shape;
        let shape = match values.layout {
            Layout::Int16 | Layout::Int32 => Shape {
                layout: Layout::Int64,
                ..values
            },
            Layout::Int64
            | Layout::Decimal64 { .. }
            | Layout::Decimal128 { .. }
            | Layout::Float64
            | Layout::Text => values,
            _ => return None,
        };
        Some(self.fold_or_null(
            fold,
            &Operand {
                distinct: false,
                ..operand
            },
            shape,
        ))
    }

    fn percentile(&mut self, subset: Subset, call: &AggregateCall) -> Result<Option<Compiled>> {
        let ("percentile_cont" | "percentile_disc", [fraction, values], [key]) = (
            call.function.name,
            call.arguments.as_slice(),
            call.order_by.as_slice(),
        ) else {
            return Ok(None);
        };
        let Some(Value::Float(fraction @ 0.0..=1.0)) = self.compiler.try_constant(fraction) else {
            return Ok(None);
        };
        let values = self.compiler.compile(values)?;
        let layout = match values.shape.layout {
            Layout::Int16 | Layout::Int32 => Layout::Int64,
            layout @ (Layout::Int64 | Layout::Decimal64 { .. } | Layout::Float64) => layout,
            _ => return Ok(None),
        };
        let percentile = Percentile {
            fraction,
            continuous: call.function.name == "percentile_cont",
            descending: key.order.descending,
            layout,
        };
        let measure = Measure {
            subset,
            arguments: vec![values.kernel],
            skips_nulls: true,
            states: percentile_states(percentile),
            shape: Shape {
                layout,
                nullable: true,
                ..values.shape
            },
        };
        Ok(Some(self.add(None, measure)))
    }

    fn general(&mut self, subset: Subset, call: &AggregateCall) -> Result<Compiled> {
        use AggregateKind::{BoolAnd, BoolOr, Max, Min, Sum};
        let takes_own_results = match call.function.kind {
            Min | Max | BoolAnd | BoolOr => true,
            Sum => !call.distinct && call.arguments[0].ty().kind == call.ty.kind,
            _ => false,
        };
        self.can_merge &= takes_own_results && call.order_by.is_empty();
        let inputs = self.compiler.compile_all(call.inputs())?;
        let types = inputs.iter().map(|input| input.shape.ty).collect();
        let measure = Measure {
            subset,
            arguments: inputs.into_iter().map(|input| input.kernel).collect(),
            skips_nulls: false,
            states: states::general_states(call.clone(), types, self.compiler.environment.clone()),
            shape: Shape::of_type(call.ty),
        };
        Ok(self.add(None, measure))
    }
}

pub fn is_repeatable(expr: &Expr) -> bool {
    expr.volatility() != Volatility::Volatile
}

fn decimal_average(sum: Kernel, scale: u8, count: Kernel) -> Compiled {
    let kernel = Kernel::apply(vec![sum, count], move |arguments| {
        let (sums, counts) = (
            arguments.columns[0].integers::<i128>(),
            arguments.columns[1].integers::<i64>(),
        );
        let mut averages = Builder::with_capacity(Type::NUMERIC, Layout::Encoded, arguments.rows);
        for (&sum, &count) in sums.iter().zip(counts.iter()) {
            averages.push(&match count {
                0 => Value::Null,
                _ => average(&Numeric::from_scaled(sum, scale.into()), count)?.into(),
            })?;
        }
        Ok(averages.finish().into())
    });
    Compiled::new(kernel, Shape::of_type(Type::NUMERIC))
}

/// The sum of the numerics among the values.
fn total(values: &[Value]) -> Result<Option<Numeric>> {
    let mut numbers = values.iter().filter_map(Value::as_numeric);
    let first = numbers.next().cloned();
    first
        .map(|first| numbers.try_fold(first, |sum, number| sum.checked_add(number)))
        .transpose()
}

/// A function of each group's values of some columns.
fn combine(
    columns: Vec<Compiled>,
    ty: Type,
    function: impl Fn(&[Value]) -> Result<Value> + Send + Sync + 'static,
) -> Compiled {
    let (kernels, shapes): (Vec<Kernel>, Vec<Shape>) = columns
        .into_iter()
        .map(|column| (column.kernel, column.shape))
        .unzip();
    let shape = Shape::of_type(ty);
    let kernel = Kernel::apply(kernels, move |arguments| {
        let read = |(column, shape): (&Column, &Shape)| shape.read(&column.flat()?);
        let mut columns = arguments
            .columns
            .iter()
            .zip(&shapes)
            .map(read)
            .collect::<Result<Vec<_>>>()?;
        let mut values = Vec::new();
        let results = (0..arguments.rows).map(|row| {
            values.clear();
            values.extend(
                columns
                    .iter_mut()
                    .map(|column| std::mem::take(&mut column[row])),
            );
            function(&values)
        });
        Ok(shape.build(&results.collect::<Result<Vec<_>>>()?)?.into())
    });
    Compiled::new(kernel, shape)
}
