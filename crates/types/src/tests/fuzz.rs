//! Damaged input gets an error or a value that works, and never a panic.

use rand::RngExt;

use super::generate::{Generator, types};
use crate::*;

const FRAGMENTS: &str = "0|1|9|24|60|2147483647|99999999999999999999|-|+|.|:|/| |_|e|é|T|P|Y|M|Z|j|\
    bc|pm|jan|ago|days|now|infinity|est5edt|{|}|[|]|=|,|\"|\\|0x|e-9999";

fn damage(
    generator: &mut Generator,
    bytes: &mut Vec<u8>,
    insert: impl Fn(&mut Generator) -> Vec<u8>,
) {
    for _ in 0..generator.0.random_range(1..4) {
        let start = generator.0.random_range(0..=bytes.len());
        let end = bytes
            .len()
            .min(start + generator.pick(&[0, 0, 1, 1, 4, 100]));
        let inserted = if generator.one_in(4) {
            Vec::new()
        } else {
            insert(generator)
        };
        bytes.splice(start..end, inserted);
    }
}

fn random_byte(generator: &mut Generator) -> Vec<u8> {
    vec![generator.integer() as u8]
}

fn use_value(value: &Value, sql_type: Type, settings: &FormatSettings) {
    let mut bytes = Vec::new();
    row::encode_value(value, &mut bytes);
    assert!(row::decode_value(&bytes).unwrap().identical(value));
    key::encode(value, KeyOrder::DESCENDING, &mut bytes);
    binary::write(value, sql_type, &mut bytes).unwrap();
    text::write(value, sql_type, settings, &mut bytes);
}

#[track_caller]
fn check(result: Result<Value>, sql_type: Type, settings: &FormatSettings) {
    match result {
        Ok(value) => use_value(&value, sql_type, settings),
        Err(error) => assert_ne!(error.state, SqlState::INTERNAL_ERROR, "{error}"),
    }
}

#[test]
fn text_parsers_survive() {
    let mut generator = Generator::new(3);
    let fragments: Vec<_> = FRAGMENTS.split('|').collect();
    let settings = FormatSettings {
        zone: TimeZone::parse("Pacific/Apia").unwrap(),
        ..FormatSettings::default()
    };
    for sql_type in types() {
        let intricate = !sql_type.array && sql_type.kind >= Kind::Date;
        for _ in 0..if intricate { 20_000 } else { 500 } {
            let mut bytes = Vec::new();
            text::write(
                &generator.nullable(sql_type),
                sql_type,
                &settings,
                &mut bytes,
            );
            damage(&mut generator, &mut bytes, |generator| {
                generator.pick(&fragments).into()
            });
            let parsed = text::utf8(&bytes).and_then(|text| text::parse(text, sql_type, &settings));
            check(parsed, sql_type, &settings);
        }
    }
}

#[test]
fn binary_parsers_survive() {
    let mut generator = Generator::new(4);
    for sql_type in types() {
        for _ in 0..500 {
            let mut bytes = Vec::new();
            binary::write(&generator.value(sql_type), sql_type, &mut bytes).unwrap();
            damage(&mut generator, &mut bytes, random_byte);
            check(
                binary::parse(&bytes, sql_type),
                sql_type,
                &FormatSettings::default(),
            );
        }
    }
}

#[test]
fn damaged_rows_are_reported_as_such() {
    let mut generator = Generator::new(5);
    for sql_type in types() {
        for _ in 0..300 {
            let mut bytes = Vec::new();
            row::encode(
                &[generator.value(sql_type), generator.value(sql_type)],
                &mut bytes,
            );
            assert!(row::decode(&bytes[..bytes.len() - 1]).is_err());
            damage(&mut generator, &mut bytes, random_byte);
            if let Err(error) = row::decode(&bytes) {
                assert_eq!(error.state, SqlState::DATA_CORRUPTED);
            }
        }
    }
}

#[test]
fn huge_input_is_refused_before_it_is_converted() {
    let settings = FormatSettings::default();
    let state = |text: &str, sql_type| text::parse(text, sql_type, &settings).unwrap_err().state;
    let digits = "7".repeat(2_000_000);
    for text in [
        digits.clone(),
        format!("0.{digits}"),
        format!("0x{digits}"),
        format!("1e{digits}"),
    ] {
        assert_eq!(
            state(&text, Type::NUMERIC),
            SqlState::NUMERIC_VALUE_OUT_OF_RANGE
        );
    }
    assert_eq!(
        state(&digits, Type::DATE),
        SqlState::INVALID_DATETIME_FORMAT
    );
    let braces = "{".repeat(1_000_000);
    assert_eq!(
        state(&braces, Type::INT4.array_of()),
        SqlState::PROGRAM_LIMIT_EXCEEDED
    );
}

#[test]
fn invalid_utf8_names_its_bytes() {
    let message = |bytes| text::utf8(bytes).unwrap_err().message.clone();
    assert!(message(b"a\xc3(b").ends_with("\"UTF8\": 0xc3 0x28"));
    assert!(message(b"a\0\xff").ends_with("\"UTF8\": 0x00"));
}
