//! Commits that reach their leader, whose answer does not reach the coordinator.

use albireo_rpc::FaultPlan;

use super::*;

/// In the shard that node 1 leads.
const KEY: u32 = 10;

/// Adds 1 to `keys` from node 0, and then cuts the replies from node 1.
async fn add_and_cut(fixture: &Fixture, keys: &[u32]) -> Transaction {
    fixture.lead_from(KEY, 1).await;
    let coordinator = fixture.cluster.node(0);
    let mut transaction = coordinator.begin(ReadCommitted);
    for &key in keys {
        transaction.add(key, 1).await.unwrap();
    }
    fixture.cluster.node(1).network().faults().set(FaultPlan {
        unanswered: vec![coordinator.node_id()],
        ..FaultPlan::default()
    });
    transaction
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_unanswered_commit_is_acknowledged_and_not_applied_again() {
    let fixture = Fixture::start_with(Shape::Spread, |settings| settings.patience *= 3).await;
    for keys in [&[KEY][..], &[KEY, 30]] {
        fixture.set_all([(KEY, 0)]).await;
        let transaction = add_and_cut(&fixture, keys).await;
        let (coordinator, leader, witness) =
            [0, 1, 2].map(|node| fixture.cluster.node(node)).into();
        let overwrite_and_heal = async {
            eventually("the commit shows", async || {
                witness.begin(ReadCommitted).value(KEY).await == Some(1)
            })
            .await;
            let mut successor = witness.begin(ReadCommitted);
            successor.add(KEY, 100).await.unwrap();
            successor.commit().await.unwrap();
            // This ends when the link breaks, and the commit's call with it.
            assert!(coordinator.node_usage().await.len() < 3);
            leader.network().faults().heal();
        };
        let (committed, ()) = tokio::join!(transaction.commit(), overwrite_and_heal);
        committed.unwrap();
        assert_eq!(fixture.begin(ReadCommitted).value(KEY).await, Some(101));
    }
    assert_eq!(fixture.rows().await, [(KEY, 101), (30, 1)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_commit_that_stays_unanswered_is_unknown_and_still_atomic() {
    let fixture = Fixture::start_with(Shape::Spread, |settings| {
        settings.patience = Duration::from_secs(2)
    })
    .await;
    let transaction = add_and_cut(&fixture, &[KEY, 30]).await;
    // Node 2 could take the shard over, and tell.
    fixture.cluster.node(2).network().faults().set(FaultPlan {
        unanswered: vec![fixture.cluster.node(0).node_id()],
        ..FaultPlan::default()
    });
    assert_eq!(
        state(transaction.commit().await),
        Some(SqlState::STATEMENT_COMPLETION_UNKNOWN)
    );

    fixture
        .cluster
        .running_nodes()
        .iter()
        .for_each(|node| node.network().faults().heal());
    let mut rows = Ok(Vec::new());
    eventually("the table can be read", async || {
        rows = fixture
            .begin(ReadCommitted)
            .try_rows_in(TABLE, KeyRange::ALL)
            .await;
        rows.is_ok()
    })
    .await;
    assert!([vec![], vec![(KEY, 1), (30, 1)]].contains(&rows.unwrap()));
}
