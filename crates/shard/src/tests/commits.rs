use albireo_storage::LoadId;

use super::*;
use crate::state::Command;

#[tokio::test]
async fn a_prepare_keeps_its_writes_locks_and_reads_through_crashes() {
    for nodes in [1, 3] {
        let rig = Rig::start(nodes).await;
        rig.put(1, "old").await;
        let mut actor = rig.begin();
        rig.lock(&mut actor, 1, LockMode::Update).await;
        rig.lock(&mut actor, 2, LockMode::Share).await;
        let prepare = actor.having_read(actor.prepare(&[(1, "new")]), 10, 20);
        let before = rig.now();
        let prepared = rig.ask(&prepare).await.unwrap();
        rig.crash_leader().await;
        rig.leader(0).await.store().flush().unwrap();
        rig.crash_leader().await;

        assert_eq!(
            rig.ask(&actor.inquire()).await.unwrap(),
            Status::Prepared(prepared)
        );
        assert_eq!(rig.get_at(1, before).await.unwrap(), "old");
        assert!(waits(rig.get(1)).await);
        assert!(rig.is_locked(1).await && rig.is_locked(2).await);
        assert!(waits(rig.put(15, "phantom")).await);
        rig.put(3, "unrelated").await;

        let (between, at) = (rig.now(), rig.now());
        for _ in 0..2 {
            rig.ask(&actor.resolve(Decision::Commit(at))).await.unwrap();
        }
        rig.ask(&actor.resolve(Decision::Abort)).await.unwrap();
        assert_eq!(rig.get_at(1, between).await.unwrap(), "old");
        assert_eq!(rig.get_at(1, at).await.unwrap(), "new");
        assert_eq!(
            rig.ask(&actor.inquire()).await.unwrap(),
            Status::Committed(at)
        );
        rig.put(2, "free").await;
        rig.put(16, "free").await;
    }
}

/// So the rows of a table that was just created or rewritten are written.
#[tokio::test]
async fn later_writers_find_rows_that_were_prepared_without_locks() {
    let rig = Rig::start(1).await;
    let filler = rig.begin();
    let prepare = filler.prepare(&[(1, "one"), (2, "two")]);
    let at = rig.ask(&prepare).await.unwrap();

    let mut upserter = rig.begin();
    let claim = Claim {
        owner: rig.begin().owner(),
        table: None,
        space: SPACE,
        keys: entries(&[(0, ""), (1, "")]),
        as_range: false,
    };
    let resolve = filler.resolve(Decision::Commit(at));
    let (claimed, locked, resolved) = tokio::join!(
        rig.ask(&claim),
        rig.lock(&mut upserter, 2, LockMode::Update),
        async {
            tokio::time::sleep(Duration::from_millis(60)).await;
            rig.ask(&resolve).await
        }
    );
    resolved.unwrap();
    assert_eq!(claimed.unwrap().1, [1]);
    assert_eq!(locked, "two");
}

#[tokio::test]
async fn a_refused_attempt_never_commits_and_the_next_commits_once() {
    let rig = Rig::start(1).await;
    let mut actor = rig.begin();
    let late = actor.commit(&[(1, "late")]);
    assert_eq!(rig.ask(&actor.inquire()).await.unwrap(), Status::Refused);
    assert!(matches!(rig.ask(&late).await, Err(Rejection::Refused)));
    rig.crash_leader().await;
    assert!(matches!(rig.ask(&late).await, Err(Rejection::Refused)));

    let refused = actor;
    actor.attempt.number += 1;
    let commit = actor.commit(&[(1, "once")]);
    let at = rig.ask(&commit).await.unwrap();
    rig.put(1, "later").await;
    assert!(matches!(
        rig.ask(&commit).await,
        Err(Rejection::Unanswered(_))
    ));
    assert_eq!(
        rig.ask(&actor.inquire()).await.unwrap(),
        Status::Committed(at)
    );
    assert_eq!(rig.ask(&refused.inquire()).await.unwrap(), Status::Refused);
    assert_eq!(rig.get(1).await, "later");
}

#[tokio::test]
async fn a_later_attempt_ends_an_earlier_prepare_and_keeps_the_hold() {
    let rig = Rig::start(1).await;
    let mut actor = rig.begin();
    rig.lock(&mut actor, 1, LockMode::Update).await;
    rig.ask(&actor.prepare(&[(1, "first")])).await.unwrap();
    let first = actor;
    actor.attempt.number += 1;
    let at = rig.ask(&actor.prepare(&[(1, "second")])).await.unwrap();
    rig.ask(&first.resolve(Decision::Abort)).await.unwrap();
    assert!(rig.is_locked(1).await);
    rig.ask(&actor.resolve(Decision::Commit(at))).await.unwrap();
    assert_eq!(rig.get(1).await, "second");
}

#[tokio::test]
async fn a_decided_prepare_hands_its_rows_to_the_next_writer_before_it_is_applied() {
    let rig = Rig::start(1).await;
    let mut timestamps = Vec::new();
    for round in 0..200 {
        let mut actor = rig.begin();
        let seen = rig.lock(&mut actor, 1, LockMode::Update).await;
        assert_eq!(seen.len(), round);
        let value = seen + "x";
        if round % 3 == 2 {
            timestamps.push(rig.ask(&actor.commit(&[(1, &value)])).await.unwrap());
            continue;
        }
        let at = rig.ask(&actor.prepare(&[(1, &value)])).await.unwrap();
        ShardClient::Local(rig.leader(1).await).send(actor.resolve(Decision::Commit(at)));
        assert_eq!(rig.get(1).await, value);
        timestamps.push(at);
    }
    for (round, at) in timestamps.into_iter().enumerate() {
        assert_eq!(rig.get_at(1, at).await.unwrap().len(), round + 1);
    }
}

#[tokio::test]
async fn a_key_without_a_lock_is_written_in_timestamp_order() {
    let rig = Rig::start(1).await;
    let (first, second) = (rig.begin(), rig.begin());
    let at = rig.ask(&first.prepare(&[(1, "first")])).await.unwrap();
    let commit = second.commit(&[(1, "second")]);
    assert!(waits(rig.ask(&commit)).await);
    rig.ask(&first.resolve(Decision::Commit(at))).await.unwrap();
    rig.ask(&commit).await.unwrap();
    assert_eq!(rig.get_at(1, at).await.unwrap(), "first");
    assert_eq!(rig.get(1).await, "second");
}

#[tokio::test]
async fn validation_waits_for_a_prepared_writer_and_goes_by_its_outcome() {
    let rig = Rig::start(1).await;
    for commits in [false, true] {
        let (reader, writer) = (rig.begin(), rig.begin());
        let at = rig.ask(&writer.prepare(&[(15, "phantom")])).await.unwrap();
        let prepare = reader.having_read(reader.prepare(&[(1, "x")]), 10, 20);
        let mut validating = Box::pin(rig.ask(&prepare));
        assert!(waits(&mut validating).await);
        let unresolved = rig.leader(0).await.tenure().unwrap().unresolved();
        assert!(
            unresolved[0].is_contested,
            "the older one must not wait for ever"
        );

        let decision = if commits {
            Decision::Commit(at)
        } else {
            Decision::Abort
        };
        rig.ask(&writer.resolve(decision)).await.unwrap();
        assert_eq!(is_serialization_failure(validating.await), commits);
        rig.ask(&reader.resolve(Decision::Abort)).await.unwrap();
    }
}

#[tokio::test]
async fn validation_sees_commits_from_before_a_restart() {
    let rig = Rig::start(1).await;
    let reader = rig.begin();
    rig.put(15, "phantom").await;
    rig.0.stop(1).await;
    rig.0.start_node(1).await;
    let commit = reader.having_read(reader.commit(&[(1, "x")]), 10, 20);
    assert!(is_serialization_failure(rig.ask(&commit).await));
}

#[tokio::test]
async fn a_prepared_load_outlives_its_leader_and_an_unprepared_one_does_not() {
    let rig = Rig::start(3).await;
    let stage = async |load: LoadId, writes: &[(u16, &str)]| {
        let mut actor = rig.begin();
        let range = KeyRange::inclusive(&key(writes[0].0), &key(writes[1].0));
        let held = rig
            .ask(&actor.relock(Relocked::Range(SPACE, range.clone())))
            .await
            .unwrap();
        actor.held = Some(held);
        let chunk = StageChunk {
            transaction: actor.attempt.transaction,
            hold: held.hold,
            load,
            sequence: 0,
            space: SPACE,
            writes: Arc::new(entries(writes)),
        };
        rig.ask(&chunk).await.unwrap();
        rig.ask(&chunk).await.unwrap();
        let mut prepare = actor.prepare(&[]);
        let spans = Spans::new(vec![(SPACE, range)]);
        Arc::make_mut(&mut prepare.changes).load = Some(StagedLoad { id: load, spans });
        (actor, prepare)
    };
    let (kept, prepare) = stage(LoadId(1), &[(10, "a"), (20, "b")]).await;
    let (_, unprepared) = stage(LoadId(2), &[(30, "c"), (40, "d")]).await;
    let at = rig.ask(&prepare).await.unwrap();
    rig.crash_leader().await;

    assert!(matches!(
        rig.ask(&unprepared).await,
        Err(Rejection::HoldLost)
    ));
    assert!(rig.is_locked(15).await && waits(rig.get(20)).await);
    rig.ask(&kept.resolve(Decision::Commit(at))).await.unwrap();
    assert_eq!(
        [rig.get(10).await, rig.get(20).await, rig.get(30).await],
        ["a", "b", ""]
    );
    assert_eq!(rig.leader(0).await.store().staged_loads(FIRST).unwrap(), []);
}

#[tokio::test]
async fn outcomes_and_refusals_follow_their_anchor_through_splits_and_merges() {
    let rig = Rig::start(1).await;
    let right = rig.0.split(FIRST, key(100)).await;
    let bounds = rig.leader(100).await.descriptor().bounds;
    let (committed, refused) = (rig.begin(), rig.begin());
    let on_right = |mut commit: Commit| {
        Arc::make_mut(&mut commit.changes).bounds = bounds.clone();
        commit
    };
    let status = async |actor: Actor| {
        let (attempt, anchor) = (actor.attempt, Anchor::of(&bounds));
        rig.ask_at(100, &Inquire { attempt, anchor }).await.unwrap()
    };
    let at = rig
        .ask_at(100, &on_right(committed.commit(&[(100, "x")])))
        .await
        .unwrap();
    assert_eq!(status(refused).await, Status::Refused);

    rig.0.merge(FIRST, right).await;
    assert_eq!(status(committed).await, Status::Committed(at));
    let mut twice_here = on_right(rig.begin().prepare(&[(100, "y")]));
    Arc::make_mut(&mut twice_here.participants)[1] = Anchor::of(&bounds);
    let answer = rig.ask(&twice_here).await;
    assert!(matches!(
        answer,
        Err(Rejection::Redirect(Redirect::WrongShard(_)))
    ));

    rig.0.split(FIRST, key(50)).await;
    assert_eq!(status(committed).await, Status::Committed(at));
    let late = rig
        .ask_at(100, &on_right(refused.commit(&[(100, "z")])))
        .await;
    assert!(matches!(late, Err(Rejection::Refused)));
}

#[tokio::test]
async fn an_outcome_is_forgotten_only_once_its_commit_cannot_come_again() {
    let rig = Rig::start(1).await;
    let (old, prepared) = (rig.begin(), rig.begin());
    let (young, commit) = (rig.begin(), old.commit(&[(1, "old")]));
    let old_at = rig.ask(&commit).await.unwrap();
    let young_at = rig.ask(&young.commit(&[(3, "young")])).await.unwrap();
    let at = rig.ask(&prepared.prepare(&[(2, "x")])).await.unwrap();
    let tenure = rig.leader(0).await.tenure().unwrap();
    let sweep = async || {
        tenure
            .sweep(tenure.plan_sweep(rig.now()).unwrap())
            .await
            .unwrap()
    };

    sweep().await;
    assert_eq!(
        rig.ask(&old.inquire()).await.unwrap(),
        Status::Committed(old_at)
    );
    sweep().await;
    assert!(is_serialization_failure(rig.ask(&commit).await));
    assert_eq!(rig.ask(&old.inquire()).await.unwrap(), Status::Forgotten);
    assert_eq!(
        rig.ask(&young.inquire()).await.unwrap(),
        Status::Committed(young_at)
    );

    rig.ask(&prepared.resolve(Decision::Commit(at)))
        .await
        .unwrap();
    assert_eq!(
        tenure.plan_sweep(rig.now()).unwrap().partners,
        [Partner::Shard(elsewhere())]
    );
    sweep().await;
    assert!(tenure.plan_sweep(rig.now()).is_none());
}

#[tokio::test]
async fn a_commit_on_many_shards_leaves_one_partner_for_each_dataspace() {
    let rig = Rig::start(1).await;
    let actor = rig.begin();
    let mut prepare = actor.prepare(&[(1, "x")]);
    let others = (0..=u8::MAX).map(|byte| Anchor {
        key: vec![byte],
        ..elsewhere()
    });
    prepare.participants = prepare.participants.iter().cloned().chain(others).collect();
    let at = rig.ask(&prepare).await.unwrap();
    rig.ask(&actor.resolve(Decision::Commit(at))).await.unwrap();

    let tenure = rig.leader(0).await.tenure().unwrap();
    let partners = || tenure.plan_sweep(rig.now()).unwrap().partners;
    let expected = [Partner::Dataspace(elsewhere().dataspace)];
    assert_eq!(partners(), expected);
    tenure.machine.reload().unwrap();
    assert_eq!(partners(), expected);
}

#[test]
fn a_damaged_log_entry_is_an_error() {
    use rand::{RngExt, SeedableRng};
    let attempt = Attempt {
        transaction: TransactionId {
            number: 7,
            node: NodeId(1),
        },
        number: 0,
        floor: CommitTs(7),
    };
    let actor = Actor {
        attempt,
        held: None,
    };
    let request = actor.having_read(actor.prepare(&[(1, "a"), (2, "b")]), 1, 9);
    let part = Arc::new(crate::state::Part {
        attempt,
        participants: request.participants,
        changes: request.changes,
        locks: Default::default(),
    });
    let command = Command::Transactions {
        resolutions: vec![(attempt, None)],
        at: CommitTs(9),
        commits: vec![part.as_committed()],
        prepares: vec![part.clone()],
        has_load: true,
    };
    let bytes = command.encode().unwrap();
    assert!(Command::may_block(&bytes) && !Command::may_block(&Command::Barrier.encode().unwrap()));
    assert_eq!(Command::decode(&bytes).unwrap().encode().unwrap(), bytes);
    assert!((0..bytes.len()).all(|length| Command::decode(&bytes[..length]).is_err()));
    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    for _ in 0..5000 {
        let mut damaged = bytes.to_vec();
        damaged[random.random_range(0..bytes.len())] = random.random();
        if let Err(error) = Command::decode(&damaged) {
            assert_eq!(error.state, SqlState::DATA_CORRUPTED);
        }
    }
}

#[tokio::test]
async fn a_resolution_rides_with_the_next_commit_unless_a_scan_needs_it() {
    let rig = Rig::start(1).await;
    let shard = rig.leader(0).await;
    rig.put(0, "first").await;
    let before = shard.group().applied_index();
    for number in 1..=10 {
        let actor = rig.begin();
        let at = rig.ask(&actor.prepare(&[(number, "x")])).await.unwrap();
        actor.resolve(Decision::Commit(at)).deliver(&shard);
        assert_eq!(rig.get(number).await, "x");
        assert_eq!(
            rig.ask(&actor.inquire()).await.unwrap(),
            Status::Committed(at)
        );
    }
    assert_eq!(shard.group().applied_index(), before + 10);
    let scan = Scan {
        space: SPACE,
        range: KeyRange::ALL,
        routing: KeyRange::ALL,
        reverse: false,
        at: rig.now(),
        max_rows: 100,
    };
    assert_eq!(rig.ask(&scan).await.unwrap().entries.len(), 11);
    assert_eq!(shard.group().applied_index(), before + 11);
}
