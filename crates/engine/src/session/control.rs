//! Statements that steer the session: transaction control, SET and SHOW.

use std::sync::Arc;

use albireo_sql::{Control, TransactionModes};
use albireo_types::{Error, Result, SqlState, Value};

use super::Session;
use super::output::Output;
use super::settings::{isolation_name, join_values};
use crate::client::{CommandTag, Field, Severity, TransactionStatus};

/// Whether a failed transaction accepts it.
pub(super) fn ends_failure(control: &Control) -> bool {
    matches!(
        control,
        Control::Commit { .. } | Control::Rollback { .. } | Control::RollbackTo(_)
    )
}

impl Session {
    pub(super) fn control_fields(&self, control: &Control) -> Result<Option<Arc<[Field]>>> {
        Ok(match control {
            Control::Show(Some(name)) => Some([Field::text(self.settings().get(name)?.0)].into()),
            Control::Show(None) => Some(["name", "setting", "description"].map(Field::text).into()),
            _ => None,
        })
    }

    pub(super) fn control(
        &mut self,
        control: &Control,
        output: &mut Output<'_>,
    ) -> Result<CommandTag> {
        if !ends_failure(control) {
            self.require_not_failed()?;
        }
        self.block();
        let tag = match control {
            Control::Begin { modes, start } => {
                if self.block().explicit {
                    let message = "there is already a transaction in progress";
                    self.warn(output, SqlState::ACTIVE_SQL_TRANSACTION, message);
                }
                self.block().explicit = true;
                self.set_modes("transaction", *modes)?;
                if *start { "START TRANSACTION" } else { "BEGIN" }
            }
            Control::Commit { chain } => self.end_block("COMMIT", *chain, output)?,
            Control::Rollback { chain } => self.end_block("ROLLBACK", *chain, output)?,
            Control::Savepoint(name) => {
                self.require_block("SAVEPOINT")?;
                self.savepoint(name);
                "SAVEPOINT"
            }
            Control::Release(name) => {
                self.require_block("RELEASE SAVEPOINT")?;
                self.release_savepoint(name)?;
                "RELEASE"
            }
            Control::RollbackTo(name) => {
                self.require_block("ROLLBACK TO SAVEPOINT")?;
                self.rollback_to_savepoint(name)?;
                "ROLLBACK"
            }
            Control::SetTransaction(modes) => {
                self.warn_outside_block("SET TRANSACTION", output);
                self.set_modes("transaction", *modes)?;
                "SET"
            }
            Control::SetSessionCharacteristics(modes) => {
                self.set_modes("default_transaction", *modes)?;
                "SET"
            }
            Control::Set {
                name,
                values,
                local,
            } => {
                if *local {
                    self.warn_outside_block("SET LOCAL", output);
                }
                let value = (!values.is_empty())
                    .then(|| join_values(name, values))
                    .transpose()?;
                self.set(name, value.as_deref(), *local)?;
                "SET"
            }
            Control::Reset(name) => {
                match name {
                    Some(name) => self.set(name, None, false)?,
                    None => self.state.settings.borrow_mut().reset_all(),
                }
                "RESET"
            }
            Control::Show(name) => {
                output.start(self.control_fields(control)?)?;
                self.show(name.as_deref(), output)?;
                "SHOW"
            }
            Control::Deallocate(Some(name)) => {
                self.statement(name)?;
                self.close_statement(name);
                "DEALLOCATE"
            }
            Control::Deallocate(None) => {
                self.statements.retain(|name, _| name.is_empty());
                "DEALLOCATE ALL"
            }
            Control::DiscardAll => {
                self.require_own_transaction("DISCARD ALL")?;
                self.statements.retain(|name, _| name.is_empty());
                self.state.settings.borrow_mut().reset_all();
                self.state.sequence_values.take();
                self.state.last_sequence.take();
                "DISCARD ALL"
            }
        };
        Ok(CommandTag::Plain(tag))
    }

    pub(super) fn require_own_transaction(&mut self, command: &str) -> Result<()> {
        let block = self.block();
        if !block.explicit && !block.shared {
            return Ok(());
        }
        Err(Error::new(
            SqlState::ACTIVE_SQL_TRANSACTION,
            format!("{command} cannot run inside a transaction block"),
        ))
    }

    fn end_block(
        &mut self,
        command: &'static str,
        chain: bool,
        output: &mut Output<'_>,
    ) -> Result<&'static str> {
        let status = self.status();
        if chain {
            self.require_block(&format!("{command} AND CHAIN"))?;
        } else if status == TransactionStatus::Idle {
            let message = "there is no transaction in progress";
            self.warn(output, SqlState::NO_ACTIVE_SQL_TRANSACTION, message);
        }
        let modes = self.settings().transaction;
        let commits = command == "COMMIT" && status != TransactionStatus::Failed;
        if commits {
            self.commit()?;
        } else {
            self.rollback();
        }
        if chain {
            self.block().explicit = true;
            let modes = TransactionModes {
                isolation: Some(modes.isolation),
                read_only: Some(modes.read_only),
            };
            self.set_modes("transaction", modes)?;
        }
        Ok(if commits { "COMMIT" } else { "ROLLBACK" })
    }

    /// `scope` is the common start of the settings' names.
    fn set_modes(&mut self, scope: &str, modes: TransactionModes) -> Result<()> {
        let local = scope == "transaction";
        if let Some(level) = modes.isolation {
            self.set(
                &format!("{scope}_isolation"),
                Some(isolation_name(level)),
                local,
            )?;
        }
        if let Some(read_only) = modes.read_only {
            self.set(
                &format!("{scope}_read_only"),
                Some(&read_only.to_string()),
                local,
            )?;
        }
        Ok(())
    }

    fn set(&self, name: &str, value: Option<&str>, local: bool) -> Result<()> {
        let isolation = self.settings().transaction.isolation;
        self.state.settings.borrow_mut().set(name, value, local)?;
        let in_savepoint = self
            .block
            .as_ref()
            .is_some_and(|block| block.savepoint_depth() > 0);
        if in_savepoint && self.settings().transaction.isolation != isolation {
            return Err(Error::new(
                SqlState::ACTIVE_SQL_TRANSACTION,
                "SET TRANSACTION ISOLATION LEVEL must not be called in a subtransaction",
            ));
        }
        Ok(())
    }

    fn show(&self, name: Option<&str>, output: &mut Output<'_>) -> Result<()> {
        let settings = self.settings();
        match name {
            Some(name) => output.row(&[settings.get(name)?.1.into()], &settings.format),
            None => settings.all().try_for_each(|(name, value, description)| {
                output.row(
                    &[name, value, description].map(Value::from),
                    &settings.format,
                )
            }),
        }
    }

    fn require_block(&self, command: &str) -> Result<()> {
        match self.status() {
            TransactionStatus::Idle => Err(outside_block(command)),
            _ => Ok(()),
        }
    }

    fn warn_outside_block(&mut self, command: &str, output: &mut Output<'_>) {
        if self.require_own_transaction(command).is_ok() {
            self.notify(output, Severity::Warning, &outside_block(command));
        }
    }

    fn warn(&self, output: &mut Output<'_>, state: SqlState, message: &str) {
        self.notify(output, Severity::Warning, &Error::new(state, message));
    }
}

fn outside_block(command: &str) -> Error {
    Error::new(
        SqlState::NO_ACTIVE_SQL_TRANSACTION,
        format!("{command} can only be used in transaction blocks"),
    )
}
