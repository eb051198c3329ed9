//! What the leader of the master does. A [`Leader`] lasts for one term, and so does all it knows
//! beyond the log.

mod census;
mod dataspaces;
mod driver;
mod horizon;
mod listing;
mod members;
mod orders;
mod picture;
mod serving;
mod steering;
mod strays;
mod work;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use albireo_raft::Group;
use albireo_rpc::Network;
use albireo_types::{Error, Result, SqlState};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, timeout};

pub(crate) use serving::serve;
pub(crate) use steering::{no_such_node, no_such_shard, not_neighbours};

use self::census::Census;
use self::horizon::Floors;
use self::work::Work;
use crate::group::{Change, Issued, MasterMachine, Replica, State};
use crate::messages::Announcement;
use crate::node::Node;
use crate::timestamps::{Demand, Grant, TimestampSource};

pub(crate) struct Leader {
    node: Arc<Node>,
    group: Group,
    machine: MasterMachine,
    term: u64,
    began: Instant,
    ended: SetOnce<()>,
    timestamps: TimestampSource,
    /// Whether a higher limit has been proposed ahead of need, and is not yet committed.
    is_raising_limit: AtomicBool,
    /// Ahead of the state's while proposals are under way.
    issued: Mutex<Issued>,
    floors: Mutex<Floors>,
    census: Mutex<Census>,
    work: Mutex<Work>,
    /// Signalled to all who wait whenever the state, the census or the work changes.
    changed: Notify,
    /// Held from the check that a node can be spared until its drain is logged.
    draining: tokio::sync::Mutex<()>,
}

/// Makes this node the master's leader whenever `replica` is, until the future is dropped.
pub(crate) async fn follow_leadership(node: Arc<Node>, replica: Replica) {
    let mut changes = replica.group.leadership();
    let mut reign: Option<Reign> = None;
    loop {
        let leadership = *changes.borrow_and_update();
        let term = leadership.is_serving.then_some(leadership.term);
        if reign.as_ref().map(|Reign(leader)| leader.term) != term {
            drop(reign.take());
            reign = term.map(|term| Reign::begin(&node, &replica, term));
        }
        if let Some(leader) = leadership.leader {
            node.set_leader(Some(leader.node()));
        }
        if changes.changed().await.is_err() {
            return;
        }
    }
}

/// Ends its leader's work when it is dropped.
struct Reign(Arc<Leader>);

impl Reign {
    fn begin(node: &Arc<Node>, replica: &Replica, term: u64) -> Reign {
        let issued = replica.machine.state().issued;
        let clock = node.settings.clock.clone();
        let leader = Arc::new(Leader {
            node: node.clone(),
            group: replica.group.clone(),
            machine: replica.machine.clone(),
            term,
            began: Instant::now(),
            ended: SetOnce::new(),
            timestamps: TimestampSource::resume_at(issued.timestamp_limit, clock),
            is_raising_limit: AtomicBool::new(false),
            issued: Mutex::new(issued),
            floors: Mutex::default(),
            census: Mutex::default(),
            work: Mutex::default(),
            changed: Notify::new(),
            draining: tokio::sync::Mutex::default(),
        });
        leader.check_clock();
        leader.spawn(|leader| async move {
            // This entry also puts the state's index above any that an earlier leader has told of.
            if leader.raise_limit().await.is_ok() {
                leader.take_office();
                leader.drive().await;
            }
        });
        Reign(leader)
    }
}

impl Drop for Reign {
    fn drop(&mut self) {
        let _ = self.0.ended.set(());
        self.0.leave_office();
    }
}

/// The error that sends a request on to the next leader.
fn deposed() -> Error {
    Error::new(
        SqlState::SERIALIZATION_FAILURE,
        "the master has a new leader",
    )
}

fn encode(change: &Change) -> Result<Bytes> {
    let bytes = postcard::to_stdvec(change).map_err(Error::internal)?;
    Ok(bytes.into())
}

impl Leader {
    fn take_office(self: &Arc<Self>) {
        self.node.leading.store(Some(self.clone()));
        if self.ended.initialized() {
            return self.leave_office();
        }
        let state = self.state();
        self.node
            .take_in(state.news_since(self.node.view.rest().known_index()));
        if state.roster.nodes.len() > 1 {
            tracing::info!("this node now leads the master");
        }
        for &node in state.roster.nodes.keys() {
            self.network().send(node, &Announcement);
        }
    }

    fn leave_office(self: &Arc<Self>) {
        self.node
            .leading
            .compare_and_swap(&Some(self.clone()), None);
    }

    fn network(&self) -> &Network {
        self.node.network()
    }

    fn state(&self) -> Arc<State> {
        self.machine.state()
    }

    /// Runs `work` in the background until it is done or the term ends.
    fn spawn<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Leader>) -> F,
    ) -> tokio::task::JoinHandle<Option<T>> {
        let (leader, work) = (self.clone(), work(self.clone()));
        self.node.runtime.spawn(async move {
            tokio::select! {
                biased;
                _ = leader.ended.wait() => None,
                result = work => Some(result),
            }
        })
    }

    async fn commit(&self, change: &Change) -> Result<()> {
        self.group.propose(self.term, encode(change)?).await?;
        let known_index = self.node.view.rest().known_index();
        self.node.take_in(self.state().news_since(known_index));
        self.changed.notify_waiters();
        Ok(())
    }

    /// Waits until `find` finds something, or for as long as `patience`.
    async fn until<T>(&self, patience: Duration, find: impl Fn() -> Option<T>) -> Option<T> {
        let finding = async {
            loop {
                let changed = self.changed.notified();
                match find() {
                    Some(found) => return found,
                    None => changed.await,
                }
            }
        };
        timeout(patience, finding).await.ok()
    }

    /// Lets another voter lead, so that this node can stop without an election.
    pub async fn hand_over(&self) {
        let others = self
            .group
            .members()
            .voters
            .into_iter()
            .filter(|store| store.node() != self.node.id() && self.node.is_live(store.node()));
        let lags = others.filter_map(|store| Some((self.group.lag(store)?, store)));
        if let Some((_, successor)) = lags.min() {
            let transfer = self.group.transfer_leader(successor);
            // If it fails, the others hold an election.
            let _ = timeout(Duration::from_millis(500), transfer).await;
        }
    }

    /// Issues timestamps, unless that needs a message or a write to the log first.
    #[inline]
    pub fn try_issue(self: &Arc<Self>, demand: Demand) -> Option<Grant> {
        match self.group.has_lease(self.term) {
            true => self.issue_below_limit(demand),
            false => None,
        }
    }

    async fn issue(self: &Arc<Self>, demand: Demand) -> Result<Grant> {
        self.confirm().await?;
        loop {
            match self.issue_below_limit(demand) {
                Some(grant) => return Ok(grant),
                None => self.raise_limit().await?,
            }
        }
    }

    /// Makes sure that no later leader had begun when the request came.
    async fn confirm(&self) -> Result<()> {
        match self.group.has_lease(self.term) {
            true => Ok(()),
            false => self.group.confirm_lease(self.term).await,
        }
    }

    #[inline]
    fn issue_below_limit(self: &Arc<Self>, demand: Demand) -> Option<Grant> {
        let attempt = self.timestamps.issue(demand);
        if attempt.limit_is_near && attempt.grant.is_some() {
            self.raise_limit_in_background();
        }
        attempt.grant
    }

    async fn raise_limit(&self) -> Result<()> {
        let limit = self.timestamps.wanted_limit();
        let change = encode(&Change::RaiseTimestampLimit(limit))?;
        self.group.propose(self.term, change).await?;
        self.timestamps.raise_limit(limit);
        Ok(())
    }

    #[cold]
    fn raise_limit_in_background(self: &Arc<Self>) {
        let limit = self.timestamps.wanted_limit();
        if !self.is_raising_limit.swap(true, Ordering::AcqRel)
            && let Ok(change) = encode(&Change::RaiseTimestampLimit(limit))
        {
            let leader = self.clone();
            // A failure reaches whoever finds the limit used up.
            self.group.propose_with(self.term, change, move |outcome| {
                if outcome.is_ok() {
                    leader.timestamps.raise_limit(limit);
                }
                leader.is_raising_limit.store(false, Ordering::Release);
            });
        }
    }
}
