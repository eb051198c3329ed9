//! Leases that cost an idle group nothing.
//!
//! A lease has two halves. For all groups at once, a node *supports* another while it hears its
//! pulses, and each answer promises that support for a while yet (`transport::peers`). For each
//! group, a follower *pledges* once that it follows this leader, and will not vote while its node
//! supports the leader's. When support lapses, its *epoch* ends and all pledges with it, for the
//! follower may then have voted. The leader holds a lease until the time that a quorum of pledged
//! followers has promised, less a margin for the drift of clocks.
//!
//! Any new leader needs the vote of one in that quorum, so there is none before then, unless the
//! leader has resigned and said so. A node that restarts acts as if it had just promised support to
//! all. The idea is that of CockroachDB's leader leases, in which a pledge is called fortification.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use albireo_types::{Result, StoreId};

use super::Replica;
use super::role::Stage;
use crate::config::Vote;
use crate::transport::{Epoch, Moment};

/// How long a read waits for a lease before it is told to try elsewhere.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(2);

/// What readers see without a lock. It changes under the lock of the role.
#[derive(Default)]
pub(super) struct Lease {
    /// 0 while the replica does not serve.
    serving_term: AtomicU64,
    /// A [`Moment`] that may be out of date, but is never too late.
    until: AtomicU64,
}

impl Lease {
    pub fn serve(&self, term: Option<u64>) {
        self.expire();
        self.serving_term.store(term.unwrap_or(0), Ordering::SeqCst);
    }

    pub fn expire(&self) {
        self.until.store(0, Ordering::SeqCst);
    }
}

impl Replica {
    #[inline]
    pub fn has_lease(&self, term: u64) -> bool {
        if term == 0 || self.lease.serving_term.load(Ordering::SeqCst) != term {
            return false;
        }
        let until = Moment(self.lease.until.load(Ordering::SeqCst));
        if until == Moment::NEVER {
            return true;
        }
        let now = Moment::now();
        now < until || self.renew_lease(term).is_some_and(|until| now < until)
    }

    /// Works out when the lease ends. `None` if the replica does not serve in `term`.
    #[cold]
    fn renew_lease(&self, term: u64) -> Option<Moment> {
        let role = self.role.lock();
        if role.term() != term || role.stage() != Some(Stage::Serving) {
            return None;
        }
        let promised_by = |store| match role.other(store) {
            None => Moment::NEVER.0,
            Some(member) => {
                let support = member.peer.support();
                let pledged =
                    support.filter(|support| Some(support.epoch) == member.progress.pledge);
                pledged.map_or(0, |support| support.until.0)
            }
        };
        let until = role.members.reached_by_quorum(promised_by);
        self.lease.until.store(until, Ordering::SeqCst);
        Some(Moment(until))
    }

    pub async fn confirm_lease(&self, term: u64) -> Result<()> {
        if self.has_lease(term) {
            return Ok(());
        }
        let began = Moment::now();
        loop {
            let (changed, pulsed) = (self.changed.notified(), self.host.transport.pulsed());
            if began < self.renew_lease(term).ok_or_else(|| self.not_leading())? {
                return Ok(());
            }
            if began.after(CONFIRMATION_TIMEOUT) < Moment::now() {
                return Err(self.retryable("cannot confirm that it leads"));
            }
            tokio::select! {
                () = changed => {}
                () = pulsed => {}
            }
        }
    }

    /// Pledges to `leader`, if this replica follows it in `term` and has no vote under way.
    pub fn pledge(&self, leader: StoreId, term: u64) -> Option<Epoch> {
        let role = self.role.lock();
        let follows = role.vote == Vote::new_committed(term, leader.0);
        if !follows || role.election.may_have_voted_after(term) {
            return None;
        }
        role.leader.as_ref()?.supported_epoch()
    }

    pub fn record_pledge(&self, term: u64, follower: StoreId, epoch: Epoch) {
        if let Some(progress) = self.role.lock().progress(term, follower) {
            progress.pledge = Some(epoch);
            self.changed.notify_waiters();
        }
    }
}
