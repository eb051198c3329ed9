//! Results of single calls. Arguments are separated by `;`, and the session is in New York.

use albireo_types::Type;
use itertools::Itertools;

use super::{bind, coerce, evaluate, literal, settings, show, ty};
use crate::{Expr, like_prefix, resolve};

fn literals(arguments: &str) -> Vec<Expr> {
    arguments.split(';').map(literal).collect()
}

#[track_caller]
fn check(cases: &[(&str, &str, &str)]) {
    for (name, arguments, expected) in cases {
        assert_eq!(
            evaluate(bind(name, literals(arguments))),
            *expected,
            "{name}({arguments})"
        );
    }
}

#[test]
fn numbers() {
    check(&[
        ("+", "2147483647;1", "22003"),
        ("/", "-2147483648;-1", "22003"),
        ("%", "-2147483648;-1", "0"),
        ("/", "1::float8;0", "22012"),
        ("*", "1e-300::float8;1e-300", "22003"),
        ("round", "2.5::float8", "2"),
        ("round", "2.5::numeric", "3"),
        ("sqrt", "-1", "2201F"),
        ("ln", "0", "2201E"),
        ("asinh", "1e308::float8", "709.889355822726"),
        ("lcm", "4;-6", "12"),
        (
            "width_bucket",
            "5.35::numeric;0.024::numeric;10.06::numeric;5",
            "3",
        ),
        ("greatest", "1;NULL;3", "3"),
    ]);
}

#[test]
fn strings() {
    check(&[
        ("substr", "héllo;0;3", "hé"),
        ("substr", "abc;2;-1", "22011"),
        ("right", "héllo;-1", "éllo"),
        ("upper", "héllo", "HéLLO"),
        ("length", "ab  ::bpchar", "2"),
        ("split_part", "a,b,c;,;-1", "c"),
        ("lpad", "hi;5;xy", "xyxhi"),
        ("concat", "a;NULL;t::bool;1", "at1"),
        ("||", "a;t::bool", "atrue"),
        ("format", "%2$s %1$-4I|%L;A;it's", "it's \"A\" |'it''s'"),
        ("~~", "ab  ::bpchar;ab", "f"),
        ("~~", "ab;a\\", "22025"),
        ("~~*", "ABC;a_c", "t"),
        ("set_bit", "\\x0000::bytea;9;1", "\\x0002"),
        ("get_bit", "\\x02::bytea;1", "1"),
        ("encode", "\\xdeadbeef::bytea;base64", "3q2+7w=="),
    ]);
    assert_eq!(like_prefix("a\\%b_c"), ("a%b".to_owned(), false));
}

#[test]
fn results_above_a_gigabyte_are_refused() {
    check(&[
        ("repeat", "ab;1000000000", "54000"),
        ("lpad", "a;2000000000", "54000"),
        ("format", "%2000000000s;a", "54000"),
        ("array_fill", "1;{100000,1000}", "54000"),
    ]);
}

#[test]
fn regular_expressions() {
    check(&[
        ("~", "a\nb;^a.b$", "t"),
        ("~", "é;\\w", "f"),
        ("~", "a;(", "2201B"),
        ("~", "abab;^(ab)\\1$", "t"),
        ("substring", "foobar;o(.)b", "o"),
        ("substring", "foobar;%#\"o_b#\"%;#", "oob"),
        ("regexp_replace", "a b;(\\w)\\M;<\\1>;g", "<a> <b>"),
        ("regexp_replace", "abc;b*;-;g", "-a--c-"),
        ("substring", "ab;#\"ab;#", "ab"),
        ("substring", "xabcd;a|abc|ab", "abc"),
        ("regexp_match", "ab;(a)(x)?", "{a,NULL}"),
        ("regexp_split_to_array", "a b  c;\\s*", "{a,b,c}"),
    ]);
}

#[test]
fn dates_and_times() {
    check(&[
        (
            "+",
            "2024-03-09 12:00::timestamptz;1 day::interval",
            "2024-03-10 12:00:00-04",
        ),
        (
            "extract",
            "second;2024-01-31 23:59:59.5::timestamp",
            "59.500000",
        ),
        ("extract", "year;0044-03-15 BC::date", "-44"),
        ("extract", "hour;2024-01-01::date", "0A000"),
        ("extract", "eon;2024-01-01::date", "22023"),
        ("extract", "month;infinity::date", "NULL"),
        (
            "date_trunc",
            "hour;2024-11-03 01:30-04::timestamptz",
            "2024-11-03 01:00:00-04",
        ),
        (
            "date_trunc",
            "century;2000-06-01::timestamp",
            "1901-01-01 00:00:00",
        ),
        (
            "date_bin",
            "15 min;1999-12-31 23:59::timestamp;2001-01-01",
            "1999-12-31 23:45:00",
        ),
        (
            "timezone",
            "Asia/Kolkata;2024-01-01 00:00+00::timestamptz",
            "2024-01-01 05:30:00",
        ),
        (
            "nullif",
            "2020-01-01::date;2020-01-02::timestamp",
            "2020-01-01",
        ),
        ("nullif", "2020-01-01::date;2020-01-01::timestamptz", "NULL"),
        (
            "overlaps",
            "2020-01-01::date;1 mon::interval;2020-01-15::date;1 day::interval",
            "t",
        ),
        (
            "date_add",
            "2024-03-09 12:00::timestamptz;1 day;UTC",
            "2024-03-10 13:00:00-04",
        ),
        ("make_date", "2023;2;29", "22008"),
        ("make_interval", "1;0;1", "1 year 7 days"),
    ]);
}

#[test]
fn templates() {
    check(&[
        (
            "to_char",
            "2024-03-02 15:04::timestamptz;FMDay DDth Mon HH12:MI am TZ",
            "Saturday 02nd Mar 03:04 pm EST",
        ),
        ("to_char", "-1234.5::numeric;9,999.00PR", "<1,234.50>"),
        ("to_char", "0.5::numeric;FM99.99", ".5"),
        ("to_char", "1234;99::text", " ##"),
        ("to_date", "05 Dec 2000;DD Mon YYYY", "2000-12-05"),
        ("to_date", "2023-02-30;YYYY-MM-DD", "22008"),
        (
            "to_timestamp",
            "200012051430::text;YYYYMMDDHH24MI",
            "2000-12-05 14:30:00-05",
        ),
        ("to_number", "12,454.8-;99G999D9S", "-12454.8"),
    ]);
}

#[test]
fn arrays() {
    check(&[
        ("||", "NULL::_int4;1", "{1}"),
        ("||", "{{1,2}}::_int4;{3,4}::_int4", "{{1,2},{3,4}}"),
        ("@>", "{1,NULL}::_int4;{NULL}", "f"),
        ("array_fill", "1;{2};{5}", "[5:6]={1,1}"),
        ("width_bucket", "5;{1,4,9}::_int4", "2"),
        ("array_position", "[0:1]={7,NULL}::_int4;NULL", "1"),
        ("array_to_string", "{1,NULL,3}::_int4;-;?", "1-?-3"),
        ("string_to_array", "a,,b;,;", "{a,NULL,b}"),
    ]);
    let matrix = ty("_int4");
    for (found, bounds, expected) in [
        (resolve::subscript(matrix, 2), "2;1", "3"),
        (resolve::subscript(matrix, 1), "1", "NULL"),
        (resolve::slice(matrix, 2), "-5;9;2;2", "{{2},{4}}"),
        (resolve::slice(matrix, 1), "3;9", "{}"),
    ] {
        let (found, arguments) = (
            found.unwrap(),
            format!("{{{{1,2}},{{3,4}}}}::_int4;{bounds}"),
        );
        let call = Expr::Call(found.function, literals(&arguments), found.result);
        assert_eq!(evaluate(Ok(call)), expected, "{bounds}");
    }
}

#[test]
fn casts() {
    let short = Type::VARCHAR.with_modifiers(&[2]).unwrap();
    for (value, to, explicit, expected) in [
        ("2.5::float8", Type::INT4, true, "2"),
        ("2.5::numeric", Type::INT4, true, "3"),
        ("NaN::float8", Type::INT8, true, "22003"),
        ("1e39::float8", Type::FLOAT4, true, "22003"),
        ("abc::text", short, true, "ab"),
        ("abc::text", short, false, "22001"),
        (
            "2024-03-10 02:30::timestamp",
            Type::TIMESTAMPTZ,
            true,
            "2024-03-10 03:30:00-04",
        ),
        (
            "character varying(3)[]::text",
            Type::REGTYPE,
            true,
            "character varying[]",
        ),
        ("{1.5,NULL}::_numeric", ty("_int2"), true, "{2,NULL}"),
    ] {
        assert_eq!(
            evaluate(Ok(literal(value).cast(to, explicit))),
            expected,
            "{value} to {to}"
        );
    }
}

#[test]
fn sets() {
    for (name, arguments, expected) in [
        ("generate_series", "5;1;-2", "5|3|1"),
        (
            "generate_series",
            "9223372036854775806::int8;9223372036854775807::int8;5",
            "9223372036854775806",
        ),
        ("generate_series", "1::numeric;2::numeric;0.5", "1|1.5|2.0"),
        ("generate_series", "1;2;0", "22023"),
        ("generate_series", "1;NULL", ""),
        ("unnest", "{{1},{NULL}}::_int4", "1|NULL"),
        ("regexp_matches", "a1b2;[a-z](\\d);g", "{1}|{2}"),
    ] {
        let literals = literals(arguments);
        let found = resolve::set_function(None, name, &literals.iter().map(Expr::ty).collect_vec())
            .unwrap();
        let values = coerce(literals, &found.arguments).into_iter();
        let values = values
            .map(|value| value.eval_constant(&settings(), &[]).unwrap())
            .collect_vec();
        let actual = match found.function.start(&values, &settings()) {
            Ok(rows) => rows.map(|row| show(row, found.result)).join("|"),
            Err(error) => error.state.to_string(),
        };
        assert_eq!(actual, expected, "{name}({arguments})");
    }
}
