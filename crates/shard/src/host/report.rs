//! What a host tells the master.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_raft::Members;
use albireo_types::{ShardId, StoreId};
use serde::{Deserialize, Serialize};

use super::disk::DiskStore;
use super::replica::Replica;
use super::{Descriptor, Phase, ShardHost};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReportScope {
    All,
    /// The replicas that changed since the last report. Sizes and loads count only if they changed by a tenth.
    Changes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Whether `replicas` lists all that the node has.
    pub is_complete: bool,
    /// Always all of them.
    pub disks: Vec<DiskReport>,
    pub replicas: Vec<ReplicaReport>,
    /// The replicas that went since the last report, those of a failed disk among them.
    pub removed: Vec<(StoreId, ShardId)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskReport {
    pub store: StoreId,
    pub health: DiskHealth,
    /// Of the file system, which others may share.
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    /// The sum over its replicas.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskHealth {
    Healthy,
    /// It still works, but takes no new replica, and should lose some.
    NearlyFull,
    /// Its replicas have stopped, for this reason, until the node restarts.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub store: StoreId,
    pub descriptor: Descriptor,
    /// It waits for a snapshot. Its descriptor is then only what it was told.
    pub is_blank: bool,
    /// As applied here. Of two reports, the one with the higher index is newer.
    pub members: Members,
    pub term: u64,
    pub leader: Option<StoreId>,
    /// This replica leads.
    pub is_leader: bool,
    /// This replica leads, and is carrying out a change of members.
    pub is_changing_members: bool,
    /// The shard is one side of an unfinished merge, and takes no other order.
    pub is_merging: bool,
    pub bytes: u64,
    /// Requests in a second, averaged over the last few.
    pub load: u64,
}

impl Replica {
    fn has_drifted(&self) -> bool {
        let differs = |now: u64, reported: &AtomicU64| {
            let reported = reported.load(Ordering::Relaxed);
            now.abs_diff(reported) > reported / 10
        };
        differs(self.bytes.load(Ordering::Relaxed), &self.reported_bytes)
            || differs(self.machine.standing.traffic.rate(), &self.reported_load)
    }

    fn report(&self) -> Option<ReplicaReport> {
        let status = self.machine.standing.load();
        let is_installing = self.is_installing();
        let leadership = self.group.current_leadership();
        let bytes = self.bytes.load(Ordering::Relaxed);
        let load = self.machine.standing.traffic.rate();
        self.reported_bytes.store(bytes, Ordering::Relaxed);
        self.reported_load.store(load, Ordering::Relaxed);
        (status.phase != Phase::Gone).then(|| ReplicaReport {
            store: self.store(),
            descriptor: status.descriptor.clone(),
            is_blank: status.phase == Phase::Blank || is_installing,
            members: self.group.members(),
            term: leadership.term,
            leader: leadership.leader,
            is_leader: leadership.is_serving,
            is_changing_members: self.is_changing_members.load(Ordering::SeqCst),
            is_merging: status.merging.is_some(),
            bytes,
            load,
        })
    }
}

impl ShardHost {
    /// Only one caller may ask for [`ReportScope::Changes`], and after losing a report it must ask for all.
    pub fn report(&self, scope: ReportScope) -> Report {
        let changed = std::mem::take(&mut *self.0.unreported.lock());
        let all = self.0.replicas.all();
        let mut report = Report {
            is_complete: scope == ReportScope::All,
            disks: (self.0.disks.iter().map(|disk| report_disk(disk, &all))).collect(),
            ..Report::default()
        };
        if report.is_complete {
            report.replicas = all.iter().filter_map(|replica| replica.report()).collect();
        }
        for (store, id) in changed {
            match self.0.replicas.on(store, id).and_then(|it| it.report()) {
                Some(replica) if !report.is_complete => report.replicas.push(replica),
                Some(_) => {}
                None => report.removed.push((store, id)),
            }
        }
        report
    }

    /// Waits until there is more to report than sizes and loads.
    pub async fn changed(&self) {
        self.0.news.notified().await;
    }

    pub(super) fn note_change(&self, replica: &Replica) {
        (self.0.unreported.lock()).insert((replica.store(), replica.id()));
        self.0.news.notify_one();
    }

    pub(super) fn note_drift(&self, replica: &Replica) {
        if replica.has_drifted() {
            (self.0.unreported.lock()).insert((replica.store(), replica.id()));
        }
    }
}

fn report_disk(disk: &DiskStore, replicas: &[Arc<Replica>]) -> DiskReport {
    let (capacity_bytes, free_bytes) = disk.space();
    let own = replicas.iter().filter(|it| it.store() == disk.id);
    DiskReport {
        store: disk.id,
        health: disk.health(),
        capacity_bytes,
        free_bytes,
        bytes: own.map(|it| it.bytes.load(Ordering::Relaxed)).sum(),
    }
}
