//! Locks that are lost with a leader, a split or a merge.

use super::*;

/// A key in the middle of the second shard.
const KEY: u32 = 10;

#[derive(Clone, Copy, Debug)]
enum Loss {
    Transfer,
    Split,
    Merge,
}

impl Loss {
    const ALL: [Loss; 3] = [Loss::Transfer, Loss::Split, Loss::Merge];

    async fn strike(self, fixture: &Fixture) {
        match self {
            Loss::Transfer => fixture.change_leader(KEY).await,
            Loss::Split => fixture.split_at(KEY).await,
            Loss::Merge => fixture.merge_at(KEY).await,
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_lost_lock_that_nobody_used_costs_nothing() {
    let fixture = Fixture::start(Shape::Spread).await;
    for loss in Loss::ALL {
        let mut writer = fixture.begin(Serializable);
        let view = writer.start_statement().await.unwrap();
        writer.write_to_table(TABLE, &view);
        writer.rows_in(TABLE, keys(5..15)).await;
        for key in [KEY - 1, KEY, 3000] {
            writer.add(key, 1).await.unwrap();
        }
        loss.strike(&fixture).await;
        fixture.set_all([(20, 0)]).await;
        writer.add(KEY + 1, 1).await.unwrap();
        writer.commit().await.unwrap();
    }
    assert_eq!(
        fixture.rows().await,
        [(9, 3), (10, 3), (11, 3), (20, 0), (3000, 3)]
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_lost_lock_that_another_used_fails_the_commit_on_every_shard() {
    let fixture = Fixture::start(Shape::Spread).await;
    for (round, loss) in (0..).zip(Loss::ALL) {
        let (mut writer, mut guard) = (fixture.begin(ReadCommitted), fixture.begin(ReadCommitted));
        writer.add(KEY, 100).await.unwrap();
        writer.add(3000, 100).await.unwrap();
        guard
            .lock_key(KEY + 1, LockMode::Share, WaitPolicy::Block)
            .await
            .unwrap();
        loss.strike(&fixture).await;
        fixture.set_all([(KEY, round), (KEY + 1, round)]).await;
        // Taking the lock again does not hide the gap.
        writer.add(KEY, 100).await.unwrap();
        assert_eq!(state(writer.commit().await), REFUSED, "{loss:?}");
        assert_eq!(state(guard.commit().await), REFUSED, "{loss:?}");
        assert_eq!(fixture.rows().await, [(KEY, round), (KEY + 1, round)]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn ddl_outlives_a_lost_table_lock_unless_a_writer_got_in() {
    let fixture = Fixture::start(Shape::Spread).await;
    for is_overtaken in [false, true] {
        let mut ddl = fixture.begin(ReadCommitted);
        ddl.lock_keyspace(TABLE).await.unwrap();
        ddl.insert_many(INDEX, &entries([(1, 1)]), false)
            .await
            .unwrap();
        fixture.change_leader(KEY).await;
        if is_overtaken {
            let mut writer = fixture.begin(ReadCommitted);
            let view = writer.start_statement().await.unwrap();
            writer.write_to_table(TABLE, &view);
            writer.add(KEY, 1).await.unwrap();
            writer.commit().await.unwrap();
        }
        assert_eq!(state(ddl.commit().await), REFUSED.filter(|_| is_overtaken));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_writer_whose_table_lock_was_lost_does_not_commit_past_ddl() {
    let fixture = Fixture::start(Shape::Spread).await;
    for loss in Loss::ALL {
        let mut writer = fixture.begin(ReadCommitted);
        let view = writer.start_statement().await.unwrap();
        writer.write_to_table(TABLE, &view);
        writer.add(KEY, 1).await.unwrap();
        writer.add(3000, 1).await.unwrap();
        loss.strike(&fixture).await;
        let mut ddl = fixture.begin(ReadCommitted);
        ddl.lock_keyspace(TABLE).await.unwrap();
        ddl.insert_many(INDEX, &entries([(1, 1)]), false)
            .await
            .unwrap();
        ddl.commit().await.unwrap();
        assert_eq!(state(writer.commit().await), REFUSED, "{loss:?}");
    }
    assert_eq!(fixture.rows().await, []);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_transaction_outlives_its_leader_and_a_dead_coordinator_s_locks_are_freed() {
    let mut fixture = Fixture::start(Shape::Spread).await;
    let doomed = fixture.leader_of(KEY).await;
    let mut survivor = fixture.cluster.node((doomed + 1) % 3).begin(ReadCommitted);
    survivor.add(KEY, 1).await.unwrap();
    survivor.add(1, 1).await.unwrap();
    let mut orphan = fixture.cluster.node(doomed).begin(ReadCommitted);
    orphan.add(3000, 100).await.unwrap();

    fixture.cluster.crash(doomed).await;
    survivor.add(3000, 1).await.unwrap();
    survivor.commit().await.unwrap();
    assert_eq!(fixture.rows().await, [(1, 1), (KEY, 1), (3000, 1)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn without_a_majority_requests_fail_in_bounded_time() {
    let mut fixture = Fixture::start_with(Shape::Spread, |settings| {
        settings.patience = Duration::from_secs(1)
    })
    .await;
    let mut stranded = fixture.cluster.node(0).begin(RepeatableRead);
    stranded.add(KEY, 1).await.unwrap();
    fixture.cluster.crash(1).await;
    fixture.cluster.crash(2).await;
    assert_eq!(state(stranded.add(KEY + 1, 1).await), REFUSED);
    let unknown = Some(SqlState::STATEMENT_COMPLETION_UNKNOWN);
    assert!([REFUSED, unknown].contains(&state(stranded.commit().await)));
}
