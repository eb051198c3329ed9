//! The state machine: applies log entries to the row store, and tells the column copy.
//!
//! Every check was made before an entry was proposed, so an error here is a local fault. It stops the Raft group, and
//! with it the node.

use albireo_columnar::{ColumnStore, Recorder};
use albireo_raft::StateMachine;
use albireo_storage::{Batch, Entries, Keyspace, KeyspaceKind, LoadId, Metadata, Store};
use albireo_types::{CommitTs, Error, Result, ShardId, SqlState};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::command::Command;

/// How many rows of a keyspace have changed since the node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChangeCounts {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Activity {
    pub counts: ChangeCounts,
    pub last_commit: CommitTs,
}

/// A number that the shard keeps in the store's metadata.
#[derive(Clone, Copy)]
pub(crate) enum Register {
    AppliedIndex,
    Counter(u64),
}

pub(crate) struct Machine {
    shard: ShardId,
    store: Store,
    columns: ColumnStore,
    recorder: Mutex<Recorder>,
    activity: Mutex<HashMap<Keyspace, Activity>>,
}

impl Machine {
    pub fn new(shard: ShardId, store: Store, columns: ColumnStore) -> Machine {
        let recorder = Mutex::new(columns.recorder());
        Machine {
            shard,
            store,
            columns,
            recorder,
            activity: Mutex::default(),
        }
    }

    /// `None` if nothing was written to `space` since the node started.
    pub fn activity(&self, space: Keyspace) -> Option<Activity> {
        self.activity.lock().get(&space).copied()
    }

    pub fn register(&self, register: Register) -> Result<u64> {
        decode_register(
            self.store
                .metadata(Metadata::Shards, &self.register_key(register))?,
        )
    }

    fn set_register(&self, batch: &mut Batch, register: Register, value: u64) {
        batch.put_metadata(
            Metadata::Shards,
            &self.register_key(register),
            &value.to_be_bytes(),
        );
    }

    fn register_key(&self, register: Register) -> Vec<u8> {
        let shard = self.shard.0.to_be_bytes();
        match register {
            Register::AppliedIndex => [&shard[..], b"a"].concat(),
            Register::Counter(counter) => [&shard[..], b"c", &counter.to_be_bytes()].concat(),
        }
    }

    /// One batch for each entry, because the next entry reads what this one wrote.
    fn apply_entry(&self, index: u64, command: Command<'_>) -> Result<()> {
        let mut batch = self.store.batch();
        match command {
            Command::Commit { at, transactions } => {
                let mut recorder = self.recorder.lock();
                for transaction in &transactions {
                    for (space, writes) in transaction.writes.iter() {
                        self.apply_writes(&mut batch, &mut recorder, *space, writes, at)?;
                    }
                    if let Some(load) = transaction.load {
                        self.apply_load(&mut batch, &mut recorder, load, at)?;
                    }
                }
                recorder.finish(&mut batch)?;
            }
            Command::StageChunk {
                load,
                sequence,
                space,
                writes,
            } => {
                self.store
                    .stage_chunk(&mut batch, (self.shard, load, sequence), space, &writes)?;
            }
            Command::DiscardLoad(load) => self.store.discard_load(&mut batch, load)?,
            Command::Reserve { counter, until } => {
                let register = Register::Counter(counter);
                self.set_register(&mut batch, register, until.max(self.register(register)?));
            }
            Command::DropKeyspace(space) => {
                if space.kind == KeyspaceKind::RowsWithColumns {
                    self.columns.forget(space)?;
                }
                batch.drop_keyspace(space)?;
                self.activity.lock().remove(&space);
            }
        }
        self.set_register(&mut batch, Register::AppliedIndex, index);
        batch.write()
    }

    fn apply_writes(
        &self,
        batch: &mut Batch,
        recorder: &mut Recorder,
        space: Keyspace,
        writes: &Entries,
        at: CommitTs,
    ) -> Result<()> {
        let mut counts = ChangeCounts::default();
        for (key, value) in writes.writes() {
            let had_value = batch.put_version(space, key, value, at)?;
            match (had_value, value) {
                (false, None) => continue,
                (false, Some(_)) => counts.inserted += 1,
                (true, Some(_)) => counts.updated += 1,
                (true, None) => counts.deleted += 1,
            }
            if space.kind == KeyspaceKind::RowsWithColumns {
                recorder.record(space, key, at, !had_value);
            }
        }
        self.count(space, counts, at);
        Ok(())
    }

    fn apply_load(
        &self,
        batch: &mut Batch,
        recorder: &mut Recorder,
        load: LoadId,
        at: CommitTs,
    ) -> Result<()> {
        let chunks = self.store.commit_load(batch, load, at)?;
        for chunk in &chunks {
            let deleted = chunk.deleted.len() as u64;
            self.count(
                chunk.space,
                ChangeCounts {
                    inserted: chunk.inserted,
                    updated: chunk.updated,
                    deleted,
                },
                at,
            );
            if chunk.space.kind != KeyspaceKind::RowsWithColumns {
                continue;
            }
            for key in chunk.deleted.keys() {
                recorder.record(chunk.space, key, at, false);
            }
            if chunk.inserted + chunk.updated > 0 {
                recorder.record_load(chunk.space, at, &chunk.range);
            }
        }
        Ok(())
    }

    fn count(&self, space: Keyspace, added: ChangeCounts, at: CommitTs) {
        let mut activity = self.activity.lock();
        let activity = activity.entry(space).or_insert(Activity {
            counts: ChangeCounts::default(),
            last_commit: at,
        });
        activity.counts.inserted += added.inserted;
        activity.counts.updated += added.updated;
        activity.counts.deleted += added.deleted;
        activity.last_commit = at;
    }
}

fn decode_register(stored: Option<Vec<u8>>) -> Result<u64> {
    let invalid = |_| {
        Error::new(
            SqlState::DATA_CORRUPTED,
            "invalid shard state in the row store",
        )
    };
    stored.map_or(Ok(0), |bytes| {
        bytes.try_into().map(u64::from_be_bytes).map_err(invalid)
    })
}

impl StateMachine for Machine {
    fn durable_index(&self) -> Result<u64> {
        let key = self.register_key(Register::AppliedIndex);
        decode_register(self.store.flushed_metadata(Metadata::Shards, &key)?)
    }

    fn apply(&self, commands: &[albireo_raft::Command]) -> Result<()> {
        commands
            .iter()
            .try_for_each(|entry| self.apply_entry(entry.index, Command::decode(&entry.bytes)?))
    }

    fn make_durable(&self) -> Result<()> {
        self.store.flush()
    }
}
