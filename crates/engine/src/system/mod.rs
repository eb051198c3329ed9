//! The relations of `pg_catalog` and `albireo`, computed from the catalog and the cluster when read.

mod albireo;
mod pg_catalog;

use std::sync::Arc;

use albireo_schema::{Catalog, Namespace, OutputColumn, Relation, Role, SystemView};
use albireo_types::{Error, Oid, Result, Type, Value};

use crate::session::Context;

type Row = Vec<Value>;

struct Definition {
    /// PostgreSQL's, where it has a fixed one.
    oid: Oid,
    name: &'static str,
    columns: &'static [(&'static str, Type)],
    rows: Rows,
}

enum Rows {
    /// From the catalog and the session.
    Known(fn(&Context) -> Vec<Row>),
    /// From other nodes.
    Asked(fn(&Context) -> Result<Vec<Row>>),
}

const SCHEMAS: [(Oid, &str, &[Definition]); 2] = [
    (Namespace::PG_CATALOG, "pg_catalog", pg_catalog::VIEWS),
    (Namespace::ALBIREO, "albireo", albireo::VIEWS),
];

/// Adds the built-in schemas, which are not stored.
pub(crate) fn install(catalog: &mut Catalog) {
    for (namespace, name, views) in SCHEMAS {
        catalog.put_namespace(Namespace {
            oid: namespace,
            name: name.to_owned(),
            owner: Role::SUPERUSER,
        });
        for view in views {
            let columns = view.columns.iter().map(|(name, ty)| OutputColumn {
                name: (*name).to_owned(),
                ty: *ty,
            });
            catalog.put_relation(Relation::System(Arc::new(SystemView {
                oid: view.oid,
                namespace,
                name: view.name,
                columns: columns.collect(),
            })));
        }
    }
}

pub(crate) fn rows(view: &SystemView, context: &Context) -> Result<Vec<Row>> {
    let mut definitions = SCHEMAS.iter().flat_map(|(_, _, views)| *views);
    let definition = definitions.find(|definition| definition.oid == view.oid);
    let definition = definition.ok_or_else(|| Error::internal("an unknown system view is read"))?;
    match definition.rows {
        Rows::Known(rows) => Ok(rows(context)),
        Rows::Asked(rows) => rows(context),
    }
}

const fn array(element: Type) -> Type {
    Type {
        array: true,
        ..element
    }
}

fn oid(oid: Oid) -> Value {
    Value::Int(oid.into())
}

/// A value of type `"char"`.
fn letter(letter: u8) -> Value {
    Value::Int(letter.into())
}

fn count(number: impl TryInto<i64>) -> Value {
    number.try_into().ok().into()
}
