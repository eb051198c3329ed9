use std::task::Poll;

use super::*;

#[tokio::test]
async fn a_lost_lock_is_taken_again_unless_a_writer_came_between() {
    let rig = Rig::start(3).await;
    rig.put(1, "a").await;
    let (mut lucky, mut passed) = (rig.begin(), rig.begin());
    rig.lock(&mut lucky, 1, LockMode::Update).await;
    rig.lock(&mut passed, 2, LockMode::Update).await;
    rig.crash_leader().await;
    rig.put(2, "between").await;

    let answer = rig.ask(&lucky.commit(&[(1, "b")])).await;
    assert!(matches!(answer, Err(Rejection::HoldLost)));
    lucky.held = Some(
        rig.ask(&lucky.relock_row(1, LockMode::Update))
            .await
            .unwrap(),
    );
    rig.ask(&lucky.commit(&[(1, "b")])).await.unwrap();
    assert_eq!(rig.get(1).await, "b");
    for _ in 0..2 {
        assert!(is_serialization_failure(
            rig.ask(&passed.relock_row(2, LockMode::Update)).await
        ));
    }
}

#[tokio::test]
async fn a_lost_lock_is_not_taken_again_after_another_used_it_without_writing() {
    let rig = Rig::start(1).await;
    for changes_leader_again in [false, true] {
        let (mut excluded, mut sharing) = (rig.begin(), rig.begin());
        rig.lock(&mut excluded, 1, LockMode::Update).await;
        rig.lock(&mut sharing, 2, LockMode::Share).await;
        rig.lose_holds().await;
        let mut other = rig.begin();
        rig.lock(&mut other, 1, LockMode::Share).await;
        rig.lock(&mut other, 2, LockMode::Share).await;
        rig.ask(&other.commit(&[(9, "elsewhere")])).await.unwrap();
        if changes_leader_again {
            rig.crash_leader().await;
        }
        assert!(is_serialization_failure(
            rig.ask(&excluded.relock_row(1, LockMode::Update)).await
        ));
        rig.ask(&sharing.relock_row(2, LockMode::Share))
            .await
            .unwrap();
        rig.lose_holds().await;
    }
}

#[tokio::test]
async fn a_fence_turns_away_older_plans_on_both_halves_of_a_split() {
    let rig = Rig::start(1).await;
    let request = |actor: Actor, lock, bounds: &Bounds| LockTable {
        owner: actor.owner(),
        bounds: bounds.clone(),
        table: TABLE,
        lock,
        planned_at: Some(actor.attempt.floor),
    };
    let whole = Bounds::whole(DATASPACE);
    let (mut ddl, mut earlier) = (rig.begin(), rig.begin());
    earlier.held = Some(
        rig.ask(&request(earlier, TableLock::Shared, &whole))
            .await
            .unwrap(),
    );
    let exclusive = request(ddl, TableLock::Exclusive, &whole);
    assert!(waits(rig.ask(&exclusive)).await);
    rig.lose_holds().await;
    ddl.held = Some(rig.ask(&exclusive).await.unwrap());
    let at = rig.ask(&ddl.prepare(&[])).await.unwrap();
    rig.crash_leader().await;
    let stale = rig.begin();
    assert!(waits(rig.ask(&request(stale, TableLock::Shared, &whole))).await);
    rig.ask(&ddl.resolve(Decision::Commit(at.max(rig.now()))))
        .await
        .unwrap();

    let relock = earlier.relock(Relocked::Table(TABLE, TableLock::Shared));
    assert!(is_serialization_failure(rig.ask(&relock).await));
    rig.0.split(FIRST, key(100)).await;
    for number in [0, 100] {
        let bounds = rig.leader(number).await.descriptor().bounds;
        let answer = rig
            .ask_at(number, &request(stale, TableLock::Shared, &bounds))
            .await;
        assert!(matches!(answer, Err(Rejection::SchemaChanged)));
        rig.ask_at(number, &request(rig.begin(), TableLock::Shared, &bounds))
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_commit_that_is_dropped_at_any_point_leaks_no_lock() {
    let rig = Rig::start(1).await;
    let shard = rig.leader(0).await;
    for polls in 0..6 {
        let mut actor = rig.begin();
        let before = rig.lock(&mut actor, 1, LockMode::Update).await;
        let after = format!("{before}x");
        let request = actor.having_read(actor.commit(&[(1, &after)]), 0, 9);
        let mut commit = Box::pin(request.run(&shard));
        for _ in 0..polls {
            if futures::poll!(&mut commit).is_ready() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        drop(commit);
        let transaction = actor.attempt.transaction;
        Release { transaction }.deliver(&shard);
        let expected = match rig.ask(&actor.inquire()).await.unwrap() {
            Status::Committed(_) => after,
            _ => before,
        };
        assert_eq!(rig.get(1).await, expected);
        assert!(shard.tenure().unwrap().locks.is_empty());
    }
}

#[tokio::test]
async fn a_pause_waits_for_prepares_and_then_redirects_waiters() {
    let rig = Rig::start(1).await;
    let shard = rig.leader(0).await;
    let (mut holder, waiter, prepared) = (rig.begin(), rig.begin(), rig.begin());
    rig.lock(&mut holder, 1, LockMode::Update).await;
    let relock = waiter.relock_row(1, LockMode::Update);
    let mut waiting = Box::pin(relock.run(&shard));
    assert!(waits(&mut waiting).await);
    rig.ask(&prepared.prepare(&[(2, "x")])).await.unwrap();

    let mut pausing = Box::pin(shard.pause(shard.group().current_leadership().term));
    while !shard.tenure().unwrap().unresolved()[0].is_contested {
        assert!(waits(&mut pausing).await);
    }
    rig.ask(&prepared.resolve(Decision::Retry)).await.unwrap();
    let paused = pausing.await.unwrap();
    assert!(matches!(
        waiting.await,
        Err(Rejection::Redirect(Redirect::Busy))
    ));
    assert!(waits(rig.get(1)).await);
    drop(paused);
    assert_eq!(rig.get(2).await, "");
}

#[tokio::test]
async fn a_request_that_may_not_wait_gives_a_prepared_holder_a_moment() {
    let rig = Rig::start(1).await;
    let (mut holder, other) = (rig.begin(), rig.begin());
    rig.lock(&mut holder, 1, LockMode::Update).await;
    let request = Lock {
        owner: other.owner(),
        table: None,
        space: SPACE,
        key: Key::from_vec(key(1)),
        mode: LockMode::Share,
        wait: WaitPolicy::Skip,
        at: other.attempt.floor,
        if_visible: false,
    };
    let shard = rig.leader(1).await;
    let at_once = futures::poll!(Box::pin(request.run(&shard)));
    assert!(matches!(
        at_once,
        Poll::Ready(Ok(LockReply {
            row: LockedRow::Skipped,
            ..
        }))
    ));

    let at = rig.ask(&holder.prepare(&[])).await.unwrap();
    assert!(matches!(
        rig.ask(&request).await.unwrap().row,
        LockedRow::Skipped
    ));
    let mut asking = Box::pin(request.run(&shard));
    assert!(futures::poll!(&mut asking).is_pending());
    rig.ask(&holder.resolve(Decision::Commit(at)))
        .await
        .unwrap();
    assert!(matches!(
        asking.await.unwrap().row,
        LockedRow::Locked { .. }
    ));
}
