//! The replicas of the master's group on this node: at most one, except during a move between disks.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_raft::{Group, GroupId, RaftHost, Start};
use albireo_shard::host::ShardHost;
use albireo_shard::run_blocking;
use albireo_types::{Error, Result, SqlState, StoreId};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::{Checkpoint, MasterMachine};
use crate::leader;
use crate::node::Node;
use crate::record_file::{RecordFile, is_unknown_format};

#[derive(Clone)]
pub(crate) struct Replica {
    pub group: Group,
    pub machine: MasterMachine,
}

pub(crate) struct Replicas {
    node: Arc<Node>,
    host: ShardHost,
    /// With each, the task that takes up the lead whenever it has it.
    open: Mutex<BTreeMap<StoreId, (Replica, JoinSet<()>)>>,
    changing: tokio::sync::Mutex<()>,
}

impl Replicas {
    /// Opens those that the disks hold. A disk whose replica cannot be opened is taken out.
    pub async fn open(node: Arc<Node>, host: ShardHost) -> Result<Replicas> {
        let replicas = Replicas {
            node,
            host,
            open: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
        };
        for store in replicas.host.stores() {
            let raft = replicas.raft(store)?;
            match replicas.reopen(&raft).await {
                Err(error) if is_unknown_format(&error) || replicas.host.stores() == [store] => {
                    return Err(error);
                }
                Err(error) => raft.fail(error),
                Ok(()) => {}
            }
        }
        Ok(replicas)
    }

    async fn reopen(&self, raft: &RaftHost) -> Result<()> {
        let file = self.file(raft.store())?;
        if raft.was_removed(GroupId::MASTER) {
            return file.remove();
        }
        let checkpoint = file.read()?;
        let start = match &checkpoint {
            Some(checkpoint) if checkpoint.is_founding => Start::Founding {
                voters: vec![raft.store()],
                learners: Vec::new(),
                first_leader: raft.store(),
            },
            None if !raft.logged_groups().contains(&GroupId::MASTER) => return Ok(()),
            _ => Start::Existing,
        };
        let state = checkpoint.map(|checkpoint| checkpoint.state);
        let machine = MasterMachine::new(file, state.unwrap_or_default());
        self.start(raft, start, machine).await
    }

    async fn start(&self, raft: &RaftHost, start: Start, machine: MasterMachine) -> Result<()> {
        let opening = raft.open_group(GroupId::MASTER, start, Arc::new(machine.clone()));
        let group = opening.await?;
        let replica = Replica { group, machine };
        let mut task = JoinSet::new();
        let following = leader::follow_leadership(self.node.clone(), replica.clone());
        task.spawn_on(following, &self.node.runtime);
        self.open.lock().insert(raft.store(), (replica, task));
        Ok(())
    }

    /// Sets up a replica that waits for a snapshot, unless the store has one.
    pub async fn add(&self, store: StoreId) -> Result<()> {
        let _changing = self.changing.lock().await;
        let raft = self.raft(store)?;
        if self.open.lock().contains_key(&store) {
            return Ok(());
        }
        let machine = MasterMachine::new(self.file(store)?, Default::default());
        self.start(&raft, Start::Blank, machine).await
    }

    /// Deletes a replica, unless it knows of members that were set after `members_index`.
    pub async fn remove(&self, store: StoreId, members_index: u64) -> Result<()> {
        let _changing = self.changing.lock().await;
        let raft = self.raft(store)?;
        let members = raft.logged_members(GroupId::MASTER);
        if members.is_some_and(|members| members.index > members_index)
            || self.open.lock().remove(&store).is_none()
        {
            return Ok(());
        }
        raft.remove_group(GroupId::MASTER).await?;
        let file = self.file(store)?;
        run_blocking(move || file.remove()).await
    }

    /// Those on disks that work.
    pub fn all(&self) -> Vec<Replica> {
        let mut open = self.open.lock();
        open.retain(|store, _| self.host.raft(*store).is_some());
        open.values().map(|(replica, _)| replica.clone()).collect()
    }

    pub fn close(&self) {
        self.open.lock().clear();
    }

    fn raft(&self, store: StoreId) -> Result<RaftHost> {
        self.host.raft(store).ok_or_else(|| no_such_store(store))
    }

    fn file(&self, store: StoreId) -> Result<RecordFile<Checkpoint>> {
        let mut stores = self.node.identity.stores.iter();
        let found = stores.find(|(other, _)| *other == store);
        let (_, directory) = found.ok_or_else(|| no_such_store(store))?;
        Ok(RecordFile::new(&self.node.settings.disk, directory))
    }
}

fn no_such_store(store: StoreId) -> Error {
    let (serial, node) = (store.serial(), store.node());
    let message = format!("disk {serial} of node {node} is not in use");
    Error::new(SqlState::IO_ERROR, message)
}
