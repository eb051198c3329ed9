//! One attempt at a commit: a single request on one shard, or a round of prepares on several.

use std::sync::Arc;

use albireo_shard::{
    Anchor, Answer, Attempt, Commit, Decision, Inquire, Rejection, Resolve, Status,
};
use albireo_storage::failpoint;
use albireo_types::{CommitTs, Error, Result, ShardId, SqlState};
use futures::future::join_all;

use super::parts::{Part, Parts};
use crate::database::Database;
use crate::routing::{Search, Target};
use crate::transaction::Transaction;

pub(super) enum Outcome {
    Ended(Result<()>),
    /// This attempt can never commit. The rejection says whether another may.
    Retry(ShardId, Rejection),
}

/// What is known of one participant.
enum Vote {
    Prepared(CommitTs),
    /// The whole transaction is, and not only this part.
    Committed(CommitTs),
    /// It has not prepared and never will.
    Against(Rejection),
    Unknown(Error),
}

impl Vote {
    fn of(answer: Answer<CommitTs>) -> Vote {
        match answer {
            Ok(timestamp) => Vote::Prepared(timestamp),
            Err(Rejection::Unanswered(error)) => Vote::Unknown(error),
            Err(rejection) => Vote::Against(rejection),
        }
    }
}

fn outcome_unknown(cause: &Error) -> Outcome {
    let error = Error::new(
        SqlState::STATEMENT_COMPLETION_UNKNOWN,
        "the outcome of the commit is unknown",
    )
    .with_detail(format!(
        "It may or may not have taken effect: {}.",
        cause.message
    ))
    .with_hint("Check whether the transaction's changes are there before you repeat it.");
    Outcome::Ended(Err(error))
}

impl Database {
    /// Learns how far an unanswered commit got, and points `target` at whoever told.
    async fn inquire(&self, attempt: Attempt, target: &mut Target) -> Vote {
        let request = Inquire {
            attempt,
            anchor: Anchor::of(target.bounds()),
        };
        let mut search = Search::default();
        let status = async {
            loop {
                *target = self
                    .locate(request.anchor.dataspace, &request.anchor.key)
                    .await?;
                match self.ask(target, &request).await {
                    Ok(status) => return Ok(status),
                    Err(rejection) => search.wait(self, target.shard(), rejection).await?,
                }
            }
        };
        match status.await {
            Ok(Status::Prepared(timestamp)) => Vote::Prepared(timestamp),
            Ok(Status::Committed(timestamp)) => Vote::Committed(timestamp),
            Ok(Status::Refused) => Vote::Against(Rejection::Refused),
            Ok(Status::Forgotten) => Vote::Unknown(Error::new(
                SqlState::SNAPSHOT_TOO_OLD,
                "the shard no longer remembers it",
            )),
            Err(error) => Vote::Unknown(error),
        }
    }
}

impl Transaction {
    pub(super) async fn attempt(
        &mut self,
        attempt: Attempt,
        mut parts: Parts,
        is_large: bool,
    ) -> Outcome {
        let changes_catalog = self.changes_catalog;
        let request = move |part: &Part, participants| Commit {
            attempt,
            hold: part.hold,
            participants,
            changes_catalog,
            is_large,
            changes: part.changes.clone(),
        };
        failpoint::pass("coordinator.before_send");
        match parts.as_mut_slice() {
            [part] => {
                self.commit_on_one(request(part, Arc::default()), &mut part.target)
                    .await
            }
            parts => {
                let anchors: Arc<[_]> = parts
                    .iter()
                    .map(|part| Anchor::of(part.target.bounds()))
                    .collect();
                let prepares = parts
                    .iter()
                    .map(|part| (request(part, anchors.clone()), part.target.clone()));
                Box::pin(self.commit_on_several(attempt, prepares.collect())).await
            }
        }
    }

    async fn commit_on_one(&mut self, request: Commit, target: &mut Target) -> Outcome {
        let mut vote = Vote::of(self.database.ask(target, &request).await);
        if let Vote::Unknown(_) = vote {
            vote = Box::pin(self.database.inquire(request.attempt, target)).await;
        }
        match vote {
            Vote::Prepared(_) | Vote::Committed(_) => {
                failpoint::pass("coordinator.before_answer");
                self.locks.hand_over(target);
                Outcome::Ended(Ok(()))
            }
            Vote::Against(rejection) => {
                if let Rejection::HoldLost = rejection {
                    self.locks.lose(target.shard());
                }
                Outcome::Retry(target.shard(), rejection)
            }
            Vote::Unknown(cause) => outcome_unknown(&cause),
        }
    }

    async fn commit_on_several(
        &mut self,
        attempt: Attempt,
        prepares: Vec<(Commit, Target)>,
    ) -> Outcome {
        let database = &self.database;
        let calls = prepares.into_iter().map(|(request, target)| async move {
            (Vote::of(database.ask(&target, &request).await), target)
        });
        let mut votes = join_all(calls).await;
        failpoint::pass("coordinator.after_prepare");
        if !votes
            .iter()
            .any(|(vote, _)| matches!(vote, Vote::Against(_)))
        {
            let unknown = votes
                .iter_mut()
                .filter(|(vote, _)| matches!(vote, Vote::Unknown(_)));
            join_all(unknown.map(|(vote, target)| async move {
                *vote = database.inquire(attempt, target).await
            }))
            .await;
        }

        let (decision, outcome) = tally(&votes);
        for (vote, target) in &votes {
            if let Vote::Against(Rejection::HoldLost) = vote {
                self.locks.lose(target.shard());
            }
            // With no decision, recovery finds one.
            let Some(decision) = decision else {
                continue;
            };
            database.tell(target.node(), target.shard(), Resolve { attempt, decision });
            if decision != Decision::Retry {
                self.locks.hand_over(target);
            }
            failpoint::pass("coordinator.during_resolve");
        }
        outcome
    }
}

fn tally(votes: &[(Vote, Target)]) -> (Option<Decision>, Outcome) {
    let is_final = |rejection: &Rejection| {
        matches!(rejection, Rejection::Failed(_) | Rejection::SchemaChanged)
    };
    let (mut highest, mut against, mut unknown) = (CommitTs::MIN, None, None);
    for (vote, target) in votes {
        match vote {
            Vote::Committed(timestamp) => {
                return (Some(Decision::Commit(*timestamp)), Outcome::Ended(Ok(())));
            }
            Vote::Prepared(timestamp) => highest = highest.max(*timestamp),
            Vote::Against(rejection) if against.is_none() || is_final(rejection) => {
                against = Some((target.shard(), rejection))
            }
            Vote::Against(_) => {}
            Vote::Unknown(cause) => unknown = Some(cause),
        }
    }
    match (against, unknown) {
        (Some((shard, rejection)), _) => {
            let decision = if is_final(rejection) {
                Decision::Abort
            } else {
                Decision::Retry
            };
            (Some(decision), Outcome::Retry(shard, rejection.clone()))
        }
        (None, Some(cause)) => (None, outcome_unknown(cause)),
        (None, None) => (Some(Decision::Commit(highest)), Outcome::Ended(Ok(()))),
    }
}
