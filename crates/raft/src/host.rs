//! The groups of one disk store, with their shared log and the thread that runs them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use albireo_storage::Disk;
use albireo_types::{Error, NodeId, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use crate::group::{Group, GroupId};
use crate::log::{LogSettings, SharedLog};
use crate::machine::{StateMachine, run_blocking};

#[derive(Clone)]
pub struct RaftHost(Arc<Host>);

struct Host {
    runtime: Handle,
    log: Arc<SharedLog>,
    groups: Arc<Mutex<BTreeMap<GroupId, Group>>>,
    failure: watch::Sender<Option<Error>>,
    /// Dropping it ends the runtime's thread.
    _keep_running: oneshot::Sender<()>,
}

impl RaftHost {
    /// Opens or creates the log in `directory`, and blocks while it is checked.
    pub fn open(disk: Arc<dyn Disk>, directory: &Path, settings: LogSettings) -> Result<RaftHost> {
        let (keep_running, host_dropped) = oneshot::channel::<()>();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .thread_name("raft-blocking")
            .build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .name("raft".into())
            .spawn(move || runtime.block_on(host_dropped))?;

        let log = SharedLog::open(disk, directory, settings, &handle)?;
        let groups = Arc::new(Mutex::new(BTreeMap::new()));
        handle.spawn(checkpoint_as_log_grows(log.clone(), groups.clone()));
        Ok(RaftHost(Arc::new(Host {
            runtime: handle,
            log,
            groups,
            failure: watch::Sender::new(None),
            _keep_running: keep_running,
        })))
    }

    /// The single-threaded runtime of all groups. Tasks on it wake each other without a system call.
    pub fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    /// Opens this node's replica of a group, founding the group if the log does not know it.
    /// Returns once the replica leads and `machine` has been given every committed command.
    pub async fn open_group(
        &self,
        id: GroupId,
        node: NodeId,
        machine: Arc<dyn StateMachine>,
    ) -> Result<Group> {
        let log = self.0.log.claim(id)?;
        let group = self.run(Group::open(log, node, machine)).await?;
        self.0.groups.lock().insert(id, group.clone());

        let (watched, failure) = (group.clone(), self.0.failure.clone());
        self.0.runtime.spawn(async move {
            if let Some(error) = watched.stopped().await {
                failure.send_modify(|first| _ = first.get_or_insert(error));
            }
        });
        Ok(group)
    }

    /// Waits until a group stops because the log or its state machine failed. What reached the disk
    /// is then unknown, so the only safe way on is a restart.
    pub async fn failure(&self) -> Error {
        let mut failure = self.0.failure.subscribe();
        loop {
            if let Some(error) = failure.borrow_and_update().clone() {
                return error;
            }
            // The sender lives as long as `self`.
            let _ = failure.changed().await;
        }
    }

    /// Stops all groups, makes their state machines durable and closes the log.
    pub async fn shutdown(&self) -> Result<()> {
        let groups = std::mem::take(&mut *self.0.groups.lock());
        let log = self.0.log.clone();
        self.run(async move {
            let mut result = Ok(());
            for group in groups.values() {
                result = result.and(group.close().await);
            }
            result.and(run_blocking(move || Ok(log.close()?)).await)
        })
        .await
    }

    async fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let joined = self.0.runtime.spawn(task).await;
        joined.map_err(|error| Error::internal(error.to_string()))?
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // A failure has already been reported to everyone who waited for a write.
        let _ = self.log.close();
    }
}

async fn checkpoint_as_log_grows(
    log: Arc<SharedLog>,
    groups: Arc<Mutex<BTreeMap<GroupId, Group>>>,
) {
    loop {
        log.checkpoint_due().await;
        let open: Vec<Group> = groups.lock().values().cloned().collect();
        for group in open {
            group.request_checkpoint().await;
        }
    }
}
