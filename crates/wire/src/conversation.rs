//! The simple and extended query protocols.
//!
//! Replies gather in the link's buffer, and go out in one write at each Sync, Flush or simple query.
//! After an error in the extended protocol, messages are skipped up to the next Sync.

use std::ops::ControlFlow;

use albireo_engine::{Field, Progress, Session, fiber};
use albireo_types::{Error, Result, SqlState};
use bytes::BytesMut;
use pgwire::messages::data::ParameterDescription;

use crate::backend::{Level, Signal};
use crate::frontend::{Body, Request, Target, violation};
use crate::link::{Link, shutting_down};

pub(crate) struct Conversation<'a, 'socket> {
    link: &'a mut Link<'socket>,
    session: Session,
    skipping_to_sync: bool,
}

impl<'a, 'socket> Conversation<'a, 'socket> {
    /// Serves the client until it says goodbye. An error ends the connection.
    pub async fn run(link: &'a mut Link<'socket>, session: Session) -> Result<()> {
        let mut conversation = Conversation {
            link,
            session,
            skipping_to_sync: false,
        };
        conversation.ready_for_query();
        loop {
            // Waiting outside the fiber lets idle connections do without a stack.
            let first = conversation.link.message().await?;
            if fiber::run(|| conversation.serve_buffered(first))
                .await?
                .is_break()
            {
                return Ok(());
            }
        }
    }

    fn serve_buffered(&mut self, first: (Request, BytesMut)) -> Result<ControlFlow<()>> {
        let mut next = Some(first);
        while let Some((request, body)) = next {
            match request {
                Request::Terminate => return Ok(ControlFlow::Break(())),
                Request::Password => return Err(violation("unexpected password message")),
                Request::Sync => self.skipping_to_sync = false,
                _ => {}
            }
            if !self.skipping_to_sync {
                self.serve(request, &body)?;
            }
            next = self.link.buffered_message()?;
        }
        Ok(ControlFlow::Continue(()))
    }

    fn serve(&mut self, request: Request, body: &[u8]) -> Result<()> {
        let ends_batch = matches!(
            request,
            Request::Query | Request::Sync | Request::FunctionCall
        );
        if let Err(error) = self.dispatch(request, body) {
            self.report(error)?;
            self.skipping_to_sync = !ends_batch;
        }
        if ends_batch {
            self.ready_for_query();
        }
        if ends_batch || request == Request::Flush {
            fiber::wait(self.link.flush())
        } else {
            self.link.flush_if_full()
        }
    }

    fn dispatch(&mut self, request: Request, body: &[u8]) -> Result<()> {
        let Conversation { link, session, .. } = self;
        match request {
            Request::Query => session.simple_query(Body::decode(body, Body::string)?, *link)?,
            Request::Parse => {
                let parse = Body::decode(body, Body::parse)?;
                session.parse(parse.statement, parse.sql, &parse.types)?;
                link.output.signal(Signal::ParseComplete);
            }
            Request::Bind => {
                let bind = Body::decode(body, Body::bind)?;
                session.bind(
                    bind.portal,
                    bind.statement,
                    &bind.parameter_formats,
                    &bind.parameters,
                    &bind.result_formats,
                )?;
                link.output.signal(Signal::BindComplete);
            }
            Request::Describe => self.describe(Body::decode(body, Body::target)?)?,
            Request::Execute => {
                let execute = Body::decode(body, Body::execute)?;
                if session.execute(execute.portal, execute.max_rows, *link)? == Progress::Suspended
                {
                    link.output.signal(Signal::PortalSuspended);
                }
            }
            Request::Close => {
                match Body::decode(body, Body::target)? {
                    Target::Statement(name) => session.close_statement(name),
                    Target::Portal(name) => session.close_portal(name),
                }
                link.output.signal(Signal::CloseComplete);
            }
            Request::Flush => Body::decode(body, |_| Ok(()))?,
            Request::Sync => {
                Body::decode(body, |_| Ok(()))?;
                session.sync()?;
            }
            Request::FunctionCall => return Err(Error::unsupported("the function call message")),
            // The rest of a COPY that failed before the client had sent it all.
            Request::CopyData | Request::CopyDone | Request::CopyFail => {}
            // These end the connection before they get here.
            Request::Password | Request::Terminate => {}
        }
        Ok(())
    }

    fn describe(&mut self, target: Target<'_>) -> Result<()> {
        let fields = match target {
            Target::Portal(name) => self.session.describe_portal(name)?,
            Target::Statement(name) => {
                let (parameters, fields) = self.session.describe_statement(name)?;
                let types = parameters.iter().map(|parameter| parameter.oid()).collect();
                self.link.output.pgwire(&ParameterDescription::new(types))?;
                fields
            }
        };
        let fields: Option<&[Field]> = fields.as_deref();
        match fields {
            Some(fields) => self.link.output.row_description(fields),
            None => self.link.output.signal(Signal::NoData),
        }
        Ok(())
    }

    /// Sends a statement's error, or returns the error that ends the connection.
    #[cold]
    fn report(&mut self, error: Error) -> Result<()> {
        self.session.fail();
        if let Some(failure) = self.link.failure.take() {
            return Err(failure);
        }
        if error.state == SqlState::ADMIN_SHUTDOWN {
            return Err(shutting_down());
        }
        if error.state.as_str().starts_with("XX") {
            tracing::error!("statement failed: {error:?}");
        }
        self.link.output.report(Level::Error, &error);
        Ok(())
    }

    fn ready_for_query(&mut self) {
        self.session.report_settings(self.link);
        self.link.output.ready_for_query(self.session.status());
    }
}
