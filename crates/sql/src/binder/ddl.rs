//! Schema changes other than `CREATE TABLE`.

use std::sync::Arc;

use albireo_schema::{Column, ColumnDefault, IndexKey, IndexRole, Relation, Table};
use albireo_types::{ColumnId, Error, Result};
use itertools::Itertools;

use super::Binder;
use super::create_table::{NewConstraint, check_key_count, check_width, output_columns};
use super::options::index_is_global;
use crate::parser::syntax::{
    self, Constraint, ExprKind, Name, ObjectKind, QualifiedName, SortItem,
};
use crate::position::{bail, error, unlocated};
use crate::statement::{AlterAction, Ddl, NewIndex};

impl Binder<'_> {
    pub(super) fn ddl(&mut self, ddl: &syntax::Ddl) -> Result<Ddl> {
        match ddl {
            syntax::Ddl::CreateSchema {
                name,
                if_not_exists,
            } => {
                if name.text.starts_with("pg_") {
                    return Err(error!(
                        RESERVED_NAME,
                        "unacceptable schema name \"{}\"", name.text
                    )
                    .with_detail("The prefix \"pg_\" is reserved for system schemas."));
                }
                Ok(Ddl::CreateSchema {
                    name: name.text.clone(),
                    if_not_exists: *if_not_exists,
                })
            }
            syntax::Ddl::CreateTable(create) => {
                let name = self.new_name(&create.name)?;
                if create.if_not_exists
                    && self
                        .catalog
                        .relation_in(name.namespace, &name.name)
                        .is_some()
                {
                    let tag = match create.contents {
                        syntax::TableContents::Defined { .. } => "CREATE TABLE",
                        syntax::TableContents::Query { .. } => "CREATE TABLE AS",
                    };
                    let notice = format!("relation \"{}\" already exists, skipping", name.name);
                    return Ok(Ddl::Skip { tag, notice });
                }
                Ok(Ddl::CreateTable(Box::new(self.create_table(name, create)?)))
            }
            syntax::Ddl::CreateIndex(create) => self.create_index(create).map_err(unlocated),
            syntax::Ddl::CreateView {
                name,
                columns,
                query,
                or_replace,
            } => {
                let (definition, bound) =
                    self.define(&query.text, |binder| binder.top_query(&query.syntax))?;
                let name = self.new_name(name)?;
                let replaced = self
                    .catalog
                    .relation_in(name.namespace, &name.name)
                    .filter(|_| *or_replace);
                if replaced
                    .is_some_and(|view| bound.uses.iter().any(|used| used.relation == view.oid()))
                {
                    bail!(
                        INVALID_OBJECT_DEFINITION,
                        "infinite recursion detected in rules for relation \"{}\"",
                        name.name
                    );
                }
                let columns = output_columns(
                    &bound,
                    columns,
                    "CREATE VIEW specifies more column names than columns",
                )?;
                Ok(Ddl::CreateView {
                    name,
                    columns,
                    query: definition,
                    or_replace: *or_replace,
                })
            }
            syntax::Ddl::CreateSequence {
                name,
                options,
                if_not_exists,
            } => Ok(Ddl::CreateSequence {
                name: self.new_name(name)?,
                options: self.sequence_options(options, None)?,
                if_not_exists: *if_not_exists,
            }),
            syntax::Ddl::AlterTable {
                name,
                if_exists,
                actions,
            } => {
                if *if_exists && self.find_relation(name)?.is_none() {
                    let notice = format!("relation \"{}\" does not exist, skipping", name.name);
                    return Ok(Ddl::Skip {
                        tag: "ALTER TABLE",
                        notice,
                    });
                }
                let table = self.table(name)?;
                Ok(Ddl::AlterTable {
                    actions: self.alter_actions(&table, actions)?,
                    table,
                })
            }
            syntax::Ddl::Drop {
                kind: ObjectKind::Schema,
                names,
                if_exists,
                cascade,
            } => self.drop_schemas(names, *if_exists, *cascade),
            syntax::Ddl::Drop {
                kind,
                names,
                if_exists,
                cascade,
            } => self.drop_relations(*kind, names, *if_exists, *cascade),
            syntax::Ddl::Truncate {
                tables,
                restart_identity,
            } => {
                let tables = self
                    .each(tables, Self::table)?
                    .into_iter()
                    .unique_by(|table| table.oid)
                    .collect();
                Ok(Ddl::Truncate {
                    tables,
                    restart_identity: *restart_identity,
                })
            }
        }
    }

    fn table(&mut self, name: &QualifiedName) -> Result<Arc<Table>> {
        if let Some(schema) = self.schema_of(name)? {
            self.namespace(schema)?;
        }
        match self.relation(name).map_err(unlocated)? {
            Relation::Table(table) => Ok(table.clone()),
            Relation::System(view) => Err(system_catalog(view.name)),
            _ => bail!(WRONG_OBJECT_TYPE, "\"{}\" is not a table", name.name),
        }
    }

    fn create_index(&mut self, create: &syntax::CreateIndex) -> Result<Ddl> {
        let table = self.table(&create.table)?;
        match create
            .method
            .as_ref()
            .map_or("btree", |method| &method.text)
        {
            "btree" => {}
            method @ ("bitmap" | "brin" | "gin" | "gist" | "hash" | "spgist") => {
                return Err(Error::unsupported(format!("index method \"{method}\"")));
            }
            method => bail!(
                UNDEFINED_OBJECT,
                "access method \"{method}\" does not exist"
            ),
        }
        check_key_count(create.keys.len())?;
        let index = NewIndex {
            name: create.name.as_ref().map(|name| name.text.clone()),
            keys: self.each(&create.keys, |binder, key| binder.index_key(&table, key))?,
            role: if create.unique {
                IndexRole::UniqueIndex
            } else {
                IndexRole::Plain
            },
            nulls_distinct: create.nulls_distinct,
            global: index_is_global(&create.options)?,
        };
        Ok(Ddl::CreateIndex {
            table,
            index,
            if_not_exists: create.if_not_exists,
        })
    }

    fn index_key(&self, table: &Table, key: &SortItem) -> Result<IndexKey> {
        let (expr, collation) = match &key.expr.kind {
            ExprKind::Collate(expr, collation) => (&**expr, Some(collation)),
            _ => (&key.expr, None),
        };
        let ExprKind::Column(name) = &expr.kind else {
            return Err(Error::unsupported("an index on an expression"));
        };
        let Some(column) = name.unqualified().and_then(|name| table.column_named(name)) else {
            bail!(UNDEFINED_COLUMN, "column \"{name}\" does not exist");
        };
        if let Some(collation) = collation {
            self.check_collation(collation, column.ty)?;
        }
        Ok(IndexKey {
            column: column.id,
            descending: key.descending,
            nulls_first: key.nulls_first,
        })
    }

    fn alter_actions(
        &mut self,
        table: &Table,
        actions: &[syntax::AlterAction],
    ) -> Result<Vec<AlterAction>> {
        // Later actions see the columns that earlier ones add.
        let mut columns = table.columns.clone();
        let mut options = table.options.clone();
        let mut bound = Vec::new();
        for action in actions {
            let constraints = match action {
                syntax::AlterAction::AddColumn {
                    column,
                    constraints,
                    if_not_exists,
                } => {
                    let added = self.add_column(table, &mut columns, column, *if_not_exists)?;
                    let skipped = matches!(added, AlterAction::Skip(_));
                    bound.push(added);
                    if skipped { &[] } else { constraints.as_slice() }
                }
                syntax::AlterAction::AddConstraint(constraint) => std::slice::from_ref(constraint),
                syntax::AlterAction::DropConstraint { name, if_exists } => {
                    bound.push(AlterAction::DropConstraint {
                        name: name.text.clone(),
                        if_exists: *if_exists,
                    });
                    &[]
                }
                syntax::AlterAction::SetNotNull(name, not_null) => {
                    let column = altered_column(table, &columns, name, !*not_null)?;
                    bound.push(AlterAction::SetNotNull(column.id, *not_null));
                    &[]
                }
                syntax::AlterAction::SetDefault(name, value) => {
                    let column = altered_column(table, &columns, name, true)?;
                    let default = value
                        .as_ref()
                        .map(|value| self.define_default(value, column))
                        .transpose()?;
                    bound.push(AlterAction::SetDefault(column.id, default));
                    &[]
                }
                syntax::AlterAction::Options { set, reset } => {
                    options = self.altered_options(&options, (set, reset), &columns)?;
                    bound.push(AlterAction::SetOptions(options.clone()));
                    &[]
                }
            };
            bound.extend(self.each(constraints, |binder, constraint| {
                binder.add_constraint(table, &columns, constraint)
            })?);
        }
        Ok(bound)
    }

    fn add_column(
        &mut self,
        table: &Table,
        columns: &mut Vec<Column>,
        column: &syntax::Column,
        if_not_exists: bool,
    ) -> Result<AlterAction> {
        if columns.iter().any(|known| known.name == column.name.text) {
            let message = format!(
                "column \"{}\" of relation \"{}\" already exists",
                column.name.text, table.name
            );
            if if_not_exists {
                return Ok(AlterAction::Skip(format!("{message}, skipping")));
            }
            bail!(DUPLICATE_COLUMN, "{message}");
        }
        let id = usize::from(table.width) + columns.len() - table.columns.len();
        check_width(id + 1)?;
        let new = self.new_column(column, ColumnId(id as u16), &table.name)?;
        columns.push(new.column.clone());
        Ok(AlterAction::AddColumn(new))
    }

    fn add_constraint(
        &mut self,
        table: &Table,
        columns: &[Column],
        constraint: &Constraint,
    ) -> Result<AlterAction> {
        Ok(match self.constraint(constraint, &table.name, columns)? {
            NewConstraint::Index(index) => AlterAction::AddIndex(index),
            NewConstraint::Check(check) => AlterAction::AddCheck(check),
        })
    }

    fn drop_schemas(
        &mut self,
        names: &[QualifiedName],
        if_exists: bool,
        cascade: bool,
    ) -> Result<Ddl> {
        let (mut namespaces, mut skipped) = (Vec::new(), Vec::new());
        for name in names {
            let Some(name) = name.unqualified() else {
                bail!(SYNTAX_ERROR, name.at, "a schema's name cannot be qualified");
            };
            match self.namespace(name) {
                Ok(namespace) if namespace.is_system() => {
                    bail!(
                        DEPENDENT_OBJECTS_STILL_EXIST,
                        "cannot drop schema {name} because it is required by the database system"
                    )
                }
                Ok(namespace) => namespaces.push(namespace.oid),
                Err(missing) if if_exists => skipped.push(format!("{missing}, skipping")),
                Err(missing) => return Err(missing),
            }
        }
        Ok(Ddl::DropSchemas {
            namespaces: namespaces.into_iter().unique().collect(),
            cascade,
            skipped,
        })
    }

    fn drop_relations(
        &mut self,
        kind: ObjectKind,
        names: &[QualifiedName],
        if_exists: bool,
        cascade: bool,
    ) -> Result<Ddl> {
        let (noun, tag) = match kind {
            ObjectKind::Index => ("index", "DROP INDEX"),
            ObjectKind::View => ("view", "DROP VIEW"),
            ObjectKind::Sequence => ("sequence", "DROP SEQUENCE"),
            ObjectKind::Table | ObjectKind::Schema => ("table", "DROP TABLE"),
        };
        let (mut relations, mut skipped) = (Vec::new(), Vec::new());
        for name in names {
            let missing = match self.find_relation(name)? {
                Some(Relation::System(view)) => return Err(system_catalog(view.name)),
                Some(relation) if relation.noun() == noun => {
                    relations.push(relation.clone());
                    continue;
                }
                Some(other) => {
                    let hint = format!(
                        "Use DROP {} to remove {}.",
                        other.noun().to_uppercase(),
                        with_article(other.noun())
                    );
                    return Err(error!(
                        WRONG_OBJECT_TYPE,
                        "\"{}\" is not {}",
                        name.name,
                        with_article(noun)
                    )
                    .with_hint(hint));
                }
                None => match self.schema_of(name)?.map(|schema| self.namespace(schema)) {
                    Some(Err(missing)) => missing,
                    _ if kind == ObjectKind::Index => {
                        error!(UNDEFINED_OBJECT, "index \"{}\" does not exist", name.name)
                    }
                    _ => error!(UNDEFINED_TABLE, "{noun} \"{}\" does not exist", name.name),
                },
            };
            if !if_exists {
                return Err(missing);
            }
            skipped.push(format!("{missing}, skipping"));
        }
        let relations = relations.into_iter().unique_by(Relation::oid).collect();
        Ok(Ddl::DropRelations {
            tag,
            relations,
            cascade,
            skipped,
        })
    }
}

/// An identity column keeps its default and its `NOT NULL`.
fn altered_column<'c>(
    table: &Table,
    columns: &'c [Column],
    name: &Name,
    spares_identity: bool,
) -> Result<&'c Column> {
    let place = format!("column \"{}\" of relation \"{}\"", name.text, table.name);
    match columns.iter().find(|column| column.name == name.text) {
        Some(Column {
            default: Some(ColumnDefault::Identity { .. }),
            ..
        }) if spares_identity => {
            bail!(SYNTAX_ERROR, "{place} is an identity column")
        }
        Some(column) => Ok(column),
        None => bail!(UNDEFINED_COLUMN, "{place} does not exist"),
    }
}

fn system_catalog(name: &str) -> Error {
    error!(
        INSUFFICIENT_PRIVILEGE,
        "permission denied: \"{name}\" is a system catalog"
    )
}

fn with_article(noun: &str) -> String {
    format!("{} {noun}", if noun == "index" { "an" } else { "a" })
}
