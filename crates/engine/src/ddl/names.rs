//! Claiming names, and inventing them as PostgreSQL does.

use albireo_schema::Table;
use albireo_txn::TableLock;
use albireo_types::{Error, Oid, Result, SqlState};

use super::Definer;
use crate::catalog::{Key, SPACE};

const MAX_NAME_BYTES: usize = 63;

impl Definer<'_> {
    /// Waits for any other transaction that is making something of this name.
    pub(super) fn lock_name(&mut self, namespace: Oid, name: &str) -> Result<()> {
        let access = &self.context.access;
        access.lock(
            &access.latest_view()?,
            SPACE,
            &Key::Name(namespace, name).bytes(),
        )?;
        self.refresh()
    }

    /// Reserves a relation's name. False if it is taken and the statement is to be skipped.
    pub(super) fn claim_name(
        &mut self,
        namespace: Oid,
        name: &str,
        if_not_exists: bool,
    ) -> Result<bool> {
        if self.is_free(namespace, name)? {
            return Ok(true);
        }
        let message = format!("relation \"{name}\" already exists");
        self.skip_or_fail(SqlState::DUPLICATE_TABLE, message, if_not_exists)
            .map(|()| false)
    }

    pub(super) fn skip_or_fail(
        &mut self,
        state: SqlState,
        message: String,
        skip: bool,
    ) -> Result<()> {
        if !skip {
            return Err(Error::new(state, message));
        }
        self.notices
            .push(Error::new(state, format!("{message}, skipping")));
        Ok(())
    }

    /// Reserves a name such as `orders_day_idx` for something that belongs to a table.
    pub(super) fn choose_name(
        &mut self,
        table: &Table,
        columns: &str,
        label: &str,
    ) -> Result<String> {
        let mut attempt = 0;
        loop {
            let name = derived_name(&table.name, columns, label, attempt);
            if name != table.name
                && !has_constraint(table, &name)
                && self.is_free(table.namespace, &name)?
            {
                return Ok(name);
            }
            attempt += 1;
        }
    }

    pub(super) fn is_free(&mut self, namespace: Oid, name: &str) -> Result<bool> {
        if let Some(schema) = self
            .catalog
            .namespace(namespace)
            .filter(|schema| schema.is_system())
        {
            let message = format!("permission denied to create \"{}.{name}\"", schema.name);
            return Err(Error::new(SqlState::INSUFFICIENT_PRIVILEGE, message));
        }
        self.lock(namespace, TableLock::Shared)?;
        // A name that is plainly taken is not locked: IF NOT EXISTS should hold nobody up.
        if self.catalog.relation_in(namespace, name).is_none() {
            self.lock_name(namespace, name)?;
        }
        Ok(self.catalog.relation_in(namespace, name).is_none())
    }
}

pub(super) fn has_constraint(table: &Table, name: &str) -> bool {
    table.checks.iter().any(|check| check.name == name)
        || table
            .indexes
            .iter()
            .any(|index| index.is_constraint() && index.name == name)
}

/// Joins the parts with underscores, shortening the longer of the first two until the name fits.
fn derived_name(table: &str, columns: &str, label: &str, attempt: u32) -> String {
    let suffix = match attempt {
        0 => format!("_{label}"),
        _ => format!("_{label}{attempt}"),
    };
    let separator = if columns.is_empty() { "" } else { "_" };
    let (mut table, mut columns) = (table.to_owned(), columns.to_owned());
    while table.len() + separator.len() + columns.len() + suffix.len() > MAX_NAME_BYTES {
        if table.len() > columns.len() {
            table.pop();
        } else {
            columns.pop();
        }
    }
    format!("{table}{separator}{columns}{suffix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_names_fit_and_keep_their_label() {
        assert_eq!(derived_name("orders", "", "pkey", 0), "orders_pkey");
        assert_eq!(derived_name("orders", "a_b", "idx", 2), "orders_a_b_idx2");
        let long = derived_name(&"é".repeat(31), "id", "seq", 0);
        assert_eq!(long, format!("{}_id_seq", "é".repeat(28)));
    }
}
