//! Where a statement's rows go: straight to the client, or to a portal's mailbox.

use std::sync::Arc;

use albireo_types::{Error, FormatSettings, Result, SqlState, Value};

use super::portal::Mailbox;
use super::{Context, shows_as_name};
use crate::client::{Client, Field};

pub(super) struct Output<'a> {
    /// Absent for a query that outlives the client's request, and so pauses after each row.
    client: Option<&'a mut dyn Client>,
    mailbox: Option<Mailbox>,
    /// What the client expects. A simple query's is learnt when it starts.
    fields: Option<Arc<[Field]>>,
    described: bool,
    copying: bool,
}

impl<'a> Output<'a> {
    pub fn undescribed(client: &'a mut dyn Client) -> Self {
        Self {
            described: false,
            ..Self::described(client, None)
        }
    }

    pub fn described(client: &'a mut dyn Client, fields: Option<Arc<[Field]>>) -> Self {
        Self {
            client: Some(client),
            mailbox: None,
            fields,
            described: true,
            copying: false,
        }
    }

    pub fn to_mailbox(
        client: Option<&'a mut dyn Client>,
        mailbox: Mailbox,
        fields: Option<Arc<[Field]>>,
    ) -> Self {
        Self {
            client,
            mailbox: Some(mailbox),
            fields,
            described: true,
            copying: false,
        }
    }

    pub fn client(&mut self) -> Result<&mut (dyn Client + 'a)> {
        let client = self.client.as_deref_mut();
        client.ok_or_else(|| Error::internal("a paused query has no client"))
    }

    pub fn start_copy(&mut self) -> Result<&mut (dyn Client + 'a)> {
        self.copying = true;
        self.client()
    }

    /// If so, the statement cannot be planned again.
    pub fn has_started_copy(&self) -> bool {
        self.copying
    }

    pub fn is_described(&self) -> bool {
        self.described
    }

    pub fn start(&mut self, fields: Option<Arc<[Field]>>) -> Result<()> {
        if self.described {
            return require_same_types(self.fields.as_deref(), fields.as_deref());
        }
        self.fields = fields;
        Ok(())
    }

    /// Tells the client of the fields, unless it knows them.
    pub fn announce(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.described, true)
            && let Some(fields) = self.fields.clone()
        {
            self.client()?.describe(&fields)?;
        }
        Ok(())
    }

    pub fn row(&mut self, values: &[Value], format: &FormatSettings) -> Result<()> {
        self.announce()?;
        match (&self.mailbox, &mut self.client) {
            (Some(mailbox), client) => {
                mailbox.put(values);
                if client.is_none() {
                    mailbox.wait_until_empty();
                }
                Ok(())
            }
            (None, Some(client)) => {
                client.row(self.fields.as_deref().unwrap_or_default(), values, format)
            }
            (None, None) => Err(Error::internal("a row has nowhere to go")),
        }
    }

    /// A query's row. An object identifier is shown as its name, which only the session knows.
    pub fn result_row(&mut self, values: &[Value], context: &Context) -> Result<()> {
        let fields = self.fields.as_deref().unwrap_or_default();
        let named = |field: &Field| !field.binary && shows_as_name(field.ty);
        if !fields.iter().any(named) {
            return self.row(values, &context.format);
        }
        let mut values = values.to_vec();
        for (field, value) in fields
            .iter()
            .zip(&mut values)
            .filter(|(field, _)| named(field))
        {
            *value = context.name_of(value, field.ty)?;
        }
        self.row(&values, &context.format)
    }
}

fn require_same_types(promised: Option<&[Field]>, actual: Option<&[Field]>) -> Result<()> {
    let (promised, actual) = (promised.unwrap_or_default(), actual.unwrap_or_default());
    if promised
        .iter()
        .map(|field| field.ty)
        .eq(actual.iter().map(|field| field.ty))
    {
        return Ok(());
    }
    Err(Error::new(
        SqlState::FEATURE_NOT_SUPPORTED,
        "cached plan must not change result type",
    ))
}
