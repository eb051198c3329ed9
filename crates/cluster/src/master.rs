//! The master's services, as a node calls them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use albireo_raft::{Group, GroupId, RaftHost};
use albireo_storage::{Clock, Disk};
use albireo_types::{CommitTs, DataspaceId, Error, NodeId, Result};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::record_file::RecordFile;
use crate::routes::{Route, RouteTable};
use crate::snapshots::{OpenSnapshots, Snapshot};
use crate::state::{MasterCommand, MasterMachine, NodeInfo};
use crate::timestamps::TimestampSource;

const FOUNDER: NodeId = NodeId(1);

/// Who owns a data directory. It is written once, before anything is logged.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Identity {
    cluster: u128,
    node: NodeId,
}

#[derive(Clone)]
pub struct Master(Arc<Services>);

struct Services {
    identity: Identity,
    group: Group,
    machine: Arc<MasterMachine>,
    timestamps: TimestampSource,
    /// Whether a higher limit has been proposed ahead of need, and is not yet committed.
    raising_limit: AtomicBool,
    snapshots: Arc<OpenSnapshots>,
}

impl Master {
    /// Opens the master whose files are in `directory`, or founds a cluster of one there.
    pub async fn open(
        host: &RaftHost,
        disk: Arc<dyn Disk>,
        directory: &Path,
        clock: Arc<dyn Clock>,
    ) -> Result<Master> {
        disk.create_directory(directory)?;
        let file = |name, magic| RecordFile {
            disk: disk.clone(),
            path: directory.join(name),
            magic,
        };
        let identity = identify(&file("identity", b"ALBIDENT"))?;
        let machine = Arc::new(MasterMachine::open(file("state", b"ALBMASTR"))?);
        let group = host
            .open_group(GroupId::MASTER, identity.node, machine.clone())
            .await?;
        let limit = machine.state.load().timestamp_limit;
        let master = Master(Arc::new(Services {
            identity,
            group,
            machine,
            timestamps: TimestampSource::resume_at(limit, clock),
            raising_limit: AtomicBool::new(false),
            snapshots: Arc::default(),
        }));
        master.raise_limit().await?;
        Ok(master)
    }

    pub fn node_id(&self) -> NodeId {
        self.0.identity.node
    }

    /// Random, and chosen at founding.
    pub fn cluster_id(&self) -> u128 {
        self.0.identity.cluster
    }

    pub fn nodes(&self) -> Vec<NodeInfo> {
        self.0
            .machine
            .state
            .load()
            .nodes
            .values()
            .cloned()
            .collect()
    }

    /// Records where this node is.
    pub async fn register(&self, peer_address: String, zone: Option<String>) -> Result<()> {
        let id = self.node_id();
        let node = NodeInfo {
            id,
            peer_address,
            zone,
        };
        if !self.nodes().contains(&node) {
            self.commit(&MasterCommand::RegisterNode(node)).await?;
        }
        Ok(())
    }

    /// A timestamp above all earlier ones, unless that needs a write to the log first.
    #[inline]
    pub fn try_timestamp(&self) -> Option<CommitTs> {
        let issued = self.0.timestamps.issue();
        if issued.limit_is_near {
            self.raise_limit_in_background();
        }
        issued.timestamp
    }

    pub async fn timestamp(&self) -> Result<CommitTs> {
        self.once_below_limit(Master::try_timestamp).await
    }

    /// A fresh timestamp that holds back the horizon, unless that needs a write to the log first.
    pub fn try_snapshot(&self) -> Option<Snapshot> {
        self.0.snapshots.open(|| self.try_timestamp())
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.once_below_limit(Master::try_snapshot).await
    }

    /// At or below every snapshot that is open or will be. It never goes back.
    pub fn horizon(&self) -> CommitTs {
        self.0.snapshots.horizon(|| self.0.timestamps.next())
    }

    pub fn routes(&self) -> Arc<RouteTable> {
        self.0.machine.state.load().routes.clone()
    }

    /// Gives a new dataspace one shard. Returns the first shard of the dataspace, new or not.
    pub async fn create_dataspace(&self, dataspace: DataspaceId) -> Result<Route> {
        let first_shard = || self.routes().locate(dataspace, &[]).cloned();
        if first_shard().is_none() {
            let replicas = vec![self.node_id()];
            self.commit(&MasterCommand::CreateDataspace {
                dataspace,
                replicas,
            })
            .await?;
        }
        first_shard().ok_or_else(|| Error::internal(format!("dataspace {dataspace} has no shard")))
    }

    async fn once_below_limit<T>(&self, attempt: impl Fn(&Master) -> Option<T>) -> Result<T> {
        loop {
            match attempt(self) {
                Some(result) => return Ok(result),
                None => self.raise_limit().await?,
            }
        }
    }

    async fn raise_limit(&self) -> Result<()> {
        let limit = self.0.timestamps.wanted_limit();
        self.commit(&MasterCommand::RaiseTimestampLimit(limit))
            .await?;
        self.0.timestamps.raise_limit(limit);
        Ok(())
    }

    #[cold]
    fn raise_limit_in_background(&self) {
        let limit = self.0.timestamps.wanted_limit();
        if !self.0.raising_limit.swap(true, Ordering::AcqRel)
            && let Ok(command) = encode(&MasterCommand::RaiseTimestampLimit(limit))
        {
            let services = self.0.clone();
            // A failure reaches whoever finds the limit used up.
            self.0.group.propose_with(command, move |outcome| {
                if outcome.is_ok() {
                    services.timestamps.raise_limit(limit);
                }
                services.raising_limit.store(false, Ordering::Release);
            });
        }
    }

    async fn commit(&self, command: &MasterCommand) -> Result<()> {
        self.0.group.propose(encode(command)?).await.map(drop)
    }
}

fn encode(command: &MasterCommand) -> Result<Bytes> {
    postcard::to_stdvec(command)
        .map(Bytes::from)
        .map_err(Error::internal)
}

fn identify(file: &RecordFile) -> Result<Identity> {
    if let Some(identity) = file.read()? {
        return Ok(identity);
    }
    let identity = Identity {
        cluster: rand::random(),
        node: FOUNDER,
    };
    file.write(&identity)?;
    Ok(identity)
}
