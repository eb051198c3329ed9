//! One store's replica of one group: an openraft instance, and what we add to it.
//!
//! Locks are taken in this order: the leadership, the role, the proposals, the log's index or a peer.

mod applier;
mod changes;
mod election;
mod lease;
mod proposals;
mod role;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use albireo_types::{Error, Result, SqlState, StoreId};
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, watch};

pub(crate) use self::applier::{Applier, SnapshotData};
pub(crate) use self::changes::Change;
use self::lease::Lease;
use self::proposals::Proposals;
pub(crate) use self::proposals::Reply;
use self::role::Role;
use crate::config::{Raft, Vote, openraft_config};
use crate::host::Host;
use crate::log::{GroupLog, LogStorage, Observer};
use crate::members::membership;
use crate::transport::Clients;
use crate::{FOUNDING_INDEX, GroupId, Leadership, Members, Start, StateMachine};

pub(crate) struct Replica {
    pub id: GroupId,
    pub store: StoreId,
    pub host: Arc<Host>,
    pub log: GroupLog,
    pub leadership: watch::Sender<Leadership>,
    /// As applied.
    pub members: watch::Sender<Members>,
    /// Tells of a new vote, member or pledge, of a purge that is due, and of the end.
    pub changed: Notify,
    /// Held while a snapshot comes in.
    pub receiving: tokio::sync::Mutex<()>,
    this: Weak<Replica>,
    raft: OnceLock<Raft>,
    /// Let go at the end, since a machine may hold its group.
    machine: Mutex<Option<Arc<dyn StateMachine>>>,
    role: Mutex<Role>,
    lease: Lease,
    proposals: Mutex<Proposals>,
    /// Held during a change of members or leader.
    changing: tokio::sync::Mutex<()>,
    applied: AtomicU64,
    /// Tells that entries were applied or acknowledged, and of the end.
    progressed: Notify,
    /// The log is to be purged through this index.
    purge_target: AtomicU64,
    is_stopped: AtomicBool,
    applier_ended: SetOnce<()>,
}

impl Replica {
    /// Runs on the host's runtime.
    pub async fn open(
        host: Arc<Host>,
        id: GroupId,
        start: Start,
        machine: Arc<dyn StateMachine>,
        durable_index: u64,
    ) -> Result<Arc<Replica>> {
        let log = host.log.group(id);

        create_if_new(&log, &start, durable_index).await?;
        log.reconcile(durable_index, start == Start::Blank).await?;

        let replica = Arc::new_cyclic(|this| Replica {
            id,
            store: host.store,
            role: Mutex::new(Role::new(&host, &log)),
            host,
            log: log.clone(),
            leadership: watch::Sender::default(),
            members: watch::Sender::default(),
            changed: Notify::new(),
            receiving: tokio::sync::Mutex::default(),
            this: this.clone(),
            raft: OnceLock::new(),
            machine: Mutex::new(Some(machine.clone())),
            lease: Lease::default(),
            proposals: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
            applied: AtomicU64::new(0),
            progressed: Notify::new(),
            purge_target: AtomicU64::new(0),
            is_stopped: AtomicBool::new(false),
            applier_ended: SetOnce::new(),
        });
        let applier = Applier::recover(replica.clone(), machine, durable_index).await?;
        let storage = LogStorage {
            log,
            observer: replica.clone(),
        };
        let (config, clients) = (Arc::new(openraft_config()), Clients(replica.clone()));
        let raft = Raft::new(replica.store.0, config, clients, storage, applier).await;
        let raft = raft.map_err(|error| {
            Error::new(SqlState::IO_ERROR, format!("could not start {id}: {error}"))
        })?;
        replica.raft.get_or_init(|| raft);
        replica.publish();
        Ok(replica)
    }

    pub fn raft(&self) -> &Raft {
        self.raft
            .get()
            .expect("a replica is handed out only once it is open")
    }

    pub fn machine(&self) -> Option<Arc<dyn StateMachine>> {
        self.machine.lock().clone()
    }

    /// Starts a task of this replica on the host's runtime.
    fn spawn<F: Future<Output = ()> + Send + 'static>(&self, task: impl FnOnce(Arc<Replica>) -> F) {
        if let Some(this) = self.this.upgrade() {
            self.host.runtime.spawn(task(this));
        }
    }

    pub fn applied_index(&self) -> u64 {
        self.applied.load(Ordering::Acquire)
    }

    pub async fn wait_applied(&self, index: u64) -> Result<()> {
        until(&self.progressed, || {
            self.applied_index() >= index || self.is_stopped()
        })
        .await;
        if self.applied_index() >= index {
            Ok(())
        } else {
            Err(self.stopped_error())
        }
    }

    /// Starts a purge. openraft holds it back while it reads those entries for a follower.
    pub async fn purge_through(&self, index: u64) {
        if index > self.log.purged_index() {
            self.purge_target.fetch_max(index, Ordering::Relaxed);
            // A core that has ended is reported by `report_end`.
            let _ = self.raft().trigger().snapshot().await;
            self.changed.notify_waiters();
        }
    }

    pub fn is_purge_due(&self) -> bool {
        self.purge_target.load(Ordering::Relaxed) > self.log.purged_index()
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Acquire)
    }

    /// Stops serving at once, and the rest soon after.
    pub fn stop(&self) {
        let mut role = self.role.lock();
        if self.is_stopped.swap(true, Ordering::AcqRel) {
            return;
        }
        let abandoned = self.end_leading(&mut role);
        role.release_peers();
        drop(role);
        self.announce();
        drop(abandoned);
        let machine = self.machine.lock().take();
        drop(machine);
        self.progressed.notify_waiters();
        self.spawn(|replica| async move { replica.ended().await });
    }

    /// Waits until a stopped replica touches neither its log nor its machine any more.
    pub async fn ended(&self) {
        // It fails only to say that the core had crashed, which `report_end` has passed on.
        let _ = self.raft().shutdown().await;
        self.applier_ended.wait().await;
        drop(self.receiving.lock().await);
    }

    /// Called as openraft's core or applier goes away. Unless it was asked to, it met an error.
    pub fn report_end(&self) {
        let Some(raft) = self.raft.get().filter(|_| !self.is_stopped()) else {
            return;
        };
        let cause = raft.metrics().borrow_watched().running_state.clone().err();
        let cause = cause.map_or("it crashed".into(), |fatal| fatal.to_string());
        let error = Error::new(SqlState::IO_ERROR, format!("{} stopped: {cause}", self.id));
        let log_failure = self.host.log.signals.failure.get().cloned();
        self.host.fail(log_failure.unwrap_or(error));
    }

    pub fn stopped_error(&self) -> Error {
        self.retryable("has stopped")
    }

    fn not_leading(&self) -> Error {
        self.retryable("does not lead")
    }

    fn retryable(&self, problem: &str) -> Error {
        let message = format!(
            "the replica of {} on store {} {problem}",
            self.id, self.store
        );
        Error::new(SqlState::SERIALIZATION_FAILURE, message)
    }
}

impl Observer for Replica {
    fn vote_changed(&self, vote: Vote) {
        self.adopt_vote(vote);
    }

    fn members_changed(&self) {
        self.adopt_members();
    }
}

async fn create_if_new(log: &GroupLog, start: &Start, durable_index: u64) -> Result<()> {
    let id = log.group();
    let refusal = |state, problem| Err(Error::new(state, format!("{id} {problem}")));
    match start {
        _ if log.exists() => Ok(()),
        Start::Blank => Ok(log.create_blank().await?),
        _ if log.is_removed() => refusal(
            SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
            "was removed from this store",
        ),
        Start::Founding { voters, .. } if voters.is_empty() => {
            refusal(SqlState::INVALID_PARAMETER_VALUE, "needs a voter")
        }
        Start::Founding {
            voters,
            learners,
            first_leader,
        } if durable_index <= FOUNDING_INDEX => Ok(log
            .found(&membership(voters, learners), first_leader.0)
            .await?),
        Start::Founding { .. } | Start::Existing => {
            refusal(SqlState::DATA_CORRUPTED, "has stored data but no log")
        }
    }
}

/// Waits until `condition` holds, looking again whenever `changes` says so.
pub(crate) async fn until(changes: &Notify, mut condition: impl FnMut() -> bool) {
    loop {
        let changed = changes.notified();
        if condition() {
            return;
        }
        changed.await;
    }
}
