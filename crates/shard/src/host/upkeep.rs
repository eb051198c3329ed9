//! What a host does by itself: watching its disks, measuring its replicas, and clearing up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use albireo_raft::GroupId;
use albireo_types::{Error, Result, ShardId, SqlState, StoreId};

use super::disk::DiskStore;
use super::replica::Replica;
use super::{ShardHost, WeakHost};
use crate::run_blocking;

const TICK: Duration = Duration::from_secs(1);

/// Compaction changes the size even of a replica that applies nothing, so each is measured this often.
const TICKS_FOR_EACH_MEASURE: u64 = 60;

/// How long the master has to give a log without a replica a blank one.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(600);

impl Replica {
    pub async fn refresh_size(self: &Arc<Self>) {
        // A replica whose disk has stopped has no size to report.
        if let Ok(shelf) = self.machine.shelf() {
            let replica = self.clone();
            let _ = shelf.chore(move |_| replica.measure()).await;
        }
    }

    /// Blocks.
    fn measure(&self) {
        let applied = self.group.applied_index();
        self.measured_index.store(applied, Ordering::Relaxed);
        let status = Arc::clone(&self.machine.standing.load());
        let bytes = match status.has_data() {
            true => self.machine.rows.bytes_in(&status.descriptor.bounds),
            false => 0,
        };
        if self.machine.standing.check_generation(status.generation) {
            self.bytes.store(bytes, Ordering::Relaxed);
        }
    }
}

impl ShardHost {
    /// Blocks.
    fn inspect(&self, tick: u64, elapsed: Duration) {
        let replicas = self.0.replicas.all();
        for replica in &replicas {
            replica.machine.standing.traffic.tick(elapsed);
            let is_due = (tick.wrapping_add(replica.id().0)).is_multiple_of(TICKS_FOR_EACH_MEASURE);
            let measured = replica.measured_index.load(Ordering::Relaxed);
            if is_due || measured != replica.group.applied_index() {
                replica.measure();
            }
            self.note_drift(replica);
        }
        for disk in &self.0.disks {
            disk.measure_space();
            let fault = (disk.shelves().iter()).find_map(|shelf| shelf.rows.check_health().err());
            if let Some(error) = fault.filter(|error| is_reason_to_fail(error, disk.id, &replicas))
            {
                self.fail_disk(disk.id, error);
            }
        }
    }

    /// Sweeps the rows that a split has dropped, and deletes the directories that have no replica.
    fn tidy(&self, disk: &Arc<DiskStore>) {
        for shelf in disk.shelves() {
            if let Some(dataspace) = shelf.exclusive.filter(|_| shelf.is_empty()) {
                let (disk, files) = (disk.clone(), self.0.equipment.disk.clone());
                let discard = async move { disk.discard_if_empty(dataspace, files).await };
                self.spawn_for_disk(shelf.store(), discard);
            } else if shelf.needs_sweep.swap(false, Ordering::SeqCst) {
                self.spawn_for_disk(shelf.store(), async move { shelf.clean().await });
            }
        }
    }

    /// Runs `task`, and takes the disk out if it fails.
    fn spawn_for_disk(
        &self,
        store: StoreId,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let host = self.downgrade();
        self.spawn(async move {
            if let (Err(error), Some(host)) = (task.await, host.upgrade()) {
                host.fail_disk(store, error);
            }
        });
    }
}

/// One damaged block is no reason to stop the only copy of a shard: the reads that meet it fail, and the rest go on.
fn is_reason_to_fail(error: &Error, store: StoreId, replicas: &[Arc<Replica>]) -> bool {
    let is_only_copy = |replica: &Arc<Replica>| replica.group.members().voters == [store];
    error.state != SqlState::DATA_CORRUPTED || !replicas.iter().any(is_only_copy)
}

pub(super) fn start(host: &ShardHost) {
    for disk in &host.0.disks {
        let Some(raft) = disk.raft() else {
            continue;
        };
        host.spawn(remove_orphans(host.downgrade(), disk.id));
        host.spawn_for_disk(disk.id, async move { Err(raft.failure().await) });
    }
    host.spawn(tick(host.downgrade()));
}

async fn tick(host: WeakHost) -> Result<()> {
    let mut last = Instant::now();
    for tick in 0.. {
        tokio::time::sleep(TICK).await;
        let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed();
        let Some(host) = host.upgrade() else {
            break;
        };
        host.0.disks.iter().for_each(|disk| host.tidy(disk));
        run_blocking(move || {
            host.inspect(tick, elapsed);
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// A crash can leave the log of a split's child without its state. The parent's replay then brings that back, unless
/// the parent catches up by a snapshot and the child has moved away. Such a log would never be truncated.
///
/// It may hold commits that count towards a quorum, so it stays while any replica is still replaying.
async fn remove_orphans(host: WeakHost, store: StoreId) -> Option<()> {
    let raft = host.upgrade()?.raft(store)?;
    let last_index = |id: GroupId| Some((ShardId(id.0), raft.logged_position(id)?.index));
    let groups = raft.logged_groups().into_iter();
    let mut logged: BTreeMap<_, _> = (groups.filter(|&id| id != GroupId::MASTER))
        .filter_map(last_index)
        .collect();
    loop {
        tokio::time::sleep(ORPHAN_PATIENCE).await;
        let host = host.upgrade()?;
        let disk = host.disk(store)?;
        let _no_creation = disk.furnishing.lock().await;
        logged.retain(|&id, index| match host.0.replicas.on(store, id) {
            Some(replica) => replica.group.applied_index() < *index,
            None => !raft.was_removed(GroupId(id.0)),
        });
        let shelves = disk.shelves();
        let has_state = |&id: &ShardId| shelves.iter().any(|it| it.roster().get(id).is_some());
        if !logged.keys().any(has_state) {
            for id in logged.keys() {
                raft.remove_group(GroupId(id.0)).await.ok()?;
            }
            return Some(());
        }
    }
}
