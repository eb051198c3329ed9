//! Seeded checks that hold for every function and cast.

use std::sync::Arc;

use albireo_types::{Kind, Result, Type, Value, column};
use arrow::array::{ArrayRef, DictionaryArray, UInt16Array};
use itertools::{Itertools, iproduct};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::samples::{is_costly, sample, sample_types};
use super::{bind, evaluate, settings};
use crate::registry::REGISTRY;
use crate::vector::{self, Datum};
use crate::{Expr, Function, Volatility, cast};

const ROWS: usize = 4;

/// A column's values, and the same as a flat array or a dictionary that has an entry no row uses.
fn sample_column(ty: Type, random: &mut StdRng) -> (Vec<Value>, ArrayRef) {
    let entries = (0..ROWS).map(|_| sample(ty, random)).collect_vec();
    let array = column::build(ty, &entries);
    if random.random_bool(0.6) {
        return (entries, array);
    }
    let key = |_| Some(random.random_range(1..ROWS)).filter(|&key| !entries[key].is_null());
    let keys = (0..ROWS).map(key).collect_vec();
    let values = keys
        .iter()
        .map(|key| key.map_or(Value::Null, |key| entries[key].clone()));
    let codes: UInt16Array = keys.iter().map(|key| key.map(|key| key as u16)).collect();
    (
        values.collect(),
        Arc::new(DictionaryArray::new(codes, array)),
    )
}

#[track_caller]
fn assert_same(by_row: Result<Vec<Value>>, by_column: Result<ArrayRef>, ty: Type, case: &str) {
    match (by_row, by_column) {
        (Ok(expected), Ok(array)) => {
            let reader = column::Reader::new(&array, ty).unwrap();
            let actual = (0..reader.len()).map(|row| reader.value(row).unwrap());
            let (actual, expected) = (Value::array(actual.collect()), Value::array(expected));
            assert!(
                actual.identical(&expected),
                "{case}: {actual:?} is not {expected:?}"
            );
        }
        (Err(expected), Err(actual)) => assert_eq!(actual.state, expected.state, "{case}"),
        (expected, actual) => panic!("{case}: {actual:?} is not {expected:?}"),
    }
}

fn plain_functions() -> Vec<&'static Function> {
    let functions = REGISTRY.functions.values().flatten();
    functions
        .filter(|function| !function.needs_session && function.volatility != Volatility::Volatile)
        .sorted_by_key(|function| function.name)
        .collect()
}

#[test]
fn the_arrow_loop_agrees_with_the_row_adapter() {
    let (mut random, settings) = (StdRng::seed_from_u64(1), settings());
    for (function, _) in iproduct!(plain_functions(), 0..12) {
        let (types, result) = sample_types(&function.signature, &mut random);
        let argument = |&ty: &Type| match sample_column(ty, &mut random) {
            (values, _) if random.random_bool(0.3) => (
                vec![values[0].clone(); ROWS],
                Datum::Scalar(values[0].clone()),
            ),
            (values, array) => (values, Datum::Array(array)),
        };
        let (columns, data): (Vec<_>, Vec<_>) = types.iter().map(argument).unzip();
        if columns
            .iter()
            .any(|column| is_costly(function.name, column))
        {
            continue;
        }
        let by_row = (0..ROWS).map(|row| {
            let values = columns.iter().map(|column| &column[row]).collect_vec();
            function.call(&values, &types, result, &settings)
        });
        let by_column = vector::call(function, &data, &types, result, ROWS, &settings);
        assert_same(
            by_row.collect(),
            by_column,
            result,
            &format!("{function:?} of {columns:?}"),
        );
    }
}

#[test]
fn functions_keep_what_they_declare() {
    let (mut random, settings) = (StdRng::seed_from_u64(2), settings());
    for (function, _) in iproduct!(plain_functions(), 0..40) {
        let (types, result) = sample_types(&function.signature, &mut random);
        let values = types
            .iter()
            .map(|&ty| sample(ty, &mut random))
            .collect_vec();
        if is_costly(function.name, &values) {
            continue;
        }
        let arguments = std::iter::zip(&values, types).map(|(v, ty)| Expr::constant(v.clone(), ty));
        let call = Expr::Call(function, arguments.collect(), result);
        let outcome = call.eval_constant(&settings, &[]);
        assert!(outcome.is_ok() || call.can_fail(), "{call:?}");
        if function.strict && values.iter().any(Value::is_null) {
            assert!(outcome.is_ok_and(|value| value.is_null()), "{call:?}");
        }
    }
}

#[test]
fn casts_agree_between_rows_and_arrays_and_keep_what_they_declare() {
    let (mut random, settings) = (StdRng::seed_from_u64(3), settings());
    let modified = [(Type::BPCHAR, 20), (Type::VARCHAR, 40), (Type::NUMERIC, 30)];
    let modified = modified.map(|(ty, size)| ty.with_modifiers(&[size]).unwrap());
    let types = Type::all()
        .filter(|ty| ty.kind != Kind::Unknown)
        .chain(modified)
        .collect_vec();
    for (&from, &to, _) in iproduct!(&types, &types, 0..4) {
        if cast::context(from, to).is_none() || cast::needs_session(from, to) {
            continue;
        }
        let (values, array) = sample_column(from, &mut random);
        let case = format!("{values:?} from {from} to {to}");
        let apply = |value: &Value| cast::apply(value.clone(), from, to, true, &settings);
        let by_row: Result<Vec<_>> = values.iter().map(apply).collect();
        assert!(by_row.is_ok() || cast::can_fail(from, to), "{case}");
        if cast::keeps_value(from, to) {
            assert_eq!(by_row.as_ref().ok(), Some(&values), "{case}");
        }
        assert_same(
            by_row,
            vector::cast(&array, from, to, true, &settings),
            to,
            &case,
        );
    }
}

fn random_text(pieces: &[&str], most: usize, random: &mut StdRng) -> String {
    let length = random.random_range(0..=most);
    (0..length)
        .map(|_| *pieces.choose(random).unwrap())
        .collect()
}

fn call_on_texts(name: &str, texts: &[&str]) -> String {
    let constant = |text: &&str| Expr::constant(Value::text(*text), Type::TEXT);
    evaluate(bind(name, texts.iter().map(constant).collect()))
}

#[test]
fn like_agrees_with_backtracking() {
    fn matches(text: &[char], pattern: &[char]) -> bool {
        match (text, pattern) {
            (_, ['%', rest @ ..]) => {
                (0..=text.len()).any(|skipped| matches(&text[skipped..], rest))
            }
            ([_, text @ ..], ['_', rest @ ..]) => matches(text, rest),
            ([first, text @ ..], ['\\', wanted, rest @ ..] | [wanted, rest @ ..]) => {
                first == wanted && matches(text, rest)
            }
            _ => text.is_empty() && pattern.is_empty(),
        }
    }
    let mut random = StdRng::seed_from_u64(4);
    for _ in 0..5000 {
        let text = random_text(&["a", "a", "b", "é", "%"], 7, &mut random);
        let pattern = random_text(&["a", "a", "b", "é", "%", "%", "_", "\\%"], 5, &mut random);
        let expected = matches(&text.chars().collect_vec(), &pattern.chars().collect_vec());
        let actual = call_on_texts("~~", &[&text, &pattern]) == "t";
        assert_eq!(actual, expected, "{text:?} LIKE {pattern:?}");
    }
}

#[test]
fn malformed_patterns_and_templates_never_cause_an_internal_error() {
    let regex = "a é ( ) [ ] ^ $ * + ? { } 1 , \\ | . - : [:alpha:] (? = \\x \\m % _ \"";
    let date = "YYYY YY IYYY IW DDD J CC MM Mon DD HH AM MS FF2 TZ OF FM FX th RM Y,YYY \" \\ - é";
    let number = "9 0 . , S MI PR SG FM V TH RN EEEE L \" é";
    let input = "2024 1 0 -5 2147483647 99999999999 - + : . , Jan PM é";
    let format = "% s I L 1 $ * - 0 9 é";
    let mut random = StdRng::seed_from_u64(5);
    let mut text = |pieces: &str| random_text(&pieces.split(' ').collect_vec(), 6, &mut random);
    for _ in 0..1000 {
        let shown = |value: &str, template: String| {
            let template = Expr::constant(template.into(), Type::TEXT);
            evaluate(bind("to_char", vec![super::literal(value), template]))
        };
        let outcomes = [
            call_on_texts(
                "regexp_replace",
                &["aé1 a", &text(regex), &text(regex), "g"],
            ),
            call_on_texts("substring", &["aé1 a", &text(regex), "\\"]),
            call_on_texts("to_timestamp", &[&text(input), &text(date)]),
            call_on_texts("to_number", &[&text(input), &text(number)]),
            call_on_texts("format", &[&text(format), "3", "é"]),
            shown("0044-03-15 12:00 BC::timestamptz", text(date)),
            shown("-178000000 years -5 days -30:00::interval", text(date)),
            shown("-12.345::numeric", text(number)),
            shown("1e300::float8", text(number)),
        ];
        assert!(!outcomes.contains(&"XX000".to_owned()), "{outcomes:?}");
    }
}
