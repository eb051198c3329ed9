//! A running replica. One task lives its whole life, so that opening its group and removing it never race.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use albireo_raft::{Group, Start};
use albireo_storage::failpoint;
use albireo_types::{Result, ShardId, StoreId};
use arc_swap::ArcSwap;
use hashbrown::HashMap;
use smallvec::SmallVec;
use tokio::sync::mpsc;

use super::machine::{ReplicaMachine, Stage, disk_closed};
use super::record::{Contents, Merging};
use super::{Phase, ShardHost, WeakHost};
use crate::Shard;

/// How soon a leader tries again to finish what an earlier one left half done.
const REPAIR_INTERVAL: Duration = Duration::from_millis(100);

/// Adding a replica copies one stripe of the index.
const STRIPES: usize = 64;

pub(super) struct Replica {
    pub machine: Arc<ReplicaMachine>,
    pub group: Group,
    pub shard: Arc<Shard>,
    /// Held by the leader for the whole of an order, so that a shard undergoes one change at a time.
    pub order: Arc<tokio::sync::Mutex<()>>,
    pub is_changing_members: AtomicBool,
    pub bytes: AtomicU64,
    /// The applied index at which `bytes` was measured.
    pub measured_index: AtomicU64,
    pub reported_bytes: AtomicU64,
    pub reported_load: AtomicU64,
}

impl Replica {
    pub fn id(&self) -> ShardId {
        self.machine.id()
    }

    pub fn store(&self) -> StoreId {
        self.machine.standing.store()
    }

    /// Raft takes over a snapshot's members a little after the machine has taken over its descriptor.
    pub fn is_installing(&self) -> bool {
        self.group.applied_index() < self.machine.snapshot_index.load(Ordering::SeqCst)
    }

    /// Whether this replica leads a shard that is part way through taking over its neighbour.
    fn is_unsettled(&self) -> bool {
        let merging = self.machine.standing.load().merging;
        let is_left = matches!(
            merging,
            Some(Merging::Absorbing(_) | Merging::Cancelling(_))
        );
        is_left && self.group.current_leadership().is_serving
    }
}

/// A node has two replicas of a shard while that moves between its disks.
type Stripe = HashMap<ShardId, SmallVec<[Arc<Replica>; 1]>>;

/// The running replicas of a node. Looking one up takes no lock.
pub(super) struct Replicas([ArcSwap<Stripe>; STRIPES]);

impl Default for Replicas {
    fn default() -> Replicas {
        Replicas(std::array::from_fn(|_| ArcSwap::default()))
    }
}

impl Replicas {
    fn stripe(&self, id: ShardId) -> &ArcSwap<Stripe> {
        &self.0[id.0 as usize % STRIPES]
    }

    /// Visits the replica with data that leads, or else the one that has applied the most.
    #[inline]
    pub fn with_best<T>(&self, id: ShardId, visit: impl FnOnce(&Arc<Replica>) -> T) -> Option<T> {
        let stripe = self.stripe(id).load();
        let has_data = |replica: &&Arc<Replica>| replica.machine.standing.load().has_data();
        let best = match stripe.get(&id)?.as_slice() {
            [only] => Some(only).filter(has_data),
            several => several.iter().filter(has_data).max_by_key(|replica| {
                let leadership = replica.group.current_leadership();
                let applied = replica.group.applied_index();
                (leadership.term, leadership.is_serving, applied)
            }),
        };
        best.map(visit)
    }

    pub fn best(&self, id: ShardId) -> Option<Arc<Replica>> {
        self.with_best(id, Arc::clone)
    }

    pub fn on(&self, store: StoreId, id: ShardId) -> Option<Arc<Replica>> {
        let stripe = self.stripe(id).load();
        let mut replicas = stripe.get(&id)?.iter();
        replicas.find(|replica| replica.store() == store).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Replica>> {
        let mut all = Vec::new();
        for stripe in &self.0 {
            all.extend(stripe.load().values().flatten().cloned());
        }
        all
    }

    fn insert(&self, replica: &Arc<Replica>) {
        self.stripe(replica.id()).rcu(|stripe| {
            let mut stripe = Stripe::clone(stripe);
            stripe
                .entry(replica.id())
                .or_default()
                .push(replica.clone());
            stripe
        });
    }

    fn close(&self, replica: &Arc<Replica>) {
        self.stripe(replica.id()).rcu(|stripe| {
            let mut stripe = Stripe::clone(stripe);
            stripe.retain(|_, replicas| {
                replicas.retain(|other| !Arc::ptr_eq(other, replica));
                !replicas.is_empty()
            });
            stripe
        });
        replica.shard.close();
    }

    pub fn close_all(&self) {
        for stripe in &self.0 {
            let closed = stripe.swap(Arc::default());
            (closed.values().flatten()).for_each(|replica| replica.shard.close());
        }
    }
}

pub(super) async fn receive_arrivals(
    host: WeakHost,
    mut arriving: mpsc::UnboundedReceiver<Arc<ReplicaMachine>>,
) {
    while let Some(machine) = arriving.recv().await
        && let Some(strong) = host.upgrade()
    {
        strong.spawn(live(host.clone(), machine));
    }
}

pub(super) async fn live(host: WeakHost, machine: Arc<ReplicaMachine>) {
    let life = async {
        if let Some(replica) = open(&host, &machine).await? {
            follow(&host, &replica).await;
            let host = host.upgrade().ok_or_else(disk_closed)?;
            host.0.replicas.close(&replica);
            host.note_change(&replica);
        }
        bury(&machine).await
    };
    if let Err(error) = life.await
        && let Some(host) = host.upgrade()
    {
        host.fail_disk(machine.standing.store(), error);
    }
    machine.advance(Stage::Ended);
}

async fn open(host: &WeakHost, machine: &Arc<ReplicaMachine>) -> Result<Option<Arc<Replica>>> {
    let contents = machine.record.lock().contents.clone();
    let start = match contents {
        Contents::Gone => return Ok(None),
        Contents::Blank => Start::Blank,
        Contents::Copied => Start::Existing,
        Contents::Founded {
            voters,
            learners,
            first_leader,
        } => Start::Founding {
            voters,
            learners,
            first_leader,
        },
    };
    let raft = machine.shelf()?.raft.clone();
    let group = (raft.open_group(machine.group_id(), start, machine.clone())).await?;
    failpoint::pass("create.after_group");
    let host = host.upgrade().ok_or_else(disk_closed)?;
    let replica = Arc::new(Replica {
        shard: Shard::open(
            machine.standing.clone(),
            machine.transactions.clone(),
            group.clone(),
            raft.runtime(),
            host.0.timestamps.clone(),
            host.watchlist(),
        ),
        machine: machine.clone(),
        group,
        order: Arc::default(),
        is_changing_members: AtomicBool::new(false),
        bytes: AtomicU64::new(0),
        measured_index: AtomicU64::new(0),
        reported_bytes: AtomicU64::new(0),
        reported_load: AtomicU64::new(0),
    });
    host.0.replicas.insert(&replica);
    Ok(Some(replica))
}

/// Has the replica's changes reported, and unfinished ones repaired, until it is gone.
async fn follow(host: &WeakHost, replica: &Arc<Replica>) {
    let mut leadership = replica.group.leadership();
    let mut members = replica.group.watch_members();
    let mut measured_generation = None;
    loop {
        let status = Arc::clone(&replica.machine.standing.load());
        if status.phase == Phase::Gone {
            return;
        }
        // The master must not judge a shard by the size that it had before a split or a snapshot.
        if measured_generation.replace(status.generation) != Some(status.generation) {
            replica.refresh_size().await;
        }
        let (is_unsettled, is_installing) = (replica.is_unsettled(), replica.is_installing());
        let snapshot_index = replica.machine.snapshot_index.load(Ordering::SeqCst);
        if let Some(host) = host.upgrade() {
            host.note_change(replica);
            if is_unsettled {
                host.repair(replica.clone());
            }
        }
        replica.machine.advance(Stage::Running);
        tokio::select! {
            Ok(()) = leadership.changed() => {}
            Ok(()) = members.changed() => {}
            () = replica.machine.changed.notified() => {}
            Ok(()) = replica.group.wait_applied(snapshot_index), if is_installing => {}
            () = tokio::time::sleep(REPAIR_INTERVAL), if is_unsettled => {}
        }
    }
}

/// Removes the rows and the log of a replica that is gone. A restart does the same for one that it finds.
pub(super) async fn bury(machine: &ReplicaMachine) -> Result<()> {
    let shelf = machine.shelf()?;
    failpoint::pass("remove.after_retire");
    // Until this, a crash would bring the replica back, and it would need its log.
    shelf.clean().await?;
    failpoint::pass("remove.after_sweep");
    shelf.raft.remove_group(machine.group_id()).await?;
    failpoint::pass("remove.after_log");
    let id = machine.id();
    shelf.chore(move |shelf| shelf.erase(id)).await?
}

impl ShardHost {
    /// Cancels a merge that no running order is seeing to.
    fn repair(&self, replica: Arc<Replica>) {
        let Ok(leader) = self.take_lead(replica) else {
            return;
        };
        let host = self.clone();
        self.spawn(async move {
            if let Err(outcome) = host.cancel_merge(&leader).await {
                tracing::debug!("shard {} is not repaired yet: {outcome:?}", leader.id());
            }
        });
    }
}
