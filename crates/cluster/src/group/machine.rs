//! Keeps the master's state in memory, and writes it whole at each checkpoint.

use std::sync::Arc;

use albireo_raft::{Command, Members, SnapshotSink, SnapshotSource, StateMachine};
use albireo_types::{Error, Result};
use arc_swap::ArcSwap;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::State;
use crate::record_file::{Record, RecordFile};

const SNAPSHOT_CHUNK_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// Whether this is the state with which its store founds the group.
    pub is_founding: bool,
    pub state: State,
}

impl Record for Checkpoint {
    const FILE_NAME: &'static str = "master";
    const MAGIC: &'static [u8; 8] = b"ALBMASTR";
}

/// Clones share it.
#[derive(Clone)]
pub(crate) struct MasterMachine(Arc<Parts>);

struct Parts {
    state: ArcSwap<State>,
    /// Locked while it is replaced.
    file: Mutex<RecordFile<Checkpoint>>,
    durable_index: Mutex<u64>,
}

impl MasterMachine {
    /// `state` is what the file holds.
    pub fn new(file: RecordFile<Checkpoint>, mut state: State) -> MasterMachine {
        state.restart_journal();
        MasterMachine(Arc::new(Parts {
            durable_index: Mutex::new(state.applied_index),
            state: ArcSwap::from_pointee(state),
            file: Mutex::new(file),
        }))
    }

    pub fn state(&self) -> Arc<State> {
        self.0.state.load_full()
    }

    /// Writes `replacement` and takes it up, or else writes the present state.
    fn checkpoint(&self, replacement: Option<State>) -> Result<()> {
        let file = self.0.file.lock();
        let is_replaced = replacement.is_some();
        let checkpoint = Checkpoint {
            is_founding: false,
            state: replacement.unwrap_or_else(|| State::clone(&self.state())),
        };
        let index = checkpoint.state.applied_index;
        if is_replaced || index > *self.0.durable_index.lock() {
            file.write(&checkpoint)?;
            *self.0.durable_index.lock() = index;
        }
        if is_replaced {
            self.0.state.store(Arc::new(checkpoint.state));
        }
        Ok(())
    }
}

impl StateMachine for MasterMachine {
    fn durable_index(&self) -> Result<u64> {
        Ok(*self.0.durable_index.lock())
    }

    fn apply(&self, commands: &[Command], _members: &Members) -> Result<()> {
        let mut state = State::clone(&self.state());
        for Command { index, bytes } in commands {
            let change = postcard::from_bytes(bytes).map_err(|_| {
                Error::corrupted(format!(
                    "entry {index} of the master's log has an unknown format"
                ))
            })?;
            state.apply(*index, change);
        }
        self.0.state.store(Arc::new(state));
        Ok(())
    }

    fn make_durable(&self) -> Result<()> {
        self.checkpoint(None)
    }

    fn open_snapshot(&self) -> Result<Box<dyn SnapshotSource>> {
        Ok(Box::new(Source {
            state: Some(self.state()),
            rest: Bytes::new(),
        }))
    }

    fn receive_snapshot(&self, _header: &[u8]) -> Result<Box<dyn SnapshotSink>> {
        Ok(Box::new(Sink {
            machine: self.clone(),
            received: Vec::new(),
        }))
    }
}

struct Source {
    /// Until it is encoded, which is left to the sender's thread.
    state: Option<Arc<State>>,
    rest: Bytes,
}

impl SnapshotSource for Source {
    fn header(&self) -> Vec<u8> {
        Vec::new()
    }

    fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        if let Some(state) = self.state.take() {
            self.rest = postcard::to_stdvec(&state).map_err(Error::internal)?.into();
        }
        let length = self.rest.len().min(SNAPSHOT_CHUNK_BYTES);
        Ok((length > 0).then(|| self.rest.split_to(length)))
    }
}

struct Sink {
    machine: MasterMachine,
    received: Vec<u8>,
}

impl SnapshotSink for Sink {
    fn write(&mut self, chunk: Bytes) -> Result<()> {
        self.received.extend_from_slice(&chunk);
        Ok(())
    }

    fn install(self: Box<Self>, index: u64) -> Result<()> {
        let mut state: State = postcard::from_bytes(&self.received)
            .map_err(|_| Error::corrupted("a snapshot of the master has an unknown format"))?;
        state.applied_index = index;
        state.restart_journal();
        self.machine.checkpoint(Some(state))
    }
}
