//! Which overload a call means, and which type it has.

use albireo_types::{Result, Type};
use itertools::Itertools;

use super::ty;
use crate::registry::REGISTRY;
use crate::resolve::{self, FunctionKind};
use crate::{CompareOp, cast};

fn types(names: &str) -> Vec<Type> {
    names.split_whitespace().map(ty).collect()
}

fn named(result: Result<Vec<Type>>) -> String {
    match result {
        Ok(types) => types.iter().map(|ty| ty.catalog_name()).join(" "),
        Err(error) => error.state.to_string(),
    }
}

#[test]
fn calls_have_postgresql_result_types() {
    for (name, arguments, expected) in [
        ("+", "int2 int2", "int2"),
        ("+", "int2 int8", "int8"),
        ("+", "int4 numeric", "numeric"),
        ("+", "float4 float4", "float4"),
        ("+", "float4 int4", "float8"),
        ("+", "numeric float8", "float8"),
        ("+", "int4 unknown", "int4"),
        ("+", "unknown unknown", "42725"),
        ("+", "date interval", "timestamp"),
        ("+", "date unknown", "42725"),
        ("+", "text int4", "42883"),
        ("-", "date date", "int4"),
        ("^", "int4 int4", "float8"),
        ("||", "unknown bpchar", "text"),
        ("||", "text int4", "text"),
        ("||", "int4 int4", "42883"),
        ("||", "_int4 int8", "_int8"),
        ("||", "_int4 unknown", "_int4"),
        ("->", "text text", "0A000"),
        ("round", "int4", "float8"),
        ("round", "int4 int4", "numeric"),
        ("round", "float8 int4", "42883"),
        ("date_trunc", "unknown date", "timestamptz"),
        ("greatest", "int4 float4", "float4"),
        ("greatest", "int4 text", "42804"),
        ("nullif", "int4 int8", "int4"),
        ("nullif", "varchar unknown", "text"),
        ("cardinality", "unknown", "42804"),
        ("sum", "int4", "int8"),
        ("sum", "int8", "numeric"),
        ("avg", "float4", "float8"),
        ("max", "varchar", "text"),
        ("max", "bool", "42883"),
        ("array_agg", "_int4", "_int4"),
        ("lag", "int4 int4 numeric", "numeric"),
        ("generate_series", "int4 int8", "int8"),
        ("generate_series", "date date interval", "timestamptz"),
        ("unnest", "_varchar", "varchar"),
        ("jsonb_typeof", "unknown", "0A000"),
        ("no_such_function", "int4", "42883"),
    ] {
        let types = types(arguments);
        let result = match resolve::kind_of(None, name) {
            _ if !name.starts_with(char::is_alphabetic) => {
                resolve::operator(name, &types).map(|r| r.result)
            }
            Some(FunctionKind::Aggregate) => resolve::aggregate(name, &types).map(|r| r.result),
            Some(FunctionKind::Window) => resolve::window(name, &types).map(|r| r.result),
            Some(FunctionKind::Set) => resolve::set_function(None, name, &types).map(|r| r.result),
            _ => resolve::function(None, name, &types).map(|r| r.result),
        };
        assert_eq!(
            named(result.map(|ty| vec![ty])),
            expected,
            "{name} {arguments}"
        );
    }
}

#[test]
fn comparisons_convert_only_what_they_must() {
    for (sides, expected) in [
        ("int4 int8", "int4 int8"),
        ("int4 numeric", "numeric numeric"),
        ("float4 numeric", "float4 float8"),
        ("varchar unknown", "varchar text"),
        ("varchar bpchar", "bpchar bpchar"),
        ("bpchar text", "text text"),
        ("date timestamptz", "timestamptz timestamptz"),
        ("regclass int4", "regclass oid"),
        ("unknown unknown", "text text"),
        ("_int4 unknown", "_int4 _int4"),
        ("_int4 _int8", "42883"),
        ("varchar int4", "42883"),
    ] {
        let sides = types(sides);
        let result = cast::comparison_types(CompareOp::Eq, sides[0], sides[1]);
        assert_eq!(
            named(result.map(|(left, right)| vec![left, right])),
            expected,
            "{sides:?}"
        );
    }
}

#[test]
fn no_signature_is_registered_twice() {
    for overloads in REGISTRY.functions.values() {
        let signatures = overloads.iter().map(|function| format!("{function:?}"));
        assert!(signatures.into_iter().all_unique(), "{overloads:?}");
    }
}

#[test]
fn every_function_is_documented() {
    let page = include_str!("../../../../docs/functions.md");
    let words = page
        .split(|c: char| !c.is_alphanumeric() && !"_.".contains(c))
        .collect_vec();
    let names = REGISTRY.functions.keys().chain(REGISTRY.aggregates.keys());
    let names = names.chain(REGISTRY.set_functions.keys());
    // Those that only syntax or a plan reaches have names that are no identifiers.
    let is_callable = |name: &&&str| {
        name.starts_with(char::is_alphabetic) && !name.starts_with("syntax.") && !name.contains(' ')
    };
    let undocumented = names
        .filter(is_callable)
        .filter(|name| !words.contains(name))
        .collect_vec();
    assert!(undocumented.is_empty(), "{undocumented:?}");
}
