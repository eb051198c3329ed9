//! One client's connection: its settings, transaction, prepared statements and portals.

mod context;
mod control;
mod dispatch;
mod explain;
mod extended;
mod functions;
mod output;
mod planning;
mod portal;
mod settings;
mod simple;
mod steering;
mod transaction;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use albireo_schema::Role;
use albireo_sql::Fingerprint;
use albireo_types::{Error, Oid, Result};
use hashbrown::HashMap;

pub(crate) use self::context::{Context, shows_as_name};
use self::extended::NamedStatement;
use self::output::Output;
pub(crate) use self::planning::{PlanCache, optimize};
use self::portal::Portal;
pub(crate) use self::settings::{SERVER_VERSION, Settings, SettingsState};
use self::transaction::Block;
pub(crate) use self::transaction::require_same_definition;
use crate::client::{Client, Severity, TransactionStatus};
use crate::engine::Shared;
use crate::interrupt::{Interrupt, Watchdog};
use crate::statistics::Observations;

/// Dropping it rolls back its transaction. Methods that run statements must be called on a fiber.
pub struct Session {
    portals: HashMap<String, Portal>,
    block: Option<Block>,
    statements: HashMap<String, NamedStatement>,
    state: Rc<SessionState>,
    fingerprint: Fingerprint,
    /// The settings that the client was last told.
    reported: Option<Rc<Settings>>,
}

/// The part of a session that its running statements reach.
pub(crate) struct SessionState {
    pub engine: Arc<Shared>,
    pub process_id: i32,
    pub role: Oid,
    pub user: String,
    pub watchdog: Rc<Watchdog>,
    pub settings: RefCell<SettingsState>,
    pub scans: ScanCounts,
    /// For the statistics, once the transaction commits.
    pub observations: RefCell<Observations>,
    /// What `nextval` last gave for each sequence, and for which one it was last called.
    sequence_values: RefCell<HashMap<Oid, i64>>,
    last_sequence: Cell<Option<Oid>>,
}

/// How many scans of each kind the session has started.
#[derive(Default)]
pub(crate) struct ScanCounts {
    pub rows: Cell<i64>,
    pub index: Cell<i64>,
    pub columns: Cell<i64>,
}

impl Session {
    pub(crate) fn new(
        engine: Arc<Shared>,
        role: &Role,
        process_id: i32,
        settings: &[(String, String)],
    ) -> Result<Self> {
        let state = SessionState {
            engine,
            process_id,
            role: role.oid,
            user: role.name.clone(),
            watchdog: Rc::default(),
            settings: RefCell::new(SettingsState::new(role, settings)?),
            scans: ScanCounts::default(),
            observations: RefCell::default(),
            sequence_values: RefCell::default(),
            last_sequence: Cell::new(None),
        };
        Ok(Self {
            portals: HashMap::new(),
            block: None,
            statements: HashMap::new(),
            state: Rc::new(state),
            fingerprint: Fingerprint::default(),
            reported: None,
        })
    }

    pub fn process_id(&self) -> i32 {
        self.state.process_id
    }

    pub fn interrupt(&self) -> Arc<Interrupt> {
        self.state.watchdog.interrupt.clone()
    }

    pub fn status(&self) -> TransactionStatus {
        self.block
            .as_ref()
            .map_or(TransactionStatus::Idle, Block::status)
    }

    /// Tells the client of the settings that it follows and that have changed: all of them at first.
    pub fn report_settings(&mut self, client: &mut dyn Client) {
        let settings = self.settings();
        if self
            .reported
            .as_ref()
            .is_some_and(|reported| Rc::ptr_eq(reported, &settings))
        {
            return;
        }
        for (name, value) in settings.reportable() {
            let known = self
                .reported
                .as_ref()
                .and_then(|reported| reported.get(name).ok());
            if known.is_none_or(|(_, known)| known != value) {
                client.setting(name, value);
            }
        }
        self.reported = Some(settings);
    }

    fn settings(&self) -> Rc<Settings> {
        self.state.settings.borrow().current().clone()
    }

    fn notify(&self, output: &mut Output<'_>, severity: Severity, notice: &Error) {
        if self
            .settings()
            .least_severity
            .is_some_and(|least| severity >= least)
            && let Ok(client) = output.client()
        {
            client.notice(severity, notice);
        }
    }

    fn start_timer(&self) {
        let timeout = self.state.settings.borrow().current().statement_timeout;
        self.state.watchdog.start_statement(timeout);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.abandon();
    }
}
