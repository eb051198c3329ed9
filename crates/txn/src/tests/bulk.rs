use super::*;

/// Every key below `count` once, in no order.
fn shuffled(count: u32) -> impl Iterator<Item = (u32, i64)> {
    (0..count)
        .map(move |index| index * 7919 % count)
        .map(|key| (key, i64::from(key)))
}

fn staged_files(node: &Node) -> usize {
    std::fs::read_dir(node.directory.path().join("rows/staging"))
        .unwrap()
        .count()
}

#[tokio::test]
async fn a_large_commit_appears_at_once_with_its_index_and_survives_a_crash() {
    let node = Node::start().await;
    let mut before = node.begin(RepeatableRead);
    before.value(0).await;
    let mut loader = node.begin(ReadCommitted);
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
            seen = node.rows().await;
        }
        seen
    };
    let (committed, seen) = tokio::join!(loader.commit(), watch);
    committed.unwrap();
    let expected: Vec<_> = (0..5000).map(|key| (key, i64::from(key))).collect();
    assert_eq!(seen, expected);
    assert_eq!(before.rows().await, []);
    drop(before);

    let node = node.crash().await;
    assert_eq!(node.rows().await, expected);
    assert_eq!(
        node.begin(ReadCommitted)
            .rows_in(INDEX, KeyRange::ALL)
            .await,
        expected
    );
    assert_eq!(staged_files(&node), 0);
    let clashing = (5000..5400).map(|key| (key, 0)).chain([(77, 0)]);
    assert_eq!(
        node.begin(ReadCommitted).insert(clashing).await.unwrap(),
        Some(400)
    );
}

#[tokio::test]
async fn a_large_commit_that_is_refused_leaves_nothing() {
    let node = Node::start().await;
    node.set_all(shuffled(500)).await;
    let mut loader = node.begin(Serializable);
    loader.value(9000).await;
    for key in 0..500 {
        loader.set(key, None).await.unwrap();
    }
    node.set_all([(9000, 1)]).await;
    assert_eq!(
        state(loader.commit().await),
        Some(SqlState::SERIALIZATION_FAILURE)
    );

    node.set_all([(0, -1)]).await;
    assert_eq!(node.rows().await.len(), 501);
    assert_eq!(staged_files(&node), 0);
    node.database.collect_garbage(TABLE).await.unwrap();
    assert_eq!(node.database.rows().stored_versions(TABLE).unwrap(), 501);
}

#[tokio::test]
async fn a_transaction_beyond_the_memory_budget_fails_alone_and_gives_it_back() {
    let node = Node::start().await;
    let memory = node.database.memory();
    let mut others = memory.reservation();
    others
        .grow(memory.limit() - memory.used() - (1 << 20))
        .unwrap();
    let idle = memory.used();

    let mut greedy = node.begin(ReadCommitted);
    let savepoint = greedy.savepoint();
    let refused =
        (0..2000_u32).try_for_each(|key| greedy.put(TABLE, &key.to_be_bytes(), &[0; 1000]));
    assert_eq!(state(refused), Some(SqlState::OUT_OF_MEMORY));
    greedy.rollback_to(savepoint);
    node.set_all([(1, 1)]).await;
    greedy.commit().await.unwrap();
    assert_eq!((memory.used(), node.rows().await), (idle, vec![(1, 1)]));
}
