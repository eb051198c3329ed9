//! When a replica stands for election, and when it may vote.
//!
//! A replica is without a leader when its node no longer supports the leader's, or the leader has
//! resigned. The voters then take turns, the last leader first and the rest in an order that differs
//! from group to group, so that votes are seldom split and the new leaders are spread out. Each first
//! *canvasses* (Raft's pre-vote), which changes nothing, and stands only if a quorum would vote for it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use albireo_types::{Result, StoreId};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use openraft::raft::{VoteRequest, VoteResponse};
use tokio::time::timeout;

use super::role::Role;
use super::{Replica, until};
use crate::LogPosition;
use crate::config::{NOBODY, Types, Vote};
use crate::patrol::Round;
use crate::transport::{Address, Ballot, Canvass};

/// The time between the turns of two voters.
const TURN: Duration = Duration::from_millis(150);

/// How long a replica leaves the field to a candidate that it has backed, or that was named.
const PATIENCE: Duration = Duration::from_millis(500);

/// How long a candidate waits for answers that are neither given nor refused.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Election {
    /// When this replica stands next. `None` while it has a leader or cannot reach a quorum.
    due: Option<Instant>,
    failures: u32,
    is_running: bool,
    /// Whom it leaves the field to, and until when.
    backing: Option<(StoreId, Instant)>,
    /// It has put off its turn for a canvasser, which it does only once.
    has_yielded: bool,
    /// Those who will not vote for it in this term.
    refusals: Vec<StoreId>,
    /// Votes that were let through to openraft and are not yet decided.
    undecided: u32,
    /// The term that those led to. [`Role::vote`] learns of it only when the vote is written.
    decided_term: u64,
    /// The vote has changed since the replica was opened.
    pub has_seen_vote: bool,
}

impl Election {
    pub fn may_have_voted_after(&self, term: u64) -> bool {
        self.undecided > 0 || self.decided_term > term
    }

    pub fn note_vote(&mut self, vote: Vote) {
        self.has_seen_vote = true;
        self.refusals.clear();
        if vote.committed {
            self.rest();
            self.backing = None;
        } else {
            self.due = None;
        }
    }

    /// The candidate needs a few syncs before it is heard from, each of about `sync_time`.
    pub fn back(&mut self, candidate: StoreId, sync_time: Duration) {
        self.backing = Some((
            candidate,
            Instant::now() + (PATIENCE + 3 * sync_time).min(2 * ELECTION_TIMEOUT),
        ));
        self.due = None;
    }

    fn backed(&self, now: Instant) -> Option<(StoreId, Instant)> {
        self.backing.filter(|&(_, until)| now < until)
    }

    fn rest(&mut self) {
        self.due = None;
        self.failures = 0;
        self.has_yielded = false;
    }

    /// Tries again soon at first, since voters notice a dead leader or open a group at slightly
    /// different times.
    fn retry_later(&mut self) {
        let longest_millis = match self.failures {
            failures @ 0..4 => 15 << failures,
            4..16 => 200,
            _ => 2000,
        };
        let delay = Duration::from_millis(rand::random_range(longest_millis / 3..longest_millis));
        self.due = Some(Instant::now() + delay);
        self.failures = self.failures.saturating_add(1);
    }
}

impl Replica {
    fn may_stand(&self, role: &Role) -> bool {
        // A voter whose removal is not known to be committed may have the only log that can win.
        let is_voter = role.members.has_vote(self.store) || role.was_voter;
        !self.is_stopped() && !role.has_leader() && is_voter && self.log.is_whole()
    }

    pub(super) fn consider_election(self: &Arc<Self>, role: &mut Role, round: &mut Round) {
        if role.election.is_running || role.election.undecided > 0 {
            return;
        }
        if !self.may_stand(role) || !role.members.is_quorum(|store| role.is_up(store)) {
            return role.election.rest();
        }
        let start = role
            .election
            .backed(round.now)
            .map_or(round.now, |(_, until)| until);
        let due = role
            .election
            .due
            .unwrap_or_else(|| start + self.wait_for_turn(role))
            .max(start);
        role.election.due = Some(due);
        if due > round.now {
            return round.come_back_at(due);
        }
        role.election.is_running = true;
        let vote = role.vote;
        self.spawn(|replica| async move {
            if replica.canvass().await {
                replica.stand(vote).await;
            }
            replica.finish_campaign();
        });
    }

    fn wait_for_turn(&self, role: &Role) -> Duration {
        let order = |store: StoreId| {
            let mut hasher = DefaultHasher::new();
            (self.id, store).hash(&mut hasher);
            (store.0 != role.vote.leader_id.voted_for, hasher.finish())
        };
        let rivals = role.others.iter().map(|member| member.store);
        let rivals = rivals.filter(|&store| role.members.has_vote(store) && role.is_up(store));
        let ahead = rivals
            .filter(|&store| order(store) < order(self.store))
            .count() as u32;
        let is_founding = role.term() == 1;
        ahead * if is_founding { PATIENCE } else { TURN }
    }

    fn finish_campaign(&self) {
        let mut role = self.role.lock();
        role.election.is_running = false;
        if !role.has_leader() {
            role.election.retry_later();
            self.host.stirred.notify_one();
        }
    }

    fn address(&self, to: StoreId) -> Address {
        Address { group: self.id, to }
    }

    /// Whether a quorum would vote for this replica.
    async fn canvass(&self) -> bool {
        let (members, ended_term) = {
            let role = self.role.lock();
            (role.members.clone(), role.ended_term)
        };
        let ask = |voter: StoreId| {
            let request = Canvass {
                address: self.address(voter),
                candidate: self.store,
                last: self.log.last(),
                ended_term,
            };
            let call = self.host.transport.network().call(voter.node(), &request);
            async move { matches!(call.await, Ok(true)).then_some(voter) }
        };
        let voters = members
            .all()
            .into_iter()
            .filter(|&store| store != self.store && members.has_vote(store));
        let mut answers: FuturesUnordered<_> = voters.map(ask).collect();
        let mut backers = vec![self.store];
        while !members.is_quorum(|store| backers.contains(&store)) {
            match answers.next().await {
                Some(backer) => backers.extend(backer),
                None => return false,
            }
        }
        true
    }

    pub fn answer_canvass(&self, request: &Canvass) -> bool {
        self.end_term(request.ended_term);
        let mut role = self.role.lock();
        self.greet(&mut role, request.candidate);
        let now = Instant::now();
        let backed = role.election.backed(now);
        let backs_another = backed.is_some_and(|(backed, _)| backed != request.candidate);
        if role.has_leader() || backs_another || role.election.undecided > 0 {
            return false;
        }
        let is_up_to_date = request.last >= self.log.voting_position();
        let election = &mut role.election;
        if !is_up_to_date {
            if election.failures == 0 && !election.has_yielded {
                election.due = Some(now);
                self.host.stirred.notify_one();
            }
        } else if !std::mem::replace(&mut election.has_yielded, true) {
            election.due = election.due.max(Some(now + PATIENCE));
        }
        is_up_to_date
    }

    /// Holds an election, unless the vote has moved on from `vote`, and waits for its outcome.
    async fn stand(&self, vote: Vote) {
        {
            let mut role = self.role.lock();
            if role.vote != vote || !self.may_stand(&role) || role.election.undecided > 0 {
                return;
            }
            role.election.undecided += 1;
        }
        if vote == Vote::new_committed(vote.leader_id.term, self.store.0) {
            // openraft may think that it still leads, and only a higher term makes it stop.
            let end = LogPosition {
                term: u64::MAX,
                index: u64::MAX,
            };
            let mut request =
                VoteRequest::new(Vote::new(vote.leader_id.term + 1, NOBODY), Some(end.into()));
            request.leadership_transfer_from = Some(vote);
            let _ = self.raft().vote(request).await;
        }
        self.host.elections.fetch_add(1, Ordering::Relaxed);
        // These fail only if the replica has stopped.
        let _ = self.raft().trigger().elect(false).await;
        let Ok(own) = self.raft().with_raft_state(|state| *state.vote_ref()).await else {
            return;
        };
        let term = own.leader_id.term;
        self.decide(term);

        let is_over = || {
            let role = self.role.lock();
            let is_open = role
                .members
                .is_quorum(|store| !role.election.refusals.contains(&store));
            self.is_stopped()
                || role.term() > term
                || role.term() == term && (role.vote.committed || !is_open)
        };
        let _ = timeout(ELECTION_TIMEOUT, until(&self.changed, is_over)).await;
    }

    fn decide(&self, term: u64) {
        let election = &mut self.role.lock().election;
        election.undecided -= 1;
        election.decided_term = election.decided_term.max(term);
        self.host.stirred.notify_one();
    }

    pub fn ballot(&self, voter: StoreId, request: VoteRequest<Types>) -> Ballot {
        Ballot {
            address: self.address(voter),
            ended_term: self.role.lock().ended_term,
            request,
        }
    }

    pub fn record_refusal(&self, term: u64, voter: StoreId) {
        let mut role = self.role.lock();
        if role.term() == term {
            role.election.refusals.push(voter);
            self.changed.notify_waiters();
        }
    }

    /// Must run to its end, or the replica would never pledge again.
    pub async fn answer_ballot(self: Arc<Self>, ballot: Ballot) -> Result<VoteResponse<Types>> {
        self.end_term(ballot.ended_term);
        let mut request = ballot.request;
        let candidate = StoreId(request.vote.leader_id.voted_for);
        {
            let mut role = self.role.lock();
            let is_behind = request.last_log_id.map(LogPosition::from) < self.log.voting_position();
            if role.has_leader() || is_behind || self.is_stopped() {
                return Ok(VoteResponse::new(role.vote, None, false));
            }
            role.election.undecided += 1;
            // This lifts openraft's own lease, unless another leader has come forward since.
            request.leadership_transfer_from = Some(role.vote);
        }

        let response = self
            .raft()
            .vote(request)
            .await
            .map_err(|_| self.stopped_error())?;
        if response.vote_granted {
            self.role
                .lock()
                .election
                .back(candidate, self.host.log.sync_time());
        }
        self.decide(response.vote.leader_id.term);
        Ok(response)
    }

    /// Stands at once, at the wish of the leader of `term`, which has resigned.
    pub async fn take_over(self: Arc<Self>, term: u64) -> Result<()> {
        self.end_term(term);
        let vote = {
            let mut role = self.role.lock();
            let is_free = role.term() == term && !role.election.is_running;
            role.election.is_running |= is_free;
            is_free.then_some(role.vote)
        };
        if let Some(vote) = vote {
            self.stand(vote).await;
            self.finish_campaign();
        }
        let mut leadership = self.leadership.subscribe();
        let settled = leadership.wait_for(|now| {
            now.is_serving || now.leader.is_some_and(|leader| leader != self.store)
        });
        match timeout(2 * ELECTION_TIMEOUT, settled).await {
            Ok(Ok(leadership)) if leadership.is_serving => Ok(()),
            _ => Err(self.retryable("was not elected")),
        }
    }
}
