//! The master's replicated state, and the commands that change it.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_raft::{Command, StateMachine};
use albireo_types::{DataspaceId, Error, NodeId, Result, ShardId};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::record_file::RecordFile;
use crate::routes::{Route, RouteTable};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    pub peer_address: String,
    pub zone: Option<String>,
}

/// Logged as postcard, so new variants go at the end. Each may be applied twice without harm.
#[derive(Serialize, Deserialize)]
pub(crate) enum MasterCommand {
    RaiseTimestampLimit(u64),
    RegisterNode(NodeInfo),
    CreateDataspace {
        dataspace: DataspaceId,
        replicas: Vec<NodeId>,
    },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct State {
    applied_index: u64,
    last_shard: u64,
    pub timestamp_limit: u64,
    pub nodes: BTreeMap<NodeId, NodeInfo>,
    pub routes: Arc<RouteTable>,
}

impl State {
    fn apply(&mut self, command: MasterCommand) {
        match command {
            MasterCommand::RaiseTimestampLimit(limit) => {
                self.timestamp_limit = self.timestamp_limit.max(limit);
            }
            MasterCommand::RegisterNode(node) => {
                self.nodes.insert(node.id, node);
            }
            MasterCommand::CreateDataspace {
                dataspace,
                replicas,
            } => {
                if self.routes.locate(dataspace, &[]).is_none() {
                    // Ids start at 1, because a shard's id is its Raft group's, and the master has 0.
                    self.last_shard += 1;
                    Arc::make_mut(&mut self.routes).insert(Route {
                        shard: ShardId(self.last_shard),
                        dataspace,
                        start: Vec::new(),
                        end: None,
                        replicas,
                    });
                }
            }
        }
    }
}

/// Keeps the state in memory, and writes it whole at each checkpoint.
pub(crate) struct MasterMachine {
    pub state: ArcSwap<State>,
    file: RecordFile,
    /// The applied index in the file. Locked while the file is replaced.
    durable_index: Mutex<u64>,
}

impl MasterMachine {
    pub fn open(file: RecordFile) -> Result<MasterMachine> {
        let state: State = file.read()?.unwrap_or_default();
        Ok(MasterMachine {
            durable_index: Mutex::new(state.applied_index),
            state: ArcSwap::from_pointee(state),
            file,
        })
    }
}

impl StateMachine for MasterMachine {
    fn durable_index(&self) -> Result<u64> {
        Ok(*self.durable_index.lock())
    }

    fn apply(&self, commands: &[Command]) -> Result<()> {
        let mut state = State::clone(&self.state.load());
        for Command { index, bytes } in commands {
            let command = postcard::from_bytes(bytes).map_err(|_| {
                Error::corrupted(format!(
                    "entry {index} of the master's log has an unknown format"
                ))
            })?;
            state.apply(command);
            state.applied_index = *index;
        }
        self.state.store(Arc::new(state));
        Ok(())
    }

    fn make_durable(&self) -> Result<()> {
        let mut durable_index = self.durable_index.lock();
        let state = self.state.load_full();
        if state.applied_index > *durable_index {
            self.file.write(&*state)?;
            *durable_index = state.applied_index;
        }
        Ok(())
    }
}
