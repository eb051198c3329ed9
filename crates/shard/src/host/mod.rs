//! A node's disk stores, and the life of the replicas on them.
//!
//! ```text
//! ShardHost ─► DiskStore      one --data directory, with one Raft log. It fails alone.
//!                 └► Shelf    one row store: the shared one, or an exclusive dataspace's
//!                      └► ReplicaMachine   a shard's rows and state, which exist before its group opens
//!           ─► Replica        that machine, with its Raft group and the `Shard` that serves requests
//! ```
//!
//! A replica is founded with its dataspace, split off by its parent, or created blank and filled by a snapshot. It ends
//! by the master's order or in a merge. The master decides, through [`orders`]; the host makes each order safe whenever
//! it comes, and tells the master what it has in [`Report`]s.

mod descriptor;
mod disk;
mod machine;
mod members;
mod merge;
mod offline;
pub mod orders;
mod placing;
mod record;
mod replica;
mod report;
mod serving;
mod shelf;
mod snapshot;
mod split;
mod standing;
#[cfg(test)]
pub(crate) mod tests;
mod traffic;
mod upkeep;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use albireo_columnar::{ColumnSettings, ColumnStore};
use albireo_raft::{HostCounters, LogSettings, RaftHost, RaftTransport};
use albireo_rpc::Network;
use albireo_schema::Table;
use albireo_storage::{Bounds, Disk, Keyspace, Store, StoreSettings};
use albireo_types::memory::Reservation;
use albireo_types::{CommitTs, DataspaceId, Error, MemoryBudget, Result, ShardId, StoreId};
use futures::future::{join_all, try_join_all};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinHandle;

pub use self::descriptor::Descriptor;
use self::disk::{DiskStore, Equipment};
use self::machine::{ReplicaMachine, Stage, disk_closed};
pub use self::offline::{OfflineDisk, Survivor};
pub use self::orders::{
    ChangeMembers, CreateReplicas, FindSplitKey, Halving, Merge, NewReplica, Outcome, Removal,
    RemoveReplica, ReplicaStart, Split, TransferLeader,
};
use self::replica::Replicas;
pub use self::report::{DiskHealth, DiskReport, ReplicaReport, Report, ReportScope};
use self::shelf::Shelf;
pub use self::standing::{Phase, Standing, Status};
use crate::{Shard, Timestamps, Watchlist, run_blocking};

/// The sizes are the whole node's: its stores share them.
#[derive(Clone)]
pub struct HostSettings {
    pub disks: Vec<(StoreId, PathBuf)>,
    pub disk: Arc<dyn Disk>,
    pub memory: MemoryBudget,
    pub log: LogSettings,
    pub store: StoreSettings,
    pub columns: ColumnSettings,
}

/// One row store, and its column copies.
#[derive(Clone)]
pub struct StateStore {
    pub store: StoreId,
    pub rows: Store,
    pub columns: ColumnStore,
}

/// Clones share the host. Dropping the last one without [`ShardHost::close`] is like a crash.
#[derive(Clone)]
pub struct ShardHost(Arc<Host>);

#[derive(Clone)]
pub struct WeakHost(Weak<Host>);

struct Host {
    network: Network,
    timestamps: Arc<dyn Timestamps>,
    watchlist: Watchlist,
    equipment: Arc<Equipment>,
    disks: Vec<Arc<DiskStore>>,
    replicas: Replicas,
    /// For the shelves of exclusive dataspaces that are opened later.
    definitions: Mutex<HashMap<Keyspace, Arc<Table>>>,
    /// The replicas that have changed since the last report.
    unreported: Mutex<BTreeSet<(StoreId, ShardId)>>,
    news: Notify,
    failure: watch::Sender<Option<Error>>,
    /// Every task holds a receiver, and ends when this is set or dropped.
    stopping: watch::Sender<bool>,
    _memory: Reservation,
}

impl WeakHost {
    pub fn upgrade(&self) -> Option<ShardHost> {
        self.0.upgrade().map(ShardHost)
    }
}

impl ShardHost {
    /// Opens the disks and their replicas, and starts serving. It waits for no leader, and goes on without a disk that
    /// is at fault as long as there is another.
    pub async fn open(
        settings: HostSettings,
        network: &Network,
        timestamps: Arc<dyn Timestamps>,
    ) -> Result<ShardHost> {
        let mut memory = settings.memory.reservation();
        memory.grow(settings.store.memory_bytes())?;
        let (arrivals, arriving) = mpsc::unbounded_channel();
        let transport = RaftTransport::new(network);
        let equipment = Arc::new(Equipment::new(&settings, transport, arrivals));
        let opening = settings.disks.into_iter().map(|(id, directory)| {
            let equipment = equipment.clone();
            run_blocking(move || DiskStore::open(id, directory, &equipment).map(Arc::new))
        });
        let host = ShardHost(Arc::new(Host {
            disks: try_join_all(opening).await?,
            network: network.clone(),
            timestamps,
            watchlist: Watchlist::default(),
            equipment,
            replicas: Replicas::default(),
            definitions: Mutex::default(),
            unreported: Mutex::default(),
            news: Notify::new(),
            failure: watch::Sender::new(None),
            stopping: watch::Sender::new(false),
            _memory: memory,
        }));

        // Every replica's state is on its shelf before any log is replayed, since a merge needs its neighbour's.
        for machine in host.machines() {
            host.spawn(replica::live(host.downgrade(), machine));
        }
        host.spawn(replica::receive_arrivals(host.downgrade(), arriving));
        host.await_replay().await;
        if let Some(error) = host.total_failure() {
            return Err(error);
        }
        upkeep::start(&host);
        serving::serve(&host);
        crate::client::serve(&host);
        Ok(host)
    }

    /// Waits until every group is open, those of the children that replayed splits bring too.
    async fn await_replay(&self) {
        loop {
            let mut opening = self.machines();
            opening.retain(|machine| *machine.stage.borrow() == Stage::Opening);
            if opening.is_empty() {
                return;
            }
            join_all(opening.iter().map(|machine| machine.reach(Stage::Running))).await;
        }
    }

    pub fn downgrade(&self) -> WeakHost {
        WeakHost(Arc::downgrade(&self.0))
    }

    pub fn network(&self) -> &Network {
        &self.0.network
    }

    pub fn watchlist(&self) -> &Watchlist {
        &self.0.watchlist
    }

    /// The log of a disk store, unless that has failed.
    pub fn raft(&self, store: StoreId) -> Option<RaftHost> {
        self.disk(store)?.raft()
    }

    /// The disk stores that work.
    pub fn stores(&self) -> Vec<StoreId> {
        let working = self.0.disks.iter().filter(|disk| disk.failure().is_none());
        working.map(|disk| disk.id).collect()
    }

    /// This node's replica of a shard, if it has one with data.
    #[inline]
    pub fn get(&self, id: ShardId) -> Option<Arc<Shard>> {
        self.0.replicas.with_best(id, |best| best.shard.clone())
    }

    pub fn shards(&self) -> Vec<Arc<Shard>> {
        let all = self.0.replicas.all();
        let ids: BTreeSet<_> = all.iter().map(|replica| replica.id()).collect();
        ids.into_iter().filter_map(|id| self.get(id)).collect()
    }

    /// The local replicas that have keys within `bounds`, by their first key.
    pub fn overlapping(&self, bounds: &Bounds) -> Vec<Arc<Shard>> {
        let descriptors = self.descriptors(bounds);
        (descriptors.iter().filter_map(|found| self.get(found.id))).collect()
    }

    /// The newest descriptor known here of each shard that has keys within `bounds`, by their first key.
    pub fn descriptors(&self, bounds: &Bounds) -> Vec<Descriptor> {
        let mut found = Vec::new();
        for shelf in self.shelves_for(Some(bounds.dataspace)) {
            let machines = shelf.roster().overlapping(bounds);
            found.extend(machines.iter().map(|machine| machine.descriptor()));
        }
        found.sort_by(|one, other| {
            (one.bounds.range.start.cmp(&other.bounds.range.start))
                .then(other.epoch.cmp(&one.epoch))
        });
        found.dedup_by_key(|descriptor| descriptor.id);
        found
    }

    /// The stores that may hold `dataspace`, or all of them.
    pub fn state_stores(&self, dataspace: Option<DataspaceId>) -> Vec<StateStore> {
        let open = |shelf: Arc<Shelf>| StateStore {
            store: shelf.store(),
            rows: shelf.rows.clone(),
            columns: shelf.columns.clone(),
        };
        self.shelves_for(dataspace).map(open).collect()
    }

    /// Gives a table's committed descriptor to the column copies, present and future.
    pub fn define_columns(&self, space: Keyspace, table: Arc<Table>) {
        if space.dataspace != DataspaceId::DEFAULT {
            self.0.definitions.lock().insert(space, table.clone());
        }
        for shelf in self.shelves_for(Some(space.dataspace)) {
            shelf.columns.define(space, table.clone());
        }
    }

    pub fn advance_horizon(&self, horizon: CommitTs) {
        for shelf in self.shelves() {
            shelf.rows.advance_horizon(horizon);
        }
    }

    /// Waits until no disk is left.
    pub async fn failure(&self) -> Error {
        let mut failure = self.0.failure.subscribe();
        let found = failure.wait_for(Option::is_some).await;
        (found.ok().and_then(|error| error.clone())).unwrap_or_else(disk_closed)
    }

    pub fn counters(&self) -> HostCounters {
        let mut sum = HostCounters::default();
        for raft in self.0.disks.iter().filter_map(|disk| disk.raft()) {
            let counters = raft.counters();
            sum.fsyncs += counters.fsyncs;
            sum.elections += counters.elections;
            sum.snapshots_sent += counters.snapshots_sent;
            sum.snapshots_installed += counters.snapshots_installed;
        }
        sum
    }

    /// Hands leadership over, stops every Raft group on the node's disks, and flushes.
    pub async fn close(&self) -> Result<()> {
        self.hand_over_leadership().await;
        self.stop_tasks().await;
        let closed = join_all(self.0.disks.iter().map(|disk| disk.close())).await;
        self.0.replicas.close_all();
        closed.into_iter().collect()
    }

    /// Stops at once and flushes nothing, as a crash would.
    pub async fn abandon(&self) {
        self.stop_tasks().await;
        for disk in &self.0.disks {
            if let Some(raft) = disk.raft() {
                raft.fail(disk_closed());
            }
            disk.abandon();
        }
        self.0.replicas.close_all();
    }

    async fn stop_tasks(&self) {
        self.0.stopping.send_replace(true);
        self.0.stopping.closed().await;
    }

    /// Runs `task` until it ends or the host stops. No disk's own runtime would do, because the disk may fail.
    fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let mut stopping = self.0.stopping.subscribe();
        self.0.network.runtime().spawn(async move {
            tokio::select! {
                biased;
                _ = stopping.wait_for(|is_stopping| *is_stopping) => None,
                output = task => Some(output),
            }
        })
    }

    fn disk(&self, store: StoreId) -> Option<&Arc<DiskStore>> {
        self.0.disks.iter().find(|disk| disk.id == store)
    }

    fn shelves(&self) -> Vec<Arc<Shelf>> {
        (self.0.disks.iter().flat_map(|disk| disk.shelves())).collect()
    }

    fn machines(&self) -> Vec<Arc<ReplicaMachine>> {
        let shelves = self.shelves();
        shelves.iter().flat_map(|shelf| shelf.machines()).collect()
    }

    fn shelves_for(&self, dataspace: Option<DataspaceId>) -> impl Iterator<Item = Arc<Shelf>> {
        let shelves = self.shelves().into_iter();
        shelves.filter(move |shelf| dataspace.is_none_or(|id| shelf.may_hold(id)))
    }

    /// Takes a disk out of use, with all its replicas. The node goes on while it has another.
    fn fail_disk(&self, store: StoreId, error: Error) {
        let Some(disk) = self.disk(store).filter(|_| !*self.0.stopping.borrow()) else {
            return;
        };
        for shelf in disk.fail(error) {
            self.spawn(shelf.close());
        }
        self.0.failure.send_replace(self.total_failure());
        self.0.news.notify_one();
    }

    fn total_failure(&self) -> Option<Error> {
        let failures: Option<Vec<_>> = self.0.disks.iter().map(|disk| disk.failure()).collect();
        failures.map(|all| all.into_iter().next().unwrap_or_else(disk_closed))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.replicas.close_all();
    }
}
