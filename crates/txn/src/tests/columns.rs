//! Column scans on leaders, on followers and on a node that has no replica.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_schema::{Column, Table, TableOptions};
use albireo_types::{ColumnId, Type, Value, row};

use super::*;

const SPACE: Keyspace = Keyspace {
    kind: KeyspaceKind::RowsWithColumns,
    ..TABLE
};

/// The key, and a value.
fn table() -> Arc<Table> {
    let column = |id| Column {
        id: ColumnId(id),
        name: format!("c{id}"),
        ty: Type::INT8,
        not_null: false,
        default: None,
        missing: Value::Null,
    };
    Arc::new(Table {
        oid: 1,
        namespace: 1,
        name: "t".to_owned(),
        owner: 1,
        version: 1,
        dataspace: SPACE.dataspace,
        storage: SPACE.storage,
        columns: vec![column(0), column(1)],
        width: 2,
        indexes: Vec::new(),
        checks: Vec::new(),
        options: TableOptions::default(),
    })
}

type Model = BTreeMap<u32, Vec<Value>>;

/// Sets every `stride`th row to the stride, but deletes a third of them.
fn write(transaction: &mut Transaction, model: &mut Model, stride: u32) {
    for key in (0..3000).step_by(stride as usize) {
        if (key / stride).is_multiple_of(3) {
            transaction.delete(SPACE, &key.to_be_bytes()).unwrap();
            model.remove(&key);
            continue;
        }
        let (values, mut stored) = (
            vec![Value::Int(key.into()), Value::Int(stride.into())],
            Vec::new(),
        );
        row::encode(&values, &mut stored);
        transaction.put(SPACE, &key.to_be_bytes(), &stored).unwrap();
        model.insert(key, values);
    }
}

async fn check(transaction: &mut Transaction, model: &Model) {
    let view = transaction.start_statement().await.unwrap();
    for ranges in [
        vec![KeyRange::ALL],
        vec![keys(1..30), keys(2000..2100)],
        Vec::new(),
    ] {
        let scan = transaction
            .column_scan(&view, SPACE, &ranges, &table(), &[ColumnId(0), ColumnId(1)])
            .await
            .unwrap();
        let mut found: Vec<_> = scan.into_rows(&[]).map(Result::unwrap).collect();
        found.sort_by_key(|row| row[0].as_int());
        let is_wanted = |key: u32| {
            ranges
                .iter()
                .any(|range| range.contains(&key.to_be_bytes()))
        };
        let expected = model
            .iter()
            .filter(|(key, _)| is_wanted(**key))
            .map(|(_, row)| row.clone());
        assert_eq!(found, Vec::from_iter(expected));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_node_scans_the_latest_commit_and_its_own_writes() {
    let mut fixture = Fixture::start(Shape::Spread).await;
    let newcomer = fixture.cluster.add_node().await;
    let newcomer = fixture.cluster.node(newcomer);
    let mut model = Model::new();
    for stride in [1, 97, 5, 211] {
        let mut writer = fixture.begin(ReadCommitted);
        write(&mut writer, &mut model, stride);
        writer.commit().await.unwrap();
        for node in fixture.cluster.running_nodes() {
            let (mut reader, mut own) = (node.begin(ReadCommitted), model.clone());
            check(&mut reader, &model).await;
            write(&mut reader, &mut own, 7);
            check(&mut reader, &own).await;
        }
        match stride {
            1 => newcomer.flush(SPACE, &table()).await.unwrap(),
            97 => newcomer
                .master()
                .move_shard(fixture.shard_of(100).await.id, None, newcomer.node_id())
                .await
                .unwrap(),
            _ => fixture.split_at(stride + 500).await,
        }
    }

    newcomer.compact(SPACE, &table()).await.unwrap();
    let segments = newcomer.segments().await.unwrap();
    assert_eq!(
        segments
            .iter()
            .map(|(node, _)| node)
            .collect::<std::collections::BTreeSet<_>>()
            .len(),
        4
    );
    let view = newcomer.begin(ReadCommitted).latest_view().await.unwrap();
    let problems = newcomer
        .compare_replicas(SPACE, Some(&table()), view.timestamp())
        .await
        .unwrap();
    assert_eq!(problems, Vec::<String>::new());
    let placement = newcomer.placement(SPACE, &[keys(1..30)]);
    assert_eq!(
        Vec::from_iter(placement.iter().flat_map(|shard| shard.ranges.clone())),
        [keys(1..2), keys(2..25), keys(25..30)]
    );
    assert!(placement.iter().all(|shard| shard.nodes.len() == 3));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_comparison_finds_the_replica_that_lost_its_rows() {
    let fixture = Fixture::with_rows(Shape::Spread, &[(10, 1), (3000, 1)]).await;
    fixture.check_replicas(TABLE).await;
    let (damaged, shard) = (fixture.cluster.node(2), fixture.shard_of(3000).await);
    damaged
        .host()
        .get(shard.id)
        .unwrap()
        .columns()
        .remove(shard.id, &shard.bounds)
        .unwrap();
    let view = damaged.begin(ReadCommitted).latest_view().await.unwrap();
    let problems = damaged
        .compare_replicas(TABLE, None, view.timestamp())
        .await
        .unwrap();
    assert!(
        problems.len() == 1 && problems[0].contains(&format!("shard {}", shard.id)),
        "{problems:?}"
    );
}
