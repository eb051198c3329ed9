//! Expected results are PostgreSQL 18's.

mod evaluation;
mod functions;
mod properties;
mod resolution;
mod samples;
mod windows;

use albireo_types::{FormatSettings, Result, TimeZone, Type, Value, text};

use crate::{Expr, cast, resolve};

fn settings() -> FormatSettings {
    FormatSettings {
        zone: TimeZone::parse("America/New_York").unwrap(),
        ..FormatSettings::default()
    }
}

fn ty(name: &str) -> Type {
    crate::functions::catalog::type_by_name(name).unwrap()
}

fn parse(literal: &str, ty: Type) -> Value {
    match literal {
        "NULL" => Value::Null,
        _ => text::parse(literal, ty, &settings()).unwrap_or_else(|e| panic!("{literal}: {e}")),
    }
}

/// Reads `value::type`. Without a type, an integer is an `integer` and anything else is unknown.
fn literal(text: &str) -> Expr {
    let (value, ty) = match text.rsplit_once("::") {
        Some((value, name)) => (value, ty(name)),
        None if text.parse::<i32>().is_ok() => (text, Type::INT4),
        None => (text, Type::UNKNOWN),
    };
    Expr::constant(parse(value, ty), ty)
}

fn coerce(arguments: Vec<Expr>, types: &[Type]) -> Vec<Expr> {
    let pairs = std::iter::zip(arguments, types);
    pairs
        .map(|(argument, &ty)| argument.cast(ty, false))
        .collect()
}

/// Binds a function or an operator.
fn bind(name: &str, arguments: Vec<Expr>) -> Result<Expr> {
    let types: Vec<Type> = arguments.iter().map(Expr::ty).collect();
    let found = match name.starts_with(char::is_alphabetic) {
        true => resolve::function(None, name, &types)?,
        false => resolve::operator(name, &types)?,
    };
    Ok(Expr::Call(
        found.function,
        coerce(arguments, &found.arguments),
        found.result,
    ))
}

/// The value as text, or the error's SQLSTATE.
fn show(result: Result<Value>, ty: Type) -> String {
    match result {
        Ok(Value::Null) => "NULL".to_owned(),
        Ok(value) => cast::output(&value, ty, &settings()).unwrap(),
        Err(error) => error.state.to_string(),
    }
}

fn evaluate(expr: Result<Expr>) -> String {
    match expr {
        Ok(expr) => show(expr.eval_constant(&settings(), &[]), expr.ty()),
        Err(error) => error.state.to_string(),
    }
}
