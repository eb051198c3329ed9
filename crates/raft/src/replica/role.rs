//! Whether a replica leads or follows, and what a leader knows of its followers.
//!
//! A leadership ends for good when its leader *resigns*: because it saw a higher term, lost touch
//! with its quorum, hands over, or stops. openraft is not told, and may go on replicating the
//! entries that it has, which is safe. But the replica serves no more, and followers that learn of
//! the resignation are free to vote.

use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_types::StoreId;
use openraft::raft::{AppendError, AppendResult};

use super::Replica;
use super::election::Election;
use super::proposals::Abandoned;
use crate::config::{NOBODY, Types, Vote};
use crate::host::Host;
use crate::log::{GroupLog, Retention};
use crate::patrol::Round;
use crate::transport::{Epoch, Following, Generation, Peer};
use crate::{Leadership, Members};

/// How long a replica waits for an answer before the patrol asks again.
const ASKING_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Role {
    pub vote: Vote,
    /// The leader of this term is known to have resigned, so no lease up to this term is in force.
    pub ended_term: u64,
    /// By the end of the log.
    pub members: Members,
    /// By the members that were last applied.
    pub was_voter: bool,
    /// The members besides this replica.
    pub others: Vec<Member>,
    pub leading: Option<Leading>,
    /// The node of the leader that `vote` names, unless that is this replica.
    pub leader: Option<Arc<Peer>>,
    /// The term in which the leader last confirmed that it leads, and its node's generation before.
    confirmed: Option<(u64, Generation)>,
    asked_leader: Throttle,
    /// Every member holds the log up to this index, as a leader has said.
    replicated: u64,
    pub election: Election,
}

pub(super) struct Member {
    pub store: StoreId,
    pub peer: Arc<Peer>,
    pub progress: Progress,
}

/// What the leader has heard from a member in its term.
#[derive(Default)]
pub(super) struct Progress {
    /// It has durably accepted this leader.
    pub has_answered: bool,
    pub matched: Option<u64>,
    /// The index of the snapshot that it was last sent.
    snapshot: Option<u64>,
    /// It may have missed the news of a commit.
    needs_heartbeat: bool,
    pub pledge: Option<Epoch>,
    asked_pledge: Throttle,
}

#[derive(Default)]
pub(super) struct Leading {
    pub stage: Stage,
    sent_heartbeat: Throttle,
    settled: Throttle,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// Its first entry is yet to be applied.
    #[default]
    Elected,
    Serving,
    HandingOver,
}

/// Spaces out a request that is repeated until it has had its effect.
#[derive(Default)]
struct Throttle(Option<Instant>);

impl Throttle {
    fn is_due(&mut self, round: &mut Round) -> bool {
        let is_due = self.0.is_none_or(|next| next <= round.now);
        if is_due {
            self.0 = Some(round.now + ASKING_INTERVAL);
        }
        self.0.inspect(|&next| round.come_back_at(next));
        is_due
    }
}

impl Role {
    pub fn new(host: &Host, log: &GroupLog) -> Role {
        let vote = log.vote().unwrap_or(Vote::new(0, NOBODY));
        let mut role = Role {
            vote,
            ended_term: 0,
            members: Members::default(),
            was_voter: false,
            others: Vec::new(),
            leading: None,
            leader: None,
            confirmed: None,
            asked_leader: Throttle::default(),
            replicated: 0,
            election: Election::default(),
        };
        match role.elected() {
            // A leadership does not outlive a restart, which may have lost the end of its log.
            Some(leader) if leader == host.store => role.ended_term = role.term(),
            leader => role.leader = leader.map(|leader| host.transport.peer(leader.node())),
        }
        role.set_members(host, log.members());
        role
    }

    pub fn term(&self) -> u64 {
        self.vote.leader_id.term
    }

    /// Who won this term, if that is known.
    pub fn elected(&self) -> Option<StoreId> {
        self.vote
            .committed
            .then_some(StoreId(self.vote.leader_id.voted_for))
    }

    pub fn stage(&self) -> Option<Stage> {
        self.leading.as_ref().map(|leading| leading.stage)
    }

    /// Whether there is a leader that may hold a lease on this replica's word. Then it must not vote.
    pub fn has_leader(&self) -> bool {
        let is_supported = self
            .leader
            .as_ref()
            .is_some_and(|peer| peer.supported_epoch().is_some());
        self.leading.is_some() || is_supported && self.ended_term < self.term()
    }

    pub fn other(&self, store: StoreId) -> Option<&Member> {
        self.others.iter().find(|member| member.store == store)
    }

    /// Whether a member answers pulses. This replica does.
    pub fn is_up(&self, store: StoreId) -> bool {
        self.other(store)
            .is_none_or(|member| member.peer.is_up(store))
    }

    pub fn progress(&mut self, term: u64, store: StoreId) -> Option<&mut Progress> {
        self.leading.as_ref().filter(|_| self.term() == term)?;
        let member = self
            .others
            .iter_mut()
            .find(|member| member.store == store)?;
        Some(&mut member.progress)
    }

    fn set_members(&mut self, host: &Host, members: Members) {
        self.others.retain(|member| members.contains(member.store));
        for store in members.all() {
            if store != host.store && self.other(store).is_none() {
                self.others.push(Member {
                    store,
                    peer: host.transport.peer(store.node()),
                    progress: Progress::default(),
                });
            }
        }
        self.members = members;
    }

    /// Ends the pulses that are sent for this replica's sake.
    pub fn release_peers(&mut self) {
        self.others.clear();
        self.leader = None;
    }

    /// The index up to which every member holds the log.
    fn replicated(&self) -> u64 {
        if self.leading.is_none() && !self.others.is_empty() {
            return self.replicated;
        }
        let matched = self
            .others
            .iter()
            .map(|member| member.progress.matched.unwrap_or(0));
        matched.min().unwrap_or(u64::MAX)
    }
}

impl Replica {
    /// The role must be unlocked: whoever borrows the leadership may be waiting for it.
    pub(super) fn publish(&self) {
        self.leadership.send_if_modified(|published| {
            let role = self.role.lock();
            let leadership = Leadership {
                term: role.term(),
                leader: role.elected().filter(|_| role.has_leader()),
                is_serving: role.stage() == Some(Stage::Serving),
            };
            std::mem::replace(published, leadership) != leadership
        });
    }

    pub(super) fn adopt_vote(&self, vote: Vote) {
        let mut role = self.role.lock();
        if self.is_stopped() {
            return;
        }
        let abandoned = self.end_leading(&mut role);
        role.vote = vote;
        role.leader = None;
        role.asked_leader = Throttle::default();
        match role.elected() {
            Some(leader) if leader == self.store => {
                if role.ended_term < role.term() {
                    role.leading = Some(Leading::default());
                }
                role.others
                    .iter_mut()
                    .for_each(|member| member.progress = Progress::default());
            }
            leader => role.leader = leader.map(|leader| self.host.transport.peer(leader.node())),
        }
        role.election.note_vote(vote);
        drop(role);
        self.announce();
        drop(abandoned);
    }

    pub(super) fn adopt_members(&self) {
        let mut role = self.role.lock();
        if !self.is_stopped() {
            role.set_members(&self.host, self.log.members());
            // The lease rested on a quorum of the former voters.
            self.lease.expire();
            drop(role);
            self.announce();
        }
    }

    pub(super) fn announce(&self) {
        self.publish();
        self.changed.notify_waiters();
        self.host.stirred.notify_one();
    }

    /// Starts serving if the entry of `term` that was just applied is this leader's own.
    pub(super) fn note_applied_term(&self, term: u64) {
        let mut role = self.role.lock();
        if role.term() == term && role.stage() == Some(Stage::Elected) {
            self.set_stage(&mut role, Stage::Serving);
            drop(role);
            self.announce();
        }
    }

    pub(super) fn set_stage(&self, role: &mut Role, stage: Stage) {
        let term = role.term();
        if let Some(leading) = &mut role.leading {
            leading.stage = stage;
            let serving = (stage == Stage::Serving).then_some(term);
            self.lease.serve(serving);
            self.proposals.lock().accept(serving);
        }
    }

    /// The result is to be dropped once the role is unlocked.
    pub(super) fn end_leading(&self, role: &mut Role) -> Option<Abandoned> {
        role.leading.take()?;
        self.lease.serve(None);
        role.ended_term = role.ended_term.max(role.term());
        self.host.transport.note_resignation();
        self.progressed.notify_waiters();
        Some(self.abandon_proposals())
    }

    /// Notes that the leader of `term` has resigned, or makes this replica do so.
    pub(super) fn end_term(&self, term: u64) {
        let mut role = self.role.lock();
        if term <= role.ended_term {
            return;
        }
        let abandoned = if role.term() <= term {
            self.end_leading(&mut role)
        } else {
            None
        };
        role.ended_term = term;
        drop(role);
        self.announce();
        drop(abandoned);
    }

    /// Resigns if there is a voter that could lead instead.
    pub fn make_way(&self) {
        let role = self.role.lock();
        let mut successors = role
            .others
            .iter()
            .filter(|member| role.members.has_vote(member.store));
        let has_successor = successors.any(|member| role.is_up(member.store));
        let term = (role.leading.is_some() && has_successor).then(|| role.term());
        drop(role);
        term.inspect(|&term| self.end_term(term));
    }

    pub fn patrol(self: &Arc<Self>, round: &mut Round) {
        let mut role = self.role.lock();
        if self.is_stopped() {
            return;
        }
        if role.leading.is_none() {
            self.check_leader(&mut role, round);
            self.consider_election(&mut role, round);
            drop(role);
            self.publish();
        } else if role.members.is_quorum(|store| role.is_up(store)) {
            self.look_after_followers(&mut role, round);
        } else {
            let term = role.term();
            drop(role);
            tracing::debug!("{} has lost its quorum in term {term}", self.id);
            self.end_term(term);
        }
    }

    fn look_after_followers(self: &Arc<Self>, role: &mut Role, round: &mut Round) {
        let term = role.term();
        let Role {
            leading: Some(leading),
            others,
            members,
            ..
        } = role
        else {
            return;
        };
        let mut needs_heartbeat = false;
        for Member {
            store,
            peer,
            progress,
        } in others.iter_mut()
        {
            if !progress.has_answered || !peer.is_up(*store) {
                continue;
            }
            needs_heartbeat |= progress.needs_heartbeat;
            let epoch = peer.support().map(|support| support.epoch);
            let lacks_pledge =
                members.has_vote(*store) && epoch.is_some() && progress.pledge != epoch;
            if lacks_pledge && progress.asked_pledge.is_due(round) {
                round
                    .pledges
                    .entry(*store)
                    .or_default()
                    .push((self.clone(), term));
            }
        }
        if needs_heartbeat && leading.sent_heartbeat.is_due(round) {
            others
                .iter_mut()
                .for_each(|member| member.progress.needs_heartbeat = false);
            // It waits in the transport for a member that is down.
            self.spawn(|replica| async move { drop(replica.raft().trigger().heartbeat().await) });
        }
        let is_unsettled = members.is_joint() || !members.has_vote(self.store);
        if is_unsettled && leading.stage == Stage::Serving && leading.settled.is_due(round) {
            self.spawn(Replica::settle_members);
        }
    }

    /// Asks the leader whether it still leads, if anything on its node has resigned or restarted.
    fn check_leader(self: &Arc<Self>, role: &mut Role, round: &mut Round) {
        let generation = role.leader.as_ref().and_then(|peer| peer.generation());
        let (Some(leader), Some(generation)) = (role.elected(), generation) else {
            return;
        };
        let is_confirmed = role.confirmed == Some((role.term(), generation));
        if !is_confirmed && role.has_leader() && role.asked_leader.is_due(round) {
            let following = Following {
                group: self.id,
                term: role.term(),
                has_restarted: role.confirmed.is_none() && !role.election.has_seen_vote,
            };
            round
                .doubts
                .entry(leader)
                .or_default()
                .push((self.clone(), following, generation));
        }
    }

    pub fn record_leader_answer(&self, term: u64, generation: Generation, still_leads: bool) {
        if !still_leads {
            return self.end_term(term);
        }
        let mut role = self.role.lock();
        role.confirmed = Some((term, generation));
        role.asked_leader = Throttle::default();
    }

    /// Answers a member that follows this replica. A leader that says no never serves that term again.
    pub fn still_leads(&self, follower: StoreId, following: Following) -> bool {
        let mut role = self.role.lock();
        if following.has_restarted {
            self.greet(&mut role, follower);
        }
        role.leading.is_some() && role.term() == following.term
    }

    /// Has a leader get in touch with a member that may not know how far the log is committed.
    pub(super) fn greet(&self, role: &mut Role, member: StoreId) {
        if let Some(progress) = role.progress(role.term(), member) {
            progress.needs_heartbeat = true;
            self.host.stirred.notify_one();
            self.spawn(|replica| async move {
                drop(replica.raft().trigger().reset_backoff([member.0]).await)
            });
        }
    }

    /// Whether openraft still replicates to `member` in `term`.
    pub fn replicates_to(&self, term: u64, member: StoreId) -> bool {
        let role = self.role.lock();
        role.term() == term && role.other(member).is_some()
    }

    pub fn term(&self) -> u64 {
        self.role.lock().term()
    }

    /// Notes what came of an append; `None` if it went unanswered. If the member has taken new
    /// entries, tells whether their commit depended on it.
    pub fn record_append(
        &self,
        term: u64,
        member: StoreId,
        result: Option<&AppendResult<Types>>,
    ) -> Option<bool> {
        let mut role = self.role.lock();
        let progress = role.progress(term, member)?;
        let earlier = progress.matched;
        let needs_patrol = match result {
            Some(Ok(matched)) => {
                progress.matched = earlier.max(matched.map(|id| id.index));
                self.progressed.notify_waiters();
                !std::mem::replace(&mut progress.has_answered, true)
            }
            Some(Err(AppendError::Conflict { log_id, .. })) => {
                progress.matched = earlier.filter(|&matched| matched < log_id.index);
                false
            }
            Some(Err(AppendError::HigherVote(_))) => false,
            None => !std::mem::replace(&mut progress.needs_heartbeat, true),
        };
        if needs_patrol {
            self.host.stirred.notify_one();
        }
        let matched = progress.matched;
        let had_them = |store| {
            role.other(store)
                .is_none_or(|other| store != member && other.progress.matched >= matched)
        };
        (matched > earlier)
            .then(|| role.members.has_vote(member) && !role.members.is_quorum(had_them))
    }

    /// Keeps the log that will follow a snapshot on its way.
    pub fn record_snapshot(&self, term: u64, member: StoreId, index: Option<u64>) {
        if let Some(progress) = self.role.lock().progress(term, member) {
            progress.snapshot = index;
        }
    }

    pub fn lag(&self, member: StoreId) -> Option<u64> {
        let role = self.role.lock();
        role.leading.as_ref()?;
        if member == self.store {
            return Some(0);
        }
        let matched = role.other(member)?.progress.matched?;
        Some(self.log.last()?.index.saturating_sub(matched))
    }

    /// The index up to which every member holds the log.
    pub fn replicated(&self) -> u64 {
        self.role.lock().replicated()
    }

    pub fn record_replicated(&self, index: u64) {
        self.role.lock().replicated = index;
    }

    /// The index through which the log is of no use to other members, or too old to keep for them.
    pub fn spare_through(&self, retention: Retention) -> u64 {
        let role = self.role.lock();
        let present = role
            .others
            .iter()
            .filter(|member| role.leading.is_some() && member.peer.is_up(member.store));
        let needed_after =
            present.filter_map(|member| member.progress.matched.max(member.progress.snapshot));
        let unwanted =
            needed_after.fold(self.log.last_before_segment(retention.for_absent), u64::min);
        let expired = self.log.last_before_segment(retention.for_present);
        role.replicated().max(unwanted).max(expired)
    }
}
