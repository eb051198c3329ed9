use albireo_expr::{CompareOp, Expr, VarId};
use albireo_types::column;
use albireo_types::{FormatSettings, MemoryBudget, Numeric, Result, Type, Value};
use rand::RngExt;

use super::generate::{Generator, call, column_types};
use super::host::{Host, Row};
use crate::data::{Chunk, Picks, Shape};
use crate::environment::RunEnvironment;
use crate::kernel::Compiler;

const ROWS: usize = 70;

struct Table {
    generator: Generator,
    host: Host,
    columns: Vec<(VarId, Shape)>,
    chunk: Chunk,
    rows: Vec<Row>,
}

impl Table {
    fn new(seed: u64) -> Self {
        let (mut generator, mut host) =
            (Generator::new(seed), Host::new(MemoryBudget::unlimited()));
        let (mut columns, mut arrays, mut rows) = (Vec::new(), Vec::new(), vec![Row::new(); ROWS]);
        for ty in column_types() {
            let (var, values) = (host.define(ty), generator.column(ty, ROWS));
            let (shape, array) = Shape::tighten(ty, column::build(ty, &values)).unwrap();
            generator.vars.push((var, ty));
            columns.push((var, shape));
            arrays.push(array.into());
            rows.iter_mut()
                .zip(values)
                .for_each(|(row, value)| row.push(value));
        }
        Self {
            generator,
            host,
            columns,
            chunk: Chunk::new(arrays, ROWS),
            rows,
        }
    }

    fn expected(&mut self, expr: &Expr) -> Vec<Result<Value>> {
        self.rows
            .iter_mut()
            .map(|row| self.host.eval(expr, row))
            .collect()
    }

    fn compiler(&mut self) -> Compiler<'_> {
        Compiler::new(
            &mut self.host,
            &self.columns,
            self.generator.pick(&[1.0, 1000.0]),
            RunEnvironment::new(FormatSettings::default()),
        )
    }
}

#[test]
fn kernels_give_the_values_and_errors_of_the_row_evaluator() {
    let mut failures = 0;
    for seed in 0..150 {
        let mut table = Table::new(seed);
        for _ in 0..30 {
            let (ty, depth) = (table.generator.any_type(), table.generator.pick(&[1, 2, 3]));
            let ty = table.generator.pick(&[ty, ty, Type::BOOL, Type::NUMERIC]);
            let expr = table.generator.expr(ty, depth);
            let context = format!(
                "seed {seed}: {}",
                expr.display(&|var| table.host.types[var.0 as usize].to_string())
            );
            let expected = table.expected(&expr);
            let mut compiled = table.compiler().compile(&expr).expect(&context);
            let all_succeed = expected.iter().all(Result::is_ok);
            match compiled.kernel.evaluate(&table.chunk) {
                Ok(_) => assert!(all_succeed, "{context}: no error"),
                Err(error) => {
                    let mut errors = expected.iter().filter_map(|result| result.as_ref().err());
                    // A row raises only its first error, and kernels may meet a later one of another row.
                    assert!(
                        errors.next().is_some() && error.state.as_str() < "XX",
                        "{context}: {error:?}"
                    );
                    failures += 1;
                }
            }

            // The rows that fail stay among the entries, and must raise nothing from there.
            let good: Vec<u32> = (0..ROWS as u32)
                .filter(|&row| expected[row as usize].is_ok())
                .collect();
            let mut selections = vec![(good.clone(), None), (good.repeat(3), None)];
            selections.extend(all_succeed.then(|| (good.clone(), Some(table.chunk.clone()))));
            for (rows, chunk) in selections.into_iter().filter(|(rows, _)| !rows.is_empty()) {
                let chunk = chunk.unwrap_or_else(|| table.chunk.select(&Picks::from(rows.clone())));
                let array = compiled
                    .kernel
                    .evaluate(&chunk)
                    .expect(&context)
                    .flat()
                    .unwrap();
                let shape = compiled.shape;
                assert_eq!(*array.data_type(), shape.layout.data_type(), "{context}");
                for (actual, row) in shape.read(&array).unwrap().iter().zip(rows) {
                    let expected = expected[row as usize].as_ref().unwrap();
                    assert!(
                        actual.identical(expected),
                        "{context}: {actual:?}, not {expected:?}"
                    );
                    assert!(shape.nullable || !actual.is_null(), "{context}: a null");
                    if let (Some(range), Some(stored)) = (shape.range, shape.store(actual)) {
                        assert!(
                            (range.low..=range.high).contains(&stored),
                            "{context}: outside {range:?}"
                        );
                    }
                }
            }
        }
    }
    assert!(failures > 100, "only {failures} expressions raised errors");
}

#[test]
fn a_filter_raises_nothing_from_dead_rows_or_those_that_earlier_conditions_reject() {
    for seed in 0..300 {
        let mut table = Table::new(seed);
        let conditions: Vec<Expr> = (0..3)
            .map(|_| table.generator.expr(Type::BOOL, 2))
            .collect();
        let outcomes: Vec<_> = conditions
            .iter()
            .map(|condition| table.expected(condition))
            .collect();
        let first_failure = |row: usize| {
            outcomes
                .iter()
                .map(|all| &all[row])
                .find(|outcome| **outcome != Ok(true.into()))
        };
        let live: Vec<bool> = (0..ROWS)
            .map(|row| first_failure(row).is_none_or(Result::is_ok))
            .collect();
        let expected: Vec<u32> = (0..ROWS as u32)
            .filter(|&row| first_failure(row as usize).is_none())
            .collect();
        let mut filter = table.compiler().conjunction(&conditions).unwrap();
        // Enough chunks for the conditions to be reordered.
        for _ in 0..3 {
            let chunk = filter
                .filter(table.chunk.clone(), Some(live.clone().into()))
                .unwrap();
            let actual = chunk.columns[0]
                .picks
                .as_ref()
                .map_or((0..ROWS as u32).collect(), |picks| picks.to_vec());
            assert_eq!(actual, expected, "seed {seed}");
        }
    }
}

#[test]
fn rounded_quotients_equal_the_exact_ones_rounded() {
    let mut generator = Generator::new(0);
    let mut host = Host::new(MemoryBudget::unlimited());
    let vars = [host.define(Type::NUMERIC), host.define(Type::NUMERIC)];
    let quotient = call("/", vars.map(|var| host.read(var)).into());
    for _ in 0..300 {
        let columns = [0, 1].map(|_| {
            let (most, scale) = (
                10i128.pow(generator.random.random_range(1..16)),
                generator.pick(&[0, 2, 5]),
            );
            let least = generator.pick(&[1, most / 2, -most]);
            let mut number =
                || Numeric::from_scaled(generator.random.random_range(least..most) | 1, scale);
            (0..ROWS).map(|_| number().into()).collect::<Vec<Value>>()
        });
        let digits = Expr::constant(generator.pick(&[0, 1, 4]).into(), Type::INT4);
        let bound = Expr::constant(
            Numeric::from_scaled(generator.pick(&[-15, 5, 10]), 1).into(),
            Type::NUMERIC,
        );
        let op = generator.pick(&[
            CompareOp::Lt,
            CompareOp::LtEq,
            CompareOp::Gt,
            CompareOp::GtEq,
        ]);
        let shapes =
            [0, 1].map(|side| (vars[side], Shape::of_values(Type::NUMERIC, &columns[side])));
        let arrays = [0, 1].map(|side| shapes[side].1.build(&columns[side]).unwrap().into());
        for expr in [
            call(
                generator.pick(&["round", "trunc"]),
                vec![quotient.clone(), digits],
            ),
            call(generator.pick(&["floor", "ceil"]), vec![quotient.clone()]),
            Expr::compare(op, quotient.clone(), bound),
        ] {
            let mut compiled = Compiler::new(
                &mut host,
                &shapes,
                1.0,
                RunEnvironment::new(FormatSettings::default()),
            )
            .compile(&expr)
            .unwrap();
            let results = compiled
                .kernel
                .evaluate(&Chunk::new(arrays.to_vec(), ROWS))
                .unwrap();
            for (row, actual) in compiled
                .shape
                .read(&results.flat().unwrap())
                .unwrap()
                .iter()
                .enumerate()
            {
                let mut values = vec![columns[0][row].clone(), columns[1][row].clone()];
                let expected = host.eval(&expr, &mut values).unwrap();
                assert!(
                    actual.identical(&expected),
                    "{values:?}: {actual:?}, not {expected:?}"
                );
            }
        }
    }
}
