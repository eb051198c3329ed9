//! Finishes prepared attempts in their coordinator's place.
//!
//! It asks every participant. If all have prepared, the attempt is committed, and its client may already know.
//! Otherwise the inquiry has made sure that one never will. Any number of nodes may do this at once, beside a live
//! coordinator, and all reach the same decision.

use std::sync::{Arc, Weak};
use std::time::Duration;

use albireo_shard::{Decision, Inquire, Resolve, Status, Tenure, TransactionId, Unresolved};
use albireo_storage::failpoint;
use albireo_types::{CommitTs, Result, SqlState};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use hashbrown::HashSet;
use tokio::sync::mpsc;

use crate::database::{Database, WeakDatabase};

/// How long a live coordinator gets for its first attempt. Each later one gets twice as long, so a slow one ends too.
const PATIENCE: Duration = Duration::from_secs(1);

/// The same, while an older transaction or a split waits for the attempt.
const CONTESTED_PATIENCE: Duration = Duration::from_millis(10);

const MAX_DOUBLINGS: u32 = 6;

struct Case {
    tenure: Weak<Tenure>,
    unresolved: Unresolved,
    /// The decision if the attempt cannot commit.
    otherwise: Decision,
}

#[derive(Clone)]
pub(super) struct Finisher(mpsc::UnboundedSender<Case>);

impl Finisher {
    /// Also returns the task that does the work.
    pub fn new(database: WeakDatabase) -> (Finisher, impl Future<Output = ()> + Send) {
        let (sender, cases) = mpsc::unbounded_channel();
        (Finisher(sender), finish_all(database, cases))
    }

    /// Starts on the tenure's attempts that are overdue, or whose transaction is `gone`.
    pub fn take_overdue(&self, tenure: &Arc<Tenure>, gone: &HashSet<TransactionId>) {
        for unresolved in tenure.unresolved() {
            let patience = match unresolved.is_contested {
                true => CONTESTED_PATIENCE,
                false => PATIENCE,
            };
            let patience = patience * (1 << unresolved.attempt.number.min(MAX_DOUBLINGS));
            let otherwise = match gone.contains(&unresolved.attempt.transaction) {
                true => Decision::Abort,
                false if unresolved.age >= patience => Decision::Retry,
                false => continue,
            };
            // The receiver goes only when recovery stops.
            let _ = self.0.send(Case {
                tenure: Arc::downgrade(tenure),
                unresolved,
                otherwise,
            });
        }
    }
}

/// A case that fails, because a participant has no leader, is still overdue and so comes again.
async fn finish_all(database: WeakDatabase, mut cases: mpsc::UnboundedReceiver<Case>) {
    let (mut open, mut running) = (HashSet::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            Some(name) = running.next() => drop(open.remove(&name)),
            case = cases.recv() => {
                let (Some(case), Some(database)) = (case, database.upgrade()) else {
                    return;
                };
                let name = (case.tenure.upgrade().map(|tenure| tenure.id()), case.unresolved.attempt);
                if open.insert(name) {
                    running.push(async move {
                        if let Err(error) = finish(&database, &case).await {
                            tracing::warn!("a prepared transaction stays unresolved for now: {error}");
                        }
                        name
                    });
                }
            }
        }
    }
}

async fn finish(database: &Database, case: &Case) -> Result<()> {
    let attempt = case.unresolved.attempt;
    let decision = match commit_timestamp(database, &case.unresolved).await? {
        Some(at) => Decision::Commit(at),
        None => case.otherwise,
    };
    failpoint::pass("recovery.before_resolve");
    let request = Resolve { attempt, decision };
    if let Some(tenure) = case.tenure.upgrade() {
        tenure.resolve(&request);
    }
    failpoint::pass("recovery.during_resolve");
    // Those that miss this find out for themselves.
    let participants = case.unresolved.participants.iter();
    join_all(participants.map(|anchor| database.call_at(anchor, &request))).await;
    Ok(())
}

/// `None` if the attempt is aborted. One participant's word may settle it while another cannot be reached.
async fn commit_timestamp(
    database: &Database,
    unresolved: &Unresolved,
) -> Result<Option<CommitTs>> {
    let mut inquiries = FuturesUnordered::new();
    for anchor in &unresolved.participants {
        let request = Inquire {
            attempt: unresolved.attempt,
            anchor: anchor.clone(),
        };
        inquiries.push(async move { database.call_at(&request.anchor, &request).await });
    }
    let mut highest = Ok(CommitTs::MIN);
    while let Some(status) = inquiries.next().await {
        match status {
            Ok(Status::Committed(at)) => return Ok(Some(at)),
            Ok(Status::Prepared(at)) => highest = highest.map(|highest| highest.max(at)),
            // A commit is neither forgotten nor dropped with its dataspace while a participant is prepared. So either
            // this never committed, or it is resolved everywhere and an abort finds nothing to undo.
            Ok(Status::Refused | Status::Forgotten) => return Ok(None),
            Err(error) if error.state == SqlState::UNDEFINED_OBJECT => return Ok(None),
            Err(error) => highest = Err(error),
        }
    }
    highest.map(Some)
}
