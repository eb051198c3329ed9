//! Everything that one statement runs against.

use std::rc::Rc;
use std::sync::Arc;

use albireo_expr::cast;
use albireo_schema::{Catalog, Table};
use albireo_sql::BindContext;
use albireo_txn::{Isolation, ReadView};
use albireo_types::{Error, FormatSettings, Kind, Result, SqlState, Timestamp, Type, Value, text};

use super::{SessionState, Settings};
use crate::engine::Shared;
use crate::store::Access;

#[derive(Clone)]
pub(crate) struct Context {
    pub session: Rc<SessionState>,
    pub access: Rc<Access>,
    pub view: ReadView,
    /// Whether `view` has the snapshot of an earlier statement. If a new one could give another answer,
    /// the statement must restart.
    pub has_old_view: bool,
    /// As of `view`, with the transaction's own changes.
    pub catalog: Arc<Catalog>,
    /// As they were when the statement began.
    pub settings: Rc<Settings>,
    pub format: FormatSettings,
    pub isolation: Isolation,
    pub started: Timestamp,
}

impl Context {
    pub fn engine(&self) -> &Shared {
        &self.session.engine
    }

    /// Called for each unit of work, so that the statement can be stopped and takes turns.
    #[inline]
    pub fn tick(&self) -> Result<()> {
        self.session.watchdog.tick()
    }

    pub fn binding<'a>(&'a self, parameter_types: &'a [Option<Type>]) -> BindContext<'a> {
        BindContext {
            catalog: &self.catalog,
            search_path: &self.settings.plan.search_path,
            user: &self.session.user,
            format: &self.format,
            parameter_types,
        }
    }

    /// Reads a value's text form. A name given for an object identifier is looked up in the catalog.
    pub fn parse(&self, literal: &str, ty: Type) -> Result<Value> {
        if shows_as_name(ty) {
            return cast::apply(literal.into(), Type::TEXT, ty, true, self);
        }
        text::parse(literal, ty, &self.format)
    }

    /// Turns an object identifier, or an array of them, into the text that it is shown as.
    pub fn name_of(&self, value: &Value, ty: Type) -> Result<Value> {
        let text = Type {
            array: ty.array,
            ..Type::TEXT
        };
        cast::apply(value.clone(), ty, text, true, self)
    }

    pub fn about_table(&self, error: Error, table: &Table) -> Error {
        error.with_table(self.catalog.namespace_name(table.namespace), &table.name)
    }

    pub fn require_writable(&self, action: &str) -> Result<()> {
        if !self.settings.transaction.read_only {
            return Ok(());
        }
        Err(Error::new(
            SqlState::READ_ONLY_SQL_TRANSACTION,
            format!("cannot execute {action} in a read-only transaction"),
        ))
    }
}

pub(crate) fn shows_as_name(ty: Type) -> bool {
    matches!(ty.kind, Kind::RegClass | Kind::RegNamespace | Kind::RegType)
}
