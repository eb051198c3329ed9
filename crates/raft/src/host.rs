//! The replicas of one disk store, with their shared log and the thread that runs them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use albireo_storage::Disk;
use albireo_types::{Error, Result, SqlState, StoreId};
use futures::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedMutexGuard, Semaphore, SetOnce, oneshot};

use crate::log::{LogPosition, LogSettings, SharedLog};
use crate::machine::{StateMachine, run_blocking};
use crate::members::membership;
use crate::replica::Replica;
use crate::watchdog::Stopwatch;
use crate::{Group, GroupId, Members, RaftTransport, Start, checkpoint, patrol};

/// How many snapshots a host sends at once.
const OUTGOING_SNAPSHOTS: usize = 2;

/// How many more may have been sent, and wait to be installed. Small ones spend most of their time so.
const DELIVERED_SNAPSHOTS: usize = 32;

/// Clones share it. When the last is dropped, its replicas stop as in a crash.
#[derive(Clone)]
pub struct RaftHost(Arc<Owner>);

struct Owner {
    host: Arc<Host>,
    /// Dropping it ends the runtime's thread.
    _keep_running: oneshot::Sender<()>,
}

/// Counted since the host was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostCounters {
    pub fsyncs: u64,
    /// Those in which a replica of this host was the candidate. Pre-votes do not count.
    pub elections: u64,
    pub snapshots_sent: u64,
    pub snapshots_installed: u64,
}

pub(crate) struct Host {
    pub store: StoreId,
    pub runtime: Handle,
    pub transport: RaftTransport,
    pub log: SharedLog,
    /// Asks the patrol for a round.
    pub stirred: Notify,
    pub since_patrol: Stopwatch,
    /// Held while a machine applies, since the machines of one disk share their storage.
    pub applying: tokio::sync::Mutex<()>,
    pub outgoing_snapshots: Arc<Semaphore>,
    pub delivered_snapshots: Arc<Semaphore>,
    pub elections: AtomicU64,
    pub snapshots_sent: AtomicU64,
    pub snapshots_installed: AtomicU64,
    replicas: RwLock<HashMap<GroupId, Arc<Replica>>>,
    /// Held while a group is opened, closed or removed.
    turns: Mutex<HashMap<GroupId, Arc<tokio::sync::Mutex<()>>>>,
    checkpointing: tokio::sync::Mutex<()>,
    is_stopped: AtomicBool,
    failure: SetOnce<Error>,
}

impl RaftHost {
    /// Opens or creates the log in `directory`, and blocks while it is checked.
    pub fn open(
        store: StoreId,
        transport: &RaftTransport,
        disk: Arc<dyn Disk>,
        directory: &Path,
        settings: LogSettings,
    ) -> Result<RaftHost> {
        let (keep_running, host_dropped) = oneshot::channel::<()>();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .thread_name("raft-blocking")
            .build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .name("raft".into())
            .spawn(move || runtime.block_on(host_dropped))?;

        let host = Arc::new(Host {
            store,
            log: SharedLog::open(disk, directory, settings, &handle)?,
            runtime: handle,
            transport: transport.clone(),
            stirred: Notify::new(),
            since_patrol: Stopwatch::default(),
            applying: tokio::sync::Mutex::default(),
            outgoing_snapshots: Arc::new(Semaphore::new(OUTGOING_SNAPSHOTS)),
            delivered_snapshots: Arc::new(Semaphore::new(DELIVERED_SNAPSHOTS)),
            elections: AtomicU64::new(0),
            snapshots_sent: AtomicU64::new(0),
            snapshots_installed: AtomicU64::new(0),
            replicas: RwLock::default(),
            turns: Mutex::default(),
            checkpointing: tokio::sync::Mutex::default(),
            is_stopped: AtomicBool::new(false),
            failure: SetOnce::new(),
        });
        transport.register(&host);
        host.runtime.spawn(patrol::run(host.clone()));
        host.runtime.spawn(host.clone().follow_log());
        Ok(RaftHost(Arc::new(Owner {
            host,
            _keep_running: keep_running,
        })))
    }

    pub fn store(&self) -> StoreId {
        self.0.host.store
    }

    /// The single-threaded runtime of all replicas. Tasks on it wake each other without a system call.
    pub fn runtime(&self) -> &Handle {
        &self.0.host.runtime
    }

    /// The groups that have a replica here, open or not. Only an open one has its log purged.
    pub fn logged_groups(&self) -> Vec<GroupId> {
        let logs = self.0.host.log.groups().into_iter();
        logs.filter(|log| log.exists())
            .map(|log| log.group())
            .collect()
    }

    pub fn was_removed(&self, id: GroupId) -> bool {
        self.0.host.log.find(id).is_some_and(|log| log.is_removed())
    }

    /// The end of a group's log.
    pub fn logged_position(&self, id: GroupId) -> Option<LogPosition> {
        self.0.host.log.find(id)?.last()
    }

    /// The members by the end of a group's log, which may not be committed.
    pub fn logged_members(&self, id: GroupId) -> Option<Members> {
        let members = self.0.host.log.find(id)?.members();
        (!members.voters.is_empty()).then_some(members)
    }

    /// Opens this store's replica of a group. It returns once `machine` has been given the commands
    /// that are known to be committed, and waits for no leader. Concurrent calls share their fsyncs.
    pub async fn open_group(
        &self,
        id: GroupId,
        start: Start,
        machine: Arc<dyn StateMachine>,
    ) -> Result<Group> {
        let host = self.0.host.clone();
        let opened = self.0.host.run(async move {
            let _turn = host.turn_of_closed(id).await?;
            let durable_index = machine.durable_index()?;
            let replica = Replica::open(host.clone(), id, start, machine, durable_index).await?;
            host.replicas.write().insert(id, replica.clone());
            // `stop` may have missed it.
            if host.is_stopped.load(Ordering::SeqCst) {
                host.close(id).await;
                return Err(host.stopped_error());
            }
            host.stirred.notify_one();
            if replica.log.last_command_through(replica.applied_index()) > durable_index {
                // What had to be replayed is not left for the next restart to replay again.
                host.log.signals.checkpoint_due.notify_one();
            }
            Ok(Group(replica))
        });
        opened.await
    }

    /// Stops a replica and keeps its log. Nothing is applied after it returns.
    pub async fn close_group(&self, id: GroupId) -> Result<()> {
        let host = self.0.host.clone();
        let closed = self.0.host.run(async move {
            let _turn = host.turn(id).await;
            host.close(id).await;
            Ok(())
        });
        closed.await
    }

    /// Stops a replica and durably frees its log, but for its vote. It can come back only blank.
    pub async fn remove_group(&self, id: GroupId) -> Result<()> {
        let host = self.0.host.clone();
        let removed = self.0.host.run(async move {
            let _turn = host.turn(id).await;
            host.close(id).await;
            Ok(host.log.group(id).remove().await?)
        });
        removed.await
    }

    /// Removes a replica with its vote, so that the group can be founded anew. That is safe only if
    /// every other member is erased too, or shut out for good.
    pub async fn erase_group(&self, id: GroupId) -> Result<()> {
        self.remove_group(id).await?;
        let log = self.0.host.log.group(id);
        self.0.host.run(async move { Ok(log.erase().await?) }).await
    }

    /// Makes `voters` the only members of a group that is not open, without a quorum's consent.
    /// Each of them must be told the same. What only the other replicas held is lost, and what the
    /// most up-to-date of the new majority holds is committed.
    pub async fn force_voters(&self, id: GroupId, voters: &[StoreId]) -> Result<()> {
        let (host, membership) = (self.0.host.clone(), membership(voters, &[]));
        if !voters.contains(&host.store) || self.logged_position(id).is_none() {
            let message = format!("store {} is not a surviving voter of {id}", host.store);
            return Err(Error::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                message,
            ));
        }
        let forced = self.0.host.run(async move {
            let _turn = host.turn_of_closed(id).await?;
            Ok(host.log.group(id).force_members(membership).await?)
        });
        forced.await
    }

    /// Takes the disk out: stops all its replicas, so that their groups elect other leaders.
    pub fn fail(&self, error: Error) {
        self.0.host.fail(error);
    }

    pub fn failed(&self) -> Option<Error> {
        self.0.host.failure.get().cloned()
    }

    /// Waits until the log or a state machine fails. What reached the disk is then unknown, so the
    /// host stays stopped.
    pub async fn failure(&self) -> Error {
        self.0.host.failure.wait().await.clone()
    }

    pub fn counters(&self) -> HostCounters {
        let host = &self.0.host;
        HostCounters {
            fsyncs: host.log.signals.fsyncs.load(Ordering::Relaxed),
            elections: host.elections.load(Ordering::Relaxed),
            snapshots_sent: host.snapshots_sent.load(Ordering::Relaxed),
            snapshots_installed: host.snapshots_installed.load(Ordering::Relaxed),
        }
    }

    /// Stops all replicas, makes their state machines durable and closes the log.
    pub async fn shutdown(&self) -> Result<()> {
        let host = self.0.host.clone();
        let stopped = self.0.host.run(async move {
            let replicas = host.replicas();
            let plan = checkpoint::Plan::new(&host);
            host.stop();
            join_all(replicas.iter().map(|replica| replica.ended())).await;
            // One that was under way may still hold a machine.
            drop(host.checkpointing.lock().await);
            let purged = match host.failure.get() {
                Some(error) => Err(error.clone()),
                None => plan.finish_stopped().await,
            };
            purged.and(run_blocking(move || Ok(host.log.close()?)).await)
        });
        stopped.await
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.host.stop();
        // A failure has already been reported to everyone who waited for a write.
        let _ = self.host.log.close();
    }
}

impl Host {
    pub fn replica(&self, id: GroupId) -> Option<Arc<Replica>> {
        self.replicas.read().get(&id).cloned()
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.replicas.read().values().cloned().collect()
    }

    /// Runs a task on the host's runtime, to its end even if the caller stops waiting.
    pub async fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        match self.runtime.spawn(task).await {
            Ok(result) => result,
            Err(error) if error.is_cancelled() => Err(self.stopped_error()),
            Err(error) => Err(Error::internal(error)),
        }
    }

    pub fn fail(&self, error: Error) {
        if !self.is_stopped.load(Ordering::SeqCst) {
            let message = format!("store {} stops its replicas: {error}", self.store);
            if self.failure.set(error).is_ok() {
                tracing::error!("{message}");
            }
        }
        self.stop();
    }

    fn stop(&self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        // Other nodes take a replica that cannot be found for one that does not lead.
        self.replicas().iter().for_each(|replica| replica.stop());
        let stopped = std::mem::take(&mut *self.replicas.write());
        self.transport.unregister(self);
        drop(stopped);
    }

    fn stopped_error(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(|| {
            Error::new(
                SqlState::SERIALIZATION_FAILURE,
                format!("store {} has stopped", self.store),
            )
        })
    }

    async fn turn(&self, id: GroupId) -> OwnedMutexGuard<()> {
        let turn = self.turns.lock().entry(id).or_default().clone();
        turn.lock_owned().await
    }

    async fn turn_of_closed(&self, id: GroupId) -> Result<OwnedMutexGuard<()>> {
        let turn = self.turn(id).await;
        if self.is_stopped.load(Ordering::SeqCst) {
            return Err(self.stopped_error());
        }
        match self.replica(id) {
            Some(_) => Err(Error::internal(format!("{id} is already open"))),
            None => Ok(turn),
        }
    }

    async fn close(&self, id: GroupId) {
        if let Some(replica) = self.replica(id) {
            replica.stop();
            self.replicas.write().remove(&id);
            replica.ended().await;
        }
    }

    /// Takes checkpoints as the log grows, until something fails.
    async fn follow_log(self: Arc<Self>) {
        let signals = &self.log.signals;
        let checkpoints = async {
            loop {
                signals.checkpoint_due.notified().await;
                let _checkpointing = self.checkpointing.lock().await;
                if let Err(error) = checkpoint::Plan::new(&self).finish().await {
                    return error;
                }
            }
        };
        let error = tokio::select! {
            error = signals.failure.wait() => error.clone(),
            error = checkpoints => error,
        };
        self.fail(error);
    }
}
