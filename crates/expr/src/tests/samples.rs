//! Awkward values of every type, for property tests.

use albireo_types::{Kind, Type, Value, apply_modifier};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::parse;
use crate::registry::{Parameter, Signature};

/// Separated by `|`.
fn literals(ty: Type) -> &'static str {
    match ty.kind {
        Kind::Text | Kind::Varchar | Kind::Bpchar if ty.array => {
            r#"{}|{a,"b c",NULL}|{{a,b},{c,""}}"#
        }
        kind if ty.array && kind.is_number() => "{}|{1}|{3,1,NULL,3}|[0:1]={2,1}|{{1,2},{3,4}}",
        _ if ty.array => "{}|{NULL}",
        Kind::Bool => "t|f",
        Kind::Int2 => "0|1|-1|2|7|32767|-32768",
        Kind::Int4 => "0|1|1|-1|2|2|3|-3|12|59|2024|2147483647|-2147483648",
        Kind::Int8 => "0|1|-1|2|20|123456789|9223372036854775807|-9223372036854775808",
        Kind::Float4 => "0|-0|1|-2.5|0.1|3e38|1e-40|NaN|Infinity|-Infinity",
        Kind::Float8 => "0|-0|1|-1|0.5|2.5|-3.75|1234.5678|1e308|1e-320|NaN|Infinity|-Infinity",
        Kind::Numeric => {
            "0|1|1.00|-2.50|0.001|0.5|10|1234.5678|99999999999999999999.5|NaN|Infinity|-Infinity"
        }
        Kind::Text | Kind::Varchar | Kind::Name => {
            "|a|ab|héllo wörld|  Ab c |12|a,b,,c|,|l|%l_o%|a%|\\|(l+)(o)?|\\w+|g|i|hex|base64|\
             escape|year|month|week|hour|second|epoch|doy|UTC|Asia/Kolkata|YYYY-MM-DD HH24:MI|\
             FMDay, Mon DDth|2024-02-29 13:05|FM9,999.00|S99.9|%s and %L"
        }
        Kind::Bpchar => "|a|ab  |héllo ",
        Kind::Char => "a|Z",
        Kind::Bytea => "|\\x00|abc|\\xdeadbeef|a%",
        Kind::Date => "2024-02-29|2021-01-03|1999-12-31|0044-03-15 BC|infinity|-infinity",
        Kind::Timestamp | Kind::TimestampTz => {
            "2024-03-10 02:30|2024-11-03 01:30|2024-01-31 23:59:59.999999|1969-12-31 23:59:59.5|\
             2000-01-01|0044-03-15 12:00 BC|infinity|-infinity"
        }
        Kind::Interval => {
            "0|1 day|24 hours|15 min|1 mon|-1 year -2 mons +3 days -04:05:06.7|infinity|-infinity"
        }
        kind if kind.is_oid() => "0|23|1043|4294967295",
        _ => "NULL",
    }
}

pub fn sample(ty: Type, random: &mut StdRng) -> Value {
    let literals: Vec<&str> = literals(ty).split('|').chain(["NULL"]).collect();
    let value = parse(literals.choose(random).unwrap(), ty.unmodified());
    apply_modifier(value, ty, true).unwrap_or_default()
}

/// Argument types that the signature takes, and the result's type.
pub fn sample_types(signature: &Signature, random: &mut StdRng) -> (Vec<Type>, Type) {
    let element = *[Type::INT4, Type::TEXT, Type::NUMERIC]
        .choose(random)
        .unwrap();
    let concrete = |parameter: &Parameter| match parameter {
        Parameter::Exact(ty) => *ty,
        Parameter::Array | Parameter::CompatibleArray => element.array_of(),
        _ => element,
    };
    let repeated = signature.parameters.last().filter(|_| signature.variadic);
    let types = signature.parameters.iter().chain(repeated).map(concrete);
    (types.collect(), concrete(&signature.result))
}

/// Whether the call would take long, by building something huge that is still within the limits.
pub fn is_costly(name: &str, values: &[Value]) -> bool {
    let large = |value: &Value| value.as_int().is_some_and(|number| number > 10_000);
    name == "factorial" && values.iter().any(large)
}
