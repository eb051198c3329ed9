use super::*;

on_each_shape!(
    locks_are_free_once_their_transaction_is_told_so,
    rows_locked_ahead_are_taken_in_order_and_then_cost_no_message,
    a_cycle_over_several_shards_has_one_victim,
    reading_to_lock_gives_the_snapshot_s_row_and_leaves_a_missing_one_alone,
    ddl_waits_for_writers_on_every_shard_and_then_turns_old_plans_away,
    optimistic_writers_never_wait_and_the_first_to_commit_wins,
    a_second_writer_waits_and_builds_on_the_first,
    a_deadlock_over_a_row_and_a_table_has_one_victim,
    a_cancelled_wait_leaves_the_transaction_usable,
    a_rollback_to_a_savepoint_frees_later_locks_and_undoing_writes_does_not,
    an_insert_waits_to_learn_whether_its_key_is_taken,
    an_abandoned_commit_still_ends_and_frees_its_locks,
);

async fn a_second_writer_waits_and_builds_on_the_first(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(1, 10)]).await;
    let (mut first, mut second) = (fixture.begin(ReadCommitted), fixture.begin(ReadCommitted));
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
    let waiting = fixture.blocked(second.add(1, 1)).await;
    first.commit().await.unwrap();
    waiting.await.unwrap();
    second.commit().await.unwrap();
    assert_eq!(fixture.rows().await, [(1, 12)]);
}

async fn a_deadlock_over_a_row_and_a_table_has_one_victim(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    let (mut first, mut second) = (fixture.begin(ReadCommitted), fixture.begin(ReadCommitted));
    first.set(1, Some(1)).await.unwrap();
    second.lock_table(7, TableLock::Shared).await.unwrap();
    let waiting = fixture
        .blocked(first.lock_table(7, TableLock::Exclusive))
        .await;
    assert_eq!(
        state(second.set(1, Some(2)).await),
        Some(SqlState::DEADLOCK_DETECTED)
    );
    drop(second);
    waiting.await.unwrap();
    first.commit().await.unwrap();
    assert_eq!(fixture.rows().await, [(1, 1)]);
}

async fn a_cancelled_wait_leaves_the_transaction_usable(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    let (mut holder, mut impatient) = (fixture.begin(ReadCommitted), fixture.begin(ReadCommitted));
    holder.set(1, Some(1)).await.unwrap();
    drop(fixture.blocked(impatient.set(1, Some(2))).await);
    eventually("nobody waits", async || fixture.lock_waiters() == 0).await;
    drop(holder);
    fixture.set_all([(1, 3)]).await;
    impatient.set(2, Some(2)).await.unwrap();
    impatient.commit().await.unwrap();
    assert_eq!(fixture.rows().await, [(1, 3), (2, 2)]);
}

async fn a_rollback_to_a_savepoint_frees_later_locks_and_undoing_writes_does_not(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    let (mut first, mut second) = (fixture.begin(ReadCommitted), fixture.begin(ReadCommitted));
    first.set(1, Some(1)).await.unwrap();
    let savepoint = first.savepoint();
    first.set(1, Some(2)).await.unwrap();
    first.set(2, Some(2)).await.unwrap();
    first.lock_table(7, TableLock::Exclusive).await.unwrap();

    first.undo_writes(savepoint);
    assert_eq!(first.rows().await, [(1, 1)]);
    let waiting = fixture.blocked(second.set(2, Some(3))).await;
    first.rollback_to(savepoint);
    waiting.await.unwrap();
    second.lock_table(7, TableLock::Exclusive).await.unwrap();
    drop(
        fixture
            .blocked(first.lock_table(7, TableLock::Shared))
            .await,
    );
    eventually("nobody waits", async || fixture.lock_waiters() == 0).await;
    drop(fixture.blocked(second.set(1, Some(3))).await);
}

async fn an_insert_waits_to_learn_whether_its_key_is_taken(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    for (key, commits) in [(1, false), (2, true)] {
        let (mut first, mut second) = (fixture.begin(ReadCommitted), fixture.begin(RepeatableRead));
        assert_eq!(first.insert([(key, 1)]).await.unwrap(), None);
        let waiting = fixture.blocked(second.insert([(9, 2), (key, 2)])).await;
        match commits {
            true => first.commit().await.unwrap(),
            false => drop(first),
        }
        assert_eq!(waiting.await.unwrap(), commits.then_some(1));
    }
}

async fn an_abandoned_commit_still_ends_and_frees_its_locks(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    let mut transaction = fixture.begin(ReadCommitted);
    transaction.set(1, Some(1)).await.unwrap();
    transaction.set(2, Some(1)).await.unwrap();
    let _ = futures::poll!(Box::pin(transaction.commit()));
    fixture.set_all([(1, 2)]).await;
    assert_eq!(fixture.rows().await, [(1, 2), (2, 1)]);
}

async fn a_cycle_over_several_shards_has_one_victim(shape: Shape) {
    const KEYS: [u32; 3] = [1, 20, 3000];
    let fixture = Fixture::start(shape).await;
    let mut transactions = Vec::new();
    for key in KEYS {
        let mut transaction = fixture.begin(ReadCommitted);
        transaction.add(key, 1).await.unwrap();
        transactions.push(transaction);
    }
    let closing = transactions
        .into_iter()
        .enumerate()
        .map(|(index, mut transaction)| async move {
            transaction.add(KEYS[(index + 1) % 3], 1).await?;
            transaction.commit().await
        });
    let errors: Vec<_> = futures::future::join_all(closing)
        .await
        .into_iter()
        .filter_map(state)
        .collect();
    assert_eq!(errors, [SqlState::DEADLOCK_DETECTED]);
    assert_eq!(fixture.rows().await.iter().map(|row| row.1).sum::<i64>(), 4);
}

async fn reading_to_lock_gives_the_snapshot_s_row_and_leaves_a_missing_one_alone(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(1, 10)]).await;
    let mut updater = fixture.begin(ReadCommitted);
    let view = updater.start_statement().await.unwrap();
    fixture.set_all([(1, 11)]).await;
    let (present, missing) = (1_u32.to_be_bytes(), 2_u32.to_be_bytes());

    assert_eq!(
        updater
            .get_to_lock(&view, TABLE, &missing, LockMode::Update)
            .await
            .unwrap(),
        None
    );
    fixture.set_all([(2, 20)]).await;
    let seen = updater
        .get_to_lock(&view, TABLE, &present, LockMode::Update)
        .await
        .unwrap();
    assert_eq!(seen.as_deref().map(number), Some(10));
    let mut other = fixture.begin(ReadCommitted);
    assert_eq!(
        other
            .lock_key(1, LockMode::Share, WaitPolicy::Skip)
            .await
            .unwrap(),
        None
    );

    let locking = updater.lock(&view, TABLE, &present, LockMode::Update, WaitPolicy::Block);
    let locked = futures::FutureExt::now_or_never(locking)
        .expect("it sends nothing")
        .unwrap()
        .unwrap();
    assert_eq!(
        (locked.value.as_deref().map(number), locked.change),
        (Some(11), Change::ByOthers)
    );
}

async fn ddl_waits_for_writers_on_every_shard_and_then_turns_old_plans_away(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    for (key, is_unique) in [(1, true), (20, false), (3000, true)] {
        let (mut writer, mut late) = (fixture.begin(ReadCommitted), fixture.begin(ReadCommitted));
        let view = writer.start_statement().await.unwrap();
        writer.write_to_table(TABLE, &view);
        writer
            .insert_many(TABLE, &entries([(key, 1)]), is_unique)
            .await
            .unwrap();
        let old_plan = late.start_statement().await.unwrap();

        let mut ddl = fixture.begin(ReadCommitted);
        let waiting = fixture.blocked(ddl.lock_keyspace(TABLE)).await;
        writer.commit().await.unwrap();
        waiting.await.unwrap();
        ddl.insert_many(INDEX, &entries([(key, 0)]), false)
            .await
            .unwrap();
        ddl.changes_catalog();
        ddl.commit().await.unwrap();

        late.write_to_table(TABLE, &old_plan);
        assert!(is_schema_changed(
            &late.set(key + 1, Some(1)).await.unwrap_err()
        ));
        let new_plan = late.start_statement().await.unwrap();
        assert!(new_plan.catalog_stamp() > old_plan.catalog_stamp());
        late.write_to_table(TABLE, &new_plan);
        late.set(key + 1, Some(1)).await.unwrap();
        late.commit().await.unwrap();
    }
    assert_eq!(fixture.rows().await.len(), 6);
}

async fn optimistic_writers_never_wait_and_the_first_to_commit_wins(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(1, 10), (20, 20)]).await;
    let mut writers = [0, 1, 2, 3].map(|_| fixture.begin(ReadCommitted));
    writers
        .iter_mut()
        .for_each(|writer| writer.set_lock_mode(Locking::Optimistic));
    let [mut winner, mut updater, mut inserter, mut bystander] = writers;
    winner.add(1, 1).await.unwrap();
    assert_eq!(winner.insert([(30, 1)]).await.unwrap(), None);
    updater.add(20, 5).await.unwrap();
    updater.add(1, 5).await.unwrap();
    assert_eq!(inserter.insert([(30, 2)]).await.unwrap(), None);
    assert_eq!(bystander.insert([(31, 0), (20, 0)]).await.unwrap(), Some(1));
    bystander.add(3000, 7).await.unwrap();

    winner.commit().await.unwrap();
    assert_eq!(state(updater.commit().await), REFUSED);
    assert_eq!(state(inserter.commit().await), REFUSED);
    bystander.commit().await.unwrap();
    assert_eq!(
        fixture.rows().await,
        [(1, 11), (20, 20), (30, 1), (3000, 7)]
    );
}

async fn rows_locked_ahead_are_taken_in_order_and_then_cost_no_message(shape: Shape) {
    const KEYS: [u32; 6] = [3, 4, 30, 1, 0, 3000];
    let fixture = Fixture::with_rows(shape, &KEYS.map(|key| (key, 0))).await;
    let [mut holder, mut updater, mut other] = [0, 1, 2].map(|_| fixture.begin(ReadCommitted));
    holder.add(30, 5).await.unwrap();
    let (view, keys) = (
        updater.start_statement().await.unwrap(),
        KEYS.map(u32::to_be_bytes),
    );
    let waiting = fixture
        .blocked(updater.lock_ahead(&view, TABLE, &keys, LockMode::Update))
        .await;
    for (key, is_free) in [(4, false), (1, true)] {
        let locked = other
            .lock_key(key, LockMode::Update, WaitPolicy::Skip)
            .await;
        assert_eq!(locked.unwrap().is_some(), is_free);
    }
    drop(other);
    holder.commit().await.unwrap();
    waiting.await.unwrap();

    for key in &keys[1..] {
        let locking = updater.lock(&view, TABLE, key, LockMode::Update, WaitPolicy::Block);
        let locked = futures::FutureExt::now_or_never(locking)
            .expect("it sends nothing")
            .unwrap()
            .unwrap();
        let value = number(&locked.value.unwrap());
        assert_eq!(locked.change == Change::ByOthers, value == 5);
        updater.put(TABLE, key, &(value + 1).to_be_bytes()).unwrap();
    }
    fixture.split_at(4).await;
    updater.commit().await.unwrap();
    assert_eq!(
        fixture.rows().await,
        [(0, 1), (1, 1), (3, 0), (4, 1), (30, 6), (3000, 1)]
    );
}

async fn locks_are_free_once_their_transaction_is_told_so(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    for round in 0..30 {
        let mut holder = fixture.begin(ReadCommitted);
        holder.lock_for_update(10).await.unwrap();
        match round % 2 {
            0 => holder.commit().await.unwrap(),
            _ => holder.roll_back().await,
        }
        for node in fixture.cluster.running_nodes() {
            let mut next = node.begin(ReadCommitted);
            next.lock_key(10, LockMode::Update, WaitPolicy::Error)
                .await
                .unwrap();
            next.roll_back().await;
        }
    }
}
