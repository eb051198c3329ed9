//! The views that look inside the cluster.

use std::collections::HashMap;
use std::sync::Arc;

use albireo_schema::Table;
use albireo_types::{DataspaceId, Result, StorageId, Type, Value};
use itertools::Itertools;

use super::Rows::{Asked, Known};
use super::{Definition, Row, array, count};
use crate::session::Context;
use crate::store::row_space;

pub(super) const VIEWS: &[Definition] = &[
    Definition {
        oid: 15001,
        name: "nodes",
        columns: &[
            ("id", Type::INT8),
            ("peer_address", Type::TEXT),
            ("zone", Type::TEXT),
            ("state", Type::TEXT),
            ("is_self", Type::BOOL),
            ("is_master", Type::BOOL),
            ("leads_master", Type::BOOL),
            ("replicas", Type::INT8),
            ("leaders", Type::INT8),
            ("bytes", Type::INT8),
            ("memory_used", Type::INT8),
            ("lock_waiters", Type::INT8),
        ],
        rows: Asked(nodes),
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
            ("dataspace", Type::INT8),
            ("start_key", Type::BYTEA),
            ("end_key", Type::BYTEA),
            ("load", Type::INT8),
        ],
        rows: Asked(shards),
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
            ("node", Type::INT8),
        ],
        rows: Asked(segments),
    },
    Definition {
        oid: 15004,
        name: "session_scans",
        columns: &[
            ("row_scans", Type::INT8),
            ("index_scans", Type::INT8),
            ("column_scans", Type::INT8),
        ],
        rows: Known(session_scans),
    },
    Definition {
        oid: 15005,
        name: "dataspaces",
        columns: &[
            ("id", Type::INT8),
            ("tables", array(Type::TEXT)),
            ("shard_by", Type::TEXT),
            ("exclusive", Type::BOOL),
            ("replicas", Type::INT8),
            ("shards", Type::INT8),
            ("bytes", Type::INT8),
        ],
        rows: Asked(dataspaces),
    },
    Definition {
        oid: 15006,
        name: "disks",
        columns: &[
            ("node", Type::INT8),
            ("path", Type::TEXT),
            ("healthy", Type::BOOL),
            ("capacity", Type::INT8),
            ("available", Type::INT8),
            ("bytes", Type::INT8),
        ],
        rows: Asked(disks),
    },
];

fn nodes(context: &Context) -> Result<Vec<Row>> {
    let (access, database) = (&context.access, &context.engine().database);
    let nodes = access.wait(database.master().nodes())?;
    let states = access.wait(async { Ok(database.node_usage().await) })?;
    let rows = nodes.into_iter().map(|node| {
        let state = states.iter().find(|state| state.node == node.id);
        vec![
            count(node.id.0),
            node.peer_address.into(),
            node.zone.into(),
            node.state.as_str().into(),
            (node.id == database.node_id()).into(),
            node.is_master.into(),
            node.leads_master.into(),
            count(node.replicas),
            count(node.leaders),
            count(node.bytes),
            state.map_or(Value::Null, |state| count(state.memory_used)),
            state.map_or(Value::Null, |state| count(state.lock_waiters)),
        ]
    });
    Ok(rows.collect())
}

fn disks(context: &Context) -> Result<Vec<Row>> {
    let nodes = context
        .access
        .wait(context.engine().database.master().nodes())?;
    let disks = nodes.into_iter().flat_map(|node| node.disks);
    let rows = disks.map(|disk| {
        vec![
            count(disk.store.node().0),
            disk.path.into(),
            disk.is_healthy.into(),
            count(disk.capacity),
            count(disk.available),
            count(disk.bytes),
        ]
    });
    Ok(rows.collect())
}

fn shards(context: &Context) -> Result<Vec<Row>> {
    let shards = context
        .access
        .wait(context.engine().database.master().shards())?;
    let tables = tables_by_dataspace(context);
    let rows = shards.into_iter().map(|shard| {
        let (bounds, range) = (&shard.bounds, &shard.bounds.range);
        let tables = tables.get(&bounds.dataspace).into_iter().flatten();
        let bytea = |key: &Vec<u8>| Value::Bytea(key.as_slice().into());
        vec![
            count(shard.id.0),
            names(tables.filter(|table| bounds.slice(row_space(table)).is_some())),
            shard.leader.map_or(Value::Null, |leader| count(leader.0)),
            Value::array(shard.replicas.iter().map(|node| count(node.0)).collect()),
            count(shard.bytes),
            count(bounds.dataspace.0),
            bytea(&range.start),
            range.end.as_ref().map_or(Value::Null, bytea),
            count(shard.load),
        ]
    });
    Ok(rows.collect())
}

fn dataspaces(context: &Context) -> Result<Vec<Row>> {
    let master = context.engine().database.master();
    context.access.wait(master.refresh())?;
    let shards = context.access.wait(master.shards())?;
    let shards = shards
        .iter()
        .into_group_map_by(|shard| shard.bounds.dataspace);
    let tables = tables_by_dataspace(context);
    let rows = master.dataspaces().into_iter().map(|dataspace| {
        let tables = tables.get(&dataspace.id).map_or(&[][..], Vec::as_slice);
        let shards = shards.get(&dataspace.id).map_or(&[][..], Vec::as_slice);
        let mut options = tables.iter().flat_map(|table| &table.options.written);
        let rule = options.find(|(name, _)| name == "shard_by");
        vec![
            count(dataspace.id.0),
            names(tables.iter()),
            rule.map(|(_, rule)| rule.clone()).into(),
            dataspace.is_exclusive.into(),
            count(dataspace.replicas),
            count(shards.len()),
            count(shards.iter().map(|shard| shard.bytes).sum::<u64>()),
        ]
    });
    Ok(rows.collect())
}

fn tables_by_dataspace(context: &Context) -> HashMap<DataspaceId, Vec<Arc<Table>>> {
    let tables = context.catalog.tables().cloned();
    tables.into_group_map_by(|table| table.dataspace)
}

fn names<'t>(tables: impl Iterator<Item = &'t Arc<Table>>) -> Value {
    let names = tables.map(|table| Value::text(table.name.as_str()));
    Value::array(names.sorted().collect())
}

fn segments(context: &Context) -> Result<Vec<Row>> {
    let tables = context.catalog.tables();
    let tables: HashMap<StorageId, &Table> =
        tables.map(|table| (table.storage, &**table)).collect();
    let segments = context.access.wait(context.engine().database.segments())?;
    let rows = segments.into_iter().filter_map(|(node, segment)| {
        let table = tables.get(&segment.space.storage)?;
        Some(vec![
            context.catalog.namespace_name(table.namespace).into(),
            table.name.as_str().into(),
            count(segment.id),
            count(segment.rows),
            count(segment.deleted_rows),
            count(segment.bytes),
            count(node.0),
        ])
    });
    Ok(rows.collect())
}

fn session_scans(context: &Context) -> Vec<Row> {
    let scans = &context.session.scans;
    vec![
        [&scans.rows, &scans.index, &scans.columns]
            .map(|kind| kind.get().into())
            .to_vec(),
    ]
}
