use albireo_expr::{
    AggregateCall, Expr, Frame, FrameBound, FrameUnits, SortKey, VarId, WindowCall, resolve,
};
use albireo_sql::plan::{
    Aggregation, GroupingSets, Join, JoinKey, JoinKind, Op, Plan, SetInput, Window,
};
use albireo_types::{KeyOrder, Kind, MemoryBudget, Type, Value};
use rand::RngExt;

use super::generate::{Generator, column_types, comparable};
use super::host::{Host, vectorized};
use crate::Analytics;

struct Trial {
    generator: Generator,
    host: Host,
}

/// Runs the plans that `build` makes from each seed, and compares the rows.
fn check(seeds: u64, ordered: bool, build: impl Fn(&mut Trial) -> Plan) {
    let memory = MemoryBudget::unlimited();
    let engine = Analytics::detached(3, memory.clone(), &std::env::temp_dir()).unwrap();
    let mut compared = 0;
    for seed in 0..seeds {
        let mut trial = Trial {
            generator: Generator::new(seed),
            host: Host::new(memory.clone()),
        };
        let plan = build(&mut trial);
        let Ok(mut expected) = trial.host.expected(&plan) else {
            continue;
        };
        let mut actual = trial
            .host
            .run(&engine, &plan)
            .unwrap_or_else(|error| panic!("seed {seed}: {error:?}"));
        if !ordered {
            expected.sort();
            actual.sort();
        }
        assert_eq!(actual.len(), expected.len(), "seed {seed}");
        for (actual, expected) in actual.iter().zip(&expected) {
            assert_eq!(actual, expected, "seed {seed}");
        }
        compared += 1;
    }
    assert!(
        compared * 2 > seeds,
        "only {compared} plans ran without an error"
    );
}

impl Trial {
    /// A unique number and then a column of each type, in several streams.
    fn table(&mut self, sizes: &[usize]) -> Plan {
        let rows = self.generator.pick(sizes);
        let step = self.generator.pick(&[1, 3, 1 << 40]);
        let mut columns = vec![(
            Type::INT8,
            (0..rows as i64).map(|id| Value::Int(id * step)).collect(),
        )];
        columns.extend(
            column_types()
                .into_iter()
                .map(|ty| (ty, self.generator.column(ty, rows))),
        );
        let input = self.host.values(columns);
        // Grouping by every column changes no row, but shares them out among the threads.
        let groups: Vec<(VarId, Expr)> = (input.output.iter())
            .map(|&var| {
                (
                    self.host.define(self.host.read(var).ty()),
                    self.host.read(var),
                )
            })
            .collect();
        self.generator.vars = groups.iter().map(|(var, expr)| (*var, expr.ty())).collect();
        self.aggregation(input, groups, Vec::new(), None)
    }

    fn aggregation(
        &self,
        input: Plan,
        groups: Vec<(VarId, Expr)>,
        aggregates: Vec<(VarId, AggregateCall)>,
        grouping_sets: Option<GroupingSets>,
    ) -> Plan {
        let mut output: Vec<VarId> = groups.iter().map(|(var, _)| *var).collect();
        output.extend(grouping_sets.iter().map(|sets| sets.set_number));
        output.extend(aggregates.iter().map(|(var, _)| *var));
        vectorized(
            Op::Aggregate(Box::new(Aggregation {
                input,
                groups,
                aggregates,
                grouping_sets,
            })),
            output,
        )
    }

    fn column(&mut self, plan: &Plan, ty: Type) -> Expr {
        let columns = plan.output.iter().map(|&var| self.host.read(var));
        self.generator.pick(
            &columns
                .filter(|column| column.ty().kind == ty.kind)
                .collect::<Vec<_>>(),
        )
    }

    fn any_column(&mut self, plan: &Plan) -> Expr {
        self.host.read(self.generator.pick(&plan.output))
    }

    fn join(&mut self) -> Plan {
        use JoinKind::{Anti, Full, Inner, Left, Mark, Right, RightAnti, RightSemi, Semi};
        let left = self.table(&[0, 7, 230]);
        let left_vars = self.generator.vars.clone();
        let right = self.table(&[
            0,
            1,
            9,
            if left.inputs()[0].rows > 100.0 {
                20
            } else {
                230
            },
        ]);
        self.generator.vars.extend(left_vars);
        let keys = (0..self.generator.pick(&[0, 1, 1, 2, 2])).map(|_| {
            let ty = self.generator.any_type();
            let ty = self.generator.pick(&[ty, ty, Type::INT8]);
            let other = if ty.kind.is_number() {
                self.generator.pick(&[ty, ty, Type::INT4])
            } else {
                ty
            };
            let (left, right) = comparable(self.column(&left, ty), self.column(&right, other));
            JoinKey {
                left,
                right,
                nulls_equal: self.generator.chance(0.2),
            }
        });
        let keys = keys.collect();
        let conditions = (0..self.generator.pick(&[0, 1]))
            .map(|_| self.generator.expr(Type::BOOL, 1))
            .collect();
        let mark = self.host.define(Type::BOOL);
        let kind = self.generator.pick(&[
            Inner,
            Left,
            Right,
            Full,
            Semi,
            Anti,
            RightSemi,
            RightAnti,
            Mark(mark),
        ]);
        let mut sample = |side: &Plan| vec![side.output[0], self.generator.pick(&side.output[1..])];
        let output = match kind {
            Semi | Anti => sample(&left),
            Mark(_) => [sample(&left), vec![mark]].concat(),
            RightSemi | RightAnti => sample(&right),
            _ => [sample(&left), sample(&right)].concat(),
        };
        vectorized(
            Op::Join(Box::new(Join {
                kind,
                left,
                right,
                keys,
                conditions,
                lateral: false,
            })),
            output,
        )
    }

    fn percentile_call(&mut self) -> AggregateCall {
        let (name, ty) = self.generator.pick(&[
            ("percentile_cont", Type::FLOAT8),
            ("percentile_disc", Type::INT4),
            ("percentile_disc", Type::DATE),
        ]);
        let fraction = Expr::constant(
            self.generator.pick(&[0.0, 0.37, 0.5, 1.0]).into(),
            Type::FLOAT8,
        );
        let source = self.generator.pick(&[Type::NUMERIC, Type::INT4]);
        let values = self
            .generator
            .expr(if ty.is(Kind::Float8) { source } else { ty }, 0)
            .cast(ty, false);
        let order = KeyOrder {
            descending: self.generator.chance(0.5),
            nulls_first: false,
        };
        AggregateCall {
            function: resolve::aggregate(name, &[Type::FLOAT8, ty])
                .unwrap()
                .function,
            arguments: vec![fraction, values.clone()],
            distinct: false,
            filter: None,
            order_by: vec![SortKey {
                expr: values,
                order,
            }],
            ty,
        }
    }

    fn aggregate_call(&mut self) -> AggregateCall {
        if self.generator.chance(0.1) {
            return self.percentile_call();
        }
        let name = self.generator.pick(&[
            "count", "sum", "sum", "avg", "min", "max", "stddev", "var_pop", "bool_or",
        ]);
        let ty = match name {
            "count" => self.generator.any_type(),
            "bool_or" => Type::BOOL,
            "min" | "max" => self.generator.pick(&[
                Type::INT2,
                Type::NUMERIC,
                Type::TEXT,
                Type::DATE,
                Type::FLOAT8,
            ]),
            _ => self
                .generator
                .pick(&[Type::INT4, Type::INT8, Type::NUMERIC, Type::NUMERIC]),
        };
        let depth = self.generator.pick(&[0, 1]);
        let mut arguments = vec![self.generator.expr(ty, depth)];
        if name == "count" && self.generator.chance(0.3) {
            arguments.clear();
        }
        let resolved =
            resolve::aggregate(name, &arguments.iter().map(Expr::ty).collect::<Vec<_>>()).unwrap();
        AggregateCall {
            function: resolved.function,
            // Which of 1 and 1.0 a distinct sum takes is not defined.
            distinct: !arguments.is_empty()
                && (name == "count" || !ty.is(Kind::Numeric))
                && self.generator.chance(0.3),
            arguments: arguments
                .into_iter()
                .zip(resolved.arguments)
                .map(|(expr, ty)| expr.cast(ty, false))
                .collect(),
            filter: self
                .generator
                .chance(0.3)
                .then(|| self.generator.expr(Type::BOOL, 1)),
            order_by: Vec::new(),
            ty: resolved.result,
        }
    }

    /// Sums and averages are also given as text, which shows their scales.
    fn aggregate(&mut self) -> Plan {
        let input = self.table(&[0, 3, 330]);
        let groups = (0..self.generator.random.random_range(0..4)).map(|_| {
            let key = self.any_column(&input);
            (self.host.define(key.ty()), key)
        });
        let groups: Vec<_> = groups.collect();
        let mut calls: Vec<AggregateCall> = (0..3).map(|_| self.aggregate_call()).collect();
        let has_sets = self.generator.chance(0.3);
        // Only of a key is `any_value` sure to give one answer.
        calls.extend(groups.first().filter(|_| !has_sets).map(|(_, key)| {
            AggregateCall {
                function: resolve::aggregate("any_value", &[key.ty()])
                    .unwrap()
                    .function,
                arguments: vec![key.clone()],
                distinct: false,
                filter: None,
                order_by: Vec::new(),
                ty: key.ty(),
            }
        }));
        let calls: Vec<_> = calls
            .into_iter()
            .map(|call| (self.host.define(call.ty), call))
            .collect();
        let sets = has_sets.then(|| GroupingSets {
            sets: (0..3)
                .map(|_| {
                    (0..groups.len())
                        .filter(|_| self.generator.chance(0.5))
                        .collect()
                })
                .collect(),
            set_number: self.host.define(Type::INT4),
        });
        let sums = calls
            .iter()
            .filter(|(_, call)| !matches!(call.function.name, "min" | "max" | "any_value"));
        let texts = sums.map(|(var, _)| {
            (
                self.host.define(Type::TEXT),
                self.host.read(*var).cast(Type::TEXT, true),
            )
        });
        let exprs: Vec<(VarId, Expr)> = texts.collect();
        let input = self.aggregation(input, groups, calls, sets);
        let output = input
            .output
            .iter()
            .copied()
            .chain(exprs.iter().map(|(var, _)| *var))
            .collect();
        vectorized(
            Op::Project {
                input: Box::new(input),
                exprs,
            },
            output,
        )
    }

    fn sort(&mut self) -> Plan {
        let input = self.table(&[0, 5, 330]);
        let mut keys: Vec<Expr> = (0..2).map(|_| self.any_column(&input)).collect();
        keys.push(self.host.read(input.output[0]));
        let order = |generator: &mut Generator| KeyOrder {
            descending: generator.chance(0.5),
            nulls_first: generator.chance(0.5),
        };
        let keys = keys
            .into_iter()
            .map(|expr| SortKey {
                expr,
                order: order(&mut self.generator),
            })
            .collect();
        let (count, offset) = (
            self.generator.pick(&[None, Some(0), Some(3), Some(120)]),
            self.generator.pick(&[0, 2]),
        );
        let number = |number: i64| Expr::constant(number.into(), Type::INT8);
        let output = input.output.clone();
        let keep = count.map(|count| number(count + offset));
        let input = Box::new(vectorized(
            Op::Sort {
                input: Box::new(input),
                keys,
                keep,
            },
            output.clone(),
        ));
        vectorized(
            Op::Limit {
                input,
                count: count.map(number),
                offset: Some(number(offset)),
                ties: Vec::new(),
            },
            output,
        )
    }

    fn window(&mut self) -> Plan {
        let input = self.table(&[0, 5, 330]);
        let partition_by = (0..self.generator.pick(&[0, 1, 2]))
            .map(|_| self.any_column(&input))
            .collect();
        let name = self.generator.pick(&[
            "row_number",
            "rank",
            "dense_rank",
            "lag",
            "lead",
            "sum",
            "sum",
            "avg",
            "count",
            "max",
            "min",
        ]);
        let units = self
            .generator
            .pick(&[FrameUnits::Rows, FrameUnits::Range, FrameUnits::Groups]);
        let mut keys: Vec<Expr> = (0..self.generator.pick(&[0, 1]))
            .map(|_| self.any_column(&input))
            .collect();
        if units == FrameUnits::Rows || matches!(name, "row_number" | "lag" | "lead") {
            keys.push(self.host.read(input.output[0]));
        }
        let order_by = keys
            .into_iter()
            .map(|expr| SortKey {
                expr,
                order: KeyOrder::ASCENDING,
            })
            .collect();
        let ty = self
            .generator
            .pick(&[Type::INT4, Type::INT8, Type::NUMERIC]);
        let takes_value = !name.contains("rank") && name != "row_number";
        let arguments: Vec<Expr> = takes_value
            .then(|| self.generator.expr(ty, 0))
            .into_iter()
            .collect();
        let resolved =
            resolve::window(name, &arguments.iter().map(Expr::ty).collect::<Vec<_>>()).unwrap();
        let two = Expr::constant(Value::Int(2), Type::INT8);
        let choices = if units == FrameUnits::Range { 2 } else { 4 };
        let (preceding, following) = (
            FrameBound::Preceding(two.clone()),
            FrameBound::Following(two),
        );
        let starts = [
            FrameBound::UnboundedPreceding,
            FrameBound::CurrentRow,
            preceding.clone(),
            following.clone(),
        ];
        let ends = [
            FrameBound::UnboundedFollowing,
            FrameBound::CurrentRow,
            preceding,
            following,
        ];
        let call = WindowCall {
            function: resolved.function,
            arguments,
            filter: (matches!(name, "sum" | "count") && self.generator.chance(0.3))
                .then(|| self.generator.expr(Type::BOOL, 0)),
            frame: Frame {
                units,
                start: self.generator.pick(&starts[..choices]),
                end: self.generator.pick(&ends[..choices]),
                ..Frame::default()
            },
            ty: resolved.result,
        };
        let output = vec![input.output[0], self.host.define(call.ty)];
        let window = Window {
            input,
            partition_by,
            order_by,
            calls: vec![(output[1], call)],
        };
        vectorized(Op::Window(Box::new(window)), output)
    }

    fn append(&mut self) -> Plan {
        let ty = self.generator.any_type();
        let input = |_| {
            let input = Box::new(self.table(&[0, 5, 230]));
            let (var, output) = (self.host.define(ty), input.output.clone());
            let conditions = vec![self.generator.expr(Type::BOOL, 1)];
            let input = Box::new(vectorized(Op::Filter { input, conditions }, output));
            let exprs = vec![(var, self.generator.expr(ty, 1).cast(ty, false))];
            SetInput {
                plan: vectorized(Op::Project { input, exprs }, vec![var]),
                vars: vec![var],
            }
        };
        let inputs = (0..2).map(input).collect();
        let vars = vec![self.host.define(ty)];
        vectorized(
            Op::Append {
                inputs,
                vars: vars.clone(),
            },
            vars,
        )
    }
}

#[test]
fn joins_of_every_kind_match_nested_loops() {
    check(400, false, Trial::join);
}

#[test]
fn aggregates_match_their_accumulators() {
    check(300, false, Trial::aggregate);
}

#[test]
fn sorts_and_limits_follow_the_order_of_keys() {
    check(100, true, Trial::sort);
}

#[test]
fn windows_see_whole_partitions_in_order() {
    check(200, false, Trial::window);
}

#[test]
fn appended_inputs_keep_their_values() {
    check(80, false, Trial::append);
}
