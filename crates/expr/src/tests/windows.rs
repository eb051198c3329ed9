//! Aggregates, and window frames against their definition.

use albireo_types::{KeyOrder, Type, Value};
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::samples::sample;
use super::{literal, parse, settings, show};
use crate::aggregate::compare_keys;
use crate::window::{self, Partition};
use crate::{
    AggregateCall, Expr, Frame, FrameBound, FrameExclusion, FrameUnits, SortKey, WindowCall,
    WindowFunction, resolve,
};

fn aggregate_call(name: &str, types: &[Type]) -> AggregateCall {
    let found = resolve::aggregate(name, types).unwrap();
    AggregateCall {
        function: found.function,
        arguments: found.arguments.into_iter().map(Expr::null).collect(),
        distinct: false,
        filter: None,
        order_by: Vec::new(),
        ty: found.result,
    }
}

fn run(call: &AggregateCall, rows: impl Iterator<Item = Vec<Value>>) -> String {
    let (mut accumulator, settings) = (call.accumulator(), settings());
    let updated = rows
        .into_iter()
        .try_for_each(|row| accumulator.update(&row, &settings));
    show(
        updated.and_then(|()| accumulator.finish(&settings)),
        call.ty,
    )
}

#[test]
fn aggregates_give_postgresql_results() {
    for (name, distinct, ty, values, expected) in [
        (
            "sum",
            false,
            Type::INT8,
            "9223372036854775807 1 NULL",
            "9223372036854775808",
        ),
        ("sum", false, Type::INT4, "NULL", "NULL"),
        ("sum", false, Type::NUMERIC, "Infinity -Infinity", "NaN"),
        ("sum", false, Type::FLOAT8, "1e308 1e308", "22003"),
        ("sum", true, Type::INT4, "2 2 3", "5"),
        ("avg", false, Type::INT4, "1 2 2", "1.6666666666666667"),
        (
            "avg",
            false,
            Type::INTERVAL,
            "1mon 1day",
            "15 days 12:00:00",
        ),
        ("var_samp", false, Type::INT4, "1 2 4", "2.3333333333333333"),
        ("var_samp", false, Type::FLOAT8, "1", "NULL"),
        ("stddev_pop", false, Type::FLOAT8, "1 3", "1"),
        ("max", false, Type::FLOAT8, "NaN Infinity", "NaN"),
        ("count", true, Type::NUMERIC, "1.0 1.00 NULL NaN NaN", "2"),
        ("array_agg", true, Type::INT4, "3 NULL 1 3", "{1,3,NULL}"),
        (
            "array_agg",
            false,
            Type::INT4.array_of(),
            "{1} {2}",
            "{{1},{2}}",
        ),
        (
            "array_agg",
            false,
            Type::INT4.array_of(),
            "{1} {2,3}",
            "2202E",
        ),
        ("bool_and", false, Type::BOOL, "t NULL t", "t"),
    ] {
        let call = AggregateCall {
            distinct,
            ..aggregate_call(name, &[ty])
        };
        let rows = values.split(' ').map(|value| vec![parse(value, ty)]);
        assert_eq!(run(&call, rows), expected, "{name} of {values}");
    }
}

#[test]
fn ordered_set_aggregates_see_sorted_input() {
    for (name, expected) in [("percentile_cont", "17.5"), ("percentile_disc", "10")] {
        let mut call = aggregate_call(name, &[Type::FLOAT8; 2]);
        call.order_by = vec![SortKey {
            expr: Expr::null(Type::FLOAT8),
            order: KeyOrder::ASCENDING,
        }];
        let rows =
            [40.0, 10.0, 30.0, 20.0].map(|value| [0.25, value, value].map(Value::Float).into());
        assert_eq!(run(&call, rows.into_iter()), expected);
    }
}

/// The frame, found by testing each row on its own.
fn naive_frame(frame: &Frame, keys: &[Value], order: KeyOrder, current: usize) -> Vec<usize> {
    const FAR: i64 = 1000;
    let place = |row: usize| match (frame.units, keys[row].as_int()) {
        (FrameUnits::Rows, _) => row as i64,
        (FrameUnits::Groups, _) => keys[..=row].iter().dedup().count() as i64,
        (FrameUnits::Range, Some(key)) => {
            if order.descending {
                -key
            } else {
                key
            }
        }
        (FrameUnits::Range, None) => {
            if order.nulls_first {
                -FAR
            } else {
                FAR
            }
        }
    };
    let distance = |bound: &FrameBound| {
        let offset = bound
            .offset()
            .and_then(|offset| offset.as_constant()?.as_int());
        match bound {
            FrameBound::UnboundedPreceding => i64::MIN,
            FrameBound::UnboundedFollowing => i64::MAX,
            _ if frame.units == FrameUnits::Range && keys[current].is_null() => 0,
            FrameBound::Preceding(_) => -offset.unwrap(),
            _ => offset.unwrap_or(0),
        }
    };
    let reach = distance(&frame.start)..=distance(&frame.end);
    let excluded = |row: usize| match frame.exclusion {
        FrameExclusion::NoOthers => false,
        FrameExclusion::CurrentRow => row == current,
        FrameExclusion::Group => keys[row] == keys[current],
        FrameExclusion::Ties => keys[row] == keys[current] && row != current,
    };
    let in_frame = |&row: &usize| reach.contains(&(place(row) - place(current))) && !excluded(row);
    (0..keys.len()).filter(in_frame).collect()
}

fn random_frame(random: &mut StdRng) -> Frame {
    use FrameExclusion::*;
    let mut bound = |unbounded| {
        let offset = literal(&format!("{}::int8", random.random_range(0..4)));
        match random.random_range(0..4) {
            0 => unbounded,
            1 => FrameBound::Preceding(offset),
            2 => FrameBound::CurrentRow,
            _ => FrameBound::Following(offset),
        }
    };
    Frame {
        start: bound(FrameBound::UnboundedPreceding),
        end: bound(FrameBound::UnboundedFollowing),
        units: *[FrameUnits::Rows, FrameUnits::Range, FrameUnits::Groups]
            .choose(random)
            .unwrap(),
        exclusion: *[NoOthers, NoOthers, NoOthers, CurrentRow, Group, Ties]
            .choose(random)
            .unwrap(),
    }
}

#[test]
fn frames_agree_with_their_definition() {
    let functions = [
        ("count", Type::INT4),
        ("sum", Type::INT8),
        ("sum", Type::NUMERIC),
        ("var_pop", Type::NUMERIC),
        ("min", Type::NUMERIC),
        ("max", Type::TEXT),
        ("bool_or", Type::BOOL),
        ("array_agg", Type::INT4),
        ("first_value", Type::INT4),
        ("last_value", Type::INT4),
    ];
    let (mut random, settings) = (StdRng::seed_from_u64(7), settings());
    for _ in 0..3000 {
        let rows = random.random_range(0..12);
        let order = KeyOrder {
            descending: random.random(),
            nulls_first: random.random(),
        };
        let keys =
            (0..rows).map(|_| Value::from(Some(random.random_range(0..8i64)).filter(|&k| k > 0)));
        let keys = keys
            .sorted_by(|left, right| compare_keys(left, right, order))
            .collect_vec();
        let &(name, ty) = functions.choose(&mut random).unwrap();
        let values = (0..rows).map(|_| sample(ty, &mut random)).collect_vec();
        let filter = (0..rows)
            .map(|_| Value::Bool(random.random_bool(0.8)))
            .collect_vec();
        let found = resolve::window(name, &[ty]).unwrap();
        let call = WindowCall {
            function: found.function,
            arguments: vec![Expr::null(ty)],
            filter: None,
            frame: random_frame(&mut random),
            ty: found.result,
        };
        let offset = |bound: &FrameBound| bound.offset().and_then(Expr::as_constant).cloned();
        let partition = Partition {
            rows,
            order_by: &[SortKey {
                expr: Expr::null(Type::INT8),
                order,
            }],
            order_keys: &[&keys],
            arguments: &[&values],
            filter: Some(&filter),
            start_offset: &offset(&call.frame.start).unwrap_or_default(),
            end_offset: &offset(&call.frame.end).unwrap_or_default(),
        };
        let expected = (0..rows).map(|current| {
            let frame = naive_frame(&call.frame, &keys, order, current);
            let at = |row: Option<&usize>| {
                show(Ok(row.map_or(Value::Null, |&row| values[row].clone())), ty)
            };
            match call.function {
                WindowFunction::FirstValue => at(frame.first()),
                WindowFunction::LastValue => at(frame.last()),
                _ => {
                    let kept = frame
                        .into_iter()
                        .filter(|&row| filter[row] == Value::Bool(true));
                    run(
                        &aggregate_call(name, &[ty]),
                        kept.map(|row| vec![values[row].clone()]),
                    )
                }
            }
        });
        let actual = window::evaluate(&call, &partition, &settings).unwrap();
        let actual = actual.into_iter().map(|value| show(Ok(value), call.ty));
        assert_eq!(
            actual.collect_vec(),
            expected.collect_vec(),
            "{call:?} {order:?} {keys:?} {values:?}"
        );
    }
}

#[test]
fn ranks_and_neighbours() {
    let keys = [5, 5, 7, 9, 9].map(Value::Int);
    for (name, constant, expected) in [
        ("rank", None, "1 1 3 4 4"),
        ("dense_rank", None, "1 1 2 3 3"),
        ("percent_rank", None, "0 0 0.5 0.75 0.75"),
        ("cume_dist", None, "0.4 0.4 0.6 1 1"),
        ("ntile", Some(3), "1 1 2 2 3"),
        ("ntile", Some(i32::MAX), "1 2 3 4 5"),
        ("lag", Some(2), "NULL NULL 5 5 7"),
        ("lead", Some(-1), "NULL 5 5 7 9"),
        ("nth_value", Some(3), "NULL NULL 7 7 7"),
    ] {
        let constants = vec![Value::from(constant); keys.len()];
        let arguments: &[&[Value]] = match (name, constant) {
            (_, None) => &[],
            ("ntile", _) => &[&constants],
            _ => &[&keys, &constants],
        };
        let found = resolve::window(name, &vec![Type::INT4; arguments.len()]).unwrap();
        let call = WindowCall {
            function: found.function,
            arguments: found.arguments.into_iter().map(Expr::null).collect(),
            filter: None,
            frame: Frame::default(),
            ty: found.result,
        };
        let partition = Partition {
            rows: keys.len(),
            order_by: &[SortKey {
                expr: Expr::null(Type::INT4),
                order: KeyOrder::ASCENDING,
            }],
            order_keys: &[&keys],
            arguments,
            filter: None,
            start_offset: &Value::Null,
            end_offset: &Value::Null,
        };
        let values = window::evaluate(&call, &partition, &settings()).unwrap();
        assert_eq!(
            values
                .into_iter()
                .map(|value| show(Ok(value), call.ty))
                .join(" "),
            expected,
            "{name}"
        );
    }
}
