use super::*;

on_each_shape!(
    uncommitted_writes_are_invisible_and_only_read_committed_sees_later_commits,
    write_skew_is_refused_only_under_serializable,
    serializable_minds_phantoms_and_deletions_but_only_where_it_read,
    a_scan_that_stops_early_and_a_pure_reader_are_not_refused,
    concurrent_serializable_transactions_keep_a_rule_that_spans_rows,
    every_snapshot_balances_while_money_moves,
);

async fn uncommitted_writes_are_invisible_and_only_read_committed_sees_later_commits(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(1, 10), (2, 20)]).await;
    let (mut fresh, mut repeatable) = (fixture.begin(ReadCommitted), fixture.begin(RepeatableRead));
    let mut writer = fixture.begin(ReadCommitted);
    writer.set(1, Some(11)).await.unwrap();
    writer.set(2, None).await.unwrap();
    writer.insert([(3, 30)]).await.unwrap();
    assert_eq!(fresh.rows().await, [(1, 10), (2, 20)]);
    assert_eq!(repeatable.value(1).await, Some(10));

    writer.commit().await.unwrap();
    assert_eq!(fresh.rows().await, [(1, 11), (3, 30)]);
    assert_eq!(repeatable.rows().await, [(1, 10), (2, 20)]);
    for key in [1, 2, 3] {
        assert_eq!(
            repeatable.lock_for_update(key).await.unwrap().change,
            Change::ByOthers
        );
    }
    assert_eq!(
        state(repeatable.set_isolation(Serializable)),
        Some(SqlState::ACTIVE_SQL_TRANSACTION)
    );
}

#[tokio::test]
async fn a_statement_does_not_see_its_own_writes() {
    let fixture = Fixture::with_rows(Shape::OneShard, &[(1, 10)]).await;
    let mut transaction = fixture.begin(ReadCommitted);
    let key = 1_u32.to_be_bytes();
    let view = transaction.start_statement().await.unwrap();
    transaction.put(TABLE, &key, &11_i64.to_be_bytes()).unwrap();
    let next = transaction.start_step(&view);
    for (view, seen, change) in [
        (view, 10, Change::ByThisStatement),
        (next, 11, Change::None),
    ] {
        assert_eq!(
            number(&transaction.get(&view, TABLE, &key).await.unwrap().unwrap()),
            seen
        );
        let locked = transaction
            .lock(&view, TABLE, &key, LockMode::Update, WaitPolicy::Block)
            .await
            .unwrap()
            .unwrap();
        assert_eq!(
            (number(&locked.value.unwrap()), locked.change),
            (11, change)
        );
    }
}

async fn write_skew_is_refused_only_under_serializable(shape: Shape) {
    for (isolation, expected) in [(RepeatableRead, None), (Serializable, REFUSED)] {
        let fixture = Fixture::with_rows(shape, &[(1, 10), (2, 20)]).await;
        let (mut first, mut second) = (fixture.begin(isolation), fixture.begin(isolation));
        first.value(2).await;
        second.value(1).await;
        first.set(1, Some(0)).await.unwrap();
        second.set(2, Some(0)).await.unwrap();
        let (first, second) = tokio::join!(first.commit(), second.commit());
        let mut outcomes = [state(first), state(second)];
        outcomes.sort_by_key(Option::is_some);
        // On two shards each may find the other prepared, and then both are refused.
        assert_eq!(outcomes[1], expected);
        assert!(outcomes[0].is_none() || shape == Shape::Spread && outcomes[0] == expected);
        fixture.set_all([(1, 1), (2, 2)]).await;
    }
}

async fn serializable_minds_phantoms_and_deletions_but_only_where_it_read(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(10, 0), (12, 0), (30, 0)]).await;
    for (key, value, expected) in [
        (15, Some(1), REFUSED),
        (12, None, REFUSED),
        (20, Some(1), None),
        (9, Some(1), None),
    ] {
        let mut reader = fixture.begin(Serializable);
        reader.rows_in(TABLE, keys(10..20)).await;
        reader.set(100, Some(1)).await.unwrap();
        let mut writer = fixture.begin(ReadCommitted);
        writer.set(key, value).await.unwrap();
        writer.commit().await.unwrap();
        fixture.database().collect_garbage(TABLE).await.unwrap();
        assert_eq!(state(reader.commit().await), expected, "key {key}");
    }
}

async fn a_scan_that_stops_early_and_a_pure_reader_are_not_refused(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(1, 0), (2, 0), (3, 0)]).await;
    let (mut first_row, mut pure) = (fixture.begin(Serializable), fixture.begin(Serializable));
    let view = first_row.start_statement().await.unwrap();
    let mut cursor = first_row.scan(&view, TABLE, KeyRange::ALL, false);
    first_row.next_batch(&mut cursor, 1).await.unwrap();
    first_row.set(1, Some(1)).await.unwrap();
    pure.rows().await;
    fixture.set_all([(3, 1)]).await;
    first_row.commit().await.unwrap();
    pure.commit().await.unwrap();
}

/// Each doctor leaves the ward only while seeing another on call, so someone must always be there.
async fn concurrent_serializable_transactions_keep_a_rule_that_spans_rows(shape: Shape) {
    let fixture = Fixture::with_rows(shape, &[(0, 1), (1, 1), (2, 1), (3, 1)]).await;
    let doctors = (0..4).map(|doctor| {
        let database = fixture.database();
        tokio::spawn(async move {
            for _ in 0..shape.rounds(150) {
                let mut transaction = database.begin(Serializable);
                let on_call: i64 = transaction.rows().await.iter().map(|row| row.1).sum();
                assert!(on_call >= 1);
                let may_leave = on_call > 1 && transaction.value(doctor).await == Some(1);
                transaction
                    .set(doctor, Some(i64::from(!may_leave)))
                    .await
                    .unwrap();
                assert!([None, REFUSED].contains(&state(transaction.commit().await)));
            }
        })
    });
    futures::future::try_join_all(doctors).await.unwrap();
}

async fn every_snapshot_balances_while_money_moves(shape: Shape) {
    let fixture = Fixture::start(shape).await;
    let tellers = (0..6).map(|teller| {
        let database = fixture.database();
        tokio::spawn(async move {
            for round in 0..shape.rounds(150) {
                let mut transaction = database.begin(ReadCommitted);
                transaction.add((teller + round) % 3, -7).await.unwrap();
                transaction.add(3 + teller * round % 4, 7).await.unwrap();
                transaction.commit().await.unwrap();
            }
        })
    });
    let tellers: Vec<_> = tellers.collect();
    while !tellers.iter().all(|teller| teller.is_finished()) {
        let mut auditor = fixture.begin(RepeatableRead);
        let mut one_by_one = 0;
        for key in 0..7 {
            one_by_one += auditor.value(key).await.unwrap_or(0);
        }
        assert_eq!(
            (
                one_by_one,
                fixture.rows().await.iter().map(|row| row.1).sum::<i64>()
            ),
            (0, 0)
        );
    }
    futures::future::try_join_all(tellers).await.unwrap();
    assert_eq!(
        fixture
            .rows()
            .await
            .iter()
            .map(|row| row.1.max(0))
            .sum::<i64>(),
        6 * i64::from(shape.rounds(150)) * 7
    );
}
