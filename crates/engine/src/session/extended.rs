//! The extended query protocol: prepared statements, and binding them into portals.

use std::sync::Arc;

use albireo_types::{Error, FormatSettings, Oid, Result, SqlState, Type, Value, binary, text};

use super::control::ends_failure;
use super::planning::Prepared;
use super::portal::Portal;
use super::{Session, shows_as_name};
use crate::client::Field;

/// The types of a statement's parameters, and its result's columns if it gives rows.
pub type Description = (Vec<Type>, Option<Arc<[Field]>>);

/// A prepared statement, with the types that the client was promised.
#[derive(Clone)]
pub(super) struct NamedStatement {
    pub prepared: Arc<Prepared>,
    pub parameters: Arc<[Type]>,
    pub fields: Option<Arc<[Field]>>,
}

impl Session {
    /// A type of zero is left for the server to infer.
    pub fn parse(&mut self, name: &str, text: &str, types: &[Oid]) -> Result<()> {
        self.start_timer();
        if name.is_empty() {
            self.close_statement(name);
        }
        let declared: Vec<_> = types
            .iter()
            .map(|oid| declared_type(*oid))
            .collect::<Result<_>>()?;
        let prepared = self
            .state
            .engine
            .plans
            .prepare(text, &declared, &self.settings().plan)?;
        self.require_runnable(&prepared)?;
        let as_declared = || declared.iter().map(|ty| ty.unwrap_or(Type::TEXT)).collect();
        let (parameters, fields) = match prepared.parsed.as_ref().map(|parsed| parsed.control()) {
            None => (as_declared(), None),
            Some(Some(control)) => (as_declared(), self.control_fields(control)?),
            Some(None) => {
                let planned = self.describe_prepared(&prepared)?;
                (planned.parameters.as_slice().into(), planned.fields.clone())
            }
        };
        if self.statements.contains_key(name) {
            return Err(Error::new(
                SqlState::DUPLICATE_PREPARED_STATEMENT,
                format!("prepared statement \"{name}\" already exists"),
            ));
        }
        let statement = NamedStatement {
            prepared,
            parameters,
            fields,
        };
        self.statements.insert(name.to_owned(), statement);
        Ok(())
    }

    pub fn bind(
        &mut self,
        portal: &str,
        statement_name: &str,
        parameter_formats: &[i16],
        parameters: &[Option<&[u8]>],
        result_formats: &[i16],
    ) -> Result<()> {
        self.start_timer();
        let mut statement = self.statement(statement_name)?.clone();
        if parameters.len() != statement.parameters.len() {
            return Err(protocol_violation(format!(
                "bind message supplies {} parameters, but prepared statement \"{statement_name}\" requires {}",
                parameters.len(),
                statement.parameters.len()
            )));
        }
        self.require_runnable(&statement.prepared)?;
        if !portal.is_empty() && self.portals.contains_key(portal) {
            return Err(Error::new(
                SqlState::DUPLICATE_CURSOR,
                format!("cursor \"{portal}\" already exists"),
            ));
        }
        let values =
            self.decode_parameters(&statement.parameters, parameter_formats, parameters)?;
        if let Some(fields) = &mut statement.fields {
            let binary = binary_flags(result_formats, fields.len(), "result columns")?;
            if binary.clone().any(|binary| binary) {
                for (field, binary) in Arc::make_mut(fields).iter_mut().zip(binary) {
                    field.binary = binary;
                }
            }
        }
        let depth = self.block().savepoint_depth();
        self.portals
            .insert(portal.to_owned(), Portal::new(statement, values, depth));
        Ok(())
    }

    pub fn describe_statement(&mut self, name: &str) -> Result<Description> {
        let statement = self.statement(name)?;
        if statement.fields.is_some() {
            self.require_not_failed()?;
        }
        Ok((statement.parameters.to_vec(), statement.fields.clone()))
    }

    pub fn close_statement(&mut self, name: &str) {
        self.statements.remove(name);
    }

    pub(super) fn statement(&self, name: &str) -> Result<&NamedStatement> {
        self.statements.get(name).ok_or_else(|| {
            let message = match name {
                "" => "unnamed prepared statement does not exist".to_owned(),
                _ => format!("prepared statement \"{name}\" does not exist"),
            };
            Error::new(SqlState::INVALID_SQL_STATEMENT_NAME, message)
        })
    }

    fn require_runnable(&self, prepared: &Prepared) -> Result<()> {
        match &prepared.parsed {
            Some(parsed) if !parsed.control().is_some_and(ends_failure) => {
                self.require_not_failed()
            }
            _ => Ok(()),
        }
    }

    fn decode_parameters(
        &mut self,
        types: &[Type],
        formats: &[i16],
        parameters: &[Option<&[u8]>],
    ) -> Result<Vec<Value>> {
        let binary = binary_flags(formats, parameters.len(), "parameters")?;
        let mut values = Vec::with_capacity(parameters.len());
        let format = FormatSettings {
            now: self.block().started,
            ..self.settings().format.clone()
        };
        for ((bytes, ty), binary) in parameters.iter().zip(types).zip(binary) {
            let value = match bytes {
                None => Ok(Value::Null),
                Some(bytes) if binary => binary::parse(bytes, *ty),
                Some(bytes) if shows_as_name(*ty) => {
                    self.snapshot()?.parse(text::utf8(bytes)?, *ty)
                }
                Some(bytes) => {
                    text::utf8(bytes).and_then(|literal| text::parse(literal, *ty, &format))
                }
            };
            let number = values.len() + 1;
            values.push(
                value.map_err(|error| error.with_context(format!("portal parameter ${number}")))?,
            );
        }
        Ok(values)
    }
}

fn declared_type(oid: Oid) -> Result<Option<Type>> {
    if oid == 0 || oid == Type::UNKNOWN.oid() {
        return Ok(None);
    }
    let ty = Type::from_oid(oid)
        .ok_or_else(|| Error::unsupported(format!("the type with OID {oid}")))?;
    Ok(Some(ty))
}

/// No code means text throughout, and one code holds for all.
fn binary_flags(
    codes: &[i16],
    count: usize,
    what: &str,
) -> Result<impl Iterator<Item = bool> + Clone> {
    if codes.len() > 1 && codes.len() != count {
        return Err(protocol_violation(format!(
            "bind message has {} format codes for {count} {what}",
            codes.len()
        )));
    }
    if let Some(code) = codes.iter().find(|code| !matches!(code, 0 | 1)) {
        let message = format!("unsupported format code: {code}");
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    Ok((0..count).map(move |position| codes.get(position).or(codes.first()) == Some(&1)))
}

fn protocol_violation(message: String) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, message)
}
