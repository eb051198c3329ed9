//! Carries requests to a replica: by a call if it is on this node, and otherwise over the network.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use albireo_rpc::{CallError, Network};
use albireo_storage::{Bounds, KeyRange};
use albireo_types::{Error, NodeId, ShardId, SqlState};
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Shard;
use crate::host::{ShardHost, WeakHost};
use crate::protocol::{
    Answer, Redirect, Rejection, Release, ReleaseFrom, Resolve, ShardRequest, serve_each,
};

/// A commit that is overtaken by more of its sender's commits than this is taken for a repeat.
const REMEMBERED_TICKETS: usize = 4096;

/// The way to one replica of a shard.
#[derive(Clone)]
pub enum ShardClient {
    Local(Arc<Shard>),
    Remote {
        network: Network,
        node: NodeId,
        shard: ShardId,
    },
}

/// A request whose answer nobody needs. If it is lost, recovery does its work later.
pub trait Notice: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {
    const NOTICE_NAME: &'static str;

    fn deliver(&self, shard: &Shard);
}

impl ShardClient {
    pub async fn call<R: ShardRequest>(&self, request: &R) -> Answer<R::Reply> {
        let (network, node, shard) = match self {
            ShardClient::Local(shard) => return request.run(shard).await,
            ShardClient::Remote {
                network,
                node,
                shard,
            } => (network, *node, *shard),
        };
        let call = network.call(node, &Addressed::new(shard, request.clone()));
        match call.await {
            Ok(answer) => answer,
            Err(CallError::NotSent(_)) => Err(Redirect::NotLeader(None).into()),
            // The handler has no errors of its own, so one means that its answer could not be carried.
            Err(CallError::Failed(error)) if !R::AT_MOST_ONCE => Err(Rejection::Failed(error)),
            Err(CallError::Unanswered(error) | CallError::Failed(error)) => {
                Err(Rejection::Unanswered(error))
            }
        }
    }

    pub fn send<R: Notice>(&self, request: R) {
        match self {
            ShardClient::Local(shard) => request.deliver(shard),
            ShardClient::Remote {
                network,
                node,
                shard,
            } => network.send(*node, &Posted(*shard, request)),
        }
    }
}

impl Notice for Release {
    const NOTICE_NAME: &'static str = "shard.notice.release";

    fn deliver(&self, shard: &Shard) {
        if let Some(tenure) = shard.tenure() {
            tenure.release(self.transaction);
        }
    }
}

impl Notice for ReleaseFrom {
    const NOTICE_NAME: &'static str = "shard.notice.release_from";

    fn deliver(&self, shard: &Shard) {
        if let Some(tenure) = shard.tenure() {
            tenure.locks.roll_back(self.transaction, self.rollback);
        }
    }
}

impl Notice for Resolve {
    const NOTICE_NAME: &'static str = "shard.notice.resolve";

    fn deliver(&self, shard: &Shard) {
        if let Some(tenure) = shard.tenure() {
            tenure.resolve(self);
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Posted<N>(ShardId, N);

impl<N: Notice> albireo_rpc::Request for Posted<N> {
    const NAME: &'static str = N::NOTICE_NAME;
    type Reply = ();
}

#[derive(Clone, Serialize, Deserialize)]
struct Addressed<R> {
    shard: ShardId,
    ticket: Option<Ticket>,
    request: R,
}

impl<R: ShardRequest> albireo_rpc::Request for Addressed<R> {
    const NAME: &'static str = R::NAME;
    type Reply = Answer<R::Reply>;
}

impl<R: ShardRequest> Addressed<R> {
    fn new(shard: ShardId, request: R) -> Addressed<R> {
        Addressed {
            shard,
            ticket: R::AT_MOST_ONCE.then(Ticket::next),
            request,
        }
    }
}

/// Names one sending of a request.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Ticket {
    process: u64,
    serial: u64,
}

impl Ticket {
    fn next() -> Ticket {
        static PROCESS: LazyLock<u64> = LazyLock::new(rand::random);
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        Ticket {
            process: *PROCESS,
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
        }
    }
}

/// The tickets of one process that have been used here.
#[derive(Default)]
struct UsedTickets {
    all_through: u64,
    later: BTreeSet<u64>,
}

#[derive(Default)]
struct Tickets(HashMap<(NodeId, u64), UsedTickets>);

impl Tickets {
    /// Whether this is the ticket's first use.
    fn punch(&mut self, from: NodeId, ticket: Ticket) -> bool {
        if !self.0.contains_key(&(from, ticket.process)) {
            // The node has restarted, so one number will do for each of its earlier processes.
            for (_, used) in self.0.iter_mut().filter(|((node, _), _)| *node == from) {
                let last = std::mem::take(&mut used.later).pop_last();
                used.all_through = last.unwrap_or(used.all_through);
            }
        }
        let used = self.0.entry((from, ticket.process)).or_default();
        let is_new = ticket.serial > used.all_through && used.later.insert(ticket.serial);
        if used.later.len() > REMEMBERED_TICKETS {
            used.all_through = used.later.pop_first().unwrap_or(used.all_through);
        }
        is_new
    }
}

/// Answers other nodes' requests to the replicas of `host`.
pub(crate) fn serve(host: &ShardHost) {
    let service = Service {
        network: host.network().clone(),
        host: host.downgrade(),
        tickets: Arc::default(),
    };
    serve_each(&service);
    service.accept::<Release>();
    service.accept::<ReleaseFrom>();
    service.accept::<Resolve>();
}

pub(crate) struct Service {
    network: Network,
    host: WeakHost,
    tickets: Arc<Mutex<Tickets>>,
}

impl Service {
    fn accept<N: Notice>(&self) {
        let host = self.host.clone();
        self.network.serve(move |_, Posted::<N>(id, notice)| {
            if let Some(shard) = host.upgrade().and_then(|host| host.get(id)) {
                notice.deliver(&shard);
            }
            std::future::ready(Ok(()))
        });
    }

    pub fn serve<R: ShardRequest>(&self) {
        let (host, tickets) = (self.host.clone(), self.tickets.clone());
        self.network.serve(move |from, addressed: Addressed<R>| {
            let is_first = addressed
                .ticket
                .is_none_or(|ticket| tickets.lock().punch(from, ticket));
            let host = host.clone();
            async move {
                Ok(match is_first {
                    true => answer(&host, addressed.shard, &addressed.request).await,
                    false => Err(Rejection::Unanswered(Error::new(
                        SqlState::STATEMENT_COMPLETION_UNKNOWN,
                        "the request was delivered twice",
                    ))),
                })
            }
        });
    }
}

async fn answer<R: ShardRequest>(host: &WeakHost, id: ShardId, request: &R) -> Answer<R::Reply> {
    let shard = host.upgrade().and_then(|host| host.get(id));
    let shard = shard.ok_or(Redirect::NotLeader(None))?;
    let mut answer = request.run(&shard).await;
    // After a split the missing keys are in the next shard, which starts out on the same node.
    if let Err(Rejection::Redirect(Redirect::WrongShard(known))) = &mut answer
        && let Some(own) = known.first()
        && let Some(end) = &own.bounds.range.end
        && let Some(host) = host.upgrade()
    {
        let next = host.descriptors(&Bounds {
            dataspace: own.bounds.dataspace,
            range: KeyRange::inclusive(end, end),
        });
        known.extend(next);
    }
    answer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_is_good_once_however_late_its_copy_comes() {
        let mut tickets = Tickets::default();
        let mut punch = |process, serial| tickets.punch(NodeId(1), Ticket { process, serial });
        assert!(punch(7, 2) && punch(7, 1) && !punch(7, 2));
        assert!((3..10_000).all(|serial| punch(7, serial)));
        assert!(!punch(7, 1) && !punch(7, 9_999));
        assert!(punch(8, 1) && !punch(7, 9_999) && !punch(8, 1) && punch(8, 2));
    }
}
