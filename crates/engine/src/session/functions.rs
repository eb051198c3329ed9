//! The functions that need a session: sequences, settings and catalog lookups.

use std::sync::Arc;
use std::time::Duration;

use albireo_expr::{Environment, SessionFunction};
use albireo_schema::{ColumnDefault, Relation, Sequence, Table};
use albireo_sql::{parse_qualified_name, quote_identifier};
use albireo_types::{Error, FormatSettings, Oid, Result, SqlState, Value};

use super::transaction::now;
use super::{Context, SERVER_VERSION};
use crate::store::check_table;

/// Longer than anyone waits, and short enough for any timer.
const LONGEST_SLEEP_SECONDS: f64 = 365.0 * 86_400.0;

impl Environment for Context {
    fn format(&self) -> &FormatSettings {
        &self.format
    }

    fn check_interrupt(&self) -> Result<()> {
        self.tick()
    }

    fn call(&self, function: SessionFunction, arguments: &[Value]) -> Result<Value> {
        use SessionFunction as F;
        let int = |position: usize| arguments[position].as_int().unwrap_or_default();
        let text = |position: usize| arguments[position].as_str().unwrap_or_default();
        let flag = |position: usize| arguments.get(position).and_then(Value::as_bool);
        let oid = || int(0) as Oid;
        let void = |()| Value::text("");
        Ok(match function {
            F::NextVal => self.next_value(oid())?.into(),
            F::CurrVal => self.current_value(Some(oid()))?.into(),
            F::LastVal => self.current_value(self.session.last_sequence.get())?.into(),
            F::SetVal => self
                .set_value(oid(), int(1), flag(2).unwrap_or(true))?
                .into(),
            F::SerialSequence => self.serial_sequence(text(0), text(1))?.into(),
            F::CurrentSetting => match self.setting(text(0)) {
                Err(_) if flag(1) == Some(true) => Value::Null,
                value => value?,
            },
            F::SetConfig => {
                let local = flag(2) == Some(true);
                self.session
                    .settings
                    .borrow_mut()
                    .set(text(0), Some(text(1)), local)?;
                self.setting(text(0))?
            }
            F::CurrentUser => self.session.user.as_str().into(),
            F::CurrentDatabase => self.catalog.database.name.as_str().into(),
            F::CurrentSchema => self.schemas(false).into_iter().next().unwrap_or_default(),
            F::CurrentSchemas => Value::array(self.schemas(flag(0) == Some(true))),
            F::Version => {
                let albireo = env!("CARGO_PKG_VERSION");
                format!("PostgreSQL {SERVER_VERSION} (Albireo {albireo})").into()
            }
            F::BackendPid => self.session.process_id.into(),
            F::StatementTimestamp => Value::Timestamp(self.started),
            F::ClockTimestamp => Value::Timestamp(now()),
            F::Sleep => {
                let seconds = arguments[0].as_float().unwrap_or_default();
                let duration =
                    Duration::try_from_secs_f64(seconds.clamp(0.0, LONGEST_SLEEP_SECONDS));
                self.session
                    .watchdog
                    .sleep(duration.unwrap_or_default())
                    .map(void)?
            }
            F::TableIsVisible => self
                .catalog
                .relation(oid())
                .map(|found| self.is_visible(found))
                .into(),
            F::UserById => match self.catalog.role(oid()) {
                Some(role) => role.name.as_str().into(),
                None => format!("unknown (OID={})", oid()).into(),
            },
            F::RelationByName => match text(0).parse::<Oid>() {
                Ok(oid) => i64::from(oid).into(),
                Err(_) => i64::from(self.relation_named(text(0))?.oid()).into(),
            },
            F::RelationByNameOrNull => {
                let found = self.relation_named(text(0)).ok();
                found.map(|relation| i64::from(relation.oid())).into()
            }
            F::RelationName => match self.catalog.relation(oid()) {
                Some(found) if self.is_visible(found) => {
                    quote_identifier(found.name()).as_ref().into()
                }
                Some(found) => self.qualified_name(found).into(),
                None => oid().to_string().into(),
            },
            F::NamespaceByName => i64::from(self.namespace_named(text(0))?).into(),
            F::NamespaceName => match self.catalog.namespace(oid()) {
                Some(namespace) => quote_identifier(&namespace.name).as_ref().into(),
                None => oid().to_string().into(),
            },
            F::Flush
            | F::Compact
            | F::SplitShard
            | F::SplitTable
            | F::MergeShards
            | F::MoveShard
            | F::DrainNode => self.steer(function, arguments)?,
            F::CheckTable => Value::array(check_table(self, self.table(oid())?)?),
        })
    }
}

impl Context {
    fn setting(&self, name: &str) -> Result<Value> {
        Ok(self.session.settings.borrow().current().get(name)?.1.into())
    }

    fn next_value(&self, oid: Oid) -> Result<i64> {
        self.require_writable("nextval()")?;
        let value = self.engine().sequences.next(self, self.sequence(oid)?)?;
        self.session.sequence_values.borrow_mut().insert(oid, value);
        self.session.last_sequence.set(Some(oid));
        Ok(value)
    }

    fn current_value(&self, oid: Option<Oid>) -> Result<i64> {
        let message = match oid {
            None => "lastval is not yet defined in this session".to_owned(),
            Some(oid) => {
                let name = &self.sequence(oid)?.name;
                if let Some(value) = self.session.sequence_values.borrow().get(&oid) {
                    return Ok(*value);
                }
                format!("currval of sequence \"{name}\" is not yet defined in this session")
            }
        };
        Err(Error::new(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            message,
        ))
    }

    fn set_value(&self, oid: Oid, value: i64, called: bool) -> Result<i64> {
        self.require_writable("setval()")?;
        self.engine()
            .sequences
            .set(&self.access, self.sequence(oid)?, value, called)?;
        if called {
            self.session.sequence_values.borrow_mut().insert(oid, value);
        }
        Ok(value)
    }

    fn serial_sequence(&self, table: &str, column: &str) -> Result<Option<String>> {
        let table = self.table(self.relation_named(table)?.oid())?;
        let found = table.column_named(column).ok_or_else(|| {
            let message = format!(
                "column \"{column}\" of relation \"{}\" does not exist",
                table.name
            );
            Error::new(SqlState::UNDEFINED_COLUMN, message)
        })?;
        Ok(match found.default {
            Some(ColumnDefault::Serial { sequence } | ColumnDefault::Identity { sequence, .. }) => {
                Some(self.qualified_name(self.relation(sequence)?))
            }
            _ => None,
        })
    }

    fn schemas(&self, implicit: bool) -> Vec<Value> {
        let path = &self.settings.plan.search_path;
        let mut schemas = Vec::new();
        if implicit && !path.iter().any(|schema| schema == "pg_catalog") {
            schemas.push(Value::text("pg_catalog"));
        }
        for namespace in path
            .iter()
            .filter_map(|schema| self.catalog.namespace_named(schema))
        {
            let name = Value::text(namespace.name.as_str());
            if !schemas.contains(&name) {
                schemas.push(name);
            }
        }
        schemas
    }

    fn is_visible(&self, relation: &Relation) -> bool {
        let found = self
            .catalog
            .search(&self.settings.plan.search_path, relation.name());
        found.is_some_and(|found| found.oid() == relation.oid())
    }

    pub fn qualified_name(&self, relation: &Relation) -> String {
        let schema = self.catalog.namespace_name(relation.namespace());
        format!(
            "{}.{}",
            quote_identifier(schema),
            quote_identifier(relation.name())
        )
    }

    fn relation_named(&self, name: &str) -> Result<&Relation> {
        let parts = parse_qualified_name(name)?;
        let found = match parts.as_slice() {
            [name] => self.catalog.search(&self.settings.plan.search_path, name),
            [schema, name] => self.catalog.relation_in(self.namespace(schema)?, name),
            [database, schema, name] if *database == self.catalog.database.name => {
                self.catalog.relation_in(self.namespace(schema)?, name)
            }
            _ => return Err(Error::unsupported("a reference to another database")),
        };
        found.ok_or_else(|| {
            let message = format!("relation \"{}\" does not exist", parts.join("."));
            Error::new(SqlState::UNDEFINED_TABLE, message)
        })
    }

    fn namespace_named(&self, name: &str) -> Result<Oid> {
        name.parse()
            .or_else(|_| self.namespace(&parse_qualified_name(name)?.join(".")))
    }

    fn namespace(&self, name: &str) -> Result<Oid> {
        let found = self
            .catalog
            .namespace_named(name)
            .map(|namespace| namespace.oid);
        found.ok_or_else(|| {
            Error::new(
                SqlState::INVALID_SCHEMA_NAME,
                format!("schema \"{name}\" does not exist"),
            )
        })
    }

    fn relation(&self, oid: Oid) -> Result<&Relation> {
        self.catalog.relation(oid).ok_or_else(|| {
            Error::new(
                SqlState::UNDEFINED_TABLE,
                format!("relation with OID {oid} does not exist"),
            )
        })
    }

    pub(super) fn table(&self, oid: Oid) -> Result<&Arc<Table>> {
        match self.relation(oid)? {
            Relation::Table(table) => Ok(table),
            other => Err(wrong_kind(other, "table")),
        }
    }

    fn sequence(&self, oid: Oid) -> Result<&Sequence> {
        match self.relation(oid)? {
            Relation::Sequence(sequence) => Ok(sequence),
            other => Err(wrong_kind(other, "sequence")),
        }
    }
}

fn wrong_kind(relation: &Relation, wanted: &str) -> Error {
    let message = format!("\"{}\" is not a {wanted}", relation.name());
    Error::new(SqlState::WRONG_OBJECT_TYPE, message)
}
