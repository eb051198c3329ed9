//! What one node knows of another, and has promised it, for all groups at once.
//!
//! Nodes that share a group send each other a pulse ten times a second. Answering one promises
//! *support* for a second: not to vote against that node's leaders (see `replica::lease`).
//!
//! Silence is counted in this node's own ticks as well as by the clock. A node that was paused or
//! starved thus blames nobody for what it had no chance to hear. Nor does it blame a peer for pulses that
//! are stuck behind bulk data, as long as the link to that peer shows signs of life.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use albireo_types::StoreId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, Semaphore};

use super::messages::{Pulse, PulseReply};

pub(super) const TICK: Duration = Duration::from_millis(100);

/// How long support is promised for, from when a pulse arrives.
const SUPPORT: Duration = Duration::from_millis(1000);

/// How long it is counted on, from when the pulse left. Clocks may differ in rate by the rest.
const TRUSTED_SUPPORT: Duration = Duration::from_millis(900);

/// After this many ticks without an answer, a node stops asking for support, so that a peer which
/// it cannot hear is soon free to elect another leader.
const DOUBTING_TICKS: u32 = 6;

/// After this many ticks without a pulse, support is withdrawn as soon as the promise has run out.
const UNHEARD_TICKS: u32 = 10;

/// After this many ticks without an answer, a peer counts as down.
const UNANSWERED_TICKS: u32 = 13;

/// A link that has been silent for less than this excuses late pulses.
const LIVELY_LINK: Duration = Duration::from_millis(600);

/// But only for this many ticks.
const EXCUSED_TICKS: u32 = 100;

/// How many bytes of large appends, of all groups, may be on their way to a peer. Pulses queue
/// behind them.
pub(super) const BULK_BYTES: usize = 16 << 20;

/// A reading of the monotonic clock that fits in an atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub u64);

impl Moment {
    pub const NEVER: Moment = Moment(u64::MAX);

    #[inline]
    pub fn now() -> Moment {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        Moment(ORIGIN.elapsed().as_nanos() as u64)
    }

    pub fn after(self, duration: Duration) -> Moment {
        Moment(self.0 + duration.as_nanos() as u64)
    }
}

/// One unbroken spell of support. It is random, so that a restart does not repeat it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Epoch(u64);

/// Changes whenever a leader on a node resigns, or a store there opens or stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub(super) run: u64,
    pub(super) count: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Status {
    pub generation: Generation,
    /// Those that work.
    pub stores: Vec<StoreId>,
}

#[derive(Clone, Copy)]
pub(crate) struct Support {
    pub epoch: Epoch,
    pub until: Moment,
}

pub(crate) struct Peer {
    state: Mutex<State>,
    /// Tells that the node or one of its stores has come up or gone down.
    pub(super) changed: Notify,
    pub(super) bulk_bytes: Arc<Semaphore>,
}

struct State {
    status: Option<Status>,
    unanswered_ticks: u32,
    /// The last pulse to end did so in an error, so it was not merely late.
    has_failed: bool,
    /// Late pulses are put down to a busy link.
    is_excused: bool,
    /// What the peer last said.
    wants_support: bool,
    received: Option<Support>,
    /// The support that this node gives, until it is withdrawn.
    given: Option<Support>,
    unheard_ticks: u32,
}

impl State {
    fn is_unanswered_for(&self, ticks: u32) -> bool {
        self.unanswered_ticks >= ticks && !self.is_excused
    }

    /// Returns whether the status is new.
    fn learn(
        &mut self,
        Pulse {
            status,
            wants_support,
        }: Pulse,
    ) -> bool {
        self.wants_support = wants_support;
        let known = self.status.as_ref().map(|known| known.generation);
        let Generation { run, count } = status.generation;
        let is_new = known.is_none_or(|known| known.run != run || known.count < count);
        if is_new {
            self.status = Some(status);
        }
        is_new
    }
}

impl Peer {
    /// An earlier run of this node may have promised support just before this one `started`.
    pub(super) fn new(started: Moment) -> Peer {
        let given = Support {
            epoch: Epoch(rand::random()),
            until: started.after(SUPPORT),
        };
        Peer {
            state: Mutex::new(State {
                status: None,
                unanswered_ticks: 0,
                has_failed: false,
                is_excused: false,
                wants_support: false,
                received: None,
                given: Some(given),
                unheard_ticks: 0,
            }),
            changed: Notify::new(),
            bulk_bytes: Arc::new(Semaphore::new(BULK_BYTES)),
        }
    }

    /// A peer is taken to be up until it has had time to answer.
    pub fn is_up(&self, store: StoreId) -> bool {
        let state = self.state.lock();
        let has_store = state
            .status
            .as_ref()
            .is_none_or(|status| status.stores.contains(&store));
        has_store && !state.is_unanswered_for(UNANSWERED_TICKS)
    }

    pub fn generation(&self) -> Option<Generation> {
        Some(self.state.lock().status.as_ref()?.generation)
    }

    /// What the peer has promised this node.
    pub fn support(&self) -> Option<Support> {
        self.state.lock().received
    }

    /// `None` unless this node supports the peer.
    pub fn supported_epoch(&self) -> Option<Epoch> {
        Some(self.state.lock().given?.epoch)
    }

    pub(super) fn wants_support(&self) -> bool {
        !self.state.lock().is_unanswered_for(DOUBTING_TICKS)
    }

    pub(super) fn note_failed_pulse(&self) {
        self.state.lock().has_failed = true;
    }

    // Each of the following tells whether replicas should look at the peer again.

    /// `silence` is that of the link, or `None` if the peer is sent no pulses.
    pub(super) fn tick(&self, silence: Option<Duration>) -> bool {
        let mut state = self.state.lock();
        let was_down = state.is_unanswered_for(UNANSWERED_TICKS);
        if silence.is_some() {
            state.unanswered_ticks = state.unanswered_ticks.saturating_add(1);
        } else {
            state.unanswered_ticks = 0;
            state.status = None;
        }
        state.unheard_ticks = state.unheard_ticks.saturating_add(1);
        let is_lively = !state.has_failed && silence.is_some_and(|silence| silence < LIVELY_LINK);
        state.is_excused = is_lively && state.unanswered_ticks < EXCUSED_TICKS;

        let patience = if is_lively && state.wants_support {
            EXCUSED_TICKS
        } else {
            UNHEARD_TICKS
        };
        let is_unheard = state.unheard_ticks >= patience;
        let withdrawn = state
            .given
            .take_if(|given| is_unheard && given.until <= Moment::now());
        withdrawn.is_some() || was_down != state.is_unanswered_for(UNANSWERED_TICKS)
    }

    /// Also returns the epoch in which support is now promised.
    pub(super) fn hear_pulse(&self, pulse: Pulse) -> (bool, Option<Epoch>) {
        let mut state = self.state.lock();
        let is_new = state.learn(pulse);
        if !state.wants_support {
            return (is_new, None);
        }
        let earlier = state.given.map(|given| given.epoch);
        let epoch = earlier.unwrap_or_else(|| Epoch(rand::random()));
        let until = Moment::now().after(SUPPORT);
        state.given = Some(Support { epoch, until });
        state.unheard_ticks = 0;
        (is_new || earlier.is_none(), Some(epoch))
    }

    pub(super) fn hear_reply(&self, sent: Moment, reply: PulseReply) -> bool {
        let mut state = self.state.lock();
        let mut has_changed = state.learn(reply.own) || state.is_unanswered_for(UNANSWERED_TICKS);
        state.unanswered_ticks = 0;
        state.has_failed = false;
        let until = sent.after(TRUSTED_SUPPORT);
        if let Some(epoch) = reply.support
            && state.received.is_none_or(|received| received.until < until)
        {
            let earlier = state.received.replace(Support { epoch, until });
            has_changed |= earlier.is_none_or(|earlier| earlier.epoch != epoch);
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use albireo_types::NodeId;

    use super::*;

    #[test]
    fn late_pulses_are_excused_only_for_a_while_and_on_a_lively_link() {
        let store = StoreId::new(NodeId(1), 0);
        let lively = Duration::ZERO;
        let cases = [
            (lively, false, EXCUSED_TICKS, EXCUSED_TICKS),
            (lively, true, UNHEARD_TICKS, UNANSWERED_TICKS),
            (LIVELY_LINK, false, UNHEARD_TICKS, UNANSWERED_TICKS),
        ];
        let peers = cases.map(|_| Peer::new(Moment::now()));
        for peer in &peers {
            let status = Status {
                generation: Generation { run: 0, count: 0 },
                stores: vec![store],
            };
            peer.hear_pulse(Pulse {
                status,
                wants_support: true,
            });
        }
        std::thread::sleep(SUPPORT);
        for (peer, (silence, has_failed, withdrawn_at, down_at)) in peers.iter().zip(cases) {
            if has_failed {
                peer.note_failed_pulse();
            }
            for tick in 1..=EXCUSED_TICKS {
                assert_eq!(
                    peer.tick(Some(silence)),
                    tick == withdrawn_at || tick == down_at
                );
                assert_eq!(peer.supported_epoch().is_some(), tick < withdrawn_at);
                assert_eq!(peer.is_up(store), tick < down_at);
            }
        }
    }
}
