//! Functions about types and the session.

use albireo_types::{Kind, Numeric, Result, Type, Value};
use smallvec::SmallVec;

use crate::Volatility::{Stable, Volatile};
use crate::function::Call;
use crate::registry::native::{Int4, Int8, Oid, RegType, Text};
use crate::registry::{Body, Parameter, Registry, Signature};
use crate::{SessionFunction, Volatility};

pub fn register(registry: &mut Registry) {
    let regtype = Parameter::Exact(Type::REGTYPE);
    registry
        .add_untyped("pg_typeof", &[Parameter::Any], regtype, |call, _| {
            Ok(call.argument_type(0).oid().into())
        })
        .infallible();
    registry
        .add::<Text, Option<RegType>>("to_regtype", |_, name| type_by_name(name).map(Type::oid));
    registry.add::<(Oid, Option<Int4>), Text>("format_type", |_, (oid, modifier)| {
        format_type(oid, modifier).into()
    });
    registry.add::<Int8, Text>("pg_size_pretty", |_, bytes| pretty_size(bytes).into());
    registry.add::<Numeric, Result<Text>>("pg_size_pretty", |_, bytes| {
        Ok(pretty_size(bytes.to_i64()?).into())
    });

    for &(name, parameters, result, function, volatility) in SESSION_FUNCTIONS {
        let signature = Signature::exact(parameters, result);
        let added = registry.insert(name, signature, Box::new(function));
        added.strict = true;
        added.needs_session = true;
        added.volatility = volatility;
    }
}

type Declaration = (
    &'static str,
    &'static [Type],
    Type,
    SessionFunction,
    Volatility,
);

#[rustfmt::skip]
const SESSION_FUNCTIONS: &[Declaration] = {
    use SessionFunction::*;
    const TEXT: Type = Type::TEXT;
    const REGCLASS: Type = Type::REGCLASS;
    &[
        ("nextval", &[REGCLASS], Type::INT8, NextVal, Volatile),
        ("currval", &[REGCLASS], Type::INT8, CurrVal, Volatile),
        ("lastval", &[], Type::INT8, LastVal, Volatile),
        ("setval", &[REGCLASS, Type::INT8], Type::INT8, SetVal, Volatile),
        ("setval", &[REGCLASS, Type::INT8, Type::BOOL], Type::INT8, SetVal, Volatile),
        ("pg_get_serial_sequence", &[TEXT, TEXT], TEXT, SerialSequence, Stable),
        ("current_setting", &[TEXT], TEXT, CurrentSetting, Stable),
        ("current_setting", &[TEXT, Type::BOOL], TEXT, CurrentSetting, Stable),
        ("set_config", &[TEXT, TEXT, Type::BOOL], TEXT, SetConfig, Volatile),
        ("current_user", &[], Type::NAME, CurrentUser, Stable),
        ("session_user", &[], Type::NAME, CurrentUser, Stable),
        ("current_role", &[], Type::NAME, CurrentUser, Stable),
        ("user", &[], Type::NAME, CurrentUser, Stable),
        ("current_database", &[], Type::NAME, CurrentDatabase, Stable),
        ("current_catalog", &[], Type::NAME, CurrentDatabase, Stable),
        ("current_schema", &[], Type::NAME, CurrentSchema, Stable),
        ("current_schemas", &[Type::BOOL], Type::NAME.array_of(), CurrentSchemas, Stable),
        ("version", &[], TEXT, Version, Stable),
        ("pg_backend_pid", &[], Type::INT4, BackendPid, Stable),
        ("statement_timestamp", &[], Type::TIMESTAMPTZ, StatementTimestamp, Stable),
        ("clock_timestamp", &[], Type::TIMESTAMPTZ, ClockTimestamp, Volatile),
        ("pg_sleep", &[Type::FLOAT8], Type::VOID, Sleep, Volatile),
        ("pg_table_is_visible", &[Type::OID], Type::BOOL, TableIsVisible, Stable),
        ("pg_get_userbyid", &[Type::OID], Type::NAME, UserById, Stable),
        ("to_regclass", &[TEXT], REGCLASS, RelationByNameOrNull, Stable),
        ("albireo.flush", &[REGCLASS], Type::VOID, Flush, Volatile),
        ("albireo.compact", &[REGCLASS], Type::VOID, Compact, Volatile),
        ("albireo.split_shard", &[Type::INT8], Type::INT8, SplitShard, Volatile),
        ("albireo.split_shard", &[REGCLASS, TEXT], Type::INT8, SplitTable, Volatile),
        ("albireo.merge_shards", &[Type::INT8; 2], Type::VOID, MergeShards, Volatile),
        ("albireo.move_shard", &[Type::INT8; 2], Type::VOID, MoveShard, Volatile),
        ("albireo.move_shard", &[Type::INT8; 3], Type::VOID, MoveShard, Volatile),
        ("albireo.drain_node", &[Type::INT8], Type::VOID, DrainNode, Volatile),
    ]
};

impl Body for SessionFunction {
    fn row(&self, call: &Call, arguments: &[&Value]) -> Result<Value> {
        if arguments.iter().any(|value| value.is_null()) {
            return Ok(Value::Null);
        }
        let arguments: SmallVec<[Value; 3]> = arguments.iter().copied().cloned().collect();
        call.environment.call(*self, &arguments)
    }
}

fn format_type(oid: u32, modifier: Option<i32>) -> String {
    match (Type::from_oid(oid), modifier) {
        (None, _) => if oid == 0 { "-" } else { "???" }.to_owned(),
        // `character` alone would mean `character(1)`.
        (Some(ty), Some(..0)) if ty.kind == Kind::Bpchar => {
            format!("bpchar{}", if ty.array { "[]" } else { "" })
        }
        (Some(ty), _) => {
            let modifier = modifier.unwrap_or(-1);
            Type { modifier, ..ty }.to_string()
        }
    }
}

/// Reads a type's name as SQL or the catalog spells it, ignoring any modifier.
pub fn type_by_name(name: &str) -> Option<Type> {
    let name = name.trim().to_ascii_lowercase();
    let name = name.strip_prefix("pg_catalog.").unwrap_or(&name);
    let (name, array) = match name.split_once('[') {
        Some((element, _)) => (element, true),
        None => (name, false),
    };
    let words = match name.split_once('(').zip(name.split_once(')')) {
        Some(((before, _), (_, after))) => format!("{before} {after}"),
        None => name.to_owned(),
    };
    let element = match itertools::join(words.split_whitespace(), " ").as_str() {
        "int" => Type::INT4,
        "float" => Type::FLOAT8,
        "decimal" | "dec" => Type::NUMERIC,
        "char" => Type::BPCHAR,
        name => Type::from_name(name.trim_matches('"'))
            .or_else(|| Type::all().find(|ty| ty.to_string() == name))?,
    };
    let ty = if array { element.array_of() } else { element };
    (ty.oid() != 0).then_some(ty)
}

fn pretty_size(bytes: i64) -> String {
    const LIMIT: i64 = 10 * 1024;
    if bytes.unsigned_abs() < LIMIT as u64 {
        return format!("{bytes} bytes");
    }
    // Counts half units, in order to round.
    let mut halves = bytes / 512;
    let mut units = ["kB", "MB", "GB", "TB", "PB"].as_slice();
    while units.len() > 1 && halves.abs() >= 2 * LIMIT - 1 {
        halves /= 1024;
        units = &units[1..];
    }
    format!("{} {}", (halves + halves.signum()) / 2, units[0])
}
