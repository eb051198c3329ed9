//! The orders that create and remove replicas.

use std::sync::Arc;

use albireo_raft::GroupId;
use albireo_types::{DataspaceId, Result, StoreId};
use futures::future::join_all;

use super::disk::DiskStore;
use super::machine::{ReplicaMachine, Stage, disk_closed};
use super::record::{Contents, Record};
use super::serving::Step;
use super::shelf::Shelf;
use super::{
    CreateReplicas, DiskHealth, NewReplica, Outcome, Removal, RemoveReplica, ReplicaStart,
    ShardHost,
};
use crate::run_blocking;

impl NewReplica {
    pub(super) fn exclusive_dataspace(&self) -> Option<DataspaceId> {
        (self.descriptor.is_exclusive).then_some(self.descriptor.bounds.dataspace)
    }

    pub(super) fn record(&self) -> Record {
        let contents = match &self.start {
            ReplicaStart::Blank => Contents::Blank,
            ReplicaStart::Founding {
                voters,
                first_leader,
            } => Contents::Founded {
                voters: voters.clone(),
                learners: Vec::new(),
                first_leader: *first_leader,
            },
        };
        Record::new(self.descriptor.clone(), contents)
    }
}

impl ShardHost {
    fn working_disk(&self, store: StoreId) -> Step<&Arc<DiskStore>> {
        let disk = self.disk(store).filter(|disk| disk.failure().is_none());
        disk.ok_or_else(|| Outcome::Busy(format!("disk store {store} is out of use")))
    }

    pub(super) async fn create_replicas(self, order: CreateReplicas) -> Step {
        let disk = self.working_disk(order.store)?;
        let raft = disk.raft().ok_or_else(disk_closed)?;
        let mut wanted = order.replicas;
        wanted.retain(|new| self.0.replicas.on(disk.id, new.descriptor.id).is_none());
        let is_blank = |new: &NewReplica| new.start == ReplicaStart::Blank;
        if disk.health() == DiskHealth::NearlyFull && wanted.iter().any(is_blank) {
            return Err(Outcome::Busy(format!(
                "disk store {} is nearly full",
                disk.id
            )));
        }
        let mut outcome = Outcome::Done;
        wanted.retain(|new| {
            let is_stale = !is_blank(new) && raft.was_removed(GroupId(new.descriptor.id.0));
            if is_stale {
                outcome = Outcome::Stale;
            }
            !is_stale
        });

        let mut machines = Vec::new();
        for run in
            wanted.chunk_by(|one, next| one.exclusive_dataspace() == next.exclusive_dataspace())
        {
            let exclusive = run[0].exclusive_dataspace();
            let discarding = disk.furnishing.clone().lock_owned().await;
            if let Some(id) = exclusive.filter(|id| discarding.contains(id)) {
                outcome = Outcome::Busy(format!("dataspace {id} is being deleted from the disk"));
                continue;
            }
            let (host, disk) = (self.clone(), disk.clone());
            let records = run.iter().map(NewReplica::record).collect();
            let create = move || {
                let creation = host.furnish(&disk, exclusive)?.create(records)?;
                drop(discarding);
                creation.finish()
            };
            let (mut present, refusal) = run_blocking(create).await?;
            machines.append(&mut present);
            outcome = refusal.map_or(outcome, Outcome::Busy);
        }
        join_all(machines.iter().map(|machine| machine.reach(Stage::Running))).await;
        self.working_disk(order.store)?;
        outcome.into_step()
    }

    /// The shelf for a dataspace, which is made if there is none. Blocks.
    fn furnish(&self, disk: &DiskStore, exclusive: Option<DataspaceId>) -> Result<Arc<Shelf>> {
        if let Some(shelf) = disk.shelf(exclusive) {
            return Ok(shelf);
        }
        let id = exclusive.ok_or_else(disk_closed)?;
        let shelf = disk.open_exclusive(id, &self.0.equipment)?;
        for (space, table) in self.0.definitions.lock().iter() {
            if space.dataspace == id {
                shelf.columns.define(*space, table.clone());
            }
        }
        Ok(shelf)
    }

    pub(super) async fn remove_replica(self, order: RemoveReplica) -> Step {
        let disk = self.working_disk(order.store)?;
        let holds = |shelf: Arc<Shelf>| {
            let machine = shelf.roster().get(order.shard)?;
            Some((shelf, machine))
        };
        let Some((shelf, machine)) = disk.shelves().into_iter().find_map(holds) else {
            return Ok(());
        };
        machine.reach(Stage::Running).await;
        let doomed = self.doomed(&shelf, machine, order.reason)?;
        drop(shelf);
        let retiring = doomed.clone();
        run_blocking(move || retiring.iter().try_for_each(|machine| machine.retire())).await?;
        join_all(doomed.iter().map(|machine| machine.reach(Stage::Ended))).await;
        Ok(())
    }

    /// The replicas that an order to remove `machine` takes away.
    fn doomed(
        &self,
        shelf: &Shelf,
        machine: Arc<ReplicaMachine>,
        reason: Removal,
    ) -> Step<Vec<Arc<ReplicaMachine>>> {
        match reason {
            Removal::NotMember { members_index } => {
                // The log may know of a return that is not applied yet.
                let logged = shelf.raft.logged_members(machine.group_id());
                let replica = self.0.replicas.on(shelf.store(), machine.id());
                let applied = replica.map(|replica| replica.group.members());
                let has_returned = logged.iter().chain(&applied).any(|members| {
                    members.index >= members_index && members.contains(shelf.store())
                });
                if has_returned {
                    return Err(Outcome::Stale);
                }
            }
            Removal::Merged => {
                if let Some(left) = shelf.roster().absorber_of(&machine) {
                    let reason = format!("shard {} has yet to apply the merge", left.id());
                    return Err(Outcome::Busy(reason));
                }
            }
            Removal::Dropped => {
                let dataspace = machine.descriptor().bounds.dataspace;
                (self.0.definitions.lock()).retain(|space, _| space.dataspace != dataspace);
                let mut all = shelf.machines();
                all.retain(|other| other.descriptor().bounds.dataspace == dataspace);
                return Ok(all);
            }
        }
        Ok(vec![machine])
    }
}
