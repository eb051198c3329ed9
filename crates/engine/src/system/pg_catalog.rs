//! The parts of PostgreSQL's catalog that list schemas, relations, columns, types and settings.

use albireo_schema::{ColumnDefault, Namespace, OutputColumn, Relation};
use albireo_sql::optimizer::Statistics;
use albireo_types::{Kind, Oid, Type, Value};

use super::Rows::Known;
use super::{Definition, Row, array, count, letter, oid};
use crate::session::Context;

const HEAP: Oid = 2;
const BTREE: Oid = 403;
/// The number of UTF-8 among PostgreSQL's encodings.
const UTF8: i64 = 6;

pub(super) const VIEWS: &[Definition] = &[
    Definition {
        oid: 2615,
        name: "pg_namespace",
        columns: &[
            ("oid", Type::OID),
            ("nspname", Type::NAME),
            ("nspowner", Type::OID),
        ],
        rows: Known(namespaces),
    },
    Definition {
        oid: 1259,
        name: "pg_class",
        columns: &[
            ("oid", Type::OID),
            ("relname", Type::NAME),
            ("relnamespace", Type::OID),
            ("relowner", Type::OID),
            ("relam", Type::OID),
            ("reltuples", Type::FLOAT4),
            ("relhasindex", Type::BOOL),
            ("relpersistence", Type::CHAR),
            ("relkind", Type::CHAR),
            ("relnatts", Type::INT2),
            ("relchecks", Type::INT2),
            ("relispartition", Type::BOOL),
            ("reloptions", array(Type::TEXT)),
        ],
        rows: Known(classes),
    },
    Definition {
        oid: 1249,
        name: "pg_attribute",
        columns: &[
            ("attrelid", Type::OID),
            ("attname", Type::NAME),
            ("atttypid", Type::OID),
            ("attnum", Type::INT2),
            ("atttypmod", Type::INT4),
            ("attnotnull", Type::BOOL),
            ("atthasdef", Type::BOOL),
            ("attidentity", Type::CHAR),
            ("attisdropped", Type::BOOL),
        ],
        rows: Known(attributes),
    },
    Definition {
        oid: 2610,
        name: "pg_index",
        columns: &[
            ("indexrelid", Type::OID),
            ("indrelid", Type::OID),
            ("indnatts", Type::INT2),
            ("indisunique", Type::BOOL),
            ("indisprimary", Type::BOOL),
            ("indisvalid", Type::BOOL),
        ],
        rows: Known(indexes),
    },
    Definition {
        oid: 1247,
        name: "pg_type",
        columns: &[
            ("oid", Type::OID),
            ("typname", Type::NAME),
            ("typnamespace", Type::OID),
            ("typlen", Type::INT2),
            ("typelem", Type::OID),
        ],
        rows: Known(types),
    },
    Definition {
        oid: 2601,
        name: "pg_am",
        columns: &[
            ("oid", Type::OID),
            ("amname", Type::NAME),
            ("amtype", Type::CHAR),
        ],
        rows: Known(|_| {
            vec![
                vec![oid(HEAP), "heap".into(), letter(b't')],
                vec![oid(BTREE), "btree".into(), letter(b'i')],
            ]
        }),
    },
    Definition {
        oid: 1262,
        name: "pg_database",
        columns: &[
            ("oid", Type::OID),
            ("datname", Type::NAME),
            ("datdba", Type::OID),
            ("encoding", Type::INT4),
        ],
        rows: Known(|context| {
            let database = &context.catalog.database;
            vec![vec![
                oid(database.oid),
                database.name.as_str().into(),
                oid(database.owner),
                UTF8.into(),
            ]]
        }),
    },
    // No table can be partitioned or inherit, so these two have no rows.
    Definition {
        oid: 3350,
        name: "pg_partitioned_table",
        columns: &[
            ("partrelid", Type::OID),
            ("partstrat", Type::CHAR),
            ("partnatts", Type::INT2),
        ],
        rows: Known(|_| Vec::new()),
    },
    Definition {
        oid: 2611,
        name: "pg_inherits",
        columns: &[
            ("inhrelid", Type::OID),
            ("inhparent", Type::OID),
            ("inhseqno", Type::INT4),
        ],
        rows: Known(|_| Vec::new()),
    },
    Definition {
        oid: 12000,
        name: "pg_roles",
        columns: &[
            ("rolname", Type::NAME),
            ("rolsuper", Type::BOOL),
            ("oid", Type::OID),
        ],
        rows: Known(|context| {
            let roles = context.catalog.roles();
            roles
                .map(|role| {
                    vec![
                        role.name.as_str().into(),
                        role.superuser.into(),
                        oid(role.oid),
                    ]
                })
                .collect()
        }),
    },
    Definition {
        oid: 12001,
        name: "pg_tables",
        columns: &[
            ("schemaname", Type::NAME),
            ("tablename", Type::NAME),
            ("tableowner", Type::NAME),
            ("hasindexes", Type::BOOL),
        ],
        rows: Known(tables),
    },
    Definition {
        oid: 12002,
        name: "pg_settings",
        columns: &[
            ("name", Type::TEXT),
            ("setting", Type::TEXT),
            ("short_desc", Type::TEXT),
        ],
        rows: Known(|context| {
            let settings = context.settings.all();
            settings
                .map(|(name, value, description)| {
                    vec![name.into(), value.into(), description.into()]
                })
                .collect()
        }),
    },
];

fn namespaces(context: &Context) -> Vec<Row> {
    let namespaces = context.catalog.namespaces();
    namespaces
        .map(|schema| {
            vec![
                oid(schema.oid),
                schema.name.as_str().into(),
                oid(schema.owner),
            ]
        })
        .collect()
}

fn classes(context: &Context) -> Vec<Row> {
    let rows = context.catalog.relations().map(|relation| {
        let (kind, method, columns) = match relation {
            Relation::Table(table) => (b'r', HEAP, table.columns.len()),
            Relation::Index(table, position) => (b'i', BTREE, table.indexes[*position].keys.len()),
            Relation::View(view) => (b'v', 0, view.columns.len()),
            Relation::System(view) => (b'v', 0, view.columns.len()),
            Relation::Sequence(_) => (b'S', 0, 0),
        };
        let table = context.catalog.table(relation.oid());
        let options = table
            .map(|table| &table.options.written)
            .filter(|options| !options.is_empty());
        let options = options.map(|options| {
            Value::array(
                options
                    .iter()
                    .map(|(name, value)| format!("{name}={value}").into())
                    .collect(),
            )
        });
        let rows = table.map_or(-1.0, |table| context.rows(table));
        vec![
            oid(relation.oid()),
            relation.name().into(),
            oid(relation.namespace()),
            oid(relation.owner()),
            oid(method),
            Value::Float((rows as f32).into()),
            table.is_some_and(|table| !table.indexes.is_empty()).into(),
            letter(b'p'),
            letter(kind),
            count(columns),
            count(table.map_or(0, |table| table.checks.len())),
            false.into(),
            options.unwrap_or_default(),
        ]
    });
    rows.collect()
}

fn attributes(context: &Context) -> Vec<Row> {
    let mut rows = Vec::new();
    for relation in context.catalog.relations() {
        let mut add = |number: usize,
                       name: &str,
                       ty: Type,
                       not_null: bool,
                       default: Option<&ColumnDefault>| {
            let identity = match default {
                Some(ColumnDefault::Identity { always: true, .. }) => b'a',
                Some(ColumnDefault::Identity { .. }) => b'd',
                _ => 0,
            };
            rows.push(vec![
                oid(relation.oid()),
                name.into(),
                oid(ty.oid()),
                count(number + 1),
                ty.modifier.into(),
                not_null.into(),
                (default.is_some() && identity == 0).into(),
                letter(identity),
                false.into(),
            ]);
        };
        let outputs: &[OutputColumn] = match relation {
            Relation::View(view) => &view.columns,
            Relation::System(view) => &view.columns,
            Relation::Table(table) => {
                for column in &table.columns {
                    add(
                        column.id.0.into(),
                        &column.name,
                        column.ty,
                        column.not_null,
                        column.default.as_ref(),
                    );
                }
                &[]
            }
            _ => &[],
        };
        for (position, column) in outputs.iter().enumerate() {
            add(position, &column.name, column.ty, false, None);
        }
    }
    rows
}

fn indexes(context: &Context) -> Vec<Row> {
    let rows = context.catalog.tables().flat_map(|table| {
        table.indexes.iter().map(|index| {
            vec![
                oid(index.oid),
                oid(table.oid),
                count(index.keys.len()),
                index.is_unique().into(),
                index.is_primary().into(),
                true.into(),
            ]
        })
    });
    rows.collect()
}

fn types(_: &Context) -> Vec<Row> {
    let scalars = Kind::ALL.iter().map(|kind| Type {
        kind: *kind,
        ..Type::UNKNOWN
    });
    let types = scalars.flat_map(|scalar| [scalar, array(scalar)]);
    // Some pseudo-types have no array.
    let known = types.filter(|ty| Type::from_oid(ty.oid()) == Some(*ty));
    let rows = known.map(|ty| {
        vec![
            oid(ty.oid()),
            Value::text(ty.catalog_name()),
            oid(Namespace::PG_CATALOG),
            count(ty.size()),
            oid(if ty.array { ty.element().oid() } else { 0 }),
        ]
    });
    rows.collect()
}

fn tables(context: &Context) -> Vec<Row> {
    let catalog = &context.catalog;
    let rows = catalog.tables().map(|table| {
        vec![
            catalog.namespace_name(table.namespace).into(),
            table.name.as_str().into(),
            catalog
                .role(table.owner)
                .map(|role| role.name.as_str())
                .into(),
            (!table.indexes.is_empty()).into(),
        ]
    });
    rows.collect()
}
