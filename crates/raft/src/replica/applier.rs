//! Feeds committed entries and snapshots to a state machine, on openraft's behalf.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use albireo_storage::failpoint;
use albireo_types::{Error, Result};
use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot};

use super::{Replica, until};
use crate::config::{LogId, SnapshotMeta, StoredMembership, Types};
use crate::machine::run_blocking;
use crate::{Command, Members, SnapshotSink, SnapshotSource, StateMachine};

/// A batch above this size is applied on a blocking thread, so that replication goes on meanwhile.
const INLINE_APPLY_BYTES: usize = 256 << 10;

/// How much of the log is read at a time.
const BATCH_BYTES: usize = 8 << 20;

pub(crate) enum SnapshotData {
    /// To openraft, a point up to which the log may be purged is a snapshot too.
    None,
    Outgoing(Result<Box<dyn SnapshotSource>>),
    Incoming(Box<dyn SnapshotSink>),
}

pub(crate) struct Applier {
    machine: Arc<dyn StateMachine>,
    applied: SnapshotMeta,
    members: Members,
    commands: Vec<Command>,
    // Last, so that the machine has been let go when the end is told.
    replica: EndsOnDrop,
}

struct EndsOnDrop(Arc<Replica>);

impl Drop for EndsOnDrop {
    fn drop(&mut self) {
        self.0.report_end();
        let _ = self.0.applier_ended.set(());
    }
}

impl Applier {
    /// Brings `machine` up to the last entry that is known to be committed.
    pub(super) async fn recover(
        replica: Arc<Replica>,
        machine: Arc<dyn StateMachine>,
        durable_index: u64,
    ) -> Result<Self> {
        let log = replica.log.clone();
        let mut applier = Applier {
            machine,
            applied: SnapshotMeta::default(),
            members: Members::default(),
            commands: Vec::new(),
            replica: EndsOnDrop(replica.clone()),
        };
        applier.jump_to(log.point_at(durable_index));
        // No leader can be elected without a sole voter, so nothing in its log is ever overwritten.
        let members = log.members();
        let is_sole_voter = members.voters == [replica.store] && !members.is_joint();
        let committed = if is_sole_voter {
            u64::MAX
        } else {
            log.committed_index()
        };
        if let Some(last) = log.point_at(committed).last_log_id {
            applier.apply_through(last.index).await?;
        }
        Ok(applier)
    }

    fn applied_index(&self) -> u64 {
        self.applied.last_log_id.map_or(0, |id| id.index)
    }

    fn jump_to(&mut self, point: SnapshotMeta) {
        self.set_members(point.last_membership);
        self.applied.last_log_id = point.last_log_id;
        self.publish_progress();
    }

    fn set_members(&mut self, membership: StoredMembership) {
        self.members = Members::from(&membership);
        self.applied.last_membership = membership;
        let replica = &self.replica.0;
        replica.role.lock().was_voter = self.members.has_vote(replica.store);
        replica.members.send_replace(self.members.clone());
    }

    fn publish_progress(&self) {
        let (replica, index) = (&self.replica.0, self.applied_index());
        replica.log.mark_applied(index);
        replica.applied.store(index, Ordering::Release);
        replica.progressed.notify_waiters();
    }

    async fn apply_through(&mut self, last: u64) -> Result<()> {
        let replica = self.replica.0.clone();
        // An entry can be committed before it is on this disk. A machine that flushed it first
        // would be ahead of its log after a crash.
        tokio::select! {
            biased;
            () = replica.log.synced(last) => {}
            () = until(&replica.changed, || replica.is_stopped()) => {}
        }
        while self.applied_index() < last {
            let _applying = replica.host.applying.lock().await;
            if replica.is_stopped() {
                return Err(replica.stopped_error());
            }
            let next = self.applied_index() + 1;
            let entries = replica.log.read(next..last + 1, BATCH_BYTES).await?;
            if entries
                .first()
                .is_none_or(|entry| entry.log_id.index != next)
            {
                return Err(Error::internal(format!(
                    "the log of {} lacks entry {next}",
                    replica.id
                )));
            }
            let earlier = self.applied.last_log_id.map(|id| id.leader_id.term);
            for entry in entries {
                self.applied.last_log_id = Some(entry.log_id);
                match entry.payload {
                    EntryPayload::Blank => {}
                    EntryPayload::Normal(command) => self.commands.push(Command {
                        index: entry.log_id.index,
                        bytes: command.0,
                    }),
                    EntryPayload::Membership(membership) => {
                        self.apply_commands().await?;
                        self.set_members(StoredMembership::new(Some(entry.log_id), membership));
                    }
                }
            }
            self.apply_commands().await?;
            self.publish_progress();
            let term = self.applied.last_log_id.map(|id| id.leader_id.term);
            if let Some(term) = term.filter(|_| term != earlier) {
                replica.note_applied_term(term);
            }
        }
        Ok(())
    }

    async fn apply_commands(&mut self) -> Result<()> {
        let size: usize = self
            .commands
            .iter()
            .map(|command| command.bytes.len())
            .sum();
        let may_block = |command| self.machine.may_block(command);
        if size > INLINE_APPLY_BYTES || self.commands.iter().any(may_block) {
            let (machine, members) = (self.machine.clone(), self.members.clone());
            let commands = std::mem::take(&mut self.commands);
            run_blocking(move || machine.apply(&commands, &members)).await?;
        } else if !self.commands.is_empty() {
            self.machine.apply(&self.commands, &self.members)?;
            self.commands.clear();
        }
        Ok(())
    }

    async fn install(&mut self, point: &SnapshotMeta, data: SnapshotData) -> Result<()> {
        let replica = self.replica.0.clone();
        let (SnapshotData::Incoming(sink), Some(last)) = (data, point.last_log_id) else {
            return Err(Error::internal("a snapshot came without data"));
        };
        if replica.is_stopped() {
            return Err(replica.stopped_error());
        }
        replica.log.begin_install(point).await?;
        failpoint::pass("raft.before_install");
        run_blocking(move || sink.install(last.index)).await?;
        failpoint::pass("raft.after_install");
        replica.log.finish_install().await?;
        replica
            .host
            .snapshots_installed
            .fetch_add(1, Ordering::Relaxed);
        self.jump_to(point.clone());
        replica.adopt_members();
        Ok(())
    }

    /// Fails the host with the error itself, of which openraft would keep only the text.
    fn escalate(&self, error: Error) -> io::Error {
        if !self.replica.0.is_stopped() {
            self.replica.0.host.fail(error.clone());
        }
        io::Error::other(error)
    }
}

impl RaftStateMachine<Types> for Applier {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = PurgePoint;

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
        let mut last = 0;
        while let Some((entry, responder)) = entries.try_next().await? {
            last = entry.log_id.index;
            responders.extend(responder);
        }
        match self.apply_through(last).await {
            Ok(()) => responders
                .into_iter()
                .for_each(|responder| responder.send(())),
            Err(_) if self.replica.0.is_stopped() => {}
            Err(error) => return Err(self.escalate(error)),
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> PurgePoint {
        let replica = &self.replica.0;
        PurgePoint(
            replica
                .log
                .point_at(replica.purge_target.load(Ordering::Relaxed)),
        )
    }

    async fn install_snapshot(
        &mut self,
        point: &SnapshotMeta,
        data: SnapshotData,
    ) -> io::Result<()> {
        let installed = self.install(point, data).await;
        installed.map_err(|error| self.escalate(error))
    }

    async fn get_current_snapshot(
        &mut self,
    ) -> io::Result<Option<SnapshotOf<Types, SnapshotData>>> {
        let replica = &self.replica.0;
        let is_starting = replica.raft.get().is_none();
        let (meta, snapshot) = if is_starting {
            (replica.log.point_at(0), SnapshotData::None)
        } else if replica.is_stopped() {
            (
                self.applied.clone(),
                SnapshotData::Outgoing(Err(replica.stopped_error())),
            )
        } else {
            (
                self.applied.clone(),
                SnapshotData::Outgoing(self.machine.open_snapshot()),
            )
        };
        Ok(meta.last_log_id.map(|_| Snapshot { meta, snapshot }))
    }
}

pub(crate) struct PurgePoint(SnapshotMeta);

impl RaftSnapshotBuilder<Types> for PurgePoint {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, SnapshotData>> {
        Ok(Snapshot {
            meta: self.0.clone(),
            snapshot: SnapshotData::None,
        })
    }
}
