//! What the names of schemas, relations, types and collations mean.

use std::sync::Arc;

use albireo_schema::{self as schema, NamedRelation, Namespace, Relation, Table};
use albireo_types::{ColumnId, Error, Kind, Result, Type};
use hashbrown::HashSet;

use super::Binder;
use crate::parser::syntax::{Name, QualifiedName, TypeName};
use crate::position::{Locate, bail, error};
use crate::statement::NewName;

/// PostgreSQL's types that we lack.
#[rustfmt::skip]
const UNSUPPORTED_TYPES: &[&str] = &[
    "aclitem", "bit", "box", "cid", "cidr", "circle", "cstring", "datemultirange", "daterange", "inet",
    "int2vector", "int4multirange", "int4range", "int8multirange", "int8range", "json", "jsonb",
    "jsonpath", "line", "lseg", "macaddr", "macaddr8", "money", "nummultirange", "numrange",
    "oidvector", "path", "pg_lsn", "pg_node_tree", "pg_snapshot", "point", "polygon", "refcursor",
    "regcollation", "regconfig", "regdictionary", "regoper", "regoperator", "regproc", "regprocedure",
    "regrole", "tid", "time", "timetz", "tsmultirange", "tsquery", "tsrange", "tstzmultirange",
    "tstzrange", "tsvector", "txid_snapshot", "uuid", "varbit", "xid", "xid8", "xml",
];

/// All of them order by code point.
const COLLATIONS: &[&str] = &["default", "C", "POSIX"];

impl<'a> Binder<'a> {
    /// The schema in a name that may start with the database.
    pub(super) fn schema_of<'n>(&self, name: &'n QualifiedName) -> Result<Option<&'n str>> {
        match name.qualifiers.as_slice() {
            [] => Ok(None),
            [schema] => Ok(Some(schema)),
            [database, schema] if *database == self.catalog.database.name => Ok(Some(schema)),
            [_, _] => bail!(
                FEATURE_NOT_SUPPORTED,
                name.at,
                "cross-database references are not implemented: \"{name}\""
            ),
            _ => bail!(
                SYNTAX_ERROR,
                name.at,
                "improper qualified name (too many dotted names): {name}"
            ),
        }
    }

    pub(super) fn namespace(&self, name: &str) -> Result<&'a Namespace> {
        match (self.catalog.namespace_named(name), name) {
            (Some(namespace), _) => Ok(namespace),
            (None, "pg_temp") => Err(Error::unsupported("the temporary schema")),
            (None, _) => bail!(INVALID_SCHEMA_NAME, "schema \"{name}\" does not exist"),
        }
    }

    pub(super) fn find_relation(&mut self, name: &QualifiedName) -> Result<Option<&'a Relation>> {
        let catalog = self.catalog;
        let relation = match (self.remembered_relation(name), self.schema_of(name)?) {
            (Some(named), _) => catalog.relation(named.oid),
            (None, None) => catalog.search(self.search_path, &name.name),
            (None, Some(schema)) => catalog
                .namespace_named(schema)
                .and_then(|namespace| catalog.relation_in(namespace.oid, &name.name)),
        };
        if let Some(relation) = relation {
            self.uses.entry(relation.oid()).or_default();
            self.record(name, relation);
        }
        Ok(relation)
    }

    pub(super) fn relation(&mut self, name: &QualifiedName) -> Result<&'a Relation> {
        self.find_relation(name)?.ok_or_else(|| {
            if name
                .qualifiers
                .last()
                .is_some_and(|schema| schema == "information_schema")
            {
                return Error::unsupported("information_schema").at(name.at);
            }
            error!(UNDEFINED_TABLE, "relation \"{name}\" does not exist").at(name.at)
        })
    }

    pub(super) fn remembered_relation(&self, name: &QualifiedName) -> Option<&NamedRelation> {
        self.remembered
            .as_ref()?
            .iter()
            .find(|named| named.name.iter().eq(name.parts()))
    }

    fn record(&mut self, name: &QualifiedName, relation: &Relation) {
        let Some(recorded) = &mut self.recorded else {
            return;
        };
        if recorded
            .iter()
            .any(|named| named.name.iter().eq(name.parts()))
        {
            return;
        }
        let by_position = |columns: &[schema::OutputColumn]| {
            let names = columns.iter().map(|column| column.name.clone());
            names.zip((0..).map(ColumnId)).collect()
        };
        let columns = match relation {
            Relation::Table(table) => table
                .columns
                .iter()
                .map(|column| (column.name.clone(), column.id))
                .collect(),
            Relation::View(view) => by_position(&view.columns),
            _ => Vec::new(),
        };
        recorded.push(NamedRelation {
            name: name.parts().cloned().collect(),
            oid: relation.oid(),
            columns,
        });
    }

    /// A table whose rows the statement changes.
    pub(super) fn changed_table(&mut self, name: &QualifiedName) -> Result<&'a Arc<Table>> {
        match self.relation(name)? {
            Relation::Table(table) => {
                self.lock_table(table);
                Ok(table)
            }
            Relation::View(_) => {
                Err(Error::unsupported("changing rows through a view").at(name.at))
            }
            Relation::System(view) => bail!(
                INSUFFICIENT_PRIVILEGE,
                "permission denied for table {}",
                view.name
            ),
            other => bail!(
                WRONG_OBJECT_TYPE,
                name.at,
                "cannot change {} \"{}\"",
                other.noun(),
                other.name()
            ),
        }
    }

    pub(super) fn lock_table(&mut self, table: &Arc<Table>) {
        if self
            .locked_tables
            .iter()
            .all(|locked| locked.oid != table.oid)
        {
            self.locked_tables.push(table.clone());
        }
    }

    pub(super) fn new_name(&self, name: &QualifiedName) -> Result<NewName> {
        let namespace = match self.schema_of(name)? {
            Some(schema) => self.namespace(schema).at(name.at)?,
            None => {
                let mut path = self.search_path.iter();
                let first = path.find_map(|schema| self.catalog.namespace_named(schema));
                first.ok_or_else(|| {
                    error!(
                        INVALID_SCHEMA_NAME,
                        "no schema has been selected to create in"
                    )
                    .at(name.at)
                })?
            }
        };
        if namespace.is_system() {
            return Err(error!(
                INSUFFICIENT_PRIVILEGE,
                "permission denied to create \"{}.{}\"", namespace.name, name.name
            )
            .with_detail("System catalog modifications are currently disallowed."));
        }
        Ok(NewName {
            namespace: namespace.oid,
            name: name.name.clone(),
        })
    }

    /// Whether a name is looked up in `pg_catalog`, where every type and collation lives.
    pub(super) fn is_builtin(&self, name: &QualifiedName) -> Result<bool> {
        match self.schema_of(name)? {
            None => Ok(true),
            Some(schema) => Ok(self.namespace(schema).at(name.at)?.oid == Namespace::PG_CATALOG),
        }
    }

    pub(super) fn named_type(&self, written: &TypeName) -> Result<Type> {
        let TypeName {
            name,
            modifiers,
            interval_fields,
            array,
        } = written;
        let builtin = self.is_builtin(name)?;
        let Some(ty) = Type::from_name(&name.name).filter(|_| builtin) else {
            if builtin && UNSUPPORTED_TYPES.contains(&name.name.trim_start_matches('_')) {
                return Err(Error::unsupported(format!("type {}", name.name)).at(name.at));
            }
            if self.catalog.search(self.search_path, &name.name).is_some() {
                return Err(Error::unsupported("a table's row type").at(name.at));
            }
            let brackets = if *array { "[]" } else { "" };
            bail!(
                UNDEFINED_OBJECT,
                name.at,
                "type \"{name}{brackets}\" does not exist"
            );
        };
        let ty = match interval_fields {
            Some(fields) => ty.with_interval_fields(*fields, modifiers.first().copied()),
            None => ty.with_modifiers(modifiers),
        };
        let ty = ty.at(name.at)?;
        if *array {
            array_type(ty).at(name.at)
        } else {
            Ok(ty)
        }
    }

    pub(super) fn check_collation(&self, collation: &QualifiedName, ty: Type) -> Result<()> {
        if !ty.kind.is_string() && ty.kind != Kind::Unknown {
            bail!(
                DATATYPE_MISMATCH,
                "collations are not supported by type {}",
                ty.unmodified()
            );
        }
        if !self.is_builtin(collation)? || !COLLATIONS.contains(&collation.name.as_str()) {
            return Err(
                Error::unsupported(format!("collation \"{collation}\"")).with_hint("Use \"C\".")
            );
        }
        Ok(())
    }
}

pub(super) fn array_type(element: Type) -> Result<Type> {
    if element.array_of().oid() == 0 {
        bail!(
            UNDEFINED_OBJECT,
            "could not find array type for data type {element}"
        );
    }
    Ok(element.array_of())
}

pub(super) fn named_column<'t>(table: &'t Table, name: &Name) -> Result<&'t schema::Column> {
    table.column_named(&name.text).ok_or_else(|| {
        error!(
            UNDEFINED_COLUMN,
            "column \"{}\" of relation \"{}\" does not exist", name.text, table.name
        )
        .at(name.at)
    })
}

/// The columns in a list, or all of them if it is empty.
pub(super) fn named_columns<'t>(
    table: &'t Table,
    names: &[Name],
) -> Result<Vec<&'t schema::Column>> {
    if names.is_empty() {
        return Ok(table.columns.iter().collect());
    }
    let columns = names
        .iter()
        .map(|name| named_column(table, name))
        .collect::<Result<_>>()?;
    if let Some(name) = first_repeated(names, |name| &name.text) {
        return Err(repeated_column(&name.text).at(name.at));
    }
    Ok(columns)
}

pub(super) fn first_repeated<T>(items: &[T], name: impl Fn(&T) -> &str) -> Option<&T> {
    let mut seen = HashSet::new();
    items.iter().find(|item| !seen.insert(name(item)))
}

pub(super) fn repeated_column(name: &str) -> Error {
    error!(
        DUPLICATE_COLUMN,
        "column \"{name}\" specified more than once"
    )
}
