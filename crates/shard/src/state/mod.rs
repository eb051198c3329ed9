//! The state machine: applies log entries to the row store and the ledger, and tells the column copy.
//!
//! Every check was made before an entry was proposed, so an error here is a local fault, which takes the disk out.

mod command;
mod ledger;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use albireo_columnar::{ColumnStore, Recorder};
use albireo_storage::{Batch, Keyspace, KeyspaceKind, Store};
use albireo_types::{CommitTs, Result, ShardId};
use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

pub(crate) use command::{Command, Committed, Part};
pub(crate) use ledger::{Ledger, Records};

use crate::host::{Descriptor, Standing};
use crate::protocol::Attempt;
use ledger::Anchors;

/// Lets validation skip the keyspaces that nobody has written lately.
#[derive(Default)]
struct Activity {
    last_commits: HashMap<Keyspace, CommitTs>,
    /// Commits up to here may have reached the store without being applied by this machine.
    unseen_through: CommitTs,
}

pub(crate) struct Machine {
    pub standing: Arc<Standing>,
    pub store: Store,
    pub columns: ColumnStore,
    pub records: Records,
    /// Held for the whole of an entry.
    recorder: Mutex<Recorder>,
    /// Held only briefly, since requests read it.
    ledger: Mutex<Ledger>,
    activity: Mutex<Activity>,
    reloads: AtomicU64,
    /// Wakes the replica's task when something that a tenure rests on has changed.
    pub changed: Notify,
}

impl Machine {
    pub fn open(standing: Arc<Standing>, store: Store, columns: ColumnStore) -> Result<Machine> {
        let records = Records::new(store.clone(), standing.id());
        let machine = Machine {
            recorder: Mutex::new(columns.recorder()),
            ledger: Mutex::new(Ledger::empty(records.clone())),
            activity: Mutex::default(),
            reloads: AtomicU64::new(0),
            changed: Notify::new(),
            records,
            standing,
            store,
            columns,
        };
        machine.reload()?;
        Ok(machine)
    }

    /// Reads the state again after something other than `apply` changed it or the shard's status. Ends the tenure.
    pub fn reload(&self) -> Result<()> {
        let ledger = Ledger::load(self.records.clone())?;
        self.activity.lock().unseen_through = ledger.marks.last_commit;
        *self.ledger.lock() = ledger;
        self.reloads.fetch_add(1, Ordering::SeqCst);
        self.changed.notify_one();
        Ok(())
    }

    #[inline]
    pub fn reloads(&self) -> u64 {
        self.reloads.load(Ordering::SeqCst)
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    /// Whether nothing is prepared, as a split or merge needs.
    pub fn is_quiet(&self) -> bool {
        self.ledger().prepared.is_empty()
    }

    /// Gives the right half of a split its share of the state.
    pub fn split_state(&self, batch: &mut Batch, child: &Descriptor) -> Result<()> {
        let mut heir = Ledger::empty(Records::new(self.store.clone(), child.id));
        heir.inherit(
            batch,
            self.records.clone(),
            Anchors::Inner(&child.bounds.range),
        )
    }

    /// Takes over the state of the right neighbour, whose replica is frozen in the same store.
    pub fn merge_state(&self, batch: &mut Batch, right: ShardId) -> Result<()> {
        let mut heir = Ledger::load(self.records.clone())?;
        heir.inherit(batch, Records::new(self.store.clone(), right), Anchors::All)
    }

    pub fn may_have_changed(&self, space: Keyspace, after: CommitTs) -> bool {
        let activity = self.activity.lock();
        activity.unseen_through > after
            || activity
                .last_commits
                .get(&space)
                .is_some_and(|last| *last > after)
    }

    pub fn apply(&self, commands: &[albireo_raft::Command]) -> Result<()> {
        commands
            .iter()
            .try_for_each(|entry| self.apply_entry(entry.index, Command::decode(&entry.bytes)?))
    }

    /// Each entry is written before the next is applied, because that reads what this one wrote.
    fn apply_entry(&self, index: u64, command: Command<'_>) -> Result<()> {
        let mut batch = self.store.batch();
        let recorder = &mut *self.recorder.lock();
        match command {
            Command::Transactions {
                resolutions,
                at,
                commits,
                prepares,
                has_load: _,
            } => {
                for &(attempt, committed) in &resolutions {
                    self.resolve(&mut batch, recorder, attempt, committed)?;
                }
                // A commit may overwrite what was just resolved. If a crash comes between the two batches, the
                // resolutions are replayed and find nothing to do.
                if !resolutions.is_empty() && !commits.is_empty() {
                    self.ledger().save_marks(&mut batch)?;
                    recorder.finish(&mut batch)?;
                    std::mem::replace(&mut batch, self.store.batch()).write()?;
                }
                for commit in &commits {
                    self.commit(&mut batch, recorder, commit, at)?;
                }
                for part in prepares {
                    self.ledger().prepare(&mut batch, part, at)?;
                }
                if !resolutions.is_empty() || !commits.is_empty() {
                    self.ledger().save_marks(&mut batch)?;
                    recorder.finish(&mut batch)?;
                }
            }
            Command::StageChunk {
                load,
                sequence,
                space,
                writes,
            } => {
                let chunk = (self.standing.id(), load, sequence);
                self.store.stage_chunk(&mut batch, chunk, space, &writes)?;
            }
            Command::DiscardLoad(load) => self.store.discard_load(&mut batch, load)?,
            Command::Reserve { counter, until } => {
                self.records.raise_counter(&mut batch, counter, until)?;
            }
            Command::DropKeyspace(space) => {
                if space.kind == KeyspaceKind::RowsWithColumns {
                    self.columns.forget(space)?;
                }
                batch.drop_keyspace(space)?;
                self.activity.lock().last_commits.remove(&space);
            }
            Command::Refuse(attempt) => self.ledger().refuse(&mut batch, attempt)?,
            Command::Forget { closed, forgotten } => {
                self.ledger().forget(&mut batch, closed, forgotten)?;
            }
            Command::Barrier => {}
        }
        self.standing.put_applied(&mut batch, index);
        batch.write()
    }

    fn resolve(
        &self,
        batch: &mut Batch,
        recorder: &mut Recorder,
        attempt: Attempt,
        committed: Option<CommitTs>,
    ) -> Result<()> {
        let part = self.ledger().unprepare(batch, attempt)?;
        let (Some(part), Some(at)) = (part, committed) else {
            return Ok(());
        };
        self.ledger().add_partners(batch, &part)?;
        self.commit(batch, recorder, &part.as_committed(), at)
    }

    fn commit(
        &self,
        batch: &mut Batch,
        recorder: &mut Recorder,
        commit: &Committed<'_>,
        at: CommitTs,
    ) -> Result<()> {
        for (space, writes) in commit.writes.iter() {
            for (key, value) in writes.writes() {
                let had_value = batch.put_version(*space, key, value, at)?;
                if space.kind == KeyspaceKind::RowsWithColumns && (had_value || value.is_some()) {
                    recorder.record(*space, key, at, !had_value);
                }
            }
            self.note_commit(*space, at);
        }
        if let Some(load) = commit.load {
            for chunk in &self.store.commit_load(batch, load, at)? {
                recorder.record_chunk(chunk, at);
                self.note_commit(chunk.space, at);
            }
        }
        let mut ledger = self.ledger();
        if *commit.anchor != self.standing.load().descriptor.bounds.range.start {
            ledger.marks.last_inner_floor = ledger.marks.last_inner_floor.max(commit.attempt.floor);
        }
        ledger.commit(batch, commit, at)
    }

    fn note_commit(&self, space: Keyspace, at: CommitTs) {
        let mut activity = self.activity.lock();
        let last = activity.last_commits.entry(space).or_default();
        *last = at.max(*last);
    }
}
