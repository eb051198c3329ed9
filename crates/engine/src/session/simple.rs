//! The simple query protocol: text in, rows out, and a commit at the end.

use albireo_sql::{Fingerprint, Literal};
use albireo_types::{Error, Result, Type, Value};
use smallvec::SmallVec;

use super::output::Output;
use super::planning::Prepared;
use super::{Context, Session};
use crate::client::{Client, CommandTag};

impl Session {
    pub fn simple_query(&mut self, text: &str, client: &mut dyn Client) -> Result<()> {
        self.close_statement("");
        self.close_portal("");
        self.start_timer();
        let tag = match self.run_by_shape(text, client)? {
            Some(tag) => Some(tag),
            None => self.run_text(text, client)?,
        };
        // The last statement is not complete until its implicit transaction has committed.
        self.sync()?;
        match tag {
            Some(tag) => client.complete(tag),
            None => client.empty(),
        }
    }

    /// Gives the last statement's tag.
    fn run_text(&mut self, text: &str, client: &mut dyn Client) -> Result<Option<CommandTag>> {
        let (state, settings) = (self.state.clone(), self.settings());
        let plans = &state.engine.plans;
        let prepared = match plans.get(text, &[], &settings.plan) {
            Some(prepared) => prepared,
            None => {
                let mut statements = albireo_sql::parse(text)?;
                if statements.len() > 1 {
                    return self.run_several(statements, client);
                }
                plans.remember(text, statements.pop(), &[], &settings.plan)
            }
        };
        if prepared.parsed.is_none() {
            return Ok(None);
        }
        self.run(&prepared, &[], &[], &mut Output::undescribed(client))
            .map(Some)
    }

    fn run_several(
        &mut self,
        statements: Vec<albireo_sql::Parsed>,
        client: &mut dyn Client,
    ) -> Result<Option<CommandTag>> {
        let mut last_tag = None;
        for parsed in statements {
            if let Some(tag) = last_tag {
                client.complete(tag)?;
                self.start_timer();
            }
            self.block().shared = true;
            let prepared = Prepared::new(Some(parsed), &[], &self.settings().plan);
            last_tag = Some(self.run(&prepared, &[], &[], &mut Output::undescribed(client))?);
        }
        Ok(last_tag)
    }

    /// Runs a statement through the plan for its shape, with its literals as parameters. `None` if that
    /// cannot be done: then nothing has happened, and the text itself gives the answer or the right error.
    fn run_by_shape(&mut self, text: &str, client: &mut dyn Client) -> Result<Option<CommandTag>> {
        let mut fingerprint = std::mem::take(&mut self.fingerprint);
        let mut result = Ok(None);
        if self.require_not_failed().is_ok() && fingerprint.read(text) {
            result = self.run_shape(&fingerprint, client);
        }
        self.fingerprint = fingerprint;
        result
    }

    fn run_shape(
        &mut self,
        fingerprint: &Fingerprint,
        client: &mut dyn Client,
    ) -> Result<Option<CommandTag>> {
        let plans = &self.state.engine.plans;
        let Ok(prepared) = plans.prepare(
            fingerprint.shape(),
            fingerprint.types(),
            &self.settings().plan,
        ) else {
            return Ok(None);
        };
        let mut output = Output::undescribed(client);
        loop {
            let started = self
                .start_or_continue(&prepared, None)
                .and_then(|(context, planned)| {
                    let values =
                        literal_values(fingerprint.literals(), &planned.parameters, &context)?;
                    Ok((context, planned, values))
                });
            let (context, planned, values) = match started {
                Err(error) if blames_text(&error) && !output.is_described() => return Ok(None),
                started => started?,
            };
            if let Some(tag) = self.attempt(&context, &planned, &values, &mut output)? {
                return Ok(Some(tag));
            }
        }
    }
}

fn literal_values(
    literals: &[Literal],
    types: &[Type],
    context: &Context,
) -> Result<SmallVec<[Value; 8]>> {
    let values = literals
        .iter()
        .zip(types)
        .map(|(literal, ty)| match literal {
            Literal::Value(value) => Ok(value.clone()),
            Literal::Text(literal) => context.parse(literal, *ty),
        });
    values.collect()
}

/// As opposed to a wait that was cancelled or deadlocked, or a fault of the node.
fn blames_text(error: &Error) -> bool {
    !matches!(&error.state.as_str()[..2], "40" | "53" | "55" | "57" | "58")
}
