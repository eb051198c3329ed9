//! Finds what a call means from its name and the types of its arguments.
//!
//! An untyped literal, `NULL` or parameter is given as `Type::UNKNOWN`.

use std::sync::LazyLock;

use albireo_types::{Array, Error, Kind, Result, SqlState, Type};
use itertools::{Itertools, iproduct};

use crate::functions::{array, missing};
use crate::registry::{Mismatch, Parameter, REGISTRY, Signature, choose};
use crate::{Aggregate, CompareOp, Function, SetFunction, WindowFunction, cast, window};

/// As in PostgreSQL. `GREATEST` and `LEAST` are syntax there, and take any number.
const MAX_ARGUMENTS: usize = 100;

#[derive(Clone, Debug)]
pub struct Resolved<F> {
    pub function: F,
    /// What each argument must be converted to. Where nothing need be done, as for a `varchar` given
    /// for `text`, this is the type that was given.
    pub arguments: Vec<Type>,
    pub result: Type,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FunctionKind {
    Scalar,
    Aggregate,
    Window,
    Set,
}

fn qualified(schema: Option<&str>, name: &str) -> String {
    match schema {
        None | Some("pg_catalog") if !name.contains('.') => name.to_owned(),
        _ => format!("{}.{name}", schema.unwrap_or("pg_catalog")),
    }
}

pub fn kind_of(schema: Option<&str>, name: &str) -> Option<FunctionKind> {
    let name = qualified(schema, name);
    if REGISTRY.functions.contains_key(name.as_str()) {
        Some(FunctionKind::Scalar)
    } else if REGISTRY.aggregates.contains_key(name.as_str()) {
        Some(FunctionKind::Aggregate)
    } else if REGISTRY.set_functions.contains_key(name.as_str()) {
        Some(FunctionKind::Set)
    } else {
        WindowFunction::from_name(&name).map(|_| FunctionKind::Window)
    }
}

/// The names that `name => value` may use, in order. A parameter that is left out is zero.
pub fn parameter_names(name: &str) -> &'static [&'static str] {
    match name {
        "make_interval" => &["years", "months", "weeks", "days", "hours", "mins", "secs"],
        _ => &[],
    }
}

pub fn function(
    schema: Option<&str>,
    name: &str,
    types: &[Type],
) -> Result<Resolved<&'static Function>> {
    let name = qualified(schema, name);
    let overloads = REGISTRY.functions.get(name.as_str());
    let overloads = overloads.map_or(&[][..], Vec::as_slice);
    let (arguments, result) = match (name.as_str(), types) {
        ("greatest" | "least", [_, ..]) => {
            let common = cast::common_type(types, &name.to_uppercase())?;
            (vec![common; types.len()], common)
        }
        ("nullif", &[left, right]) => {
            let (result, _) = comparison(CompareOp::Eq, left, right)?;
            let (first, second) = cast::comparison_types(CompareOp::Eq, left, right)?;
            if result == left.unmodified() && first != left {
                return Ok(Resolved {
                    function: &overloads[1],
                    arguments: vec![left, second],
                    result: left,
                });
            }
            let relabelled = result != first.unmodified() && cast::keeps_value(first, result);
            (vec![first, second], if relabelled { result } else { first })
        }
        ("pg_typeof", [_]) => (types.to_vec(), Type::REGTYPE),
        _ => return among(overloads, |function| &function.signature, &name, types),
    };
    Ok(Resolved {
        function: &overloads[0],
        arguments,
        result,
    })
}

/// A prefix operator has one argument. Comparisons are not looked up here: see `Expr::Compare`.
pub fn operator(symbol: &str, types: &[Type]) -> Result<Resolved<&'static Function>> {
    let overloads = REGISTRY.functions.get(symbol);
    let overloads = overloads.map_or(&[][..], Vec::as_slice);
    // PostgreSQL has arithmetic between the two floats, which wins for `real` with any other number.
    let mixes_real = |real: Type, other: Type| {
        real.is(Kind::Float4) && !other.array && other.kind.is_number() && other.kind != real.kind
    };
    let considered = match (symbol, types) {
        ("+" | "-" | "*" | "/", &[left, right])
            if mixes_real(left, right) || mixes_real(right, left) =>
        {
            &[Type::FLOAT8; 2]
        }
        _ => types,
    };
    let signatures = overloads.iter().map(|function| &function.signature);
    let signatures = signatures.collect_vec();
    choose(&signatures, considered, true)
        .and_then(|chosen| instantiate(&overloads[chosen], signatures[chosen], types))
        .map_err(|mismatch| operator_error(mismatch, symbol, types))
}

pub fn aggregate(name: &str, types: &[Type]) -> Result<Resolved<&'static Aggregate>> {
    let overloads = REGISTRY.aggregates.get(name);
    let overloads = overloads.map_or(&[][..], Vec::as_slice);
    among(overloads, |aggregate| &aggregate.signature, name, types)
}

pub fn window(name: &str, types: &[Type]) -> Result<Resolved<WindowFunction>> {
    let (function, arguments, result) = match WindowFunction::from_name(name) {
        Some(function) => {
            let signatures = window::signatures(function);
            let found = among(&signatures, |signature| signature, name, types)?;
            (function, found.arguments, found.result)
        }
        None => {
            let found = aggregate(name, types)?;
            if found.function.ordered_set {
                let what = format!("OVER for the ordered-set aggregate {name}");
                return Err(Error::unsupported(what));
            }
            let function = WindowFunction::Aggregate(found.function);
            (function, found.arguments, found.result)
        }
    };
    Ok(Resolved {
        function,
        arguments,
        result,
    })
}

pub fn set_function(
    schema: Option<&str>,
    name: &str,
    types: &[Type],
) -> Result<Resolved<&'static SetFunction>> {
    let name = qualified(schema, name);
    let overloads = REGISTRY.set_functions.get(name.as_str());
    let overloads = overloads.map_or(&[][..], Vec::as_slice);
    among(overloads, |function| &function.signature, &name, types)
}

/// `array[i][j]`. The arguments are the array and the subscripts.
pub fn subscript(array: Type, count: usize) -> Result<Resolved<&'static Function>> {
    subscripted(array::SUBSCRIPT, array, count, count, array.element())
}

/// `array[a:b]`. The arguments are the array and both bounds of each dimension; one that is left out
/// is `i32::MIN` or `i32::MAX`.
pub fn slice(array: Type, dimensions: usize) -> Result<Resolved<&'static Function>> {
    subscripted(array::SLICE, array, dimensions, 2 * dimensions, array)
}

fn subscripted(
    name: &str,
    array: Type,
    dimensions: usize,
    integers: usize,
    result: Type,
) -> Result<Resolved<&'static Function>> {
    if !array.array {
        let ty = array.unmodified();
        let message =
            format!("cannot subscript type {ty} because it does not support subscripting");
        return Err(Error::new(SqlState::DATATYPE_MISMATCH, message));
    }
    if dimensions > Array::MAX_DIMENSIONS {
        return Err(Array::too_many_dimensions());
    }
    let mut arguments = vec![Type::INT4; 1 + integers];
    arguments[0] = array;
    Ok(Resolved {
        function: &REGISTRY.functions[name][0],
        arguments,
        result,
    })
}

/// The type that the offset of a `RANGE` frame is converted to.
pub fn range_offset(key: Type, offset: Type) -> Result<Type> {
    let (key, offset) = (key.unmodified(), offset.unmodified());
    let refusal = format!("RANGE with offset PRECEDING/FOLLOWING for column type {key}");
    let wanted = match key.kind {
        _ if key.array => return Err(Error::unsupported(refusal)),
        Kind::Int2 | Kind::Int4 | Kind::Int8 => Type::INT8,
        Kind::Float4 | Kind::Float8 => Type::FLOAT8,
        Kind::Numeric => Type::NUMERIC,
        Kind::Date | Kind::Timestamp | Kind::TimestampTz | Kind::Interval => Type::INTERVAL,
        _ => return Err(Error::unsupported(refusal)),
    };
    if cast::is_implicit(offset, wanted) {
        Ok(wanted)
    } else {
        Err(Error::unsupported(format!(
            "{refusal} and offset type {offset}"
        )))
    }
}

/// The operand types of the comparison operator that PostgreSQL would choose.
pub(crate) fn comparison(op: CompareOp, left: Type, right: Type) -> Result<(Type, Type)> {
    static SIGNATURES: LazyLock<Vec<Signature>> = LazyLock::new(|| {
        let families: [&[Type]; 12] = [
            &[Type::INT2, Type::INT4, Type::INT8],
            &[Type::FLOAT4, Type::FLOAT8],
            &[Type::DATE, Type::TIMESTAMP, Type::TIMESTAMPTZ],
            &[Type::TEXT, Type::NAME],
            &[Type::BOOL],
            &[Type::NUMERIC],
            &[Type::BPCHAR],
            &[Type::CHAR],
            &[Type::OID],
            &[Type::BYTEA],
            &[Type::INTERVAL],
            &[Type::RECORD],
        ];
        let arrays = Signature::new(&[Parameter::Array; 2], Parameter::Exact(Type::BOOL));
        families
            .into_iter()
            .flat_map(|family| iproduct!(family, family))
            .map(|(&left, &right)| Signature::exact(&[left, right], Type::BOOL))
            .chain([arrays])
            .collect()
    });
    let types = [left, right];
    choose(&SIGNATURES.iter().collect_vec(), &types, true)
        .and_then(|chosen| SIGNATURES[chosen].instantiate(&types))
        .map(|(operands, _)| (operands[0], operands[1]))
        .map_err(|mismatch| operator_error(mismatch, op.symbol(), &types))
}

fn among<'a, T>(
    overloads: &'a [T],
    signature: fn(&T) -> &Signature,
    name: &str,
    types: &[Type],
) -> Result<Resolved<&'a T>> {
    if types.len() > MAX_ARGUMENTS {
        let message = format!("cannot pass more than {MAX_ARGUMENTS} arguments to a function");
        return Err(Error::new(SqlState::TOO_MANY_ARGUMENTS, message));
    }
    if overloads.is_empty() && missing::is_function(name) {
        return Err(Error::unsupported(format!("function {name}")));
    }
    let signatures = overloads.iter().map(signature).collect_vec();
    choose(&signatures, types, false)
        .and_then(|chosen| instantiate(&overloads[chosen], signatures[chosen], types))
        .map_err(|mismatch| {
            let types = types.iter().map(|ty| ty.unmodified()).join(", ");
            let call = format!("function {name}({types})");
            let (missing, ambiguous) = (" does not exist", " is not unique");
            failure(
                mismatch,
                "function",
                call.clone() + missing,
                call + ambiguous,
            )
        })
}

fn instantiate<F>(
    function: F,
    signature: &Signature,
    types: &[Type],
) -> Result<Resolved<F>, Mismatch> {
    let (mut arguments, result) = signature.instantiate(types)?;
    for (wanted, &given) in arguments.iter_mut().zip(types) {
        // Narrow numbers keep their cast, because Arrow holds them differently.
        let alike = given.kind == wanted.kind || !given.kind.is_number() && !given.kind.is_oid();
        if alike && cast::keeps_value(given, *wanted) {
            *wanted = given;
        }
    }
    Ok(Resolved {
        function,
        arguments,
        result,
    })
}

fn operator_error(mismatch: Mismatch, symbol: &str, types: &[Type]) -> Error {
    if missing::is_operator(symbol) {
        return Error::unsupported(format!("operator {symbol}"));
    }
    let use_of_it = match types {
        [left, right] => format!("{} {symbol} {}", left.unmodified(), right.unmodified()),
        _ => format!(
            "{symbol} {}",
            types.iter().map(|ty| ty.unmodified()).join(" ")
        ),
    };
    let missing = format!("operator does not exist: {use_of_it}");
    let ambiguous = format!("operator is not unique: {use_of_it}");
    failure(mismatch, "operator", missing, ambiguous)
}

fn failure(mismatch: Mismatch, noun: &str, missing: String, ambiguous: String) -> Error {
    let advice = "You might need to add explicit type casts.";
    match mismatch {
        Mismatch::None => Error::new(SqlState::UNDEFINED_FUNCTION, missing).with_hint(format!(
            "No {noun} matches the given name and argument types. {advice}"
        )),
        Mismatch::Ambiguous => Error::new(SqlState::AMBIGUOUS_FUNCTION, ambiguous).with_hint(
            format!("Could not choose a best candidate {noun}. {advice}"),
        ),
        Mismatch::Indeterminate => Error::new(
            SqlState::DATATYPE_MISMATCH,
            "could not determine polymorphic type because input has type unknown",
        ),
    }
}
