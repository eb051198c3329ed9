//! The settings that exist, and what each does.

use std::sync::Arc;

use albireo_sql::IsolationLevel;
use albireo_sql::optimizer::EngineChoice;
use albireo_txn::Locking;
use albireo_types::{Error, Result, SqlState, TimeZone};

use super::Settings;
use super::syntax::{Input, on_or_off};
use crate::analytic::Distribution;
use crate::client::Severity;

/// The PostgreSQL release whose behaviour we follow.
pub(crate) const SERVER_VERSION: &str = "18.0";

const ISOLATION_LEVELS: [(&str, IsolationLevel); 4] = [
    ("read uncommitted", IsolationLevel::ReadUncommitted),
    ("read committed", IsolationLevel::ReadCommitted),
    ("repeatable read", IsolationLevel::RepeatableRead),
    ("serializable", IsolationLevel::Serializable),
];

pub(super) struct Definition {
    pub name: &'static str,
    pub default: &'static str,
    pub description: &'static str,
    /// Whether clients are told of changes.
    pub reported: bool,
    /// Whether SHOW ALL leaves it out.
    pub hidden: bool,
    effect: Effect,
}

enum Effect {
    /// A fact about the server.
    ReadOnly,
    /// PostgreSQL has other values, and we have only the default.
    OnlyDefault,
    /// Checks a value, puts it into force, and gives its canonical text.
    Apply(fn(&mut Settings, Input<'_>) -> Result<String>),
}

const fn setting(
    name: &'static str,
    default: &'static str,
    description: &'static str,
    effect: Effect,
) -> Definition {
    Definition {
        name,
        default,
        description,
        reported: false,
        hidden: false,
        effect,
    }
}

use Effect::{Apply, OnlyDefault, ReadOnly};

pub(super) static DEFINITIONS: &[Definition] = &[
    setting(
        "albireo.distribute",
        "auto",
        "Whether reports run on several nodes.",
        Apply(distribute),
    )
    .hidden(),
    setting(
        "albireo.engine",
        "auto",
        "The store that queries read.",
        Apply(engine),
    ),
    setting(
        "albireo.lock_mode",
        "pessimistic",
        "When writers take their locks.",
        Apply(lock_mode),
    ),
    setting(
        "application_name",
        "",
        "The client's name for itself.",
        Apply(any_text),
    )
    .reported(),
    setting(
        "bytea_output",
        "hex",
        "The text form of bytea.",
        OnlyDefault,
    ),
    setting(
        "client_encoding",
        "UTF8",
        "The client's character set.",
        Apply(encoding),
    )
    .reported(),
    setting(
        "client_min_messages",
        "notice",
        "The least severe message sent.",
        Apply(messages),
    ),
    setting(
        "DateStyle",
        "ISO, MDY",
        "The text form of dates.",
        Apply(date_style),
    )
    .reported(),
    setting(
        "default_transaction_isolation",
        "read committed",
        "The isolation level of new transactions.",
        Apply(|settings, input| {
            input.choose(
                &ISOLATION_LEVELS,
                &mut settings.default_transaction.isolation,
            )
        }),
    ),
    setting(
        "default_transaction_read_only",
        "off",
        "Whether new transactions are read-only.",
        Apply(|settings, input| switch(input, &mut settings.default_transaction.read_only)),
    )
    .reported(),
    setting(
        "extra_float_digits",
        "1",
        "The digits shown of floats.",
        Apply(float_digits),
    ),
    setting(
        "idle_in_transaction_session_timeout",
        "0",
        "No limit on idle transactions.",
        OnlyDefault,
    ),
    setting(
        "in_hot_standby",
        "off",
        "Whether the node only reads.",
        ReadOnly,
    )
    .reported(),
    setting(
        "integer_datetimes",
        "on",
        "Whether times are exact.",
        ReadOnly,
    )
    .reported(),
    setting(
        "IntervalStyle",
        "postgres",
        "The text form of intervals.",
        OnlyDefault,
    )
    .reported(),
    setting(
        "is_superuser",
        "on",
        "Whether the user is a superuser.",
        ReadOnly,
    )
    .reported(),
    setting(
        "lock_timeout",
        "0",
        "The longest wait for a lock.",
        Apply(|settings, input| input.timeout(&mut settings.lock_timeout)),
    ),
    setting(
        "max_identifier_length",
        "63",
        "The longest name, in bytes.",
        ReadOnly,
    ),
    setting(
        "search_path",
        "\"$user\", public",
        "Where names are looked up.",
        Apply(search_path),
    )
    .reported(),
    setting(
        "server_encoding",
        "UTF8",
        "The character set of stored text.",
        ReadOnly,
    )
    .reported(),
    setting(
        "server_version",
        SERVER_VERSION,
        "The matching PostgreSQL release.",
        ReadOnly,
    )
    .reported(),
    setting(
        "server_version_num",
        "180000",
        "The same, as a number.",
        ReadOnly,
    ),
    setting("session_authorization", "", "The session's user.", ReadOnly).reported(),
    setting(
        "standard_conforming_strings",
        "on",
        "Backslashes are plain text.",
        OnlyDefault,
    )
    .reported(),
    setting(
        "statement_timeout",
        "0",
        "The longest time for a statement.",
        Apply(|settings, input| input.timeout(&mut settings.statement_timeout)),
    ),
    setting(
        "synchronous_commit",
        "on",
        "Commits are durable when acknowledged.",
        OnlyDefault,
    ),
    setting(
        "TimeZone",
        "UTC",
        "The zone in which times are read and shown.",
        Apply(time_zone),
    )
    .reported(),
    setting(
        "transaction_isolation",
        "read committed",
        "The isolation level of this transaction.",
        Apply(|settings, input| {
            input.choose(&ISOLATION_LEVELS, &mut settings.transaction.isolation)
        }),
    ),
    setting(
        "transaction_read_only",
        "off",
        "Whether this transaction is read-only.",
        Apply(|settings, input| switch(input, &mut settings.transaction.read_only)),
    ),
];

/// Parts of the names of PostgreSQL's settings that tune machinery which we do not have, or that choose
/// behaviour which we lack.
const FOREIGN_PREFIXES: &[&str] = &[
    "array_nulls",
    "autovacuum",
    "backslash_",
    "commit_",
    "constraint_",
    "cursor_",
    "deadlock_",
    "debug_",
    "default_",
    "effective_",
    "enable_",
    "geqo",
    "gin_",
    "hash_mem",
    "idle_",
    "jit",
    "lc_",
    "log_",
    "maintenance_",
    "max_",
    "min_parallel_",
    "parallel_",
    "password_",
    "plan_cache_",
    "quote_all_",
    "role",
    "session_",
    "shared_",
    "ssl",
    "synchronize_",
    "tcp_",
    "temp_",
    "track_",
    "transaction_",
    "transform_",
    "vacuum_",
    "wal_",
    "xml",
];
const FOREIGN_SUFFIXES: &[&str] = &["_cost", "_collapse_limit", "work_mem"];

pub(super) fn is_only_in_postgresql(name: &str) -> bool {
    !name.contains('.')
        && (FOREIGN_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
            || FOREIGN_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)))
}

impl Definition {
    pub fn find(name: &str) -> Option<&'static Self> {
        DEFINITIONS
            .iter()
            .find(|setting| setting.name.eq_ignore_ascii_case(name))
    }

    pub fn apply(&self, settings: &mut Settings, text: &str) -> Result<String> {
        let input = Input {
            name: self.name,
            text,
        };
        match self.effect {
            Apply(apply) => apply(settings, input),
            OnlyDefault => {
                let as_switch = input.boolean().map(on_or_off);
                if text.eq_ignore_ascii_case(self.default)
                    || as_switch.is_ok_and(|it| it == self.default)
                {
                    Ok(self.default.to_owned())
                } else {
                    Err(input.unsupported())
                }
            }
            ReadOnly => Err(Error::new(
                SqlState::CANT_CHANGE_RUNTIME_PARAM,
                format!("parameter \"{}\" cannot be changed", self.name),
            )),
        }
    }

    const fn hidden(mut self) -> Self {
        self.hidden = true;
        self
    }

    const fn reported(mut self) -> Self {
        self.reported = true;
        self
    }
}

pub(in crate::session) fn isolation_name(level: IsolationLevel) -> &'static str {
    let named = ISOLATION_LEVELS.iter().find(|(_, named)| *named == level);
    named.map_or("", |(name, _)| name)
}

fn any_text(_: &mut Settings, input: Input<'_>) -> Result<String> {
    Ok(input.text.to_owned())
}

fn switch(input: Input<'_>, target: &mut bool) -> Result<String> {
    *target = input.boolean()?;
    Ok(on_or_off(*target).to_owned())
}

fn distribute(settings: &mut Settings, input: Input<'_>) -> Result<String> {
    let choices = [
        ("auto", Distribution::Auto),
        ("never", Distribution::Never),
        ("always", Distribution::Always),
        ("broadcast", Distribution::Broadcast),
        ("shuffle", Distribution::Shuffle),
    ];
    input.choose(&choices, &mut settings.distribution)
}

fn engine(settings: &mut Settings, input: Input<'_>) -> Result<String> {
    let choices = [
        ("auto", EngineChoice::Auto),
        ("row", EngineChoice::Row),
        ("column", EngineChoice::Column),
    ];
    input.choose(&choices, &mut Arc::make_mut(&mut settings.plan).engine)
}

fn lock_mode(settings: &mut Settings, input: Input<'_>) -> Result<String> {
    let choices = [
        ("pessimistic", Locking::Pessimistic),
        ("optimistic", Locking::Optimistic),
    ];
    input.choose(&choices, &mut settings.locking)
}

fn messages(settings: &mut Settings, input: Input<'_>) -> Result<String> {
    let verbose = [
        "debug5", "debug4", "debug3", "debug2", "debug1", "debug", "log", "notice",
    ];
    let mut choices = verbose.map(|name| (name, Some(Severity::Notice))).to_vec();
    choices.extend([("warning", Some(Severity::Warning)), ("error", None)]);
    input.choose(&choices, &mut settings.least_severity)
}

/// `SQL_ASCII` means that no conversion is wanted, and is what psql asks for in the C locale.
fn encoding(_: &mut Settings, input: Input<'_>) -> Result<String> {
    match input
        .text
        .replace(['-', '_', '\''], "")
        .to_ascii_uppercase()
        .as_str()
    {
        "UTF8" | "UNICODE" => Ok("UTF8".to_owned()),
        "SQLASCII" => Ok("SQL_ASCII".to_owned()),
        _ => Err(input.unsupported()),
    }
}

fn date_style(_: &mut Settings, input: Input<'_>) -> Result<String> {
    let ours = |part: &String| matches!(part.as_str(), "iso" | "mdy" | "us" | "default");
    if input.names()?.iter().all(ours) {
        Ok("ISO, MDY".to_owned())
    } else {
        Err(input.unsupported())
    }
}

fn float_digits(settings: &mut Settings, input: Input<'_>) -> Result<String> {
    let digits = input.text.trim().parse().ok();
    let digits = digits.filter(|digits| (-15..=3).contains(digits));
    let digits: i32 = digits.ok_or_else(|| input.invalid())?;
    settings.format.extra_float_digits = digits;
    Arc::make_mut(&mut settings.plan).extra_float_digits = digits;
    Ok(digits.to_string())
}

fn search_path(settings: &mut Settings, input: Input<'_>) -> Result<String> {
    let mut schemas = input.names()?;
    for schema in schemas.iter_mut().filter(|schema| *schema == "$user") {
        *schema = settings.user.to_string();
    }
    Arc::make_mut(&mut settings.plan).search_path = schemas;
    Ok(input.text.to_owned())
}

fn time_zone(settings: &mut Settings, input: Input<'_>) -> Result<String> {
    let zone = TimeZone::parse(input.text).map_err(|_| input.invalid())?;
    let name = zone.name().to_owned();
    settings.format.zone = zone;
    Arc::make_mut(&mut settings.plan)
        .time_zone
        .clone_from(&name);
    Ok(name)
}
