//! The one task that looks after all replicas of a host, in place of a timer for each.
//!
//! It makes a round when a peer or a replica has changed, when a replica asked to be seen again,
//! and otherwise once a second. What the replicas want of one store goes out as one message.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use albireo_types::StoreId;
use tokio::time::{sleep, timeout_at};

use crate::GroupId;
use crate::host::Host;
use crate::replica::Replica;
use crate::transport::{AskLeaders, AskPledges, Following, Generation};

const IDLE_INTERVAL: Duration = Duration::from_secs(1);

/// However often it is stirred, the patrol rests this many times as long as it works.
const REST_FACTOR: u32 = 8;

pub(crate) struct Round {
    pub now: Instant,
    next: Instant,
    /// By follower: the replicas that lead, with their terms.
    pub pledges: HashMap<StoreId, Vec<(Arc<Replica>, u64)>>,
    /// By leader: the replicas that follow it, and the generation that makes them doubt it.
    pub doubts: HashMap<StoreId, Vec<(Arc<Replica>, Following, Generation)>>,
}

impl Round {
    pub fn come_back_at(&mut self, time: Instant) {
        self.next = self.next.min(time);
    }
}

pub(crate) async fn run(host: Arc<Host>) {
    loop {
        host.since_patrol.restart();
        let now = Instant::now();
        let mut round = Round {
            now,
            next: now + IDLE_INTERVAL,
            pledges: HashMap::new(),
            doubts: HashMap::new(),
        };
        for replica in host.replicas() {
            replica.patrol(&mut round);
        }
        for (follower, leaders) in round.pledges {
            tokio::spawn(ask_pledges(host.clone(), follower, leaders));
        }
        for (leader, followers) in round.doubts {
            tokio::spawn(ask_leaders(host.clone(), leader, followers));
        }

        let rest = (now.elapsed() * REST_FACTOR).min(Duration::from_millis(20));
        let rested = Instant::now() + rest;
        let _ = timeout_at(round.next.into(), host.stirred.notified()).await;
        // Tokio's timers are no finer than this.
        if let Some(left) = rested.checked_duration_since(Instant::now() + Duration::from_millis(1))
        {
            sleep(left).await;
        }
    }
}

async fn ask_pledges(host: Arc<Host>, follower: StoreId, leaders: Vec<(Arc<Replica>, u64)>) {
    let groups: Vec<(GroupId, u64)> = leaders
        .iter()
        .map(|(replica, term)| (replica.id, *term))
        .collect();
    let request = AskPledges {
        from: host.store,
        to: follower,
        groups,
    };
    // The replicas ask again by themselves.
    let Ok(epochs) = host
        .transport
        .network()
        .call(follower.node(), &request)
        .await
    else {
        return;
    };
    for ((replica, term), epoch) in leaders.into_iter().zip(epochs) {
        if let Some(epoch) = epoch {
            replica.record_pledge(term, follower, epoch);
        }
    }
}

async fn ask_leaders(
    host: Arc<Host>,
    leader: StoreId,
    followers: Vec<(Arc<Replica>, Following, Generation)>,
) {
    let groups = followers
        .iter()
        .map(|(_, following, _)| *following)
        .collect();
    let request = AskLeaders {
        from: host.store,
        to: leader,
        groups,
    };
    let Ok(answers) = host.transport.network().call(leader.node(), &request).await else {
        return;
    };
    for ((replica, following, generation), still_leads) in followers.into_iter().zip(answers) {
        replica.record_leader_answer(following.term, generation, still_leads);
    }
}
