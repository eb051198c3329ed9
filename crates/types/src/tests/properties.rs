//! What must hold for every value.

use std::hash::{BuildHasher, RandomState};

use arrow::array::ArrayRef;
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::generate::{Generator, types};
use crate::column::{Builder, DoesNotFit, Layout};
use crate::*;

fn for_samples(count: usize, check: impl Fn(Type, &[Value])) {
    let mut generator = Generator::new(1);
    for sql_type in types() {
        let values: Vec<_> = (0..count).map(|_| generator.nullable(sql_type)).collect();
        check(sql_type, &values);
    }
}

#[track_caller]
fn assert_identical(found: &Value, expected: &Value) {
    assert!(found.identical(expected), "{found:?} is not {expected:?}");
}

#[track_caller]
fn assert_holds(array: &ArrayRef, sql_type: Type, values: &[Value]) {
    let reader = column::Reader::new(array, sql_type).unwrap();
    assert_eq!(reader.len(), values.len());
    for (row, value) in values.iter().enumerate() {
        assert_identical(&reader.value(row).unwrap(), value);
        assert_eq!(reader.is_null(row), value.is_null());
    }
}

#[test]
fn text_and_binary_forms_read_back() {
    let settings = FormatSettings {
        zone: TimeZone::parse("America/St_Johns").unwrap(),
        ..FormatSettings::default()
    };
    for_samples(300, |sql_type, values| {
        for value in values.iter().filter(|value| !value.is_null()) {
            let text = text::to_string(value, sql_type, &settings);
            assert_identical(&text::parse(&text, sql_type, &settings).unwrap(), value);
            let mut bytes = Vec::new();
            binary::write(value, sql_type, &mut bytes).unwrap();
            assert_identical(&binary::parse(&bytes, sql_type).unwrap(), value);
        }
    });
}

#[test]
fn rows_read_back_and_skip() {
    for_samples(200, |sql_type, values| {
        let mut values = values.to_vec();
        values.push(Value::record(
            values[..3].iter().map(|value| (value.clone(), sql_type)),
        ));
        let mut bytes = Vec::new();
        row::encode(&values, &mut bytes);
        let mut reader = row::Reader::new(&bytes).unwrap();
        assert_eq!(reader.width(), values.len());
        for value in &values {
            assert_identical(&reader.clone().next().unwrap(), value);
            let encoded = reader.next_encoded().unwrap();
            assert_identical(&row::decode_value(encoded).unwrap(), value);
        }
        assert!(reader.next().unwrap().is_null());
    });
}

#[test]
fn keys_and_hashes_agree_with_the_order_of_values() {
    let hasher = RandomState::new();
    for_samples(50, |_, values| {
        for (descending, nulls_first) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let order = KeyOrder {
                descending,
                nulls_first,
            };
            let encode = |value| {
                let mut key = Vec::new();
                key::encode(value, order, &mut key);
                (value, key, hasher.hash_one(value))
            };
            let keyed: Vec<_> = values.iter().map(encode).collect();
            for (a, a_key, a_hash) in &keyed {
                for (b, b_key, b_hash) in &keyed {
                    let reversed = if a.is_null() || b.is_null() {
                        nulls_first
                    } else {
                        descending
                    };
                    let expected = if reversed { b.cmp(a) } else { a.cmp(b) };
                    assert_eq!(a_key.cmp(b_key), expected, "{a:?} and {b:?}, {order:?}");
                    assert_eq!(a_key.starts_with(b_key), a == b, "{a:?} and {b:?}");
                    assert!(a != b || a_hash == b_hash, "{a:?} and {b:?}");
                }
            }
        }
    });
}

#[test]
fn columns_read_back_in_every_layout() {
    for_samples(100, |sql_type, values| {
        assert_holds(&column::build(sql_type, values), sql_type, values);
        let mut row = Vec::new();
        row::encode(values, &mut row);
        for layout in [Layout::of(sql_type), Layout::Encoded] {
            let mut reader = row::Reader::new(&row).unwrap();
            let mut builder = Builder::new(sql_type, layout);
            let mut kept = Vec::new();
            for value in values {
                match builder.push_ref(reader.next_ref().unwrap()) {
                    Ok(()) => kept.push(value.clone()),
                    Err(DoesNotFit) => assert!(value.as_numeric().is_some_and(Numeric::is_nan)),
                }
            }
            let array = builder.finish();
            assert_eq!(array.data_type(), &layout.data_type());
            assert_holds(&array, sql_type, &kept);
            assert_holds(&array.slice(5, 10), sql_type, &kept[5..15]);
        }
    });
}

#[test]
fn narrow_integers_and_dictionaries_read_back() {
    let dates = [Date(-3).into(), Value::Null, Date(100).into()];
    let narrow = cast(&column::build(Type::DATE, &dates), &DataType::Int8).unwrap();
    assert_holds(&narrow, Type::DATE, &dates);

    let code = Type::BPCHAR.with_modifiers(&[3]).unwrap();
    let codes = ["é  ", "abc", "é  "].map(|code| Value::Bpchar(code.into()));
    let dictionary = DataType::Dictionary(DataType::UInt8.into(), DataType::Utf8.into());
    assert_holds(
        &cast(&column::build(code, &codes), &dictionary).unwrap(),
        code,
        &codes,
    );
}

#[test]
fn a_layout_refuses_what_it_would_change() {
    let refuses = |sql_type, layout, text| {
        let value = text::parse(text, sql_type, &FormatSettings::default()).unwrap();
        Builder::new(sql_type, layout).push(&value).is_err()
    };
    assert!(refuses(
        Type::NUMERIC,
        Layout::Decimal64 { scale: 2 },
        "1.5"
    ));
    assert!(refuses(
        Type::NUMERIC,
        Layout::Decimal128 { scale: 2 },
        "1.500"
    ));
    assert!(refuses(
        Type::NUMERIC,
        Layout::Decimal64 { scale: 0 },
        "1e18"
    ));
    assert!(refuses(
        Type::NUMERIC,
        Layout::Decimal128 { scale: 0 },
        "1e38"
    ));
    assert!(refuses(Type::INT4, Layout::Int16, "32768"));
    assert!(refuses(Type::FLOAT8, Layout::Float32, "0.1"));
}

#[test]
fn numeric_division_and_remainder_give_back_the_dividend() {
    let mut generator = Generator::new(2);
    for _ in 0..3000 {
        let (a, b) = (generator.numeric(), generator.numeric());
        if a.is_finite() && b.is_finite() && !b.is_zero() {
            let product = a.div_trunc(&b).unwrap().checked_mul(&b).unwrap();
            assert_eq!(a.checked_sub(&product).unwrap(), a.checked_rem(&b).unwrap());
        }
    }
}

#[test]
fn the_calendar_agrees_with_jiff() {
    let epoch = jiff::civil::date(2000, 1, 1);
    for days in (-2_400_000..2_900_000).step_by(97).chain(-800..800) {
        let expected = epoch.checked_add(jiff::Span::new().days(days)).unwrap();
        let civil = (
            expected.year().into(),
            expected.month() as u32,
            expected.day() as u32,
        );
        let week = expected.iso_week_date();
        let (year, number) = (week.year().into(), week.week() as u32);
        let weekday = week.weekday().to_monday_one_offset() as u32;
        let date = Date(days);
        assert_eq!(date.civil(), civil);
        assert_eq!(Date::from_civil(civil.0, civil.1, civil.2), Some(date));
        assert_eq!(date.day_of_year(), expected.day_of_year() as u32);
        assert_eq!(
            (date.iso_week(), date.weekday()),
            ((year, number), weekday % 7)
        );
        assert_eq!(Date::from_iso_week(year, number, weekday), Some(date));
    }
}

/// Data written by earlier releases must stay readable and in order.
#[test]
fn stored_encodings_never_change() {
    let cases = [
        (Type::BOOL, "t", "8101", "02"),
        (Type::INT8, "-300", "7dfed4", "125702"),
        (
            Type::FLOAT8,
            "1.5",
            "01bff8000000000000",
            "03000000000000f83f",
        ),
        (Type::NUMERIC, "12.50", "0481020d3300", "22c40902"),
        (
            Type::NUMERIC,
            "1e19",
            "0481140b00",
            "0d0b00000000e8890423c78a00",
        ),
        (Type::NUMERIC, "NaN", "06", "07"),
        (Type::TEXT, "ab", "0161620001", "826162"),
        (Type::BPCHAR, "a  ", "01610001", "0a016102"),
        (Type::BYTEA, "\\x0001", "0100ff010001", "0c020001"),
        (Type::DATE, "2000-01-03", "8102", "0402000000"),
        (
            Type::TIMESTAMP,
            "2000-01-01 00:00:01",
            "830f4240",
            "0540420f0000000000",
        ),
        (
            Type::INTERVAL,
            "1 day",
            "81141dd76000",
            "0600000000010000000000000000000000",
        ),
        (
            Type::INT4.array_of(),
            "{1,NULL}",
            "018101ff00810181028101",
            "0e0d01010000000200000002110200",
        ),
    ];
    for (sql_type, text, expected_key, expected_row) in cases {
        let value = text::parse(text, sql_type, &FormatSettings::default()).unwrap();
        let (mut key, mut row) = (Vec::new(), Vec::new());
        key::encode(&value, KeyOrder::ASCENDING, &mut key);
        row::encode_value(&value, &mut row);
        assert_eq!(hex::encode(key), expected_key, "{text}");
        assert_eq!(hex::encode(row), expected_row, "{text}");
    }
}

#[test]
fn prefix_end_skips_bytes_that_cannot_grow() {
    assert_eq!(key::prefix_end(&[1, 2, 0xff]), Some(vec![1, 3]));
    assert_eq!(key::prefix_end(&[0xff, 0xff]), None);
}
