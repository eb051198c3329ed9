//! Compares with PostgreSQL 18's answers in `recorded.tsv`, whose first lines explain it.

use crate::*;

/// Reads `numeric(5,2)[]`, with catalog names.
fn parse_type(text: &str) -> Type {
    if let Some(element) = text.strip_suffix("[]") {
        return parse_type(element).array_of();
    }
    let mut parts = text.split(['(', ',', ')']).filter(|part| !part.is_empty());
    let base = Type::from_name(parts.next().unwrap()).unwrap();
    let modifiers: Vec<i64> = parts.map(|part| part.parse().unwrap()).collect();
    base.with_modifiers(&modifiers).unwrap()
}

fn numeric_answer(operation: &str, a: &Numeric, b: &Numeric) -> Result<Numeric> {
    match operation {
        "+" => a.checked_add(b),
        "-" => a.checked_sub(b),
        "*" => a.checked_mul(b),
        "/" => a.checked_div(b),
        "%" => a.checked_rem(b),
        "^" => a.pow(b),
        "div" => a.div_trunc(b),
        "gcd" => a.gcd(b),
        "lcm" => a.lcm(b),
        "log" => b.log(a),
        "round" => a.round(b.to_i64()? as i32),
        "trunc" => a.trunc(b.to_i64()? as i32),
        "ceil" => a.ceil(),
        "floor" => a.floor(),
        "sqrt" => a.sqrt(),
        "ln" => a.ln(),
        "exp" => a.exp(),
        "trim_scale" => Ok(a.trim_scale()),
        "int4" => a.to_integer(Type::INT4).map(Numeric::from),
        _ => panic!("unknown operation {operation}"),
    }
}

fn answer(operation: &str, operands: &[Value], zone: &TimeZone) -> Result<Value> {
    use Value::{Float, Interval as Span, Numeric as Number, Timestamp as Time};
    Ok(match (operation, operands) {
        ("float8", [Number(a)]) => a.to_f64()?.into(),
        ("numeric", [Float(a)]) => Numeric::from_f64(*a).into(),
        (_, [Number(a)]) => numeric_answer(operation, a, a)?.into(),
        (_, [Number(a), Number(b)]) => numeric_answer(operation, a, b)?.into(),
        (_, [Number(a), Value::Int(b)]) => numeric_answer(operation, a, &(*b).into())?.into(),
        ("+", [Span(a), Span(b)]) => a.checked_add(*b)?.into(),
        ("-", [Span(a), Span(b)]) => a.checked_sub(*b)?.into(),
        ("*", [Span(a), Float(b)]) => a.checked_mul(*b)?.into(),
        ("/", [Span(a), Float(b)]) => a.checked_div(*b)?.into(),
        ("justify_hours", [Span(a)]) => a.justify_hours()?.into(),
        ("justify_days", [Span(a)]) => a.justify_days()?.into(),
        ("justify_interval", [Span(a)]) => a.justify()?.into(),
        ("+", [Time(a), Span(b)]) => a.add_interval_in(*b, zone)?.into(),
        ("-", [Time(a), Time(b)]) => a.since(*b)?.into(),
        ("age", [Time(a), Time(b)]) => a.age(*b)?.into(),
        _ => panic!("unknown operation {operation} on {operands:?}"),
    })
}

fn run(operation: &str, arguments: &[&str], settings: &FormatSettings) -> Result<String> {
    let types: Vec<Type> = arguments
        .iter()
        .step_by(2)
        .map(|name| parse_type(name))
        .collect();
    let operands = (arguments.iter().skip(1).step_by(2).zip(&types))
        .map(|(text, &sql_type)| text::parse(text, sql_type, settings))
        .collect::<Result<Vec<_>>>()?;
    let value = match operation {
        "read" => operands[0].clone(),
        "send" => {
            let mut bytes = Vec::new();
            binary::write(&operands[0], types[0], &mut bytes)?;
            Value::bytea(&bytes)
        }
        _ => answer(operation, &operands, &settings.zone)?,
    };
    Ok(text::to_string(&value, types[0], settings))
}

#[test]
fn answers_are_postgresqls() {
    let mut settings = FormatSettings::default();
    let mut differences = Vec::new();
    let recorded = include_str!("recorded.tsv");
    for line in recorded.lines().filter(|line| !line.starts_with('#')) {
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["TimeZone", name] => settings.zone = TimeZone::parse(name).unwrap(),
            ["extra_float_digits", digits] => settings.extra_float_digits = digits.parse().unwrap(),
            [operation, ref arguments @ .., expected] => {
                let found = run(operation, arguments, &settings)
                    .unwrap_or_else(|error| format!("{}: {}", error.state, error.message));
                if found != expected {
                    differences.push(format!("{line}\n    but got {found}"));
                }
            }
            _ => panic!("malformed line {line:?}"),
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
