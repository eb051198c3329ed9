//! What a group applies its commands to, and the adapter that presents it to openraft.

use std::io;
use std::sync::Arc;

use albireo_types::{Error, Result, SqlState};
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EntryPayload, LogIdOptionExt, RaftSnapshotBuilder, Snapshot};
use parking_lot::Mutex;

use crate::config::{Entry, LogId, SnapshotMeta, StoredMembership, Types};
use crate::log::GroupLog;

/// A batch above this size is applied on a blocking thread, so that other groups keep running.
const INLINE_APPLY_BYTES: usize = 256 << 10;

/// How much of the log is held in memory at a time while it is replayed.
const REPLAY_BATCH_BYTES: usize = 8 << 20;

/// A committed command.
#[derive(Clone, Debug)]
pub struct Command {
    /// Its position in the log. Positions rise, with gaps where Raft logged entries of its own.
    pub index: u64,
    pub bytes: Bytes,
}

pub trait StateMachine: Send + Sync + 'static {
    /// The index of the last command whose effects would survive a crash now, or 0 for none.
    /// At start-up the machine must hold the effects of exactly the commands up to this one.
    fn durable_index(&self) -> Result<u64>;

    /// Applies commands in log order. An error stops the group, since a replica that went on
    /// would differ from the others.
    fn apply(&self, commands: &[Command]) -> Result<()>;

    /// Makes durable what was applied before the call. It may block, and runs beside `apply`.
    fn make_durable(&self) -> Result<()>;
}

pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::internal(error.to_string()))?
}

pub(crate) struct MachineAdapter {
    checkpointer: Checkpointer,
    applied: SnapshotMeta,
    commands: Vec<Command>,
}

impl MachineAdapter {
    /// Brings `machine` up to the end of the log, and blocks meanwhile.
    ///
    /// A sole replica's log is committed as soon as it is on disk. Replaying it here keeps memory
    /// bounded, where openraft would load all unapplied entries at once.
    pub fn recover(machine: Arc<dyn StateMachine>, log: GroupLog) -> Result<Self> {
        let durable_index = machine.durable_index()?;
        if !log.can_replay_after(durable_index) {
            return Err(Error::new(
                SqlState::DATA_CORRUPTED,
                format!(
                    "the log of {} does not continue from entry {durable_index}, where its stored data ends",
                    log.group()
                ),
            )
            .with_hint("Files of the data directory are missing or come from different times."));
        }
        let durable = log.point_after(durable_index);
        let mut adapter = MachineAdapter {
            applied: durable.clone(),
            checkpointer: Checkpointer {
                machine,
                log,
                latest: Arc::new(Mutex::new(durable)),
            },
            commands: Vec::new(),
        };
        loop {
            let Checkpointer { log, .. } = &adapter.checkpointer;
            let next = adapter.applied.last_log_id.next_index();
            let entries = log.read(next..u64::MAX, REPLAY_BATCH_BYTES)?;
            if entries.is_empty() {
                return Ok(adapter);
            }
            for entry in entries {
                adapter.stage(entry);
            }
            if !adapter.commands.is_empty() {
                adapter.checkpointer.machine.apply(&adapter.commands)?;
            }
            adapter.finish_batch();
        }
    }

    pub fn checkpointer(&self) -> Checkpointer {
        self.checkpointer.clone()
    }

    fn stage(&mut self, entry: Entry) {
        self.applied.last_log_id = Some(entry.log_id);
        match entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Normal(command) => self.commands.push(Command {
                index: entry.log_id.index,
                bytes: command.0,
            }),
            EntryPayload::Membership(membership) => {
                self.applied.last_membership =
                    StoredMembership::new(Some(entry.log_id), membership);
            }
        }
    }

    async fn apply_staged(&mut self) -> Result<()> {
        let size: usize = self
            .commands
            .iter()
            .map(|command| command.bytes.len())
            .sum();
        if size > INLINE_APPLY_BYTES {
            let machine = self.checkpointer.machine.clone();
            let commands = std::mem::take(&mut self.commands);
            run_blocking(move || machine.apply(&commands)).await
        } else if self.commands.is_empty() {
            Ok(())
        } else {
            self.checkpointer.machine.apply(&self.commands)
        }
    }

    fn finish_batch(&mut self) {
        self.commands.clear();
        let next = self.applied.last_log_id.next_index();
        self.checkpointer.log.mark_applied_below(next);
    }
}

impl RaftStateMachine<Types> for MachineAdapter {
    type SnapshotData = ();
    type SnapshotBuilder = Checkpointer;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((
            self.applied.last_log_id,
            self.applied.last_membership.clone(),
        ))
    }

    async fn apply<Entries>(&mut self, mut entries: Entries) -> io::Result<()>
    where
        Entries: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut responders = Vec::new();
        while let Some((entry, responder)) = entries.try_next().await? {
            self.stage(entry);
            responders.extend(responder);
        }
        self.apply_staged().await.map_err(io::Error::other)?;
        self.finish_batch();
        for responder in responders {
            responder.send(());
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Checkpointer {
        self.checkpointer()
    }

    async fn install_snapshot(&mut self, _meta: &SnapshotMeta, _data: ()) -> io::Result<()> {
        Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "receiving a snapshot from another replica is not supported",
        ))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        let meta = self.checkpointer.latest.lock().clone();
        Ok(meta.last_log_id.map(|_| Snapshot { meta, snapshot: () }))
    }
}

/// Makes the machine durable. To openraft that durable state is the snapshot, up to which it purges.
#[derive(Clone)]
pub(crate) struct Checkpointer {
    machine: Arc<dyn StateMachine>,
    log: GroupLog,
    latest: Arc<Mutex<SnapshotMeta>>,
}

impl Checkpointer {
    /// Returns the point up to which the log is no longer needed.
    pub async fn checkpoint(&self) -> Result<SnapshotMeta> {
        let machine = self.machine.clone();
        let durable_index = run_blocking(move || {
            machine.make_durable()?;
            machine.durable_index()
        })
        .await?;
        let point = self.log.point_after(durable_index);
        *self.latest.lock() = point.clone();
        Ok(point)
    }
}

impl RaftSnapshotBuilder<Types> for Checkpointer {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        let meta = self.checkpoint().await.map_err(io::Error::other)?;
        Ok(Snapshot { meta, snapshot: () })
    }
}
