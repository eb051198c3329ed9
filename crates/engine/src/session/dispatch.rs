//! Runs one statement, whichever protocol brought it.

use std::sync::Arc;

use albireo_schema::Table;
use albireo_sql::plan::{Command, Query};
use albireo_sql::{CopyDirection, Statement};
use albireo_txn::{Isolation, is_schema_changed};
use albireo_types::{Error, Result, SqlState, Type, Value};

use super::output::Output;
use super::planning::{Planned, Prepared};
use super::{Context, Session, explain};
use crate::client::{CommandTag, Severity};
use crate::executor::{Executor, Outcome};
use crate::store::table_spaces;
use crate::{copy, ddl, statistics};

impl Session {
    /// Runs a statement whose parameters, if it has any, are already values of `types`.
    pub(super) fn run(
        &mut self,
        prepared: &Prepared,
        types: &[Type],
        parameters: &[Value],
        output: &mut Output<'_>,
    ) -> Result<CommandTag> {
        if let Some(control) = prepared.parsed.as_ref().and_then(|parsed| parsed.control()) {
            return self.control(control, output);
        }
        self.require_not_failed()?;
        loop {
            let (context, planned) = self.start_or_continue(prepared, Some(types))?;
            if planned.parameters.len() > parameters.len() {
                let message = format!("there is no parameter ${}", planned.parameters.len());
                return Err(Error::new(SqlState::UNDEFINED_PARAMETER, message));
            }
            if let Some(tag) = self.attempt(&context, &planned, parameters, output)? {
                return Ok(tag);
            }
        }
    }

    /// `None` if the statement was undone, and must run again on a new snapshot.
    pub(super) fn attempt(
        &mut self,
        context: &Context,
        planned: &Planned,
        parameters: &[Value],
        output: &mut Output<'_>,
    ) -> Result<Option<CommandTag>> {
        let locked_tables = planned.locked_tables();
        output.start(planned.fields.clone())?;
        // A statement that locks may be planned again, and then give other columns.
        if locked_tables.is_empty() && !context.has_old_view {
            output.announce()?;
        }
        context.access.write_to(&context.view, locked_tables);
        let before = context.access.transaction().savepoint();
        let is_read_committed = context.isolation == Isolation::ReadCommitted;
        match self.perform(context, planned, parameters, output) {
            Ok(Some(tag)) => {
                if !locked_tables.is_empty() {
                    self.keep_view(context);
                }
                return output.announce().map(|()| Some(tag));
            }
            Ok(None) => {}
            // The rule that was broken may have been dropped since.
            Err(error)
                if context.has_old_view && matches!(&error.state.as_str()[..2], "22" | "23") => {}
            Err(error)
                if is_read_committed && is_schema_changed(&error) && !output.has_started_copy() => {
            }
            Err(error) => return Err(error),
        }
        self.block().kept_view = None;
        context.session.watchdog.check()?;
        context.access.transaction().undo_writes(before);
        Ok(None)
    }

    fn perform(
        &mut self,
        context: &Context,
        planned: &Planned,
        parameters: &[Value],
        output: &mut Output<'_>,
    ) -> Result<Option<CommandTag>> {
        Ok(match &planned.statement {
            Statement::Query(query) => run_query(context, planned, query, parameters, output)?,
            Statement::Explain(query, options) => {
                if options.analyze {
                    require_allowed(query, context)?;
                }
                explain::explain(context, query, *options, parameters, output)?
            }
            Statement::Copy(statement) => match &statement.direction {
                CopyDirection::In { query, columns } => {
                    context.require_writable("COPY FROM")?;
                    settle_plan(context, query)?;
                    Some(copy::copy_in(
                        context,
                        query,
                        columns,
                        &statement.format,
                        output.start_copy()?,
                    )?)
                }
                CopyDirection::Out { query } => {
                    require_allowed(query, context)?;
                    settle_plan(context, query)?;
                    let query = planned.query_for(query, context, parameters)?;
                    copy::copy_out(
                        context,
                        &query,
                        parameters,
                        &statement.format,
                        output.start_copy()?,
                    )?
                }
            },
            Statement::Ddl(statement) => {
                let done = ddl::run(context, &self.block().catalog, statement, parameters)?;
                done.map(|done| {
                    self.block().catalog.extend(done.changes);
                    for notice in &done.notices {
                        self.notify(output, Severity::Notice, notice);
                    }
                    done.tag
                })
            }
            Statement::Maintain {
                tables,
                vacuum,
                analyze,
            } => Some(self.maintain(context, tables, *vacuum, *analyze)?),
            Statement::Control(control) => Some(self.control(control, output)?),
        })
    }

    fn maintain(
        &mut self,
        context: &Context,
        tables: &[Arc<Table>],
        vacuum: bool,
        analyze: bool,
    ) -> Result<CommandTag> {
        if vacuum {
            self.require_own_transaction("VACUUM")?;
        }
        let engine = context.engine();
        let all = tables.is_empty().then(|| context.catalog.tables());
        for table in tables.iter().chain(all.into_iter().flatten()) {
            if vacuum {
                for space in table_spaces(table) {
                    context
                        .session
                        .watchdog
                        .wait(engine.database.collect_garbage(space))?;
                }
            }
            if analyze {
                context.observe(
                    table,
                    &statistics::analyze(&context.access, &context.view, table)?,
                );
                context.session.observations.borrow_mut().was_analyzed = true;
            }
        }
        Ok(CommandTag::Plain(if vacuum { "VACUUM" } else { "ANALYZE" }))
    }
}

pub(super) fn run_query(
    context: &Context,
    planned: &Planned,
    query: &Query,
    parameters: &[Value],
    output: &mut Output<'_>,
) -> Result<Option<CommandTag>> {
    require_allowed(query, context)?;
    let query = planned.query_for(query, context, parameters)?;
    let executor = Executor::new(context, &query, parameters);
    let Outcome::Done(rows) = executor.execute(&mut |row| output.result_row(row, context))? else {
        return Ok(None);
    };
    let name = match query.command {
        Command::Select => "SELECT",
        // The zero stands where PostgreSQL once put the new row's OID.
        Command::Insert => "INSERT 0",
        Command::Update => "UPDATE",
        Command::Delete => "DELETE",
    };
    Ok(Some(CommandTag::Counted(name, rows)))
}

/// A COPY cannot be planned again once it has begun, so it locks its tables first.
fn settle_plan(context: &Context, query: &Query) -> Result<()> {
    let mut tables = query.locked_tables.iter();
    tables.try_for_each(|table| context.access.share_table(&context.view, table))
}

fn require_allowed(query: &Query, context: &Context) -> Result<()> {
    if query.locked_tables.is_empty() {
        return Ok(());
    }
    context.require_writable(match query.command {
        Command::Select => "SELECT FOR UPDATE",
        Command::Insert => "INSERT",
        Command::Update => "UPDATE",
        Command::Delete => "DELETE",
    })
}
