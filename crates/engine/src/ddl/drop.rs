//! DROP, and what depends on the dropped.

use std::collections::BTreeSet;

use albireo_schema::{Relation, Table};
use albireo_txn::TableLock;
use albireo_types::{Error, Oid, Result, SqlState};
use itertools::Itertools;

use super::Definer;
use crate::catalog::{Change, Key, SPACE};
use crate::store::{index_space, table_spaces};

/// Something outside the dropped set that needs something in it.
struct Dependent {
    /// A view, or a table with a default or check.
    relation: Relation,
    description: String,
    on: Oid,
}

impl Definer<'_> {
    pub(super) fn drop_relations(&mut self, relations: &[Relation], cascade: bool) -> Result<()> {
        let mut doomed = BTreeSet::new();
        for relation in relations {
            match relation {
                Relation::Index(table, position) => self.drop_index(table, *position)?,
                Relation::System(view) => {
                    let message =
                        format!("permission denied: \"{}\" is a system catalog", view.name);
                    return Err(Error::new(SqlState::INSUFFICIENT_PRIVILEGE, message));
                }
                _ => {
                    doomed.insert(relation.oid());
                }
            }
        }
        self.drop_with_dependents(doomed, cascade, Vec::new())
    }

    pub(super) fn drop_schemas(&mut self, namespaces: &[Oid], cascade: bool) -> Result<()> {
        let mut doomed = BTreeSet::new();
        let mut cascaded = Vec::new();
        for oid in namespaces {
            self.lock(*oid, TableLock::Exclusive)?;
            let name = self.catalog.namespace_name(*oid);
            if self
                .catalog
                .namespace(*oid)
                .is_some_and(|schema| schema.is_system())
            {
                let message = format!(
                    "cannot drop schema {name} because it is required by the database system"
                );
                return Err(Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message));
            }
            let members = self
                .catalog
                .relations()
                .filter(|member| member.namespace() == *oid);
            let members = members.filter(|member| stands_alone(member)).collect_vec();
            if !cascade && !members.is_empty() {
                let lines = members
                    .iter()
                    .map(|member| format!("{} depends on schema {name}", describe(member)));
                return Err(still_needed(&format!("schema {name}"), lines));
            }
            doomed.extend(members.iter().map(|member| member.oid()));
            cascaded.extend(members.into_iter().map(describe));
        }
        self.drop_with_dependents(doomed, cascade, cascaded)?;
        namespaces
            .iter()
            .for_each(|oid| self.change(Change::Remove(*oid)));
        Ok(())
    }

    fn drop_index(&mut self, table: &Table, position: usize) -> Result<()> {
        let index = &table.indexes[position];
        if index.is_constraint() {
            let constraint = format!("constraint {} on table {}", index.name, table.name);
            let message = format!(
                "cannot drop index {} because {constraint} requires it",
                index.name
            );
            let error = Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message);
            return Err(error.with_hint(format!("You can drop {constraint} instead.")));
        }
        self.lock(table.oid, TableLock::Exclusive)?;
        // This statement may have dropped another of its indexes already.
        let mut table = self
            .catalog
            .table(table.oid)
            .map_or(table, |newer| newer)
            .clone();
        table.indexes.retain(|kept| kept.oid != index.oid);
        self.put_table(&table);
        self.discard(index_space(&table, index))
    }

    fn drop_with_dependents(
        &mut self,
        mut doomed: BTreeSet<Oid>,
        cascade: bool,
        mut cascaded: Vec<String>,
    ) -> Result<()> {
        let mut locked = BTreeSet::new();
        // Each round locks what the last one found, after which nothing new can come to depend on that.
        while locked != doomed {
            for oid in doomed.difference(&locked) {
                self.lock(*oid, TableLock::Exclusive)?;
            }
            locked.clone_from(&doomed);
            doomed.extend(self.owned_sequences(&locked));
            for dependent in self.dependents(&locked) {
                if !cascade {
                    return Err(self.refusal(&locked));
                }
                match &dependent.relation {
                    Relation::Table(table) => self.detach(table.oid, dependent.on)?,
                    view => {
                        doomed.insert(view.oid());
                    }
                }
                cascaded.push(dependent.description);
            }
        }
        for oid in doomed {
            self.remove(oid)?;
        }
        self.report_cascade(&cascaded);
        Ok(())
    }

    fn owned_sequences(&self, tables: &BTreeSet<Oid>) -> Vec<Oid> {
        let owned = self.catalog.relations().filter(|relation| {
            matches!(relation, Relation::Sequence(sequence)
                if sequence.owned_by.is_some_and(|(table, _)| tables.contains(&table)))
        });
        owned.map(Relation::oid).collect()
    }

    fn dependents(&self, doomed: &BTreeSet<Oid>) -> Vec<Dependent> {
        let mut dependents = Vec::new();
        for relation in self
            .catalog
            .relations()
            .filter(|other| !doomed.contains(&other.oid()))
        {
            let mut note = |description: String, uses: &dyn Fn(Oid) -> bool| {
                if let Some(on) = doomed.iter().copied().find(|oid| uses(*oid)) {
                    let relation = relation.clone();
                    dependents.push(Dependent {
                        relation,
                        description,
                        on,
                    });
                }
            };
            match relation {
                Relation::View(view) => note(describe(relation), &|oid| view.query.uses(oid)),
                Relation::Table(table) => {
                    for (column, default) in table
                        .columns
                        .iter()
                        .filter_map(|column| Some((column, column.default.as_ref()?)))
                    {
                        let description = format!(
                            "default value for column {} of table {}",
                            column.name, table.name
                        );
                        note(description, &|oid| default.uses(oid));
                    }
                    for check in &table.checks {
                        let description =
                            format!("constraint {} on table {}", check.name, table.name);
                        note(description, &|oid| check.condition.uses(oid));
                    }
                }
                _ => {}
            }
        }
        dependents
    }

    /// Takes from a table whatever needs the dropped relation.
    fn detach(&mut self, table: Oid, dropped: Oid) -> Result<()> {
        self.lock(table, TableLock::Exclusive)?;
        let Some(mut table) = self.catalog.table(table).map(|table| Table::clone(table)) else {
            return Ok(());
        };
        for column in &mut table.columns {
            column.default.take_if(|default| default.uses(dropped));
        }
        table.checks.retain(|check| !check.condition.uses(dropped));
        self.put_table(&table);
        Ok(())
    }

    fn remove(&mut self, oid: Oid) -> Result<()> {
        match self.catalog.relation(oid).cloned() {
            Some(Relation::Table(table)) => {
                self.release_followers(&table)?;
                table_spaces(&table).try_for_each(|space| self.discard(space))?
            }
            Some(Relation::Sequence(sequence)) => {
                let position = Key::Sequence(oid, sequence.generation).bytes();
                self.context.access.delete(SPACE, &position)?;
            }
            _ => {}
        }
        self.change(Change::Remove(oid));
        Ok(())
    }

    fn refusal(&self, doomed: &BTreeSet<Oid>) -> Error {
        let dependents = self.dependents(doomed);
        let named = |oid| self.catalog.relation(oid).map(describe).unwrap_or_default();
        let needed = dependents
            .first()
            .map(|first| named(first.on))
            .unwrap_or_default();
        let lines = dependents.iter().map(|dependent| {
            format!(
                "{} depends on {}",
                dependent.description,
                named(dependent.on)
            )
        });
        still_needed(&needed, lines)
    }

    fn report_cascade(&mut self, cascaded: &[String]) {
        let mut lines = cascaded
            .iter()
            .map(|object| format!("drop cascades to {object}"));
        match cascaded.len() {
            0 => {}
            1 => self.notice(&lines.join("")),
            count => {
                let message = format!("drop cascades to {count} other objects");
                let notice = Error::new(SqlState::SUCCESSFUL_COMPLETION, message);
                self.notices.push(notice.with_detail(lines.join("\n")));
            }
        }
    }
}

/// False for what goes with its table.
fn stands_alone(relation: &Relation) -> bool {
    match relation {
        Relation::Index(..) => false,
        Relation::Sequence(sequence) => sequence.owned_by.is_none(),
        _ => true,
    }
}

fn describe(relation: &Relation) -> String {
    format!(
        "{} {}",
        relation.noun(),
        albireo_sql::quote_identifier(relation.name())
    )
}

fn still_needed(object: &str, mut dependencies: impl Iterator<Item = String>) -> Error {
    let message = format!("cannot drop {object} because other objects depend on it");
    Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)
        .with_detail(dependencies.join("\n"))
        .with_hint("Use DROP ... CASCADE to drop the dependent objects too.")
}
