//! A table in a dataspace of its own, with a local index.

use albireo_cluster::DataspaceSpec;
use albireo_storage::append_routing;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

const SHARDS: u32 = 8;
const KEYS_FOR_EACH_SHARD: u32 = 100;
const KEYS: u32 = SHARDS * KEYS_FOR_EACH_SHARD;

/// The rows, and their index by value.
async fn create(fixture: &Fixture) -> (Keyspace, Keyspace) {
    let split = |shard: u32| (shard * KEYS_FOR_EACH_SHARD).to_be_bytes().to_vec();
    let spec = DataspaceSpec {
        split_points: (1..SHARDS).map(split).collect(),
        ..DataspaceSpec::default()
    };
    let dataspace = fixture
        .database()
        .master()
        .create_dataspace(spec)
        .await
        .unwrap();
    let space = |storage, kind| Keyspace {
        dataspace,
        storage: StorageId(storage),
        kind,
    };
    (
        space(10, KeyspaceKind::Rows),
        space(11, KeyspaceKind::LocalIndex),
    )
}

/// Each entry is keyed by its row's value.
fn index_entries(rows: &[(u32, i64)]) -> Entries {
    let mut entries = Entries::new();
    for (key, value) in rows {
        let mut indexed = value.to_be_bytes().to_vec();
        append_routing(&mut indexed, &key.to_be_bytes());
        entries.push(&indexed, &key.to_be_bytes());
    }
    entries
}

fn values(range: std::ops::Range<i64>) -> KeyRange {
    KeyRange {
        start: range.start.to_be_bytes().to_vec(),
        end: Some(range.end.to_be_bytes().to_vec()),
    }
}

async fn insert(
    transaction: &mut Transaction,
    (table, index): (Keyspace, Keyspace),
    rows: &[(u32, i64)],
) {
    assert_eq!(
        transaction
            .insert_many(table, &entries(rows.iter().copied()), true)
            .await
            .unwrap(),
        None
    );
    transaction
        .insert_many(index, &index_entries(rows), false)
        .await
        .unwrap();
}

/// The value and the row key of the next entries.
async fn next(
    transaction: &mut Transaction,
    cursor: &mut Cursor,
    max_rows: usize,
) -> Vec<(i64, u32)> {
    let batch = transaction.next_batch(cursor, max_rows).await.unwrap();
    batch
        .iter()
        .map(|(key, row)| {
            (
                number(&key[..8]),
                u32::from_be_bytes(row.try_into().unwrap()),
            )
        })
        .collect()
}

on_each_shape!(
    a_local_index_is_read_in_order_while_its_shards_split,
    serializable_validates_a_local_index_on_the_shards_that_it_read,
);

async fn a_local_index_is_read_in_order_while_its_shards_split(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    let spaces @ (table, index) = create(&fixture).await;
    let mut random = StdRng::seed_from_u64(1);
    let rows: Vec<_> = (0..KEYS)
        .map(|key| (key * 7 % KEYS, random.random_range(0..50)))
        .collect();
    // One staged commit, one inline, and some writes that stay in the buffer.
    for committed in [&rows[..700], &rows[700..780]] {
        let mut loader = fixture.begin(ReadCommitted);
        insert(&mut loader, spaces, committed).await;
        loader.commit().await.unwrap();
    }
    let mut reader = fixture.begin(RepeatableRead);
    insert(&mut reader, spaces, &rows[780..]).await;
    let view = reader.start_statement().await.unwrap();

    for round in 0..12 {
        let (reverse, first) = (round % 2 == 1, random.random_range(0..KEYS / 2));
        let wanted = [first..first + 30, first + 40..first + 250];
        let is_limited = round % 3 == 0;
        let is_wanted =
            |&(_, key): &(i64, u32)| !is_limited || wanted.iter().any(|range| range.contains(&key));
        let mut cursor = reader.scan(&view, index, values(5..45), reverse);
        if is_limited {
            cursor = cursor.within(&wanted.clone().map(keys));
        }
        let mut found = next(&mut reader, &mut cursor, 5).await;
        let split = random.random_range(1..KEYS).to_be_bytes().to_vec();
        fixture
            .database()
            .master()
            .split_shard(table.dataspace, split)
            .await
            .unwrap();
        loop {
            let batch = next(&mut reader, &mut cursor, random.random_range(1..60)).await;
            if batch.is_empty() {
                break;
            }
            found.extend(batch);
        }
        assert!(!is_limited || found.len() < 400);
        found.retain(is_wanted);
        let mut expected: Vec<_> = rows.iter().map(|&(key, value)| (value, key)).collect();
        expected.retain(|entry| (5..45).contains(&entry.0) && is_wanted(entry));
        expected.sort();
        if reverse {
            expected.reverse();
        }
        assert_eq!(found, expected, "round {round}");
    }
    reader.commit().await.unwrap();
    assert_eq!(
        fixture
            .begin(ReadCommitted)
            .rows_in(table, KeyRange::ALL)
            .await
            .len(),
        rows.len()
    );
    fixture.check_replicas(table).await;
    fixture.check_replicas(index).await;
}

async fn serializable_validates_a_local_index_on_the_shards_that_it_read(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    let spaces @ (_, index) = create(&fixture).await;
    for (round, routing, phantom, expected) in [
        (0, 0..KEYS, (750, 7), REFUSED),
        (1, 0..KEYS, (751, 20), None),
        (2, 300..400, (350, 7), REFUSED),
        (3, 300..400, (752, 7), None),
    ] {
        let mut reader = fixture.begin(Serializable);
        let view = reader.start_statement().await.unwrap();
        let mut cursor = reader
            .scan(&view, index, values(5..10), false)
            .within(&[keys(routing)]);
        while !next(&mut reader, &mut cursor, 10).await.is_empty() {}
        insert(&mut reader, spaces, &[(round, 30)]).await;
        let mut writer = fixture.begin(ReadCommitted);
        insert(&mut writer, spaces, &[phantom]).await;
        writer.commit().await.unwrap();
        assert_eq!(state(reader.commit().await), expected, "round {round}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_scan_that_stops_early_needs_only_the_shards_that_it_reached() {
    let mut fixture = Fixture::start_with(Shape::Spread, |settings| {
        settings.patience = Duration::from_secs(1)
    })
    .await;
    fixture.set_all([(0, 0), (1, 1), (3, 3), (3000, 3)]).await;
    fixture.lead_from(0, 0).await;
    let mut reader = fixture.cluster.node(0).begin(RepeatableRead);
    let view = reader.start_statement().await.unwrap();
    reader.value(0).await;
    // Any request to another node would take at least one turn of the runtime.
    let mut cursor = reader.scan(&view, TABLE, KeyRange::ALL, false);
    let mut first = None;
    eventually("the leader here has its lease", async || {
        first = futures::FutureExt::now_or_never(reader.next_batch(&mut cursor, 10));
        first.is_some()
    })
    .await;
    assert_eq!(
        Vec::from_iter(decode(&first.unwrap().unwrap())),
        [(0, 0), (1, 1)]
    );
    fixture.cluster.crash(1).await;
    fixture.cluster.crash(2).await;
    assert_eq!(state(reader.next_batch(&mut cursor, 10).await), REFUSED);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn dropping_a_keyspace_works_before_and_after_its_dataspace_goes() {
    let fixture = Fixture::start(Shape::Spread).await;
    let spaces @ (table, index) = create(&fixture).await;
    let mut writer = fixture.begin(ReadCommitted);
    insert(&mut writer, spaces, &[(1, 1), (701, 2)]).await;
    writer.commit().await.unwrap();
    fixture.check_replicas(index).await;
    assert_eq!(fixture.stored_versions(index), 2);
    fixture.database().drop_keyspace(index).await.unwrap();
    eventually("the index is gone", async || {
        fixture.stored_versions(index) == 0
    })
    .await;
    fixture
        .database()
        .master()
        .drop_dataspace(table.dataspace)
        .await
        .unwrap();
    for node in fixture.cluster.running_nodes() {
        node.drop_keyspace(table).await.unwrap();
    }
}
