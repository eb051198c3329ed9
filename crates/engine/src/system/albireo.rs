//! The views that look inside the node.

use albireo_schema::Table;
use albireo_types::{StorageId, Type, Value};
use hashbrown::HashMap;
use itertools::Itertools;

use super::{Definition, Row, array, count};
use crate::session::Context;

pub(super) const VIEWS: &[Definition] = &[
    Definition {
        oid: 15001,
        name: "nodes",
        columns: &[
            ("id", Type::INT8),
            ("peer_address", Type::TEXT),
            ("zone", Type::TEXT),
            ("memory_used", Type::INT8),
            ("lock_waiters", Type::INT8),
        ],
        rows: nodes,
    },
    Definition {
        oid: 15002,
        name: "shards",
        columns: &[
            ("id", Type::INT8),
            ("tables", array(Type::TEXT)),
            ("leader", Type::INT8),
            ("replicas", array(Type::INT8)),
            ("bytes", Type::INT8),
        ],
        rows: shards,
    },
    Definition {
        oid: 15003,
        name: "segments",
        columns: &[
            ("schema_name", Type::TEXT),
            ("table_name", Type::TEXT),
            ("id", Type::INT8),
            ("rows", Type::INT8),
            ("deleted_rows", Type::INT8),
            ("bytes", Type::INT8),
        ],
        rows: segments,
    },
    Definition {
        oid: 15004,
        name: "session_scans",
        columns: &[
            ("row_scans", Type::INT8),
            ("index_scans", Type::INT8),
            ("column_scans", Type::INT8),
        ],
        rows: session_scans,
    },
];

fn nodes(context: &Context) -> Vec<Row> {
    let database = &context.engine().database;
    let rows = database.nodes().into_iter().map(|node| {
        let is_this_node = node.id == database.master().node_id();
        let local = |number: usize| {
            if is_this_node {
                count(number)
            } else {
                Value::Null
            }
        };
        vec![
            count(node.id.0),
            node.peer_address.into(),
            node.zone.into(),
            local(database.memory().used()),
            local(database.lock_waiters()),
        ]
    });
    rows.collect()
}

fn shards(context: &Context) -> Vec<Row> {
    let shards = context.engine().database.shards().into_iter();
    let rows = shards.map(|shard| {
        let tables = context
            .catalog
            .tables()
            .filter(|table| table.dataspace == shard.dataspace);
        let names = tables
            .map(|table| Value::text(table.name.as_str()))
            .sorted();
        vec![
            count(shard.id.0),
            Value::array(names.collect()),
            shard.leader.map_or(Value::Null, |leader| count(leader.0)),
            Value::array(
                shard
                    .replicas
                    .iter()
                    .map(|replica| count(replica.0))
                    .collect(),
            ),
            count(shard.bytes),
        ]
    });
    rows.collect()
}

fn segments(context: &Context) -> Vec<Row> {
    let tables = context.catalog.tables();
    let tables: HashMap<StorageId, &Table> =
        tables.map(|table| (table.storage, &**table)).collect();
    let segments = context.engine().database.columns().segments().into_iter();
    let rows = segments.filter_map(|segment| {
        let table = tables.get(&segment.space.storage)?;
        Some(vec![
            context.catalog.namespace_name(table.namespace).into(),
            table.name.as_str().into(),
            count(segment.id),
            count(segment.rows),
            count(segment.deleted_rows),
            count(segment.bytes),
        ])
    });
    rows.collect()
}

fn session_scans(context: &Context) -> Vec<Row> {
    let scans = &context.session.scans;
    vec![
        [&scans.rows, &scans.index, &scans.columns]
            .map(|kind| kind.get().into())
            .to_vec(),
    ]
}
