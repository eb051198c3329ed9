//! Portals: bound statements, whose rows a client may fetch a few at a time.
//!
//! A plain SELECT that is fetched in parts runs on a fiber of its own, which simply stops being resumed
//! when the client has enough. Any other statement runs to its end, and its rows wait in memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use albireo_sql::Statement;
use albireo_types::{Error, Result, SqlState, Value};
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::Session;
use super::dispatch::run_query;
use super::extended::NamedStatement;
use super::output::Output;
use crate::client::{Client, CommandTag, Field, Progress};
use crate::fiber;

/// Each paused portal keeps a fiber's stack mapped.
const MAX_PAUSED_PORTALS: usize = 256;

pub(super) struct Portal {
    statement: NamedStatement,
    parameters: Vec<Value>,
    /// How many savepoints there were when it was bound. Rolling back to one of those closes it.
    pub savepoint_depth: usize,
    state: State,
}

enum State {
    Ready,
    /// Has a query that is not at its end.
    Paused(LocalBoxFuture<'static, Result<CommandTag>>, Mailbox),
    Finished(CommandTag, Option<Mailbox>),
}

/// Rows that were produced and not yet fetched.
#[derive(Clone, Default)]
pub(super) struct Mailbox(Rc<RefCell<VecDeque<Vec<Value>>>>);

impl Portal {
    pub fn new(statement: NamedStatement, parameters: Vec<Value>, savepoint_depth: usize) -> Self {
        Self {
            statement,
            parameters,
            savepoint_depth,
            state: State::Ready,
        }
    }
}

impl Mailbox {
    pub fn put(&self, row: &[Value]) {
        self.0.borrow_mut().push_back(row.to_vec());
    }

    /// No waker is needed: whoever empties it resumes the fiber.
    pub fn wait_until_empty(&self) {
        fiber::wait(poll_fn(|_| {
            if self.is_empty() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        }));
    }

    fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    fn take(&self) -> Option<Vec<Value>> {
        self.0.borrow_mut().pop_front()
    }
}

impl Session {
    pub fn describe_portal(&mut self, name: &str) -> Result<Option<Arc<[Field]>>> {
        let portal = self.portals.get(name).ok_or_else(|| no_portal(name))?;
        Ok(portal.statement.fields.clone())
    }

    pub fn close_portal(&mut self, name: &str) {
        self.portals.remove(name);
    }

    /// A `max_rows` of zero means all.
    pub fn execute(
        &mut self,
        name: &str,
        max_rows: u64,
        client: &mut dyn Client,
    ) -> Result<Progress> {
        let Some((name, mut portal)) = self.portals.remove_entry(name) else {
            self.require_not_failed()?;
            return Err(no_portal(name));
        };
        if portal.statement.prepared.parsed.is_none() {
            client.empty()?;
            self.portals.insert(name, portal);
            return Ok(Progress::Done);
        }
        self.start_timer();
        let gives_rows = portal.statement.fields.is_some();
        let progress = match portal.state {
            State::Ready if max_rows == 0 || !gives_rows => {
                let tag = self.run_portal(
                    &portal,
                    Output::described(client, portal.statement.fields.clone()),
                )?;
                portal.state = State::Finished(tag, None);
                client.complete(tag)?;
                Progress::Done
            }
            State::Finished(..) if !gives_rows => {
                let message = format!("portal \"{name}\" cannot be run");
                return Err(Error::new(
                    SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                    message,
                ));
            }
            _ => self.fetch(&mut portal, max_rows, client)?,
        };
        // A COMMIT or ROLLBACK closes every portal, its own too.
        if let Some(block) = &mut self.block {
            block.shared = true;
            self.portals.insert(name, portal);
        }
        Ok(progress)
    }

    fn run_portal(&mut self, portal: &Portal, mut output: Output<'_>) -> Result<CommandTag> {
        let NamedStatement {
            prepared,
            parameters,
            ..
        } = &portal.statement;
        self.run(prepared, parameters, &portal.parameters, &mut output)
    }

    fn fetch(
        &mut self,
        portal: &mut Portal,
        max_rows: u64,
        client: &mut dyn Client,
    ) -> Result<Progress> {
        self.require_not_failed()?;
        if let State::Ready = portal.state {
            portal.state = self.open(portal, client)?;
        }
        let fields = portal.statement.fields.as_deref().unwrap_or_default();
        let format = self.settings().format.clone();
        let mut sent = 0;
        while max_rows == 0 || sent < max_rows {
            match &mut portal.state {
                State::Paused(_, rows) | State::Finished(_, Some(rows)) if !rows.is_empty() => {
                    client.row(fields, &rows.take().unwrap_or_default(), &format)?;
                    sent += 1;
                }
                State::Paused(query, rows) => {
                    if let Some(tag) = resume(query, rows)? {
                        portal.state = State::Finished(tag, Some(rows.clone()));
                    }
                }
                State::Finished(tag, _) => {
                    client.complete(match *tag {
                        CommandTag::Counted(name, _) => CommandTag::Counted(name, sent),
                        plain => plain,
                    })?;
                    return Ok(Progress::Done);
                }
                State::Ready => return Err(Error::internal("a portal was not opened")),
            }
        }
        Ok(Progress::Suspended)
    }

    fn open(&mut self, portal: &mut Portal, client: &mut dyn Client) -> Result<State> {
        let NamedStatement {
            prepared,
            parameters,
            fields,
        } = portal.statement.clone();
        let rows = Mailbox::default();
        if prepared
            .parsed
            .as_ref()
            .is_some_and(|parsed| parsed.control().is_none())
        {
            let (context, planned) = self.start(&prepared, Some(&parameters))?;
            if matches!(&planned.statement, Statement::Query(query) if query.locked_tables.is_empty())
            {
                self.require_room_to_pause()?;
                let (values, mailbox) = (std::mem::take(&mut portal.parameters), rows.clone());
                let query = fiber::run(move || {
                    let Statement::Query(query) = &planned.statement else {
                        return Err(Error::internal("only a query can be paused"));
                    };
                    let mut output = Output::to_mailbox(None, mailbox, fields);
                    output.start(planned.fields.clone())?;
                    let tag = run_query(&context, &planned, query, &values, &mut output)?;
                    tag.ok_or_else(|| Error::internal("a query without locks asked to restart"))
                });
                return Ok(State::Paused(query.boxed_local(), rows));
            }
        }
        let tag = self.run_portal(
            portal,
            Output::to_mailbox(Some(client), rows.clone(), fields),
        )?;
        Ok(State::Finished(tag, Some(rows)))
    }

    fn require_room_to_pause(&self) -> Result<()> {
        let paused = self
            .portals
            .values()
            .filter(|portal| matches!(portal.state, State::Paused(..)));
        if paused.count() < MAX_PAUSED_PORTALS {
            return Ok(());
        }
        Err(Error::new(
            SqlState::PROGRAM_LIMIT_EXCEEDED,
            format!("a session can have at most {MAX_PAUSED_PORTALS} partly fetched portals"),
        ))
    }
}

/// Runs a paused query until it has a row, or gives its tag if it ends.
fn resume(
    query: &mut LocalBoxFuture<'static, Result<CommandTag>>,
    rows: &Mailbox,
) -> Result<Option<CommandTag>> {
    fiber::wait(poll_fn(|context| match query.poll_unpin(context) {
        Poll::Ready(result) => Poll::Ready(result.map(Some)),
        Poll::Pending if rows.is_empty() => Poll::Pending,
        Poll::Pending => Poll::Ready(Ok(None)),
    }))
}

fn no_portal(name: &str) -> Error {
    Error::new(
        SqlState::INVALID_CURSOR_NAME,
        format!("portal \"{name}\" does not exist"),
    )
}
