//! Which dataspace a table lies in: choosing or making one, resharding, and ending a colocation.

use albireo_schema::{Relation, Table, TableOptions};
use albireo_txn::TableLock;
use albireo_txn::cluster::{DataspaceSpec, RoutingPrefix};
use albireo_types::{DataspaceId, Error, Result, SqlState};
use itertools::Itertools;

use super::Definer;
use crate::catalog::{Key, SPACE};

impl Definer<'_> {
    /// The dataspace that the table's options ask for. A new one that is never committed is freed in the
    /// background.
    pub(super) fn dataspace_for(&mut self, table: &Table) -> Result<DataspaceId> {
        let options = &table.options;
        if let Some(other) = options.colocate_with {
            self.lock(other, TableLock::Shared)?;
            let other = self.catalog.table(other).map(|other| other.dataspace);
            return other.ok_or_else(|| Error::internal("a table is colocated with none"));
        }
        if !options.has_own_dataspace() {
            return Ok(self.catalog.database.dataspace);
        }
        let access = &self.context.access;
        let master = self.context.engine().database.master();
        let id = access.wait(master.create_dataspace(specification(table)))?;
        let key = Key::Dataspace(id).bytes();
        if access
            .lock(&access.latest_view()?, SPACE, &key)?
            .value
            .is_some()
        {
            return Err(Error::new(
                SqlState::SERIALIZATION_FAILURE,
                "the table's new shards were taken for abandoned",
            ));
        }
        access.put(SPACE, &key, &[])?;
        Ok(id)
    }

    /// Rows move if their keys or their shards change. The column copy follows other options by itself.
    pub(super) fn set_options(&mut self, table: &mut Table, options: &TableOptions) -> Result<()> {
        if options.colocate_with == Some(table.oid) {
            let message = format!("table \"{}\" cannot be colocated with itself", table.name);
            return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
        }
        let old = table.clone();
        table.options = options.clone();
        if !options.places_like(&old.options) {
            self.release_followers(&old)?;
            table.dataspace = self.dataspace_for(table)?;
        }
        if table.dataspace != old.dataspace
            || options.shard_by != old.options.shard_by
            || options.column_copy != old.options.column_copy
        {
            self.rewrite(&old, table, |_| Ok(()))?;
        }
        self.put_table(table);
        Ok(())
    }

    /// The tables that are colocated with one that leaves their dataspace stay there, together. The
    /// oldest takes its place, so that their options still say how to make them again.
    pub(super) fn release_followers(&mut self, leaving: &Table) -> Result<()> {
        let followers = self.catalog.tables();
        let followers = followers.filter(|table| table.options.colocate_with == Some(leaving.oid));
        let followers = followers.cloned().collect_vec();
        let Some(heir) = followers.first() else {
            return Ok(());
        };
        let is_passed_on =
            |name: &str| name == "colocate_with" || TableOptions::INHERITED.contains(&name);
        let heir_name = self.context.qualified_name(&Relation::Table(heir.clone()));
        for follower in &followers {
            self.lock(follower.oid, TableLock::Exclusive)?;
            let mut table = Table::clone(follower);
            let options = &mut table.options;
            options.written.retain(|(name, _)| !is_passed_on(name));
            if follower.oid == heir.oid {
                options.colocate_with = leaving.options.colocate_with;
                let written = leaving.options.written.iter();
                options
                    .written
                    .extend(written.filter(|(name, _)| is_passed_on(name)).cloned());
            } else {
                options.colocate_with = Some(heir.oid);
                options
                    .written
                    .push(("colocate_with".to_owned(), heir_name.clone()));
            }
            self.put_table(&table);
        }
        Ok(())
    }
}

fn specification(table: &Table) -> DataspaceSpec {
    let options = &table.options;
    let method = options.shard_by.as_ref().map(|rule| &rule.method);
    let columns = table
        .shard_columns()
        .iter()
        .filter_map(|id| table.column(*id));
    DataspaceSpec {
        split_points: method
            .map(|method| method.split_points())
            .unwrap_or_default(),
        is_exclusive: options.exclusive_dataspace,
        replicas: options.replicas.unwrap_or_default(),
        prefix: match method.map(|method| method.prefix_length()) {
            None => RoutingPrefix::WholeKey,
            Some(Some(length)) => RoutingPrefix::Bytes(length),
            Some(None) => RoutingPrefix::Values(columns.map(|column| column.ty).collect()),
        },
    }
}
