//! Carries messages between the replicas of this node and those of others.

mod client;
mod messages;
mod peers;
mod pipeline;
mod snapshot;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use albireo_rpc::{Network, Request};
use albireo_types::{Error, NodeId, Result, SqlState, StoreId};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::task::unconstrained;
use tokio::time::{MissedTickBehavior, interval};

pub(crate) use self::client::Clients;
pub(crate) use self::messages::{
    Address, AskLeaders, AskPledges, Ballot, Canvass, Following, TakeOver,
};
use self::messages::{Append, Pulse, PulseReply};
pub(crate) use self::peers::{Epoch, Generation, Moment, Peer};
use self::peers::{Status, TICK};
use crate::host::Host;
use crate::replica::Replica;
use crate::watchdog;

/// Routes messages to the hosts of one node. A network must have only one. Clones share it.
#[derive(Clone)]
pub struct RaftTransport(Arc<Shared>);

struct Shared {
    network: Network,
    started: Moment,
    run: u64,
    /// [`Generation::count`].
    changes: AtomicU64,
    hosts: RwLock<BTreeMap<StoreId, Arc<Host>>>,
    /// A peer is sent pulses while a replica holds it too.
    peers: Mutex<HashMap<NodeId, Arc<Peer>>>,
    /// Asks for pulses ahead of the next tick.
    has_news: Arc<Notify>,
    pulsed: Notify,
}

impl RaftTransport {
    pub fn new(network: &Network) -> RaftTransport {
        let transport = RaftTransport(Arc::new(Shared {
            network: network.clone(),
            started: Moment::now(),
            run: rand::random(),
            changes: AtomicU64::new(0),
            hosts: RwLock::default(),
            peers: Mutex::default(),
            has_news: Arc::default(),
            pulsed: Notify::new(),
        }));
        transport
            .serve(|this, from, pulse: Pulse| async move { Ok(this.answer_pulse(from, pulse)) });
        transport.serve(|this, _, ask: AskPledges| async move { Ok(this.answer_pledges(&ask)) });
        transport.serve(|this, _, ask: AskLeaders| async move { Ok(this.answer_leaders(&ask)) });
        transport.serve(|this, _, append: Append| async move {
            let replica = this.replica(append.address)?;
            replica.record_replicated(append.replicated);
            // Were it made to yield before it is queued, the next request would overtake it.
            let appended = unconstrained(replica.raft().append_entries(append.request)).await;
            appended
                .map(Into::into)
                .map_err(|_| replica.stopped_error())
        });
        transport.serve(|this, _, canvass: Canvass| async move {
            Ok(this.replica(canvass.address)?.answer_canvass(&canvass))
        });
        transport.serve(|this, _, ballot: Ballot| async move {
            let replica = this.replica(ballot.address)?;
            replica
                .host
                .run(replica.clone().answer_ballot(ballot))
                .await
        });
        transport.serve(|this, _, request: TakeOver| async move {
            let replica = this.replica(request.address)?;
            replica
                .host
                .run(replica.clone().take_over(request.term))
                .await
        });

        let weak = Arc::downgrade(&transport.0);
        let streams = network.accept_streams(snapshot::SERVICE);
        network
            .runtime()
            .spawn(snapshot::accept(weak.clone(), streams));
        network
            .runtime()
            .spawn(send_pulses(weak, transport.0.has_news.clone()));
        transport
    }

    /// The network holds the transport weakly, as the transport holds the network.
    fn serve<R: Request, F: Future<Output = Result<R::Reply>> + Send + 'static>(
        &self,
        handler: fn(RaftTransport, NodeId, R) -> F,
    ) {
        let weak = Arc::downgrade(&self.0);
        self.network().serve(move |from, request: R| {
            let this = weak.upgrade().map(RaftTransport);
            async move {
                let stopped =
                    || Error::new(SqlState::SERIALIZATION_FAILURE, "replication has stopped");
                handler(this.ok_or_else(stopped)?, from, request).await
            }
        });
    }

    pub(crate) fn network(&self) -> &Network {
        &self.0.network
    }

    pub(crate) fn register(&self, host: &Arc<Host>) {
        let mut hosts = self.0.hosts.write();
        let replaced = hosts.insert(host.store, host.clone());
        self.note_resignation();
        drop(hosts);
        drop(replaced);
        self.0.has_news.notify_one();
    }

    pub(crate) fn unregister(&self, host: &Host) {
        let mut hosts = self.0.hosts.write();
        if hosts
            .get(&host.store)
            .is_some_and(|known| std::ptr::eq(&**known, host))
        {
            hosts.remove(&host.store);
            self.note_resignation();
            self.0.has_news.notify_one();
        }
    }

    /// Makes the followers of this node's leaders ask, after the next pulse, which of them still lead.
    pub(crate) fn note_resignation(&self) {
        self.0.changes.fetch_add(1, Ordering::SeqCst);
    }

    /// The node is sent pulses for as long as the result is held.
    pub(crate) fn peer(&self, node: NodeId) -> Arc<Peer> {
        let peer = self.find_peer(node);
        if Arc::strong_count(&peer) == 2 {
            self.0.has_news.notify_one();
        }
        peer
    }

    fn find_peer(&self, node: NodeId) -> Arc<Peer> {
        let new = || Arc::new(Peer::new(self.0.started));
        self.0.peers.lock().entry(node).or_insert_with(new).clone()
    }

    /// Resolves at the next tick or answer to a pulse.
    pub(crate) fn pulsed(&self) -> Notified<'_> {
        self.0.pulsed.notified()
    }

    fn host(&self, store: StoreId) -> Option<Arc<Host>> {
        self.0.hosts.read().get(&store).cloned()
    }

    fn replica(&self, address: Address) -> Result<Arc<Replica>> {
        let Address { group, to } = address;
        self.host(to)
            .and_then(|host| host.replica(group))
            .ok_or_else(|| {
                Error::new(
                    SqlState::SERIALIZATION_FAILURE,
                    format!("store {to} has no replica of {group}"),
                )
            })
    }

    fn status(&self) -> Status {
        let hosts = self.0.hosts.read();
        Status {
            generation: Generation {
                run: self.0.run,
                count: self.0.changes.load(Ordering::SeqCst),
            },
            stores: hosts.keys().copied().collect(),
        }
    }

    fn pulse_for(&self, peer: &Peer) -> Pulse {
        Pulse {
            status: self.status(),
            wants_support: peer.wants_support(),
        }
    }

    fn stir(&self, peer: &Peer) {
        peer.changed.notify_waiters();
        self.0
            .hosts
            .read()
            .values()
            .for_each(|host| host.stirred.notify_one());
    }

    fn answer_pulse(&self, from: NodeId, pulse: Pulse) -> PulseReply {
        let peer = self.find_peer(from);
        let (has_changed, support) = peer.hear_pulse(pulse);
        if has_changed {
            self.stir(&peer);
        }
        PulseReply {
            own: self.pulse_for(&peer),
            support,
        }
    }

    fn answer_pledges(&self, ask: &AskPledges) -> Vec<Option<Epoch>> {
        let host = self.host(ask.to);
        let pledge = |&(group, term)| host.as_ref()?.replica(group)?.pledge(ask.from, term);
        ask.groups.iter().map(pledge).collect()
    }

    /// A replica that is not open does not lead, and when it opens it will need a new term to.
    fn answer_leaders(&self, ask: &AskLeaders) -> Vec<bool> {
        let host = self.host(ask.to);
        let still_leads = |following: &Following| {
            let replica = host.as_ref().and_then(|host| host.replica(following.group));
            replica.is_some_and(|replica| replica.still_leads(ask.from, *following))
        };
        ask.groups.iter().map(still_leads).collect()
    }

    fn pulse_all(&self, is_tick: bool) {
        let peers = self.0.peers.lock();
        let peers_and_use = peers
            .iter()
            .map(|(&node, peer)| (node, Arc::strong_count(peer) > 1, peer.clone()));
        let peers_and_use: Vec<_> = peers_and_use.collect();
        drop(peers);
        for (node, is_used, peer) in peers_and_use {
            if is_tick && peer.tick(is_used.then(|| self.network().silence(node))) {
                self.stir(&peer);
            }
            if is_used {
                self.send_pulse(node, self.pulse_for(&peer));
            }
        }
        self.0.pulsed.notify_waiters();
        if is_tick {
            let hosts: Vec<_> = self.0.hosts.read().values().cloned().collect();
            hosts.iter().for_each(|host| watchdog::tick(host));
        }
    }

    fn send_pulse(&self, node: NodeId, pulse: Pulse) {
        let sent = Moment::now();
        let call = self.network().call(node, &pulse);
        let weak = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            let (answer, Some(this)) = (call.await, weak.upgrade().map(RaftTransport)) else {
                return;
            };
            let peer = this.find_peer(node);
            let Ok(reply) = answer else {
                return peer.note_failed_pulse();
            };
            if peer.hear_reply(sent, reply) {
                this.stir(&peer);
            }
            if !pulse.wants_support {
                this.0.has_news.notify_one();
            }
            this.0.pulsed.notify_waiters();
        });
    }
}

/// Runs on the network's thread, so that a host that is busy does not look dead.
async fn send_pulses(transport: Weak<Shared>, has_news: Arc<Notify>) {
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let is_tick = tokio::select! {
            _ = ticks.tick() => true,
            () = has_news.notified() => false,
        };
        match transport.upgrade() {
            Some(shared) => RaftTransport(shared).pulse_all(is_tick),
            None => return,
        }
    }
}
