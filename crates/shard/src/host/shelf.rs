//! One row store with its column copies, and the replicas that share it.
//!
//! Keys hold no shard id, so the replicas of a shelf must never overlap. The roster is the judge of that.
//!
//! Rows cannot be removed or imported atomically. So a [`Sweep`] record is flushed first, which says that those keys
//! belong to nobody. It stays until they are clean or whole, and whatever a crash leaves is swept at the next start.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use albireo_columnar::ColumnStore;
use albireo_raft::RaftHost;
use albireo_storage::{Bounds, Store, failpoint};
use albireo_types::{DataspaceId, Result, ShardId, StoreId};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc;

use super::disk::Equipment;
use super::machine::ReplicaMachine;
use super::record::{Contents, Merging, Record, Sweep};
use super::{Descriptor, Phase};
use crate::run_blocking;

const CLOSE_POLL: Duration = Duration::from_millis(50);

/// Takes the replicas that need their Raft group opened.
pub(super) type Arrivals = mpsc::UnboundedSender<Arc<ReplicaMachine>>;

pub(super) struct Shelf {
    pub raft: RaftHost,
    pub rows: Store,
    pub columns: ColumnStore,
    /// The dataspace that has it to itself, if one does.
    pub exclusive: Option<DataspaceId>,
    /// Some keys lost their replica while nobody was there to sweep them.
    pub needs_sweep: AtomicBool,
    roster: Mutex<Roster>,
    rearranging: Mutex<()>,
    cleanings_begun: AtomicU64,
    last_cleaning: tokio::sync::Mutex<u64>,
    chores: tokio::sync::Mutex<()>,
    arrivals: Arrivals,
}

/// Held while rows are swept or imported, or a replica is created. Applying entries never takes it.
pub(super) type Rearranging<'a> = MutexGuard<'a, ()>;

#[derive(Default)]
pub(super) struct Roster {
    by_id: BTreeMap<ShardId, Arc<ReplicaMachine>>,
    /// The replicas that have data, by their first key.
    holders: BTreeMap<(DataspaceId, Vec<u8>), Arc<ReplicaMachine>>,
    /// The bounds of the snapshots that are on their way in.
    pub claims: BTreeMap<ShardId, Bounds>,
    is_abandoned: bool,
}

fn position(bounds: &Bounds) -> (DataspaceId, Vec<u8>) {
    (bounds.dataspace, bounds.range.start.clone())
}

impl Roster {
    pub fn get(&self, id: ShardId) -> Option<Arc<ReplicaMachine>> {
        self.by_id.get(&id).cloned()
    }

    /// The replicas that have data within `bounds`, in key order.
    pub fn overlapping(&self, bounds: &Bounds) -> Vec<Arc<ReplicaMachine>> {
        let overlaps = |machine: &&Arc<ReplicaMachine>| {
            machine.standing.load().descriptor.bounds.overlaps(bounds)
        };
        let before = self.holders.range(..position(bounds)).next_back();
        let after = self.holders.range(position(bounds)..);
        (before.map(|(_, machine)| machine).filter(overlaps))
            .into_iter()
            .chain(after.map(|(_, machine)| machine).take_while(overlaps))
            .cloned()
            .collect()
    }

    /// A snapshot for another shard that is on its way into the keys of `descriptor`.
    pub fn rival_claim(&self, descriptor: &Descriptor) -> Option<ShardId> {
        self.claims
            .iter()
            .find(|(id, bounds)| **id != descriptor.id && bounds.overlaps(&descriptor.bounds))
            .map(|(id, _)| *id)
    }

    /// The replica that has yet to apply its merge with `right`, and needs its rows for that.
    pub fn absorber_of(&self, right: &ReplicaMachine) -> Option<Arc<ReplicaMachine>> {
        let Some(Merging::Frozen { left }) = right.standing.load().merging else {
            return None;
        };
        self.get(left).filter(|left| {
            let merging = left.standing.load().merging;
            matches!(merging, Some(Merging::Absorbing(it)) if it.id == right.id())
        })
    }

    fn publish(&mut self, machine: &Arc<ReplicaMachine>, record: &Record) {
        let position = position(&record.descriptor.bounds);
        if record.has_data() {
            self.holders.insert(position, machine.clone());
        } else if (self.holders.get(&position)).is_some_and(|held| Arc::ptr_eq(held, machine)) {
            self.holders.remove(&position);
        }
        machine.standing.set(record);
        machine.changed.notify_one();
    }
}

impl Shelf {
    /// Opens the stores in `directory`, with the state of their replicas but none of their groups. Blocks.
    pub fn open(
        directory: &Path,
        exclusive: Option<DataspaceId>,
        rows: Store,
        raft: RaftHost,
        equipment: &Equipment,
    ) -> Result<Arc<Shelf>> {
        let columns = ColumnStore::open(
            rows.clone(),
            equipment.disk.clone(),
            &directory.join("columns"),
            equipment.columns.clone(),
            &equipment.cache,
        )?;
        let shelf = Arc::new(Shelf {
            needs_sweep: AtomicBool::new(!Sweep::all(&rows)?.is_empty()),
            raft,
            rows,
            columns,
            exclusive,
            roster: Mutex::default(),
            rearranging: Mutex::default(),
            cleanings_begun: AtomicU64::new(0),
            last_cleaning: tokio::sync::Mutex::new(0),
            chores: tokio::sync::Mutex::default(),
            arrivals: equipment.arrivals.clone(),
        });
        for record in Record::all(&shelf.rows)? {
            let machine = ReplicaMachine::open(&shelf, record.clone())?;
            shelf.publish(&[(&machine, &record)]);
        }
        Ok(shelf)
    }

    pub fn store(&self) -> StoreId {
        self.raft.store()
    }

    pub fn may_hold(&self, dataspace: DataspaceId) -> bool {
        self.exclusive.is_none_or(|own| own == dataspace)
    }

    pub fn roster(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock()
    }

    pub fn machines(&self) -> Vec<Arc<ReplicaMachine>> {
        self.roster().by_id.values().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.roster().by_id.is_empty()
    }

    /// Makes written records take effect, all at one instant.
    pub fn publish(&self, changes: &[(&Arc<ReplicaMachine>, &Record)]) {
        let mut roster = self.roster();
        for &(machine, record) in changes {
            if roster.is_abandoned {
                machine.abandon();
            } else {
                roster.by_id.insert(machine.id(), machine.clone());
                roster.publish(machine, record);
            }
        }
    }

    /// Has the group of a published replica opened.
    pub fn start(&self, machine: Arc<ReplicaMachine>) {
        // Nobody listens when the disk is open for recovery.
        let _ = self.arrivals.send(machine);
    }

    /// Deletes the last traces of a replica that is gone, and whose group has been removed.
    pub fn erase(&self, id: ShardId) -> Result<()> {
        let mut batch = self.rows.batch();
        Record::erase(&mut batch, id);
        batch.write()?;
        self.roster().by_id.remove(&id);
        Ok(())
    }

    /// Stops its replicas from serving or applying anything more. Nothing on disk changes.
    pub fn abandon(&self) {
        let mut roster = self.roster();
        roster.is_abandoned = true;
        roster.holders.clear();
        for machine in std::mem::take(&mut roster.by_id).values() {
            machine.abandon();
        }
    }

    pub fn is_abandoned(&self) -> bool {
        self.roster().is_abandoned
    }

    /// Runs a short blocking job. They take turns, or a thousand replicas would start a thread each.
    pub async fn chore<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Shelf) -> T + Send + 'static,
    ) -> Result<T> {
        let (_turn, shelf) = (self.chores.lock().await, self.clone());
        run_blocking(move || Ok(job(&shelf))).await
    }

    /// Waits until all others have let go of the row store, and closes it. The shelf must have no replica.
    pub async fn close(self: Arc<Self>) -> Result<()> {
        let rows = run_blocking(move || {
            self.columns.close();
            Ok(self.rows.clone())
        })
        .await?;
        while rows.is_shared() {
            tokio::time::sleep(CLOSE_POLL).await;
        }
        run_blocking(move || {
            drop(rows);
            Ok(())
        })
        .await
    }

    pub fn rearrange(&self) -> Rearranging<'_> {
        self.rearranging.lock()
    }

    /// Removes the rows that belong to nobody, but for those that the caller is about to replace. Blocks.
    pub fn sweep(&self, _: &Rearranging, spared: Option<&Sweep>) -> Result<()> {
        let mut sweeps = Sweep::all(&self.rows)?;
        sweeps.retain(|sweep| Some(sweep) != spared);
        if sweeps.is_empty() {
            return Ok(());
        }
        // Files go at once, so no crash may bring back the replica that they belonged to.
        self.rows.flush()?;
        failpoint::pass("sweep.after_flush");
        for sweep in &sweeps {
            sweep.run(&self.columns)?;
            failpoint::pass("sweep.after_remove");
            let mut batch = self.rows.batch();
            sweep.delete(&mut batch)?;
            batch.write()?;
        }
        Ok(())
    }

    /// Sweeps, and makes durable all that was written before the call. Calls that wait together share the work.
    pub async fn clean(self: &Arc<Self>) -> Result<()> {
        let begun_before = self.cleanings_begun.load(Ordering::SeqCst);
        let mut last = self.last_cleaning.lock().await;
        if *last > begun_before {
            return Ok(());
        }
        let number = self.cleanings_begun.fetch_add(1, Ordering::SeqCst) + 1;
        let shelf = self.clone();
        run_blocking(move || {
            shelf.sweep(&shelf.rearrange(), None)?;
            shelf.rows.flush()
        })
        .await?;
        *last = number;
        Ok(())
    }

    /// Adds the replicas that are missing and have room. Blocks.
    pub fn create(self: &Arc<Self>, records: Vec<Record>) -> Result<Creation> {
        let rearranging = self.rearrange();
        self.sweep(&rearranging, None)?;
        let (mut existing, mut created, mut refusal) = (Vec::new(), Vec::new(), None);
        for record in records {
            match self.find_room(&record) {
                Ok(Some(machine)) => existing.push(machine),
                Ok(None) => {
                    let mut batch = self.rows.batch();
                    record.put(&mut batch)?;
                    batch.write()?;
                    let machine = ReplicaMachine::open(self, record.clone())?;
                    self.publish(&[(&machine, &record)]);
                    created.push(machine);
                }
                Err(reason) => refusal = refusal.or(Some(reason)),
            }
        }
        Ok(Creation {
            shelf: self.clone(),
            existing,
            created,
            refusal,
        })
    }

    /// The replica, if it is here already, or why it cannot be added.
    fn find_room(&self, record: &Record) -> Result<Option<Arc<ReplicaMachine>>, String> {
        let descriptor = &record.descriptor;
        let id = descriptor.id;
        let roster = self.roster();
        if let Some(machine) = roster.get(id) {
            return match machine.standing.load().phase {
                Phase::Gone => Err(format!("a replica of shard {id} is being removed")),
                _ => Ok(Some(machine.clone())),
            };
        }
        // A blank replica holds no keys. It only waits for a parent that is about to split it off with its rows.
        let is_blank = record.contents == Contents::Blank;
        let in_the_way = (roster.overlapping(&descriptor.bounds).into_iter())
            .find(|other| !is_blank || other.descriptor().covers_start_of(descriptor))
            .map(|other| other.id())
            .or_else(|| roster.rival_claim(descriptor).filter(|_| !is_blank));
        match in_the_way {
            Some(other) => Err(format!("shard {other} still has keys of shard {id}")),
            None => Ok(None),
        }
    }
}

/// Replicas that are on a shelf, but neither durable nor running. It holds no lock, so that many can share a flush.
#[must_use]
pub(super) struct Creation {
    shelf: Arc<Shelf>,
    existing: Vec<Arc<ReplicaMachine>>,
    created: Vec<Arc<ReplicaMachine>>,
    refusal: Option<String>,
}

impl Creation {
    /// Makes the new replicas durable, and starts them. Returns the wanted ones that exist now, and why the first of
    /// the others does not. Blocks.
    pub fn finish(mut self) -> Result<(Vec<Arc<ReplicaMachine>>, Option<String>)> {
        if !self.created.is_empty() {
            self.shelf.rows.flush()?;
            failpoint::pass("create.after_record");
        }
        for machine in self.created {
            self.shelf.start(machine.clone());
            self.existing.push(machine);
        }
        Ok((self.existing, self.refusal))
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        self.abandon();
    }
}
