//! Finding the other members, whose addresses may all have changed.
//!
//! The roster names their addresses, but it cannot be updated until the master has a leader, which
//! may need those very addresses. So members also *greet* each other with all the addresses that
//! they know. A greeting is also how a node learns that it is not welcome.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use albireo_rpc::{CallError, Network};
use albireo_types::{Error, NodeId, Result, SqlState};
use futures::future::join_all;
use itertools::Itertools;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use tokio::time::{sleep, timeout};

use super::is_removal;
use crate::group::Address;
use crate::messages::Greeting;
use crate::node::{Node, stopping};

const GREETING_PATIENCE: Duration = Duration::from_secs(1);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct AddressBook {
    node: NodeId,
    pub own: Address,
    others: Mutex<BTreeMap<NodeId, Address>>,
}

impl AddressBook {
    pub fn new(node: NodeId, own: Address) -> AddressBook {
        AddressBook {
            node,
            own,
            others: Mutex::default(),
        }
    }

    /// Takes in an address, unless one of a later run is known.
    pub fn learn(&self, network: &Network, node: NodeId, address: &Address) {
        let mut others = self.others.lock();
        if node != self.node && others.get(&node).is_none_or(|old| old.run < address.run) {
            network.set_address(node, &address.text);
            others.insert(node, address.clone());
        }
    }

    pub fn forget(&self, node: NodeId) {
        self.others.lock().remove(&node);
    }

    /// In order, this node included.
    pub fn nodes(&self) -> Vec<NodeId> {
        let others = self.others.lock();
        others.keys().copied().merge([self.node]).collect()
    }

    pub fn all(&self) -> Vec<(NodeId, Address)> {
        let mut all: Vec<_> = self.others.lock().clone().into_iter().collect();
        all.push((self.node, self.own.clone()));
        all
    }
}

impl Node {
    fn greeting(&self) -> Greeting {
        Greeting {
            from: self.id(),
            addresses: self.addresses.all(),
        }
    }

    fn take_greeting(&self, greeting: &Greeting) {
        let roster = self.view.roster.load();
        for (node, address) in &greeting.addresses {
            if !roster.was_removed(*node) {
                self.addresses.learn(self.network(), *node, address);
            }
        }
    }

    /// Returns whether another member answered, or else why this node is refused, if it is.
    async fn greet(&self, address: &str) -> Result<bool> {
        let greeting = self.greeting();
        let call = self.network().call_address(address, &greeting);
        match timeout(GREETING_PATIENCE, call).await {
            Ok(Ok(answer)) => {
                self.take_greeting(&answer);
                Ok(answer.from != self.id())
            }
            Ok(Err(CallError::Failed(refusal))) => Err(refusal),
            Ok(Err(_)) | Err(_) => Ok(false),
        }
    }

    /// One peer's word is enough that this node was removed. For another key or cluster it takes a
    /// majority, since it may be that peer which has changed.
    fn final_refusal(&self, refusals: Vec<Error>) -> Option<Error> {
        let is_majority = 2 * refusals.len() > self.addresses.nodes().len();
        let gravest = refusals.into_iter().max_by_key(is_removal);
        gravest.filter(|refusal| is_majority || is_removal(refusal))
    }
}

pub(super) fn serve_greetings(node: &Arc<Node>) {
    let weak = Arc::downgrade(node);
    node.network().serve(move |_, greeting: Greeting| {
        let answer = weak.upgrade().ok_or_else(stopping).map(|node| {
            node.take_greeting(&greeting);
            node.greeting()
        });
        async { answer }
    });
}

/// Runs before the node opens its disks, so that nodes which recovery shut out cannot form a
/// majority of their own.
pub(super) async fn greet_at_start(node: &Node) -> Result<()> {
    let others = node.addresses.others.lock().clone();
    let (members, contacts) = tokio::join!(
        join_all(others.values().map(|address| node.greet(&address.text))),
        join_all(node.settings.join.iter().map(|address| node.greet(address))),
    );
    let is_welcome = members.iter().chain(&contacts).contains(&Ok(true));
    let refusals: Vec<_> = members.into_iter().filter_map(Result::err).collect();
    // A contact is usually a member's address too, and that member may be the one that lost its data or key. Then the
    // majority decides. Two nodes have none without this one, so there a wrong key is taken for its own.
    let is_doubtful = |refusal: &Error| {
        refusals.iter().any(|other| other.state == refusal.state)
            && (others.len() > 1 || refusal.state != SqlState::INVALID_PASSWORD)
    };
    let by_contact = (contacts.into_iter().filter_map(Result::err))
        .find(|refusal| is_removal(refusal) || !(is_welcome || is_doubtful(refusal)));
    node.final_refusal(refusals)
        .or(by_contact)
        .map_or(Ok(()), Err)
}

/// Looks for the members that are out of reach, and returns once this node is refused for good.
pub(crate) async fn keep_in_touch(node: Arc<Node>) {
    for round in 0u64.. {
        sleep(CHECK_INTERVAL).await;
        let mut others = node.addresses.nodes();
        others.retain(|&other| other != node.id());
        let refusals = (others.iter()).filter_map(|&other| node.network().refusal(other));
        let mut refusal = node.final_refusal(refusals.collect());

        let (live, silent): (Vec<_>, Vec<_>) = others.iter().partition(|&&id| node.is_live(id));
        // With a master in reach, its roster brings the addresses.
        let is_lost = node.leader().is_none_or(|leader| !node.is_live(leader))
            || !silent.is_empty() && silent.len() >= live.len();
        if is_lost && round % 2 == 0 {
            let contacts = join_all(node.settings.join.iter().map(|address| node.greet(address)));
            let mut refusals = contacts.await.into_iter().filter_map(Result::err);
            refusal = refusal.or(refusals.find(is_removal));
            let peer = live.choose(&mut rand::rng()).copied();
            if let Some(peer) = peer
                && let Ok(answer) = node.network().call(peer, &node.greeting()).await
            {
                node.take_greeting(&answer);
            }
        }
        if let Some(refusal) = refusal {
            let _ = node.failure.set(refusal);
            return;
        }
    }
}
