use albireo_storage::LoadId;

use super::*;

#[tokio::test]
async fn a_snapshot_carries_history_outcomes_and_a_prepared_load() {
    let rig = Rig(Cluster::start(2, &first_disks([1]), false).await);
    let old = rig.put(1, "old").await;
    let mut writer = rig.begin();
    rig.lock(&mut writer, 1, LockMode::Update).await;
    let new = rig.ask(&writer.commit(&[(1, "new")])).await.unwrap();

    let (mut loader, load) = (rig.begin(), LoadId(1));
    let range = KeyRange::inclusive(&key(10), &key(20));
    let relock = loader.relock(Relocked::Range(SPACE, range.clone()));
    let held = rig.ask(&relock).await.unwrap();
    loader.held = Some(held);
    let chunk = StageChunk {
        transaction: loader.attempt.transaction,
        hold: held.hold,
        load,
        sequence: 0,
        space: SPACE,
        writes: Arc::new(entries(&[(10, "a"), (20, "b")])),
    };
    rig.ask(&chunk).await.unwrap();
    let mut prepare = loader.prepare(&[]);
    let spans = Spans::new(vec![(SPACE, range)]);
    Arc::make_mut(&mut prepare.changes).load = Some(StagedLoad { id: load, spans });
    let prepared = rig.ask(&prepare).await.unwrap();

    rig.0.place(FIRST, &first_disks([2])).await;
    eventually("left the first node", async || {
        let leader = rig.0.leader(FIRST).await.store;
        ([leader] == *first_disks([2]))
            .then_some(())
            .ok_or(String::new())
    })
    .await;
    rig.0.crash(1).await;
    rig.0.crash(2).await;
    rig.0.start_node(2).await;

    assert_eq!(rig.get_at(1, old).await.as_deref(), Some("old"));
    assert_eq!(
        rig.ask(&writer.inquire()).await.unwrap(),
        Status::Committed(new)
    );
    assert!(rig.is_locked(15).await);
    rig.ask(&loader.resolve(Decision::Commit(prepared)))
        .await
        .unwrap();
    assert_eq!(
        [rig.get(1).await, rig.get(10).await, rig.get(20).await],
        ["new", "a", "b"]
    );
}
