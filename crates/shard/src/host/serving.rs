//! Taking orders, and what those for a leader have in common.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use albireo_rpc::Request;
use albireo_types::{Error, ShardId, StoreId};
use tokio::sync::OwnedMutexGuard;

use super::machine::{Change, disk_closed};
use super::replica::Replica;
use super::{Outcome, Phase, ShardHost, record};

/// A peer that has not answered for this long is not waited for.
const SILENCE: Duration = Duration::from_millis(1500);

/// A step of an order. The error is the reply that ends it.
pub(super) type Step<T = ()> = Result<T, Outcome>;

impl From<Error> for Outcome {
    fn from(error: Error) -> Outcome {
        Outcome::Busy(error.to_string())
    }
}

impl Outcome {
    pub(super) fn into_step(self) -> Step {
        match self {
            Outcome::Done => Ok(()),
            other => Err(other),
        }
    }
}

pub(super) fn serve(host: &ShardHost) {
    obey(host, ShardHost::create_replicas);
    obey(host, ShardHost::remove_replica);
    obey(host, ShardHost::change_members);
    obey(host, ShardHost::transfer_leader);
    obey(host, ShardHost::split);
    obey(host, ShardHost::merge);
    obey(host, ShardHost::freeze);
    obey(host, ShardHost::confirm_freeze);
    obey(host, ShardHost::thaw);
    let weak = host.downgrade();
    host.network().serve(move |_, request| {
        let host = weak.upgrade().ok_or_else(disk_closed);
        async move { host?.find_split_key(request).await }
    });
}

/// An order runs as a task of its own, so that it goes on when its sender goes away.
fn obey<Order, Work>(host: &ShardHost, carry_out: fn(ShardHost, Order) -> Work)
where
    Order: Request<Reply = Outcome>,
    Work: Future<Output = Step> + Send + 'static,
{
    let weak = host.downgrade();
    host.network().serve(move |_, order| {
        let host = weak.upgrade().ok_or_else(disk_closed);
        let task = host.map(|host| host.spawn(carry_out(host.clone(), order)));
        async move {
            let step = task?.await.ok().flatten().ok_or_else(disk_closed)?;
            Ok(step.err().unwrap_or(Outcome::Done))
        }
    });
}

/// The right to change a shard, in one term.
pub(super) struct Leader {
    host: ShardHost,
    pub replica: Arc<Replica>,
    pub term: u64,
    _order: OwnedMutexGuard<()>,
}

impl Deref for Leader {
    type Target = Replica;

    fn deref(&self) -> &Replica {
        &self.replica
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.host.note_change(&self.replica);
    }
}

impl Leader {
    /// Returns once the change is applied here. Whether it had any effect shows in the standing.
    pub async fn log(&self, change: &Change) -> Step {
        let proposal = self
            .group
            .propose(self.term, record::encode(change)?.into());
        proposal.await.map(drop).map_err(|_| self.deposed())
    }

    pub fn check_leads(&self) -> Step {
        let leadership = self.group.current_leadership();
        match leadership.is_serving && leadership.term == self.term {
            true => Ok(()),
            false => Err(self.deposed()),
        }
    }

    pub fn check_not_merging(&self) -> Step {
        match self.machine.standing.load().merging {
            None => Ok(()),
            Some(_) => Err(Outcome::Busy(format!("shard {} is merging", self.id()))),
        }
    }

    fn deposed(&self) -> Outcome {
        Outcome::NotLeader(self.group.current_leadership().leader)
    }
}

impl ShardHost {
    pub(super) fn lead(&self, shard: ShardId) -> Step<Leader> {
        self.take_lead((self.0.replicas.best(shard)).ok_or(Outcome::NotLeader(None))?)
    }

    pub(super) fn take_lead(&self, replica: Arc<Replica>) -> Step<Leader> {
        let leadership = replica.group.current_leadership();
        if !leadership.is_serving || replica.machine.standing.load().phase == Phase::Gone {
            return Err(Outcome::NotLeader(leadership.leader));
        }
        let busy = || Outcome::Busy(format!("shard {} is being changed", replica.id()));
        let order = replica.order.clone().try_lock_owned().ok();
        // Raft is then still finishing a change of members.
        let members = replica.group.members();
        let is_settled = !members.is_joint() && members.voters.contains(&replica.store());
        Ok(Leader {
            _order: order.filter(|_| is_settled).ok_or_else(busy)?,
            host: self.clone(),
            replica,
            term: leadership.term,
        })
    }

    pub(super) async fn order(&self, to: StoreId, order: &impl Request<Reply = Outcome>) -> Step {
        let reply = self.network().call(to.node(), order).await;
        reply.map_err(Error::from)?.into_step()
    }

    pub(super) fn is_heard(&self, store: StoreId) -> bool {
        self.network().silence(store.node()) < SILENCE
    }
}
