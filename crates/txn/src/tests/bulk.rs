use super::*;

on_each_shape!(
    a_transaction_larger_than_the_free_memory_commits_and_gives_it_back,
    a_writer_beyond_its_allowance_locks_ranges_in_bounded_memory,
    a_large_commit_appears_at_once_with_its_index_and_survives_a_crash,
    a_large_commit_that_is_refused_leaves_nothing,
);

/// Every key below `count` once, in no order.
fn shuffled(count: u32) -> impl Iterator<Item = (u32, i64)> {
    (0..count)
        .map(move |index| index * 7919 % count)
        .map(|key| (key, i64::from(key)))
}

fn staged_files(fixture: &Fixture) -> usize {
    let staging = |node| fixture.cluster.directory(node).join("rows/staging");
    (0..fixture.cluster.size())
        .map(|node| std::fs::read_dir(staging(node)).unwrap().count())
        .sum()
}

async fn a_large_commit_appears_at_once_with_its_index_and_survives_a_crash(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    let mut before = fixture.begin(RepeatableRead);
    before.value(0).await;
    let mut loader = fixture.begin(ReadCommitted);
    loader.adopt_new_keyspace(INDEX);
    assert_eq!(loader.insert(shuffled(5000)).await.unwrap(), None);
    assert_eq!(
        loader
            .insert_many(INDEX, &entries(shuffled(5000)), true)
            .await
            .unwrap(),
        None
    );
    assert_eq!(
        loader.insert([(6000, 0), (4097, 0)]).await.unwrap(),
        Some(1)
    );

    let watch = async {
        let mut seen = Vec::new();
        while seen.is_empty() {
            pause().await;
            seen = fixture.rows().await;
        }
        seen
    };
    let (committed, seen) = tokio::join!(loader.commit(), watch);
    committed.unwrap();
    let expected: Vec<_> = (0..5000).map(|key| (key, i64::from(key))).collect();
    assert_eq!(seen, expected);
    assert_eq!(before.rows().await, []);
    drop(before);

    let fixture = fixture.crash().await;
    assert_eq!(fixture.rows().await, expected);
    assert_eq!(
        fixture
            .begin(ReadCommitted)
            .rows_in(INDEX, KeyRange::ALL)
            .await,
        expected
    );
    eventually("nothing is staged", async || staged_files(&fixture) == 0).await;
    let clashing = (5000..5400).map(|key| (key, 0)).chain([(77, 0)]);
    assert_eq!(
        fixture.begin(ReadCommitted).insert(clashing).await.unwrap(),
        Some(400)
    );
}

async fn a_large_commit_that_is_refused_leaves_nothing(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    fixture.set_all(shuffled(500)).await;
    let mut loader = fixture.begin(Serializable);
    loader.value(9000).await;
    for key in 0..500 {
        loader.set(key, None).await.unwrap();
    }
    fixture.set_all([(9000, 1)]).await;
    assert_eq!(
        state(loader.commit().await),
        Some(SqlState::SERIALIZATION_FAILURE)
    );

    fixture.set_all([(0, -1)]).await;
    assert_eq!(fixture.rows().await.len(), 501);
    eventually("nothing is staged", async || staged_files(&fixture) == 0).await;
    fixture.database().collect_garbage(TABLE).await.unwrap();
    assert_eq!(fixture.stored_versions(TABLE), 501);
}

async fn a_transaction_larger_than_the_free_memory_commits_and_gives_it_back(shape: Shape) {
    let fixture = Fixture::start_with(shape, |settings| settings.bulk.chunk_bytes = 64 << 10).await;
    let database = fixture.database();
    let memory = database.memory();
    let mut others = memory.reservation();
    others
        .grow(memory.limit() - memory.used() - (1 << 20))
        .unwrap();
    let idle = memory.used();

    let mut loader = database.begin(ReadCommitted);
    for (key, _) in shuffled(4000) {
        loader
            .put(TABLE, &key.to_be_bytes(), &[key as u8; 1000])
            .unwrap();
    }
    loader.commit().await.unwrap();
    eventually("the memory is back", async || memory.used() == idle).await;

    let mut reader = fixture.begin(ReadCommitted);
    let view = reader.start_statement().await.unwrap();
    let keys: Vec<_> = (0..4000_u32).map(u32::to_be_bytes).collect();
    let values = reader.get_many(&view, TABLE, &keys).await.unwrap();
    assert!(
        values
            .iter()
            .enumerate()
            .all(|(key, value)| value.as_deref() == Some(&[key as u8; 1000]))
    );
}

async fn a_writer_beyond_its_allowance_locks_ranges_in_bounded_memory(shape: Shape) {
    let fixture = Fixture::start_with(shape, |settings| settings.bulk.lock_bytes = 8 << 10).await;
    let mut writer = fixture.begin(ReadCommitted);
    for key in (600..1400).chain([2000]) {
        writer.set(key, Some(1)).await.unwrap();
    }
    let bounded = writer.buffer.lock_bytes;
    for key in (1400..1500).chain([100]) {
        writer.set(key, Some(1)).await.unwrap();
    }
    assert_eq!(
        writer
            .insert((4000..4500).map(|key| (key, 1)))
            .await
            .unwrap(),
        None
    );
    assert_eq!(writer.buffer.lock_bytes, bounded);

    let mut other = fixture.begin(ReadCommitted);
    for key in [100, 600, 1399, 1450, 2000, 4250] {
        let locked = other
            .lock_key(key, LockMode::Update, WaitPolicy::Skip)
            .await;
        assert_eq!(locked.unwrap(), None, "key {key}");
    }
    fixture.split_at(1200).await;
    writer.commit().await.unwrap();
    assert_eq!(fixture.rows().await.len(), 1402);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_load_is_staged_again_when_its_leader_changes() {
    let fixture = Fixture::start(Shape::Spread).await;
    let mut loader = fixture.begin(ReadCommitted);
    assert_eq!(loader.insert(shuffled(20_000)).await.unwrap(), None);
    let interfere = async {
        eventually("chunks are staged", async || staged_files(&fixture) > 60).await;
        fixture.change_leader(19_000).await;
    };
    let (committed, ()) = tokio::join!(loader.commit(), interfere);
    committed.unwrap();
    assert!(
        fixture
            .rows()
            .await
            .into_iter()
            .eq((0..20_000).map(|key| (key, i64::from(key))))
    );
    fixture.check_replicas(TABLE).await;
    eventually("nothing is staged", async || staged_files(&fixture) == 0).await;
}
