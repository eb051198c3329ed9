//! A replica's state machine: the transactions' entries go to [`Machine`], and the changes of the shard itself are
//! applied here.
//!
//! Each change is one batch, so after a crash it has either happened or is replayed. That holds for both sides of a
//! split or merge, since they lie in one row store. Each also names the state that it was made for, and every replica
//! ignores it alike in any other.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use albireo_raft::{Command, GroupId, Members, SnapshotSink, SnapshotSource, StateMachine};
use albireo_storage::{Batch, Store, failpoint};
use albireo_types::{Error, Result, ShardId, SqlState, StoreId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::record::{self, Contents, Merging, Neighbour, Record, Sweep};
use super::shelf::Shelf;
use super::{Descriptor, Phase, Standing, snapshot};
use crate::state::Machine;

/// A log entry that changes the shard itself. Variants and fields are stored by position.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Change {
    Split {
        epoch: u64,
        key: Vec<u8>,
        child: ShardId,
        first_leader: StoreId,
    },
    BeginMerge(Neighbour),
    Merge {
        right: Descriptor,
    },
    CancelMerge(Neighbour),
    /// The right side of a cancelled merge has thawed.
    EndCancel(Neighbour),
    Freeze {
        epoch: u64,
        left: ShardId,
    },
    /// Raises the epoch, whether or not the shard is frozen yet, so that a late `Freeze` does nothing.
    Thaw {
        epoch: u64,
    },
}

/// How far a replica's Raft group has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Opening,
    Running,
    Ended,
}

pub(super) struct ReplicaMachine {
    pub standing: Arc<Standing>,
    pub transactions: Arc<Machine>,
    pub rows: Store,
    /// Held while the replica's state is written. Whoever needs two takes the left one first.
    pub record: Mutex<Record>,
    /// Of the last snapshot whose installation began.
    pub snapshot_index: AtomicU64,
    /// Told when the standing changes.
    pub changed: Notify,
    pub stage: watch::Sender<Stage>,
    shelf: Weak<Shelf>,
    this: Weak<ReplicaMachine>,
}

impl ReplicaMachine {
    pub fn open(shelf: &Arc<Shelf>, record: Record) -> Result<Arc<ReplicaMachine>> {
        let standing = Arc::new(Standing::new(shelf.store(), &record));
        let transactions =
            Machine::open(standing.clone(), shelf.rows.clone(), shelf.columns.clone())?;
        Ok(Arc::new_cyclic(|this| ReplicaMachine {
            standing,
            transactions: Arc::new(transactions),
            rows: shelf.rows.clone(),
            record: Mutex::new(record),
            snapshot_index: AtomicU64::new(0),
            changed: Notify::new(),
            stage: watch::Sender::new(Stage::Opening),
            shelf: Arc::downgrade(shelf),
            this: this.clone(),
        }))
    }

    pub fn id(&self) -> ShardId {
        self.standing.id()
    }

    pub fn group_id(&self) -> GroupId {
        GroupId(self.id().0)
    }

    pub fn descriptor(&self) -> Descriptor {
        self.standing.load().descriptor.clone()
    }

    pub fn shelf(&self) -> Result<Arc<Shelf>> {
        let shelf = self.shelf.upgrade().filter(|shelf| !shelf.is_abandoned());
        shelf.ok_or_else(disk_closed)
    }

    pub fn this(&self) -> Result<Arc<ReplicaMachine>> {
        self.this.upgrade().ok_or_else(disk_closed)
    }

    pub fn advance(&self, stage: Stage) {
        self.stage.send_modify(|now| *now = stage.max(*now));
    }

    pub async fn reach(&self, stage: Stage) {
        // The sender lives as long as `self`.
        let _ = self.stage.subscribe().wait_for(|now| *now >= stage).await;
    }

    pub fn abandon(&self) {
        (self.standing).set(&Record::new(self.descriptor(), Contents::Gone));
        self.changed.notify_one();
        self.advance(Stage::Ended);
    }

    /// Gives up the replica's keys for good. Its rows and its log are removed later. Waits for apply.
    pub fn retire(&self) -> Result<()> {
        self.empty(&mut self.record.lock(), Contents::Gone, self.rows.batch())
    }

    /// Writes `batch`, with which the replica becomes blank or gone, and leaves its rows to be swept.
    pub fn empty(&self, record: &mut Record, contents: Contents, mut batch: Batch) -> Result<()> {
        if record.contents == Contents::Gone {
            return Ok(());
        }
        if record.has_data() {
            Sweep::of(&record.descriptor).put(&mut batch)?;
        }
        let emptied = Record::new(record.descriptor.clone(), contents);
        self.replace_record(record, emptied, batch)
    }

    pub fn replace_record(&self, record: &mut Record, new: Record, mut batch: Batch) -> Result<()> {
        let shelf = self.shelf()?;
        new.put(&mut batch)?;
        batch.write()?;
        *record = new;
        shelf.publish(&[(&self.this()?, record)]);
        Ok(())
    }

    fn apply_change(&self, record: &mut Record, entry: &Command, members: &Members) -> Result<()> {
        let mut batch = self.rows.batch();
        self.standing.put_applied(&mut batch, entry.index);
        let mut new = record.clone();
        let epoch_now = record.descriptor.epoch;
        // The leader paused the shard first, so this only guards against a prepare that slipped in.
        let is_quiet = self.transactions.is_quiet();
        match (record::decode(&entry.bytes)?, record.merging) {
            (
                Change::Split {
                    epoch,
                    key,
                    child,
                    first_leader,
                },
                None,
            ) if epoch == epoch_now && is_quiet && !members.is_joint() => {
                if let Some((left, right)) = record.descriptor.split(&key, child) {
                    let founded = Contents::Founded {
                        voters: members.voters.clone(),
                        learners: members.learners.clone(),
                        first_leader,
                    };
                    let is_member = members.contains(self.standing.store());
                    return self.split(record, left, Record::new(right, founded), is_member, batch);
                }
            }
            (Change::Merge { right }, Some(Merging::Absorbing(it)))
                if it.id == right.id && is_quiet =>
            {
                if let Some(merged) = record.descriptor.merge(&right) {
                    return self.merge(record, merged, &right, batch);
                }
            }
            (Change::BeginMerge(right), None) => new.merging = Some(Merging::Absorbing(right)),
            (Change::CancelMerge(right), Some(Merging::Absorbing(it))) if it == right => {
                new.merging = Some(Merging::Cancelling(right));
            }
            (Change::EndCancel(right), Some(Merging::Cancelling(it))) if it == right => {
                new.merging = None;
            }
            (Change::Freeze { epoch, left }, None) if epoch == epoch_now && is_quiet => {
                new.merging = Some(Merging::Frozen { left });
            }
            (Change::Thaw { epoch }, _) if epoch == epoch_now => {
                new.descriptor.epoch += 1;
                new.merging = new.merging.filter(|_| !record.is_frozen());
            }
            _ => {}
        }
        self.replace_record(record, new, batch)
    }

    fn split(
        &self,
        record: &mut Record,
        left: Descriptor,
        child: Record,
        is_member: bool,
        mut batch: Batch,
    ) -> Result<()> {
        failpoint::pass("split.before_apply");
        let shelf = self.shelf()?;
        let parent = Record {
            descriptor: left,
            ..record.clone()
        };
        // A replica that is catching up may find that the child has come here by another way, or never will.
        let id = child.descriptor.id;
        let is_known = shelf.roster().get(id).is_some() || shelf.raft.was_removed(GroupId(id.0));
        if is_known || !is_member {
            Sweep::of(&child.descriptor).put(&mut batch)?;
            self.replace_record(record, parent, batch)?;
            shelf.needs_sweep.store(true, Ordering::SeqCst);
            return Ok(());
        }

        (self.transactions).split_state(&mut batch, &child.descriptor)?;
        parent.put(&mut batch)?;
        child.put(&mut batch)?;
        batch.write()?;
        failpoint::pass("split.after_apply");
        *record = parent;
        let machine = ReplicaMachine::open(&shelf, child.clone())?;
        shelf.publish(&[(&self.this()?, record), (&machine, &child)]);
        shelf.start(machine);
        Ok(())
    }

    fn merge(
        &self,
        record: &mut Record,
        merged: Descriptor,
        right: &Descriptor,
        mut batch: Batch,
    ) -> Result<()> {
        failpoint::pass("merge.before_apply");
        let shelf = self.shelf()?;
        let neighbour = shelf.roster().get(right.id);
        let frozen = neighbour
            .as_ref()
            .map(|machine| (machine, machine.record.lock()))
            .filter(|(_, record)| record.is_frozen() && record.descriptor == *right);
        let Some((neighbour, mut neighbours_record)) = frozen else {
            // Every member confirmed the freeze, so this replica has since been rebuilt, or was no member then.
            let (id, store) = (self.id(), shelf.store());
            tracing::warn!(
                "shard {id} on store {store} lacks the rows of a merge, and starts afresh"
            );
            return self.empty(record, Contents::Gone, self.rows.batch());
        };

        let merged = Record::new(merged, record.contents.clone());
        let gone = Record::new(right.clone(), Contents::Gone);
        self.transactions.merge_state(&mut batch, right.id)?;
        merged.put(&mut batch)?;
        gone.put(&mut batch)?;
        batch.write()?;
        failpoint::pass("merge.after_apply");
        (*record, *neighbours_record) = (merged, gone);
        shelf.publish(&[(neighbour, &neighbours_record), (&self.this()?, record)]);
        Ok(())
    }
}

pub(super) fn disk_closed() -> Error {
    Error::new(SqlState::ADMIN_SHUTDOWN, "the disk store has stopped")
}

impl StateMachine for ReplicaMachine {
    fn durable_index(&self) -> Result<u64> {
        record::flushed_applied(&self.rows, self.id())
    }

    fn apply(&self, commands: &[Command], members: &Members) -> Result<()> {
        let mut record = self.record.lock();
        let is_change = |command: &Command| record::is_host_entry(&command.bytes);
        for run in commands.chunk_by(|one, next| !is_change(one) && !is_change(next)) {
            match self.standing.load().phase {
                // Its keys may be another replica's by now.
                Phase::Gone if record.contents == Contents::Gone => break,
                Phase::Gone => return Err(disk_closed()),
                Phase::Blank => {
                    return Err(Error::internal("a blank replica cannot apply entries"));
                }
                Phase::Live | Phase::Frozen => {}
            }
            if !is_change(&run[0]) {
                self.transactions.apply(run)?;
                continue;
            }
            let generation = self.standing.load().generation;
            self.apply_change(&mut record, &run[0], members)?;
            if !self.standing.check_generation(generation) {
                self.transactions.reload()?;
            }
        }
        Ok(())
    }

    fn may_block(&self, command: &Command) -> bool {
        !record::is_host_entry(&command.bytes) && crate::state::Command::may_block(&command.bytes)
    }

    fn make_durable(&self) -> Result<()> {
        self.rows.flush()
    }

    fn open_snapshot(&self) -> Result<Box<dyn SnapshotSource>> {
        Ok(Box::new(snapshot::Outgoing::open(self)?))
    }

    fn receive_snapshot(&self, header: &[u8]) -> Result<Box<dyn SnapshotSink>> {
        Ok(Box::new(snapshot::Incoming::accept(self.this()?, header)?))
    }
}
