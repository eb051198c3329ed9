use super::*;

#[tokio::test]
async fn a_second_writer_waits_and_builds_on_the_first() {
    let node = Node::with_rows(&[(1, 10)]).await;
    let (mut first, mut second) = (node.begin(ReadCommitted), node.begin(ReadCommitted));
    first.add(1, 1).await.unwrap();
    assert_eq!(
        second
            .lock_key(1, LockMode::Share, WaitPolicy::Skip)
            .await
            .unwrap(),
        None
    );
    let refused = second.lock_key(1, LockMode::Share, WaitPolicy::Error).await;
    assert_eq!(state(refused), Some(SqlState::LOCK_NOT_AVAILABLE));
    let waiting = blocked(second.add(1, 1)).await;
    first.commit().await.unwrap();
    waiting.await.unwrap();
    second.commit().await.unwrap();
    assert_eq!(node.rows().await, [(1, 12)]);
}

#[tokio::test]
async fn a_deadlock_over_a_row_and_a_table_has_one_victim() {
    let node = Node::start().await;
    let (mut first, mut second) = (node.begin(ReadCommitted), node.begin(ReadCommitted));
    first.set(1, Some(1)).await.unwrap();
    second.lock_table(7, TableLock::Shared).await.unwrap();
    let waiting = blocked(first.lock_table(7, TableLock::Exclusive)).await;
    assert_eq!(
        state(second.set(1, Some(2)).await),
        Some(SqlState::DEADLOCK_DETECTED)
    );
    drop(second);
    waiting.await.unwrap();
    first.commit().await.unwrap();
    assert_eq!(node.rows().await, [(1, 1)]);
}

#[tokio::test]
async fn a_cancelled_wait_leaves_the_transaction_usable() {
    let node = Node::start().await;
    let (mut holder, mut impatient) = (node.begin(ReadCommitted), node.begin(ReadCommitted));
    holder.set(1, Some(1)).await.unwrap();
    drop(blocked(impatient.set(1, Some(2))).await);
    assert_eq!(node.database.lock_waiters(), 0);
    drop(holder);
    node.set_all([(1, 3)]).await;
    impatient.set(2, Some(2)).await.unwrap();
    impatient.commit().await.unwrap();
    assert_eq!(node.rows().await, [(1, 3), (2, 2)]);
}

#[tokio::test]
async fn a_rollback_to_a_savepoint_frees_later_locks_and_undoing_writes_does_not() {
    let node = Node::start().await;
    let (mut first, mut second) = (node.begin(ReadCommitted), node.begin(ReadCommitted));
    first.set(1, Some(1)).await.unwrap();
    let savepoint = first.savepoint();
    first.set(1, Some(2)).await.unwrap();
    first.set(2, Some(2)).await.unwrap();
    first.lock_table(7, TableLock::Exclusive).await.unwrap();

    first.undo_writes(savepoint);
    assert_eq!(first.rows().await, [(1, 1)]);
    let waiting = blocked(second.set(2, Some(3))).await;
    first.rollback_to(savepoint);
    waiting.await.unwrap();
    second.lock_table(7, TableLock::Exclusive).await.unwrap();
    drop(blocked(first.lock_table(7, TableLock::Shared)).await);
    drop(blocked(second.set(1, Some(3))).await);
}

#[tokio::test]
async fn an_insert_waits_to_learn_whether_its_key_is_taken() {
    let node = Node::start().await;
    for (key, commits) in [(1, false), (2, true)] {
        let (mut first, mut second) = (node.begin(ReadCommitted), node.begin(RepeatableRead));
        assert_eq!(first.insert([(key, 1)]).await.unwrap(), None);
        let waiting = blocked(second.insert([(9, 2), (key, 2)])).await;
        match commits {
            true => first.commit().await.unwrap(),
            false => drop(first),
        }
        assert_eq!(waiting.await.unwrap(), commits.then_some(1));
    }
}

#[tokio::test]
async fn an_abandoned_commit_still_ends_and_frees_its_locks() {
    let node = Node::start().await;
    let mut transaction = node.begin(ReadCommitted);
    transaction.set(1, Some(1)).await.unwrap();
    transaction.set(2, Some(1)).await.unwrap();
    let _ = futures::poll!(Box::pin(transaction.commit()));
    node.set_all([(1, 2)]).await;
    assert_eq!(node.rows().await, [(1, 2), (2, 1)]);
}
