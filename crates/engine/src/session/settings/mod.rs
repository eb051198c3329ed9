//! Run-time settings. A change is undone with its transaction, so each state is an immutable value.

mod definitions;
mod syntax;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use albireo_schema::Role;
use albireo_sql::IsolationLevel;
use albireo_sql::optimizer::EngineChoice;
use albireo_txn::Locking;
use albireo_types::{Error, FormatSettings, Oid, Result, SqlState};

pub(crate) use self::definitions::SERVER_VERSION;
pub(super) use self::definitions::isolation_name;
use self::definitions::{DEFINITIONS, Definition, is_only_in_postgresql};
use crate::analytic::Distribution;
use crate::client::Severity;

#[derive(Clone)]
pub(crate) struct Settings {
    /// The canonical text of each setting that is not at its built-in default, by lower-case name.
    changed: BTreeMap<String, String>,
    user: Rc<str>,
    pub plan: Arc<PlanSettings>,
    pub format: FormatSettings,
    pub distribution: Distribution,
    pub statement_timeout: Option<Duration>,
    pub lock_timeout: Option<Duration>,
    pub locking: Locking,
    /// `None` if the client wants only errors.
    pub least_severity: Option<Severity>,
    pub transaction: TransactionSettings,
    default_transaction: TransactionSettings,
}

/// What a plan depends on besides its text and the catalog.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct PlanSettings {
    pub role: Oid,
    pub search_path: Vec<String>,
    pub engine: EngineChoice,
    pub time_zone: String,
    pub extra_float_digits: i32,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct TransactionSettings {
    pub isolation: IsolationLevel,
    pub read_only: bool,
}

/// The settings in force, and those to return to.
#[derive(Clone)]
pub(crate) struct SettingsState {
    current: Rc<Settings>,
    /// What a commit leaves: `current` without SET LOCAL and without the transaction's own modes.
    lasting: Rc<Settings>,
    /// What RESET returns to.
    initial: Rc<Settings>,
    /// Whether the transaction has read anything, after which its isolation level is fixed.
    has_snapshot: bool,
}

impl Settings {
    /// Gives the canonical name too.
    pub fn get<'a>(&'a self, name: &'a str) -> Result<(&'a str, &'a str)> {
        let changed = self.changed.get(&name.to_ascii_lowercase());
        match (Definition::find(name), changed) {
            (Some(definition), _) => Ok((definition.name, self.value_of(definition))),
            (None, Some(value)) => Ok((name, value)),
            (None, None) => Err(unrecognized(name)),
        }
    }

    /// The name, value and description of each built-in setting.
    pub fn all(&self) -> impl Iterator<Item = (&'static str, &str, &'static str)> {
        let definitions = DEFINITIONS.iter().filter(|setting| !setting.hidden);
        definitions.map(|setting| (setting.name, self.value_of(setting), setting.description))
    }

    pub(super) fn reportable(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let definitions = DEFINITIONS.iter().filter(|setting| setting.reported);
        definitions.map(|setting| (setting.name, self.value_of(setting)))
    }

    fn value_of(&self, definition: &Definition) -> &str {
        match definition.name {
            "transaction_isolation" => isolation_name(self.transaction.isolation),
            "transaction_read_only" => syntax::on_or_off(self.transaction.read_only),
            "session_authorization" => &self.user,
            name => {
                let changed = self.changed.get(&name.to_ascii_lowercase());
                changed.map_or(definition.default, String::as_str)
            }
        }
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let canonical = match Definition::find(name) {
            Some(definition) => definition.apply(self, value)?,
            // Applications keep their own values under dotted names.
            None if name.contains('.') && !name.to_ascii_lowercase().starts_with("albireo.") => {
                value.to_owned()
            }
            None => return Err(unrecognized(name)),
        };
        self.changed.insert(name.to_ascii_lowercase(), canonical);
        Ok(())
    }
}

impl SettingsState {
    pub fn new(role: &Role, startup: &[(String, String)]) -> Result<Self> {
        let transaction = TransactionSettings {
            isolation: IsolationLevel::ReadCommitted,
            read_only: false,
        };
        let format = FormatSettings::default();
        let mut settings = Settings {
            changed: BTreeMap::new(),
            user: role.name.as_str().into(),
            plan: Arc::new(PlanSettings {
                role: role.oid,
                search_path: vec![role.name.clone(), "public".to_owned()],
                engine: EngineChoice::Auto,
                time_zone: format.zone.name().to_owned(),
                extra_float_digits: format.extra_float_digits,
            }),
            format,
            distribution: Distribution::Auto,
            statement_timeout: None,
            lock_timeout: None,
            locking: Locking::Pessimistic,
            least_severity: Some(Severity::Notice),
            transaction,
            default_transaction: transaction,
        };
        for (name, value) in startup {
            settings.set(name, value)?;
        }
        settings.transaction = settings.default_transaction;
        let settings = Rc::new(settings);
        Ok(Self {
            current: settings.clone(),
            lasting: settings.clone(),
            initial: settings,
            has_snapshot: false,
        })
    }

    pub fn current(&self) -> &Rc<Settings> {
        &self.current
    }

    /// `None` resets it.
    pub fn set(&mut self, name: &str, value: Option<&str>, local: bool) -> Result<()> {
        if value.is_none() && matches!(name, "transaction_isolation" | "transaction_read_only") {
            let message = format!("parameter \"{name}\" cannot be reset");
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        let initial = self.initial.clone();
        let value = value.unwrap_or_else(|| initial.get(name).map_or("", |(_, value)| value));
        let mut current = Settings::clone(&self.current);
        current.set(name, value)?;
        self.check_modes(current.transaction)?;
        if !local {
            let lasting = Rc::make_mut(&mut self.lasting);
            lasting.set(name, value)?;
            lasting.transaction = lasting.default_transaction;
        }
        self.current = Rc::new(current);
        Ok(())
    }

    pub fn reset_all(&mut self) {
        let transaction = self.current.transaction;
        self.lasting = self.initial.clone();
        self.current = self.initial.clone();
        if self.current.transaction != transaction {
            Rc::make_mut(&mut self.current).transaction = transaction;
        }
    }

    pub(super) fn note_snapshot(&mut self) {
        self.has_snapshot = true;
    }

    pub(super) fn commit(&mut self) {
        self.current = self.lasting.clone();
        self.has_snapshot = false;
    }

    /// Returns to an earlier state of the same transaction, which keeps its snapshot and so its level.
    pub(super) fn restore(&mut self, earlier: &Self) {
        let isolation = self.current.transaction.isolation;
        self.current = earlier.current.clone();
        self.lasting = earlier.lasting.clone();
        if self.has_snapshot && self.current.transaction.isolation != isolation {
            Rc::make_mut(&mut self.current).transaction.isolation = isolation;
        }
    }

    fn check_modes(&self, wanted: TransactionSettings) -> Result<()> {
        let present = self.current.transaction;
        let message = if !self.has_snapshot {
            return Ok(());
        } else if wanted.isolation != present.isolation {
            "SET TRANSACTION ISOLATION LEVEL must be called before any query"
        } else if present.read_only && !wanted.read_only {
            "transaction read-write mode must be set before any query"
        } else {
            return Ok(());
        };
        Err(Error::new(SqlState::ACTIVE_SQL_TRANSACTION, message))
    }
}

/// The text that `SET name = a, b` gives a setting.
pub(super) fn join_values(name: &str, values: &[String]) -> Result<String> {
    match (name, values) {
        ("search_path", _) => {
            let quoted = values
                .iter()
                .map(|schema| albireo_sql::quote_identifier(schema));
            Ok(quoted.collect::<Vec<_>>().join(", "))
        }
        ("datestyle", _) | (_, [_]) => Ok(values.join(", ")),
        _ => Err(Error::new(
            SqlState::INVALID_PARAMETER_VALUE,
            format!("SET {name} takes only one argument"),
        )),
    }
}

fn unrecognized(name: &str) -> Error {
    if is_only_in_postgresql(&name.to_ascii_lowercase()) {
        return Error::unsupported(format!("the setting \"{name}\""));
    }
    Error::new(
        SqlState::UNDEFINED_OBJECT,
        format!("unrecognized configuration parameter \"{name}\""),
    )
}
