//! Conversions between types. Converting an `unknown` reads a literal, or decides a parameter's type.

use albireo_expr::{CastContext, Expr, cast};
use albireo_schema as schema;
use albireo_types::{Error, Kind, Result, Type, Value, apply_modifier, text};

use super::Binder;
use crate::limits::MAX_PARAMETERS;
use crate::parser::syntax::QualifiedName;
use crate::parser::{parse_qualified_name, parse_type_name};
use crate::position::{Locate, Position, bail, error, unlocated};

/// An expression with the place where it was written.
pub(super) type Operand = (Expr, Position);

#[derive(Clone, Default)]
pub(super) struct Parameter {
    ty: Option<Type>,
    /// References that were made before the type was known, and have not been given one since.
    untyped: usize,
}

impl Parameter {
    pub fn declared(ty: Option<Type>) -> Self {
        Self {
            ty: ty.filter(|ty| *ty != Type::UNKNOWN),
            untyped: 0,
        }
    }
}

pub(super) fn is_unknown(expr: &Expr) -> bool {
    expr.ty() == Type::UNKNOWN
}

pub(super) fn types_of(operands: &[Operand]) -> Vec<Type> {
    operands.iter().map(|(expr, _)| expr.ty()).collect()
}

/// As `cast::common_type`, with the error pointing at the first operand that does not fit.
pub(super) fn common_type(
    operands: impl IntoIterator<Item = (Type, Position)>,
    construct: &str,
) -> Result<Type> {
    let (types, positions): (Vec<_>, Vec<_>) = operands.into_iter().unzip();
    cast::common_type(&types, construct).map_err(|error| {
        let lengths: Vec<_> = (1..=types.len()).collect();
        let fitting = lengths
            .partition_point(|&length| cast::common_type(&types[..length], construct).is_ok());
        error.at(positions[fitting.min(positions.len() - 1)])
    })
}

impl Binder<'_> {
    pub(super) fn parameter(&mut self, number: usize) -> Result<Expr> {
        if !(1..=MAX_PARAMETERS).contains(&number) || self.recorded.is_some() {
            bail!(UNDEFINED_PARAMETER, "there is no parameter ${number}");
        }
        if self.parameters.len() < number {
            self.parameters.resize(number, Parameter::default());
        }
        let parameter = &mut self.parameters[number - 1];
        parameter.untyped += usize::from(parameter.ty.is_none());
        Ok(Expr::Param(
            number - 1,
            parameter.ty.unwrap_or(Type::UNKNOWN),
        ))
    }

    pub(super) fn parameter_types(&self) -> Result<Vec<Type>> {
        let types = self.parameters.iter().zip(1..).map(|(parameter, number)| {
            let message = format!("could not determine data type of parameter ${number}");
            match parameter {
                Parameter {
                    ty: Some(ty),
                    untyped: 0,
                } => Ok(*ty),
                Parameter { ty: Some(_), .. } => bail!(AMBIGUOUS_PARAMETER, "{message}"),
                Parameter { ty: None, .. } => bail!(INDETERMINATE_DATATYPE, "{message}"),
            }
        });
        types.collect()
    }

    /// A copy for a second use, paid for like any other node.
    pub(super) fn duplicate(&mut self, (expr, at): &Operand) -> Result<Operand> {
        if let Expr::Param(position, Type::UNKNOWN) = expr {
            // An earlier copy may have decided its type.
            return Ok((self.parameter(position + 1)?, *at));
        }
        let mut nodes = 0;
        expr.any(&mut |node| {
            nodes += 1;
            if let Expr::Param(position, Type::UNKNOWN) = node {
                self.parameters[*position].untyped += 1;
            }
            false
        });
        self.spend(nodes)?;
        Ok((expr.clone(), *at))
    }

    /// Gives up an operand that only its duplicates have been used for.
    pub(super) fn discard(&mut self, (expr, _): Operand) {
        if let Expr::Param(position, Type::UNKNOWN) = expr {
            self.parameters[position].untyped -= 1;
        }
    }

    /// A conversion that is known to be allowed.
    pub(super) fn convert(&mut self, (expr, at): Operand, to: Type) -> Result<Expr> {
        self.convert_as(expr, to, false).at(at)
    }

    fn convert_as(&mut self, expr: Expr, to: Type, explicit: bool) -> Result<Expr> {
        // Only a modifier makes a written cast differ from an implied one. Otherwise they compare equal.
        let cuts = explicit && to != to.unmodified();
        match expr {
            _ if to == Type::UNKNOWN && is_unknown(&expr) => Ok(expr),
            Expr::Const(constant) if constant.ty == Type::UNKNOWN => {
                match constant.value.as_str() {
                    Some(text) => self.read_literal(text, to, cuts),
                    None => Ok(Expr::null(to)),
                }
            }
            Expr::Param(position, Type::UNKNOWN) => {
                let ty = input_type(to);
                let parameter = &mut self.parameters[position];
                parameter.untyped = parameter.untyped.saturating_sub(1);
                let known = *parameter.ty.get_or_insert(ty);
                if known.unmodified() != ty.unmodified() {
                    let error = error!(
                        AMBIGUOUS_PARAMETER,
                        "inconsistent types deduced for parameter ${}",
                        position + 1
                    );
                    return Err(error.with_detail(format!("{known} versus {ty}")));
                }
                Ok(Expr::Param(position, known).cast(to, cuts))
            }
            _ if !explicit && expr.ty().unmodified() == to => Ok(expr),
            _ => Ok(expr.cast(to, cuts)),
        }
    }

    fn read_literal(&mut self, literal: &str, to: Type, explicit: bool) -> Result<Expr> {
        if !to.array && literal.parse::<u32>().is_err() {
            let oid = match to.kind {
                Kind::RegClass => Some(self.relation_oid(literal)),
                Kind::RegType => Some(
                    parse_type_name(literal)
                        .and_then(|name| self.named_type(&name))
                        .map(Type::oid),
                ),
                Kind::RegNamespace => Some(self.namespace_oid(literal)),
                _ => None,
            };
            if let Some(oid) = oid {
                return Ok(Expr::constant(
                    Value::Int(oid.map_err(unlocated)?.into()),
                    to,
                ));
            }
        }
        let ty = input_type(to);
        let value = text::parse(literal, ty, &self.format)?;
        if names_current_time(literal, to) {
            // Plans are kept, so the time must be read when the statement runs.
            return Ok(Expr::constant(Value::text(literal), Type::TEXT).cast(to, explicit));
        }
        if ty != to
            && let Ok(fitted) = apply_modifier(value.clone(), to, explicit)
        {
            return Ok(Expr::constant(fitted, to));
        }
        // A value that does not fit fails only if it is used.
        Ok(Expr::constant(value, ty).cast(to, explicit))
    }

    fn relation_oid(&mut self, literal: &str) -> Result<u32> {
        let name = QualifiedName::from_parts(parse_qualified_name(literal)?, Position::default());
        let name = name.ok_or_else(|| error!(INVALID_NAME, "invalid name syntax"))?;
        Ok(self.relation(&name)?.oid())
    }

    fn namespace_oid(&self, literal: &str) -> Result<u32> {
        match parse_qualified_name(literal)?.as_slice() {
            [name] => Ok(self.namespace(name)?.oid),
            _ => bail!(INVALID_NAME, "invalid name syntax"),
        }
    }

    pub(super) fn convert_all(
        &mut self,
        operands: Vec<Operand>,
        types: &[Type],
    ) -> Result<Vec<Expr>> {
        self.each(operands.into_iter().zip(types), |binder, (operand, ty)| {
            binder.convert(operand, *ty)
        })
    }

    /// Where nothing asks for a type, `unknown` becomes `text`.
    pub(super) fn settle(&mut self, operand: Operand) -> Result<Expr> {
        if is_unknown(&operand.0) {
            self.convert(operand, Type::TEXT)
        } else {
            Ok(operand.0)
        }
    }

    /// Converts all to one type, as the branches of a `CASE` are.
    pub(super) fn unify(
        &mut self,
        operands: Vec<Operand>,
        construct: &str,
    ) -> Result<(Vec<Expr>, Type)> {
        let ty = common_type(
            operands.iter().map(|(expr, at)| (expr.ty(), *at)),
            construct,
        )?;
        let exprs = self.each(operands, |binder, operand| {
            binder.convert_to_common(operand, ty, construct)
        })?;
        Ok((exprs, ty))
    }

    pub(super) fn convert_to_common(
        &mut self,
        operand: Operand,
        to: Type,
        construct: &str,
    ) -> Result<Expr> {
        self.coerce(operand, to, CastContext::Implicit, |from| {
            error!(
                CANNOT_COERCE,
                "{construct} could not convert type {from} to {}",
                to.unmodified()
            )
        })
    }

    fn coerce(
        &mut self,
        (expr, at): Operand,
        to: Type,
        context: CastContext,
        refusal: impl FnOnce(Type) -> Error,
    ) -> Result<Expr> {
        match cast::context(expr.ty(), to) {
            Some(needed) if needed <= context => {
                self.convert_as(expr, to, context == CastContext::Explicit)
            }
            _ => Err(refusal(expr.ty().unmodified())),
        }
        .at(at)
    }

    pub(super) fn explicit_cast(
        &mut self,
        operand: Operand,
        to: Type,
        at: Position,
    ) -> Result<Expr> {
        self.coerce(operand, to, CastContext::Explicit, |from| {
            error!(
                CANNOT_COERCE,
                "cannot cast type {from} to {}",
                to.unmodified()
            )
            .at(at)
        })
    }

    /// The operand of a construct that takes one type, as `WHERE` and `LIMIT` do.
    pub(super) fn require(&mut self, operand: Operand, to: Type, construct: &str) -> Result<Expr> {
        self.coerce(operand, to, CastContext::Assignment, |from| {
            error!(
                DATATYPE_MISMATCH,
                "argument of {construct} must be type {to}, not type {from}"
            )
        })
    }

    pub(super) fn subscript_value(&mut self, operand: Operand) -> Result<Expr> {
        self.coerce(operand, Type::INT4, CastContext::Assignment, |_| {
            error!(DATATYPE_MISMATCH, "array subscript must have type integer")
        })
    }

    pub(super) fn assign(&mut self, (expr, at): Operand, column: &schema::Column) -> Result<Expr> {
        self.assign_as("expression", expr, column, at)
    }

    pub(super) fn assign_as(
        &mut self,
        what: &str,
        expr: Expr,
        column: &schema::Column,
        at: Position,
    ) -> Result<Expr> {
        self.coerce((expr, at), column.ty, CastContext::Assignment, |from| {
            let (name, to) = (&column.name, column.ty.unmodified());
            error!(
                DATATYPE_MISMATCH,
                "column \"{name}\" is of type {to} but {what} is of type {from}"
            )
            .with_hint("You will need to rewrite or cast the expression.")
        })
    }
}

/// The type that text is read as. Only an interval's modifier changes what its text means.
fn input_type(ty: Type) -> Type {
    if ty.is(Kind::Interval) {
        ty
    } else {
        ty.unmodified()
    }
}

fn names_current_time(literal: &str, ty: Type) -> bool {
    matches!(ty.kind, Kind::Date | Kind::Timestamp | Kind::TimestampTz)
        && literal
            .split(|character: char| !character.is_ascii_alphabetic())
            .any(|word| {
                ["now", "today", "tomorrow", "yesterday"]
                    .iter()
                    .any(|time| word.eq_ignore_ascii_case(time))
            })
}
