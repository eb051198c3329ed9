//! Finishes prepared attempts in their coordinator's place.
//!
//! It asks every participant. If all have prepared, the attempt is committed, and its client may already know.
//! Otherwise the inquiry has made sure that one never will. Any number of nodes may do this at once, beside a live
//! coordinator, and all reach the same decision.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use albireo_shard::{
    Attempt, Decision, Inquire, Resolve, Status, Tenure, TransactionId, Unresolved,
};
use albireo_storage::failpoint;
use albireo_types::{CommitTs, Result, SqlState};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use hashbrown::{HashMap, HashSet};
use tokio::sync::mpsc;

use crate::database::{Database, WeakDatabase};

/// How long a live coordinator gets for its first attempt. Each later one gets twice as long, so a slow one ends too.
const PATIENCE: Duration = Duration::from_secs(1);

/// It gets this much more for each participant.
const PATIENCE_FOR_EACH: Duration = Duration::from_millis(5);

/// The patience while an older transaction or a split waits for the attempt.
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
                false => PATIENCE + PATIENCE_FOR_EACH * unresolved.participants.len() as u32,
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

/// What the participants' answers came to: the commit's timestamp, or `None` for an abort.
type Verdict = OnceLock<Option<CommitTs>>;

impl Case {
    fn resolve_here(&self, committed_at: Option<CommitTs>) -> Resolve {
        let request = Resolve {
            attempt: self.unresolved.attempt,
            decision: committed_at.map_or(self.otherwise, Decision::Commit),
        };
        if let Some(tenure) = self.tenure.upgrade() {
            tenure.resolve(&request);
        }
        request
    }
}

/// A node inquires into an attempt once at a time, however many of its participants it leads.
///
/// A case that is passed over, or fails because a participant has no leader, is still overdue and so comes again.
async fn finish_all(database: WeakDatabase, mut cases: mpsc::UnboundedReceiver<Case>) {
    let mut open = HashMap::<Attempt, Arc<Verdict>>::new();
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(attempt) = running.next() => drop(open.remove(&attempt)),
            case = cases.recv() => {
                let (Some(case), Some(database)) = (case, database.upgrade()) else {
                    return;
                };
                let attempt = case.unresolved.attempt;
                if let Some(verdict) = open.get(&attempt) {
                    if let Some(&committed_at) = verdict.get() {
                        case.resolve_here(committed_at);
                    }
                    continue;
                }
                let verdict = open.entry(attempt).or_default().clone();
                running.push(async move {
                    if let Err(error) = finish(&database, &case, &verdict).await {
                        tracing::warn!("a prepared transaction stays unresolved for now: {error}");
                    }
                    attempt
                });
            }
        }
    }
}

async fn finish(database: &Database, case: &Case, verdict: &Verdict) -> Result<()> {
    let committed_at = commit_timestamp(database, &case.unresolved).await?;
    verdict.get_or_init(|| committed_at);
    failpoint::pass("recovery.before_resolve");
    let request = case.resolve_here(committed_at);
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
    for anchor in unresolved.participants.iter() {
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
