use std::time::Instant;

use super::*;

on_each_shape!(
    commits_counters_and_drops_survive_a_crash_and_a_clean_stop,
    a_power_cut_under_load_loses_no_acknowledged_commit_and_tears_none,
    old_versions_stay_for_an_open_snapshot_and_go_after_it,
);

async fn commits_counters_and_drops_survive_a_crash_and_a_clean_stop(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(1, 10), (2, 20)]).await;
    let mut indexed = fixture.begin(ReadCommitted);
    indexed
        .insert_many(INDEX, &entries([(5, 5)]), false)
        .await
        .unwrap();
    indexed.commit().await.unwrap();
    assert_eq!(fixture.database().reserve(1, 10).await.unwrap(), 0);

    let fixture = fixture.crash().await;
    assert_eq!(
        fixture
            .begin(ReadCommitted)
            .rows_in(INDEX, KeyRange::ALL)
            .await,
        [(5, 5)]
    );
    assert_eq!(fixture.database().reserve(1, 5).await.unwrap(), 10);
    assert_eq!(fixture.database().reserve(2, 5).await.unwrap(), 0);
    fixture.database().drop_keyspace(INDEX).await.unwrap();
    fixture.database().drop_keyspace(INDEX).await.unwrap();

    let mut fixture = fixture.crash().await;
    for node in 0..fixture.cluster.size() {
        fixture.cluster.stop(node).await;
    }
    let fixture = fixture.crash().await;
    assert_eq!(fixture.rows().await, [(1, 10), (2, 20)]);
    assert_eq!(fixture.stored_versions(INDEX), 0);
    assert_eq!(fixture.database().reserve(1, 1).await.unwrap(), 15);
}

/// Each writer sets all its rows to the number of its commit. One of them writes enough to take the bulk path.
async fn a_power_cut_under_load_loses_no_acknowledged_commit_and_tears_none(shape: Shape) {
    const WIDTHS: [u32; 4] = [2, 5, 30, 200];
    let mut fixture =
        Fixture::start_with(shape, |settings| settings.patience = Duration::from_secs(1)).await;
    let mut stored = [0; 4];
    for round in 0..u64::from(shape.rounds(8)) {
        let writers = (0..4).map(|writer: usize| {
            let (database, mut acknowledged) = (fixture.database(), stored[writer]);
            tokio::spawn(async move {
                loop {
                    let mut transaction = database.begin(ReadCommitted);
                    let attempt = async {
                        for row in 0..WIDTHS[writer] {
                            transaction.add(writer as u32 * 1000 + row, 1).await?;
                        }
                        transaction.commit().await
                    };
                    match attempt.await {
                        Ok(()) => acknowledged += 1,
                        Err(_) => return acknowledged,
                    }
                }
            })
        });
        let writers: Vec<_> = writers.collect();
        while fixture.begin(ReadCommitted).value(3000).await <= Some(stored[3]) {
            pause().await;
        }
        tokio::time::sleep(Duration::from_millis(round * 13)).await;
        for node in 0..fixture.cluster.size() {
            fixture.cluster.disk(node).cut_power().unwrap();
        }
        for node in 0..fixture.cluster.size() {
            fixture.cluster.crash(node).await;
        }
        let acknowledged = futures::future::try_join_all(writers).await.unwrap();

        fixture = fixture.crash().await;
        for (writer, first) in [0, 1000, 2000, 3000].into_iter().enumerate() {
            let rows = fixture
                .begin(ReadCommitted)
                .rows_in(TABLE, keys(first..first + 1000))
                .await;
            stored[writer] = rows.first().map_or(0, |row| row.1);
            assert!(
                [0, WIDTHS[writer] as usize].contains(&rows.len())
                    && rows.iter().all(|row| row.1 == stored[writer])
            );
            assert!(
                [0, 1].contains(&(stored[writer] - acknowledged[writer])),
                "{stored:?} after {acknowledged:?}"
            );
        }
    }
}

async fn old_versions_stay_for_an_open_snapshot_and_go_after_it(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(1, 0), (2, 0)]).await;
    let mut old = fixture.begin(RepeatableRead);
    let start = old.start_statement().await.unwrap().timestamp();
    let mut writer = fixture.begin(ReadCommitted);
    writer.set(2, None).await.unwrap();
    writer.commit().await.unwrap();
    fixture.set_all([(1, 1)]).await;
    fixture.set_all([(1, 2)]).await;

    fixture.database().collect_garbage(TABLE).await.unwrap();
    assert_eq!(old.rows().await, [(1, 0), (2, 0)]);
    let now = old.latest_view().await.unwrap().timestamp();
    let changes = fixture.database().replay(TABLE, start, now).await.unwrap();
    let values: Vec<_> = changes
        .iter()
        .map(|change| change.value.as_deref().map(number))
        .collect();
    assert_eq!(values, [None, Some(1), Some(2)]);

    drop(old);
    fixture.database().collect_garbage(TABLE).await.unwrap();
    assert_eq!(fixture.stored_versions(TABLE), 1);
    assert_eq!(
        state(fixture.database().replay(TABLE, start, now).await),
        Some(SqlState::SNAPSHOT_TOO_OLD)
    );
}

#[tokio::test]
async fn the_log_does_not_grow_with_the_number_of_commits() {
    let fixture = Fixture::start(Shape::OneShard).await;
    let mut written = 0;
    while written < 4 << 20 {
        let mut transaction = fixture.begin(ReadCommitted);
        transaction.put(TABLE, b"key", &[7; 32 << 10]).unwrap();
        transaction.commit().await.unwrap();
        written += 32 << 10;
    }
    let log_bytes = || -> u64 {
        let files = std::fs::read_dir(fixture.cluster.directory(0).join("log")).unwrap();
        files
            .filter_map(|file| file.ok()?.metadata().ok())
            .map(|file| file.len())
            .sum()
    };
    let deadline = Instant::now() + Duration::from_secs(20);
    while log_bytes() > 1 << 20 {
        assert!(
            Instant::now() < deadline,
            "the log holds {} bytes",
            log_bytes()
        );
        fixture.set_all([(1, 1)]).await;
    }
}
