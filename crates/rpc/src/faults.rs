//! Faults that tests put into one node's network.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use albireo_types::NodeId;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};

/// The default is a sound network. A full partition has both sides block each other.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FaultPlan {
    /// This node's requests to these do not arrive. Theirs to this node do, and are answered.
    pub blocked: Vec<NodeId>,
    /// Requests from these are run, but the replies do not arrive.
    pub unanswered: Vec<NodeId>,
    /// The share of incoming requests that are lost. Over TCP that takes the connection with it.
    pub drop_rate: f64,
    /// The share that are run again after a delay.
    pub repeat_rate: f64,
    /// The share that are delayed, and so overtaken.
    pub delay_rate: f64,
    pub max_delay_millis: u64,
    pub seed: u64,
}

pub(crate) enum Fate {
    Delivered,
    Dropped,
    Delayed(Duration),
    Repeated(Duration),
}

#[derive(Default)]
pub struct Faults {
    has_plan: AtomicBool,
    plan: Mutex<Option<(FaultPlan, StdRng)>>,
}

impl Faults {
    /// Replaces the faults so far.
    pub fn set(&self, plan: FaultPlan) {
        let random = StdRng::seed_from_u64(plan.seed);
        *self.plan.lock() = Some((plan, random));
        self.has_plan.store(true, Ordering::Release);
    }

    pub fn heal(&self) {
        self.has_plan.store(false, Ordering::Release);
    }

    fn consult<T>(&self, decide: impl FnOnce(&FaultPlan, &mut StdRng) -> T) -> Option<T> {
        if !self.has_plan.load(Ordering::Acquire) {
            return None;
        }
        self.plan
            .lock()
            .as_mut()
            .map(|(plan, random)| decide(plan, random))
    }

    pub(crate) fn blocks(&self, peer: NodeId) -> bool {
        self.consult(|plan, _| plan.blocked.contains(&peer)) == Some(true)
    }

    pub(crate) async fn may_call(&self, peer: NodeId) {
        stall_while(|| self.blocks(peer)).await;
    }

    pub(crate) async fn may_answer(&self, peer: NodeId) {
        stall_while(|| self.consult(|plan, _| plan.unanswered.contains(&peer)) == Some(true)).await;
    }

    pub(crate) fn fate_of_request(&self) -> Fate {
        let decide = |plan: &FaultPlan, random: &mut StdRng| {
            let delay = Duration::from_millis(random.random_range(0..=plan.max_delay_millis));
            match random.random::<f64>() {
                draw if draw < plan.drop_rate => Fate::Dropped,
                draw if draw < plan.drop_rate + plan.repeat_rate => Fate::Repeated(delay),
                draw if draw < plan.drop_rate + plan.repeat_rate + plan.delay_rate => {
                    Fate::Delayed(delay)
                }
                _ => Fate::Delivered,
            }
        };
        self.consult(decide).unwrap_or(Fate::Delivered)
    }
}

/// A partition holds bytes back, as TCP does, instead of failing the socket.
async fn stall_while(is_cut: impl Fn() -> bool) {
    while is_cut() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
