//! A disk store opened without its cluster, to rebuild one that has lost a majority.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use albireo_raft::{Group, LogPosition, Members, RaftHost, RaftTransport, Start};
use albireo_rpc::{Identity, Network};
use albireo_types::{CommitTs, Error, Result, ShardId, StoreId};
use futures::future::BoxFuture;
use tokio::sync::mpsc;

use super::disk::{DiskStore, Equipment};
use super::machine::{ReplicaMachine, disk_closed};
use super::record::Record;
use super::{Descriptor, HostSettings, NewReplica, ReplicaStart, ShardHost, replica};
use crate::Timestamps;

/// A replica that has data.
#[derive(Clone, Debug)]
pub struct Survivor {
    pub descriptor: Descriptor,
    pub members: Members,
    /// Of the last entry in its log.
    pub position: Option<LogPosition>,
}

/// Its methods block, so it is for a process that does nothing else.
pub struct OfflineDisk {
    disk: DiskStore,
    equipment: Equipment,
    raft: RaftHost,
    arriving: mpsc::UnboundedReceiver<Arc<ReplicaMachine>>,
    adopted: BTreeSet<ShardId>,
    network: Network,
}

struct NoTimestamps;

impl Timestamps for NoTimestamps {
    fn next(&self, _changes_catalog: bool) -> BoxFuture<'_, Result<CommitTs>> {
        Box::pin(async { Err(disk_closed()) })
    }
}

/// A network that knows no peer, and whose key no peer knows.
fn isolated_network(store: StoreId) -> Result<Network> {
    let network = Network::on_loopback(&format!("{:x}", rand::random::<u128>()))?;
    network.identify(Identity {
        cluster: rand::random(),
        node: store.node(),
    });
    Ok(network)
}

impl OfflineDisk {
    /// First applies all that the disk's log knows to be committed, so that its replicas show their latest bounds.
    /// `settings.disks` is ignored.
    pub async fn open(store: StoreId, directory: PathBuf, settings: HostSettings) -> Result<Self> {
        let settings = HostSettings {
            disks: vec![(store, directory.clone())],
            ..settings
        };
        let network = isolated_network(store)?;
        let host = ShardHost::open(settings.clone(), &network, Arc::new(NoTimestamps)).await?;
        host.close().await?;
        drop(host);
        network.stop();

        let network = isolated_network(store)?;
        let (arrivals, arriving) = mpsc::unbounded_channel();
        let equipment = Equipment::new(&settings, RaftTransport::new(&network), arrivals);
        let disk = DiskStore::open(store, directory, &equipment)?;
        let raft = disk.raft();
        Ok(OfflineDisk {
            raft: raft.ok_or_else(|| disk.failure().unwrap_or_else(disk_closed))?,
            disk,
            equipment,
            arriving,
            adopted: BTreeSet::new(),
            network,
        })
    }

    pub fn raft(&self) -> &RaftHost {
        &self.raft
    }

    pub fn replicas(&self) -> Vec<Survivor> {
        let mut machines = self.machines();
        machines.retain(|machine| machine.standing.load().has_data());
        let describe = |machine: Arc<ReplicaMachine>| Survivor {
            descriptor: machine.descriptor(),
            members: (self.raft.logged_members(machine.group_id())).unwrap_or_default(),
            position: self.raft.logged_position(machine.group_id()),
        };
        machines.into_iter().map(describe).collect()
    }

    /// Makes this replica its shard's only member, which commits the rest of its log. That may split it or merge it
    /// with its neighbour, so list the replicas again afterwards. Children are adopted with it.
    pub async fn adopt(&mut self, shard: ShardId) -> Result<()> {
        let mut next = self.machine(shard);
        while let Some(machine) = next {
            if machine.standing.load().has_data() && self.adopted.insert(machine.id()) {
                let group = self.open_alone(&machine).await?;
                let mut leadership = group.leadership();
                tokio::select! {
                    _ = leadership.wait_for(|leadership| leadership.is_serving) => {}
                    error = self.raft.failure() => return Err(error),
                }
            }
            next = self.arriving.try_recv().ok();
        }
        Ok(())
    }

    async fn open_alone(&self, machine: &Arc<ReplicaMachine>) -> Result<Group> {
        let (id, store) = (machine.group_id(), self.disk.id);
        let start = match self.raft.logged_groups().contains(&id) {
            true => (self.raft.force_voters(id, &[store]).await).map(|()| Start::Existing)?,
            false => Start::Founding {
                voters: vec![store],
                learners: Vec::new(),
                first_leader: store,
            },
        };
        self.raft.open_group(id, start, machine.clone()).await
    }

    /// Deletes a replica with its data. Adopt first, because a merge in a log needs the neighbour.
    pub async fn remove(&mut self, shard: ShardId) -> Result<()> {
        let Some(machine) = self.machine(shard) else {
            return Ok(());
        };
        machine.retire()?;
        replica::bury(&machine).await
    }

    /// Founds an empty shard, for keys of which no replica survived.
    pub async fn found(&mut self, descriptor: Descriptor) -> Result<()> {
        let (id, store) = (descriptor.id, self.disk.id);
        let start = ReplicaStart::Founding {
            voters: vec![store],
            first_leader: store,
        };
        let new = NewReplica { descriptor, start };
        let shelf = match (
            self.disk.shelf(new.exclusive_dataspace()),
            new.exclusive_dataspace(),
        ) {
            (Some(shelf), _) => shelf,
            (None, Some(dataspace)) => self.disk.open_exclusive(dataspace, &self.equipment)?,
            (None, None) => return Err(disk_closed()),
        };
        if let (_, Some(refusal)) = shelf.create(vec![new.record()])?.finish()? {
            return Err(Error::internal(refusal));
        }
        self.adopt(id).await
    }

    /// Keeps only the adopted replicas. Their unfinished merges are forgotten, since the other side may be lost.
    pub async fn close(mut self) -> Result<()> {
        for machine in self.machines() {
            if !self.adopted.contains(&machine.id()) {
                self.remove(machine.id()).await?;
                continue;
            }
            let mut record = machine.record.lock();
            let settled = Record::new(record.descriptor.clone(), record.contents.clone());
            machine.replace_record(&mut record, settled, machine.rows.batch())?;
        }
        self.release().await
    }

    /// Closes the disk, and removes nothing.
    pub async fn release(self) -> Result<()> {
        let closed = self.disk.close().await;
        self.network.stop();
        closed
    }

    fn machines(&self) -> Vec<Arc<ReplicaMachine>> {
        let shelves = self.disk.shelves();
        shelves.iter().flat_map(|shelf| shelf.machines()).collect()
    }

    fn machine(&self, shard: ShardId) -> Option<Arc<ReplicaMachine>> {
        (self.disk.shelves().iter()).find_map(|shelf| shelf.roster().get(shard))
    }
}
